"""A step's time, from the compiled program and the hardware's published figures."""

import math
from collections.abc import Iterable
from typing import Any

from tpu_check.compiling.hlo import Analysis, Collective
from tpu_check.report import Report
from tpu_check.targets import Target

HOP_SECONDS = 1e-6  # From one chip to its neighbour, however little is sent.


def collective_seconds(collective: Collective, target: Target) -> float:
    """By the ring algorithm, on as many axes of the slice as the group of chips spans."""
    members = collective.members or target.replicas
    chips = max(members // target.chip.replicas, 1)
    if members == 1 or target.chips == 1:
        return 0.0
    spanned: list[int] = []
    for length in sorted(target.shape, reverse=True):
        if chips > 1 and length > 1:
            spanned.append(min(length, chips))
            chips = math.ceil(chips / length)
    # A ring sends both ways round. A line has its ends, and so only one way's worth.
    ways = sum(2 if target.is_ring(length) else 1 for length in spanned) or 1
    hops = sum(length // 2 if target.is_ring(length) else length - 1 for length in spanned)
    whole = collective.bytes * (members - 1) / members / (ways * target.chip.link_bytes_per_second)
    gather = max(whole, hops * HOP_SECONDS)
    match collective.kind:
        case "all-reduce":  # A reduce-scatter, and then an all-gather.
            return 2 * gather
        case "all-to-all":  # Each replica's bytes go a quarter of the way round, on average.
            return max(whole * max(spanned, default=1) / 4, hops * HOP_SECONDS)
        case "collective-permute":
            return max(collective.bytes / target.chip.link_bytes_per_second, HOP_SECONDS)
    return gather


def _total(collectives: Iterable[Collective], target: Target) -> float:
    return sum(each.times * collective_seconds(each, target) for each in collectives)


def add_estimate(
    report: Report, target: Target, analysis: Analysis, answer: dict[str, Any]
) -> None:
    chip = target.chip
    report.flops = flops = max(answer["flops"], 0) + analysis.repeated_flops
    at_peak = flops / chip.peak_flops
    computing = max(analysis.seconds, at_peak)

    hidden = _total((each for each in analysis.collectives if each.overlaps), target)
    waited = _total((each for each in analysis.collectives if not each.overlaps), target)
    report.communication_seconds = hidden + waited
    if computing:
        report.estimated_step_seconds = seconds = max(computing, hidden) + waited
        report.peak_fraction = at_peak / seconds
    report.ridge_flops_per_byte = chip.peak_flops / chip.hbm_bytes_per_second
    if not analysis.has_loops and answer["bytes_accessed"] > 0:  # A loop's bytes count only once.
        report.flops_per_byte = flops / answer["bytes_accessed"]
        report.bound = (
            "compute" if report.flops_per_byte > report.ridge_flops_per_byte else "memory"
        )
