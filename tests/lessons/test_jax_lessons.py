"""Lessons 11, 13 and 15: their cells carry over to other models, devices and a second try."""

import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from lesson_parts import run_tagged, run_whole
from test_core_lessons import SHORT, in_a_folder, regression, segmentation  # noqa: F401

import nbhelpers
from nbhelpers.tools.lessons import tagged
from scripts.cells import execute, run_cells, twin_of

on_jax, later_lesson = pytest.mark.jax, pytest.mark.later_lesson
each_way_of_training = pytest.mark.parametrize("number", [13, 15])


@pytest.mark.parametrize("tag", ["connect", "loading", "data", "batches", "labels"])
def test_the_two_ways_of_training_share_a_cell(tag):
    assert len({tagged(twin_of(number), tag)[0].source for number in (13, 15)}) == 1


def recipe_for(number, replicas, task):
    """The recipe up to its training cell, with a reader's data and model in place of the page's."""
    x, y, new_model, loss, new_metric = task()
    (folder := Path(f"on-{replicas}")).mkdir(exist_ok=True)
    names = run_cells(number, "parameters", settings=SimpleNamespace(device="cpu", draft=folder))
    names |= {"epochs": 2, "steps_per_epoch": 3, "steps_per_execution": 2, "batch_size": 16}
    names |= {"replicas": replicas, "new_model": new_model, "loss": loss}
    names["new_metrics"] = lambda: [new_metric()]
    names["new_optimizer"] = lambda _: keras.optimizers.SGD(0.05, momentum=0.5)
    for part, rows in (("train", np.s_[:48]), ("validation", np.s_[48:59]), ("test", np.s_[64:])):
        names[f"{part}_examples"] = jax.tree.map(lambda array, rows=rows: array[rows], (x, y))
    for cell in tagged(twin_of(number), "recipe"):
        if not {"data", "model", "training", "saving"}.intersection(cell.metadata.tags):
            execute(cell.source, names)
    return names


@on_jax
@each_way_of_training
@pytest.mark.parametrize("task", [regression, pytest.param(segmentation, marks=later_lesson)])
def test_eight_replicas_train_and_score_as_plain_keras_does_on_one(number, task):
    names = recipe_for(number, 8, task)
    run_tagged(number, names, "training", "saving")

    keras.distribution.set_distribution(None)
    keras.utils.set_random_seed(0)
    plain, order = names["new_model"](), names["shuffled_rows"](48, 16, 0)
    before = plain.get_weights()
    plain.compile(names["new_optimizer"](6), names["loss"], metrics=names["new_metrics"]())
    batches = (names["take"](names["train_examples"], rows) for rows in order)
    history = plain.fit(batches, epochs=2, steps_per_epoch=3, shuffle=False, verbose=0).history

    saved = keras.saving.load_model(names["folder"] / "model.keras", compile=False).get_weights()
    assert nbhelpers.largest_difference(saved, before) > 1e-3
    assert nbhelpers.largest_difference(saved, plain.get_weights()) < 1e-5
    assert names["history"]["loss"] == pytest.approx(history["loss"], rel=1e-4)
    exact = plain.evaluate(*names["test_examples"], 37, verbose=0, return_dict=True)
    assert names["test"] == pytest.approx(exact, rel=1e-4)


@on_jax
@each_way_of_training
@pytest.mark.parametrize(("part", "label"), [("train", 3), ("validation", -1), ("test", 255)])
def test_a_label_out_of_range_is_named_before_training(number, part, label):
    names = recipe_for(number, 1, segmentation)
    names[f"{part}_examples"][1][-1, 5, 5] = label
    with pytest.raises(AssertionError, match=f"A label is {label}, .* from 0 to 2"):
        run_tagged(number, names, "training")
    names["loss"] = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=label)
    names["check_labels"](names["new_model"]())


