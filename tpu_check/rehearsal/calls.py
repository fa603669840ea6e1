"""`fit`, `train_on_batch`, `evaluate` and `predict`, each judged and then run on a few batches."""

import collections
import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tpu_check import _internals
from tpu_check.data.reader import Data, are_arrays, read_arrays, read_stream, rows_of
from tpu_check.estimate.hours import steps_in_a_call
from tpu_check.rehearsal.feed import feed, rounded_up
from tpu_check.rehearsal.not_finite import Watch, check_results
from tpu_check.rehearsal.review import Review
from tpu_check.rules import batches
from tpu_check.rules.finding import Finding
from tpu_check.rules.training import COMPILE_AGAIN, built_too_early

Options = dict[str, Any]  # Every argument of the call, by name.
Run = Callable[..., Any]  # Keras's own method, bound to the model.
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
KERAS_BATCH = 32


class Calls:
    def __init__(self, review: Review) -> None:
        self.review, self.stage = review, review.stage
        self._cannot_run: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._scores: dict[object, Any] = {}  # The latest from train_on_batch.
        self._has_diverged = False  # After that, every later batch would seem to be at fault.

    def _judge(
        self, model: Any, datasets: list[Data], shares: int, steps: int | None, in_a_call: int
    ) -> set[str | None]:
        """Check and count one call that trains, and return the kinds of error that it has."""
        review = self.review
        review.check_place(model, datasets[0], shares)
        examined = review.examine_model(model, datasets, shares)
        found = [
            each for data in datasets for each in review.check_data(model, data, shares, examined)
        ]
        review.record(examined, datasets[0], found, steps, steps and steps / in_a_call)
        self._trained.add(model)
        self._cannot_run.pop(model, None)
        if (examined.report.hbm_bytes or 0) * self.stage.replicas > MEMORY:
            self._cannot_run[model] = "since its replicas would not fit in this machine's memory"
        errors = [each for each in (*found, *examined.report.findings) if each.severity == "error"]
        if any(map(self._stops_keras, errors)):
            self._cannot_run[model] = "because of its errors"
        kinds = {each.kind for each in errors}
        if not self._will_run(model) or "out_of_range" in kinds:
            review.adopt(each for data in datasets for each in batches.bad_values(data))
        return kinds

    def _stops_keras(self, finding: Finding) -> bool:
        # JAX computes on with an index that is out of range, and TensorFlow's CPU refuses it.
        fatal = {"unsupported_op", "crash", "placement"}
        if not self.review.on_jax:
            fatal.add("out_of_range")
        return finding.kind in fatal or finding == COMPILE_AGAIN or "into NaN" in finding.message

    def train_on_batch(self, model: Any, run: Run, options: Options) -> Any:
        parts = options["x"], options["y"], options["sample_weight"]
        data = tuple(part if are_arrays(part) else np.asarray(part) for part in parts)
        batch = self._read("training", data, rows_of(data), None)
        shares = self.review.shares(model) if self.review.on_jax else 1
        errors = self._judge(model, [batch], shares, 1, 1)
        self.stage.count_step()
        if not self._can_run(model):
            return _zero_scores(model, options)
        key = id(model), options["return_dict"], *batch.shapes
        is_finite = Data().note(batch.to_run[0])
        if not (self.stage.is_skimming and key in self._scores and is_finite):
            arrays = {name: part for name, part in feed(batch, shares).items() if name in options}
            with self._running(model):
                self._scores[key] = run(**options | arrays)
            if "out_of_range" not in errors and not self._has_diverged:
                self._has_diverged = check_results(self.stage, _loss_in(self._scores[key]), batch)
        return self._scores[key]

    def fit(self, model: Any, run: Run, options: Options) -> Any:
        stage, review = self.stage, self.review
        epochs = range(options["initial_epoch"], options["epochs"])
        data, held_out = _split(options)
        per_epoch = options["steps_per_epoch"]
        limit = per_epoch and per_epoch * max(len(epochs), 1)
        training = self._read("training", data, options["batch_size"], limit)
        size = options["validation_batch_size"] or options["batch_size"]
        validation = held_out and self._read(
            "validation", held_out, size, options["validation_steps"]
        )
        steps = self._batches_taken(training, data[0], per_epoch, len(epochs))
        if validation:
            self._batches_taken(validation, held_out[0], options["validation_steps"], len(epochs))
        datasets = [training, validation] if validation else [training]
        errors = self._judge(model, datasets, review.shares(model), steps, steps_in_a_call(model))
        stage.count_round()
        if not self._can_run(model):
            model.history = keras.callbacks.History()
            model.history.history = collections.defaultdict(lambda: [0.0] * len(epochs))
            model.history.epoch = list(epochs)
            return model.history

        stage.say(f"{stage.here()}: fit runs {len(training.to_run)} batches, as its last epoch.")
        callbacks = getattr(options["callbacks"], "callbacks", options["callbacks"])
        watch = [] if "out_of_range" in errors else [Watch(review, training)]
        options |= feed(training, review.shares(model)) | {
            "initial_epoch": epochs[-1] if epochs else epochs.start,
            "callbacks": [*watch, *keras.tree.flatten(callbacks or [])],
            "shuffle": False,
            "validation_split": 0.0,
            "validation_freq": 1,
        }
        options |= dict.fromkeys(("steps_per_epoch", "validation_steps"))
        if validation:
            *arrays, size = feed(validation, review.shares(model)).values()
            options |= {"validation_data": tuple(arrays), "validation_batch_size": size}
        with self._running(model):
            history = run(**options)
        if validation and "out_of_range" not in errors:
            check_results(stage, history.history.get("val_loss", []), validation)
        # The script may plot its history against the epochs that it asked for.
        history.epoch = list(epochs)
        history.history = {name: each[-1:] * len(epochs) for name, each in history.history.items()}
        return history

    def evaluate(self, model: Any, run: Run, options: Options) -> Any:
        data = options["x"], options["y"], options["sample_weight"]
        found = self._read_and_check(model, "test", data, options["batch_size"], options["steps"])
        if not self._can_run(model):
            return _zero_scores(model, options)
        with self._running(model):
            scores = run(**options | feed(found, self.review.shares(model)) | {"steps": None})
        check_results(self.stage, _loss_in(scores), found)
        return scores

    def predict(self, model: Any, run: Run, options: Options) -> Any:
        data = options["x"], None, None
        found = self._read_and_check(
            model, "prediction", data, options["batch_size"], options["steps"]
        )
        if not self._can_run(model):
            return _zeros_like_outputs(model, found)
        shares, start = self.review.shares(model), 0
        cut = feed(found, shares)
        with self._running(model):
            outputs = run(
                **options | {"x": cut["x"], "batch_size": cut["batch_size"], "steps": None}
            )
        check_results(self.stage, outputs, found)
        # The rows that were computed stand in for the others, so that the result has its real size.
        real_rows: list[int] = []
        for rows in map(rows_of, found.to_run.values()):
            real_rows += range(start, start + rows)
            start += rounded_up(rows, shares)
        chosen = np.resize(real_rows, found.examples)
        is_exact = start == len(real_rows) == found.examples
        return outputs if is_exact else keras.tree.map_structure(lambda each: each[chosen], outputs)

    def _read(self, role: str, data: Any, batch_size: int | None, limit: int | None) -> Data:
        x, steps = data[0], max(self.stage.steps, 1)
        if are_arrays(data):
            arrays = keras.utils.pack_x_y_sample_weight(*data)
            return read_arrays(arrays, role, batch_size or KERAS_BATCH, steps, limit)
        adapter = _internals.data_adapter(data, batch_size)  # It refuses whatever Keras would.
        is_known = hasattr(x, "element_spec") or isinstance(x, keras.utils.PyDataset)
        source = x if is_known else adapter.get_numpy_iterator()
        found = read_stream(source, role, steps, limit, whole=role == "prediction")
        found.count = found.count or adapter.num_batches
        return found

    def _batches_taken(self, data: Data, source: Any, steps: int | None, passes: int) -> int | None:
        """In the real call. Data that ends too soon for it, or never, is reported."""
        is_once = inspect.isgenerator(source)
        self.review.adopt(batches.wrong_length(data, steps, passes, is_once))
        if not (in_a_pass := min(filter(None, (steps, data.count)), default=None)):
            if data.role == "validation" and not data.is_endless:
                self.stage.give_up(
                    f"{self.stage.here()}: the validation data had not ended after {data.read:,} "
                    "batches. If it never does, nor will the first epoch. Pass validation_steps."
                )
            return None
        taken = in_a_pass * passes
        return min(taken, data.count) if is_once and data.count else taken

    def _read_and_check(
        self, model: Any, role: str, data: Any, batch_size: Any, limit: Any
    ) -> Data:
        found, review = self._read(role, data, batch_size, limit), self.review
        self._batches_taken(found, data[0], limit, 1)
        faults = review.check_data(model, found, review.shares(model))
        faults += review.adopt(built_too_early(model) if review.on_jax else [], model)
        if any(map(self._stops_keras, faults)):
            self._cannot_run[model] = "because of its errors"
        if not self._will_run(model):
            review.adopt(batches.bad_values(found))
        return found

    def _will_run(self, model: Any) -> bool:
        return bool(self.stage.steps) and model not in self._cannot_run

    def _can_run(self, model: Any) -> bool:
        """It also notes why not."""
        if self.stage.steps and (reason := self._cannot_run.get(model)):
            self.stage.note(f"{self.stage.here()}: the model was not run, {reason}.")
        return self._will_run(model)

    @contextlib.contextmanager
    def _running(self, model: Any) -> Iterator[None]:
        """Go on in spite of the mistakes that have been reported."""
        with contextlib.ExitStack() as undo:
            changes: Options = {"steps_per_execution": 1}
            if not self.review.on_jax:  # Logical replicas cannot be compiled, or run eagerly.
                changes |= {"jit_compile": False, "run_eagerly": False}
            elif model not in self._trained:
                undo.enter_context(self._watching_attention(model))
            for name, value in changes.items():
                undo.callback(setattr, model, name, getattr(model, name))
                setattr(model, name, value)
            yield

    @contextlib.contextmanager
    def _watching_attention(self, model: Any) -> Iterator[None]:
        from tpu_check.rules import attention

        with attention.watching() as findings:
            yield
        self.review.adopt(findings, model)


