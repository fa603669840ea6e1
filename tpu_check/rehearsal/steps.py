"""Watches the script's own compiled functions: which of them train, and how often they compile."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpu_check.rehearsal.stage import Stage

USUAL_TRACES = 3  # The first call, the next with its results as inputs, and a short last batch.
FEW_SHAPES = 6  # As length buckets give.
OWN_LOOP = (
    "A training loop of the script's own gets no estimate of memory or time, and its data is not "
    "read through. Give its step to preflight."
)
PAD_THEM = "Pad every batch to one shape, or to one of a few lengths."


def report_compiles(stage: Stage, what: str, compiles: int, calls: int, fix: str) -> None:
    is_endless = compiles > FEW_SHAPES or 2 * compiles > calls
    message = (
        f"{what} compiles {compiles:,} times in {calls:,} calls. On a TPU each compile can take "
        "from seconds to minutes."
    )
    stage.find("recompiles", message, fix, "error" if is_endless else "warning", about=what)


@dataclass
class Compiled:
    """One function under `jax.jit` or `tf.function`."""

    stage: Stage
    name: str
    traces: Callable[[], int]
    calls: int = 0
    trains: bool = False
    has_diverged: bool = False

    def run(self, call: Callable[[], Any], losses_in: Callable[[Any], list[float]]) -> Any:
        stage, updates = self.stage, self.stage.updates_seen
        with stage.busy():
            result = call()
        self.calls += 1
        self.trains = self.trains or stage.updates_seen > updates
        if self.traces() > USUAL_TRACES:
            fix = f"{PAD_THEM} Pass numbers that change as arrays or tensors."
            report_compiles(stage, self.name, self.traces(), self.calls, fix)
        if not self.trains:
            return result
        stage.count_step()
        stage.note(OWN_LOOP)
        if not self.has_diverged and not all(map(math.isfinite, losses_in(result))):
            self.has_diverged = True
            message = f"{self.name} returned a NaN or an infinity, first in its call {self.calls}."
            fix = (
                'To find the op, set jax.config.update("jax_debug_nans", True), or on TensorFlow '
                "call tf.debugging.enable_check_numerics()."
            )
            stage.find("not_finite", message, fix)
        return result
