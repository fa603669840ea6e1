"""Turns preflight's `data`, in any of its forms, into what the reader takes."""

import inspect
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tpu_check.data.reader import Data, read_arrays, read_stream, rows_of
from tpu_check.errors import UsageError

MOST_BATCHES = 32  # Of a stream.


def read_given(source: Any, model: Any, role: str, size: int) -> Data:
    """`size` is for arrays, since a stream has its own."""
    # A KerasHub task tokenises inside fit(), on the host, before its step sees anything.
    preprocess = model.preprocess_samples if getattr(model, "preprocessor", None) else None
    if inspect.isgeneratorfunction(source):
        source = source()
    if preprocess and hasattr(source, "element_spec"):
        source = source.map(preprocess)
    is_stream = isinstance(source, Iterable) and not hasattr(source, "__getitem__")
    if is_stream or isinstance(source, keras.utils.PyDataset):
        return read_stream(source, role, most=MOST_BATCHES)
    arrays = _as_arrays(source)
    if preprocess:  # Two examples are tokenised, and stand for all.
        parts = source if isinstance(source, tuple) else (source,)
        tokenised, examples = _as_arrays(preprocess(*map(_first_rows, parts))), rows_of(arrays)

        def stretched(array: Any) -> Any:
            return (
                array if array is None else np.broadcast_to(array[0], (examples, *array.shape[1:]))
            )

        arrays = keras.tree.map_structure(stretched, tokenised)
    return read_arrays(arrays, role, size)


def _first_rows(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _first_rows(column) for name, column in part.items()}
    return part[:2]


def _as_arrays(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _as_arrays(column) for name, column in part.items()}
    if isinstance(part, tuple) or (isinstance(part, list) and part and hasattr(part[0], "shape")):
        return type(part)(map(_as_arrays, part))
    array = part if part is None or hasattr(part, "shape") else np.asarray(part)
    if array is not None and not len(array.shape):
        raise UsageError(
            "data must be batches, as a tf.data.Dataset, a PyDataset or a generator, or else "
            f"arrays as (x, y). It holds {part!r:.80}."
        )
    return array
