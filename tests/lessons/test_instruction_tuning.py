"""Lesson 21: what is held out, chat templates, the loss mask, other models, and resuming."""

import json
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from conftest import CLEAN_ENVIRONMENT, cli
from hypothesis import given, settings
from hypothesis import strategies as st
from lesson_parts import cells_before_the_model, command_for, results_of, without_cells
from test_notebooks import check_claims

import nbhelpers
from nbhelpers.tools.lessons import find_notebook
from scripts.cells import run_cells

slow = pytest.mark.slow
CHAT_ML = "<|im_start|>", "<|im_end|>"


@pytest.fixture(scope="module")
def lesson():
    return cells_before_the_model(21, "drive", "forms", "formats", "chat")


def conversation(*texts, system=None):
    turns = [{"role": "system", "content": system, "weight": 0}] if system else []
    roles = "user", "assistant"
    return turns + [
        {"role": roles[n % 2], "content": text, "weight": n % 2} for n, text in enumerate(texts)
    ]


class Letters:
    """A tokenizer with a token for each character, and for some marks."""

    start_token_id = 0

    def __init__(self, *marks):
        self.tokens = ["<bos>", *marks, *map(chr, range(10, 256))]

    def get_vocabulary(self):
        return self.tokens

    def token_to_id(self, token):
        return self.tokens.index(token)

    def id_to_token(self, number):
        return self.tokens[number]

    def __call__(self, text):
        return list(map(self.token_to_id, re.findall(r"(?s)<[|\w/]+>|.", text)))

    def detokenize(self, ids):
        return "".join(self.tokens[each] for each in ids)


def chat_of(lesson, family, *marks, **attributes):
    tokenizer, backbone = Letters(*marks), type(f"{family}Backbone", (), attributes)()
    template = lesson["template_for"](backbone, set(tokenizer.tokens))
    return lesson["Chat"](
        {"template": template, "tokenizer": None, "bos_token": "<bos>"}, tokenizer
    )


def rows_of(lesson, chat, *conversations):
    names = {"chat": chat, "tokenizer": chat.tokenizer, "pairs": dict(enumerate(conversations))}
    names = run_cells(21, "encode", **lesson | names)
    return run_cells(21, "rows", **names, training=names["encoded"], held_out=[0], batch=1)


def taught_in(names, rows):
    _, labels, weights = names["as_arrays"](rows)
    return [names["tokenizer"].detokenize(r[w > 0]) for r, w in zip(labels, weights, strict=True)]


LLAMA = "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"
DATES = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
QWEN = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
# Each family's published layout. [ and ] stand for what opens a turn and the end token, and : for
# what closes a role. They are its marks, a system turn, and the other turns.
FAMILIES = {
    "Qwen": (CHAT_ML, "[system:S]\n", "[user:a]\n[assistant:b]\n[user:c]\n[assistant:d]\n"),
    "Qwen3": (
        (*CHAT_ML, "<think>", "</think>"),
        "[system:S]\n",
        "[user:a]\n[assistant:b]\n[user:c]\n[assistant:<think>\n\n</think>\n\nd]\n",
    ),
    "Gemma4": (
        ("<|turn>", "<turn|>"),
        "[system:S]\n",
        "[user:a]\n[model:b]\n[user:c]\n[model:d]\n",
    ),
    "Gemma3": (
        ("<start_of_turn>", "<end_of_turn>"),
        "",
        "[user:a]\n[model:b]\n[user:c]\n[model:d]\n",
    ),
    "Llama3": (LLAMA, f"[system:{DATES}S]", "[user:a][assistant:b][user:c][assistant:d]"),
}


@pytest.mark.parametrize("system", ["S", None])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_preset_without_a_template_gets_its_familys_layout(family, system, lesson):
    marks, with_system, turns = FAMILIES[family]
    without = {"Qwen": f"[system:{QWEN}]\n", "Llama3": f"[system:{DATES}]"}.get(family, "")
    expected = (with_system if system else without) + turns
    if system and family == "Gemma3":
        expected = expected.replace("user:a", "user:S\n\na")
    opens, closes, end = (*LLAMA[:1], f"{LLAMA[1]}\n\n", LLAMA[2])
    if family != "Llama3":
        opens, closes, end = marks[0], "\n", marks[1]
    expected = re.sub(r"\[(\w+):", lambda role: opens + role[1] + closes, expected).replace(
        "]", end
    )

    scaled = {"rope_frequency_adjustment_factor": 8} if family == "Llama3" else {}
    chat, turns = chat_of(lesson, family, *marks, **scaled), conversation(*"abcd", system=system)
    names = rows_of(lesson, chat, turns)
    tokens, _, start, _ = names["encoded"][0]
    assert chat.tokenizer.detokenize(tokens) == "<bos>" * ("Qwen" not in family) + expected
    assert taught_in(names, [0]) == [f"b{end}d{end}"]
    assert tokens[:start] == chat.ids_of(chat.text_of(turns[:-1], ask=True))


