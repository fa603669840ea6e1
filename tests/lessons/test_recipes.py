"""The programs that end the lessons: each runs alone, and those on TensorFlow trace for a TPU."""

import re
import sys
from unittest import mock

import keras
import pytest
import tensorflow as tf
from conftest import run
from test_tpu_path import described_strategy

from nbhelpers.datasets import SAMPLES
from nbhelpers.environment import OFFLINE
from scripts.cells import execute, programs_of

# What each must end by printing: this number, or an accuracy of at least 0.9.
EXACT = {1: 8, 2: 10 * sum(range(2048))}
ON_TENSORFLOW = [(number, "tensorflow") for number in (1, 2, 3, 4, 5, 11)]
RECIPES = [*ON_TENSORFLOW, *((number, "jax") for number in (13, 15, 11))]


def recipe_of(number, backend="tensorflow"):
    [program] = [each for each in programs_of(number) if ('= "jax"' in each) == (backend == "jax")]
    return program


@pytest.fixture
def run_alone(tmp_path, tfds_folder):
    def run_alone(code, hidden=("nbhelpers",)):
        (tmp_path / "recipe.py").write_text(code)
        start = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden!r}))\n"
        variables = OFFLINE | {"MNIST_FILE": SAMPLES / "mnist.npz", "TFDS_DATA_DIR": tfds_folder}
        variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 2, "PJRT_NPROC": 4}
        command = sys.executable, "-c", f"{start}runpy.run_path('recipe.py')"
        done = run(*command, env=variables, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run_alone


@pytest.mark.later_lesson
@pytest.mark.parametrize(
    ("number", "backend"),
    [
        pytest.param(number, backend, marks=[] if number in (1, 15) else pytest.mark.slow)
        for number, backend in RECIPES
        if number != 11
    ],
)
def test_a_recipe_runs_alone(number, backend, run_alone):
    hidden = ("nbhelpers", "tensorflow") if number in (13, 15) else ("nbhelpers",)
    printed = run_alone(recipe_of(number, backend), hidden)
    last = float(re.findall(r"(?<='accuracy': )[\d.]+|[\d.]+$", printed)[-1])
    assert last == EXACT[number] if number in EXACT else 0.9 <= last <= 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_lesson_11s_recipe_resumes_exactly(backend, run_alone):
    """One program, three runs: unbroken, cut short, and resumed."""
    recipe = recipe_of(11, backend).replace("execution=50", "execution=2")
    recipe, _, ending = recipe.partition("keras.utils.set_random_seed(0)")
    for rounds, name in ((3, "whole"), (1, "cut"), (3, "cut")):
        recipe += "keras.utils.set_random_seed(0)" + ending.replace("saved.", f"{name}.").replace(
            "6, steps_in_a_round=50, verbose=2", f"{rounds}, steps_in_a_round=2, verbose=0"
        )
        recipe += "print(sum(float(np.abs(w).sum()) for w in net.get_weights()))\n"
    *_, whole, cut, notice, resumed = run_alone(recipe).splitlines()
    assert cut != whole == resumed
    assert notice.startswith("Resuming from cut.weights.h5. To start afresh")


@pytest.mark.later_lesson
@pytest.mark.parametrize("number", [2, 3, 4, 5, 11])
def test_a_recipe_traces_under_the_real_tpu_strategy(
    number, tmp_path, tfds_folder, monkeypatch, request
):
    """Only finding and starting the chip is replaced."""
    import tensorflow_datasets as tfds

    strategy, listed, load = described_strategy(8), tf.config.list_physical_devices, tfds.load
    started, shapes, real_run = mock.Mock(), [], strategy.run

    @tf.autograph.experimental.do_not_convert
    def recording_run(step, args=()):
        shapes.extend(x.shape for x in tf.nest.flatten(args, expand_composites=True))
        return real_run(step, args)

    def new_strategy(resolver):
        tf.distribute.TPUStrategy = type(strategy)  # Keras asks whether its strategy is one.
        return strategy

    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))  # A recipe sets it.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MNIST_FILE", str(SAMPLES / "mnist.npz"))
    monkeypatch.setattr(tfds, "load", lambda *a, **k: load(*a, **k, data_dir=tfds_folder))
    monkeypatch.setattr(strategy, "run", recording_run)
    monkeypatch.setattr(
        tf.config, "list_physical_devices", lambda kind=None: kind == "TPU" or listed(kind)
    )
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", started.resolve)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", started.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", started.initialise)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", new_strategy)

    with pytest.raises(tf.errors.InvalidArgumentError, match="to support Op 'TPU"):
        execute(recipe_of(number), {"__name__": "recipe"})
    assert [name for name, *_ in started.mock_calls] == ["resolve", "connect", "initialise"]
    assert shapes and all(shape.is_fully_defined() for shape in shapes)
