# %% [markdown]
"""
# 12. More than one host

So far, one Python process has driven every core. What changes when the cores are in different machines, and one of those
machines dies?

You will write a training script that runs on any number of hosts, and that needs nothing from this course. You will run it as
two processes on this machine, kill one, resume, and check the result against a single process. That takes about a minute.
The processes always use the CPU, whatever this runtime has.

**Take this lesson if you will train on several machines with GPUs, or on a TPU with several hosts.** Colab's and Kaggle's TPUs
have one host, so for those you can skip it. This lesson uses TensorFlow, and [lesson 18](18_jax_multi_host.ipynb) does the same on JAX.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "cpu"  # Unused here: the workers are processes on the CPU
tpu_name: str = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas: int = 2  # Unused here: the job has two workers, with one CPU device each
preset: str = "quick"  # quick (a sample) or full (all the data, and slow on a CPU)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model: Optional[str] = None  # None is the model on this page. Or name mlp or wide_cnn
epochs: int = 3  # Rounds of training, each of steps_per_epoch steps
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch, which the two workers share. None is 256
learning_rate: float = 0.005  # Adam's rate at the start
steps_per_execution: int = 50  # The most steps in one call to the device
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "12_multi_worker", globals(), backend="tensorflow", on_jax="18_jax_multi_host"
)
assert not model or model in ("small_cnn", "mlp", "wide_cnn"), (
    f"model={model!r} is not small_cnn, mlp or wide_cnn."
)

# %% [markdown]
"""
## The data

Each host will read the data from a file, so we write one. As in lessons 3 to 7, the first 1,024 training images are held out
for validation.
"""

# %% tags=["data"]
import json
import runpy
import shutil
import subprocess

import keras
import numpy as np
import tensorflow as tf

folder = settings.draft  # The last cell puts its files in place.
script, data_file = folder / "train.py", folder / "mnist.npz"

mnist = nbhelpers.load_data("mnist", settings.preset)
x_validation, x_train = np.split(mnist.x_train, [1024])
y_validation, y_train = np.split(mnist.y_train, [1024])
np.savez_compressed(
    data_file,
    x_train=x_train,
    y_train=y_train,
    x_validation=x_validation,
    y_validation=y_validation,
    x_test=mnist.x_test,
    y_test=mnist.y_test,
)
print(f"{mnist.label}: {len(y_train):,} images to train on")

# %% [markdown]
"""
## One script, run everywhere

TensorFlow's strategy for several machines with CPUs or GPUs is `MultiWorkerMirroredStrategy`. Every machine runs the same
script, and each of those processes is a **worker**. The workers meet at every step to add up their gradients, as replicas do.
Worker 0 is called the **chief**.

An environment variable, **`TF_CONFIG`**, lists the workers' addresses, and tells each process which of them it is. Without that
variable, the script trains alone.

```json
{"cluster": {"worker": ["host-a:2222", "host-b:2222"]}, "task": {"type": "worker", "index": 0}}
```

Keras 3's `fit` fails on several workers, with an error about a `PerReplica` value. So the script has lesson 4's step, inside
lesson 5's loop. Five things are new, and the comments number them.

1. **The strategy comes before any other TensorFlow work**, because it starts the server through which the workers talk.
2. **Each worker reads only its own part of every batch**, which is called its **shard**. The strategy calls a function of ours
   on each worker, and passes it an **input context**. That says how many workers there are, and which one this is.
3. **Every worker starts from the same point.** A worker that could not see the checkpoint would have other weights, and no
   error would tell you. So the workers compare their step numbers, options and data.
4. **Every worker checks the summed loss for a NaN.** They all see the same sum, so they all stop together.
5. **Only the chief scores and saves.** The others hold the same weights, and would only overwrite its files.

