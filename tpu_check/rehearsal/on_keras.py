"""Steps into Keras: notes where things are made, and hands the runs of a model to `Calls`."""

import contextlib
import functools
import inspect
import math
import operator
import sys
import traceback
from typing import Any

import keras

from tpu_check.errors import BackendError
from tpu_check.rehearsal.calls import Calls
from tpu_check.rehearsal.imports import Importer, before
from tpu_check.rehearsal.review import Review
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.finding import error
from tpu_check.trace.isolation import SMALL_SIZE

COUNTS = {
    *("epochs", "initial_epoch", "steps", "steps_per_epoch", "validation_steps"),
    *("batch_size", "validation_batch_size"),
}
_for_good = contextlib.ExitStack()


def step_in(stage: Stage, importer: Importer) -> None:
    stage.report.backend = backend = keras.backend.backend()
    if backend not in ("tensorflow", "jax"):
        raise BackendError(f"A rehearsal works on tensorflow and jax, and Keras is on {backend}.")
    review = stage.review = Review(stage)
    _note_places(review)
    _watch_optimizers(review)
    calls = Calls(review)
    for name in ("fit", "train_on_batch", "evaluate", "predict"):
        setattr(keras.Model, name, _cut(getattr(keras.Model, name), getattr(calls, name), calls))
    if review.on_jax:
        from tpu_check.rules import attention

        _for_good.enter_context(attention.accepting_tpu_options())
    if not stage.steps:
        _do_without_weights(review, importer)


def _cut(method: Any, replacement: Any, calls: Calls) -> Any:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def cut_method(model: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        options = dict(list(bound.arguments.items())[1:])
        # Only fit passes more than the named arguments, and its validation data is cut already.
        is_validation = bool(options.pop("kwargs", None))
        if is_validation or not (model.compiled or method.__name__ == "predict"):
            return method(model, *args, **kwargs)
        options |= {name: _as_int(name, options[name]) for name in COUNTS & options.keys()}
        with calls.stage.in_keras():
            return replacement(model, functools.partial(method, model), options)

    return cut_method


def _as_int(name: str, count: Any) -> int | None:
    """Keras takes a NumPy integer too, and no float."""
    try:
        return None if count is None else operator.index(count)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {count!r}.") from None


def _note_places(review: Review) -> None:
    stage = review.stage

    def note_layer(layer: Any, *args: Any, **kwargs: Any) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        outside = (each for each in frames if not _is_constructor_of(layer, each[0]))
        review.made.setdefault(layer, stage.place_of(outside) or stage.here())

    def note_compile(model: Any, *args: Any, **kwargs: Any) -> None:
        review.compiled[model] = stage.here()
        review.examined.pop(model, None)

    def note_policy(*args: Any, **kwargs: Any) -> None:
        review.policy_set = stage.here()

    before(keras.Layer, "__init__", note_layer)
    before(keras.Model, "compile", note_compile)
    for name in ("set_dtype_policy", "set_global_policy"):
        before(keras.mixed_precision, name, note_policy)
    before(keras.config, "set_dtype_policy", note_policy)


def _is_constructor_of(layer: Any, frame: Any) -> bool:
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is layer


def _watch_optimizers(review: Review) -> None:
    """An update is how a loop of the script's own is known to train."""
    stage = review.stage

    def note_update(optimizer: Any, gradients: Any, trainable_variables: Any = None) -> None:
        stage.updates_seen += 1
        if stage.is_in_keras:
            return
        review.own_optimizers[id(optimizer)] = optimizer
        if not review.on_jax:
            review.check_strategy(sys.modules["tensorflow"].distribute.get_strategy())
        if _is_eager(gradients):
            stage.count_step()
            fix = "Put the whole step in a function under jax.jit, or under tf.function."
            stage.find(
                error("uncompiled", "This update is not compiled, but run one op at a time.", fix)
            )

    before(keras.Optimizer, "apply", note_update)


def _is_eager(gradients: Any) -> bool:
    if keras.backend.backend() == "tensorflow":
        return bool(sys.modules["tensorflow"].executing_eagerly())
    tracer = sys.modules["jax"].core.Tracer
    return not any(isinstance(each, tracer) for each in keras.tree.flatten(gradients))


def _do_without_weights(review: Review, importer: Importer) -> None:
    """Large weights get no memory, and whatever would fill, save or read them does nothing."""
    if review.on_jax:
        from tpu_check.trace.on_jax import unallocated
    else:
        from tpu_check.trace.on_tensorflow import unallocated
    _for_good.enter_context(unallocated())
    assign = keras.Variable.assign

    def assign_if_small(variable: Any, value: Any) -> Any:
        is_skipped = not review.stage.is_busy and math.prod(variable.shape) > SMALL_SIZE
        return value if is_skipped else assign(variable, value)

    keras.Variable.assign = assign_if_small
    for name in ("save", "save_weights", "load_weights", "export"):
        setattr(keras.Model, name, lambda *args, **kwargs: None)

    def echo_prompts() -> None:
        sys.modules["keras_hub"].models.CausalLM.generate = lambda lm, inputs, *a, **k: inputs

    importer.after("keras_hub", echo_prompts)
