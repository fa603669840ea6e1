"""The TPU slices that a step can be checked for, by Google's names.

Replicas and memory were read from the compiler. The peaks, bandwidths and link speeds are Google's,
from its Cloud pages, JAX's source and "How to Scale Your Model", and the clock rates follow from
the peaks. The clock rates of v6e and TPU7x, the link speed of TPU7x, and the width of the vector
unit on v4 and after v5p are assumptions.
"""

import difflib
import math
import re
from dataclasses import dataclass
from typing import Any

from tpu_check.errors import UsageError

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """Figures are for one replica, which is a core where a chip has two that work apart."""

    compiler_name: str
    replicas: int
    hbm_gib: float  # What the compiler lets a program use, as its out-of-memory errors report.
    clock_hz: float
    peak_flops: float  # In bfloat16.
    hbm_bytes_per_second: float
    link_bytes_per_second: float  # One way, between two chips.
    cores: int = 1  # Two where a pair of them acts as one replica.
    matrix_side: int = 128
    vector_alus: int = 4  # For each of the 8 x 128 numbers that a core's vector unit works on.


CHIPS = {
    "v2": Chip("v2", 2, 7.48, 0.7e9, 23e12, 0.358e12, 6e10, vector_alus=2),
    "v3": Chip("v3", 2, 15.48, 0.94e9, 61.5e12, 0.45e12, 1e11, vector_alus=2),
    "v4": Chip("v4", 1, 30.75, 1.05e9, 275e12, 1.2e12, 4.5e10, cores=2, vector_alus=2),
    "v5e": Chip("v5e", 1, 15.75, 1.5e9, 197e12, 0.81e12, 4.5e10),
    "v5p": Chip("v5", 1, 95.74, 1.75e9, 459e12, 2.765e12, 9e10, cores=2),
    "v6e": Chip("v6e", 1, 31.25, 1.75e9, 920e12, 1.6e12, 9e10, matrix_side=256),
    "tpu7x": Chip("tpu7x", 2, 94.75, 2.2e9, 1155e12, 3.7e12, 9e10, matrix_side=256),
}
_FLAT = [(2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_SOLID = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8), (4, 4, 12), (4, 8, 8)]
SHAPES: dict[str, list[Any]] = {
    "v2": [shape for shape in _FLAT if shape not in ((2, 4), (4, 8))],
    "v3": [shape for shape in _FLAT if shape != (2, 4)],
    "v4": _SOLID,
    "v5e": [(1, 1), *_FLAT],
    "v5p": _SOLID,
    "v6e": [(1, 1), *_FLAT],
    "tpu7x": [(1, 1, 1), *_SOLID],
}


@dataclass(frozen=True)
class Target:
    generation: str
    shape: tuple[int, ...]  # Chips along each axis of the slice.

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def replicas(self) -> int:
        return self.chips * self.chip.replicas

    @property
    def name(self) -> str:
        """The number counts cores, of which only v5e and v6e have one to a chip."""
        cores = self.chips if self.generation in ("v5e", "v6e") else 2 * self.chips
        return f"{self.generation}-{cores}"

    @property
    def hbm_limit_bytes(self) -> int:
        return int(self.chip.hbm_gib * GIB)

    @property
    def topology(self) -> dict[str, Any]:
        """The arguments that describe this slice to the compiler."""
        name = f"{self.chip.compiler_name}:{'x'.join(map(str, self.shape))}"
        options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if self.chips == 1 else {}
        if self.chip.cores == 2:
            options["chip_config_name"] = "megacore"
        return {"topology_name": name, **options}

    def is_ring(self, length: int) -> bool:
        """Whether an axis of this many chips has a link from its end back to its start."""
        if len(self.shape) == 3:
            return min(self.shape) >= 4  # Slices made of whole 4 x 4 x 4 cubes.
        return length == (32 if self.generation == "v3" else 16)

    def larger(self) -> list["Target"]:
        shapes = SHAPES[self.generation]
        return [Target(self.generation, shape) for shape in shapes[shapes.index(self.shape) + 1 :]]


TARGETS = {
    target.name: target
    for target in (
        Target(generation, shape) for generation in CHIPS for shape in SHAPES[generation]
    )
}


def find_target(name: Any, argument: str = "tpu") -> Target:
    if not isinstance(name, str):
        raise UsageError(
            f"{argument} must name a slice, such as 'v5e-8', and is {type(name).__name__}. "
            "Arrays go in data=(x, y)."
        )
    wanted = name.strip().lower().replace("v5litepod", "v5e")
    if wanted in TARGETS:
        return TARGETS[wanted]
    generation, _, size = wanted.partition("-")
    if generation not in CHIPS:
        near = difflib.get_close_matches(wanted, TARGETS, n=1)
        suggestion = f" Did you mean {near[0]!r}?" if near else ""
        raise UsageError(
            f"{argument}={name!r} is not a TPU slice.{suggestion} A name is a "
            f"generation ({', '.join(CHIPS)}) and a size, as in v3-8, v5e-1 or v6e-8."
        )
    family = [each for each in TARGETS if TARGETS[each].generation == generation]
    if re.fullmatch(r"\d+", size):
        smaller = [each for each in family if int(each.partition("-")[2]) < int(size)]
        family = smaller[-1:] + family[len(smaller) :][:1]
    raise UsageError(
        f"{argument}={name!r} is not a slice of up to 256 chips. The nearest: {', '.join(family)}."
    )
