"""Checks for the exercises that preflight judges."""

import keras
import tensorflow as tf

from nbhelpers.exercises.marking import Answer, Trial, Trials
from tpu_check import preflight


def made_to_fit(answer: Answer) -> Trials:
    for examples in (1024, 4096):
        net, batch_size = answer(examples)
        hint = "keep the layers as they are."
        sizes = (net.input_shape[1], net.count_params())
        yield Trial("positions and parameters", sizes, (2048, 65 * 2048 + 3 * 2049 * 2048), hint)
        each_update = batch_size * (net.optimizer.gradient_accumulation_steps or 1)
        hint = "a smaller batch alone changes the training. Add up several for each update."
        yield Trial("  examples in an update", each_update, examples, hint)
        report = preflight(net, "v5e-1", batch_size, method="estimate")
        hint = "give fit a smaller batch, and have the optimizer accumulate several of them."
        yield Trial("  on v5e-1", report.verdict, "likely passes", hint)


def one_shape(answer: Answer) -> Trials:
    stack = [keras.layers.Conv2D(4, 3), keras.layers.GlobalAveragePooling2D()]
    net = keras.Sequential([keras.Input((None, None, 3)), *stack])
    net.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    photos = tf.data.Dataset.range(20, 61).map(lambda n: (tf.ones([n, n + 9, 3]), n % 4))
    for side, size in ((32, 8), (24, 16)):
        batches = answer(photos, side, size)
        report = preflight(net, "v5e-8", data=batches, method="estimate")
        hint = " ".join(f"{each.message} {each.fix}" for each in report.findings[:1])
        yield Trial(f"{side} pixels, by {size}: findings", len(report.findings), 0, hint)
        hint = "resize to that side, and batch by that size."
        yield Trial("  shape", list(next(iter(batches))[0].shape), [size, side, side, 3], hint)
