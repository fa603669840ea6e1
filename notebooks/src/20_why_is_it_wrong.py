# %% [markdown]
"""
# 20. Why is it wrong?

A program is right on your laptop. You move it to a TPU, and it gives other numbers, learns nothing, or
reports a loss of NaN ("not a number"). What changed?

You will meet four causes, and mend each one: products that are rounded, weights that cannot move because they are stored in
bfloat16, a NaN that only a TPU makes, and attention that a TPU computes in another way. Last, you will
rehearse a whole script, and have its mistakes listed by line before it costs you any time on a
chip. Take [lesson 13](13_keras_on_jax.ipynb) first. This one needs no TensorFlow, and takes about
a minute on a CPU.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Logical CPU devices; this lesson's own cells use only the first
preset: str = "auto"  # quick (the sample, if it is installed), full (a download) or auto
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("20_why_is_it_wrong", globals(), backend="jax", tf_data=False)

# %% [markdown]
"""
We need only a few thousand handwritten digits, and one device.
"""

# %%
import os
import re
from importlib import resources

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras import layers, ops

import tpu_check

sample = resources.files("nbhelpers") / "samples" / "mnist.npz"
if settings.preset == "quick" and sample.is_file():
    file, source = str(sample), "bundled sample"
else:
    url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
    file = os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url)
    source = ".npz file"

with np.load(file) as mnist:
    x = mnist["x_train"][:5120].reshape(-1, 784) / np.float32(255)
    y = mnist["y_train"][:5120].astype("int32")
x_train, y_train, x_test, y_test = x[:4096], y[:4096], x[4096:], y[4096:]
print(f"MNIST ({source}): {len(x_train):,} digits to train on, {len(x_test):,} to test")

# %% [markdown]
"""
## 1. What a TPU rounds

A **float32** number keeps about seven digits. A **bfloat16** has half as many bits. It
reaches just as high and as low, but is rounded to two or three digits.
"""

# %%
for number in (3.14159, 256, 257, 1001, 0.999):
    print(f"{number:>8} becomes {float(jnp.bfloat16(number))}")

# %% [markdown]
"""
A TPU's **matrix unit**, the part that does its products, multiplies bfloat16 numbers. So by default, **every product of two matrices and every
convolution first rounds both of its inputs to bfloat16**, even if your arrays are float32. It adds
the products up in float32, and the result says `float32`, so nothing tells you that it happened.
Other operations, or **ops**, such as `+`, `*` and `exp`, are not rounded in this way. Nor is a product whose result has only one row or column, such as a matrix
times a vector, because that does not go to the matrix unit.

You can do that rounding by hand, and so see what to expect. We measure each product's error against
one in float64.
"""

# %%
random = np.random.default_rng(seed)
a, b = random.normal(size=(2, 256, 256)).astype("float32")
exact = a.astype("float64") @ b.astype("float64")


def rounded(array):
    return array.astype(jnp.bfloat16).astype("float32")


def error(product):
    return float(np.abs(product - exact).max() / np.abs(exact).max())


by_hand = rounded(a) @ rounded(b)
print(f"In float32, about {-np.log10(error(a @ b)):.0f} digits are right.")
print(f"With rounded inputs, about {-np.log10(error(by_hand)):.0f} are.")

# %% [markdown]
"""
To get float32 back, ask for it. JAX's products take a `precision`, and the TPU then cuts each
number into bfloat16 parts and multiplies several times: three passes for `"high"`, and six for
`"highest"`, which is as good as float32. So ask only where it matters.

| For | Write |
| --- | --- |
| One product, in JAX (`keras.ops` has no such argument) | `jnp.matmul(a, b, precision="highest")` |
| Every product in a block, such as a layer's `call` | `with jax.default_matmul_precision("highest"):` |
| The whole program, before anything is compiled | `jax.config.update("jax_default_matmul_precision", "highest")` |

