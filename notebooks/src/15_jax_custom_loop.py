# %% [markdown]
"""
# 15. A custom loop on JAX

What does `fit` do on a TPU, and how do you write it yourself when you need a step of your own?

You will write a training step in plain JAX around a Keras model, run it on eight devices, and
prove that they train the same weights as one. Then you will fuse many steps into one call, count
what gets compiled, and hand the result back to Keras. The `quick` preset takes under a minute on a CPU.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # JAX only drives the chips of the machine that it runs on
replicas = 8  # Logical CPU devices, used when there is no accelerator
preset = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed = 0  # The same seed repeats a CPU run
output_dir = "outputs"  # Results go in a subfolder named after the lesson
model = "mlp"  # mlp, small_cnn or wide_cnn; on a CPU, convolutions are slow in a fused loop
epochs = None  # None takes the model's default, here and below
steps_per_epoch = None  # Optimizer updates in an epoch
batch_size = None  # The global batch, shared among the replicas
learning_rate = None  # The optimizer's step size
steps_per_execution = None  # Steps in one call to the device

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("15_jax_custom_loop", globals(), backend="jax")

# %%
import time

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

devices = jax.devices(settings.device)
if settings.device == "cpu":
    devices = devices[:replicas]

mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, len(devices), for_fit=False)
hardware = "logical CPU devices, not a TPU" if settings.device == "cpu" else devices[0].device_kind
print(f"{len(devices)} device(s): {hardware}.", mnist, sep="\n")
print(f"{plan.model} with {plan.optimizer}: {plan.steps} steps of {plan.batch_size} examples")

# Endless shuffled (images, labels) batches of one size, from tf.data, as in lesson 13.
batches = nbhelpers.training_batches(mnist.x_train, mnist.y_train, plan.batch_size, seed)

# %% [markdown]
"""
## The state is just arrays

