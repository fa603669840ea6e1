# %% [markdown]
"""
# 17. Fine-tune a language model

Few people train a language model from nothing. How do you teach a pretrained one your own text,
on the chips that you can get?

You will load DistilGPT-2 with KerasHub, spread over a mesh, and fine-tune it with LoRA on film
reviews or on a text file of yours. You will measure what it learned, and hand it over as a small file of changes, and as a
whole model for KerasHub and for Hugging Face's `transformers`. Last, you will ask preflight which larger models fit where.
Take [lesson 16](16_sharded_transformer.ipynb) first, for layout maps and the memory budget. This
one downloads 350 MB from huggingface.co, and then takes about three minutes on a CPU. On Colab's
single chip the model trains on the chip, and the sharding is shown on logical CPU devices.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a trial), full or auto (full on an accelerator, or with your text)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model_preset: str = "hf://distilbert/distilgpt2"  # Any KerasHub causal model, or a folder with one
text_file: Optional[str] = None  # Your UTF-8 text file to learn from; None takes IMDB's reviews
epochs: Optional[int] = None  # None is 2, or 5 for the full preset on IMDB
steps_per_epoch: Optional[int] = None  # None is 8 for a trial, a pass over your text, or 200
batch_size: Optional[int] = None  # The global batch, shared among the devices; None is 8
learning_rate: Optional[float] = None  # The optimizer's step size; None is 0.003

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "17_finetune_language_model", globals(), backend="jax", extras=["keras_hub"]
)

# %% [markdown]
"""
## The text

We read the text before the model, so that a mistake in a file's name does not cost a download.
Your own text is trained in full on any device. To try the notebook out first, set `preset` to `"quick"`, which makes a **trial** of a few steps.
"""

# %% tags=["reader"]
from pathlib import Path

from nbhelpers import DataError, say  # `say` is a print that also reaches `nbhelpers run`.


def read_text(file):
    if Path(file).suffix.lower() in (".jsonl", ".json", ".csv", ".tsv", ".parquet"):
        raise DataError(f"{file} holds records. For prompts and responses, use lesson 21.")
    try:
        text = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {file} ({error}). Name a text, saved as UTF-8.") from None
    if "\0" in text or not text.strip():
        raise DataError(f"{file} is empty, or is not text. Name a text, saved as UTF-8.")
    return text


# %% tags=["text"]
is_trial = preset == "quick" if text_file else settings.preset == "quick"
if text_file:
    source, text = Path(text_file).name, read_text(text_file)
else:
    imdb = nbhelpers.load_data("imdb_reviews", settings.preset)
    reviews = imdb.x_train[: 500 if is_trial else None]
    source, text = imdb.label, "\n".join(reviews).replace("<br /><br />", " ")
print(f"{source}: {len(text):,} characters")

nbhelpers.check_preset(model_preset)  # Offline, this stops at once, where a download would hang.

# %% [markdown]
"""
## Set the distribution, then load

KerasHub calls a pretrained model, with its tokenizer, a **preset**. It has nothing to do with our parameter `preset`, which sets the size of a run.

A weight is placed when it is made. Load the model first and every weight lands on one device,
which for a large model is the out-of-memory error that you were trying to avoid. So the
distribution comes first, and the loader then puts each piece where it belongs.

We use tensor parallelism over up to four devices, and data parallelism over what is left. A model
this small needs neither, but a large one has to generate this way, so we practise. The patterns
below split attention by its heads, and the wide layers by their wide side. They use the names that
KerasHub gives the weights of GPT-2, Llama, Qwen, Mistral and Gemma.

