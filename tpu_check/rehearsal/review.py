"""What would go wrong on a TPU in one call of `fit`, `evaluate` or `predict`."""

import collections
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from tpu_check import _internals
from tpu_check.check import preflight
from tpu_check.data.reader import Data, read_data
from tpu_check.errors import UsageError
from tpu_check.rehearsal.report import Fit, Place
from tpu_check.rehearsal.scan import SECONDS, Scan
from tpu_check.rehearsal.stage import Stage
from tpu_check.rehearsal.steps import PAD_THEM, report_compiles
from tpu_check.report import Finding, Report, duration, milliseconds
from tpu_check.trace.lowered import THE_LOSS

LEAST_SLOW_INPUT = 0.01  # Seconds a batch. Below that, this machine's noise is as large.
FOUND_HERE = ("short_batch", "recompiles")  # From all the data, where preflight has a few batches.
MULTIPLE = "Keep a multiple of {shares} examples in it, counted after any validation_split."
DROP_OR_PAD = {
    "training": MULTIPLE,
    "validation": f"{MULTIPLE} Or pad it with rows of sample weight 0.",
    "test": "Pad it with rows of sample weight 0, or keep a multiple of {shares} examples.",
    "prediction": "Pad the input to a multiple of {shares} rows, and trim the result.",
}


