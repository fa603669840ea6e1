# %% [markdown]
"""
# 6. Predict on a CPU

Suppose that you have trained on a TPU, with large batches of scaled pixels. Your server has no TPU, and gets raw images one at a time.
How does the model make the trip?

You will load a model on the CPU, see two ways in which it fails a server, and mend them. Then you will export it in two
formats, and prove and time both in a fresh process. On a CPU that takes under a minute.

**To serve a model that you have trained, set `model_file`**, and run all the cells. For example, lesson 5 leaves
`"outputs/05_multi_step/model.keras"` once its last cell has run. With no `model_file`, the lesson trains its own.
The page's data is MNIST, so for a model of other data follow "Take it with you", at the end. Every cell works on either backend, so on the JAX shortcut set `backend` to `"jax"`.
"""

# %% tags=["parameters"]
from typing import Optional

model_file: Optional[str] = None  # A .keras file to serve. None trains a model here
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
steps_per_execution: int = 1  # The most steps in one call. On a TPU, try 50
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("06_cpu_inference", globals())  # Before Keras is imported.
if settings.preset == "full":
    nbhelpers.check_tfds("mnist")  # Offline, a download would go on trying for minutes.

# %%
import json
import os
import subprocess
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

folder = settings.draft  # The last cell puts its files in place, if every check has passed.

# %% [markdown]
"""
## The data

This time we keep the images as they would reach a server, with one byte for each pixel. As in lessons 3 to 5, the first 1,024
training images are held out for validation, and we make all our checks on those.
"""

# %%
if settings.preset == "full":
    import tensorflow_datasets as tfds

    splits = tfds.load("mnist", split=["train", "test"], as_supervised=True, batch_size=-1)
    (x_train, y_train), (x_test, y_test) = tfds.as_numpy(splits)
    source = "mnist (TFDS)"
else:
    sample = nbhelpers.load_data("mnist")
    x_train, y_train, x_test, y_test = sample.x_train, sample.y_train, sample.x_test, sample.y_test
    source = sample.label

(pixels, x_train), (labels, y_train) = np.split(x_train, [1024]), np.split(y_train, [1024])
scaled = pixels / np.float32(255)
print(f"{source}: pixels are {pixels.dtype}, from {pixels.min()} to {pixels.max()}")


def check_scaled(images):
    brightest = np.max(images)
    assert 0.5 < brightest <= 1, f"Pixels should run from 0 to 1, and not to {brightest:g}."


check_scaled(scaled)

# %% [markdown]
"""
## A model to serve

With no `model_file`, we train lesson 3's model here, in a shortened form. `settings.connect()` returns the **strategy**, which
spreads the work over the devices. On JAX that is a `DataParallel`, and it has a `scope()` too.
"""


# %% tags=["model"]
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


# %% tags=["training", "nbval-ignore-output"]
trained_file = test = None  # Until this cell has finished.
if model_file:
    used = {"steps": 0, "seed": seed}
    trained_file = os.path.expanduser(model_file)
    (folder / "digits.keras").unlink(missing_ok=True)  # In case this cell has trained one before.
    print("Nothing to train.")
else:
    strategy = settings.connect()
    count = strategy.num_replicas_in_sync
    size = batch_size or count * (256 // count if settings.device == "cpu" else 128)
    assert size % count == 0, f"batch_size={size} does not divide over {count} replicas."
    steps = steps_per_epoch or max(len(y_train) // size, 1)
    steps_in_a_call = max(n for n in range(1, steps_per_execution + 1) if steps % n == 0)

    keras.utils.set_random_seed(seed)
    examples = tf.data.Dataset.from_tensor_slices((x_train, y_train.astype("int32")))
    batches = examples.shuffle(60_000, seed=seed).repeat().batch(size, drop_remainder=True)
    batches = batches.map(lambda images, digits: (tf.cast(images, tf.float32) / 255, digits))
    check_scaled(next(iter(batches))[0])
    ended = []  # To time the epochs after the first, which compiles.
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ended.append(time.perf_counter())
    )
    with strategy.scope():
        net = nbhelpers.build_model(model) if model else small_cnn()
        rate = keras.optimizers.schedules.CosineDecay(float(learning_rate), epochs * steps)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        net.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=steps_in_a_call)
        callbacks = [clock, keras.callbacks.TerminateOnNaN()]
        options = {"shuffle": False, "callbacks": callbacks, "verbose": 2}
        history = net.fit(batches, epochs=epochs, steps_per_epoch=steps, **options).history

    assert np.isfinite(history["loss"]).all(), "The loss is not finite. Lower learning_rate."
    net.save(folder / "digits.keras")
    used = {"batch_size": size, "steps_per_epoch": steps, "steps_per_execution": steps_in_a_call}
    used |= {"learning_rate": float(learning_rate), "seed": seed, "epochs": epochs}
    used |= {"replicas": count, "steps": int(net.optimizer.iterations.numpy())}
    trained_file = folder / "digits.keras"

