"""Finds the first NaN of a `fit`: its batch, its row and its layer."""

import contextlib
import math
from typing import Any
from unittest import mock

import keras
import numpy as np

from tpu_check import _internals
from tpu_check.data.reader import Data, first_bad_row
from tpu_check.rehearsal.review import Review
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.batches import MEND_THE_EXAMPLE, bad_value_in
from tpu_check.rules.finding import error

LARGEST_STATE = 2**20  # A larger weight that is not trained is frozen, and cannot change.


def check_results(stage: Stage, results: Any, found: Data) -> bool:
    """Whether the loss or the predictions of a call are not finite, which is then reported."""
    if all(first_bad_row(np.asarray(each)) is None for each in keras.tree.flatten(results)):
        return False
    cause = bad_value_in(found, found.to_run)
    message = (
        f"The {found.role} data gives a NaN or an infinity. {cause or 'Its values are finite.'}"
    )
    fix = MEND_THE_EXAMPLE if cause else "Call the model on it, and look at each layer's output."
    stage.find(error("not_finite", message, fix))
    return True


class Watch(keras.callbacks.Callback):
    """Takes back each step that is not finite, so that the rest of the script can be checked."""

    def __init__(self, review: Review, found: Data) -> None:
        super().__init__()
        self.review, self.found, self.has_reported = review, found, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        model = self.model
        small = [
            each for each in model.non_trainable_weights if math.prod(each.shape) < LARGEST_STATE
        ]
        state = [*model.trainable_weights, *small, *model.metrics_variables]
        state += getattr(model.optimizer, "variables", [])
        self.before = [(each, np.array(each.numpy())) for each in state]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        spoilt = [each for each in self.model.trainable_weights if first_bad_row(each) is not None]
        losses = [value for name, value in (logs or {}).items() if name.endswith("loss")]
        loss_is_bad = any(not np.isfinite(value).all() for value in losses)
        if not spoilt and not loss_is_bad:
            return
        for variable, value in self.before:
            variable.assign(value)
        if not self.has_reported:
            self.has_reported = True
            self._report(*list(self.found.to_run.items())[batch], loss_is_bad, spoilt)
        if logs:  # Or TerminateOnNaN would end the fit before its checkpoint.
            logs.update({name: np.nan_to_num(value) for name, value in logs.items()})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training = True  # A restored backup can leave more epochs than one.

    def _report(self, number: int, batch: Any, loss_is_bad: bool, spoilt: list[Any]) -> None:
        layer, row = self._first_bad_layer(batch)
        cause = bad_value_in(self.found, [number])
        place = self.review.made.get(layer) if layer and not cause else None
        if cause:
            cause += f" It reaches the layer {layer.name} first." if layer else ""
            fix = MEND_THE_EXAMPLE
        elif layer:
            cause = f"The layer {layer.name} makes it from finite inputs, in row {row}."
            fix = (
                "Keep logs, roots and divisions away from zero. If the values grow from step to "
                "step, lower the learning rate."
            )
            if layer.compute_dtype != "float32":
                fix = f'It computes in {layer.compute_dtype}, so try it with dtype="float32". {fix}'
            elif self._is_from_rounding(batch):
                cause += " It does so only when products are rounded, as a TPU rounds them."
                fix = 'Compute its products inside `with jax.default_matmul_precision("highest"):`.'
        elif loss_is_bad:
            cause = "The model's outputs are finite, and the loss is not."
            fix = "Give the loss logits, with from_logits=True, and check the labels' range."
        else:
            layers = _internals.all_layers(self.model)[::-1]
            owners = [each for each in layers if any(w is spoilt[-1] for w in each.weights)]
            place = self.review.made.get(owners[0])
            cause = f"The loss is finite, but the gradient that reaches {owners[0].name} is not."
            fix = "Look after that layer for a root or a norm of zero, or a `where` around a log."
        message = f"The first NaN or infinity is in batch {number:,} of the unshuffled data."
        self.review.stage.find(error("not_finite", f"{message} {cause}", fix), place)

    def _is_from_rounding(self, batch: Any) -> bool:
        if not self.review.on_jax:
            return False
        import jax

        with jax.default_matmul_precision("highest"):
            return self._first_bad_layer(batch)[0] is None

    def _first_bad_layer(self, batch: Any) -> tuple[Any, int | None]:
        """Call the model without compiling, and look at what each layer returns."""
        bad: list[tuple[Any, int]] = []
        call = keras.Layer.__call__

        def watched_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = call(layer, *args, **kwargs)
            rows = map(first_bad_row, keras.tree.flatten(outputs))
            bad.extend((layer, row) for row in rows if row is not None)
            return outputs

        with (
            mock.patch.object(keras.Layer, "__call__", watched_call),
            keras.StatelessScope(),
            contextlib.suppress(Exception),  # A model with a step of its own may have no call.
        ):
            self.model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)
        return bad[0] if bad else (None, None)
