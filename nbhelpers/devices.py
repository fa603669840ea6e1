"""Choosing a device, and connecting to it, on either backend."""

import functools
import importlib
import os
import sys
import textwrap
from types import ModuleType
from typing import Any

from nbhelpers import environment
from nbhelpers.diagnosis import diagnose, jax_route, tensorflow_can_drive
from nbhelpers.errors import ParameterError, SetupError
from nbhelpers.machine import Machine, inspect_machine
from nbhelpers.parameters import DEVICE, REPLICAS, TEXT, require


def connect(device: str = "auto", tpu_name: str = "local", replicas: int = 8) -> Any:
    """Return the strategy for a device, and say which it is. Safe to call again.

    Under JAX that is a `keras.distribution.DataParallel`, which is also set as Keras's default.
    On both backends it has `scope()` and `num_replicas_in_sync`.
    """
    return strategy_for(choose_device(device, tpu_name, replicas), tpu_name, replicas)


def strategy_for(kind: str, tpu_name: str, replicas: int) -> Any:
    strategy = backend_devices().connect(kind, tpu_name, replicas)
    count = strategy.num_replicas_in_sync
    noun = "replica" if count == 1 else "replicas"
    hardware = "logical CPU devices, not a TPU" if kind == "cpu" else kind.upper()
    print(f"{type(strategy).__name__}: {count} {noun} on {hardware}.")
    return strategy


def cpu_strategy(replicas: int = environment.DEMONSTRATION_REPLICAS) -> Any:
    """A strategy over logical CPU devices, whatever accelerator is also present.

    Under JAX, Keras's default is left alone, so call `fit` inside the scope too.
    """
    require("replicas", replicas, REPLICAS)
    return backend_devices().cpu_strategy(replicas)


def choose_device(
    device: str, tpu_name: str, replicas: int, jax_counterpart: str | None = None
) -> str:
    """Resolve `device` to "tpu", "gpu" or "cpu", and split the CPU into logical devices."""
    require("device", device, DEVICE)
    require("tpu_name", tpu_name, TEXT)
    require("replicas", replicas, REPLICAS)
    wants_tpu, remote = device in ("auto", "tpu"), tpu_name != "local"
    if remote and (not wants_tpu or backend_name() != "tensorflow"):
        raise ParameterError(
            f"tpu_name={tpu_name!r} names a remote TPU, which needs device 'auto' or 'tpu' and the "
            "TensorFlow backend. Set tpu_name to 'local' to use this machine."
        )
    if remote:
        environment.use_remote_tpu(tpu_name)
    elif device == "cpu":
        environment.release_chip(os.environ)
    visible = backend_devices().start_devices(device, replicas)

    if remote or (wants_tpu and "tpu" in visible):
        return "tpu"
    machine = inspect_machine()
    if machine.chip and wants_tpu:
        _report_idle_chip(machine, device, jax_counterpart)
        return "cpu"
    if device == "auto":
        return "gpu" if "gpu" in visible else "cpu"
    if device not in visible:
        raise ParameterError(
            f"device={device!r}, but no {device.upper()} was found. In Colab, pick one under "
            "Runtime > Change runtime type; or set device to 'auto' or 'cpu'."
        )
    return device


def _report_idle_chip(machine: Machine, device: str, jax_counterpart: str | None) -> None:
    """Raise, unless the device was left to us and this TensorFlow could never have used it."""
    backend = backend_name()
    advice = diagnose(machine, backend).advice() or (
        "Either it was imported before nbhelpers.setup() or with device='cpu' (restart the "
        "kernel), or another process holds the chip (stop that process)."
    )
    if backend == "tensorflow":
        advice += f"\n{jax_route(jax_counterpart)}"
        if device == "auto" and not tensorflow_can_drive(machine):
            headline = f"NOT USING THE TPU ({machine.chip}): carrying on with logical CPU devices."
            # An indented line is a command, which must stay in one piece to be copied.
            lines = [
                line if line.startswith(" ") else textwrap.fill(line, len(headline))
                for line in advice.splitlines()
            ]
            print("=" * len(headline), headline, "", *lines, "=" * len(headline), sep="\n")
            return
    raise SetupError(
        f"A TPU ({machine.chip}) is present, but {backend} cannot see it. {advice}\n"
        "To run without it, set device to 'cpu'."
    )


def backend_name() -> str:
    """The backend that Keras has, or will have once it is imported."""
    if "keras" in sys.modules:
        return str(sys.modules["keras"].backend.backend())
    return os.getenv("KERAS_BACKEND") or "tensorflow"


def backend_devices() -> ModuleType:
    """The module that starts this backend's devices, and makes strategies over them."""
    return _load(backend_name())


@functools.cache
def _load(backend: str) -> ModuleType:
    if backend not in ("tensorflow", "jax"):
        raise SetupError(
            f"Keras is set to {backend}, and nbhelpers works with tensorflow and jax. Restart the "
            "kernel, and call nbhelpers.setup() before importing Keras."
        )
    with environment.without_import_banner():
        return importlib.import_module(f"nbhelpers.devices_{backend}")
