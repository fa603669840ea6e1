"""The one backend switch. `tensorflow.py` and `jax.py` define the same names:

| Name | Is |
| --- | --- |
| `start_devices` | Splits the CPU, and returns the kinds of device that the backend sees |
| `connect`, `cpu_strategy` | A strategy: something with `scope()` and `num_replicas_in_sync` |
| `CPU_EXPORT_OPTIONS` | What `model.export` needs to write a SavedModel for a CPU |
"""

import functools
import importlib
import os
import sys
from types import ModuleType

from nbhelpers._errors import SetupError
from nbhelpers.runtime import environment


def name() -> str:
    """The backend that Keras has, or will have once it is imported."""
    if "keras" in sys.modules:
        return str(sys.modules["keras"].backend.backend())
    return os.getenv("KERAS_BACKEND") or "tensorflow"


def current() -> ModuleType:
    return _load(name())


@functools.cache
def _load(backend: str) -> ModuleType:
    if backend not in ("tensorflow", "jax"):
        raise SetupError(
            f"Keras is set to {backend}, and nbhelpers works with tensorflow and jax. Restart the "
            "kernel, and call nbhelpers.setup() before importing Keras."
        )
    with environment.without_import_banner():
        return importlib.import_module(f"nbhelpers.backends.{backend}")
