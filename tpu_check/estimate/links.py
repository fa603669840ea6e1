"""The time that chips take to exchange an array, from the links' published speeds."""

import math
from typing import NamedTuple

from tpu_check.targets import Target

HOP_SECONDS = 1e-6  # From one chip to its neighbour, however little is sent.


class Collective(NamedTuple):
    kind: str
    bytes: int  # Of the whole array that is gathered or reduced.
    members: int  # Replicas in each group.
    times: float = 1
    overlaps: bool = False  # Whether the program computes something else meanwhile.


def collective_seconds(collective: Collective, target: Target) -> float:
    """By the ring algorithm, on as many axes of the slice as the group of chips spans."""
    members = collective.members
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
    # An all-reduce is a reduce-scatter, and then an all-gather.
    return 2 * gather if collective.kind == "all-reduce" else gather
