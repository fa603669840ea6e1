# %% [markdown]
"""
# 11. Survive a lost runtime

Free TPU runtimes are cut off without warning. If yours dies in the middle of a step, or of a
save, can you carry on as though nothing had happened?

You can, if you keep a **checkpoint**, which is a saved state of the run. You will resume `fit` with
one Keras callback, and see what an exact resume needs beyond it. Then you will write that in plain Keras, kill a real training
process, and compare its resumed weights with an unbroken run's. On a CPU that takes about
a minute.

**Every cell works on either backend. If you come from lessons 13 and 15, set `backend` to `"jax"`.** The outputs stored here come from
TensorFlow on a CPU. The course's authors have never run it on a TPU.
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
model: Optional[str] = None  # None is the model on this page. Or name mlp or wide_cnn
epochs: int = 3  # Rounds of training, with a checkpoint after each
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch. None is 128 a replica, or 256 in all on a CPU
learning_rate: float = 0.003  # The optimizer's rate, which stays the same
steps_per_execution: Optional[int] = None  # The most steps in a call. None is 50, or 1 on a CPU
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95
checkpoint_dir: Optional[str] = None  # A folder to save in and resume from. None makes a new one

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("11_checkpoints", globals())  # Before Keras is imported.
if settings.preset == "full":
    nbhelpers.check_tfds("mnist")  # Offline, a download would go on trying for minutes.

# %% tags=["connect"]
import contextlib
import inspect
import time
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = settings.connect()
one_cpu = nbhelpers.cpu_strategy(1)  # For our trials.

# %% [markdown]
"""
The **strategy** that `connect` returns spreads the work over the devices, and a model is built in its `scope()`. On JAX it is
lesson 13's `DataParallel`.

We use the digits and the small network of lessons 3 and 13. An optimizer makes its variables at its first step. We
`build` it at once, because a checkpoint cannot be loaded into variables that do not exist yet.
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


# %% tags=["model"]
def scale(images, labels):
    return images / np.float32(255), labels.astype("int32")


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


