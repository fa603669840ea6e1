"""Lets a model's training step be traced without changing the model.

Cloning would not do: it needs a config, which subclassed models often lack. Instead the parts
that tracing would build, and variables that belong to a strategy, are swapped out for a while.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf


@contextlib.contextmanager
def isolated(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo, tf.device("/CPU:0"):
        loss, metrics = model._compile_loss, model._compile_metrics
        given = [] if metrics is None else [metrics._user_metrics, metrics._user_weighted_metrics]
        variables = [*model.variables, *model.metrics_variables]
        for metric in keras.tree.flatten(given):
            variables += getattr(metric, "variables", [])
        for variable in {id(variable): variable for variable in variables}.values():
            value = variable.value
            if isinstance(value, tf.distribute.DistributedValues) or "CPU:0" not in value.device:
                plain = tf.Variable(tf.zeros(value.shape, value.dtype), trainable=value.trainable)
                undo.enter_context(mock.patch.dict(vars(variable), _value=plain))

        spares = {
            name: type(value).from_config(value.get_config())
            for name, value in vars(model).items()
            if isinstance(value, keras.Optimizer)
        }
        if "optimizer" in spares:
            spares["optimizer"].build(model.trainable_variables)
        if loss is not None:
            spares["_compile_loss"] = type(loss)(
                loss._user_loss, loss._user_loss_weights, output_names=loss.output_names
            )
        if metrics is not None:
            spares["_compile_metrics"] = type(metrics)(*given, output_names=metrics.output_names)
        undo.enter_context(mock.patch.dict(vars(model), spares))
        yield
