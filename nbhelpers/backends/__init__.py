"""The one backend switch. `tensorflow.py` and `jax.py` define the same names:

| Name | Is |
| --- | --- |
| `start_devices` | Splits the CPU, and returns the kinds of device that the backend sees |
| `connect`, `cpu_strategy` | A strategy: something with `scope()` and `num_replicas_in_sync` |
| `strategy_of`, `is_chief` | The strategy that a model was built under; who writes its files |
| `TrainSteps` | Distributes a dataset's batches, and runs many of a model's steps in a call |
| `predict_function` | A function from one batch of NumPy arrays to the model's outputs |
| `divergence_advice` | What to try, on this backend, when the loss is not finite |
| `apply_adam` | Adam's update of one variable, in a single pass over it |
| `MODEL_SEES_GLOBAL_BATCH` | Whether a model is traced on the whole batch, or on one share |
| `CPU_EXPORT_OPTIONS` | What `model.export` needs to write a SavedModel for a CPU |
"""

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from nbhelpers._errors import SetupError
from nbhelpers.runtime import environment


def name() -> str:
    """The backend that Keras has, or will have once it is imported."""
    if "keras" in sys.modules:
        return str(sys.modules["keras"].backend.backend())
    return os.getenv("KERAS_BACKEND") or "tensorflow"


def current() -> ModuleType:
    return _load(name())


def divergence_advice(model: Any, batch_size: int | None = None) -> str:
    replicas = current().strategy_of(model).num_replicas_in_sync
    own = current().divergence_advice(replicas, batch_size)
    return f"Lower the learning rate, and check the range of the labels and inputs. {own}"


@functools.cache
def _load(backend: str) -> ModuleType:
    if backend not in ("tensorflow", "jax"):
        raise SetupError(
            f"Keras is set to {backend}, and nbhelpers works with tensorflow and jax. Restart the "
            "kernel, and call nbhelpers.setup() before importing Keras."
        )
    with environment.without_import_banner():
        return importlib.import_module(f"nbhelpers.backends.{backend}")
