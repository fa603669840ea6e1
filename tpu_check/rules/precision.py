"""Layers that compute, and weights that are trained, in too few digits."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tpu_check.rules.finding import Finding, error, warning

KEEP_FLOAT32 = (
    'Use "mixed_bfloat16", which keeps float32 weights, or freeze them and train adapters.'
)


def float16_faults(layers: list[Any]) -> Iterator[Finding]:
    if in_float16 := [each for each in layers if each.compute_dtype == "float16"]:
        named = min(in_float16, key=lambda each: (isinstance(each, keras.Model), not each.weights))
        message = "It computes in float16, which a TPU has to emulate, and which can overflow."
        yield warning(
            "precision", message, 'Use "mixed_bfloat16", which needs no loss scaling.', named.name
        )


def bfloat16_faults(trained: list[Any], optimizer: Any) -> Iterator[Finding]:
    sizes = [(each.dtype, math.prod(each.shape)) for each in trained]
    if not (rounded := sum(size for dtype, size in sizes if dtype == "bfloat16")):
        return
    name, moved = type(optimizer).__name__, _distance_moved(optimizer, "bfloat16")
    harm, is_fatal = "small updates are rounded away", False
    if math.isnan(moved):
        harm, is_fatal = f"{name} turns those into NaN", True
    elif not moved and _distance_moved(optimizer, "float32"):
        harm = f"{name} moves those by exactly zero"
        is_fatal = 2 * rounded > sum(size for _, size in sizes)
    message = f"{rounded:,} trained weights are stored in bfloat16, and {harm}."
    yield (error if is_fatal else warning)("precision", message, KEEP_FLOAT32)


def _distance_moved(optimizer: Any, dtype: str) -> float:
    """By one update from a copy of the optimizer, at a rate too large to be rounded away."""
    plain = {"learning_rate": 0.5, "weight_decay": 0.0, "gradient_accumulation_steps": None}
    config = optimizer.get_config()
    copy = type(optimizer).from_config(config | {key: plain[key] for key in plain.keys() & config})
    start = np.full((2, 2), 2.0**-10)
    weight = keras.Variable(start, dtype=dtype)
    copy.apply([keras.ops.full(start.shape, 0.25, dtype)], [weight])
    return float(np.abs(weight.numpy().astype(float) - start).max())
