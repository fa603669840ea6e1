# %% [markdown]
"""
# 11. Survive a lost runtime

Free TPU runtimes are cut off without warning. If yours dies in the middle of a step, or of a
save, can you carry on as though nothing had happened?

You can, if you keep a **checkpoint**: a saved state of the run to go on from. You will resume `fit` with
one Keras callback, and see what an exact resume needs beyond it. Then you will kill a real training
process, resume it, and compare its weights with an uninterrupted run's. The `quick` preset takes about
a minute on a CPU. On the JAX shortcut, set `backend` to `"jax"`.
"""

# %% tags=["parameters"]
backend = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # Or a Cloud TPU's name, or its grpc:// address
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
checkpoint_dir = None  # A folder, on Drive or gs://, to save in and resume from; None starts anew

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("11_checkpoints", globals())  # Before Keras is imported.

# %%
import contextlib
import shutil
from functools import partial

import keras
import tensorflow as tf

strategy = settings.connect()

# %%
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, strategy.num_replicas_in_sync, for_fit=False)
print(mnist, plan, sep="\n")


def new_model(strategy, name=plan.model):
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        net = nbhelpers.build_model(name)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        net.compile(plan.new_optimizer(), loss)
        net.optimizer.build(net.trainable_variables)  # Its state must exist to be restored.
    return net


# %% [markdown]
"""
## One callback

Give `fit` the callback `BackupAndRestore`, and it saves the run after each epoch. Run the same code
again, and `fit` finds that backup and starts at the next epoch. Let us pretend to lose the runtime at
the start of the third. A few steps on one CPU device are enough to show it.
"""


# %%
def lose_the_runtime(epoch, logs):
    if epoch == 2:
        raise InterruptedError


def fit_with_backup(*other_callbacks):
    with one_cpu.scope():  # On JAX, fit splits its batches by the scope that it is called in.
        return new_model(one_cpu, "small_cnn").fit(
            nbhelpers.training_batches(mnist.x_train, mnist.y_train, 32, seed),
            epochs=4,
            steps_per_epoch=5,
            shuffle=False,
            callbacks=[keras.callbacks.BackupAndRestore(str(backup)), *other_callbacks],
            verbose=0,
        )


one_cpu, backup = nbhelpers.cpu_strategy(1), settings.new_folder("backup")
with contextlib.suppress(InterruptedError):
    fit_with_backup(keras.callbacks.LambdaCallback(on_epoch_begin=lose_the_runtime))
epochs_after_restart = [epoch + 1 for epoch in fit_with_backup().epoch]
print("Of 4 epochs, the second fit ran only:", epochs_after_restart)
assert epochs_after_restart == [3, 4], f"It should have run 3 and 4, not {epochs_after_restart}."

# %% [markdown]
"""
For many runs that is all you need. Keras has two more callbacks, for which you do the restoring.

| Callback | Keeps | Use it |
| --- | --- | --- |
| `BackupAndRestore(folder)` | The latest epoch, until `fit` ends | To resume after a failure |
| `ModelCheckpoint(file)` | The latest or the best model, for good | To keep the result, or to train more epochs later. Load it, and give `fit` an `initial_epoch` |
| `OrbaxCheckpoint(folder)` | The last few, written while training goes on | For a model so large that saving holds up training. It needs Keras 3.14, which is newer than Colab's |

## Where to keep it

A runtime's disk dies with it, so the folder has to be somewhere else.

| On | Save in | In the next run |
| --- | --- | --- |
| Colab | Drive: run `from google.colab import drive` and `drive.mount("/content/drive")`, and use a folder under `/content/drive/MyDrive` | Mount it again |
| Kaggle | `/kaggle/working`, which becomes the run's output. Plan to finish within the time limit, since a run that is cut off may keep none | Add that output as an input, and copy the folder from `/kaggle/input` to `/kaggle/working`, since inputs cannot be written to |
| Google Cloud | A **bucket**, which is a folder in cloud storage whose name starts with `gs://` | Use the same name |

[From your laptop to a free TPU](../docs/free-tpu.md) has the steps for Kaggle.

## What an exact resume needs

The second `fit` above began its batches from the first one again. That seldom does harm if an epoch is a
whole pass over the data. But the result is not the model that an unbroken run would have made, so you cannot
test that resuming worked. For that, a checkpoint must hold four things.

The **weights** are the first. The **optimizer** has running averages of its own, and the **step**
says where we were; the optimizer counts that too, in `iterations`. On either backend,
`save_weights` writes all three for a compiled model, and `load_weights` restores them if the new
optimizer has been built.
"""

# %%
saved, restored = new_model(strategy), new_model(strategy)
for variable in saved.weights + saved.optimizer.variables:
    variable.assign(variable.numpy() + 120)  # A change to everything, as training would make.

