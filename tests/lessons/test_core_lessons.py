"""Lessons 0 to 6: their cells carry over to other models, to other devices and to a second try."""

import ast
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import BACKEND, run
from keras import layers
from lesson_parts import run_tagged, run_whole
from stand_ins import report_two

import nbhelpers
from nbhelpers import datasets, devices
from nbhelpers.settings import Settings
from nbhelpers.tools.lessons import all_lessons, cells_of, declared_parameters, tagged
from scripts.cells import execute, run_cells, twin_of

later_lesson, slow = pytest.mark.later_lesson, pytest.mark.slow
SHORT = {"preset": "quick", "epochs": 1, "steps_per_epoch": 4, "steps_per_execution": 2}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    keras.config.set_dtype_policy("float32")  # Lesson 3 sets another on a TPU.
    keras.distribution.set_distribution(None)


@pytest.mark.parametrize("number", [*range(1, 7), 13, 15])
def test_a_lesson_uses_at_most_six_of_our_names(number):
    _, _, *cells, _ = (cell.source for cell in cells_of(twin_of(number), "code"))
    code = ast.parse("\n".join(cell for cell in cells if not cell.startswith("%%")))
    ours = {
        node.attr
        for node in ast.walk(code)
        if isinstance(node, ast.Attribute)
        and getattr(node.value, "id", "") in ("nbhelpers", "settings", "sample", "timer")
    }
    ours -= {"plots", "exercises", "connect", "device", "preset", "draft", "backend"}
    ours -= {"x_train", "y_train", "x_test", "y_test"}  # Keras's own names for those arrays.
    assert len(ours) <= 6, ours


@pytest.mark.parametrize("number", range(23))
def test_papermill_lists_every_parameter_with_its_type(number):
    import papermill

    found = papermill.inspect_notebook(lesson := all_lessons()[number])
    assert list(found) == declared_parameters(lesson)
    assert "None" not in {each["inferred_type_name"] for each in found.values()}


@pytest.mark.parametrize("tag", ["data", "model"])
def test_the_three_ways_of_training_share_a_cell(tag):
    assert len({tagged(twin_of(number), tag)[0].source for number in (3, 4, 5)}) == 1


def regression():
    random = np.random.default_rng(0)
    x = {name: random.normal(size=(101, 3)).astype("float32") for name in ("rooms", "street")}
    y = x["rooms"][:, :2] - x["street"][:, 1:]

    def new_model():
        inputs = {name: keras.Input((3,), name=name) for name in x}
        hidden = layers.Concatenate()(list(inputs.values()))
        for _ in range(3):  # Two large kernels of one shape, which lesson 5 compiles apart.
            hidden = layers.Dense(150, "tanh", kernel_regularizer=keras.regularizers.L2(1e-3))(
                hidden
            )
        return keras.Model(inputs, layers.Dense(2)(hidden))

    return x, y, new_model, keras.losses.MeanSquaredError(), keras.metrics.MeanAbsoluteError


def segmentation():
    x = nbhelpers.load_data("mnist").x_train[:101] / np.float32(255)
    y = np.digitize(x[..., 0], [0.1, 0.9]).astype("int32")  # Paper, a stroke's edge, its middle.

    def new_model():
        convolutions = [layers.Conv2D(4, 3, padding="same", activation="tanh"), layers.Conv2D(3, 1)]
        return keras.Sequential([keras.Input((28, 28, 1)), *convolutions])

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return x, y, new_model, loss, lambda: keras.metrics.MeanIoU(3, name="iou", sparse_y_pred=False)


def digits():
    names = run_cells(3, "model", keras=keras, layers=layers, model=None)
    sample = nbhelpers.load_data("mnist")
    x, y = sample.x_train[:101] / np.float32(255), sample.y_train[:101]
    return x, y, names["new_model"], names["loss"], lambda: names["new_metrics"]()[0]


