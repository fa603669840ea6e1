# %% [markdown]
"""
# 16. A model too large for one chip

Most people come to a TPU because their model does not fit anywhere else, and the first thing that
they meet there is an out-of-memory error. Where does the memory go, and how do you get it back?

The lesson has two parts, which you can take on different days. The second uses the first one's model, so always run from the top.

1. **Split a model over the chips.** You will write a small language model, lay its weights out in three
   ways, train it to write film reviews, and save it in pieces.
2. **Make a large one fit.** You will scale the same code to two billion parameters, predict by hand that
   it cannot fit on eight chips, have preflight confirm that, and mend it.

The parts of a chip decide all of it. Whatever a step needs must fit in each chip's HBM, from which the numbers pass through a
core's VMEM to its matrix units, the MXUs. And whatever you split must travel between the chips, over ICI.

It builds on [lesson 13](13_keras_on_jax.ipynb) and [lesson 10](10_preflight.ipynb), and takes about two
minutes on a CPU. On Colab's single chip the small model trains on the chip, and the sharding is
shown on logical CPU devices.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
epochs: Optional[int] = None  # None is 4 for the quick preset, and 20 for the full one
steps_per_epoch: Optional[int] = None  # Updates in an epoch; None is 40, or 200 for full
batch_size: Optional[int] = None  # The global batch, shared among the devices; None is 32
learning_rate: Optional[float] = None  # The optimizer's step size; None is 0.003

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("16_sharded_transformer", globals(), backend="jax", extras=["orbax"])

# %% [markdown]
"""
## Part 1: split a model over the chips

### A GPT, written out

A **GPT** reads a row of **tokens** (here, numbered words) and predicts the next token at every
position. It looks each token up as a vector of `width` numbers, and passes the vectors through a
stack of identical **blocks**. A block has two parts. In **attention**, each position gathers
information from those before it, in several independent **heads**. In the **MLP**, two dense
layers work on each position alone. Nearly all the weights are in the six dense layers of each
block, and we name them, because a name is how we will say where a weight should live.

`gpt` takes three more arguments, `policy`, `remat` and `accumulate`. They are remedies for a lack
of memory, and stay off until we need them.
"""

# %% tags=["preflighted"]
from functools import partial

import keras
from keras import layers, ops
from keras.distribution import DeviceMesh, LayoutMap, ModelParallel


class Embed(layers.Layer):
    def __init__(self, words, length, width, **options):
        super().__init__(**options)
        self.words = layers.Embedding(words, width, dtype=self.dtype_policy, name="words")
        self.places = layers.Embedding(length, width, dtype=self.dtype_policy, name="places")

    def call(self, tokens):
        return self.words(tokens) + self.places(ops.arange(tokens.shape[1]))


class Block(layers.Layer):
    def __init__(self, width, heads, **options):
        super().__init__(**options)
        self.heads = heads
        dense = partial(layers.Dense, use_bias=False, dtype=self.dtype_policy)
        self.norms = [
            layers.RMSNormalization(dtype=self.dtype_policy, name=name)
            for name in ("norm_1", "norm_2")
        ]
        self.query = dense(width, name="query")
        self.key = dense(width, name="key")
        self.value = dense(width, name="value")
        self.merge = dense(width, name="merge")
        self.up = dense(4 * width, activation="gelu", name="up")
        self.down = dense(width, name="down")

    def call(self, x):
        _, length, width = x.shape
        by_head = (-1, length, self.heads, width // self.heads)
        normed = self.norms[0](x)
        query = ops.reshape(self.query(normed), by_head)
        key = ops.reshape(self.key(normed), by_head)
        value = ops.reshape(self.value(normed), by_head)
        # No peeking ahead. Set-up's switch for flash attention does not reach a direct call.
        attended = ops.dot_product_attention(
            query, key, value, is_causal=True, flash_attention=False
        )
        x = x + self.merge(ops.reshape(attended, (-1, length, width)))
        return x + self.down(self.up(self.norms[1](x)))


def gpt(words, length, width, heads, depth, policy="float32", remat=False, accumulate=None):
    blocks = [f"block_{number}" for number in range(depth)]
    tokens = keras.Input((length,), dtype="int32")
    x = Embed(words, length, width, dtype=policy, name="embed")(tokens)
    with keras.RematScope("list_of_layers", layer_names=blocks if remat else ["none"]):
        for name in blocks:
            x = Block(width, heads, dtype=policy, name=name)(x)
    x = layers.RMSNormalization(dtype=policy, name="norm")(x)
    logits = layers.Dense(words, use_bias=False, dtype=policy, name="head")(x)

    net = keras.Model(tokens, logits)
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=accumulate)
    net.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return net


# %% [markdown]
"""
### Three ways to share the work

