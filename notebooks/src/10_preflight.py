# %% [markdown]
"""
# 10. Preflight a model

Will your model run on a TPU? Will it fit, at what batch size does it use the chip well, and how
much of your week's quota will it take?

You can answer all of these on a laptop. You will mend a model that fails, remove its padding, make
one fit that is too large, and find the batch size at which a chip stops waiting for its memory. It
takes about a minute on a CPU.

Nothing here runs on a TPU. **Preflight** has Keras write out one training step as a list of
operations, without running them, which is called **tracing**. From that list it **estimates** the
memory and the time. At the end you will see how close it comes to the real TPU compiler.

A verdict holds for one backend, so set `backend` to the one that you will train with. On Colab's
and Kaggle's TPUs that is JAX.
"""

# %% tags=["parameters"]
backend: str = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device: str = "cpu"  # Preflight needs no accelerator
tpu_name: str = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
preflight_method: str = "auto"  # For the last check: estimate, compile or auto (compile if able)

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("10_preflight", globals())  # Before Keras is imported.
assert preflight_method in ("auto", "estimate", "compile"), (
    f"preflight_method must be auto, estimate or compile, not {preflight_method!r}."
)

# %% tags=["checker"]
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from IPython.display import display
from keras import layers

import tpu_check


def preflight(*arguments, method="estimate", **options):
    settings.check_current()  # Keras keeps its first backend, whatever the parameter now says.
    return tpu_check.preflight(*arguments, method=method, **options)


def classifier(shape, *body, accumulate=None):
    net = keras.Sequential([keras.Input(shape), *body, layers.Dense(10, name="logits")])
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=accumulate)
    net.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return net


# %% [markdown]
"""
`tpu_check` comes with the course and works on any Keras model. Other lessons call the same function
as `nbhelpers.preflight`.

## What matters in a chip

Three parts, which you met in lessons 1 and 2, or in lesson 13, explain nearly everything that preflight will tell us.

| Part | What it does | What follows |
| --- | --- | --- |
| Matrix unit | Multiplies blocks of 128 x 128 (256 x 256 on v6e) | A small matrix costs as much as a full block |
| High-bandwidth memory (HBM) | Holds the weights, the optimizer's state and the layers' outputs | A step must fit, and moving data takes time |
| Tiles | Store a tensor in that memory, in pieces of 8 x 128 numbers | Other sizes are padded |

Our target is Kaggle's slice, `v5e-8`. Each of its eight chips is a replica, and takes an eighth of the batch.

## Will it run?

This model trains on a laptop without an error. Its author has heard that TPUs like bfloat16, and
has put the data augmentation inside the model. We give preflight what we
would give `fit`. The model is left as it was.
"""

# %% tags=["nbval-ignore-output"]
mnist = nbhelpers.load_data("mnist", "quick")
images, labels = mnist.x_train / np.float32(255), mnist.y_train

first_try = classifier(
    (28, 28, 1),
    layers.RandomRotation(0.05, name="rotate"),
    layers.Flatten(),
    layers.Dense(1030, "relu", dtype="bfloat16", name="hidden"),
)
failed = preflight(first_try, tpu="v5e-8", batch_size=100, data=(images, labels))
failed

# %% [markdown]
"""
Each error comes with its fix.

- **The weights are bfloat16.** They keep only two or three digits, and Adam cannot move them at
  all. Nothing would crash: the layer would never learn. We go back to float32 here. The safe way is
  the policy `mixed_bfloat16`, and the report's other fix, training small adapters, is for pretrained models.
- **100 examples do not divide among eight chips.** We take 1,040, which is 130 each.
- **On TensorFlow, the rotation uses an operation that XLA lacks.** On JAX, that layer makes Keras
  switch the compiler off without a word, which preflight also reports. Either way, we move it to tf.data.

Mend all three, and check again.
"""


# %% tags=["nbval-ignore-output"]
def rotated_batches(size):
    rotate = layers.RandomRotation(0.05)
    examples = tf.data.Dataset.from_tensor_slices((images, labels))
    batches = examples.repeat().batch(size, drop_remainder=True)
    return batches.map(lambda x, y: (rotate(x, training=True), y))


def one_hidden_layer(units):
    return classifier((28, 28, 1), layers.Flatten(), layers.Dense(units, "relu", name="hidden"))


mended = preflight(one_hidden_layer(1030), "v5e-8", data=rotated_batches(1040))
mended

# %%
print(f"The first try {failed.verdict}, and the mended model {mended.verdict}.")
assert not failed.ok and mended.ok, "Only the first try should fail. Read the two reports above."

