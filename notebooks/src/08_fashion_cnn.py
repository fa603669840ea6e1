# %% [markdown]
"""
# 8. Compare devices fairly

"The TPU was twice as fast as the GPU, but the accuracy changed when I moved the model to the
CPU." Reports like that are common. How would you check one?

You will train a convolutional network on Fashion-MNIST, put runs from different devices on one chart,
and measure what bfloat16 gains and how far it moves a prediction. The `quick`
preset takes about a minute on a CPU.
"""

# %% tags=["parameters"]
backend = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas = 8  # Logical CPU devices, used when there is no accelerator
preset = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed = 0  # The same seed repeats a CPU run
output_dir = "outputs"  # Results go in a subfolder named after the lesson
model = None  # fashion_cnn or fashion_cnn_small; None takes the preset's
epochs = None  # None takes the model's default, here and below
steps_per_epoch = None  # Optimizer updates in an epoch
batch_size = None  # The global batch, shared among the replicas
learning_rate = None  # The optimizer's step size
steps_per_execution = None  # Steps in one call to the device
target_accuracy = None  # Stop early at this validation accuracy, such as 0.92
min_accuracy = None  # The run fails below this validation accuracy, such as 0.85
compare_with = None  # A folder of results files from other runs of this lesson

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("08_fashion_cnn", globals())  # Before Keras is imported.

# %%
import json
from functools import partial

import keras
import numpy as np
from keras import layers

strategy = settings.connect()

# %% [markdown]
"""
## A model to compare

Fashion-MNIST is pictures of clothes, in MNIST's format. We hold out a tenth of the training images for
validation, so that stopping at `target_accuracy` does not flatter the test score.
"""

# %%
fashion, x_val, y_val = nbhelpers.load_data("fashion_mnist", settings.preset).hold_out(0.1)
plan = nbhelpers.plan_training(
    settings, fashion, strategy.num_replicas_in_sync, for_fit=False, optimizer="Adam"
)
print(f"{fashion}, {len(y_val):,} for validation", plan, sep="\n")

# %% [markdown]
"""
This is the `quick` preset's network. The `full` one is built in the same way, with three wider blocks.
"""


# %% tags=["fashion_cnn_small"]
def fashion_cnn_small():
    net = keras.Sequential([keras.Input((28, 28, 1))])
    for filters in (16, 32):
        net.add(layers.BatchNormalization(momentum=0.9))  # Catches up within a short run.
        net.add(layers.Conv2D(filters, 3, padding="same", activation="elu"))
        net.add(layers.MaxPooling2D())
        net.add(layers.Dropout(0.1))
    for layer in (layers.Flatten(), layers.Dense(64, "elu"), layers.Dropout(0.2)):
        net.add(layer)
    net.add(layers.Dense(10, dtype="float32"))  # Even under bfloat16, for an accurate loss.
    return net


# %% [markdown]
"""
`nbhelpers.train` calls us back after each epoch, and stops if we return `True`. The learning rate falls to
zero along a cosine, which settles the weights at the end.
"""


# %%
def new_model(rate):
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        is_ours = plan.model == "fashion_cnn_small"
        net = fashion_cnn_small() if is_ours else nbhelpers.build_model(plan.model)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        net.compile(keras.optimizers.Adam(rate), loss)
    return net


def score(net, images, labels):
    return nbhelpers.score(nbhelpers.predict(net, images, scale_pixels=True), labels)


batches = partial(
    nbhelpers.training_batches, fashion.x_train, fashion.y_train, plan.batch_size, seed
)

# %% tags=["nbval-ignore-output"]
net = new_model(keras.optimizers.schedules.CosineDecay(plan.learning_rate, plan.steps))
validations = {}


def validate(run):
    validation = validations[run.step] = score(net, x_val, y_val)
    print(f"step {run.step:>5}: validation {validation}")
    return target_accuracy is not None and validation.accuracy >= target_accuracy


run = nbhelpers.train(
    net,
    batches,
    plan.steps,
    steps_per_execution=plan.steps_per_execution,
    report_every=plan.steps_per_epoch,
    on_report=validate,
)
reached = validations[run.step].accuracy
assert reached >= float(min_accuracy or 0), (
    f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
)
test = score(net, fashion.x_test, fashion.y_test)
print("Test", test)

