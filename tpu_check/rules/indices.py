"""Ids and labels that are out of range, or rounded. A TPU checks no index, and computes on."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tpu_check import _internals
from tpu_check.data.reader import Data, tensors_of
from tpu_check.data.specs import names_of
from tpu_check.estimate.program import Op
from tpu_check.estimate.step import Step
from tpu_check.rules.finding import Finding, error
from tpu_check.trace.lowered import THE_LOSS, Marks

KEEP_VALUES = {"convert", "reshape", "broadcast", "transpose", "view", "dynamic-slice", "local"}
EXACT_UP_TO = {"bf16": 256, "f16": 2048}
USUAL_MASK = 255  # Like a negative number, it marks a label that the reader's own code leaves out.


class Lookup(NamedTuple):
    """A place where the step picks rows or classes by the values of one tensor of its batch."""

    tensor: int
    columns: tuple[slice, ...]
    choices: int
    layer: str | None  # None in a loss.
    is_keras: bool  # Keras's own Embedding or loss, which leaves out no value unless it is told to.
    ignored: int | None
    exact_up_to: int | None  # If the values pass through a type of few digits.


def lookups_in(step: Step, marks: Marks) -> list[Lookup]:
    found: dict[tuple[object, ...], Lookup] = {}
    for op in step.program.ops:
        if op.is_backward or not (picked := _picked_by(op)):
            continue
        part, (indices, choices) = marks.part_at(op.scope), picked
        function = _internals.function_of(part)
        is_loss = getattr(function, "__name__", "") == "sparse_categorical_crossentropy"
        ignored = _internals.ignored_class(part) if is_loss else None
        source, columns, types = _origin(indices, through_a_mask=ignored is not None)
        if source in step.batch:
            layer = part.name if isinstance(part, keras.Layer) else None
            is_keras = is_loss or isinstance(part, keras.layers.Embedding)
            exact = min((EXACT_UP_TO[each] for each in types & EXACT_UP_TO.keys()), default=None)
            lookup = Lookup(
                step.batch.index(source), columns, choices, layer, is_keras, ignored, exact
            )
            found.setdefault((source, repr(columns), layer, choices), lookup)
    return list(found.values())


def _picked_by(op: Op) -> tuple[Op, int] | None:
    """The indices of a gather or a one-hot, and how many things they choose among."""
    if op.kind == "gather" and len(axes := op.numbers("start_index_map")) == 1:
        return op.operands[1], op.operands[0].shape[axes[0]]
    if op.kind == "compare" and op.attribute("direction") == "EQ":
        for indices, counter in (op.operands, op.operands[::-1]):
            while counter.kind in KEEP_VALUES:
                counter = counter.operands[0]
            if counter.kind == "iota":
                return indices, counter.shape[counter.numbers("iota_dimension")[0]]
    return None


def _origin(op: Op, through_a_mask: bool) -> tuple[Op, tuple[slice, ...], set[str]]:
    """The array that holds the same values, which columns of it, and the types on the way."""
    columns: tuple[slice, ...] = ()
    types = set()
    while True:
        types.add(op.dtype)
        if op.kind == "select" and op.operands[1].kind == "add":  # It wraps negative ids round.
            op = op.operands[2]
        elif op.kind in ("select", "multiply") and through_a_mask:
            op = op.operands[op.kind == "select"]
        elif op.kind == "slice" and not columns:
            _, *bounds = re.findall(r"\[([\d:]+)\]", op.attribute("slice"))
            columns = tuple(slice(*map(int, each.split(":"))) for each in bounds)
            op = op.operands[0]
        elif op.kind in KEEP_VALUES and not (columns and _moves_columns(op, len(columns))):
            op = op.operands[0]
        else:
            return op, columns, types


def _moves_columns(op: Op, rank: int) -> bool:
    return op.kind == "transpose" or op.shape[-rank:] != op.operands[0].shape[-rank:]


def rounded_ids(lookups: list[Lookup]) -> Iterator[Finding]:
    for each in lookups:
        if each.exact_up_to and each.choices - 1 > each.exact_up_to:
            message = (
                f"Ids from 0 to {each.choices - 1:,} are cast to a 16-bit float on their way here, "
                f"which rounds those over {each.exact_up_to:,} to other ids."
            )
            fix = 'Give the keras.Input dtype="int32", and feed it integers.'
            yield error("precision", message, fix, each.layer or THE_LOSS)


def range_faults(lookups: list[Lookup], data: Data) -> Iterator[Finding]:
    samples = data.samples if lookups else []
    for lookup in lookups:
        values = [_counted(lookup, data, sample) for sample in samples]
        ends = [end for each in values if each.size for end in (each.max(), each.min())]
        wrong = next((float(end) for end in ends if end < 0 or end >= lookup.choices), None)
        if wrong is None:
            continue
        name = "The input" if lookup.layer else "The label"
        if data.specs is not None:
            name = names_of(data.specs, data.role)[lookup.tensor]
        things, fix = "classes", "Number the classes from 0, with an output for each."
        if lookup.layer:
            things = "ids"
            fix = (
                "Make input_dim one more than the largest id, or map the others to an unknown one."
            )
        message = f"{name} holds {wrong:g}, and the {things} run from 0 to {lookup.choices - 1}."
        yield error("out_of_range", message, fix, lookup.layer or THE_LOSS)


def _counted(lookup: Lookup, data: Data, sample: list[Any]) -> Any:
    """The values that the step would really look up."""
    columns: Any = (..., *lookup.columns)
    values = np.asarray(sample[lookup.tensor])[columns]
    counts = (
        np.ones(values.shape, bool) if lookup.is_keras else (values >= 0) & (values != USUAL_MASK)
    )
    if lookup.ignored is not None:
        counts &= values != lookup.ignored
    if not lookup.layer and isinstance(data.specs, tuple) and len(data.specs) == 3:
        # The weights follow the labels: one array for each, or one for all.
        following = len(tensors_of(data.specs[2]))
        weights = sample[min(lookup.tensor + following, len(sample) - 1) if following > 1 else -1]
        if following and np.shape(weights) == values.shape:
            counts &= np.asarray(weights) != 0
    return values[counts]