def trained(number, replicas, task, new_optimizer):
    """The lesson's recipe, in which a reader has replaced the data cell and the model cell."""
    x, y, new_model, loss, new_metric = task()
    examples = tf.data.Dataset.from_tensor_slices((x, y))
    (folder := Path(f"on-{replicas}")).mkdir(exist_ok=True)
    strategy = nbhelpers.cpu_strategy(replicas)
    settings = SimpleNamespace(connect=lambda: strategy, device="cpu", preset="", draft=folder)
    names = run_cells(number, "parameters", settings=settings)
    names |= {"epochs": 2, "steps_per_epoch": 3, "steps_per_execution": 3, "batch_size": 16}
    names |= {
        "train_examples": examples.take(48),
        "validation_examples": examples.skip(48).take(16),
    }
    names |= {"test_examples": examples.skip(64), "new_model": new_model, "loss": loss}
    names |= {"new_metrics": lambda: [new_metric()], "new_optimizer": lambda _: new_optimizer()}
    for cell in tagged(twin_of(number), "recipe"):
        if not {"data", "model"}.intersection(cell.metadata.tags):
            execute(cell.source, names)
    return names, keras.saving.load_model(folder / "model.keras", compile=False)


@pytest.mark.parametrize(
    ("number", "task"),
    [
        (3, segmentation),
        *(pytest.param(number, regression, marks=later_lesson) for number in (4, 5)),
        *(pytest.param(number, segmentation, marks=slow) for number in (4, 5)),
        *(pytest.param(number, digits, marks=slow) for number in (3, 4, 5)),
        pytest.param(3, regression, marks=slow),
    ],
)
def test_one_replica_and_eight_train_and_score_alike(number, task):
    def sgd():
        return keras.optimizers.SGD(0.05, momentum=0.5)

    (on_one, from_one), (on_eight, from_eight) = (trained(number, n, task, sgd) for n in (1, 8))
    assert nbhelpers.largest_difference(from_one.get_weights(), from_eight.get_weights()) < 1e-5
    for key in ("loss", "val_loss"):
        assert on_eight["history"][key] == pytest.approx(on_one["history"][key], rel=1e-5)

    # The 37 test examples fill no whole batch. Plain Keras takes them in one.
    x, y = next(iter(on_one["test_examples"].batch(37)))
    for names, saved in ((on_one, from_one), (on_eight, from_eight)):
        saved.compile(loss=names["loss"], metrics=names["new_metrics"]())
        assert names["test"] == pytest.approx(saved.test_on_batch(x, y, return_dict=True), rel=1e-4)

    # And the steps are those of plain Keras, on the batches that the cell made.
    keras.utils.set_random_seed(0)
    plain = on_one["new_model"]()
    before = plain.get_weights()
    assert nbhelpers.largest_difference(before, from_one.get_weights()) > 1e-3
    if number != 3:  # That is fit itself, which draws another order from the same seed.
        plain.compile(sgd(), on_one["loss"])
        order = on_one["train_examples"].shuffle(60_000, seed=0).repeat().batch(16)
        for x, y in order.take(6):
            plain.train_on_batch(x, y)
        assert nbhelpers.largest_difference(plain.get_weights(), from_one.get_weights()) < 1e-5


@slow
def test_clipping_the_sum_works_under_fit():
    given = {"keras": keras, "tf": tf, "compare": lambda *_, **__: None, "squared_error": None}
    clips_the_sum = run_cells(4, "clipping", **given)["ClipsTheSum"]
    keras.saving.register_keras_serializable("tests")(clips_the_sum)
    _, on_eight = trained(3, 8, regression, lambda: clips_the_sum(0.05))
    _, on_one = trained(3, 1, regression, lambda: keras.optimizers.SGD(0.05, global_clipnorm=1.0))
    assert nbhelpers.largest_difference(on_one.get_weights(), on_eight.get_weights()) < 1e-5


def test_each_replica_draws_its_own_noise_at_every_step():
    eight = nbhelpers.cpu_strategy(8)
    with eight.scope():
        net = keras.Sequential([keras.Input((4,)), layers.GaussianNoise(1.0, seed=0)])
    run_cells(4, "seeds")["separate_seeds"](eight, net)

    @tf.function
    def draw():
        return eight.run(lambda: net(tf.zeros((1, 4)), training=True))

    drawn = [share for _ in range(3) for share in eight.experimental_local_results(draw())]
    assert len({share.numpy().tobytes() for share in drawn}) == 24