JAX compiles **pure** functions: everything that one reads must be an argument, and everything
that it changes must be a result. A Keras model keeps its weights inside itself, so we take them
out. The **state** is three lists of arrays: the weights that are trained, those that are not
(such as batch normalisation's averages), and the optimizer's own variables.

The model is an ordinary stack of dense layers, whose default batch is large enough to give each of
eight devices over 128 examples. We set no Keras distribution, because this time we
place everything ourselves.
"""


# %% tags=["mlp"]
def mlp():
    hidden = [keras.layers.Dense(units, "relu") for units in (512, 256, 128, 64)]
    flatten, logits = keras.layers.Flatten(), keras.layers.Dense(10)
    return keras.Sequential([keras.Input((28, 28, 1)), flatten, *hidden, logits])


def new_model():
    return mlp() if plan.model == "mlp" else nbhelpers.build_model(plan.model)


# %%
def new_training(net, optimizer):
    optimizer.build(net.trainable_variables)  # Makes its variables now, so that we can list them.
    return net, optimizer


def variables_of(net, optimizer):
    return net.trainable_variables, net.non_trainable_variables, optimizer.variables


def state_of(net, optimizer):
    # tree.map applies a function to every item in nested lists and tuples, and keeps the nesting.
    return jax.tree.map(lambda variable: variable.numpy(), variables_of(net, optimizer))


keras.utils.set_random_seed(seed)
net, optimizer = new_training(new_model(), plan.new_optimizer())
names = ("trainable", "non-trainable", "optimizer")
for name, arrays in zip(names, state_of(net, optimizer), strict=True):
    print(f"{name:>13}: {len(arrays)} arrays")

# %% [markdown]
"""
## A stateless step

Keras has a pure twin of each method that we need. `stateless_call` runs the model on the weights
that you pass, and `stateless_apply` returns the updated weights instead of assigning them. Ask for
`return_losses`, or the penalties of any regularisers in the model are silently left out.

`jax.value_and_grad` turns a function into one that also returns its gradient with respect to the
first argument. With `has_aux`, the function can return something extra beside the loss. Notice
that the step never mentions a device.
"""


# %%
def make_step(net, optimizer):
    def loss_of(trainable, non_trainable, images, labels):
        logits, non_trainable, penalties = net.stateless_call(
            trainable, non_trainable, images, training=True, return_losses=True
        )
        losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return losses.mean() + sum(penalties), non_trainable

    def train_step(state, batch):
        trainable, non_trainable, optimizer_state = state
        with_gradients = jax.value_and_grad(loss_of, has_aux=True)
        (loss, non_trainable), gradients = with_gradients(trainable, non_trainable, *batch)
        trainable, optimizer_state = optimizer.stateless_apply(
            optimizer_state, gradients, trainable
        )
        return (trainable, non_trainable, optimizer_state), loss

    return train_step


# %% [markdown]
"""
## A mesh and two shardings

The devices come in through the arguments. For data parallelism we need lesson 13's two shardings: the
state is copied to every device, and a batch is split by rows.

So that there is something to see on a one-chip TPU, our demonstrations use eight logical CPU
devices. They also use plain SGD, because Adam and RMSprop rescale the gradient and
would hide a mistake in its size.
"""


# %%
def place(tree, devices, *axes):
    """Put arrays on the devices. `axes` is the PartitionSpec: with none, each gets a copy."""
    return jax.device_put(tree, NamedSharding(Mesh(devices, "batch"), PartitionSpec(*axes)))


cpus = jax.devices("cpu")[:8]

sgd_net, sgd = new_training(new_model(), keras.optimizers.SGD(0.1))
sgd_step = jax.jit(make_step(sgd_net, sgd))
few = nbhelpers.training_batches(mnist.x_train, mnist.y_train, 64, seed).take(5)
five_batches = list(few.as_numpy_iterator())

state = place(state_of(sgd_net, sgd), cpus)
batch = place(five_batches[0], cpus, "batch")
new_state, loss = sgd_step(state, batch)

before_step, after_step = state[0][-2], new_state[0][-2]  # The last layer's kernel.
nbhelpers.plots.shards({"images": batch[0], "last kernel": before_step}, "One step's arguments")

copies = np.array([shard.data for shard in after_step.addressable_shards])
copy_gap = np.abs(copies - copies[0]).max()
assert not np.array_equal(before_step, after_step), "The step did not change the kernel."
assert copy_gap == 0, f"The devices' copies of the kernel have drifted {copy_gap:.1e} apart."
print(f"The step changed the kernel, and its {len(copies)} new copies are identical.")

# %% [markdown]
"""
`jax.jit` ran our Python once to **trace** it, recording the operations, and XLA compiled them for
those shapes and shardings. Each device saw different images, and yet they all ended with the same
new kernel.

## Why the loss is not scaled

Much TPU code divides its loss by the number of devices, and you may wonder why ours does not. In
that code, TensorFlow's for instance, the step is written for one replica, which sees only its share of the batch. The replicas' gradients are added up, so without
the division they would come out too large.

Here the step is written for the **whole batch**. Inside it, `losses` has all 64 rows however many
devices hold them, so the plain mean is simply correct. It is the compiler that cuts the work up,
and where a sum crosses devices it adds an all-reduce. `lower` and `compile` give us the compiled program without running it, so we
can look.
"""

# %%
all_reduces = {}
for count in (1, 8):
    arguments = place(state, cpus[:count]), place(five_batches[0], cpus[:count], "batch")
    program = sgd_step.lower(*arguments).compile().as_text()
    all_reduces[count] = "all-reduce" in program
    print(
        f"On {count} device(s), the program has {'an' if all_reduces[count] else 'no'} all-reduce."
    )
assert all_reduces == {1: False, 8: True}, "Only eight devices need one. Is the batch split?"

# %% [markdown]
"""
So do not copy that habit: dividing by the number of devices here would make the
gradients that many times too *small*.

## Proof: eight devices equal one

Take five steps from the same weights on the same batches, on one device and on eight. To be sure
that the comparison can fail, we also train as if the all-reduce were missing, on device 0's share
of each batch alone.
"""


# %%
def weights_after(batches, devices):
    state = place(state_of(sgd_net, sgd), devices)
    for batch in batches:
        state, _ = sgd_step(state, place(batch, devices, "batch"))
    return jax.device_get(state[0])  # Back to NumPy, on the host.


def check_agrees(what, gap):
    if plan.model != "wide_cnn":
        assert gap < 1e-5, f"{what}: a weight is {gap:.1e} away from five steps on one device."
        print(f"{what}: every weight agrees with five steps on one device, to 1e-5.")
    else:  # It has so many ReLUs that the last digit tips a few, which widens the gap.
        print(f"{what}: the gap is {gap:.1e}. For wide_cnn, we skip the check.")


on_one = weights_after(five_batches, cpus[:1])
gap = nbhelpers.largest_difference(on_one, weights_after(five_batches, cpus))
check_agrees("Eight devices", gap)

first_shares = jax.tree.map(lambda array: array[:8], five_batches)
share_gap = nbhelpers.largest_difference(on_one, weights_after(first_shares, cpus[:1]))
assert share_gap > 1e-3, f"One share alone is only {share_gap:.1e} away, so the test is too weak."
print("One share alone: a weight is over 100 times that far away.")

# %% [markdown]
"""
They agree only closely, because the numbers are added in another order. That gap grows over many steps, so
compare weights after a few steps, and accuracy after many.

## Many steps in one call

Every call from Python has a fixed cost, and a TPU can finish a small step in less time than that.

![Two timelines. With one step in a call, the device is idle while the host prepares each call. With four steps in a call it waits once, and then runs them back to back.](diagrams/timeline.png)

The cure is to put the loop inside the compiled program. A Python `for` under `jit` would paste in
a copy of the step for every pass, and take as much longer to compile. **`lax.scan`** compiles the
step once. It takes a **stack** of batches, with one more axis in front, passes the state from
each step to the next, and collects the losses.

The rows of a stack are its second axis, so its sharding is `(None, "batch")`.
"""


# %%
def make_many_steps(train_step):
    def many_steps(state, stack):
        return jax.lax.scan(train_step, state, stack)

    return many_steps


def stacked(batches):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *batches)


sgd_steps = jax.jit(make_many_steps(sgd_step))
stack = place(stacked(five_batches), cpus, None, "batch")
scanned, losses = sgd_steps(place(state_of(sgd_net, sgd), cpus), stack)

scan_gap = nbhelpers.largest_difference(on_one, jax.device_get(scanned[0]))
print("Images", stack[0].shape, "gave losses", losses.shape)
check_agrees("One call of five steps", scan_gap)

# %% [markdown]
"""
What does it buy? On a CPU our model's arithmetic would drown the cost of a call, so we time a
step so light that the cost shows: one dense layer and 8 examples, on one
device. JAX only *queues* a call and returns, so `time_call` reads the result before it stops the
clock.
"""

# %%
one_layer = [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)]
light = new_training(keras.Sequential(one_layer), keras.optimizers.SGD(0.1))
light_steps = jax.jit(make_many_steps(make_step(*light)))
light_state = place(state_of(*light), devices[:1])


def microseconds_a_step(count):
    stack = stacked(first_shares[:1] * count)

    def two_hundred_steps():
        state = light_state
        for _ in range(200 // count):
            state, losses = light_steps(state, place(stack, devices[:1], None, "batch"))
        return losses

    two_hundred_steps()  # Compiles, off the clock.
    return 1e6 * nbhelpers.time_call(two_hundred_steps, repeats=7) / 200


cost = {f"{count} a call": microseconds_a_step(count) for count in (1, 5, 50)}
nbhelpers.plots.bars(cost, "A light step, by the steps in a call", "microseconds a step")

# %% [markdown]
"""
The arithmetic is the same in every bar, and the difference is all Python and sending the batch.
The price is that nothing in Python can happen during a call: logging, saving and the news of
a NaN all wait until it ends.

## Count what gets compiled

A compiled program is tied to the shapes of its arguments, and a stack's length is part of its
shape. Python code in a function runs only while it is traced, and each trace is compiled, so a
counter there counts the compiles that shapes cause. Compare a loop that always uses one length
with one that takes whatever is left.
"""


# %%
def compiles_for(lengths):
    traced = []

    @jax.jit
    def counted(state, stack):
        traced.append(stack[0].shape)
        return light_steps(state, stack)

    for length in lengths:
        counted(light_state, stacked(first_shares[:1] * length))
    return len(traced)


compiles = {}
for lengths in ((10, 10, 10, 10), (10, 10, 7, 3)):
    compiles[str(lengths)] = compiles_for(lengths)
    print(f"Calls of {lengths} steps: {compiles[str(lengths)]} compile(s)")
    assert compiles[str(lengths)] == len(set(lengths)), "Each length should be compiled once."

# %% [markdown]
"""
For a large model each of those can take minutes. A new batch size or dtype also compiles again,
and so does making the function anew, so call `jax.jit` outside your loop. A new sharding on the same
mesh compiles without tracing, which our counter would miss. To catch them all in your own code,
`jax.config.update("jax_log_compiles", True)` reports every compile. JAX can also keep compiled programs on
disk for the next run, as [lesson 19](19_why_is_it_slow.ipynb) shows.

## Train

Now the real model, on this run's own devices. We use at most two programs, whatever the number of
steps: the fused one at a single length, and the plain step for anything left over.

`donate_argnums=0` lets a call write the new state over the old one, so that the device need not
hold both. The old state is gone afterwards, which is why each call's result replaces it.
"""

# %% tags=["nbval-ignore-output"]
train_step = make_step(net, optimizer)
one_step = jax.jit(train_step, donate_argnums=0)
many_steps = jax.jit(make_many_steps(train_step), donate_argnums=0)

length = plan.steps_per_execution
calls, left_over = divmod(plan.steps, length)
state, iterator = place(state_of(net, optimizer), devices), batches.as_numpy_iterator()
curve, finished = [], []

for _ in range(calls):
    stack = stacked([next(iterator) for _ in range(length)])
    state, losses = many_steps(state, place(stack, devices, None, "batch"))
    curve += losses.tolist()  # Reading the losses waits for the device.
    assert np.isfinite(curve[-length:]).all(), "The loss is not finite. Lower learning_rate."
    finished.append(time.perf_counter())
for _ in range(left_over):
    state, loss = one_step(state, place(next(iterator), devices, "batch"))
    curve.append(float(loss))
    assert np.isfinite(curve[-1]), "The loss is not finite. Lower learning_rate."

print(f"{calls} calls of {length} steps, and {left_over} single steps")
nbhelpers.plots.lines({"loss": dict(enumerate(curve, 1))}, "Training loss", "step", "loss")

# %% [markdown]
"""
## Write the state back

The loss fell, but `net` knows nothing about it: the trained weights are in `state`, and the model
still has the ones that it started with. Save it now and you would save an untrained model, with
no error.
"""


# %% tags=["nbval-ignore-output"]
def score(net):
    logits = net.predict(mnist.x_test / np.float32(255), batch_size=500, verbose=0)
    return nbhelpers.score(logits, mnist.y_test)


before = score(net)
print("Before writing back: test", before)

# %% [markdown]
"""
So assign the arrays to their variables before you evaluate or save.
"""

# %% tags=["nbval-ignore-output"]
variables, values = jax.tree.leaves(variables_of(net, optimizer)), jax.tree.leaves(state)
for variable, value in zip(variables, values, strict=True):
    variable.assign(jax.device_get(value))

test = score(net)
print("After writing back: test", test)

# %% tags=["needs-training"]
taken = int(optimizer.iterations.numpy())
assert taken == plan.steps, f"The optimizer has {taken} steps on record, and not {plan.steps}."

# %% [markdown]
"""
A compiled Keras model has such a step of its own, `model.train_step(state, batch)`, with its
metrics as a fourth list. `nbhelpers.train`, which the other lessons use, is this loop around that
step.

## Exercise

Keras's own `train_step` returns its results the other way round from ours: first the logs, then
the new state. `step(state, batch)` does the same, and returns `(loss, state)`. Run it over every
batch in `stack`, as one compiled loop, and return the final state and all the losses.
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

# %% [markdown] tags=["recipe"]
"""
## The recipe

The whole loop with no help from the course, and no TensorFlow. It is written for Colab's and
Kaggle's TPUs, and downloads MNIST unless `MNIST_FILE` names a copy.

```python
import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

keras.config.disable_flash_attention()  # On a TPU it makes attention without a mask causal.
mesh = Mesh(jax.devices(), "batch")
print("Training on", jax.devices())

url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
mnist = np.load(os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url))
x_train, x_test = (mnist[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
y_train, y_test = mnist["y_train"].astype("int32"), mnist["y_test"].astype("int32")

hidden = keras.layers.Dense(256, "relu")
model = keras.Sequential([keras.Input((784,)), hidden, keras.layers.Dense(10)])
optimizer = keras.optimizers.Adam(3e-3)
optimizer.build(model.trainable_variables)


def loss_of(trainable, non_trainable, images, labels):
    logits, non_trainable, penalties = model.stateless_call(
        trainable, non_trainable, images, training=True, return_losses=True
    )
    losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    return losses.mean() + sum(penalties), non_trainable


def train_step(state, batch):
    trainable, non_trainable, optimizer_state = state
    with_gradients = jax.value_and_grad(loss_of, has_aux=True)
    (loss, non_trainable), gradients = with_gradients(trainable, non_trainable, *batch)
    trainable, optimizer_state = optimizer.stateless_apply(optimizer_state, gradients, trainable)
    return (trainable, non_trainable, optimizer_state), loss


many_steps = jax.jit(lambda state, stack: jax.lax.scan(train_step, state, stack), donate_argnums=0)

variables = model.trainable_variables, model.non_trainable_variables, optimizer.variables
state = jax.tree.map(lambda variable: variable.numpy(), variables)
state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))
by_rows = NamedSharding(mesh, PartitionSpec(None, "batch"))

random = np.random.default_rng(0)
for call in range(1, 7):
    rows = random.integers(len(y_train), size=(50, 128 * mesh.size))  # 50 batches.
    state, losses = many_steps(state, jax.device_put((x_train[rows], y_train[rows]), by_rows))
    print(f"Step {50 * call}: mean loss {losses.mean():.3f}")

for variable, value in zip(jax.tree.leaves(variables), jax.tree.leaves(state), strict=True):
    variable.assign(jax.device_get(value))  # Write the state back.
print(f"Test accuracy: {np.mean(np.argmax(model(x_test), axis=1) == y_test):.3f}")
```
"""

# %% [markdown]
"""
## Takeaways

- Write the step for the whole batch, with a plain mean. The shardings of its arguments spread it
  over the devices, and the compiler adds the all-reduce.
- Fuse steps with `lax.scan` at one length, and count your compiles.
- The state lives outside the model until you write it back.

Next: [16. A model too large for one chip](16_sharded_transformer.ipynb).

The JAX shortcut goes on with [6. Predict on a CPU](06_cpu_inference.ipynb), with `backend` set to `"jax"`.
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
warm_examples = (calls - 1) * length * plan.batch_size  # After the first call, which compiled.
speed = warm_examples / (finished[-1] - finished[0]) if calls > 1 else None
results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    test,
    steps=optimizer.iterations.numpy(),
    examples_per_second=speed,
    history=dict(enumerate(curve, 1)),
    all_reduces=all_reduces,
    copy_gap=copy_gap,
    replica_weight_gap=gap,
    one_share_weight_gap=share_gap,
    loop_weight_gap=scan_gap,
    light_step_microseconds=cost,
    compiles=compiles,
    accuracy_before_writing_back=before.accuracy,
)