The next cell does not run the script. It writes it to `train.py`. Read `main` first, at the bottom.
"""

# %% tags=["script", "nbval-ignore-output"]
# %%writefile "{script}"
"""Train an image classifier alone, or as one of the workers that TF_CONFIG lists."""

import argparse
import json
import math
import os
import sys
import time
import zlib
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf
from keras import layers

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--data", required=True, help="an .npz of x_ and y_ for train, validation and test")
    option("--model", help="a .keras file to start from, in place of small_cnn")
    option("--checkpoints", default="checkpoints", help="a folder that every worker can read")
    option("--keep", type=int, default=3, help="how many checkpoints to keep")
    option("--output", type=Path, default=".", help="the chief's folder for the model and report")
    option("--epochs", type=int, default=3)
    option("--steps-per-epoch", type=int, help="by default, one pass over the data")
    option("--batch-size", type=int, default=256, help="the global batch, over all the workers")
    option("--learning-rate", type=float, default=0.005, help="Adam's rate at the start")
    option("--steps-per-execution", type=int, default=50, help="the most steps in one call")
    option("--min-accuracy", type=float, default=0, help="save no model that validates below this")
    option("--seed", type=int, default=0, help="it must be the same on every worker")
    options = parser.parse_args()
    for name, value in vars(options).items():
        if isinstance(value, int | float) and name not in ("seed", "min_accuracy") and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    if not 0 <= options.min_accuracy <= 1:
        parser.error("--min-accuracy must be from 0 to 1.")
    return options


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


def check_data(data, net):
    classes = range(net.output_shape[-1])
    for split in ("train", "validation", "test"):
        images, labels = data[f"x_{split}"], data[f"y_{split}"]
        shape = (len(labels), *net.input_shape[1:])
        if (images.dtype, images.shape) != ("uint8", shape):
            sys.exit(f"x_{split} must be uint8 {shape}, and is {images.dtype} {images.shape}.")
        if (strays := np.setdiff1d(labels, classes)).size:
            sys.exit(f"y_{split} has the labels {strays}, which are not in {classes}.")


def scale(images, labels):
    return tf.cast(images, tf.float32) / 255, tf.cast(labels, tf.int32)


def my_batches(context, images, labels, global_batch, seed, first_step):
    # 2. One seed gives all the workers one order of row numbers, which they deal out like cards.
    order = tf.data.Dataset.range(len(labels)).shuffle(len(labels), seed=seed).repeat()
    unread = order.skip(first_step * global_batch)
    mine = unread.shard(context.num_input_pipelines, context.input_pipeline_id)
    batches = mine.batch(context.get_per_replica_batch_size(global_batch), drop_remainder=True)
    images, labels = tf.constant(images), tf.constant(labels)

    def read(rows):
        return scale(tf.gather(images, rows), tf.gather(labels, rows))

    return batches.map(read).prefetch(2)


def make_loop(strategy, net, optimizer):
    def train_step(images, labels):
        with tf.GradientTape() as tape:
            # Unlike a plain function, a Keras Loss divides by the replicas of all the workers.
            share = LOSS(labels, net(images, training=True))
            share += sum(net.losses) / strategy.num_replicas_in_sync
        gradients = tape.gradient(share, net.trainable_variables)
        optimizer.apply(gradients, net.trainable_variables)  # The workers meet here.
        return share

    @tf.function
    def many_steps(iterator, count):
        total = tf.constant(0.0)
        for _ in tf.range(count):
            shares = strategy.run(train_step, args=next(iterator))
            total += strategy.reduce("SUM", shares, axis=None)
        return total

    return many_steps


def score(on_host, data, split):
    figures = on_host.evaluate(*scale(data[f"x_{split}"], data[f"y_{split}"]), 256, verbose=0)
    if not np.isfinite(figures).all():
        sys.exit(f"The {split} loss is not finite. Lower the learning rate.")
    return figures


def describe_run(net, options, data):
    """What a resumed run must share, with a checksum in place of anything large."""
    layout = str([layer.get_config() for layer in net.layers]).encode()
    return {
        "schedule": [options.epochs, options.steps_per_epoch, options.learning_rate],
        "batches": [options.batch_size, options.seed],
        "loss": LOSS.get_config(),
        "data": [zlib.crc32(data[name].tobytes()) for name in sorted(data)],
        "model": zlib.crc32(Path(options.model).read_bytes() if options.model else layout),
    }


def all_agree(strategy, value):
    checksum = tf.constant([zlib.crc32(str(value).encode())], tf.int64)
    on_each_replica = strategy.run(tf.function(lambda: tf.identity(checksum)))
    return len(set(strategy.gather(on_each_replica, axis=0).numpy())) == 1


def resume(strategy, net, optimizer, options, run):
    """Restore the newest checkpoint, if there is one. Returns the history, and a way to save."""
    history = {"loss": [0.0] * options.epochs, "val_loss": [], "val_accuracy": []}
    notes = tf.Variable("")  # A checkpoint holds only variables, so these two travel as text.
    checkpoint = tf.train.Checkpoint(
        weights=[variable.value for variable in net.variables],
        optimizer=[variable.value for variable in optimizer.variables],
        notes=notes,
    )
    manager = tf.train.CheckpointManager(
        checkpoint, options.checkpoints, options.keep, checkpoint_name="step"
    )
    if manager.latest_checkpoint:
        checkpoint.restore(manager.latest_checkpoint).assert_consumed()
        saved_run, history = json.loads(notes.numpy())
        if changed := ", ".join(name for name in run if run[name] != saved_run[name]):
            sys.exit(f"Changed since the checkpoint: {changed}. Name a new --checkpoints folder.")

    if not all_agree(strategy, [run, int(optimizer.iterations.numpy())]):  # 3.
        sys.exit("The workers disagree. Give all the same options, data and --checkpoints folder.")

    def save(step):
        notes.assign(json.dumps([run, history]))
        manager.save(step)

    return history, save


def finish(on_host, data, options, report):
    reached = report["history"]["val_accuracy"][-1]
    if reached < options.min_accuracy:
        sys.exit(
            f"The validation accuracy is {reached:.4f}, which is below "
            f"min_accuracy={options.min_accuracy}. The model was not saved."
        )
    loss, accuracy = score(on_host, data, "test")
    report |= {"test_loss": loss, "test_accuracy": accuracy, "test_examples": len(data["y_test"])}

    uncompiled = keras.models.clone_model(on_host)  # The file needs no optimizer.
    uncompiled.set_weights(on_host.get_weights())
    options.output.mkdir(parents=True, exist_ok=True)
    draft = options.output / "model.draft.keras"  # A death in mid-write spares any earlier model.
    uncompiled.save(draft)
    draft.replace(options.output / "model.keras")
    (options.output / "report.json").write_text(json.dumps(report, indent=2))
    print(f"Finished at step {report['steps']}. Test accuracy: {accuracy:.4f}")


def main():
    options = read_options()
    data = dict(np.load(options.data))
    steps = options.steps_per_epoch or max(len(data["y_train"]) // options.batch_size, 1)

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # 1. It reads TF_CONFIG.
    is_chief = not strategy.cluster_resolver.task_id  # That is None for a lone process.

    keras.utils.set_random_seed(options.seed)
    with strategy.scope():
        net = (
            keras.saving.load_model(options.model, compile=False) if options.model else small_cnn()
        )
        rate = keras.optimizers.schedules.CosineDecay(options.learning_rate, options.epochs * steps)
        optimizer = keras.optimizers.Adam(rate)
        optimizer.build(net.trainable_variables)
    check_data(data, net)
    on_host = keras.models.clone_model(net)  # Outside the scope, the chief can use it alone.
    on_host.compile(loss=LOSS, metrics=["accuracy"], jit_compile=False)

    history, save = resume(strategy, net, optimizer, options, describe_run(net, options, data))
    step = first_step = int(optimizer.iterations.numpy())
    print(f"Starting at step {step}, with {strategy.num_replicas_in_sync} replica(s).", flush=True)
    if step == options.epochs * steps:
        print("This run has finished already. To train anew, name a new --checkpoints folder.")
    batches = strategy.distribute_datasets_from_function(
        lambda context: my_batches(
            context, data["x_train"], data["y_train"], options.batch_size, options.seed, first_step
        )
    )
    iterator, many_steps, speeds = iter(batches), make_loop(strategy, net, optimizer), []

    while step < options.epochs * steps:
        epoch, done = divmod(step, steps)
        # The first step is saved at once, so that a folder that cannot be written costs no epoch.
        count = 1 if step == 0 else min(options.steps_per_execution, steps - done)
        began = time.perf_counter()
        total = float(many_steps(iterator, tf.constant(count)))
        speeds.append(count * options.batch_size / (time.perf_counter() - began))
        if not math.isfinite(total):  # 4.
            sys.exit(f"The loss is not finite by step {step + count}. Lower the learning rate.")
        step += count
        history["loss"][epoch] += total / steps

        if is_chief and step % steps == 0:  # 5. The others wait for it at their next step.
            on_host.set_weights(net.get_weights())
            val_loss, val_accuracy = score(on_host, data, "validation")
            history["val_loss"].append(val_loss)
            history["val_accuracy"].append(val_accuracy)
            save(step)
            print(
                f"Epoch {epoch + 1} is saved. Validation accuracy: {val_accuracy:.4f}", flush=True
            )
        elif is_chief and step == 1:
            save(step)

    if is_chief:
        report = {
            "model": net.name,
            "steps": int(optimizer.iterations.numpy()),
            "resumed_at": first_step,
            "history": history,
        }
        report["examples_per_second"] = np.median(speeds[1:]) if speeds[1:] else None
        on_host.set_weights(net.get_weights())
        finish(on_host, data, options, report)


if __name__ == "__main__":
    main()

# %% [markdown]
"""
## Who reads what