# %% [markdown]
"""
Under *Communication* is the all-reduce: the chips adding up their gradients, once a step.

Why only "likely"? The memory is an estimate, so it comes with a range, and the verdict says where
the chip's limit lies.

| Verdict | Meaning |
| --- | --- |
| likely passes | The whole range is under the limit |
| too close to call | The limit is inside the range |
| likely fails | The whole range is over the limit |
| fails | A fault is certain, like those three. The report's heading then reads DOES NOT PASS |
| passes | The real compiler accepted the step. An estimate never says this |
| not checked | Preflight could not finish on this machine, and a finding says why |

## Where padding comes from

A chip's memory holds a tensor as whole tiles, so one row or column too many costs a whole new row
or column of them.

![Two matrices, each stored as four tiles of 8 by 128 numbers. One of 16 by 256 fills them. One of 9 by 130 spills just over the first tile, and 71% of its space is padding.](diagrams/tiles.png)

We chose awkward sizes on purpose. The compiler picks the two axes of a tensor that waste least, and
rounds one up to a multiple of 128 and the other to a multiple of 8. So the kernel, which the report
calls `f32[784, 1030]` for its type and shape, is stored as 784 x 1,152. A replica's 130 images take
the room of 256. Trim both sizes a little, to 1,024 units and 128 images a replica, and look again.
"""

# %% tags=["nbval-ignore-output"]
tidy = preflight(one_hidden_layer(1024), "v5e-8", data=rotated_batches(1024))

padding = {}
for name, report in {"before": mended, "after": tidy}.items():
    for tensor in sorted(report.largest_tensors, key=lambda tensor: tensor.shape):
        padding[f"{name}: {list(tensor.shape)}"] = 100 * (1 - tensor.bytes / tensor.padded_bytes)
nbhelpers.plots.bars(padding, "Padding in the three largest tensors", "% of the stored bytes")

padded = [tensor.shape for tensor in tidy.largest_tensors if tensor.padded_bytes > tensor.bytes]
assert not padded, f"The trimmed sizes should leave no padding, but {padded} have some."

# %% [markdown]
"""
That is why the course's rule is **at least 128 examples on each replica, and widths that are
multiples of 128**. A multiple of 8 is enough for one axis if another is a multiple of 128. A
convolution has to use the batch and the channels, so with few of both, its tensors can take many
times their size.

## Will it fit?

Training keeps each layer's outputs, the **activations**, for the backward pass, so memory grows
with the batch. This model applies two wide layers at each of 1,024 positions, as part of a
Transformer does. Let us ask too much of it, and have preflight look for the largest batch too.
"""


# %% tags=["nbval-ignore-output"]
def hungry(accumulate=None):
    wide = [layers.Dense(4096, "tanh", name=name) for name in ("first", "second")]
    return classifier((1024, 128), *wide, layers.GlobalAveragePooling1D(), accumulate=accumulate)


too_big = preflight(hungry(), "v5e-8", batch_size=8192, find_max_batch=True)
too_big

# %% [markdown]
"""
The weights are small, and the activations are to blame: one layer's output is larger than the whole
chip. *Largest batch* is the most that fits with room to spare, counted over all eight chips. The report
also estimates the step again with each remedy that could help, and not all of them are enough. The
remedies halve the batch until it fits, so that it still divides the one that we asked for.

A smaller batch is the simplest, but it changes how the model trains. **Accumulation** does not: it
adds up the gradients of several small batches and then updates once. Eight batches of 1,024 give
the update that we wanted from one of 8,192.
"""

# %%
accumulated = preflight(hungry(accumulate=8), "v5e-8", batch_size=1024)
for name, report in {"One batch of 8,192": too_big, "Eight of 1,024": accumulated}.items():
    print(f"{name}: about {report.hbm_bytes / 2**30:.0f} GiB, {report.verdict}")
assert accumulated.ok and not too_big.ok, "Only the batch of 8,192 should be too large."

# %% [markdown]
"""
When the weights are to blame, no batch is small enough, and they have to be split over the chips.
[Lesson 16](16_sharded_transformer.ipynb) does that, on JAX.

## Will it use the chip well?

A step has two costs, its arithmetic and its traffic to memory, and the chip works on both at once.
Whichever takes longer sets the pace. Google rates a v5e chip at 197 trillion operations (**FLOPs**)
a second, and its memory at 0.81 trillion bytes a second. So the matrix unit is kept busy only by a
step that does 197 / 0.81 = **243 operations for each byte that it moves**. With fewer, the step is
**memory-bound**, and with more it is **compute-bound**.

Count both for one weight of a large dense layer, with a batch of B rows on the replica:

| | In one training step with Adam | Total |
| --- | --- | --- |
| Arithmetic | A multiplication and an addition for each row: once forward, and twice backward | 6 x B operations |
| Traffic, 4 bytes each time | The two passes read the weight. Its gradient is written, and read. Adam reads and writes the weight and its two averages | 40 bytes |

The traffic does not depend on the batch, so a larger batch gets more work out of it. The sum says
that the step turns compute-bound at 6 x B / 40 = 243, or **about 1,600 rows**. Let us test that on a
dense model, and set a convolutional one beside it. Preflight also takes a function that builds the
model, and then allocates no weights.
"""


