# The public names. Editors read this file, and so does __init__.py.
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
from nbhelpers.data.datasets import check_tfds as check_tfds
from nbhelpers.data.datasets import load_data as load_data
from nbhelpers.images.backbones import build_backbone as build_backbone
from nbhelpers.images.sets import load_images as load_images
from nbhelpers.lesson.comparison import compare_results as compare_results
from nbhelpers.lesson.results import save_results as save_results
from nbhelpers.lesson.settings import start as start
from nbhelpers.lesson.timing import EpochTimer as EpochTimer
from nbhelpers.lesson.timing import time_call as time_call
from nbhelpers.runtime.network import check_preset as check_preset
from nbhelpers.runtime.processes import start_processes as start_processes
from nbhelpers.runtime.setup import setup as setup
from nbhelpers.training.checkpoints import Checkpoints as Checkpoints
from nbhelpers.training.models import build_model as build_model
from nbhelpers.training.optimizer import FusedAdam as FusedAdam
from nbhelpers.training.scoring import largest_difference as largest_difference

__version__: str
__all__: list[str]
_MODULE_OF: dict[str, str]
