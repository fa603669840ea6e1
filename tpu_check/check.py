"""`nbhelpers.preflight`: would this training step compile, fit and run well on a TPU?"""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from nbhelpers import backends
from nbhelpers._checks import COUNT, RATE, nearest_batches, optional, require
from nbhelpers._errors import ParameterError, SetupError
from tpu_check import inputs, layouts
from tpu_check.compiling.examine import examine
from tpu_check.layouts import Layout
from tpu_check.remedies import Footprint
from tpu_check.report import Finding, Report
from tpu_check.search import largest_batch
from tpu_check.targets import Target, find_target

DEFAULT_BATCH = 1024
NOT_BUILT = Finding(
    None,
    "The model has no call() that takes this batch, so Keras cannot build it. Its train_step was "
    "checked, but fit under a strategy, or on JAX, stops before it.",
    "Build its parts, and then set model.built = True before fit.",
    "warning",
)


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
) -> Report:
    """Compile a training step with the real TPU compiler. No TPU is needed or used.

    `model` is a compiled Keras model, which is left as it was; a function without arguments that
    returns one, for which JAX allocates no weights; or a step function of one batch. `data` is a
    batched dataset or arrays as (x, y), for their shapes and types. `batch_size` is global, and
    defaults to a dataset's, or else 1,024. `timeout` limits each compile, in seconds.

    Under JAX, `layout` splits the weights: "fsdp", or a function from a DeviceMesh with the axes
    "batch" and "model" to a LayoutMap. `mesh` is that mesh's shape; by default all is on "model".
    """
    target = find_target(tpu)
    require("batch_size", batch_size, optional(COUNT))
    require("timeout", timeout, RATE)
    layouts.check_layout_arguments(layout, mesh, target.replicas)
    lowering = _lowering()
    if (layout or mesh) and not lowering.WHOLE_SLICE:
        raise ParameterError(
            "layout and mesh need the JAX backend: TensorFlow gives every replica all the weights."
        )
    if not callable(model):
        raise ParameterError(f"model must be a Keras model or a function, not {model!r}.")

    with contextlib.ExitStack() as undo:
        if was_returned := not isinstance(model, keras.Model) and _builds_a_model(model, data):
            model = undo.enter_context(lowering.new_model(model))
        _check_model(model, was_returned, data, layout)
        batch = (
            inputs.batch_from_model(model) if data is None else inputs.batch_from_data(data, model)
        )
        size = batch_size or batch.size or DEFAULT_BATCH
        report = Report(target.name, target.replicas, size, target.hbm_limit_bytes)
        report.backend = backends.name()
        report.findings += [*inputs.check_specs(batch.specs), *batch.findings]
        if batch.size not in (None, size):
            message = f"The data's batch is {batch.size}, but {size} was checked."
            report.findings.append(Finding(None, message, "Leave batch_size out.", "warning"))
        specs = [spec for spec in keras.tree.flatten(batch.specs) if spec]
        has_strings = any(spec.dtype == "string" for spec in specs)
        if not all(spec.is_static for spec in specs) or (has_strings and lowering.WHOLE_SLICE):
            return report

        weights, distribution = [], keras.distribution.distribution()
        if isinstance(model, keras.Model):
            rows = size if lowering.WHOLE_SLICE else math.ceil(size / target.replicas)
            sized = inputs.with_batch(batch.specs, rows)
            if not undo.enter_context(lowering.prepared(model, sized)):
                report.findings.append(NOT_BUILT)
            weights = model.weights
        chosen = layouts.choose_layout(weights, layout, mesh, target.replicas, distribution)
        report.mesh = chosen.mesh
        report.findings += chosen.findings
        if all(finding.severity != "error" for finding in chosen.findings):
            _check_step(report, target, model, batch.specs, chosen, find_max_batch, timeout)
    return report