# %%
def dense():
    return classifier((8192,), *(layers.Dense(8192, "relu") for _ in range(6)))


def convolutional():
    convolutions = [layers.Conv2D(64, 3, padding="same", activation="relu") for _ in range(4)]
    return classifier((32, 32, 3), *convolutions, layers.GlobalAveragePooling2D())


sizes = (32, 128, 512, 1024, 2048, 4096)
reports = {
    build.__name__: {size: preflight(build, "v5e-1", size) for size in sizes}
    for build in (dense, convolutional)
}
for name, by_size in reports.items():
    bound = [size for size, report in by_size.items() if report.bound == "compute"]
    print(f"The {name} model is compute-bound at these batches: {bound or 'none'}")
    expected = [size for size in sizes if size > 1600 and name == "dense"]
    assert bound == expected, f"By our sum, the {name} model's should be {expected}, not {bound}."

# %% [markdown]
"""
Drawn as a chart, the two limits look like a roof, and are called the **roofline**. They meet at its
**ridge**, and no step can be above them.
"""

# %% tags=["nbval-ignore-output"]
PEAK, BANDWIDTH = 197, 0.81  # Trillions of operations, and of bytes, a second.

figure, axes = plt.subplots(figsize=(7, 4), dpi=90, layout="constrained")
roof = np.array([3, PEAK / BANDWIDTH, 1000])
axes.loglog(roof, np.minimum(BANDWIDTH * roof, PEAK), color="gray", label="the chip's limits")
axes.annotate("the ridge", (PEAK / BANDWIDTH, PEAK), (-25, 6), textcoords="offset points")
for name, by_size in reports.items():
    points = {size: (r.flops_per_byte, PEAK * r.peak_fraction) for size, r in by_size.items()}
    [dots] = axes.plot(*zip(*points.values(), strict=True), "o", label=f"{name}, by batch size")
    if name == "dense":
        names, place = {size: f"{size:,}" for size in sizes}, {"xytext": (5, -11)}
    else:  # Five of its dots coincide.
        names, place = {32: "32", 128: "128 to 4,096"}, {"xytext": (-7, 4), "ha": "right"}
    for size, text in names.items():
        axes.annotate(text, points[size], textcoords="offset points", c=dots.get_color(), **place)
axes.xaxis.set_major_formatter("{x:,.0f}")
axes.yaxis.set_major_formatter("{x:,.0f}")
axes.set(xlabel="operations for each byte moved", ylabel="trillion operations a second")
axes.set_title("Two models on a v5e chip (estimated, not measured)", loc="left", fontweight="bold")
axes.set_ylim(top=320)
axes.legend(frameon=False)

alt = (
    "A roofline. The dense model climbs to the ridge as its batch grows. The other stays below it."
)
display(figure, metadata={"image/png": {"alt": alt}})
plt.close(figure)

# %% [markdown]
"""
The dense model climbs the slope and reaches the ridge at about 2,048. That is a little later than the sum said,
because the sum counted only the traffic of the weights. Low
on the slope, doubling the batch nearly doubles the examples a second. Near the ridge the gain fades,
and the dots fall below the roof. That is because a step is many operations, one after another, and
each has a limit of its own: the products are compute-bound by now, but Adam's update still waits for
memory.

The convolutional model is the exception. Its kernels are tiny and are applied at every pixel, so
nearly all its traffic is activations, which grow with the batch just as the arithmetic does. Once
128 examples fill the tiles, it stays where it is, and a larger batch gains nothing. What would speed
it up is `mixed_bfloat16`, which halves the bytes.

So the 128 examples a replica that you started from are a floor, and not always enough. Count **rows**, which are whatever a
kernel is applied to: a Transformer has one for each token, so a few long texts reach the ridge.

## How much of your quota?

Free TPU time comes by the hour. Tell preflight how many examples the whole run will see, here 50
epochs of a million, and it turns the step time into hours.
"""

# %%
hours = {}
for size, steps_in_a_call in ((128, 1), (128, 100), (2048, 100)):

    def build(steps=steps_in_a_call):
        net = dense()
        net.steps_per_execution = steps
        return net

    report = preflight(build, "v5e-1", size, examples=50 * 1_000_000)
    hours[size], (least, most) = report.estimated_hours, report.hours_range
    print(
        f"A batch of {size:,}, with steps_per_execution={steps_in_a_call}:",
        f"the steps take about {hours[size]:.1f} hours. Allow {least:.1f} to {most:.1f}.",
    )

