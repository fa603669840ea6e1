# %% [markdown]
"""
# 4. A custom training loop

Eight replicas each compute a loss and a gradient. How do you make them add up to exactly the step that one device
would have taken?

You will write that step with `GradientTape`, and a test that compares one replica with eight. The test catches a
loss that is eight times too large. Next come three surprises: clipping, dropout and batch normalisation. Then you will
train lesson 3's model with your own loop, and save it. On a CPU that takes under a minute.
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
steps_per_execution: int = 1  # This has no effect here, since the loop takes one step in each call
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.95

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "04_custom_loop", globals(), backend="tensorflow", on_jax="15_jax_custom_loop"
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
## The step

`train_step` is what one replica does, and it looks like code for one device. A `GradientTape` records the forward
pass, so that it can work out the gradients. `step` runs that on every replica, with the next batch.

One fact decides everything in this lesson: **the optimizer adds the replicas' gradients together**, with lesson 2's
all-reduce. It does not average them. So each replica must compute its *share* of the loss, and the shares must add up
to the whole.

`net.losses` holds the penalties of any regularisers in the layers. Every replica computes those alike, so each counts
only its fraction of them.
"""


# %% tags=["recipe", "step"]
# Recipe: the step.
def make_step(strategy, net, optimizer, loss, metrics=()):
    def train_step(inputs, labels):
        with tf.GradientTape() as tape:
            outputs = net(inputs, training=True)
            share = loss(labels, outputs) + sum(net.losses) / strategy.num_replicas_in_sync
        gradients = tape.gradient(share, net.trainable_variables)
        optimizer.apply(gradients, net.trainable_variables)  # Sums over the replicas first.
        for metric in metrics:
            metric.update_state(labels, outputs)
        return share

    @tf.function
    def step(iterator):
        shares = strategy.run(train_step, args=next(iterator))
        return strategy.reduce("SUM", shares, axis=None)

    return step


# %% [markdown]
"""
## A test: one replica against eight

A right step gives the same result however many replicas share the batch. So we take one step from the same weights
on the same batch, and return the loss and how far each weight moved. `compare` stops the notebook if the two disagree, unless
we tell it that we are showing a mistake.

The test always uses logical CPU devices, because a TPU with one chip would hide a mistake. It uses plain SGD, because
Adam rescales its gradients and would hide one too. Its first subject is a toy: a line, fitted to 64 random points.
"""

# %% tags=["test"]
points = np.random.default_rng(seed).normal(size=(64, 4)).astype("float32")
toy_batch = points, 10 * points.sum(axis=1, keepdims=True)


def line():
    return keras.Sequential([keras.Input((4,)), layers.Dense(1)])


def one_step(count, loss, new_net=line, batch=toy_batch, optimizer_class=keras.optimizers.SGD):
    cpus = nbhelpers.cpu_strategy(count)  # A MirroredStrategy on that many logical CPU devices.
    keras.utils.set_random_seed(seed)
    with cpus.scope():
        net, optimizer = new_net(), optimizer_class(learning_rate=0.1)
        optimizer.build(net.trainable_variables)

    def all_weights():
        return np.concatenate([weight.ravel() for weight in net.get_weights()])

    before = all_weights()
    iterator = iter(cpus.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch)))
    tf.get_logger().disabled = True  # Each trial traces a new step, which TensorFlow would warn of.
    value = make_step(cpus, net, optimizer, loss)(iterator)
    tf.get_logger().disabled = False
    return float(value), all_weights() - before


def compare(loss, should_agree=True, **options):
    loss_on_one, moved_on_one = one_step(1, loss, **options)
    loss_on_eight, moved_on_eight = one_step(8, loss, **options)
    assert moved_on_one.any(), "The step moved no weight."
    ratio = loss_on_eight / loss_on_one
    length = np.linalg.norm(moved_on_eight) / np.linalg.norm(moved_on_one)
    gap = np.abs(moved_on_eight - moved_on_one).max()
    found = f"Eight replicas give {ratio:.1f} x the loss, and {length:.1f} x the step."

    agrees = gap < 1e-5 * max(np.abs(moved_on_one).max(), 1) and abs(ratio - 1) < 1e-4
    if should_agree:
        assert agrees, (
            f"{found} A weight is off by {gap:.1e}. Does each replica return its share of the loss? "
            "If so, look for clipping, or for a layer that is random or mixes the rows."
        )
    else:
        assert not agrees, "This step was meant to show a difference, and it shows none."
    print(found, "The weights agree to 1e-5." if agrees else "The weights differ.")
    return {"loss": ratio, "step": length, "gap": gap}


