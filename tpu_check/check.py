"""`preflight`: would this training step compile, fit and run well on a TPU?"""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from tpu_check.data import specs as inputs
from tpu_check.data.reader import Data, read_data
from tpu_check.errors import BackendError, UsageError
from tpu_check.estimate.remedies import with_memory_advice
from tpu_check.estimate.search import largest_batch
from tpu_check.estimate.step import lay_out
from tpu_check.judge import METHODS, judge
from tpu_check.report import Finding, Report
from tpu_check.rules import faults
from tpu_check.targets import find_target
from tpu_check.trace import layouts
from tpu_check.trace.layouts import Layout
from tpu_check.trace.lowered import Lowered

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
    method: str = "auto",
    validation_data: Any = None,
    examples: int | None = None,
) -> Report:
    """Say whether a training step would work on a TPU, fit, and how fast. No TPU is needed or used.

    `model` is a compiled Keras model, which is left as it was; a function without arguments that
    returns one, for which no weights are allocated; or a step function of one batch. `data` and
    `validation_data` are what `fit` would get, with arrays as (x, y). `batch_size` is global, and
    defaults to a dataset's, or else 1,024. `examples` is how many the whole run trains on, over
    all its epochs, and turns the step time into hours.

    `method` is "estimate", from the traced program; "compile", with the real TPU compiler; or
    "auto", which compiles where that is possible. `timeout` limits each compile, in seconds.

    Under JAX, `layout` splits the weights: "fsdp", or a function from a DeviceMesh with the axes
    "batch" and "model" to a LayoutMap. `mesh` is that mesh's shape; by default all is on "model".
    """
    target, lowering = find_target(tpu), _lowering()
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
        training = Data(inputs.specs_from_model(model)) if data is None else read_data(data, model)
        datasets = {"": training}  # By the word that their findings begin with.
        if validation_data is not None:
            datasets["validation "] = read_data(validation_data, model, "validation ")
        size, specs = batch_size or training.batch_size or DEFAULT_BATCH, training.specs
        report = Report(
            target.name,
            target.replicas,
            size,
            target.hbm_limit_bytes,
            _data_findings(datasets, size),
            backend=keras.backend.backend(),
        )
        present = [spec for spec in keras.tree.flatten(specs) if spec]
        has_strings = any(spec.dtype == "string" for spec in present)
        if not all(spec.is_static for spec in present) or (has_strings and lowering.WHOLE_SLICE):
            return report

        weights, distribution = [], keras.distribution.distribution()
        if is_model := isinstance(model, keras.Model):
            rows = size if lowering.WHOLE_SLICE else math.ceil(size / target.replicas)
            if not undo.enter_context(lowering.prepared(model, inputs.with_batch(specs, rows))):
                report = report.with_findings(NOT_BUILT)
            report, weights = report.with_findings(*faults.precision_faults(model)), model.weights
        chosen = layouts.choose_layout(weights, layout, mesh, target.replicas, distribution)
        report = replace(report.with_findings(*chosen.findings), mesh=chosen.mesh)
        if any(finding.severity == "error" for finding in chosen.findings):
            return report
        shares = chosen.pieces(chosen.batch_axes)
        report = report.with_findings(*_size_findings(datasets, size, shares))

        rows = math.ceil(size / shares)
        lowered = _lower(model, specs, chosen, rows)
        held = layouts.footprint(model, chosen) if is_model else None
        if held:
            report = replace(report, weight_bytes=held.weights, optimizer_bytes=held.optimizer)
        if isinstance(lowered, list):
            return report.with_findings(*lowered)
        report, step = report.with_findings(*lowered.findings), lay_out(lowered.traced)
        for prefix, each in datasets.items():
            report = report.with_findings(*faults.range_faults(each, step, lowered.marks, prefix))
        judged = judge(report, target, lowered, step, held, method, timeout)
        judged = with_memory_advice(judged, target, step, held)

        def judge_rows(rows: int) -> Report:
            blank, other = replace(report, findings=[]), _lower(model, specs, chosen, rows)
            if isinstance(other, list):
                return blank.with_findings(*other)
            same_way = "estimate" if judged.evidence == "estimated" else "compile"
            return judge(blank, target, other, lay_out(other.traced), held, same_way, timeout)

        if find_max_batch and judged.hbm_bytes is not None:
            judged = _with_largest_batch(judged, judge_rows, rows, shares)
    if examples and judged.estimated_step_seconds:
        seconds = math.ceil(examples / size) * judged.estimated_step_seconds
        return replace(judged, estimated_hours=seconds / 3600)
    return judged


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