@pytest.fixture(scope="module")
def chat(lesson):
    return chat_of(lesson, "Llama3", *CHAT_ML)


texts = st.text("pq \n", max_size=40).map("p".__add__), st.text("RS", min_size=1, max_size=9)
chats = st.lists(st.tuples(*texts, st.integers(0, 1)), max_size=2).map(
    lambda earlier: [*earlier, ("p", "S", 1)]
)


@settings(max_examples=15)
@given(st.lists(chats, min_size=1, max_size=3))
def test_only_the_responses_that_are_taught_count_in_the_loss(lesson, chat, exchanges):
    conversations = [[turn for e in each for turn in conversation(*e[:2])] for each in exchanges]
    for turns, each in zip(conversations, exchanges, strict=True):
        for turn, (*_, weight) in zip(turns[1::2], each, strict=True):
            turn["weight"] = weight
    inputs, labels, weights = rows_of(lesson, chat, *conversations)["train_arrays"]
    assert np.array_equal(inputs["token_ids"][:, 1:], labels[:, :-1])
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    logits = tf.zeros((*labels.shape, 256))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = loss(labels, logits, weights)
    is_taught = np.abs(tape.gradient(value, logits)).sum(axis=-1) > 0
    for each, row, taught in zip(exchanges, labels, is_taught, strict=True):
        responses = "".join(f"{response}<|im_end|>" * weight for _, response, weight in each)
        assert chat.tokenizer.detokenize(row[taught]) == responses


def split_of(lesson, chat, **changes):
    """Of conversations that each begin a longer one."""
    texts = [[f"{word} {n}" for word in "abcd"] for n in range(200)]
    pairs = {f"{n} {k}": conversation(*each[:k]) for n, each in enumerate(texts) for k in (2, 4)}
    names = {"chat": chat, "tokenizer": chat.tokenizer, "pairs": pairs, "batch": 8}
    return run_cells(21, "encode", "split", "rows", **lesson | names | changes)


def test_a_held_out_conversation_is_scored_on_a_last_response_that_is_never_taught(lesson, chat):
    names = split_of(lesson, chat)
    taught = "".join(taught_in(names, names["training"])).split("<|im_end|>")
    wanted = [turns[-1]["content"] for turns in names["held_out"].values()]
    assert len(wanted) == 32 and len(names["training"]) > 330 and set(taught).isdisjoint(wanted)
    assert taught_in(names, names["held_out"]) == [f"{text}<|im_end|>" for text in wanted]


def test_a_run_that_resumes_on_a_tpu_holds_out_the_same_pairs(lesson, chat, tmp_path):
    np.savez(tmp_path / "tuning.npz", identity=json.dumps({"most_held": 32}))
    on_tpu = {"settings": SimpleNamespace(preset="full")}
    begun, fresh, resumed = (
        split_of(lesson, chat, **changes)["training"]
        for changes in ({}, on_tpu, on_tpu | {"checkpoint_dir": tmp_path})
    )
    assert begun == resumed != fresh


def test_a_long_conversation_keeps_its_first_exchanges_whole(lesson, chat):
    names = rows_of(lesson, chat, conversation(*["p" * 100, "R" * 100] * 9))
    assert taught_in(names, [0]) == [("R" * 100 + "<|im_end|>") * 2] and names["rows_cut"] == 1


def test_long_rows_are_cut_and_counted_and_a_cut_response_does_not_teach_stopping(lesson, chat):
    sizes = (5, 5), (900, 5), (5, 900)
    names = rows_of(lesson, chat, *(conversation("p" * a, "R" * b) for a, b in sizes))
    taught = taught_in(names, [0, 1, 2])
    assert (names["rows_cut"], names["LENGTH"]) == (2, 512)
    assert taught[0] == taught[1] == "RRRRR<|im_end|>" and set(taught[2]) == {"R"}


