# %% [markdown]
"""
# 12. More than one host

So far one Python process has driven every core. What changes when the cores are in different
machines, and one of the machines dies?

You will train on two real processes that talk over this machine's loopback network, lose one,
restart, and check the result against a single process. It takes about a minute. The workers
always use the CPU, whatever this runtime has.

**Take this lesson if you will train on a TPU slice of several hosts, or on several machines with GPUs.**
Colab's and Kaggle's TPUs have one host, so for those you can stop before it.

A TPU slice keeps `TPUStrategy`, as the last section shows. To practise without one, we use
`MultiWorkerMirroredStrategy`, which is for CPUs and GPUs. The two hard parts are the same on both: each
host must read its own data, and the job must survive losing a host.
"""

# %% tags=["parameters"]
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas = 2  # Unused here: the job has two workers, with one CPU device each
preset = "quick"  # quick (a sample) or full (all the data, and slow on a CPU)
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

settings = nbhelpers.start("12_multi_worker", globals())  # Before Keras is imported.

# %%
import json

import numpy as np
import tensorflow as tf

workers = 2
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, workers, for_fit=False)
print(mnist, plan, sep="\n")

script = settings.draft / "worker.py"

# %% [markdown]
"""
## One program, run everywhere

With `MultiWorkerMirroredStrategy`, every **worker** runs the same program. They meet at each step
to add up their gradients. An environment variable, `TF_CONFIG`, tells each one where the others
are and which one it is:

```json
{"cluster": {"worker": ["host-a:2222", "host-b:2222"]}, "task": {"type": "worker", "index": 0}}
```

Three things are new in the program:

1. **The strategy comes first**, before any other TensorFlow op, because it starts a server.
2. **Each worker reads only its own shard.** We cut the data in two, and a lone process reads both
   halves, so the global batches are the same either way.
3. **Only the chief, worker 0, keeps files.** The others hold the same weights, and would only
   overwrite them. `Checkpoints` follows that rule by itself.

We use the custom loop, because Keras 3's `fit` fails under this strategy when it tries to convert
a `PerReplica` batch. The next cell writes the program to a file.
"""

# %% tags=["nbval-ignore-output"]
# %%writefile "{script}"
import argparse
import itertools
import json
import os
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import nbhelpers

strategy = tf.distribute.MultiWorkerMirroredStrategy()  # 1. First of all. It reads TF_CONFIG.
me = strategy.cluster_resolver.task_id or 0

parser = argparse.ArgumentParser()
parser.add_argument("--job", type=json.loads)
job = parser.parse_args().job
mnist = nbhelpers.load_data("mnist", job["preset"])


