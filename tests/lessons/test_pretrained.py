"""What the fine-tuning lessons need from outside: packages, downloads and a reader's text file."""

import http.server
import json
import math
import re
import socket
import sys
import threading
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, cli, run
from lesson_parts import results_of, without_cells

import nbhelpers
from nbhelpers.tools.lessons import find_notebook
from nbhelpers.versions import KERAS_HUB_PINS
from scripts.cells import run_cells
from tpu_check.compile.compiler import REQUIREMENTS


def test_the_pins_agree():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    locked = "".join(
        path.read_text() for path in [*ROOT.glob("requirements*.txt"), ROOT / "Makefile"]
    ).split()
    pins = {f"{name}=={version}" for name, version in KERAS_HUB_PINS.items()}
    assert pins <= set(extras["finetune"]) and pins <= set(locked)
    assert set(REQUIREMENTS) <= set(locked)


@pytest.mark.later_lesson
def test_only_a_process_that_asks_for_keras_hub_gets_its_keras():
    code = (
        "import nbhelpers; nbhelpers.setup('jax', extras={});"
        "from importlib.metadata import version; print(version('keras'))"
    )
    usual, for_hub = (run(sys.executable, "-c", code.format(e)).stdout for e in ([], ["keras_hub"]))
    assert for_hub.split()[-1] == KERAS_HUB_PINS["keras"] != usual.split()[-1]


