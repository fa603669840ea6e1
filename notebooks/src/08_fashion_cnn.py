# %% [markdown]
"""
# 8. A CNN for Fashion-MNIST

Many people first met a TPU in "Fashion MNIST with Keras and TPUs", a Colab notebook that Google published in 2018. Its
code no longer runs. This lesson trains the same convolutional network (CNN) with today's Keras.

You will train the network with `fit`, measure what a larger batch and bfloat16 do to its speed, and predict on a CPU from the
saved file. It is written for both JAX, which drives Colab's TPU, and TensorFlow, but its authors have run it only on CPUs. There the lesson uses a sample and a smaller
network, and takes about a minute.

If you have the old code, this is what to change.

| In 2018 | Today |
| --- | --- |
| `tf.contrib.tpu.keras_to_tpu_model(model, ...)` | Nothing is converted. Build and compile the model inside `strategy.scope()` |
| `TPUDistributionStrategy`, with the address in `COLAB_TPU_ADDR` | `keras.distribution.DataParallel()` on JAX, which finds the chips by itself. On TensorFlow, [lesson 1](01_connect.ipynb)'s `TPUStrategy` |
| `tf.train.AdamOptimizer` | `keras.optimizers.Adam` |
| `fit_generator` | `fit` |
| `sync_to_cpu()` | `save`, and then `load_model` on the CPU |

The cells that begin with `# Recipe` add up to a program of your own, which you can take away at the end.
"""

# %% tags=["parameters"]
from typing import Optional

backend: str = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model: Optional[str] = None  # None is fashion_cnn on all the data, and fashion_cnn_small on quick
epochs: Optional[int] = None  # None is 20 for fashion_cnn, and 5 for the small one
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch. None is 512, or 128 for the small one
learning_rate: Optional[float] = None  # Adam's first rate. None is 0.001, or 0.005 for the small
steps_per_execution: int = 1  # The most steps in one call to the device
target_accuracy: Optional[float] = None  # Stop early at this validation accuracy, such as 0.92
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.85
compare_with: Optional[str] = None  # A folder of other runs' results, to add to the chart

# %% tags=["setup", "nbval-ignore-output"]
import os

import nbhelpers

settings = nbhelpers.start("08_fashion_cnn", globals())  # Before Keras is imported.

choices = ("fashion_cnn", "fashion_cnn_small", "small_cnn", "wide_cnn", "mlp")
assert not model or model in choices, f"model must be one of {choices}, and not {model!r}."
assert target_accuracy is None or 0 < float(target_accuracy) <= 1, (
    f"target_accuracy must be a fraction, such as 0.92, and not {target_accuracy}."
)
assert not compare_with or os.path.exists(os.path.expanduser(compare_with)), (
    f"compare_with names {compare_with}, which does not exist. Name a folder of results files."
)

# %% [markdown]
"""
## Connect, and load the data

The **strategy** gives each device a copy of the model, called a **replica**, and a share of every batch.
Fashion-MNIST is 70,000 grey pictures of clothes, each 28 pixels square, in ten classes.

The program that you take away replaces this one cell with a few lines of plain Keras.
"""

# %% tags=["connect"]
strategy = settings.connect()
replica_count, folder = strategy.num_replicas_in_sync, settings.draft
usual_model = "fashion_cnn" if settings.preset == "full" else "fashion_cnn_small"

fashion = nbhelpers.load_data("fashion_mnist", settings.preset)
images, labels = fashion.x_train, fashion.y_train
test_images, test_labels = fashion.x_test, fashion.y_test
print(fashion)

# %% [markdown]
"""
We scale the pixels to run from 0 to 1. We also hold out a tenth of the training images as validation data, so that no choice
of ours depends on the test set.

The check of the labels matters on JAX. It gives a label that is out of range a loss of 0, and raises no error.
"""

# %% tags=["recipe", "data"]
# Recipe: the data.
import math
import time

import keras
import numpy as np
from keras import layers

CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat"]
CLASSES += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
for part in (labels, test_labels):
    assert 0 <= part.min() <= part.max() < len(CLASSES), (
        f"Labels run from {part.min()} to {part.max()}. Number them from 0 to {len(CLASSES) - 1}."
    )


def scale(pictures):
    assert pictures.dtype == "uint8", f"Pixels should be bytes, and are {pictures.dtype}."
    return pictures.reshape(-1, 28, 28, 1) / np.float32(255)


