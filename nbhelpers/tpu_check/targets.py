"""The TPUs that a step can be compiled for."""

from dataclasses import dataclass, field, replace
from typing import Any

GIB = 2**30


@dataclass(frozen=True)
class Target:
    """Figures are for one replica: a core on v2 and v3, a whole chip from v4 on."""

    replicas: int
    accelerator_type: str
    topology: str
    hbm_gib: float  # What the compiler lets a program use, as its out-of-memory errors report.
    clock_hz: float
    peak_flops: float  # In bfloat16.
    hbm_bytes_per_second: float
    topology_options: dict[str, Any] = field(default_factory=dict)

    @property
    def hbm_limit_bytes(self) -> int:
        return int(self.hbm_gib * GIB)


_V5E = Target(8, "v5litepod-8", "v5e:2x4", 15.75, 1.5e9, 197e12, 0.81e12)
_V6E = Target(8, "v6e-8", "v6e:2x4", 31.25, 1.75e9, 920e12, 1.6e12)
_ONE_CHIP = {"chips_per_host_bounds": (1, 1, 1)}
_PAIRED_CORES = {"chip_config_name": "megacore"}  # A v4 chip's two cores act as one replica.

TARGETS = {
    "v2-8": Target(8, "v2-8", "v2:2x2", 7.48, 0.7e9, 22.5e12, 0.35e12),
    "v3-8": Target(8, "v3-8", "v3:2x2", 15.48, 0.94e9, 70e12, 0.45e12),
    "v4-8": Target(4, "v4-8", "v4:2x2x1", 30.75, 1.05e9, 275e12, 1.2e12, _PAIRED_CORES),
    "v5e-1": replace(
        _V5E,
        replicas=1,
        accelerator_type="v5litepod-1",
        topology="v5e:1x1",
        topology_options=_ONE_CHIP,
    ),
    "v5e-8": _V5E,
    "v6e-1": replace(
        _V6E, replicas=1, accelerator_type="v6e-1", topology="v6e:1x1", topology_options=_ONE_CHIP
    ),
    "v6e-8": _V6E,
}
