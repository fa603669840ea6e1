import json
import shutil
import sys
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import BACKEND, ROOT, TESTS_ON_PATH, run, tiny_data, tiny_model

import nbhelpers
from nbhelpers import CheckpointError, Checkpoints, largest_difference

pytestmark = pytest.mark.both_backends
BATCHES = partial(nbhelpers.training_batches, *tiny_data(), 16, 0)
FORMAT_1 = ROOT / "tests" / "fixtures" / "checkpoints-format-1"


def train(folder, steps, replicas=1):
    model = tiny_model(replicas)
    checkpoints = Checkpoints(folder, model, seed=0)
    save = lambda run: checkpoints.save(run.step)  # noqa: E731
    nbhelpers.train(
        model, BATCHES, steps, start_step=checkpoints.restore(), report_every=2, on_report=save
    )
    return model


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def saved(tmp_path):
    """Steps 4, 6 and 8 of `train`, as the first release of the format wrote them."""
    return Path(shutil.copytree(FORMAT_1, tmp_path / "saved"))


def test_a_released_checkpoint_leads_to_the_next_released_one(saved):
    expected = tiny_model()
    assert Checkpoints(saved, expected).restore() == 8
    for later in saved.glob("step-*[68]"):
        shutil.rmtree(later)
    model = train(saved, 8)
    assert largest_difference(model.get_weights(), expected.get_weights()) < 1e-5
    assert largest_difference(model.optimizer.variables, expected.optimizer.variables) < 1e-5


@pytest.mark.skipif(BACKEND == "jax", reason="JAX draws other initial weights from the same seed.")
def test_a_released_checkpoint_continues_to_the_same_weights(saved, tmp_path):
    assert Checkpoints(saved, tiny_model()).restore() == 8
    resumed, whole = train(saved, 12), train(tmp_path / "whole", 12)
    assert largest_difference(resumed.get_weights(), whole.get_weights()) < 1e-5
    assert sorted(int(path.name[5:]) for path in saved.iterdir()) == [8, 10, 12]


@pytest.mark.later_lesson
def test_saved_on_eight_replicas_and_resumed_on_one_in_any_file_system(tmp_path):
    train("ram://run", 4, replicas=8)
    assert Checkpoints("ram://run", tiny_model()).restore() == 4
    resumed, whole = train("ram://run", 8), train(tmp_path, 8)
    assert largest_difference(resumed.get_weights(), whole.get_weights()) < 1e-5


@pytest.mark.later_lesson
def test_saved_on_eight_replicas_and_resumed_on_one_of_the_other_backend(tmp_path):
    train(tmp_path / "saved", 10, replicas=8)
    code = f"""
import numpy as np
from test_checkpoints import Checkpoints, tiny_model, train
assert Checkpoints({str(tmp_path / "saved")!r}, tiny_model()).restore() == 10
np.savez({str(tmp_path / "resumed.npz")!r}, *train({str(tmp_path / "saved")!r}, 20).get_weights())
"""
    other = {"KERAS_BACKEND": "jax" if BACKEND == "tensorflow" else "tensorflow"}
    done = run(sys.executable, "-c", code, env=other | TESTS_ON_PATH)
    assert done.returncode == 0, done.stderr
    resumed = list(np.load(tmp_path / "resumed.npz").values())
    assert largest_difference(resumed, train(tmp_path / "whole", 20, 8).get_weights()) < 1e-4


def test_dropout_resumes_exactly(tmp_path):
    def new_model():
        keras.utils.set_random_seed(0)
        stack = [keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential(stack)
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    whole, resumed = new_model(), new_model()
    checkpoints = Checkpoints(tmp_path, whole)
    nbhelpers.train(whole, BATCHES, 3)
    checkpoints.save(3)
    for model, start in ((whole, 3), (resumed, Checkpoints(tmp_path, resumed).restore())):
        nbhelpers.train(model, BATCHES, 6, start_step=start)
    assert largest_difference(resumed.get_weights(), whole.get_weights()) == 0


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[20] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "one bit": flip_a_byte,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["manifest.json", "state.index", "state.data-*"])
def test_a_damaged_checkpoint_falls_back_and_is_replaced(saved, file, damage, capsys):
    DAMAGE[damage](max(saved.glob(f"*/{file}")))
    checkpoints = Checkpoints(saved, tiny_model())
    assert checkpoints.restore() == 6
    assert "Skipping the checkpoint of step 8" in capsys.readouterr().out
    checkpoints.save(8)
    assert Checkpoints(saved, tiny_model()).restore() == 8


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (partial(tiny_model, activation="tanh"), {}, "another model"),
        (partial(tiny_model, optimizer=lambda: "sgd"), {}, "another optimizer"),
        (tiny_model, {"seed": 1}, r"another seed \(0, not 1\)"),
    ],
)
def test_another_run_is_refused_and_left_intact(saved, model, settings, message):
    before, checkpoints = contents(saved), Checkpoints(saved, model(), **settings)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.restore()
    with pytest.raises(CheckpointError, match="already holds"):
        checkpoints.save(100)
    assert contents(saved) == before


def test_when_all_are_corrupt_training_does_not_start_over(saved):
    for path in saved.glob("*/state.data-*"):
        flip_a_byte(path)
    with pytest.raises(CheckpointError, match="No checkpoint"):
        Checkpoints(saved, tiny_model()).restore()


def test_a_newer_format_is_refused(saved):
    manifest = max(saved.glob("*/manifest.json"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(CheckpointError, match="newer nbhelpers"):
        Checkpoints(saved, tiny_model()).restore()


@pytest.mark.later_lesson
def test_a_full_disk_loses_nothing(saved):
    code = f"""
import resource
from conftest import nbhelpers, tiny_model
checkpoints = nbhelpers.Checkpoints({str(saved)!r}, tiny_model(), keep=1)
checkpoints.restore()
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))  # Writes now fail, as on a full disk.
checkpoints.save(10)
"""
    before = contents(saved)
    done = run(sys.executable, "-c", code, env={"KERAS_BACKEND": BACKEND} | TESTS_ON_PATH)
    assert "Could not save step 10" in done.stderr
    assert contents(saved) == before
