"""The check for the exercise on a TPU's rounding."""

import jax
import numpy as np

from nbhelpers.exercises.marking import Answer, Trial, Trials
from tpu_check.rounding import tpu_rounding


def look_up(answer: Answer) -> Trials:
    # Several items and several currencies, since a product with a vector is not rounded.
    prices = np.array([[19.99, 17.25], [1234.5, 1065], [257, 221.5]], "float32")
    before = jax.config.jax_default_matmul_precision
    for ids in (np.array([1, 2]), np.array([0, 0])):
        with tpu_rounding():
            found = jax.jit(answer)(prices, ids)
        after = jax.config.jax_default_matmul_precision
        jax.config.update("jax_default_matmul_precision", before)
        hint = "the product rounds the prices. Ask it for more precision, or do without it."
        yield Trial(f"items {ids.tolist()}", found, prices[ids], hint)
        hint = "that setting slows every product in the program. Change this one alone."
        yield Trial("  other products are as they were", after == before, True, hint)
