# %% [markdown]
"""
# 19. Why is it slow?

Your program trains, and it is nowhere near as fast as the chip's ratings promised. Where does the
time go?

Often it does not go to the chip at all, because the chip is waiting for its host. You will take one
slow program, record what it does, and mend it in three steps, with a measurement after each. Then
you will learn how to see whether a real chip is busy, and how full it is. The tools are JAX's and
Keras's own, with Google's Grain for input, and none of them needs TensorFlow. Take
[lesson 13](13_keras_on_jax.ipynb) and [lesson 15](15_jax_custom_loop.ipynb) first. This one takes
a minute or two on a CPU.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (the sample, if it is installed), full (a download) or auto
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "19_why_is_it_slow", globals(), backend="jax", extras=["grain"], tf_data=False
)

# %%
import contextlib
import io
import logging
import math
import os
import re
import time
import warnings
from importlib import resources

import jax
import keras
import matplotlib.pyplot as plt
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

# Hide two harmless notices that the versions on Colab print.
warnings.filterwarnings("ignore", "builtin type event_stats")
logging.disable(logging.WARNING)
import grain

logging.disable(logging.NOTSET)

devices = jax.devices(settings.device)
if settings.device == "cpu":
    devices = devices[:replicas]
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))

on_cpu = settings.device == "cpu"
hardware = "logical CPU devices, not a TPU" if on_cpu else devices[0].device_kind
print(f"{len(devices)} device(s): {hardware}.")

# %% [markdown]
"""
## The slow program

Sentences, sounds and molecules all come in different lengths, and we want data that does too. So we
turn each MNIST digit into the list of its inked pixels, numbered from 1. Those numbers stand in for
the **tokens** of a text, the numbered words that a language model reads. A fat 0 is a long row and
a thin 1 is a short one. We are here to time the program, so a few batches are enough.
"""

# %%
sample = resources.files("nbhelpers") / "samples" / "mnist.npz"
if settings.preset == "quick" and sample.is_file():
    file, source = sample, "bundled sample"
    print("Reading the course's sample of MNIST, not all of it.")
else:
    url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
    file = os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url)
    source = ".npz file"

steps, batch_size = 12, math.ceil(64 / len(devices)) * len(devices)
with np.load(file) as mnist:
    images, labels = mnist["x_train"][: steps * batch_size], mnist["y_train"]
rows = [np.flatnonzero(image > 127) + 1 for image in images]
print(f"{len(rows):,} rows, of {min(map(len, rows))} to {max(map(len, rows))} tokens")

# %% [markdown]
"""
Real data sets are seldom in memory, so `read` fetches one example at a time. **Its `sleep` is a
stand-in for a slow disk or a storage bucket**, and it is the only pretence in this lesson.

A **`PyDataset`** is Keras's way to feed `fit` from plain Python: you say how many batches there
are, and how to make the one with a given number. A batch has to be a rectangle, so `padded` fills
the rows with zeros up to the longest, and `mask_zero` makes the model ignore them. The
`TraceAnnotation` changes nothing; it puts a name on those lines for the next section.
"""


# %%
def read(index):
    time.sleep(0.0025)  # A stand-in for a slow disk or bucket.
    return rows[index], labels[index]


def padded(examples):
    tokens, digits = zip(*examples, strict=True)
    return keras.utils.pad_sequences(tokens, padding="post"), np.int32(digits)


class Batches(keras.utils.PyDataset):
    def __init__(self, pad, count=steps, **options):
        super().__init__(**options)
        self.pad, self.count = pad, count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        with jax.profiler.TraceAnnotation("read a batch"):
            first = number % steps * batch_size  # A larger count goes round again.
            return self.pad([read(first + row) for row in range(batch_size)])


def new_model():
    keras.utils.set_random_seed(seed)
    net = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(28 * 28 + 1, 256, mask_zero=True),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    net.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    # Build the optimizer and the loss now. Step 2 says why.
    net.optimizer.build(net.trainable_variables)
    net.compute_loss(y=np.zeros(1), y_pred=np.ones((1, 10)))
    return net


def train(net, batches, count=steps):
    history = net.fit(batches, steps_per_epoch=count, shuffle=False, verbose=0)
    return history.history["loss"][-1]


# %% [markdown]
"""
## Record a trace

