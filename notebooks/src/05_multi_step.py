# %% [markdown]
"""
# 5. Many steps in one call

Lesson 4's loop returns to Python after every step. Each of those calls has a fixed cost, and a TPU can finish a small
step in less time than that. So the chip mostly sits idle.

![Two timelines. With one step in a call, the device is idle while the host prepares each call. With four steps in a call it waits once, and then runs them back to back.](diagrams/timeline.png)

You will move the loop inside `tf.function`, see two ways in which that goes wrong, and time the right one. Then you will
train with it, and save the model. On a CPU that takes under a minute.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model: Optional[str] = None  # None is the model on this page. Or name mlp or wide_cnn
epochs: int = 3  # Rounds of training, each of steps_per_epoch steps
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch. None is 128 a replica, or 256 in all on a CPU
learning_rate: float = 0.005  # Adam's rate at the start
steps_per_execution: int = 32  # The most steps in one call to the device
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "05_multi_step", globals(), backend="tensorflow", on_jax="15_jax_custom_loop"
)
if settings.preset == "full":
    nbhelpers.check_tfds("mnist")  # Offline, a download would go on trying for minutes.

# %% tags=["recipe", "connect"]
# Recipe: connect.
import math
import time
from importlib import metadata

import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = settings.connect()  # Lesson 1's recipe.
hardware, use_all_data, folder = settings.device, settings.preset == "full", settings.draft

# %% [markdown]
"""
## Two mistakes: Python's loop, and Python's number

`tf.function` runs your Python once to trace it into a graph. A TPU then has to compile that graph, which for a real model
takes from seconds to minutes. So we want one small graph, whatever the number of steps.

Here are three ways to write a loop of `count` steps. We call each with 10, 20 and 30, and count how often the step is
copied into a graph.
"""


# %%
def traces_of(name, make_range, convert):
    copies = []

    @tf.function
    def loop(count):
        for _ in make_range(count):
            copies.append("step")  # Python runs only while tracing.

    tf.get_logger().disabled = True  # We trace again on purpose, which TensorFlow would warn of.
    for count in (10, 20, 30):
        loop(convert(count))
    tf.get_logger().disabled = False
    traces = loop.experimental_get_tracing_count()
    print(f"{name:27} graphs: {traces}, copies of the step: {len(copies)}")
    return traces


traces_of("range(a Python number)", range, int)
traces = {
    "Python numbers": traces_of("tf.range(a Python number)", tf.range, int),
    "tensors": traces_of("tf.range(a tensor)", tf.range, tf.constant),
}
assert traces == {"Python numbers": 3, "tensors": 1}, f"We expected 3 graphs and 1, not {traces}."

# %% [markdown]
"""
Python's `range` pastes in a copy of the step for every pass. `tf.range` becomes one loop op, with one copy. But a Python
number is baked into the graph, so each new count is still traced and compiled again. A tensor is an input, so one graph
serves every count. If your own code ever gets the warning `triggered tf.function retracing`, look for this mistake.

## The loop, inside the graph

`make_train_step` is what one replica did in lesson 4. `make_loop` is new. A value that a graph's loop carries from pass
to pass must begin as a tensor, as `total` does.
"""


# %% tags=["recipe", "loop"]
# Recipe: the loop.
def make_train_step(strategy, net, optimizer, loss, metrics=()):
    def train_step(inputs, labels):
        with tf.GradientTape() as tape:
            outputs = net(inputs, training=True)
            share = loss(labels, outputs) + sum(net.losses) / strategy.num_replicas_in_sync
        gradients = tape.gradient(share, net.trainable_variables)
        optimizer.apply(gradients, net.trainable_variables)
        for metric in metrics:
            metric.update_state(labels, outputs)
        return share

    return train_step


def make_loop(strategy, train_step):
    @tf.function
    def many_steps(iterator, count):
        total = tf.constant(0.0)
        for _ in tf.range(count):
            shares = strategy.run(train_step, args=next(iterator))
            total += strategy.reduce("SUM", shares, axis=None)
        return total

    return many_steps


# %% [markdown]
"""
## What a call costs

A CPU is so slow at a real model's arithmetic that the cost of a call would be lost in it. To see what a TPU sees, we need
a step that is as light for a CPU as ours should be for a TPU. So we use one dense layer, on random numbers.

