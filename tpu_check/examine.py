"""What preflight and a rehearsal both do: judge one training step, and then its data."""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from tpu_check import _internals
from tpu_check.data.reader import Data, tensors_of
from tpu_check.data.specs import with_batch
from tpu_check.errors import BackendError, MismatchError
from tpu_check.estimate.hours import hours_range
from tpu_check.estimate.remedies import with_memory_advice
from tpu_check.estimate.search import with_largest_batch
from tpu_check.estimate.step import Step, lay_out
from tpu_check.judge import judge
from tpu_check.report import Report
from tpu_check.rules import batches, indices, noise, precision, training
from tpu_check.rules.finding import Finding, error, warning
from tpu_check.targets import Target
from tpu_check.trace import layouts
from tpu_check.trace.layouts import Footprint, Layout
from tpu_check.trace.lowered import Lowered

NOT_BUILT = warning(
    None,
    "The model has no call() that takes this batch, so Keras cannot build it. Its train_step was "
    "checked, but fit under a strategy, or on JAX, stops before it.",
    "Build its parts, and then set model.built = True before fit.",
)


@dataclass(frozen=True)
class Options:
    """Those of preflight's arguments that a rehearsal leaves alone."""

    method: str = "estimate"
    timeout: float = 600
    layout: Any = None
    mesh: tuple[int, int] | None = None
    find_max_batch: bool = False


AS_IT_IS = Options()


@dataclass(frozen=True)
class Examined:
    report: Report
    shares: int  # Into which a batch is cut.
    lookups: dict[str, list[indices.Lookup]] = field(default_factory=dict)  # By the data's role.
    state_arrays: int = 0

    def hours(self, steps: float, calls: float) -> tuple[float, float] | None:
        seconds = self.report.estimated_step_seconds
        return hours_range(steps, seconds, calls, self.state_arrays) if seconds else None


def tracer() -> Any:
    if (backend := keras.backend.backend()) not in ("tensorflow", "jax"):
        raise BackendError(f"tpu_check works on tensorflow and jax, and Keras is set to {backend}.")
    return importlib.import_module(f"tpu_check.trace.on_{backend}")


def blank_report(target: Target, size: int) -> Report:
    limit, backend = target.hbm_limit_bytes, keras.backend.backend()
    return Report(target.name, target.replicas, size, limit, backend=backend)


def data_faults(data: Data, shares: int, examined: Examined | None) -> Iterator[Finding]:
    yield from batches.unequal_lengths(data)
    yield from batches.varying_shapes(data)
    yield from batches.short_batches(data, shares)
    yield from batches.unseen_batches(data)
    yield from indices.range_faults(examined.lookups.get(data.role, []) if examined else [], data)


def examine(
    model: Any, target: Target, size: int, datasets: list[Data], options: Options = AS_IT_IS
) -> Examined:
    """`model` may be a step function. Of the training and validation data, only specs are used."""
    lowering, specs, is_model = tracer(), datasets[0].specs, isinstance(model, keras.Model)
    found = [finding for data in datasets for finding in batches.type_faults(data)]
    has_strings = any(spec.dtype == "string" for spec in tensors_of(specs))
    stops = not all(spec.is_static for spec in tensors_of(specs))
    stops |= has_strings and lowering.WHOLE_SLICE
    if is_model:
        found += [*training.eager_step(model), *training.built_too_early(model)]
        if training.is_stale(model):
            found, stops = [*found, training.COMPILE_AGAIN], True
    report = blank_report(target, size).with_findings(*found)
    if stops:
        return Examined(report, target.replicas)

    with contextlib.ExitStack() as undo:
        weights, distribution = [], keras.distribution.distribution()
        if is_model:
            rows = size if lowering.WHOLE_SLICE else math.ceil(size / target.replicas)
            if not undo.enter_context(lowering.prepared(model, with_batch(specs, rows))):
                report = report.with_findings(NOT_BUILT)
            weights, trained = model.weights, model.trainable_weights
            report = report.with_findings(
                *precision.float16_faults(_internals.all_layers(model)),
                *training.all_frozen(model),
                *training.optimizer_faults(trained, model.optimizer, target.replicas),
            )
        layout = layouts.choose_layout(
            weights, options.layout, options.mesh, target.replicas, distribution
        )
        report = replace(report.with_findings(*layout.findings), mesh=layout.mesh)
        shares = layout.pieces(layout.batch_axes)
        if any(finding.severity == "error" for finding in layout.findings):
            return Examined(report, shares)

        rows = math.ceil(size / shares)
        lowered = _lower(model, specs, layout, rows)
        held = layouts.footprint(model, layout) if is_model else None
        if held:
            report = replace(report, weight_bytes=held.weights, optimizer_bytes=held.optimizer)
        if isinstance(lowered, list):
            return Examined(report.with_findings(*lowered), shares)
        examined = examine_step(report, target, lowered, lay_out(lowered.traced), held, options)
        judged, lookups = examined.report, examined.lookups
        for other in datasets[1:]:
            try:
                lookups[other.role] = _lookups_for(other, specs, lookups["training"], model, layout)
            except MismatchError as mismatch:
                message = f"The {other.role} data does not suit the model. {mismatch.cause}"
                fix = "Prepare it in the same way as the training data."
                judged = judged.with_findings(error("crash", message, fix))

        def judge_rows(rows: int) -> Report:
            blank, other = replace(report, findings=[]), _lower(model, specs, layout, rows)
            if isinstance(other, list):
                return blank.with_findings(*other)
            same_way = "estimate" if judged.evidence == "estimated" else "compile"
            return judge(
                blank, target, other, lay_out(other.traced), held, same_way, options.timeout
            )

        if options.find_max_batch and judged.hbm_bytes is not None:
            judged = with_largest_batch(judged, judge_rows, rows, shares)
        return replace(examined, report=judged, shares=shares)