The last is the first thing to try when a TPU and a CPU disagree. If the difference goes away,
rounding was the cause.

A CPU multiplies float32 arrays in full, whatever you ask for, so it would hide all of this. Inside
`tpu_check.tpu_rounding()`, which comes with this course, JAX's products on a CPU round as we did by
hand. The block does nothing to a real TPU, so on one, the cells below show the chip's own arithmetic.
"""

# %%
with tpu_check.tpu_rounding():
    usual = np.asarray(jnp.matmul(a, b))
    highest = np.asarray(jnp.matmul(a, b, precision="highest"))

if settings.device == "gpu":
    print("A GPU rounds in a way of its own, so we skip the first comparison.")
else:
    gap = np.abs(usual - by_hand).max()
    assert gap < 1e-3, f"The usual product is {gap:.1e} away from the one rounded by hand."
    print("The usual product is the one rounded by hand.")
assert error(highest) < 1e-5, f"The highest precision has an error of {error(highest):.1e}."
print("The highest precision is as good as float32.")

# %% [markdown]
"""
### When it matters

Rounding does harm when **the small digits are the information**. A Transformer often tells its
tokens apart by the sine of their position times a frequency. Write that multiplication as a matrix
product, and the positions are rounded with it.
"""

# %%
positions = np.arange(2000, 2041, dtype="float32")[:, None]
frequencies = np.float32([[0.25, 0.125]])  # A model has many. We draw the first.
with tpu_check.tpu_rounding():
    waves = {
        precision: np.sin(jnp.matmul(positions, frequencies, precision=precision))[:, 0]
        for precision in ("highest", "default")
    }

curves = {name: dict(zip(positions[:, 0], wave, strict=True)) for name, wave in waves.items()}
nbhelpers.plots.lines(curves, "Rounding merges neighbouring positions", "position", "sine")
distinct = {name: len(set(wave)) for name, wave in waves.items()}
print("Positions that can still be told apart:", distinct)
assert distinct["highest"] == len(positions), "The highest precision should keep every position."

# %% [markdown]
"""
Near 2,000, bfloat16 can count only in eights, so the wave becomes a staircase. The same goes for
timestamps, prices and ids that pass through a product, and for a small difference between two large
products, which we will meet below. To look for it in a model of your own, compare its predictions inside
and outside `tpu_rounding()`.

## 2. Weights that never learn

Ordinary layers hardly notice that rounding, because their inputs are noisy anyway. It is tempting
to go further, and save memory by *storing* the weights in bfloat16 too. Keras's **dtype policy**
says which type a layer computes in and which it stores, and two of its names are one word apart:

| Policy | Computes in | Stores weights in |
| --- | --- | --- |
| `"mixed_bfloat16"` | bfloat16 | float32 |
| `"bfloat16"` | bfloat16 | bfloat16 |

Give one to a layer as its `dtype`, or to all of them with
`keras.mixed_precision.set_global_policy("mixed_bfloat16")` before you build the model. We train one small
classifier under each, and measure how far its weights have moved.
"""

# %%
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def train(policy):
    keras.utils.set_random_seed(seed)
    hidden, last = layers.Dense(64, "relu", dtype=policy), layers.Dense(10, dtype=policy)
    net = keras.Sequential([keras.Input((784,)), hidden, last])
    net.compile("adam", LOSS, metrics=["accuracy"])
    before = hidden.kernel.numpy()
    net.fit(x_train, y_train, batch_size=128, epochs=4, verbose=0)
    _, accuracy = net.evaluate(x_test, y_test, batch_size=128, verbose=0)
    return accuracy, float(np.abs(hidden.kernel.numpy() - before).max())


with jax.default_matmul_precision("highest"):
    runs = {"float32, not rounded": train("float32")}
with tpu_check.tpu_rounding():
    runs |= {f"{name}, rounded": train(name) for name in ("float32", "mixed_bfloat16", "bfloat16")}

accuracies = {name: accuracy for name, (accuracy, _) in runs.items()}
stuck = "bfloat16, rounded"
nbhelpers.plots.bars(accuracies, "Only bfloat16 weights do harm", "test accuracy", 3, [stuck])
print("The bfloat16 weights moved by at most", runs[stuck][1])

# %% tags=["needs-training"]
assert runs[stuck][1] == 0, (
    "This Keras can move bfloat16 weights, so the text below is out of date."
)
others = [accuracy for name, accuracy in accuracies.items() if name != stuck]
assert min(others) > max(others) - 0.02, f"The other three should agree, and they score {others}."

# %% [markdown]
"""
The first three bars are the good news: a TPU's rounding costs this model nothing. The last model
is as it was before training, and Keras gave no warning. That would happen on any device, and two things
cause it.

