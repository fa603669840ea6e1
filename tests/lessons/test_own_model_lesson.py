"""Lesson 14 with a reader's data, models and edits."""

import csv
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import keras
import nbformat
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from conftest import cli, run
from image_folders import NAMES, write_clean, write_competition, write_files, write_untidy
from lesson_parts import command_for
from test_release import RELEASES

import nbhelpers
from nbhelpers.tools.lessons import tagged
from scripts.cells import execute, twin_of

FASHION = nbhelpers.load_data("fashion_mnist")
X, Y = FASHION.x_train, FASHION.y_train
later_lesson, slow = pytest.mark.later_lesson, pytest.mark.slow
QUICKLY = {"replicas": 1, "preflight_tpu": None}
DEFINITIONS = ("drive", "data", "model", "batches", "numbers")


class Notebook(dict):
    """The lesson's variables in this process, after its set-up."""

    def __init__(self, **parameters):
        self.cells = twin_of(14)
        self.run("parameters")
        self.update(QUICKLY | parameters)
        self.run("setup", "imports")

    def run(self, *tags):
        for tag in tags:
            [cell] = tagged(self.cells, tag)
            execute(cell.source, self)
        return self

    def edit(self, tag, old, new):
        [cell] = tagged(self.cells, tag)
        assert old in cell.source
        cell.source = cell.source.replace(old, new)
        return self


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    keras.distribution.set_distribution(None)
    keras.config.set_dtype_policy("float32")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return str(write_clean(tmp_path_factory.mktemp("photos"), X[:120], Y[:120]))


def run_lesson(out, notebook=None, **parameters):
    out.mkdir(exist_ok=True)
    nbformat.write(notebook or twin_of(14), out / "copy.ipynb")
    done = cli(*command_for(out / "copy.ipynb", out, **parameters))
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((out / "copy" / "results.json").read_text()), done.stdout


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("preflight_method", "guess"),
        ("submission", "logits"),
        ("patience", 0),
        ("model", "MobileNetV9"),
        ("photo", "missing.jpg"),
    ],
)
def test_a_bad_parameter_is_refused_before_any_image_is_read(name, value):
    with pytest.raises(AssertionError, match=name):
        Notebook(**{name: value})


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"batch_size": 15, "replicas": 2}, "does not divide over 2 replicas"),
        ({"batch_size": 128}, r"more than the \d+ training examples"),
    ],
)
def test_a_batch_that_cannot_be_made_is_refused(photos, given, said):
    with pytest.raises(AssertionError, match=said):
        Notebook(data=photos, **given).run(*DEFINITIONS)["choose_numbers"]()


@pytest.mark.parametrize("last_layer", ["Dense(classes - 1,", "Dense(classes, 'sigmoid',"])
def test_outputs_that_do_not_fit_the_labels_are_refused(photos, last_layer):
    lesson = Notebook(data=photos).edit("model", "Dense(classes,", last_layer)
    with pytest.raises(AssertionError, match=r"End the model with Dense\(10\)"):
        lesson.run(*DEFINITIONS, "training")


