"""The memory that a step needs: its arguments, and the most arrays that are alive at once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tpu_check.estimate.kernels import Kernel, item_bytes
from tpu_check.estimate.program import Op
from tpu_check.estimate.step import Step
from tpu_check.estimate.tensors import Array
from tpu_check.targets import Target
from tpu_check.trace.lowered import LAYER_MARK

# When memory is short, the compiler reorders and recomputes until the working memory is this share.
SQUEEZE = 0.85
LEAST, MOST = 0.7, 1.3  # The range, as shares of the working memory.
MOST_WITH_GATHERS = 1.7  # The compiler fetches pieces from other chips early, and holds them.
ON_CHIP_BYTES = 128 * 2**20  # At most this much may never leave the chip's own small memory.
CODE_BYTES, MOST_CODE_BYTES = 2**20, 64 * 2**20  # For the program itself.


@dataclass(frozen=True)
class Changes:
    """Remedies that can be judged without tracing the step again."""

    bfloat16: bool = False
    rematerialised: bool = False
    frozen: bool = False
    added_state_bytes: float = 0


NO_CHANGES = Changes()


@dataclass(frozen=True)
class Memory:
    arguments: int  # The state and the batch, which are certain.
    working: int
    limit: int
    most: float
    least: int  # The working memory, if the compiler recomputes what is cheap to.

    @property
    def total(self) -> int:
        return self.arguments + self.working

    @property
    def likely(self) -> int:
        if self.total <= self.limit:
            return self.total
        return max(self.limit, self.arguments + int(SQUEEZE * self.working))

    @property
    def range(self) -> tuple[int, int]:
        low = self.arguments + max(int(LEAST * self.least) - ON_CHIP_BYTES, 0)
        return low, self.arguments + int(self.most * self.working) + MOST_CODE_BYTES

    @property
    def fits(self) -> bool:
        return self.range[1] <= self.limit

    @property
    def verdict(self) -> str:
        if self.range[0] > self.limit:
            return "likely fails"
        return "likely passes" if self.fits else "too close to call"


def estimate_memory(step: Step, target: Target, changes: Changes = NO_CHANGES) -> Memory:
    products = [kernel.product for kernel in step.kernels if kernel.product and changes.bfloat16]
    scores = [sorted(shape) for shape in {op.shape for op in products if _is_attention(op)}]

    def size(op: Op) -> float:
        if not (changes.bfloat16 and op.dtype == "f32" and step.sharding.has_rows(op)):
            return step.bytes_of(op)
        # Attention's scores still go through a float32 softmax, and gain a copy in bfloat16.
        return step.bytes_of(op) * (1.5 if sorted(op.shape) in scores else 0.5)

    # An array that is gathered, or summed before it is scattered, is whole for a moment.
    whole: dict[Op, float] = defaultdict(float)
    for each in step.sharding.exchanges:
        if each.kind != "all-reduce" and step.replicas_along(each.over) > 1:
            whole[each.user] += step.bytes_of(each.array, each.split)

    def peak(recomputing: bool) -> int:
        growth = [0.0] * (len(step.kernels) + 1)
        for op, first, last, share in _lifetimes(step, changes, recomputing):
            growth[first] += share * size(op)
            growth[last + 1] -= share * size(op)
        alive = zip(itertools.accumulate(growth), step.kernels, strict=False)
        return int(max(held + whole.get(each.product or each.op, 0) for held, each in alive))

    given = (kernel.op for kernel in step.kernels if _is_given(kernel))
    arguments = int(math.fsum(map(step.bytes_of, given)) + changes.added_state_bytes)
    working, limit = peak(recomputing=False) + CODE_BYTES, target.hbm_limit_bytes
    is_short = arguments + working > limit  # Only then does the compiler trade time for memory.
    least = peak(recomputing=True) if is_short else working
    return Memory(arguments, working, limit, MOST_WITH_GATHERS if whole else MOST, least)


def stored_arrays(step: Step) -> Iterator[Array]:
    for kernel in step.kernels:
        op, shape = kernel.op, step.shape_of(kernel.op)
        data = int(math.prod(shape) * item_bytes(op.dtype))
        if not kernel.is_update:
            yield Array((kernel.product or op).scope, op.dtype, shape, data, int(step.bytes_of(op)))


def _is_attention(product: Op) -> bool:
    """Whether it multiplies each example's own two matrices into a larger one."""
    is_larger = all(product.size > operand.size for operand in product.operands)
    return is_larger and bool(product.numbers("lhs_batch_dims"))


def _is_given(kernel: Kernel) -> bool:
    return kernel.op.kind in ("parameter", "constant")


def _lifetimes(
    step: Step, changes: Changes, recomputing: bool
) -> Iterator[tuple[Op, int, int, float]]:
    """Each array that the step allocates, its first and last kernel, and the share that is held.

    When `recomputing`, an array that is larger than its inputs waits for the backward pass as them.
    """
    place = {kernel: number for number, kernel in enumerate(step.kernels)}
    uses: dict[Kernel, list[Kernel]] = defaultdict(list)
    for kernel in step.kernels:
        for each in (kernel, *kernel.reads):
            uses[each.home].append(kernel)
    results = set(step.program.results)
    updated = {kernel.home for kernel in step.kernels if kernel.is_update}
    backward_begins: dict[str | None, int] = {}
    for kernel in step.kernels if changes.rematerialised else ():
        if kernel.op.is_backward:
            backward_begins.setdefault(_outer_layer(kernel), place[kernel])

    for array, users in uses.items():
        if _is_given(array) or array in updated:
            continue
        if changes.frozen:  # Nothing waits for the optimizer.
            users = [user for user in users if not user.is_update]
        first = place[users[0]]
        last = len(place) - 1 if array.op in results else place[users[-1]]
        layer = _outer_layer(array) if changes.rematerialised else None
        forward = [user for user in users if not user.op.is_backward]
        again = backward_begins.get(layer, 0)
        stays_inside = layer and all(_outer_layer(user) == layer for user in users)
        if stays_inside and forward and place[forward[-1]] < again <= last:
            yield array.op, first, place[forward[-1]], 1
            first = again
        elif recomputing and 0 < len(forward) < len(users):
            inputs = sum(step.bytes_of(each.op) for each in array.reads if not _is_given(each))
            saved = max(1 - inputs / max(step.bytes_of(array.op), 1), 0)
            needed = min(place[user] for user in users if user.op.is_backward)
            if needed > place[forward[-1]] + 1:
                yield array.op, place[forward[-1]] + 1, needed - 1, -saved
        yield array.op, first, last, 1


def _outer_layer(kernel: Kernel) -> str | None:
    found = LAYER_MARK.search((kernel.product or kernel.op).scope)
    return found[1] if found else None