# %% tags=["needs-training"]
assert trained_file, "Training did not finish. Run its cell again."
wanted = used.get("epochs", 0) * used.get("steps_per_epoch", 0)
assert used["steps"] == wanted, f"Training took {used['steps']} steps, and not {wanted}."

# %% [markdown]
"""
## Load it on the CPU

A saved model belongs to no device, and lives wherever it is loaded. So we load it outside the scope, and inside
`keras.device("cpu")`. Connecting on JAX also sets a default distribution, which we clear first. `compile=False` leaves the
optimizer behind, since predicting needs none.

If your model has layers of your own, decorate them with `@keras.saving.register_keras_serializable()`, and import them before
you load it.
"""

# %%
assert trained_file, "Training did not finish. Run its cell again."
keras.distribution.set_distribution(None)
with keras.device("cpu"):
    trained = keras.saving.load_model(trained_file, compile=False)

shapes = trained.input_shape[1:], trained.output_shape[1:]
assert shapes == ((28, 28, 1), (10,)), (
    f"This page needs a model from (28, 28, 1) to (10,), and this one's shapes are {shapes}."
)
assert "float" in trained.inputs[0].dtype, (
    "This model already takes raw pixels. Set model_file to a model.keras, and not a server.keras."
)
assert all(np.isfinite(each).all() for each in trained.get_weights()), "A weight is not finite."
print(
    f"Loaded {os.path.basename(trained_file)}: {trained.name}, with {trained.count_params():,} weights."
)

# %% [markdown]
"""
## First failure: a batch size that is built in

Keras once required a fixed batch size for a TPU, so older code writes `keras.Input(..., batch_size=32)`. It then often uses
that number in other shapes too. Here is our model in that style, when a user sends it one image.
"""


# %%
def old_style_model(rows):
    images = keras.Input((28, 28, 1), batch_size=rows)
    logits = keras.models.clone_model(trained)(images)
    return keras.Model(images, keras.ops.reshape(logits, (rows or -1, 10)))  # -1 is any number.


with keras.device("cpu"):
    for_batches_of_32 = old_style_model(32)
    for_batches_of_32.set_weights(trained.get_weights())
    print("32 images give the shape", tuple(for_batches_of_32(scaled[:32]).shape))
    try:
        for_batches_of_32(scaled[:1])
        takes_one_image = True
    except (tf.errors.InvalidArgumentError, TypeError):  # TensorFlow's error, and JAX's.
        takes_one_image = False
        print("One image fails: its 10 logits cannot be reshaped to 32 rows.")

assert not takes_one_image, "This model was meant to fail on a single image, and it did not."

# %% [markdown]
"""
Weights know nothing about batches. So the cure is to build the model again with an open batch size, and with -1 wherever
that number was in a shape. Then load the same weights.

We will ask several times whether two models give the same answers, so that gets a function. It measures their largest gap
against the largest logit. A model that computes in bfloat16 keeps fewer digits, so it is allowed more.
"""

# %%
gaps = {}
rounding = 0.05 if "bfloat16" in trained.to_json() else 1e-4


def check_agrees(name, logits, expected, tolerance=1e-4):
    gap = np.abs(np.asarray(logits) - expected).max()
    allowed = tolerance * max(np.abs(expected).max(), 1)
    assert gap < allowed, f"{name}: a logit is off by {gap:.2g}, and we allow {allowed:.2g}."
    print(f"{name}: the answers agree to {tolerance} of the largest logit.")
    return gap


with keras.device("cpu"):
    for_batches_of_32.save_weights(folder / "old_style.weights.h5")  # Keras insists on this ending.
    for_any_batch = old_style_model(None)
    for_any_batch.load_weights(folder / "old_style.weights.h5")

    all_32 = np.asarray(for_batches_of_32(scaled[:32]))
    for rows in (7, 1):
        logits = for_any_batch(scaled[:rows])
        gaps[rows] = check_agrees(f"A batch of {rows}", logits, all_32[:rows], rounding)

# %% [markdown]
"""
New code need not fix the size in the model, since a TPU only needs every training batch to have one size.

## Second failure: raw pixels

The division by 255 was in our input pipeline, so it is not in the file. What happens when a client does not know that?
"""

# %% tags=["nbval-ignore-output"]
with keras.device("cpu"):
    meant, misread = (np.asarray(keras.ops.softmax(trained(x))) for x in (scaled, pixels))

changed = np.sum(meant.argmax(axis=1) != misread.argmax(axis=1))
print(f"No error, but {changed} of {len(pixels):,} answers changed.")
for name, chances in (("scaled", meant), ("raw", misread)):
    when_wrong = chances.max(axis=1)[chances.argmax(axis=1) != labels]
    print(f"With {name} pixels, it is {when_wrong.mean():.0%} sure of its mistakes on average.")