Arrange the chips in a **mesh** with two axes, `batch` and `model`. Keras always splits the rows
of a batch over `batch`. What happens to the weights is up to a **layout map**: its keys are
regular expressions that must match the whole of a weight's path, such as `block_0/up/kernel`, and
its values name a mesh axis, or `None`, for each axis of that weight. A weight that matches no key
is copied to every chip, and one that matches two is an error.

| | Mesh | The batch | The weights | What the chips send each other |
| --- | --- | --- | --- | --- |
| **Data parallel** | 8 x 1 | Split | Copied | They add up the gradients (an **all-reduce**) |
| **Fully sharded** (FSDP) | 8 x 1 | Split | Split | They collect each weight just before using it (an **all-gather**), and each keeps only its slice of the summed gradient (a **reduce-scatter**) |
| **Tensor parallel** | 1 x 8 | Copied | Split | Each multiplies by its own slice, and they all-reduce the results, twice in every block |

The all-gather is what makes full sharding work. Between uses, a chip keeps only its own slice of a weight.
Just before a layer runs, the chips hand their slices round, and afterwards each throws the others' away.

![Four chips each keep one of the slices A, B, C and D of a weight. After an all-gather, every chip holds all four, for as long as the layer runs.](diagrams/all_gather.png)

For tensor parallelism we take layers in pairs, such as `up` and `down`, and split the first by
columns and the second by rows. One
chip's output columns are then exactly the input rows that it needs next, and nothing has to move
in between.
"""


# %% tags=["preflighted"]
def data_parallel(mesh):
    return LayoutMap(mesh)


def fully_sharded(mesh):
    layout = LayoutMap(mesh)
    layout[".*/(kernel|embeddings)"] = ("batch", None)
    return layout


def tensor_parallel(mesh):
    layout = LayoutMap(mesh)
    layout[".*(query|key|value|up|head)/kernel"] = (None, "model")
    layout[".*(merge|down)/kernel"] = ("model", None)
    layout[".*/embeddings"] = (None, "model")
    return layout


def spread(layout, shape, devices):
    """A Keras distribution. Models that are built in its scope are laid out as it says."""
    mesh = DeviceMesh(shape, ["batch", "model"], devices)
    return ModelParallel(layout_map=layout(mesh), batch_dim_name="batch")


# %% [markdown]
"""
To see them, we build a small GPT in each of the three ways on eight logical CPU devices, and draw
where one weight went. We build a fourth on a single device, to compare with later.
"""

# %%
import jax
import numpy as np

SMALL = {"words": 2048, "length": 64, "width": 128, "heads": 8, "depth": 2}
cpus = jax.devices("cpu")[:8]
ways = {
    "data parallel": spread(data_parallel, (8, 1), cpus),
    "fully sharded": spread(fully_sharded, (8, 1), cpus),
    "tensor parallel": spread(tensor_parallel, (1, 8), cpus),
    "one device": spread(data_parallel, (1, 1), cpus[:1]),
}

nets = {}
for name, distribution in ways.items():
    keras.utils.set_random_seed(seed)  # So that all begin with the same weights.
    with distribution.scope():
        nets[name] = gpt(**SMALL)

kernels = {name: nets[name].get_layer("block_0").up.kernel.value for name in list(ways)[:3]}
nbhelpers.plots.shards(kernels, "Where block_0/up/kernel lives")

# %% [markdown]
"""
### Proof: sharded training equals one device

