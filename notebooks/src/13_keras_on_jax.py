# %% [markdown]
"""
# 13. The same model on JAX

Colab's stock TPU runtime comes with JAX, and without a TensorFlow that can drive the chip. How
much of lesson 3 still works there?

Nearly all of it, because Keras 3 runs on either **backend**. You will train the same model with
the same `fit` on JAX, deal with a batch that does not divide, and load the weights back under
TensorFlow. The `quick` preset takes about a minute on a CPU.

A process has one backend, chosen before Keras is imported, so start this lesson in a fresh
kernel.
"""

# %% tags=["setup"]
import nbhelpers

nbhelpers.setup(backend="jax")  # Before TensorFlow or Keras is imported.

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
settings = nbhelpers.configure("13_keras_on_jax", globals())  # Checks the parameters.

import jax
import keras
import numpy as np

print("Backend:", keras.backend.backend())

# %% [markdown]
"""
## A distribution instead of a strategy

JAX finds a local TPU by itself, so there is no resolver. `DataParallel` does what the strategy
did: it copies the variables to each device and splits each batch. It has no scope. Set it once,
**before** you build the model.
"""

# %%
devices = jax.devices(settings.device)
if settings.device == "cpu":
    devices = devices[:replicas]
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))

hardware = "logical CPU devices, not a TPU" if settings.device == "cpu" else devices[0].device_kind
print(f"DataParallel: {len(devices)} replica(s) on {hardware}.")

# %% [markdown]
"""
## The same `fit`

tf.data still feeds the model, on the host. These are lesson 3's two pipelines: endless whole
batches for training, and a padded last batch for testing.
"""

# %%
mnist = nbhelpers.load_data("mnist", settings.preset)
plan = nbhelpers.plan_training(settings, mnist, len(devices))
print(mnist, plan, sep="\n")

train_batches = nbhelpers.training_batches(mnist.x_train, mnist.y_train, plan.batch_size, seed)
test_batches = nbhelpers.evaluation_batches(mnist.x_test, mnist.y_test, plan.batch_size)

# %% tags=["nbval-ignore-output"]
keras.utils.set_random_seed(seed)
net = nbhelpers.build_model(plan.model)
net.compile(
    optimizer=plan.new_optimizer(),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=["accuracy"],
    steps_per_execution=plan.steps_per_execution,
)

timer = nbhelpers.EpochTimer(plan.batch_size)
history = net.fit(
    train_batches,
    epochs=plan.epochs,
    steps_per_epoch=plan.steps_per_epoch,
    validation_data=test_batches,
    shuffle=False,
    callbacks=[timer],
    verbose=2,
).history

# %%
curves = {
    "training (running mean)": dict(enumerate(history["accuracy"], 1)),
    "validation": dict(enumerate(history["val_accuracy"], 1)),
}
nbhelpers.plots.lines(curves, "Accuracy during training, on JAX", "epoch", "fraction correct")

copies = len(net.weights[0].value.addressable_shards)
print(f"The first layer's kernel lives on {copies} device(s).")

# %% [markdown]
"""
## A last batch that does not divide

TensorFlow hands out uneven shares. JAX refuses: **every batch, the last one too, must divide by
the number of devices.** Here is what `fit` would run into with three examples left over. We show
it on logical CPU devices, since any batch divides by one core.
"""

# %%
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:8]), "batch")
by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))

for rows in (16, 3):
    try:
        shards = jax.device_put(np.zeros(rows), by_rows).addressable_shards
        print(f"{rows} rows over 8 devices: {len(shards[0].data)} each")
    except ValueError:
        print(f"{rows} rows over 8 devices: ValueError, not divisible")

# %% [markdown]
"""
The cure is the padding that we already use. To prove it, take 1,003 test images, and compare
Keras's padded score with one that NumPy works out from exactly those 1,003 predictions.
"""

# %%
x, y = mnist.x_test[:1003], mnist.y_test[:1003]
awkward = nbhelpers.evaluation_batches(x, y, plan.batch_size)

padded = net.evaluate(awkward, verbose=0, return_dict=True)
logits = net.predict(awkward, verbose=0)[: len(y)]  # Cut the padding off again.
exact = nbhelpers.score(logits, y)

padding_gap = max(abs(padded["loss"] - exact.loss), abs(padded["accuracy"] - exact.accuracy))
print("The padded loss and accuracy are exact to 1e-4:", padding_gap < 1e-4)

# %% [markdown]
"""
## Back to TensorFlow

A weights file belongs to no backend. We load ours in a new process that runs Keras on TensorFlow,
on the CPU, and predict the same images.
"""


# %%
def predict_on_tensorflow(name):
    import keras
    import numpy as np

    import nbhelpers

    net = nbhelpers.build_model(name)
    net.load_weights("digits.weights.h5")
    np.save("logits.npy", nbhelpers.predict(net, np.load("images.npy")))
    print(keras.backend.backend(), end="")


net.save_weights(settings.folder / "digits.weights.h5")
np.save(settings.folder / "images.npy", x)
child = nbhelpers.start_processes(
    predict_on_tensorflow, settings.folder, arguments={"name": plan.model}
)
child.wait()

other_logits = np.load(settings.folder / "logits.npy")
backend_gap = np.abs(other_logits - logits).max()
tolerance = 1e-4 if settings.device == "cpu" else 0.25  # Accelerators multiply less precisely.
print(f"The logits under {child.output()} agree to {tolerance}:", backend_gap < tolerance)

# %% tags=["nbval-ignore-output"]
test = net.evaluate(test_batches, verbose=0, return_dict=True)
print(f"Test loss {test['loss']:.4f}, accuracy {test['accuracy']:.4f}")

results = nbhelpers.save_results(
    settings,
    plan,
    mnist,
    (test["loss"], test["accuracy"], len(mnist.y_test)),
    steps=net.optimizer.iterations.numpy(),
    examples_per_second=timer.examples_per_second,
    backend=keras.backend.backend(),
    weight_copies=copies,
    padding_gap=padding_gap,
    backend_gap=backend_gap,
)

# %% [markdown]
"""
## What carries over

| Works on both | TensorFlow only |
| --- | --- |
| Layers, and anything written with `keras.ops` | `tf.*` ops inside a model |
| `compile`, `fit`, `evaluate` and callbacks | `GradientTape`, `strategy.run` and `nbhelpers.train` |
| tf.data for input | `tf.train.Checkpoint` (use `BackupAndRestore`) |
| `.weights.h5` and `.keras` files | `nbhelpers.preflight` |

## Takeaways

- Choose the backend before importing Keras, and the distribution before building the model.
- On JAX every batch must divide by the number of devices: drop or pad the last.
- Weights move freely between backends.

Next: [14. Your own model and data](14_your_own_model.ipynb).
"""