order = np.random.default_rng(0).permutation(len(labels))  # One split, whatever the seed.
held_out, kept = np.split(order, [len(order) // 10])
x_train, y_train = scale(images[kept]), np.int32(labels[kept])
x_val, y_val = scale(images[held_out]), np.int32(labels[held_out])
print(f"{len(y_train):,} images to train on, and {len(y_val):,} for validation")

# %% [markdown]
"""
## The network

The tutorial's network has three blocks. Each normalises its input, convolves it, halves the picture, and drops a quarter of the
values. Nothing in it knows about TPUs.

It is too slow to try on a CPU, so `fashion_cnn_small` is the same design with two narrow blocks. Each network has its own
batch, epochs and learning rate, which apply unless you set those parameters.
"""


# %% tags=["recipe", "model"]
# Recipe: the network.
def fashion_cnn(blocks=(64, 128, 256), kernel=5, units=256, dropout=(0.25, 0.5), momentum=0.99):
    net = keras.Sequential([keras.Input((28, 28, 1))])
    for filters in blocks:
        net.add(layers.BatchNormalization(momentum=momentum))
        net.add(layers.Conv2D(filters, kernel, padding="same", activation="elu"))
        net.add(layers.MaxPooling2D())
        net.add(layers.Dropout(dropout[0]))
    net.add(layers.Flatten())
    net.add(layers.Dense(units, activation="elu"))
    net.add(layers.Dropout(dropout[1]))
    net.add(layers.Dense(len(CLASSES), dtype="float32"))  # Logits, with no softmax.
    return net


def new_model(name):
    if name == "fashion_cnn":
        return fashion_cnn()
    if name == "fashion_cnn_small":  # The lower momentum lets batch norm settle in a short run.
        return fashion_cnn(blocks=(16, 32), kernel=3, units=64, dropout=(0.1, 0.2), momentum=0.9)
    return nbhelpers.build_model(name)  # The networks of the MNIST lessons.


USUAL = {
    "fashion_cnn": {"batch_size": 512, "epochs": 20, "learning_rate": 0.001},
    "fashion_cnn_small": {"batch_size": 128, "epochs": 5, "learning_rate": 0.005},
}
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# %% [markdown]
"""
## Give `fit` whole batches

A TPU compiles a step for one shape, so the last batch must not be short. `filled` tops an array up with its own first rows.
That does no harm to training, but a score must count each example once. So the extra validation rows get a **sample weight** of 0,
and the real ones a little more than 1 to make up for them. [Lesson 3](03_keras_fit.ipynb) shows why.

The function `compiled` is what replaces `keras_to_tpu_model`. The function `train` calls `fit`, and returns the time of a typical step. It leaves out the
first call to the device, which is slow, because that is when the step is turned into a program for the device.

We pass NumPy arrays, which need no TensorFlow, and take one step in each call. To raise `steps_per_execution` on TensorFlow's TPU, pass
lesson 3's repeating dataset instead, since only that keeps the shape fixed there.
"""


# %% tags=["recipe", "fitting"]
# Recipe: fitting.
def filled(array, multiple):
    rows = math.ceil(len(array) / multiple) * multiple
    return array[np.arange(rows) % len(array)]


def whole_validation_batches(size):
    x, y = filled(x_val, size), filled(y_val, size)
    is_real = np.arange(len(y)) < len(y_val)
    return x, y, np.float32(is_real / is_real.mean())


def compiled(name, rate, steps_in_a_call):
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        net = new_model(name)
        net.compile(
            keras.optimizers.Adam(rate),
            loss,
            weighted_metrics=["accuracy"],  # Plain metrics would count the extra rows.
            steps_per_execution=steps_in_a_call,
        )
    return net


def train(net, size, steps, callbacks=(), **options):
    began, ended = [], []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: began.append(time.perf_counter()),
        on_train_batch_end=lambda batch, logs: ended.append(time.perf_counter()),
    )
    callbacks = [clock, keras.callbacks.TerminateOnNaN(), *callbacks]
    x, y = filled(x_train, size * steps), filled(y_train, size * steps)
    with strategy.scope():
        net.fit(x, y, batch_size=size, steps_per_epoch=steps, callbacks=callbacks, **options)

    losses = net.history.history["loss"] + net.history.history.get("val_loss", [])
    assert np.isfinite(losses).all(), "The loss is not finite. Lower learning_rate."
    warm_calls = np.subtract(ended, began)[1:]
    return np.median(warm_calls) / net.steps_per_execution if len(warm_calls) else None


# %% [markdown]
"""
## Train

The learning rate falls to 0 along a cosine, which lets the last steps settle. If you set `target_accuracy`, a callback stops training after
the first epoch that reaches it.

To try other numbers, run the parameters cell and then this one.
"""

# %% tags=["recipe", "training", "nbval-ignore-output"]
# Recipe: train.
history = test = None  # Until this run has finished.
model_name = model or usual_model
usual = USUAL.get(model_name, USUAL[usual_model])
size = batch_size or usual["batch_size"] // replica_count * replica_count
assert size % replica_count == 0, (
    f"batch_size={size} does not divide over {replica_count} replicas."
)
assert size <= len(y_train), f"batch_size={size} is more than the {len(y_train):,} examples."
steps = steps_per_epoch or math.ceil(len(y_train) / size)
steps_in_a_call = max(n for n in range(1, steps_per_execution + 1) if steps % n == 0)
most_epochs, rate = epochs or usual["epochs"], float(learning_rate or usual["learning_rate"])
used = {"model": model_name, "batch_size": size, "learning_rate": rate, "seed": seed}
used |= {"steps_per_epoch": steps, "steps_per_execution": steps_in_a_call}
print(used)


def stop_at_target(epoch, logs):
    if target_accuracy and logs["val_accuracy"] >= float(target_accuracy):
        net.stop_training = True


falling_rate = keras.optimizers.schedules.CosineDecay(rate, most_epochs * steps)
net = compiled(model_name, falling_rate, steps_in_a_call)
step_seconds = train(
    net,
    size,
    steps,
    epochs=most_epochs,
    validation_data=whole_validation_batches(size),
    callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=stop_at_target)],
    verbose=2,
)
history = net.history.history

