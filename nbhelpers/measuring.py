"""Measuring a run: timings that wait for the device, and the gap between two sets of weights."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from nbhelpers.optimizers import steps_since, update_counts


def time_call(function: Callable[[], Any], repeats: int = 1) -> float:
    """Median seconds for `function()`, which must return something that the device computed.

    Calls to an accelerator are only queued, so the clock stops once the result has been read.
    """
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = function()
        if result is None:
            raise TypeError("Return a tensor from the timed function, so that it can be awaited.")
        for value in keras.tree.flatten(result):
            np.asarray(value)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


class EpochTimer(keras.callbacks.Callback):
    """Times the executions of a `fit`: the first one apart, and validation not at all."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self._executions: list[tuple[int, float]] = []
        self._began = (0, 0.0)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_began = (len(self._executions), update_counts(self.model))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Keras reports every execution as whole, even the last, where the data ran out."""
        first, counts = self._epoch_began
        reported = sum(steps for steps, _ in self._executions[first:])
        trained = steps_since(counts, self.model) or self.params["steps"] or reported
        if reported > trained:
            steps, seconds = self._executions.pop()
            if ran := max(steps - (reported - trained), 0):
                self._executions.append((ran, seconds))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._began = (batch, time.perf_counter())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        keras.tree.map_structure(np.asarray, logs)  # Waits for the device.
        first_batch, began = self._began
        self._executions.append((batch - first_batch + 1, time.perf_counter() - began))

    @property
    def seconds_per_step(self) -> float | None:
        """None when there was no warm execution to time."""
        warm = self._executions[1:]
        return sum(s for _, s in warm) / sum(steps for steps, _ in warm) if warm else None

    @property
    def examples_per_second(self) -> float | None:
        return self.batch_size / self.seconds_per_step if self.seconds_per_step else None

    @property
    def compile_seconds(self) -> float:
        """What the first execution took beyond a warm one."""
        steps, seconds = self._executions[0]
        return max(seconds - steps * (self.seconds_per_step or 0), 0)


def largest_difference(first: Sequence[Any], second: Sequence[Any]) -> float:
    """The largest gap between two lists of arrays, such as two models' `get_weights()`."""
    gaps = [np.max(np.abs(np.subtract(a, b))) for a, b in zip(first, second, strict=True)]
    return float(np.max(gaps))
