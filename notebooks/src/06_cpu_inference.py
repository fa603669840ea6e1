# %% [markdown]
"""
# 6. Predict on a CPU

Suppose that you trained on eight cores with a fixed batch. Your server has no TPU, and gets one
image at a time. How does the model make the trip?

You will train with a static batch, move the weights to a flexible model, export it in two formats
and load both in a fresh process. The `quick` preset takes under a minute on a CPU.

From here on, most lessons run on either Keras **backend**, TensorFlow or JAX, with the same
cells. `settings.connect()` returns a strategy on the first and a `DataParallel` distribution on the second
([lesson 13](13_keras_on_jax.ipynb)), and both have a `scope()` to build and train in. To change
`backend`, restart the kernel.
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
epochs = None  # None takes the model's recipe, here and below
steps_per_epoch = None  # Optimizer updates in an epoch
batch_size = None  # The global batch, shared among the replicas
learning_rate = None  # The optimizer's step size
steps_per_execution = None  # Steps in one call to the device

# %% tags=["setup"]
import nbhelpers

settings = nbhelpers.start("06_cpu_inference", globals())  # Before Keras is imported.

# %%
import json

import keras
import numpy as np

strategy = settings.connect()

# %%
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, strategy.num_replicas_in_sync)
print(mnist, plan, sep="\n")

# %% [markdown]
"""
## Train with a static batch

You will meet TPU code that fixes the batch in the model, as in
`keras.Input((28, 28, 1), batch_size=32)`. Early TPU support in Keras required it. Today it is needed
only by a layer that wants the size as a plain number, such as a stateful LSTM or a hand-written
reshape, and such a layer then works at no other size. So in your own models, leave it out.

Our layers do not need it, and this model would in fact predict on any number of rows. We fix the
batch to practise the way out, which works for every model whose weights do not depend on the batch.

The number to give is the rows that the model is called on, and Keras 3 does not work it out for
you. On TensorFlow each replica runs its own copy of the model, so it is **per core**. On JAX one
program covers all the cores, so it is the **global** batch. `plan.input_batch_size` is whichever
applies.
"""

# %% tags=["nbval-ignore-output"]
keras.utils.set_random_seed(seed)
timer = nbhelpers.EpochTimer(plan.batch_size)
with strategy.scope():
    net = nbhelpers.build_model(plan.model, batch_size=plan.input_batch_size)
    net.compile(
        plan.new_optimizer(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=plan.steps_per_execution,
    )
    net.fit(
        nbhelpers.training_batches(mnist.x_train, mnist.y_train, plan.batch_size, seed),
        epochs=plan.epochs,
        steps_per_epoch=plan.steps_per_epoch,
        shuffle=False,
        callbacks=[timer],
        verbose=2,
    )

# %% [markdown]
"""
## Save the weights, and rebuild

Weights know nothing about batch sizes or devices. So we save only the weights, build the same
layers *outside* the scope with an open batch dimension, and load them in.

Two calls take the new model off the accelerator. `keras.device` says where to work, so we both
build and call the model inside it. And on JAX, `connect` made its distribution the default even
outside the scope, so we clear that; on TensorFlow the call changes nothing.

We also turn XLA off for this copy, with `jit_compile=False`, which TensorFlow needs beside a TPU.
On JAX that only costs some speed, and in your own code you can leave it out.
"""

# %%
weights_file = settings.folder / "digits.weights.h5"  # Keras insists on this ending.
net.save_weights(weights_file)

keras.distribution.set_distribution(None)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
with keras.device("cpu"):
    cpu_net = nbhelpers.build_model(plan.model, batch_size=None)
    cpu_net.load_weights(weights_file)
    # Beside a TPU Keras would turn XLA on, and TensorFlow's TPU build has none for the CPU.
    cpu_net.compile(loss=loss, metrics=["accuracy"], jit_compile=False)

print("Trained with:", net.input_shape)
print("Rebuilt with:", cpu_net.input_shape)

# %% [markdown]
"""
On one device with an open batch, a short last batch is no trouble, and plain arrays will do.
"""

# %% tags=["nbval-ignore-output"]
images = mnist.x_test.astype("float32") / 255
with keras.device("cpu"):
    test_loss, test_accuracy = cpu_net.evaluate(images, mnist.y_test, batch_size=300, verbose=0)
print(f"Test loss {test_loss:.4f}, accuracy {test_accuracy:.4f} on {len(images):,} examples")

# %% [markdown]
"""
## Any batch size, the same answers

