import json
import shutil
import sys
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import BACKEND, ROOT, TESTS_ON_PATH, run, tiny_model, train_steps
from keras import layers

from nbhelpers import CheckpointError, Checkpoints, largest_difference

pytestmark = pytest.mark.both_backends
FORMAT_1 = ROOT / "tests" / "fixtures" / "checkpoints-format-1"


def train(folder, steps, replicas=1):
    model = tiny_model(replicas)
    checkpoints = Checkpoints(folder, model, seed=0)
    for step in range(checkpoints.restore(), steps, 2):
        train_steps(model, step, step + 2, replicas)
        checkpoints.save(step + 2)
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
@pytest.mark.skipif(BACKEND != "jax", reason="Once is enough, since it uses both backends.")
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
    train_steps(whole, 0, 3, replicas=0)
    checkpoints.save(3)
    for model, start in ((whole, 3), (resumed, Checkpoints(tmp_path, resumed).restore())):
        train_steps(model, start, 6, replicas=0)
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


class Gan(keras.Model):
    """As keras.io writes one: two optimizers, a step of its own, and no call()."""

    def __init__(self):
        super().__init__()
        self.forger = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.judge = keras.Sequential([keras.Input((4,)), layers.Dense(1)])

    def compile(self):
        super().compile()
        self.forger_optimizer = keras.optimizers.Adam(0.01)
        self.judge_optimizer = keras.optimizers.Adam(0.02)

    def train_step(self, batch):
        real, _ = batch
        share = 1 / tf.distribute.get_strategy().num_replicas_in_sync
        with tf.GradientTape(persistent=True) as tape:
            fake = self.judge(self.forger(real[:, :2]))
            forger_loss = tf.reduce_mean(tf.nn.softplus(-fake)) * share
            judge_loss = tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-self.judge(real)))
            judge_loss *= share
        for part, optimizer, loss in (
            (self.forger, self.forger_optimizer, forger_loss),
            (self.judge, self.judge_optimizer, judge_loss),
        ):
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"judge_loss": judge_loss / share}


@pytest.mark.skipif(BACKEND == "jax", reason="This step is written with a gradient tape.")
def test_a_gan_resumes_with_both_optimizers(tmp_path):
    first, second = Gan(), Gan()
    for model in (first, second):
        model.compile()
    train_steps(first, 0, 2, replicas=0)
    Checkpoints(tmp_path, first).save(2)
    assert Checkpoints(tmp_path, second).restore() == second.judge_optimizer.iterations.numpy() == 2
    for model in (first, second):
        train_steps(model, 2, 3, replicas=0)
    assert largest_difference(second.get_weights(), first.get_weights()) == 0


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="An older Keras.")
def test_an_optimizer_for_each_layer_resumes(tmp_path):
    def optimizer():
        biases = {".*bias": keras.optimizers.SGD(0.1)}
        return keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.01), biases)
        )

    first, second = tiny_model(1, optimizer), tiny_model(1, optimizer)
    train_steps(first, 0, 2)
    Checkpoints(tmp_path, first).save(2)
    Checkpoints(tmp_path, second).restore()
    for model in (first, second):
        train_steps(model, 2, 3)
    assert largest_difference(second.get_weights(), first.get_weights()) == 0


class Block(layers.Layer):
    def __init__(self, activation, unserialisable):
        super().__init__()
        self.inner = layers.Activation(activation)

    def call(self, x):
        return self.inner(x)


def configured(
    slope=0.1, rate=0.1, penalty=None, op=keras.ops.relu, hidden="elu", dtype=None, **options
):
    """Nothing that these arguments change has a weight."""
    inputs = keras.Input((4,))
    nested = keras.Sequential([layers.LeakyReLU(slope), layers.Dropout(rate), Block(hidden, np)])
    dense = layers.Dense(3, kernel_regularizer=penalty, dtype=dtype)
    model = keras.Model(inputs, op(dense(nested(layers.Lambda(lambda x: x)(inputs)))))
    model.compile("sgd", **{"loss": keras.losses.Huber(1.0)} | options)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slope": 0.2}, "layer 2: layer 1: negative_slope was 0.1, and is now 0.2"),
        ({"rate": 0.5}, "rate was 0.1, and is now 0.5"),
        ({"hidden": "tanh"}, "activation was 'elu', and is now 'tanh'"),
        ({"penalty": "l2"}, "kernel_regularizer was None, and is now 'L2'"),
        ({"op": keras.ops.gelu}, "operations was .'Relu'., and is now .'Gelu'."),
        ({"loss": "mae"}, "the loss was 'Huber', and is now 'mae'"),
        ({"loss": keras.losses.Huber(2.0)}, "the loss: delta was 1.0, and is now 2.0"),
        ({"loss_weights": 2.0}, "the loss weights was None, and is now 2.0"),
    ],
)
def test_a_change_that_keeps_the_shapes_is_refused_by_name(change, message, tmp_path):
    Checkpoints(tmp_path, configured()).save(1)
    with pytest.raises(CheckpointError, match=message):
        Checkpoints(tmp_path, configured(**change)).restore()


def test_another_precision_or_a_newer_keras_is_the_same_run(tmp_path):
    Checkpoints(tmp_path, configured()).save(1)
    manifest = json.loads((path := max(tmp_path.glob("*/manifest.json"))).read_text())
    del manifest["configuration"]["the loss: delta"]
    manifest["configuration"]["the loss: an option that has gone"] = 1
    path.write_text(json.dumps(manifest))
    assert Checkpoints(tmp_path, configured(dtype="mixed_bfloat16")).restore() == 1


class Wrapper(keras.Model):
    def __init__(self, inner, **options):
        super().__init__(**options)
        self.inner = inner

    def call(self, x):
        return self.inner(x)

    def get_config(self):
        return {"inner": keras.saving.serialize_keras_object(self.inner)}


def test_a_model_that_is_made_again_under_new_names_is_the_same(tmp_path):
    def new_model(slope=0.1):
        inputs = keras.Input((4,))
        model = Wrapper(keras.Model(inputs, layers.Dense(3)(layers.LeakyReLU(slope)(inputs))))
        model(np.ones((1, 4)))
        model.compile("sgd", "mse")
        return model

    Checkpoints(tmp_path, new_model()).save(1)
    assert Checkpoints(tmp_path, new_model()).restore() == 1
    with pytest.raises(CheckpointError, match="negative_slope"):
        Checkpoints(tmp_path, new_model(0.3)).restore()


def test_a_setting_that_a_run_began_without_is_never_claimed_for_it(saved):
    for step in (10, 12):
        checkpoints = Checkpoints(saved, tiny_model(), seed=0, held_out=1024)
        checkpoints.restore()
        assert checkpoints.settings == {"seed": 0}
        checkpoints.save(step)