def examine_step(
    report: Report,
    target: Target,
    lowered: Lowered,
    step: Step,
    held: Footprint | None = None,
    options: Options = AS_IT_IS,
) -> Examined:
    lookups = indices.lookups_in(step, lowered.marks)
    report = report.with_findings(
        *lowered.findings,
        *indices.rounded_ids(lookups),
        *noise.fixed_noise(step.program, lowered.marks),
    )
    report = judge(report, target, lowered, step, held, options.method, options.timeout)
    report = with_memory_advice(report, target, step, held)
    return Examined(report, target.replicas, {"training": lookups}, len(step.state))


def _lookups_for(
    data: Data, trained_on: Any, known: list[indices.Lookup], model: Any, layout: Layout
) -> list[indices.Lookup]:
    """Validation data of other shapes than the training data's is tried on the same step."""

    def shapes(specs: Any) -> list[Any]:
        x_and_y = specs[:2] if isinstance(specs, tuple) else specs
        return [spec.shape and spec.shape[1:] for spec in tensors_of(x_and_y)]

    if shapes(data.specs) == shapes(trained_on):
        return known
    steps = (getattr(type(model), name, None) for name in ("train_step", "test_step"))
    is_usual = list(steps) == [keras.Model.train_step, keras.Model.test_step]
    if not is_usual or not all(spec.is_static for spec in tensors_of(data.specs)):
        return []
    lowered = _lower(
        model, data.specs, layout, max(data.batch_size // layout.pieces(layout.batch_axes), 1)
    )
    return (
        []
        if isinstance(lowered, list)
        else indices.lookups_in(lay_out(lowered.traced), lowered.marks)
    )


def _lower(model: Any, specs: Any, layout: Layout, rows: int) -> Lowered | list[Finding]:
    """The step at so many rows for each replica, or the findings that say why there is none."""
    lowering, shares = tracer(), layout.pieces(layout.batch_axes)
    sized = with_batch(specs, rows * shares if lowering.WHOLE_SLICE else rows)
    if isinstance(model, keras.Model):
        return lowering.lower_model(model, sized, layout)
    return lowering.lower_function(*_taking_one_batch(model, specs), sized, layout)


def required_arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return [each for each in named if each.default is each.empty]


def _taking_one_batch(function: Any, specs: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Accept `step(batch)` and `step(images, labels)`, after any arguments bound by `partial`."""
    spreads = isinstance(specs, tuple) and len(required_arguments(function)) > 1
    bound = ()
    if isinstance(function, functools.partial):
        function, bound = functools.partial(function.func, **function.keywords), function.args

    def step(*arguments: Any) -> Any:
        return function(*arguments[:-1], *arguments[-1]) if spreads else function(*arguments)

    return step, bound
