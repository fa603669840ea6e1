"""Reads a reader's data, in any form that `fit` takes, for its shapes, sizes and values."""

import inspect
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from tpu_check.data.specs import Spec, names_of
from tpu_check.errors import UsageError
from tpu_check.report import Finding

MOST_BATCHES, MOST_BYTES = 32, 2**28  # How much of a stream is read.


@dataclass(frozen=True)
class Data:
    specs: Any
    batch_size: int | None = None  # Where the data has one of its own.
    examples: int | None = None  # Of arrays, which `fit` cuts into batches.
    samples: list[list[Any]] = field(default_factory=list)  # What was read, each batch flattened.
    findings: list[Finding] = field(default_factory=list)

    def odd_batches(self, batch_size: int) -> list[int]:
        """The sizes of the batches that are not like the others."""
        if self.examples is not None:
            return [rest] if (rest := self.examples % batch_size) else []
        sizes = (len(sample[0]) for sample in self.samples)
        return sorted({size for size in sizes if size != self.batch_size})


def read_data(data: Any, model: Any, prefix: str = "") -> Data:
    """`prefix` goes before the word for each tensor in a finding, as in "validation "."""
    if isinstance(data, Data):
        return data
    # A KerasHub task tokenises inside fit(), on the host, before its step sees anything.
    preprocess = model.preprocess_samples if getattr(model, "preprocessor", None) else None
    if hasattr(data, "element_spec") and hasattr(data, "take"):
        return _from_dataset(data.map(preprocess) if preprocess else data, prefix)
    if isinstance(data, keras.utils.PyDataset):
        count = data.num_batches
        first = range(min(count or MOST_BATCHES, MOST_BATCHES))
        batches = _first_batches(data[number] for number in first)
        if count and len(batches) < count:
            batches.append(data[count - 1])
        return _from_batches(batches, prefix)
    if inspect.isgeneratorfunction(data):
        return _from_batches(_first_batches(data()), prefix)
    if isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        read = _from_batches(_first_batches(data), prefix)
        if iter(data) is data:
            message = f"{len(read.samples)} batches were taken from the {prefix}generator."
            used_up = Finding(None, message, "Make a new one for fit.", "warning", limit=True)
            return replace(read, findings=[*read.findings, used_up])
        return read
    if preprocess:
        parts = data if isinstance(data, tuple) else (data,)
        examples = len(next(iter(parts[0].values())) if isinstance(parts[0], dict) else parts[0])
        tokenised = _as_arrays(preprocess(*(_first_rows(part) for part in parts)))
        return Data(_specs_of(tokenised), examples=examples)
    arrays = _as_arrays(data)
    flat = keras.tree.flatten(arrays)
    return Data(_specs_of(arrays), examples=len(flat[0]), samples=[flat])


def _first_rows(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _first_rows(column) for name, column in part.items()}
    return part[:2]


def _as_arrays(part: Any) -> Any:
    """A whole data set or one batch: their first axis is the examples either way."""
    if isinstance(part, dict):
        return {name: _as_arrays(column) for name, column in part.items()}
    if isinstance(part, tuple) or (isinstance(part, list) and part and hasattr(part[0], "shape")):
        return type(part)(map(_as_arrays, part))
    if part is None:
        return None
    array = part if hasattr(part, "dtype") and hasattr(part, "shape") else np.asarray(part)
    if not len(array.shape):
        raise UsageError(
            "data must be batches, as a tf.data.Dataset, a PyDataset or a generator, or else "
            f"arrays as (x, y). It holds {part!r:.80}."
        )
    return array


def _specs_of(arrays: Any) -> Any:
    def described(array: Any) -> Spec | None:
        if array is None:
            return None
        dtype = str(getattr(array.dtype, "name", array.dtype))
        if dtype.startswith(("str", "bytes", "object")):
            dtype = "string"
        elif dtype.startswith("float"):  # fit() casts arrays, though not datasets.
            dtype = keras.config.floatx()
        return Spec((None, *array.shape[1:]), dtype)

    return keras.tree.map_structure(described, arrays)


def _first_batches(stream: Iterable[Any]) -> list[Any]:
    batches, size = [], 0
    for batch in itertools.islice(stream, MOST_BATCHES):
        batches.append(batch)
        size += sum(4 * math.prod(getattr(each, "shape", ())) for each in keras.tree.flatten(batch))
        if size > MOST_BYTES and len(batches) > 1:
            break
    return batches


def _from_batches(batches: list[Any], prefix: str) -> Data:
    if not batches:
        raise UsageError(f"The {prefix}data has no batches. A generator may have been used up.")
    batches = list(map(_as_arrays, batches))
    samples = list(map(keras.tree.flatten, batches))
    specs, findings = _with_shapes_seen(_specs_of(batches[0]), samples, prefix)
    return Data(specs, len(samples[0][0]), samples=samples, findings=findings)


def _from_dataset(data: Any, prefix: str) -> Data:
    def described(spec: Any) -> Spec:
        shape = None if spec.shape.rank is None else tuple(spec.shape)
        return Spec(shape, spec.dtype.name, type(spec).__name__.removesuffix("Spec"))

    specs = keras.tree.map_structure(described, data.element_spec)
    flat = keras.tree.flatten(specs)
    shapes = [spec.shape for spec in flat if spec.shape is not None]
    is_dense = all(spec.kind == "Tensor" for spec in flat)
    batches = _first_batches(data.take(MOST_BATCHES)) if is_dense else []
    samples = list(map(keras.tree.flatten, batches))
    has_scalars = () in shapes or any(not each.shape.rank for one in samples[:1] for each in one)
    if has_scalars or len({shape[0] for shape in shapes} - {None}) > 1:
        raise UsageError(f"The {prefix}data is not batched. Add .batch(n, drop_remainder=True).")

    declared = next((shape[0] for shape in shapes if shape[0]), None)
    specs, findings = _with_shapes_seen(specs, samples, prefix)
    if declared is None:
        message = (
            f"The {prefix}data does not promise whole batches. For a short one, a TPU must pad or "
            "compile again, and some ops that read the batch's size then fail."
        )
        fix = "Batch with drop_remainder=True."
        findings.append(Finding(None, message, fix, "warning", kind="short_batch"))
    size = declared or (len(samples[0][0]) if samples else None)
    return Data(specs, size, samples=samples, findings=findings)


def _with_shapes_seen(
    specs: Any, samples: list[list[Any]], prefix: str
) -> tuple[Any, list[Finding]]:
    """Each tensor at the largest shape that was read. Open shapes often never really vary."""
    filled, findings = [], []
    for index, name in enumerate(names_of(specs, prefix)):
        spec = keras.tree.flatten(specs)[index]
        if spec is None or not samples:
            filled.append(spec)
            continue
        seen = sorted({tuple(sample[index].shape[1:]) for sample in samples}, key=math.prod)
        if len(seen) > 1:
            message = (
                f"{name} has {len(seen)} shapes in {len(samples)} batches, from {seen[0]} to "
                f"{seen[-1]}, and a TPU compiles again for each. The largest was checked."
            )
            fix = "Pad or resize every example to one shape."
            findings.append(Finding(None, message, fix, kind="recompiles"))
        elif not spec.is_static:
            message = (
                f"{name} has an open shape. It was checked as {seen[0]}, which the first "
                f"{len(samples)} batches have. Another would compile again."
            )
            fix = "Declare it with tf.ensure_shape."
            findings.append(Finding(None, message, fix, "warning", kind="recompiles"))
        filled.append(replace(spec, shape=(None, *seen[-1])))
    return keras.tree.pack_sequence_as(specs, filled), findings
