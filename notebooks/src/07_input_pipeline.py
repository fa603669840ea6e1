# %% [markdown]
"""
# 7. Feed the device

A step that takes 2 ms on 1,024 examples needs half a million examples a second from the host. How
many does your pipeline deliver?

You will speed up a textbook pipeline one change at a time, write and read a data set in files,
catch a step that waits for its input, and set the result against that need. The `quick` preset takes
under a minute on a CPU.

tf.data runs on the host and feeds both Keras backends, so all of this applies to JAX too.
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

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("07_input_pipeline", globals())  # Before Keras is imported.

# %%
import os
import time

import keras
import numpy as np
import tensorflow as tf

strategy = settings.connect()

# %%
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(
    settings, mnist, strategy.num_replicas_in_sync, for_fit=False, optimizer="Adam"
)
print(mnist, plan, sep="\n")

# %% [markdown]
"""
## Data in files

Real data sets live in files. A **TFRecord** file is a sequence of byte strings, usually
`tf.train.Example` messages. We store each digit as a PNG, as TensorFlow Datasets does, and deal
the examples out over several files. Like the pieces of any split thing, these are called **shards**.
"""


# %%
def to_record(image, label):
    png = tf.io.encode_png(image).numpy()
    features = {
        "image": tf.train.Feature(bytes_list=tf.train.BytesList(value=[png])),
        "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[label])),
    }
    return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()


shard_count = 8
files = [str(settings.draft / f"train-{n}-of-{shard_count}.tfrecord") for n in range(shard_count)]
for shard, file in enumerate(files):
    with tf.io.TFRecordWriter(file) as writer:
        for row in range(shard, mnist.train_examples, shard_count):
            writer.write(to_record(mnist.x_train[row], mnist.y_train[row]))


def decode(record):
    spec = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    example = tf.io.parse_single_example(record, spec)
    image = tf.ensure_shape(tf.io.decode_png(example["image"]), (28, 28, 1))  # A static shape.
    return image, tf.cast(example["label"], tf.int32)


def scale(images, labels):
    return tf.cast(images, tf.float32) / 255, labels


first_image, first_label = next(iter(tf.data.TFRecordDataset(files).map(decode)))
assert np.array_equal(first_image, mnist.x_train[0]), "The first image changed in its file."
print("The first image came back unchanged.")

# %% [markdown]
"""
Our shards are tiny. For real data aim at **about 100 MB a file**, and several files for each
host. Opening a file in cloud storage is slow, so thousands of small files starve a TPU, while a
few huge ones cannot be shared out or shuffled.

## Do less work

With every switch off, this is the textbook pipeline: decode and scale each example, shuffle,
repeat and batch. Two changes remove work that it does for every example.

1. **Cache** keeps the decoded examples in memory after the first pass. It goes before the
   shuffle, or every epoch would have the same order.
2. **Batching before `map`** calls `scale` once a batch instead of once an example.

tf.data makes some such changes by itself. We switch those off, so that each bar shows one change of ours.
A textbook pipeline of your own starts out faster than this one, and so has less to gain.
"""


# %%
def build(cache=False, batch_first=False, prefetch=False):
    dataset = tf.data.TFRecordDataset(files).map(decode)
    if cache:
        dataset = dataset.cache()
    if not batch_first:
        dataset = dataset.map(scale)
    dataset = dataset.shuffle(1000, seed=seed).repeat()
    dataset = dataset.batch(plan.batch_size, drop_remainder=True)
    if batch_first:
        dataset = dataset.map(scale)
    if prefetch:
        dataset = dataset.prefetch(2)

    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


# %% [markdown]
"""
We time each pipeline alone, with no model, after a first pass that fills the cache. A faster
pipeline is only worth having if it delivers the same data, so we check that too.
"""


# %%
def after_one_pass(dataset):
    iterator = iter(dataset.skip(mnist.train_examples // plan.batch_size + 1))
    return iterator, next(iterator)[0]


def examples_a_second(iterator):
    seconds = nbhelpers.time_call(lambda: [next(iterator) for _ in range(20)], repeats=7)
    return 20 * plan.batch_size / seconds


pipelines = {
    "textbook": build(),
    "+ cache": build(cache=True),
    "+ batch before map": build(cache=True, batch_first=True),
}
speeds, first_batches = {}, []
for name, dataset in pipelines.items():
    iterator, images = after_one_pass(dataset)
    speeds[name] = examples_a_second(iterator)
    first_batches.append(images)

same_batches = all(np.array_equal(images, first_batches[0]) for images in first_batches)
assert same_batches, (
    "The three pipelines deliver different batches, so their speeds do not compare."
)
print("All three deliver the same batch.")
nbhelpers.plots.bars(speeds, "What the pipeline alone can deliver", "examples a second")

# %% [markdown]
"""
## Overlap what is left

