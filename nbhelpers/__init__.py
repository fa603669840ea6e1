"""Plumbing for the Keras-on-TPU lessons.

Each name is imported on first use, because set-up has to run before TensorFlow is loaded.
"""

from typing import Any

from nbhelpers.errors import import_part

__version__ = "0.4.0"

_NAMES_IN = {
    # Starting and ending a run
    "settings": "start",
    "preparation": "setup",
    "devices": "connect cpu_strategy",
    "results": "save_results",
    "ownership": "say",
    # Data and models
    "datasets": "load_data check_tfds",
    "presets": "check_preset",
    "models": "build_model",
    "images.sets": "load_images",
    "images.backbones": "build_backbone",
    # Around training
    "checkpoints": "Checkpoints",
    "optimizers": "FusedAdam",
    "processes": "start_processes",
    "measuring": "EpochTimer time_call largest_difference",
    "comparison": "compare_results",
    "preflights": "preflight stored_preflights",
    "plots": "plots",
    "exercises": "exercises",
    "errors": "CheckpointError DataError ParameterError ProcessError SetupError UnavailableError",
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names.split()}
_INSTEAD_OF = {
    "configure": "Call start(lesson, globals()).",
    "plan_training": "Write the numbers in your notebook, as lesson 3's training cell does.",
    "train": "Call fit, or copy the loop of lesson 5 or 15.",
    "training_batches": "Copy lesson 11's replayable_batches, and scale the inputs yourself.",
    "evaluation_batches": "Copy lesson 3's padded_batches, and scale the inputs yourself.",
    "predict": "Scale the inputs as in training, and call model.predict, as lesson 0 does.",
    "score": "Call model.evaluate, with a loss that says from_logits, as lesson 3 does.",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _INSTEAD_OF:
        raise AttributeError(f"nbhelpers.{name} is gone. {_INSTEAD_OF[name]}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'nbhelpers' has no attribute {name!r}")
    module = import_part(_MODULE_OF[name], name)
    return module if name == _MODULE_OF[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