If two workers read the same examples, nothing fails. You only pay twice for the same work. So look before you train.

An input context is an ordinary object, so we need no processes for this. We load the script's `my_batches`, and call it as each
worker would. Our twelve examples have their row numbers for labels, and the global batch is 4.
"""

# %% tags=["shards"]
batches_for = runpy.run_path(str(script))["my_batches"]


def rows_read_by(worker, workers):
    context = tf.distribute.InputContext(workers, worker, num_replicas_in_sync=workers)
    batches = batches_for(context, x_train[:12], np.arange(12), 4, seed=0, first_step=0)
    return np.stack([labels for _, labels in batches.take(3)])


keras.utils.set_random_seed(0)
lone, first, second = rows_read_by(0, 1), rows_read_by(0, 2), rows_read_by(1, 2)
for name, rows in (("one process", lone), ("worker 0", first), ("worker 1", second)):
    print(f"{name:>11} reads {rows.tolist()}")

read_by_both = len(np.intersect1d(first, second))
assert not read_by_both, f"Both workers read {read_by_both} examples. Give each its own shard."
same_global_batch = np.array_equal(np.sort(np.hstack([first, second])), np.sort(lone))
assert same_global_batch, "Put together, the workers' batches are not the lone process's."

# %% [markdown]
"""
At every step, the two workers split the very batch that one process would read. So the number of workers should not change
what the model learns, and we can test that.

