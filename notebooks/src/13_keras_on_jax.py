# %% [markdown]
"""
# 13. Keras on JAX

What is a TPU, and how do you train a Keras model on the free ones, which come with JAX?

You will meet the chip, choose a batch size, and train a digit classifier with `fit`. Then you will score
it exactly, see where its numbers live, and switch it to bfloat16, the chip's own number format. The
`quick` preset takes under a minute on a CPU.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU. [Runtimes](../docs/runtimes.md), in the manual, lists what was checked instead.

## The chip

A TPU is no computer by itself. It sits in an ordinary one, the **host**, which runs your Python and
reads your data. The chip keeps the model in a fast memory of its own, **HBM** (high-bandwidth memory),
and computes in one or two **cores**. A core's vector unit does the work on single numbers, such as a ReLU.

![A host, which runs Python and tf.data, sends calls and batches to a TPU chip and gets losses back. The chip has its own memory, a core with matrix units and a vector unit, and links to other chips.](diagrams/chip.png)

A core's speed comes from its **matrix units**. Each is a grid of 128 x 128 multipliers that pass their
results straight to their neighbours, so a number is fetched once and used many times. This one is 3 x 3,
and is applying a dense layer to one example.

![The example (1, 2, 3) enters a 3 by 3 grid of weights from the left. Each cell multiplies its input by its weight and adds the sum from the cell above. The output (4, 9, 7) leaves at the bottom.](diagrams/matrix_unit.png)

[JAX's documentation](https://docs.jax.dev/en/latest/pallas/tpu/matmul.html) reports 180 trillion
operations a second from one v5e chip, on a very large product. A whole model gets less, and a small one
far less.

To keep the grid full, every move is planned in advance. A compiler, **XLA**, turns a whole training step
into one program, for one set of array shapes. So the first step is slow, the others are fast, and every
new shape is slow again. JAX is a library like NumPy that sends all its work through XLA.

## Getting one

Chips come in generations. The free one is **v5e**, with one core and 16 GB. Its successor, v6e, has
32 GB and matrix units of 256 x 256, and older tutorials speak of v2 and v3. Chips are rented in
**slices**, which are groups that are wired to each other: `v5e-8` is a slice of eight. A large slice
spans several hosts, and is cut from an installation called a **pod**.

In Colab, choose Runtime > Change runtime type > a TPU. In Kaggle, choose the TPU accelerator in the
notebook's settings, and turn on Internet. Google Cloud rents out a host and its chips as a **TPU VM**, and
[charges by the chip and the hour](https://cloud.google.com/tpu/pricing).

| | Colab | Kaggle |
| --- | --- | --- |
| Free chips | One, when one is available | Eight, once your account is verified, and often after a queue |
| Longest run | 12 hours, and often less | 9 hours |
| Allowance | Not published | About 20 hours a week |

Those limits are as of 2026. [From your laptop to a free TPU](../docs/free-tpu.md) says where they are
published.

## Set-up

Every lesson opens with the same two cells. The first holds the parameters that you can change. The
second does what lesson 0's program began with: it chooses JAX before Keras is imported, and switches flash
attention off. So start in a fresh kernel. On Colab it also installs TensorFlow's CPU build, only to read
the data.
"""

# %% tags=["parameters"]
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # JAX only drives the chips of the machine that it runs on
replicas = 8  # Logical CPU devices, used when there is no accelerator
preset = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed = 0  # The same seed repeats a CPU run
output_dir = "outputs"  # Results go in a subfolder named after the lesson
model = None  # small_cnn, mlp or wide_cnn; None takes the preset's
epochs = None  # None takes the model's default, here and below
steps_per_epoch = None  # Optimizer updates in an epoch
batch_size = None  # The global batch, shared among the replicas
learning_rate = None  # The optimizer's step size
steps_per_execution = None  # Steps in one call to the device

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("13_keras_on_jax", globals(), backend="jax")

# %%
from dataclasses import replace

import jax
import keras
import numpy as np
import tensorflow as tf
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from keras import layers

print("Backend:", keras.backend.backend())

