"""`preflight`: would this training step compile, fit and run well on a TPU?"""

import contextlib
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras

from tpu_check.data.given import read_given
from tpu_check.data.reader import Data
from tpu_check.data.specs import ASK_FOR_DATA, specs_from_model
from tpu_check.errors import UsageError
from tpu_check.estimate.hours import steps_in_a_call
from tpu_check.examine import Examined, Options, data_faults, examine, required_arguments, tracer
from tpu_check.judge import METHODS
from tpu_check.report import Report
from tpu_check.rules.batches import short_batches
from tpu_check.rules.finding import Finding, our_limit, warning
from tpu_check.targets import find_target
from tpu_check.trace import layouts

DEFAULT_BATCH = 1024


def preflight(
    model: Any,
    tpu: str = "v5e-8",
    batch_size: int | None = None,
    data: Any = None,
    *,
    find_max_batch: bool = False,
    timeout: float = 600,
    layout: Any = None,
    mesh: tuple[int, int] | None = None,
    method: str = "auto",
    validation_data: Any = None,
    examples: int | None = None,
) -> Report:
    """Say whether a training step would work on a TPU, fit, and how fast. No TPU is needed or used.

    `model` is a compiled Keras model, which is left as it was; a function without arguments that
    returns one, for which no weights are allocated; or a step function of one batch. `data` and
    `validation_data` are what `fit` would get, with arrays as (x, y). `batch_size` is global, and
    defaults to a dataset's, or else 1,024. `examples` is how many the whole run trains on, over
    all its epochs, and turns the step time into a range of hours.

    `method` is "estimate", from the traced program; "compile", with the real TPU compiler; or
    "auto", which compiles where that is possible. `timeout` limits each compile, in seconds.

    Under JAX, `layout` splits the weights: "fsdp", or a function from a DeviceMesh with the axes
    "batch" and "model" to a LayoutMap. `mesh` is that mesh's shape; by default all is on "model".
    "fsdp" splits each weight of 16,384 numbers or more along its longest axis that divides evenly,
    and the batch over all replicas. With None, the model's own ModelParallel is followed.

    `find_max_batch` searches for the largest batch that fits, to within 5%. Bad arguments raise
    `UsageError`, and an unsupported backend or library version raises `BackendError`.
    """
    target, lowering = find_target(tpu), tracer()
    _check_arguments(model, method, timeout, batch_size=batch_size, examples=examples)
    layouts.check_layout_arguments(layout, mesh, target.replicas)
    if (layout or mesh) and not lowering.WHOLE_SLICE:
        raise UsageError(
            "layout and mesh need the JAX backend: TensorFlow gives every replica all the weights."
        )

    with contextlib.ExitStack() as undo:
        if was_returned := not isinstance(model, keras.Model) and _builds_a_model(model, data):
            model = undo.enter_context(lowering.new_model(model))
        _check_model(model, was_returned, data, layout)
        if data is None:
            training = Data(specs=specs_from_model(model))
        else:
            training = read_given(data, model, "training", batch_size or DEFAULT_BATCH)
        own = training.batch_size if training.arrays is None else 0
        size, datasets = batch_size or own or DEFAULT_BATCH, [training]
        if validation_data is not None:
            datasets.append(read_given(validation_data, model, "validation", size))
        options = Options(method, timeout, layout, mesh, find_max_batch)
        examined = examine(model, target, size, datasets, options)

    found = [*_training_faults(training, size, examined)]
    found += [
        each for other in datasets[1:] for each in data_faults(other, examined.shares, examined)
    ]
    for read, source in zip(datasets, (data, validation_data), strict=False):
        if isinstance(source, Iterator):
            message = f"{read.read} batches were taken from the {read.role} generator."
            found.append(our_limit(message, "Make a new one for fit."))
    report = replace(examined.report, findings=[*found, *examined.report.findings])
    if not (examples and report.estimated_step_seconds):
        return report
    steps = math.ceil(examples / size)
    hours = examined.hours(steps, steps / steps_in_a_call(model))
    return replace(
        report, estimated_hours=steps * report.estimated_step_seconds / 3600, hours_range=hours
    )


def _training_faults(data: Data, size: int, examined: Examined) -> Iterator[Finding]:
    """The batch that is checked need not be the data's own, which may only show the shapes."""
    if data.batch_size == size and not size % examined.shares:
        yield from data_faults(data, examined.shares, examined)
        return
    own = data if data.batch_size == size else Data(sizes=Counter({size: 2}))
    yield from short_batches(replace(own, arrays=None), examined.shares)
    yield from data_faults(data, 1, examined)
    if data.arrays is None and data.batch_size not in (0, size):
        message = f"The data's batch is {data.batch_size}, but {size} was checked."
        yield warning(None, message, "Leave batch_size out.")
    elif data.batch_size < size and tracer().WHOLE_SLICE:
        for each in short_batches(data, examined.shares):
            message = f"{each.message} That matters only if these are all the examples."
            yield replace(each, message=message, severity="warning")


def _check_arguments(model: Any, method: str, timeout: float, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (type(count) is int and count > 0):
            raise UsageError(f"{name} must be a whole number, 1 or more, or None, not {count!r}.")
    if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be a number above 0, not {timeout!r}.")
    if method not in METHODS:
        raise UsageError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    if not callable(model):
        raise UsageError(f"model must be a Keras model or a function, not {model!r}.")


def _builds_a_model(function: Callable[..., Any], data: Any) -> bool:
    """Whether a function can be called with no arguments, as no step can be."""
    parameters = inspect.signature(function).parameters.values()
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return not required_arguments(function) and not (takes_any and data is not None)


def _check_model(model: Any, was_returned: bool, data: Any, layout: Any) -> None:
    if isinstance(model, keras.Model):
        if not model.compiled or model.optimizer is None:
            raise UsageError("Call model.compile() with an optimizer and a loss first.")
    elif was_returned:
        raise UsageError(f"The function must return a compiled Keras model, not {model!r}.")
    elif data is None:
        raise UsageError(
            f"A function with arguments is taken for a step, which has no shapes of its own. "
            f"{ASK_FOR_DATA} A function that builds the model must take no arguments."
        )
    elif layout:
        raise UsageError("layout needs a Keras model, whose weights have paths to match.")
