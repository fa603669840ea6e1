"""Gives a script on JAX logical CPU devices for its TPU, which round as a TPU does."""

import contextlib
import functools
import os
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tpu_check.rehearsal.stage import Stage
from tpu_check.rehearsal.steps import Compiled
from tpu_check.rounding import tpu_rounding

_for_good = contextlib.ExitStack()
_jit = jax.jit


def step_in(stage: Stage) -> None:
    _play_the_slice(stage)
    _for_good.enter_context(tpu_rounding())
    jax.jit, jax.pmap = _watching(jax.jit, stage), _watching(jax.pmap, stage)
    jax.grad, jax.value_and_grad = _counting(jax.grad, stage), _counting(jax.value_and_grad, stage)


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


def _counting(transform: Any, stage: Stage) -> Any:
    @functools.wraps(transform)
    def counting_transform(*args: Any, **options: Any) -> Any:
        differentiate = transform(*args, **options)

        @functools.wraps(differentiate)
        def counted(*args: Any, **kwargs: Any) -> Any:
            if len(jax.tree.leaves(args[:1])) > 1:  # Weights are several arrays, and an image one.
                stage.count_gradients()
            return differentiate(*args, **kwargs)

        return counted if stage.is_called_by_script() else differentiate

    return counting_transform


class _Jitted:
    """Stands for what `jax.jit` returns."""

    def __init__(
        self, transform: Any, function: Any, more: Any, options: Any, stage: Stage
    ) -> None:
        self._stage, self._traces, self._is_pmap = stage, 0, transform is not _jit
        self._has_update = False  # In its latest trace.
        self._has_static = any("static" in name for name in options)
        self._steps: dict[object, Any] = {}  # By the arguments' shapes. None if it does not train.
        self._results: dict[object, Any] = {}  # The latest of each step that was run.

        @functools.wraps(function, updated=())
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._traces, updates = self._traces + 1, stage.updates_seen
            with stage.busy(), _watching_layers(stage):
                results = function(*args, **kwargs)
            self._has_update = stage.updates_seen > updates
            return results

        name = getattr(function, "__name__", "").replace("<lambda>", "") or "A jitted function"
        # Each argument has to stay in the program, so that the two can be matched.
        keep = {"keep_unused": True}
        self._jitted = transform(counted, *more, **options | ({} if self._is_pmap else keep))
        self._tracer = (
            _jit(self._jitted, static_argnums=options.get("static_broadcasted_argnums"), **keep)
            if self._is_pmap
            else self._jitted
        )
        self._watch = Compiled(stage, name, lambda: self._traces)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._stage.is_busy:  # A trace that JAX has kept does not call the optimizer again.
            results = self._jitted(*args, **kwargs)
            self._stage.updates_seen += self._has_update
            return results
        return self._watch.run(lambda: self._call(args, kwargs), _losses_in)

    def _call(self, args: Any, kwargs: Any) -> Any:
        stage, run = self._stage, functools.partial(self._jitted, *args, **kwargs)
        is_idle = self._watch.calls and not (self._watch.trains or self._has_static)
        if is_idle or not (stage.review and stage.review.on_jax):
            return run()
        leaves, structure = jax.tree.flatten((args, kwargs))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return run()
        if (key := (structure, *map(self._kind_of, leaves))) not in self._steps:
            self._steps[key] = self._new_step(args, kwargs)
        if not (step := self._steps[key]):
            return run()
        is_finite = step.see([leaf for leaf in leaves if getattr(leaf, "shape", ())])
        if not stage.steps:
            return step.zeros()
        step.watch_seeds(leaves)
        # Another function may have been given the earlier results to write over.
        earlier = jax.tree.leaves(self._results.get(key))
        can_repeat = earlier and not any(each.is_deleted() for each in earlier)
        if not (stage.is_skimming and can_repeat and (is_finite or self._watch.has_diverged)):
            self._results[key] = run()
        return self._results[key]

    def _kind_of(self, leaf: Any) -> object:
        if not hasattr(leaf, "shape"):
            return leaf if self._has_static else type(leaf)
        is_placed = isinstance(leaf, jax.Array) and self._stage.steps  # Zeros have no place.
        return (
            leaf.shape,
            leaf.dtype,
            leaf.sharding.shard_shape(leaf.shape) if is_placed else leaf.shape,
        )

    def _new_step(self, args: Any, kwargs: Any) -> Any:
        from tpu_check.rehearsal.own_jax import JittedStep

        traced = self._tracer.trace(*args, **kwargs)
        return JittedStep(self._stage.review, traced, self._is_pmap) if self._has_update else None


@contextlib.contextmanager
def _watching_layers(stage: Stage) -> Iterator[None]:
    if not (stage.review and stage.review.on_jax) or stage.is_in_keras:
        yield
        return
    from tpu_check.rules import attention

    with stage.review.marks.marking(jax.named_scope), attention.watching() as findings:
        yield
    stage.review.adopt(findings)


def _losses_in(result: Any) -> list[float]:
    return [
        float(np.sum(leaf, dtype=float))
        for leaf in jax.tree.leaves(result)
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.ndim < 2
        if jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)
    ]
