"""Reads a step, as XLA's unoptimised HLO text, into one flat list of ops.

Calls and branches are written out in place, and so is one pass of each loop. Each op then says how
many times it runs in an average step.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*)?\{$")
_LINE = re.compile(r"\s+(ROOT )?%?(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (\w+=.*))?$")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,<=]*)\]")
_COMPARISONS = {"LT": "lt", "LE": "le", "GT": "gt", "GE": "ge", "EQ": "eq", "NE": "ne"}
# Enough arithmetic to follow a loop's counter. Without products, it can only move by a stride.
_ON_COUNTERS: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "minimum": min,
    "maximum": max,
    "select": lambda which, first, second: first if which else second,
    **dict.fromkeys(("convert", "reshape", "view", "carry"), lambda value: value),
}
_MOST_PASSES = 2**31
_AT_REST = ("parameter", "view")


@dataclass(eq=False, slots=True)
class Op:
    """One array of the step. Beside XLA's own kinds there are five of ours.

    A `gate` makes its operands exist together, a `view` is its operand once the gate `after` has
    passed, and a `carry` is a loop's state, which each pass overwrites with `feedback`. An `either`
    is the result of one of several branches, and a `local` is one device's piece of its operand.
    """

    kind: str
    dtype: str
    shape: tuple[int, ...]
    operands: list["Op"]
    attributes: str = ""
    scope: str = ""  # The names of the calls that made it, outermost first.
    times: float = 1
    value: int | None = None  # Of a whole number that is known before the step runs.
    after: "Op | None" = None
    feedback: "Op | None" = None
    shares: tuple[float, ...] = ()  # Of the steps in which an `either` takes each operand.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.scope or "gradient_tape" in self.scope

    def attribute(self, name: str) -> str:
        found = re.search(rf"\b{name}=(?:\{{(.*?)\}}|%?([^,\s]+))", self.attributes)
        return (found[1] or found[2] or "") if found else ""

    def numbers(self, name: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.attribute(name))]


@dataclass
class Program:
    ops: list[Op]  # Each after its operands, and without those that no result needs.
    parameters: list[Op]
    results: list[Op]
    passes_known: bool  # False if some loop runs until its data says so.


class _Line(NamedTuple):
    name: str
    kind: str
    result: str
    arguments: str
    attributes: str
    scope: str
    is_root: bool


def read_program(hlo: str, arguments: int | None = None) -> Program:
    """Any parameters before the last `arguments` are constants, which jax 0.12 passes that way."""
    computations: dict[str, list[_Line]] = {}
    lines: list[_Line] = []
    for text in hlo.splitlines():
        text, _, metadata = text.partition(", metadata={")
        if found := _LINE.match(text):
            root, name, result, kind, inside, attributes = found.groups("")
            scope = metadata.partition('op_name="')[2].partition('"')[0]
            lines.append(_Line(name, kind, result, inside, attributes, scope, bool(root)))
        elif header := _HEADER.match(text):
            lines = computations["ENTRY" if header[1] else header[2]] = []

    declared = [line for line in computations["ENTRY"] if line.kind == "parameter"]
    declared.sort(key=lambda line: int(line.arguments))
    parameters = [Op("parameter", *_arrays(line.result)[0], []) for line in declared]
    writer = _Writer(computations, list(parameters))
    results = list(_leaves(writer.inline("ENTRY", parameters, "")))
    while arguments is not None and len(parameters) > arguments:
        parameters.pop(0).kind = "constant"
    adders = {name for name, lines in computations.items() if lines[-1].kind == "add"}
    _merge_sums_into_products(writer.ops, results, adders)
    needed = _needed(writer.ops, [*parameters, *results])
    _share_out(needed, results)
    return Program(needed, parameters, results, writer.passes_known)


def _arrays(result: str) -> list[tuple[str, tuple[int, ...]]]:
    return [
        (dtype, tuple(int(size.lstrip("<=")) for size in sizes.split(",") if size))
        for dtype, sizes in _ARRAY.findall(result)
    ]


def _leaves(nest: Any) -> Iterator[Op]:
    if isinstance(nest, Op):
        yield nest
    else:
        for part in nest:
            yield from _leaves(part)


def _shaped_like(nest: Any, leaves: Iterator[Op]) -> Any:
    return next(leaves) if isinstance(nest, Op) else [_shaped_like(part, leaves) for part in nest]


def _merge_sums_into_products(ops: list[Op], results: list[Op], adders: set[str]) -> None:
    """XLA's simplifier makes one product of a batch of them that is only added up.

    That is how TensorFlow gets a Dense layer's gradient for a sequence, under Keras 3.13.
    """
    uses = Counter([*results, *(operand for op in ops for operand in op.operands)])
    for total in (op for op in ops if op.kind == "reduce" and op.attribute("to_apply") in adders):
        product, summed = total.operands[0], total.numbers("dimensions")
        while uses[product] == 1 and _changes_nothing(product):
            product = product.operands[0]
        batch_axes = list(range(len(product.numbers("lhs_batch_dims"))))
        if product.kind == "dot" and uses[product] == 1 and summed and summed == batch_axes:
            total.kind, total.operands, total.scope = "dot", product.operands, product.scope
            total.attributes = ""
            for side in ("lhs", "rhs"):
                axes = product.numbers(f"{side}_batch_dims")
                axes += product.numbers(f"{side}_contracting_dims")
                total.attributes += f"{side}_contracting_dims={{{','.join(map(str, axes))}}}, "


def _changes_nothing(op: Op) -> bool:
    if op.kind == "transpose":
        return op.numbers("dimensions") == list(range(len(op.shape)))
    return op.kind == "convert" and op.dtype == op.operands[0].dtype


def _needed(ops: list[Op], wanted: list[Op]) -> list[Op]:
    """A gate needs nothing for its own sake: it waits only for what something else needs."""
    needed: set[Op | None] = {None}
    waiting: list[Op | None] = list(wanted)
    while waiting:
        op = waiting.pop()
        if op and op not in needed:
            needed.add(op)
            waiting += [] if op.kind == "gate" else [*op.operands, op.after, op.feedback]
    kept = [op for op in ops if op in needed]
    for gate in (op for op in kept if op.kind == "gate"):
        gate.operands = [op for op in gate.operands if op in needed]
    return kept


def _share_out(ops: list[Op], results: list[Op]) -> None:
    """What only a rare branch needs runs as rarely, even if it was written outside the branch."""
    share = dict.fromkeys(results, 1.0)
    for op in reversed(ops):
        own = share.get(op, 1.0)
        parts = [min(own, part) for part in op.shares] or [own] * len(op.operands)
        for operand, part in zip(op.operands, parts, strict=True):
            share[operand] = max(share.get(operand, 0.0), part)
        if op.shares:  # A branch that hands a variable back unchanged does no work.
            working = zip(op.operands, parts, strict=True)
            own = max((part for each, part in working if each.kind not in _AT_REST), default=0.0)
        op.times *= own


def _period(choice: Op) -> int | None:
    """N, for a choice of the form `counter % N == 0`, such as gradient accumulation makes."""
    while choice.kind in ("convert", "reshape"):
        choice = choice.operands[0]
    sources = choice.operands if choice.attribute("direction") == "EQ" else []
    for _ in range(4):  # Both libraries put a correction of the sign after the remainder.
        if divisors := [op.operands[1].value for op in sources if op.kind == "remainder"]:
            return divisors[0]
        sources = [each for op in sources for each in op.operands]
    return None


def _known_value(op: Op) -> int | None:
    values = [operand.value for operand in op.operands]
    if op.size != 1 or None in values or op.dtype[0] not in "sup":
        return None
    if op.kind == "compare":
        return int(getattr(operator, _COMPARISONS[op.attribute("direction")])(*values))
    return _ON_COUNTERS[op.kind](*values) if op.kind in _ON_COUNTERS else None


@dataclass
class _Writer:
    """Writes computations out as ops. A tuple of XLA's is a list here."""

    computations: dict[str, list[_Line]]
    ops: list[Op] = field(default_factory=list)
    passes_known: bool = True

    def add(self, op: Op) -> Op:
        op.value = _known_value(op)
        self.ops.append(op)
        return op

    def inline(self, name: str, arguments: list[Any], caller: str) -> Any:
        values: dict[str, Any] = {}
        result = None
        for line in self.computations[name]:
            if line.kind == "parameter":
                values[line.name] = arguments[int(line.arguments)]
            elif line.kind == "constant":
                values[line.name] = self._constant(line)
            else:
                # TensorFlow writes each operand's type and a per cent sign, and JAX neither.
                marked = re.findall(r"%([\w.-]+)", line.arguments)
                names = marked or re.findall(r"[\w.-]+", re.sub(r"/\*.*?\*/", "", line.arguments))
                operands = [values[each] for each in names]
                values[line.name] = self._write(line, operands, f"{caller}/{line.scope}")
            if line.is_root:
                result = values[line.name]
        return result

    def _constant(self, line: _Line) -> Any:
        made = [self.add(Op("constant", *array, [])) for array in _arrays(line.result)]
        if re.fullmatch(r"-?\d+|true|false", line.arguments) and made[0].dtype[0] in "sup":
            made[0].value = int({"true": "1", "false": "0"}.get(line.arguments, line.arguments))
        return made if line.result.startswith("(") else made[0]

    def _write(self, line: _Line, operands: list[Any], scope: str) -> Any:
        said = Op(line.kind, "", (), [], line.attributes, scope)
        match line.kind:
            case "tuple":
                return operands
            case "get-tuple-element":
                return operands[0][int(said.attribute("index"))]
            case "copy" | "set-dimension-size":
                return operands[0]
            case "custom-call" if 'target="xla.sdy.GlobalToLocalShape' in line.attributes:
                pieces = zip(_arrays(line.result), operands, strict=True)
                made = [self.add(Op("local", *array, [whole])) for array, whole in pieces]
                return made if line.result.startswith("(") else made[0]
            case "custom-call" if re.search(r'target="(Sharding|xla\.sdy)', line.attributes):
                return operands if line.result.startswith("(") else operands[0]
            case "call":
                return self.inline(said.attribute("to_apply"), operands, scope)
            case "opt-barrier":
                return _shaped_like(operands[0], iter(self._gated(list(_leaves(operands[0])))))
            case "conditional":
                return self._branches(said, operands)
            case "while":
                return self._loop(said, operands[0])
        arrays, flat = _arrays(line.result), list(_leaves(operands))
        if line.kind in ("convert", "reshape") and arrays == [(flat[0].dtype, flat[0].shape)]:
            return flat[0]
        made = [self.add(Op(line.kind, *array, flat, line.attributes, scope)) for array in arrays]
        return made if line.result.startswith("(") else made[0]

    def _like(self, kind: str, *operands: Op) -> Op:
        first = operands[0]
        return self.add(Op(kind, first.dtype, first.shape, list(operands), scope=first.scope))

    def _gated(self, ops: list[Op], others: tuple[Op, ...] = ()) -> list[Op]:
        gate = self.add(Op("gate", "token", (), [*ops, *others]))
        views = [self._like("view", op) for op in ops]
        for view in views:
            view.after = gate
        return views

    def _branches(self, said: Op, operands: list[Any]) -> Any:
        """Every branch counts in full, unless it is known to run only once in so many steps."""
        numbered = re.findall(r"[\w.-]+", said.attribute("branch_computations"))
        names = numbered or list(map(said.attribute, ("true_computation", "false_computation")))
        results = [
            self.inline(name, [operand], said.scope)
            for name, operand in zip(names, operands[1:], strict=True)
        ]
        alternatives = zip(*map(_leaves, results), strict=True)
        chosen = [self._like("either", *each) for each in alternatives]
        if len(names) == 2 and (period := _period(operands[0])):
            for op in chosen:
                op.shares = (1.0, 1 / period) if numbered else (1 / period, 1.0)
        return _shaped_like(results[0], iter(chosen))

    def _loop(self, said: Op, initial: Any) -> Any:
        carries = [self._like("carry", op) for op in _leaves(initial)]
        before = self._gated(carries)
        first_op = len(self.ops)
        state = _shaped_like(initial, iter(before))
        after = list(_leaves(self.inline(said.attribute("body"), [state], said.scope)))
        for carry, old, new in zip(carries, before, after, strict=True):
            if new is old:
                carry.kind = "view"  # The loop only reads it.
            else:
                carry.feedback, carry.scope = new, new.scope

        def counters_after(passes: int) -> list[int | None]:
            return [
                None
                if old.value is None or new.value is None
                else old.value + passes * (new.value - old.value)
                for old, new in zip(before, after, strict=True)
            ]

        def goes_on(passes: int) -> int | None:
            known = zip(before, counters_after(passes), strict=True)
            stand_ins = (Op("constant", op.dtype, op.shape, [], value=n) for op, n in known)
            state = _shaped_like(initial, stand_ins)
            answer = _Writer(self.computations).inline(said.attribute("condition"), [state], "")
            return next(_leaves(answer)).value

        passes = _first_false(goes_on)
        self.passes_known &= passes is not None
        for op in self.ops[first_op:]:
            op.times *= 1 if passes is None else passes
        finals = self._gated(before, tuple(after))
        for final, value in zip(finals, counters_after(passes or 0), strict=True):
            final.value = None if passes is None else value
        return _shaped_like(initial, iter(finals))


def _first_false(goes_on: Any) -> int | None:
    if goes_on(_MOST_PASSES) != 0:
        return None
    low, high = 0, _MOST_PASSES
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if goes_on(middle) else (low, middle)
    return low