# %% [markdown]
"""
## Your own table of devices

A comparison is fair when only the device changes. Each run of this lesson keeps a copy of its
results in a `runs` folder, and the chart shows every run that it finds there or in
`compare_with`. A run whose model, data, backend or training plan differs from this one's is
hatched, and the difference is named.

Batch normalisation blurs this a little. On TensorFlow each replica normalises its own share of
the batch, so the number of replicas changes the training slightly. On JAX the statistics are
those of the global batch.

To build your table in Colab:

1. Set `preset` to `"full"`, since `"auto"` picks other data on a CPU, and `epochs` to 1 if you
   only want the speed.
2. Mount Drive and point `output_dir` at it, because changing the runtime wipes the disk.
3. Run all on the CPU, GPU and TPU runtimes in turn.

**Preflight** is this course's check of a model for a TPU, which [lesson 10](10_preflight.ipynb) explains.
The chart also shows its estimate for this model and batch, on this run's TPU or else on one v5e
chip. It leaves out the input and the calls from Python, so a real run of so small a model will
be well below it.
"""

# %% tags=["hide-input"]
# File this run with the earlier ones, under a name that says what it was.
speed = run.examples_per_second
this_run = vars(plan) | {
    "format_version": 1,
    "backend": settings.backend,
    "device": settings.device,
}
this_run |= {"chip": settings.chip, "preset": settings.preset, "data": fashion.label}
this_run |= {"train_examples": fashion.train_examples, "test_accuracy": test.accuracy}
this_run |= {"examples_per_second": speed, "epochs": len(validations)}
runs = settings.folder / "runs"
runs.mkdir(exist_ok=True)
keys = ("backend", "device", "chip", "replicas", "model", "batch_size", "preset")
keys += ("epochs", "steps_per_epoch", "learning_rate", "steps_per_execution")
file_name = "-".join(str(this_run[key]) for key in keys if this_run[key]).replace("/", "-")
written = (runs / f"{file_name}.json").write_text(json.dumps(this_run))

# %%
report = nbhelpers.preflight(
    net, settings.tpu_slice(plan.replicas), plan.batch_size, method="estimate"
)
# TensorFlow's build for TPUs cannot make estimates, and the charts then say so.
no_estimate = "none from this TensorFlow"
estimate = report.estimated_step_seconds and plan.batch_size / report.estimated_step_seconds

# %% tags=["nbval-ignore-output"]
speeds, flagged = {}, []
for number, other in enumerate(nbhelpers.compare_results(this_run, [runs, compare_with]), 1):
    library = other.get("backend", "tensorflow")
    label = f"{number}. {other['name']}, {library}, accuracy {other['test_accuracy']:.3f}"
    if other["differs_in"]:
        label += f"\nnot comparable: {', '.join(other['differs_in'])}"
        flagged.append(label)
    speeds[label] = other["examples_per_second"]
speeds[f"{report.tpu}: an estimate, not a run"] = estimate
title, unit = "Training speed by device", "warm examples a second"
nbhelpers.plots.bars(speeds, title, unit, flagged=flagged, missing=no_estimate)

# %% [markdown]
"""
Logical CPU devices share the same cores, so for a fair CPU bar set `replicas` to 1. And expect a
real TPU to lead by far less than this estimate: a model of this size cannot keep one busy.

## What bfloat16 gains, and what it moves

Now for the second half of the report, the accuracy that changed. bfloat16 is float32 rounded to the nearest 16-bit number. It has the same range, but only two or
three decimal digits.
"""

# %%
numbers = np.float32([3.14159, 259, 1.001, 1e30])
print("float32: ", *(f"{number:>9.6g}" for number in numbers))
print("bfloat16:", *(f"{number:>9.6g}" for number in numbers.astype("bfloat16").astype("float32")))

# %% [markdown]
"""
Adding 0.001 to 1 changes nothing, so small updates to bfloat16 weights would be lost. Under the
`mixed_bfloat16` policy, layers therefore compute in bfloat16 and keep their weights in float32.
(GPUs often use float16, whose range is so narrow that small gradients vanish unless the loss is
first multiplied up, which is called **loss scaling**. bfloat16 needs none.)

We carry on training under that policy. Most CPUs only emulate bfloat16, slowly, so there we take
just a few steps.
"""

# %%
keras.config.set_dtype_policy("mixed_bfloat16")
try:
    mixed = new_model(plan.learning_rate / 100)
finally:
    keras.config.set_dtype_policy("float32")  # The policy is global, so put it back.

mixed.set_weights(net.get_weights())
mixed_steps = 5 if settings.device == "cpu" else plan.steps_per_epoch
nbhelpers.train(mixed, batches, mixed_steps, steps_per_execution=plan.steps_per_execution)

layer = mixed.layers[1]
print(f"{mixed_steps} steps in {layer.compute_dtype}, with weights in {layer.variable_dtype}")
assert (layer.compute_dtype, layer.variable_dtype) == ("bfloat16", "float32"), (
    "Set the policy to mixed_bfloat16 before you build the model."
)

# %% [markdown]
"""
What would we gain on a TPU? Training keeps the layers' outputs, the **activations**, for the
backward pass. In most networks they take far more memory than the weights, and moving them takes
much of the step. A CPU cannot show that, so we ask preflight about Colab's chip, `v5e-1`, at a
batch that suits it.
"""