@pytest.fixture
def offline(tmp_path):
    """An empty cache, and a hub on loopback that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {"HF_ENDPOINT": hub, "HF_HUB_CACHE": tmp_path / "hub", "no_proxy": "127.0.0.1"}


@pytest.mark.slow
def test_offline_the_lesson_fails_if_it_was_asked_for(offline, tmp_path):
    done = cli("run", 17, "--out", tmp_path / "out", env=offline)
    assert done.returncode == 1
    assert "out of reach" in done.stdout and "FAILED" in done.stdout


@pytest.mark.later_lesson
@pytest.mark.parametrize(
    "number", ["17", *(pytest.param(number, marks=pytest.mark.slow) for number in ("21", "22"))]
)
def test_offline_the_whole_course_skips_it(number, offline, tmp_path, monkeypatch, capsys):
    from nbhelpers.tools import cli, runner

    for name, value in offline.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("KERAS_BACKEND")
    monkeypatch.setattr(runner, "all_lessons", lambda: [find_notebook(number)])
    assert cli.main(["run", "--out", str(tmp_path / "out")]) == 0
    assert "out of reach" in capsys.readouterr().out
    assert "skipped" in (tmp_path / "out" / "index.html").read_text()


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_hub_that_refuses_is_explained(status, tmp_path):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        code = "import nbhelpers; nbhelpers.check_preset('hf://some/model')"
        done = run(sys.executable, "-c", code, env=hub | {"HF_HUB_CACHE": tmp_path})
        server.shutdown()
    assert f"answers {status} for some/model" in done.stderr and "HF_TOKEN" in done.stderr


def test_a_preset_on_kaggle_gets_a_word_about_its_licence(capsys, tmp_path):
    nbhelpers.check_preset(str(tmp_path))
    assert not capsys.readouterr().out
    nbhelpers.check_preset("gemma3_instruct_1b")
    said = capsys.readouterr().out
    assert "accept the model's licence" in said and "KAGGLE_API_TOKEN" in said


@pytest.fixture
def read_text():
    return run_cells(17, "reader")["read_text"]


TEXT = "A café.\nTwo lines.\n"


@pytest.mark.parametrize("saved", [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()])
def test_text_from_windows_reads_as_the_clean_file(saved, read_text, tmp_path):
    (tmp_path / "mine.txt").write_bytes(saved)
    assert read_text(tmp_path / "mine.txt") == TEXT


@pytest.mark.parametrize("saved", [b" \n", *map(TEXT.encode, ("utf-16", "utf-16-le", "cp1252"))])
def test_other_files_are_refused_with_the_fix(saved, read_text, tmp_path):
    (tmp_path / "mine.txt").write_bytes(saved)
    with pytest.raises(nbhelpers.DataError, match="saved as UTF-8"):
        read_text(tmp_path / "mine.txt")


def test_records_are_sent_to_lesson_21(read_text, tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "response": "b"}')
    with pytest.raises(nbhelpers.DataError, match="lesson 21"):
        read_text(tmp_path / "pairs.jsonl")


class Letters:
    start_token_id = 1

    def __call__(self, text):
        return [*map(ord, text)]


@pytest.mark.parametrize("starts", [True, False])
@pytest.mark.parametrize(("preset", "length", "steps"), [("auto", 128, 44), ("quick", 32, 8)])
def test_own_text_is_trained_whole_in_rows_with_the_models_start_token(
    preset, length, steps, starts, tmp_path
):
    (tmp_path / "mine.txt").write_text("x" * 50_000)
    names = run_cells(17, "parameters") | {"text_file": tmp_path / "mine.txt", "preset": preset}
    names |= {"np": np, "math": math, "re": re, "nbhelpers": nbhelpers, "batch": 8, "groups": 2}
    names |= {"settings": SimpleNamespace(preset="quick"), "model_preset": str(tmp_path)}
    preprocessor = SimpleNamespace(tokenizer=Letters(), add_start_token=starts)
    lm = SimpleNamespace(preprocessor=preprocessor)
    names = run_cells(17, "reader", "text", "rows", lm=lm, **names)
    assert (names["LENGTH"], names["steps"]) == (length, steps)
    assert len(names["train_rows"]) == 45_000 // (length + 1 - starts)
    for rows in (names["train_rows"], names["test_rows"]):
        assert {tuple(row) for row in rows} == {(1 if starts else 120, *[120] * length)}


def test_rows_keep_the_texts_order_and_no_word_is_tokenised_in_halves():
    def words(text):
        return [*map(int, text.split())]

    text = " ".join(map(str, range(10_000, 20_000)))
    names = run_cells(17, "parameters") | {"text_file": "a", "text": text, "is_trial": False}
    lm = SimpleNamespace(preprocessor=SimpleNamespace(tokenizer=words, add_start_token=False))
    names |= {"np": np, "math": math, "re": re, "say": print, "batch": 2, "groups": 1}
    tokens = run_cells(17, "rows", lm=lm, **names)["train_rows"].ravel()
    assert tokens.tolist() == list(range(10_000, 10_000 + 9000 // 129 * 129))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "whole"),
    [
        ("llama", "query"),
        ("qwen", "query"),
        ("gemma", "key"),
        ("gemma3", "key"),
        ("SmolLM2", "query"),
    ],
)
def test_lesson_17_trains_any_family_on_eight_devices(family, whole, tiny_presets, tmp_path):
    is_real = family == "SmolLM2"
    preset = "hf://HuggingFaceTB/SmolLM2-135M-Instruct" if is_real else tiny_presets / family
    lesson = without_cells(17, tmp_path, "def gemma(", "reports = {", reports="{}")
    results = results_of(lesson, tmp_path / "out", model_preset=preset, epochs=1)
    assert (results["replicas"], results["steps"]) == (8, 8)
    assert results["test_loss"] < results["loss_before"] and results["share_on_each_device"] < 0.6
    assert results["reloaded_logit_gap"] < 1e-4 < results["pretrained_logit_gap"]
    assert results["merged_logit_gap"] < 1e-4
    left_whole = " ".join(results["left_whole"])
    assert f"attention/{whole}/kernel" in left_whole
    assert "feedforward" not in left_whole and "ffw" not in left_whole


@pytest.mark.slow
def test_100_megabytes_of_text_take_little_memory(tiny_presets, tmp_path):
    reviews = "\n".join(nbhelpers.load_data("imdb_reviews").x_train)
    (tmp_path / "large.txt").write_text(reviews * (10**8 // len(reviews) + 1))
    peak = "__import__('resource').getrusage(0).ru_maxrss"
    lesson = without_cells(17, tmp_path, "def gemma(", "reports = {", reports="{}", peak=peak)
    options = {"model_preset": tiny_presets / "llama", "text_file": tmp_path / "large.txt"}
    options |= {"replicas": 1, "steps_per_epoch": 8}
    assert results_of(lesson, tmp_path / "out", **options)["peak"] < 3 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])  # The stored lesson is seed 0.
def test_held_out_loss_falls_on_other_seeds(seed, tmp_path):
    done = cli("run", 17, "-p", "seed", seed, "--out", tmp_path)
    assert done.returncode == 0, done.stdout
    results = json.loads(next(tmp_path.glob("*/results.json")).read_text())
    assert results["test_loss"] < results["loss_before"]
