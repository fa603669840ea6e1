# %% [markdown]
"""
# 15. A custom loop on JAX

Some training does not fit into `fit`. And with Colab's Keras, `fit` returns to Python after every step, and a chip
has to wait for each new call. A loop of your own cures both.

You will write a training step in plain JAX around a Keras model, and prove that eight devices take the same step as
one. Then you will put many steps into one call, train with that loop, and save the model for lesson 6. On a CPU that takes under a minute.

The cells that begin with `# Recipe` add up to a complete program, which you can take away at the end.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model: Optional[str] = None  # None is the model on this page. Or name small_cnn or wide_cnn
epochs: int = 10  # Rounds of training, each of steps_per_epoch steps
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch. None is 128 a replica, or 256 in all on a CPU
learning_rate: float = 0.003  # Adam's rate at the start
steps_per_execution: int = 32  # The most steps in one call. For convolutions on a CPU, use 1
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start(
    "15_jax_custom_loop", globals(), backend="jax"
)  # Before Keras is imported.
if settings.preset == "full":
    nbhelpers.check_tfds("mnist")  # Offline, a download would go on trying for minutes.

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
## The data and the model

The data, its whole batches and the check of its labels are the same as in [lesson 13](13_keras_on_jax.ipynb). The model
is a stack of dense layers, because a CPU is slow at convolutions inside a compiled loop. A TPU should not be.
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


# %% tags=["recipe", "model"]
# Recipe: the model.
def mlp():
    hidden = [layers.Dense(units, activation="relu") for units in (512, 256, 128, 64)]
    logits = layers.Dense(10, dtype="float32")  # A score for each digit, with no softmax.
    return keras.Sequential(
        [keras.Input((28, 28, 1)), layers.Flatten(), *hidden, logits], name="mlp"
    )


def new_model():
    return nbhelpers.build_model(model) if model else mlp()


def new_optimizer(total_steps):
    # The rate falls to 0 along a cosine, which lets the last steps settle.
    rate = keras.optimizers.schedules.CosineDecay(float(learning_rate), total_steps)
    return keras.optimizers.Adam(rate)


def new_metrics():
    return [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]


loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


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
## The state is just arrays

JAX compiles **pure** functions. Everything that such a function reads must be an argument, and everything
that it changes must be a result. A Keras model keeps its weights inside itself, so we take them out.

The **state** is three lists of arrays. They hold the weights that are trained, those that are not
(such as batch normalisation's averages), and the optimizer's own variables.
"""


# %% tags=["recipe", "state"]
# Recipe: the state.
def variables_of(net, optimizer):
    return net.trainable_variables, net.non_trainable_variables, optimizer.variables


def state_of(net, optimizer):
    if not optimizer.built:
        optimizer.build(net.trainable_variables)  # Makes its variables, so that we can list them.
    return jax.tree.map(lambda variable: variable.numpy(), variables_of(net, optimizer))


def write_back(net, optimizer, state):
    on_the_host = jax.device_get(state)
    jax.tree.map(
        lambda variable, new: variable.assign(new), variables_of(net, optimizer), on_the_host
    )


# %% [markdown]
"""
## A stateless step

Keras has a pure twin of each method that we need. `stateless_call` runs the model on the weights
that you pass, and `stateless_apply` returns the updated weights instead of assigning them. Ask for
`return_losses`, or the penalties of any regularisers in the model are left out in silence.

`jax.value_and_grad` turns a function into one that also returns its gradient with respect to the
first argument. With `has_aux`, the function can return something extra beside the loss. Notice
that the step never mentions a device.
"""


# %% tags=["recipe", "step"]
# Recipe: the step.
def make_step(net, optimizer, loss):
    def loss_of(trainable, non_trainable, inputs, labels):
        outputs, non_trainable, penalties = net.stateless_call(
            trainable, non_trainable, inputs, training=True, return_losses=True
        )
        return loss(labels, outputs) + sum(penalties), non_trainable

    def train_step(state, batch):
        trainable, non_trainable, optimizer_state = state
        with_gradients = jax.value_and_grad(loss_of, has_aux=True)
        (value, non_trainable), gradients = with_gradients(trainable, non_trainable, *batch)
        trainable, optimizer_state = optimizer.stateless_apply(
            optimizer_state, gradients, trainable
        )
        return (trainable, non_trainable, optimizer_state), value

    return train_step


