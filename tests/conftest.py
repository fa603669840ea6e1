import contextlib
import importlib.util
import os
import platform
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
import pytest
from hypothesis import settings

import nbhelpers
from nbhelpers.devices import choose_device

ROOT = Path(__file__).resolve().parents[1]
# For a child process that imports a test's module.
TESTS_ON_PATH = {
    "PYTHONPATH": os.pathsep.join(str(ROOT / "tests" / name) for name in ("", "core", "tpu_check"))
}
HAS_COMPILER = importlib.util.find_spec("libtpu") is not None
SOUND = "passes" if HAS_COMPILER else "likely passes"  # Preflight's verdict on a sound model.
PLATFORM_VARIABLES = ("COLAB_", "KAGGLE_", "ISTPUVM", "TFDS_", "NBHELPERS_", "PYTEST_")
# Set-up's doing, which an xdist worker inherits from the process that started it.
SET_UP_VARIABLES = ("KERAS_", "JAX_NUM_", "PJRT_", "TPU_LOAD_")
CLEAN_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(PLATFORM_VARIABLES + SET_UP_VARIABLES)
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
matplotlib.use("agg")  # Not through the environment, which the lessons' kernels would inherit.
# Before any test makes a tensor: switches off cloud look-ups, and splits the CPU in eight.
nbhelpers.setup("auto")
choose_device("cpu", "local", 8)
BACKEND = os.environ["KERAS_BACKEND"]


def pytest_collection_modifyitems(config, items):
    """A process has one backend. A test with no marker needs TensorFlow, or neither."""

    def belongs(item):
        marks = {mark.name for mark in item.iter_markers()}
        return "both_backends" in marks or ("jax" in marks) == (BACKEND == "jax")

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)
    # The longest tests go first, so that neither worker is left alone with one at the end.
    whole_lessons = [item for item in items if "matches_its_stored_output" in item.name]
    items[:] = [*reversed(whole_lessons), *(item for item in items if item not in whole_lessons)]


def run(*command, env=None, cwd=None):
    return subprocess.run(
        [str(word) for word in command],
        env=CLEAN_ENVIRONMENT | {k: str(v) for k, v in (env or {}).items()},
        cwd=cwd,
        capture_output=True,
        text=True,
    )


def cli(*arguments, **options):
    return run(sys.executable, "-m", "nbhelpers", *arguments, **options)


def write_pci(folder, *devices):
    """A stand-in for /sys/bus/pci/devices, from (vendor, device) pairs."""
    folder.mkdir(exist_ok=True)
    for slot, (vendor, device) in enumerate(devices):
        (folder / f"0000:00:0{slot}.0").mkdir()
        (folder / f"0000:00:0{slot}.0" / "vendor").write_text(f"{vendor}\n")
        (folder / f"0000:00:0{slot}.0" / "device").write_text(f"{device}\n")
    return folder


def tiny_model(replicas=1, optimizer=None, activation="relu", **options):
    import keras

    keras.utils.set_random_seed(0)
    with nbhelpers.cpu_strategy(replicas).scope():
        hidden = keras.layers.Dense(8, activation, kernel_regularizer=keras.regularizers.L2(0.01))
        model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(3)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer() if optimizer else "adam", loss, **options)
    return model


def tiny_data(rows=64):
    random = np.random.default_rng(0)
    return random.normal(size=(rows, 4)).astype("float32"), random.integers(0, 3, rows, "int32")


def tiny_batches(start=0):
    """Batches of 16 from step `start` on, in the order that the stored checkpoints trained in."""
    import tensorflow as tf

    x, y = tiny_data()
    orders = [
        np.argsort(tf.random.stateless_uniform([64], [0, number], dtype=tf.float64), kind="stable")
        for number in range(start // 4, start // 4 + 50)
    ]
    rows = np.reshape(orders, (-1, 16))[start % 4 :]
    return tf.data.Dataset.from_tensor_slices((x[rows], y[rows])).repeat()


def train_steps(model, start, stop, replicas=1):
    """`replicas` is 0 for a model that was built under no strategy."""
    with nbhelpers.cpu_strategy(replicas).scope() if replicas else contextlib.nullcontext():
        model.fit(tiny_batches(start), steps_per_epoch=stop - start, shuffle=False, verbose=0)


def score_of(logits, labels):
    """The cross-entropy and the accuracy, in NumPy."""
    logits = np.asarray(logits, np.float64)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    return losses.mean(), np.mean(logits.argmax(axis=1) == labels)


@pytest.fixture(autouse=True)
def restore_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host in ("localhost", "127.0.0.1", "::1"), f"A test tried to reach {host}."
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def configure(tmp_path):
    def configure(**given):
        defaults = {"device": "cpu", "preset": "quick", "output_dir": tmp_path}
        return nbhelpers.start("lesson", defaults | given)

    return configure


@pytest.fixture(scope="session")
def tfds_folder(tmp_path_factory):
    """A real TFDS folder for mnist, written by TFDS's own builder from the bundled sample."""
    from scripts.sample_tfds import write_tfds

    folder = tmp_path_factory.mktemp("tfds")
    write_tfds("mnist", folder)
    return folder


@pytest.fixture(scope="session")
def tiny_presets(tmp_path_factory):
    """KerasHub presets of several families, with random weights."""
    folder = tmp_path_factory.mktemp("presets")
    done = run(sys.executable, ROOT / "tests" / "lessons" / "tiny_presets.py", folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def compiles(tmp_path):
    """For tests that need the TPU compiler: an empty cache, so that it really runs."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("The TPU compiler exists only for Linux on x86-64.")
    if not HAS_COMPILER:
        pytest.skip("The TPU compiler is not installed. Run `make compiler`.")
    os.environ["NBHELPERS_CACHE_DIR"] = str(tmp_path / "cache")


@pytest.fixture
def no_compiler(monkeypatch):
    """Preflight as on a laptop, whatever this machine has."""
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