## One process, for reference

We turn this page's parameters into the script's options. `nbhelpers.start_processes` then runs the script's text in a folder,
with each option as `--name=value`. Every job gets a new folder, so that it finds no earlier checkpoint.

To try other training parameters, run the parameters cell, and then every cell from this one on. For another `preset`, run all.
"""

# %% tags=["training", "nbval-ignore-output"]
reference = report = None  # Until the jobs have finished.
size = batch_size or 256
assert size % 2 == 0, f"batch_size={size} does not divide over 2 workers."
steps = steps_per_epoch or max(len(y_train) // size, 1)
used = {"epochs": epochs, "batch_size": size, "steps_per_epoch": steps, "seed": seed}
used |= {
    "learning_rate": float(learning_rate),
    "steps_per_execution": min(steps_per_execution, steps),
}

arguments = {name.replace("_", "-"): value for name, value in used.items()}
arguments |= {"data": data_file.resolve(), "keep": epochs + 1}  # We will want the first checkpoint.
alone = settings.new_folder("one-process").resolve()
if model:
    keras.utils.set_random_seed(seed)
    arguments["model"] = alone / "untrained.keras"
    nbhelpers.build_model(model).save(arguments["model"])

job = nbhelpers.start_processes(script.read_text(), alone, 1, arguments)
job.wait()
print(job.output())
reference = json.loads((alone / "report.json").read_text())

# %% [markdown]
"""
## Two workers, and one dies

For two workers, `start_processes` gives each its own `TF_CONFIG`, with two ports on this machine as the addresses. Once the
first epoch is saved, we kill worker 1 without warning, as if its host had lost power.

