"""Checkpoints of runs that change: phases, frozen weights, and callbacks with a memory."""

import json
import os
from functools import partial

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import tiny_data
from keras.callbacks import EarlyStopping, ModelCheckpoint
from test_checkpoints import contents

import nbhelpers
from nbhelpers import CheckpointError, Checkpoints, largest_difference

pytestmark = pytest.mark.both_backends
slow = partial(pytest.param, marks=pytest.mark.slow)


def tiny_model():
    """Under no strategy, so that it can be compiled again outside a scope."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit(model, callbacks, start, epochs, verbose=0):
    """One step an epoch, so steps and epochs are the same number."""
    options = {"initial_epoch": start, "epochs": epochs, "shuffle": False, "verbose": verbose}
    model.fit(*tiny_data(16), batch_size=16, callbacks=callbacks, **options)


def drive(model, callbacks, start, figures):
    """Call the callbacks as `fit` does, with chosen figures. A bias records the epoch."""
    running = keras.callbacks.CallbackList(callbacks, model=model, steps=1, epochs=99, verbose=0)
    model.stop_training = False
    running.on_train_begin()
    for epoch, figure in enumerate(figures, start):
        running.on_epoch_begin(epoch)
        model.weights[-1].assign(np.full(model.weights[-1].shape, epoch))
        running.on_epoch_end(epoch, {"val_loss": figure})
    running.on_train_end()


def epoch_in(file):
    with h5py.File(file) as weights:
        return weights["layers/dense_1/vars/1"][0]


def keep_best(folder, names, figures, mode="auto"):
    kinds = {
        "best": {"save_best_only": True, "mode": mode},
        "worst": {"save_best_only": True, "mode": "max"},
        "last": {},
    }
    callbacks = [
        ModelCheckpoint(folder / f"{name}.weights.h5", save_weights_only=True, **kinds[name])
        for name in names
    ]
    checkpoints = Checkpoints(folder, model := tiny_model(), callbacks=callbacks)
    drive(model, [*callbacks, checkpoints], checkpoints.restore(), figures)
    return epoch_in(folder / "best.weights.h5")


@pytest.mark.parametrize(
    ("before", "after"),
    [("best last", "best last"), slow("best last", "last best"), slow("best worst", "best worst")],
)
def test_two_callbacks_of_one_kind_each_keep_their_own_best(tmp_path, before, after):
    assert keep_best(tmp_path, before.split(), [3, 1, 5]) == 1
    assert keep_best(tmp_path, after.split(), [2]) == 1
    assert keep_best(tmp_path, after.split(), [0.5]) == 4


@pytest.mark.parametrize(
    ("names", "shared", "mode", "figures", "best_epoch"),
    [
        ("best last", {}, "auto", [2, 4], 1),
        ("best last", {}, "auto", [0.5, 0.7], 3),
        slow("best last", {}, "max", [4], 2),
        slow("best worst", {"best": 5}, "auto", [2], 1),
    ],
)
def test_a_best_figure_that_a_release_lost_is_found_in_the_history(
    tmp_path, names, shared, mode, figures, best_epoch
):
    keep_best(tmp_path, names.split(), [3, 1, 5], mode)
    as_released = {"ModelCheckpoint val_loss": shared}  # The memory of the last one listed.
    manifest = max(tmp_path.glob("*/manifest.json"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"callbacks": as_released}))
    assert keep_best(tmp_path, names.split(), figures, mode) == best_epoch


def test_two_early_stoppings_each_keep_their_own_patience(tmp_path):
    for figures in ([3, 2.9, 2.8], []):
        callbacks = [EarlyStopping(patience=5, min_delta=delta) for delta in (1, 0)]
        checkpoints = Checkpoints(tmp_path, model := tiny_model(), callbacks=callbacks)
        drive(model, [*callbacks, checkpoints], checkpoints.restore(), figures)
        assert [callback.wait for callback in callbacks] == [2, 0]


class Averaging(keras.callbacks.Callback):
    pass


class Impatient(EarlyStopping):
    pass


@pytest.mark.parametrize(
    ("make", "given", "first", "fix"),
    [
        (Averaging, False, True, "not be exact"),
        (Averaging, True, True, "not be exact"),
        (Impatient, True, True, "not be exact"),
        (keras.callbacks.LambdaCallback, False, False, "not be exact"),
        (EarlyStopping, False, True, "callbacks=[...]"),
        (EarlyStopping, True, False, "list it before"),
        (partial(ModelCheckpoint, "best.keras", save_best_only=True), False, True, "callbacks=["),
    ],
)
def test_a_callback_whose_state_is_not_kept_is_named(tmp_path, capsys, make, given, first, fix):
    model, callback = tiny_model(), make()
    checkpoints = Checkpoints(tmp_path, model, callbacks=[callback] if given else [])
    drive(model, [callback, checkpoints] if first else [checkpoints, callback], 0, [])
    [notice] = capsys.readouterr().out.splitlines()
    assert type(callback).__name__ in notice and fix in notice


def test_a_real_fit_names_only_the_callback_that_would_forget(tmp_path, capsys):
    model, kept = tiny_model(), keras.callbacks.ReduceLROnPlateau("loss")
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.TerminateOnNaN(),
        ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True),
        nbhelpers.EpochTimer(16),
        EarlyStopping("loss"),
        kept,
    ]
    fit(model, [*callbacks, Checkpoints(tmp_path, model, callbacks=[kept])], 0, 1, verbose=2)
    notice, progress = capsys.readouterr().out.splitlines()
    assert notice.startswith("A resumed EarlyStopping") and "loss:" in progress


def begin_phase(model, *trained):
    for index, layer in enumerate(model.layers):
        layer.trainable = index in trained
    model.compile("adam", model.loss)
    return model


@pytest.mark.parametrize("anew", [False, slow(True)])
def test_the_second_phase_of_fine_tuning_resumes_exactly(tmp_path, anew):
    whole = begin_phase(tiny_model(), 1)
    checkpoints = Checkpoints(tmp_path, whole, keep=1)
    fit(whole, [checkpoints], checkpoints.restore(), 2)
    begin_phase(whole, 0, 1)
    if anew:
        checkpoints = Checkpoints(tmp_path, whole, keep=1)
        assert checkpoints.restore() == 2
    fit(whole, [checkpoints], 2, 3)
    fit(whole, [], 3, 4)

    resumed = tiny_model()
    checkpoints = Checkpoints(tmp_path, resumed)
    fit(resumed, [checkpoints], checkpoints.restore(), 4)
    assert checkpoints.history["epoch"] == [1, 2, 3, 4]
    assert largest_difference(resumed.get_weights(), whole.get_weights()) == 0


@pytest.mark.parametrize("other_phase", [(0,), (0, 1)], ids=["as many weights", "more"])
def test_only_the_model_that_ended_a_phase_goes_on_to_another(tmp_path, other_phase):
    model = begin_phase(tiny_model(), 1)
    drive(model, [Checkpoints(tmp_path, model)], 0, [1, 1])
    before, rerun = (
        contents(tmp_path),
        Checkpoints(tmp_path, begin_phase(tiny_model(), *other_phase)),
    )
    with pytest.raises(CheckpointError, match=r"another phase.*Freeze and compile"):
        rerun.restore()
    with pytest.raises(CheckpointError, match="already holds"):
        rerun.save(3)
    assert contents(tmp_path) == before
    assert Checkpoints(tmp_path, begin_phase(model, *other_phase)).restore() == 2


def test_compiling_after_restore_is_announced(tmp_path, capsys):
    Checkpoints(tmp_path, tiny_model()).save(1)
    checkpoints = Checkpoints(tmp_path, model := tiny_model())
    checkpoints.restore()
    drive(begin_phase(model, 0, 1), [checkpoints], 1, [1])
    assert "restore() after compile()" in capsys.readouterr().out
    drive(begin_phase(model, 0), [checkpoints], 2, [1])  # An unbroken run's next phase.
    assert capsys.readouterr().out == ""


def lora_model(seed=0):
    keras.utils.set_random_seed(seed)
    dense, norm = keras.layers.Dense, keras.layers.BatchNormalization
    model = keras.Sequential([keras.Input((4,)), dense(256), dense(256), norm(), dense(3)])
    model.layers[1].enable_lora(1)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def newest_size(folder):
    return max(folder.glob("*/state.data-*")).stat().st_size


def test_frozen_weights_are_left_out_but_moving_statistics_are_not(tmp_path):
    def run(epochs):
        model, stopping = lora_model(), EarlyStopping("loss", patience=9, restore_best_weights=True)
        checkpoints = Checkpoints(tmp_path, model, callbacks=[stopping], save_frozen=False)
        fit(model, [stopping, checkpoints], checkpoints.restore(), epochs)
        return model.get_weights()

    trained, resumed = run(2), run(2)
    assert largest_difference(resumed, trained) == 0
    assert newest_size(tmp_path) < 256 * 256 * 4 / 5


def test_other_frozen_weights_are_refused_before_anything_is_loaded(tmp_path):
    Checkpoints(tmp_path, lora_model(), save_frozen=False).save(1)
    other = lora_model(seed=1)
    with pytest.raises(CheckpointError, match="other frozen weights"):
        Checkpoints(tmp_path, other).restore()
    assert largest_difference(other.get_weights(), lora_model(seed=1).get_weights()) == 0


def test_a_release_that_needs_every_weight_sees_another_model(tmp_path):
    def stored_model(**options):
        folder = tmp_path / str(options)
        Checkpoints(folder, lora_model(), **options).save(1)
        return json.loads(max(folder.glob("*/manifest.json")).read_text())["identity"]["model"]

    assert stored_model(save_frozen=False) != stored_model()


@pytest.mark.parametrize("anew", [False, True])
def test_weights_that_were_trained_and_then_frozen_are_kept(tmp_path, anew):
    model = begin_phase(tiny_model(), 1)
    checkpoints = Checkpoints(tmp_path, model, keep=1, save_frozen=False)
    drive(model, [checkpoints], 0, [1, 1])
    begin_phase(model, 0)
    if anew:
        checkpoints = Checkpoints(tmp_path, model, keep=1, save_frozen=False)
        checkpoints.restore()
    model.weights[0].assign(model.weights[0] + 1)
    checkpoints.save(3)
    resumed = begin_phase(tiny_model(), 0)
    assert Checkpoints(tmp_path, resumed, save_frozen=False).restore() == 3
    assert largest_difference(resumed.get_weights(), model.get_weights()) == 0


def test_released_optimizers_are_matched_in_the_order_that_they_were_made(tmp_path):
    def new_model():
        model = tiny_model()
        model.unused, model.zeta, model.alpha = (keras.optimizers.Adam() for _ in range(3))
        return model

    def as_on_tensorflow(text):
        for number, name in enumerate(("unused", "zeta", "alpha")):
            text = text.replace(f"{name}_0_0", f"_self_unconditional_dependency_names_0_{number}")
        return text

    saved, resumed = new_model(), new_model()
    for steps, optimizer in enumerate((saved.zeta, saved.alpha), 1):
        optimizer.build(saved.layers[steps - 1].weights)
        optimizer.iterations.assign(steps)
    Checkpoints(tmp_path, saved).save(1)
    [folder] = tmp_path.iterdir()
    reader = tf.train.load_checkpoint(folder / "state")
    keys = list(reader.get_variable_to_shape_map())
    values = [reader.get_tensor(key) for key in keys]
    tf.raw_ops.SaveV2(
        prefix=str(folder / "state"),
        tensor_names=list(map(as_on_tensorflow, keys)),
        shape_and_slices=[""] * len(keys),
        tensors=values,
    )
    (folder / "manifest.json").write_text(as_on_tensorflow((folder / "manifest.json").read_text()))
    Checkpoints(tmp_path, resumed).restore()
    optimizers = resumed.unused, resumed.zeta, resumed.alpha
    assert [each.iterations.numpy() for each in optimizers] == [0, 1, 2]


@pytest.mark.parametrize(("folder", "allowed"), [("gs://bucket/run", True), ("ram://run", False)])
def test_only_a_bucket_may_ask_for_cloud_credentials(monkeypatch, folder, allowed):
    class EmptyStorage:
        def exists(self, path):
            looked.append("NO_GCE_CHECK" not in os.environ)
            return False

    looked = []
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr("nbhelpers.checkpoint_files.files", EmptyStorage())
    assert Checkpoints(folder, tiny_model()).restore() == 0
    assert looked == [allowed]
