"""How every array of a step is split over the mesh, given how its arguments are.

Each op labels the axes of its result and its operands, as `einsum` does. Axes with one label are
split alike, so a split spreads from the arguments through the whole step. The batch goes first,
and a weight's split is taken up wherever the batch has left that axis of the mesh free.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tpu_check.estimate.program import Op, Program

ROWS = "rows"  # Marks the batch's axis. Its size in a mesh shrinks the batch that was traced.
MeshAxes = tuple[str, ...]
Split = list[MeshAxes]  # For each axis of an array.
Labels = Sequence[Hashable]  # None is an axis that is tied to no other.


class Exchange(NamedTuple):
    kind: str
    array: Op
    split: Split  # Of the array while it is whole along `over`.
    over: MeshAxes
    user: Op


class Sharding:
    def __init__(self, program: Program, given: Mapping[Op, Split]) -> None:
        self._splits: dict[Op, Split] = {op: [()] * len(op.shape) for op in program.ops}
        self._labelled = {op: _labelled(op) for op in program.ops}
        self._ops_with: dict[Op, list[Op]] = defaultdict(list)
        for op, arrays in self._labelled.items():
            for array, _ in arrays:
                self._ops_with[array].append(op)
        for batch_phase in (True, False):
            seeds = {op: split for op, split in given.items() if _has_rows(split) == batch_phase}
            for op, split in seeds.items():
                self._splits[op][: len(split)] = split
            self._spread(program.ops, [op for op, split in seeds.items() if any(split)])
        self.exchanges = self._exchanges()

    def of(self, op: Op) -> Split:
        return self._splits[op]

    def has_rows(self, op: Op) -> bool:
        return _has_rows(self._splits[op])

    def while_running(self, op: Op) -> list[Split]:
        """The splits that an op computes with: its result's, and then its operands'."""
        chosen = self._chosen(op)
        return [[chosen.get(label, ()) for label in labels] for _, labels in self._labelled[op]]

    def _chosen(self, op: Op) -> dict[Hashable, MeshAxes]:
        """An op can use each axis of the mesh once: for the batch, or else for its result."""
        arrays = self._labelled[op]
        offers = [
            (label, axes)
            for array, labels in arrays
            for label, axes in zip(labels, self._splits[array], strict=True)
            if axes and label is not None
        ]
        offers.sort(key=lambda offer: (ROWS not in offer[1], offer[0] not in arrays[0][1]))
        chosen: dict[Hashable, MeshAxes] = {}
        for label, axes in offers:
            if label not in chosen and not any(set(axes) & set(used) for used in chosen.values()):
                chosen[label] = axes
        return chosen

    def _spread(self, ops: list[Op], seeds: list[Op]) -> None:
        stale = {op for seed in seeds for op in self._ops_with[seed]}
        while stale:
            for op in (*ops, *reversed(ops)):
                if op in stale:
                    for array in self._split_alike(op):
                        stale.update(self._ops_with[array])
                    stale.remove(op)

    def _split_alike(self, op: Op) -> list[Op]:
        chosen, changed = self._chosen(op), []
        for array, labels in self._labelled[op]:
            split = self._splits[array]
            for axis, label in enumerate(labels):
                if label not in chosen or split[axis] or array.kind == "parameter":
                    continue
                if not any(set(chosen[label]) & set(used) for used in split):
                    split[axis] = chosen[label]
                    changed.append(array)
        return changed

    def _exchanges(self) -> list[Exchange]:
        found: dict[Hashable, Exchange] = {}
        for op, arrays in self._labelled.items():
            if not any(any(self._splits[array]) for array, _ in arrays[1:]):
                continue
            result, *operands = self.while_running(op)
            for (array, _), wanted in zip(arrays[1:], operands, strict=True):
                if lacking := _mesh_axes(self._splits[array]) - _mesh_axes(wanted):
                    # One gather serves a whole pass, and the backward pass gathers again.
                    gather = Exchange("all-gather", array, wanted, tuple(sorted(lacking)), op)
                    found.setdefault((array, op.is_backward), gather)
            if summed := set().union(*map(_mesh_axes, operands)) - _mesh_axes(result):
                kind = "reduce-scatter" if summed & _mesh_axes(self._splits[op]) else "all-reduce"
                found[op] = Exchange(kind, op, result, tuple(sorted(summed)), op)
        return list(found.values())


def local_shape(shape: tuple[int, ...], split: Split, mesh: Mapping[str, float]) -> tuple[int, ...]:
    """One replica's piece. An axis that does not divide is rounded up, as XLA pads it."""
    return tuple(
        math.ceil(round(size / math.prod(mesh[name] for name in axes), 6)) if axes else size
        for size, axes in zip(shape, split, strict=True)
    )


def _has_rows(split: Split) -> bool:
    return any(ROWS in axes for axes in split)


def _mesh_axes(split: Split) -> set[str]:
    return {name for axes in split for name in axes} - {ROWS}


