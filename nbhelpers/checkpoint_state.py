"""What a checkpoint holds of a model. Both backends write the same, so either resumes the other."""

import hashlib
from collections.abc import Container
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbhelpers._internals import optimized_variables
from nbhelpers.errors import CheckpointError
from nbhelpers.optimizers import FusedAdam


def variable_groups(model: Any, others: dict[str, Any]) -> dict[str, list[Any]]:
    """Plain lists: Keras's own object graph, and so its keys, changes between versions."""
    weights = {id(weight) for weight in model.weights}
    return {
        "weights": model.weights,
        "random_state": [each for each in model.variables if id(each) not in weights],
        "optimizer": model.optimizer.variables,
        **{name: each.variables for name, each in others.items()},
    }


def snapshot(groups: dict[str, list[Any]], step: int) -> Any:
    """Made anew for each save: JAX gives a variable a new array at every update."""

    def saveable(variable: Any) -> Any:
        value = getattr(variable, "value", variable)
        return value if isinstance(value, tf.Variable) else tf.Variable(np.asarray(value))

    lists = {name: list(map(saveable, group)) for name, group in groups.items()}
    return tf.train.Checkpoint(**lists, step=tf.Variable(step, dtype=tf.int64))


def without(left_out: dict[int, str], weights: list[Any]) -> list[Any]:
    return [0 if index in left_out else weight for index, weight in enumerate(weights)]


def stored_group(stored: dict[str, Any], name: str, left_out: dict[int, Any]) -> list[Any]:
    count = sum(key.startswith(f"{name}/") for key in stored)
    keys = (f"{name}/{index}/.ATTRIBUTES/VARIABLE_VALUE" for index in range(count))
    return [left_out.get(index, stored[key]) for index, key in enumerate(keys)]


def fingerprints(model: Any, wanted: Container[int]) -> dict[int, str]:
    chosen = {at: weight for at, weight in enumerate(model.weights) if at in wanted}
    return {at: hashlib.sha256(each.numpy().tobytes()).hexdigest() for at, each in chosen.items()}


def refuse_split_weights(model: Any) -> None:
    for weight in model.weights:
        shards = getattr(weight.value, "global_shards", [])  # Only JAX's arrays have them.
        on_this_host = [shard.index for shard in shards if shard.data is not None]
        if any(shard.index not in on_this_host for shard in shards):
            raise CheckpointError(
                f"{weight.path} is split over several hosts, and Checkpoints saves from one. "
                "Save with Orbax on every host, as lesson 18 does."
            )


def positions(model: Any, weights: list[Any]) -> list[int]:
    position = {id(weight): index for index, weight in enumerate(model.weights)}
    return [position[id(weight)] for weight in weights if id(weight) in position]


def describe_optimizer(model: Any, optimizer: Any) -> tuple[str, list[int]]:
    """Its algorithm and the weights that it trains, which only its first step would reveal."""
    algorithm = "Adam" if type(optimizer) is FusedAdam else type(optimizer).__name__
    return algorithm, positions(model, optimized_variables(optimizer))


def build_optimizer(model: Any, optimizer: Any, weights: list[Any]) -> None:
    """On the devices that hold the model, which need not be the default ones."""
    if optimizer.built:
        return
    if keras.backend.backend() == "jax":
        sharding = model.weights[0].value.sharding
        devices = sharding.mesh.devices.flat if hasattr(sharding, "mesh") else sharding.device_set
        strategy = keras.distribution.DataParallel(devices=list(devices))
    else:
        strategy = model.distribute_strategy
    with strategy.scope():
        optimizer.build(weights)


def is_chief(model: Any) -> bool:
    """Whether this process is the one that writes, of all those that train the model."""
    if keras.backend.backend() == "jax":
        import jax

        return bool(jax.process_index() == 0)
    return bool(model.distribute_strategy.extended.should_checkpoint)


def learning_rates(optimizers: dict[str, Any], only_constant: bool = False) -> dict[str, float]:
    """Also from inside Keras's two wrappers. A constant rate is a variable; a schedule is code."""
    rates = {}
    for name, optimizer in optimizers.items():
        unscaled = getattr(optimizer, "inner_optimizer", optimizer)
        for index, each in enumerate(getattr(unscaled, "optimizers", [unscaled])):
            if isinstance(each.learning_rate, keras.Variable) or not only_constant:
                rates[f"{name}_{index}"] = float(keras.ops.convert_to_numpy(each.learning_rate))
    return rates


def with_stored_names(optimizers: dict[str, Any], rates: dict[str, float]) -> dict[str, Any]:
    """Release 0.2.0 named optimizers otherwise on TensorFlow. Its rates list them all, in order."""
    stored = dict.fromkeys(key.rpartition("_")[0] for key in rates)
    older = (name for name in stored if name not in optimizers)
    names = [name if name in stored else next(older, name) for name in optimizers]
    return dict(zip(names, optimizers.values(), strict=True))


def describe_layers(layer: Any) -> list[Any]:
    """A model's layers, activations and weight shapes, without names, which vary between runs."""
    shapes = [list(weight.shape) for weight in layer.weights]
    if isinstance(layer, keras.Model):
        inner = [each for each in layer.layers if not isinstance(each, keras.layers.InputLayer)]
        return [*map(describe_layers, inner), shapes]
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    return [type(layer).__name__, activation, shapes]
