"""Reads the compiler's optimised program: its tensors, their padding, its cycles and its loops."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_check.targets import Chip

_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b([a-z]+\d*\w*)\[([\d,]*)\](?:\{([\d,]*):?([^}]*)\})?")
_ALIASES = {"tuple", "get-tuple-element", "bitcast", "while", "call"}
_ALIASES |= {"copy-start", "copy-done", "slice-start", "slice-done"}  # Moves between memories.
_WORK = {"fusion", "convolution", "copy", "reduce-window", "select-and-scatter", "sort"}
_COLLECTIVES = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}
NO_COST_MODEL = "COST_MODEL_TYPE_INVALID"  # On element-wise ops and reductions.
UNKNOWN_CYCLES = 2**62  # The compiler's "unknown" is 2**63 - 1.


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


class Collective(NamedTuple):
    kind: str
    bytes: int  # Of the whole array that is gathered or reduced.
    members: int  # Replicas in each group; 0 for all.
    times: int = 1
    overlaps: bool = False  # Whether the program computes something else meanwhile.


@dataclass
class Analysis:
    arrays: list[Array]
    seconds: float = 0.0  # Of computing, without the collectives.
    repeated_flops: int = 0  # Matrix work in the passes of loops after their first.
    collectives: list[Collective] = field(default_factory=list)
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


def analyse(text: str, chip: Chip) -> Analysis:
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

    begun: set[str] = set()

    def visit(name: str, times: int, fused: bool, counted: bool = True) -> None:
        computation = program[name]
        for each in computation.values():
            if not fused:
                analysis.seconds += times * _seconds(each, computation, chip, in_loop=times > 1)
                counted = _cycles(each) is not None
                if each.op not in _ALIASES and (each.op != "parameter" or name == "ENTRY"):
                    analysis.arrays += arrays_in(each.result, each.attribute(r'op_name="(.*?)"'))
            if each.op == "convolution":  # Matrix products are convolutions here.
                flops = _matrix_flops(each, computation)
                analysis.repeated_flops += (times - 1) * flops
                analysis.seconds += 0 if counted else times * flops / chip.peak_flops
            elif found := _collective(each, name, computation, times):
                # One that overlaps is repeated in every fusion that it runs beside.
                channel = each.attribute(r"channel_id=(\d+)") if fused and found.overlaps else ""
                if channel not in begun:
                    analysis.collectives.append(found)
                begun.update([channel] if channel else [])
            elif each.op == "while":
                trips = _Loops(computation, program).trip_count(each)
                analysis.has_loops = True
                analysis.trip_counts_known &= trips is not None
                visit(each.attribute(r"body=%([\w.-]+)"), times * (trips or 1), fused)
            elif each.op in (
                "fusion",
                "call",
                "conditional",
                "async-start",
            ):  # Every branch counts.
                for callee in re.findall(r"%([\w.-]+)", each.attributes):
                    if callee in program:
                        visit(callee, times, fused or each.op == "fusion", counted)

    visit("ENTRY", 1, fused=False)
    return analysis


def _cycles(instruction: Instruction) -> int | None:
    cycles = instruction.attribute(r'"estimated_cycles":"(\d+)"')
    return int(cycles) if cycles and int(cycles) < UNKNOWN_CYCLES else None


def _seconds(
    instruction: Instruction, computation: Computation, chip: Chip, in_loop: bool
) -> float:
    """One op's time, by the compiler's cost model if it has one, and else by the bytes it moves."""
    cycles = _cycles(instruction)
    counted = (cycles or 0) / chip.clock_hz
    if instruction.op not in _WORK or (cycles and NO_COST_MODEL not in instruction.attributes):
        return counted
    types = [instruction.result, *(computation[name].result for name in instruction.operands)]
    sizes = {True: 0, False: 0}
    for found in _ARRAY.finditer(" ".join(types)):  # S(1) marks an array in on-chip memory.
        sizes["S(" in found[0]] += next(arrays_in(found[0])).padded_bytes
    in_hbm = sizes[False] / chip.hbm_bytes_per_second
    if cycles is None:  # In a loop, an op reads a slice of each large operand, and not all of it.
        return 0.0 if in_loop else in_hbm
    # On-chip memory has no published speed, so its share keeps the compiler's rough figure. That
    # is also the ceiling, since an op may read only part of an operand.
    return min(in_hbm + counted * sizes[True] / max(sum(sizes.values()), 1), counted)


def _collective(
    instruction: Instruction, inside: str, computation: Computation, times: int
) -> Collective | None:
    kind = instruction.op.removesuffix("-start")
    if kind not in _COLLECTIVES:
        return None
    members = _group_size(instruction.attribute(r"replica_groups=(.*?)(?:, \w+=|$)"))
    sent = " ".join(computation[name].result for name in instruction.operands)
    size = sum(array.bytes for array in arrays_in(sent)) * (members if kind == "all-gather" else 1)
    if inside.startswith("all-reduce-scatter"):  # An all-reduce, fused with taking one's share.
        kind = "reduce-scatter"
    overlaps = instruction.op.endswith("-start") or "async_collective" in instruction.attributes
    return Collective(kind, size, members, times, overlaps)


def _group_size(groups: str) -> int:
    """Groups are written as lists, as the shape [groups,members], or as axes of a mesh."""
    if groups.startswith("mesh"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", groups))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", groups.rpartition("{")[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    if shape := re.match(r"\[\d+,(\d+)\]", groups):
        return int(shape[1])
    return len(re.findall(r"\d+", groups.partition("}")[0]))


def _matrix_flops(convolution: Instruction, computation: Computation) -> int:
    """Multiplications by padding do not count: a batched product is written as mostly that."""
    types = [convolution.result, *(computation[name].result for name in convolution.operands)]
    result, *operands = (next(arrays_in(each)).shape for each in types)
    labels = re.split("_|->", convolution.attribute(r"dim_labels=([\w>-]+)"))
    image, kernel, output = (
        dict(zip(names, shape, strict=True))
        for names, shape in zip(labels, (*operands, result), strict=True)
    )

    def window(name: str, axis: int, default: int) -> int:
        values = convolution.attribute(rf"window=\{{[^}}]*\b{name}=([\d_x-]+)")
        return int(values.split("x")[axis].partition("_")[0]) if values else default

    products = output["b"] * output["f"] * kernel["i"]
    for name in filter(str.isdigit, output):
        stride, spread, reach = (
            window(n, int(name), 1) for n in ("stride", "lhs_dilate", "rhs_dilate")
        )
        real = range(0, image[name] * spread, spread)
        padding = window("pad", int(name), 0)
        starts = range(-padding, output[name] * stride - padding, stride)
        products *= sum(
            start + tap * reach in real for start in starts for tap in range(kernel[name])
        )
    return 2 * products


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
