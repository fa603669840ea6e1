# %% [markdown]
"""
# 3. Train with Keras fit

How much of your Keras code has to change for a TPU? The model does not change at all. You build it in the
strategy's scope, and you give it batches of one shape.

You will see why each of those matters, and how a test score can come out wrong. Then you will
train a digit classifier with `fit`, score it exactly, and save it for lesson 6. On a CPU that takes under a minute.

The cells that begin with `# Recipe` add up to a complete program, which you can take away at the end.
"""

# %% tags=["parameters"]
from typing import Optional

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
steps_per_execution: int = 50  # The most steps in one call to the device
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "03_keras_fit", globals(), backend="tensorflow", on_jax="13_keras_on_jax"
)
if settings.preset == "full":
    nbhelpers.check_tfds("mnist")  # Offline, a download would go on trying for minutes.

# %% tags=["recipe", "connect"]
# Recipe: connect.
import math
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = settings.connect()  # Lesson 1's recipe.
hardware, use_all_data, folder = settings.device, settings.preset == "full", settings.draft

# %% [markdown]
"""
## The data

MNIST is a set of handwritten digits. **TensorFlow Datasets** (TFDS) downloads all 70,000 once, and returns them
as a **tf.data** dataset, which is a stream of examples that the host prepares while the chip works. The `quick`
preset uses a sample instead.

We hold out 1,024 training images as validation data, to watch during training. The test images stay unseen
until the end. `cache` keeps the scaled images in memory after their first use.
"""

# %% tags=["recipe", "data"]
# Recipe: the data.
if use_all_data:
    import tensorflow_datasets as tfds

    examples, test_examples = tfds.load("mnist", split=["train", "test"], as_supervised=True)
    source = "mnist (TFDS)"
else:
    sample = nbhelpers.load_data("mnist")
    examples = tf.data.Dataset.from_tensor_slices((sample.x_train, sample.y_train))
    test_examples = tf.data.Dataset.from_tensor_slices((sample.x_test, sample.y_test))
    source = sample.label


def scale(image, label):
    return tf.cast(image, tf.float32) / 255, tf.cast(label, tf.int32)


train_examples = examples.skip(1024).map(scale).cache()
validation_examples = examples.take(1024).map(scale).cache()
test_examples = test_examples.map(scale)
print(f"{source}: {len(train_examples):,} images to train on")

brightest = max(np.max(image) for image, _ in test_examples.take(10))
assert 0.5 < brightest <= 1, (
    f"The brightest pixel is {brightest:g}. Scale to 0 to 1, or change this check to suit your model."
)

# %% [markdown]
"""
## The model

Nothing here knows about TPUs. But the model, the optimizer and the metrics all own variables, which must be
made in the scope. So we write functions that make them, and call those later.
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


def new_optimizer(total_steps):
    # The rate falls to 0 along a cosine, which lets the last steps settle.
    rate = keras.optimizers.schedules.CosineDecay(float(learning_rate), total_steps)
    return keras.optimizers.Adam(rate)


def new_metrics():
    return [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]


loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# %% [markdown]
"""
## First mistake: building outside the scope

Connecting does not move anything to the chip. A model belongs to the strategy that was in scope when it was
built, and `fit` uses that one.
"""

# %%
outside = new_model()
with strategy.scope():
    inside = new_model()

for place, built in (("outside", outside), ("inside", inside)):
    count = built.distribute_strategy.num_replicas_in_sync
    print(f"Built {place} the scope, it would train on {count} replica(s).")
assert inside.distribute_strategy is strategy, "Build this model inside `with strategy.scope()`."

# %% [markdown]
"""
The first model would train without any error, and without the strategy's replicas. On a TPU with one chip both
counts would be 1, but only the second model has the strategy that compiles its steps for that chip. So build the
model in the scope, and call `compile` there too.

## Second mistake: a batch of unknown size

