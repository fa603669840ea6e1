"""Checks on values and sizes, for every part of the package. They import nothing but errors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nbhelpers._errors import ParameterError, suggestion


class Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]
    choices: tuple[str, ...] = ()


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices, choices)


def optional(rule: Rule) -> Rule:
    return Rule(f"{rule.wanted}, or None", lambda v: v is None or rule.accepts(v), rule.choices)


COUNT = Rule("a whole number, 1 or more", lambda v: type(v) is int and v > 0)
TEXT = Rule("text that is not empty", lambda v: isinstance(v, str) and bool(v.strip()))
RATE = Rule("a number above 0", lambda v: type(v) in (int, float) and 0 < v < math.inf)
FRACTION = Rule("a number above 0, at most 1", lambda v: RATE.accepts(v) and v <= 1)
SEED = Rule("a whole number from 0 to 2**31 - 1", lambda v: type(v) is int and 0 <= v < 2**31)
REPLICAS = Rule("a whole number from 1 to 64", lambda v: COUNT.accepts(v) and v <= 64)
IMAGE_SIZE = Rule("from 8 to 1024", lambda v: COUNT.accepts(v) and 8 <= v <= 1024)
DEVICE = one_of("auto", "tpu", "gpu", "cpu")
BACKEND = one_of("auto", "tensorflow", "jax")


def require(name: str, value: Any, rule: Rule) -> None:
    if not rule.accepts(value):
        raise ParameterError(
            f"{name} must be {rule.wanted}, not {value!r}.{suggestion(value, rule.choices)}"
        )


def nearest_batches(batch_size: int, replicas: int) -> str:
    """The sizes on either side of `batch_size` that divide over the replicas, as text."""
    below = batch_size // replicas * replicas
    return f"{below} or {below + replicas}" if below else str(replicas)


def check_batch_divides(batch_size: int, replicas: int) -> None:
    if batch_size % replicas:
        raise ParameterError(
            f"batch_size={batch_size} does not divide over {replicas} replicas. "
            f"Use {nearest_batches(batch_size, replicas)}."
        )


def check_batch_fits(batch_size: int, examples: int) -> None:
    if batch_size < 1:
        require("batch_size", batch_size, COUNT)
    if batch_size > examples:
        raise ParameterError(
            f"batch_size={batch_size} is larger than the {examples:,} training examples. "
            "Use a smaller batch or more data."
        )