The model's code never mentions a chip, and the compiler adds the communication, so a layout
should change where the arithmetic happens and nothing else. Let us check, on real text. We keep
the commonest words of the IMDB reviews, give every other word the number 0, and cut the stream
into rows. A row's labels are the same row, one word later.
"""

# %%
import collections
import re

imdb = nbhelpers.load_data("imdb_reviews", settings.preset)


def words_in(reviews):
    return re.findall(r"[a-z']+|[.,!?]", " ".join(reviews).lower().replace("<br />", " "))


counts = collections.Counter(words_in(imdb.x_train))
vocabulary = ["[rare]", *(word for word, _ in counts.most_common(SMALL["words"] - 1))]
number_of = {word: number for number, word in enumerate(vocabulary)}


def rows_of(reviews):
    stream = np.array([number_of.get(word, 0) for word in words_in(reviews)], "int32")
    size = SMALL["length"] + 1
    rows = stream[: len(stream) // size * size].reshape(-1, size)
    return rows[:, :-1], rows[:, 1:]


x_train, y_train = rows_of(imdb.x_train)
x_test, y_test = (part[:256] for part in rows_of(imdb.x_test))
print(f"{imdb.label}: {len(x_train):,} rows of {SMALL['length']} words")

# %% [markdown]
"""
Each model takes three steps on the same batches. We use plain SGD here, because Adam rescales the
gradient and would hide a mistake in its size.
"""

# %%
at_the_start = nets["one device"].get_weights()
for name, distribution in ways.items():
    with distribution.scope():  # fit reads the distribution too, to place each batch.
        nets[name].compile(keras.optimizers.SGD(0.1), nets[name].loss)
        nets[name].fit(x_train[:24], y_train[:24], batch_size=8, shuffle=False, verbose=0)

on_one = nets["one device"].get_weights()
gaps = {name: nbhelpers.largest_difference(on_one, nets[name].get_weights()) for name in kernels}
for name, gap in gaps.items():
    assert gap < 1e-5, f"With the {name} layout, a weight is {gap:.1e} away from one device's."
    print(f"{name:>15} agrees with one device to 1e-5.")
moved = nbhelpers.largest_difference(on_one, at_the_start)
assert moved > 1e-3, f"No weight moved by more than {moved:.1e}, so agreeing proves little."
print("The weights moved by over 100 times that.")

# %% [markdown]
"""
### Train it, and let it write

Now train in earnest, fully sharded over this run's own devices. On a single chip the mesh is
1 x 1, and the same code runs. The loss to beat is that of a model that knows only how common each
word is.
"""

# %% tags=["nbval-ignore-output"]
devices = jax.devices(settings.device)[: replicas if settings.device == "cpu" else None]
quick = settings.preset == "quick"
rounds = epochs or (4 if quick else 20)
steps = steps_per_epoch or (40 if quick else 200)
batch = batch_size or 32
if batch % len(devices):
    raise nbhelpers.ParameterError(f"batch_size must be a multiple of {len(devices)}, the devices.")
if SMALL["length"] % len(devices):
    raise nbhelpers.ParameterError("The weights do not divide evenly. Set replicas to 2, 4 or 8.")


def random_batches():
    random = np.random.default_rng(seed)
    while True:
        chosen = random.integers(len(x_train), size=batch)
        yield x_train[chosen], y_train[chosen]


keras.utils.set_random_seed(seed)
training = spread(fully_sharded, (len(devices), 1), devices)
with training.scope():
    small = gpt(**SMALL)
    small.optimizer.learning_rate = float(learning_rate or 0.003)
    options = {"callbacks": [keras.callbacks.TerminateOnNaN()], "shuffle": False, "verbose": 0}
    history = small.fit(random_batches(), epochs=rounds, steps_per_epoch=steps, **options)
    test_loss = small.evaluate(x_test, y_test, batch_size=64, verbose=0)
assert np.isfinite(test_loss), "The loss is not finite. Lower learning_rate."

frequencies = np.bincount(y_train.ravel(), minlength=SMALL["words"]) / y_train.size
frequency_loss = -np.log(frequencies[y_test]).mean()
print(
    f"{small.count_params():,} parameters, {rounds * steps} steps on {len(devices)} {settings.device} device(s)"
)
print(f"Held-out loss {test_loss:.2f}; word frequencies alone give {frequency_loss:.2f}")

# %% tags=["needs-training"]
if any([epochs, steps_per_epoch, batch_size, learning_rate]):
    print("You have changed how it trains, so we make no claim about the loss.")
else:
    assert test_loss < frequency_loss, f"{test_loss:.2f} does not beat {frequency_loss:.2f}."
    print("The model beats the word frequencies.")

# %% [markdown]
"""
To write, we ask for the next word, add it to the row, and ask again. Each new input shape would
be compiled anew, so the row keeps its full length and we fill it in from the left. No position
sees those after it, so the zeros that wait there do no harm. Expect a model this small to have
the tune, but not the sense.
"""


# %% tags=["nbval-ignore-output"]
def write(prompt, length=30):
    random = np.random.default_rng(seed)
    opening = [number_of.get(word, 0) for word in words_in([prompt])]
    row = np.zeros(SMALL["length"], "int32")
    row[: len(opening)] = opening
    for place in range(len(opening), length):
        with training.scope():  # A batch needs a row for each device.
            logits = small.predict_on_batch(np.tile(row, (len(devices), 1)))[0, place - 1]
        odds = np.exp((logits - logits.max()).astype("float64") / 0.7)  # 0.7 favours likely words.
        odds[0] = 0  # Never say "[rare]".
        row[place] = random.choice(len(odds), p=odds / odds.sum())
    return " ".join(vocabulary[number] for number in row[:length])


samples = [write(prompt) for prompt in ("this film is", "the acting")]
print(*samples, sep="\n")

# %% [markdown]
"""
### Save it in pieces, and restore onto another mesh

