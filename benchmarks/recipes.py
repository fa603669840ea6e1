"""The training recipes that `benchmarks.training` races. Each runs in a process of its own."""

import contextlib
import sys
import time
from argparse import Namespace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

import nbhelpers
from nbhelpers.datasets import load_tfds
from nbhelpers.devices import choose_device
from nbhelpers.tools.lessons import tagged
from scripts.cells import execute, run_cells, twin_of

RATE = 1e-3


class Recipe(NamedTuple):
    backend: str
    tuned: bool = False  # A lesson's loop, instead of fit.
    steps_per_execution: int = 50
    reads_tfds: bool = False  # Instead of arrays in memory.
    jit_compile: bool | str = "auto"


RECIPES = {
    "textbook": Recipe("tensorflow", steps_per_execution=1, reads_tfds=True),
    "fit": Recipe("tensorflow"),
    "fit_xla": Recipe("tensorflow", jit_compile=True),  # Keras allows it on one device only.
    "lesson_5": Recipe("tensorflow", tuned=True),
    "jax": Recipe("jax"),
    "jax_single": Recipe("jax", steps_per_execution=1),
    "lesson_15": Recipe("jax", tuned=True),
}


class Turns:
    """Waits for the referee's word before each epoch, and sends back how long a step took."""

    def __init__(self, referee: Connection, options: Namespace) -> None:
        self._referee, self._options, self._left = referee, options, options.epochs

    def announce(self, net: Any) -> None:
        facts = {"device": self._options.device, "replicas": self._options.replicas}
        self._referee.send(facts | {"flops_a_step": _flops(net, self._options)})

    def begin(self, *_: Any) -> None:
        self._referee.recv()
        self._began = time.perf_counter()

    def end(self, *_: Any) -> None:
        self._referee.send((time.perf_counter() - self._began) / self._options.steps_per_epoch)

    def between_epochs(self, *_: Any, **__: Any) -> dict[str, float]:
        """Stands where a lesson would validate."""
        self.end()
        self._left -= 1
        if self._left:
            self.begin()
        return {}


def compete(name: str, replicas: int, given: Namespace, referee: Connection) -> None:
    sys.stdout = sys.stderr  # Standard output is for the table.
    recipe = RECIPES[name]
    nbhelpers.setup(recipe.backend, given.device, given.tpu_name)
    device = choose_device(given.device, given.tpu_name, replicas)
    strategy = None  # On one CPU nobody would use one.
    if (device, replicas) != ("cpu", 1):
        strategy = nbhelpers.connect(device, given.tpu_name, replicas)
        replicas = strategy.num_replicas_in_sync
    mnist = nbhelpers.load_data("mnist", "full")
    steps = given.steps_per_epoch or mnist.train_examples // given.batch_size
    in_a_call = max(n for n in range(1, recipe.steps_per_execution + 1) if steps % n == 0)
    numbers = {"steps_per_epoch": steps, "steps_per_execution": in_a_call}
    options = Namespace(**vars(given) | numbers | {"device": device, "replicas": replicas})

    turns = Turns(referee, options)
    if name == "lesson_5":
        net, optimizer = _lesson_5(options, strategy, turns)
    elif name == "lesson_15":
        net, optimizer = _lesson_15(options, mnist, turns)
    else:
        net, optimizer = _fit(recipe, options, strategy, mnist, turns)
    referee.recv()
    referee.send(
        {
            "accuracy": _accuracy(net, mnist),
            "steps": int(optimizer.iterations.numpy()),
            "peak_flops": _peak_flops(device, replicas) if recipe.tuned else None,
        }
    )


def _fit(
    recipe: Recipe, options: Namespace, strategy: Any, mnist: Any, turns: Turns
) -> tuple[Any, Any]:
    import keras

    keras.utils.set_random_seed(options.seed)
    with strategy.scope() if strategy else contextlib.nullcontext():
        net = _build_model(options.model)
        # At a constant rate, the order of the last few batches moves accuracy by half a point.
        rate = keras.optimizers.schedules.CosineDecay(
            RATE, options.epochs * options.steps_per_epoch
        )
        net.compile(
            keras.optimizers.Adam(rate),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            # As in the lesson that it races: lesson 5's step has a metric, and lesson 15's none.
            metrics=["accuracy"] if recipe.backend == "tensorflow" else None,
            steps_per_execution=options.steps_per_execution,
            jit_compile=recipe.jit_compile,
        )
    batches = _textbook_pipeline(options) if recipe.reads_tfds else _best_pipeline(options, mnist)
    turns.announce(net)
    # Keras reads the epoch's metrics, and so waits for the device, before it calls back.
    timing = keras.callbacks.LambdaCallback(turns.begin, turns.end)
    length = {"epochs": options.epochs, "steps_per_epoch": options.steps_per_epoch}
    net.fit(batches, callbacks=[timing], shuffle=False, verbose=0, **length)
    return net, net.optimizer


