# %% [markdown]
"""
# 13. Keras on JAX

Colab's and Kaggle's TPUs come with JAX. How do you train a Keras model on them, and where do its
numbers go when you do?

You will find the devices, see how one array can live on eight of them, train a digit classifier
with `fit`, score it exactly, and load it under TensorFlow. This lesson assumes Keras and nothing
else; [lesson 1](01_connect.ipynb) and [lesson 3](03_keras_fit.ipynb) cover the same ground on
TensorFlow. The `quick` preset takes under a minute on a CPU.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.

## The chip, the compiler and the backend

A **TPU** is a chip built to multiply large matrices. It sits in an ordinary computer, the
**host**, which runs your Python and reads your data.

![A host, which runs Python and tf.data, sends calls and batches to a TPU chip and gets losses back. The chip has its own memory, a core with matrix units and a vector unit, and links to other chips.](diagrams/chip.png)

The chip does not take instructions one at a
time. A compiler, **XLA**, first turns a whole training step into one program, for one set of array
shapes. So the first step is slow, the others are fast, and every new shape is slow again.

**JAX** is a library like NumPy that sends its work through XLA. Keras can use it as its
**backend**, the library that does the arithmetic, with no change to your layers. A process has
one backend, chosen before Keras is imported, so start this lesson in a fresh kernel. In your own
code, that is one line at the very top: `os.environ["KERAS_BACKEND"] = "jax"`.

Here the set-up cell does it, after the cell of parameters that you can change. On Colab it also
installs TensorFlow's CPU build, only to read the data.

Set-up also calls `keras.config.disable_flash_attention()`, and so should your own code, before it
builds a model. **Flash attention** is a special kernel that Keras gives to `MultiHeadAttention` on a
TPU. In Keras 3.13 to 3.16 it can treat a missing mask as a causal one, so that each position silently
stops seeing the later ones, and on several chips it can crash.
"""

# %% tags=["parameters"]
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # JAX only drives the chips of the machine that it runs on
replicas = 8  # Logical CPU devices, used when there is no accelerator
preset = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed = 0  # The same seed repeats a CPU run
output_dir = "outputs"  # Results go in a subfolder named after the lesson
model = None  # small_cnn, mlp or wide_cnn; None takes the preset's
epochs = None  # None takes the model's recipe, here and below
steps_per_epoch = None  # Optimizer updates in an epoch
batch_size = None  # The global batch, shared among the replicas
learning_rate = None  # The optimizer's step size
steps_per_execution = None  # Steps in one call to the device

# %% tags=["setup"]
import nbhelpers

settings = nbhelpers.start("13_keras_on_jax", globals())  # Before Keras is imported.

# %%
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

JAX finds the chips in its host by itself, and lists each as a **device**. Colab's free TPU has
one, and Kaggle's has eight.

With no accelerator, JAX can present one CPU as several **logical devices**, if the variable
`JAX_NUM_CPU_DEVICES` is set before it starts. They share one processor, so they add no speed, but
your code has to treat them just as it would treat chips. Set-up has done this for you. If you do
it yourself, also set `PJRT_NPROC`, the number of threads, to twice the number of devices, or
training can hang.
"""

# %%
devices = jax.devices(settings.device)
if settings.device == "cpu":
    devices = devices[:replicas]

hardware = "logical CPU devices, not a TPU" if settings.device == "cpu" else devices[0].device_kind
print(f"{len(devices)} device(s): {hardware}.")

# %% [markdown]
"""
## Where an array lives

Each device has its own memory, so every JAX array has a place, called its **sharding**. You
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

Keras's name for the arrangement is `DataParallel`. It copies every variable to each device, and
splits every batch by rows. Each copy of the model is called a **replica**. A variable gets its
place when it is made, so set the distribution **before** you build the model.
"""

# %%
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))

# %% [markdown]
"""
## The data

MNIST is a set of handwritten digits. `quick` uses a sample of it, and `full` all 70,000. The
**plan** fills each parameter left at `None` with a value that suits the model. Its batch is the
**global batch**: the examples in one step, on all the devices together.
"""

# %%
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, len(devices))
print(mnist, f"{plan.model}: {plan.epochs} epochs of {plan.steps_per_epoch} steps", sep="\n")
print(f"A batch of {plan.batch_size} is {plan.per_replica_batch_size} for each device.")

# %% [markdown]
"""
`fit` takes NumPy arrays, but data that has to be read from files or augmented needs a pipeline,
and tf.data serves on any backend. It runs on the host, and prepares the next batch while the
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
## A last batch that does not divide