`model.save` collects every weight on one host, which a large model cannot afford. **Orbax**,
JAX's checkpoint library, writes each array from the devices that hold it. To restore, you give it
arrays that are laid out as you want them *now*, and it reads the pieces that each device needs.
So a run can be saved on eight chips and resumed on four. We save the optimizer too, and restore
onto a 2 x 2 mesh with tensor parallelism.
"""

# %%
import orbax.checkpoint as ocp


def variables_of(net):
    return [*net.weights, *net.optimizer.variables]


def state_of(net):
    return [variable.value for variable in variables_of(net)]


elsewhere = spread(tensor_parallel, (2, 2), cpus[:4])
with elsewhere.scope():
    restored = gpt(**SMALL)
    restored.optimizer.build(
        restored.trainable_variables
    )  # So that there is a place for its state.

folder = settings.new_folder("checkpoint").resolve() / "state"  # Orbax wants an absolute path.
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder, state_of(small))
    checkpointer.wait_until_finished()  # It writes in the background.
    arrays = checkpointer.restore(folder, target=state_of(restored))
for variable, array in zip(variables_of(restored), arrays, strict=True):
    variable.assign(array)

restored_gap = nbhelpers.largest_difference(*jax.device_get([state_of(small), state_of(restored)]))
assert restored_gap == 0, f"A value came back changed by {restored_gap:.1e}."
print("The weights and the optimizer came back exactly.")
pair = {"saved from": small, "restored to": restored}
kernels = {name: net.get_layer("block_0").up.kernel.value for name, net in pair.items()}
nbhelpers.plots.shards(kernels, "block_0/up/kernel, before and after")

# %% [markdown]
"""
## Part 2: make a large model fit

### Budget the memory by hand

Now make the model large. Before asking any tool, you can tell a lot from the number of
parameters. A block has 12 x `width`² of them: four square kernels, and two that are four times
as large. Each parameter costs this much while Adam trains it:

| What | Bytes a parameter |
| --- | --- |
| The weight, in float32 | 4 |
| Adam's two running averages | 8 |
| **The state**, kept from step to step | **12** |
| The gradient, during a step | up to 4 |

On top of that come the **activations**: each layer's outputs, which are kept for the backward
pass. They grow with the batch and the length of a row, and not with the optimizer.
"""

# %% tags=["preflighted"]
LARGE = {"words": 32_768, "length": 1024, "width": 6144, "heads": 48, "depth": 4}


def parameters_in(words, length, width, heads, depth):
    return depth * 12 * width**2 + (2 * words + length) * width  # The norms are too few to count.


# %%
GIB = 2**30
state_bytes = 12 * parameters_in(**LARGE)
print(
    f"The formula gives {parameters_in(**SMALL):,} for the small model; it has {small.count_params():,}."
)
print(
    f"The large one has {parameters_in(**LARGE) / 1e9:.1f} billion, so its state is {state_bytes / GIB:.1f} GiB."
)
print(f"An eighth of that is {state_bytes / 8 / GIB:.2f} GiB. A v5e chip has 16 GiB.")

# %% [markdown]
"""
Real models of this size are deeper and narrower. Ours is shallow, which makes it quick to check,
and the budget works the same way.