# %% [markdown]
"""
We save the model at once, unless it is below your `min_accuracy`. The file goes into a subfolder called `draft`.
**The notebook's last cell puts it in place**, as `outputs/08_fashion_cnn/model.keras`, so run that collapsed cell too.
"""

# %% tags=["recipe", "saving"]
# Recipe: save.
assert history, "Training did not finish. Run its cell again."
reached = history["val_accuracy"][-1]
assert reached >= float(min_accuracy or 0), (
    f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
)
net.save(folder / "model.keras")
saved_history = history

# %% [markdown]
"""
## What makes it faster?

Two changes are the first to try on a TPU. A larger batch gives the chip more work in each step. The policy **`mixed_bfloat16`** makes the
layers compute in **bfloat16**, a 16-bit number with float32's range but only two or three digits. The weights stay in float32, where small
updates are not rounded away.

A comparison is fair when one thing changes at a time. So we make two short runs. The first has a batch of 1,024, and the second adds bfloat16.
"""

# %% tags=["trials"]
assert history, "Training did not finish. Run its cell again."
compared, reports = net, None  # The estimates below belong to these runs.
large = 1024 // replica_count * replica_count
calls = 3 if settings.device == "cpu" else max(steps // steps_in_a_call, 3)
trials, speeds = {}, {f"batch {size}, as trained": step_seconds and size / step_seconds}
own_policy = keras.config.dtype_policy()
for policy in ("float32", "mixed_bfloat16"):
    keras.config.set_dtype_policy(policy)  # Before the model is built.
    trials[policy] = compiled(model_name, rate, steps_in_a_call)
    keras.config.set_dtype_policy(own_policy)  # The policy is global, so put it back.
    seconds = train(trials[policy], large, calls * steps_in_a_call, verbose=0)
    speeds[f"batch {large}, {policy}"] = large / seconds

# %% [markdown]
"""
The chart puts your three runs beside two that were made on a real TPU. Those are the figures of
[TensorFlow's TPU guide](https://www.tensorflow.org/guide/tpu), for another CNN on pictures of the same size. On eight cores, its batch of 200 took 24 ms with one step in a
call, and 10 ms with 50. A hatched bar differs from your runs in more than its device. The guide's network is far larger than
`fashion_cnn_small`, so a CPU's bar that matches a TPU's does not mean that the CPU is as fast.

To compare devices yourself, set `preset` to `"full"`, and run the lesson on each with its own `output_dir`, such as `runs/gpu` and `runs/tpu`.
Then set `compare_with` to `runs`. In Colab, keep that folder on Drive, because changing the runtime wipes the disk.
"""

# %% tags=["chart", "nbval-ignore-output"]
published = {
    "TensorFlow's guide: a TPU, 1 step a call": 200 / 0.024,
    "TensorFlow's guide: a TPU, 50 steps a call": 200 / 0.010,
}
this_run = used | {"backend": settings.backend, "optimizer": type(net.optimizer).__name__}
this_run |= {"data": fashion.label, "train_examples": len(y_train), "epochs": len(history["loss"])}

bars = {f"This {settings.device.upper()}: {name}": speed for name, speed in speeds.items()}
hatched = list(published)
for number, other in enumerate(nbhelpers.compare_results(this_run, [compare_with]), 1):
    label = f"Run {number}: {other['name']}, accuracy {other['test_accuracy']:.3f}"
    if other["differs_in"]:
        label += f"\nanother {', '.join(other['differs_in'])}"
        hatched.append(label)
    bars[label] = other["examples_per_second"]
nbhelpers.plots.bars(bars | published, "Training speed", "examples a second", flagged=hatched)

# %% [markdown]
"""
A larger batch shares each step's fixed cost among more examples, on any device. But most CPUs only emulate bfloat16, slowly, so a CPU's `mixed_bfloat16` bar does not tell you
what a TPU would do. **Preflight** can estimate that without a chip, from the operations in the step. It is this course's own tool, and [lesson 10](10_preflight.ipynb)
explains it.

We ask it how fast the same three runs would be on your TPU, or on Colab's v5e chip if you have none. TensorFlow's build for TPUs cannot make the estimate, and the chart
then says so.
"""

# %% tags=["estimates", "nbval-ignore-output"]
chips = settings.tpu_slice(replica_count)
cases = [(net, size), (trials["float32"], large), (trials["mixed_bfloat16"], large)]
reports = [nbhelpers.preflight(each, chips, rows, method="estimate") for each, rows in cases]
estimates = {
    name: report.estimated_step_seconds and report.batch_size / report.estimated_step_seconds
    for name, report in zip(speeds, reports, strict=True)
}
title = f"Estimated for {chips}, and not run"
nbhelpers.plots.bars(estimates, title, "examples a second", missing="no estimate")

# %% [markdown]
"""
By preflight's estimate, much of a TPU's step would go on moving the layers' outputs through the chip's memory. bfloat16 would gain by halving their size. To train with it, set the
policy before the training cell.

These estimates leave out the input and the calls from Python, which weigh most on a small network. Expect a real run to be
much slower. In 2018 [Ceshine Lee found](https://medium.com/the-artificial-impostor/keras-for-tpus-on-google-colaboratory-free-7c00961fed69) that the
full network trained only about twice as fast on Colab's TPU as on its GPU.

Does the rounding change the answers? We give the trained weights to the two trial models, and ask both about the validation images. Rounding can only tip a near
tie. A model that has hardly learned is full of those, so the check applies only to one that has learned.
"""

# %% tags=["rounding", "nbval-ignore-output"]
chances = []
for trial in trials.values():
    with strategy.scope():
        trial.set_weights(net.get_weights())
        logits = trial.predict(filled(x_val, large), large, verbose=0)[: len(x_val)]
    chances.append(np.asarray(keras.ops.softmax(logits)))

exact, rounded = chances
largest_shift = np.abs(exact - rounded).max()
changed = np.mean(exact.argmax(axis=1) != rounded.argmax(axis=1))
print(f"bfloat16 moved a probability by {largest_shift:.3f} at most.")
print(f"It changed {changed:.1%} of the answers.")
if history["val_accuracy"][-1] > 0.75:
    assert changed < 0.02, f"{changed:.1%} changed. Keep this model's delicate layers in float32."

# %% [markdown]
"""
So if a trained model's accuracy moves by whole points when it changes device, suspect something else first, such as other preprocessing or a dropped last batch.

## Predict on a CPU

This is what replaces `sync_to_cpu`. A saved model belongs to no device, so we load it outside the strategy, and inside `keras.device("cpu")`. On JAX we first
clear the default distribution.

A CPU takes batches of any size. So this is the easiest place to score the test set, and the score is then that of the very file that you would ship.
"""

# %% tags=["recipe", "predicting", "nbval-ignore-output"]
# Recipe: predict on a CPU.
assert history and history is saved_history, "Train and save the model first."
keras.distribution.set_distribution(None)
with keras.device("cpu"):
    on_cpu = keras.saving.load_model(folder / "model.keras", compile=False)
    on_cpu.compile(loss=loss, metrics=["accuracy"], jit_compile=False)
    test = on_cpu.evaluate(scale(test_images), test_labels, 500, verbose=0, return_dict=True)
    guesses = np.argmax(on_cpu(scale(test_images[:16])), axis=1)

print(f"The first test image: {CLASSES[guesses[0]]} (its label is {CLASSES[test_labels[0]]})")
print(f"Test accuracy on {len(test_labels):,} images: {test['accuracy']:.4f}")

# %%
captions = [
    f"said {CLASSES[said]}\nis {CLASSES[true]}"
    for said, true in zip(guesses, test_labels, strict=False)
]
is_wrong = guesses != test_labels[:16]
title = "Predictions on the CPU, with any mistakes in red"
nbhelpers.plots.images(test_images[:16], captions, title, red=is_wrong)

# %% [markdown]
"""
The file takes pixels from 0 to 1, so whoever loads it must scale them too. [Lesson 6](06_cpu_inference.ipynb) moves the scaling into a model, and exports it
for a server.

## Exercise

Port this model to mixed precision. Its hidden layer should compute in bfloat16, while its weights
and its logits stay float32. Leave the global policy as you found it: a layer takes a policy of its
own as `dtype`.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def in_bfloat16(classes):
    hidden = keras.layers.Dense(128, "relu")
    return keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(classes)])


nbhelpers.exercises.check(in_bfloat16)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def in_bfloat16(classes):
    hidden = keras.layers.Dense(128, "relu", dtype="mixed_bfloat16")
    return keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(classes)])


nbhelpers.exercises.check(in_bfloat16)
```

</details>
"""

# %% [markdown] tags=["take-away"]
"""
## Take it with you

The program needs only Keras, JAX and NumPy, which Colab's TPU runtime already has. Begin a new notebook or script with these lines, which connect and
download the data.

```python
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"  # Before Keras is imported.

import keras

strategy = keras.distribution.DataParallel()
replica_count = len(keras.distribution.list_devices())

folder, usual_model = Path(), "fashion_cnn"
(images, labels), (test_images, test_labels) = keras.datasets.fashion_mnist.load_data()
```

Add this lesson's parameters cell, and then the cells that begin with `# Recipe`, in order. Of the first seven parameters, only `seed` is still used. `model` can name
either network of this page. Outside the course there is no draft, so saving replaces `model.keras` at once.

For TensorFlow, begin with [lesson 1](01_connect.ipynb)'s recipe, which makes `strategy`. Then leave out the two lines above that set `KERAS_BACKEND` and `strategy`, and
set `replica_count` to `strategy.num_replicas_in_sync`.

## Takeaways

- No model is converted for a TPU. Build it in the strategy's scope, and give `fit` whole batches.
- To compare speeds, change one thing at a time, and leave out the call that compiles.
- `mixed_bfloat16` keeps float32 weights, and changes very few answers.
- To predict on a CPU, save the model, and load it outside the strategy.

Next: [9. An LSTM for IMDB reviews](09_imdb_lstm.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test and reports and compared is net, "Run every cell after the training cell first."
with strategy.scope():
    on_training = net.predict(filled(x_train, size), size, verbose=0)[: len(y_train)]
activation_mib, estimated_step_ms = dict.fromkeys(trials), dict.fromkeys(trials)
for policy, report in zip(trials, reports[1:], strict=True):
    if report.estimated_step_seconds:
        activation_mib[policy] = (report.hbm_bytes - report.argument_bytes) / 2**20
        estimated_step_ms[policy] = 1000 * report.estimated_step_seconds

results = nbhelpers.save_results(
    settings,
    **used,
    replicas=replica_count,
    data=fashion.label,
    train_examples=len(y_train),
    epochs=len(history["loss"]),
    optimizer=type(net.optimizer).__name__,
    steps=net.optimizer.iterations.numpy(),
    history=history,
    train_accuracy=np.mean(on_training.argmax(axis=1) == y_train),
    validation_loss=history["val_loss"][-1],
    validation_accuracy=history["val_accuracy"][-1],
    test_loss=test["loss"],
    test_accuracy=test["accuracy"],
    test_examples=len(test_labels),
    step_seconds=step_seconds,
    examples_per_second=step_seconds and size / step_seconds,
    speeds=speeds,
    estimated_step_seconds=reports[0].estimated_step_seconds,
    estimated_for=reports[0].tpu,
    estimated_examples_per_second=next(iter(estimates.values())),
    estimated_step_ms=estimated_step_ms,
    activation_mib=activation_mib,
    bfloat16_largest_shift=largest_shift,
    bfloat16_changed_fraction=changed,
)