Data that is too large to cache has to be decoded on every pass. But the host need not do that while
the device waits. **Prefetch** prepares the next batches in the background, during the step.

To watch it, we let a sleep stand in for the accelerator's step, since that leaves the host free, as
a TPU would. We make it a little longer than the textbook pipeline needs for a batch, and note when
each wait and each step begins and ends.
"""

# %%
step_seconds = 1.5 * plan.batch_size / speeds["textbook"]


def eight_steps(dataset):
    iterator, waits, steps = iter(dataset), [], []
    next(iterator)  # Opening the files and filling the shuffle buffer happen only once.
    began = time.perf_counter()
    for _ in range(8):
        asked = 1000 * (time.perf_counter() - began)
        next(iterator)
        received = 1000 * (time.perf_counter() - began)
        time.sleep(step_seconds)
        waits.append((asked, received))
        steps.append((received, 1000 * (time.perf_counter() - began)))
    return waits, steps


rows, waiting = {}, {}
for name, dataset in (("textbook", build()), ("with prefetch", build(prefetch=True))):
    tries = [eight_steps(dataset) for _ in range(5)]
    waits, steps = min(tries, key=lambda each: each[1][-1])  # The least disturbed.
    rows |= {f"{name}: waiting for the host": waits, f"{name}: the device works": steps}
    waiting[name] = 100 * sum(end - start for start, end in waits) / steps[-1][1]
nbhelpers.plots.timeline(rows, "Eight simulated steps", "milliseconds")

# %% [markdown]
"""
Without prefetch the host and the device take turns. With it, only the first batch is waited for.

A step that waits is called **input-bound**, and a faster chip would only wait longer. Prefetch
cures that only while the host makes a batch faster than the device uses one. Beyond that, you need
**parallelism**: `num_parallel_calls` decodes on several threads.

## The pipeline to keep

This version streams, so its memory does not grow with the data. `repeat` comes before `batch`, so no
example is dropped between epochs, and `drop_remainder` only serves to fix the shape. The price of one
endless stream is that passes blend in the shuffle buffer: every example is read equally often, but an
epoch is no longer each of them exactly once.

It is also ready for a slice of several hosts, where each should read only its own files. For that you
give the strategy a function in place of a dataset. `distribute_datasets_from_function` calls it once on
each host, with an **input context** that says how many hosts there are, which one this is, and how large
one replica's batch is. That method is TensorFlow's, and on JAX `connect` adds one like it. In your own JAX
code, do without the context: leave out `shard` on one host, and batch by the global batch.
"""


# %%
def host_dataset(context, threads=tf.data.AUTOTUNE):
    names = tf.data.Dataset.from_tensor_slices(files)
    names = names.shard(context.num_input_pipelines, context.input_pipeline_id)
    return (
        names.shuffle(len(files), seed=seed)
        .repeat()
        .interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=tf.data.AUTOTUNE)
        .shuffle(10_000, seed=seed)
        .map(decode, num_parallel_calls=threads)
        .batch(context.get_per_replica_batch_size(plan.batch_size), drop_remainder=True)
        .map(scale)
        .prefetch(tf.data.AUTOTUNE)
    )


# %% [markdown]
"""
Does it meet the need that we began with? We time it on one host, with and without the parallel decoding.
"""

# %% tags=["nbval-ignore-output"]
NEED, one_host = 1024 / 0.002, tf.distribute.InputContext()

kept = {}
for name, threads in (("one thread decodes", None), ("all cores decode", tf.data.AUTOTUNE)):
    iterator, _ = after_one_pass(host_dataset(one_host, threads))
    kept[name] = examples_a_second(iterator)
kept["cached, from above"] = speeds["+ batch before map"]
title = "The pipeline to keep, against a step of 2 ms"
nbhelpers.plots.bars(kept | {"the need": NEED}, title, "examples a second", flagged=["the need"])

cores_needed = os.cpu_count() * NEED / kept["all cores decode"]
print(
    f"This machine has {os.cpu_count()} cores. Streaming would need about {cores_needed:.0f} like them."
)

# %% [markdown]
"""
Two cores, as in the stored run, are far from enough, and with so few, more threads gain little or nothing. A TPU's
host has dozens of cores for this reason. If the sum for your own data asks for more than the host has,
take work out of the pipeline: cache it, or store the examples already decoded.