An axis can be split only if it divides by the devices. GPT-2's 12 heads divide by four, but SmolLM2
has 9, and Gemma 2B has a single head for its keys. Keras asks the distribution about each weight as
it is made, so a few lines can leave such a weight whole, where Keras would raise an error.
"""

# %% tags=["layout"]
import math
import re
from functools import partial

import jax
import keras
import keras_hub
import numpy as np
import tensorflow as tf

SPLITS = {
    "token_embedding/embeddings": (None, "model"),
    "token_embedding/reverse_embeddings": ("model", None),
    "/self_attention/(query|key|value)/kernel": (None, "model", None),
    "/attention/(query|key|value)/kernel": ("model", None, None),  # Gemma: heads first.
    "/attention_output/kernel": ("model", None, None),
    "/(feedforward_(intermediate|gate)_dense|ffw_gating|ffw_gating_2)/kernel": (None, "model"),
    "/(feedforward_output_dense|ffw_linear)/kernel": ("model", None),
}


def layout_for(devices):
    across = math.gcd(len(devices), 4)
    shape = len(devices) // across, across
    mesh = keras.distribution.DeviceMesh(shape, ["batch", "model"], devices)
    layout = keras.distribution.LayoutMap(mesh)
    for pattern, axes in SPLITS.items():
        layout[f".*{pattern}$"] = axes
    return layout


class SplitWhatDivides(keras.distribution.ModelParallel):
    def get_variable_layout(self, variable):
        wanted, shape = super().get_variable_layout(variable), variable.shape
        pieces = [self.device_mesh.shape[1] if axis else 1 for axis in wanted.axes]
        if len(pieces) == len(shape) and not np.remainder(shape, pieces).any():
            return wanted
        return keras.distribution.TensorLayout([None] * len(shape), self.device_mesh)


devices = jax.devices(settings.device)[: replicas if settings.device == "cpu" else None]
layout = layout_for(devices)
groups, across = layout.device_mesh.shape
batch = batch_size or 8
if batch % groups:
    raise nbhelpers.ParameterError(
        f"batch_size must be a multiple of {groups}, the mesh's batch axis."
    )

keras.utils.set_random_seed(seed)
distribution = SplitWhatDivides(layout_map=layout)
keras.distribution.set_distribution(distribution)

# %% tags=["download", "nbval-ignore-output"]
DTYPE = "float32"  # "bfloat16" halves the frozen weights. Use it for a large model.
lm = keras_hub.models.CausalLM.from_preset(model_preset, dtype=DTYPE)

# %%
on_each = sum(weight.value.addressable_shards[0].data.size for weight in lm.weights)
print(f"{type(lm).__name__} on a {groups} x {across} mesh of {settings.device} devices")
print(f"{lm.count_params():,} parameters, of which each device holds {on_each:,}")

left_whole = {
    re.sub(r"_\d+/", "_*/", weight.path): weight.shape
    for weight in lm.weights
    if weight.value.is_fully_replicated and weight.ndim > 1 and "bias" not in weight.name
}
for path, shape in left_whole.items() if across > 1 else []:
    print(f"Left whole: {path} {shape}")

# %% [markdown]
"""
A layout that matches nothing raises no error, so always look at that count, and at what was left
whole. Here are two of DistilGPT-2's weights as this layout places them on eight devices. Each piece has two
copies, one for each half of the batch.
"""

# %%
on_eight = layout_for(jax.devices("cpu")[:8])
shapes = {
    "feedforward_intermediate_dense/kernel": (768, 3072),
    "feedforward_output_dense/kernel": (3072, 768),
}
placed = {
    path: jax.device_put(np.zeros(shape, "int8"), on_eight[f"block/{path}"].backend_layout)
    for path, shape in shapes.items()
}
nbhelpers.plots.shards(placed, "GPT-2's two MLP kernels on a 2 x 4 mesh")

# %% [markdown]
"""
## Rows of one length

The model's **tokenizer** turns text into the numbers that it was trained on. KerasHub would do
that inside `fit`, padding each text to the model's full 1,024 tokens. We detach its preprocessor
and cut the whole text into short rows ourselves, so that no work goes into padding. As in
lesson 16, a row's labels are the same row, one token later.

