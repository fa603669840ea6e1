"""Reads through data once, and keeps its sizes, its shapes and the few batches that matter."""

import collections
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tpu_check import _internals
from tpu_check.data.specs import at_largest, declared_specs, specs_of
from tpu_check.errors import UsageError

SECONDS = 4  # For reading one data set.
SPARE_SECONDS = 0.5  # In which a data set of known length may be read beyond `most` batches.
MOST_WITHOUT_END = 500  # Batches of a stream that repeats.
NUMBERS_AT_ONCE = 2**24  # Of arrays that are searched for a NaN.


@dataclass
class Data:
    """Batches are numbered from 0, in the data's own order."""

    role: str = "training"
    specs: Any = None  # Each tensor at the largest shape that was read.
    declared: Any = None  # A tf.data.Dataset's own specs.
    arrays: Any = None  # If the data is arrays, which `fit` cuts into batches.
    is_endless: bool = False
    count: int | None = None  # Of the batches in one pass, where that is known.
    read: int = 0
    has_last: bool = False
    seconds: float | None = None  # To make one batch.
    sizes: collections.Counter[int] = field(default_factory=collections.Counter)  # Of the batches.
    shapes: set[tuple[tuple[int, ...], ...]] = field(default_factory=set)
    to_run: dict[int, Any] = field(default_factory=dict)  # The first, the last, and one with a NaN.
    extremes: dict[tuple[int, str], tuple[float, Any]] = field(default_factory=dict)

    @property
    def batch_size(self) -> int:
        """The usual one, or 0 if nothing says."""
        return max(self.sizes, key=lambda size: (self.sizes[size], size), default=0)

    @property
    def examples(self) -> int:
        return sum(size * count for size, count in self.sizes.items())

    @property
    def samples(self) -> list[list[Any]]:
        """Flat batches that have, between them, each tensor's least and greatest value."""
        batches = {id(batch): batch for _, batch in self.extremes.values()}.values()
        return list(map(tensors_of, batches if self.arrays is None else [self.arrays]))

    def note(self, batch: Any) -> bool:
        """Count a batch, and say whether its numbers are all finite."""
        tensors, scores = tensors_of(batch), {}
        self.read += 1
        self.sizes[rows_of(batch)] += 1
        self.shapes.add(tuple(tuple(each.shape) for each in tensors))
        for index, each in enumerate(tensors):
            if isinstance(each, np.ndarray) and each.size and each.dtype.kind in "iuf":
                scores[index, "least"], scores[index, "most"] = (
                    -float(each.min()),
                    float(each.max()),
                )
        for name, score in scores.items():
            if name not in self.extremes or score > self.extremes[name][0]:
                self.extremes[name] = score, batch
        return all(map(math.isfinite, scores.values()))

    def note_own(self, batch: list[Any]) -> bool:
        """The same, for a script's own step. Of its batches, only the first bad one is kept."""
        if not (is_finite := self.note(batch)) and not self.to_run:
            self.to_run[self.read - 1] = batch
        return is_finite


def tensors_of(batch: Any) -> list[Any]:
    return [each for each in keras.tree.flatten(batch) if each is not None]


def rows_of(batch: Any) -> int:
    return int(tensors_of(batch)[0].shape[0])


def are_arrays(source: Any) -> bool:
    return all(hasattr(each, "shape") for each in tensors_of(source))


def first_bad_row(tensor: Any) -> int | None:
    """The first row that holds a NaN or an infinity."""
    try:
        if "float" not in keras.backend.standardize_dtype(tensor.dtype):
            return None
        is_bad = ~np.isfinite(np.atleast_1d(np.asarray(tensor, "float32")))
    except (AttributeError, TypeError, ValueError, NotImplementedError):  # It has no values.
        return None
    return int(np.argwhere(is_bad)[0][0]) if is_bad.any() else None