An image's prediction should not depend on its companions. We predict 1,000 images all at once,
seven at a time and one by one.
"""


# %%
def in_batches(size):
    with keras.device("cpu"):
        return cpu_net.predict(images[:1000], batch_size=size, verbose=0)


together, gaps = in_batches(1000), {}
for size in (7, 1):
    gaps[size] = np.abs(in_batches(size) - together).max()
    print(f"Batches of {size} agree with one batch of 1,000 to 1e-4:", gaps[size] < 1e-4)

# %% [markdown]
"""
## Export

| Format | Holds | Loaded by |
| --- | --- | --- |
| `.weights.h5` | The weights alone | Your own model-building code |
| `.keras` | The layers and the weights | Keras, on any backend |
| SavedModel | A traced graph and the weights | TensorFlow or TensorFlow Serving, with no Keras |

Either backend can write all three. On TensorFlow, `cpu_export_options` below is empty.

<details><summary>On JAX</summary>

JAX compiles a SavedModel for one kind of hardware, by default the kind that it is running on, which
would make a model exported beside a TPU useless on a server. So there the options are
`jax2tf_kwargs={"native_serialization_platforms": ["cpu"], "with_gradient": False}`.

</details>
"""

# %%
np.save(settings.folder / "images.npy", images[:1000])
with keras.device("cpu"):
    shipped = nbhelpers.build_model(plan.model)  # Never compiled, so it carries no optimizer.
    shipped.load_weights(weights_file)
    shipped.save(settings.folder / "digits.keras")
    shipped.export(
        str(settings.folder / "saved_model"), verbose=False, **settings.cpu_export_options
    )

# %% [markdown]
"""
An export is only proved by loading it somewhere else. This script runs in a new Python process,
on TensorFlow whichever backend trained the model, and there importing `nbhelpers` is made to fail.
"""

# %%
script = """
import sys
sys.modules["nbhelpers"] = None

import keras, numpy as np, tensorflow as tf

images = np.load("images.npy")
with tf.device("/CPU:0"):
    np.save("from_keras.npy", keras.saving.load_model("digits.keras")(images))
    loaded = tf.saved_model.load("saved_model")  # Keep a reference: it owns the weights.
    np.save("from_saved_model.npy", loaded.serve(images))
"""
nbhelpers.start_processes(script, settings.folder).wait()

for name in ("from_keras", "from_saved_model"):
    gaps[name] = np.abs(np.load(settings.folder / f"{name}.npy") - together).max()
    print(f"{name} agrees to 1e-4:", gaps[name] < 1e-4)

# %% [markdown]
"""
## What a batch costs

The answers do not depend on the batch, but the cost does. We time the SavedModel as a server would
run it, in a process of its own that has none of this notebook's logical devices.

The script also switches off **oneDNN**, a library of CPU kernels that set-up switched on for
training. It is fast for batches, but on some processors slow for a single image. Try your own
server both ways.
"""

# %%
timing_script = """
import json, os, timeit
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import numpy as np, tensorflow as tf

served, images, best = tf.saved_model.load("saved_model"), np.load("images.npy"), {}
for size in (1, 4, 16, 64, 256, 1000):
    batch = tf.constant(images[:size])
    best[size] = 1000 * min(timeit.repeat(lambda: served.serve(batch), number=1, repeat=10))
