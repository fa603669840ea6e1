"""Applies preflight's rules to what the script trains, and puts each finding on its line."""

import collections
import contextlib
import linecache
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import keras

from tpu_check import _internals
from tpu_check.data.reader import SECONDS, Data
from tpu_check.errors import MismatchError, UsageError
from tpu_check.examine import Examined, blank_report, data_faults, examine, examine_step
from tpu_check.rehearsal.report import Fit
from tpu_check.rehearsal.stage import Stage
from tpu_check.report import duration, milliseconds
from tpu_check.rules import batches, precision, training
from tpu_check.rules.finding import Finding, Place, error, our_limit, warning
from tpu_check.rules.removed import replacement_for
from tpu_check.targets import find_target
from tpu_check.trace.lowered import Lowered, Marks

Result = TypeVar("Result")
LEAST_SLOW_INPUT = 0.01  # Seconds a batch. Below that, this machine's noise is as large.
CONNECT = "Connect to the TPU, and build and compile in the scope of a tf.distribute.TPUStrategy."
PREPARE_IN_PARALLEL = (
    "Prepare batches in parallel (workers= in a PyDataset, num_parallel_calls= in tf.data), or do "
    "the work once and cache it. A TPU's host has more cores to use."
)


class Review:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.on_jax = stage, keras.backend.backend() == "jax"
        self.target = find_target(stage.report.tpu)
        # Where the script made each layer, and last compiled each model.
        self.made: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self.compiled: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self.policy_set: Place | None = None
        self.examined: weakref.WeakKeyDictionary[Any, dict[str, Examined]]
        self.examined = weakref.WeakKeyDictionary()  # Since each model was compiled.
        self.marks = Marks()  # Of the script's own jitted functions.
        self.own_optimizers: dict[int, Any] = {}  # Those that its own steps have just called.
        self._earlier: dict[tuple[Place, int, str], Data] = collections.defaultdict(Data)

    def shares(self, model: Any) -> int:
        """Into how many parts a batch is cut."""
        if not self.on_jax:
            return int(model.distribute_strategy.num_replicas_in_sync)
        if not (distribution := keras.distribution.distribution()):
            return 1
        return int(distribution.device_mesh.backend_mesh.shape[distribution.batch_dim_name])

    def adopt(self, findings: Iterable[Finding], model: Any = None) -> list[Finding]:
        adopted = list(findings)
        for finding in adopted:
            self.stage.find(finding, self._cause_of(finding, model))
        return adopted

    def _cause_of(self, finding: Finding, model: Any) -> Place | None:
        """The line to change, if that is not the call's own."""
        layers = list(self.made)[::-1] if model is None else _internals.all_layers(model)
        if finding.kind == "precision" and "mixed_bfloat16" in finding.fix:
            narrow = (each for each in layers if each.weights and "16" in each.dtype_policy.name)
            layer = next((each for each in narrow if not isinstance(each, keras.Model)), None)
            is_global = not layer or layer.dtype_policy.name == keras.config.dtype_policy().name
            return self.policy_set if is_global else self.made.get(layer)
        is_compiles = finding.kind in ("uncompiled", "clipping") and model is not None
        is_elsewhere = finding.layer or finding in (training.COMPILE_AGAIN, training.ALL_FROZEN)
        if is_compiles and not is_elsewhere:
            return self.compiled.get(model)
        named = (self.made.get(each) for each in layers if each.name == finding.layer)
        return None if finding.kind == "memory" else next(named, None)

    def check_data(
        self, model: Any, data: Data, shares: int, examined: Examined | None = None
    ) -> list[Finding]:
        """Shapes add up over the calls on one line, since each new one compiles."""
        stage, earlier = self.stage, self._earlier[self.stage.here(), id(model), data.role]
        earlier.shapes |= data.shapes
        earlier.read += data.read
        said = f"{stage.here()}: only {data.read:,} batches of the {data.role} data were searched"
        if not data.is_endless and (
            not data.has_last or data.read < min(data.count or 0, data.sizes.total())
        ):
            stage.note(f"{said} in {SECONDS} s" + ("." if data.has_last else ", and not its last."))
        so_far = replace(data, shapes=earlier.shapes, read=earlier.read)
        return self.adopt(data_faults(so_far, shares, examined), model)

    def check_place(self, model: Any, data: Data, shares: int) -> None:
        sizes = list(data.sizes)
        if self.on_jax:
            distribution = keras.distribution.distribution()
            fix = (
                "Before you build the model, call keras.distribution.set_distribution("
                "keras.distribution.DataParallel()), and call it again after any clear_session()."
            )
            self.check_devices(
                distribution.device_mesh.devices.size if distribution else 1, sizes, fix
            )
        elif self.check_strategy(model.distribute_strategy, self.made.get(model)):
            fix = "Call fit. On TensorFlow, train_on_batch gives every replica the whole batch."
            self.check_devices(shares, sizes, fix)

    def check_devices(self, used: int, sizes: list[int], fix: str) -> None:
        self.adopt(training.idle_devices(used, self.stage.replicas, sizes, fix))

    def check_strategy(self, strategy: Any, place: Place | None = None) -> bool:
        """Whether it is the TPU's."""
        distribute = sys.modules["tensorflow"].distribute
        if isinstance(strategy, distribute.TPUStrategy):
            return True
        harm, severity = "it would train on the host's CPU while the TPU is idle.", "error"
        message = f"This was not built in a TPUStrategy's scope, so {harm}"
        if isinstance(strategy, distribute.MirroredStrategy):
            place = self.stage.strategies.get(id(strategy))
            message = (
                f"A MirroredStrategy is for GPUs, and only a TPUStrategy uses a TPU, so {harm}"
            )
            if not place:
                message = (
                    "A library chose a MirroredStrategy, perhaps because it found no TPU here."
                )
                severity = "warning"
        fix = CONNECT
        lines = (line for file in self.stage.own_code for line in linecache.getlines(file))
        if any("COLAB_TPU_ADDR" in line for line in lines):  # Old code tests for it, and goes on.
            fix += f" The script looks for COLAB_TPU_ADDR. {replacement_for('COLAB_TPU_ADDR')}"
        self.stage.find(Finding(None, message, fix, severity, kind="placement"), place)
        return False

    def examine_model(self, model: Any, datasets: list[Data], shares: int) -> Examined:
        """A call in a loop is judged once, unless its model or its shapes change."""
        # Where the script uses fewer devices than the slice has, each one's share is what counts.
        is_split = self.on_jax and isinstance(
            keras.distribution.distribution(), keras.distribution.ModelParallel
        )
        size = max(
            round(datasets[0].batch_size * (1 if is_split else self.stage.replicas / shares)), 1
        )
        trainable = [each.trainable for each in model.weights]
        key = repr((size, trainable, [each.specs for each in datasets]))
        if key not in (known := self.examined.setdefault(model, {})):
            try:
                known[key] = self._aside(lambda: examine(model, self.target, size, datasets))
            except UsageError as failure:
                finding = our_limit("Its step could not be examined.", str(failure))
                if (
                    isinstance(failure, MismatchError) and not self.stage.steps
                ):  # Nothing else will.
                    finding = error(
                        "crash",
                        f"The step fails. {failure.cause}",
                        "Make the data and the model agree.",
                    )
                known[key] = Examined(
                    blank_report(self.target, size).with_findings(finding), shares
                )
        self.adopt(known[key].report.findings, model)
        return known[key]

    def examine_own(
        self, size: int, trace: Callable[[], tuple[Lowered, Any] | list[Finding]]
    ) -> Examined:
        """A step of the script's own. `trace` gives it, laid out, or else why it cannot."""
        report = blank_report(self.target, size)

        def examine_it() -> Examined:
            if isinstance(traced := trace(), list):
                return Examined(report.with_findings(*traced), 1)
            return examine_step(report, self.target, *traced)

        try:
            examined = self._aside(examine_it)
        except Exception as failure:  # The script's step has run, or is about to say what is wrong.
            finding = our_limit("Its step could not be examined.", f"{failure!r:.300}")
            examined = Examined(report.with_findings(finding), 1)
        self.adopt(examined.report.findings)
        return examined

    def check_own_optimizers(self) -> None:
        """Afterwards, since no rule can run while a step is being traced."""
        while self.own_optimizers:
            _, optimizer = self.own_optimizers.popitem()
            trained = _internals.variables_known_to(optimizer)
            faults = training.optimizer_faults(trained, optimizer, self.stage.replicas)
            self.adopt(precision.float16_faults(list(self.made)))
            self.adopt(self._aside(partial(list, faults)))

    def _aside(self, work: Callable[[], Result]) -> Result:
        """Unwatched, and on TensorFlow in a thread that is outside any strategy's scope."""
        with self.stage.in_keras(), contextlib.ExitStack() as undo:
            return (
                work()
                if self.on_jax
                else undo.enter_context(ThreadPoolExecutor(1)).submit(work).result()
            )

    def record_own(
        self,
        examined: Examined,
        data: Data,
        shares: int,
        steps_in_it: int,
        passes: float = 1,
        calls: float = 1,
    ) -> None:
        """One call of a function of the script's own, whose program holds so many steps."""
        seconds = examined.report.estimated_step_seconds
        one_step = replace(
            examined.report, estimated_step_seconds=seconds and seconds / steps_in_it
        )
        found = self.adopt([*data_faults(data, shares, examined), *batches.bad_values(data)])
        self.record(replace(examined, report=one_step), data, found, passes * steps_in_it, calls)

    def record(
        self,
        examined: Examined,
        data: Data,
        found: list[Finding],
        steps: float | None,
        calls: float | None,
    ) -> None:
        """What one call would cost in the real run. `found` is what is wrong with its data."""
        report, step = examined.report, examined.report.estimated_step_seconds
        self.stage.record(
            Fit(
                **vars(self.stage.here()),
                steps=steps,
                batch_size=data.batch_size if data.specs is not None else report.batch_size,
                verdict=report.with_findings(*found).verdict,
                hbm_bytes=report.hbm_bytes,
                step_seconds=step,
                input_seconds=data.seconds,
                hours_range=None if steps is None else examined.hours(steps, calls or 0),
            )
        )
        if step and data.seconds and data.seconds > max(step, LEAST_SLOW_INPUT):
            message = (
                f"A batch takes {milliseconds(data.seconds)} to make on this machine, and the "
                f"step is estimated at {milliseconds(step)}, so the TPU would wait."
            )
            if steps:
                message += f" That makes the fit {duration(steps * data.seconds / 3600)} long."
            self.stage.find(warning("input_bound", message, PREPARE_IN_PARALLEL))