class Review:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.on_jax = stage, keras.backend.backend() == "jax"
        # Where the script made each layer, and last compiled each model.
        self.made: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self.compiled: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self.policy_set: Place | None = None
        self._reports: dict[Any, Report | None] = {}
        self._shapes: dict[Any, set[Any]] = collections.defaultdict(set)
        self._batches: collections.Counter[Any] = collections.Counter()

    def place_of(self, model: Any, layer_name: str | None) -> Place | None:
        named = (each for each in _internals.all_layers(model) if each.name == layer_name)
        return self.made.get(next(named, model)) if layer_name not in (None, THE_LOSS) else None

    def shares(self, model: Any) -> int:
        """Into how many parts a batch is cut."""
        if not self.on_jax:
            return int(model.distribute_strategy.num_replicas_in_sync)
        if not (distribution := keras.distribution.distribution()):
            return 1
        return int(distribution.device_mesh.backend_mesh.shape[distribution.batch_dim_name])

    def check_batches(self, model: Any, found: Scan, role: str) -> None:
        stage, shares, size = self.stage, self.shares(model), found.batch_size
        uneven = [rows for rows in found.sizes if rows % shares]
        is_usual = size in uneven and found.sizes[size] > 1
        if uneven:
            rows = size if is_usual else uneven[0]
            which = "a batch size" if is_usual else "a batch"
            harm = "Keras on JAX crashes on it" if self.on_jax else "a TPU has to pad it"
            message = (
                f"The {role} data has {which} of {rows:,}, which does not divide over {shares} "
                f"replicas, and {harm}."
            )
            fix = DROP_OR_PAD[role].format(shares=shares)
            if role == "training" and not found.is_arrays:
                fix = "Leave that batch out, as drop_remainder=True does in tf.data and Grain."
            if is_usual:
                fix = f"Use a batch size of {max(size // shares, 1) * shares:,}, and whole batches."
            is_fatal = self.on_jax or (is_usual and role == "training")
            stage.find("short_batch", message, fix, "error" if is_fatal else "warning", about=role)
        if not found.has_last and not found.is_endless:
            stage.note(
                f"{stage.here()}: only {found.read:,} batches of the {role} data could be read in "
                f"{SECONDS} s, so its last batch was not seen."
            )
        elif found.read < (found.count or 0) and not found.is_endless:
            stage.note(
                f"{stage.here()}: only {found.read:,} of the {found.count:,} batches of {role} "
                "data were searched for bad values."
            )
        key = stage.here(), id(model), role
        self._shapes[key] |= found.shapes
        self._batches[key] += found.read
        compiles, calls = len(self._shapes[key]), self._batches[key]
        lengths = {tuple(shape[1:] for shape in each) for each in self._shapes[key]}
        if compiles > 3 or (compiles > 2 and len(lengths) > 1):  # Not just short batches.
            report_compiles(stage, f"The {role} step", compiles, calls, PAD_THEM)

    def is_misplaced(self, model: Any) -> bool:
        """Whether the model was built before the distribution that JAX now has."""
        if not self.on_jax or not (distribution := keras.distribution.distribution()):
            return False
        for layer in _internals.all_layers(model)[::-1]:
            is_early = any(_internals.sharding_of(each) is None for each in layer.weights)
            if is_early and distribution.device_mesh.devices.size > 1:
                message = (
                    "This was built before the distribution was set, so its weights are on one "
                    "device. Keras crashes when it is given a batch that is spread over all."
                )
                fix = "Call keras.distribution.set_distribution before you build or load anything."
                place = self.made.get(model) or self.made.get(layer)
                self.stage.find("placement", message, fix, place=place)
                return True
        return False

    def check_training_place(self, model: Any) -> None:
        stage, replicas = self.stage, self.stage.replicas
        if self.on_jax:
            distribution = keras.distribution.distribution()
            if (used := distribution.device_mesh.devices.size if distribution else 1) < replicas:
                message = f"This fit uses {used} of the slice's {replicas} devices."
                fix = (
                    "Before you build the model, call keras.distribution.set_distribution("
                    "keras.distribution.DataParallel()), and leave it set."
                )
                stage.find("placement", message, fix, "warning")
            return
        self.check_strategy(model.distribute_strategy, self.made.get(model))

    def check_strategy(self, strategy: Any, place: Place | None = None) -> None:
        import tensorflow as tf

        if not isinstance(strategy, tf.distribute.TPUStrategy):
            is_chosen = isinstance(strategy, tf.distribute.MirroredStrategy)
            message = (
                "This model was not built in a TPUStrategy's scope, so it would train on the "
                "host's CPU while the TPU is idle."
            )
            fix = "Connect to the TPU, and build and compile inside `with strategy.scope():`."
            severity = "warning" if is_chosen else "error"  # The script may choose by the machine.
            self.stage.find("placement", message, fix, severity, place)

    def check_compiled(self, model: Any) -> None:
        if self.on_jax:
            import jax

            is_eager = model.run_eagerly or not model.jit_compile or jax.config.jax_disable_jit
            fix = (
                "Leave run_eagerly and jit_compile out of compile(). Keras also switches the "
                "compiler off for a layer that has supports_jit = False."
            )
        else:
            import tensorflow as tf

            is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
            fix = "Leave run_eagerly out of compile(), and do not call run_functions_eagerly."
        if is_eager:
            harm = "so a TPU gets it one op at a time" if self.on_jax else "which a TPU refuses"
            message = f"The step is not compiled, {harm}."
            self.stage.find("uncompiled", message, fix, place=self.compiled.get(model))

    def preflight(self, model: Any, training: Scan, validation: Scan | None) -> Report | None:
        """Preflight's report, whose findings are added. A fit in a loop is judged once."""
        weights = tuple((each.shape, each.trainable) for each in model.weights)
        key = self.stage.here(), weights, frozenset(training.shapes)
        if key not in self._reports:
            self._reports[key] = report = self._preflight(model, training, validation)
            for finding in report.findings if report else []:
                if finding.kind not in FOUND_HERE:
                    self.stage.adopt(finding, self._cause_of(finding, model))
        return self._reports[key]

    def _preflight(self, model: Any, training: Scan, validation: Scan | None) -> Report | None:
        # Where the script uses fewer devices than the slice has, each one's share is what counts.
        is_split = self.on_jax and isinstance(
            keras.distribution.distribution(), keras.distribution.ModelParallel
        )
        scale = 1 if is_split else self.stage.replicas / self.shares(model)
        size = max(round(training.batch_size * scale), 1)
        check = partial(preflight, model, self.stage.report.tpu, size, method="estimate")
        try:
            data = replace(_as_data(training), batch_size=size)
            held_out = validation and _as_data(validation, "validation ")
            if self.on_jax:
                return check(data=data, validation_data=held_out)
            with ThreadPoolExecutor(1) as outside_any_scope:
                return outside_any_scope.submit(check, data=data, validation_data=held_out).result()
        except UsageError as error:  # If the script is at fault, its own fit will now say how.
            self.stage.note(f"{self.stage.here()}: preflight could not judge this fit. {error}")
            return None

    def _cause_of(self, finding: Finding, model: Any) -> Place | None:
        """The line to change, if that is not the call's own."""
        if finding.kind == "precision" and "float16" in finding.message:
            layers = _internals.all_layers(model)
            narrow = (each for each in layers if each.weights and "16" in each.dtype_policy.name)
            layer = next((each for each in narrow if not isinstance(each, keras.Model)), model)
            is_global = layer.dtype_policy.name == keras.config.dtype_policy().name
            return self.policy_set if is_global else self.made.get(layer)
        return None if finding.kind == "memory" else self.place_of(model, finding.layer)

    def record(self, training: Scan, report: Report | None, steps: int | None) -> None:
        stage, place = self.stage, self.stage.here()
        step = report.estimated_step_seconds if report else None
        stage.fit_calls[place] += 1
        stage.fits[place] = Fit(
            **vars(place),
            steps=steps,
            batch_size=training.batch_size,
            verdict=report.verdict if report else "not checked",
            hbm_bytes=report.hbm_bytes if report else None,
            step_seconds=step,
            input_seconds=training.seconds,
        )
        stage.save()
        if step and training.seconds and training.seconds > max(step, LEAST_SLOW_INPUT):
            in_all = (
                f" That makes the fit {duration(steps * training.seconds / 3600)} long."
                if steps
                else ""
            )
            message = (
                f"A batch takes {milliseconds(training.seconds)} to make on this machine, and the "
                f"step is estimated at {milliseconds(step)}, so the TPU would wait.{in_all}"
            )
            fix = (
                "Prepare batches in parallel (workers= in a PyDataset, num_parallel_calls= in "
                "tf.data), or do the work once and cache it. A TPU's host has more cores to use."
            )
            stage.find("input_bound", message, fix, "warning")


def _as_data(found: Scan, prefix: str = "") -> Data:
    def batches() -> Any:
        yield from found.samples

    data = read_data(batches, None, prefix)
    if found.spec is None:
        return data
    # Only the data set itself says that a tensor is ragged or sparse.
    declared = [type(each).__name__.removesuffix("Spec") for each in keras.tree.flatten(found.spec)]
    specs = keras.tree.flatten(data.specs)
    specs = [
        replace(spec, kind=kind) if kind in ("RaggedTensor", "SparseTensor") else spec
        for spec, kind in zip(specs, declared, strict=False)
    ]
    return replace(data, specs=keras.tree.pack_sequence_as(data.specs, specs))
