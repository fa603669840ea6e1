"""A step's time: each kernel takes the longer of its arithmetic and its traffic to memory."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tpu_check.estimate.kernels import Kernel, item_bytes
from tpu_check.estimate.links import Collective, collective_seconds
from tpu_check.estimate.program import Op
from tpu_check.estimate.sharding import convolution_axes
from tpu_check.estimate.step import LANES, SUBLANES, Step, round_up
from tpu_check.targets import Chip, Target

OF_PEAK = 0.9  # What a product of whole blocks reaches.
KERNEL_SECONDS = 1e-6  # To start any kernel, however small.
DEPTHWISE_FLOPS_A_CYCLE = 512  # On each core. Such a convolution has no use for the matrix unit.
PASSES = {"high": 3, "highest": 6}  # Through the matrix unit, for more digits than bfloat16 has.
# Instructions of the vector unit for each number. Any other op takes one.
INSTRUCTIONS = {
    **dict.fromkeys(
        ("broadcast", "reshape", "transpose", "slice", "constant", "view", "either", "local"), 0
    ),
    **dict.fromkeys(("exponential", "log", "tanh", "logistic", "divide", "sqrt", "rsqrt"), 4),
    "rng-bit-generator": 60,  # Threefry, which JAX writes out, takes 120 for two numbers.
}


@dataclass(frozen=True)
class Speed:
    flops: float
    bytes_moved: float
    seconds: float
    communication_seconds: float
    collectives: dict[str, int]


def estimate_speed(step: Step, target: Target, collectives: list[Collective]) -> Speed:
    chip = target.chip
    flops = moved = computing = 0.0
    already_read: set[tuple[int, Kernel]] = set()
    for kernel in step.kernels:
        if kernel.op.kind in ("parameter", "constant", "gate"):
            continue
        work, arithmetic = _product(step, kernel.product, chip) if kernel.product else (0.0, 0.0)
        traffic = _bytes_written(step, kernel)
        # Element-wise kernels and reductions that run side by side are fused, to read an input
        # once. So are all the updates.
        side_by_side = -1 if kernel.is_update else kernel.depth
        for source, share in kernel.reads.items():
            is_shared = (side_by_side, source) in already_read or source.is_update
            if kernel.product or not is_shared:
                traffic += share * step.bytes_of(source.op)
            if not kernel.product:
                already_read.add((side_by_side, source))
        waiting = traffic / chip.hbm_bytes_per_second
        times = (kernel.product or kernel.op).times
        flops += times * work
        moved += times * traffic
        computing += times * max(
            arithmetic, waiting, _on_vector_unit(step, kernel, chip), KERNEL_SECONDS
        )

    exchanging = {True: 0.0, False: 0.0}
    for each in collectives:
        exchanging[each.overlaps] += each.times * collective_seconds(each, target)
    seconds = max(computing, exchanging[True]) + exchanging[False]
    counts = dict(Counter(each.kind for each in collectives))
    return Speed(flops, moved, seconds, sum(exchanging.values()), counts)


def collectives_of(step: Step) -> list[Collective]:
    """Gathers and scatters run beside the arithmetic. An all-reduce is waited for."""
    collectives, merged = [], Counter[int]()
    for each in step.sharding.exchanges:
        if (members := step.replicas_along(each.over)) == 1:
            continue
        size = int(math.prod(step.shape_of(each.array, each.split)) * item_bytes(each.array.dtype))
        if each.kind == "all-reduce" and not step.sharding.has_rows(each.array):
            merged[members] += size  # The gradients travel together, after any loop.
        else:
            overlaps = each.kind != "all-reduce"
            collectives.append(Collective(each.kind, size, members, each.user.times, overlaps))
    for op in step.program.ops:
        if op.kind == "all-reduce":  # Only pmap and shard_map write their own.
            merged[len(op.attribute("replica_groups").split(","))] += int(step.bytes_of(op))
    return collectives + [
        Collective("all-reduce", size, n, step.steps) for n, size in merged.items()
    ]


def _on_vector_unit(step: Step, kernel: Kernel, chip: Chip) -> float:
    """The seconds of a kernel's element-wise arithmetic. Random bits have by far the most."""
    counts = Counter[tuple[int, ...]]()
    for op in kernel.fused:
        counts[op.shape] += INSTRUCTIONS.get(op.kind, 1)
    sample = {op.shape: op for op in kernel.fused if op.kind not in ("broadcast", "iota")}
    work = sum(counts[shape] * math.prod(step.shape_of(op)) for shape, op in sample.items())
    return (
        0.0
        if kernel.overwrites
        else work / (LANES * SUBLANES * chip.vector_alus * chip.cores * chip.clock_hz)
    )


