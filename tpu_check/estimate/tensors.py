"""Picks the tensors that are worth a reader's attention, and names their layers."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tpu_check.report import Tensor
from tpu_check.trace.lowered import Marks

LISTED = 3
PADDED = 1.05  # Times its data, from which a tensor counts as padded.


class Array(NamedTuple):
    op_name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    padded_bytes: int


def notable_tensors(arrays: Iterable[Array], marks: Marks) -> dict[str, Any]:
    """A report's two lists, each with one tensor of a shape."""

    def top(candidates: Iterable[Array], size: Callable[[Array], int]) -> list[Tensor]:
        chosen: dict[tuple[object, ...], Array] = {}
        for array in sorted(candidates, key=size, reverse=True):
            chosen.setdefault((array.dtype, array.shape), array)
        return [
            Tensor(marks.layer_with_weight(each.shape) or marks.layer_at(each.op_name), *each[1:])
            for each in list(chosen.values())[:LISTED]
        ]

    # Among equals, one that a layer can be named for goes first.
    named_first = sorted(arrays, key=lambda array: marks.layer_at(array.op_name) is None)
    named_first = [array for array in named_first if array.bytes]
    padded = [a for a in named_first if len(a.shape) > 1 and a.padded_bytes >= PADDED * a.bytes]
    return {
        "largest_tensors": top(named_first, lambda array: array.padded_bytes),
        "most_padded_tensors": top(padded, lambda array: array.padded_bytes - array.bytes),
    }