Many models were trained with a **start token** at the head of every row, and Gemma does badly without it. The preprocessor would have added it, so now we must.
The last tenth of the text is **held out**: the model never trains on it, so its loss there says whether it learned the style, and not just these sentences.
"""

# %% tags=["rows"]
if lm.preprocessor is not None:  # The cell may run twice.
    preprocessor, lm.preprocessor = lm.preprocessor, None
LENGTH = 32 if is_trial else 128
start_id = getattr(preprocessor.tokenizer, "start_token_id", None)
START = [start_id] if preprocessor.add_start_token and start_id is not None else []


def rows_of(text, wanted=None):
    """All its rows, or `wanted` of them, from pieces all over the text."""
    # A tokenizer needs far more memory than its text does, so it gets a few hundred words at a time.
    places = [piece.span() for piece in re.finditer(r"(?s).{1,2000}(?=\s|\Z)|.{2000}", text)]
    pieces, width, found = {}, LENGTH + 1 - len(START), 0
    for start, end in np.random.default_rng(0).permutation(places):
        pieces[start] = np.asarray(preprocessor.tokenizer(text[start:end]), "int32")
        found += len(pieces[start])
        if wanted and found >= wanted * width:
            break
    count = min(found // width, wanted or found)
    if count < groups:
        raise DataError(
            f"{source} is too short: a tenth of it must fill {groups} x {width} tokens."
        )
    in_order = np.concatenate([pieces[start] for start in sorted(pieces)])
    rows = in_order[: count * width].reshape(count, width)
    return np.hstack([np.full((count, len(START)), START, "int32"), rows])


def as_batch(rows):
    inputs = {"token_ids": rows[:, :-1], "padding_mask": np.ones_like(rows[:, :-1], bool)}
    return inputs, rows[:, 1:]


cut = len(text) * 9 // 10
test_rows = rows_of(text[cut:], batch * (6 if is_trial else 50))
test_batch = min(batch, len(test_rows) // groups * groups)
test_rows = test_rows[: len(test_rows) // test_batch * test_batch]

rounds = epochs or (2 if is_trial or text_file else 5)
steps = steps_per_epoch or (8 if is_trial else None if text_file else 200)
train_rows = rows_of(text[:cut], steps and batch * max(rounds * steps, 200))
steps = steps or math.ceil(len(train_rows) / batch)
say(f"{len(train_rows):,} rows to train on, and {len(test_rows)} to test, of {LENGTH} tokens")

# %% [markdown]
"""
## LoRA: train a small correction

Training every weight costs 16 bytes a parameter: the weight, its gradient and Adam's two
averages. **LoRA** (low-rank adaptation) freezes a kernel `W` and uses `W + A @ B` in its place,
where `A` has only `rank` columns and `B` only `rank` rows. Only these **adapters** are trained, so
only they have gradients and optimizer state. `B` begins as zeros, so the model starts out exactly
as it was. KerasHub adapts the query and value kernels of each block, with an `A` for each of
the heads.

`enable_lora` leaves those layers' biases trainable, but `save_lora_weights` does not save them, so
the file would silently lack part of what was learned. We freeze everything but the adapters.

Do that before `compile`, so that the optimizer sees the right weights. Adapters take a far
larger learning rate than full fine-tuning does.
"""

# %% tags=["lora"]
if not any("lora" in weight.name for weight in lm.weights):
    RANK = 4  # To change it, load the model again.
    lm.backbone.enable_lora(RANK)
    for weight in lm.trainable_weights:
        weight.trainable = "lora" in weight.name
    new_adapters = [weight.numpy() for weight in lm.trainable_weights]
for weight, value in zip(lm.trainable_weights, new_adapters, strict=True):
    weight.assign(value)  # If this cell runs again, it starts afresh.
lm.compile(
    optimizer=keras.optimizers.Adam(float(learning_rate or 0.003)),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=None,
    sampler=keras_hub.samplers.TopKSampler(k=10, seed=seed),  # Draws from the 10 likeliest tokens.
)
trained = sum(math.prod(weight.shape) for weight in lm.trainable_weights)
print(f"{trained:,} parameters are trained: {trained / lm.count_params():.2%} of the model")

# %% [markdown]
"""
The batches are endless, and all of one shape. Before you commit to hours of training, we time a few real steps, and then undo them.
If the estimate is too long, interrupt the notebook, and set `steps_per_epoch`, or move to a TPU.
This lesson saves nothing until training ends. For a run that can outlive its session, see the checkpoints in lesson 21.
"""

# %% tags=["estimate", "nbval-ignore-output"]
examples = tf.data.Dataset.from_tensor_slices(as_batch(train_rows))
batches = examples.shuffle(len(train_rows), seed).repeat().batch(batch, drop_remainder=True)
options = {"shuffle": False, "verbose": 0}

if not lm.optimizer.built:
    lm.optimizer.build(lm.trainable_variables)
state = [*lm.trainable_variables, *lm.optimizer.variables]
untouched, clock = [each.numpy() for each in state], nbhelpers.EpochTimer(batch)
try:
    lm.fit(batches, steps_per_epoch=1, **options)  # It compiles.
    lm.fit(batches, steps_per_epoch=3, callbacks=[clock], **options)
finally:
    for variable, value in zip(state, untouched, strict=True):
        variable.assign(value)

estimated_seconds = clock.seconds_per_step * rounds * steps
say(f"{'Only a trial' if is_trial else 'Training'}: {rounds} epochs of {steps} batches of {batch}.")
say(f"Estimated from a few steps on this device: about {math.ceil(estimated_seconds / 60)} min.")

# %% [markdown]
"""
## Before: one shape for every prompt

