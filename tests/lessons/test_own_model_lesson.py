"""Lesson 14 with a reader's data, models and edits."""

import csv
import json
import re
import shutil
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import cli, run
from image_folders import NAMES, write_clean, write_competition, write_untidy
from test_release import RELEASES

import nbhelpers
from nbhelpers.images.files import Decoder, resized
from nbhelpers.tools.lessons import find_notebook, read_notebook, tagged

LESSON = find_notebook("14")
FASHION = nbhelpers.load_data("fashion_mnist")
X, Y = FASHION.x_train, FASHION.y_train
later_lesson = pytest.mark.later_lesson
QUICKLY = {"replicas": 1, "preflight_tpu": None}


def run_lesson(out, notebook=None, **parameters):
    out.mkdir(exist_ok=True)
    nbformat.write(notebook or read_notebook(LESSON), out / "copy.ipynb")
    pairs = [word for name, value in parameters.items() for word in ("-p", name, value)]
    done = cli("run", out / "copy.ipynb", *pairs, "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((out / "copy" / "results.json").read_text()), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_a_competition_with_only_data_set(tmp_path, backend):
    root = write_competition(tmp_path / "d", X[:5000], Y[:5000], FASHION.x_test[:500])
    results, said = run_lesson(tmp_path / "out", data=root, backend=backend)
    assert results["validation_accuracy"] >= 0.8
    assert results["history"]["val_accuracy"][-1] == pytest.approx(results["validation_accuracy"])
    assert "train: 4,000 images from train_images/ in train.csv" in said

    sample = pd.read_csv(root / "sample_submission.csv", dtype=str)
    ours = pd.read_csv(tmp_path / "out" / "copy" / "submission.csv", dtype=str)
    assert list(ours) == list(sample) and ours["Image_ID"].equals(sample["Image_ID"])
    truth = [NAMES[FASHION.y_test[int(image_id)]] for image_id in ours["Image_ID"]]
    assert np.mean(ours["Label"] == truth) >= 0.8


@later_lesson
def test_the_released_lessons_checkpoint_resumes(tmp_path):
    """Release 0.1.0 wrote it after the first epoch, with these data and parameters."""
    saved = shutil.copytree(RELEASES["0.1.0"] / "lesson-14-checkpoints", tmp_path / "saved")
    parameters = {"image_size": 8, "batch_size": 16, "epochs": 3, "checkpoint_dir": saved}
    data = write_clean(tmp_path / "photos", X[:120], Y[:120])
    results, _ = run_lesson(tmp_path / "out", data=data, **parameters, **QUICKLY)
    assert (results["start_step"], results["steps"]) == (6, 18)
    assert results["history"]["epoch"] == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_a_softmax_with_class_weights_and_patience_resumes_exactly(tmp_path, backend):
    notebook = read_notebook(LESSON)
    [model], [callbacks] = tagged(notebook, "model"), tagged(notebook, "callbacks")
    model.source = model.source.replace("Dense(classes,", "Dense(classes, 'softmax',")
    data = write_clean(tmp_path / "d", X[:600], Y[:600])
    options = {"data": data, "backend": backend, "epochs": 6, "patience": 2, **QUICKLY}
    options |= {"balance_classes": True, "checkpoint_dir": tmp_path / "saved"}
    callbacks.source += "\nverbose = 1"
    whole, _ = run_lesson(tmp_path / "whole", notebook, **options)
    assert whole["validation_loss"] == pytest.approx(min(whole["history"]["val_loss"]), 1e-4)
    with open(tmp_path / "whole" / "copy" / "predictions.csv", encoding="utf-8") as file:
        assert max(float(row["probability"]) for row in csv.DictReader(file)) > 0.9

    for later in sorted((tmp_path / "saved").iterdir())[1:]:
        shutil.rmtree(later)
    resumed, _ = run_lesson(tmp_path / "resumed", notebook, **options)
    assert 0 < resumed["start_step"] < whole["steps"]
    assert (resumed["history"], resumed["test_loss"]) == (whole["history"], whole["test_loss"])

    # The last cell, in a process that has only the export and a sideways photo.
    [recipe] = tagged(notebook, "recipe")
    photos = write_untidy(tmp_path / "photos", X[:600], Y[:600])
    with open(tmp_path / "whole" / "copy" / "predictions.csv", encoding="utf-8") as file:
        rows = {int(re.search(r"(\d+)\.png", row["id"])[1]): row for row in csv.DictReader(file)}
    number = next(number for number in rows if number % 7 == 3)
    names = {
        "export": str(tmp_path / "whole/copy/export"),
        "photo_file": str(next(photos.glob(f"*/{number}.png"))),
    }
    code = f"import sys; sys.modules['nbhelpers'] = None; globals().update({names!r})\n"
    done = run(sys.executable, "-c", f"{code}{recipe.source}\nprint(*classify(export, photo_file))")
    label, _, chance = done.stdout.strip().rpartition(" ")
    assert label == rows[number]["label"], done.stderr
    assert float(chance) == pytest.approx(float(rows[number]["probability"]), abs=2e-3)


@pytest.mark.parametrize("side", [16, 40])
def test_the_last_cell_prepares_a_photo_as_training_did(tmp_path, side):
    [recipe], names = tagged(read_notebook(LESSON), "recipe"), {}
    exec(recipe.source.removesuffix("classify(export, photo_file)"), names)
    files = list(write_untidy(tmp_path, X[:7], Y[:7]).glob("[!_]*/[0-9]*"))
    assert len(files) == 7
    for file in files:
        prepared = names["prepare"](file, {"image_shape": [side, side, 3], "grey_bits": 16})
        np.testing.assert_allclose(prepared * 255, resized(Decoder().decode("", file), side), 1e-6)


def write_text(path):
    imdb = nbhelpers.load_data("imdb_reviews")
    labels = np.array(imdb.class_names)[imdb.y_train]
    pd.DataFrame({"text": imdb.x_train, "label": labels}).to_csv(path, index=False)


def write_table(path):
    ink = np.hstack([X[:3000, ..., 0].mean(axis=axis) for axis in (1, 2)])
    pd.DataFrame(ink).assign(label=Y[:3000]).to_csv(path, index=False)


def write_masks(path):
    np.savez(path, images=X[:400], masks=np.digitize(X[:400, ..., 0], [40, 160]))


@later_lesson
@pytest.mark.parametrize(
    ("number", "write", "file", "least"),
    [
        (0, write_text, "d.csv", 0.75),
        pytest.param(1, write_table, "d.csv", 0.7, marks=pytest.mark.slow),
        pytest.param(2, write_masks, "d.npz", 0.9, marks=pytest.mark.slow),
    ],
    ids=["text", "table", "masks"],
)
@pytest.mark.parametrize("backend", ["jax", pytest.param("tensorflow", marks=pytest.mark.slow)])
def test_the_replacements_that_it_offers(tmp_path, number, write, file, least, backend):
    """Done as the lesson words it: two sections go, and two cells take the place of the first."""
    notebook, cells, section = read_notebook(LESSON), [], ""
    [offer] = [cell for cell in notebook.cells if cell.source.startswith("## Text, tables")]
    *choices, shared = re.findall(r"(?s)```python\n(.*?)```", offer.source)
    for cell in notebook.cells:
        if cell.source.startswith("## "):
            section = cell.source.splitlines()[0]
            if section == "## Your images":
                cells += map(nbformat.v4.new_code_cell, (choices[number], shared))
        if section not in ("## Your images", "## Predictions for images"):
            cells.append(cell)
    notebook.cells = cells
    write(tmp_path / file)
    options = {"data": tmp_path / file, "backend": backend, "replicas": 2, "preflight_tpu": None}
    results, _ = run_lesson(tmp_path / "out", notebook, **options)
    assert results["validation_accuracy"] >= least
    assert results["history"]["val_loss"][-1] == pytest.approx(results["validation_loss"], 1e-3)


@pytest.mark.slow
def test_a_sweep_of_two_by_two(tmp_path):
    grid = ["-p", "learning_rate", 0.001, 0.01, "-p", "batch_size", 32, 64]
    (tmp_path / "p.yaml").write_text("epochs: 2\nreplicas: 1\npreflight_tpu:\npatience: 3")
    done = cli("sweep", 14, *grid, "-f", tmp_path / "p.yaml", "--out", tmp_path / "s", "--jobs", 2)
    assert done.returncode == 0, done.stdout + done.stderr
    runs = json.loads(cli("compare", tmp_path / "s", "--json").stdout)
    names = {f"learning_rate={run['learning_rate']} batch_size={run['batch_size']}" for run in runs}
    assert len(names) == 4 and {run["name"] for run in runs} == names
    scores = [run["validation_accuracy"] for run in runs]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.slow
def test_lesson_8_records_the_optimizer_that_it_trains_with(tmp_path):
    done = cli("run", 8, "-p", "model", "mlp", "-p", "epochs", 1, "--out", tmp_path)
    assert done.returncode == 0, done.stdout
    assert json.loads(next(tmp_path.glob("*/results.json")).read_text())["optimizer"] == "Adam"