def compiled(net, optimizer, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(optimizer, loss, **options)
    optimizer.build(net.trainable_variables)
    return net


def trial_model():
    keras.utils.set_random_seed(0)
    return compiled(small_cnn(), keras.optimizers.Adam())


# %% [markdown]
"""
## One callback

Give `fit` the callback `BackupAndRestore`, and it saves the run after each epoch. Run the same code
again, and `fit` finds that backup and starts at the next epoch. Let us pretend to lose the runtime at
the start of the third. A few steps on one CPU device are enough to show it.
"""


# %% tags=["backup"]
def lose_the_runtime(epoch, logs):
    if epoch == 2:
        raise InterruptedError


def fit_with_backup(*other_callbacks):
    callbacks = [keras.callbacks.BackupAndRestore(str(backup)), *other_callbacks]
    with one_cpu.scope():  # On JAX, fit splits its batches by the scope that it is called in.
        x, y = scale(x_train[:160], y_train[:160])
        return trial_model().fit(x, y, 32, epochs=4, callbacks=callbacks, verbose=0)


backup = settings.new_folder("backup")
with contextlib.suppress(InterruptedError):
    fit_with_backup(keras.callbacks.LambdaCallback(on_epoch_begin=lose_the_runtime))
epochs_after_restart = [epoch + 1 for epoch in fit_with_backup().epoch]
print("Of 4 epochs, the second fit ran only:", epochs_after_restart)
assert epochs_after_restart == [3, 4], f"It should have run 3 and 4, not {epochs_after_restart}."

# %% [markdown]
"""
For many runs that is all you need, but beware of its silence. It never says that it has resumed. If you stop a run
to change the model or its settings, delete the folder, or the next `fit` will carry on from the old backup.

Keras has two more callbacks, for which you do the restoring.

| Callback | Keeps | Use it |
| --- | --- | --- |
| `BackupAndRestore(folder)` | The latest epoch, until `fit` ends | To resume after a failure |
| `ModelCheckpoint(file)` | The latest or the best model, for good | To keep the result, or to train more epochs later. Load it, and give `fit` an `initial_epoch` |
| `OrbaxCheckpoint(folder)` | The last few, written while training goes on | For a model so large that saving holds up training. It needs Keras 3.14, which is newer than Colab's |

## What an exact resume needs

The second `fit` above shuffled its examples afresh. That seldom does harm if an epoch is a
whole pass over the data. But the result is not the model that an unbroken run would have made, so you cannot
test that resuming worked. For that, a checkpoint must hold four things.

The **weights** are the first. The **optimizer** has running averages of its own, which are the second. The **step**
is the third, and the optimizer counts that too, in `iterations`. On either backend,
`save_weights` writes all three for a compiled model, and `load_weights` restores them.
"""

# %% tags=["by-hand"]
with strategy.scope():
    saved, restored = trial_model(), trial_model()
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
the same key. With the seed and the number of the pass as the key, every step's batch is fixed in advance.
The step alone then tells us where to go on.

In the pipeline below, `counter` numbers the passes, `flat_map` turns each into its batches of row numbers, and `skip` leaves
out those that were trained on already.
"""


# %% tags=["recipe", "replayable"]
# Recipe: batches that can begin at any step.
def replayable_batches(inputs, labels, size, seed, start_step=0):
    assert size <= len(labels), f"batch_size={size} is larger than the {len(labels):,} examples."
    steps_in_a_pass = len(labels) // size
    with tf.device("/CPU:0"):
        columns = tf.nest.map_structure(tf.constant, (inputs, labels))

    def rows_of_pass(number):
        keys = tf.random.stateless_uniform([len(labels)], [seed, number], dtype=tf.float64)
        rows = tf.argsort(keys, stable=True)[: steps_in_a_pass * size]  # A shuffle.
        return tf.data.Dataset.from_tensor_slices(tf.reshape(rows, [steps_in_a_pass, size]))

    def fetch(rows):
        return tf.nest.map_structure(lambda column: tf.gather(column, rows), columns)

    first_pass, steps_into_it = divmod(start_step, steps_in_a_pass)
    rows = tf.data.Dataset.counter(first_pass).flat_map(rows_of_pass).skip(steps_into_it)
    return rows.map(fetch).repeat().prefetch(2)  # Unless it sees repeat, fit expects a short batch.


# %%
_, by_skipping = next(iter(replayable_batches(x_train, y_train, 128, seed).skip(100)))
_, by_starting = next(iter(replayable_batches(x_train, y_train, 128, seed, start_step=100)))
print("Batch 100, by skipping to it: ", by_skipping[:12].numpy())
print("Batch 100, by starting there: ", by_starting[:12].numpy())
assert tf.reduce_all(by_skipping == by_starting), "A resumed run would get another batch."

# %% [markdown]
"""
## A run that can always be restarted

Now we put the four together. A first run and a resumed one are the same code: restore what there is, train from that step,
and save as you go.

Two details keep the file safe. A kill in the middle of a save would destroy it, so we write the new one in full
before we let go of the old. And we never save a model whose loss is not finite.
"""


# %% tags=["recipe", "resuming"]
# Recipe: train, or resume.
def fit_or_resume(net, batches_from, file, rounds, steps_in_a_round, **options):
    assert steps_in_a_round % net.steps_per_execution == 0, (
        "Keras runs only whole calls, so steps_per_execution must divide steps_in_a_round."
    )
    if file.exists():
        print(f"Resuming from {file.name}. To start afresh, or after a change, delete that file.")
        net.load_weights(file)
    # The optimizer's first variable counts batches. Under accumulation, iterations counts updates.
    step = int(net.optimizer.variables[0].numpy())
    assert step <= rounds * steps_in_a_round, f"It is at step {step} already. Ask for more epochs."

    def save(epoch, logs):
        assert np.isfinite(logs["loss"]), "The loss is not finite. Lower the learning rate."
        unfinished = file.with_name(f"unfinished-{file.name}")
        net.save_weights(unfinished)
        unfinished.replace(file)  # One move, so a kill leaves either the old file or the new.

    return net.fit(
        batches_from(step),
        initial_epoch=step // steps_in_a_round,
        epochs=rounds,
        steps_per_epoch=steps_in_a_round,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=save)],
        shuffle=False,
        **options,
    )


# %% [markdown]
"""
## Kill it

Do not trust a recovery that you have not tried. `short_run` trains for 300 steps with those functions, and saves after every 20.
It stays on one CPU device, since this notebook may be holding the accelerator.

We start it in a process of its own, which gets the source of the very functions above. Once it has saved, we let it run on until it begins
another save, and then kill it outright, with no chance to tidy up. Then we run it again here, on the same file. For comparison, we also
run it once from the start.
"""


# %% tags=["killing", "nbval-ignore-output"]
def short_run(folder):
    with np.load(folder / "digits.npz") as digits:
        batches_from = partial(replayable_batches, *digits.values(), 32, 0)
    with nbhelpers.cpu_strategy(1).scope():
        net = trial_model()
        fitted = fit_or_resume(net, batches_from, folder / "saved.weights.h5", 15, 20, verbose=0)
    ends = [20 * (epoch + 1) for epoch in fitted.epoch]
    return net.get_weights(), dict(zip(ends, fitted.history["loss"], strict=True))


killed, unbroken = settings.new_folder("killed").resolve(), settings.new_folder("unbroken")
for place in (killed, unbroken):
    np.savez(place / "digits.npz", *scale(x_train[:2000], y_train[:2000]))
functions = small_cnn, compiled, trial_model, replayable_batches, fit_or_resume, short_run
definitions = "\n".join(map(inspect.getsource, functions))
script = f"""
from functools import partial
from pathlib import Path

import keras, nbhelpers, numpy as np, tensorflow as tf
from keras import layers

{definitions}
short_run(Path.cwd())
"""
with nbhelpers.start_processes(script, killed, backend=settings.backend) as victim:
    victim.wait(until=(killed / "saved.weights.h5").exists)
    victim.wait(until=(killed / "unfinished-saved.weights.h5").exists)
    victim.kill()

survivor, resumed_losses = short_run(killed)
undisturbed, whole_losses = short_run(unbroken)
began_at = min(resumed_losses) - 20

curves = {"unbroken": whole_losses, "resumed after the kill": resumed_losses}
title = "The resumed run retraces the unbroken one"
nbhelpers.plots.lines(curves, title, "step", "loss", marks={"last save before the kill": began_at})

# %%
kill_gap = nbhelpers.largest_difference(survivor, undisturbed)
assert began_at > 0, "The second run began at step 0, so it found nothing to resume."
assert kill_gap < 1e-5, f"The resumed run ended {kill_gap:.1e} away from the unbroken one."
print("Every final weight agrees to 1e-5.")

# %% [markdown]
"""
In the chart, the resumed run lies exactly on top of the unbroken one.

`save_weights` leaves out two things that this model does not need. One is the random state of layers such as `Dropout`, so a model with those
resumes well, but not to the last digit. The other is what a callback such as `EarlyStopping` remembers. `Checkpoints`, below, can keep both.

## Where to keep it

A runtime's disk dies with it, so the folder has to be somewhere else.

| On | Save in | In the next run |
| --- | --- | --- |
| Colab | Google Drive, which the next cell mounts | Mount it again |
| Kaggle | `/kaggle/working`, which becomes the run's output. Aim to finish within the time limit, since a run that is cut off may keep none | Add that output as an input, and copy the folder from `/kaggle/input` to `/kaggle/working`, since inputs cannot be written to |
| Google Cloud | A **bucket**, which is a folder in cloud storage whose name starts with `gs://` | Use the same name |

[From your laptop to a free TPU](../docs/free-tpu.md) has the steps for Kaggle. The next cell chooses the folder for the real
run below. It makes a new one each time. **For a long run, set `checkpoint_dir` before you begin**, and "Run all" will always resume it.
"""


# %% tags=["folder", "nbval-ignore-output"]
def lasting_folder():
    if checkpoint_dir:
        return checkpoint_dir
    if settings.platform != "Colab":
        return settings.new_folder("checkpoints")
    try:
        from google.colab import drive

        drive.mount("/content/drive")
    except Exception as error:  # Colab has no one class for a refusal.
        raise nbhelpers.SetupError(
            f"Drive could not be mounted ({error}), and this runtime's disk will die with it. "
            "Run this cell again and allow it, or set checkpoint_dir."
        ) from error
    return f"/content/drive/MyDrive/checkpoints/11-{time.strftime('%Y%m%d-%H%M%S')}"


# %% [markdown]
"""
## A run that matters

One file has its limits. It can be damaged after it is written, a bucket cannot replace it in one move, and it does not know which run it
belongs to. `nbhelpers.Checkpoints` is the same pattern with those three mended. It keeps the last three checkpoints, in a folder or a bucket. It also
records the model's configuration, its loss and the settings that you give it, and refuses a run in which any of them differs.

Here it is a callback of a real run, on this notebook's own devices. We hold out 1,024 images for validation. Checkpoints from release 0.3.0 of the course
trained on every image, so a run that resumes one of those holds out none.
"""

# %% tags=["training", "nbval-ignore-output"]
history = test = None  # Until this run has finished.
count, on_a_cpu = strategy.num_replicas_in_sync, settings.device == "cpu"
size = batch_size or count * (256 // count if on_a_cpu else 128)
assert size % count == 0, f"batch_size={size} does not divide over {count} replicas."
must_match = {"seed": seed, "batch_size": size, "learning_rate": float(learning_rate)}
must_match |= {"data": source, "held_out": 1024}


def new_model(**options):
    keras.utils.set_random_seed(seed)
    net = nbhelpers.build_model(model) if model else small_cnn()
    # The mlp network was published with RMSprop.
    kind = keras.optimizers.RMSprop if model == "mlp" else keras.optimizers.Adam
    return compiled(net, kind(must_match["learning_rate"]), **options)


with strategy.scope():
    net = new_model()
classes = net.output_shape[-1]  # JAX would give a label out of range no loss, and no error.
assert 0 <= y_train.min() <= y_train.max() < classes, f"Labels must be from 0 to {classes - 1}."

folder = lasting_folder()
checkpoints = nbhelpers.Checkpoints(folder, net, **must_match)
start = checkpoints.restore()
held_out = checkpoints.settings.get("held_out", 0)
steps = steps_per_epoch or max((len(y_train) - held_out) // size, 1)
assert start <= epochs * steps, f"The run is at step {start} already. Ask for more epochs."
print(f"Training from step {start} to {epochs * steps}. To resume, set checkpoint_dir to {folder}")

most = steps_per_execution or (1 if on_a_cpu else 50)
net.steps_per_execution = max(n for n in range(1, most + 1) if steps % n == 0)
timer = nbhelpers.EpochTimer(size)
net.fit(
    replayable_batches(*scale(x_train[held_out:], y_train[held_out:]), size, seed, start),
    initial_epoch=start // steps,
    epochs=epochs,
    steps_per_epoch=steps,
    callbacks=[timer, checkpoints],  # It stops at a loss that is not finite, and does not save it.
    shuffle=False,
    verbose=2,
)
history = checkpoints.history

# %% [markdown]
"""
A checkpoint holds one copy of each variable, so it does not care how many replicas wrote it, or which backend. So a run that lost eight chips
could go on with one. Here we restore the run on one CPU device, and score it there.
"""

# %% tags=["scoring", "nbval-ignore-output"]
assert history is not None, "Training did not finish. Run its cell again."
with one_cpu.scope():
    alone = new_model(metrics=["accuracy"])
    nbhelpers.Checkpoints(folder, alone, **must_match).restore()

    def score(images, labels):
        return alone.evaluate(*scale(images, labels), 256, verbose=0, return_dict=True)

    validation = score(x_train[:held_out], y_train[:held_out]) if held_out else {}
    if min_accuracy is not None:
        assert validation, "This run holds out no images, so min_accuracy cannot apply to it."
        assert validation["accuracy"] >= float(min_accuracy), (
            f"The validation accuracy is {validation['accuracy']:.4f}, "
            f"which is below min_accuracy={min_accuracy}."
        )
    if validation:
        print(f"On {held_out:,} validation images: accuracy {validation['accuracy']:.4f}")
    test = score(x_test, y_test)
print(f"On {len(y_test):,} test images: loss {test['loss']:.4f}, accuracy {test['accuracy']:.4f}")

# %% tags=["needs-training"]
replica_gap = nbhelpers.largest_difference(net.get_weights(), alone.get_weights())
assert replica_gap == 0, f"On one replica, a weight came back changed by {replica_gap}."
print("The restored weights are exactly the trained ones.")

# %% [markdown]
"""
## When a checkpoint is bad

A sync that stops half way can damage a file long after it was written. To try that, we save two checkpoints by hand, as
a loop of your own would, and cut the newer one short. Then we offer the folder to a model whose shapes are the same, but whose loss is not.
"""

# %% tags=["damage"]
damaged = settings.new_folder("damaged")
with one_cpu.scope():
    first, second, other = trial_model(), trial_model(), trial_model()
    other.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=False))

by_hand = nbhelpers.Checkpoints(damaged, first)
for step in (100, 200):
    by_hand.save(step)
newest = max(damaged.glob("step-*/state.data-*"))
newest.write_bytes(newest.read_bytes()[:1000])

fell_back_to = nbhelpers.Checkpoints(damaged, second).restore()
print("Restored step", fell_back_to)
assert fell_back_to == 100, f"The last sound checkpoint is step 100's, and not {fell_back_to}'s."

# %% tags=["nbval-ignore-output"]
try:
    nbhelpers.Checkpoints(damaged, other).restore()
except nbhelpers.CheckpointError as error:
    print(error)
else:
    raise AssertionError("Another run's checkpoint was restored, and should have been refused.")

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

# %% [markdown] tags=["take-away"]
"""
## Take it with you

`replayable_batches` and `fit_or_resume` need nothing from the course, and work on either backend. tf.data needs TensorFlow, so on Colab's TPU
run `pip install tensorflow-cpu` first. For a run that you can kill and start again:

1. Connect, with [lesson 1](01_connect.ipynb)'s recipe on TensorFlow, or with these lines on JAX.

```python
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras

strategy = keras.distribution.DataParallel()
keras.distribution.set_distribution(strategy)
keras.config.disable_flash_attention()  # On a TPU it makes attention without a mask causal.
```

2. Add the two cells that begin with `# Recipe`.
3. End with these lines, which download MNIST unless `MNIST_FILE` names a copy. Keep the batch, the seed and the steps as they are when you resume.

```python
import os
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
mnist = np.load(os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url))
x, y = mnist["x_train"].reshape(-1, 784) / np.float32(255), mnist["y_train"].astype("int32")
batches_from = partial(replayable_batches, x, y, 1024, 0)  # The batch size and the seed.

keras.utils.set_random_seed(0)
with strategy.scope():
    hidden = keras.layers.Dense(256, "relu")
    net = keras.Sequential([keras.Input((784,)), hidden, keras.layers.Dense(10, "softmax")])
    net.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=50)
    net.optimizer.build(net.trainable_variables)

file = Path("saved.weights.h5")  # On Colab, put it on Drive. A Path cannot name a bucket.
fit_or_resume(net, batches_from, file, rounds=6, steps_in_a_round=50, verbose=2)
net.save("model.keras")
```

## Takeaways

- `BackupAndRestore` resumes `fit`. For an exact resume, save the weights, the optimizer and the step,
  and work out the place in the data.
- Write a new checkpoint in full before you let go of the old, and keep it somewhere that outlives the runtime.
- Test recovery by killing the job, before a long run does it for you.

Next: [12. More than one host](12_multi_worker.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test, "The model that was trained last has not been scored. Run that cell first."
taken = int(net.optimizer.iterations.numpy())
results = nbhelpers.save_results(
    settings,
    **must_match | {"held_out": held_out},
    model=net.name,
    replicas=count,
    optimizer=type(net.optimizer).__name__,
    train_examples=len(y_train) - held_out,
    epochs=taken // steps,
    steps_per_epoch=steps,
    steps_per_execution=net.steps_per_execution,
    steps=taken,
    start_step=start,
    history=history,
    examples_per_second=timer.examples_per_second,
    validation_loss=validation.get("loss"),
    validation_accuracy=validation.get("accuracy"),
    test=(test["loss"], test["accuracy"], len(y_test)),
    resumed_weight_gap=kill_gap,
    steps_after_kill=300 - began_at,
    one_replica_weight_gap=replica_gap,
    fell_back_to=fell_back_to,
    epochs_after_restart=epochs_after_restart,
)