def _check_step(
    report: Report,
    target: Target,
    model: Any,
    specs: Any,
    layout: Layout,
    find_max_batch: bool,
    timeout: float,
) -> None:
    lowering, shares = _lowering(), layout.pieces(layout.batch_axes)
    if report.batch_size % shares:
        message = f"batch_size={report.batch_size} does not divide over {shares} replicas."
        report.findings.append(
            Finding(None, message, f"Use {nearest_batches(report.batch_size, shares)}.")
        )

    def check(into: Report, rows: int) -> None:
        sized = inputs.with_batch(specs, rows * shares if lowering.WHOLE_SLICE else rows)
        if isinstance(model, keras.Model):
            lowered = lowering.lower_model(model, sized, layout)
            held = _footprint(model, layout, rows)
        else:
            lowered = lowering.lower_function(*_taking_one_batch(model, specs), sized, layout)
            held = None
        examine(into, target, lowered, held, timeout)

    own_rows = math.ceil(report.batch_size / shares)
    check(report, own_rows)

    unanswered: list[tuple[int, Finding]] = []

    def memory_at(rows: int) -> int | None:
        if rows == own_rows:
            return report.hbm_bytes
        trial = replace(report, findings=[], hbm_bytes=None)
        check(trial, rows)
        unanswered.extend((rows * shares, each) for each in trial.findings if each.limit)
        return trial.hbm_bytes

    if find_max_batch and report.hbm_bytes is not None:
        report.max_batch_size = largest_batch(memory_at, target.hbm_limit_bytes, own_rows) * shares
    if unanswered:
        size, finding = unanswered[0]
        message = (
            f"A batch of {size:,} got no answer, so a larger batch than the one found may fit. "
            f"{finding.message}"
        )
        report.findings.append(replace(finding, message=message, severity="warning"))


def _lowering() -> Any:
    if (backend := backends.name()) not in ("tensorflow", "jax"):
        raise SetupError(f"Preflight works on tensorflow and jax, and Keras is set to {backend}.")
    return importlib.import_module(f"tpu_check.lowering_{backend}")


def _builds_a_model(function: Callable[..., Any], data: Any) -> bool:
    """Whether a function can be called with no arguments, as no step can be."""
    parameters = inspect.signature(function).parameters.values()
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return not _required(function) and not (takes_any and data is not None)


def _required(function: Callable[..., Any]) -> list[Any]:
    parameters = inspect.signature(function).parameters.values()
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return [each for each in named if each.default is each.empty]


def _check_model(model: Any, was_returned: bool, data: Any, layout: Any) -> None:
    if isinstance(model, keras.Model):
        if not model.compiled or model.optimizer is None:
            raise ParameterError("Call model.compile() with an optimizer and a loss first.")
    elif was_returned:
        raise ParameterError(f"The function must return a compiled Keras model, not {model!r}.")
    elif data is None:
        raise ParameterError(
            f"A function with arguments is taken for a step, which has no shapes of its own. "
            f"{inputs.ASK_FOR_DATA} A function that builds the model must take no arguments."
        )
    elif layout:
        raise ParameterError("layout needs a Keras model, whose weights have paths to match.")


def _taking_one_batch(function: Any, specs: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Accept `step(batch)` and `step(images, labels)`, after any arguments bound by `partial`."""
    spreads = isinstance(specs, tuple) and len(_required(function)) > 1
    bound = ()
    if isinstance(function, functools.partial):
        function, bound = functools.partial(function.func, **function.keywords), function.args

    def step(*arguments: Any) -> Any:
        return function(*arguments[:-1], *arguments[-1]) if spreads else function(*arguments)

    return step, bound


def _footprint(model: Any, layout: Layout, rows: int) -> Footprint:
    optimizers = [each for each in vars(model).values() if isinstance(each, keras.Optimizer)]
    slots = [slot for optimizer in optimizers for slot in optimizer.variables]

    def of(weights: list[Any]) -> list[tuple[Any, Any]]:
        return [(weight, layout.weights.get(id(weight), [])) for weight in weights]

    groups = (
        of(model.weights),
        list(zip(slots, layouts.slot_axes(slots, model.weights, layout), strict=True)),
        of(model.trainable_weights),
    )
    weights, optimizer, gradients = (
        sum(layout.bytes_of(*pair) for pair in group) for group in groups
    )
    whole = sum(
        layout.bytes_of(v, axes)
        for group in groups
        for v, axes in group
        if layout.pieces(axes) == 1
    )
    return Footprint(weights, optimizer, gradients, whole, rows, model)