def _labelled(op: Op) -> list[tuple[Op, Labels]]:
    """The result and the operands, each with a label for every axis."""
    if op.kind in ("gate", "local"):
        return [(op, [None] * len(op.shape))]
    operands = [*op.operands, op.feedback] if op.feedback else op.operands
    result: Labels = range(len(op.shape))
    if op.kind in _RULES:
        labels = _RULES[op.kind](op)
    else:  # Element-wise, or else a slice, a pad or a window, which keeps each axis in its place.
        labels = [result if len(each.shape) == len(result) else None for each in operands]
    arrays = [(op, result)]
    for operand, known in zip(operands, labels, strict=True):
        # JAX shares one array of a constant among all that have its shape, related or not.
        is_filled = operand.kind in ("broadcast", "iota", "constant") and not any(
            each.shape for each in operand.operands
        )
        unrelated = known is None or (is_filled and op.kind not in ("dot", "convolution"))
        arrays.append((operand, [None] * len(operand.shape) if unrelated else known))
    return arrays


def _transpose(op: Op) -> list[Labels | None]:
    order = op.numbers("dimensions")
    return [[order.index(axis) for axis in range(len(order))]]


def _reshape(op: Op) -> list[Labels | None]:
    """Two axes are tied if the axes before them hold equally many elements."""
    [operand] = op.operands

    def starts(shape: tuple[int, ...]) -> dict[int, int]:
        return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}

    new = starts(op.shape)
    tied = {axis: new.get(start) for start, axis in starts(operand.shape).items()}
    if operand.shape[:1] == op.shape[:1] == (1,):  # A batch of one row.
        tied[0] = 0
    return [[tied.get(axis) for axis in range(len(operand.shape))]]


def _reduce(op: Op) -> list[Labels | None]:
    reduced, kept = op.numbers("dimensions"), iter(range(len(op.shape)))
    rank = len(op.operands[0].shape)
    labels = [("summed", axis) if axis in reduced else next(kept) for axis in range(rank)]
    return [labels if each.shape else None for each in op.operands]


def _dot(op: Op) -> list[Labels | None]:
    free = iter(range(len(op.numbers("lhs_batch_dims")), len(op.shape)))
    sides: list[Labels | None] = []
    for side, operand in zip(("lhs", "rhs"), op.operands, strict=True):
        known: dict[int, Hashable] = {
            axis: ("summed", n) for n, axis in enumerate(op.numbers(f"{side}_contracting_dims"))
        }
        known |= {axis: n for n, axis in enumerate(op.numbers(f"{side}_batch_dims"))}
        axes = range(len(operand.shape))
        sides.append([known[axis] if axis in known else next(free) for axis in axes])
    return sides


def convolution_axes(op: Op) -> list[str]:
    """The letters of the image's, the kernel's and the result's axes, such as b01f."""
    return op.attribute("dim_labels").replace("->", "_").split("_")


def _convolution(op: Op) -> list[Labels | None]:
    image, kernel, result = convolution_axes(op)
    features = result.index("f")
    of_image = {"b": result.index("b"), "f": "summed"}
    of_kernel = {"i": "summed", "o": features}
    if op.attribute("feature_group_count"):
        of_image["f"], of_kernel["i"] = features, None
    if op.attribute("batch_group_count"):
        of_image["b"] = features
    return [[of_image.get(axis) for axis in image], [of_kernel.get(axis) for axis in kernel]]


def _indexed(
    op: Op, table: Op, indices: Op, pieces: Op, names: tuple[str, str, str, str]
) -> tuple[list[Hashable], list[Hashable], list[int]]:
    """Labels for a table and its indices, in terms of the axes of the pieces that they pick."""
    window, dropped, table_batch, index_batch = map(op.numbers, names)
    [vector] = op.numbers("index_vector_dim")
    places = iter([axis for axis in range(len(pieces.shape)) if axis not in window])
    of_indices: list[Hashable] = [
        None if axis == vector else next(places) for axis in range(len(indices.shape))
    ]
    known: dict[int, Hashable] = {axis: ("looked up", axis) for axis in dropped}
    known |= {axis: of_indices[n] for axis, n in zip(table_batch, index_batch, strict=True)}
    whole = iter(window)
    of_table = [known[axis] if axis in known else next(whole) for axis in range(len(table.shape))]
    return of_table, of_indices, list(range(len(pieces.shape)))


def _gather(op: Op) -> list[Labels | None]:
    batching = ("operand_batching_dims", "start_indices_batching_dims")
    table, indices = op.operands
    of_table, of_indices, _ = _indexed(
        op, table, indices, op, ("offset_dims", "collapsed_slice_dims", *batching)
    )
    return [of_table, of_indices]


def _scatter(op: Op) -> list[Labels | None]:
    if len(op.operands) != 3:
        return [None] * len(op.operands)
    batching = ("input_batching_dims", "scatter_indices_batching_dims")
    table, indices, pieces = op.operands
    of_table, of_indices, of_pieces = _indexed(
        op, table, indices, pieces, ("update_window_dims", "inserted_window_dims", *batching)
    )
    # The result is the table, so its axes give the labels their names.
    renamed = {label: axis for axis, label in enumerate(of_table)} | {None: None}
    labels: list[Labels] = [of_table, of_indices, of_pieces]
    return [[renamed.get(each, ("summed", each)) for each in axes] for axes in labels]


_RULES = {
    "broadcast": lambda op: [op.numbers("dimensions")],
    "transpose": _transpose,
    "reshape": _reshape,
    "reduce": _reduce,
    "dot": _dot,
    "convolution": _convolution,
    "gather": _gather,
    "scatter": _scatter,
}