# %% [markdown]
"""
## The devices come in through the arguments

We set no Keras distribution this time, and place everything ourselves. Data parallelism needs lesson 13's two
shardings. The state is copied to every device, and a batch is split by rows.
"""


# %% tags=["recipe", "placing"]
# Recipe: placing arrays.
def place(arrays, devices, *axes):
    """`axes` are those of the PartitionSpec. With none, every device gets a whole copy."""
    return jax.device_put(arrays, NamedSharding(Mesh(devices, "batch"), PartitionSpec(*axes)))


# %% [markdown]
"""
Let us take one step. So that there is something to see beside a single chip, our trials use eight logical CPU
devices. They also use plain SGD, because Adam rescales the gradient, and so would hide a mistake in its size.

`jax.jit` runs our Python once to **trace** it, which records its operations. XLA then compiles them for
those shapes and shardings.
"""

# %% tags=["trial"]
keras.utils.set_random_seed(seed)
cpus = jax.devices("cpu")[:8]
trial, sgd = new_model(), keras.optimizers.SGD(0.1)
first_state = state_of(trial, sgd)
one_batch = take(validation_examples, np.arange(64) % count_of(validation_examples))

trial_step = jax.jit(make_step(trial, sgd, loss))
arguments = place(first_state, cpus), place(one_batch, cpus, "batch")
(stepped, _, _), _ = trial_step(*arguments)

arrays = {"inputs": jax.tree.leaves(arguments[1])[0], "the last kernel": stepped[-2]}
nbhelpers.plots.shards(arrays, "A step's batch, and the weights that it returns")

copies = np.array([shard.data for shard in stepped[-2].addressable_shards])
copy_gap = np.abs(copies - copies[0]).max()
assert copy_gap == 0, f"The devices' copies of the kernel have drifted {copy_gap:.1e} apart."
print(f"The {len(copies)} copies of the new kernel are identical.")

# %% [markdown]
"""
Each device saw different images, and yet they all ended with the same new kernel.

## Why the loss is not divided

Much TPU code divides its loss by the number of devices, and you may wonder why ours does not. In
TensorFlow, for instance, the step is written for one replica, which sees only its share of the batch. The replicas'
gradients are added up, so without the division they would come out too large.

Here the step is written for the **whole batch**. Inside it, `outputs` has all 64 rows, however many
devices hold them, so the loss's plain mean is correct. It is the compiler that cuts the work up,
and it adds an all-reduce wherever a sum crosses devices. `lower` and `compile` give us the compiled program
without running it, so we can look.
"""

# %%
all_reduces = {}
for count in (1, 8):
    placed = place(first_state, cpus[:count]), place(one_batch, cpus[:count], "batch")
    all_reduces[count] = "all-reduce" in trial_step.lower(*placed).compile().as_text()
    print(
        f"On {count} device(s), the program has {'an' if all_reduces[count] else 'no'} all-reduce."
    )
assert all_reduces == {1: False, 8: True}, "Only eight devices need one. Is the batch split?"

# %% [markdown]
"""
So do not copy that habit. Dividing by the number of devices here would make the gradients that many times too *small*.

## Proof: eight devices equal one

We take a step from the same weights on the same batch, on one device and on eight. To be sure
that the comparison can fail, we also take it as if the all-reduce were missing, on one device's share
of the batch alone.
"""


# %% tags=["replica-proof"]
def as_vector(weights):
    return np.concatenate([np.ravel(weight) for weight in weights])


def after_one_step(batch, devices):
    state, _ = trial_step(place(first_state, devices), place(batch, devices, "batch"))
    return as_vector(state[0])