Guesses about speed are often wrong, so look before you change anything. A **profiler** notes when
each piece of work starts and ends, on the host and on the devices, and its record is a **trace**.
(This has nothing to do with the tracing that `jax.jit` does.) `jax.profiler.trace` records whatever
runs inside it. By default it also notes every Python call, which slows the program and buries the
rest, so we switch that off.

`ProfileData` reads the file back. A trace has a **plane** for the host and for each chip, a plane
has **lines**, such as one for each thread, and a line has **events**, each with a name, a start and
a duration. We keep three kinds: our own annotation, JAX's compiles, and the **ops**, the pieces of
a compiled program that a device runs.

A TPU's ops are on the line `XLA Ops` of a plane such as `/device:TPU:0`. We took those names from
the source of XLA, JAX's compiler, and **have not run that branch**. A CPU has no plane of its own, so
its ops are among the host's events, marked `hlo_op`, which is XLA's name for an op.
"""


# %%
def record(net, batches):
    """Train under the profiler, and return each kind of work as (start, end) pairs."""
    folder, options = settings.new_folder("trace"), jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        train(net, batches, len(batches))

    [file] = folder.rglob("*.xplane.pb")
    spans = {"host reads": [], "host compiles": [], "device computes": []}
    for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
        for line in plane.lines:
            for event in line.events:
                if kind := kind_of(plane, line, event):
                    spans[kind].append((event.start_ns / 1e9, event.end_ns / 1e9))
    return {kind: joined(pairs) for kind, pairs in spans.items() if pairs}


def kind_of(plane, line, event):
    if plane.name.startswith("/device:TPU:"):
        return "device computes" if line.name == "XLA Ops" else None
    if "hlo_op" in dict(event.stats):
        return "device computes"
    kinds = {"read a batch": "host reads", "backend_compile_and_load": "host compiles"}
    return kinds.get(event.name)


def joined(spans):
    """Threads and devices work side by side, so join the spans that overlap."""
    blocks = []
    for start, end in sorted(spans):
        if blocks and start <= blocks[-1][1]:
            blocks[-1][1] = max(blocks[-1][1], end)
        else:
            blocks.append([start, end])
    return blocks


def draw(trace, title):
    with plt.rc_context({"patch.linewidth": 0, "path.snap": False}):  # For thin blocks.
        nbhelpers.plots.timeline(trace, title, "seconds")


# %% [markdown]
"""
A trace grows quickly, so record only a few steps. Here are the program's first four. Time runs to
the right, and a block means that the work of its row is going on. **Before you read on, what looks
wrong?** There are two things to find.
"""

# %%
draw(record(new_model(), Batches(padded, count=4)), "The first four steps")

# %% [markdown]
"""
The bottom row is the only one in which the model learns, and it is nearly empty. The rows above it say why.

