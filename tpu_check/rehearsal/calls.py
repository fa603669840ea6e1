"""`fit`, `evaluate` and `predict`, each judged and then run on a few of its batches."""

import collections
import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tpu_check import _internals
from tpu_check.rehearsal.feed import feed, rounded_up
from tpu_check.rehearsal.not_finite import Watch, check_results
from tpu_check.rehearsal.review import Review
from tpu_check.rehearsal.scan import Scan, rows_of, scan

Options = dict[str, Any]  # Every argument of the call, by name.
Run = Callable[..., Any]  # Keras's own method, bound to the model.
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Calls:
    def __init__(self, review: Review) -> None:
        self.review, self.stage = review, review.stage
        self._cannot_run: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()

    def fit(self, model: Any, run: Run, options: Options) -> Any:
        stage, review = self.stage, self.review
        epochs = range(options["initial_epoch"], options["epochs"])
        data, held_out = _split(options)
        per_epoch = options["steps_per_epoch"]
        limit = per_epoch and per_epoch * max(len(epochs), 1)
        training = self._scan(model, "training", data, options["batch_size"], limit)
        size = options["validation_batch_size"] or options["batch_size"]
        validation = held_out and self._scan(
            model, "validation", held_out, size, options["validation_steps"]
        )
        if training.is_endless and not per_epoch:
            message = "The training data has no end, so the first epoch would never finish."
            stage.find("crash", message, "Pass steps_per_epoch.")
        review.check_training_place(model)
        review.check_compiled(model)
        report = review.preflight(model, training, validation)
        review.record(training, report, (per_epoch or training.count or 0) * len(epochs) or None)
        stage.count_round()
        self._trained.add(model)

        errors = (
            {each.kind for each in report.findings if each.severity == "error"} if report else set()
        )
        # JAX computes on with an index that is out of range, and TensorFlow's CPU refuses it.
        if "unsupported_op" in errors or ("out_of_range" in errors and not review.on_jax):
            self._cannot_run[model] = "because of its errors"
        elif report and (report.hbm_bytes or 0) * stage.replicas > MEMORY:
            self._cannot_run[model] = "since its replicas would not fit in this machine's memory"
        else:
            self._cannot_run.pop(model, None)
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
            check_results(stage, history.history.get("val_loss", []), validation, "validation")
        # The script may plot its history against the epochs that it asked for.
        history.epoch = list(epochs)
        history.history = {name: each[-1:] * len(epochs) for name, each in history.history.items()}
        return history

    def evaluate(self, model: Any, run: Run, options: Options) -> Any:
        data = options["x"], options["y"], options["sample_weight"]
        found = self._scan(model, "test", data, options["batch_size"], options["steps"])
        if not self._can_run(model):
            count = 1 + len(list(filter(None, keras.tree.flatten(_internals.given_metrics(model)))))
            if options["return_dict"]:
                return collections.defaultdict(float, loss=0.0)
            return [0.0] * count if count > 1 else 0.0
        with self._running(model):
            scores = run(**options | feed(found, self.review.shares(model)) | {"steps": None})
        loss = scores.get("loss", 0) if isinstance(scores, dict) else keras.tree.flatten(scores)[:1]
        check_results(self.stage, loss, found, "test")
        return scores

    def predict(self, model: Any, run: Run, options: Options) -> Any:
        data = options["x"], None, None
        found = self._scan(model, "prediction", data, options["batch_size"], options["steps"])
        if not self._can_run(model):
            return _zeros_like_outputs(model, found)
        shares, start = self.review.shares(model), 0
        cut = feed(found, shares)
        with self._running(model):
            outputs = run(
                **options | {"x": cut["x"], "batch_size": cut["batch_size"], "steps": None}
            )
        check_results(self.stage, outputs, found, "prediction")
        # The rows that were computed stand in for the others, so that the result has its real size.
        real_rows: list[int] = []
        for rows in map(rows_of, found.to_run.values()):
            real_rows += range(start, start + rows)
            start += rounded_up(rows, shares)
        chosen = np.resize(real_rows, found.examples)
        is_exact = start == len(real_rows) == found.examples
        return outputs if is_exact else keras.tree.map_structure(lambda each: each[chosen], outputs)

    def _scan(self, model: Any, role: str, data: Any, batch_size: Any, limit: Any) -> Scan:
        found = scan(data, batch_size, self.stage.steps, limit, whole=role == "prediction")
        self.review.check_batches(model, found, role)
        self.review.is_misplaced(model)
        return found

    def _can_run(self, model: Any) -> bool:
        if self.stage.steps and (reason := self._cannot_run.get(model)):
            self.stage.note(f"{self.stage.here()}: the model was not run, {reason}.")
        return bool(self.stage.steps) and model not in self._cannot_run

    @contextlib.contextmanager
    def _running(self, model: Any) -> Iterator[None]:
        """Go on in spite of the mistakes that have been reported."""
        with contextlib.ExitStack() as undo:
            if self.review.is_misplaced(model):
                undo.callback(
                    keras.distribution.set_distribution, keras.distribution.distribution()
                )
                keras.distribution.set_distribution(None)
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
        for finding in findings:
            self.stage.adopt(finding, self.review.place_of(model, finding.layer))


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


def _zeros_like_outputs(model: Any, found: Scan) -> Any:
    def described(array: Any) -> Any:
        return keras.KerasTensor(array.shape, "string" if array.dtype == object else array.dtype)

    def zeros(output: Any) -> Any:
        return np.broadcast_to(np.float32(0), (found.examples, *output.shape[1:]))

    x, *_ = keras.utils.unpack_x_y_sample_weight(found.to_run[0])
    inputs = keras.tree.map_structure(described, x)
    return keras.tree.map_structure(zeros, model(inputs))
