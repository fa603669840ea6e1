# %% [markdown]
"""
# 21. Instruction tuning

A chat model answers in its own way. How do you teach it to answer in yours?

You will fine-tune SmolLM2, a small chat model, on pairs of a **prompt** and the **response** that
you want, until it answers in your form and then stops. That is **instruction tuning**. You will make the run resumable, shrink the
model to int8, run it on a CPU, and see what to change for Gemma on a free TPU. This notebook is a
template to keep: set `pairs_file`, and it learns your pairs. Take
[lesson 17](17_finetune_language_model.ipynb) first, for KerasHub and LoRA. This one downloads 270 MB
from huggingface.co, and then takes three or four minutes on a CPU.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 1  # Logical CPU devices, without an accelerator; each holds the whole model
preset: str = "auto"  # quick (a short run), full or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model_preset: str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"  # A KerasHub chat model
pairs_file: Optional[str] = None  # Your .jsonl or .csv file; None makes pairs from the IMDB reviews
checkpoint_dir: Optional[str] = None  # Where to save and resume; None makes a new folder
epochs: Optional[int] = None  # None is 2; there is a checkpoint after each
steps_per_epoch: Optional[int] = None  # None is 6 for quick, and a whole pass for full
batch_size: Optional[int] = None  # The global batch, shared among the devices; None is 8
learning_rate: Optional[float] = None  # The optimizer's step size; None is 0.003

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("21_instruction_tuning", globals(), backend="jax", extras=["keras_hub"])

# %% [markdown]
"""
## The pairs

Your file can be JSON Lines, with one record on each line, or a CSV file with a header. A record has a
`prompt` and a `response`, or else the `messages` of a whole conversation:

```json
{"prompt": "Name a colour.", "response": "Green."}
{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]}
```

Either becomes a list of **turns**, each with a text and a role: `user`, `assistant`, or `system`
for standing instructions. The
next cell only reads the file, and names the line of anything wrong, so you can skip over it.
"""

# %% tags=["reader"]
import csv
import io
import json
from pathlib import Path

from nbhelpers import DataError


def records_in(file):
    """Each record of a file, with the line on which it begins."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{file}, line {line}, is not UTF-8. Save it as JSON Lines or CSV, in UTF-8."
        ) from None
    line = 1
    try:
        if file.suffix.lower() not in (".csv", ".tsv"):
            for line, record in enumerate(text.split("\n"), 1):
                if record.strip():
                    yield line, json.loads(record)
            return
        separator = max(",;\t", key=text.strip().partition("\n")[0].count)
        csv.field_size_limit(2**30)
        rows = csv.reader(
            io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True
        )
        header = []
        for row in rows:
            if "".join(row).strip() and not header:
                header = [name.strip().lower() for name in row]
            elif "".join(row).strip():
                if len(row) != len(header):
                    raise csv.Error(f"it has {len(row)} cells, and not {len(header)}")
                yield line, dict(zip(header, row, strict=True))
            line = rows.line_num + 1
    except (csv.Error, json.JSONDecodeError) as error:
        raise DataError(
            f"{file}, line {line}, cannot be read ({getattr(error, 'msg', error)}). In CSV, "
            "put quotes round a cell that holds a comma or a quote. In JSON Lines, each line "
            "must be one whole record, with no list around them."
        ) from None


def turns_in(record, where):
    try:
        if record.get("messages"):
            listed = record["messages"]
            listed = json.loads(listed) if isinstance(listed, str) else listed
            turns = [(each["role"], each["content"]) for each in listed]
        else:
            turns = [("system", record["system"])] if record.get("system") else []
            turns += [("user", record["prompt"]), ("assistant", record["response"])]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f"{where} needs a prompt and a response, or messages that each have a role "
            f"and a content. It has {str(record)[:100]}"
        ) from None
    for role, text in turns:
        if role not in ("system", "user", "assistant"):
            raise DataError(f"{where} has the role {role!r}. Use system, user or assistant.")
        if not isinstance(text, str) or not text.strip():
            part = "response" if role == "assistant" else "prompt"
            raise DataError(f"{where} has an empty {part}, or one that is not text.")
    if [role for role, _ in turns[-2:]] != ["user", "assistant"]:
        raise DataError(f"{where} must end with a response, after a prompt.")
    return [(role, text.strip()) for role, text in turns]