Without a TPU we also use TensorFlow's default strategy, which has a single device. A `MirroredStrategy` takes longer to hand
out a batch than so light a step takes to run.
"""

# %%
racer = strategy if hardware == "tpu" else tf.distribute.get_strategy()
rows = np.random.default_rng(seed).normal(size=(8 * racer.num_replicas_in_sync, 784))
rows = rows.astype("float32")
light_batches = tf.data.Dataset.from_tensors((rows, rows[:, :10])).repeat()
light_iterator = iter(racer.experimental_distribute_dataset(light_batches))


def new_light_model(**options):
    keras.utils.set_random_seed(seed)
    with racer.scope():
        light = keras.Sequential([keras.Input((784,)), layers.Dense(10)])
        light.compile("sgd", keras.losses.MeanSquaredError(), jit_compile=False, **options)
        light.optimizer.build(light.trainable_variables)
    return light


def loop_for(light):
    return make_loop(racer, make_train_step(racer, light, light.optimizer, light.loss))


# %% [markdown]
"""
Before timing anything, check that it is the same computation. Five steps in one call must give the weights that five calls
of one step give.
"""

# %%
at_once, one_by_one = new_light_model(), new_light_model()
loop_for(at_once)(light_iterator, tf.constant(5))
light_loop = loop_for(one_by_one)
for _ in range(5):
    light_loop(light_iterator, tf.constant(1))

pairs = zip(at_once.get_weights(), one_by_one.get_weights(), strict=True)
gap = max(np.abs(first - second).max() for first, second in pairs)
assert gap < 1e-5, f"A weight differs by {gap:.1e}. Does the loop take exactly `count` steps?"
print("Every weight agrees to 1e-5.")

# %% [markdown]
"""
Now we time 256 steps, with more and more of them in each call. `fit` runs the same race, because its
**`steps_per_execution`** builds a loop like ours.

