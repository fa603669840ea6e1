"""Checkpoints as a callback of fit, and in folders where something is amiss."""

import contextlib
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from conftest import tiny_batches, tiny_data, tiny_model
from test_checkpoints import FORMAT_1, contents

import nbhelpers
from nbhelpers import CheckpointError, Checkpoints, largest_difference

both_backends = pytest.mark.both_backends
VALIDATION = tuple(part[64:] for part in tiny_data(96))


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "saved"))


def fit(folder, lose_at=None, replicas=1, epochs=30):
    def lose_the_runtime(epoch, logs):
        if epoch == lose_at:
            raise InterruptedError

    model = tiny_model(replicas, partial(keras.optimizers.Adam, 0.05), steps_per_execution=2)
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=2),
        keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
    ]
    checkpoints = Checkpoints(folder, model, callbacks=callbacks)
    start = checkpoints.restore()
    loser = keras.callbacks.LambdaCallback(on_epoch_begin=lose_the_runtime)
    with nbhelpers.cpu_strategy(replicas).scope(), contextlib.suppress(InterruptedError):
        model.fit(
            tiny_batches(start),
            initial_epoch=start // 6,
            epochs=start // 6 if checkpoints.stopped_early else epochs,
            steps_per_epoch=6,
            validation_data=VALIDATION,
            class_weight={0: 1.0, 1: 2.0, 2: 0.5},
            callbacks=[loser, *callbacks, checkpoints],
            shuffle=False,
            verbose=0,
        )
    return model, checkpoints.history


@both_backends
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.later_lesson
def test_fit_resumes_exactly_with_early_stopping_and_class_weights(tmp_path, replicas):
    whole, history = fit(tmp_path / "whole", replicas=replicas)
    epochs = history["epoch"][-1]
    assert 4 < epochs < 30 and len(set(history["learning_rate"])) > 1, "Both must have acted."
    fit(tmp_path / "cut", lose_at=epochs - 3, replicas=replicas)  # With its patience part spent.
    for _ in range(2):  # The second time there is nothing left to train.
        resumed, resumed_history = fit(tmp_path / "cut", replicas=replicas)
        assert resumed_history == history
        assert largest_difference(resumed.get_weights(), whole.get_weights()) == 0


@pytest.mark.parametrize(
    ("restore", "options", "message"),
    [
        (False, {"steps_per_epoch": 4}, r"restore\(\)"),
        (True, {"steps_per_epoch": 4}, "initial_epoch=2"),
        (True, {"steps_per_epoch": 3}, "not at the end of an epoch of 3"),
    ],
)
def test_a_fit_that_would_not_resume_is_refused(saved, restore, options, message):
    before, model = contents(saved), tiny_model()
    checkpoints = Checkpoints(saved, model)
    if restore:
        checkpoints.restore()
    with pytest.raises(CheckpointError, match=message):
        model.fit(
            tiny_batches(), epochs=5, callbacks=[checkpoints], shuffle=False, verbose=0, **options
        )
    assert contents(saved) == before


def test_a_diverged_epoch_is_not_saved(tmp_path):
    model, poisoned = tiny_model(activation=None), tiny_batches().map(lambda x, y: (x / 0, y))
    with pytest.raises(FloatingPointError, match="not saved"):
        callbacks = [Checkpoints(tmp_path, model)]
        model.fit(poisoned, steps_per_epoch=2, callbacks=callbacks, shuffle=False, verbose=0)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["run [1]", "a*b?"])
def test_a_folder_named_like_a_pattern(tmp_path, name):
    checkpoints = Checkpoints(tmp_path / name, tiny_model(), keep=1)
    checkpoints.save(1)
    checkpoints.save(2)
    assert Checkpoints(tmp_path / name, tiny_model()).restore() == 2
    assert [path.name for path in (tmp_path / name).iterdir()] == ["step-000000002"]


def cosine(steps):
    return lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, steps))