# %% [markdown]
"""
## The mistake: a plain mean

Here is the loss that most of us would write first. On one device it is correct.
"""


# %%
def plain_mean(labels, outputs):
    return tf.reduce_mean(tf.square(labels - outputs))


with_plain_mean = compare(plain_mean, should_agree=False)

# %% [markdown]
"""
Nothing crashed, but you would be training at eight times your learning rate. Each replica took the mean of its own
examples, and the optimizer added eight such means. The cure is to divide by the number of replicas.
"""


# %%
def share_of_mean(labels, outputs):
    return plain_mean(labels, outputs) / tf.distribute.get_strategy().num_replicas_in_sync


with_shares = compare(share_of_mean)

# %% [markdown]
"""
Keras's loss *objects*, such as `keras.losses.MeanSquaredError()`, make that division themselves. So use one of those
where you can, and do not divide it again. We use them from here on. But Keras does not divide a loss that has already reduced the batch to
one number, as `Dice()` does unless you give it an `axis`. Our test catches that.

Many guides use `tf.nn.compute_average_loss` instead. It adds up everything that it is given, and divides by the global
batch. That is right for one loss an example. But with a loss for each of 28 x 28 pixels, it is 784 times too large. A mean that is
divided by the replicas is right for labels of any shape.

Here is a loss object, on a line that also has a penalty.
"""


# %%
def penalised_line():
    return keras.Sequential([keras.Input((4,)), layers.Dense(1, kernel_regularizer="l2")])


squared_error = keras.losses.MeanSquaredError()
with_penalty = compare(squared_error, new_net=penalised_line)

# %% [markdown]
"""
## First surprise: clipping

Clipping limits the length of a gradient. Keras's optimizers clip *before* they add up the replicas' gradients, so each
replica clips only its own share.
"""


# %%
def sgd_that_clips(learning_rate):
    return keras.optimizers.SGD(learning_rate, global_clipnorm=1.0)


with_clipped_shares = compare(squared_error, should_agree=False, optimizer_class=sgd_that_clips)

# %% [markdown]
"""
Eight shares of length 1 add up to much more than 1. The cure is to add up first, and clip the sum. The optimizer will
add up again, so each replica hands it an equal part. This costs a second all-reduce. It works with `fit` too, and
with any other optimizer in place of `SGD`.
"""


# %% tags=["clipping"]
class ClipsTheSum(keras.optimizers.SGD):
    def apply(self, gradients, variables=None):
        context = tf.distribute.get_replica_context()
        clipped, _ = tf.clip_by_global_norm(context.all_reduce("SUM", list(gradients)), 1.0)
        parts = [tf.scalar_mul(1 / context.num_replicas_in_sync, each) for each in clipped]
        super().apply(parts, variables)


with_clipped_sum = compare(squared_error, optimizer_class=ClipsTheSum)

# %% [markdown]
"""
## Second surprise: dropout

A Keras layer draws its random numbers from a `SeedGenerator`, which keeps its state in a variable. That variable is
mirrored like any other. Here is the mask that dropout then draws on each of eight logical CPU devices.
"""

# %%
eight = nbhelpers.cpu_strategy(8)
with eight.scope():
    dropout = layers.Dropout(0.5, seed=seed)


@tf.function
def drop_everywhere():
    return eight.run(lambda: dropout(tf.ones(16), training=True))


def draw_masks():
    shares = eight.experimental_local_results(drop_everywhere())
    masks = ["".join("#" if kept else "." for kept in share.numpy()) for share in shares]
    print(*masks, f"Different masks: {len(set(masks))}", sep="\n")
    return len(set(masks))


masks_before = draw_masks()
assert masks_before == 1, f"We expected one mask, and this Keras drew {masks_before}."

# %% [markdown]
"""
They are all the same, so a batch gets an eighth of the variety that it would have on one device. The same goes for
noise and for random augmentation layers.

The state is a seed and a count of the draws so far. The cure is to give each replica's copy a count of its own, far from
the others. Call this once after you build a model, whether you train it with a loop or with `fit`.
"""


