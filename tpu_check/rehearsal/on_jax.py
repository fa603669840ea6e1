"""Gives a script on JAX logical CPU devices for its TPU, which round as a TPU does."""

import contextlib
import functools
import os
import sys
import types
from typing import Any

import jax
import numpy as np

from tpu_check.rehearsal.stage import Stage
from tpu_check.rehearsal.steps import Compiled
from tpu_check.rounding import tpu_rounding

_for_good = contextlib.ExitStack()


def step_in(stage: Stage) -> None:
    _play_the_slice(stage)
    _for_good.enter_context(tpu_rounding())
    jax.jit, jax.pmap = _watching(jax.jit, stage), _watching(jax.pmap, stage)


def _play_the_slice(stage: Stage) -> None:
    """As beside a real TPU, a script may still ask for more devices on the host's CPU."""
    update, devices = jax.config.update, jax.devices
    update("jax_platforms", "cpu")
    update("jax_num_cpu_devices", max(stage.replicas, int(os.getenv("JAX_NUM_CPU_DEVICES", 1))))

    def update_but_for_devices(name: str, value: Any) -> None:
        is_fewer = name == "jax_num_cpu_devices" and value <= jax.config.jax_num_cpu_devices
        if not is_fewer and name not in ("jax_platforms", "jax_platform_name"):
            update(name, value)

    def slice_devices(backend: str | None = None) -> list[Any]:
        is_the_slice = backend in (None, "tpu")
        return list(devices("cpu")[: stage.replicas] if is_the_slice else devices(backend))

    def default_backend() -> str:
        return "tpu" if stage.is_called_by_script() else "cpu"

    jax.config.update, jax.default_backend = update_but_for_devices, default_backend
    jax.devices = slice_devices
    jax.local_devices = lambda process_index=None, backend=None: slice_devices(backend)
    jax.device_count = jax.local_device_count = lambda backend=None: len(slice_devices(backend))
    jax.distributed.initialize = lambda *args, **kwargs: stage.note(
        "The whole slice was played by one process, so nothing that differs by host was checked."
    )


def _watching(transform: Any, stage: Stage) -> Any:
    @functools.wraps(transform)
    def watching_transform(*args: Any, **options: Any) -> Any:
        if not stage.is_called_by_script():
            return transform(*args, **options)
        if not args:  # It is used as a decorator with options.
            return lambda function: _Jitted(transform, function, (), options, stage)
        return _Jitted(transform, args[0], args[1:], options, stage)

    return watching_transform


class _Jitted:
    """Stands for what `jax.jit` returns."""

    def __init__(
        self, transform: Any, function: Any, more: Any, options: Any, stage: Stage
    ) -> None:
        self._traces = 0

        @functools.wraps(function, updated=())
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._traces += 1
            with stage.busy(), _watching_attention(stage):
                return function(*args, **kwargs)

        name = getattr(function, "__name__", "").replace("<lambda>", "") or "A jitted function"
        self._jitted = transform(counted, *more, **options)
        self._watch = Compiled(stage, name, lambda: self._traces)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._jitted, *args, **kwargs)
        return call() if self._watch.stage.is_busy else self._watch.run(call, _losses_in)


@contextlib.contextmanager
def _watching_attention(stage: Stage) -> Any:
    if "keras" not in sys.modules or stage.report.backend != "jax":
        yield
        return
    from tpu_check.rules import attention

    with attention.watching() as findings:
        yield
    for finding in findings:
        stage.adopt(finding)


def _losses_in(result: Any) -> list[float]:
    return [
        float(np.sum(leaf, dtype=float))
        for leaf in jax.tree.leaves(result)
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.ndim < 2
        if jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)
    ]