A test score must count every example once, so there we cannot drop the last, short batch. Nor can
we keep it as it is, because **every batch must divide by the number of devices**. Here is what
`evaluate` would run into with three examples left over. We show it on a bare array, because a
Keras call that fails in this way can leave the model without its weights.
"""

# %%
for rows in (16, 3):
    try:
        shards = jax.device_put(np.zeros(rows), by_rows).addressable_shards
        print(f"{rows} rows over 8 devices: {len(shards[0].data)} each")
    except ValueError:
        print(f"{rows} rows over 8 devices: ValueError, not divisible")

# %% [markdown]
"""
The cure is to fill the last batch with **padding**: rows that have a sample weight of zero. Keras
divides a weighted loss by the number of rows, padding included, so the real rows get a weight a
little above 1 to make up for it.
"""


# %%
def padded_batches(images, labels):
    examples = len(labels)
    total = int(np.ceil(examples / plan.batch_size)) * plan.batch_size
    rows = np.arange(total) % examples  # The padding repeats the first examples.
    row_weights = np.where(np.arange(total) < examples, total / examples, 0).astype("float32")
    columns = images[rows].astype("float32") / 255, labels[rows], row_weights
    return tf.data.Dataset.from_tensor_slices(columns).batch(plan.batch_size, drop_remainder=True)


test_batches = padded_batches(mnist.x_test, mnist.y_test)
print(f"{len(mnist.y_test):,} test examples fill {len(test_batches)} batches of {plan.batch_size}.")

# %% [markdown]
"""
## The model, and `fit`

Nothing in the model knows about devices. This is the `quick` preset's; the `model` parameter can
name one of the course's others.

One option of `compile` matters on a TPU. The chip can finish a small step faster than Python can
ask for the next, and `steps_per_execution` asks for many at a time. From Keras 3.16 they become
one compiled loop; on older versions, Colab's among them, it saves little, and
[lesson 15](15_jax_custom_loop.ipynb) shows how to write that loop yourself. On a CPU we leave it
at 1, because there XLA's convolutions are several times slower inside a loop.
"""


# %% tags=["nbval-ignore-output"]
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
            layers.Dense(10),  # Logits: a score for each digit, before any softmax.
        ]
    )


keras.utils.set_random_seed(seed)
net = small_cnn() if plan.model == "small_cnn" else nbhelpers.build_model(plan.model)
left_to_us = steps_per_execution is None
net.compile(
    optimizer=plan.new_optimizer(),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=["accuracy"],  # Plain `metrics` would count the padding.
    steps_per_execution=1 if left_to_us and settings.device == "cpu" else plan.steps_per_execution,
)

timer = nbhelpers.EpochTimer(plan.batch_size)
history = net.fit(
    train_batches,
    epochs=plan.epochs,
    steps_per_epoch=plan.steps_per_epoch,  # The dataset never ends, so say where an epoch does.
    validation_data=test_batches,
    shuffle=False,  # The dataset shuffles itself.
    callbacks=[timer],
    verbose=2,
).history

# %% [markdown]
"""
Training accuracy trails validation accuracy, because it is an average over an epoch, while
validation uses the better weights at the epoch's end.

Now ask the real model where its numbers are. A Keras variable's `value` is a JAX array, so we can draw it as before, beside a batch as `fit` places it.
"""

# %%
curves = {
    "training (running mean)": dict(enumerate(history["accuracy"], 1)),
    "validation": dict(enumerate(history["val_accuracy"], 1)),
}
nbhelpers.plots.lines(curves, "Accuracy during training, on JAX", "epoch", "fraction correct")

images, _ = next(train_batches.as_numpy_iterator())
layout = keras.distribution.distribution().get_data_layout(images.shape)
kernel = net.layers[-1].kernel.value
arrays = {
    "a batch": keras.distribution.distribute_tensor(images, layout),
    "the last kernel": kernel,
}
nbhelpers.plots.shards(arrays, "Where DataParallel put them")

copies = len(kernel.addressable_shards)
print(f"The kernel lives on {copies} device(s).")

# %% [markdown]
"""
Every device holds the whole model. So more devices let you train on a larger batch, but not a
larger model.

## Is the padded score exact?