# %% [markdown]
"""
## The devices

JAX finds the chips in its host by itself, and lists each as a device. With no accelerator, set-up has
split your CPU into eight logical devices, by setting the variable `JAX_NUM_CPU_DEVICES`. They share one
processor, so they add no speed, but your code has to treat them just as it would treat chips.

`DataParallel` gives each device a copy of the model, called a **replica**, and a share of every batch. A
variable gets its place when it is made, so set this **before** you build the model.
"""

# %%
devices = jax.devices(settings.device)
if settings.device == "cpu":
    devices = devices[:replicas]

hardware = "logical CPU devices, not a TPU" if settings.device == "cpu" else devices[0].device_kind
print(f"{len(devices)} device(s): {hardware}.")
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))

# %% [markdown]
"""
## The data, and the batch size

The batch that you give Keras is the **global batch**: the examples in one step, on all the replicas
together. It must divide by the number of replicas. Beyond that, the course has one rule: **start at 128
examples for each replica, and double that for as long as the step fits in memory and trains more examples
a second.** On v6e, start at 256.

There are two reasons. Loading weights into a matrix unit takes time, which a large batch shares out. And
the chip's memory is laid out in **tiles** of 8 x 128 numbers, so a part-filled tile wastes room. The price
is fewer updates in an epoch, which is why our small sample makes do with less. Later,
[lesson 10](10_preflight.ipynb) works out where doubling stops paying, and [lesson 9](09_imdb_lstm.ipynb)
adapts the learning rate to it.

MNIST is a set of handwritten digits. `quick` uses a sample of it, and `full` all 70,000. The
**plan** fills each parameter left at `None` with a value that suits the model.
"""

# %%
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, len(devices))
if settings.device == "cpu" and steps_per_execution is None:
    plan = replace(plan, steps_per_execution=1)  # On a CPU, more would slow convolutions down.
print(mnist, f"{plan.model}: {plan.epochs} epochs of {plan.steps_per_epoch} steps", sep="\n")
print(f"A batch of {plan.batch_size} is {plan.per_replica_batch_size} for each device.")

# %% [markdown]
"""
`fit` takes NumPy arrays, but data that has to be read from files or augmented needs a pipeline,
and **tf.data**, TensorFlow's library for that, serves on any backend. It runs on the host, and prepares the next batch while the
devices work. Ours repeats for ever and has only whole batches, so XLA sees a single shape.
"""


# %%
def scale(images, labels):
    return tf.cast(images, tf.float32) / 255, labels


train_batches = (
    tf.data.Dataset.from_tensor_slices((mnist.x_train, mnist.y_train))
    .shuffle(mnist.train_examples, seed=seed)
    .repeat()
    .batch(plan.batch_size, drop_remainder=True)
    .map(scale)
    .prefetch(tf.data.AUTOTUNE)
)

# %% [markdown]
"""
## The model, and `fit`

Nothing in the model knows about devices. This is the `quick` preset's; the `model` parameter can
name one of the course's others.

One option of `compile` matters on a TPU. The chip can finish a small step faster than Python can
ask for the next, and **`steps_per_execution`** runs many steps in each call. Make it a divisor of the epoch's
steps. From Keras 3.16 those steps become one compiled loop. On older versions, Colab's among them, the
option saves little. That matters only if your step is short, a few milliseconds or less, and then the next
lesson's loop is the cure.
"""


# %%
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
        ]
    )


def new_model():
    return small_cnn() if plan.model == "small_cnn" else nbhelpers.build_model(plan.model)


# %% tags=["nbval-ignore-output"]
keras.utils.set_random_seed(seed)
net = new_model()
net.compile(
    optimizer=plan.new_optimizer(),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=["accuracy"],  # Explained below.
    steps_per_execution=plan.steps_per_execution,
)

timer = nbhelpers.EpochTimer(plan.batch_size)  # A callback that times the steps.
history = net.fit(
    train_batches,
    epochs=plan.epochs,
    steps_per_epoch=plan.steps_per_epoch,  # The dataset never ends, so say where an epoch does.
    validation_data=nbhelpers.evaluation_batches(mnist.x_test, mnist.y_test, plan.batch_size),
    shuffle=False,  # The dataset shuffles itself.
    callbacks=[timer, keras.callbacks.TerminateOnNaN()],
    verbose=2,
).history
assert np.isfinite([history["loss"], history["val_loss"]]).all(), (
    "The loss is not finite. Lower learning_rate."
)