`generate` compiles its whole loop, and compiles it again for each new shape, which on a large
model takes minutes. So we always send the same number of prompts, padded to the same length. A
line of Python in `generate_step` runs only when it is traced for compiling, so we slip in a
counter to keep ourselves honest. `length` counts the tokens of a prompt and its continuation together.
"""

# %% tags=["nbval-ignore-output"]
traced_shapes = set()


def counted_step(inputs, stop_token_ids=None):
    traced_shapes.add(inputs["token_ids"].shape)
    return type(lm).generate_step(lm, inputs, stop_token_ids)


lm.generate_step = counted_step
lm.generate_function = None  # Forget any loop that was compiled without this counter.


def complete(prompt, length=32):
    inputs = preprocessor.generate_preprocess([prompt] * groups, sequence_length=length)
    # The compiled part of lm.generate, whose other part fails on Gemma 3 here.
    outputs = lm.make_generate_function()(inputs, [preprocessor.tokenizer.end_token_id])
    outputs = {name: np.asarray(outputs[name]) for name in ("token_ids", "padding_mask")}
    return " ".join(preprocessor.generate_postprocess(outputs)[0].split())


def held_out_loss():
    batches = tf.data.Dataset.from_tensor_slices(as_batch(test_rows)).batch(test_batch)
    return lm.evaluate(batches, verbose=0, return_dict=True)["loss"]


PROMPTS = ["This is", "I have to say that the"]
loss_before = held_out_loss()
samples_before = [complete(prompt) for prompt in PROMPTS]
print(f"Held-out loss {loss_before:.3f}", *samples_before, sep="\n")

# %% [markdown]
"""
## Fine-tune, and look again

From here it is ordinary `fit`, with a callback that reports about once a minute.
"""


# %% tags=["train", "nbval-ignore-output"]
def report(step, logs):
    if (step + 1) % math.ceil(60 / clock.seconds_per_step) == 0:
        say(f"Step {step + 1} of {steps} in this epoch: loss {logs['loss']:.3f}")


progress = keras.callbacks.LambdaCallback(
    on_train_batch_end=report,
    on_epoch_end=lambda epoch, logs: say(f"Epoch {epoch + 1} of {rounds}: loss {logs['loss']:.3f}"),
)
callbacks = [keras.callbacks.TerminateOnNaN(), progress]
history = lm.fit(batches, epochs=rounds, steps_per_epoch=steps, callbacks=callbacks, **options)

test_loss = held_out_loss()
assert np.isfinite(test_loss), "The loss is not finite. Lower learning_rate."
samples_after = [complete(prompt) for prompt in PROMPTS]
print(f"Held-out loss {loss_before:.3f} before, and {test_loss:.3f} after {rounds * steps} steps")
print(*samples_after, sep="\n")
print("Shapes compiled for generation:", traced_shapes)
assert len(traced_shapes) == 1, f"Generation was compiled for {traced_shapes}. Keep to one shape."

# %% tags=["needs-training"]
changes = [text_file, epochs, steps_per_epoch, batch_size, learning_rate]
if any(changes) or "distilgpt2" not in model_preset:
    print("With your own text, model or settings, we make no claim about the loss.")
else:
    assert test_loss < loss_before, f"The loss rose from {loss_before:.3f} to {test_loss:.3f}."
    print("Fine-tuning lowered the held-out loss.")

# %% [markdown]
"""
A trial changes the model only a little, so a sample may or may not read like your text.
The held-out loss is the better evidence. It is the average surprise at each token, on a log scale: a
fall of 0.1 means that the model gives the real next token about 10% more probability. For a change that
anyone can see, run the `full` preset, or take [lesson 21](21_instruction_tuning.ipynb).