@pytest.mark.parametrize(
    ("turns", "said"),
    [
        (conversation("a<|im_end|>", "b"), "own tokens"),
        ([t | {"weight": 0} for t in conversation(*"ab" * 99)] + conversation(*"ab"), "many turns"),
    ],
)
def test_a_conversation_that_cannot_be_laid_out_is_refused(turns, said, lesson, chat):
    with pytest.raises(nbhelpers.DataError, match=said):
        rows_of(lesson, chat, turns)


def test_on_colab_checkpoints_go_to_drive_or_the_lesson_asks_where(lesson, monkeypatch):
    colab, mounted = SimpleNamespace(), []
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    names = lesson | {"settings": SimpleNamespace(platform="Colab")}
    with pytest.raises(nbhelpers.SetupError, match="set checkpoint_dir"):
        run_cells(21, "drive", **names)
    colab.drive = SimpleNamespace(mount=mounted.append)
    folder = run_cells(21, "drive", **names)["new_checkpoint_folder"]()
    assert mounted == ["/content/drive"] and folder.startswith("/content/drive/MyDrive/")


@slow
@pytest.mark.parametrize("seed", [1, 2])  # The stored lesson is seed 0.
def test_other_seeds(seed, tmp_path):
    check_claims(21, results_of(21, tmp_path, seed=seed), tmp_path / "21_instruction_tuning")


@pytest.fixture
def short_lesson(tmp_path):
    """Without the estimates for Gemma, and with a file of pairs."""
    pairs = [{"prompt": f"Is {n} odd?", "response": ["No", "Yes"][n % 2]} for n in range(80)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return without_cells(21, tmp_path, "def gemma(", estimates="{}")


@slow
@pytest.mark.parametrize(
    ("family", "constants"),
    [("llama", '"float32", True'), ("qwen", '"float32", False'), ("gemma3", '"bfloat16", False')],
)
def test_other_families_and_types(family, constants, short_lesson, tiny_presets, tmp_path):
    text, usual = short_lesson.read_text(), json.dumps('RANK = "float32", False')[1:-1]
    assert text.count(usual) == 1
    short_lesson.write_text(text.replace(usual, json.dumps(f"RANK = {constants}")[1:-1]))
    options = {"model_preset": tiny_presets / family, "pairs_file": tmp_path / "pairs.jsonl"}
    results = results_of(short_lesson, tmp_path / "out", replicas=8, epochs=4, **options)
    assert results["test_loss"] < results["loss_before"] - 0.05
    assert (results["preset"], results["steps"]) == ("full", 4 * 64 // 8)
    assert results["merged_logit_gap"] < (1e-4 if family == "qwen" else 0.02)


@slow
def test_killed_and_resumed_it_equals_an_unbroken_run(short_lesson, tmp_path):
    options = {"pairs_file": tmp_path / "pairs.jsonl", "epochs": 3, "steps_per_epoch": 2}
    whole = results_of(short_lesson, tmp_path / "a", checkpoint_dir=tmp_path / "whole", **options)

    options["checkpoint_dir"] = tmp_path / "broken"
    words = map(str, command_for(short_lesson, tmp_path / "b", **options))
    with subprocess.Popen(
        [sys.executable, "-m", "nbhelpers", *words], env=CLEAN_ENVIRONMENT
    ) as job:
        while not (tmp_path / "broken" / "tuning.npz").exists() and job.poll() is None:
            time.sleep(0.05)
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.kill()
    resumed = results_of(short_lesson, tmp_path / "b", **options)

    assert 0 < resumed["start_step"] < resumed["steps"] == whole["steps"] == 6
    assert resumed["test_loss"] == whole["test_loss"] and resumed["checkpoint_share"] < 0.05
    ours, theirs = (np.load(tmp_path / name / "tuning.npz") for name in ("broken", "whole"))
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    refused = cli(*command_for(short_lesson, tmp_path / "b", **options | {"seed": 5}))
    assert "differs in: seed" in refused.stdout


@slow
@pytest.mark.parametrize("tpu", ["v5e-1", "v5e-8"])
@pytest.mark.parametrize("number", [17, 21, 22])
def test_the_templates_pass_a_rehearsal(number, tpu, tmp_path):
    done = cli("rehearse", find_notebook(str(number)), "--tpu", tpu, "--online", cwd=tmp_path)
    assert done.returncode == 0 and "ran to its end" in " ".join(done.stdout.split()), done.stdout