def read_arrays(
    arrays: Any, role: str, size: int, steps: int = 0, limit: int | None = None
) -> Data:
    """`steps` batches are kept to run, and `limit` is the most that the call would read."""

    def cut(start: int, rows: int) -> Any:
        part = slice(start, start + rows)
        return keras.tree.map_structure(lambda each: _internals.rows_as_numpy(each, part), arrays)

    examples = min(each.shape[0] for each in tensors_of(arrays))
    if not examples:
        raise UsageError(f"The {role} data has no examples.")
    data = Data(role, specs_of(cut(0, 1)), arrays=arrays, count=math.ceil(examples / size))
    used = min(examples, limit * size) if limit else examples
    data.read, data.has_last = math.ceil(used / size), True
    data.sizes = +collections.Counter({size: used // size, used % size: int(used % size > 0)})
    shapes = [spec.shape[1:] for spec in tensors_of(data.specs)]
    data.shapes = {tuple((rows, *shape) for shape in shapes) for rows in data.sizes}
    chosen = {*range(min(max(steps, 1), data.read)), data.read - 1}

    stretch = max(NUMBERS_AT_ONCE // sum(map(math.prod, shapes)), 1)
    deadline = time.perf_counter() + SECONDS
    for start in range(0, examples if steps else 0, stretch):
        rows = map(first_bad_row, tensors_of(cut(start, stretch)))
        if bad := [start + row for row in rows if row is not None]:
            chosen.add(min(bad) // size)
        elif time.perf_counter() > deadline:
            data.read = min(data.read, math.ceil((start + stretch) / size))
        else:
            continue
        break
    data.to_run = {number: cut(number * size, size) for number in sorted(chosen)}
    return data


def read_stream(
    source: Any,
    role: str,
    steps: int = 0,
    limit: int | None = None,
    most: float = math.inf,
    whole: bool = False,
) -> Data:
    """It stops after `most` batches or a few seconds, unless it must count the `whole` stream."""
    data, is_tf_data = Data(role), hasattr(source, "element_spec")
    if can_jump := isinstance(source, keras.utils.PyDataset):
        data.count, data.is_endless = source.num_batches, source.num_batches is None
    elif is_tf_data:
        data.declared, cardinality = declared_specs(source, role), source.cardinality
        count = int(cardinality() if callable(cardinality) else cardinality)
        data.count, data.is_endless = count if count >= 0 else None, count == -1
    if data.is_endless and not (whole and limit):
        limit = min(limit or MOST_WITHOUT_END, MOST_WITHOUT_END)
    seconds = math.inf if whole and not can_jump else SECONDS

    waits, has_bad = [], False
    with _batches_of(source, role) as batches:
        began = asked = time.perf_counter()
        for number, batch in enumerate(itertools.islice(batches, limit)):
            waits.append(time.perf_counter() - asked)
            is_bad = not data.note(batch)
            if number < max(steps, 1) or (is_bad and not has_bad):
                data.to_run[number] = batch
            has_bad, asked = has_bad or is_bad, time.perf_counter()
            may_read_on = asked - began < SPARE_SECONDS and data.count is not None
            is_enough = data.read >= most and not may_read_on
            is_enough |= asked - began > seconds and data.read > 3
            if is_enough and data.read not in (data.count, limit):
                break
        else:
            data.has_last = True
    if not waits:
        if data.declared is None or steps:
            raise UsageError(f"The {role} data has no batches. A generator may have been used up.")
        data.specs, data.has_last = data.declared, False
        data.sizes.update({spec.shape[0] for spec in tensors_of(data.specs) if spec.shape} - {None})
        return data

    data.seconds = _usual(waits)
    if data.has_last:
        data.to_run[number] = batch
        data.count = data.count if data.read == limit else data.read
    elif can_jump and data.count:
        number = min(data.count, limit or data.count) - 1
        data.sizes[data.batch_size] += number - data.read
        data.to_run[number], data.has_last = _on_host(source[number], role), True
        data.note(data.to_run[number])
    if is_tf_data and steps and data.has_last and data.read != limit:
        again = read_stream(source, role, most=50)  # A cache speeds up every pass after the first.
        data.seconds = min(data.seconds or 0, again.seconds or 0)
    data.specs = at_largest(data.declared or specs_of(data.to_run[0]), data.shapes)
    return data


def _usual(waits: list[float]) -> float | None:
    """The mean wait, but for the first, which includes start-up, and one hiccup."""
    kept = sorted(waits[1:])[:-1]
    return sum(kept) / len(kept) if kept else None


@contextlib.contextmanager
def _batches_of(source: Any, role: str) -> Iterator[Iterator[Any]]:
    with contextlib.ExitStack() as undo:
        if isinstance(source, keras.utils.PyDataset) and source.workers > 1:
            adapter = _internals.data_adapter((source, None, None), None)
            adapter.on_epoch_begin()  # It starts the workers.
            undo.callback(adapter.on_epoch_end)
            source = adapter.get_numpy_iterator()
        elif isinstance(source, keras.utils.PyDataset):
            numbers = itertools.islice(itertools.count(), source.num_batches)
            source = map(source.__getitem__, numbers)
        yield (_on_host(batch, role) for batch in source)


def _on_host(batch: Any, role: str) -> Any:
    def whole(part: Any) -> Any:
        if isinstance(getattr(part, "values", None), tuple):  # A share for each replica.
            part = sys.modules["tensorflow"].concat(part.values, axis=0)
        if getattr(part, "shape", ()) == () and part is not None:
            raise UsageError(
                f"The {role} data is not batched. Each item must hold arrays whose first axis is "
                "the examples. In tf.data, add .batch(n, drop_remainder=True)."
            )
        is_dense = hasattr(part, "__array__") and not hasattr(part, "row_splits")
        return np.asarray(part) if is_dense else part

    return keras.tree.lists_to_tuples(keras.tree.map_structure(whole, batch))