The chief cannot take another step without its partner's gradients. It may fail with a network error, or it may just wait, while
you pay for the machine. We watch it for five seconds. Because it may never stop, a real job needs a **supervisor**, a program
that notices a death and stops the other workers. On a cluster that is Kubernetes or Slurm, and here it is `job.wait`.
"""

# %% tags=["killing", "nbval-ignore-output"]
assert reference, "The lone process did not finish. Run its cell again."
report = None
together = settings.new_folder("two-workers")
arguments["min-accuracy"] = float(min_accuracy or 0)

with nbhelpers.start_processes(script.read_text(), together, 2, arguments) as job:
    job.wait(until=lambda: "Epoch 1 is saved" in job.output())
    chief, partner = job.children
    partner.kill()
    print(job.output())
    try:
        status = chief.wait(timeout=5)
        print("The chief crashed." if status else "The job was so short that it finished first.")
    except subprocess.TimeoutExpired:
        print("Five seconds later, the chief has neither finished nor failed.")

    try:
        job.wait()
    except nbhelpers.ProcessError as error:
        print("The supervisor says:", error)
    still_running = sum(child.poll() is None for child in job.children)

assert not still_running, f"The supervisor left {still_running} process(es) running."

# %% [markdown]
"""
To recover, run the same command again on every worker. The checkpoint brings back the weights, Adam's state and the step
number, and `my_batches` skips the examples that were already used. Only the steps since that checkpoint are lost.
"""

# %% tags=["resuming", "nbval-ignore-output"]
report = None
job = nbhelpers.start_processes(script.read_text(), together, 2, arguments)
job.wait()
print(job.output())
report = json.loads((together / "report.json").read_text())

wanted = used["epochs"] * steps
assert report["resumed_at"] >= steps, (
    f"The job resumed at step {report['resumed_at']}, although step {steps} had been saved."
)
assert report["steps"] == wanted, f"The job took {report['steps']} steps in all, and not {wanted}."

# %% [markdown]
"""
## Did two workers learn what one did?

As in lesson 4, the sharpest test is a single step, before rounding errors have had time to grow. Both jobs saved a checkpoint after their
first step, so we compare those.

The weights alone could hide a mistake, because Adam takes much the same step from a gradient that is twice too large. But Adam also keeps
running averages of the gradient, and those would show it. So we compare them too.
"""


# %% tags=["proof"]
def after_one_step(job_folder, part):
    reader = tf.train.load_checkpoint(str(job_folder / "checkpoints" / "step-1"))
    shapes = reader.get_variable_to_shape_map()
    names = sorted(name for name in shapes if name.startswith(part) and shapes[name])  # No scalars.
    return np.concatenate([reader.get_tensor(name).ravel() for name in names])


assert report, "The two workers did not finish. Run their cells again."
largest_gaps, relative_gaps = {}, {}
for part in ("weights", "optimizer"):
    from_one, from_two = after_one_step(alone, part), after_one_step(together, part)
    largest_gaps[part] = np.abs(from_two - from_one).max()
    gap = relative_gaps[part] = np.linalg.norm(from_two - from_one) / np.linalg.norm(from_one)
    assert gap < 1e-3, (
        f"After one step, the {part} of the two jobs differ by {gap:.1%}. "
        "Does each worker read its own shard, and return its share of the loss?"
    )
print("After one step, the weights and Adam's averages agree to one part in a thousand.")

# %% [markdown]
"""
Over many steps, the two jobs drift a little apart, because they add the same numbers in a different order. But their curves
should lie so close that one hides the other, with no sign of the kill after the first epoch.
"""

# %% tags=["curves", "nbval-ignore-output"]
assert report, "The two workers did not finish. Run their cells again."
reports = {"one process": reference, "two workers, killed and resumed": report}
curves = {name: dict(enumerate(each["history"]["loss"], 1)) for name, each in reports.items()}
nbhelpers.plots.lines(curves, "Loss during training", "epoch", "loss")
for name, each in reports.items():
    print(f"Validation accuracy, {name}: {each['history']['val_accuracy'][-1]:.4f}")

# %% [markdown]
"""
## Exercise

A colleague wrote the function
below, which each worker will call with its own `context`. The job runs, but its steps see more examples than `global_batch`.
And in each pass, some examples are read twice and others never. Find both bugs.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def worker_batches(context, examples, global_batch):
    shuffled = examples.shuffle(1000, seed=context.input_pipeline_id)
    mine = shuffled.shard(context.num_input_pipelines, context.input_pipeline_id)
    return mine.repeat().batch(global_batch, drop_remainder=True)


nbhelpers.exercises.check(worker_batches)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

Our own script shuffles before it shards, which is safe only because every worker has the same seed.

```python
def worker_batches(context, examples, global_batch):
    mine = examples.shard(context.num_input_pipelines, context.input_pipeline_id)  # Then shuffle.
    size = context.get_per_replica_batch_size(global_batch)
    return mine.shuffle(1000).repeat().batch(size, drop_remainder=True)


nbhelpers.exercises.check(worker_batches)
```

</details>
"""

# %% [markdown] tags=["take-away"]
"""
## Take it with you

After the notebook's last cell, `outputs/12_multi_worker` holds `train.py`, `mnist.npz` and the two workers' `model.keras`. The
script needs only TensorFlow and Keras, in the same versions on every host. `python train.py --help` lists its options. The data is only a sample, unless you set `preset` to `"full"`.

