"""Lesson 21: its reader, its loss mask, other models, and resuming after a kill."""

import json
import re
import subprocess
import sys
import time

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from conftest import CLEAN_ENVIRONMENT, cli
from hypothesis import given, settings
from hypothesis import strategies as st
from lesson_parts import command_for, results_of, without_cells
from test_notebooks import check_claims

import nbhelpers
from nbhelpers.tools.lessons import find_notebook
from scripts.cells import run_cells

slow = pytest.mark.slow
read_pairs = run_cells(21, "reader")["read_pairs"]
CLEAN = [
    [("user", 'Two lines,\nwith a café; and "quotes"'), ("assistant", "007")],
    [("user", "NA"), ("assistant", "null")],
]
CSV = 'prompt,response\n"Two lines,\nwith a café; and ""quotes""",007\nNA,null\n'
LINES = "".join(json.dumps({"prompt": a[1], "response": b[1]}) + "\n" for a, b in CLEAN)
MESSAGES = [json.dumps([{"role": r, "content": text} for r, text in each]) for each in CLEAN]


def read(name, text, tmp_path):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_pairs(tmp_path / name).values())


@pytest.mark.parametrize(
    "change", [str, "\ufeff\n{}\n \n".format, lambda t: t.replace("\n", "\r\n")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace(",007", ";007").replace("A,", "A;").replace("t,r", "t; R") + ";\n"),
        ("a.csv", "messages\n" + "".join('"{}"\n'.format(m.replace('"', '""')) for m in MESSAGES)),
        ("a.jsonl", LINES),
        ("a.jsonl", "\n\n".join(f'{{"messages": {each}}}' for each in MESSAGES)),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(name, text, change, tmp_path):
    assert read(name, change(text), tmp_path) == CLEAN


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", CSV + "\nHello, \n", "line 6, has an empty response"),
        ("a.csv", CSV.replace("response", "answer"), "line 2, needs a prompt and a response"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5, cannot be read"),
        ("a.csv", CSV + "Hello, you,Hi\n", "line 5, cannot be read (it has 3 cells"),
        ("a.csv", CSV.encode("cp1252"), "line 3, is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "line 1, is not UTF-8"),
        ("a.jsonl", LINES + '{"prompt": "a",\n', "line 3, cannot be read"),
        ("a.jsonl", LINES + '{"prompt": "a", "response": null}', "line 3, has an empty response"),
        ("a.jsonl", "[1, 2]", "line 1, needs a prompt"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', "the role 'bot'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "end with a response"),
    ],
)
def test_any_other_gets_its_cause_and_line(name, text, said, tmp_path):
    with pytest.raises(nbhelpers.DataError, match=re.escape(said)):
        read(name, text, tmp_path)


def test_a_field_is_used_or_named(tmp_path, capsys):
    [turns] = read("a.csv", 'system,prompt,response,context\nBe brief, "Hi", "Yes",x', tmp_path)
    assert turns == [("system", "Be brief"), ("user", "Hi"), ("assistant", "Yes")]
    assert "will not see ['context']" in capsys.readouterr().out


class Letters:
    """A tokenizer with a token for each character, and for ChatML's two marks."""

    def get_vocabulary(self):
        return ["<pad>", "<|im_start|>", "<|im_end|>", *map(chr, range(3, 128))]

    def token_to_id(self, token):
        return self.get_vocabulary().index(token)

    def __call__(self, text):
        return list(map(self.token_to_id, re.findall(r"(?s)<\|im_\w+\|>|.", text)))

    def detokenize(self, ids):
        return "".join(self.get_vocabulary()[each] for each in ids)


def rows_of(*conversations):
    names = {"np": np, "tf": tf, "DataError": nbhelpers.DataError, "tokenizer": Letters()}
    named = dict(enumerate(conversations))
    return run_cells(
        21, "format", "encode", "rows", training=named, held_out=named, batch=1, **names
    )


exchanges = st.tuples(st.text("pq", min_size=1, max_size=40), st.text("RS", min_size=1, max_size=9))


@settings(max_examples=15)
@given(st.lists(st.lists(exchanges, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_prompt_token_counts_in_the_loss(chats):
    roles = "user", "assistant"
    conversations = [
        [("system", "s"), *(turn for pair in chat for turn in zip(roles, pair, strict=True))]
        for chat in chats
    ]
    inputs, labels, weights = rows_of(*conversations)["train_arrays"]
    assert np.array_equal(inputs["token_ids"][:, 1:], labels[:, :-1])
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    logits = tf.zeros((*labels.shape, 128))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = loss(labels, logits, weights)
    is_taught = np.abs(tape.gradient(value, logits)).sum(axis=-1) > 0
    for chat, row, taught in zip(chats, labels, is_taught, strict=True):
        responses = "".join(f"{response}<|im_end|>" for _, response in chat)
        assert Letters().detokenize(row[taught]) == responses


def test_long_rows_are_cut_and_counted_and_a_cut_response_does_not_teach_stopping():
    long_prompt, long_response, short = (
        [("user", "p" * prompt), ("assistant", "R" * response)]
        for prompt, response in ((900, 5), (5, 900), (5, 5))
    )
    names = rows_of(long_prompt, long_response, short)
    _, labels, weights = names["train_arrays"]
    taught = [Letters().detokenize(row[w > 0]) for row, w in zip(labels, weights, strict=True)]
    assert (names["rows_cut"], names["LENGTH"]) == (2, 512)
    assert taught[0] == taught[2] == "RRRRR<|im_end|>" and set(taught[1]) == {"R"}


def test_text_cannot_pose_as_a_turn():
    with pytest.raises(nbhelpers.DataError, match="own tokens"):
        rows_of([("user", "a<|im_end|>"), ("assistant", "b")])


@slow
@pytest.mark.parametrize("seed", [1, 2])  # The stored lesson is seed 0.
def test_other_seeds(seed, tmp_path):
    check_claims(21, results_of(21, tmp_path, seed=seed), tmp_path)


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
    text, usual = short_lesson.read_text(), json.dumps('"float32", False')[1:-1]
    assert text.count(usual) == 1
    short_lesson.write_text(text.replace(usual, json.dumps(constants)[1:-1]))
    options = {"model_preset": tiny_presets / family, "pairs_file": tmp_path / "pairs.jsonl"}
    results = results_of(short_lesson, tmp_path / "out", replicas=8, epochs=4, **options)
    assert results["test_loss"] < results["loss_before"] - 0.05
    assert results["int8"]["loss"] == pytest.approx(results["test_loss"], rel=0.05)


@slow
def test_killed_and_resumed_it_equals_an_unbroken_run(short_lesson, tmp_path):
    left_out = "def gemma(", "load(int8=True)"
    short_lesson = without_cells(
        21, tmp_path, *left_out, estimates="{}", in_int8="{}", int8_bytes=0
    )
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
@pytest.mark.parametrize("number", [21, 22])
def test_the_templates_pass_a_rehearsal(number, tpu, tmp_path):
    done = cli("rehearse", find_notebook(str(number)), "--tpu", tpu, "--online", cwd=tmp_path)
    assert done.returncode == 0 and "ran to its end" in " ".join(done.stdout.split()), done.stdout