@on_jax
@later_lesson
@pytest.mark.parametrize("number", [13, pytest.param(15, marks=pytest.mark.slow)])
def test_stepping_through(number):
    names = run_cells(number, "parameters") | SHORT | {"replicas": 2, "batch_size": 32}
    run_tagged(number, names, "setup", "loading", "recipe")
    first = names["test"]
    run_tagged(number, names, "training", "saving")
    assert names["test"] == first

    names |= {"epochs": 2, "batch_size": 64}
    run_tagged(number, names, "training")
    assert (names["used"]["batch_size"], names["test"]) == (64, None)
    assert names["net"].optimizer.iterations.numpy() == 8

    stop = mock.Mock(side_effect=KeyboardInterrupt)
    for fault, error in (
        ({"batch_size": 33}, pytest.raises(AssertionError, match="does not divide over 2")),
        ({"batch_size": 20_000}, pytest.raises(AssertionError, match="larger than the 10,976")),
        ({"learning_rate": 1e30}, pytest.raises(AssertionError, match="not finite")),
        ({"shuffled_rows": stop}, pytest.raises(KeyboardInterrupt)),
    ):
        with mock.patch.dict(names, fault):
            with error:
                run_tagged(number, names, "training")
            with pytest.raises(AssertionError, match="Training did not finish"):
                run_tagged(number, names, "saving")

    names["model"] = "mlp" if number == 13 else "small_cnn"  # Nothing of the stopped run is kept.
    run_tagged(number, names, "training", "saving", "proof")


@on_jax
@pytest.mark.slow
@each_way_of_training
def test_on_devices_that_are_reported_as_a_tpu_it_trains_in_bfloat16_for_lesson_6(number):
    names = run_cells(number, "parameters") | SHORT | {"replicas": 2}
    run_tagged(number, names, "setup", "connect")
    names["hardware"] = "tpu"
    for cell in [each for each in twin_of(number).cells if each.cell_type == "code"][3:]:
        execute(cell.source, names)
    assert (names["results"]["batch_size"], names["results"]["steps"]) == (256, 4)

    file = names["settings"].folder / "model.keras"
    keras.config.set_dtype_policy("float32")
    keras.distribution.set_distribution(None)
    saved = keras.saving.load_model(file, compile=False)
    assert saved.layers[1].compute_dtype == "bfloat16"
    shipped = run_cells(6, "for-server", keras=keras, layers=keras.layers)["for_server"](saved)
    accuracy = np.mean(np.argmax(shipped(names["x_test"]), axis=1) == names["y_test"])
    assert accuracy == pytest.approx(names["results"]["test_accuracy"], abs=0.02)


@given(st.integers(1, 8), st.integers(8, 30), st.integers(0, 2**31 - 1))
def test_each_pass_gives_whole_batches_and_no_row_twice(size, count, seed):
    order = run_cells(13, "batches", np=np)["shuffled_rows"](count, size, seed)
    for _ in range(2):
        rows = np.stack([next(order) for _ in range(count // size)])
        assert len(np.unique(rows)) == count // size * size and rows.shape[1] == size


@settings(max_examples=8)
@given(st.integers(1, 8), st.integers(8, 30), st.integers(0, 25), st.integers(0, 2**31 - 1))
def test_lesson_11s_batches_from_a_step_equal_those_after_skipping_to_it(size, count, start, seed):
    batches_of = run_cells(11, "replayable", tf=tf)["replayable_batches"]

    def labels_from(step, steps):
        batches = batches_of(np.arange(count), np.arange(count), size, seed, step).take(steps)
        return [labels.tolist() for _, labels in batches.as_numpy_iterator()]

    assert labels_from(start, count) == labels_from(0, start + count)[start:]


def test_on_colab_lesson_11_saves_on_drive_or_stops(monkeypatch):
    drive, colab = mock.Mock(), SimpleNamespace(platform="Colab")
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=drive))
    names = run_cells(11, "parameters", "folder", settings=colab, nbhelpers=nbhelpers, time=time)
    assert names["lasting_folder"]().startswith("/content/drive/MyDrive/")
    drive.mount.side_effect = ValueError("mount failed")
    with pytest.raises(nbhelpers.SetupError, match="set checkpoint_dir"):
        names["lasting_folder"]()
    names["checkpoint_dir"] = "gs://mine/run"
    assert names["lasting_folder"]() == "gs://mine/run"


@pytest.mark.both_backends
@pytest.mark.slow
def test_lesson_11_resumes_its_own_run_with_the_same_validation_images():
    options = SHORT | {"replicas": 2, "batch_size": 32}
    whole = run_whole(11, **options | {"epochs": 2})["results"]
    names = run_whole(11, **options, checkpoint_dir="saved")
    names["epochs"] = 2
    run_tagged(11, names, "training", "scoring", "bookkeeping")
    assert (names["results"]["start_step"], names["results"]["held_out"]) == (4, 1024)
    assert names["results"]["validation_loss"] == pytest.approx(whole["validation_loss"], rel=1e-5)
