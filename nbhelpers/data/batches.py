"""tf.data pipelines over arrays, with the static shapes that a TPU wants."""

from typing import Any

import numpy as np
import tensorflow as tf

from nbhelpers._checks import COUNT, check_batch_fits, require
from nbhelpers.data.nests import paired, take_rows
from nbhelpers.runtime.ownership import say

BLOCK_BYTES, MOST_BATCHES_A_BLOCK = 2**20, 32


def scaled(inputs: Any) -> Any:
    """Bytes become floats from 0 to 1. Anything else, such as token numbers, passes through."""
    return tf.nest.map_structure(
        lambda x: tf.cast(x, tf.float32) * (1 / 255) if x.dtype == tf.uint8 else x, inputs
    )


def _scaler(inputs: Any, scale_pixels: bool | None) -> Any:
    flat_bytes = any(x.dtype == np.uint8 and x.ndim < 3 for x in tf.nest.flatten(inputs))
    if scale_pixels is None and flat_bytes:  # Not shaped like images, so maybe tokens.
        say(
            "The uint8 inputs were taken for pixels, and divided by 255. If they are tokens or "
            "codes, pass scale_pixels=False."
        )
    return (lambda x: x) if scale_pixels is False else scaled


def training_batches(
    x: Any,
    y: Any,
    batch_size: int,
    seed: int = 0,
    start_step: int = 0,
    *,
    scale_pixels: bool | None = None,
) -> Any:
    """Endless whole batches, reshuffled for each pass, beginning with batch `start_step`.

    The order depends on the seed alone, so a run that resumes sees what it would have seen.
    `x` and `y` are arrays, or lists or dicts of them. uint8 inputs are divided by 255, unless
    `scale_pixels` is False.
    """
    x, y, examples = paired(x, y)
    check_batch_fits(batch_size, examples)
    scale = _scaler(x, scale_pixels)
    columns = tf.data.Dataset.from_tensors((x, y)).get_single_element()
    batches_a_pass = examples // batch_size

    def rows_of_pass(number: Any) -> Any:
        keys = tf.random.stateless_uniform([examples], tf.stack([seed, number]), dtype=tf.float64)
        rows = tf.argsort(keys, stable=True)[: batches_a_pass * batch_size]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(rows, [batches_a_pass, batch_size]))

    def gathered(rows: Any) -> Any:
        inputs, labels = tf.nest.map_structure(lambda column: tf.gather(column, rows), columns)
        return scale(inputs), labels

    # For a small batch, calling `map` costs more than gathering does, so gather several at once.
    batch_bytes = batch_size * sum(array[:1].nbytes for array in tf.nest.flatten(x))
    block = min(max(BLOCK_BYTES // batch_bytes, 1), MOST_BATCHES_A_BLOCK)
    first_pass, into_pass = divmod(start_step, batches_a_pass)
    return (
        tf.data.Dataset.counter(first_pass)
        .flat_map(rows_of_pass)
        .skip(into_pass)
        .batch(block, drop_remainder=True)
        .map(gathered)
        .prefetch(2)
        .unbatch()
        .repeat()  # Already endless, but fit() keeps the batch static only if it can tell.
    )


def evaluation_batches(x: Any, y: Any, batch_size: int, *, scale_pixels: bool | None = None) -> Any:
    """Whole (input, label, weight) batches in which every example counts exactly once.

    The last batch is filled with rows of weight 0, which `weighted_metrics` leave out and plain
    `metrics` do not. The arguments are as for `training_batches`.
    """
    require("batch_size", batch_size, COUNT)
    x, y, examples = paired(x, y)
    scale = _scaler(x, scale_pixels)
    weights = padding_weights(examples, batch_size)
    shapes = [_weight_shape(labels) for labels in tf.nest.flatten(y)]

    def weighted(batch: Any, weight: Any) -> Any:
        inputs, labels = batch
        spread = [
            tf.broadcast_to(tf.reshape(weight, [-1, *[1] * len(shape)]), [batch_size, *shape])
            for shape in shapes
        ]
        return scale(inputs), labels, tf.nest.pack_sequence_as(labels, spread)

    padded = take_rows((x, y), np.arange(len(weights)) % examples)
    return (
        tf.data.Dataset.from_tensor_slices((padded, weights))
        .batch(batch_size, drop_remainder=True)
        .map(weighted)
        .prefetch(2)
    )


def padding_weights(examples: int, batch_size: int) -> np.ndarray:
    """A weight for each row of whole batches: 0 for padding, and equal for the real ones.

    Their mean is 1, because Keras divides a weighted loss by the number of rows.
    """
    rows = np.arange(examples + -examples % batch_size)
    return np.where(rows < examples, len(rows) / examples, 0).astype(np.float32)


def _weight_shape(labels: np.ndarray) -> tuple[int, ...]:
    """The shape of one example's weight, which Keras multiplies by that example's losses."""
    shape = labels.shape[1:]
    if not shape or shape[-1] == 1 or np.allclose(labels.sum(axis=-1), 1):
        return shape[:-1]  # The last axis is one label, plain or one-hot.
    if labels.dtype.kind in "iu" and len(shape) > 1:
        return shape  # A class for each pixel. Metrics such as MeanIoU want all the weights.
    if len(shape) == 1 and np.any(labels != np.rint(labels)):
        return ()  # A vector to regress on.
    return (1,) * len(shape)  # Fits whether or not the loss reduces the last axis.