## Save the adapters alone, and load them on a CPU

The pretrained weights did not change, so there is no reason to save them again. Anyone with the
same preset and the adapters' file has your model. To prove it, we drop the distribution, load the
preset afresh on one CPU device, and compare **logits**, the model's raw scores for the next token.
We compare before loading the adapters too, to be sure that the comparison can fail. We ask for the `highest` precision, because a TPU would
otherwise round the inputs of each product to bfloat16, which keeps two or three digits ([lesson 20](20_why_is_it_wrong.ipynb)).
"""

# %% tags=["nbval-ignore-output"]
adapters = settings.new_folder("adapters") / "tuned.lora.h5"
lm.backbone.save_lora_weights(adapters)
probe, _ = as_batch(test_rows[:groups])
with jax.default_matmul_precision("highest"):
    tuned_logits = lm.predict_on_batch(probe).astype("float32")

keras.distribution.set_distribution(None)
with keras.device("cpu:0"), jax.default_matmul_precision("highest"):
    on_cpu = keras_hub.models.CausalLM.from_preset(model_preset, preprocessor=None, dtype=DTYPE)
    on_cpu.backbone.enable_lora(RANK)  # New adapters change nothing.
    pretrained_logits = on_cpu.predict_on_batch(probe).astype("float32")
    on_cpu.backbone.load_lora_weights(adapters)
    reloaded_logits = on_cpu.predict_on_batch(probe).astype("float32")
keras.distribution.set_distribution(distribution)  # You may want to train again.

largest_logit = np.abs(tuned_logits).max()
pretrained_gap = np.abs(pretrained_logits - tuned_logits).max() / largest_logit
reloaded_gap = np.abs(reloaded_logits - tuned_logits).max() / largest_logit
print(f"{adapters.name} takes {adapters.stat().st_size / 1e6:.1f} MB.")
print(f"The largest gap, as a share of the largest logit: {pretrained_gap:.1e} without")
print(f"the adapters, and {reloaded_gap:.1e} with them.")

# %% [markdown]
"""
On a CPU the two models should agree almost to the last digit. An accelerator has its own arithmetic, and bfloat16 weights
are rounded, so with either we allow more.
"""

# %%
tolerance = 1e-4 if (settings.device, DTYPE) == ("cpu", "float32") else 0.02
assert reloaded_gap < tolerance, (
    f"The reloaded logits are off by {reloaded_gap:.1e}. Was anything but the adapters trained?"
)
print(f"With the adapters, the logits agree to {tolerance}.")
if pretrained_gap > tolerance:
    print("Without them, they do not.")
else:
    print("Training changed the model too little for that to prove much.")

# %% [markdown]
"""
## Merge, and hand the model over

Whoever you give the model to should not need to know about LoRA. To **merge** the adapters is to store `W + A @ B` in place of `W`, and Keras does that
when it saves. The folder `merged` is then an ordinary preset, which `CausalLM.from_preset` loads. We load it, and compare its logits too.

KerasHub can also write some families, among them GPT-2, Llama, Gemma and Qwen 2.5, for Hugging Face's `transformers`. Export the model that was loaded again,
because for Gemma the export leaves out adapters that are not merged. Then `pipeline("text-generation", "outputs/17_finetune_language_model/hugging_face")` runs it.