def _train(lesson: int, names: dict[str, Any], options: Namespace) -> tuple[Any, Any]:
    """Run a lesson's own training cell, with the race's numbers."""
    for name in ("epochs", "steps_per_epoch", "steps_per_execution", "batch_size", "seed"):
        names[name] = getattr(options, name)
    names["learning_rate"] = RATE
    [training] = tagged(twin_of(lesson), "training")
    execute(training.source, names)
    return names["net"], names["optimizer"]


def _lesson_5(options: Namespace, strategy: Any, turns: Turns) -> tuple[Any, Any]:
    import tensorflow as tf

    def make_scorer(net: Any, _loss: Any) -> Any:
        turns.announce(net)
        turns.begin()
        return turns.between_epochs

    strategy = strategy or tf.distribute.get_strategy()
    settings = Namespace(connect=lambda: strategy, device=options.device, preset="full", draft=None)
    definitions = "parameters", "connect", "loop", "fusing", "data", "model"
    names = run_cells(5, *definitions, settings=settings)
    names |= {"make_scorer": make_scorer, "new_model": lambda: _build_model(options.model)}
    return _train(5, names, options)


def _lesson_15(options: Namespace, mnist: Any, turns: Turns) -> tuple[Any, Any]:
    import keras

    def new_model() -> Any:
        net = _build_model(options.model)
        net.evaluate = turns.between_epochs
        turns.announce(net)
        turns.begin()
        return net

    keras.distribution.set_distribution(None)  # The lesson places its own arrays.
    given = {"settings": Namespace(device=options.device, draft=None), **vars(mnist)}
    definitions = (
        "connect",
        "data",
        "batches",
        "model",
        "labels",
        "state",
        "step",
        "placing",
        "loop",
    )
    names = run_cells(15, *definitions, replicas=options.replicas, **given)
    names["new_model"] = new_model
    return _train(15, names, options)


def _accuracy(net: Any, mnist: Any) -> float:
    import keras

    keras.distribution.set_distribution(None)
    with keras.device("cpu"):
        copy = keras.models.clone_model(net)
        copy.set_weights(net.get_weights())
        logits = [copy(images / np.float32(255)) for images in np.split(mnist.x_test, 20)]
    return float(np.mean(np.concatenate(logits).argmax(axis=1) == mnist.y_test))


def _best_pipeline(options: Namespace, mnist: Any) -> Any:
    """The fastest that we found for `fit`: it gathers several batches from memory at once."""
    import tensorflow as tf

    images, labels = tf.constant(mnist.x_train), tf.constant(mnist.y_train)
    size, block = options.batch_size, min(max(2**20 // (options.batch_size * 784), 1), 32)
    whole = len(labels) // size * size

    def rows_of_pass(_: Any) -> Any:
        rows = tf.random.shuffle(tf.range(len(labels)))[:whole]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(rows, [-1, size]))

    def gathered(rows: Any) -> Any:
        return tf.cast(tf.gather(images, rows), tf.float32) * (1 / 255), tf.gather(labels, rows)

    blocks = tf.data.Dataset.counter().flat_map(rows_of_pass).batch(block, drop_remainder=True)
    return blocks.map(gathered).prefetch(2).unbatch().repeat()


def _build_model(name: str) -> Any:
    import keras

    if name != "light":
        return nbhelpers.build_model(name)
    one_layer = [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)]
    return keras.Sequential(one_layer)


def _textbook_pipeline(options: Namespace) -> Any:
    import tensorflow as tf

    def scale(images: Any, labels: Any) -> Any:
        return tf.cast(images, tf.float32) / 255, labels

    examples, _ = load_tfds("mnist", "train")
    return examples.map(scale).shuffle(10_000, options.seed).repeat().batch(options.batch_size)


def _flops(net: Any, options: Namespace) -> float:
    """A step's matrix work: forward, weight gradients, and input gradients after layer one."""
    products = [
        2 * np.prod(layer.kernel.shape) * np.prod(layer.output.shape[1:-1])
        for layer in net.layers
        if hasattr(layer, "kernel")
    ]
    return float(options.batch_size * (3 * sum(products) - products[0]))


def _peak_flops(device: str, replicas: int) -> float:
    """The best rate of a large matrix product on one core, times the cores. CPUs count once."""
    import keras

    side = 2048 if device == "cpu" else 8192
    with keras.device(f"{device}:0"):
        matrix = keras.random.normal((side, side))
        seconds = min(nbhelpers.time_call(lambda: (matrix @ matrix)[0, 0]) for _ in range(10))
    return 2 * side**3 / seconds * (1 if device == "cpu" else replicas)
