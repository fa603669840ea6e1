"""From a step's estimated time to the range of hours that a run should be given."""

from typing import Any

import keras

# Of the estimate. On the runs that these were chosen on, the real step nearly always lay between.
QUICKEST, SLOWEST = 0.85, 1.4
# A call from Python, and each array of the state that it hands over. Both are from logs of
# TensorFlow's `fit`, with and without many steps in a call. A call on JAX is usually cheaper.
CALL_SECONDS, ARRAY_SECONDS = 0.015, 8e-5


def steps_in_a_call(model: Any) -> int:
    """Before Keras 3.16, `steps_per_execution` on JAX is a Python loop that calls for each step."""
    version = tuple(map(int, keras.version().split(".")[:2]))
    if keras.backend.backend() == "jax" and version < (3, 16):
        return 1
    return getattr(model, "steps_per_execution", 1)


def hours_range(
    steps: float, step_seconds: float, calls: float, arrays: int
) -> tuple[float, float]:
    """Neither end counts compiling, validation or a wait for input."""
    calling = calls * (CALL_SECONDS + arrays * ARRAY_SECONDS)
    computing = steps * step_seconds
    return QUICKEST * computing / 3600, (SLOWEST * computing + calling) / 3600