def read_pairs(file):
    named = {f"{file}, line {n},": record for n, record in records_in(Path(file).expanduser())}
    pairs = {where: turns_in(record, where) for where, record in named.items()}
    if unused := set().union(*named.values()) - {"prompt", "response", "system", "messages"}:
        print(f"The model will not see {sorted(unused)}. Put what it needs in the prompt.")
    return pairs


# %% [markdown]
"""
With no file, we make a task from real film reviews. Many reviewers give a score, as "7/10" or "7 out
of 10". The prompt is the few words around it, and the response is that score as one line of JSON, which
a program could read. A regular expression makes these pairs, and so could do the task too. We chose it
because a CPU can teach it in a minute, and because an answer is plainly right or wrong.

Some pairs are **held out**: the model never trains on them, nor on another with the same prompt.
"""

# %% tags=["split"]
import re

import numpy as np

quick, batch = settings.preset == "quick", batch_size or 8
if pairs_file:
    source, pairs = Path(pairs_file).name, read_pairs(pairs_file)
else:
    imdb = nbhelpers.load_data("imdb_reviews", settings.preset)
    source, pairs = f"scores in {imdb.label}", {}
    SCORE = re.compile(r"(?:[\w']+[.,!]? ){4}(10|\d)(?:/10| out of 10)\b(?: \w+)?")
    for number, review in enumerate(imdb.x_train):
        if found := SCORE.search(" ".join(review.replace("<br />", " ").split())):
            prompt, response = f"Score, as JSON: {found[0]}", f'{{"score": {found[1]}}}'
            pairs[f"Review {number}"] = [("user", prompt), ("assistant", response)]