def _data_findings(datasets: dict[str, Data], size: int) -> list[Finding]:
    findings = []
    for prefix, data in datasets.items():
        findings += [*inputs.check_specs(data.specs, prefix), *data.findings]
    if (own := datasets[""].batch_size) not in (None, size):
        message = f"The data's batch is {own}, but {size} was checked."
        findings.append(Finding(None, message, "Leave batch_size out.", "warning"))
    return findings


def _size_findings(datasets: dict[str, Data], size: int, shares: int) -> list[Finding]:
    findings = []
    for prefix, data in datasets.items():
        own = data.batch_size if prefix and data.batch_size else size
        if own % shares and (own != size or not prefix):
            below = own // shares * shares
            message = f"{prefix}batch_size={own} does not divide over {shares} replicas."
            nearest = f"{below} or {below + shares}" if below else shares
            findings.append(Finding(None, message, f"Use {nearest}.", kind="short_batch"))
        elif not own % shares:
            findings += faults.batch_faults(data, own, shares, _lowering().WHOLE_SLICE, prefix)
    return findings


def _lower(model: Any, specs: Any, layout: Layout, rows: int) -> Lowered | list[Finding]:
    """The step at so many rows for each replica, or the findings that say why there is none."""
    lowering, shares = _lowering(), layout.pieces(layout.batch_axes)
    sized = inputs.with_batch(specs, rows * shares if lowering.WHOLE_SLICE else rows)
    if isinstance(model, keras.Model):
        return lowering.lower_model(model, sized, layout)
    return lowering.lower_function(*_taking_one_batch(model, specs), sized, layout)


def _with_largest_batch(
    report: Report, judge_rows: Callable[[int], Report], own_rows: int, shares: int
) -> Report:
    unanswered: list[tuple[int, Finding]] = []

    def memory_at(rows: int) -> int | None:
        trial = report if rows == own_rows else judge_rows(rows)
        if trial is not report:
            unanswered.extend((rows * shares, each) for each in trial.findings if each.limit)
        # An estimate's batch must have room to spare, or it would be too close to call.
        return trial.hbm_range_bytes[1] if trial.hbm_range_bytes else trial.hbm_bytes

    largest = largest_batch(memory_at, report.hbm_limit_bytes, own_rows) * shares
    for size, finding in unanswered[:1]:
        message = (
            f"A batch of {size:,} got no answer, so a larger batch than the one found may fit. "
            f"{finding.message}"
        )
        report = report.with_findings(replace(finding, message=message, severity="warning"))
    return replace(report, max_batch_size=largest)


def _lowering() -> Any:
    if (backend := keras.backend.backend()) not in ("tensorflow", "jax"):
        raise BackendError(f"Preflight works on tensorflow and jax, and Keras is set to {backend}.")
    return importlib.import_module(f"tpu_check.trace.on_{backend}")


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
            raise UsageError("Call model.compile() with an optimizer and a loss first.")
    elif was_returned:
        raise UsageError(f"The function must return a compiled Keras model, not {model!r}.")
    elif data is None:
        raise UsageError(
            f"A function with arguments is taken for a step, which has no shapes of its own. "
            f"{inputs.ASK_FOR_DATA} A function that builds the model must take no arguments."
        )
    elif layout:
        raise UsageError("layout needs a Keras model, whose weights have paths to match.")


def _taking_one_batch(function: Any, specs: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Accept `step(batch)` and `step(images, labels)`, after any arguments bound by `partial`."""
    spreads = isinstance(specs, tuple) and len(_required(function)) > 1
    bound = ()
    if isinstance(function, functools.partial):
        function, bound = functools.partial(function.func, **function.keywords), function.args

    def step(*arguments: Any) -> Any:
        return function(*arguments[:-1], *arguments[-1]) if spreads else function(*arguments)

    return step, bound