print(json.dumps(best))
"""
server = nbhelpers.start_processes(timing_script, settings.folder)
server.wait()

latency = {int(size): ms for size, ms in json.loads(server.output()).items()}
series = {"a batch": latency, "an image": {size: ms / size for size, ms in latency.items()}}
nbhelpers.plots.lines(series, "Time to answer, on this CPU", "batch size", "milliseconds", log="xy")

# %% [markdown]
"""
A small batch answers soonest. A larger one costs less for each image, up to a few hundred. So answer a waiting user
at once, and gather requests into batches when there are many.

A SavedModel from JAX differs in one way: it is an XLA program, so the server compiles it once for
each new batch size. The chart leaves that out. Pad requests to a few sizes, and warm those up.

## Where it goes wrong

Before you ship a model, see which classes it confuses, and which mistakes it is surest of. Some
of those would puzzle a person too.
"""

# %%
with keras.device("cpu"):
    logits = nbhelpers.predict(cpu_net, mnist.x_test, scale_pixels=True)
nbhelpers.plots.confusion_matrix(mnist.y_test, logits.argmax(axis=1), mnist.class_names)
nbhelpers.plots.predictions(mnist.x_test, mnist.y_test, logits, mnist.class_names, mistakes=16)

# %% [markdown]
"""
## Exercise

A user uploads one image: a `uint8` array of shape `(28, 28)`. Return the digit that `net` reads
in it. Preprocessing was not saved with the model, so it is your job.
"""


# %% tags=["exercise"]
def read_digit(net, image):
    return None  # Your answer goes here.


nbhelpers.exercises.check(read_digit)

# %% [markdown]
"""
<details><summary>Solution</summary>

```python
def read_digit(net, image):
    batch = image.reshape(1, 28, 28, 1).astype("float32") / 255
    return int(np.argmax(net(batch, training=False)))


nbhelpers.exercises.check(read_digit)
```

</details>
"""

# %% [markdown] tags=["recipe"]
"""
## The recipe

From a strategy to a server, with no help from the course. It is written for TensorFlow, and on a
TPU begins with the first block of [lesson 1](01_connect.ipynb)'s recipe. It downloads MNIST, unless
`MNIST_FILE` names a copy. For JAX, [lesson 13](13_keras_on_jax.ipynb)'s recipe saves a `.keras` file.

```python
import os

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


def new_model(batch_size=None):
    hidden = keras.layers.Dense(256, "relu")
    return keras.Sequential([keras.Input((784,), batch_size), hidden, keras.layers.Dense(10)])


with strategy.scope():
    trained = new_model(batch_size=128)  # One replica's share.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trained.compile(keras.optimizers.Adam(3e-3), loss, steps_per_execution=50, jit_compile=False)

examples = tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(60_000).repeat()
batches = examples.batch(128 * strategy.num_replicas_in_sync, drop_remainder=True)
trained.fit(batches, steps_per_epoch=300, shuffle=False, verbose=2)
trained.save_weights("digits.weights.h5")

with tf.device("/CPU:0"):
    shipped = new_model()  # Outside the scope, with an open batch.
    shipped.load_weights("digits.weights.h5")
    shipped.export("saved_model", verbose=False)

    served = tf.saved_model.load("saved_model")  # From here on, this is the server's code.
    print("One image reads as", np.argmax(served.serve(x_test[:1])))
    print(f"Test accuracy: {np.mean(np.argmax(served.serve(x_test), axis=1) == y_test):.3f}")
```
"""

# %% [markdown]
"""
## Takeaways

- A static batch in `Input` is per core on TensorFlow, and global on JAX. Weights carry no batch
  size and no device.
- Rebuild outside the strategy, load the weights, and export that model.
- Test an export in a process that has none of your code.

That completes the core of the course. Next: [7. Feed the device](07_input_pipeline.ipynb).
"""

# %% tags=["bookkeeping"]
# Bookkeeping: this run's figures go to results.json.
results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    (test_loss, test_accuracy, len(images)),
    steps=net.optimizer.iterations.numpy(),
    examples_per_second=timer.examples_per_second,
    history=net.history,
    prediction_gaps=gaps,
    latency_ms=latency,
)
