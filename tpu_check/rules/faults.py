"""Mistakes that compile and fit, and then crash late or train wrongly in silence."""

import math
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tpu_check import _internals
from tpu_check.data.reader import Data
from tpu_check.data.specs import names_of
from tpu_check.estimate.program import Op
from tpu_check.estimate.step import Step
from tpu_check.report import Finding
from tpu_check.trace.lowered import THE_LOSS, Marks

_KEEP_VALUES = {"convert", "reshape", "broadcast", "transpose", "view"}


def batch_faults(
    data: Data, batch_size: int, shares: int, must_divide: bool, prefix: str = ""
) -> Iterator[Finding]:
    """JAX must divide every batch over the replicas, where TensorFlow pads a short one."""
    # Fewer training examples than one batch are taken for a sample that only shows the shapes.
    is_sample = not prefix and data.examples is not None and data.examples < batch_size
    odd = data.odd_batches(batch_size)
    uneven = [size for size in odd if size % shares]
    if data.examples is None or data.examples < batch_size:
        fix = "Give every batch the same size: drop the last, or pad it with rows of weight 0."
    else:
        whole = data.examples - data.examples % batch_size
        fix = f"Keep {whole:,} of the {data.examples:,} examples, or pad with rows of weight 0."
    if uneven and must_divide:
        opening = "If these are all the examples, the" if is_sample else "The"
        message = (
            f"{opening} {prefix}data has a batch of {uneven[0]:,}, which does not divide over "
            f"{shares} replicas, so fit would crash on it."
        )
        yield Finding(None, message, fix, "warning" if is_sample else "error", kind="short_batch")
    elif odd and not is_sample:
        message = f"The {prefix}data has a batch of {odd[0]:,}, which costs a compile of its own."
        yield Finding(None, message, fix, "warning", kind="short_batch")


def precision_faults(model: Any) -> Iterator[Finding]:
    yield from float16_faults(_internals.all_layers(model))
    yield from bfloat16_faults(model.trainable_weights, model.optimizer)


def float16_faults(layers: list[Any]) -> Iterator[Finding]:
    if in_float16 := [each for each in layers if each.compute_dtype == "float16"]:
        named = min(
            in_float16, key=lambda layer: (isinstance(layer, keras.Model), not layer.weights)
        )
        message = "It computes in float16, which a TPU has to emulate, and which can overflow."
        fix = 'Use "mixed_bfloat16", which needs no loss scaling.'
        yield Finding(named.name, message, fix, "warning", kind="precision")


def bfloat16_faults(trained: list[Any], optimizer: Any) -> Iterator[Finding]:
    sizes = [(each.dtype, math.prod(each.shape)) for each in trained]
    rounded = sum(size for dtype, size in sizes if dtype == "bfloat16")
    if rounded:
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer = optimizer.inner_optimizer
        # Keras casts beta_2 to the weight's type, and the update has a factor of 1 - beta_2 ** t.
        is_adam = isinstance(optimizer, keras.optimizers.Adam)
        is_stuck = is_adam and np.asarray(optimizer.beta_2, "bfloat16") == 1
        harm = "Adam moves those by exactly zero" if is_stuck else "small updates are rounded away"
        is_fatal = is_stuck and 2 * rounded > sum(size for _, size in sizes)
        yield Finding(
            None,
            f"{rounded:,} trained weights are stored in bfloat16, and {harm}.",
            'Use "mixed_bfloat16", which keeps float32 weights, or freeze them and train adapters.',
            "error" if is_fatal else "warning",
            kind="precision",
        )


def range_faults(data: Data, step: Step, marks: Marks, prefix: str = "") -> Iterator[Finding]:
    """A TPU does not check an index, so one that is out of range gives a wrong number."""
    if not data.samples:
        return
    present = [n for n, spec in enumerate(keras.tree.flatten(data.specs)) if spec]
    if len(present) != len(step.batch):
        return
    names = names_of(data.specs, prefix)
    for (layer, parameter), columns in _lookups(step, marks).items():
        index = present[step.batch.index(parameter)]
        ids = [np.asarray(sample[index])[columns] for sample in data.samples]
        if (wrong := _outside(ids, layer.input_dim)) is not None:
            message = (
                f"{names[index]} holds {wrong:g}, and the ids run from 0 to {layer.input_dim - 1}."
            )
            fix = (
                "Make input_dim one more than the largest id, or map the others to an unknown one."
            )
            yield Finding(layer.name, message, fix, kind="out_of_range")
    yield from _label_faults(data, marks, names)


def _label_faults(data: Data, marks: Marks, names: list[str]) -> Iterator[Finding]:
    if not isinstance(data.specs, tuple | list) or len(data.specs) not in (2, 3):
        return
    first, count = (len(keras.tree.flatten(part)) for part in data.specs[:2])
    if not marks.losses or len(marks.losses) % count:
        return
    for index, (loss, shape) in enumerate(marks.losses[-count:], first):
        function = _internals.function_of(loss)
        if getattr(function, "__name__", "") != "sparse_categorical_crossentropy":
            continue
        options = loss.get_config()
        classes, labels = shape[options.get("axis", -1)], []
        for sample in data.samples:
            values = np.asarray(sample[index])
            counted = values != options.get("ignore_class")
            if np.shape(weights := sample[-1]) == values.shape and len(data.specs) == 3:
                counted &= np.asarray(weights) != 0
            labels.append(values[counted])
        if (wrong := _outside(labels, classes)) is not None:
            message = (
                f"{names[index]} holds {wrong:g}, and the classes run from 0 to {classes - 1}."
            )
            fix = "Number the classes from 0, with an output for each."
            yield Finding(THE_LOSS, message, fix, kind="out_of_range")


def _outside(arrays: list[Any], count: int) -> float | None:
    ends = [end for each in arrays if each.size for end in (each.max(), each.min())]
    return next((float(end) for end in ends if not 0 <= end < count), None)


def _lookups(step: Step, marks: Marks) -> dict[tuple[Any, Op], tuple[slice, ...]]:
    """Each Embedding that is given an input unchanged, and which columns of it."""
    found = {}
    for gather in step.program.ops:
        layer = marks.part_at(gather.scope) if gather.kind == "gather" else None
        if not isinstance(layer, keras.layers.Embedding) or gather.is_backward:
            continue
        source = gather.operands[1]
        # The layer's own `select` only wraps negative ids round.
        while source.kind in _KEEP_VALUES or (
            source.kind == "select" and marks.part_at(source.scope) is layer
        ):
            source = source.operands[-1]
        columns: tuple[slice, ...] = ()
        if source.kind == "slice":
            _, *bounds = re.findall(r"\[([\d:]+)\]", source.attribute("slice"))
            columns = (slice(None), *(slice(*map(int, each.split(":"))) for each in bounds))
            source = source.operands[0]
            source = source.operands[0] if source.kind == "convert" else source
        if source in step.batch:
            found[layer, source] = columns
    return found
