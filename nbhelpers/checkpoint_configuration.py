"""A model's configuration and loss as plain values, by which a checkpoint knows its own run."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from nbhelpers._internals import inner_layers

# What may differ when the same run goes on: names, the device's precision, the phase of
# fine-tuning, how the weights began, and what varies with the versions of Keras and Python.
FREE = (
    *("name", "inbound_nodes", "input_layers", "output_layers", "batch_shape", "build_input_shape"),
    *("dtype", "trainable", "seed", "module", "registered_name", "code"),
)


def configuration_of(model: keras.Model) -> dict[str, Any]:
    described = {
        "the loss": _serialized(lambda: model.loss),
        "the loss weights": _serialized(lambda: model.get_compile_config()["loss_weights"]),
        **dict(_parts(model, "the model")),
    }
    return {place: value for name, each in described.items() for place, value in _flat(name, each)}


def first_change(saved: dict[str, Any], model: keras.Model) -> str | None:
    """Only what both have is compared, since a newer Keras gives its layers more options."""
    for place, ours in configuration_of(model).items():
        if saved.get(place, ours) != ours:
            return f"{place} was {saved[place]!r:.80}, and is now {ours!r:.80}"
    return None


def _parts(layer: keras.Layer, place: str) -> Iterator[tuple[str, Any]]:
    is_graph = isinstance(layer, keras.Sequential | keras.Function)
    if not is_graph:
        yield place, _serialized(lambda: layer)
    elif isinstance(layer, keras.Function):
        steps = [each for each in layer.operations if not isinstance(each, keras.Layer)]
        yield f"{place}: operations", [type(each).__name__ for each in steps]
    # The insides of a library's layer follow from its options, and change between versions.
    if is_graph or not type(layer).__module__.startswith("keras"):
        inner = [each for each in inner_layers(layer) if type(each) is not keras.layers.InputLayer]
        for number, each in enumerate(inner, 1):
            yield from _parts(each, f"{place}: layer {number}")


def _serialized(read: Callable[[], Any]) -> Any:
    """Keras cannot describe an object of the reader's own that has no `get_config`."""
    unknown = contextlib.suppress(NotImplementedError, TypeError, ValueError)
    with unknown, warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(keras.saving.serialize_keras_object(read())))
    return "without a configuration"


def _flat(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield place, value
    elif value.get("class_name") in ("__tuple__", "function"):
        inside = value["config"]
        yield from _flat(place, inside["value"] if isinstance(inside, dict) else inside)
    else:
        yield place, value.get("class_name", "several")
        options = value.get("config", value)
        for name, each in options.items() if isinstance(options, dict) else ():
            if name not in FREE and not str(name).endswith("initializer"):
                yield from _flat(f"{place}: {name}", each)
