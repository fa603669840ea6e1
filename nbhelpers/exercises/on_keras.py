"""Checks for the exercises of lessons that run on either backend."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbhelpers.exercises.marking import Answer, Trial, Trials


def with_probabilities(answer: Answer) -> Trials:
    first_two_pixels = keras.layers.Dense(2, kernel_initializer="identity")
    served = answer(keras.Sequential([keras.Input((4,)), first_two_pixels]))
    is_model, hint = isinstance(served, keras.Model), "return a keras.Model, which can be exported."
    yield Trial("a model", is_model, True, hint)
    hint = 'give keras.Input a dtype="uint8", so that a client sends one byte for each pixel.'
    yield Trial("  takes", served.inputs[0].dtype, "uint8", hint)
    for pixel in (51, 255):
        outputs = np.asarray(served(np.array([[pixel, 0, 0, 0]], "uint8")))[0]
        hint = "those are logits. Add a softmax."
        yield Trial(f"a pixel of {pixel}: the sum", outputs.sum(), 1.0, hint)
        hint = "divide the pixels by 255, once, before `net` sees them."
        yield Trial("  the first probability", outputs[0], 1 / (1 + np.exp(-pixel / 255)), hint)


def pipeline(answer: Answer) -> Trials:
    for count, size in ((64, 8), (61, 5)):
        with tf.device("/CPU:0"):
            reads = tf.Variable(0, dtype=tf.int64)

        def read(example: Any, reads: Any = reads) -> Any:
            reads.assign_add(1)
            return example

        batches = answer(tf.data.Dataset.range(count).map(read), size)
        shape, hint = batches.element_spec.shape.as_list(), "a TPU wants a fixed shape."
        yield Trial(f"{count} examples by {size}: shape", shape, [size], hint)
        seen = np.ravel(list(batches.take(3 * count // size).as_numpy_iterator()))[: 2 * count]
        hint = "the data runs out after one pass. Repeat it."
        yield Trial("  examples in two passes", len(seen), 2 * count, hint)
        hint = "both passes have the same order. Shuffle after the cache, not before."
        yield Trial("  a new order", not np.array_equal(seen[:count], seen[count:]), True, hint)
        distinct = len(set(seen[:count])), len(set(seen[count:]))
        hint = "a pass misses some examples. Shuffle, then repeat, and only then batch."
        yield Trial("  distinct in each", distinct, (count, count), hint)
        yield Trial("  read from the source", int(reads), count, "it is slow to read. Cache it.")


def in_bfloat16(answer: Answer) -> Trials:
    for classes in (3, 10):
        before = keras.config.dtype_policy().name
        try:
            net, after = answer(classes), keras.config.dtype_policy().name
        finally:
            keras.config.set_dtype_policy(before)
        hidden, *_, last = (each for each in net.layers if isinstance(each, keras.layers.Dense))
        hint = "that layer needs a policy of its own."
        yield Trial("the hidden layer computes in", hidden.compute_dtype, "bfloat16", hint)
        hint = "small updates to bfloat16 weights are rounded away. Use the mixed policy."
        yield Trial("  keeps its weights in", hidden.variable_dtype, "float32", hint)
        hint = "leave the last layer in float32, for an accurate loss."
        yield Trial("  the logits are", last.compute_dtype, "float32", hint)
        yield Trial("  classes", net.output_shape[-1], classes, "return a score for each class.")
        yield Trial("  the global policy", after, before, "you changed it. Put it back.")


def fixed_batches(answer: Answer) -> Trials:
    reviews = [[5, 6], [2, 3, 4, 5, 6], [7], [8, 9, 2, 3], [4, 4]]
    for length, size in ((4, 2), (3, 4)):
        rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(reviews))
        batches = answer(rows.map(tf.identity), length, size)  # The map makes plain tensors.
        shape, hint = batches.element_spec.shape.as_list(), "a TPU needs both sizes to be fixed."
        yield Trial(f"length {length}, batches of {size}: shape", shape, [size, length], hint)
        short, long, *_ = next(iter(batches))
        hint = "pad in front, so that the LSTM reads the words last."
        yield Trial(f"  {reviews[0]}", short, [0] * (length - 2) + reviews[0], hint)
        yield Trial(f"  {reviews[1]}", long, reviews[1][-length:], "keep a long review's end.")


def resume(answer: Answer) -> Trials:
    def new_model() -> Any:
        net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        net.compile("adam", "mse")
        return net

    for step in (7, 120):
        saved, fresh = new_model(), new_model()
        saved.optimizer.build(saved.trainable_variables)
        saved.optimizer.iterations.assign(step)
        saved.optimizer.variables[-1].assign([0.5])
        with tempfile.TemporaryDirectory() as folder:
            saved.save_weights(file := Path(folder, "saved.weights.h5"))
            batches = answer(fresh, file, tf.data.Dataset.counter)
        weights, expected = fresh.get_weights()[0].ravel(), saved.get_weights()[0].ravel()
        same = np.array_equal(weights, expected)
        yield Trial(f"saved at step {step}: the same weights", same, True, "load the file.")
        average = np.ravel(fresh.optimizer.variables[-1].numpy())[0]
        hint = "the optimizer had no variables to load into, so Keras skipped them. Build it first."
        yield Trial(
            "  Adam's running average", average if fresh.optimizer.built else None, 0.5, hint
        )
        hint = "the optimizer counts the steps taken, and batches are numbered from 0."
        yield Trial("  the next batch is number", next(iter(batches)), step, hint)