shuffled = np.random.default_rng(0).permutation(list(pairs)).tolist()
held_count = batch * max(min(len(pairs) // 5, 32 if quick else 256) // batch, 1)
held_out = {name: pairs[name] for name in shuffled[:held_count]}
prompts = {str(turns[:-1]) for turns in held_out.values()}
training = {name: turns for name, turns in pairs.items() if str(turns[:-1]) not in prompts}
if len(training) < batch:
    raise DataError(
        f"{source} has {len(pairs)} pairs. A batch of {batch} to hold out and another to "
        f"train on need {2 * batch}, with different prompts. Add some, or lower batch_size."
    )
print(f"{source}: {len(training):,} pairs to train on, and {len(held_out)} held out")
print(*next(iter(training.values())), sep="\n")

nbhelpers.check_preset(model_preset)  # Offline, this stops at once.

# %% [markdown]
"""
## The model

This model is small enough for every device to hold all of it, so plain data parallelism will do. As
in lesson 17, we freeze it and train only LoRA's adapters.

Raise `RANK` if the adapters cannot learn your task. `DTYPE` and `INT8` are for larger models. `INT8` **quantises** the frozen weights: it rounds each row of
a kernel to whole numbers from -127 to 127, with one scale for the row. That must come before LoRA, whose
adapters stay in float32. We leave out the embedding, which is also the output layer: in int8 it passes no
useful gradient back, and the adapters would learn nothing. Later on we will measure what it saves and costs.
"""

# %% tags=["download", "nbval-ignore-output"]
import gc
import warnings

import jax
import keras
import keras_hub
import tensorflow as tf

DTYPE, INT8, RANK = "float32", False, 4


def load(int8):
    lm = keras_hub.models.CausalLM.from_preset(model_preset, dtype=DTYPE)
    if int8:
        gc.freeze()  # Keras collects garbage after each layer. This makes that quick.
        with warnings.catch_warnings(action="ignore"):  # It lists what has no kernel.
            lm.backbone.quantize("int8", filters=lambda layer: "embedding" not in layer.name)
        gc.unfreeze()
    lm.backbone.enable_lora(RANK)
    for weight in lm.trainable_weights:
        weight.trainable = "lora" in weight.name
    tokenizer, lm.preprocessor = lm.preprocessor.tokenizer, None  # We make the rows.
    return lm, tokenizer


devices = jax.devices(settings.device)[: replicas if settings.device == "cpu" else None]
if batch % len(devices):
    raise nbhelpers.ParameterError(f"batch_size must be a multiple of {len(devices)}.")
if len(devices) > 1:  # On one device, a distribution only costs a second compile.
    keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
keras.utils.set_random_seed(seed)
lm, tokenizer = load(INT8)

# %% [markdown]
"""
## The chat format

A language model knows nothing of turns. It only continues a row of tokens. A chat model was trained on
rows in which **special tokens** mark where each turn begins, who is speaking, and where the turn ends.
That layout is its **chat format**, and each family has its own. Give a model another family's and it
still answers, only worse, with no error. So we take the format whose **end token**, the one that closes a
turn, is in this model's vocabulary.
"""

# %% tags=["format"]
FORMATS = {  # By end token: the start of a row, of a turn, and what follows a turn.
    "<|im_end|>": (None, "<|im_start|>{}\n", "\n"),  # SmolLM2 and Qwen
    "<end_of_turn>": ("<bos>", "<start_of_turn>{}\n", "\n"),  # Gemma
    "<|eot_id|>": ("<|begin_of_text|>", "<|start_header_id|>{}<|end_header_id|>\n\n", ""),
}
vocabulary = set(tokenizer.get_vocabulary())
known = [end for end in FORMATS if end in vocabulary]
if len(known) != 1:
    raise nbhelpers.ParameterError(
        f"{model_preset} has {len(known)} of the end tokens in FORMATS, and needs one. "
        "Choose a chat model, or put its format there. For plain text, use lesson 17."
    )
[END] = known
BEGIN, HEADER, GAP = FORMATS[END]
END_ID = tokenizer.token_to_id(END)
# Gemma calls the assistant "model", and has no system role.
ROLES = {"assistant": "model", "system": "user"} if END == "<end_of_turn>" else {}
print("The end token is", END)

# %% [markdown]
"""
## The loss counts only the responses

We want the model to learn to *write* the responses, and only to *read* the prompts. So each token gets
a weight in the loss: 1 in a response, and 0 in a prompt, the padding, or the **header** that names a turn's speaker. Those
weights are the **loss mask**. The end token after a
response gets a 1 too. It is how the model learns to stop, and without it the model would write on until
it ran out of room.

A conversation that is too long loses the end of its longest turn, so put a question before its document.
If a response is cut, its end token gets a 0, since it does not really end there. If many rows are cut, raise
`LONGEST`.
"""

# %% tags=["encode"]
LONGEST = 512  # Tokens in a row. Memory and time grow with it.


def ids_of(text):
    return np.asarray(tokenizer(text)).tolist() if text else []


def encode(turns, where="The prompt"):
    """Its tokens, their weights, where its last response begins, and whether it was cut."""
    if any(mark in text for _, text in turns for mark in (END, HEADER.partition("{")[0])):
        raise DataError(f"{where} holds the chat format's own tokens. Take them out.")
    headers = [ids_of(HEADER.format(ROLES.get(role, role))) for role, _ in turns]
    texts, gap = [ids_of(text) for _, text in turns], ids_of(GAP)
    room = LONGEST - 1 - sum(len(header) + 1 + len(gap) for header in headers)
    if room < len(turns):
        raise DataError(f"{where} has too many turns for {LONGEST} tokens. Raise LONGEST.")
    most = LONGEST  # The most that any turn may keep.
    while sum(min(len(text), most) for text in texts) > room:
        most -= 1

    tokens = [tokenizer.token_to_id(BEGIN)] if BEGIN else []
    weights = [0] * len(tokens)
    for (role, _), header, text in zip(turns, headers, texts, strict=True):
        counts, kept = int(role == "assistant"), text[:most]
        response_start = len(tokens) + len(header)
        tokens += header + kept + [END_ID] + gap
        weights += [0] * len(header) + [counts] * len(kept)
        weights += [counts * (kept == text)] + [0] * len(gap)
    return tokens, weights, response_start, max(map(len, texts)) > most


encoded = {name: encode(turns, name) for name, turns in (training | held_out).items()}
tokens, weights, *_ = encoded[next(iter(training))]
counted = [token for token, weight in zip(tokens, weights, strict=True) if weight]
print(tokenizer.detokenize(tokens))
print("Of that, the loss counts only:", tokenizer.detokenize(counted))

# %% [markdown]
"""
## One shape for training, and one for generating

A TPU compiles again for every new shape, so we pad every row to one length. A row's labels are the same
row one token later, and the weights move with the labels. The padding comes last and has weight 0. No
token can see a later one, so the padding changes nothing.
"""

# %% tags=["rows"]
LENGTH = 8 * int(np.ceil(max(len(row[0]) for row in encoded.values()) / 8))
rows_cut = sum(was_cut for *_, was_cut in encoded.values())


def padded(rows, length, dtype):
    return np.array([[*row, *[0] * (length - len(row))] for row in rows], dtype)


def as_arrays(names):
    tokens = padded([encoded[name][0] for name in names], LENGTH + 1, "int32")
    weights = padded([encoded[name][1] for name in names], LENGTH + 1, "float32")
    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, 1:], bool)}
    return inputs, tokens[:, 1:], weights[:, 1:]