An update is usually far smaller than its weight, and bfloat16 rounds such a sum back to the
weight. That slows any optimizer. Adam fares worse: each of its updates has a factor of
`sqrt(1 - beta_2 ** step)`, and Keras computes that in the weight's own type, where `beta_2`, which
is 0.999, becomes 1.
"""

# %%
print("A weight of 1 plus an update of 0.001:", jnp.bfloat16(1) + jnp.bfloat16(0.001))
print("Adam's factor:", jnp.sqrt(1 - jnp.bfloat16(0.999) ** 100))

# %% [markdown]
"""
So train with `"mixed_bfloat16"`. Keep `"bfloat16"` for weights that are frozen, as [lesson 17](17_finetune_language_model.ipynb) suggests for a large model. When a loss does not fall, do as we did, and
look at whether a weight moved at all.

A mixed layer rounds its inputs as they come in, so no `precision` can give it their digits back. A layer that
needs them must also have `dtype="float32"`.

## 3. Hunt down a NaN

Here is a model that describes a digit by its distance from 128 landmarks, which are digits picked
from the training set. The fast way to get all those distances is to expand the square:
`(p - q)² = p² - 2pq + q²`. Its author even added a little before taking the root,
to be safe.
"""


# %%
class Distances(keras.Layer):
    def __init__(self, landmarks, precision="default", **kwargs):
        super().__init__(**kwargs)
        self.landmarks, self.precision = landmarks, precision

    def call(self, images):
        with jax.default_matmul_precision(self.precision):
            products = ops.matmul(images, self.landmarks.T)
        squares = ops.sum(images**2, 1, keepdims=True) + np.sum(self.landmarks**2, 1)
        return ops.sqrt(squares - 2 * products + 0.001)


# None is near the start, so that training goes well at first, as it often does.
chosen = np.random.default_rng(seed).choice(np.arange(1024, 4096), 128, replace=False)


def build(precision):
    keras.utils.set_random_seed(seed)
    net = keras.Sequential(
        [
            keras.Input((784,)),
            Distances(x_train[chosen], precision, name="distances"),
            layers.LayerNormalization(name="normalise"),
            layers.Dense(10, name="scores"),
        ]
    )
    net.compile(keras.optimizers.Adam(0.01), LOSS)
    return net


def last_loss(net):
    history = net.fit(x_train, y_train, batch_size=128, shuffle=False, verbose=0)
    return history.history["loss"][-1]


with tpu_check.tpu_rounding():
    print("With a TPU's rounding, the loss is", last_loss(build("default")))

# %% [markdown]
"""
One NaN spreads to the gradients, then to every weight, and from there to everything. By the end of
the epoch there is nothing left to learn from. So go back to the **first** one, and narrow it down in
three steps: the batch, the layer and row, and the op.