Now train from the files. `nbhelpers.train` runs a compiled model's own step, many to a call.
"""

# %% tags=["nbval-ignore-output"]
keras.utils.set_random_seed(seed)
with strategy.scope():
    net = nbhelpers.build_model(plan.model)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(keras.optimizers.Adam(plan.learning_rate), loss)

batches = strategy.distribute_datasets_from_function(host_dataset)
run = nbhelpers.train(
    net,
    batches,
    plan.steps,
    steps_per_execution=plan.steps_per_execution,
    report_every=plan.steps_per_epoch,
)
test = nbhelpers.score(nbhelpers.predict(net, mnist.x_test, scale_pixels=True), mnist.y_test)
print(f"After {run.step} steps from the shards: test {test}")

# %% [markdown]
"""
When must the files be in a **bucket**, a folder in Google's cloud storage? A TPU VM, as in Colab and Kaggle, reads its own disk. The
other hosts of a large slice cannot see your disk, so there the file names must start with
`gs://`. The code stays the same. To reach a private bucket from Colab, first run
`from google.colab import auth` and `auth.authenticate_user()`.

## Other file formats

TFRecord is a convenience, not a requirement. Text with one example to a line, and binary records
of a fixed size, stream just as well. What to avoid is Python in the pipeline (`from_generator`,
`py_function`), which is slow and cannot run on a remote host. If your loader has to be Python, or your
runtime has no TensorFlow, [lesson 19](19_why_is_it_slow.ipynb) feeds a model with Keras's `PyDataset` and
with Grain, a loader from Google.
"""

# %%
rows = np.column_stack([mnist.y_train[:5], mnist.x_train[:5].reshape(5, -1)]).astype("uint8")
np.savetxt(settings.draft / "digits.csv", rows, fmt="%d", delimiter=",")
rows.tofile(settings.draft / "digits.bin")

from_text = tf.data.TextLineDataset(str(settings.draft / "digits.csv")).map(
    lambda line: tf.strings.to_number(tf.strings.split(line, ","), tf.int32)
)
from_binary = tf.data.FixedLengthRecordDataset(str(settings.draft / "digits.bin"), 785).map(
    lambda record: tf.io.decode_raw(record, tf.uint8)
)
for name, dataset in (("text", from_text), ("binary", from_binary)):
    digits = [int(row[0]) for row in dataset]
    assert digits == rows[:, 0].tolist(), f"The {name} file gave {digits}, and not {rows[:, 0]}."
    print(f"Labels from {name}:", digits)

# %% [markdown]
"""
## Is my real step input-bound?

Train for a moment on one batch, over and over, by ending your dataset with `.take(1).cache().repeat()`. That takes the
pipeline out of the step, so if training gets much faster, the input was to blame. To see the waits
themselves on JAX, record a timeline like ours, as [lesson 19](19_why_is_it_slow.ipynb) does.

## Exercise

`examples` is a dataset that is slow to read but fits in memory. Return endless batches of `size`
with a static shape. Each pass must use every example, in a new order.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def pipeline(examples, size):
    return None  # Your answer goes here.


nbhelpers.exercises.check(pipeline)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def pipeline(examples, size):
    shuffled = examples.cache().shuffle(10_000).repeat()
    return shuffled.batch(size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


nbhelpers.exercises.check(pipeline)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Cache what fits, batch before cheap maps, parallelise costly ones, and prefetch last.
- Keep large data in shards of about 100 MB, and give each host its own.
- Time the pipeline alone, and set that against what the step needs.

Next: [8. Compare devices fairly](08_fashion_cnn.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    test,
    steps=run.step,
    history=run,
    examples_per_second=run.examples_per_second,
    pipeline_examples_per_second=speeds,
    percent_waiting=waiting,
    same_batches=same_batches,
    kept_examples_per_second=kept,
    cores_needed=cores_needed,
)