saved.save_weights(settings.draft / "by_hand.weights.h5")
restored.load_weights(settings.draft / "by_hand.weights.h5")

gap = nbhelpers.largest_difference(
    saved.weights + saved.optimizer.variables, restored.weights + restored.optimizer.variables
)
step = int(restored.optimizer.iterations.numpy())
print(f"Restored step {step}; the weights and the optimizer's state differ by {gap}.")
assert gap == 0, f"A value came back changed by {gap}. Build the optimizer before you load."

# %% [markdown]
"""
The fourth thing is the **place in the data**. A shuffle's order lives in a buffer that is lost with the
process, so we work the order out instead. A **stateless** random op always gives the same numbers for
the same key. With the seed and the number of the pass as the key, every step's batch is fixed in advance,
and the step alone tells us where to go on. This is what `nbhelpers.training_batches` does.
"""


# %% tags=["replayable"]
def replayable_batches(images, labels, size, seed, start_step=0):
    images, labels = tf.constant(images), tf.constant(labels)
    steps_in_a_pass = len(labels) // size

    def rows_of_pass(number):
        keys = tf.random.stateless_uniform([len(labels)], [seed, number], dtype=tf.float64)
        rows = tf.argsort(keys, stable=True)[: steps_in_a_pass * size]  # A shuffle.
        return tf.data.Dataset.from_tensor_slices(tf.reshape(rows, [steps_in_a_pass, size]))

    def fetch(rows):
        return tf.cast(tf.gather(images, rows), tf.float32) / 255, tf.gather(labels, rows)

    first_pass, steps_into_it = divmod(start_step, steps_in_a_pass)
    rows = tf.data.Dataset.counter(first_pass).flat_map(rows_of_pass).skip(steps_into_it)
    return rows.map(fetch).prefetch(2)


# %%
batches_from = partial(replayable_batches, mnist.x_train, mnist.y_train, plan.batch_size, seed)
_, by_skipping = next(iter(batches_from(0).skip(100)))
_, by_starting = next(iter(batches_from(100)))
print("Batch 100, by skipping to it: ", by_skipping[:12].numpy())
print("Batch 100, by starting there: ", by_starting[:12].numpy())
assert tf.reduce_all(by_skipping == by_starting), "A resumed run would get another batch."

# %% [markdown]
"""
## A run that can always be restarted

One file is a fragile thing: a kill in the middle of a save destroys it. So write the new one in full
before you let go of the old. The recipe at the end does that for a single local file. Here we use the
course's `nbhelpers.Checkpoints`, which keeps three, notices a damaged one, and can write to a bucket. A run that it saved on one backend can resume on the other.

The pattern has three parts: restore, train from that step, and save as you go. A first run and a
resumed one are the same code. `nbhelpers.train` is the loop of many steps in a call that you wrote in
lesson 5 or 15, and it calls `on_report` between calls.

To resume this very run, set the parameter `checkpoint_dir` to a folder that lasts. The values in `must_match`
are saved too, and a run in which one of them differs is refused.
"""

# %% tags=["nbval-ignore-output"]
folder = checkpoint_dir or settings.new_folder("checkpoints")
must_match = {
    "seed": seed,
    "batch_size": plan.batch_size,
    "learning_rate": plan.learning_rate,
    "data": mnist.label,
}
net = new_model(strategy)

checkpoints = nbhelpers.Checkpoints(folder, net, **must_match)
start = checkpoints.restore()
run = nbhelpers.train(
    net,
    batches_from,
    plan.steps,
    start_step=start,
    steps_per_execution=plan.steps_per_execution,
    report_every=plan.steps_per_epoch,
    on_report=lambda run: checkpoints.save(run.step),
)

test = nbhelpers.score(nbhelpers.predict(net, mnist.x_test, scale_pixels=True), mnist.y_test)
print(f"Trained from step {start} to step {run.step}. Test {test}")

# %% [markdown]
"""
A checkpoint holds one copy of each variable, so it does not care how many replicas wrote
it. You can lose eight chips and resume on one.
"""

# %%
alone = new_model(one_cpu)
resumed_at = nbhelpers.Checkpoints(folder, alone, **must_match).restore()
replica_gap = nbhelpers.largest_difference(net.get_weights(), alone.get_weights())
nbhelpers.train(alone, batches_from, resumed_at + 1, start_step=resumed_at)

print(f"Saved on {plan.replicas} replica(s), restored on 1; the weights differ by {replica_gap}.")
assert replica_gap == 0, f"On one replica, a weight came back changed by {replica_gap}."
print("It went on to step", int(alone.optimizer.iterations.numpy()))