### On two real hosts

We have run the script only as processes on one machine. Suppose that the hosts are called `host-a` and `host-b`, and that both mount the folder `/shared`. Copy `train.py` and `mnist.npz`
there. Then run this on `host-a`:

```sh
export TF_CONFIG='{"cluster": {"worker": ["host-a:2222", "host-b:2222"]}, "task": {"type": "worker", "index": 0}}'
python /shared/train.py --data /shared/mnist.npz --checkpoints /shared/checkpoints --output /shared/trained
```

And run this on `host-b`. Only the index differs.

```sh
export TF_CONFIG='{"cluster": {"worker": ["host-a:2222", "host-b:2222"]}, "task": {"type": "worker", "index": 1}}'
python /shared/train.py --data /shared/mnist.npz --checkpoints /shared/checkpoints --output /shared/trained
```

Each worker waits until the other has started, and would use all of its host's GPUs. If one dies, stop the other, and run both
commands again. **Keep port 2222 on a private network**, because TensorFlow runs whatever it is sent there, and asks for no password.

For your own task, write your arrays to an `.npz`, and either edit `small_cnn` or pass `--model`. The model must take pixels from 0
to 1, and return logits. If it has dropout, or if you clip gradients, add [lesson 4](04_custom_loop.ipynb)'s cures. With batch normalisation, each replica
uses its own statistics, so two workers will not equal one. After any edit to the script, name a new `--checkpoints` folder.

Every worker here holds all the data in memory. For more data than that, stream [lesson 7](07_input_pipeline.ipynb)'s files in `my_batches`. Make a dataset of
their names, with at least one for each worker, and call `shard` on that, so that each worker opens only its own.

### On a TPU pod

A **pod slice** is a TPU with several hosts, each with its own chips. TensorFlow drives one in a different way. What follows
is from Google's documentation, and we have not run it on a pod.

| | These workers | A TPU pod slice |
| --- | --- | --- |
| The script runs | On every host | On one host, which sends graphs to the others |
| The strategy is | `MultiWorkerMirroredStrategy` | `TPUStrategy`, under which `fit` is supported too |
| The hosts are found by | `TF_CONFIG` | The slice's name |
| Gradients travel | Over the network | Over direct links between the chips |
| Checkpoints go to | A shared folder | A bucket in Google's cloud storage |

In `main`, these lines would replace the two that set `strategy` and `is_chief`:

```python
resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=os.environ["TPU_NAME"])
tf.config.experimental_connect_to_cluster(resolver)
tf.tpu.experimental.initialize_tpu_system(resolver)
strategy, is_chief = tf.distribute.TPUStrategy(resolver), True
```

You would create the slice with one of Google's TensorFlow images whose name ends in `-pod-pjrt`. Then you would run the script
once, on its first host. `TPU_LOAD_LIBRARY=0` keeps the script from taking that host's chips for itself. The batch here is 128 for
each of 32 replicas.

```sh
export TPU_NAME=your-slice TPU_LOAD_LIBRARY=0
python train.py --data mnist.npz --checkpoints gs://your-bucket/checkpoints --batch-size 4096
```

We expect the rest to work unchanged, but have not tried it. `my_batches` would still be called once for each host, and you would still recover by running the command again.

## Takeaways

- Every worker runs the same script, and `TF_CONFIG` tells it who it is.
- Make the strategy first, give each worker its own shard, and let only the chief save.
- Have a supervisor watch the workers, and make the same command resume the job.
- Check several hosts against one, as you checked several replicas.

Next: [13. Keras on JAX](13_keras_on_jax.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert report, "The two workers did not finish. Run their cells again."
shutil.copyfile(together / "model.keras", folder / "model.keras")
results = nbhelpers.save_results(
    settings,
    **used,
    **report,
    device="cpu",
    chip=None,
    replicas=2,
    optimizer="Adam",
    data=mnist.label,
    train_examples=len(y_train),
    validation_loss=report["history"]["val_loss"][-1],
    validation_accuracy=report["history"]["val_accuracy"][-1],
    early_weight_gap=largest_gaps["weights"],
    early_relative_gaps=relative_gaps,
    one_process_accuracy=reference["test_accuracy"],
    processes_left=still_running,
    read_by_both=read_by_both,
    same_global_batch=same_global_batch,
)
