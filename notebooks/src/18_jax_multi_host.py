# %% [markdown]
"""
# 18. Many hosts, one mesh

A TPU slice of more than eight chips is several computers. Each **host** has its own chips, its own
memory and its own Python. How does one model train on all of them, and what happens when one dies?

You will write a short script that runs unchanged on one host or many. You will run it as two real
processes of four CPU devices each, check it against a single process, kill a host, and resume.
The lesson ends with the commands that run the script on a real slice. Take
[lesson 16](16_sharded_transformer.ipynb) first, for layout maps and Orbax. This one takes a minute
or two, and its processes always use the CPU, whatever this runtime has.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "cpu"  # Unused here: the hosts are processes on the CPU
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Unused here: the job always has eight devices
preset: str = "quick"  # quick (a sample) or full (all the data)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
epochs: Optional[int] = None  # Passes over the data; None is 3
batch_size: Optional[int] = None  # The global batch, shared among the hosts; None is 128
learning_rate: Optional[float] = None  # The optimizer's step size; None is 0.1

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("18_jax_multi_host", globals(), backend="jax", extras=["orbax"])

# %% [markdown]
"""
## Cut the data into files

No host could read a real data set alone and hand it round fast enough, so each reads its own
part. The simplest way is to store the data as many files, and deal them out. Like the
pieces of an array, they are called **shards**. We write eight, which serves 1, 2, 4 or 8 hosts. Every example carries a number, so that we can
check later who read what.
"""

# %%
import json
import runpy
import time

import numpy as np

mnist = nbhelpers.load_data("mnist", settings.preset)
batch = batch_size or 128
if batch % 8 or batch > mnist.train_examples // 20:
    raise nbhelpers.ParameterError(
        f"batch_size must be a multiple of 8, up to {mnist.train_examples // 20}."
    )

shards = settings.new_folder("shards").resolve()
for number, ids in enumerate(np.array_split(np.arange(mnist.train_examples), 8)):
    np.savez(shards / f"shard-{number}.npz", x=mnist.x_train[ids], y=mnist.y_train[ids], id=ids)

script = settings.draft / "train_on_slice.py"
print(mnist)

# %% tags=["nbval-ignore-output"]
print("The shards are in the folder", shards.name)

# %% [markdown]
"""
## One script, run by every host

No host is in charge of the others. **Every host runs the same script**, and they stay in step
because each compiled step contains communication that waits for all of them. Four things are new:

1. **`keras.distribution.initialize()` comes first,** after only the seed. The hosts find each other, and from then on
   `jax.devices()` lists everyone's devices, and `jax.local_devices()` this host's own.
2. **One mesh covers all the hosts.** Ours splits the batch between hosts, and each kernel among
   the four devices of a host. A host holds only its own pieces of an array.
3. **Each host feeds only its own rows.** Keras joins them into one global batch. What a shard
   gives at a step depends only on the seed and the step's number, so a restart reads exactly what
   it would have read, and so does a different number of hosts.
4. **Every host saves.** Each writes the pieces that it holds, and Orbax marks a checkpoint as
   complete only when all have finished. Put a save under `if host == 0`, and the job hangs.

The next cell writes the script, and the last puts it in the lesson's output folder. It imports nothing from this
course, and is yours to keep.
"""

# %% tags=["nbval-ignore-output"]
# %%writefile "{script}"
"""Train one Keras model on every host of a slice. Start the same command on all of them."""

import argparse
import json
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
import orbax.checkpoint as ocp


def build_model(learning_rate=0.1):
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(256, activation="relu", name="up"),
            keras.layers.Dense(10, name="down"),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(learning_rate, momentum=0.9), loss)
    model.optimizer.build(model.trainable_variables)  # So that there is a place to restore it to.
    return model


def distribute():
    devices = sorted(jax.devices(), key=lambda device: device.process_index)  # Host by host.
    across = min(4, jax.local_device_count())
    mesh = keras.distribution.DeviceMesh(
        (len(devices) // across, across), ["batch", "model"], devices
    )
    layout = keras.distribution.LayoutMap(mesh)
    layout[".*up/kernel"] = (None, "model")
    layout[".*down/kernel"] = ("model", None)
    # We deal out the data ourselves, so Keras must not do it again.
    distribution = keras.distribution.ModelParallel(layout_map=layout, auto_shard_dataset=False)
    keras.distribution.set_distribution(distribution)


def my_shards(folder, batch_size):
    """This host's files by number, and how many rows each must give to a step."""
    files, hosts = sorted(Path(folder).glob("shard-*.npz")), jax.process_count()
    if not files or len(files) % hosts or batch_size % len(files):
        raise SystemExit(
            f"{hosts} host(s) must divide the {len(files)} shards, and those the batch."
        )
    mine = np.split(np.arange(len(files)), hosts)[jax.process_index()]
    return {number: dict(np.load(files[number])) for number in mine}, batch_size // len(files)