# %% [markdown]
"""
Budget by the top of the range, because a run that outlasts its runtime is lost. The top allows for
the estimate's own error, and for each call from Python. That is why it falls when one call takes many
steps, though the steps themselves are no faster. On JAX it falls only from Keras 3.16, since older versions still call once for each step.
No figure includes compiling, validation or a wait for input.

## How far can you trust an estimate?

The real TPU compiler also runs on a CPU, though only on Linux. The course keeps every figure that it
has given us, so we can set the estimate beside it for two of this lesson's models, and for ResNet-50.
Those figures were compiled from TensorFlow. The compiler refused `hungry`, so its figure there is only
how much the step needs at least.
"""

# %% tags=["nbval-ignore-output"]
resnet = keras.applications.ResNet50(weights=None, classifier_activation=None)
resnet.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
estimates = {"awkward": mended, "ResNet50": preflight(resnet, "v5e-8", 1024), "hungry": too_big}

recorded = {name: tpu_check.recorded_runs()[name]["figures"] for name in estimates}
print(f"{'GiB':<10}{'compiler':>9}{'estimate':>10}  range")
for name, report in estimates.items():
    theirs, ours = recorded[name]["hbm_bytes"] / 2**30, report.hbm_bytes / 2**30
    low, high = (size / 2**30 for size in report.hbm_range_bytes)
    print(f"{name:<10}{theirs:9.3g}{ours:10.3g}  {low:.3g} to {high:.3g}")
    assert low <= theirs <= high, f"For {name}, the compiler's {theirs:.3g} GiB is out of range."

# %% [markdown]
"""
`awkward` is our mended model, with its 1,030 units. These three helped to choose the estimate's
rules, so they flatter it. The manual's [measurements](../docs/measurements.md#preflight) give its error on models that did not,
and set its step times beside runs that other people timed on real TPUs. In short, for a large model
expect the memory to be off by about a tenth, and the step time by about a sixth, usually on the fast side. Either
can be off by a third. A model of a few megabytes can be off severalfold, but it fits anyway.

When a verdict is too close to call, ask the compiler. This page's `preflight` only estimates, unless you pass
`method="auto"`, as the next cell does. That is the default of `tpu_check.preflight`, and it compiles wherever it can: on Colab and Kaggle, where it installs the compiler first, and on a Linux machine
after `make compiler` in your clone of the course. Anywhere else it estimates. The report's `evidence` says which it was.
"""

# %% tags=["nbval-ignore-output"]
second = preflight(one_hidden_layer(1024), "v5e-8", 1024, method=preflight_method)
print(f"It {second.verdict}, and its memory was {second.evidence}.")

# %% [markdown]
"""
## Exercise

Make this model fit on Colab's one chip, `v5e-1`. Keep its layers, and keep each update at `examples`
examples, which will be a multiple of 1,024. Return the compiled model, and the batch size to give
`fit`. To see the remedies, run `preflight` on the model yourself.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def made_to_fit(examples):
    wide = [layers.Dense(2048, "tanh") for _ in range(4)]
    net = keras.Sequential([keras.Input((2048, 64)), *wide, layers.GlobalAveragePooling1D()])
    net.compile(keras.optimizers.Adam(), "mse")
    return net, examples


nbhelpers.exercises.check(made_to_fit)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def made_to_fit(examples):
    wide = [layers.Dense(2048, "tanh") for _ in range(4)]
    net = keras.Sequential([keras.Input((2048, 64)), *wide, layers.GlobalAveragePooling1D()])
    net.compile(keras.optimizers.Adam(gradient_accumulation_steps=examples // 128), "mse")
    return net, 128


nbhelpers.exercises.check(made_to_fit)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Preflight a model, with its data, before you spend TPU time on it. From a terminal, that is
  `nbhelpers preflight model.keras --tpu v5e-8 --batch-size 1024`.
- Prefer multiples of 128, for widths and for each replica's batch.
- When a step does not fit, find which part is to blame before you choose a remedy.
- Raise the batch while doubling it still pays. That ends at the ridge, or sooner if the traffic is
  mostly activations.

Next: [11. Survive a lost runtime](11_checkpoints.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    failed=failed.to_dict(),
    mended=mended.to_dict(),
    tidy=tidy.to_dict(),
    too_big=too_big.to_dict(),
    accumulated=accumulated.to_dict(),
    second_opinion=second.to_dict(),
    bounds={name: {size: r.bound for size, r in by.items()} for name, by in reports.items()},
    estimated_microseconds={
        name: {size: 1e6 * r.estimated_step_seconds / size for size, r in by_size.items()}
        for name, by_size in reports.items()
    },
    estimated_hours=hours,
    memory_errors={n: r.hbm_bytes / recorded[n]["hbm_bytes"] - 1 for n, r in estimates.items()},
)