@later_lesson
@pytest.mark.parametrize("number", [3, *(pytest.param(n, marks=slow) for n in (4, 5))])
def test_stepping_through(number):
    names = run_whole(number, replicas=2, batch_size=32, **SHORT)
    first = names["results"]
    run_tagged(number, names, "training", "saving", "bookkeeping")
    assert names["results"]["test_loss"] == pytest.approx(first["test_loss"], rel=1e-5)

    changed = {"epochs": 2, "batch_size": 64, "learning_rate": 0.001, "model": "mlp", "seed": 1}
    names |= changed
    run_tagged(number, names, "training")
    with pytest.raises(AssertionError, match="has not been scored"):
        run_tagged(number, names, "bookkeeping")
    names |= {"epochs": 7, "batch_size": 2, "seed": 9}  # Typed, and never trained with.
    run_tagged(number, names, "saving", "bookkeeping")
    assert names["results"].items() >= (changed | {"steps": 8}).items()

    def press_stop():
        raise KeyboardInterrupt

    saved = (names["folder"] / "model.keras").read_bytes()
    for fault, error in (
        ({"batch_size": 33}, pytest.raises(AssertionError, match="does not divide over 2")),
        ({"learning_rate": 1e30}, pytest.raises(AssertionError, match="not finite")),
        ({"new_model": press_stop}, pytest.raises(KeyboardInterrupt)),
    ):
        tried = names | {"batch_size": 32}
        run_tagged(number, tried, "model")  # So that its functions read this copy's parameters.
        tried |= fault
        with error:
            run_tagged(number, tried, "training")
        with pytest.raises(AssertionError, match="Training did not finish"):
            run_tagged(number, tried, "saving")
    assert (names["folder"] / "model.keras").read_bytes() == saved