def my_batch(shards, rows, seed, step):
    parts = []
    for number, shard in shards.items():
        passes, place = divmod(step, len(shard["id"]) // rows)
        order = np.random.default_rng([seed, number, passes]).permutation(len(shard["id"]))
        chosen = order[place * rows : (place + 1) * rows]
        parts.append([shard[name][chosen] for name in ("x", "y", "id")])
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def state_of(model):
    return [variable.value for variable in model.weights + model.optimizer.variables]


def restore(checkpoints, model):
    """Load the newest complete checkpoint, if there is one, and return its step."""
    step = checkpoints.latest_step() or 0
    if step:
        arrays = checkpoints.restore(step, args=ocp.args.StandardRestore(state_of(model)))
        for variable, array in zip(model.weights + model.optimizer.variables, arrays, strict=True):
            variable.assign(array)
    return step


def main(options):
    # Every host must make the same first weights. With no seed set, initialize() has the hosts
    # agree on one, in a way that can fail on a real slice.
    keras.utils.set_random_seed(options.seed)
    if not options.alone:
        keras.distribution.initialize()  # Before anything else touches JAX.
    keras.config.disable_flash_attention()  # On a TPU it makes attention without a mask causal.
    distribute()
    model = build_model(options.learning_rate)
    shards, rows = my_shards(options.data, options.batch_size)

    folder = (
        options.checkpoints if "://" in options.checkpoints else Path(options.checkpoints).resolve()
    )
    with ocp.CheckpointManager(
        folder, options=ocp.CheckpointManagerOptions(max_to_keep=2)
    ) as checkpoints:
        step = saved_at = restore(checkpoints, model)
        while step < options.steps:
            steps = range(step, min(step + options.log_every, options.steps))
            batches = [my_batch(shards, rows, options.seed, each) for each in steps]
            history = model.fit(((x, y) for x, y, _ in batches), shuffle=False, verbose=0)
            if not np.isfinite(history.history["loss"][0]):  # Before it can be saved.
                raise SystemExit("The loss is not finite. Lower learning_rate.")
            step = steps.stop
            report = {"from": steps.start, "to": step, "loss": history.history["loss"][0]}
            if options.list_examples:
                report["examples"] = [ids.tolist() for _, _, ids in batches]
            print(json.dumps(report), flush=True)
            if step - saved_at >= options.save_every or step == options.steps:
                checkpoints.save(step, args=ocp.args.StandardSave(state_of(model)))  # Every host.
                saved_at = step


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of shard-*.npz")
    parser.add_argument(
        "--checkpoints", required=True, help="a folder or bucket that all hosts share"
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save_every", type=int, default=100)
    parser.add_argument("--log_every", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=128, help="over all hosts")
    parser.add_argument("--learning_rate", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", type=int, default=0, help="1 on a machine that is in no cluster")
    parser.add_argument(
        "--list_examples", type=int, default=0, help="1 to print what each step read"
    )
    main(parser.parse_args())

# %% [markdown]
"""
## Two hosts equal one

On a TPU, `initialize()` learns about the other hosts from the machine. Elsewhere it reads three
environment variables: `KERAS_DISTRIBUTION_JOB_ADDRESSES`, `KERAS_DISTRIBUTION_NUM_PROCESSES` and
`KERAS_DISTRIBUTION_PROCESS_ID`. `start_processes` sets those, with addresses on this machine, and
starts the script once for each host. A machine that is in no cluster passes `--alone 1`, which
skips `initialize()`.

We train for ten steps as one host of eight devices, and again as two hosts of four. Then this
notebook, a third arrangement with a single device, restores both checkpoints and compares them.
"""

# %%
import keras
import orbax.checkpoint as ocp

program = runpy.run_path(script)  # The script's functions, without running it.


def start(hosts, checkpoints, steps, save_every):
    arguments = {
        "data": shards,
        "checkpoints": checkpoints.resolve(),
        "steps": steps,
        "save_every": save_every,
        "log_every": max(save_every // 10, 1),
        "batch_size": batch,
        "learning_rate": float(learning_rate or 0.1),
        "seed": seed,
        "alone": int(hosts == 1),
        "list_examples": 1,
    }
    logs = settings.new_folder("job")
    return nbhelpers.start_processes(script.read_text(), logs, hosts, arguments, "jax", 8 // hosts)


def model_in(checkpoints):
    with keras.device("cpu:0"), ocp.CheckpointManager(checkpoints.resolve()) as manager:
        net = program["build_model"]()
        program["restore"](manager, net)
    return net


alone, together = settings.new_folder("one-host"), settings.new_folder("two-hosts")
start(1, alone, steps=10, save_every=10).wait()
first_job = start(2, together, steps=10, save_every=10)
first_job.wait()
jobs = [first_job]  # Every job that has trained on two hosts.

one, two = model_in(alone), model_in(together)
gap = nbhelpers.largest_difference(one.get_weights(), two.get_weights())
taken = [int(each.optimizer.iterations) for each in (one, two)]
assert taken == [10, 10], f"Each job should have taken 10 steps, and they took {taken}."
if any([seed, batch_size, learning_rate, settings.preset == "full"]):
    # A ReLU that is tipped by the last digit can widen the gap.
    print(f"The gap is {gap:.1e}. We check it only for this page's own settings.")
else:
    assert gap < 1e-5, f"On two hosts, a weight is {gap:.1e} away from one host's."
    print("After ten steps, two hosts agree with one to 1e-5.")

# %% [markdown]
"""
Both hosts took part in writing that checkpoint. Orbax gives each its own folder inside it:
"""

# %%
writers = sorted(path.name for path in together.glob("10/*/ocdbt.process_*"))
print(writers)
assert len(writers) == 2, f"Both hosts should have written a part, and {len(writers)} did."

# %% [markdown]
"""
## Lose a host

With dozens of machines and days of training, one will fail or be taken away. The survivors cannot
go on, because the dead host held part of every batch. JAX gives up on a silent host after 100
seconds by default, and meanwhile you pay for idle chips. So a real job has a **supervisor**, such
as Kubernetes, that stops all the hosts when one ends and starts them again. Here `wait` stops them,
and we do the restarting.

We continue the two-host run, and kill host 1 about half way between two saves, with no chance to tidy up.
"""


# %%
def reports_of(job, host=0):
    lines = job.output(host).splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]


steps_in_a_pass = mnist.train_examples // batch
total = (epochs or 3) * steps_in_a_pass
save_every = total // 3

with start(2, together, total, save_every) as doomed_job:
    jobs.append(doomed_job)
    doomed_job.wait(until=lambda: len(reports_of(doomed_job)) >= 15)
    doomed_job.children[1].kill()
    killed = time.monotonic()
    try:
        doomed_job.wait()
    except nbhelpers.ProcessError as error:
        print(error)
    seconds_to_stop = time.monotonic() - killed
    still_running = sum(child.poll() is None for child in doomed_job.children)
assert not still_running, f"The supervisor left {still_running} process(es) running."
print("No process is still running.")

# %% [markdown]
"""
## Resume

Recovery is the same command again. The job starts from the last complete save, and trains the steps
since then a second time. Those are between the chart's dashed lines, where the second curve covers the first.
"""

# %% tags=["nbval-ignore-output"]
last_job = start(2, together, total, save_every)
last_job.wait()
if reports_of(last_job):  # If you run this cell again, nothing is left to train.
    jobs.append(last_job)

before, after = [each for job in jobs[:-1] for each in reports_of(job)], reports_of(jobs[-1])
killed_at, resumed_at = before[-1]["to"], after[0]["from"]
print(
    f"Killed after step {killed_at}, resumed from step {resumed_at}, finished at step {after[-1]['to']}."
)

curves = {"before the kill": before, "after resuming": after}
curves = {name: {each["to"]: each["loss"] for each in reports} for name, reports in curves.items()}
nbhelpers.plots.lines(
    curves,
    "Training on two hosts",
    "step",
    "loss",
    log="y",
    marks={"saved": resumed_at, "killed": killed_at},
)

final = model_in(together)
with keras.device("cpu:0"):
    logits = np.asarray(final(mnist.x_test))
    losses = keras.losses.sparse_categorical_crossentropy(mnist.y_test, logits, from_logits=True)
test_loss, test_accuracy = np.mean(losses), np.mean(logits.argmax(axis=1) == mnist.y_test)
print(f"On {len(logits):,} test images: loss {test_loss:.4f}, accuracy {test_accuracy:.4f}")

taken = int(final.optimizer.iterations)
assert taken == total, f"The job took {taken} steps in all, and not {total}."

# %% [markdown]
"""
## Who read what

The commonest mistake with many hosts raises no error: they all read the same examples, and you pay
for eight machines to do the work of one. So check. We collect what each host read at each step,
across all three jobs, and look at every complete pass.
"""

# %%
read = [{}, {}]  # For each host, the examples of each step. A step taken again replaces its record.
for job in jobs:
    for host in (0, 1):
        for report in reports_of(job, host):
            read[host].update(enumerate(report["examples"], report["from"]))

read_twice = []
for first in range(0, total, steps_in_a_pass):
    by_host = [
        np.concatenate([read[host][first + n] for n in range(steps_in_a_pass)]) for host in (0, 1)
    ]
    everything = np.concatenate(by_host)
    read_twice.append(len(everything) - len(set(everything)))
    print(
        f"Pass {len(read_twice)}: the hosts read {len(by_host[0]):,} and {len(by_host[1]):,} examples; read twice: {read_twice[-1]}"
    )
assert not any(read_twice), f"Examples read twice in each pass: {read_twice}. Deal out the shards."

# %% [markdown]
"""
The few examples that do not fill a last batch wait for the next pass, which has a new order.

## On a real slice

**We have not run these commands.** They follow Google's guide,
[Run JAX code on TPU slices](https://cloud.google.com/tpu/docs/jax-pods). You need a Google Cloud
project with TPU quota, and a bucket that the slice may write to. **A slice is billed from when it
is created until it is deleted**, whether or not it is working.

`v5litepod-16` is the Cloud's name for v5e-16: four hosts of four chips. Run this in bash, in the
lesson's output folder, with your own project and bucket, and with the folder of shards that was
printed above. `--worker=all` repeats a command on every host.

The price is by the chip and the hour, so this slice costs sixteen times the figure on
[Google's price list](https://cloud.google.com/tpu/pricing). `--spot` asks for **Spot** machines,
which cost much less and can be taken away at any moment. That suits a script that resumes: delete
the slice, repeat the commands, and the same `--checkpoints` path carries the run on.

First install `gcloud`, run `gcloud auth login`, and enable the Cloud TPU API. Then run these one at
a time, since some ask questions.

```bash
WHERE="--project=YOUR_PROJECT --zone=europe-west4-b"

gcloud compute tpus tpu-vm create my-slice $WHERE --spot \
    --accelerator-type=v5litepod-16 --version=v2-alpha-tpuv5-lite

# The first ssh makes a key. Copying to several hosts at once needs it in the ssh agent.
gcloud compute tpus tpu-vm ssh my-slice $WHERE --command=true
eval "$(ssh-agent)" && ssh-add ~/.ssh/google_compute_engine
gcloud compute tpus tpu-vm scp --recurse train_on_slice.py shards-1 my-slice: $WHERE --worker=all

# The image's own Python may be too old for Keras, so uv fetches another.
gcloud compute tpus tpu-vm ssh my-slice $WHERE --worker=all --command='
    pip install uv && python3 -m uv venv --python 3.12 env &&
    python3 -m uv pip install --python env/bin/python \
        "jax[tpu]==0.10.2" keras==3.16.0 "numpy<2.6" orbax-checkpoint==0.12.13 gcsfs'

gcloud compute tpus tpu-vm ssh my-slice $WHERE --worker=all \
    --command='env/bin/python train_on_slice.py --data shards-1 --checkpoints gs://YOUR_BUCKET/run-1'

gcloud compute tpus tpu-vm delete my-slice $WHERE
```

The checkpoints go to a bucket because the hosts share no disk, and their disks go when the slice
does. Google now only maintains this interface, and sends TPU7x and later to Compute Engine or
GKE. Those create the machines differently, and you still start one script on every host.

## Exercise

Find the bugs. A colleague's data is one array, and this function should give each host its rows for
one pass: shuffled anew in each pass, with no row going to two hosts. Their job learns more slowly
than it should, and with some data sets it hangs at the end of a pass. There are two mistakes.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def my_rows(count, host, hosts, pass_number):
    order = np.random.default_rng([host, pass_number]).permutation(count)
    return order[host::hosts]


nbhelpers.exercises.check(my_rows)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def my_rows(count, host, hosts, pass_number):
    # All hosts must shuffle alike, or their slices of the order overlap.
    order = np.random.default_rng(pass_number).permutation(count)
    # A host with one row more may take one step more, and wait there for ever.
    return order[: count - count % hosts][host::hosts]


nbhelpers.exercises.check(my_rows)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Every host runs the same script, takes the same number of steps, and joins in every save.
- Make each batch a function of the seed and the step. Then resuming is exact, and you can check
  many hosts against one.
- Let a supervisor restart the job, and delete the slice when it is done.

Next: [19. Why is it slow?](19_why_is_it_slow.ipynb)
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
by_epoch = {}
for step, value in (curves["before the kill"] | curves["after resuming"]).items():
    by_epoch.setdefault((step - 1) // steps_in_a_pass + 1, []).append(value)
results = nbhelpers.save_results(
    settings,
    data=mnist,
    test=(test_loss, test_accuracy, len(logits)),
    device="cpu",
    chip=None,
    replicas=8,
    model="mlp",
    steps=final.optimizer.iterations.numpy(),
    steps_per_epoch=steps_in_a_pass,
    history={"epoch": list(by_epoch), "loss": [np.mean(each) for each in by_epoch.values()]},
    early_weight_gap=gap,
    checkpoint_writers=len(writers),
    seconds_to_stop=seconds_to_stop,
    processes_left=still_running,
    killed_at=killed_at,
    resumed_at=resumed_at,
    read_twice=read_twice,
)