# %% [markdown]
"""
Most answers survive, so a quick try would not reveal the fault. But some change, and the model's confidence no longer means
anything. The cure is to put the scaling inside what you ship.

One more thing travels with a file: its dtype policy. If you run lesson 3 on a TPU, its model will still compute in bfloat16 on your server,
where that is usually slower. Its weights are float32 anyway, so we rebuild it from its description, under the `float32` policy.
"""


# %% tags=["recipe", "for-server"]
# Recipe: a model for a server.
def for_server(trained):
    description = (
        trained.to_json().replace("mixed_bfloat16", "float32").replace("bfloat16", "float32")
    )
    in_float32 = keras.models.model_from_json(description)
    in_float32.set_weights(trained.get_weights())

    pixels = keras.Input(trained.input_shape[1:], dtype="uint8", name="pixels")
    return keras.Model(pixels, in_float32(layers.Rescaling(1 / 255)(pixels)))


# %% [markdown]
"""
This is the model that we will ship, so this is the one to score on the test set. Given raw images, it must answer as
the trained model did on scaled ones. And if you set `min_accuracy`, a model whose validation accuracy is below it goes no further.
"""

# %% tags=["nbval-ignore-output"]
with keras.device("cpu"):
    shipped = for_server(trained)
    shipped.save(folder / "server.keras")
    trained.save_weights(folder / "digits.weights.h5")

    def logits_of(images):
        return np.concatenate([shipped(images[at : at + 256]) for at in range(0, len(images), 256)])

    validation_logits, test_logits = logits_of(pixels), logits_of(x_test)
    check_agrees("Raw pixels", validation_logits, np.asarray(trained(scaled)), rounding)


def score(logits, digits):
    losses = keras.losses.sparse_categorical_crossentropy(digits, logits, from_logits=True)
    return float(np.mean(losses)), float(np.mean(logits.argmax(axis=1) == digits))


validation_loss, reached = score(validation_logits, labels)
assert reached >= float(min_accuracy or 0), (
    f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
)
test = score(test_logits, y_test)
print(f"On {len(y_test):,} test images: loss {test[0]:.4f}, accuracy {test[1]:.4f}")
nbhelpers.plots.confusion_matrix(y_test, test_logits.argmax(axis=1), list("0123456789"))

# %% [markdown]
"""
## Export it

| Format | Holds | Run by |
| --- | --- | --- |
| `.weights.h5` | The weights alone | Your own code for the model |
| `.keras` | The layers and the weights | Keras, on any backend |
| **SavedModel** | The model's traced operations, and the weights | TensorFlow or TensorFlow Serving, with no Keras |
| **LiteRT**, a `.tflite` file | The same in one compact file | A small runtime for phones, browsers and servers |

We export with a script of its own, which uses TensorFlow on the CPU whatever trained the model. That avoids two traps of
exporting straight from JAX. Such an export is compiled for the chip that it was made beside, and an older TensorFlow cannot
read it.

`%%writefile` saves a cell as a file, and does not run it. Layers of your own must be imported in this script too. LiteRT
cannot convert every model. If it fails, the script says so, and we go on with the SavedModel alone.
"""

# %% tags=["recipe", "export", "nbval-ignore-output"]
# %%writefile "{folder}/export.py"
"""Turn server.keras into a SavedModel, server/, and a LiteRT file, model.tflite."""

import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf

keras.saving.load_model("server.keras").export("server", verbose=False)
print("Wrote server/")

lite_file = Path("model.tflite")
lite_file.unlink(missing_ok=True)  # An earlier model's must not pass for this one's.
try:
    converter = tf.lite.TFLiteConverter.from_saved_model("server", ["serving_default"])
    lite_file.write_bytes(converter.convert())
    print("Wrote model.tflite")
except Exception as error:  # LiteRT lacks some ops, and the class of its error is private.
    print(f"This runtime could not write model.tflite: {str(error)[-500:]}")

# %% [markdown]
"""
An export is proved only by loading it somewhere else. So this second script plays the server. It has none of our code, and no
model definition. It answers a file of images with each export, and times both at several batch sizes.

On a real server, the small package `ai-edge-litert` has the same `Interpreter`, and needs no TensorFlow.
"""

# %% tags=["recipe", "serve", "nbval-ignore-output"]
# %%writefile "{folder}/serve.py"
"""Answer the raw images in images.npy with each export, and time them."""

import json
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

