"""The values that each lesson parameter accepts."""

from collections.abc import Mapping
from typing import Any

from nbhelpers import _checks
from nbhelpers._checks import COUNT, FRACTION, RATE, TEXT, Rule, one_of, optional, require


def _are_names(value: Any) -> bool:
    return all(map(TEXT.accepts, value if isinstance(value, list) and value else [value]))


# A form's text field cannot hold None, so for these an empty one stands for it.
OPTIONAL_TEXT = (
    *("model", "compare_with", "checkpoint_dir", "data", "id_feature", "labels", "id_column"),
    *(
        "label_column",
        "splits",
        "preflight_tpu",
        "photo",
        "text_file",
        "pairs_file",
        "group_column",
        "model_file",
    ),
)
# Added after readers' notebooks began to pass `globals()`, where these may be anything.
ONLY_BY_NAME = (
    *("backend", "labels", "id_column", "label_column", "splits", "patience", "balance_classes"),
    *("photo", "model_preset", "text_file", "preflight_method", "submission", "pairs_file"),
    *("input_column", "target_columns", "task", "group_column", "folds", "model_file"),
    "min_accuracy",
)
RULES = {
    "backend": _checks.BACKEND,
    "device": _checks.DEVICE,
    "tpu_name": TEXT,
    "replicas": _checks.REPLICAS,
    "preset": one_of("auto", "quick", "full"),
    "seed": _checks.SEED,
    "output_dir": TEXT,
    "epochs": optional(COUNT),
    "steps_per_epoch": optional(COUNT),
    "batch_size": optional(COUNT),
    "learning_rate": optional(RATE),
    "steps_per_execution": optional(COUNT),
    "target_accuracy": optional(FRACTION),
    "min_accuracy": optional(
        Rule("a number from 0 to 1", lambda v: type(v) in (int, float) and 0 <= v <= 1)
    ),
    "image_size": optional(_checks.IMAGE_SIZE),
    "image_feature": TEXT,
    "label_feature": TEXT,
    "backbone_weights": TEXT,
    "model_preset": TEXT,
    "preflight_method": one_of("auto", "estimate", "compile"),
    "submission": one_of("auto", "labels", "probabilities"),
    "input_column": TEXT,
    "target_columns": Rule("names, as text or a list", _are_names),
    "task": one_of("class", "labels", "number"),
    "folds": Rule("a whole number, 2 or more", lambda v: COUNT.accepts(v) and v > 1),
    "patience": optional(COUNT),
    "balance_classes": Rule("True or False", lambda value: isinstance(value, bool)),
    **dict.fromkeys(OPTIONAL_TEXT, optional(TEXT)),
    "splits": optional(Rule("text or a mapping", lambda v: TEXT.accepts(v) or isinstance(v, dict))),
}


def check_parameters(values: Mapping[str, Any]) -> None:
    """Refuse the first value that breaks its rule. Names without a rule are the reader's own."""
    for name, value in values.items():
        if name in RULES:
            require(name, value, RULES[name])