A TPU compiles a step for one shape. Look at the shape that an ordinary pipeline promises.
"""

# %%
numbers = tf.data.Dataset.range(1, 7, output_type=tf.float32)
usual = numbers.batch(4)
fixed = numbers.repeat().batch(4, drop_remainder=True)

for name, stream in (("usual", usual), ("fixed", fixed)):
    first = [batch.tolist() for batch in stream.take(3).as_numpy_iterator()]
    print(f"{name}: shape {stream.element_spec.shape}, batches {first}")

# %% [markdown]
"""
`None` means that the size may vary, and here the last batch is indeed short. That is another shape for the
compiler, and it may not divide among the replicas.

`drop_remainder` promises that no batch is short. Because we `repeat` first, nothing is really dropped. The data
now never ends, so we will have to tell `fit` how many steps make an epoch.

## Third mistake: a score that miscounts

A score must count every example exactly once, so for validation and test data neither repeating nor dropping will do.
Let us try it where we know the answer. This model's error on each of the numbers 1 to 6 is the number itself, so
its true loss is their mean, 3.5.

The other way to get whole batches is **padding**: fill the last batch with extra rows, and give each row a
**sample weight**, by which Keras multiplies its loss. The obvious weights are 1 for a real row and 0 for padding.
"""

# %%
echo = keras.Sequential([keras.Input((1,)), layers.Identity()])
echo.compile(loss="mean_absolute_error", jit_compile=False)
x, y = np.float32([[1], [2], [3], [4], [5], [6], [1], [2]]), np.zeros((8, 1), "float32")
is_real = np.float32([1, 1, 1, 1, 1, 1, 0, 0])

toy_losses = {
    "last batch dropped": echo.evaluate(x[:4], y[:4], 4, verbose=0),
    "weights of 1 and 0": echo.evaluate(x, y, 4, sample_weight=is_real, verbose=0),
    "rescaled weights": echo.evaluate(x, y, 4, sample_weight=is_real * 8 / 6, verbose=0),
}
for name, value in toy_losses.items():
    print(f"{name}: {value:.3f}")

exact_ways = [name for name, value in toy_losses.items() if abs(value - 3.5) < 1e-4]
assert exact_ways == ["rescaled weights"], f"Only the last should be 3.5, but we got {toy_losses}."

# %% [markdown]
"""
The obvious weights are wrong too. Keras adds up the six losses and divides by all eight rows, so the loss looks a
quarter too low. A weight of 8 / 6 on each real row cancels that.

Here is the cure for any dataset. Two details make it carry over to a TPU, and to other models.

- **It repeats, and returns the number of steps in one pass.** The option **`steps_per_execution`**, which
  [lesson 5](05_multi_step.ipynb) explains, makes Keras take several steps in each call to the chip. Keras then
  keeps the batch size fixed only if the data never ends. It also runs only whole calls, so we pad up to those.
  If a batch has 4 rows and a call takes 3 steps, our six numbers become 12 rows: six of weight 2, and six of weight 0.
  That wastes less than one call on each score. If that is too much, lower `steps_per_execution`.
- **Its sample weights have the shape of the losses.** A Keras loss averages over the outputs' last axis. That leaves one
  loss for each image here, and one for each pixel in a segmentation.
"""


# %% tags=["recipe", "padding"]
# Recipe: padded batches.
def padded_batches(examples, size, net):
    real, in_a_call = len(examples), net.steps_per_execution
    steps = math.ceil(real / (size * in_a_call)) * in_a_call
    rows = steps * size
    shape = net.output_shape[1:-1]  # Of one example's losses: () for a classifier.

    def add_weights(row_numbers, batch):
        weights = tf.where(row_numbers < real, rows / real, 0.0)
        return *batch, tf.reshape(tf.repeat(weights, math.prod(shape)), (size, *shape))

    numbered = examples.repeat().take(rows).enumerate()  # The padding is the first rows again.
    return numbered.batch(size, drop_remainder=True).map(add_weights).repeat(), steps


# %% [markdown]
"""
Metrics heed those weights only if you pass them to `compile` as `weighted_metrics`. Plain `metrics` count the padding.