saved_model = tf.saved_model.load("server")  # Keep a reference, since it owns the weights.
servers = {"SavedModel": lambda images: saved_model.serve(tf.constant(images)).numpy()}
if Path("model.tflite").exists():
    lite = tf.lite.Interpreter("model.tflite").get_signature_runner()
    servers["LiteRT"] = lambda images: lite(pixels=images)["output_0"]

images, milliseconds = np.load("images.npy"), {}
for name, serve in servers.items():
    np.save(f"from_{name}.npy", serve(images))
    milliseconds[name] = {}
    for size in (1, 4, 16, 64, 256, 1000):
        seconds = timeit.repeat(partial(serve, images[:size]), number=1, repeat=5)
        milliseconds[name][size] = 1000 * min(seconds)
print(json.dumps(milliseconds))

# %% [markdown]
"""
Now we run both scripts, each in a new Python process. A chip can serve only one process, so we hide it from them.
"""


# %%
def run(script):
    # The variables with PLUGGABLE in their names lead TensorFlow to the chip's driver.
    variables = {name: value for name, value in os.environ.items() if "PLUGGABLE" not in name}
    variables |= {"TPU_LOAD_LIBRARY": "0", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1"}
    variables["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Those CPU routines can be slow for a single image.
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{script} failed:\n{done.stderr[-2000:]}"
    return done.stdout


print(run("export.py"))
np.save(folder / "images.npy", pixels)
latency = json.loads(run("serve.py"))

for name in latency:
    gaps[name] = check_agrees(name, np.load(folder / f"from_{name}.npy"), validation_logits)

# %% [markdown]
"""
## What a batch costs

The answers do not depend on the batch, but the cost does. Here are the server's times. Each format has one line for a whole batch, and one for that time divided by its images.
"""

# %%
series = {}
for name, times in latency.items():
    series[f"{name}, a batch"] = {int(rows): ms for rows, ms in times.items()}
    series[f"{name}, an image"] = {int(rows): ms / int(rows) for rows, ms in times.items()}
nbhelpers.plots.lines(series, "Time to answer, on this CPU", "batch size", "milliseconds", log="xy")

# %% [markdown]
"""
TensorFlow has a fixed cost for each call, as it had in training, so a larger batch costs it less for each image. LiteRT has
almost none, so it answers a single image much sooner. So use LiteRT for a user who is waiting. With a SavedModel and heavy
traffic, gather the requests into batches.

## Exercise

`net` takes a few pixels from 0 to 1, and returns logits. Your clients will send bytes, and want probabilities back. Return one
Keras model that does all of that, so that no client can get it wrong. `layers.Softmax()` turns logits into probabilities.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def with_probabilities(net):
    return net


nbhelpers.exercises.check(with_probabilities)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def with_probabilities(net):
    pixels = keras.Input(net.input_shape[1:], dtype="uint8")
    logits = net(layers.Rescaling(1 / 255)(pixels))
    return keras.Model(pixels, layers.Softmax()(logits))


nbhelpers.exercises.check(with_probabilities)
```

</details>
"""

# %% [markdown]
"""
## Take it with you

`for_server`, `export.py` and `serve.py` need nothing from the course. Once you have run this notebook's last cell, the two scripts are in
`outputs/06_cpu_inference`, beside what they made. For a model of your own:

1. In `for_server`, replace the `Rescaling` and the `uint8` with what your own input pipeline did. If your model already scales
   its pixels, leave the `Rescaling` out, or they will be scaled twice.
2. Call `for_server(trained).save("server.keras")`, and score that model on raw inputs.
3. Run `python export.py` in the same folder.
4. Save some raw inputs there as `images.npy`, run `python serve.py`, and compare its answers with the model's.
5. Copy `server/` or `model.tflite` to your server.

## Takeaways

- A saved model belongs to no device. Load it outside the strategy.
- Ship a float32 model, with an open batch size and its preprocessing inside.
- Export on a CPU, and test the export in a process that has none of your code.

That completes the core of the course. Take the later lessons that you need. One that builds on another says so at its start.

Next: [7. Feed the device](07_input_pipeline.ipynb).

The JAX shortcut goes on with [11. Survive a lost runtime](11_checkpoints.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test, "The model that was trained last has not been scored. Run the cells after training."
figures = {"model": trained.name, "examples_per_second": None} | used
if used["steps"]:
    figures |= {"optimizer": "Adam", "train_examples": len(y_train), "history": history}
    if len(ended) > 1:
        figures["examples_per_second"] = size * steps / np.mean(np.diff(ended))
results = nbhelpers.save_results(
    settings,
    data=source,
    test=(*test, len(y_test)),
    validation_loss=validation_loss,
    validation_accuracy=reached,
    **figures,
    fixed_batch_takes_one_image=takes_one_image,
    changed_by_raw_pixels=changed,
    prediction_gaps=gaps,
    latency_ms=latency["SavedModel"],
    litert_latency_ms=latency.get("LiteRT"),
)