Both go first into a subfolder called `draft`, so that a run that fails replaces nothing. **The notebook's last cell puts them in place.**
Colab's disk goes with its session, so download them, or mount Google Drive before the run and set `output_dir` to a folder on it.
"""


# %% tags=["saver", "hide-input"]
# Save a preset, with what KerasHub forgets about Llama's family, which includes SmolLM2.
def save_preset(model, preprocessor, folder, end_token):
    backbone, tokenizer = model.backbone, preprocessor.tokenizer
    if isinstance(backbone, keras_hub.models.Llama3Backbone):
        tied = {"tie_word_embeddings": backbone.tie_word_embeddings}
        backbone.get_config = (backbone.get_config() | tied).copy
        special = {"bos_token": tokenizer.start_token, "eos_token": end_token}
        tokenizer.get_config = (tokenizer.get_config() | special).copy
        for name in ("<|start_header_id|>", "<|end_header_id|>"):  # Loading insists on these.
            tokenizer.vocabulary.setdefault(name, len(tokenizer.vocabulary))
    model.preprocessor = preprocessor
    model.save_to_preset(folder)
    model.preprocessor = None


# %% tags=["merge", "nbval-ignore-output"]
merged_folder = str(settings.draft / "merged")
keras.distribution.set_distribution(None)
with keras.device("cpu:0"), jax.default_matmul_precision("highest"):
    save_preset(on_cpu, preprocessor, merged_folder, preprocessor.tokenizer.end_token)
    merged = keras_hub.models.CausalLM.from_preset(merged_folder, dtype=DTYPE)
    merged_logits = keras.ops.convert_to_numpy(merged(probe)).astype("float32")
    try:
        merged.export_to_transformers(settings.draft / "hugging_face")
    except ValueError as error:
        if "not implemented" not in str(error):
            raise
        say(f"KerasHub cannot export a {type(merged).__name__} for transformers.")
del merged
keras.distribution.set_distribution(distribution)

merged_gap = np.abs(merged_logits - tuned_logits).max() / largest_logit
assert merged_gap < tolerance, f"The merged model's logits are off by {merged_gap:.1e}."
print(f"The merged model's logits agree to {tolerance}.")
print("Written:", *sorted(each.name for each in settings.draft.iterdir()))

# %% [markdown]
"""
## What fits where