**The batch.** Turn shuffling off, so that the run repeats, and train one batch at a time. Keep the
weights from before each step, since the bad step spoils them. (In a long `fit`,
`keras.callbacks.TerminateOnNaN()` stops at that batch and prints its number.)
"""

# %%
net = build("default")
with tpu_check.tpu_rounding():
    for start in range(0, len(x_train), 128):
        images, labels = x_train[start : start + 128], y_train[start : start + 128]
        good_weights = net.get_weights()
        if not np.isfinite(net.train_on_batch(images, labels)):
            break

net.set_weights(good_weights)
print(f"The first bad batch is number {start // 128}.")
assert np.isfinite(images).all(), "The NaN is in the data itself."
print("Its inputs are finite.")

# %% [markdown]
"""
**The layer and the row.** Always look at the inputs first, because a missing value in the data is
the commonest cause. Ours are clean, so the model makes the NaN itself. A second model on the same
layers can return what every one of them computes.
"""

# %%
probe = keras.Model(net.inputs[0], {layer.name: layer.output for layer in net.layers})
with tpu_check.tpu_rounding():
    outputs = probe.predict_on_batch(images)

bad_rows = {
    layer.name: np.flatnonzero(~np.isfinite(outputs[layer.name]).all(axis=1)).tolist()
    for layer in net.layers
}
bad_layer = next(name for name, rows in bad_rows.items() if rows)
example = start + bad_rows[bad_layer][0]
print(f"The first bad layer is {bad_layer}, in the rows {bad_rows[bad_layer]}.")
assert example in chosen, f"We expected a landmark, and example {example} is not one."
print(f"The first of those is example {example}, which is one of the landmarks.")

# %% [markdown]
"""
**The op.** Under `jax.debug_nans`, JAX looks at every result, and raises an error at the first NaN.
That makes the device wait for Python after each op, so use it only to hunt. JAX first says that it will run
the failing part again without compiling it, and then names the op.
"""

# %%
with tpu_check.tpu_rounding(), jax.debug_nans(True):
    try:
        net(images)
    except FloatingPointError as found:
        said = re.search(r"invalid value \(nan\) encountered in (\w+)", str(found))
        bad_op = said[1]
print("FloatingPointError:", said[0])

# %% [markdown]
"""
Now the story is whole. A landmark's distance from itself is zero, so `2pq` should cancel `p² + q²`
exactly. But `pq` is a matrix product and is rounded, while the squares are not. What is left can be below
zero by far more than the 0.001 that was added, and a negative number has no root.

On a laptop the same code trains without a fault. The mend is to give that one product its digits back.
"""

# %%
landmarks = x_train[chosen]
left_over = 2 * np.sum(landmarks**2, 1) - 2 * np.sum(rounded(landmarks) ** 2, 1)
print(f"With rounding, a squared distance can be {left_over.min():.1f}.")

with tpu_check.tpu_rounding():
    mended_loss = last_loss(build("highest"))
assert np.isfinite(mended_loss), "The loss is still NaN, even with the highest precision."
print("With the highest precision in that layer, the loss is finite.")

# %% [markdown]
"""
A NaN that appears on a CPU too is hunted in the same way. If every layer is finite, look at the
loss. If that is finite as well, the NaN is in a gradient, as at the root of exactly zero: see which weights
the step spoiled, and look just after the last of them. If the loss
climbs for some steps first, lower the learning rate.

## 4. Attention that a TPU computes differently

In **attention**, each position of a sequence looks at the others. A **causal** mask lets it look
only at itself and earlier ones, which is right for generating text and wrong for classifying it.

When the first device is a TPU, Keras hands attention to a special **kernel**, a routine written for
that chip. Keras calls this **flash attention**, and JAX calls it the splash kernel. In Keras 3.13 to 3.16, a layer that has no mask gets
a causal one there, if its length is a multiple of 128. On one chip that happens in silence, and on
several the step crashes. We know this from Keras's source, and a CPU never takes that path.