1. **The host compiles again and again.** We expected one long compile at the start, and there is
   one before every step. (Any slivers are small programs of Keras's own.)
2. **The host reads one batch at a time**, and each read takes far longer than the step that uses
   it.

In the stretches where all three rows are empty, Python is turning the step into a program for the
compiler. Mend the largest cost first, and change one thing at a time.

## Step 1: stop recompiling

JAX will tell you what it compiles. Inside `with jax.log_compiles():` it logs each compile. Look for the
lines that say `Compiling jit(train_step)`. Each lists the shapes of the arguments, with the weights first
and your batch at the end. They are very long, so here we collect the log and pick out the batch's shape.

We also start a clock, and that needs care. JAX's calls are **asynchronous**: each one queues its
work and returns at once, so a clock that stops there has timed only the queueing. Wait for the
result first, with `jax.block_until_ready(result)` or by reading it. `fit` has already waited when
it returns, because it reports the loss as a Python number.
"""


# %%
@contextlib.contextmanager
def compile_log():
    logger, log = logging.getLogger("jax"), io.StringIO()
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [logging.StreamHandler(log)], False
    try:
        with jax.log_compiles():
            yield log
    finally:
        logger.handlers, logger.propagate = before


def measure(batches):
    """Run the whole program. A new model has nothing compiled, as after a restart."""
    net, start = new_model(), time.perf_counter()
    with compile_log() as log:
        loss = train(net, batches)
    seconds, text = time.perf_counter() - start, log.getvalue()
    shapes = re.findall(r"Compiling jit\(train_step\).*(int32\[\d+,\d+\])", text)
    compiles = re.findall(r"XLA compilation of jit\(train_step\) in (\S+) sec", text)
    return {
        "seconds": seconds,
        "compile_seconds": sum(map(float, compiles)),
        "shapes": shapes,
        "from_disk": text.count("cache hit for 'jit_train_step'"),
        "loss": loss,
        "net": net,
    }


def report(run):
    print(
        f"{run['seconds']:.1f} s in all, and {run['compile_seconds']:.1f} s of it",
        end=" ",
    )
    print(f"to compile or load {len(run['shapes'])} programs")


# %% tags=["nbval-ignore-output"]
as_written = measure(Batches(padded))
report(as_written)
print("The first were for tokens of", ", ".join(as_written["shapes"][:4]))

# %% [markdown]
"""
There is the cause. A compiled program is tied to its shapes, and each batch is as wide as its own
longest row, so nearly every batch is a new shape. That is a **recompile**, and for a large model
each one can take minutes. When the shapes look alike and JAX still compiles, set
`jax.config.update("jax_explain_cache_misses", True)`, and it will say what changed, and where.

Padding every batch to the longest row that could ever come, 784 tokens, would leave one shape, but
the chip would spend nearly all of its time on zeros. **Length buckets** are the compromise: allow a few widths, and pad each
batch up to the next of them. Ours are the multiples of 64.
"""


# %% tags=["nbval-ignore-output"]
def padded_to_bucket(examples):
    tokens, digits = padded(examples)
    return np.pad(tokens, [(0, 0), (0, -tokens.shape[1] % 64)]), digits


in_buckets = measure(Batches(padded_to_bucket))
report(in_buckets)
print("They were for tokens of", ", ".join(in_buckets["shapes"]))

# %% [markdown]
"""
On a single device the first shape may be listed twice. The first step changes the sharding that JAX
has noted for the weights, and that costs one more compile.

A faster program is no use if it learns something else. The mask should hide the extra zeros, so
check that the loss is what it was.
"""


# %%
tolerance = 1e-5 if on_cpu else 1e-2  # A TPU rounds, as the next lesson shows.


def check_loss(name, run):
    gap = abs(run["loss"] - as_written["loss"])
    assert gap < tolerance, f"With {name}, the loss has changed by {gap:.1e}."
    print(f"With {name}, the loss is the same to {tolerance}.")


many, few = len(as_written["shapes"]), len(in_buckets["shapes"])
assert few < many / 2, f"Buckets need {few} compiles, and should need under half of {many}."
print("Buckets need under half of the compiles.")
check_loss("buckets", in_buckets)

# %% [markdown]
"""
## Step 2: keep the device fed

Compiling is paid for once, but a slow read is paid for at every step. To see it alone, we record
another epoch of the model that we have just trained, whose programs are already compiled.
"""

# %%
# That change of sharding can cost one more compile here, so keep it out of the trace.
train(in_buckets["net"], Batches(padded_to_bucket, count=1), count=1)
starved = record(in_buckets["net"], Batches(padded_to_bucket))
draw(starved, "Starved: one reader")

# %% [markdown]
"""
This is a **starved** device, and the picture is worth remembering: a comb, in which each
tooth waits for a read to end. A faster chip would only make the comb's teeth thinner.

Our reader spends its time waiting, and several can wait at once. With `workers`, a `PyDataset`
makes that many batches at a time, each in its own thread, and queues them ahead of the step. That
is called **prefetching**. The queue limits how far ahead they can work, so we give it a place for
each. Here are both traces on one axis, and the second has **eight times as many steps**, so that the
readers have time to settle.
"""


# %%
def prefetched(count=steps):
    return Batches(padded_to_bucket, count, workers=16, max_queue_size=16)


healthy = record(in_buckets["net"], prefetched(8 * steps))
both = {f"one reader: {kind}": spans for kind, spans in starved.items()}
both |= {f"16 readers: {kind}": spans for kind, spans in healthy.items()}
draw(both, "Starved above, healthy below")

# %% [markdown]
"""
In a **healthy** trace the device waits for its first batch, and then its steps follow each other closely.
The host reads all the while, and a short gap remains wherever the device has emptied the queue. We can
put a number on the gaps: the time in which the device did nothing, between its first op and its last,
divided by the number of steps.
"""


# %% tags=["nbval-ignore-output"]
def idle_ms(trace, count):
    blocks = trace["device computes"]
    busy = sum(end - start for start, end in blocks)
    return 1000 * (blocks[-1][1] - blocks[0][0] - busy) / count


idle = {"starved": idle_ms(starved, steps), "healthy": idle_ms(healthy, 8 * steps)}
print(f"Idle for {idle['starved']:.0f} ms a step, and now for {idle['healthy']:.0f} ms")
with_workers = measure(prefetched())
report(with_workers)

# %% [markdown]
"""
How many workers do you need? At least the time to read a batch divided by the time of a step. If the steps come in bursts, even sixteen are too few. A TPU should finish so small a step far sooner than
a CPU does, so expect it to need more. Threads help when the reader waits, or works inside a library such as NumPy. Only one thread
can run Python code at a time, so if your own Python is the slow part, do that work once before
training. `use_multiprocessing=True` also gets round it, but JAX then warns that the processes can deadlock.

One detail matters only when you compare runs exactly. If the optimizer or the loss has not yet made its
variables, `fit` in Keras 3.13 to 3.16 peeks at a batch to build it. The workers read ahead during that
peek and then start again, so the first epoch can see some batches twice and miss others. That
hardly matters in a long run, but it would spoil our comparison, so `new_model` builds both first.

### The same with Grain

A `PyDataset` leaves it to you to shuffle the examples and to put them in batches. **Grain** is Google's
input library for JAX, and does both. It comes with Colab's TPU runtime, and
`fit` takes its data sets directly. You start from anything that has a length and an index, and
chain the stages. `to_iter_dataset` is where the threads begin to read ahead. Its buffer counts examples,
and not batches.

We leave the order alone, so that we can compare the loss. For real training, put
`.shuffle(seed).repeat()` after the source, and give `fit` its `steps_per_epoch`. Without `repeat`, every
epoch has the same order. [Lesson 7](07_input_pipeline.ipynb) does this job with tf.data.
"""

# %% tags=["nbval-ignore-output"]
grain_batches = (
    grain.MapDataset.source(range(len(rows)))
    .map(read)
    .to_iter_dataset(grain.ReadOptions(num_threads=16, prefetch_buffer_size=128))
    .batch(batch_size, drop_remainder=True, batch_fn=padded_to_bucket)
)
with_grain = measure(grain_batches)
report(with_grain)

# %%
check_loss("workers", with_workers)
check_loss("Grain", with_grain)

# %% [markdown]
"""
## Step 3: keep the compiled programs

The compiles that remain are ones that we need, but we pay for them again whenever the program
starts, and a free runtime restarts often. JAX's **compile cache** saves each compiled program in a
folder, and looks there before it compiles. The first run finds the cache **cold**, or empty, and
fills it. Later runs find it **warm**.

In your own program, put these two lines at the top. Without the second, JAX saves only the programs that
took a second or more to compile.

```python
jax.config.update("jax_compilation_cache_dir", "my-cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
```

To check, run it again under `jax.log_compiles()`, and look for `cache hit`. The next cell is longer only
because it switches the cache off again afterwards.
"""


# %% tags=["nbval-ignore-output"]
@contextlib.contextmanager
def cache_in(folder):
    wanted = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in wanted}
    try:
        set_cache(wanted)
        yield
    finally:
        set_cache(before)


def set_cache(options):
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


cache_folder = settings.new_folder("compile-cache")
with cache_in(cache_folder):
    cold = measure(prefetched())
    warm = measure(prefetched())
for name, run in (("Cold", cold), ("Warm", warm)):
    print(f"{name}:", end=" ")
    report(run)

# %%
assert cold["from_disk"] == 0, f"The empty cache gave {cold['from_disk']} program(s)."
assert warm["from_disk"] == len(warm["shapes"]) > 0, (
    f"Only {warm['from_disk']} of {len(warm['shapes'])} programs came from the warm cache."
)
print("Cold, no program came from the disk. Warm, every program did.")
check_loss("a warm cache", warm)

# %% [markdown]
"""
A warm start is not free, because JAX still has to trace the step to know which program to look
for. A change to the model, a shape, the kind of chip or the version of JAX makes it compile afresh,
so a cache that you fill on a laptop is no use to a TPU.

The folder has to outlive the runtime. We have not tried these places ourselves:

| On | Keep the cache in |
| --- | --- |
| Colab | A folder of your mounted Drive, since the runtime's own disk goes when it does |
| Kaggle | A folder under `/kaggle/working`, with the notebook's Persistence set to keep files |
| A TPU VM | Its own disk, or a `gs://` bucket if the VM may be replaced or there are several hosts. A bucket needs the `etils` package |

[JAX's guide](https://docs.jax.dev/en/latest/persistent_compilation_cache.html) warns that whoever
can write to that folder can run code on your machine, so keep it to yourself.

## What each step bought

One timing can be unlucky, because other programs share the machine. So every version takes one
more turn, and we keep its better time. Each bar includes the steps above it.
"""

# %% tags=["nbval-ignore-output"]
turns = {
    "as written": [as_written, measure(Batches(padded))],
    "1. length buckets": [in_buckets, measure(Batches(padded_to_bucket))],
    "2. prefetching": [with_workers, measure(prefetched())],
}
with cache_in(cache_folder):
    turns["3. a warm cache"] = [warm, measure(prefetched())]

seconds = {name: min(run["seconds"] for run in runs) for name, runs in turns.items()}
nbhelpers.plots.bars(seconds, "The whole program, after each step", "seconds", digits=1)
slowest, *_, mended = seconds.values()
print(f"On this machine, the mended program is {slowest / mended:.1f} times as fast.")

# %% [markdown]
"""
The model and its loss never changed; all that we removed was waiting. Our run is short, so
compiling looms large in it. In a run of hours, the reading would matter most. If a trace still
shows gaps when the batches are ready, the cost is in the calls themselves, and
[lesson 15](15_jax_custom_loop.ipynb) shows how to run many steps in one call.

## On a real chip: is it busy, and how full is it?

**We have not run this section on a TPU.** It follows each tool's own documentation.

A chip has its own memory, called **HBM** (high-bandwidth memory), and `memory_stats()` reports on
it. Ask after a few training steps, and read the peaks, since it is the peak that has to fit. If
there is plenty of room, a larger batch will often use the chip better.
"""

# %% tags=["nbval-ignore-output"]
stats = devices[0].memory_stats()
if stats:
    for name in ("bytes_in_use", "peak_bytes_in_use", "peak_bytes_reserved"):
        print(f"{name}: {stats.get(name, 0) / 2**30:.2f} GiB")
    print(f"The chip has {stats['bytes_limit'] / 2**30:.2f} GiB.")
else:
    print("This device keeps no memory statistics. A TPU does.")

# %% [markdown]
"""
Users report that on a TPU `peak_bytes_in_use` can leave out a step's temporary arrays, so look at
`peak_bytes_reserved`, the memory that was set aside for programs, too, and confirm a close call with XProf, below.

To watch a run from outside, use [`tpu-info`](https://docs.cloud.google.com/tpu/docs/tpu-info-cli).
It has figures only while a program is using the chip, so run it in a terminal on the same machine
while you train. Users report that on Kaggle it shows only N/A, so record a trace there.

```bash
pip install tpu-info
tpu-info --streaming --rate 2  # Refreshes every two seconds.
```

| It shows | Which means | If it is low |
| --- | --- | --- |
| Duty cycle | The share of the time in which the chip was working, like the bottom row of our traces | The chip is waiting for the host. Record a trace |
| TensorCore utilization | How much of the chip's arithmetic is in use. A TensorCore is the part that computes | With a high duty cycle, the ops are small or wait for memory. Try a larger batch, and [bfloat16](08_fashion_cnn.ipynb) |
| HBM usage | The memory in use, beside the total | There may be room for a larger batch |

When the chip is busy and the step is still slow, you need to know which ops take the time.
**XProf** is [the viewer for JAX's traces](https://docs.jax.dev/en/latest/profiling.html). Its Trace
Viewer is our timeline with every op named, and its Memory Profile shows the memory through a step.
Colab's TPU runtime does not come with it, but it needs no chip, so you can download a trace's
folder and open it on your laptop. Each of our traces has left one.

```bash
pip install xprof
xprof --port 8791 outputs/19_why_is_it_slow/trace-1  # Then open localhost:8791.
```

## Exercise

Our buckets waste work, because one long row widens its whole batch. It is better to put rows of
like length together. Write `bucketed`, which sends each row to the narrowest of `widths` that holds
it, pads it with zeros at the end, and returns a list of arrays of `size` rows each. The widths are
in rising order. Cut a row that is too long for them all to the widest, and leave out each width's last,
short batch. (For training, you would carry each row's label along with it.)
"""


# %% tags=["exercise", "nbval-ignore-output"]
def bucketed(rows, widths, size):
    return None  # Your answer goes here.


nbhelpers.exercises.check(bucketed)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def bucketed(rows, widths, size):
    batches, waiting = [], {width: [] for width in widths}
    for row in rows:
        row = row[: widths[-1]]
        width = min(width for width in widths if width >= len(row))
        waiting[width].append(np.pad(row, (0, width - len(row))))
        if len(waiting[width]) == size:
            batches.append(np.stack(waiting[width]))
            waiting[width] = []
    return batches  # A short batch would be one more shape to compile.


nbhelpers.exercises.check(bucketed)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Record a few steps with `jax.profiler.trace` before you change anything. Gaps in the device's row
  mean that the host is the problem.
- Count your compiles with `jax.log_compiles`, and pad to a few lengths so that there are few.
- Read ahead and in parallel, with a `PyDataset`'s `workers` or with Grain.
- Keep the compile cache in a folder that outlives the runtime.
- Wait for the result before you stop a clock, and check that each mend leaves the loss alone.

To look for recompiles and slow input in a script of your own before you have a chip, **rehearse** it:
`nbhelpers rehearse train.py` runs it briefly, as if on a TPU. The next lesson shows how.

Next: [20. Why is it wrong?](20_why_is_it_wrong.ipynb)
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
runs = {name: first for name, (first, _) in turns.items()}
runs |= {"Grain": with_grain, "a cold cache": cold}
results = nbhelpers.save_results(
    settings,
    data=f"mnist ({source})",
    train_examples=len(rows),
    replicas=len(devices),
    batch_size=batch_size,
    steps=steps,
    seconds=seconds,
    idle_ms_a_step=idle,
    compiles={name: len(run["shapes"]) for name, run in runs.items()},
    cache_hits={"cold": cold["from_disk"], "warm": warm["from_disk"]},
    cache_seconds={"cold": cold["compile_seconds"], "warm": warm["compile_seconds"]},
    loss_gap=max(abs(run["loss"] - as_written["loss"]) for run in runs.values()),
)
