"""Gives a script on TensorFlow logical replicas for its TPU. No resolver contacts anything."""

import builtins
import collections
import functools
import re
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_check.rehearsal.imports import before
from tpu_check.rehearsal.loops import DEVICE_LOOP, SECONDS_IN_A_LOOP
from tpu_check.rehearsal.stage import Stage
from tpu_check.rehearsal.steps import Compiled
from tpu_check.rules.finding import error

MOST_PASSES = 128  # Of a compiled loop, in one call.


class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Stands for `TPUClusterResolver`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(tf.train.ClusterSpec({}))

    @classmethod
    def connect(cls, *args: Any, **kwargs: Any) -> "Resolver":
        return cls()

    def get_master(self) -> str:
        return ""


class LogicalReplicas(tf.distribute.MirroredStrategy):
    """Stands for `TPUStrategy`, and objects to what that would refuse."""

    stage: Stage

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        devices = tf.config.list_logical_devices("CPU")[: self.stage.replicas]
        # With the default, steps_per_execution > 1 fails on CPUs: "You must feed a value".
        super().__init__(devices, tf.distribute.ReductionToOneDevice())

    @tf.autograph.experimental.do_not_convert
    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        stage, is_compiled = self.stage, isinstance(fn, tf.types.experimental.PolymorphicFunction)
        if tf.executing_eagerly() and not stage.is_busy:
            if is_compiled:  # Mirrored replicas cannot meet in a function.
                return self._from_a_graph(fn)(args, kwargs or {})
            message = "strategy.run is called eagerly, which TPUStrategy refuses."
            stage.find(error("uncompiled", message, "Call it from inside a tf.function."))
        return super().run(fn.python_function if is_compiled else fn, args, kwargs)

    @functools.cache  # noqa: B019 (a strategy lives as long as the script)
    def _from_a_graph(self, function: Any) -> Any:
        return tf.function(lambda args, kwargs: self.run(function, args, kwargs), autograph=False)


class _OwnSteps:
    """The steps that the script runs under a strategy, and the compiled loops around them."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._run = stage, tf.distribute.MirroredStrategy.run
        self._ran: list[Any] = []  # In the call that is running, and so are the two counts.
        self._asked = self._allowed = 0
        self._seconds: dict[object, float] = collections.defaultdict(float)  # In each function.
        self._most = 0  # Passes of each loop.

    def run(self, strategy: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        run = functools.partial(self._run, strategy, fn, args, kwargs)
        if tf.executing_eagerly() or self._stage.is_in_keras:
            return run()
        from tpu_check.rehearsal.own_tensorflow import ReplicaStep

        return ReplicaStep(self._stage, strategy, fn, (args, kwargs or {})).in_graph(run, self._ran)

    @tf.autograph.experimental.do_not_convert
    def shortened(self, passes: Any) -> Any:
        """The first of a `tf.range`. Once enough data has been searched, they are very few."""

        def allow(asked: Any) -> Any:
            self._asked += int(asked)
            self._allowed += min(int(asked), self._most)
            return np.int32(self._most)

        if tf.executing_eagerly():
            return passes
        return passes[: tf.ensure_shape(tf.numpy_function(allow, [tf.size(passes)], tf.int32), ())]

    def around(self, function: object, call: Callable[[], Any]) -> Any:
        self._asked = self._allowed = 0
        has_time = self._seconds[id(function)] < SECONDS_IN_A_LOOP
        self._most = MOST_PASSES if has_time else max(self._stage.steps, 1)
        began, updates = time.monotonic(), self._stage.updates_seen
        try:
            return call()
        finally:  # A loop may well end by running out of data.
            if self._ran and self._stage.updates_seen == updates:  # Tracing does not count.
                self._seconds[id(function)] += time.monotonic() - began
            if self._ran and self._asked > self._allowed:
                self._stage.note(
                    f"{self._stage.here()}: only the first batches of each call were searched."
                )
            for step in self._ran:
                step.record(self._asked / self._allowed if self._allowed else 1, 1 / len(self._ran))
            self._ran.clear()


def step_in(stage: Stage) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    split = [tf.config.LogicalDeviceConfiguration()] * stage.replicas
    tf.config.set_logical_device_configuration(cpu, split)

    LogicalReplicas.stage = stage
    tf.distribute.TPUStrategy = tf.distribute.experimental.TPUStrategy = LogicalReplicas
    tf.distribute.cluster_resolver.TPUClusterResolver = Resolver
    tf.config.experimental_connect_to_cluster = lambda *args, **kwargs: None
    tf.tpu.experimental.shutdown_tpu_system = lambda *args, **kwargs: None
    topology = SimpleNamespace(num_tasks=1, num_tpus_per_task=stage.replicas)
    tf.tpu.experimental.initialize_tpu_system = lambda *args, **kwargs: topology
    for name in ("list_physical_devices", "list_logical_devices"):
        setattr(tf.config, name, _with_tpus(getattr(tf.config, name), stage))
    device = tf.device
    tf.device = lambda name: device(re.sub("(?i)tpu:", "CPU:", name) if type(name) is str else name)
    _watch_training(stage)


def _with_tpus(list_devices: Any, stage: Stage) -> Any:
    """Only the script is told of a TPU. A library would go on to open it."""

    def listed(device_type: str | None = None) -> Any:
        if device_type == "TPU" and stage.is_called_by_script():
            return tf.config.list_logical_devices("CPU")[: stage.replicas]
        return list_devices(device_type)

    return listed


def _watch_training(stage: Stage) -> None:
    own, mirrored = _OwnSteps(stage), tf.distribute.MirroredStrategy

    @tf.autograph.experimental.do_not_convert
    def run(strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        return own.run(strategy, fn, args, kwargs)

    def note_strategy(strategy: Any, *args: Any, **kwargs: Any) -> None:
        if stage.is_called_by_script(through=1):
            stage.strategies[id(strategy)] = stage.here()

    def note_gradients(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> None:
        if any(hasattr(each, "assign") for each in tf.nest.flatten(sources)):
            stage.count_gradients()

    mirrored.run = run
    before(mirrored, "__init__", note_strategy)
    before(tf.GradientTape, "gradient", note_gradients)
    setattr(builtins, DEVICE_LOOP, own.shortened)
    _watch_functions(stage, own)


def _watch_functions(stage: Stage, own: _OwnSteps) -> None:
    function_type = type(tf.function(lambda: None))
    call = function_type.__call__

    @functools.wraps(call)
    def watched_call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if stage.is_busy or not tf.executing_eagerly():
            return call(function, *args, **kwargs)
        code: Any = getattr(function.python_function, "__code__", None)
        if "rehearsal" not in vars(function):
            is_own = code and code.co_filename in stage.own_code
            # A library's function may be meant to be traced for every shape.
            traces = function.experimental_get_tracing_count if is_own else lambda: 0
            function.rehearsal = Compiled(stage, code.co_name if is_own else "The step", traces)
        return function.rehearsal.run(
            lambda: own.around(function, lambda: call(function, *args, **kwargs)), _losses_in
        )

    function_type.__call__ = watched_call


def _losses_in(result: Any) -> list[float]:
    return [
        float(tf.reduce_sum(leaf))
        for leaf in tf.nest.flatten(result, expand_composites=True)
        if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating and leaf.shape.rank < 2
    ]