# %% tags=["needs-training"]
taken = int(net.optimizer.iterations.numpy())
assert taken == plan.steps, f"The optimizer took {taken} steps, and should have taken {plan.steps}."

# %% [markdown]
"""
The `val_` figures are the test set's, which is harmless only because we decide nothing by them.

The first epoch includes compiling. The timer leaves that out, so we can set a step's time beside
an estimate of the chip's own work from **preflight**, this course's check of a model for a TPU. Without a TPU we ask about Colab's one chip. On a TPU, both
figures are for your own chips, and the gap between them is mostly the host's doing.
"""

# %% tags=["nbval-ignore-output"]
tpu = settings.tpu_slice(len(devices))
estimate = nbhelpers.preflight(net, tpu, plan.batch_size, method="estimate")
if timer.seconds_per_step:  # A run of one call has no step to time after compiling.
    print(
        f"Measured on this {settings.device.upper()}: {1000 * timer.seconds_per_step:.2f} ms a step."
    )
print(f"Estimated for {tpu}: {1000 * estimate.estimated_step_seconds:.2f} ms a step.")

# %% [markdown]
"""
## Score every example once

A test score must count every example once, so we cannot drop the last, short batch. Nor can we keep it,
unless it happens to divide by the number of devices. JAX would raise an error, and since `evaluate` takes
the weights out of the model while it works, an error there can lose them.

So we fill that batch with padding, and give each row a **sample weight**, by which Keras multiplies its
loss. `weighted_metrics` makes the accuracy heed those weights too. The padding gets 0, and the real rows a
little more than 1. Say that 6 examples are padded to 8 rows: Keras divides their summed loss by 8, and a
weight of 8 / 6 cancels that. `nbhelpers.evaluation_batches` made our validation data in this way.
"""


# %% tags=["nbval-ignore-output"]
def padded_batches(images, labels):
    examples = len(labels)
    total = int(np.ceil(examples / plan.batch_size)) * plan.batch_size
    rows = np.arange(total) % examples  # The padding repeats the first examples.
    row_weights = np.where(np.arange(total) < examples, total / examples, 0).astype("float32")
    columns = images[rows].astype("float32") / 255, labels[rows], row_weights
    return tf.data.Dataset.from_tensor_slices(columns).batch(plan.batch_size, drop_remainder=True)


test = net.evaluate(padded_batches(mnist.x_test, mnist.y_test), verbose=0, return_dict=True)
print(f"Test loss {test['loss']:.4f}, accuracy {test['accuracy']:.4f}")

# %% [markdown]
"""
Is that exact? Take an awkward 1,003 test images, and compare Keras's padded score with one that NumPy
works out from exactly those 1,003 predictions.
"""

# %%
x, y = mnist.x_test[:1003], mnist.y_test[:1003]
awkward = padded_batches(x, y)

padded = net.evaluate(awkward, verbose=0, return_dict=True)
logits = net.predict(awkward, verbose=0)[: len(y)]  # Cut the padding off again.
exact = nbhelpers.score(logits, y)

padding_gap = max(abs(padded["loss"] - exact.loss), abs(padded["accuracy"] - exact.accuracy))
allowed = 1e-4 if settings.device == "cpu" else 0.01  # An accelerator rounds its products.
assert padding_gap < allowed * max(exact.loss, 1), (
    f"The padded score is off by {padding_gap:.1e}. Are the real rows' weights rescaled?"
)
print(f"The padded loss and accuracy are exact to {allowed}.")

# %% [markdown]
"""
## Where the numbers live

What did `DataParallel` do? Each device has its own memory, so every JAX array has a place, called its **sharding**. You
describe a place in two parts:

- A **mesh** arranges the devices in a grid, and names the grid's axes. Ours is one row of eight,
  and we call that axis `"batch"`.
- A **`PartitionSpec`** goes through the array's axes, and names the mesh axis to split each one
  over. An axis that it does not name stays whole, so an empty spec means a full copy everywhere.

The piece of an array that one device holds is a **shard**, and `addressable_shards` lists them. One
device would leave nothing to see, so this drawing always uses eight logical CPU devices.
"""

