"""A model's predictions, from batches of one static shape."""

import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbhelpers import backends
from nbhelpers._checks import COUNT, require
from nbhelpers._errors import DataError
from nbhelpers._internals import all_layers
from nbhelpers.data.nests import as_arrays, row_counts, take_rows
from nbhelpers.runtime.ownership import say

_told_of_scaling: "weakref.WeakSet[Any]" = weakref.WeakSet()


def predict(
    model: Any, inputs: Any, batch_size: int = 256, *, scale_pixels: bool | None = None
) -> Any:
    """What `model.predict` gives, for arrays (alone, or in a list or dict) or an unbatched dataset.

    Batches are padded to one static shape and run on the devices that hold the model.
    `scale_pixels` says whether uint8 inputs are divided by 255. Left at None they are, with a
    notice, unless the model takes integers or scales bytes itself.
    """
    require("batch_size", batch_size, COUNT)
    backend = backends.current()
    batch_size += -batch_size % backend.strategy_of(model).num_replicas_in_sync
    predict_batch = backend.predict_function(model)  # Anew, since a model's layers can change.

    outputs, scales = [], None
    for batch in _batches(model, inputs, batch_size):
        rows = row_counts(batch)[0]
        padded = take_rows(batch, np.arange(batch_size) % rows)
        scales = scales or _scales(model, padded, scale_pixels)
        columns = [
            column * np.float32(1 / 255) if scale else column
            for column, scale in zip(tf.nest.flatten(padded), scales, strict=True)
        ]
        output = predict_batch(tf.nest.pack_sequence_as(padded, columns))
        if set(row_counts(output)) != {batch_size}:
            raise DataError(
                "An output of this model does not have one row for each input, so the padding "
                "cannot be cut off it. Use model.predict."
            )
        outputs.append(take_rows(output, slice(rows)))
    if not outputs:
        raise DataError("There are no examples to predict. Check the split that was passed.")
    return tf.nest.map_structure(_joined, *outputs)


def _batches(model: Any, inputs: Any, batch_size: int) -> Iterator[Any]:
    if hasattr(inputs, "as_numpy_iterator"):
        for batch in inputs.batch(batch_size).as_numpy_iterator():
            yield keras.utils.unpack_x_y_sample_weight(batch)[0]
        return
    arrays = as_arrays(inputs, _is_list_of_examples(model, inputs))
    counts = row_counts(arrays)
    if len(set(counts)) > 1:
        raise DataError(f"The inputs have {counts} rows. Give each one row for each example.")
    for start in range(0, counts[0], batch_size):
        yield take_rows(arrays, slice(start, start + batch_size))


def _is_list_of_examples(model: Any, inputs: Any) -> bool:
    """Whether a list holds examples for a model's one input, and not an array for each input."""
    if not isinstance(inputs, list | tuple) or not inputs:
        return False
    built_on = (model.get_build_config() or {}).get("input_shape")
    shape = getattr(model, "input_shape", built_on) or ()
    is_one_shape = all(size is None or isinstance(size, int) for size in shape)
    return is_one_shape and np.ndim(inputs[0]) == len(shape) - 1


def _scales(model: Any, batch: Any, scale_pixels: bool | None) -> list[bool]:
    """For each input, whether to divide it by 255."""
    columns = tf.nest.flatten(batch)
    is_bytes = [column.dtype == np.uint8 for column in columns]
    if scale_pixels is not None or not any(is_bytes):
        return [bool(scale_pixels) and each for each in is_bytes]
    layers = all_layers(model)
    if any(map(_scales_bytes, layers)):
        return [False] * len(columns)
    embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    takes_integers = ["int" in dtype for dtype in _declared_dtypes(model, batch)]
    holds_tokens = [embeds and column.ndim < 3 for column in columns]
    scales = [
        uint8 and not integers and not tokens
        for uint8, integers, tokens in zip(is_bytes, takes_integers, holds_tokens, strict=True)
    ]
    if any(scales) and model not in _told_of_scaling:
        _told_of_scaling.add(model)
        say(
            "predict took the uint8 inputs for pixels, and divided them by 255. Pass "
            "scale_pixels=True to confirm that, or False to give them to the model as they are."
        )
    return scales


def _scales_bytes(layer: Any) -> bool:
    if isinstance(layer, keras.layers.Rescaling):
        return bool(np.max(np.abs(layer.scale)) < 0.1)
    if isinstance(layer, keras.layers.Normalization) and layer.built:
        return bool(np.max(keras.ops.convert_to_numpy(layer.mean)) > 1)
    return False


def _declared_dtypes(model: Any, batch: Any) -> list[str]:
    """The dtype in the `keras.Input` of each input, or "" where the model has none."""
    declared = getattr(model, "inputs", None) or []
    by_name = {each.name: each.dtype for each in declared}
    if isinstance(batch, dict) and batch.keys() == by_name.keys():
        return list(tf.nest.flatten(by_name))
    count = len(tf.nest.flatten(batch))
    return [each.dtype for each in declared] if len(declared) == count else [""] * count


def _joined(*parts: np.ndarray) -> np.ndarray:
    whole = np.concatenate(parts)
    return whole.astype(np.float32) if whole.dtype.name in ("float16", "bfloat16") else whole
