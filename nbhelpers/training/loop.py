"""The tuned training path: one host loop, which runs many of the model's own steps in each call."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import nbhelpers.training.optimizer  # noqa: F401 (Lets Keras load the models that this trained.)
from nbhelpers import backends
from nbhelpers._checks import COUNT, check_batch_divides, optional, require
from nbhelpers._errors import DataError, ParameterError
from nbhelpers._internals import build_for_training


@dataclass
class Run:
    """Progress so far. `logs` maps each reported step to the loss and metrics since the last
    report, as `fit` would give them for an epoch, and `losses` maps it to the loss alone."""

    step: int
    losses: dict[int, float] = field(default_factory=dict)
    first_step_seconds: float = 0.0  # Mostly tracing and compiling.
    warm_seconds: float = 0.0
    warm_examples: int = 0
    logs: dict[int, dict[str, float]] = field(default_factory=dict)

    @property
    def examples_per_second(self) -> float | None:
        return self.warm_examples / self.warm_seconds if self.warm_examples else None


def train(
    model: Any,
    batches: Any,
    steps: int,
    *,
    start_step: int = 0,
    steps_per_execution: int = 50,
    report_every: int | None = None,
    on_report: Callable[[Run], bool | None] | None = None,
) -> Run:
    """Run a compiled model's `train_step` from `start_step` up to step `steps`, on its devices.

    `batches` is a tf.data dataset, global or distributed, that begins at step 0, or a function
    from a start step to a dataset that begins there. `on_report` is called at each multiple of
    `report_every` and at the end, and returns True to stop early.
    """
    require("steps", steps, COUNT)
    require("steps_per_execution", steps_per_execution, COUNT)
    require("report_every", report_every, optional(COUNT))
    if not 0 <= start_step <= steps:
        raise ParameterError(
            f"Cannot train from step {start_step} up to step {steps}. Ask for more steps or epochs."
        )
    if getattr(model, "optimizer", None) is None:
        raise ParameterError("Compile the model with an optimizer and a loss before training it.")
    _check_precision(model)
    backend = backends.current()
    strategy = backend.strategy_of(model)
    batches = _starting_at(batches, start_step)
    batch_size = _global_batch_size(batches, strategy)
    with _interrupts_held():
        with strategy.scope():
            _build(model, batches)
        device = backend.TrainSteps(model, batches, steps - start_step, steps_per_execution)

    run, report_every = Run(start_step), report_every or steps

    def train_until(stop: int, interrupts: list[Any]) -> tuple[dict[str, float], float]:
        """Each call is queued before the last is read, so the device never waits for Python."""
        began = time.perf_counter()
        ahead: dict[str, Any] = {}
        while run.step < stop and not interrupts:
            # Calls end where JAX's stacks of batches do.
            left_in_stack = steps_per_execution - (run.step - start_step) % steps_per_execution
            count = min(left_in_stack, stop - run.step)
            queued = device.run(count)
            _read(ahead, run.step)
            ahead, run.step = queued, run.step + count
        return _read(ahead, run.step), time.perf_counter() - began

    while run.step < steps:
        next_report = min(steps, (run.step // report_every + 1) * report_every)
        with _interrupts_held() as interrupts:
            model.reset_metrics()
            try:
                if run.step == start_step:  # Alone, to keep compile time out of the warm figures.
                    logs, run.first_step_seconds = train_until(start_step + 1, interrupts)
                if run.step < next_report:
                    logs, seconds = train_until(next_report, interrupts)
                    run.warm_seconds += seconds
                    run.warm_examples = (run.step - start_step - 1) * batch_size
            except EOFError as error:
                raise DataError(
                    f"The batches ran out before step {steps}. Add .repeat() to the dataset."
                ) from error
            except FloatingPointError as error:
                advice = backends.divergence_advice(model, batch_size)
                raise FloatingPointError(f"{error} {advice}") from None
            finally:
                device.write_back()
        _record(run, model, logs)
        if on_report and on_report(run):
            break
    model.optimizer.finalize_variable_values(model.trainable_weights)  # For use_ema, as fit does.
    return run


@contextlib.contextmanager
def _interrupts_held() -> Iterator[list[Any]]:
    """Note a press of the stop button, and act on it after the block, when the model is whole."""
    interrupts: list[Any] = []
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield interrupts  # No interrupt can arrive here.
        return
    signal.signal(signal.SIGINT, lambda *arguments: interrupts.append(arguments))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, usual)
        if interrupts:
            usual(*interrupts[0])


def _check_precision(model: Any) -> None:
    """Keras casts beta_2 to the weight's type. In bfloat16 0.999 is 1, and the update is 0."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    kinds = keras.optimizers.Adam, keras.optimizers.Nadam, keras.optimizers.Lamb
    is_stuck = isinstance(optimizer, kinds) and np.asarray(optimizer.beta_2, "bfloat16") == 1
    rounded = [each.path for each in model.trainable_weights if each.dtype == "bfloat16"]
    if is_stuck and rounded:
        raise ParameterError(
            f"{type(optimizer).__name__} cannot move weights that are stored in bfloat16, such as "
            f'{rounded[0]}. Use the policy "mixed_bfloat16", or freeze those weights.'
        )


