# %% [markdown]
"""
# 7. Feed the device

A TPU reads no files. Its **host**, the computer that it is attached to, reads and prepares every batch. That work is the
**input pipeline**, and if it is too slow, the chip waits.

You will work out how many examples a second a chip would need, and time a textbook pipeline against that need. Then you will
improve the pipeline until it keeps up, and train from it. On a CPU that takes under a minute.

We build the pipelines with tf.data, which runs on the host and feeds both Keras backends. So all of this applies to JAX too.
The cells that begin with `# Recipe` add up to a program that you can take away.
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
epochs: int = 3  # Rounds of training, each of steps_per_epoch steps
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch. None is 128 a replica, or 256 in all on a CPU
learning_rate: float = 0.005  # Adam's rate at the start
steps_per_execution: Optional[int] = None  # The most steps in one call. None is 50, or 1 on a CPU
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("07_input_pipeline", globals())  # Before Keras is imported.
assert not model or model in ("small_cnn", "mlp", "wide_cnn"), (
    f"model={model!r} is not small_cnn, mlp or wide_cnn."
)
if settings.preset == "full":
    nbhelpers.check_tfds("mnist")  # Offline, a download would go on trying for minutes.

# %% tags=["connect"]
strategy = settings.connect()
hardware, replica_count = settings.device, strategy.num_replicas_in_sync
use_all_data, folder = settings.preset == "full", settings.draft

# %% [markdown]
"""
## How fast is fast enough?

A pipeline must deliver one batch in the time that the chip takes for one step. So the need is the batch size divided by the
step's time.