# %% [markdown]
"""
## Kill it

Here is the same pattern as a small job that can run in a process of its own. It stays on the CPU,
since this notebook may be holding the accelerator.
"""


# %%
def job(folder, seed):
    from functools import partial

    import keras

    import nbhelpers

    strategy, mnist = nbhelpers.cpu_strategy(1), nbhelpers.load_data("mnist", "quick")
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        net = nbhelpers.build_model("small_cnn")
        net.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    checkpoints = nbhelpers.Checkpoints(folder, net, seed=seed)
    run = nbhelpers.train(
        net,
        partial(nbhelpers.training_batches, mnist.x_train, mnist.y_train, 64, seed),
        steps=300,
        start_step=checkpoints.restore(),
        report_every=20,
        on_report=lambda run: checkpoints.save(run.step),
    )
    return net, run


# %% [markdown]
"""
We wait for the checkpoint of step 100 to *begin*, and kill the process outright, with no chance
to tidy up. Then we run the job again on the same folder, and once more from scratch for
comparison.
"""

# %% tags=["nbval-ignore-output"]
scratch = settings.new_folder("killed").resolve()
arguments = {"folder": "saved", "seed": seed}
with nbhelpers.start_processes(
    job, scratch, 1, arguments, settings.backend
) as victim:  # 1 process.
    victim.wait(until=lambda: any(scratch.glob("saved/step-*[12]??")))  # Steps 100 to 299.
    victim.kill()

survivor, resumed = job(scratch / "saved", seed)
undisturbed, whole = job(scratch / "undisturbed", seed)
began_at = 300 - 20 * len(resumed.losses)  # It reported a loss every 20 steps, up to step 300.
print("The second process began at step", began_at)

curves = {"uninterrupted": whole.losses, "resumed after the kill": resumed.losses}
title = "The resumed run retraces the uninterrupted one"
nbhelpers.plots.lines(curves, title, "step", "loss", marks={"last save before the kill": began_at})

# %%
kill_gap = nbhelpers.largest_difference(survivor.get_weights(), undisturbed.get_weights())
assert kill_gap < 1e-5, f"The resumed run ended {kill_gap:.1e} away from the uninterrupted one."
print("Every final weight agrees to 1e-5.")

# %% [markdown]
"""
## When a checkpoint is bad

Files also get damaged after they are written, by a sync that stops half way for instance. We cut
the newest one short, in a copy. Then we offer the folder to the wrong model.
"""

# %%
damaged = settings.new_folder("damaged")
shutil.copytree(scratch / "saved", damaged, dirs_exist_ok=True)
newest = max(damaged.glob("step-*/state.data-*"))
newest.write_bytes(newest.read_bytes()[:1000])

fell_back_to = nbhelpers.Checkpoints(damaged, survivor).restore()
print("Restored step", fell_back_to)
assert fell_back_to == 280, f"The last sound checkpoint is step 280's, and not {fell_back_to}'s."

# %% tags=["nbval-ignore-output"]
try:
    nbhelpers.Checkpoints(damaged, new_model(one_cpu, "mlp")).restore()
except nbhelpers.CheckpointError as error:
    print(error)
else:
    raise AssertionError("Another model's checkpoint was restored, and should have been refused.")

# %% [markdown]
"""
## Exercise

Find the bugs. `net` is a newly compiled model, `file` holds a saved run's `.weights.h5`, and
`batches_from(step)` gives the batches from that step on. This function should restore the run, and
return the batches to go on with. It raises no error, and yet the run that follows is not the one
that was interrupted. There are two mistakes.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def resume(net, file, batches_from):
    net.load_weights(file)
    return batches_from(0)


nbhelpers.exercises.check(resume)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def resume(net, file, batches_from):
    net.optimizer.build(net.trainable_variables)  # Or its state has nowhere to go.
    net.load_weights(file)
    return batches_from(int(net.optimizer.iterations.numpy()))


nbhelpers.exercises.check(resume)
```

</details>
"""