def test_own_data_gets_the_same_numbers_on_a_cpu_unless_a_trial_is_asked_for(tmp_path):
    large = X[:900].repeat(3, axis=1).repeat(3, axis=2)
    np.savez(tmp_path / "d.npz", x_train=large, y_train=Y[:900], x_test=large[:50], y_test=Y[:50])
    lesson = Notebook(data="d.npz").run(*DEFINITIONS)
    assert lesson["train_set"].image_shape == (84, 84, 3)

    def schedule(**changes):
        lesson.update(changes)
        numbers = lesson["choose_numbers"]()
        return numbers.trial, numbers.epochs, numbers.steps_per_epoch, numbers.batch_size

    assert schedule() == schedule(preset="full") == (False, 30, 900 // 64, 64)
    assert schedule(preset="quick") == (True, 2, 6, 64)
    assert schedule(preset="quick", checkpoint_dir="saved") == (False, 30, 900 // 64, 64)


def test_a_pass_has_each_image_once_and_resumes_anywhere(photos):
    lesson = Notebook(data=photos).run(*DEFINITIONS)
    truth = lesson["train_set"].labels

    def batches(first_step, steps, size):
        return list(lesson["batches_for"](first_step, steps, size).take(steps).as_numpy_iterator())

    (images, first), (_, second) = batches(0, 2, len(truth))
    assert sorted(first) == sorted(second) == sorted(truth) and list(first) != list(second)
    assert (images.min(), images.max()) == (0, pytest.approx(1))
    unbroken = batches(0, 20, 16)
    tf.random.set_seed(5)
    np.testing.assert_equal(batches(7, 13, 16), unbroken[7:])


@later_lesson
@pytest.mark.both_backends
def test_the_training_cell_repeats_itself_and_its_scores_leave_out_the_padding(photos, capsys):
    given = {"image_size": 8, "batch_size": 16, "epochs": 1, "steps_per_execution": 4}
    lesson = Notebook(data=photos, replicas=2, **given).run(*DEFINITIONS, "estimate")
    assert re.search(r"1 epochs of 6 batches.*\nEstimated from 9 steps", capsys.readouterr().out)
    assert lesson["estimated_seconds"] == pytest.approx(6 * lesson["clock"].seconds_per_step)

    first = lesson.run("training")["history"]
    assert lesson.run("training", "scoring")["history"] == first
    assert (lesson["start"], int(lesson["net"].optimizer.iterations.numpy())) == (0, 6)

    split = lesson["held_out"]["validation"]
    images, truth = next(split.examples().batch(1000).as_numpy_iterator())
    logits = np.asarray(lesson["net"](images / np.float32(255)))
    loss = np.mean(keras.losses.sparse_categorical_crossentropy(truth, logits, from_logits=True))
    exact = {"loss": float(loss), "accuracy": np.mean(logits.argmax(axis=1) == truth)}
    np.testing.assert_allclose(lesson["outputs"]["validation"], logits, atol=1e-5)
    for name, value in exact.items():
        assert lesson["scores"]["validation"][name] == pytest.approx(value, 1e-5)
        assert first[f"val_{name}"] == pytest.approx([value], 1e-5)

    lesson["learning_rate"] = 1e38
    with pytest.raises(FloatingPointError):
        lesson.run("training")
    with pytest.raises(AssertionError, match="Training did not finish"):
        lesson.run("scoring")


@pytest.fixture
def patients(tmp_path):
    """Twenty patients to train on, with six images each, and a labelled test split of others."""
    names = [f"{row}.png" for row in range(150)]
    write_files(tmp_path / "d" / "images", names, X)
    table = pd.DataFrame({"id": names, "label": np.arange(150) % 2, "patient": np.arange(150) // 6})
    table[:120].to_csv(tmp_path / "d" / "train.csv", index=False)
    table[120:].to_csv(tmp_path / "d" / "test.csv", index=False)
    return "d"


@pytest.mark.parametrize("choice", [{"patience": 2}, {"min_accuracy": 0.5}], ids=str)
def test_the_split_that_makes_choices_holds_whole_patients(patients, choice):
    splits = Notebook(data=patients, group_column="patient", **choice).run("data")["dataset"].splits
    train, validation = (
        {int(Path(name).stem) // 6 for name in splits[each].names}
        for each in ("train", "validation")
    )
    assert validation and not train & validation and train | validation == set(range(20))


def test_patients_are_not_split_for_want_of_group_column(patients):
    with pytest.raises(ValueError, match="group_column"):
        Notebook(data=patients, patience=2).run("data")


def on_colab(monkeypatch, mount, **parameters):
    colab = SimpleNamespace(drive=SimpleNamespace(mount=mount))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    lesson = Notebook(**parameters)
    lesson["settings"] = replace(lesson["settings"], platform="Colab")
    return lesson


@pytest.mark.parametrize(
    ("checkpoint_dir", "mounts"),
    [(None, True), ("", True), ("/content/drive/MyDrive/run", True), ("elsewhere", False)],
)
def test_colab_mounts_drive_to_start_or_to_resume_there(monkeypatch, checkpoint_dir, mounts):
    mounted = []
    on_colab(monkeypatch, mounted.append, checkpoint_dir=checkpoint_dir).run("drive")
    assert mounted == ["/content/drive"] * mounts


def test_colab_without_drive_stops_and_asks_where(monkeypatch):
    def decline(_):
        raise ValueError("mount failed")

    with pytest.raises(nbhelpers.SetupError, match=r"mount failed.*set checkpoint_dir"):
        on_colab(monkeypatch, decline).run("drive")


@later_lesson
def test_colab_saves_on_drive_and_prints_what_resumes_it(photos, tmp_path, monkeypatch, capsys):
    def mount(folder):
        Path(folder, "MyDrive").mkdir(parents=True)

    lesson = on_colab(monkeypatch, mount, data=photos, image_size=8, epochs=1)
    lesson.edit("drive", "/content/drive", str(tmp_path / "drive")).run(*DEFINITIONS, "training")
    printed = re.search('checkpoint_dir="(.*)"', capsys.readouterr().out)[1]
    assert list(map(str, tmp_path.glob("drive/MyDrive/checkpoints-2*"))) == [printed]
    assert not list(tmp_path.glob("outputs/*/checkpoints*"))

    lesson["checkpoint_dir"] = printed
    assert lesson.run("training")["start"] == 1


OWN_LAYER = """
@keras.saving.register_keras_serializable()
class Halve(layers.Layer):
    def call(self, x):
        return x / 2


def own_model(image_shape, classes):
    return keras.Sequential(
        [keras.Input(image_shape), Halve(), layers.Flatten(), layers.Dense(classes)]
    )
"""


@pytest.mark.both_backends
@pytest.mark.parametrize(
    "has_own_layer", [pytest.param(False, marks=later_lesson), pytest.param(True, marks=slow)]
)
def test_the_saved_model_is_the_trained_one_in_float32(photos, has_own_layer, capsys):
    lesson = Notebook(data=photos, image_size=8, epochs=1, replicas=2).run(*DEFINITIONS)
    if has_own_layer:
        execute(OWN_LAYER, lesson)
    keras.config.set_dtype_policy("mixed_bfloat16")
    distribution = keras.distribution.distribution()
    lesson.run("training", "scoring", "export")
    assert keras.config.dtype_policy().name == "mixed_bfloat16"
    assert keras.distribution.distribution() is distribution
    assert ("Exporting from here" in capsys.readouterr().out) == has_own_layer

    folder = lesson["export"] / "saved_model"
    images, _ = next(lesson["held_out"]["validation"].examples().batch(7).as_numpy_iterator())
    served = tf.saved_model.load(str(folder))
    logits = served.serve(images / np.float32(255))
    assert logits.dtype == tf.float32
    np.testing.assert_allclose(logits, lesson["outputs"]["validation"][:7], atol=0.05)
    # JAX's own export is one such op, which an older TensorFlow cannot read.
    assert has_own_layer or b"XlaCallModule" not in (folder / "saved_model.pb").read_bytes()


@slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_a_competition_with_only_data_set(tmp_path, backend):
    root = write_competition(tmp_path / "d", X[:5000], Y[:5000], FASHION.x_test[:500])
    results, said = run_lesson(tmp_path / "out", data=root, backend=backend)
    assert results["validation_accuracy"] >= 0.8
    assert results["history"]["val_accuracy"][-1] == pytest.approx(results["validation_accuracy"])
    assert (results["preset"], results["steps_per_epoch"]) == ("full", 4000 // 64)
    assert said.index("train: 4,000 images") < said.index("Estimated from") < said.index("Train\n")

    sample = pd.read_csv(root / "sample_submission.csv", dtype=str)
    ours = pd.read_csv(tmp_path / "out" / "copy" / "submission.csv", dtype=str)
    assert list(ours) == list(sample) and ours["Image_ID"].equals(sample["Image_ID"])
    truth = [NAMES[FASHION.y_test[int(image_id)]] for image_id in ours["Image_ID"]]
    assert np.mean(ours["Label"] == truth) >= 0.8


@pytest.mark.slow
def test_the_released_lessons_checkpoint_resumes(tmp_path):
    """Release 0.1.0 wrote it after the first epoch, with these data and parameters."""
    saved = shutil.copytree(RELEASES["0.1.0"] / "lesson-14-checkpoints", tmp_path / "saved")
    parameters = {"image_size": 8, "batch_size": 16, "epochs": 3, "checkpoint_dir": saved}
    data = write_clean(tmp_path / "photos", X[:120], Y[:120])
    results, _ = run_lesson(tmp_path / "out", data=data, **parameters, **QUICKLY)
    assert (results["start_step"], results["steps"]) == (6, 18)
    assert results["history"]["epoch"] == [2, 3]


@slow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_a_softmax_with_class_weights_and_patience_resumes_exactly(tmp_path, backend):
    notebook = twin_of(14)
    [model] = tagged(notebook, "model")
    model.source = model.source.replace("Dense(classes,", "Dense(classes, 'softmax',")
    data = write_clean(tmp_path / "d", X[:600], Y[:600])
    options = {"data": data, "backend": backend, "epochs": 6, "patience": 2, **QUICKLY}
    options |= {"balance_classes": True, "checkpoint_dir": tmp_path / "saved"}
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
    [recipe] = tagged(notebook, "classify")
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
    [cell], names = tagged(twin_of(14), "classify"), {}
    exec(cell.source.removesuffix("classify(export, photo_file)"), names)
    folder = write_untidy(tmp_path / "photos", X[:70], Y[:70])
    dataset = nbhelpers.load_images(folder, tmp_path / "shards", side)
    about = {"image_shape": [side, side, 3], "grey_bits": dataset.grey_bits}
    files = {file.name: file for file in folder.glob("[!_]*/[0-9]*")}
    split = dataset.splits["train"]
    for name, (image, _) in zip(split.names, split.examples(), strict=True):
        prepared = names["prepare"](files[Path(name).name], about)
        np.testing.assert_allclose(prepared * 255, image, 1e-6)


@slow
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