on_one = after_one_step(one_batch, cpus[:1])
replica_gap = np.abs(after_one_step(one_batch, cpus) - on_one).max()
share_gap = np.abs(after_one_step(take(one_batch, slice(8)), cpus[:1]) - on_one).max()

allowed = 1e-5 * max(np.abs(on_one).max(), 1)
assert replica_gap < allowed, f"On eight devices, a weight is off by {replica_gap:.1e}."
assert share_gap > 10 * allowed, f"One share is only {share_gap:.1e} away, so the test is too weak."
print("Eight devices take the same step as one, to 1e-5. One share alone does not.")

# %% [markdown]
"""
They agree only closely, because the numbers are added in another order. That gap grows over many steps. So
compare weights after a step or two, and accuracy after many.

## The easy mistake: the model has not changed

We have taken several steps with `trial`. But a pure function changes nothing, so the new weights are only in the state
that it returned. If you saved the model now, you would save an untrained one, and get no error.
"""

# %% tags=["writing-back"]
write_back(trial, sgd, first_state)  # In case this cell has run before.
new_state, _ = trial_step(*arguments)
moved = {"stepping": np.abs(as_vector(trial.trainable_variables) - as_vector(first_state[0])).max()}
write_back(trial, sgd, new_state)
moved["writing back"] = np.abs(
    as_vector(trial.trainable_variables) - as_vector(first_state[0])
).max()

for action, distance in moved.items():
    print(f"After {action}, the model's own weights have {'moved' if distance else 'not moved'}.")
assert moved["stepping"] == 0 < moved["writing back"], f"Only the second should move them: {moved}."

# %% [markdown]
"""
So call `write_back` before you evaluate, predict or save.

## Many steps in one call

Every call from Python has a fixed cost, and a TPU can finish a small step in less time than that.

![Two timelines. With one step in a call, the device is idle while the host prepares each call. With four steps in a call it waits once, and then runs them back to back.](diagrams/timeline.png)

The cure is to put the loop inside the compiled program. A Python `for` under `jit` would paste in
a copy of the step for every pass, and be slow to compile. **`lax.scan`** compiles the
step once. It takes a **stack** of batches, which has one more axis in front. It passes the state from
each step to the next, and collects the losses. The rows of a stack are its second axis, so its sharding is `(None, "batch")`.

`donate_argnums=0` lets a call write the new state over the old one, so that the device need not
hold both. The old state is gone afterwards, so each call's result must replace it.
"""


# %% tags=["recipe", "loop"]
# Recipe: the loop.
def make_loop(train_step):
    def many_steps(state, stack):
        return jax.lax.scan(train_step, state, stack)

    return jax.jit(many_steps, donate_argnums=0)


# %% [markdown]
"""
What does that buy? A CPU is so slow at a real model's arithmetic that the cost of a call would be lost in it. So
we use a very light step: one dense layer, on eight rows of random numbers, on one device.

Before timing anything, check that it is the same computation. Five steps in one call must give the weights that five calls
of one step give.
"""

# %% tags=["light"]
light, light_sgd = keras.Sequential([keras.Input((784,)), layers.Dense(10)]), keras.optimizers.SGD()
light_state = state_of(light, light_sgd)
light_step = make_step(light, light_sgd, keras.losses.MeanSquaredError())
light_loop = make_loop(light_step)
noise = np.random.default_rng(seed).normal(size=(200, 8, 784)).astype("float32")  # 200 batches.


def light_run(loop, lengths):
    state, done = place(light_state, devices[:1]), 0
    for length in lengths:
        stack = take((noise, noise[..., :10]), slice(done, done + length))
        state, _ = loop(state, place(stack, devices[:1], None, "batch"))
        done += length
    return as_vector(state[0])  # Reading the weights waits for the device.


loop_gap = np.abs(light_run(light_loop, [5]) - light_run(light_loop, [1] * 5)).max()
assert loop_gap < 1e-5, f"A weight differs by {loop_gap:.1e}. Does the loop take every batch once?"
print("Every weight agrees to 1e-5.")

