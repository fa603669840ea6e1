"""Faults in how a model was built and compiled, which need no trace of its step."""

import sys
from collections.abc import Iterator
from typing import Any

import keras

from tpu_check import _internals
from tpu_check.rules.finding import Finding, error, warning
from tpu_check.rules.precision import bfloat16_faults

COMPILE_AGAIN = error(
    "uncompiled",
    "Layers were frozen or unfrozen after the model was compiled. On JAX fit then crashes, and on "
    "TensorFlow it goes on training the same layers as before.",
    "Compile again, with a new optimizer, after you change `trainable`.",
)
ALL_FROZEN = error(
    "uncompiled",
    "Every weight of this model is frozen, so training changes nothing.",
    "Keras 3 reads `trainable` when a model trains, and not when it is compiled. Set it before "
    "each call, as for the two halves of a GAN.",
)


def all_frozen(model: Any) -> Iterator[Finding]:
    has_usual_step = type(model).train_step is keras.Model.train_step
    layers = _internals.all_layers(model)
    has_weights_to_train = any(map(_internals.own_trainable_variables, layers))
    if has_usual_step and has_weights_to_train and not model.trainable_weights:
        yield ALL_FROZEN


def optimizer_faults(trained: list[Any], optimizer: Any, replicas: int) -> Iterator[Finding]:
    inner = getattr(optimizer, "inner_optimizer", optimizer)  # Loss scaling wraps the real one.
    yield from bfloat16_faults(trained, inner)
    clips = [name for name in ("clipnorm", "global_clipnorm", "clipvalue") if getattr(inner, name)]
    if clips and replicas > 1 and keras.backend.backend() == "tensorflow":
        message = (
            f"With {clips[0]}, each of the {replicas} replicas clips its own share of the gradient "
            f"before they are added, so a step can be up to {replicas} times as long as on one."
        )
        fix = f"Divide {clips[0]} by {replicas}, or clip the sum in a step of your own."
        yield warning("clipping", message, fix)


def _uncompiled_on_jax(model: Any) -> Finding:
    message = "The step is not compiled, so a TPU gets it one op at a time."
    names = [each.name for each in _internals.all_layers(model) if not each.supports_jit]
    if not names:
        return error("uncompiled", message, "Leave run_eagerly and jit_compile out of compile().")
    cause = "Keras switches the compiler off for a layer with supports_jit = False."
    fix = (
        f"Move {', '.join(names)} out of the model, into the input pipeline. "
        "Write a layer that has weights with keras.ops instead, and set its supports_jit to True."
    )
    return error("uncompiled", f"{message} {cause}", fix, names[0])


def eager_step(model: Any) -> Iterator[Finding]:
    if keras.backend.backend() == "jax":
        if model.run_eagerly or not model.jit_compile or sys.modules["jax"].config.jax_disable_jit:
            yield _uncompiled_on_jax(model)
    elif model.run_eagerly or sys.modules["tensorflow"].config.functions_run_eagerly():
        fix = "Leave run_eagerly out of compile(), and do not call run_functions_eagerly."
        yield error("uncompiled", "The step is not compiled, which a TPU refuses.", fix)


def is_stale(model: Any) -> bool:
    """Whether `fit` would update other weights than those that are now trainable."""
    if not model.optimizer.built or type(model).train_step is not keras.Model.train_step:
        return False
    known = set(map(id, _internals.variables_known_to(model.optimizer)))
    trainable = set(map(id, model.trainable_variables))
    can_do_with_fewer = keras.backend.backend() == "tensorflow" and model.train_function is None
    return not trainable <= known if can_do_with_fewer else trainable != known


def built_too_early(model: Any) -> Iterator[Finding]:
    """The outermost part that is on one device, while the rest of the model is spread out."""
    if keras.backend.backend() == "jax":
        distribution = keras.distribution.distribution()
        if not distribution or distribution.device_mesh.devices.size == 1:
            return
        early = {id(each) for each in model.weights if _internals.sharding_of(each) is None}
        when = "before the distribution was set"
        fix = "Call keras.distribution.set_distribution before you build or load anything."
    else:
        is_inside = model.distribute_strategy.extended.variable_created_in_scope
        early = {id(each) for each in model.trainable_weights if not is_inside(each.value)}
        when = "outside the strategy's scope in which the model is trained"
        fix = "Build or load every part of the model inside the same `with strategy.scope():`."
    for layer in _internals.all_layers(model) if early else []:
        weights = layer.trainable_weights or layer.weights
        if weights and all(id(each) in early for each in weights):
            message = f"This was built {when}, so its weights are on one device, and Keras crashes."
            yield error("placement", message, fix, layer.name)
            return


def idle_devices(used: int, replicas: int, sizes: list[int], fix: str) -> Iterator[Finding]:
    """`sizes` are those of the batches, which have to divide once the fix is applied."""
    if used < replicas:
        if uneven := [size for size in sizes if size % replicas]:
            fix += (
                f" Every batch must then divide over {replicas} devices, and the batch of "
                f"{uneven[0]:,} does not, so drop or pad it."
            )
        yield warning(
            "placement", f"This training uses {used} of the slice's {replicas} devices.", fix
        )
