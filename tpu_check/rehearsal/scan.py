"""Reads through the data of a `fit`, `evaluate` or `predict`, and keeps the batches that matter."""

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tpu_check import _internals
from tpu_check.errors import UsageError

SECONDS = 4  # For reading one data set.
MOST_WITHOUT_END = 500  # Batches of a stream that repeats.


@dataclass
class Scan:
    """Batches are numbered from 0, in the data's own order."""

    spec: Any = None  # A tf.data.Dataset's.
    is_arrays: bool = False
    is_endless: bool = False
    count: int | None = None  # Of the batches in one pass, where that is known.
    read: int = 0
    to_run: dict[int, Any] = field(default_factory=dict)
    telling: dict[Any, tuple[float, Any]] = field(default_factory=dict)  # Extremes, with a batch.
    sizes: collections.Counter[int] = field(default_factory=collections.Counter)  # Of the batches.
    shapes: set[Any] = field(default_factory=set)
    has_last: bool = False
    seconds: float | None = None  # To make one batch.

    @property
    def batch_size(self) -> int:
        return max(self.sizes, key=lambda size: (self.sizes[size], size))

    @property
    def examples(self) -> int:
        return sum(size * count for size, count in self.sizes.items())

    @property
    def samples(self) -> list[Any]:
        """Between them, these have the largest shape, and each array's least and greatest value."""
        batches = [*self.to_run.values(), *(batch for _, batch in self.telling.values())]
        return list({id(batch): batch for batch in batches}.values())


def rows_of(batch: Any) -> int:
    return int(next(each for each in keras.tree.flatten(batch) if each is not None).shape[0])


def scan(data: tuple[Any, Any, Any], batch_size: Any, steps: int, limit: Any, whole: bool) -> Scan:
    """`limit` is the most batches that the call would read. With `whole`, all are counted."""
    x, adapter = data[0], _internals.data_adapter(*data, batch_size)
    found = Scan(getattr(x, "element_spec", None), _internals.is_for_arrays(adapter))
    found.count = adapter.num_batches
    cardinality = int(x.cardinality()) if callable(getattr(x, "cardinality", None)) else None
    is_repeating = isinstance(x, keras.utils.PyDataset) and found.count is None
    found.is_endless = is_repeating or cardinality == -1
    if found.is_endless and not (whole and limit):
        limit = min(limit or MOST_WITHOUT_END, MOST_WITHOUT_END)
    can_jump = found.is_arrays or isinstance(x, keras.utils.PyDataset)
    seconds = math.inf if whole and not can_jump else SECONDS

    waits, has_bad = [], False
    with _stream(x, adapter) as batches:
        for number, (batch, wait) in enumerate(_timed(itertools.islice(batches, limit), seconds)):
            waits.append(wait)
            is_bad = not _note(found, batch)
            if number < max(steps, 1) or (is_bad and not has_bad):
                found.to_run[number] = batch
            has_bad = has_bad or is_bad
        found.has_last = found.read == limit or next(batches, None) is None
    if not waits:
        raise UsageError("The data has no batches. A generator may have been used up.")
    if found.has_last:
        found.to_run[number] = batch
        found.count = found.count if found.read == limit else found.read
    elif can_jump and found.count:
        _jump_to_last(found, x, adapter, min(found.count, limit or found.count))
    found.seconds = None if found.is_arrays else _usual(waits)
    if cardinality is not None and found.has_last and found.read != limit:
        with _stream(x, adapter) as batches:  # A cache makes every pass after the first faster.
            again = _usual([wait for _, wait in _timed(itertools.islice(batches, 50), 1)])
        found.seconds = min(found.seconds or 0, again or 0)
    return found


def _usual(waits: list[float]) -> float | None:
    """The mean wait, but for the first, which includes start-up, and one hiccup."""
    kept = sorted(waits[1:])[:-1]
    return sum(kept) / len(kept) if kept else None


def _timed(batches: Iterator[Any], seconds: float) -> Iterator[tuple[Any, float]]:
    began = asked = time.perf_counter()
    for count, batch in enumerate(batches, 1):
        yield batch, time.perf_counter() - asked
        if (asked := time.perf_counter()) - began > seconds and count > 3:
            return


@contextlib.contextmanager
def _stream(x: Any, adapter: Any) -> Iterator[Iterator[Any]]:
    adapter.on_epoch_begin()  # A PyDataset starts its workers.
    try:
        is_tf_data = hasattr(x, "element_spec")
        yield map(_checked, map(_on_host, x) if is_tf_data else adapter.get_numpy_iterator())
    finally:
        adapter.on_epoch_end()


def _on_host(batch: Any) -> Any:
    import tensorflow as tf

    def whole(part: Any) -> Any:
        if isinstance(part, tf.distribute.DistributedValues):
            part = tf.concat(part.values, axis=0)
        return np.asarray(part) if isinstance(part, tf.Tensor) else part

    return tf.nest.map_structure(whole, batch)


def _checked(batch: Any) -> Any:
    if any(getattr(each, "shape", None) == () for each in keras.tree.flatten(batch)):
        raise UsageError("The data is not batched. Add .batch(n, drop_remainder=True).")
    return keras.tree.lists_to_tuples(batch)


def _note(found: Scan, batch: Any) -> bool:
    """Count a batch, and say whether its numbers are all finite."""
    arrays = [each for each in keras.tree.flatten(batch) if each is not None]
    found.read += 1
    found.sizes[rows_of(batch)] += 1
    found.shapes.add(tuple(tuple(each.shape) for each in arrays))
    scores = {}
    for index, array in enumerate(arrays):
        if isinstance(array, np.ndarray) and array.size and array.dtype.kind in "iuf":
            scores[index, "least"], scores[index, "most"] = -float(array.min()), float(array.max())
            scores[index, "widest"] = array[0].size
    for name, score in scores.items():
        if name not in found.telling or score > found.telling[name][0]:
            found.telling[name] = score, batch
    return all(map(math.isfinite, scores.values()))


def _jump_to_last(found: Scan, x: Any, adapter: Any, count: int) -> None:
    if found.is_arrays:  # The first rows stand in for the last batch's.
        rows = adapter.partial_batch_size if count == found.count else None
        last = keras.tree.map_structure(lambda each: each[:rows], found.to_run[0])
    else:
        parts = map(np.asarray, keras.tree.flatten(x[count - 1]))
        last = keras.tree.pack_sequence_as(found.to_run[0], list(parts))
    found.sizes[found.batch_size] += count - found.read - 1
    _note(found, last)
    found.to_run[count - 1], found.has_last = last, True