# %% [markdown]
"""
Now we time 200 steps, with more and more of them in each call. JAX only *queues* a call and returns, so a clock that stops then has timed
nothing. That is why `light_run` reads its result. The runs take turns and keep their best times, so that neither the first
round's compiling nor another program decides the race.
"""

# %%
microseconds = dict.fromkeys((1, 5, 50), math.inf)
for _ in range(5):
    for length in microseconds:
        began = time.perf_counter()
        light_run(light_loop, [length] * (200 // length))
        microseconds[length] = min(microseconds[length], 1e6 * (time.perf_counter() - began) / 200)

cost = {f"{length} a call": value for length, value in microseconds.items()}
nbhelpers.plots.bars(
    cost, f"A light step on this {hardware.upper()}, by the steps in a call", "microseconds a step"
)

# %% [markdown]
"""
The arithmetic is the same in every bar, so the difference is all in calling the program and sending it the batch.
The price is that nothing in Python can happen during a call. Logging, saving and the news of
a NaN all wait until it ends.

## Count what gets compiled

A compiled program is tied to the shapes of its arguments, and a stack's length is part of its
shape. Python code in a step runs only while it is traced, and each trace is compiled. So a counter there
shows what a loop of uneven calls would cost.
"""


# %%
def compiles_for(lengths):
    traced = []

    @jax.jit
    def counted_loop(state, stack):
        traced.append(stack[0].shape)
        return jax.lax.scan(light_step, state, stack)

    light_run(counted_loop, lengths)
    return len(traced)


compiles = {}
for lengths in ((10, 10, 10, 10), (10, 10, 7, 3)):
    compiles[str(lengths)] = compiles_for(lengths)
    print(f"Calls of {lengths} steps: {compiles[str(lengths)]} compile(s)")
    assert compiles[str(lengths)] == len(set(lengths)), "Each length should be compiled once."

# %% [markdown]
"""
For a large model, each of those can take minutes. A new batch size or dtype also compiles again,
and so does making the function anew, so call `jax.jit` outside your loop. To see every compile in your own code,
call `jax.config.update("jax_log_compiles", True)`. JAX can also keep compiled programs on
disk for the next run, as [lesson 19](19_why_is_it_slow.ipynb) shows.

## Train

Now we train the real model, on this run's own devices. Three things in the cell are worth a look.

- **The last call of an epoch may be shorter.** That costs a second compile, and no more, since every epoch ends alike.
- **The next stack is sent before the last losses are read.** Reading waits for the device, so in this order the host
  prepares one call while the device runs another. A stack takes room on the chip, so lower `steps_per_execution` for large examples.
- **Keras validates.** After each epoch we write the state back, and call `evaluate`. With no distribution set, that uses one
  device, which takes a short last batch without padding.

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
steps_in_a_call = min(steps_per_execution, steps)
used = {"batch_size": size, "steps_per_epoch": steps, "steps_per_execution": steps_in_a_call}
used |= {"learning_rate": float(learning_rate), "seed": seed}
print(used)

keras.utils.set_random_seed(seed)
keras.config.set_dtype_policy("mixed_bfloat16" if hardware == "tpu" else "float32")
net, optimizer = new_model(), new_optimizer(total_steps)
keras.config.set_dtype_policy("float32")  # The policy is global, so put it back.
check_labels(net)
net.compile(optimizer, loss, metrics=new_metrics())  # For evaluate.
state = place(state_of(net, optimizer), devices)
many_steps = make_loop(make_step(net, optimizer, loss))
order = shuffled_rows(count_of(train_examples), size, seed)


def read(losses):
    assert np.isfinite(np.asarray(losses)).all(), "The loss is not finite. Lower learning_rate."
    return np.asarray(losses).tolist()


curve, seconds, reports = [], [], []
for epoch in range(1, epochs + 1):
    began, unread = time.perf_counter(), []
    for done in range(0, steps, steps_in_a_call):
        rows = np.stack([next(order) for _ in range(min(steps_in_a_call, steps - done))])
        stack = place(take(train_examples, rows), devices, None, "batch")
        curve += read(unread)
        state, unread = many_steps(state, stack)
    curve += read(unread)
    seconds.append(time.perf_counter() - began)

    write_back(net, optimizer, state)
    scores = net.evaluate(*validation_examples, size // len(devices), verbose=0, return_dict=True)
    report = {"loss": np.mean(curve[-steps:])} | {f"val_{name}": scores[name] for name in scores}
    reports.append(report)
    print(f"Epoch {epoch}:", ", ".join(f"{name} {value:.4f}" for name, value in report.items()))

optimizer.finalize_variable_values(net.trainable_variables)  # For use_ema, as fit does.
history = {name: [report[name] for report in reports] for name in reports[0]}

# %% [markdown]
"""
`scan` returned the loss of every step, so we can chart them all, although Python ran only between calls. On the
small sample the validation loss soon stops falling, as the model begins to learn its training images by heart.
"""

# %%
assert history, "Training did not finish. Run its cell again."
validation_curve = {steps * n: value for n, value in enumerate(history["val_loss"], 1)}
curves = {"training": dict(enumerate(curve, 1)), "validation": validation_curve}
nbhelpers.plots.lines(curves, "Loss during training", "step", "loss", log="y")

# %% [markdown]
"""
## Score once, and save

The state was written back after the last epoch, so `net` is the trained model. As in lesson 13, its file is a draft until the
notebook's last cell puts it in place. You can then give `outputs/15_jax_custom_loop/model.keras` to
[lesson 6](06_cpu_inference.ipynb) as its `model_file`.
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

test = net.evaluate(*test_examples, size // len(devices), verbose=0, return_dict=True)
net.save(folder / "model.keras")
rounded = {name: round(value, 4) for name, value in test.items()}
print(f"On {count_of(test_examples):,} test examples:", rounded)

# %% [markdown]
"""
## Check the run

Calls of unequal length make it easy to lose a step, and a missing `write_back` would lose them all. So we make lesson 13's two
checks: the optimizer's own count of steps, and the score that Keras gives the saved model on the CPU.
"""

# %% tags=["proof", "needs-training"]
taken = int(optimizer.iterations.numpy())
wanted = total_steps // (optimizer.gradient_accumulation_steps or 1)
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

A compiled Keras model has a step of its own, `train_step(state, batch)`. It returns its results the other way round from
ours, with the logs first. Here `step(state, batch)` does the same, and returns `(loss, state)`. Run it over every
batch in `stack`, as one loop that `jit` would not have to unroll, and return the final state and all the losses.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def fused(step, state, stack):
    return None  # Your answer goes here.


nbhelpers.exercises.check(fused)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def fused(step, state, stack):
    def swapped(state, batch):
        loss, state = step(state, batch)
        return state, loss  # scan carries the first result on, and collects the second.

    return jax.lax.scan(swapped, state, stack)


nbhelpers.exercises.check(fused)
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

For a step of another kind, change `make_step`. It may do anything, as long as it takes a state and a batch, and returns a new
state of the same shapes and a loss.

## Takeaways

- Write the step for the whole batch, with a plain mean. The shardings of its arguments spread it
  over the devices, and the compiler adds the all-reduce.
- Put many steps in a call with `lax.scan`, and count your compiles.
- The state lives outside the model until you write it back.

Next: [16. A model too large for one chip](16_sharded_transformer.ipynb).

The JAX shortcut goes on with [6. Predict on a CPU](06_cpu_inference.ipynb), with `backend` set to `"jax"`.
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
    optimizer=type(optimizer).__name__,
    steps=optimizer.iterations.numpy(),
    history=history,
    validation_loss=history["val_loss"][-1],
    validation_accuracy=history.get("val_accuracy", [None])[-1],
    test_loss=test["loss"],
    test_accuracy=test.get("accuracy"),
    test_examples=count_of(test_examples),
    examples_per_second=step_seconds and size / step_seconds,
    all_reduces=all_reduces,
    copy_gap=copy_gap,
    replica_weight_gap=replica_gap,
    one_share_weight_gap=share_gap,
    loop_weight_gap=loop_gap,
    light_step_microseconds=cost,
    compiles=compiles,
)