A call to a TPU only *queues* the work and returns, so a clock that stops then has timed nothing. Read a result first, which
waits for the device. The runners take turns and keep their best times, so that neither the first round's compiling nor
another program decides the race.
"""

# %%
counts = (1, 4, 16, 64)
light_models = {count: new_light_model(steps_per_execution=count) for count in counts}


def with_our_loop(count):
    for _ in range(256 // count):
        float(light_loop(light_iterator, tf.constant(count)))


def with_fit(count):
    light_models[count].fit(light_batches, steps_per_epoch=256, shuffle=False, verbose=0)


microseconds = {way: dict.fromkeys(counts, math.inf) for way in ("our loop", "fit")}
for _ in range(3):
    for count in counts:
        for way, runner in (("our loop", with_our_loop), ("fit", with_fit)):
            began = time.perf_counter()
            runner(count)
            this_time = 1e6 * (time.perf_counter() - began) / 256
            microseconds[way][count] = min(microseconds[way][count], this_time)

title = "A light step, by the steps in a call"
nbhelpers.plots.lines(microseconds, title, "steps in a call", "microseconds a step", log="x")

# %% [markdown]
"""
The steps of a call share its fixed cost. So the time falls steeply at first, and then levels off at the cost of the step
itself. A few dozen steps in a call win nearly all that there is to win.
[TensorFlow's TPU guide](https://www.tensorflow.org/guide/tpu) reports the same on a real TPU, where its convolutional
network goes from 24 ms a step to 10 ms with 50 steps in a call.

`fit` pays more for a call, because it also runs its callbacks. With many steps in a call the two come close. So write your
own loop for control, and not for speed.

## Optional: what a TPU's compiler adds

Once the calls are cheap, the next cost is in the many small ops. Adam's update is about a dozen of them, and each makes its
own pass through the weights in memory. XLA **fuses** such ops into one pass.

On a TPU, XLA compiles the whole step, so you get that without asking. Run the next cell, but read it only if you want faster
trial runs on a CPU, where `jit_compile=True` asks for XLA. [Measurements](../docs/measurements.md#training-speed) has the gain.

On a CPU, XLA is slow at convolutions, and cannot add up several replicas' gradients. In those cases we give it only the
optimizer's updates. We leave out small variables, for which compiling takes longer than it saves.
"""


# %% tags=["recipe", "fusing"]
# Recipe: fusing.
def fused_on_a_cpu(train_step, net, optimizer):
    if hardware != "cpu" or any(metadata.distributions(name="tensorflow-tpu")):
        return train_step  # TensorFlow's build for TPUs has no XLA for the CPU.

    has_convolutions = any(weight.ndim > 2 for weight in net.weights)
    if net.distribute_strategy.num_replicas_in_sync == 1 and not has_convolutions:
        return tf.function(train_step, jit_compile=True)

    update = optimizer.update_step

    def fused_update(gradient, variable, rate):
        is_large = variable.shape.num_elements() > 20_000
        # A new function for each variable, or variables of one shape would share a graph.
        apply = tf.function(update, jit_compile=True) if is_large else update
        apply(tf.convert_to_tensor(gradient), variable, tf.convert_to_tensor(rate))

    optimizer.update_step = fused_update
    return train_step


# %% [markdown]
"""
## The real data and model

These two cells are the same as in lessons 3 and 4.
"""

# %% tags=["recipe", "data"]
# Recipe: the data.
if use_all_data:
    import tensorflow_datasets as tfds

    examples, test_examples = tfds.load("mnist", split=["train", "test"], as_supervised=True)
    source = "mnist (TFDS)"
else:
    sample = nbhelpers.load_data("mnist")
    examples = tf.data.Dataset.from_tensor_slices((sample.x_train, sample.y_train))
    test_examples = tf.data.Dataset.from_tensor_slices((sample.x_test, sample.y_test))
    source = sample.label


def scale(image, label):
    return tf.cast(image, tf.float32) / 255, tf.cast(label, tf.int32)


train_examples = examples.skip(1024).map(scale).cache()
validation_examples = examples.take(1024).map(scale).cache()
test_examples = test_examples.map(scale)
print(f"{source}: {len(train_examples):,} images to train on")

brightest = max(np.max(image) for image, _ in test_examples.take(10))
assert 0.5 < brightest <= 1, (
    f"The brightest pixel is {brightest:g}. Scale to 0 to 1, or change this check to suit your model."
)


# %% tags=["recipe", "model"]
# Recipe: the model.
def small_cnn():
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10, dtype="float32"),  # Logits: a score for each digit, with no softmax.
        ],
        name="small_cnn",
    )


def new_model():
    return nbhelpers.build_model(model) if model else small_cnn()


def new_optimizer(total_steps):
    # The rate falls to 0 along a cosine, which lets the last steps settle.
    rate = keras.optimizers.schedules.CosineDecay(float(learning_rate), total_steps)
    return keras.optimizers.Adam(rate)


def new_metrics():
    return [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]


loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# %% [markdown]
"""
The step is now wrapped in a loop, and perhaps fused, so it must pass lesson 4's test again. We take one step of plain SGD with the
very functions that will train, on one logical CPU device and on eight.
"""


# %% tags=["replica-proof"]
def after_one_step(count):
    cpus = nbhelpers.cpu_strategy(count)
    keras.utils.set_random_seed(seed)
    with cpus.scope():
        trial, sgd = new_model(), keras.optimizers.SGD(0.1)
        sgd.build(trial.trainable_variables)
    trial.trainable_variables[-2].regularizer = keras.regularizers.L2()  # To test penalties too.

    one_batch = validation_examples.repeat().batch(64, drop_remainder=True).take(1)
    trial_step = fused_on_a_cpu(make_train_step(cpus, trial, sgd, loss), trial, sgd)
    trial_iterator = iter(cpus.experimental_distribute_dataset(one_batch))
    value = make_loop(cpus, trial_step)(trial_iterator, tf.constant(1))
    return float(value), np.concatenate([weight.ravel() for weight in trial.get_weights()])


if {"moving_mean", "seed_generator_state"} & {each.name for each in new_model().variables}:
    print("This model has batch normalisation or dropout, so we skip the test.")
    replica_gap = None
else:
    (loss_on_one, on_one), (loss_on_eight, on_eight) = map(after_one_step, (1, 8))
    ratio, replica_gap = loss_on_eight / loss_on_one, np.abs(on_eight - on_one).max()
    assert replica_gap < 1e-5 * max(np.abs(on_one).max(), 1) and abs(ratio - 1) < 1e-4, (
        f"Eight replicas give {ratio:.1f} x the loss, and a weight is off by {replica_gap:.1e}. "
        "Does each replica return its share of the loss?"
    )
    print("Eight replicas take the same step as one, to 1e-5.")

# %% [markdown]
"""
Lessons 3 and 4 scored on the replicas, which needed padding. For a small model there is a simpler way. Copy the weights to
a model on the host's CPU, which takes a short last batch without complaint.
"""


# %% tags=["recipe", "scoring"]
# Recipe: scoring.
def make_scorer(net, loss):
    with tf.device("/CPU:0"):
        copy = keras.models.clone_model(net)
        copy.compile(loss=loss, metrics=new_metrics(), jit_compile=False)

    def score(examples):
        with tf.device("/CPU:0"):
            copy.set_weights(net.get_weights())
            return copy.evaluate(examples.batch(256), verbose=0, return_dict=True)

    return score


# %% [markdown]
"""
## Train

Our loop can do one thing that `fit` cannot. It shortens the last call of an epoch, so the count need not divide the epoch,
and the total is still exact. With the same parameters, the figures should be lesson 4's, unless the model has dropout.
"""

# %% tags=["recipe", "training", "nbval-ignore-output"]
# Recipe: train.
history = test = None  # Until this run has finished.
replica_count = strategy.num_replicas_in_sync
usual_share = 256 // replica_count if hardware == "cpu" else 128
size = batch_size or usual_share * replica_count
assert size % replica_count == 0, (
    f"batch_size={size} does not divide over {replica_count} replicas."
)
steps = steps_per_epoch or max(len(train_examples) // size, 1)
total_steps = epochs * steps
steps_in_a_call = min(steps_per_execution, steps)
used = {"batch_size": size, "steps_per_epoch": steps, "steps_per_execution": steps_in_a_call}
used |= {"learning_rate": float(learning_rate), "seed": seed}
print(used)

keras.utils.set_random_seed(seed)
batches = train_examples.shuffle(60_000, seed=seed).repeat().batch(size, drop_remainder=True)
iterator = iter(strategy.experimental_distribute_dataset(batches.prefetch(tf.data.AUTOTUNE)))
with strategy.scope():
    net, optimizer, metrics = new_model(), new_optimizer(total_steps), new_metrics()
    optimizer.build(net.trainable_variables)
train_step = make_train_step(strategy, net, optimizer, loss, metrics)
many_steps = make_loop(strategy, fused_on_a_cpu(train_step, net, optimizer))
score = make_scorer(net, loss)

seconds, reports = [], []
for epoch in range(1, epochs + 1):
    for metric in metrics:
        metric.reset_state()
    total, began = 0.0, time.perf_counter()
    for done in range(0, steps, steps_in_a_call):
        count = min(steps_in_a_call, steps - done)
        total += float(many_steps(iterator, tf.constant(count)))
        assert math.isfinite(total), "The loss is not finite. Lower learning_rate."
    seconds.append(time.perf_counter() - began)

    report = {"loss": total / steps} | {m.name: float(m.result()) for m in metrics}
    report |= {f"val_{name}": value for name, value in score(validation_examples).items()}
    reports.append(report)
    print(f"Epoch {epoch}:", ", ".join(f"{name} {value:.4f}" for name, value in report.items()))

history = {name: [report[name] for report in reports] for name in reports[0]}

# %%
assert history, "Training did not finish. Run its cell again."
calls = [min(steps_in_a_call, steps - done) for done in range(0, steps, steps_in_a_call)]
print(f"Trained {int(optimizer.iterations.numpy())} steps, with calls of {calls} in each epoch.")
graphs = many_steps.experimental_get_tracing_count()
assert graphs == 1, f"many_steps was traced {graphs} times. Pass it the count as a tensor."
print("many_steps was traced only once.")

# %% [markdown]
"""
## What you gave up

Lesson 4 could chart the loss of every step. This loop gets only one total from each call, because inside a call there is no Python.

- Logging, saving and early stopping wait until the call ends, and so does the news of a NaN.
- `print` runs only while tracing, and a debugger cannot stop in the loop.
- Anything that changes from step to step must be made of TensorFlow ops. Keras's learning-rate schedules are.

So start with a few dozen steps in a call, and take fewer if that makes a call last more than a second or two. That keeps most of the
speed and most of the control.

## Score once, and save

As in lesson 3, the file is a draft until the notebook's last cell puts it in place. The next lesson can then take it to a server.
"""

# %% tags=["recipe", "saving", "nbval-ignore-output"]
# Recipe: score and save.
assert history, "Training did not finish. Run its cell again."
assert np.isfinite(history["val_loss"][-1]), (
    "The validation loss is not finite. Lower learning_rate, or look for a NaN in that data."
)
if min_accuracy is not None:
    assert "val_accuracy" in history, 'min_accuracy needs a metric with name="accuracy".'
    reached = history["val_accuracy"][-1]
    assert reached >= float(min_accuracy), (
        f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
    )

test = score(test_examples)
net.save(folder / "model.keras")
print(f"On {len(test_examples):,} test examples:", {name: round(test[name], 4) for name in test})

# %% [markdown]
"""
## Check the run

Calls of unequal length make it easy to lose a step. So we make lesson 3's two checks: the optimizer's own count of
steps, and the score that plain Keras gives the saved model.
"""

# %% tags=["proof", "needs-training"]
taken = int(optimizer.iterations.numpy())
wanted = total_steps // (optimizer.gradient_accumulation_steps or 1)
assert taken == wanted, (
    f"Training took {taken} steps, and should have taken {wanted}. "
    "If you stop it early, change this check."
)

with keras.device("cpu"):
    from_file = new_model()
    from_file.load_weights(folder / "model.keras")
    from_file.compile(loss=loss, metrics=new_metrics(), jit_compile=False)
    plain = from_file.evaluate(test_examples.batch(100), verbose=0, return_dict=True)

tolerance = 1e-4 if hardware == "cpu" else 0.02  # An accelerator rounds its products.
for name, exact in plain.items():
    assert np.allclose(test[name], exact, rtol=tolerance, atol=tolerance / 10), (
        f"Our test {name} is {test[name]:.5f}, but plain Keras finds {exact:.5f}. "
        "Does every example count, and count only once?"
    )
print("Training took the steps that we asked for, and plain Keras agrees with the score.")

# %% [markdown]
"""
## Exercise

A total can hide a single bad step, so a colleague reports the *worst* loss of every `count` steps. But their loop is in
Python. Move it into the graph, so that `run` is itself a `tf.function`, traced once for all counts. `count` arrives as a
tensor, and the losses are never negative.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def worst_of_many(strategy, train_step):
    @tf.function
    def one_step(iterator):
        return strategy.reduce("SUM", strategy.run(train_step, args=next(iterator)), axis=None)

    def run(iterator, count):
        return max(one_step(iterator) for _ in range(count))

    return run


nbhelpers.exercises.check(worst_of_many)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def worst_of_many(strategy, train_step):
    @tf.function
    def run(iterator, count):
        worst = tf.constant(0.0)
        for _ in tf.range(count):
            shares = strategy.run(train_step, args=next(iterator))
            worst = tf.maximum(worst, strategy.reduce("SUM", shares, axis=None))
        return worst

    return run


nbhelpers.exercises.check(worst_of_many)
```

</details>
"""

# %% [markdown] tags=["take-away"]
"""
## Take it with you

The cells that begin with `# Recipe` are a complete program. To run it without the course:

1. Begin a new notebook or script with [lesson 1](01_connect.ipynb)'s recipe, which must come before any other import.
2. Add the two lines below, and then this lesson's parameters cell. Of its first six values, only `seed` is still used.
   Leave `model` as `None`.
3. Add the recipe's cells in order, and delete the two lines that mention `settings`.

```python
from pathlib import Path

use_all_data, folder = True, Path()
```

The cell under "Check the run" works there too. Outside the course there is no draft, so saving replaces `model.keras` at once.

Then make it your own, here or there, by changing two cells.

- **The data cell** must define `train_examples`, `validation_examples` and `test_examples`. Each yields single
  (inputs, labels) pairs of fixed shapes, and knows its length. If `len` fails on yours, add
  `.apply(tf.data.experimental.assert_cardinality(count))`. Also set `source` to a name for your data.
- **The model cell** must define `new_model`, `new_optimizer`, `new_metrics` and `loss`. The model must
  begin with `keras.Input`, and have one output.

For large examples, lower `batch_size` to fit the chip, and the training cell's shuffle buffer to fit the host.
This program computes in float32. On a TPU, set the policy `mixed_bfloat16` before the training cell, as lesson 3 does.

Two of [lesson 4](04_custom_loop.ipynb)'s cures may belong here too. If your model has dropout, call
`separate_seeds(strategy, net)` just after the scope. If you clip, derive `ClipsTheSum` from Adam, and return one from
`new_optimizer`.

## Takeaways

- A loop over `tf.range`, around `strategy.run`, is what `steps_per_execution` does for `fit`.
- Pass counts as tensors, and count your traces.
- Read a result before you stop a timer.

Next: [6. Predict on a CPU](06_cpu_inference.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test, "The model that was trained last has not been scored. Run that cell first."
results = nbhelpers.save_results(
    settings,
    **used,
    model=net.name,
    replicas=replica_count,
    data=source,
    train_examples=len(train_examples),
    epochs=len(history["loss"]),
    optimizer=type(optimizer).__name__,
    steps=optimizer.iterations.numpy(),
    history=history,
    validation_loss=history["val_loss"][-1],
    validation_accuracy=history.get("val_accuracy", [None])[-1],
    test_loss=test["loss"],
    test_accuracy=test.get("accuracy"),
    test_examples=len(test_examples),
    examples_per_second=size * steps / np.mean(seconds[1:]) if len(seconds) > 1 else None,
    light_step_microseconds=microseconds["our loop"],
    fit_microseconds=microseconds["fit"],
    loop_weight_gap=gap,
    traces=traces | {"many_steps": many_steps.experimental_get_tracing_count()},
    replica_weight_gap=replica_gap,
)
