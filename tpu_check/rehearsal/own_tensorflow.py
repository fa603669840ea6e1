"""A step that the script gives to `strategy.run`: its program, its placement and its batches.

The graph asks Python before each step. So every batch is seen and counted, wherever it comes from,
and only the first few steps are really run.
"""

import contextlib
import gc
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tpu_check import _internals
from tpu_check.data.reader import Data
from tpu_check.data.specs import Spec
from tpu_check.estimate.step import Step, lay_out
from tpu_check.examine import Examined
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.finding import Finding
from tpu_check.trace import on_tensorflow
from tpu_check.trace.layouts import Layout
from tpu_check.trace.lowered import Lowered, Marks

SPLIT_THE_BATCH = "Take the batches from strategy.experimental_distribute_dataset(dataset)."


class ReplicaStep:
    """One call of `strategy.run` in a graph."""

    def __init__(self, stage: Stage, strategy: Any, function: Any, arguments: Any) -> None:
        self._stage, self._strategy, self._function = stage, strategy, function
        self._arguments, self._leaves = arguments, tf.nest.flatten(arguments)
        self._batch = {
            n: each for n, leaf in enumerate(self._leaves) if (each := self._shares(leaf))
        }
        self._data = Data(has_last=True)
        self._examined: dict[object, Examined] = {}
        self._optimizers: list[Any] = []
        self.trains, self.passes = False, 0  # The passes are those of the call that is running.

    def _shares(self, leaf: Any) -> tuple[Any, ...]:
        shares = self._strategy.experimental_local_results(leaf) if _is_tensor(leaf) else ()
        return (
            shares
            if shares and isinstance(shares[0], tf.Tensor) and shares[0].shape.rank != 0
            else ()
        )

    def in_graph(self, run: Callable[[], Any], ran: list["ReplicaStep"]) -> Any:
        """What `run` returns, or zeros. When the graph runs, this step puts itself into `ran`."""
        stage, results = self._stage, []

        def must_run(*batch: Any) -> bool:
            if not self.trains:
                return True
            ran.extend([self] * (not self.passes))
            self.passes += 1
            known = len(self._data.shapes) + len(self._data.to_run)
            if batch:
                self._data.note_own([np.array(each) for each in batch])
            is_news = len(self._data.shapes) + len(self._data.to_run) > known
            return bool(stage.steps) and (
                is_news or (self.passes <= stage.steps and not stage.is_skimming)
            )

        def really() -> Any:
            updates = stage.updates_seen
            results.append(run())
            self.trains = stage.updates_seen > updates
            self._optimizers = list(stage.review.own_optimizers.values())
            graph = tf.compat.v1.get_default_graph().as_graph_def()
            with tf.init_scope():
                stage.review.adopt(on_tensorflow.missing_kernels(graph.node, graph, Marks()))
            return results[0]

        def zeros(result: Any) -> Any:
            if not tf.is_tensor(result):
                return result
            rows = tf.shape(next(iter(self._batch.values()))[0])[0] if self._batch else 1
            shape = [] if result.shape.rank is None else result.shape
            return tf.zeros([rows if size is None else size for size in shape], result.dtype)

        whole = [tf.concat(shares, 0) for shares in self._batch.values()]
        choice = tf.ensure_shape(tf.numpy_function(must_run, whole, tf.bool), ())
        return tf.cond(
            choice, really, lambda: tf.nest.map_structure(zeros, results[0], expand_composites=True)
        )

    def record(self, scale: float, calls: float) -> None:
        """After a call. The real one has `scale` times as many passes."""
        review, passes, self.passes = self._stage.review, self.passes, 0
        pieces = [len(shares) for shares in self._batch.values()]
        largest = max(self._data.shapes, key=lambda each: sum(map(math.prod, each)), default=())
        if largest not in self._examined:
            size = self._data.batch_size
            self._examined[largest] = review.examine_own(size, lambda: self._laid_out(largest))
            if pieces and isinstance(self._strategy, tf.distribute.TPUStrategy):
                review.check_devices(max(pieces), list(self._data.sizes), SPLIT_THE_BATCH)
        review.record_own(
            self._examined[largest], self._data, max(pieces, default=1), 1, passes * scale, calls
        )

    def _laid_out(self, shapes: Any) -> tuple[Lowered, Step] | list[Finding]:
        specs = [
            Spec((math.ceil(shape[0] / len(shares)), *shape[1:]), shares[0].dtype.name)
            for shape, shares in zip(shapes, self._batch.values(), strict=True)
        ]

        def one_replica(batch: list[Any]) -> Any:
            leaves = list(self._leaves)
            for number, leaf in enumerate(leaves):
                if number in self._batch:
                    leaves[number] = batch[list(self._batch).index(number)]
                elif _is_tensor(leaf):  # A single number, such as a learning rate.
                    leaves[number] = tf.ones(
                        (), self._strategy.experimental_local_results(leaf)[0].dtype
                    )
            args, kwargs = tf.nest.pack_sequence_as(self._arguments, leaves)
            return self._function(*args, **kwargs)

        # The step can reach any variable through its closure, so all get stand-ins.
        variables = [each for each in gc.get_objects() if issubclass(type(each), keras.Variable)]
        with contextlib.ExitStack() as undo:
            built = [each for each in variables if _internals.has_value(each)]
            undo.enter_context(on_tensorflow.on_plain_variables(built))
            for optimizer in self._optimizers:  # An optimizer remembers its strategy.
                spare = type(optimizer).from_config(optimizer.get_config())
                with on_tensorflow.unallocated():
                    spare.build(_internals.variables_known_to(optimizer))
                undo.enter_context(mock.patch.dict(vars(optimizer), apply=spare.apply))
            layout = Layout({"batch": self._stage.replicas}, ["batch"])
            lowered = on_tensorflow.lower_function(one_replica, (), specs, layout)
        return lowered if isinstance(lowered, list) else (lowered, lay_out(lowered.traced))


def _is_tensor(leaf: Any) -> bool:
    is_value = isinstance(leaf, tf.Tensor | tf.distribute.DistributedValues)
    return is_value and not isinstance(leaf, tf.Variable)