### Watch it fail to fit

`v5e-8` is eight chips, with 128 GiB in all. But data parallelism puts the whole state on *each*,
so our budget says that it will not fit. `preflight` estimates the whole step, with no TPU. We
hand it a function that builds the model, so that it can work from shapes, and never allocate the
weights on this machine.

Here is that first attempt, followed by four remedies. Each case keeps the remedies before it.
"""


# %% tags=["preflighted"]
def case(size, batch, layout=data_parallel, mesh=(8, 1), **remedies):
    build = partial(gpt, **size, **remedies)
    return {"model": build, "tpu": "v5e-8", "batch_size": batch, "layout": layout, "mesh": mesh}


BF16 = {"policy": "mixed_bfloat16"}
LADDER = {
    "as written": case(LARGE, 64, layout=None, mesh=None),
    "+ bfloat16": case(LARGE, 64, layout=None, mesh=None, **BF16),
    "+ sharded weights": case(LARGE, 64, fully_sharded, **BF16),
    "+ rematerialisation": case(LARGE, 64, fully_sharded, **BF16, remat=True),
    "+ accumulation": case(LARGE, 16, fully_sharded, **BF16, remat=True, accumulate=4),
}

# For later: a model that fits whichever way it is laid out.
MEDIUM = LARGE | {"width": 2048, "heads": 16}
WAYS = {
    "data parallel": case(MEDIUM, 32, layout=None, mesh=None, **BF16),
    "fully sharded": case(MEDIUM, 32, fully_sharded, **BF16),
    "tensor parallel": case(MEDIUM, 32, tensor_parallel, (1, 8), **BF16),
}


# %% tags=["nbval-ignore-output"]
estimate = partial(nbhelpers.preflight, method="estimate")
refused = estimate(**LADDER["as written"])
assert not refused.ok, "This model was meant to be too large, and it fits."
refused

# %% [markdown]
"""
The state alone is over the limit, as our budget said, so this verdict is certain, and no smaller
batch would help. The limit is 15.75 GiB, because a little of the 16 is reserved. No single remedy is likely to pass on this slice either, so the report puts
some together. Its `layout="fsdp"` is a ready-made map
like our `fully_sharded`. **LoRA**, which trains only small additions to the weights, is the next lesson.

### Make it fit, one remedy at a time

| Remedy | In the code | Saves | Costs |
| --- | --- | --- | --- |
| **bfloat16** | `dtype="mixed_bfloat16"` | Up to half of the activations. The state stays float32 | A little precision |
| **Sharded weights** | The layout map | Seven eighths of the state and the gradients | Communication |
| **Rematerialisation** | `keras.RematScope` | The activations inside each block, which are computed again for the backward pass | Up to one more forward pass |
| **Accumulation** | `gradient_accumulation_steps` | Activations, by adding up the gradients of several small batches | 4 bytes a parameter to hold the sum |

Of these four, only sharding shrinks the state, so the others cannot pass without it. Here are the first three together.
"""

# %% tags=["nbval-ignore-output"]
reports = {name: estimate(**arguments) for name, arguments in (LADDER | WAYS).items()}
sharded = reports["+ rematerialisation"]
assert sharded.ok, f"Three remedies should be enough, but the verdict is: {sharded.verdict}."
sharded

# %% [markdown]
"""
Was our budget right, and is the estimate? The real TPU compiler once judged these same cases, and
the course keeps its answers. They do not change if you edit the model. The compiler counted the bytes
that a step is given on each chip, which are the state and a few rows of tokens, and the memory that
the whole step needs.
"""

# %%
recorded = nbhelpers.stored_preflights("16_sharded_transformer")

by_hand, by_compiler = state_bytes / 8, recorded["+ sharded weights"].argument_bytes
print(f"By hand {by_hand / GIB:.3f} GiB a chip, and by the compiler {by_compiler / GIB:.3f} GiB.")
for name in LADDER:
    print(f"{name:<20} estimate: {reports[name].verdict:<18} compiler: {recorded[name].verdict}")

# %% tags=["nbval-ignore-output"]
memory = {}
for name in LADDER:
    memory[f"{name}: estimate"] = reports[name].hbm_bytes / GIB
    memory[f"{name}: compiler"] = recorded[name].hbm_bytes / GIB
limit = refused.hbm_limit_bytes / GIB
too_large = [name for name, size in memory.items() if size > limit]
title, unit = "Memory on each chip of v5e-8", "GiB; hatched bars do not fit"
nbhelpers.plots.bars(memory, title, unit, 2, too_large, {"a v5e chip": limit})

# %% [markdown]
"""
bfloat16 alone helps little. The state is over the limit by itself, and the gradients and attention's
softmax stay in float32. Sharding brings the step down to the limit, with nothing to spare. When memory
is short, the compiler rearranges a step until it just fits, and the estimate allows for that. Its range
then holds the limit, so it finds the case too close to call. With rematerialisation the estimate is
well under the compiler's figure, so go by the top of its range, as the verdict does.