train_arrays = as_arrays(training)
test_batches = tf.data.Dataset.from_tensor_slices(as_arrays(held_out)).batch(batch)
print(f"Every row has {LENGTH} tokens. {rows_cut} of {len(encoded):,} were cut to length.")
print(f"The loss counts {train_arrays[2].mean():.0%} of the positions.")

# %% [markdown]
"""
By default Keras divides a weighted loss by *all* the positions. `mean_with_sample_weight` divides by the
counted ones, so that the loss is the surprise at a token of a response, however much padding there is. Keras
averages a loss batch by batch, so we add the same figure as a metric, `per_token`, which is exact over them all.

Generating has its own shape: always the same number of prompts, with room for an answer a little
longer than any that we train on. The
`greedy` sampler takes the likeliest token each time, so a prompt always gets the same answer. Generation stops a row at the
end token, and its `padding_mask` then says how far the row got.
"""


# %%
def prepare(lm):
    lm.compile(
        optimizer=keras.optimizers.Adam(float(learning_rate or 0.003)),
        loss=keras.losses.SparseCategoricalCrossentropy(
            from_logits=True, reduction="mean_with_sample_weight"
        ),
        weighted_metrics=[
            keras.metrics.SparseCategoricalCrossentropy("per_token", from_logits=True)
        ],
        sampler="greedy",
    )


def answer(lm, rows, length=LENGTH + 16, at_once=32):
    """For each row from `encode`, the model's own last response, and whether it stopped."""
    answers = []
    for first in range(0, len(rows), at_once):
        prompts = [tokens[:start] for tokens, _, start, _ in rows[first : first + at_once]]
        if max(map(len, prompts)) >= length:
            raise DataError(f"A prompt fills all {length} tokens. Pass a greater length.")
        filled = (prompts * at_once)[:at_once]
        inputs = {
            "token_ids": padded(filled, length, "int32"),
            "padding_mask": padded([[1] * len(each) for each in filled], length, bool),
        }
        # lm.generate wraps this, and fails on Gemma 3 when it has no preprocessor.
        outputs = jax.device_get(lm.make_generate_function()(inputs, [END_ID]))
        for row, prompt in enumerate(prompts):
            new = outputs["token_ids"][row][outputs["padding_mask"][row]][len(prompt) :].tolist()
            text = tokenizer.detokenize([token for token in new if token != END_ID])
            answers.append((text.strip(), END_ID in new))
    return answers


wanted = [turns[-1][1] for turns in held_out.values()]