You can test an attention layer for it, on any device. Change the last token, and see whether the first
position's output changes. It should. We also test a layer that we make causal on purpose, to show what the
fault would look like.
"""


# %%
def attention_model(**call_options):
    tokens = keras.Input((128, 16))
    attention = layers.MultiHeadAttention(2, 8, name="attention")
    net = keras.Model(tokens, attention(tokens, tokens, **call_options))
    net.compile("adam", "mse")
    return net


def first_sees_last(net):
    tokens = np.random.default_rng(seed).normal(size=(1, 128, 16)).astype("float32")
    changed = tokens.copy()
    changed[:, -1] += 10
    before, after = net.predict_on_batch(tokens), net.predict_on_batch(changed)
    return not np.allclose(before[:, 0], after[:, 0])


sees = {
    "no mask": first_sees_last(attention_model()),
    "a causal mask": first_sees_last(attention_model(use_causal_mask=True)),
}
print("Does the first position see the last?", sees)
assert sees["no mask"], "Attention without a mask is causal here. Switch flash attention off."
assert not sees["a causal mask"], "Our test cannot tell a causal layer from another."

# %% [markdown]
"""
Even on a TPU the first answer should be `True` here, because this lesson's set-up called
`keras.config.disable_flash_attention()`. That is the mend: call it before you build or load a model.

Without a chip, [preflight](10_preflight.ipynb) can tell you. It follows a model's training step without
running it, and asks Keras which way each layer would go on a TPU. `v5e-1` names Colab's one chip, and
`v5e-8` Kaggle's eight. We put Keras's default back for a moment, to see
what it says.
"""

# %%
keras.config.enable_flash_attention()
try:
    exposed = attention_model()
    verdict = tpu_check.preflight(exposed, "v5e-1", batch_size=8, method="estimate")
finally:
    keras.config.disable_flash_attention()

for finding in verdict.findings:
    print(f"In {finding.layer}: {finding.message}")
assert verdict.findings, "Preflight should have found the attention's fault, and found nothing."

# %% [markdown]
"""
## 5. Rehearse a whole script

You knew what to look for each time. With a script of your own you will not, and a free TPU gives you
only so many hours to find out. This script runs to its end on a laptop, with no error. How many
mistakes can you see?
"""

# %%
script = settings.new_folder("script") / "train.py"

# %% tags=["nbval-ignore-output"]
# %%writefile "{script}"
import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from keras import layers, ops

keras.distribution.set_distribution(keras.distribution.DataParallel())
keras.utils.set_random_seed(0)

mnist = np.load(sys.argv[1])
x = mnist["x_train"][:4100].reshape(-1, 784) / np.float32(255)
y = mnist["y_train"][:4100]
landmarks = x[:128]


def distances(images):
    products = jax.numpy.matmul(images, landmarks.T)
    squares = ops.sum(images**2, 1, keepdims=True) + np.sum(landmarks**2, 1)
    return ops.sqrt(squares - 2 * products + 0.001)[..., None]


images = keras.Input((784,))
tokens = layers.Lambda(distances, (128, 1), name="distances")(images)
tokens = layers.Dense(8)(tokens)
tokens += layers.MultiHeadAttention(1, 8)(tokens, tokens)
scores = layers.Dense(10, dtype="bfloat16")(layers.Flatten()(tokens))

network = keras.Model(images, scores)
network.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
network.fit(x, y, batch_size=128, epochs=100)
network.save_weights("rehearsed.weights.h5")

# %% [markdown]
"""
A **rehearsal** runs the script as it is, on as many logical CPU devices as the TPU has chips, with a
TPU's rounding. It cuts each `fit` to a few steps and its last batch, carries on past the mistakes that
it finds, and throws away whatever the script writes. In a terminal, the command is
`nbhelpers rehearse train.py --tpu v5e-8 -- mnist.npz`, with the script's own arguments after `--`.

A model of three steps must never replace your real one, on disk or on a server. So the operating
system confines the script: it can write only to a scratch folder, and cannot use the network. A script
that has to download something needs the option `--online`.

