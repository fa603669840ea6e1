"""Reads the compiler's optimised program: its tensors, their padding, and its exchanges."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tpu_check.estimate.tensors import Array

_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b([a-z]+\d*\w*)\[([\d,]*)\](?:\{([\d,]*):?([^}]*)\})?")
_ALIASES = {"tuple", "get-tuple-element", "bitcast", "while", "call"}
_ALIASES |= {"copy-start", "copy-done", "slice-start", "slice-done"}  # Moves between memories.
_COLLECTIVES = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}


class Instruction(NamedTuple):
    result: str
    op: str
    attributes: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


def item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def arrays_in(result: str, op_name: str = "") -> Iterator[Array]:
    """Parse types such as f32[25,10]{1,0:T(8,128)}: the axes from minor to major, then the tile."""
    for dtype, sizes, order, layout in _ARRAY.findall(result):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        stored = [shape[int(axis)] for axis in order.split(",") if axis] or list(shape)
        if tile := re.match(r"T\(([\d,]+)\)", layout):
            sides = [int(side) for side in reversed(tile[1].split(","))]
            stored += [1] * (len(sides) - len(stored))
            for axis, side in enumerate(sides):
                stored[axis] += -stored[axis] % side
        size = item_bytes(dtype)
        yield Array(op_name, dtype, shape, size * math.prod(shape), size * math.prod(stored))


def analyse(text: str) -> tuple[list[Array], Counter[str]]:
    """The arrays that the program stores, and how many exchanges it has of each kind."""
    program: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            current = program["ENTRY" if header[1] else header[2]] = []
        elif found := _INSTRUCTION.match(line):
            current.append(Instruction(found[3], found[4], found[6] or ""))
    arrays: list[Array] = []
    collectives = Counter[str]()
    begun: set[str] = set()

    def visit(name: str, fused: bool) -> None:
        for each in program[name]:
            if (
                not fused
                and each.op not in _ALIASES
                and (each.op != "parameter" or name == "ENTRY")
            ):
                arrays.extend(arrays_in(each.result, each.attribute(r'op_name="(.*?)"')))
            if (kind := each.op.removesuffix("-start")) in _COLLECTIVES:
                # One that overlaps is repeated in every fusion that it runs beside.
                overlaps = each.op.endswith("-start") or "async_collective" in each.attributes
                channel = each.attribute(r"channel_id=(\d+)") if fused and overlaps else ""
                if channel not in begun:
                    # An all-reduce can be fused with taking one's share.
                    is_scattered = name.startswith("all-reduce-scatter")
                    collectives["reduce-scatter" if is_scattered else kind] += 1
                begun.update([channel] if channel else [])
            elif each.op == "while":
                visit(each.attribute(r"body=%([\w.-]+)"), fused)
            elif each.op in ("fusion", "call", "conditional", "async-start"):
                for callee in re.findall(r"%([\w.-]+)", each.attributes):
                    if callee in program:
                        visit(callee, fused or each.op == "fusion")

    visit("ENTRY", fused=False)
    return arrays, collectives


def products_before_compiling(stablehlo: str) -> Iterator[Array]:
    """The results of convolutions and matrix products, for a step that did not compile."""
    places = dict(re.findall(r"^(#loc\d*) = (.*)$", stablehlo, re.M))
    pattern = r"stablehlo\.(?:convolution|dot\w*)\b.*-> tensor<([\dx]+)x(\w+)> loc\((#loc\d*)\)"
    for sizes, dtype, place in re.findall(pattern, stablehlo):
        while re.search(r"#loc\d*", place):
            place = re.sub(r"#loc\d*", lambda found: places.get(found[0], ""), place)
        yield from arrays_in(f"{dtype}[{sizes.replace('x', ',')}]", place)