def _split(options: Options) -> tuple[Any, Any]:
    """The training data and the validation data, each as (x, y, sample_weight)."""
    data, held_out = (
        (options["x"], options["y"], options["sample_weight"]),
        options["validation_data"],
    )
    if held_out is not None:
        return data, keras.utils.unpack_x_y_sample_weight(held_out)
    if options["validation_split"]:
        return _internals.validation_split(data, options["validation_split"])
    return data, None


def _loss_in(scores: Any) -> Any:
    return scores.get("loss", 0) if isinstance(scores, dict) else keras.tree.flatten(scores)[:1]


def _zero_scores(model: Any, options: Options) -> Any:
    if options["return_dict"]:
        return collections.defaultdict(float, loss=0.0)
    count = 1 + len(list(filter(None, keras.tree.flatten(_internals.given_metrics(model)))))
    return [0.0] * count if count > 1 else 0.0


def _zeros_like_outputs(model: Any, found: Data) -> Any:
    def described(array: Any) -> Any:
        return keras.KerasTensor(array.shape, "string" if array.dtype == object else array.dtype)

    def zeros(output: Any) -> Any:
        return np.broadcast_to(np.float32(0), (found.examples, *output.shape[1:]))

    x, *_ = keras.utils.unpack_x_y_sample_weight(found.to_run[0])
    inputs = keras.tree.map_structure(described, x)
    return keras.tree.map_structure(zeros, model(inputs))