# %%
mesh = Mesh(jax.devices("cpu")[:8], "batch")
by_rows = NamedSharding(mesh, PartitionSpec("batch"))
everywhere = NamedSharding(mesh, PartitionSpec())

inputs = jax.device_put(np.ones((32, 20), "float32"), by_rows)
weights = jax.device_put(np.ones((20, 10), "float32"), everywhere)
outputs = inputs @ weights

arrays = {"inputs, by rows": inputs, "weights, everywhere": weights, "inputs @ weights": outputs}
nbhelpers.plots.shards(arrays, "One dense layer on eight devices")
share = outputs.addressable_shards[0].data
print(f"The whole result is {outputs.shape}, and device 0 holds {share.shape}.")

# %% [markdown]
"""
We never said where the product should go. Each device had four examples and all the weights, so
it computed its own four rows and kept them. **The computation follows the data.**

That picture is **data parallelism**, and training adds one thing to it. Each device's examples
give it only a part of the gradient, so the devices add their parts together before they update
their copies of the weights. That sum, delivered to every device, is called an **all-reduce**, and
XLA inserts it for you.

![Four replicas hold the gradients (1, 0), (2, 4), (0, 1) and (3, 2). After an all-reduce, every one of them holds the sum, (6, 7).](diagrams/all_reduce.png)

A Keras variable's `value` is a JAX array, so we can ask our real model where its weights are.
"""

# %%
kernel = net.layers[-1].kernel.value
copies = len(kernel.addressable_shards)
print(f"The last layer's weights are {kernel.shape}, and {copies} device(s) hold a shard of them.")
assert copies == len(devices) and kernel.is_fully_replicated, (
    f"Each of the {len(devices)} devices should hold a copy. Set the distribution before you build."
)
print("Each shard is a whole copy.")

# %% [markdown]
"""
Every device holds the whole model. So more devices let you train on a larger batch, but not a
larger model.

## Switch on bfloat16

A matrix unit rounds its inputs to **bfloat16**, a 16-bit format with float32's range and only two or
three decimal digits. But each layer's output is still stored as float32, and moving those outputs through
the chip's memory is much of a step. The dtype policy **`mixed_bfloat16`** stores them in bfloat16 too, at half the
size. It is *mixed* because the weights stay in float32, where a small update is not rounded away.

Set the policy before you build the model, and keep the last layer in float32, as ours is, for an accurate
loss. Most CPUs are slow at bfloat16, so here we only predict with it.
"""

# %%
keras.config.set_dtype_policy("mixed_bfloat16")
mixed = new_model()
keras.config.set_dtype_policy("float32")  # The policy is global, so put it back.

mixed.set_weights(net.get_weights())
hidden = mixed.layers[-2]
print(
    f"A hidden layer computes in {hidden.compute_dtype}, with weights in {hidden.variable_dtype}."
)

answers = mixed.predict(awkward, verbose=0)[: len(y)].argmax(axis=1)
same_answers = np.mean(answers == logits.argmax(axis=1))
if exact.accuracy > 0.9:
    assert same_answers >= 0.99, f"It gives float32's answer for only {same_answers:.1%}."
    print("It gives float32's answer for at least 99% of the images.")
else:
    print("A model that has hardly learned is full of near ties, so we skip the comparison.")

# %% [markdown]
"""
## A saved model is not tied to JAX

A saved model belongs to no backend and no device. To prove it, we load ours in a new process that runs
Keras on TensorFlow, on the CPU, and predict the same images.
"""

# %%
net.save(settings.draft / "digits.keras")
np.save(settings.draft / "images.npy", x.astype("float32") / 255)
script = """
import keras, numpy as np

net = keras.saving.load_model("digits.keras", compile=False)
np.save("logits.npy", net(np.load("images.npy")))
print(keras.backend.backend(), end="")
"""
child = nbhelpers.start_processes(script, settings.draft, backend="tensorflow")
child.wait()

backend_gap = np.abs(np.load(settings.draft / "logits.npy") - logits).max()