def _starting_at(batches: Any, start_step: int) -> Any:
    if callable(batches):
        return batches(start_step)
    if start_step and isinstance(batches, tf.distribute.DistributedDataset):
        raise ParameterError("A distributed dataset cannot skip ahead. Pass a function.")
    return batches.skip(start_step) if start_step else batches


def _global_batch_size(batches: Any, strategy: Any) -> int:
    if not hasattr(batches, "element_spec"):
        raise ParameterError(
            f"batches must be a tf.data dataset, not {type(batches).__name__}. For arrays, use "
            "nbhelpers.training_batches."
        )
    first = tf.nest.flatten(batches.element_spec, expand_composites=True)[0]
    size = first.shape[0] if first.shape.rank else None
    if isinstance(batches, tf.distribute.DistributedDataset):
        if size is None:
            size = len(tf.nest.flatten(strategy.experimental_local_results(next(iter(batches))))[0])
        return int(size * strategy.num_replicas_in_sync)
    if size is None:
        raise DataError("The batches have no fixed size. Use .batch(n, drop_remainder=True).")
    check_batch_divides(size, strategy.num_replicas_in_sync)
    return int(size)


def _build(model: Any, batches: Any) -> None:
    """Make every variable that the step will use, since none can be made inside the loop."""

    def one_share(spec: Any) -> Any:
        is_distributed = isinstance(batches, tf.distribute.DistributedDataset)
        return tf.nest.flatten(spec, expand_composites=True)[0] if is_distributed else spec

    if model.loss is not None or model.built:
        build_for_training(model, keras.tree.map_structure(one_share, batches.element_spec))
    elif not model.optimizer.built:  # A model with a train_step of its own, and no call().
        model.optimizer.build(model.trainable_variables)


def _read(queued: dict[str, Any], step: int) -> dict[str, float]:
    logs = {name: float(value) for name, value in queued.items()}  # Waits for the device.
    for name, value in logs.items():
        if name.endswith("loss") and not math.isfinite(value):
            raise FloatingPointError(f"The {name} is {value} by step {step}.")
    return logs


def _record(run: Run, model: Any, last_logs: dict[str, float]) -> None:
    """As in fit(): the model's metrics over all replicas, unless its step returns other names."""
    results = model.get_metrics_result()
    metrics = {name: float(value) for name, value in results.items() if np.ndim(value) == 0}
    run.logs[run.step] = metrics if metrics.keys() == last_logs.keys() else last_logs
    if "loss" in last_logs:
        run.losses[run.step] = run.logs[run.step]["loss"]
