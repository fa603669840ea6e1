"""Plumbing for the Keras-on-TPU lessons. The names in `__all__` are the public interface.

Each name is imported on first use, because `setup` has to run before TensorFlow is loaded.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_MODULE_OF = {
    "setup": "_setup",
    "SetupError": "_errors",
    "ParameterError": "_errors",
    "DataError": "_errors",
    "CheckpointError": "_errors",
    "ProcessError": "_errors",
    "configure": "_settings",
    "connect": "_devices",
    "cpu_strategy": "_devices",
    "plan_training": "_plan",
    "load_data": "_data",
    "load_images": "_image_sets",
    "build_model": "_models",
    "build_backbone": "_models",
    "training_batches": "_pipelines",
    "evaluation_batches": "_pipelines",
    "train": "_training",
    "FusedAdam": "_training",
    "predict": "_evaluation",
    "score": "_evaluation",
    "largest_difference": "_evaluation",
    "Checkpoints": "_checkpoints",
    "start_processes": "_processes",
    "time_call": "_timing",
    "EpochTimer": "_timing",
    "save_results": "_results",
    "compare_results": "_results",
    "preflight": "tpu_check.check",
    "plots": "plots",
    "exercises": "exercises",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'nbhelpers' has no attribute {name!r}")
    module = importlib.import_module(f"nbhelpers.{_MODULE_OF[name]}")
    return module if name == _MODULE_OF[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
