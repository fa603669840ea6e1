"""Readers change their models and parameters, press stop, and run cells again."""

import json
import os
import random
import signal
import sys
import threading

import keras
import numpy as np
import pytest
from conftest import BACKEND, run, tiny_data, tiny_model

import nbhelpers
from nbhelpers import largest_difference

pytestmark = pytest.mark.both_backends
X, Y = tiny_data()


def batches(start=0):
    return nbhelpers.training_batches(X, Y, 16, 0, start)


@pytest.mark.parametrize("change", ["lora", "head", "activation"])
def test_predict_follows_a_model_that_has_changed(change):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(3)])
    before = nbhelpers.predict(model, X)
    if change == "lora":
        model.layers[0].enable_lora(2)
    elif change == "head":
        model.pop()
        model.add(keras.layers.Dense(3))
    else:
        model.layers[0].activation = keras.activations.relu
    model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(X, Y, verbose=0)
    after = nbhelpers.predict(model, X)
    assert largest_difference([after], [model.predict(X, verbose=0)]) < 1e-5
    assert largest_difference([after], [before]) > 0.01


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "nadam", "lamb"])
def test_an_optimizer_that_cannot_move_bfloat16_weights_is_refused(optimizer):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, dtype="bfloat16")])
    model.compile(optimizer, "mse")
    with pytest.raises(nbhelpers.ParameterError, match="mixed_bfloat16"):
        nbhelpers.train(model, batches, 2)


