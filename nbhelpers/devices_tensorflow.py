"""TensorFlow's devices and strategies."""

import functools
from typing import Any

import tensorflow as tf

from nbhelpers.environment import DEMONSTRATION_REPLICAS
from nbhelpers.errors import SetupError


def start_devices(device: str, replicas: int) -> set[str]:
    _split_cpu(replicas)
    if device == "cpu" and tf.config.get_visible_devices("GPU"):
        try:
            tf.config.set_visible_devices([], "GPU")
        except RuntimeError as error:
            raise SetupError("TensorFlow already uses the GPU. Restart the kernel.") from error
    return {found.device_type.lower() for found in tf.config.get_visible_devices()}


def _split_cpu(replicas: int) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    existing = len(tf.config.get_logical_device_configuration(cpu) or [])
    if existing >= replicas:
        return
    # The split is final, so leave enough for demonstrations that need several replicas.
    count = max(replicas, DEMONSTRATION_REPLICAS)
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError as error:
        if replicas > 1:
            raise SetupError(
                f"TensorFlow has already started with {existing or 1} CPU device(s), so it cannot "
                f"have {replicas}. Restart the kernel, and connect before making any tensor."
            ) from error


def connect(kind: str, tpu_name: str, replicas: int) -> Any:
    return cpu_strategy(replicas) if kind == "cpu" else _accelerator_strategy(kind, tpu_name)


def local_cpu(index: int) -> str:
    """A logical CPU's full name. Once a pod is connected, a bare "/CPU:1" means its worker's."""
    return f"/job:localhost/replica:0/task:0/device:CPU:{index}"


@functools.cache
def cpu_strategy(replicas: int) -> Any:
    _split_cpu(replicas)
    return _mirrored([local_cpu(index) for index in range(replicas)])


def _mirrored(devices: list[str] | None) -> Any:
    # The default sums with collective ops, on CPUs and GPUs alike. With those, Keras's loop of
    # many steps fails: "You must feed a value".
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


@functools.cache  # Initialising a TPU a second time would wipe its variables.
def _accelerator_strategy(kind: str, tpu_name: str) -> Any:
    if kind == "gpu":
        return _mirrored(None)
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu_name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError, OSError, ImportError) as error:
        raise SetupError(
            f"Could not connect to the TPU {tpu_name!r}: {error}\n"
            "Check tpu_name, and run `nbhelpers doctor` to check the packages."
        ) from error