The last two remedies buy room, and we pay for it in time. With accumulation, one update takes four
small steps, so we count all four.
"""

# %% tags=["nbval-ignore-output"]
update_ms = {}
for name in LADDER:
    report = reports[name]
    small_steps = 64 // report.batch_size
    update_ms[name] = 1000 * report.estimated_step_seconds * small_steps if report.ok else None

title = "Time for a batch of 64 (estimated, not measured)"
nbhelpers.plots.bars(update_ms, title, "milliseconds", missing="does not fit")

# %% [markdown]
"""
So apply remedies until the step fits with some room, and then stop.

### What each layout costs

A model of a third of a billion parameters fits whichever way it is laid out, so it lets us
compare the three. A ring of chips passes an all-reduce round in two laps, so that costs about twice
an all-gather of the same array.

- **Data parallel** all-reduces the gradients once, whatever the batch.
- **Fully sharded** gathers the weights for the forward pass and again for the backward pass, and
  scatters the gradients: about one and a half times as much, and also whatever the batch.
- **Tensor parallel** exchanges activations, so its cost grows with the batch.
"""

# %% tags=["nbval-ignore-output"]
times = {}
for name in WAYS:
    times[f"{name}: the whole step"] = 1000 * reports[name].estimated_step_seconds
    times[f"{name}: communication"] = 1000 * reports[name].communication_seconds
nbhelpers.plots.bars(times, "A step on v5e-8 (estimated, not measured)", "milliseconds")

# %% [markdown]
"""
By this estimate, full sharding communicates more than data parallelism, and yet its whole step is
shorter. The estimate assumes that gathers run during the arithmetic, whereas the chips must wait for
an all-reduce. Each chip also updates only an eighth of the weights. Tensor parallelism exchanges so much at this batch that the arithmetic hides behind the
communication, instead of the other way round.

Data parallelism is the simplest while the state fits on one chip. Shard fully when it
does not, and add tensor parallelism when there are too few rows to give each chip some, as in
generating text.

## Exercise

Large runs use both kinds at once, on a mesh such as 2 x 4. Return a layout map that splits each
block's `up` and `down` kernels both ways: their wide axis over `model`, as tensor parallelism does,
and their other axis over `batch`. `up` is `width` x 4 `width`, and `down` is the reverse.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def both_ways(mesh):
    return None  # Your answer goes here.


nbhelpers.exercises.check(both_ways)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def both_ways(mesh):
    layout = LayoutMap(mesh)
    layout[".*up/kernel"] = ("batch", "model")
    layout[".*down/kernel"] = ("model", "batch")
    return layout


nbhelpers.exercises.check(both_ways)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- A weight and Adam's two averages take 12 bytes a parameter, and data parallelism puts all of them on every chip.
- A layout map changes where the arithmetic happens, and not its result. Check that on a small model.
- Shard when the state is too large. Use bfloat16, rematerialisation and accumulation when the
  activations are.

Next: [17. Fine-tune a language model](17_finetune_language_model.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    model="gpt",
    data=imdb,
    replicas=len(devices),
    batch_size=batch,
    steps=small.optimizer.iterations.numpy(),
    history=history,
    test_loss=test_loss,
    test_examples=len(x_test),
    frequency_loss=frequency_loss,
    samples=samples,
    layout_weight_gaps=gaps,
    weights_moved=moved,
    restored_gap=restored_gap,
    hand_budget_bytes=by_hand,
    refused=refused.to_dict(),
    sharded=sharded.to_dict(),
    estimated_ms=times,
)
