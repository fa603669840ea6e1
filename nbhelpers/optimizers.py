"""Finding a model's optimizers, reading how far they have come, and one that stored models name."""

from typing import Any

import keras


def optimizers_in(layers: list[Any]) -> dict[str, Any]:
    """Each optimizer that these layers hold, by where it is: a GAN has several."""
    found: dict[int, tuple[str, Any]] = {}
    for number, layer in enumerate(layers):
        for attribute, held in vars(layer).items():
            if attribute.startswith("_self_"):  # TensorFlow's copies, which JAX does not make.
                continue
            members = list(held.values()) if isinstance(held, dict) else held
            for index, value in enumerate(members if isinstance(members, list | tuple) else [held]):
                if isinstance(value, keras.optimizers.Optimizer):
                    found.setdefault(id(value), (f"{attribute}_{number}_{index}", value))
    return dict(found.values())


def update_counts(model: Any) -> list[int]:
    """Each optimizer's counters. `iterations` alone leaves out the steps that only accumulate."""
    optimizers = optimizers_in([model, *model.layers]).values()
    counters = [each for o in optimizers for each in (o.iterations, o.variables[0])]
    return [int(keras.ops.convert_to_numpy(counter)) for counter in counters]


def steps_since(counts: list[int], model: Any) -> int:
    """The steps trained since `update_counts` gave `counts`, or 0 if no optimizer counted them."""
    pairs = zip(counts, update_counts(model), strict=True)
    return max((now - before for before, now in pairs), default=0)


# Stored `.keras` files name it, so its registered name must never change.
@keras.saving.register_keras_serializable(package="nbhelpers")
class FusedAdam(keras.optimizers.Adam):
    """Keras's Adam. Mention `nbhelpers.FusedAdam` before you load a model that names it."""
