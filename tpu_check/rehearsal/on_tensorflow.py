"""Gives a script on TensorFlow logical replicas for its TPU. No resolver contacts anything."""

import functools
import re
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from tpu_check.rehearsal.stage import Stage
from tpu_check.rehearsal.steps import Compiled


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
        if tf.executing_eagerly():
            if not is_compiled and not stage.is_busy:
                message = "strategy.run is called eagerly, which TPUStrategy refuses."
                stage.find("uncompiled", message, "Call it from inside a tf.function.")
            if is_compiled and not stage.is_busy:  # Mirrored replicas cannot meet in a function.
                return self._from_a_graph(fn)(args, kwargs or {})
            return super().run(fn, args, kwargs)
        graph = tf.compat.v1.get_default_graph()
        earlier = {op.name for op in graph.get_operations()}
        result = super().run(fn.python_function if is_compiled else fn, args, kwargs)
        if not stage.is_in_keras:  # Preflight has judged those steps, and names their layers.
            self._check_kernels(graph.as_graph_def(), earlier)
        return result

    @functools.cache  # noqa: B019 (a strategy lives as long as the script)
    def _from_a_graph(self, function: Any) -> Any:
        return tf.function(lambda args, kwargs: self.run(function, args, kwargs), autograph=False)

    def _check_kernels(self, graph: Any, earlier: set[str]) -> None:
        from tpu_check.trace.lowered import Marks
        from tpu_check.trace.on_tensorflow import missing_kernels

        with tf.init_scope():
            nodes = [node for node in graph.node if node.name not in earlier]
            for finding in missing_kernels(nodes, graph, Marks()):
                self.stage.adopt(finding)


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
    _watch_functions(stage)


def _with_tpus(list_devices: Any, stage: Stage) -> Any:
    """Only the script is told of a TPU. A library would go on to open it."""

    def listed(device_type: str | None = None) -> Any:
        if device_type == "TPU" and stage.is_called_by_script():
            return tf.config.list_logical_devices("CPU")[: stage.replicas]
        return list_devices(device_type)

    return listed


def _watch_functions(stage: Stage) -> None:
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
        return function.rehearsal.run(lambda: call(function, *args, **kwargs), _losses_in)

    function_type.__call__ = watched_call


def _losses_in(result: Any) -> list[float]:
    return [
        float(tf.reduce_sum(leaf))
        for leaf in tf.nest.flatten(result, expand_composites=True)
        if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating and leaf.shape.rank < 2
    ]
