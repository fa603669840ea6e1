"""What TensorFlow, Keras and JAX take from their process once, when they are imported."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path

from nbhelpers.machine import Machine

DEMONSTRATION_REPLICAS = 8
PLUGIN_VARIABLES = ("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", "NEXT_PLUGGABLE_DEVICE_USE_C_API")
DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # TensorFlow enables its faster CPU kernels on some processors only. TPUs are unaffected.
    "TF_ENABLE_ONEDNN_OPTS": "1",
}
OFFLINE = {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}  # Never ask a metadata server.


def prepare(machine: Machine, backend: str, use_chip: bool = True) -> None:
    use_chip = use_chip and machine.chip is not None
    os.environ["KERAS_BACKEND"] = backend
    for name, value in (DEFAULTS if use_chip else DEFAULTS | OFFLINE).items():
        os.environ.setdefault(name, value)
    if not use_chip:
        _schedule_as_batch_work()
        if machine.chip:
            release_chip(os.environ)
    if backend == "jax":
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(DEMONSTRATION_REPLICAS))
        reserve_jax_threads(int(os.environ["JAX_NUM_CPU_DEVICES"]))
        if not machine.chip and not Path("/dev/nvidiactl").exists():
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
        # Google's tutorials set JAX_PLATFORMS=tpu, which leaves no CPU to demonstrate or export on.
        platforms = os.getenv("JAX_PLATFORMS")
        if platforms and "cpu" not in platforms.split(","):
            os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"
        return
    # Importing Keras imports JAX, and only one library can hold a chip.
    os.environ["JAX_PLATFORMS"] = "cpu"
    libtpu = importlib.util.find_spec("libtpu")
    on_pod = os.getenv("TPU_LOAD_LIBRARY") == "0"
    if use_chip and "tensorflow-tpu" in machine.packages and libtpu and not on_pod:
        flags = os.getenv("TF_XLA_FLAGS", "").split()
        bridge = "--tf_mlir_enable_mlir_bridge=true"
        driver = Path(libtpu.origin or "").with_name("libtpu.so")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", str(driver))  # An image sets it.
        os.environ.update(
            NEXT_PLUGGABLE_DEVICE_USE_C_API="true",
            PJRT_DEVICE="TPU",
            TF_XLA_FLAGS=" ".join(flags if bridge in flags else [*flags, bridge]),
        )


def reserve_jax_threads(cpu_devices: int) -> None:
    """Give JAX's CPU runtime two threads a device, if it has not started yet.

    When 32 calls are queued, as `fit` can leave them, the next one blocks a thread on each device.
    The running call's all-reduce needs a thread on each too, or it waits until the process dies.
    """
    planned = int(os.getenv("PJRT_NPROC") or os.cpu_count() or 1)
    if planned < 2 * cpu_devices:
        os.environ["PJRT_NPROC"] = str(2 * cpu_devices)


def _schedule_as_batch_work() -> None:
    """Keep a thread that wakes from pushing aside the one that woke it. New threads inherit this.

    Closing a tf.data iterator wakes its autotuning thread just before marking it cancelled. With
    no core free, that thread runs first, sees nothing and sleeps again, for up to a minute, while
    the close waits. A distributed iterator has one such thread a replica, which no option removes.
    """
    with contextlib.suppress(AttributeError, OSError):  # Not Linux, or a sandbox that refuses.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def release_chip(variables: MutableMapping[str, str]) -> None:
    """Keep a process that starts with these variables from opening this host's TPU."""
    for name in (*PLUGIN_VARIABLES, "PJRT_DEVICE"):
        variables.pop(name, None)
    variables.update(TPU_LOAD_LIBRARY="0", JAX_PLATFORMS="cpu")


def use_remote_tpu(tpu_name: str) -> None:
    """On a pod slice the workers own the chips, and this process only sends them work."""
    release_chip(os.environ)
    allow_cloud_credentials()  # A pod's data is always in a bucket.
    os.environ["TPU_NAME"] = tpu_name


def allow_cloud_credentials() -> None:
    """A bucket may need the credentials that a cloud machine's metadata server hands out."""
    os.environ.pop("NO_GCE_CHECK", None)


def cpu_only(backend: str = "tensorflow") -> dict[str, str]:
    """Variables for a child process, which must leave any accelerator to its parent."""
    variables = DEFAULTS | OFFLINE | dict(os.environ)
    release_chip(variables)
    return variables | {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "-1"}


@contextlib.contextmanager
def without_import_banner() -> Iterator[None]:
    """Drop the notices that TensorFlow prints before it reads its log level; keep the rest."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
            log.seek(0)
            banner = ("I0000", "WARNING: All log messages before")
            sys.stderr.writelines(line for line in log if not line.startswith(banner))
