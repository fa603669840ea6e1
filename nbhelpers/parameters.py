"""Checks of a notebook's parameters: those that the lessons share, and the types of the others."""

import contextlib
import math
import os
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbhelpers.errors import ParameterError, suggestion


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


RUNTIME: dict[str, Any] = {
    "backend": "auto",
    "device": "auto",
    "tpu_name": "local",
    "replicas": 8,
    "preset": "auto",
    "seed": 0,
    "output_dir": "outputs",
}
ACCURACY = Rule("a number from 0 to 1", lambda v: type(v) in (int, float) and 0 <= v <= 1)
RULES = {
    "backend": BACKEND,
    "device": DEVICE,
    "tpu_name": TEXT,
    "replicas": REPLICAS,
    "preset": one_of("auto", "quick", "full"),
    "seed": SEED,
    "output_dir": TEXT,
    "epochs": optional(COUNT),
    "steps_per_epoch": optional(COUNT),
    "batch_size": optional(COUNT),
    "learning_rate": optional(RATE),
    "steps_per_execution": optional(COUNT),
    "min_accuracy": optional(ACCURACY),
}
RULE_OF_TYPE: dict[Any, Rule] = {
    int: Rule("a whole number", lambda value: type(value) is int),
    float: Rule("a number", lambda value: type(value) in (int, float)),
    bool: Rule("True or False", lambda value: type(value) is bool),
    str: Rule("text", lambda value: isinstance(value, str)),
}


def check_parameters(values: Mapping[str, Any]) -> None:
    """Refuse the first value that breaks its rule. Names without a rule are the notebook's own."""
    for name, value in values.items():
        if name in RULES:
            require(name, plain(value, name in ("learning_rate", "min_accuracy")), RULES[name])


def check_types(values: Mapping[str, Any], annotations: Mapping[str, Any]) -> None:
    """Hold each value to its annotation, if that is a simple type or an `Optional` one."""
    for name in values.keys() & annotations.keys():
        for kind, rule in RULE_OF_TYPE.items():
            may_be_none = annotations[name] == typing.Optional[kind]  # noqa: UP045
            if annotations[name] is kind and values[name] is None:
                raise ParameterError(f"{name} cannot be None. Give {rule.wanted}, or leave it out.")
            if annotations[name] is kind or (may_be_none and values[name] is not None):
                require(name, plain(values[name], kind is float), rule)


def plain(value: Any, is_a_float: bool = False) -> Any:
    if is_a_float and isinstance(value, str):
        with contextlib.suppress(ValueError):  # papermill's YAML takes 1e-3 for text.
            return float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