DistilGPT-2 is tiny. Here are models with the shapes of Gemma 2B and Gemma 7B, which in fact have
2.5 and 8.5 billion parameters. Preflight needs only shapes, so nothing is downloaded. Each chip
gets one row of 512 tokens, and on eight chips every weight is split. With LoRA the frozen weights
can be stored in bfloat16, at 2 bytes each (`DTYPE` above), or rounded further to **int8**, at 1 byte. Weights that are
trained stay in float32, because small updates would be lost to rounding.
"""

# %%
FIELDS = ("num_layers", "hidden_dim", "intermediate_dim", "num_query_heads", "num_key_value_heads")
SIZES = {"2B": (18, 2048, 32_768, 8, 1), "7B": (28, 3072, 49_152, 16, 16)}
# int8 for the blocks' kernels, as in a quantised preset, and bfloat16 for the rest.
INT8 = keras.dtype_policies.DTypePolicyMap("bfloat16")
INT8[".*/(ffw_.*|query|key|value|attention_output)"] = keras.dtype_policies.get(
    "int8_from_bfloat16"
)
POLICIES = {"full": "mixed_bfloat16", "LoRA": "bfloat16", "int8 LoRA": INT8}


def gemma(size, method):
    policy, shape = POLICIES[method], dict(zip(FIELDS, SIZES[size], strict=True))
    backbone = keras_hub.models.GemmaBackbone(256_000, head_dim=256, dtype=policy, **shape)
    if method != "full":
        backbone.enable_lora(RANK)
    return keras_hub.models.GemmaCausalLM(backbone)  # It comes compiled, with Adam.


def estimate(size, method, chips):
    tokens = np.zeros((chips, 512), "int32")
    data = {"token_ids": tokens, "padding_mask": tokens == 0}, tokens
    build, split = partial(gemma, size, method), "fsdp" if chips > 1 else None
    return nbhelpers.preflight(build, f"v5e-{chips}", chips, data, layout=split, method="estimate")


# %% [markdown]
"""
The first row asks whether the model that we just trained would fit on Colab's one chip. Each of the
others takes some seconds to trace. The total is an estimate ([lesson 10](10_preflight.ipynb)), so it comes with a range.
"""

# %% tags=["nbval-ignore-output"]
keras.distribution.set_distribution(None)
on_cpu.compile("adam", lm.loss, weighted_metrics=None)
ours = nbhelpers.preflight(on_cpu, "v5e-1", batch, next(iter(batches)), method="estimate")
reports = {"Ours, LoRA, v5e-1": ours}
for size, method, chips in [
    *(("2B", "LoRA", 1), ("2B", "full", 1), ("7B", "LoRA", 1), ("7B", "int8 LoRA", 1)),
    *(("2B", "full", 8), ("7B", "LoRA", 8), ("7B", "full", 8)),
]:
    reports[f"{size}, {method}, v5e-{chips}"] = estimate(size, method, chips)
keras.distribution.set_distribution(distribution)

print(f"{'GiB on each chip':<22}{'weights':>8}{'optimizer':>10}{'in all':>8}{'range':>14}  verdict")
for name, report in reports.items():
    sizes = (report.weight_bytes, report.optimizer_bytes, report.hbm_bytes, *report.hbm_range_bytes)
    weights, optimizer, in_all, low, high = (size / 2**30 for size in sizes)
    between = f"{low:.1f} to {high:.1f}"
    print(f"{name:<22}{weights:8.1f}{optimizer:10.1f}{in_all:8.1f}{between:>14}  {report.verdict}")

# %% [markdown]
"""
A v5e chip has 15.75 GiB to give. By these estimates, Colab's one chip can tune the 2B model with
LoRA, but not in full. LoRA removes the optimizer's column and leaves the weights', so the 7B model is too large there
even in bfloat16, and needs int8. Kaggle's eight chips should tune all of the 2B model, and the 7B with LoRA.
All of the 7B is another matter: its weights and optimizer fit, but the gradients and activations come
on top. To see what would help any row, show its report, as in `reports["7B, full, v5e-8"]`.

## Exercise

LoRA belongs to Keras, not KerasHub: `Dense`, `EinsumDense` and `Embedding` all have
`enable_lora(rank)`. Given a plain Keras model, put adapters on the layers whose names are in
`names`, and make sure that **nothing else** is trained. Return the model. Mind the biases.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def adapt_only(net, names, rank):
    return None  # Your answer goes here.


nbhelpers.exercises.check(adapt_only)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def adapt_only(net, names, rank):
    for weight in net.weights:
        weight.trainable = False
    for name in names:
        net.get_layer(name).enable_lora(rank)  # Adds two new weights, which are trainable.
    return net


nbhelpers.exercises.check(adapt_only)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Set the distribution before you load, and count what each device holds.
- LoRA saves the gradients and the optimizer's state, and leaves a file of adapters that is small
  enough to email. The frozen weights must still fit.
- Measure on held-out text, and generate at one shape.
- To hand a model over, merge its adapters, and check the logits after loading it.

Next: [18. Many hosts, one mesh](18_jax_multi_host.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    model=model_preset,
    data=source,
    preset="quick" if is_trial else "full",
    train_examples=len(train_rows),
    replicas=len(devices),
    steps=lm.optimizer.iterations.numpy(),
    history=history,
    loss_before=loss_before,
    test_loss=test_loss,
    validation_loss=test_loss,
    scored_split="validation",  # Only one part is held out, and a sweep chooses by it.
    test_examples=len(test_rows),
    samples_before=samples_before,
    samples_after=samples_after,
    generation_shapes=sorted(traced_shapes),
    share_on_each_device=on_each / lm.count_params(),
    left_whole=list(left_whole),
    pretrained_logit_gap=pretrained_gap,
    reloaded_logit_gap=reloaded_gap,
    merged_logit_gap=merged_gap,
    estimated_training_seconds=estimated_seconds,
    live_preflights={name: report.to_dict() for name, report in reports.items()},
)