def test_frozen_bfloat16_weights_may_sit_under_adam():
    frozen = keras.layers.Dense(8, dtype="bfloat16", trainable=False)
    model = keras.Sequential([keras.Input((4,)), frozen, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    before = model.get_weights()
    nbhelpers.train(model, batches, 2)
    assert largest_difference(before, model.get_weights()) > 0


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_nan_gets_advice_for_the_backend_in_use(replicas):
    with pytest.raises(FloatingPointError) as raised:
        nbhelpers.train(tiny_model(replicas), nbhelpers.training_batches(X * np.nan, Y, 16), 2)
    names_tensorflow = "tf." in str(raised.value) or "TensorFlow" in str(raised.value)
    assert names_tensorflow == (BACKEND == "tensorflow")
    assert ("jax_debug_nans" in str(raised.value)) == (BACKEND == "jax")


@pytest.mark.parametrize("presses", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_the_stop_button_leaves_a_model_that_predicts_and_trains_on(presses):
    moments = random.Random(presses)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A runner may ignore it.
    try:
        for number in range(presses):
            model = tiny_model(1 + number % 2, metrics=["accuracy"])
            stop = threading.Timer(moments.uniform(0, 1.5), os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                stop.start()
                nbhelpers.train(model, batches, 10**8, steps_per_execution=5, report_every=35)
            assert np.isfinite(nbhelpers.predict(model, X)).all()

            step = int(model.optimizer.iterations.numpy())
            nbhelpers.train(model, batches, step + 3, start_step=step)
            unbroken = tiny_model(1 + number % 2)
            nbhelpers.train(unbroken, batches, step + 3)
            assert largest_difference(model.get_weights(), unbroken.get_weights()) < 1e-4
    finally:
        signal.signal(signal.SIGINT, usual)


@pytest.mark.later_lesson
def test_train_runs_in_a_thread():
    model = tiny_model()
    thread = threading.Thread(target=nbhelpers.train, args=(model, batches, 3))
    thread.start()
    thread.join()
    assert model.optimizer.iterations.numpy() == 3


@pytest.fixture
def notebook(tmp_path):
    """The variables of a lesson 7 whose parameters' cell has run."""
    given = {"device": "cpu", "preset": "quick", "output_dir": str(tmp_path), "backend": BACKEND}
    yield given | {"replicas": 8, "epochs": 1, "batch_size": None}
    if BACKEND == "jax":
        keras.distribution.set_distribution(None)


def test_start_reads_only_the_names_that_the_lesson_declares(notebook):
    own = {"data": np.ones(3), "target_accuracy": "high", "labels": [1]}
    settings = nbhelpers.start("07_input_pipeline", notebook | own)
    assert (settings.parameters["epochs"], settings.parameters.keys() & own) == (1, set())
    with pytest.raises(nbhelpers.ParameterError, match="epochs must be"):
        nbhelpers.start("07_input_pipeline", notebook | {"epochs": 0})


@pytest.mark.parametrize(("name", "value"), [("replicas", 4), ("batch_size", 64), ("epochs", 2)])
def test_a_parameter_changed_after_set_up_says_what_to_rerun(notebook, name, value):
    settings, mnist = nbhelpers.start("07_input_pipeline", notebook), nbhelpers.load_data("mnist")
    notebook[name] = value
    for step in (
        settings.connect,
        lambda: nbhelpers.plan_training(settings, mnist, 8),
        lambda: nbhelpers.save_results(settings),
    ):
        with pytest.raises(nbhelpers.ParameterError, match=f"{name} was .* Run the set-up cell"):
            step()
    settings = nbhelpers.start("07_input_pipeline", notebook)
    plan = nbhelpers.plan_training(settings, mnist, settings.connect().num_replicas_in_sync)
    assert getattr(plan, name) == value


def test_a_plan_refuses_a_stale_parameter_that_its_lesson_reads_live(notebook):
    settings = nbhelpers.start("06_cpu_inference", notebook)
    notebook["epochs"] = 2
    settings.check_current()
    with pytest.raises(nbhelpers.ParameterError, match="epochs was 1"):
        nbhelpers.plan_training(settings, nbhelpers.load_data("mnist"), 8)


def test_results_count_the_epochs_that_were_really_trained(configure):
    settings, mnist = configure(epochs=1), nbhelpers.load_data("mnist")
    plan = nbhelpers.plan_training(settings, mnist, 1)
    assert nbhelpers.save_results(settings, plan, steps=3 * plan.steps)["epochs"] == 3


def test_a_folder_holds_one_runs_outputs(configure):
    folder = configure().folder
    (folder / "submission.csv").write_text("from an earlier run")
    (folder / "predictions.csv").write_text("from an earlier run")
    os.utime(folder / "predictions.csv", (0, 0))
    settings = configure()
    (folder / "predictions.csv").write_text("from this run")
    nbhelpers.save_results(settings)
    names = sorted(file.name for file in folder.glob("*.csv"))
    assert names == ["predictions.csv", "submission.previous.csv"]


def test_a_run_that_was_set_aside_is_not_compared(configure):
    settings = configure()
    results = nbhelpers.save_results(settings, replicas=1, examples_per_second=9, test_accuracy=1)
    older = results | {"examples_per_second": 5}
    (settings.folder / "results.previous.json").write_text(json.dumps(older))
    [run] = nbhelpers.compare_results(results, [settings.folder])
    assert run["examples_per_second"] == 9


def test_a_new_output_dir_releases_the_old_one(configure, tmp_path):
    first, second = (configure(output_dir=tmp_path / name).folder for name in ("first", "second"))
    lock = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), 6)"  # Or fail at once.
    assert [run(sys.executable, "-c", lock, each).returncode for each in (first, second)] == [0, 1]


@pytest.mark.skipif(BACKEND != "jax", reason="TensorFlow's own refusal is tested with set-up.")
@pytest.mark.parametrize(("lesson", "replicas"), [("00_quickstart", 4), ("13_keras_on_jax", 16)])
def test_devices_that_jax_can_no_longer_have_ask_for_a_restart(notebook, lesson, replicas):
    model = tiny_model()
    with pytest.raises(nbhelpers.SetupError, match=f"cannot have {replicas}. Restart the kernel"):
        nbhelpers.start(lesson, notebook | {"replicas": replicas})
    assert np.isfinite(model(X)).all()


def test_one_epoch_has_a_whole_number_on_its_axis(monkeypatch):
    import matplotlib.pyplot as plt

    monkeypatch.setattr(plt, "show", lambda: None)
    nbhelpers.plots.lines({"loss": {1: 0.5}}, "Loss", "epoch", "loss")
    low, high = plt.gca().get_xlim()
    assert [tick for tick in plt.gca().get_xticks() if low <= tick <= high] == [1]
    plt.close()
