"""Reads the compiler's optimised program: its tensors, their padding, its cycles and its loops."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b([a-z]+\d*\w*)\[([\d,]*)\](?:\{([\d,]*):?([^}]*)\})?")
_ALIASES = {"tuple", "get-tuple-element", "bitcast", "while", "call"}
_ALIASES |= {"copy-start", "copy-done", "slice-start", "slice-done"}  # Moves between memories.


class Array(NamedTuple):
    op_name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    padded_bytes: int


class Instruction(NamedTuple):
    result: str
    op: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


@dataclass
class Analysis:
    arrays: list[Array]
    cycles: int = 0
    repeated_flops: int = 0  # Matrix work in the passes of loops after their first.
    has_loops: bool = False
    trip_counts_known: bool = True


Computation = dict[str, Instruction]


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


def analyse(text: str) -> Analysis:
    program: dict[str, Computation] = {}
    current: Computation = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            current = program["ENTRY" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.match(line):
            current[found[2]] = Instruction(found[3], found[4], found[5], found[6] or "")
            if found[1]:
                current["ROOT"] = Instruction("", "bitcast", f"%{found[2]}", "")
    analysis = Analysis([])

    def visit(name: str, times: int, fused: bool) -> None:
        computation = program[name]
        for each in computation.values():
            if each.op == "convolution" and times > 1:  # Matrix products are convolutions here.
                analysis.repeated_flops += (times - 1) * _matrix_flops(each, computation)
            if not fused:
                analysis.cycles += times * int(each.attribute(r'"estimated_cycles":"(\d+)"') or 0)
                if each.op not in _ALIASES and (each.op != "parameter" or name == "ENTRY"):
                    analysis.arrays += arrays_in(each.result, each.attribute(r'op_name="(.*?)"'))
            if each.op == "while":
                trips = _Loops(computation, program).trip_count(each)
                analysis.has_loops = True
                analysis.trip_counts_known &= trips is not None
                visit(each.attribute(r"body=%([\w.-]+)"), times * (trips or 1), fused)
            elif each.op in ("fusion", "call", "conditional"):  # Every branch is counted.
                for callee in re.findall(r"%([\w.-]+)", each.attributes):
                    if callee in program:
                        visit(callee, times, fused or each.op == "fusion")

    visit("ENTRY", 1, fused=False)
    return analysis


def _matrix_flops(convolution: Instruction, computation: Computation) -> int:
    output = next(arrays_in(convolution.result)).shape
    kernel = next(arrays_in(computation[convolution.operands[1]].result)).shape
    output_features = kernel[convolution.attribute(r"dim_labels=\w+_(\w+)->").index("o")]
    return 2 * math.prod(output) * math.prod(kernel) // output_features


class _Loops:
    """Works out loops of the form `for (i = start; i < stop; i += stride)` in one computation."""

    def __init__(self, caller: Computation, program: dict[str, Computation]) -> None:
        self.caller, self.program = caller, program

    def trip_count(self, loop: Instruction) -> int | None:
        try:
            return len(self._counter(loop)[1])
        except (LookupError, ValueError):
            return None

    def _counter(self, loop: Instruction) -> tuple[int, range]:
        """The counter's slot in the loop's state, and the values that it takes."""
        condition = self.program[loop.attribute(r"condition=%([\w.-]+)")]
        body = self.program[loop.attribute(r"body=%([\w.-]+)")]
        initial = _source(self.caller, loop.operands[0]).operands
        updated = _source(body, "ROOT").operands

        def invariant(computation: Computation, name: str) -> int:
            if (found := _source(computation, name)).op == "constant":
                return int(found.arguments)
            slot = _slot(computation, name)
            if _slot(body, updated[slot]) != slot:
                raise ValueError("It changes from pass to pass.")
            return self._value(initial[slot])

        test = _source(condition, "ROOT")
        counter = _slot(condition, test.operands[0])
        advance = _source(body, updated[counter])
        counts_up = advance.op == "add" and _slot(body, advance.operands[0]) == counter
        if not counts_up or test.attribute(r"direction=(\w+)") != "LT":
            raise ValueError("It is not a counted loop.")
        stop, stride = invariant(condition, test.operands[1]), invariant(body, advance.operands[1])
        return counter, range(self._value(initial[counter]), stop, stride)

    def _value(self, name: str) -> int:
        """A constant, or an earlier loop's final count, which is what a backward pass runs to."""
        found = _source(self.caller, name)
        if found.op == "constant":
            return int(found.arguments)
        counter, values = self._counter(_source(self.caller, found.operands[0]))
        if _slot(self.caller, name) != counter:
            raise ValueError("It is not a counter.")
        return values.start + len(values) * values.step


def _source(computation: Computation, name: str) -> Instruction:
    while computation[name].op in ("copy", "bitcast"):
        name = computation[name].operands[0]
    return computation[name]


def _slot(computation: Computation, name: str) -> int:
    return int(_source(computation, name).attribute(r"^index=(\d+)"))


def products_before_compiling(stablehlo: str) -> Iterator[Array]:
    """The results of convolutions and matrix products, for a step that did not compile."""
    places = dict(re.findall(r"^(#loc\d*) = (.*)$", stablehlo, re.M))
    pattern = r"stablehlo\.(?:convolution|dot\w*)\b.*-> tensor<([\dx]+)x(\w+)> loc\((#loc\d*)\)"
    for sizes, dtype, place in re.findall(pattern, stablehlo):
        while re.search(r"#loc\d*", place):
            place = re.sub(r"#loc\d*", lambda found: places.get(found[0], ""), place)
        yield from arrays_in(f"{dtype}[{sizes.replace('x', ',')}]", place)