# %% tags=["recipe", "seeds"]
# Recipe: a seed for each replica.
def separate_seeds(strategy, net):
    states = [variable for variable in net.variables if variable.name == "seed_generator_state"]
    for state in states:
        for replica, copy in enumerate(strategy.experimental_local_results(state.value)):
            copy.assign_add([0, replica * 2**24])


# %%
separate_seeds(eight, dropout)
masks_after = draw_masks()
assert masks_after > 1, "The replicas still share one mask. Give each its own count."

# %% [markdown]
"""
## Third surprise: batch normalisation

Batch normalisation scales by the mean and variance of the batch, and each replica sees only its own share. Eight rows
give other statistics than 64.
"""


# %%
def normalised_line():
    return keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.Dense(1)])


with_batch_norm = compare(squared_error, should_agree=False, new_net=normalised_line)

# %% [markdown]
"""
That is no fault in the loop, and with a few dozen rows on each replica it does little harm. With fewer,
`BatchNormalization(synchronized=True)` pools the statistics, at the cost of an all-reduce.

Dropout fails our test too, even when it is right, since the masks differ. So take out both kinds of layer when you test
a loop.

## The real data and model

These two cells are the same as in lesson 3.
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
Before we train, the step must pass the test with this model and this loss. If you put dropout or batch normalisation in the model, the test would fail for no fault of the step's. So the cell then says that it is skipping the test.
"""

# %%
real_batch = next(iter(validation_examples.repeat().batch(64, drop_remainder=True)))
if {"moving_mean", "seed_generator_state"} & {each.name for each in new_model().variables}:
    print("This model has batch normalisation or dropout, so we skip the test.")
    with_real_model = {"gap": None}
else:
    with_real_model = compare(loss, new_net=new_model, batch=real_batch)

# %% [markdown]
"""
They agree closely and not exactly, because the numbers are added in another order. That gap grows over many steps. So
compare weights after one step, and accuracy after many.

## Scoring on the replicas

Scoring has the same shape as training, without the tape. The batches are padded and weighted as in lesson 3. Metrics that
were made in the scope add up the replicas' counts by themselves.
"""


# %% tags=["recipe", "scoring"]
# Recipe: scoring.
def make_scorer(strategy, net, loss, size):
    with strategy.scope():
        metrics = new_metrics()
    shape = net.output_shape[1:-1]  # Of one example's losses: () for a classifier.

    def test_step(inputs, labels, weights):
        outputs = net(inputs, training=False)
        for metric in metrics:
            metric.update_state(labels, outputs, weights)
        return loss(labels, outputs, weights) + sum(net.losses) / strategy.num_replicas_in_sync

    @tf.function
    def batch_loss(batch):
        return strategy.reduce("SUM", strategy.run(test_step, args=batch), axis=None)

    def score(examples):
        real = len(examples)
        rows = math.ceil(real / size) * size

        def add_weights(row_numbers, batch):
            weights = tf.where(row_numbers < real, rows / real, 0.0)
            return *batch, tf.reshape(tf.repeat(weights, math.prod(shape)), (size, *shape))

        numbered = examples.repeat().take(rows).enumerate()
        padded = numbered.batch(size, drop_remainder=True).map(add_weights)
        for metric in metrics:
            metric.reset_state()
        losses = [float(batch_loss(b)) for b in strategy.experimental_distribute_dataset(padded)]
        return {"loss": sum(losses) / len(losses)} | {m.name: float(m.result()) for m in metrics}

    return score


# %% [markdown]
"""
## Train

What remains of `fit` is two `for` loops. The optimizer has variables of its own, so we build it in the scope too.

Nothing stops a loop of your own at a NaN, unless you write that line.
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
used = {"batch_size": size, "steps_per_epoch": steps, "steps_per_execution": 1}
used |= {"learning_rate": float(learning_rate), "seed": seed}
print(used)

keras.utils.set_random_seed(seed)
batches = train_examples.shuffle(60_000, seed=seed).repeat().batch(size, drop_remainder=True)
iterator = iter(strategy.experimental_distribute_dataset(batches.prefetch(tf.data.AUTOTUNE)))
with strategy.scope():
    net, optimizer, metrics = new_model(), new_optimizer(total_steps), new_metrics()
    optimizer.build(net.trainable_variables)
separate_seeds(strategy, net)
step = make_step(strategy, net, optimizer, loss, metrics)
score = make_scorer(strategy, net, loss, size)

losses, seconds, reports = [], [], []
for epoch in range(1, epochs + 1):
    for metric in metrics:
        metric.reset_state()
    for _ in range(steps):
        began = time.perf_counter()
        losses.append(float(step(iterator)))  # Reading the value waits for the device.
        seconds.append(time.perf_counter() - began)
        assert math.isfinite(losses[-1]), "The loss is not finite. Lower learning_rate."

    report = {"loss": np.mean(losses[-steps:])} | {m.name: float(m.result()) for m in metrics}
    report |= {f"val_{name}": value for name, value in score(validation_examples).items()}
    reports.append(report)
    print(f"Epoch {epoch}:", ", ".join(f"{name} {value:.4f}" for name, value in report.items()))

history = {name: [report[name] for report in reports] for name in reports[0]}

# %% [markdown]
"""
Unlike `fit`, our loop has seen the loss of every single step.
"""

# %%
assert history, "Training did not finish. Run its cell again."
nbhelpers.plots.lines({"loss": dict(enumerate(losses, 1))}, "Training loss", "step", "loss")

# %% [markdown]
"""
## Score once, and save