Take an awkward 1,003 test images, and compare Keras's padded score with one that NumPy works out
from exactly those 1,003 predictions.
"""

# %%
x, y = mnist.x_test[:1003], mnist.y_test[:1003]
awkward = padded_batches(x, y)

padded = net.evaluate(awkward, verbose=0, return_dict=True)
logits = net.predict(awkward, verbose=0)[: len(y)]  # Cut the padding off again.
exact = nbhelpers.score(logits, y)

padding_gap = max(abs(padded["loss"] - exact.loss), abs(padded["accuracy"] - exact.accuracy))
print("The padded loss and accuracy are exact to 1e-4:", padding_gap < 1e-4)

# %% [markdown]
"""
## Back to TensorFlow

A saved model belongs to no backend and no device. We load ours in a new process that runs Keras
on TensorFlow, on the CPU, and predict the same images.
"""

# %%
net.save(settings.folder / "digits.keras")
np.save(settings.folder / "images.npy", x.astype("float32") / 255)
script = """
import keras, numpy as np

net = keras.saving.load_model("digits.keras", compile=False)
np.save("logits.npy", net(np.load("images.npy")))
print(keras.backend.backend(), end="")
"""
child = nbhelpers.start_processes(script, settings.folder, backend="tensorflow")
child.wait()

backend_gap = np.abs(np.load(settings.folder / "logits.npy") - logits).max()
tolerance = 1e-4 if settings.device == "cpu" else 0.25  # Accelerators multiply less precisely.
print(f"The logits under {child.output()} agree to {tolerance}:", backend_gap < tolerance)

# %% tags=["nbval-ignore-output"]
test = net.evaluate(test_batches, verbose=0, return_dict=True)
print(f"Test loss {test['loss']:.4f}, accuracy {test['accuracy']:.4f}")

# %% [markdown]
"""
If you bring a model from TensorFlow, this is what comes with it.

| Works on both backends | Belongs to TensorFlow | On JAX instead |
| --- | --- | --- |
| Layers, `compile`, `fit` and callbacks | `tf.*` ops inside a model | `keras.ops` |
| tf.data for input | `TPUStrategy` and its resolver | `DataParallel` |
| `.keras` and `.weights.h5` files | `GradientTape` and `strategy.run` | `jax.grad` and `jax.jit` |

## Exercise

Return `array` as a JAX array whose rows are split evenly over `devices`, which is a list. You
will need a mesh of your own: `Mesh(devices, "name")` makes one. The check uses logical CPU
devices.
"""


# %% tags=["exercise"]
def split_rows(array, devices):
    return None  # Your answer goes here.


nbhelpers.exercises.check(split_rows)

# %% [markdown]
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

```python
import math
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

devices = keras.distribution.list_devices()
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
keras.config.disable_flash_attention()  # On a TPU it makes attention without a mask causal.
print("Training on", devices)

url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
mnist = np.load(os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url))
x_train, x_test = (mnist[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
y_train, y_test = mnist["y_train"].astype("int32"), mnist["y_test"].astype("int32")

batch_size = 128 * len(devices)
whole = len(y_train) // batch_size * batch_size  # Training leaves out a short last batch,
rows = math.ceil(len(y_test) / batch_size) * batch_size  # and scoring pads it.
chosen = np.arange(rows) % len(y_test)
weights = np.where(np.arange(rows) < len(y_test), rows / len(y_test), 0).astype("float32")

hidden = keras.layers.Dense(256, "relu")
model = keras.Sequential([keras.Input((784,)), hidden, keras.layers.Dense(10)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(3e-3), loss, weighted_metrics=["accuracy"])
model.fit(x_train[:whole], y_train[:whole], batch_size, epochs=5, verbose=2)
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
- Keep every batch one size that divides by the devices: drop the last for training, and pad it
  for scoring.

Next: [15. A custom loop on JAX](15_jax_custom_loop.ipynb) opens up what `fit` did. Or go straight
to [14. Your own model and data](14_your_own_model.ipynb). It and lessons 6 to 11 run on JAX
too, and there `settings.connect()` sets the distribution as we did here.
"""

# %% tags=["bookkeeping"]
# Bookkeeping: this run's figures go to results.json.
results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    (test["loss"], test["accuracy"], len(mnist.y_test)),
    steps=net.optimizer.iterations.numpy(),
    steps_per_execution=net.steps_per_execution,
    examples_per_second=timer.examples_per_second,
    history={name.replace("val_", "test_"): values for name, values in history.items()},
    weight_copies=copies,
    padding_gap=padding_gap,
    backend_gap=backend_gap,
)