def _bytes_written(step: Step, kernel: Kernel) -> float:
    piece = {"dynamic-update-slice": 1, "scatter": -1}.get(kernel.op.kind)
    if kernel.overwrites and piece:
        return step.bytes_of(kernel.op.operands[piece])
    return step.bytes_of(kernel.op)


def _product(step: Step, op: Op, chip: Chip) -> tuple[float, float]:
    """One replica's FLOPs for a matrix product or a convolution, and their time."""
    arrays = zip((op, *op.operands), step.sharding.while_running(op), strict=True)
    result, left, right = (step.shape_of(array, split) for array, split in arrays)
    if 0 in (*result, *left):
        return 0.0, 0.0
    if op.kind == "dot":
        count = math.prod(left[axis] for axis in op.numbers("lhs_batch_dims"))
        depth: float = math.prod(left[axis] for axis in op.numbers("lhs_contracting_dims"))
        rows = math.prod(left) / (count * depth)
    else:
        count = math.prod(op.numbers("feature_group_count") + op.numbers("batch_group_count"))
        image, kernel, output = (
            dict(zip(letters, shape, strict=True))
            for letters, shape in zip(convolution_axes(op), (left, right, result), strict=True)
        )
        count = min(count, output["f"])
        depth = kernel["i"] * _taps(op, image, kernel, output)
        rows = math.prod(result) / output["f"]
    columns = math.prod(result) / (count * rows)
    flops = 2 * count * rows * depth * columns

    if op.kind == "convolution" and count > 1 and columns < SUBLANES:
        return flops, flops / (DEPTHWISE_FLOPS_A_CYCLE * chip.clock_hz * chip.cores)
    side = chip.matrix_side
    # One operand is held in the matrix unit, block by block, and the other streams past it.
    face = min(
        round_up(held, side) * round_up(streamed, SUBLANES)
        for held, streamed in ((rows, columns), (columns, rows))
    )
    passes = PASSES.get(op.attribute("operand_precision").partition(",")[0], 1)
    padded_flops = 2 * count * face * round_up(depth, side) * passes
    return flops, padded_flops / (OF_PEAK * chip.peak_flops)


def _taps(op: Op, image: dict[str, int], kernel: dict[str, int], output: dict[str, int]) -> float:
    """How many of a window's places hold data, on average: padding and dilation are skipped."""
    window = dict(re.findall(r"(\w+)=(\S+)", op.attribute("window")))

    def setting(name: str, axis: str, default: int) -> int:
        return int(window[name].split("x")[int(axis)].split("_")[0]) if name in window else default

    taps = 1.0
    for axis in filter(str.isdigit, output):
        steps = (setting(name, axis, 1) for name in ("stride", "lhs_dilate", "rhs_dilate"))
        sizes = (image[axis], kernel[axis], output[axis])
        taps *= _taps_along(*sizes, setting("pad", axis, 0), *steps)
    return taps


@functools.lru_cache(maxsize=1024)
def _taps_along(
    length: int, window: int, outputs: int, padding: int, stride: int, spread: int, reach: int
) -> float:
    places = np.add.outer(np.arange(outputs) * stride - padding, np.arange(window) * reach)
    holds_data = (places >= 0) & (places < length * spread) & (places % spread == 0)
    return float(holds_data.sum() / outputs)
