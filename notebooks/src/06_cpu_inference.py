# %% [markdown]
"""
# 6. Predict on a CPU

You trained on eight cores with a fixed batch. Your server has no TPU, and gets one image at a
time. How does the model make the trip?

You will train with a static batch, move the weights to a flexible model, export it in two formats
and load both in a fresh process. The `quick` preset takes under a minute on a CPU.
"""

# %% tags=["setup"]
import nbhelpers

nbhelpers.setup(backend="tensorflow")  # Before TensorFlow or Keras is imported.

# %% tags=["parameters"]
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

# %%
settings = nbhelpers.configure("06_cpu_inference", globals())  # Checks the parameters.

from functools import partial

import keras
import numpy as np
import tensorflow as tf

strategy = nbhelpers.connect(device, tpu_name, replicas)

# %%
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, strategy.num_replicas_in_sync)
print(mnist, plan, sep="\n")

# %% [markdown]
"""
## Train with a static batch

`build_model` passes its `batch_size` to `keras.Input((28, 28, 1), batch_size=...)`. That number
is **per core**, not global: each replica's copy of the model sees only its own share, and Keras 3
does not divide it for you.
"""

# %% tags=["nbval-ignore-output"]
keras.utils.set_random_seed(seed)
with strategy.scope():
    net = nbhelpers.build_model(plan.model, batch_size=plan.per_replica_batch_size)
    net.compile(
        plan.new_optimizer(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=plan.steps_per_execution,
        jit_compile=False,
    )

timer = nbhelpers.EpochTimer(plan.batch_size)
history = net.fit(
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
"""

# %%
weights_file = settings.folder / "digits.weights.h5"  # Keras insists on this ending.
net.save_weights(weights_file)

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
with tf.device("/CPU:0"):
    cpu_net = nbhelpers.build_model(plan.model, batch_size=None)
    cpu_net.load_weights(weights_file)
    # XLA stays off, because TensorFlow's TPU build may be unable to run it on a CPU.
    cpu_net.compile(loss=loss, metrics=["accuracy"], jit_compile=False)

print("Trained with:", net.input_shape)
print("Rebuilt with:", cpu_net.input_shape)

# %% [markdown]
"""
On one device with an open batch, a short last batch is no trouble, and plain arrays will do.
"""

# %% tags=["nbval-ignore-output"]
images = mnist.x_test.astype("float32") / 255
with tf.device("/CPU:0"):
    test_loss, test_accuracy = cpu_net.evaluate(images, mnist.y_test, batch_size=300, verbose=0)
print(f"Test loss {test_loss:.4f}, accuracy {test_accuracy:.4f} on {len(images):,} examples")

# %% [markdown]
"""
## Any batch size, the same answers

An image's prediction should not depend on its companions. We predict 1,000 images all at once,
seven at a time and one by one.
"""


# %%
@tf.function(input_signature=[tf.TensorSpec((None, 28, 28, 1))])  # One trace for every size.
def infer(batch):
    with tf.device("/CPU:0"):
        return cpu_net(batch, training=False)


def in_batches(size):
    return np.concatenate([infer(images[:1000][at : at + size]) for at in range(0, 1000, size)])


together, gaps = in_batches(1000), {}
for size in (7, 1):
    gaps[size] = np.abs(in_batches(size) - together).max()
    print(f"Batches of {size} agree with one batch of 1,000 to 1e-4:", gaps[size] < 1e-4)

# %% [markdown]
"""
The answers are the same, but the cost is not. A small batch usually answers sooner, and a large
one costs less for each image.
"""

# %%
latency = {}
for size in (1, 4, 16, 64, 256, 1000):
    latency[size] = 1000 * nbhelpers.time_call(partial(infer, images[:size]), repeats=7)

series = {"a batch": latency, "an image": {size: ms / size for size, ms in latency.items()}}
nbhelpers.plots.lines(series, "Latency on this CPU", "batch size", "milliseconds", log="xy")

# %% [markdown]
"""
Measure at the sizes that you will serve, because kernels have blind spots. On some processors the
oneDNN kernels that set-up switches on are fast for batches but slow for a single image. If your
first point stands out, start the server with `TF_ENABLE_ONEDNN_OPTS=0` and measure again.

## Export

| Format | Holds | Loaded by |
| --- | --- | --- |
| `.weights.h5` | The weights alone | Your own model-building code |
| `.keras` | The layers and the weights | Keras, on any backend |
| SavedModel | A traced graph and the weights | TensorFlow or TensorFlow Serving, with no Keras |
"""

# %%
np.save(settings.folder / "images.npy", images[:100])
with tf.device("/CPU:0"):
    shipped = nbhelpers.build_model(plan.model)  # Never compiled, so it carries no optimizer.
    shipped.load_weights(weights_file)
    shipped.save(settings.folder / "digits.keras")
    shipped.export(str(settings.folder / "saved_model"), verbose=False)

# %% [markdown]
"""
An export is only proved by loading it somewhere else. This script runs in a new Python process,
in which importing `nbhelpers` is made to fail.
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
    gaps[name] = np.abs(np.load(settings.folder / f"{name}.npy") - together[:100]).max()
    print(f"{name} agrees to 1e-4:", gaps[name] < 1e-4)

# %% [markdown]
"""
## Where it goes wrong

Before you ship a model, see which classes it confuses, and which mistakes it is surest of. Some
of those would puzzle a person too.
"""

# %%
with tf.device("/CPU:0"):
    logits = nbhelpers.predict(cpu_net, mnist.x_test)
nbhelpers.plots.confusion_matrix(mnist.y_test, logits.argmax(axis=1), mnist.class_names)
nbhelpers.plots.predictions(mnist.x_test, mnist.y_test, logits, mnist.class_names, mistakes=16)

results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    (test_loss, test_accuracy, len(images)),
    steps=net.optimizer.iterations.numpy(),
    examples_per_second=timer.examples_per_second,
    prediction_gaps=gaps,
    latency_ms=latency,
)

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
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- A static batch in `Input` is per core. Weights carry no batch size and no device.
- Rebuild outside the strategy, load the weights, and export that model.
- Test an export in a process that has none of your code.

That completes the core of the course. Next: [7. Feed the device](07_input_pipeline.ipynb).
"""