Not every metric survives being split among replicas. Those that keep sums or counts do, because the replicas add
theirs together. Accuracy, mean absolute error, AUC and mean IoU are of that kind. A metric that compares the rows
of a batch with each other, such as Pearson's correlation or a ranking score, sees only one replica's few rows, and
is wrong or NaN. Compute such a score afterwards, from all the predictions.

A loss of the whole batch, such as `keras.losses.Dice()`, has the same trouble. Give it `axis=(1, 2, 3)`, so that it returns
one loss for each example, and then set `shape` to `()` above.

## Switch on bfloat16

A matrix unit works in bfloat16 whatever you do. But each layer's output is still stored as float32, and moving those
outputs through the chip's memory is much of a step. So why not store everything in bfloat16? Try giving a weight of 1
a typical update.
"""

# %%
for dtype in ("float32", "bfloat16"):
    updated = tf.constant(1.0, dtype) + tf.constant(0.001, dtype)
    print(f"In {dtype}, 1 + 0.001 = {float(updated):.3f}")
assert updated == 1, f"bfloat16 should round the sum back to 1, and it gave {updated}."

# %% [markdown]
"""
The update is rounded away, so that weight would never learn. The cure is the policy **`mixed_bfloat16`**. Layers
then compute their outputs in bfloat16, and keep their weights in float32.

Set the policy before you build the model. Keep the last layer in float32, as ours is, for an accurate loss. Most CPUs
are slow at bfloat16, so this cell sets it only if you have a TPU.
"""

# %% tags=["recipe", "precision"]
# Recipe: the precision.
policy = "mixed_bfloat16" if hardware == "tpu" else "float32"
keras.config.set_dtype_policy(policy)

# %% [markdown]
"""
## Train

Now we put the cures together, and `fit` itself is the one that you know. The cell begins with the arithmetic of
batches and steps.

- The batch is lesson 2's 128 examples for each replica. On a CPU it is 256 in all, so that a small sample still
  gives enough updates.
- Keras would train extra steps, in silence, to finish its last call. So we lower `steps_per_execution` to a number
  that divides the epoch.

The cell makes its own model and batches. To try another `epochs`, `batch_size` or `learning_rate`, run the parameters
cell and then this one.
"""

# %% tags=["recipe", "training", "nbval-ignore-output"]
# Recipe: train.
history = test = None  # Until this run has finished.
replica_count = strategy.num_replicas_in_sync
usual_share = 256 // replica_count if hardware == "cpu" else 128
size = batch_size or usual_share * replica_count
assert size % replica_count == 0, (
    f"batch_size={size} does not divide over {replica_count} replicas."
)
steps = steps_per_epoch or max(len(train_examples) // size, 1)
total_steps = epochs * steps
steps_in_a_call = max(n for n in range(1, steps_per_execution + 1) if steps % n == 0)
used = {"batch_size": size, "steps_per_epoch": steps, "steps_per_execution": steps_in_a_call}
used |= {"learning_rate": float(learning_rate), "seed": seed}
print(used)

keras.utils.set_random_seed(seed)
batches = train_examples.shuffle(60_000, seed=seed).repeat().batch(size, drop_remainder=True)
with strategy.scope():
    net = new_model()
    net.compile(
        new_optimizer(total_steps),
        loss,
        weighted_metrics=new_metrics(),
        steps_per_execution=steps_in_a_call,
    )

began, ended = [], []  # To time each epoch without its validation.
clock = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda epoch, logs: began.append(time.perf_counter()),
    on_test_begin=lambda logs: ended.append(time.perf_counter()),
)
validation_batches, validation_steps = padded_batches(validation_examples, size, net)
net.fit(
    batches.prefetch(tf.data.AUTOTUNE),
    epochs=epochs,
    steps_per_epoch=steps,
    validation_data=validation_batches,
    validation_steps=validation_steps,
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
The first epoch is the slowest, because it includes tracing and compiling the step. Its training loss is also far above
its validation loss, because it averages over an epoch that began with random weights.
"""