We have no TPU to time, so we start from someone else's figure. [TensorFlow's TPU guide](https://www.tensorflow.org/guide/tpu)
logs 10 ms a step for a convolutional network on MNIST, with a batch of 200 on eight cores. We will ask for more. Suppose that a
lighter model takes that same time for lesson 2's batch, which is 128 examples on each of the eight. **This need is an
estimate.** Once you have timed a step of your own, put your figures here.
"""

# %% tags=["need"]
chip_batch, chip_step_seconds = 128 * 8, 0.010
need = chip_batch / chip_step_seconds
print(f"The chip would need {need:,.0f} examples a second.")

# %% [markdown]
"""
## Data in files

We use MNIST again. As in lessons 3 to 6, the first 1,024 training images are held out for validation.
"""

# %% tags=["recipe", "data"]
# Recipe: the data.
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

if use_all_data:
    import tensorflow_datasets as tfds

    splits = tfds.load("mnist", split=["train", "test"], as_supervised=True, batch_size=-1)
    (x_train, y_train), (x_test, y_test) = tfds.as_numpy(splits)
    source = "mnist (TFDS)"
else:
    sample = nbhelpers.load_data("mnist")
    x_train, y_train, x_test, y_test = sample.x_train, sample.y_train, sample.x_test, sample.y_test
    source = sample.label

x_validation, x_train = np.split(x_train, [1024])
y_validation, y_train = np.split(y_train, [1024])
print(f"{source}: {len(y_train):,} images to train on")

# %% [markdown]
"""
Real data sets live in files, so we write ours out. A **TFRecord** file is a sequence of byte strings, called **records**.
Each record is usually a `tf.train.Example`, which is a small dictionary. Ours holds a label, and an image as a PNG, which is
how TensorFlow Datasets stores MNIST.

We deal the records out over several files. Those files are called **shards**.
"""


# %% tags=["recipe", "files"]
# Recipe: write the shards, and say how to read a record.
def to_record(image_bytes, label):
    features = {
        "image": tf.train.Feature(bytes_list=tf.train.BytesList(value=[image_bytes])),
        "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[label])),
    }
    return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()


def write_shards(name, images, labels, count=8):
    files = [str(folder / f"{name}-{shard}-of-{count}.tfrecord") for shard in range(count)]
    for shard, file in enumerate(files):
        with tf.io.TFRecordWriter(file) as writer:
            for row in range(shard, len(labels), count):
                writer.write(to_record(images[row], labels[row]))
    return files


FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}
image_shape = x_train.shape[1:]


def decode(record):
    example = tf.io.parse_single_example(record, FEATURES)
    image = tf.io.decode_png(example["image"])
    return tf.ensure_shape(image, image_shape), example["label"]  # A TPU must know the shape.


def scale(images, labels):
    return tf.cast(images, tf.float32) / 255, tf.cast(labels, tf.int32)


png_files = write_shards("train", tf.io.encode_png(x_train).numpy(), y_train)

# %% [markdown]
"""
Our shards are tiny. For real data, aim at **about 100 MB a file**. Opening a file in cloud storage is slow, so thousands of
small files starve a TPU. A few huge files are no better, because they cannot be shuffled or shared out among hosts.

## Time the pipeline alone

To time a pipeline, leave the model out, and count the examples that arrive in a second.

A fast pipeline is worthless if it loses or changes examples. So `measure` first reads two passes over the data, and checks
that each training example arrives exactly twice, with its own label. That also gets the slow first pass out of the way.
"""

# %% tags=["measure"]
from collections import Counter

expected = Counter(zip(map(bytes, x_train), y_train, strict=True))
speeds, wrong_examples = {}, {}


def count_wrong_examples(batches):
    arrived = Counter()
    two_passes = batches.unbatch().take(2 * len(y_train)).batch(4096)
    for images, labels in two_passes.as_numpy_iterator():
        pixels = np.rint(255 * images).astype("uint8")
        arrived.update(zip(map(bytes, pixels), labels, strict=True))
    return (expected + expected - arrived).total()


def measure(name, batches):
    wrong = wrong_examples[name] = count_wrong_examples(batches)
    assert not wrong, f"In two passes, {wrong:,} examples were lost or changed. Mend this pipeline."

    # A shuffle fills its buffer as a pass begins, and coasts as it ends. So we time whole passes.
    batches_in_a_pass = max(len(y_train) // chip_batch, 1)
    iterator, count = iter(batches), 0
    began = time.perf_counter()
    while (seconds := time.perf_counter() - began) < 1:
        for _ in range(batches_in_a_pass):
            _, labels = next(iterator)
            count += len(labels)

    speeds[name] = count / seconds
    verdict = "meets" if speeds[name] >= need else "misses"
    print(
        f"{speeds[name]:,.0f} examples a second. That {verdict} the need, at {speeds[name] / need:.2f} times."
    )


# %% [markdown]
"""
Here is the pipeline that most of us write first. It decodes and scales each example, and then shuffles and batches.

`shuffle` keeps a buffer of examples, and draws from it at random. As in lesson 3, `repeat` and `drop_remainder` give every
batch one shape, without dropping anything.
"""


# %% tags=["recipe", "batching"]
# Recipe: shuffle and batch.
def shuffled_batches(examples, size):
    return examples.shuffle(10_000, seed=seed).repeat().batch(size, drop_remainder=True)


# %% tags=["timing", "nbval-ignore-output"]
records = tf.data.TFRecordDataset(png_files)
textbook = shuffled_batches(records.map(decode).map(scale), chip_batch)
measure("textbook", textbook)

# %% [markdown]
"""
A step that waits for its batch is called **input-bound**. If a pipeline delivers a tenth of the need, then the chip is idle for nine tenths of the time, and a faster chip would only wait longer.

## First try: more threads

The usual advice is to decode on several threads at once. `num_parallel_calls` does that, and `AUTOTUNE` lets tf.data choose
how many.
"""

# %% tags=["timing", "nbval-ignore-output"]
import os

decoded = records.map(decode, num_parallel_calls=tf.data.AUTOTUNE)
measure("+ parallel decoding", shuffled_batches(decoded.map(scale), chip_batch))

cores_needed = os.cpu_count() * need / speeds["+ parallel decoding"]
print(f"This host has {os.cpu_count()} CPU cores. The need would take at least {cores_needed:.0f}.")

# %% [markdown]
"""
Expect little gain, because tf.data already runs simple maps in parallel by itself. Threads can only share the work out among
the cores that exist. A TPU's host has dozens of cores for that reason, but it is cheaper to do less work.

## Second try: decode only once

We decode the same PNGs on every pass. **`cache`** keeps the results of the first pass in memory, and replays them. It goes
before the shuffle, or every pass would have the same order. It goes before `scale` too, because bytes take a quarter of the
memory of floats.
"""

# %% tags=["timing", "nbval-ignore-output"]
measure("+ cache", shuffled_batches(decoded.cache().map(scale), chip_batch))

# %% [markdown]
"""
No file is read and no PNG is decoded, so you might have expected far more. What is left? There is only `scale`, and its
arithmetic is trivial. But every call of a mapped function has a fixed cost, and we pay that for each example.

## Third try: batch before you map

`scale` works just as well on a whole batch. If we move it after `batch`, we pay for one call in place of 1,024.
"""


# %% tags=["recipe", "pipeline"]
# Recipe: the pipeline.
def cached_batches(files, size):
    decoded = tf.data.TFRecordDataset(files).map(decode, num_parallel_calls=tf.data.AUTOTUNE)
    return shuffled_batches(decoded.cache(), size).map(scale)


# %% tags=["timing", "nbval-ignore-output"]
measure("+ batch before map", cached_batches(png_files, chip_batch))

# %% [markdown]
"""
No function is now called for each example. The cache removed one such call, and batching removed the other.

Random augmentation belongs where `scale` is, at the end. Before the cache, each image would get one random change and keep it
for ever. Add it after you have run `measure`, which would take it for damage.

## When the data does not fit in memory

Without a cache, the pipeline must **stream**, which means reading the files again on every pass. The same idea still works,
if a whole batch can be decoded in one call. PNGs cannot, but raw pixels can. So we write a second set of shards, with the
pixels stored as they are. The price is larger files.

A shuffle's buffer holds only a small part of a large data set. To mix it better, we also shuffle the order of the files, and
`interleave` takes records from four of them in turn.
"""


# %% tags=["timing", "streaming", "nbval-ignore-output"]
def decode_batch(records):
    examples = tf.io.parse_example(records, FEATURES)
    pixels = tf.io.decode_raw(examples["image"], tf.uint8)
    return scale(tf.reshape(pixels, (records.shape[0], *image_shape)), examples["label"])


def streamed_batches(files, size):
    names = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files), seed=seed)
    records = names.interleave(tf.data.TFRecordDataset, cycle_length=4)
    return shuffled_batches(records, size).map(decode_batch, num_parallel_calls=tf.data.AUTOTUNE)


raw_files = write_shards("raw", [image.tobytes() for image in x_train], y_train)
measure("streamed raw pixels", streamed_batches(raw_files, chip_batch))

# %% [markdown]
"""
Our small files are in the operating system's own cache, so a real disk or network may be slower. Over a network, give
`interleave` a `num_parallel_calls` too, so that it waits for several files at once.

Here are all five pipelines, from the bottom up, with the need as a line.
"""

# %% tags=["verdict", "nbval-ignore-output"]
title = "What each pipeline delivers on this host"
first_at_the_bottom = dict(reversed(speeds.items()))
nbhelpers.plots.bars(first_at_the_bottom, title, "examples a second", marks={"the need": need})

fast_enough = [name for name, speed in speeds.items() if speed >= need]
if fast_enough:
    print("The need is met by:", "; ".join(fast_enough))
else:
    print("No pipeline meets the need here. If this host is busy, time them again when it is idle.")

# %% [markdown]
"""
## Work while the chip works

Meeting the need is not quite enough. If the host starts on a batch only when it is asked for one, then the host and the chip
take turns. **`prefetch`** makes the next batches in the background, during the step.

To watch that, we let a sleep stand in for the step, since a sleep leaves the host free, as a TPU would. We use the slow way of
decoding, whose waits are long enough to see, with a step that it can keep up with. We leave out the shuffle, so that every batch
costs the same. And tf.data may add a prefetch by itself, so we switch off its own improvements.
"""

# %% tags=["prefetch"]
as_written = tf.data.Options()
as_written.experimental_optimization.apply_default_optimizations = False
slow_examples = tf.data.TFRecordDataset(png_files).map(decode).map(scale)
slow_batches = slow_examples.repeat().batch(chip_batch).with_options(as_written)
slow_iterator = iter(slow_batches)
batch_seconds = nbhelpers.time_call(lambda: next(slow_iterator), repeats=5)  # The median.


def eight_steps(batches):
    iterator, waits, steps = iter(batches), [], []
    next(iterator)
    began = time.perf_counter()
    for _ in range(8):
        asked = time.perf_counter()
        next(iterator)
        received = time.perf_counter()
        time.sleep(1.5 * batch_seconds)
        waits.append((asked - began, received - began))
        steps.append((received - began, time.perf_counter() - began))
    return waits, steps


spans, percent_waiting = {}, {}
for name, stream in (("no prefetch", slow_batches), ("with prefetch", slow_batches.prefetch(2))):
    waits, work = eight_steps(stream)
    spans |= {f"{name}: the chip waits": waits, f"{name}: the chip works": work}
    _, finished = work[-1]
    percent_waiting[name] = 100 * sum(end - start for start, end in waits) / finished
nbhelpers.plots.timeline(spans, "Eight simulated steps", "seconds")

# %% [markdown]
"""
Without prefetch, the chip waits before every step. With it, the chip waits only for the first batch. But prefetch cannot rescue a
pipeline that misses the need, because its buffer would always be empty.

## Train from the files

Now we give the cached pipeline to `fit`, with a prefetch at its end. The model is lesson 3's.
"""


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


loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# %% [markdown]
"""
The arithmetic of batches and steps is also lesson 3's. On a CPU we take one step in each call, because JAX's convolutions are slow
inside a loop there. We check the labels first, because JAX gives a label that is out of range a loss of 0, and raises no error.
"""

# %% tags=["recipe", "training", "nbval-ignore-output"]
# Recipe: train.
history = test = None  # Until this run has finished.
usual_share = 256 // replica_count if hardware == "cpu" else 128
size = batch_size or usual_share * replica_count
assert size % replica_count == 0, (
    f"batch_size={size} does not divide over {replica_count} replicas."
)
steps = steps_per_epoch or max(len(y_train) // size, 1)
most_in_a_call = steps_per_execution or (1 if hardware == "cpu" else 50)
steps_in_a_call = max(n for n in range(1, most_in_a_call + 1) if steps % n == 0)
used = {"batch_size": size, "steps_per_epoch": steps, "steps_per_execution": steps_in_a_call}
used |= {"learning_rate": float(learning_rate), "seed": seed}
print(used)

keras.utils.set_random_seed(seed)
batches = cached_batches(png_files, size).prefetch(tf.data.AUTOTUNE)
ended = []  # When each epoch did.
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ended.append(time.perf_counter()))
with strategy.scope():
    net = new_model()
    classes = range(net.output_shape[-1])
    strays = np.setdiff1d(np.concatenate([y_train, y_validation, y_test]), classes)
    assert not strays.size, f"The labels {strays} are not in {classes}. Renumber them."

    rate = keras.optimizers.schedules.CosineDecay(float(learning_rate), epochs * steps)
    net.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=steps_in_a_call)
    net.fit(
        batches,
        epochs=epochs,
        steps_per_epoch=steps,
        shuffle=False,  # The dataset shuffles itself.
        callbacks=[keras.callbacks.TerminateOnNaN(), clock],
        verbose=2,
    )
assert np.isfinite(net.history.history["loss"]).all(), (
    "The loss is not finite. Lower learning_rate."
)
history = net.history.history

# %% [markdown]
"""
As in lesson 5, we score a copy of the model on the host's CPU, where a short last batch needs no padding. The validation images
come straight from the arrays, so a good score also shows that the files taught the model the right thing.
"""

# %% tags=["recipe", "saving", "nbval-ignore-output"]
# Recipe: score and save.
assert history, "Training did not finish. Run its cell again."
keras.distribution.set_distribution(None)  # On JAX, the copy would be spread over the chips too.
with keras.device("cpu"):
    on_host = new_model()
    on_host.set_weights(net.get_weights())
    on_host.compile(loss=loss, metrics=["accuracy"], jit_compile=False)


def score(images, labels):
    with keras.device("cpu"):
        return on_host.evaluate(*scale(images, labels), 256, verbose=0, return_dict=True)


validation = score(x_validation, y_validation)
assert np.isfinite(validation["loss"]), "The validation loss is not finite. Lower learning_rate."
assert validation["accuracy"] >= float(min_accuracy or 0), (
    f"The validation accuracy is {validation['accuracy']:.4f}, which is below min_accuracy={min_accuracy}."
)

test = score(x_test, y_test)
net.save(folder / "model.keras")
print(f"Accuracy: {validation['accuracy']:.4f} in validation, {test['accuracy']:.4f} in the test")

# %% [markdown]
"""
## Is your own training input-bound?

End your dataset with `.take(1).cache().repeat()`, and train a throwaway model for two epochs. That feeds one batch over and over, which takes the
pipeline out of the step. If the second epoch gets much faster, the input was to blame. The faster step's time is also the one from
which to work out your need.

## Other formats

You do not have to use TFRecords. Text with one example to a line streams too, and so do binary records of a fixed size. Here
are five digits in each form, with the label first.
"""

# %% tags=["formats"]
rows = np.column_stack([y_train[:5], x_train[:5].reshape(5, -1)]).astype("uint8")
np.savetxt(folder / "digits.csv", rows, fmt="%d", delimiter=",")
rows.tofile(folder / "digits.bin")

lines = tf.data.TextLineDataset(str(folder / "digits.csv"))
from_text = lines.map(lambda line: tf.strings.to_number(tf.strings.split(line, ","), tf.int32))
chunks = tf.data.FixedLengthRecordDataset(str(folder / "digits.bin"), rows.shape[1])
from_binary = chunks.map(lambda chunk: tf.io.decode_raw(chunk, tf.uint8))

for name, dataset in (("text", from_text), ("binary", from_binary)):
    changed = np.sum(np.stack(list(dataset)) != rows)
    assert not changed, f"{changed} values came back changed from the {name} file."
print("Both files gave back the same five digits.")

# %% [markdown]
"""
What to avoid is Python inside the pipeline, as in `from_generator` and `py_function`. It is slow, and it cannot run on a remote
host. If your loader has to be Python, [lesson 19](19_why_is_it_slow.ipynb) shows how to keep a chip fed from one.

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

# %% [markdown] tags=["take-away"]
"""
## Take it with you

The cells that begin with `# Recipe` are a complete program. To run it without the course, begin with one of the two openings
below. Then add this lesson's parameters cell, with `model` left as `None`, and then the recipe's cells in order.

On TensorFlow, the opening is [lesson 1](01_connect.ipynb)'s recipe, followed by these lines:

```python
from pathlib import Path

replica_count = strategy.num_replicas_in_sync
use_all_data, folder = True, Path()
```

On JAX, TensorFlow only reads the data, so the packages `tensorflow-cpu` and `tensorflow-datasets` are enough. The opening is this:

```python
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras

keras.config.disable_flash_attention()  # As in lesson 0.
strategy = keras.distribution.DataParallel()
hardware, replica_count = jax.default_backend(), jax.device_count()
use_all_data, folder = True, Path()
```

For your own images, change the data cell and the model cell, and run the cell that writes the shards again. The images must be bytes (uint8), shaped (count, height, width, channels). Shuffle them
once before you split and write them, because a buffer cannot mix a large data set that is sorted by class. If they outgrow the
host's memory, write raw shards a part at a time, copy `decode_batch` and `streamed_batches` too, and train from those shards.

A TPU with one host, as on Colab and Kaggle, reads files from that host's disk. With several hosts, the files must be where
all of them can read. That is usually a **bucket**, a folder in Google's cloud storage, and tf.data takes its `gs://` names as
they are. To reach a private bucket from Colab, first run `from google.colab import auth` and `auth.authenticate_user()`.
[Lesson 12](12_multi_worker.ipynb) gives each host its own part of the data.

## Takeaways

- The need is the batch size divided by the step's time. Time the pipeline alone against it.
- Cache what fits in memory, batch before you map, and prefetch last.
- Stream larger data from shards of about 100 MB, in a form that is cheap to decode.
- Check that a faster pipeline still delivers the same examples.

Next: [8. A CNN for Fashion-MNIST](08_fashion_cnn.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test, "The model that was trained last has not been scored. Run that cell first."
results = nbhelpers.save_results(
    settings,
    **used,
    model=net.name,
    replicas=replica_count,
    data=source,
    train_examples=len(y_train),
    epochs=len(history["loss"]),
    optimizer=type(net.optimizer).__name__,
    steps=int(net.optimizer.iterations.numpy()),
    history=history,
    validation_loss=validation["loss"],
    validation_accuracy=validation["accuracy"],
    test_loss=test["loss"],
    test_accuracy=test["accuracy"],
    test_examples=len(y_test),
    examples_per_second=size * steps / np.mean(np.diff(ended)) if len(ended) > 1 else None,
    needed_examples_per_second=need,
    pipeline_examples_per_second=speeds,
    kept_examples_per_second={
        name: speeds[name] for name in ("+ batch before map", "streamed raw pixels")
    },
    meets_the_need=fast_enough,
    percent_waiting=percent_waiting,
    same_batches=not any(wrong_examples.values()),
    cores_needed=cores_needed,
)
