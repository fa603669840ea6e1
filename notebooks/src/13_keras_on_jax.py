# %% [markdown]
"""
# 13. Keras on JAX

The free TPUs of Colab and Kaggle come with JAX. So how do you train a Keras model there?

You will meet the chip, and see how JAX spreads a model's work over several of them. Then you will train a digit
classifier with `fit`, score it exactly, and save it for lesson 6. On a CPU that takes under a minute.

The cells that begin with `# Recipe` add up to a complete program, which you can take away at the end.

In Colab, choose Runtime > Change runtime type > a TPU. In Kaggle, choose the TPU accelerator in the
notebook's settings, and turn on Internet. **The outputs stored in this course come from a CPU.** The TPU code is real,
but its authors have never run it on a TPU. [Runtimes](../docs/runtimes.md) lists what was checked instead.

## Connect

Every lesson opens with the same two cells. The first holds the parameters that you can change. The second chooses JAX
before Keras is imported, so start in a fresh kernel. On Colab it also installs TensorFlow's CPU build, only to read the data.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model: Optional[str] = None  # None is the model on this page. Or name mlp or wide_cnn
epochs: int = 3  # Rounds of training, each of steps_per_epoch steps
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch. None is 128 a replica, or 256 in all on a CPU
learning_rate: float = 0.005  # Adam's rate at the start
steps_per_execution: Optional[int] = None  # The most steps in a call. None is 50, or 1 on a CPU
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("13_keras_on_jax", globals(), backend="jax")  # Before Keras is imported.
if settings.preset == "full":
    nbhelpers.check_tfds("mnist")  # Offline, a download would go on trying for minutes.

# %% [markdown]
"""
JAX finds the chips by itself, and lists each as a device. With no accelerator, set-up has split your CPU into eight
logical devices, by setting the variable `JAX_NUM_CPU_DEVICES`. They share one processor, so they add no speed. But your
code has to treat them just as it would treat chips, which lets you find its mistakes on a laptop.

One line is there only in case your own model has attention. Keras's source shows that on a TPU it gives attention a faster routine,
**flash attention**, which can make attention causal: it hides every later position from each earlier one.
Set-up has switched it off, and the next cell does the same for the program that you take away.
"""

# %% tags=["recipe", "connect"]
# Recipe: the devices.
import math
import time

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from keras import layers

devices = jax.devices(settings.device)[: replicas if settings.device == "cpu" else None]
folder = settings.draft  # The last cell puts its files in place, if every check has passed.

hardware = devices[0].platform
keras.config.disable_flash_attention()  # On a TPU it makes attention without a mask causal.
print(f"{len(devices)} device(s) of the kind {hardware}")

# %% [markdown]
"""
## The chip

A TPU is not a computer by itself. It sits in an ordinary one, the **host**, which runs your Python and reads your data.
The chip computes in one or two **cores**. Google's pages and profiles name its other parts by their initials.

![A host, which runs Python and tf.data, sends calls and batches to a TPU chip and gets losses back. The chip has its own memory, a core with matrix units and a vector unit, and links to other chips.](diagrams/chip.png)

| Name | Stands for | What it does |
| --- | --- | --- |
| **HBM** | High-bandwidth memory | It holds your model and the batch. A step that does not fit in it fails |
| **VMEM** | Vector memory | It is a core's own small, fast memory, through which the numbers pass from HBM |
| **MXU** | Matrix multiply unit | It multiplies matrices. We call it the **matrix unit** |
| **ICI** | Inter-chip interconnect | It links the chips directly, so that they can add up their gradients without the host |

A core owes its speed to its matrix units. Each is a grid of 128 x 128 multipliers that pass their
results straight to their neighbours, so a number is fetched once and used many times. This one is 3 x 3,
and is applying a dense layer to one example.

![The example (1, 2, 3) enters a 3 by 3 grid of weights from the left. Each cell multiplies its input by its weight and adds the sum from the cell above. The output (4, 9, 7) leaves at the bottom.](diagrams/matrix_unit.png)