A model that a loop of your own has trained is an ordinary Keras model, and it saves like one. As in lesson 3, the file
is a draft until the notebook's last cell puts it in place.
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

test = score(test_examples)
net.save(folder / "model.keras")
print(f"On {len(test_examples):,} test examples:", {name: round(test[name], 4) for name in test})

# %% [markdown]
"""
## Check the run

A loop of your own can lose a step or a few test examples without any error. So we make lesson 3's two checks: the
optimizer's own count of steps, and the score that plain Keras gives the saved model.
"""

# %% tags=["proof", "needs-training"]
taken = int(optimizer.iterations.numpy())
wanted = total_steps // (optimizer.gradient_accumulation_steps or 1)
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

Find the two mistakes in this step, which fits a line to some points. It gives the right weights on one CPU device. One
mistake would stop it on a TPU, and the other would silently change what it learns there. The check takes one SGD step
on logical CPU devices, and compares it with NumPy's.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def mended_step(strategy, net, optimizer):
    def train_step(x, y):
        with tf.GradientTape() as tape:
            error = tf.reduce_mean((net(x)[:, 0] - y) ** 2)
        optimizer.apply(tape.gradient(error, net.trainable_variables), net.trainable_variables)

    def step(batch):
        strategy.run(train_step, args=batch)

    return step


nbhelpers.exercises.check(mended_step)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def mended_step(strategy, net, optimizer):
    def train_step(x, y):
        with tf.GradientTape() as tape:
            share = tf.reduce_mean((net(x)[:, 0] - y) ** 2) / strategy.num_replicas_in_sync
        optimizer.apply(tape.gradient(share, net.trainable_variables), net.trainable_variables)

    @tf.function  # A TPU refuses an eager run.
    def step(batch):
        strategy.run(train_step, args=batch)

    return step


nbhelpers.exercises.check(mended_step)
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
This program computes in float32. On a TPU, set the policy `mixed_bfloat16` before the training cell, as lesson 3 does.

Whenever you change the step or the loss, paste them into this notebook, and again run the cell that tests the real model.

## Takeaways

- Gradients are summed over the replicas, so each replica returns its share of the loss.
- Keras's loss objects return that share. Divide a mean of your own, and any penalty, by the number of replicas.
- Clip the sum of the gradients, and give each replica its own random numbers.
- One SGD step on one replica and on eight is a cheap, sharp test of a loop.

Next: [5. Many steps in one call](05_multi_step.ipynb).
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
    train_examples=len(train_examples),
    epochs=len(history["loss"]),
    optimizer=type(optimizer).__name__,
    steps=optimizer.iterations.numpy(),
    history=history,
    validation_loss=history["val_loss"][-1],
    validation_accuracy=history.get("val_accuracy", [None])[-1],
    test_loss=test["loss"],
    test_accuracy=test.get("accuracy"),
    test_examples=len(test_examples),
    examples_per_second=size / np.mean(seconds[1:]) if len(seconds) > 1 else None,
    replica_weight_gap=with_real_model["gap"],
    share_weight_gap=with_shares["gap"],
    plain_mean_loss_ratio=with_plain_mean["loss"],
    clipped_step_ratios={"shares": with_clipped_shares["step"], "sum": with_clipped_sum["step"]},
    different_masks={"mirrored": masks_before, "separate": masks_after},
    batch_norm_weight_gap=with_batch_norm["gap"],
)
