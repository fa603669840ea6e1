"""Which arrays a TPU would store, and the order in which it would make them.

XLA fuses most ops into their users, so that their results never reach memory. A kernel is one
stored array, with all that was fused into it.
"""

import functools
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tpu_check.estimate.program import Op, Program

PRODUCTS = {"dot", "convolution"}
# The store can move on from these to an element-wise user. Random bits become floats by the last.
_TAKE_AN_EPILOGUE = {*PRODUCTS, "bitcast-convert"}
_ALWAYS_STORED = {
    *("parameter", "carry", "gate", "reduce", "reduce-window", "select-and-scatter", "gather"),
    *("scatter", "dynamic-update-slice", "sort", "topk", "custom-call", "fft", "cholesky"),
    "triangular-solve",
}
_READ_A_PART = {"slice", "dynamic-slice", "gather"}
_OVERWRITE = {"dynamic-update-slice", "scatter"}
# An op with several users is computed again in each, unless it reads this many times its own size.
WORTH_STORING = 1.5
MOST_INPUTS = 32  # Of one fusion.


@dataclass(eq=False)
class Kernel:
    op: Op
    reads: dict["Kernel", float]  # The share of each input that it touches.
    product: Op | None = None
    is_update: bool = False  # Whether it writes the new value of a variable, over the old.
    overwrites: "Kernel | None" = None
    depth: int = 0
    users: list["Kernel"] = field(default_factory=list)
    fused: list[Op] = field(default_factory=list)  # Each op counts in the first kernel after it.

    @property
    def home(self) -> "Kernel":
        """The kernel that allocated this one's memory."""
        return self.overwrites or self


@functools.cache
def item_bytes(dtype: str) -> float:
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) / 8 if bits else float(dtype == "pred")


def _bytes(op: Op) -> float:
    return op.size * item_bytes(op.dtype)


def plan_kernels(program: Program, state: list[Op]) -> list[Kernel]:
    """The kernels in the order that they run. `state` is the parameters that the step updates."""
    kernels = _fuse(program)
    unclaimed = Counter((op.dtype, op.shape) for op in state)
    for kernel in (kernels[op] for op in dict.fromkeys(program.results)):
        kind = (kernel.op.dtype, kernel.op.shape)
        if unclaimed[kind] and kernel.op.kind != "parameter":
            unclaimed[kind] -= 1
            kernel.is_update = True
    return _in_order(list(kernels.values()), [kernels[op] for op in program.results])


def _fuse(program: Program) -> dict[Op, Kernel]:
    users: dict[Op, set[Op]] = defaultdict(set)
    for op in program.ops:
        for operand in op.operands:
            users[operand].add(op)
    results = set(program.results)
    inputs: dict[Op, dict[Kernel, float]] = {}  # What a user of each op has to read.
    unfinished: dict[Op, Op] = {}  # An epilogue's next op, and the product that began it.
    kernels: dict[Op, Kernel] = {}
    waiting: dict[Op, list[Op]] = {}  # The ops behind each one that no kernel has counted yet.

    for op in program.ops:
        reads = _reads(op, inputs)
        fused = [*(each for operand in op.operands for each in waiting.pop(operand, ())), op]
        is_stored = op.kind in _ALWAYS_STORED or op in results
        is_stored |= op.kind == "constant" and op.size > 1
        began = op if op.kind in _TAKE_AN_EPILOGUE else unfinished.get(op)
        if began and not is_stored:
            user = next(iter(users[op])) if len(users[op]) == 1 else None
            if user and user not in unfinished and user not in results and _can_finish(user, op):
                unfinished[user] = began
            else:
                is_stored = True
        elif not is_stored and op.kind != "view":
            read = sum(share * _bytes(kernel.op) for kernel, share in reads.items())
            is_stored = len(users[op]) > 1 and read > WORTH_STORING * _bytes(op)
            is_stored |= len(reads) > MOST_INPUTS
        if not is_stored:
            inputs[op], waiting[op] = reads, fused
            continue
        kernel = kernels[op] = Kernel(op, reads, fused=fused)
        kernel.product = began if began and began.kind in PRODUCTS else None
        kernel.depth = 1 + max((each.depth for each in reads), default=0)
        if op.kind in _OVERWRITE:
            kernel.overwrites = _overwritten(op.operands[0], kernels)
        for each in reads:
            each.users.append(kernel)
        inputs[op] = {kernel: 1.0}
    return kernels


def _reads(op: Op, inputs: dict[Op, dict[Kernel, float]]) -> dict[Kernel, float]:
    reads: dict[Kernel, float] = dict.fromkeys(inputs[op.after], 0.0) if op.after else {}
    for place, operand in enumerate(op.operands):
        part = 1.0
        if op.kind == "gate" or (place == 0 and op.kind in _OVERWRITE):
            part = 0.0
        elif place == 0 and op.kind in _READ_A_PART:
            part = min(op.size / max(operand.size, 1), 1.0)
        for kernel, share in inputs[operand].items():
            reads[kernel] = max(reads.get(kernel, 0.0), share * part)
    return reads


def _can_finish(user: Op, op: Op) -> bool:
    is_element_wise = user.kind not in _ALWAYS_STORED | _TAKE_AN_EPILOGUE and user.size == op.size
    return is_element_wise and item_bytes(user.dtype) <= item_bytes(op.dtype)


def _overwritten(target: Op, kernels: dict[Op, Kernel]) -> Kernel | None:
    while target not in kernels and target.kind in ("view", "reshape"):
        target = target.operands[0]
    return kernels[target].home if target in kernels else None


def _in_order(kernels: list[Kernel], results: list[Kernel]) -> list[Kernel]:
    """Nothing is made before it is needed, unless making it frees as much as it takes.

    The order does not depend on the one in which the ops were written, which differs between the
    backends. The updates come last, since the replicas add up all their gradients first.
    """
    order: dict[Kernel, None] = {}
    missing = {kernel: len(kernel.reads) for kernel in kernels}
    unread = {kernel: len(kernel.users) for kernel in kernels}

    def frees_enough(kernel: Kernel) -> bool:
        last_reads = (each for each in kernel.reads if unread[each] == 1 and each.reads)
        return math.fsum(_bytes(each.op) for each in last_reads) >= _bytes(kernel.op)

    def run(first: Kernel) -> None:
        ready = [first]
        while ready:
            if (kernel := ready.pop()) in order:
                continue
            order[kernel] = None
            candidates = list(kernel.users)
            for user in kernel.users:
                missing[user] -= 1
            for each in kernel.reads:
                unread[each] -= 1
                candidates += each.users if unread[each] == 1 else []
            ready += [each for each in candidates if not missing[each] and frees_enough(each)]

    for kernel in kernels:
        if kernel.op.kind in ("parameter", "constant"):
            run(kernel)
    needed = sorted(results, key=lambda kernel: -kernel.depth)
    while needed:
        if needed[-1] in order:
            needed.pop()
        elif missing[needed[-1]]:
            waiting = [each for each in needed[-1].reads if each not in order]
            needed += sorted(waiting, key=lambda kernel: kernel.depth)
        else:
            run(needed.pop())

    last: dict[Kernel, None] = {}
    for kernel in reversed(order):
        if kernel.is_update and all(user in last for user in kernel.users):
            last[kernel] = None
    return [*(kernel for kernel in order if kernel not in last), *reversed(last)]