[JAX's documentation](https://docs.jax.dev/en/latest/pallas/tpu/matmul.html) reports 180 trillion
operations a second from one v5e chip, on a very large product. A whole model gets less, and a small one
gets far less.

To keep the grid full, every move is worked out in advance. A compiler, **XLA**, turns a whole training step
into one program, for one set of array shapes. So the first step is slow, the others are fast, and every
new shape is slow again. JAX is a library like NumPy that sends all its work through XLA.

Chips come in generations. The free one is **v5e**, with one core and 16 GB. Its successor, v6e, has
32 GB and matrix units of 256 x 256, and older tutorials speak of v2 and v3. Chips are rented in
**slices**, which are groups that ICI joins, so `v5e-8` is a slice of eight. A large slice
spans several hosts, and is cut from an installation called a **pod**.

Colab lends you one chip, and Kaggle lends you eight. [From your laptop to a free TPU](../docs/free-tpu.md) has their
limits. Google Cloud rents out a host and its chips as a **TPU VM**.

## Where the numbers live

Each device has its own memory, so every JAX array has a place, which is called its **sharding**. You describe a place
in two parts.

- A **mesh** arranges the devices in a grid, and names the grid's axes. Ours is one row of eight,
  and we call that axis `"batch"`.
- A **`PartitionSpec`** goes through the array's axes, and names the mesh axis to split each one
  over. An axis that it does not name stays whole, so an empty spec puts a full copy everywhere.

The piece of an array that one device holds is a **shard**. Let us place a batch and a layer's weights, and multiply
them. One device would leave nothing to see, so this cell always uses eight logical CPU devices.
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
assert share.shape == (4, 10), f"Each device should hold 4 rows of the result, not {share.shape}."
print(f"The whole result is {outputs.shape}, and device 0 holds {share.shape}.")

# %% [markdown]
"""
We never said where the product should go. Each device had four examples and all the weights, so
it computed its own four rows and kept them. **The computation follows the data.**

That picture is **data parallelism**. Each device has a copy of the model, called a **replica**, and a share of every batch.
Training adds one thing to it. A replica's examples give it only a part of the gradient, so the replicas add their parts
together before they update their weights. That sum, delivered to every device, is called an **all-reduce**, and
XLA inserts it for you.

![Four replicas hold the gradients (1, 0), (2, 4), (0, 1) and (3, 2). After an all-reduce, every one of them holds the sum, (6, 7).](diagrams/all_reduce.png)

Every device holds the whole model. So more devices let you train on a larger batch, but not a larger model.

## The data and the model

MNIST is a set of handwritten digits. The `quick` preset uses a sample of it, and `full` gets all 70,000 from
TensorFlow Datasets.
"""

# %% tags=["loading"]
if settings.preset == "full":
    import tensorflow_datasets as tfds

    splits = tfds.load("mnist", split=["train", "test"], as_supervised=True, batch_size=-1)
    (x_train, y_train), (x_test, y_test) = tfds.as_numpy(splits)
    source = "mnist (TFDS)"
else:
    sample = nbhelpers.load_data("mnist")
    x_train, y_train, x_test, y_test = sample.x_train, sample.y_train, sample.x_test, sample.y_test
    source = sample.label
print(f"{source}: {len(x_train):,} training images, and {len(x_test):,} test images")

# %% [markdown]
"""
We scale the pixels, and hold out 1,024 training images as validation data, to watch during training. The test images
stay unseen until the end.

Nothing in the model knows about devices. We write functions that make it, so that each run can begin with a new one.
"""


# %% tags=["recipe", "data"]
# Recipe: the data.
def scale(images, labels):
    return images.reshape(-1, 28, 28, 1) / np.float32(255), labels.astype("int32")


train_examples = scale(x_train[1024:], y_train[1024:])
validation_examples = scale(x_train[:1024], y_train[:1024])
test_examples = scale(x_test, y_test)

brightest = train_examples[0].max()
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
## First mistake: building the model too soon

Keras places the weights and the batches for you, once you have set a **distribution**. `DataParallel` is the picture
above. But a variable gets its place when it is made. A Keras variable's `value` is a JAX array, so we can ask where it is.
"""

# %%
keras.distribution.set_distribution(None)  # In case this cell has run before.
too_soon = new_model()
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
in_time = new_model()

copies = {}
for when, built in (("before", too_soon), ("after", in_time)):
    copies[when] = len(built.weights[0].value.addressable_shards)
    print(f"Built {when} the distribution was set, its weights are on {copies[when]} device(s).")
assert copies["after"] == len(devices), "Set the distribution before you build the model."

# %% [markdown]
"""
The first model's `fit` would fail with `Received incompatible devices`. So set the distribution first. With Colab's single chip both counts would be 1, and the mistake would wait until you moved to Kaggle's eight.

## Second mistake: a short last batch

The batch that you give Keras is the **global batch**: the examples of one step, on all the replicas together. It must
divide among them. But data seldom ends with a whole batch. Here is what JAX says to 12 examples on eight devices.
"""

# %% tags=["nbval-ignore-output"]
try:
    jax.device_put(np.ones((12, 20), "float32"), by_rows)
except ValueError as error:
    print(f"{type(error).__name__}: {error}")
else:
    raise AssertionError("JAX should have refused to split 12 rows over 8 devices.")

# %% [markdown]
"""
Under `fit`, that error would come at the end of the first epoch. Even a short batch that does divide is a new shape,
and so has to be compiled. The cure is to give every batch the same size.

For training, we shuffle the row numbers, and leave out the few that fill no batch. Each pass leaves out different ones.
NumPy is enough for data that fits in memory. For data in files, `fit` also takes a pipeline of **tf.data**,
TensorFlow's library for that, which [lesson 7](07_input_pipeline.ipynb) explains.
"""


# %% tags=["recipe", "batches"]
# Recipe: whole batches.
def count_of(examples):
    _, labels = examples
    return len(labels)


def take(examples, rows):
    # tree.map applies a function to every array in nested tuples, lists and dicts.
    return jax.tree.map(lambda array: array[rows], examples)


def shuffled_rows(count, size, seed):
    assert size <= count, f"batch_size={size} is larger than the {count:,} training examples."
    random = np.random.default_rng(seed)
    while True:
        whole_batches = random.permutation(count)[: count // size * size]
        yield from whole_batches.reshape(-1, size)


# %% [markdown]
"""
A score must count every example once, so for validation and test data we cannot leave any out. We fill the last batch
with **padding** instead, and give each row a **sample weight**, by which Keras multiplies its loss.

The padding gets a weight of 0, and the real rows get a little more than 1. Suppose that 6 examples are padded to 8 rows.
Keras adds up the 6 losses and divides by 8, and a weight of 8 / 6 on each cancels that.
"""


# %% tags=["recipe", "padding"]
# Recipe: padded batches.
def padded(examples, size, net):
    real = count_of(examples)
    total = math.ceil(real / size) * size
    weights = np.where(np.arange(total) < real, total / real, 0).astype("float32")
    shape = net.output_shape[1:-1]  # Of one example's losses: () for a classifier.
    weights = np.repeat(weights, math.prod(shape)).reshape(total, *shape)
    return *take(examples, np.arange(total) % real), weights  # The padding is the first rows again.


# %% [markdown]
"""
Metrics heed those weights only if you pass them to `compile` as `weighted_metrics`. Plain `metrics` count the padding.

## Third mistake: a label out of range

Suppose that your ten classes are numbered from 1 to 10, where the model's outputs go from 0 to 9. A compiled
program does not stop to check its numbers. So what loss does the label 10 get?
"""

# %%
no_idea = np.zeros((1, 10), "float32")  # The same logit for every class.
for label in (9, 10):
    losses = keras.losses.sparse_categorical_crossentropy(
        np.array([label]), no_idea, from_logits=True
    )
    print(f"The label {label} has a loss of {abs(losses[0]):.2f}.")
assert losses[0] == 0, f"We expected no loss for a label out of range, and got {losses[0]}."

# %% [markdown]
"""
It matches none of the outputs, so it gets no loss at all. The model would never learn that class, and its training loss would look all the better for it. So
check the labels on the host, before you train.
"""


# %% tags=["recipe", "labels"]
# Recipe: check the labels.
def check_labels(net):
    assert isinstance(loss, keras.losses.Loss), "Make loss an object from keras.losses, not a name."
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        classes = net.output_shape[-1]
        for _, labels in (train_examples, validation_examples, test_examples):
            strays = np.setdiff1d(labels, [*range(classes), loss.get_config()["ignore_class"] or 0])
            assert not strays.size, (
                f"A label is {strays[0]}, but the model's classes go from 0 to {classes - 1}."
            )


# %% [markdown]
"""
## Switch on bfloat16

A matrix unit rounds its inputs to **bfloat16**, a 16-bit format with float32's range and only two or
three decimal digits. But each layer's output is still stored as float32, and moving those outputs through
HBM can be much of a step.

The dtype policy **`mixed_bfloat16`** stores them in bfloat16 too, at half the size. It is *mixed* because the weights stay
in float32, where a small update is not rounded away.

Set the policy before you build the model. Keep the last layer in float32, as ours is, for an accurate
loss. Most CPUs are slow at bfloat16, so this cell sets it only if you have a TPU.
"""

# %% tags=["recipe", "precision"]
# Recipe: the precision.
policy = "mixed_bfloat16" if hardware == "tpu" else "float32"
keras.config.set_dtype_policy(policy)

# %% [markdown]
"""
## Train

Two numbers are left to choose, and the first is the batch. **Start at 128 examples for each replica**, or 256 on v6e. Then double that
for as long as the step fits in memory and trains more examples a second.

There are two reasons. Loading weights into a matrix unit takes time, which a large batch shares out. And
HBM is laid out in **tiles** of 8 x 128 numbers, and XLA often lays the batch along the 128, so a smaller one can leave tiles part empty. The price
is fewer updates in an epoch, so on a CPU our small sample makes do with 256 examples in all.

The second number is **`steps_per_execution`**. A chip can finish a small step faster than Python can ask for the next, and
this option runs many steps in each call. Keras runs only whole calls, so we make it a divisor of the epoch. If your epoch is a prime number of steps, set a round `steps_per_epoch`. From Keras 3.16
those steps become one compiled loop. On older versions, such as the 3.13 that Colab had in 2026, the option saves little. That matters only if
your step takes a few milliseconds or less, and then [lesson 15](15_jax_custom_loop.ipynb)'s loop is the cure.

The cell makes its own model and batches. To try another `epochs`, `batch_size` or `learning_rate`, run the parameters
cell and then this one.
"""

# %% tags=["recipe", "training", "nbval-ignore-output"]
# Recipe: train.
history = test = None  # Until this run has finished.
usual_share = 256 // len(devices) if hardware == "cpu" else 128
size = batch_size or usual_share * len(devices)
assert size % len(devices) == 0, f"batch_size={size} does not divide over {len(devices)} replicas."
steps = steps_per_epoch or max(count_of(train_examples) // size, 1)
total_steps = epochs * steps
most = steps_per_execution or (1 if hardware == "cpu" else 50)  # A CPU convolves slowly in a loop.
steps_in_a_call = max(n for n in range(1, most + 1) if steps % n == 0)
used = {"batch_size": size, "steps_per_epoch": steps, "steps_per_execution": steps_in_a_call}
used |= {"learning_rate": float(learning_rate), "seed": seed}
print(used)

keras.utils.set_random_seed(seed)
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
net = new_model()
check_labels(net)
net.compile(
    new_optimizer(total_steps),
    loss,
    weighted_metrics=new_metrics(),
    steps_per_execution=steps_in_a_call,
)

began, seconds = [], []  # To time each epoch without its validation.
clock = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda epoch, logs: began.append(time.perf_counter()),
    on_test_begin=lambda logs: seconds.append(time.perf_counter() - began[-1]),
)
net.fit(
    (take(train_examples, rows) for rows in shuffled_rows(count_of(train_examples), size, seed)),
    epochs=epochs,
    steps_per_epoch=steps,  # The batches never end, so say where an epoch does.
    validation_data=padded(validation_examples, size, net),
    validation_batch_size=size,
    shuffle=False,  # The rows are shuffled already.
    callbacks=[keras.callbacks.TerminateOnNaN(), clock],
    verbose=2,
)
assert np.isfinite(net.history.history["loss"]).all(), (
    "The loss is not finite. Lower learning_rate."
)
history = net.history.history

# %% [markdown]
"""
The first epoch is the slowest, because it includes compiling. Its training loss is also far above its validation loss,
because it averages over an epoch that began with random weights.
"""

# %%
assert history, "Training did not finish. Run its cell again."
curves = {"training": history["loss"], "validation": history["val_loss"]}
by_epoch = {name: dict(enumerate(values, 1)) for name, values in curves.items()}
nbhelpers.plots.lines(by_epoch, "Loss during training", "epoch", "loss")

# %% [markdown]
"""
Does bfloat16 change the answers? You can find out before you have a chip. Give the trained weights to one model under
each policy, and ask both about some validation images. Rounding can only tip a near tie. A model that has hardly learned
is full of those, so we make no claim about one.
"""

# %%
inputs, _ = take(validation_examples, slice(200))
answers = []
for name in ("float32", "mixed_bfloat16"):
    keras.config.set_dtype_policy(name)
    copy = new_model()
    keras.config.set_dtype_policy(policy)  # The policy is global, so put it back.
    copy.set_weights(net.get_weights())
    answers.append(np.argmax(copy(inputs), axis=-1))

same_answers = np.mean(answers[0] == answers[1])
if history.get("val_accuracy", [0])[-1] > 0.9:
    assert same_answers >= 0.99, (
        f"The policies agree on only {same_answers:.1%}. Keep this model's delicate layers in float32."
    )
    print("The two policies agree on at least 99% of their answers.")
else:
    print(f"They agree on {same_answers:.1%}. With no accuracy above 0.9, we skip the check.")

# %% [markdown]
"""
## Score once, and save

When you have finished choosing by the validation data, score the test set. The saved file holds one copy of each
weight, and loads on any backend and device. It does keep its dtype policy, which lesson 6 resets for a server.

Two things keep a bad run from replacing a good model. If you set `min_accuracy`, a model whose validation accuracy is below it is
not saved. And the file goes first into a subfolder called `draft`. **The notebook's last cell puts it in place**, as
`outputs/13_keras_on_jax/model.keras`, unless a check has failed. So run that collapsed cell too. Then you can
give that path to [lesson 6](06_cpu_inference.ipynb) as its `model_file`.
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

x, y, weights = padded(test_examples, size, net)
test = net.evaluate(x, y, size, sample_weight=weights, verbose=0, return_dict=True)
net.save(folder / "model.keras")
rounded = {name: round(value, 4) for name, value in test.items()}
print(f"On {count_of(test_examples):,} test examples:", rounded)

# %% [markdown]
"""
## Check the run

A wrong score looks just like a right one, so we check two things that no error would reveal. The optimizer counts its own
steps, and that count must be the one that we asked for. And Keras on one CPU device, which needs no padding, must give
the saved model the same score. An accelerator's rounding blurs that comparison, so try your padding on a CPU first.
"""

# %% tags=["proof", "needs-training"]
taken = int(net.optimizer.iterations.numpy())
wanted = total_steps // (net.optimizer.gradient_accumulation_steps or 1)
assert taken == wanted, (
    f"Training took {taken} steps, and should have taken {wanted}. "
    "If you stop it early, change this check."
)

with keras.distribution.DataParallel(devices=jax.devices("cpu")[:1]).scope():
    from_file = new_model()
    from_file.load_weights(folder / "model.keras")
    from_file.compile(loss=loss, metrics=new_metrics())
    plain = from_file.evaluate(*test_examples, batch_size=100, verbose=0, return_dict=True)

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

# %% [markdown] tags=["take-away"]
"""
## Take it with you

The cells that begin with `# Recipe` are a complete program. It needs neither the course nor TensorFlow, so it is
written for Colab's and Kaggle's TPUs as they come.

1. Begin a new notebook or script with the lines below. They download MNIST, unless `MNIST_FILE` names a copy.
2. Add this lesson's parameters cell. Of its first six values, only `seed` is still used. Leave `model` as `None`.
3. Add the recipe's cells in order, and delete the two lines that mention `settings`.

```python
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"  # Before Keras is imported.

import jax
import keras
import numpy as np

devices, folder = jax.devices(), Path()

url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
mnist = np.load(os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url))
x_train, y_train, x_test, y_test = (mnist[name] for name in ("x_train", "y_train", "x_test", "y_test"))
```

The cell under "Check the run" works there too. Outside the course there is no draft, so saving replaces `model.keras` at once.

Then make it your own, here or there, by changing two cells.

- **The data cell** must define `train_examples`, `validation_examples` and `test_examples`. Each is a pair of NumPy
  arrays, the inputs and the labels. The inputs may also be a dict of arrays. In the course, also set `source` to a
  name for your data.
- **The model cell** must define `new_model`, `new_optimizer`, `new_metrics` and `loss`. Make every layer inside `new_model`, a
  pretrained base too, so that each run gets new ones. The model must begin with `keras.Input`, and have one output of a fixed shape.
  Write it with Keras's layers and `keras.ops`, because JAX cannot run `tf.*` operations.

A free TPU can be taken away at any moment. [Lesson 11](11_checkpoints.ipynb) shows how a long run survives that.

## Takeaways

- Choose the backend before you import Keras, and set the distribution before you build the model.
- `DataParallel` copies the weights and splits the batch, and the computation follows the data.
- Start at 128 examples for each replica, and keep every batch that size. Leave out the remainder for training, and
  pad it for scoring.
- Check your labels yourself, because JAX will not.
- On a TPU, set the policy `mixed_bfloat16`. From Keras 3.16, set `steps_per_execution` too.

Next: [14. Your own model and data](14_your_own_model.ipynb).

The JAX shortcut goes on with [15. A custom loop on JAX](15_jax_custom_loop.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test, "The model that was trained last has not been scored. Run that cell first."
step_seconds = np.mean(seconds[1:]) / steps if len(seconds) > 1 else None
results = nbhelpers.save_results(
    settings,
    **used,
    model=net.name,
    replicas=len(devices),
    data=source,
    train_examples=count_of(train_examples),
    epochs=len(history["loss"]),
    optimizer=type(net.optimizer).__name__,
    steps=net.optimizer.iterations.numpy(),
    history=history,
    validation_loss=history["val_loss"][-1],
    validation_accuracy=history.get("val_accuracy", [None])[-1],
    test_loss=test["loss"],
    test_accuracy=test.get("accuracy"),
    test_examples=count_of(test_examples),
    examples_per_second=step_seconds and size / step_seconds,
    step_seconds=step_seconds,
    estimated_step_seconds=None,
    estimated_for=None,
    bfloat16_same_answers=same_answers,
    weight_copies=copies["after"],
)
