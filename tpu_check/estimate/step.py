"""A traced step, laid out on a mesh: all that memory and speed are worked out from."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpu_check.estimate.kernels import Kernel, item_bytes, plan_kernels
from tpu_check.estimate.program import Op, Program, read_program
from tpu_check.estimate.sharding import ROWS, Sharding, Split, convolution_axes, local_shape
from tpu_check.trace.layouts import AXES, Axes, longest_axis
from tpu_check.trace.lowered import Traced

LANES, SUBLANES = 128, 8  # The sides of a tile.


@dataclass(frozen=True)
class Step:
    program: Program
    batch: list[Op]
    state: list[Op]
    kernels: list[Kernel]
    sharding: Sharding
    mesh: Mapping[str, float]
    tile_axes: Mapping[tuple[int, ...], tuple[int, ...]]  # For the shapes that have no choice.
    steps: int = 1  # Of training, in a program that loops over several batches.

    def shape_of(self, op: Op, split: Split | None = None) -> tuple[int, ...]:
        return local_shape(op.shape, self.sharding.of(op) if split is None else split, self.mesh)

    def bytes_of(self, op: Op, split: Split | None = None) -> float:
        """What one replica stores, padding included."""
        return tiled_size(self.shape_of(op, split), self.tile_axes.get(op.shape)) * item_bytes(
            op.dtype
        )

    def replicas_along(self, axes: tuple[str, ...]) -> int:
        return round(math.prod(self.mesh[name] for name in axes))

    @property
    def batch_size(self) -> int:
        shares = math.prod(self.mesh[name] for name in self._batch_axes)
        return round(self.shape_of(self.batch[0])[0] * shares)

    @property
    def _batch_axes(self) -> tuple[str, ...]:
        return self.sharding.of(self.batch[0])[0][1:]

    def with_fewer_rows(self, divisor: float) -> "Step":
        return replace(self, mesh={**self.mesh, ROWS: self.mesh[ROWS] * divisor})

    def on_replicas(self, replicas: int, batch_size: int) -> "Step":
        """For a step whose batch is split over every replica. The batch is rounded up to divide."""
        *others, last = self._batch_axes
        mesh = {**self.mesh, **dict.fromkeys(others, 1), last: replicas}
        mesh[ROWS] = self.batch[0].shape[0] / round_up(batch_size, replicas)
        return replace(self, mesh=mesh)

    def fully_sharded(self, replicas: int) -> "Step":
        """The same step under `layout="fsdp"`."""
        axes = [longest_axis(op.shape, replicas) for op in self.state]
        sharding = _sharding(
            self.program, self.batch, [[list(AXES)]] * len(self.batch), self.state, axes
        )
        return replace(self, sharding=sharding).on_replicas(replicas, self.batch_size)


def lay_out(traced: Traced) -> Step:
    arguments = None if traced.state_axes is None else len(traced.batch) + len(traced.state_axes)
    program = read_program(traced.hlo, arguments)
    batch = [program.parameters[number] for number in traced.batch]
    state = [op for op in program.parameters if op not in batch]
    axes = traced.state_axes or [[]] * len(state)
    splits = traced.batch_splits or [[traced.batch_axes]] * len(batch)
    sharding = _sharding(program, batch, splits, state, axes)
    # One replica's step stands for a slice's whose batch is as many times as large.
    rows = 1 if traced.whole_slice else 1 / math.prod(traced.mesh.values())
    mesh = {**traced.mesh, ROWS: rows}
    kernels = plan_kernels(program, state if traced.in_place else [])
    return Step(program, batch, state, kernels, sharding, mesh, _tile_axes(program))


def _tile_axes(program: Program) -> dict[tuple[int, ...], tuple[int, ...]]:
    """A convolution needs the tiles of its arrays to lie along the batch and the channels."""
    axes = {}
    for op in program.ops:
        if op.kind == "convolution":
            for array, letters in zip((*op.operands, op), convolution_axes(op), strict=True):
                axes[array.shape] = tuple(n for n, each in enumerate(letters) if each.isalpha())
    return axes


def _sharding(
    program: Program, batch: list[Op], splits: list[Axes], state: list[Op], axes: list[Axes]
) -> Sharding:
    def named(axis: str | list[str] | None) -> tuple[str, ...]:
        return (axis,) if isinstance(axis, str) else tuple(axis or ())

    arrays = zip((*batch, *state), (*splits, *axes), strict=True)
    given: dict[Op, Split] = {op: list(map(named, each)) for op, each in arrays}
    for split in (given[op] for op in batch if any(given[op])):
        rows = next(axis for axis, names in enumerate(split) if names)
        split[rows] = (ROWS, *split[rows])
    return Sharding(program, given)


def round_up(size: float, unit: int) -> int:
    return math.ceil(size / unit) * unit


@functools.lru_cache(maxsize=4096)
def tiled_size(shape: tuple[int, ...], axes: tuple[int, ...] | None = None) -> int:
    """The numbers stored for an array, whose tiles lie along `axes`, or where they waste least."""
    if len(shape) < 2 or 0 in shape:
        return round_up(math.prod(shape), LANES)

    def padded(across: int, down: int) -> int:
        tile_rows = min(SUBLANES, 1 << (down - 1).bit_length())  # A short axis gets a flat tile.
        rest = math.prod(shape) // (across * down)
        return rest * round_up(across, LANES) * round_up(down, tile_rows)

    sides = [shape[axis] for axis in axes] if axes else shape
    return min(itertools.starmap(padded, itertools.permutations(sides, 2)))
