"""A run's batch and step arithmetic, from a lesson's parameters and its model's recipe."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras

from nbhelpers import backends
from nbhelpers._checks import check_batch_divides, check_batch_fits, one_of, require
from nbhelpers.lesson.settings import Settings


class Recipe(NamedTuple):
    optimizer: str
    learning_rate: float
    batch_size: int
    epochs: int


RECIPES = {
    "small_cnn": Recipe("Adam", 3e-3, 256, 3),
    "mlp": Recipe("RMSprop", 1e-3, 1200, 20),
    "wide_cnn": Recipe("Adam", 1e-3, 200, 5),
    "fashion_cnn_small": Recipe("Adam", 5e-3, 128, 4),
    "fashion_cnn": Recipe("Adam", 1e-3, 512, 20),
    "imdb_lstm_small": Recipe("Adam", 2e-3, 128, 4),
    "imdb_lstm": Recipe("Adam", 1e-3, 128, 20),
}
OWN_MODEL_RECIPE = Recipe("Adam", 3e-3, 64, 5)
BACKBONE_RECIPE = Recipe("Adam", 1e-4, 64, 5)
DEFAULT_MODELS = {
    "mnist": {"quick": "small_cnn", "full": "wide_cnn"},
    "fashion_mnist": {"quick": "fashion_cnn_small", "full": "fashion_cnn"},
    "imdb_reviews": {"quick": "imdb_lstm_small", "full": "imdb_lstm"},
}


@dataclass(frozen=True)
class Plan:
    model: str
    optimizer: str
    learning_rate: float
    batch_size: int
    replicas: int
    epochs: int
    steps_per_epoch: int
    steps_per_execution: int

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def per_replica_batch_size(self) -> int:
        return self.batch_size // self.replicas

    @property
    def input_batch_size(self) -> int:
        """The rows that the model is called on: a replica's share, or under JAX all of them."""
        whole = backends.current().MODEL_SEES_GLOBAL_BATCH
        return self.batch_size if whole else self.per_replica_batch_size

    def new_optimizer(self) -> Any:
        return getattr(keras.optimizers, self.optimizer)(self.learning_rate)

    def __repr__(self) -> str:
        return (
            f"{self.model}, {self.optimizer} at {self.learning_rate:g}\n"
            f"batch {self.batch_size} = {self.replicas} x {self.per_replica_batch_size}\n"
            f"{self.steps} steps = {self.epochs} epochs x {self.steps_per_epoch}, "
            f"{self.steps_per_execution} an execution"
        )


def largest_divisor(number: int, at_most: int) -> int:
    return next(n for n in range(min(number, at_most), 0, -1) if number % n == 0)


def plan_training(
    settings: Settings,
    data: Any,
    replicas: int,
    for_fit: bool = True,
    own_model: bool | None = None,
    optimizer: str | None = None,
) -> Plan:
    """Fill the parameters left at None from the model's recipe, and check that they add up.

    A custom loop can shorten its last call, and passes `for_fit=False`. `own_model` takes a general
    recipe instead of a reference model's, and is the default for data that has no such model.
    A lesson that always trains with one `optimizer` names it, so that its results record that one.
    """
    replace(settings, live=()).check_current()  # A plan is made from what `start` read.
    given = {name: value for name, value in settings.parameters.items() if value is not None}
    if own_model is None:
        own_model = getattr(data, "name", None) not in DEFAULT_MODELS
    if own_model:
        model = given.get("model", "own_model")
        recipe = BACKBONE_RECIPE if "model" in given else OWN_MODEL_RECIPE
    else:
        is_text = data.name == "imdb_reviews"
        suitable = [name for name in RECIPES if name.startswith("imdb") == is_text]
        model = given.get("model", DEFAULT_MODELS[data.name][settings.preset])
        require("model", model, one_of(*suitable))
        recipe = RECIPES[model]

    examples = data.train_examples
    default_batch = max(min(recipe.batch_size, examples) // replicas, 1) * replicas
    batch_size = given.get("batch_size", default_batch)
    check_batch_divides(batch_size, replicas)
    check_batch_fits(batch_size, examples)
    steps_per_epoch = given.get("steps_per_epoch", examples // batch_size)
    epochs = recipe.epochs
    if recipe is OWN_MODEL_RECIPE:  # A small data set needs more passes to get enough updates.
        epochs = min(max(epochs, 500 // (examples // batch_size)), 30)

    asked = given.get("steps_per_execution", 50)
    steps_per_execution = min(asked, steps_per_epoch)
    if for_fit:  # fit() runs whole executions, so they must divide the epoch.
        steps_per_execution = largest_divisor(steps_per_epoch, at_most=asked)
    if "steps_per_execution" in given and steps_per_execution != asked:
        print(
            f"steps_per_execution={asked} would overshoot an epoch of {steps_per_epoch} steps; "
            f"using {steps_per_execution}, so that no extra step is trained."
        )
    return Plan(
        model=model,
        optimizer=optimizer or recipe.optimizer,
        learning_rate=float(given.get("learning_rate", recipe.learning_rate)),
        batch_size=batch_size,
        replicas=replicas,
        epochs=given.get("epochs", epochs),
        steps_per_epoch=steps_per_epoch,
        steps_per_execution=steps_per_execution,
    )
