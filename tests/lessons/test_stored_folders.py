"""Today's lessons take up the folders that release 0.3.0's lessons left.

Each fixture holds a run's inputs and its output folder, `out`. It lacks the executed notebook, its
page, and bulky files that no lesson reads again. The run's parameters are in its `run.json`, with
paths relative to the fixture. The presets are tiny networks with random weights.
"""

import json
import shutil
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from conftest import cli, run
from image_folders import write_clean
from lesson_parts import command_for, in_one_process, run_tagged
from test_release import THIRD_RELEASE, read_json

import nbhelpers
from scripts.cells import run_cells

later_lesson, slow = pytest.mark.later_lesson, pytest.mark.slow


def stored_run(name):
    [folder] = (THIRD_RELEASE / "lessons" / name / "out").iterdir()
    return folder


def run_again(name, notebook, tmp_path, **changes):
    """Run with the stored parameters, in a copy of the fixture. Returns the run's folder there."""
    stored = stored_run(name)
    # Without what the tests compare, which the lesson must write anew.
    compared = shutil.ignore_patterns(
        "predictions.csv", "submission.csv", "out_of_fold.csv", "export"
    )
    shutil.copytree(stored.parents[1], tmp_path, ignore=compared, dirs_exist_ok=True)
    parameters = read_json(stored / "run.json")["parameters"] | changes
    done = cli(*command_for(notebook, "out", **parameters), cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    return tmp_path / "out" / stored.name


def assert_same_table(path, expected):
    ours, theirs = (pd.read_csv(each, dtype={"id": str}) for each in (path, expected))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-4, atol=1e-4)


@later_lesson
def test_lesson_11_resumes_and_ends_as_the_unbroken_run(tmp_path, monkeypatch):
    """Of the run's three checkpoints, the fixture keeps the first. That run held nothing out."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stored_run("11") / "checkpoints-1", "saved")
    names = run_cells(11, "parameters") | read_json(stored_run("11") / "run.json")["parameters"]
    names["checkpoint_dir"] = "saved"
    cells = "setup", "connect", "loading", "model", "replayable", "folder", "training", "scoring"
    run_tagged(11, names, *cells)
    unbroken = read_json(stored_run("11") / "results.json")
    assert (names["start"], names["held_out"], names["validation"]) == (4, 0, {})
    assert names["history"]["loss"] == pytest.approx(unbroken["history"]["loss"][1:], 1e-4)
    assert names["test"]["loss"] == pytest.approx(unbroken["test_loss"], 1e-4)


@slow
def test_lesson_14_resumes_and_ends_as_the_unbroken_run(tmp_path):
    """Of the run's three checkpoints, the fixture keeps the first."""
    fashion, stored = nbhelpers.load_data("fashion_mnist"), stored_run("14")
    write_clean(tmp_path / "photos", fashion.x_train[:120], fashion.y_train[:120])
    saved = "out/14_your_own_model/checkpoints-1"
    folder = run_again("14", 14, tmp_path, checkpoint_dir=saved)

    results, unbroken = (read_json(each / "results.json") for each in (folder, stored))
    assert (results["start_step"], results["steps"]) == (6, 18)
    for name, values in unbroken["history"].items():
        assert results["history"][name] == pytest.approx(values, 1e-4), name
    assert_same_table(folder / "predictions.csv", stored / "predictions.csv")
    ours, theirs = (
        keras.saving.load_model(each / "export/model.keras") for each in (folder, stored)
    )
    assert nbhelpers.largest_difference(ours.get_weights(), theirs.get_weights()) < 1e-4


@slow
def test_lesson_21_resumes_and_on_the_same_rows_ends_as_the_unbroken_run(tmp_path):
    """The stored run had one epoch. `unbroken` is from a run of three, without a chat template."""
    stored = stored_run("21")
    shutil.copytree(stored.parents[1], tmp_path, dirs_exist_ok=True)
    for copy in ("today", "old rows", "other pairs"):
        shutil.copytree(stored / "checkpoints-1", tmp_path / copy)
    text = (tmp_path / "pairs.jsonl").read_text()
    (tmp_path / "other.jsonl").write_text(text.replace("?", "!"))
    given = read_json(stored / "run.json")["parameters"] | {"epochs": 3}
    old_rows = (
        "encoded |= dict(zip(training, rows_in_0_3()))\n"
        "LENGTH = max(len(row[0]) for row in encoded.values())\n"
        "train_arrays = as_arrays(training)\n"
    )
    first_line = "after, start_step, last_step ="
    today, again, _, other = in_one_process(
        21,
        tmp_path,
        {"parameters": given | {"checkpoint_dir": "today"}, "until": "train"}
        | {"show": "start_step, step, after['loss'] < before['loss']"},
        {"parameters": given | {"checkpoint_dir": "today"}, "until": "train", "show": "start_step"},
        {"parameters": given | {"checkpoint_dir": "old rows"}, "until": "train"}
        | {"edit": [first_line, old_rows + first_line]},
        {"parameters": given | {"checkpoint_dir": "other pairs", "pairs_file": "other.jsonl"}},
    )
    assert (today, again) == ([3, 9, True], 9) and "differs in: rows" in other
    ours, theirs = (np.load(tmp_path / each / "tuning.npz") for each in ("old rows", "unbroken"))
    for name in set(theirs) - {"identity"}:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4, err_msg=name)


WITH_ADAPTERS = """
import json, sys, nbhelpers
nbhelpers.setup("jax", "cpu", extras=["keras_hub"])
import keras_hub, numpy as np

lm, tokens = keras_hub.models.CausalLM.from_preset("preset"), np.arange(4, 12)[None]
def last_logits():
    return lm({"token_ids": tokens, "padding_mask": tokens > 0})[0, -1].tolist()
untuned = last_logits()
lm.backbone.load_lora_weights(sys.argv[1])
print(json.dumps([untuned, last_logits()]))
"""


@slow
def test_lesson_21s_adapters_give_the_logits_of_the_model_that_it_tuned():
    stored = stored_run("21")
    fixture, adapters = stored.parents[1], stored / "adapters-1" / "tuned.lora.h5"
    done = run(sys.executable, "-c", WITH_ADAPTERS, adapters, cwd=fixture)
    assert done.returncode == 0, done.stderr
    untuned, tuned = json.loads(done.stdout.splitlines()[-1])
    expected = read_json(fixture / "tuned-logits.json")
    assert tuned == pytest.approx(expected, abs=1e-4)
    assert untuned != pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    "name", [pytest.param("22-texts", marks=later_lesson), pytest.param("22-images", marks=slow)]
)
def test_lesson_22_trains_no_stored_fold_again_and_writes_the_same_submission(name, tmp_path):
    stored = stored_run(name)
    folder = run_again(name, 22, tmp_path, preset="quick")  # What "auto" meant to that run.
    results, earlier = (read_json(each / "results.json") for each in (folder, stored))
    assert results["folds_trained"] == [] != earlier["folds_trained"]
    assert results["out_of_fold_score"] == pytest.approx(earlier["out_of_fold_score"])
    assert_same_table(folder / "submission.csv", stored / "submission.csv")
    assert_same_table(folder / "out_of_fold.csv", stored / "out_of_fold.csv")