Only a recent Linux can confine a script, and on any other machine the rehearsal refuses to start. We
have just read this script, which sends nothing and saves one file, so there we let it run unconfined.
"""


# %% tags=["nbval-ignore-output"]
def rehearse(script):
    try:
        return tpu_check.rehearse(script, "v5e-8", arguments=[file], quiet=True)
    except tpu_check.ConfinementError:
        print("This machine cannot confine a script, so this one runs unconfined.")
        return tpu_check.rehearse(script, "v5e-8", arguments=[file], quiet=True, unconfined=True)


first = rehearse(script)
first

# %% [markdown]
"""
Three are this lesson's, and the fourth is lesson 13's short last batch. The laptop showed none of them:
it has one device, does not round, has no special kernel, and does not say when a layer stops learning.
We make the four changes, and rehearse again.
"""

# %% tags=["nbval-ignore-output"]
MENDS = {
    "landmarks.T)": 'landmarks.T, precision="highest")',
    "keras.utils.set": "keras.config.disable_flash_attention()\nkeras.utils.set",
    '"bfloat16"': '"mixed_bfloat16"',
    "4100": "4096",
}
text = script.read_text()
for mistake, mend in MENDS.items():
    text = text.replace(mistake, mend)
mended_script = script.with_name("mended.py")
mended_script.write_text(text)

second = rehearse(mended_script)

# %%
found = sorted(finding.kind for finding in first.findings)
print("Found at first:", found)
assert len(found) == 4, f"The script has four mistakes, and the rehearsal found {found}."
assert second.ok and not second.findings, f"The mended script is not clean:\n{second}"
assert not os.path.exists("rehearsed.weights.h5"), "The rehearsal left the script's file behind."
print("The mended script ran to its end with no finding, and left no file behind.")

# %% [markdown]
"""
If a rehearsal could not examine some training, it says so, and its report is not `ok`. Even a clean one is no proof. It takes only a few steps, so it cannot see a loss that blows up in
the tenth epoch, or rounding that blurs a result without making a NaN, as it did to our positions.
Nothing ran on a TPU. What it does is clear away the mistakes that a laptop can find, so that your
hours on the chip go to training.

## Exercise

A shop keeps a table of `prices`, with a row for each item and a column for each currency. Its model
looks up a batch of items by multiplying their one-hot rows with that table.
Rounded as on a TPU, a price of 1,234.50 comes out at 1,232. Make `look_up` exact, without slowing any
other product in the program. There is more than one good answer.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def look_up(prices, ids):
    return jax.nn.one_hot(ids, len(prices)) @ prices  # Mend this.


nbhelpers.exercises.check(look_up)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

Ask this product for the highest precision, as below. Or use no product at all: `prices[ids]` only
copies numbers, and rounds nothing.

```python
def look_up(prices, ids):
    rows = jax.nn.one_hot(ids, len(prices))
    return jax.numpy.matmul(rows, prices, precision="highest")


nbhelpers.exercises.check(look_up)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- A TPU rounds the inputs of a product of matrices to bfloat16. Most layers do not mind. Where the small
  digits matter, ask for `"highest"` precision.
- Train with `"mixed_bfloat16"`, and never with weights that are stored in bfloat16. Keep a layer that
  needs its digits in `"float32"`.
- Hunt the first NaN: its batch, then its layer and row, then its op.
- Switch flash attention off before you build a model.
- Rehearse a script before you spend a TPU's time on it.

Next: [21. Instruction tuning](21_instruction_tuning.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    data=f"mnist ({source})",
    product_errors={"by hand": error(by_hand), "usual": error(usual), "highest": error(highest)},
    distinct_positions=distinct,
    accuracies=accuracies,
    weights_moved={name: moved for name, (_, moved) in runs.items()},
    first_nan={"layer": bad_layer, "op": bad_op, "is_a_landmark": example in chosen},
    mended_loss=mended_loss,
    first_sees_last=sees,
    attention_findings=[finding.kind for finding in verdict.findings],
    rehearsals=[first.to_dict(), second.to_dict()],
)