def examine(lm):
    texts, stops = zip(*answer(lm, [encoded[name] for name in held_out]), strict=True)
    figures = {
        "loss": lm.evaluate(test_batches, verbose=0, return_dict=True)["per_token"],
        "exact match": np.mean([a == b for a, b in zip(texts, wanted, strict=True)]),
        "stopped": np.mean(stops),
    }
    print(", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
    for turns, text in zip(held_out.values(), texts[:3], strict=False):
        print(f"\n  asked  {turns[-2][1][:70]!r}")
        print(f"  wanted {turns[-1][1][:70]!r}\n  said   {text[:70]!r}")
    return figures


# %% [markdown]
"""
## Before

**Exact match** is the share of held-out prompts whose answer equals the wanted response, character for
character. It suits tasks with one right answer. For free text, go by the loss, and read the samples. `stopped` is
the share of answers that reached the end token.
"""

# %% tags=["nbval-ignore-output"]
prepare(lm)
before = examine(lm)

# %% [markdown]
"""
The model has some idea of what we want. But it cannot know our format, and it seldom stops in the room
that it has.

## A checkpoint of the adapters alone

A free TPU can be taken away at any moment. The frozen weights can be downloaded again, so a checkpoint
needs only what training changes: the adapters, and the optimizer's variables, which include its count of
steps. We write to a draft and then rename it, so that a run that dies in mid-save keeps its last good file.

The checkpoint also notes what it belongs to, because resuming on other data would be wrong in silence.
To resume in a new session, give `checkpoint_dir` a folder that lasts, such as one on Google Drive or in a
`gs://` bucket.
"""

# %% tags=["checkpoint"]
import hashlib

rounds = epochs or 2
steps = steps_per_epoch or (6 if quick else len(training) // batch)
folder = str(checkpoint_dir or settings.new_folder("checkpoints"))
checkpoint = f"{Path(folder).expanduser() if folder.startswith('~') else folder}/tuning.npz"
tf.io.gfile.makedirs(checkpoint.rpartition("/")[0])

if not lm.optimizer.built:
    lm.optimizer.build(lm.trainable_variables)
state = [*lm.trainable_variables, *lm.optimizer.variables]
identity = {
    "model": [model_preset, DTYPE, INT8, RANK],
    "pairs": hashlib.sha256(repr([encoded[name] for name in training]).encode()).hexdigest(),
    "seed": seed,
    "batch_size": batch,
    "steps_per_epoch": steps,
    "learning_rate": float(learning_rate or 0.003),
}


def save():
    is_sound = all(np.isfinite(each.numpy()).all() for each in state)
    assert is_sound, "A weight is not finite, so the last checkpoint stays. Lower learning_rate."
    content = io.BytesIO()
    np.savez(content, *(each.numpy() for each in state), identity=json.dumps(identity))
    with tf.io.gfile.GFile(f"{checkpoint}.draft", "wb") as file:
        file.write(content.getvalue())
    tf.io.gfile.rename(f"{checkpoint}.draft", checkpoint, overwrite=True)


def restore():
    """Load the checkpoint, if there is one, and return the number of steps taken."""
    if tf.io.gfile.exists(checkpoint):
        with tf.io.gfile.GFile(checkpoint, "rb") as file:
            saved = np.load(io.BytesIO(file.read()))
        earlier = json.loads(saved["identity"].item())
        if changed := [name for name in identity if earlier[name] != identity[name]]:
            raise nbhelpers.CheckpointError(
                f"{checkpoint} is from a run that differs in: {', '.join(changed)}. "
                "Change that back, or set another checkpoint_dir."
            )
        for number, variable in enumerate(state):
            variable.assign(saved[f"arr_{number}"])
    return int(lm.optimizer.iterations.numpy())


# %% [markdown]
"""
## Tune, and look again

A resumed run must also go on with the same batches. So the order of the rows comes from the seed alone,
and we skip the part that was already trained on. To try it, raise `epochs`, set `checkpoint_dir` to the
folder that is printed below, and run the notebook again.
"""

# %% tags=["nbval-ignore-output", "train"]
start_step = restore()
if start_step > rounds * steps:
    raise nbhelpers.CheckpointError(
        f"{checkpoint} has {start_step // steps} epochs. Set epochs to that or more."
    )
random = np.random.default_rng(seed)
passes = rounds * steps * batch // len(training) + 1
order = np.concatenate([random.permutation(len(training)) for _ in range(passes)])
batches = (
    tf.data.Dataset.from_tensor_slices(order[start_step * batch :])
    .batch(batch, drop_remainder=True)
    .map(lambda rows: tf.nest.map_structure(lambda a: tf.gather(a, rows), train_arrays))
)

print(f"Starting at step {start_step} of {rounds * steps}, and saving to {checkpoint}")
if (seen := rounds * steps * batch) < len(training):
    print(f'Only {seen} of the {len(training):,} pairs are used. For all, set preset="full".')
history = {}
if start_step < rounds * steps:
    history = lm.fit(
        batches,
        initial_epoch=start_step // steps,
        epochs=rounds,
        steps_per_epoch=steps,
        shuffle=False,
        callbacks=[
            keras.callbacks.TerminateOnNaN(),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: save()),
        ],
        verbose=2,
    ).history
after = examine(lm)
assert np.isfinite(after["loss"]), "The held-out loss is not finite. Lower learning_rate."

# %% [markdown]
"""
So short a run can leave a slip or two, such as a 10 that is read as 1. And a score means little without something to beat. The untuned model is one rival. The other is the best
*constant* answer, which is what a model scores if it learns the format and ignores the prompt.
"""

# %% tags=["nbval-ignore-output"]
constant = max(map(wanted.count, wanted)) / len(wanted)
matches = {
    "before tuning": before["exact match"],
    "the best constant answer": constant,
    "after tuning": after["exact match"],
}
nbhelpers.plots.bars(matches, "Exact match on held-out pairs", "share of answers", 2)

model_bytes = sum(weight.value.nbytes for weight in lm.weights)
checkpoint_share = tf.io.gfile.stat(checkpoint).length / model_bytes
print(f"The checkpoint is {checkpoint_share:.1%} of the model's size.")

# %% tags=["needs-training"]
changes = [pairs_file, epochs, steps_per_epoch, batch_size, learning_rate, INT8]
if any(changes) or "SmolLM2-135M-Instruct" not in model_preset:
    print("With your own pairs, model or settings, we make no claim about the score.")
else:
    rival = max(before["exact match"], constant)
    assert after["exact match"] > rival, f"{after['exact match']:.2f} does not beat {rival:.2f}."
    print("The tuned model beats both rivals.")

# %% [markdown]
"""
## In int8, on a CPU

To use the model you need its preset, the adapters' file, the cells above that define `load`, `encode` and
`answer`, and no TPU. We load it afresh on one CPU device,
this time with int8 weights under the adapters, and put the same questions.
"""

# %% tags=["nbval-ignore-output"]
adapters = settings.new_folder("adapters") / "tuned.lora.h5"
lm.backbone.save_lora_weights(adapters)
print("Saved", adapters)

training_distribution = keras.distribution.distribution()
keras.distribution.set_distribution(None)
try:
    with keras.device("cpu:0"):
        small, _ = load(int8=True)
        small.backbone.load_lora_weights(adapters)
        prepare(small)
        in_int8 = examine(small)
finally:
    keras.distribution.set_distribution(training_distribution)

int8_bytes = sum(weight.value.nbytes for weight in small.weights)
print(f"\n{'':<10}{'MiB':>8}{'loss':>8}{'exact match':>13}")
for name, size, figures in (("as tuned", model_bytes, after), ("int8", int8_bytes, in_int8)):
    print(f"{name:<10}{size / 2**20:8.0f}{figures['loss']:8.3f}{figures['exact match']:13.2f}")

# %% [markdown]
"""
An int8 kernel takes a quarter of float32's memory, or half of bfloat16's. The whole model shrinks less,
because of its embedding. The cost is in the other two
columns: every weight is a little off, so measure on your own task. With so few held-out pairs, one answer
moves the exact match by several points. If it costs too much, set `INT8` before
you train, and the adapters learn on the rounded weights. Quantising needs the unrounded model in memory
first, and do not count on it for speed.

To ask a question of your own, end the conversation with an empty response. The question and its answer
must fit in `length`, so raise the 16 for a longer answer. A new length compiles again.
"""

# %% tags=["nbval-ignore-output"]
question = [("user", "Score, as JSON: A long and lovely film. I give it 8 out of 10.")]
asked = encode([*question, ("assistant", "")])
_, _, prompt_length, _ = asked
answer(lm, [asked], length=max(LENGTH, prompt_length) + 16)

# %% [markdown]
"""
## Gemma on a free TPU

For real work you will want a larger model. These are the changes for Gemma 3. The cells above already
know its chat format. We have tried them on a tiny Gemma with random weights, and not on the real one.

| | Colab: one chip, v5e-1 | Kaggle: eight chips, v5e-8 |
| --- | --- | --- |
| `model_preset` | `"gemma3_instruct_1b"` | `"gemma3_instruct_4b_text"` |
| `DTYPE` | `"bfloat16"` | `"bfloat16"` |
| `batch_size` | 4 | 8, which is one row for each chip |
| `learning_rate` | Start from 0.0002: a longer run needs smaller steps | The same |
| The licence | Accept it once, on the model's page at kaggle.com/models/keras/gemma3 | The same |
| The token | Make an API key in your Kaggle settings. Add `KAGGLE_USERNAME` and `KAGGLE_KEY` to Colab's Secrets | None. Add the model to the notebook as an input |

Gemma is **gated**: it comes under Google's own terms of use, which also bind a model that you tune from it.
Without the licence or the token, KerasHub only says that the preset has no `config.json`. A gated `hf://`
preset, such as Llama, needs its licence accepted on Hugging Face, and a token in `HF_TOKEN`.

Will they fit? [Preflight](10_preflight.ipynb) needs only the shapes, so nothing is downloaded. We ask about
rows of 512 tokens.
"""

# %% tags=["nbval-ignore-output", "gemma"]
from functools import partial

FIELDS = "num_layers", "num_query_heads", "num_key_value_heads", "hidden_dim", "intermediate_dim"
SHAPES = {"1B": (26, 4, 1, 1152, 6912), "4B": (34, 8, 4, 2560, 10_240)}


def gemma(size):
    backbone = keras_hub.models.Gemma3Backbone(
        vocabulary_size=262_144,
        image_size=None,
        head_dim=256,
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        dtype="bfloat16",
        **dict(zip(FIELDS, SHAPES[size], strict=True)),
    )
    backbone.enable_lora(RANK)
    return keras_hub.models.Gemma3CausalLM(None, backbone)  # It comes compiled, with Adam.


estimates = {}
for size, tpu, rows in (("1B", "v5e-1", 4), ("4B", "v5e-8", 8)):
    ids = np.zeros((rows, 512), "int32")
    data = {"token_ids": ids, "padding_mask": ids == 0}, ids
    report = nbhelpers.preflight(partial(gemma, size), tpu, rows, data, method="estimate")
    estimates[f"{size}, {tpu}"] = report.to_dict()
    print(
        f"Gemma 3 {size} on {tpu}: {report.verdict}. An estimated "
        f"{report.hbm_bytes / 2**30:.1f} of {report.hbm_limit_bytes / 2**30:.2f} GiB on each "
        f"chip, and {1000 * report.estimated_step_seconds:.0f} ms a step."
    )

# %% [markdown]
"""
For a model that one chip cannot hold, replace `DataParallel` with lesson 17's layout, which splits the
weights over the chips.

## Exercise

The commonest bug in instruction tuning is a mask that is off by one. All three arguments are counts. A row
holds `prompt` tokens, then `response` tokens, of which the last is the end token, and then padding. Return the weights of its
`length` **labels**, as a list or array of 0s and 1s. Remember which token the first position predicts.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def label_weights(prompt, response, length):
    return None  # Your answer goes here.


nbhelpers.exercises.check(label_weights)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def label_weights(prompt, response, length):
    predicted = np.arange(length) + 1  # The token that each position predicts.
    return ((prompt <= predicted) & (predicted < prompt + response)).astype(int)


nbhelpers.exercises.check(label_weights)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Use the model's own chat format. Count only the responses in the loss, with their end token.
- Keep to one shape for training and one for generating.
- Compare with the untuned model and with a constant answer, on pairs that were held out.
- A checkpoint needs only the adapters, the optimizer, and a way back to the same batches.

Next: [22. A competition](22_competition.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    model=model_preset,
    data=source,
    train_examples=len(training),
    test_examples=len(held_out),
    rows_cut=rows_cut,
    replicas=len(devices),
    start_step=start_step,
    steps=lm.optimizer.iterations.numpy(),
    history=history,
    loss_before=before["loss"],
    test_loss=after["loss"],
    validation_loss=after["loss"],
    scored_split="validation",  # Only one part is held out, and a sweep chooses by it.
    exact_match_before=before["exact match"],
    exact_match=after["exact match"],
    constant_exact_match=constant,
    stopped_by_itself=after["stopped"],
    checkpoint_share=checkpoint_share,
    int8=in_int8 | {"share_of_size": int8_bytes / model_bytes},
    gemma_preflights=estimates,
)