def shard(number, start_step):
    """Half-size batches from every second example."""
    images, labels = mnist.x_train[number::2], mnist.y_train[number::2]
    seed = job["seed"] + number
    return nbhelpers.training_batches(images, labels, job["batch_size"] // 2, seed, start_step)


def joined(first, second):
    return tf.concat([first[0], second[0]], 0), tf.concat([first[1], second[1]], 0)


def my_batches(start_step, context):
    if context.num_input_pipelines == 1:
        return tf.data.Dataset.zip(shard(0, start_step), shard(1, start_step)).map(joined)
    return shard(context.input_pipeline_id, start_step)  # 2. Only this worker's own.


def batches_from(step):
    return strategy.distribute_datasets_from_function(partial(my_batches, step))


def after_ten_steps(run):
    if run.step == job.get("die_at") and me == 1:
        os.kill(os.getpid(), 9)  # As if this machine had lost power.
    checkpoints.save(run.step)  # 3. Every worker calls it, and only the chief writes.
    if me == 0 and run.step <= 10:
        np.savez("early.npz", *net.get_weights())


keras.utils.set_random_seed(job["seed"])
with strategy.scope():
    net = nbhelpers.build_model(job["model"])
    optimizer = getattr(keras.optimizers, job["optimizer"])(job["learning_rate"])
    net.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

ten_steps = itertools.islice(batches_from(0), 10)
my_images = [strategy.experimental_local_results(images)[0] for images, _ in ten_steps]
np.save(f"read-by-{me}.npy", my_images)  # For the lesson to look at.

checkpoints = nbhelpers.Checkpoints("checkpoints", net, seed=job["seed"])  # A shared folder.
start = checkpoints.restore()
run = nbhelpers.train(
    net,
    batches_from,
    job["epochs"] * job["steps_per_epoch"],
    start_step=start,
    steps_per_execution=job["steps_per_execution"],
    report_every=10,
    on_report=after_ten_steps,
)

if me == 0:
    np.savez("final.npz", *net.get_weights())
    if run.step > start or not Path("run.json").exists():  # A finished job keeps its record.
        record = [start, int(optimizer.iterations.numpy()), run.examples_per_second]
        Path("run.json").write_text(json.dumps(record))

# %% [markdown]
"""
## One process, for reference

Without `TF_CONFIG`, the same program runs alone. `start_processes` runs a script in the given
folder, once for each worker, and sets `TF_CONFIG` if there are several.
"""


# %%
def start(folder, count, **extra):
    job = vars(plan) | {"preset": settings.preset, "seed": seed} | extra
    return nbhelpers.start_processes(script.read_text(), folder, count, {"job": json.dumps(job)})


alone = settings.new_folder("one-process")
start(alone, 1).wait()
print("One process trained", json.loads((alone / "run.json").read_text())[1], "steps.")

# %% [markdown]
"""
## Two workers, and one dies

When a worker vanishes, the others wait for its gradients, sometimes for a long time. So a real
job needs a **supervisor** that notices the death and stops the rest. On a cluster that is
Kubernetes or Slurm, and here it is `wait`. Worker 1 will kill itself about half way.
"""

# %%
together = settings.new_folder("two-workers")
half_way = min(max(plan.steps // 20, 1) * 10, plan.steps)

job = start(together, workers, die_at=half_way)
try:
    job.wait()
except nbhelpers.ProcessError as error:
    print(error)
still_running = sum(child.poll() is None for child in job.children)
assert not still_running, f"The supervisor left {still_running} process(es) running."
print("No process is still running.")

# %% [markdown]
"""
Recovery is the same command again. Every worker restores the chief's newest checkpoint, which is
why the folder must be one that they can all read.
"""

# %% tags=["nbval-ignore-output"]
start(together, workers).wait()
resumed_at, steps, speed = json.loads((together / "run.json").read_text())
print(f"Resumed at step {resumed_at}, and finished at step {steps}.")
assert steps == plan.steps, f"The job took {steps} steps in all, and not {plan.steps}."

# %% [markdown]
"""
## Who read what

If the workers read the same examples, nothing fails: you only pay twice for the same work. So look.
Each saved the images that it was given for the first ten steps. Had they both read the whole data set with
one seed, every image would be in the last bar.
"""

# %%
read = [np.load(together / f"read-by-{index}.npy") for index in range(workers)]
first, second = ({image.tobytes() for batch in mine for image in batch} for mine in read)
read_by_both = len(first & second)
readers = {"worker 0 alone": len(first - second), "worker 1 alone": len(second - first)}
title = "Who read the images of the first ten steps"
nbhelpers.plots.bars(readers | {"both workers": read_by_both}, title, "images")

same_global_batch = np.array_equal(np.hstack(read), np.load(alone / "read-by-0.npy"))
assert not read_by_both, f"Both workers read {read_by_both} images. Give each its own shard."
assert same_global_batch, "Put together, the workers' batches are not the lone process's."
print("Together, those are the lone process's batches.")

# %% [markdown]
"""
## Did it learn the same thing?

As in lesson 4, we compare weights after a few steps, and accuracy after many. Adam can magnify a difference in the last digit,
so we make the first claim only for this page's own settings.
"""


# %%
def weights_in(file):
    with np.load(file) as arrays:
        return list(arrays.values())


gap = nbhelpers.largest_difference(
    weights_in(alone / "early.npz"), weights_in(together / "early.npz")
)
if plan.model == "small_cnn" and not any(
    [seed, batch_size, learning_rate, settings.preset == "full"]
):
    assert gap < 1e-5, f"A weight differs by {gap:.1e} between one process and two workers."
    print(f"After {min(10, plan.steps)} steps, every weight agrees to 1e-5.")
else:
    print(f"The weights differ by at most {gap:.1e}. With these settings, we skip the check.")

# %% tags=["nbval-ignore-output"]
scores = {}
with tf.device("/CPU:0"):
    net = nbhelpers.build_model(plan.model)
    for name, folder in (("one process", alone), ("two workers, restarted", together)):
        net.set_weights(weights_in(folder / "final.npz"))
        scores[name] = nbhelpers.score(
            nbhelpers.predict(net, mnist.x_test, scale_pixels=True), mnist.y_test
        )

accuracies = {name: score.accuracy for name, score in scores.items()}
for name, accuracy in accuracies.items():
    print(f"Test accuracy, {name}: {accuracy:.4f}")

# %% [markdown]
"""
## What changes on a TPU pod

A **pod slice** is several hosts, each with its own chips. TensorFlow drives one differently from
what you just ran. This table follows Google's documentation; the course has not been run on a
pod.

| | These workers | A TPU pod slice |
| --- | --- | --- |
| Python runs | On every host | On one, which sends graphs to the others |
| Strategy | `MultiWorkerMirroredStrategy` | `TPUStrategy`, as in lessons 2 to 5 |
| Finding the hosts | `TF_CONFIG` | The resolver: set `tpu_name` to the slice's name |
| Gradients travel | Over the network | Over links between the chips |
| Data and checkpoints | A shared folder | A bucket, `gs://...` |

The input context works the same way on both, and so does recovery: start again, and restore.
"""

# %% [markdown]
"""
## Exercise

Find the bugs. `distribute_datasets_from_function` will call this once on each worker, with that
worker's `context`. The job runs, but its steps see more examples than `global_batch`, and in each
pass some examples are read twice and others never.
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

```python
def worker_batches(context, examples, global_batch):
    mine = examples.shard(context.num_input_pipelines, context.input_pipeline_id)  # Then shuffle.
    size = context.get_per_replica_batch_size(global_batch)
    return mine.shuffle(1000).repeat().batch(size, drop_remainder=True)


nbhelpers.exercises.check(worker_batches)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Make the strategy first, shard the input, and let the chief write.
- Have something watch the workers, and make a restart resume.
- Check several hosts against one, as you checked several replicas.

Next: [13. Keras on JAX](13_keras_on_jax.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    scores["two workers, restarted"],
    device="cpu",
    chip=None,
    steps=steps,
    examples_per_second=speed,
    early_weight_gap=gap,
    one_process_accuracy=accuracies["one process"],
    resumed_at=resumed_at,
    processes_left=still_running,
    read_by_both=read_by_both,
    same_global_batch=same_global_batch,
)