# %% tags=["nbval-ignore-output"]
estimates = {
    policy: nbhelpers.preflight(each, "v5e-1", 1024, method="estimate")
    for policy, each in {"float32": net, "mixed_bfloat16": mixed}.items()
}
memory, step_ms = dict.fromkeys(estimates), dict.fromkeys(estimates)
for policy, each in estimates.items():
    if each.estimated_step_seconds:
        memory[policy] = (each.hbm_bytes - each.argument_bytes) / 2**20
        step_ms[policy] = 1000 * each.estimated_step_seconds

title = "Activations and gradients on v5e-1 (estimated)"
nbhelpers.plots.bars(memory, title, "MiB", missing=no_estimate)
title = "A step of 1,024 examples on v5e-1 (estimated)"
nbhelpers.plots.bars(step_ms, title, "milliseconds", 2, missing=no_estimate)

# %% [markdown]
"""
Smaller activations leave room for a larger batch, and there is less to move through the chip's
memory. Neither figure quite halves, since batch normalisation and the loss still work in float32.

Now for the price. Copy those weights into a float32 model on the CPU, as
[lesson 6](06_cpu_inference.ipynb) did, and ask both models about the same test images.
"""

# %% tags=["nbval-ignore-output"]
images, labels = fashion.x_test[:1000], fashion.y_test[:1000]
mixed_logits = nbhelpers.predict(mixed, images, scale_pixels=True)
keras.distribution.set_distribution(None)
with keras.device("cpu"):
    on_cpu = nbhelpers.build_model(plan.model)
    on_cpu.set_weights(mixed.get_weights())
    cpu_logits = nbhelpers.predict(on_cpu, images, scale_pixels=True)

shift = np.abs(keras.ops.softmax(mixed_logits) - keras.ops.softmax(cpu_logits)).max(axis=1)
changed = int(np.sum(mixed_logits.argmax(axis=1) != cpu_logits.argmax(axis=1)))
print("bfloat16:      ", nbhelpers.score(mixed_logits, labels))
print("float32 on CPU:", nbhelpers.score(cpu_logits, labels))
print(f"Probabilities moved by {np.median(shift):.4f} typically, and {shift.max():.4f} at most.")
print(f"{changed} of {len(labels):,} predictions changed class.")
if reached > 0.75:
    assert changed < 0.02 * len(labels), f"{changed} changed, and rounding explains fewer than 2%."
else:
    print("A model that has hardly learned is full of near-ties, so we make no claim about it.")

# %% [markdown]
"""
Only near-ties can change class. So if accuracy moves by whole points when a model changes device,
suspect something else first: other preprocessing, other weights, or a dropped last batch.

A TPU's matrix unit rounds its inputs to bfloat16 even under the float32 policy, so expect small
shifts of this kind there too. On JAX, products inside `with jax.default_matmul_precision("highest"):`
keep float32's digits, at the cost of several passes through the matrix unit.
"""

# %% [markdown]
"""
## Exercise

Port this model to mixed precision. Its hidden layer should compute in bfloat16, while its weights
and its logits stay float32. Leave the global policy as you found it: a layer takes a policy of its
own as `dtype`.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def in_bfloat16(classes):
    hidden = keras.layers.Dense(128, "relu")
    return keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(classes)])


nbhelpers.exercises.check(in_bfloat16)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def in_bfloat16(classes):
    hidden = keras.layers.Dense(128, "relu", dtype="mixed_bfloat16")
    return keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(classes)])


nbhelpers.exercises.check(in_bfloat16)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Compare devices on warm steps, with the same model, batch and data.
- `mixed_bfloat16` keeps float32 weights, which load into a float32 model as they are.

Next: [9. Sequences and large batches](09_imdb_lstm.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
on_training = score(net, fashion.x_train, fashion.y_train)
results = nbhelpers.save_results(
    settings,
    plan,
    fashion,
    test,
    steps=net.optimizer.iterations.numpy(),
    examples_per_second=run.examples_per_second,
    step_seconds=plan.batch_size / speed if speed else None,
    estimated_step_seconds=report.estimated_step_seconds,
    estimated_for=report.tpu,
    train_accuracy=on_training.accuracy,
    validation_accuracy=validations[run.step].accuracy,
    validation_loss=validations[run.step].loss,
    history={
        step: {"loss": loss, "val_loss": validations[step].loss}
        for step, loss in run.losses.items()
    },
    activation_mib=memory,
    estimated_step_ms=step_ms,
    estimated_examples_per_second=estimate,
    bfloat16_largest_shift=shift.max(),
    bfloat16_changed_fraction=changed / len(labels),
)
written = (runs / f"{file_name}.json").write_text(json.dumps(results))