# %% tags=["needs-training"]
tolerance = 1e-4 if settings.device == "cpu" else 0.02  # Accelerators multiply less precisely.
allowed = tolerance * max(np.abs(logits).max(), 1)
assert backend_gap < allowed, f"A logit differs by {backend_gap:.2g}, and we allow {allowed:.2g}."
print(f"The logits under {child.output()} agree to {tolerance} of the largest.")

# %% [markdown]
"""
A model also comes the other way, as long as it is written with Keras's layers and `keras.ops`, and has no
`tf.*` operations inside.

## Exercise

Return `array` as a JAX array whose rows are split evenly over `devices`, which is a list. You
will need a mesh of your own: `Mesh(devices, "name")` makes one. The check uses logical CPU
devices.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def split_rows(array, devices):
    return None  # Your answer goes here.


nbhelpers.exercises.check(split_rows)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def split_rows(array, devices):
    mesh = Mesh(devices, "batch")
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec("batch")))


nbhelpers.exercises.check(split_rows)
```

</details>
"""

# %% [markdown] tags=["recipe"]
"""
## The recipe

The whole lesson with no help from the course, and no TensorFlow. It is written for Colab's and
Kaggle's TPUs, and downloads MNIST unless `MNIST_FILE` names a copy.

It has one thing more, because a free TPU can be taken away at any moment. `BackupAndRestore` saves the
run after each epoch, and if you start the program again, `fit` resumes from there.
[Lesson 11](11_checkpoints.ipynb) says where to keep that folder.

```python
import math
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

devices = keras.distribution.list_devices()
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
keras.config.disable_flash_attention()  # On a TPU it makes attention without a mask causal.
if devices[0].startswith("tpu"):
    keras.config.set_dtype_policy("mixed_bfloat16")
print("Training on", devices)

url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
mnist = np.load(os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url))
x_train, x_test = (mnist[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
y_train, y_test = mnist["y_train"].astype("int32"), mnist["y_test"].astype("int32")

batch_size = 128 * len(devices)
steps = len(y_train) // batch_size
whole = steps * batch_size  # Training leaves out a short last batch,
rows = math.ceil(len(y_test) / batch_size) * batch_size  # and scoring pads it.
chosen = np.arange(rows) % len(y_test)
weights = np.where(np.arange(rows) < len(y_test), rows / len(y_test), 0).astype("float32")

hidden = keras.layers.Dense(256, "relu")
model = keras.Sequential([keras.Input((784,)), hidden, keras.layers.Dense(10, dtype="float32")])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
in_a_call = max(count for count in range(1, 65) if steps % count == 0)  # A divisor of the epoch.
optimizer = keras.optimizers.Adam(3e-3)
model.compile(optimizer, loss, weighted_metrics=["accuracy"], steps_per_execution=in_a_call)

resume = keras.callbacks.BackupAndRestore("backup")
model.fit(x_train[:whole], y_train[:whole], batch_size, epochs=5, callbacks=[resume], verbose=2)
model.save("digits.keras")  # It loads on any backend and device.

_, accuracy = model.evaluate(
    x_test[chosen], y_test[chosen], batch_size, sample_weight=weights, verbose=0
)
print(f"Test accuracy: {accuracy:.3f}")
```
"""

# %% [markdown]
"""
## Takeaways

- Choose the backend before importing Keras, and the distribution before building the model.
- `DataParallel` copies the weights and splits the batch, and the computation follows the data.
- Start at 128 examples for each replica, and keep every batch that size: drop the last for training, and
  pad it for scoring.
- On a TPU, set `steps_per_execution`, and the policy `mixed_bfloat16`.

Next: [14. Your own model and data](14_your_own_model.ipynb).

The JAX shortcut goes on with [15. A custom loop on JAX](15_jax_custom_loop.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    (test["loss"], test["accuracy"], len(mnist.y_test)),
    steps=net.optimizer.iterations.numpy(),
    steps_per_execution=net.steps_per_execution,
    examples_per_second=timer.examples_per_second,
    step_seconds=timer.seconds_per_step,
    estimated_step_seconds=estimate.estimated_step_seconds,
    estimated_for=estimate.tpu,
    history={name.replace("val_", "test_"): values for name, values in history.items()},
    bfloat16_same_answers=same_answers,
    weight_copies=copies,
    padding_gap=padding_gap,
    backend_gap=backend_gap,
)
