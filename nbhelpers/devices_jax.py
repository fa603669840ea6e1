"""JAX's devices, and Keras's distributions over them."""

import functools
import os
from typing import Any

import jax
import jax.extend
import keras

from nbhelpers import environment
from nbhelpers.errors import SetupError


class DataParallel(keras.distribution.DataParallel):
    """Keras's distribution, which counts its replicas as a TensorFlow strategy does."""

    @property
    def num_replicas_in_sync(self) -> int:
        return int(self.device_mesh.devices.size)


def start_devices(device: str, replicas: int) -> set[str]:
    try:
        with environment.without_import_banner():
            import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")  # Here TensorFlow only reads data.
    except (ImportError, RuntimeError):  # It is absent, or the reader has already started it.
        pass
    try:
        if platforms := os.getenv("JAX_PLATFORMS"):  # JAX read it on import, maybe before set-up.
            jax.config.update("jax_platforms", platforms)
        _split_cpu(replicas)
        return {"cpu", jax.default_backend()}
    except RuntimeError as error:
        raise SetupError(f"JAX cannot start its devices: {error}\nRestart the kernel.") from error


def _split_cpu(replicas: int) -> None:
    if jax.config.jax_num_cpu_devices >= replicas:
        return
    count = max(replicas, environment.DEMONSTRATION_REPLICAS)
    environment.reserve_jax_threads(count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        # JAX has started, as a look at jax.devices() makes it. With no accelerator open and no
        # array to lose, it can start again. Otherwise cpu_strategy will say so if it matters.
        if jax.default_backend() == "cpu" and not jax.live_arrays():
            jax.extend.backend.clear_backends()
            cpu_strategy.cache_clear()
            jax.config.update("jax_num_cpu_devices", count)


def connect(kind: str, tpu_name: str, replicas: int) -> DataParallel:
    strategy = cpu_strategy(replicas) if kind == "cpu" else DataParallel(devices=jax.devices(kind))
    keras.distribution.set_distribution(strategy)
    return strategy


@functools.cache
def cpu_strategy(replicas: int) -> DataParallel:
    return DataParallel(devices=require_cpu_devices(replicas)[:replicas])


def require_cpu_devices(count: int, exactly: bool = False) -> list[Any]:
    _split_cpu(count)
    try:
        devices = list(jax.devices("cpu"))
    except RuntimeError:  # It started under JAX_PLATFORMS=tpu.
        devices = []
    if len(devices) < count or (exactly and len(devices) > count):
        raise SetupError(
            f"JAX has already started with {len(devices)} CPU device(s), so it cannot have "
            f"{count}. Restart the kernel, and run set-up before any other use of JAX."
        )
    return devices
