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
SEED = Rule("a whole number from 0 to 2**31 - 1", lambda v: type(v) is int and 0 <= v < 2**31)
REPLICAS = Rule("a whole number from 1 to 64", lambda v: COUNT.accepts(v) and v <= 64)
DEVICE = one_of("auto", "tpu", "gpu", "cpu")
BACKEND = one_of("auto", "tensorflow", "jax")


def require(name: str, value: Any, rule: Rule) -> None:
    if not rule.accepts(value):
        raise ParameterError(
            f"{name} must be {rule.wanted}, not {value!r}.{suggestion(value, rule.choices)}"
        )