# %% [markdown] tags=["recipe"]
"""
## The recipe

A run that you can kill and start again, with no help from the course. Open the one for your backend. Each
downloads MNIST, unless `MNIST_FILE` names a copy, and keeps a single file, so for a long run copy that
aside now and then.

<details><summary>On TensorFlow</summary>

On a TPU, begin it with the first block of [lesson 1](01_connect.ipynb)'s recipe.

```python
import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

if tf.config.list_physical_devices("TPU"):
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    strategy = tf.distribute.TPUStrategy(resolver)
else:
    print("No TPU was found, so this runs on one ordinary device.")
    strategy = tf.distribute.get_strategy()

url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
mnist = np.load(os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url))
x_train, x_test = (mnist[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
y_train, y_test = mnist["y_train"].astype("int32"), mnist["y_test"].astype("int32")
batch_size, steps_per_epoch, seed = 1024, 50, 0  # For eight chips. Keep them when you resume.


def batches_from(step):
    steps_in_a_pass = len(y_train) // batch_size
    images, labels = tf.constant(x_train), tf.constant(y_train)

    def rows_of_pass(number):
        keys = tf.random.stateless_uniform([len(labels)], [seed, number], dtype=tf.float64)
        rows = tf.argsort(keys, stable=True)[: steps_in_a_pass * batch_size]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(rows, [steps_in_a_pass, batch_size]))

    first_pass, steps_into_it = divmod(step, steps_in_a_pass)
    rows = tf.data.Dataset.counter(first_pass).flat_map(rows_of_pass).skip(steps_into_it)
    batches = rows.map(lambda chosen: (tf.gather(images, chosen), tf.gather(labels, chosen)))
    return batches.repeat().prefetch(2)  # Unless it sees repeat(), fit expects a short batch.


keras.utils.set_random_seed(seed)
with strategy.scope():
    hidden = keras.layers.Dense(256, "relu")
    model = keras.Sequential([keras.Input((784,)), hidden, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, steps_per_execution=steps_per_epoch)
    model.optimizer.build(model.trainable_variables)

saved, draft = Path("saved.weights.h5"), Path("draft.weights.h5")  # In Colab, put them on Drive.
if saved.exists():
    model.load_weights(saved)
step = int(model.optimizer.iterations.numpy())
print("Starting at step", step)


def save(epoch, logs):
    model.save_weights(draft)
    draft.replace(saved)  # One move, so a kill leaves either the old file or the new.


model.fit(
    batches_from(step),
    initial_epoch=step // steps_per_epoch,
    epochs=6,
    steps_per_epoch=steps_per_epoch,
    callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=save)],
    shuffle=False,
    verbose=2,
)
print(f"Test accuracy: {np.mean(np.argmax(model(x_test), axis=1) == y_test):.3f}")
```

</details>

<details><summary>On JAX</summary>

It needs no TensorFlow: NumPy works out the order of the batches.

```python
import itertools
import os
from pathlib import Path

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
batch_size, steps_per_epoch, seed = 1024, 50, 0  # For eight chips. Keep them when you resume.


def batches_from(step):
    steps_in_a_pass = len(y_train) // batch_size
    first_pass, steps_done = divmod(step, steps_in_a_pass)
    for number in itertools.count(first_pass):
        order = np.random.default_rng([seed, number]).permutation(len(y_train))
        for rows in order[: steps_in_a_pass * batch_size].reshape(-1, batch_size)[steps_done:]:
            yield x_train[rows], y_train[rows]
        steps_done = 0


keras.utils.set_random_seed(seed)
hidden = keras.layers.Dense(256, "relu")
model = keras.Sequential([keras.Input((784,)), hidden, keras.layers.Dense(10)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile("adam", loss, steps_per_execution=steps_per_epoch)
model.optimizer.build(model.trainable_variables)

saved, draft = Path("saved.weights.h5"), Path("draft.weights.h5")  # In Colab, put them on Drive.
if saved.exists():
    model.load_weights(saved)
step = int(model.optimizer.iterations.numpy())
print("Starting at step", step)


def save(epoch, logs):
    model.save_weights(draft)
    draft.replace(saved)  # One move, so a kill leaves either the old file or the new.


model.fit(
    batches_from(step),
    initial_epoch=step // steps_per_epoch,
    epochs=6,
    steps_per_epoch=steps_per_epoch,
    callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=save)],
    shuffle=False,
    verbose=2,
)
padded = np.pad(x_test, [(0, -len(x_test) % batch_size), (0, 0)])
logits = model.predict(padded, batch_size, verbose=0)[: len(x_test)]
print(f"Test accuracy: {np.mean(logits.argmax(axis=1) == y_test):.3f}")
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- `BackupAndRestore` resumes `fit`. For an exact resume, save the weights, the optimizer and the step,
  and derive the place in the data.
- Keep more than one checkpoint, somewhere that outlives the runtime.
- Test recovery by killing the job, before a long run does it for you.

Next: [12. More than one host](12_multi_worker.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    test,
    steps=net.optimizer.iterations.numpy(),
    start_step=start,
    examples_per_second=run.examples_per_second,
    history=run,
    resumed_weight_gap=kill_gap,
    steps_after_kill=20 * len(resumed.losses),
    one_replica_weight_gap=replica_gap,
    fell_back_to=fell_back_to,
    epochs_after_restart=epochs_after_restart,
)
