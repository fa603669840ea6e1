"""Plumbing for the Keras-on-TPU lessons. The names in `__all__` are the public interface.

Each name is imported on first use, because `setup` has to run before TensorFlow is loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For editors and type checkers. A test keeps this equal to the table below.
    from nbhelpers import exercises as exercises
    from nbhelpers import plots as plots
    from nbhelpers._errors import CheckpointError as CheckpointError
    from nbhelpers._errors import DataError as DataError
    from nbhelpers._errors import ParameterError as ParameterError
    from nbhelpers._errors import ProcessError as ProcessError
    from nbhelpers._errors import SetupError as SetupError
    from nbhelpers._errors import UnavailableError as UnavailableError
    from nbhelpers._preflight import preflight as preflight
    from nbhelpers._preflight import stored_preflights as stored_preflights
    from nbhelpers.backends.devices import connect as connect
    from nbhelpers.backends.devices import cpu_strategy as cpu_strategy
    from nbhelpers.data.batches import evaluation_batches as evaluation_batches
    from nbhelpers.data.batches import training_batches as training_batches
    from nbhelpers.data.datasets import load_data as load_data
    from nbhelpers.images.sets import load_images as load_images
    from nbhelpers.lesson.comparison import compare_results as compare_results
    from nbhelpers.lesson.results import save_results as save_results
    from nbhelpers.lesson.settings import configure as configure
    from nbhelpers.lesson.timing import EpochTimer as EpochTimer
    from nbhelpers.lesson.timing import time_call as time_call
    from nbhelpers.runtime.network import check_preset as check_preset
    from nbhelpers.runtime.processes import start_processes as start_processes
    from nbhelpers.runtime.setup import setup as setup
    from nbhelpers.training.checkpoints import Checkpoints as Checkpoints
    from nbhelpers.training.loop import train as train
    from nbhelpers.training.models import build_backbone as build_backbone
    from nbhelpers.training.models import build_model as build_model
    from nbhelpers.training.optimizer import FusedAdam as FusedAdam
    from nbhelpers.training.plan import plan_training as plan_training
    from nbhelpers.training.prediction import predict as predict
    from nbhelpers.training.scoring import largest_difference as largest_difference
    from nbhelpers.training.scoring import score as score

__version__ = "0.3.0"

_MODULE_OF = {
    "setup": "runtime.setup",
    "SetupError": "_errors",
    "UnavailableError": "_errors",
    "ParameterError": "_errors",
    "DataError": "_errors",
    "CheckpointError": "_errors",
    "ProcessError": "_errors",
    "configure": "lesson.settings",
    "connect": "backends.devices",
    "cpu_strategy": "backends.devices",
    "plan_training": "training.plan",
    "load_data": "data.datasets",
    "load_images": "images.sets",
    "build_model": "training.models",
    "build_backbone": "training.models",
    "training_batches": "data.batches",
    "evaluation_batches": "data.batches",
    "train": "training.loop",
    "FusedAdam": "training.optimizer",
    "predict": "training.prediction",
    "score": "training.scoring",
    "largest_difference": "training.scoring",
    "Checkpoints": "training.checkpoints",
    "start_processes": "runtime.processes",
    "check_preset": "runtime.network",
    "time_call": "lesson.timing",
    "EpochTimer": "lesson.timing",
    "save_results": "lesson.results",
    "compare_results": "lesson.comparison",
    "preflight": "_preflight",
    "stored_preflights": "_preflight",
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
