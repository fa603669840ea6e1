"""A training step that the script jits itself: its program, its placement and its batches."""

import collections
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tpu_check.data.reader import Data
from tpu_check.estimate.kernels import PRODUCTS
from tpu_check.estimate.program import Program
from tpu_check.estimate.step import Step, lay_out
from tpu_check.rehearsal.review import Review
from tpu_check.rules.noise import fixed_noise
from tpu_check.trace.layouts import Axes
from tpu_check.trace.lowered import Lowered, Traced
from tpu_check.trace.on_jax import hlo_for_a_tpu

CALLS_WITH_ONE_SEED = 3  # The first call may be a warm-up, whose results are thrown away.
SPLIT_THE_BATCH = (
    "Put the state on a mesh of all the devices, and split each batch over it, with "
    'jax.device_put(batch, NamedSharding(mesh, PartitionSpec("batch"))).'
)


class JittedStep:
    """The function, for arguments of one set of shapes. What it does not return is its batch."""

    def __init__(self, review: Review, traced: "jax.stages.Traced", is_pmap: bool) -> None:
        self._is_pmap = is_pmap  # Its batch has one more axis, for the devices.
        self._review, self._traced, self._data, self._steps = review, traced, Data(has_last=True), 1
        self._arguments = jax.tree.leaves(traced.args_info)
        self._shardings = jax.tree.leaves(traced.lower().compile().input_shardings)
        returned = collections.Counter(
            (each.shape, each.dtype) for each in jax.tree.leaves(traced.out_info)
        )
        with_axes = [number for number, each in enumerate(self._arguments) if each.shape]
        self._batch: dict[int, int] = {}  # From an argument's number to its place among the arrays.
        self._seeds: list[list[bytes | None]] = []  # By call, and by argument.
        self._program: Program | None = None
        for place, number in enumerate(with_axes):
            kind = self._arguments[number].shape, (dtype := self._arguments[number].dtype)
            is_ids = jax.numpy.issubdtype(dtype, np.signedinteger)
            is_key = dtype == "uint32" or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
            if returned[kind] and not is_ids:
                returned[kind] -= 1
            elif not is_key or kind[0][-1] > 2:
                self._batch[number] = place
        self._size = self._used = 0
        self._examined = review.examine_own(0, self._laid_out)
        self._examined.report.batch_size = self._size
        if self._used:
            review.check_devices(self._used, [self._size], SPLIT_THE_BATCH)

    def _laid_out(self) -> tuple[Lowered, Step]:
        mesh: dict[str, int] = {}
        shapes = [each.shape for each in self._arguments]
        axes = [_axes(*each, mesh) for each in zip(self._shardings, shapes, strict=True)]
        traced = Traced(
            hlo_for_a_tpu(self._traced),
            list(self._batch),
            mesh,
            [],
            [each for number, each in enumerate(axes) if number not in self._batch],
            batch_splits=[axes[number] for number in self._batch],
            in_place=any(each.donated for each in self._arguments),
        )
        step = lay_out(traced)
        self._program = step.program
        backward = [op.times for op in step.program.ops if op.is_backward and op.kind in PRODUCTS]
        if backward and self._batch:
            # A model's last layer is outside any loop of its own, so it runs once in each step.
            self._steps, shape = max(int(min(backward)), 1), shapes[next(iter(self._batch))]
            is_stack = len(shape) > 1 and self._steps == shape[0] > 1
            self._size = math.prod(shape[:2]) if self._is_pmap else shape[is_stack]
            self._used = math.prod(mesh[name] for name in set(jax.tree.leaves(axes)))
        return Lowered(self._review.marks, traced, None), replace(step, steps=self._steps)

    def watch_seeds(self, arguments: list[Any]) -> None:
        """Report the draws from a key that none of the first few calls has changed."""
        if len(self._seeds) >= CALLS_WITH_ONE_SEED or not self._program:
            return
        arrays = arguments if len(arguments) == len(self._program.parameters) else []
        self._seeds.append(list(map(_seed_in, arrays)))
        if arrays and len(self._seeds) == CALLS_WITH_ONE_SEED:
            by_argument = zip(self._program.parameters, *self._seeds, strict=True)
            constant = {op for op, *seeds in by_argument if seeds[0] and len(set(seeds)) == 1}
            self._review.adopt(fixed_noise(self._program, self._review.marks, constant))

    def see(self, arrays: list[Any]) -> bool:
        """Check and count one call, and say whether its batch is finite."""
        batch = [np.array(arrays[place]) for place in self._batch.values()]
        is_finite = not batch or self._data.note_own(batch)
        self._review.record_own(self._examined, self._data, 1, self._steps)
        return is_finite

    def zeros(self) -> Any:
        """Results for a call that is not run. The large ones take no memory."""

        def zeros_like(result: Any) -> Any:
            if math.prod(result.shape) < 2**16:
                return jax.numpy.zeros(result.shape, result.dtype)
            return np.broadcast_to(np.zeros((), result.dtype), result.shape)

        return jax.tree.map(zeros_like, self._traced.out_info)


def _seed_in(argument: Any) -> bytes | None:
    if not hasattr(argument, "dtype"):
        return None
    if jax.dtypes.issubdtype(argument.dtype, jax.dtypes.prng_key):
        argument = jax.random.key_data(argument)
    is_seed = argument.dtype == "uint32" and argument.shape[-1:] == (2,)
    return np.asarray(argument).tobytes() if is_seed else None


def _axes(sharding: Any, shape: tuple[int, ...], mesh: dict[str, int]) -> Axes:
    """How an array is split. The axes that this names are added to `mesh`."""
    if isinstance(sharding, jax.sharding.NamedSharding):
        mesh |= sharding.mesh.shape
        return list(sharding.spec)
    pieces = [size // part for size, part in zip(shape, sharding.shard_shape(shape), strict=True)]
    mesh |= {f"{count} ways": count for count in pieces}
    return [f"{count} ways" if count > 1 else None for count in pieces]
