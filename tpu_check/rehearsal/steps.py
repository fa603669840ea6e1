"""Watches the script's own compiled functions: which of them train, and how often they compile."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.compiles import PAD_THEM, USUAL_COMPILES, too_many_compiles
from tpu_check.rules.finding import error

FIND_THE_OP = (
    'To find the op, set jax.config.update("jax_debug_nans", True), or on TensorFlow call '
    "tf.debugging.enable_check_numerics()."
)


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
        stage, updates, records = self.stage, self.stage.updates_seen, self.stage.records
        with stage.busy():
            result = call()
        self.calls += 1
        if self.traces() > USUAL_COMPILES:
            fix = f"{PAD_THEM} Pass numbers that change as arrays or tensors."
            stage.find(too_many_compiles(self.name, self.traces(), self.calls, fix))
        if stage.updates_seen == updates and stage.records == records and not self.trains:
            return result
        if stage.records == records and not self.trains:
            stage.cannot_examine("neither in a strategy's run nor with Keras on JAX")
        self.trains = True
        stage.count_step()
        if stage.review:
            stage.review.check_own_optimizers()
        if not self.has_diverged and not all(map(math.isfinite, losses_in(result))):
            self.has_diverged = True
            message = f"{self.name} returned a NaN or an infinity, first in its call {self.calls}."
            stage.find(error("not_finite", message, FIND_THE_OP))
        return result