@both_backends
@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (cosine(20), cosine(100), "jumps from 0 to 0.00271"),
        (cosine(100), cosine(100), ""),
        (
            partial(keras.optimizers.Adam, 0.1),
            partial(keras.optimizers.Adam, 1e-4),
            "0.1, not the 0.0001",
        ),
        (partial(keras.optimizers.Adam, 0.1), partial(keras.optimizers.Adam, 0.1), ""),
    ],
)
def test_a_change_of_learning_rate_is_announced(tmp_path, capsys, before, after, message):
    checkpoints = Checkpoints(tmp_path, model := tiny_model(optimizer=before))
    model.optimizer.iterations.assign(20)
    checkpoints.save(20)
    Checkpoints(tmp_path, tiny_model(optimizer=after)).restore()
    said = capsys.readouterr().out
    assert message in said if message else not said


@pytest.mark.parametrize(
    ("owner", "function"),
    [(tf.io.gfile, "copy"), (tf.io.gfile, "listdir"), (tf.compat.v1.train, "NewCheckpointReader")],
)
def test_a_passing_read_error_deletes_nothing(saved, monkeypatch, owner, function):
    def unavailable(*_):
        raise tf.errors.UnavailableError(None, None, "503")

    before, checkpoints = contents(saved), Checkpoints(saved, tiny_model())
    with monkeypatch.context() as patch:
        patch.setattr(owner, function, unavailable)
        with pytest.raises(CheckpointError, match=r"try again.*503"):
            checkpoints.restore()
    with pytest.raises(CheckpointError):
        checkpoints.save(8)
    assert contents(saved) == before
    assert checkpoints.restore() == 8


def test_checkpoints_without_manifests_are_not_taken_for_leftovers(saved):
    for manifest in saved.glob("*/manifest.json"):
        manifest.unlink()
    before, checkpoints = contents(saved), Checkpoints(saved, tiny_model())
    with pytest.raises(CheckpointError, match=r"has its manifest\.json"):
        checkpoints.restore()
    with pytest.raises(CheckpointError, match="already holds"):
        checkpoints.save(10)
    assert contents(saved) == before


def test_a_kill_in_the_very_first_save_blocks_nothing(tmp_path):
    Checkpoints(tmp_path, tiny_model()).save(5)
    manifest = tmp_path / "step-000000005" / "manifest.json"
    manifest.rename(manifest.with_suffix(".json.tmp"))
    checkpoints = Checkpoints(tmp_path, tiny_model())
    assert checkpoints.restore() == 0
    checkpoints.save(5)
    assert manifest.exists()


def test_pruning_leaves_a_readers_files(saved):
    (notes := saved / "step-000000004" / "notes.txt").write_text("mine")
    checkpoints = Checkpoints(saved, tiny_model(), keep=1)
    checkpoints.restore()
    checkpoints.save(10)
    assert list(notes.parent.iterdir()) == [notes]
    assert Checkpoints(saved, tiny_model()).restore() == 10


@pytest.mark.parametrize("bucket", [False, True])
def test_a_job_that_finds_anothers_checkpoint_is_refused(tmp_path, bucket):
    folder = "ram://two-jobs" if bucket else tmp_path
    first, second = (Checkpoints(folder, tiny_model(), keep=1) for _ in range(2))
    assert first.restore() == second.restore() == 0
    first.save(2)
    for step in (2, 4):
        with pytest.raises(CheckpointError, match="Another job"):
            second.save(step)
    assert Checkpoints(folder, tiny_model()).restore() == 2


@contextlib.contextmanager
def owned_by_another_process(folder):
    code = (
        "import sys, pathlib; from nbhelpers.ownership import claim;"
        "held = claim(pathlib.Path(sys.argv[1]), Exception()); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder], **pipes) as owner:
        assert owner.stdout.readline() == b"\n"
        try:
            yield
        finally:
            owner.kill()


def test_a_live_job_owns_its_folder_and_a_killed_one_does_not(saved):
    before, checkpoints = contents(saved), Checkpoints(saved, tiny_model())
    with owned_by_another_process(saved):
        assert checkpoints.restore() == 8  # Reading is allowed.
        with pytest.raises(CheckpointError, match="Another job"):
            checkpoints.save(10)
    assert contents(saved) == before
    checkpoints.save(10)
    assert (saved / "step-000000010" / "manifest.json").exists()
