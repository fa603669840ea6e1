"""Comparing two models' weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def largest_difference(first: Sequence[Any], second: Sequence[Any]) -> float:
    """The largest gap between two lists of arrays, such as two models' `get_weights()`."""
    gaps = [np.max(np.abs(np.subtract(a, b))) for a, b in zip(first, second, strict=True)]
    return float(np.max(gaps))