@pytest.mark.parametrize("number", [3, 4, 5, 6])
def test_full_data_that_is_out_of_reach_stops_the_set_up(number, monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(datasets, "check_reachable", mock.Mock(side_effect=OSError("offline")))
    names = run_cells(number, "parameters") | {"preset": "full"}
    with pytest.raises(nbhelpers.DataError, match="cannot be downloaded"):
        run_tagged(number, names, "setup")


@pytest.mark.jax
def test_the_quickstart_takes_its_sample_only_when_asked_to(monkeypatch):
    names = run_cells(0, "parameters", "setup")
    assert os.environ["MNIST_FILE"] == str(names["sample"])
    run_tagged(0, names | {"preset": "full"}, "setup")
    assert "MNIST_FILE" not in os.environ
    monkeypatch.setenv("MNIST_FILE", "mine.npz")
    run_tagged(0, names, "setup")
    assert os.environ["MNIST_FILE"] == "mine.npz"


def test_none_is_refused_where_the_page_shows_a_number():
    with pytest.raises(nbhelpers.ParameterError, match="epochs cannot be None"):
        run_tagged(3, run_cells(3, "parameters") | {"epochs": None}, "setup")


def test_lesson_10_asks_for_a_restart_when_its_backend_is_changed():
    names = run_cells(10, "parameters", "setup", "checker")
    names["backend"] = "jax"
    with pytest.raises(nbhelpers.ParameterError, match="Restart the kernel"):
        names["preflight"](names["classifier"]((4,)), "v5e-1", 8)


@slow
def test_lesson_6_serves_lesson_5s_model_and_trains_nothing(monkeypatch):
    lesson_5 = run_whole(5, replicas=2, **SHORT | {"steps_per_epoch": 20})["results"]
    monkeypatch.delattr(Settings, "connect")
    monkeypatch.setattr(keras.Model, "fit", None)
    names = run_whole(6, model_file="outputs/05_multi_step/model.keras", preset="quick")
    results = names["results"]
    assert (results["steps"], (names["folder"] / "digits.keras").exists()) == (0, False)
    assert results["test_accuracy"] == pytest.approx(lesson_5["test_accuracy"], abs=1e-6)
    assert results["test_loss"] == pytest.approx(lesson_5["test_loss"], rel=1e-4)

    served = tf.saved_model.load(str(names["folder"] / "server"))
    answers = np.argmax(served.serve(names["x_test"]), axis=1)
    assert np.mean(answers == names["y_test"]) == results["test_accuracy"]


@pytest.mark.both_backends
def test_a_model_from_a_tpu_is_served_in_float32_at_any_batch_size():
    keras.config.set_dtype_policy("mixed_bfloat16")
    nested = keras.Sequential([layers.TimeDistributed(layers.Dense(4)), layers.Flatten()])
    mixed = keras.Sequential([keras.Input((28, 28, 1), batch_size=32), nested, layers.Dense(10)])
    keras.config.set_dtype_policy("float32")
    shipped = run_cells(6, "for-server", keras=keras, layers=layers)["for_server"](mixed)

    pixels = nbhelpers.load_data("mnist").x_test[:3]
    kernel, bias, last_kernel, last_bias = mixed.get_weights()
    exact = (pixels / 255 @ kernel + bias).reshape(3, -1) @ last_kernel + last_bias
    assert np.abs(shipped(pixels) - exact).max() < 1e-5


@later_lesson
def test_an_export_that_litert_cannot_make_is_reported_and_leaves_no_old_file():
    pixels = keras.Input((28, 28), dtype="uint8", name="pixels")
    keras.Model(pixels, layers.LSTM(2)(layers.Rescaling(1 / 255)(pixels))).save("server.keras")
    Path("model.tflite").write_text("an earlier model's")
    script = tagged(twin_of(6), "export")[0].source.partition("\n")[2]
    done = run(sys.executable, "-c", script, env={"JAX_PLATFORMS": "cpu"})
    assert (done.returncode, "could not write model.tflite" in done.stdout) == (0, True)
    assert (Path("server").is_dir(), Path("model.tflite").exists()) == (True, False)


@later_lesson
@pytest.mark.parametrize(
    ("number", "kind"),
    [
        *((n, kind) for n in (1, 2, 3) for kind in ("tpu", "gpu")),
        *(pytest.param(n, kind, marks=slow) for n in (4, 5, 6) for kind in ("tpu", "gpu")),
        pytest.param(8, "tpu", marks=slow),
    ],
)
def test_a_lesson_reaches_its_end_on_devices_that_are_reported_as(number, kind, monkeypatch):
    report_two(kind, monkeypatch)
    names = run_whole(number, **SHORT)
    results = names["results"]
    assert (results["device"], results["replicas"]) == (kind, 2)
    if number in (3, 4, 5, 6):
        assert (results["model"], results["batch_size"], results["steps"]) == ("small_cnn", 256, 4)
    if number == 3:
        assert names["net"].layers[0].compute_dtype == {"tpu": "bfloat16", "gpu": "float32"}[kind]
    if number == 8:
        assert results["estimated_step_seconds"] is None


@slow
def test_the_stand_in_for_gpus_has_the_fault_that_connect_avoids(monkeypatch):
    report_two("gpu", monkeypatch)
    monkeypatch.setattr(Settings, "connect", lambda _: tf.distribute.MirroredStrategy())
    with pytest.raises(tf.errors.InvalidArgumentError, match="You must feed a value"):
        run_whole(3, **SHORT)


@slow
@pytest.mark.jax
@pytest.mark.parametrize(("number", "kind"), [(0, "tpu"), (0, "gpu"), (6, "tpu")])
def test_a_lesson_on_jax_reaches_its_end_on_devices_reported_as(number, kind, monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda *_: kind)
    monkeypatch.setattr(Settings, "connect", lambda _: nbhelpers.cpu_strategy(2))
    results = run_whole(number, backend=BACKEND, **SHORT)["results"]
    assert (results["backend"], results["device"]) == ("jax", kind)
    if number == 6:
        assert max(results["prediction_gaps"].values()) < 1e-4 < results["litert_latency_ms"]["1"]
