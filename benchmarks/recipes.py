"""The training recipes that `benchmarks.training` races. Each runs in a process of its own."""

import contextlib
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

import nbhelpers
from nbhelpers.backends.devices import choose_device
from nbhelpers.data.datasets import load_tfds
from nbhelpers.tools.lessons import tagged
from scripts.cells import execute, run_cells, twin_of

RATE = 1e-3


class Recipe(NamedTuple):
    backend: str
    tuned: bool = False  # The course's loop, instead of fit.
    steps_per_execution: int = 50
    reads_tfds: bool = False  # Instead of nbhelpers.training_batches.
    jit_compile: bool | str = "auto"


RECIPES = {
    "textbook": Recipe("tensorflow", steps_per_execution=1, reads_tfds=True),
    "fit": Recipe("tensorflow"),
    "fit_xla": Recipe("tensorflow", jit_compile=True),  # Keras allows it on one device only.
    "lesson_5": Recipe("tensorflow", tuned=True),
    "jax": Recipe("jax"),
    "jax_single": Recipe("jax", steps_per_execution=1),
    "tuned_jax": Recipe("jax", tuned=True),
}


def compete(name: str, replicas: int, options: Namespace, referee: Connection) -> None:
    """Train one epoch each time that the referee says so, and send back how long it took."""
    sys.stdout = sys.stderr  # Standard output is for the table.
    recipe = RECIPES[name]
    nbhelpers.setup(recipe.backend, options.device, options.tpu_name)
    device = choose_device(options.device, options.tpu_name, replicas)
    import keras

    from nbhelpers.training.plan import largest_divisor

    strategy: Any = None  # On one CPU nobody would use one.
    scope: Any = contextlib.nullcontext()
    if (device, replicas) != ("cpu", 1):
        strategy = nbhelpers.connect(device, options.tpu_name, replicas)
        scope, replicas = strategy.scope(), strategy.num_replicas_in_sync
    mnist = nbhelpers.load_data("mnist", "full")
    steps_per_epoch = options.steps_per_epoch or mnist.train_examples // options.batch_size
    steps = options.epochs * steps_per_epoch
    fused_steps = largest_divisor(steps_per_epoch, at_most=recipe.steps_per_execution)
    began = 0.0

    def begin_epoch(*_: Any) -> None:
        nonlocal began
        referee.recv()
        began = time.perf_counter()

    def end_epoch(*_: Any) -> None:
        referee.send((time.perf_counter() - began) / steps_per_epoch)

    epochs_left = options.epochs

    def between_epochs(_: Any) -> dict[str, float]:
        nonlocal epochs_left
        end_epoch()
        if epochs_left := epochs_left - 1:
            begin_epoch()
        return {}

    def begin_training(net: Any) -> None:
        facts = {"device": device, "replicas": replicas, "flops_a_step": _flops(net, options)}
        referee.send(facts)
        if recipe.tuned:
            begin_epoch()

    if name == "lesson_5":
        numbers = {"steps_per_epoch": steps_per_epoch, "steps_per_execution": fused_steps}
        given = vars(options) | numbers | {"device": device}
        net, optimizer = _lesson_5(Namespace(**given), strategy, begin_training, between_epochs)
    else:
        keras.utils.set_random_seed(options.seed)
        with scope:
            net = _build_model(options.model)
            # At a constant rate, the order of the last few batches moves accuracy by half a point.
            optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(RATE, steps))
            net.compile(
                optimizer,
                keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                metrics=["accuracy"],
                steps_per_execution=fused_steps,
                jit_compile=recipe.jit_compile,
            )
        if recipe.reads_tfds:
            batches = _textbook_pipeline(options)
        else:
            x, y = mnist.x_train, mnist.y_train
            batches = nbhelpers.training_batches(x, y, options.batch_size, options.seed)

        begin_training(net)
        if recipe.tuned:
            reports: dict[str, Any] = {"report_every": steps_per_epoch, "on_report": between_epochs}
            nbhelpers.train(net, batches, steps, steps_per_execution=fused_steps, **reports)
        else:
            # Keras reads the epoch's metrics, and so waits for the device, before it calls back.
            timing = keras.callbacks.LambdaCallback(begin_epoch, end_epoch)
            length = {"epochs": options.epochs, "steps_per_epoch": steps_per_epoch}
            net.fit(batches, callbacks=[timing], shuffle=False, verbose=0, **length)
    referee.recv()
    test = nbhelpers.score(nbhelpers.predict(net, mnist.x_test, scale_pixels=True), mnist.y_test)
    referee.send(
        {
            "accuracy": test.accuracy,
            "steps": int(optimizer.iterations.numpy()),
            "peak_flops": _peak_flops(device, replicas) if recipe.tuned else None,
        }
    )


def _lesson_5(
    options: Namespace,
    strategy: Any,
    begin_training: Callable[[Any], None],
    between_epochs: Callable[[Any], dict[str, float]],
) -> tuple[Any, Any]:
    """Run the lesson's own cells. Where it would validate, the referee gives the others a turn."""
    import tensorflow as tf

    def make_scorer(net: Any, _loss: Any) -> Callable[[Any], dict[str, float]]:
        begin_training(net)
        return between_epochs

    strategy = strategy or tf.distribute.get_strategy()
    settings = Namespace(
        connect=lambda: strategy, device=options.device, preset="full", folder=None
    )
    definitions = "parameters", "connect", "loop", "fusing", "data", "model"
    names = run_cells(5, *definitions, settings=settings)
    for name in ("epochs", "steps_per_epoch", "steps_per_execution", "batch_size", "seed"):
        names[name] = getattr(options, name)
    names |= {"learning_rate": RATE, "make_scorer": make_scorer}
    names["new_model"] = lambda: _build_model(options.model)
    [training] = tagged(twin_of(5), "training")
    execute(training.source, names)
    return names["net"], names["optimizer"]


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
