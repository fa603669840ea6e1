"""Lets a model's training step be traced without changing the model.

Cloning would not do: it needs a config, which subclassed models often lack. Instead the parts
that tracing would build are swapped for spares for a while.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras

from tpu_check import _internals
from tpu_check.trace.lowered import mismatch

SMALL_SIZE = 16  # Numbers in a variable, such as a seed, whose value may matter.


def placeholders(fill: Callable[[Any], None]) -> contextlib.AbstractContextManager[Any]:
    """`fill` gives each large new variable its value, in place of the variable's initializer."""

    def only_if_small(initialise: Any) -> Any:
        def initialise_small(variable: Any, initializer: Any) -> None:
            if math.prod(variable.shape) <= SMALL_SIZE:
                initialise(variable, initializer)
            else:
                fill(variable)

        return initialise_small

    return _internals.wrapped_initialisation(only_if_small)


@contextlib.contextmanager
def with_spares(model: Any, keep_built: bool = False) -> Iterator[None]:
    """Fresh optimizers, compiled loss and compiled metrics, for the length of the block."""
    spares = {
        name: type(value).from_config(value.get_config())
        for name, value in vars(model).items()
        if isinstance(value, keras.Optimizer) and not (keep_built and value.built)
    }
    spares |= _internals.unbuilt_loss_and_metrics(model)
    with mock.patch.dict(vars(model), spares):
        yield


def build_by_calling(model: Any, specs: Any) -> bool:
    """Build a model as `fit` would, and say whether it has a `call` that takes its batches."""
    x = keras.utils.unpack_x_y_sample_weight(specs)[0] if _is_xy(specs) else specs
    try:
        model(keras.tree.map_structure(lambda spec: keras.KerasTensor(spec.shape, spec.dtype), x))
    except Exception as error:  # The model's own code, which can raise anything.
        if type(model).train_step is keras.Model.train_step:  # That step makes the same call.
            raise mismatch(specs, error) from error
        model.built = False
        return False
    return True


def _is_xy(specs: Any) -> bool:
    return isinstance(specs, tuple | list) and len(specs) <= 3