# %%
assert history, "Training did not finish. Run its cell again."
curves = {"training": history["loss"], "validation": history["val_loss"]}
by_epoch = {name: dict(enumerate(values, 1)) for name, values in curves.items()}
nbhelpers.plots.lines(by_epoch, "Loss during training", "epoch", "loss")

# %% [markdown]
"""
Does bfloat16 change the answers? You can find out before you have a chip. Give the trained weights to one model under
each policy, and ask both about some validation images. Rounding can only tip a near tie. A model that has hardly learned
is full of those, so we make no claim about one.
"""

# %%
inputs, _ = next(iter(validation_examples.batch(200)))
answers = []
for name in ("float32", "mixed_bfloat16"):
    keras.config.set_dtype_policy(name)
    copy = new_model()
    keras.config.set_dtype_policy(policy)  # The policy is global, so put it back.
    copy.set_weights(net.get_weights())
    answers.append(np.argmax(copy(inputs), axis=-1))

same_answers = np.mean(answers[0] == answers[1])
if history.get("val_accuracy", [0])[-1] > 0.9:
    assert same_answers >= 0.99, (
        f"The policies agree on only {same_answers:.1%}. Keep this model's delicate layers in float32."
    )
    print("The two policies agree on at least 99% of their answers.")
else:
    print(f"They agree on {same_answers:.1%}. With no accuracy above 0.9, we skip the check.")

# %% [markdown]
"""
## Score once, and save

When you have finished choosing by the validation data, score the test set. The saved file holds one copy of each
weight, and nothing about the devices that trained it.

Two things keep a bad run from replacing a good model. If you set `min_accuracy`, a model whose validation accuracy is below it is
not saved. And the file goes first into a subfolder called `draft`. **The notebook's last cell puts it in place**, as
`outputs/03_keras_fit/model.keras`, unless a check has failed. So run that collapsed cell too.
"""

# %% tags=["recipe", "saving", "nbval-ignore-output"]
# Recipe: score and save.
assert history, "Training did not finish. Run its cell again."
assert np.isfinite(history["val_loss"][-1]), (
    "The validation loss is not finite. Lower learning_rate, or look for a NaN in that data."
)
if min_accuracy is not None:
    assert "val_accuracy" in history, 'min_accuracy needs a metric with name="accuracy".'
    reached = history["val_accuracy"][-1]
    assert reached >= float(min_accuracy), (
        f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
    )

test_batches, test_steps = padded_batches(test_examples, size, net)
test = net.evaluate(test_batches, steps=test_steps, verbose=0, return_dict=True)
net.save(folder / "model.keras")
print(f"On {len(test_examples):,} test examples:", {name: round(test[name], 4) for name in test})

# %% [markdown]
"""
## Check the run

A wrong score looks just like a right one, so we check two things that no error would reveal. The optimizer counts its own
steps, and that count must be the one that we planned. And plain Keras on the CPU, which needs no padding, must give
the saved model the same score.
"""

# %% tags=["proof", "needs-training"]
taken = int(net.optimizer.iterations.numpy())
wanted = total_steps // (net.optimizer.gradient_accumulation_steps or 1)
assert taken == wanted, (
    f"Training took {taken} steps, and should have taken {wanted}. "
    "If you stop it early, change this check."
)

with keras.device("cpu"):
    from_file = new_model()
    from_file.load_weights(folder / "model.keras")
    from_file.compile(loss=loss, metrics=new_metrics(), jit_compile=False)
    plain = from_file.evaluate(test_examples.batch(100), verbose=0, return_dict=True)

tolerance = 1e-4 if hardware == "cpu" else 0.02  # An accelerator rounds its products.
for name, exact in plain.items():
    assert np.allclose(test[name], exact, rtol=tolerance, atol=tolerance / 10), (
        f"Our test {name} is {test[name]:.5f}, but plain Keras finds {exact:.5f}. "
        "Does every example count, and count only once?"
    )
print("Training took the steps that we asked for, and plain Keras agrees with the score.")

# %% [markdown]
"""
## Exercise

Port this script. It works on a CPU, and must be made ready for `net.fit(batches, steps_per_epoch=steps)` under
`strategy`, with several steps in each call and none extra. The check names one problem at a time, so run it after
each change.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def ported(strategy, x, y, steps):
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    net.compile("adam", "sparse_categorical_crossentropy")
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).batch(30)
    return net, batches


nbhelpers.exercises.check(ported)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def ported(strategy, x, y, steps):
    with strategy.scope():
        net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
        net.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=steps)
    size = 8 * strategy.num_replicas_in_sync  # Small, since the check has only 100 examples.
    examples = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).repeat()
    return net, examples.batch(size, drop_remainder=True)


nbhelpers.exercises.check(ported)
```

</details>
"""

# %% [markdown] tags=["take-away"]
"""
## Take it with you

The cells that begin with `# Recipe` are a complete program. To run it without the course:

1. Begin a new notebook or script with [lesson 1](01_connect.ipynb)'s recipe, which must come before any other import.
2. Add the two lines below, and then this lesson's parameters cell. Of its first six values, only `seed` is still used.
   Leave `model` as `None`.
3. Add the recipe's cells in order, and delete the two lines that mention `settings`.

```python
from pathlib import Path

use_all_data, folder = True, Path()
```

The cell under "Check the run" works there too. Outside the course there is no draft, so saving replaces `model.keras` at once.

Then make it your own, here or there, by changing two cells.

- **The data cell** must define `train_examples`, `validation_examples` and `test_examples`. Each yields single
  (inputs, labels) pairs of fixed shapes, and knows its length. If `len` fails on yours, add
  `.apply(tf.data.experimental.assert_cardinality(count))`. Also set `source` to a name for your data.
- **The model cell** must define `new_model`, `new_optimizer`, `new_metrics` and `loss`. The model must
  begin with `keras.Input`, and have one output.

For large examples, lower `batch_size` to fit the chip, and the training cell's shuffle buffer to fit the host.
If your model has dropout, or if you clip gradients, add the two cures for several replicas from [lesson 4](04_custom_loop.ipynb).
Both work with `fit`.

A free TPU can be taken away at any moment, so for a long run add `keras.callbacks.BackupAndRestore(backup_folder)` to the
callbacks. The runtime's disk is lost with it, so choose a folder elsewhere, as [lesson 11](11_checkpoints.ipynb) shows.
Delete that folder whenever you change the model, or `fit` will resume from it.

## Takeaways

- Build and compile in `strategy.scope()`, and then call `fit` as usual.
- Repeat the training data, and batch it to one shape.
- Pad validation and test data, rescale its weights, and use `weighted_metrics`.
- On a TPU, set the policy to `mixed_bfloat16`, and `steps_per_execution` to a divisor of the epoch.

Next: [4. A custom training loop](04_custom_loop.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test, "The model that was trained last has not been scored. Run that cell first."
step_seconds = np.mean(np.subtract(ended, began)[1:]) / steps if len(ended) > 1 else None
results = nbhelpers.save_results(
    settings,
    **used,
    model=net.name,
    replicas=replica_count,
    data=source,
    train_examples=len(train_examples),
    epochs=len(history["loss"]),
    optimizer=type(net.optimizer).__name__,
    steps=net.optimizer.iterations.numpy(),
    history=history,
    validation_loss=history["val_loss"][-1],
    validation_accuracy=history.get("val_accuracy", [None])[-1],
    test_loss=test["loss"],
    test_accuracy=test.get("accuracy"),
    test_examples=len(test_examples),
    step_seconds=step_seconds,
    examples_per_second=step_seconds and size / step_seconds,
    estimated_step_seconds=None,
    estimated_for=None,
    bfloat16_same_answers=same_answers,
    padded_loss_ratios={name: value / 3.5 for name, value in toy_losses.items()},
)
