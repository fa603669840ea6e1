# %% [markdown]
"""
# 21. Instruction tuning

A chat model answers in its own way. How do you teach it to answer in yours?

You will fine-tune SmolLM2, a small chat model, on pairs of a **prompt** and the **response** that
you want, until it answers in your form and then stops. That is **instruction tuning**. You will leave with a model that
KerasHub and Hugging Face's `transformers` can load, and see what to change for Gemma on a free TPU.

This notebook is a template to keep: set `pairs_file`, and it learns your pairs. Take
[lesson 17](17_finetune_language_model.ipynb) first, for KerasHub and LoRA. This one downloads 270 MB
from huggingface.co, and then takes about three minutes on a CPU.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 1  # Logical CPU devices, without an accelerator; each holds the whole model
preset: str = "auto"  # quick (a trial), full or auto (full on an accelerator, or with your pairs)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model_preset: str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"  # A KerasHub chat model
pairs_file: Optional[str] = None  # JSON, JSON Lines, CSV or Parquet; None makes pairs from IMDB
prompt_column: Optional[str] = None  # Only if the prompts have a name of your own
response_column: Optional[str] = None  # The same, for the responses
skip_bad_records: bool = False  # True leaves out a record that cannot be used, and counts it
checkpoint_dir: Optional[str] = None  # Where to save and resume; None makes a new folder
epochs: Optional[int] = None  # None is 2
steps_per_epoch: Optional[int] = None  # None is a whole pass, or 6 for a trial
batch_size: Optional[int] = None  # The global batch, shared among the devices; None is 8
learning_rate: Optional[float] = None  # The optimizer's step size; None is 0.003

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("21_instruction_tuning", globals(), backend="jax", extras=["keras_hub"])

# %% tags=["imports"]
import csv
import gc
import hashlib
import io
import json
import math
import os
import re
import time
import warnings
from bisect import bisect
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path

import huggingface_hub
import jax
import keras
import keras_hub
import numpy as np
import pandas as pd
import pyarrow.parquet
import tensorflow as tf
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nbhelpers import DataError, say  # `say` is a print that also reaches `nbhelpers run`.

# %% [markdown]
"""
A free TPU can be taken away at any moment, and Colab's disk goes with it. So on Colab, the next cell asks to mount your Google Drive, and
checkpoints go there. Elsewhere, give `checkpoint_dir` a folder that lasts, or a `gs://` bucket.
"""

# %% tags=["drive"]
on_colab, drive_folder = settings.platform == "Colab", "/content/drive"
needs_drive = not checkpoint_dir or str(checkpoint_dir).startswith(drive_folder)
if on_colab and needs_drive and not os.path.ismount(drive_folder):
    try:
        from google.colab import drive

        drive.mount(drive_folder)
    except Exception as error:  # Its class depends on why the mount failed.
        advice = "Run this cell again, or set checkpoint_dir to another folder or a gs:// path."
        raise nbhelpers.SetupError(f"Drive was not mounted ({error}). {advice}") from error


def new_checkpoint_folder():
    on_drive = f"{drive_folder}/MyDrive/checkpoints-{time.strftime('%Y-%m-%d-%H%M%S')}"
    return on_drive if on_colab else settings.new_folder("checkpoints")


def read_checkpoint(folder):
    """What it belongs to, and its arrays. Both are empty if there is no checkpoint."""
    if not folder or not tf.io.gfile.exists(name := f"{os.path.expanduser(folder)}/tuning.npz"):
        return {}, {}
    with tf.io.gfile.GFile(name, "rb") as file:
        saved = np.load(io.BytesIO(file.read()))
    return json.loads(saved["identity"].item()), saved


# %% [markdown]
"""
## Conversations

A chat model learns from conversations. Each is a list of **turns**, and a turn has a text and a role: `user`, `assistant`, or `system`
for standing instructions. A pair is a conversation of two turns.

Your file can be JSON, JSON Lines, CSV or Parquet, and its records can have any of these well-known forms. Each may add a `system` text.

| Form | A record |
| --- | --- |
| A pair | `{"prompt": "Hi", "response": "Hello."}`, or `completion` in place of `response` |
| OpenAI's | `{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]}` |
| Alpaca | `{"instruction": "Translate.", "input": "Hi", "output": "Salut"}` |
| ShareGPT | `{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}]}` |
| Your own | Any two fields, which you name in `prompt_column` and `response_column` |

A response with `"weight": 0` is shown to the model, but not taught. The two folded cells turn each form into OpenAI's, and name any
field that they leave out. A record that they cannot use, such as one with an empty response, stops the lesson, unless you set `skip_bad_records`.
You need not read those cells.
"""


# %% tags=["reader", "hide-input"]
# Read a file into records, each under the place where it begins.
def read_table(text):
    csv.field_size_limit(2**30)
    stream = io.StringIO(text.lstrip("\n"))
    separator = max(",;\t", key=text.lstrip("\n").partition("\n")[0].count)
    as_written = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False}
    try:  # With a header, pandas would shift every column if the first row were too long.
        cells = pd.read_csv(
            stream, sep=separator, header=None, engine="python", skipinitialspace=True, **as_written
        )
    except pd.errors.ParserError as error:
        line = text.count("\n") - stream.read().count("\n")
        where = "" if "fields" in str(error) else f", by line {line}"
        raise ValueError(
            f"{error}{where}. Put the header first. Put quotes round a cell that holds the "
            "separator or a quote, and double any quote inside it"
        ) from None
    filled = cells.fillna("")
    heights = 1 + filled.map(lambda cell: cell.count("\n")).sum(axis=1)
    lines = 1 + len(text) - len(text.lstrip("\n")) + heights.cumsum() - heights
    is_used = filled.map(str.strip).any(axis=1)
    for line in lines[is_used & cells.isna().any(axis=1)]:
        raise ValueError(f"line {line} has fewer cells than the header")
    swallows_rows = filled.map(lambda cell: separator == "\t" and "\t" in cell and "\n" in cell)
    for line in lines[swallows_rows.any(axis=1)]:
        raise ValueError(f"line {line} opens a quote that takes in later rows. Save it as a CSV")
    (_, header), *rows = filled.set_axis(lines)[is_used.to_numpy()].iterrows()
    names = [name.strip().lower() or f"column {n + 1}" for n, name in enumerate(header)]
    if len(set(names)) < len(names):
        raise ValueError(f"two of its columns {names} have one name")
    return {f"line {line}": dict(zip(names, row, strict=True)) for line, row in rows}


def read_records(file):
    if file.suffix.lower() == ".parquet":
        rows = pyarrow.parquet.read_table(file).to_pylist()
        return {f"row {number}": row for number, row in enumerate(rows, 1)}
    text = file.read_text(encoding="utf-8-sig")
    if not text.strip():
        return {}
    if file.suffix.lower() in (".csv", ".tsv"):
        return read_table(text)
    if text.lstrip().startswith("["):
        return {f"record {number}": each for number, each in enumerate(json.loads(text), 1)}
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records |= {f"line {number}": json.loads(line)} if line.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} is not one whole record ({error.msg}). Write a record on each "
                "line, or a list of records"
            ) from None
    return records


# %% tags=["forms", "hide-input"]
# Turn each form of record into a list of turns.
ROLES = {"system": "system", "user": "user", "assistant": "assistant"}
ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}
COLUMNS = [("prompt", "response"), ("prompt", "completion"), ("instruction", "output")]


def turn(role, content, weight=1):
    if str(role).lower() not in ROLES:
        raise ValueError(f"has the role {role!r}. Use system, user or assistant")
    role = ROLES[role.lower()]
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("text") for p in content):
        content = "".join(part["text"] for part in content)
    if isinstance(content, int | float) and math.isfinite(content):
        content = json.dumps(content)
    if not isinstance(content, str) or not content.strip():
        part = "response" if role == "assistant" else "prompt"
        raise ValueError(f"has an empty {part}, or one that is not text")
    if weight not in (0, 1):
        raise ValueError(f"has the weight {weight!r}, which must be 0 or 1")
    return {"role": role, "content": content, "weight": int(weight and role == "assistant")}


def fields_of(record):
    if not isinstance(record, dict):
        raise ValueError(f"is not a record with named fields: {str(record)[:60]}")
    fields = {name.lower(): value for name, value in record.items() if value is not None}
    if any(map(fields.get, ("tools", "tool_calls", "functions", "function_call"))):
        raise ValueError("has calls of tools, which this lesson cannot teach")
    return fields


def listed(value):
    """A table holds a list as JSON."""
    try:
        return list(json.loads(value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ValueError(f"has {str(value)[:60]!r} in place of a list in JSON") from None


def turns_in(record, columns, unused):
    """Takes the fields that it knows out of the record, and adds the names of the rest to unused."""
    fields, turns = fields_of(record), []

    def note_the_rest(rest):
        unused.update(name for name, value in rest.items() if value not in ("", []))

    def add(messages, weight=1):
        for each in map(fields_of, listed(messages)):
            role, content = ("from", "value") if "from" in each else ("role", "content")
            given = each.pop("weight", weight)
            turns.append(turn(each.pop(role, None), each.pop(content, None), given))
            note_the_rest(each)

    chat = next(filter(fields.get, ("messages", "conversations")), None)
    pair = next((each for each in columns if fields.keys() >= set(each)), None)
    if chat and columns is COLUMNS:
        add(fields.pop(chat))
    elif not pair:
        raise ValueError(
            f"has values for {list(fields)} alone, and so lacks a prompt or a response. "
            "Set prompt_column and response_column if those have other names"
        )
    elif isinstance(fields[pair[0]], list) and isinstance(fields[pair[1]], list):
        add(fields.pop(pair[0]), weight=0)
        add(fields.pop(pair[1]))
    else:
        for prompt, *response in map(listed, listed(fields.pop("history", None) or [])):
            turns += [turn("user", prompt), turn("assistant", response[0] if response else "")]
        turns += [turn("user", fields.pop(pair[0])), turn("assistant", fields.pop(pair[1]))]
        if pair == ("instruction", "output") and str(fields.get("input", "")).strip():
            turns[-2]["content"] += "\n\n" + turn("user", fields.pop("input"))["content"]

    if system := fields.pop("system", None):
        if turns and turns[0]["role"] == "system" and turns[0]["content"] != system:
            raise ValueError("has two system texts, one of them among its turns. Keep one")
        if turns and turns[0]["role"] != "system":
            turns.insert(0, turn("system", system))
    note_the_rest(fields)
    while turns and not turns[-1]["weight"]:
        unused.add("turns after the last response that is taught")
        turns.pop()
    if [each["role"] for each in turns[-2:]] != ["user", "assistant"]:
        raise ValueError("needs a response to teach, after a prompt")
    return turns


def usable(records, convert):
    """Each record, converted. One that raises a ValueError stops the lesson, or is left out."""
    kept, faults = {}, []
    for place, record in records.items():
        try:
            kept[place] = convert(record)
        except ValueError as error:
            faults.append(f"{place} {error}.")
    if faults and not (kept and skip_bad_records):
        advice = " To leave out such records, set skip_bad_records to True." if kept else ""
        raise DataError(f"{faults[0]} {len(faults):,} of {len(records):,} cannot be used.{advice}")
    if faults:
        say(f"Left out {len(faults):,} of {len(records):,} records. The first: {faults[0]}")
    return kept


def read_pairs(file, prompt_column=None, response_column=None):
    named = (prompt_column or "prompt").lower(), (response_column or "response").lower()
    columns, unused = [named] if prompt_column or response_column else COLUMNS, set()
    try:
        records = read_records(Path(file).expanduser())
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8. In Excel, save it as 'CSV UTF-8'.") from None
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {file}: {error}.") from None
    records = {f"{file}, {place},": record for place, record in records.items()}
    pairs = usable(records, partial(turns_in, columns=columns, unused=unused))
    if unused:
        say(f"The model will not see {sorted(unused)}. Put what it needs in the prompt.")
    return pairs


# %% [markdown]
"""
With no file, we make a task from real film reviews. Many reviewers give a score, as "7/10" or "7 out
of 10". The prompt is the few words around it, and the response is that score as one line of JSON, which
a program could read. A regular expression makes these pairs, and so could do the task too. We chose it
because a CPU can teach it in a minute, and because an answer is plainly right or wrong.
"""

# %% tags=["pairs"]
if pairs_file:
    source, pairs = Path(pairs_file).name, read_pairs(pairs_file, prompt_column, response_column)
else:
    imdb = nbhelpers.load_data("imdb_reviews", settings.preset)
    source, pairs = f"scores in {imdb.label}", {}
    SCORE = re.compile(r"(?:[\w']+[.,!]? ){4}(10|\d)(?:/10| out of 10)\b(?: \w+)?")
    for number, review in enumerate(imdb.x_train):
        if found := SCORE.search(" ".join(review.replace("<br />", " ").split())):
            prompt, response = f"Score, as JSON: {found[0]}", f'{{"score": {found[1]}}}'
            pairs[f"Review {number}"] = [turn("user", prompt), turn("assistant", response)]

batch = batch_size or 8
if len(pairs) < 2 * batch:
    raise DataError(
        f"{source} has {len(pairs)} pairs. A batch of {batch} to hold out and another to "
        f"train on need {2 * batch}. Add some, or lower batch_size."
    )
print(
    f"{source}: {len(pairs):,} conversations. The first is:", *next(iter(pairs.values())), sep="\n"
)

# %% [markdown]
"""
## The model

This model is small enough for every device to hold all of it, so plain data parallelism will do. As
in lesson 17, we freeze it and train only LoRA's adapters. Raise `RANK` if they cannot learn your task.

`DTYPE` and `INT8` are for larger models. `INT8` **quantises** the frozen kernels: it rounds them to whole numbers from -127 to 127, which
take a quarter of float32's memory. It must come before LoRA, whose adapters are not rounded. We leave out the embedding, which is also the
output layer, because in int8 it passes no useful gradient back.
"""

# %% tags=["download", "nbval-ignore-output"]
DTYPE, INT8, RANK = "float32", False, 4

nbhelpers.check_preset(model_preset)  # Offline, this stops at once.
devices = jax.devices(settings.device)[: replicas if settings.device == "cpu" else None]
if batch % len(devices):
    raise nbhelpers.ParameterError(f"batch_size must be a multiple of {len(devices)}.")
# On one device, a distribution only costs a second compile.
distribution = keras.distribution.DataParallel(devices=devices) if len(devices) > 1 else None
keras.distribution.set_distribution(distribution)
keras.utils.set_random_seed(seed)

lm = keras_hub.models.CausalLM.from_preset(model_preset, dtype=DTYPE)
if INT8:
    gc.freeze()  # Keras collects garbage after each layer. This makes that quick.
    with warnings.catch_warnings(action="ignore"):  # It lists what has no kernel.
        lm.backbone.quantize("int8", filters=lambda layer: "embedding" not in layer.name)
    gc.unfreeze()
lm.backbone.enable_lora(RANK)
for weight in lm.trainable_weights:
    weight.trainable = "lora" in weight.name
new_adapters = [weight.numpy() for weight in lm.trainable_weights]
preprocessor, lm.preprocessor = lm.preprocessor, None  # We make the rows ourselves.
tokenizer = preprocessor.tokenizer

# %% [markdown]
"""
## The chat template

A language model knows nothing of turns. It only continues a row of tokens. A chat model was trained on
rows in which **special tokens** mark where each turn begins and who is speaking, and an **end token** closes each turn.
Every family lays these out in its own way. If you use another layout, the model still answers, only worse, and with no error.

So use the model's own **chat template**. That is a small program in the Jinja language, which turns a conversation into one text.
Models on Hugging Face publish it beside their tokenizer, and we take both. The tokenizer matters too, because KerasHub's
splits some texts differently from the published one, at blank lines for example.

KerasHub's own presets, such as `gemma3_instruct_1b`, come without a template. For those, the folded cell writes one from its table `FORMATS`.
"""

# %% tags=["formats", "hide-input"]
# Chat templates for presets that publish none. Add your model's family to FORMATS.
FORMATS = {  # By end token. In a header, %s stands for the role.
    "<|im_end|>": {"header": "<|im_start|>%s\n", "gap": "\n"},  # Qwen and SmolLM2
    "<|eot_id|>": {"header": "<|start_header_id|>%s<|end_header_id|>\n\n", "starts": True},  # Llama
    "<end_of_turn>": {"header": "<start_of_turn>%s\n", "gap": "\n", "starts": True},  # Gemma 1 to 3
    "<turn|>": {"header": "<|turn>%s\n", "gap": "\n", "starts": True},  # Gemma 4
}
ONE_TEMPLATE = """
{%- set assistant = f.assistant or "assistant" %}
{%- set has_system = messages[0].role == "system" %}
{%- if f.starts %}{{ bos_token }}{% endif %}
{%- if not has_system and (f.dates or f.system) %}
    {{- f.header % "system" ~ f.dates ~ f.system ~ f.end ~ f.gap }}
{%- endif %}
{%- for turn in messages if not (f.system_as_user and has_system and turn is sameas messages[0]) %}
    {%- set other = "user" if f.system_as_user else turn.role %}
    {{- f.header % (assistant if turn.role == "assistant" else other) }}
    {%- if loop.first and has_system %}
        {{- messages[0].content ~ "\\n\\n" if f.system_as_user else f.dates }}
    {%- endif %}
    {%- if loop.last and turn.role == "assistant" and "</think>" not in turn.content %}
        {{- f.thought }}
    {%- endif %}
    {{- (turn.content | trim if f.trims else turn.content) ~ f.end ~ f.gap }}
{%- endfor %}
{%- if add_generation_prompt %}{{ f.header % assistant ~ f.thought }}{% endif %}"""


def template_for(backbone, vocabulary):
    ends = [end for end in FORMATS if end in vocabulary]
    if len(ends) != 1:
        raise nbhelpers.ParameterError(
            f"{model_preset} publishes no chat template, and has {len(ends)} of the end tokens in "
            "FORMATS. Choose a chat model, or put its format there. For plain text, use lesson 17."
        )
    family, form = type(backbone).__name__, FORMATS[ends[0]] | {"end": ends[0]}
    form["trims"] = ends != ["<|im_end|>"]
    if family.startswith("Gemma"):
        form |= {"assistant": "model", "system_as_user": ends == ["<end_of_turn>"]}
    if family == "QwenBackbone":  # Qwen 2.5 has a default system text.
        form["system"] = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
    if family.startswith("Qwen3"):  # It answers after a thought, which we leave empty.
        form["thought"] = "<think>\n\n</think>\n\n"
    if getattr(backbone, "rope_frequency_adjustment_factor", None):  # Llama 3.1 and later.
        form["dates"] = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
    return "{%- set f = " + json.dumps(form) + " %}" + ONE_TEMPLATE


# %% tags=["published", "nbval-ignore-output"]
def published(name):
    """The text of one of the model's files, or None if it has no such file."""
    with suppress(FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
        file = Path(model_preset, name)
        if model_preset.startswith("hf://"):
            file = huggingface_hub.hf_hub_download(model_preset.removeprefix("hf://"), name)
        return Path(file).read_text(encoding="utf-8")


config = json.loads(published("tokenizer_config.json") or "{}")
template = published("chat_template.jinja") or config.get("chat_template")
if isinstance(template, list):  # Some models have a second one, for calling tools.
    template = {each["name"]: each["template"] for each in template}["default"]
if merged_earlier := not config and published("chat.json"):  # This lesson writes that file.
    about = json.loads(merged_earlier)
else:
    print("The chat template is", "the model's own." if template else "from FORMATS.")
    about = {
        "template": template or template_for(lm.backbone, set(tokenizer.get_vocabulary())),
        "tokenizer": published("tokenizer.json") if config else None,
        "bos_token": getattr(tokenizer, "start_token", None) or "",
        "eos_token": tokenizer.end_token,
    }

# %% [markdown]
"""
`Chat` puts the two to work. `text_of` runs the template, and `ids_of` turns that text into tokens. With `ask=True`, the text ends with the
**header** that opens an assistant's turn, which is the model's cue to answer. To find the end token, we see what the template writes
after a response.
"""


# %% tags=["chat"]
class Chat:
    def __init__(self, about, tokenizer):
        self.about, self.tokenizer = about, tokenizer
        self.published = about["tokenizer"] and tokenizers.Tokenizer.from_str(about["tokenizer"])
        # A template is someone else's program, so it runs in a sandbox.
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        jinja.add_extension("jinja2.ext.loopcontrols")
        jinja.globals["raise_exception"] = self.refuse
        jinja.globals["strftime_now"] = date(2024, 7, 26).strftime  # The same rows on any day.
        self.template = jinja.from_string(
            re.sub(r"{%-? *(end)?generation *-?%}", "", about["template"])
        )

        sample = self.text_of([{"role": role, "content": "§"} for role in ("user", "assistant")])
        vocabulary = set(tokenizer.get_vocabulary())
        self.marks = sorted(vocabulary.intersection(re.findall(r"<[^<>\s]+>", sample)))
        self.end = sample.rpartition("§")[2].strip()
        if self.end not in self.marks or sample.count(f"§{self.end}") != 2:
            self.refuse("This lesson needs a template that closes every turn with one end token.")
        self.end_id = tokenizer.token_to_id(self.end)
        if hasattr(tokenizer, "merges"):  # KerasHub would spell some of the marks out.
            tokenizer.unsplittable_tokens = sorted({*tokenizer.unsplittable_tokens, *self.marks})
            tokenizer.set_vocabulary_and_merges(tokenizer.vocabulary, tokenizer.merges)

    def refuse(self, message):
        raise ValueError(message)

    def text_of(self, turns, ask=False):
        options = {"add_generation_prompt": ask, "enable_thinking": False}
        return self.template.render(messages=turns, **options, **self.about)

    def ids_of(self, text):
        if self.published:
            return self.published.encode(text, add_special_tokens=False).ids
        rest = text.removeprefix(self.about["bos_token"])  # Gemma's tokenizer would spell it out.
        start = [self.tokenizer.start_token_id] if rest != text else []
        return start + np.asarray(self.tokenizer(rest)).tolist()


# %% tags=["example"]
chat = Chat(about, tokenizer)
print(chat.text_of(next(iter(pairs.values()))))
print("The end token is", chat.end)

# %% [markdown]
"""
SmolLM2's template adds a system turn that we never wrote. A layout made by hand would have missed it.

## The loss counts only the responses

We want the model to learn to *write* the responses, and only to *read* the prompts. So each token gets
a weight in the loss: 1 in a response, and 0 in a prompt, a header or the padding. Those
weights are the **loss mask**. The end token after a response gets a 1 too. It is how the model learns to stop, and without it the
model would write on until it ran out of room.

To find the turns, we cut the row after each end token. We count them from the last, because the template may have added one at the start.

A conversation that is too long first loses its last exchanges. If one exchange alone is too long, it loses the end of its longer turn, so put a question before its document.
If a response is cut, its end token gets a 0, since it does not really end there. If many rows are cut, raise `LONGEST`.
"""

# %% tags=["encode"]
LONGEST = 512  # Tokens in a row. Memory and time grow with it.


def by_turn(tokens):
    """The tokens of each turn, up to its end token, and then whatever follows the last."""
    cuts = np.flatnonzero(np.equal(tokens, chat.end_id)) + 1
    return [piece.tolist() for piece in np.split(np.array(tokens), cuts)]


HEADER = by_turn(chat.ids_of(chat.text_of([turn("user", "Hi")], ask=True)))[-1]


def shortened(turns):
    """The conversation, up to the last response that fits, or else up to its first."""
    ends = [number + 1 for number, each in enumerate(turns) if each["weight"]]
    fitting = bisect(ends, LONGEST, lo=1, key=lambda n: len(chat.ids_of(chat.text_of(turns[:n]))))
    return turns[: ends[fitting - 1]]


def encode(turns):
    """Its tokens, their weights, where its last response begins, and whether it was cut."""
    for mark in set(chat.marks) - {"<think>", "</think>"}:
        if any(mark in each["content"] for each in turns):
            raise ValueError(f"holds {mark}, one of the template's own tokens. Take that out")
    *pieces, tail = by_turn(chat.ids_of(chat.text_of(turns)))
    most = LONGEST  # The most tokens that any turn may keep.
    while sum(min(len(piece), most) for piece in pieces) + len(tail) > LONGEST:
        most -= 1
    if most < len(HEADER) + 2:
        raise ValueError(f"has too many turns for {LONGEST} tokens. Raise LONGEST")

    tokens, weights = [], []
    taught = ([0] * len(pieces) + [each["weight"] for each in turns])[-len(pieces) :]
    for piece, weight in zip(pieces, taught, strict=True):
        header = next(n for n, token in enumerate(piece) if HEADER[n : n + 1] != [token])
        kept, response_start = piece[:-1][: most - 1], len(tokens) + header
        tokens += [*kept, chat.end_id]
        weights += [0] * header + [weight] * (len(kept) - header)
        weights.append(weight if len(piece) <= most else 0)
    return tokens + tail, weights + [0] * len(tail), response_start, max(map(len, pieces)) > most


conversations = usable(pairs, shortened)
encoded = usable(conversations, encode)

tokens, weights, *_ = next(iter(encoded.values()))
counted = [tokenizer.id_to_token(token) for token in np.compress(weights, tokens).tolist()]
print(f"Of the {len(tokens)} tokens above, the loss counts {len(counted)}:", counted[:40])

# %% [markdown]
"""
In a token's name, `Ġ` stands for a space.

## What is held out

Some conversations are **held out**, and we score the model on their last responses. It must never have been taught those. So we
also leave out any other conversation that asks the same thing, even one that then goes on for more turns.
Generating answers is slow on a CPU, so we hold out at most 32 there, and 256 on an accelerator or with the `full` preset. A run that resumes keeps the number that it began with.
"""


# %% tags=["split"]
def questions_in(turns):
    """For each response, all that was said before it."""
    said = [(each["role"], each["content"].strip()) for each in turns]
    return [tuple(said[:n]) for n, (role, _) in enumerate(said) if role == "assistant"]


earlier, _ = read_checkpoint(checkpoint_dir)
most_held = earlier.get("most_held", 32 if settings.preset == "quick" else 256)
shuffled = np.random.default_rng(0).permutation(list(encoded)).tolist()
held_count = batch * max(min(len(encoded) // 5, most_held) // batch, 1)
held_out = {name: conversations[name] for name in shuffled[:held_count]}
asked = {questions_in(turns)[-1] for turns in held_out.values()}
training = [name for name in encoded if asked.isdisjoint(questions_in(conversations[name]))]
if len(training) < batch:
    raise DataError(
        f"Only {len(training)} pairs have a prompt that is not held out, and a batch needs "
        f"{batch}. Add pairs with different prompts, or lower batch_size."
    )

for name, (*before_it, last) in held_out.items():  # Its earlier responses may have been taught.
    encoded[name] = encode([*(each | {"weight": 0} for each in before_it), last])
repeats = len(encoded) - len(training) - len(held_out)
say(f"{len(training):,} pairs to train on, and {len(held_out)} held out.")
say(f"{repeats:,} more are left out, because they repeat a held-out prompt.")

# %% [markdown]
"""
## One shape for training, and one for generating

A TPU compiles again for every new shape, so we pad every row to one length. A row's labels are the same
row one token later, and the weights move with the labels. The padding comes last and has weight 0. No
token can see a later one, so the padding changes nothing, and `padding_mask` can be all ones.
"""

# %% tags=["rows"]
LENGTH = 8 * math.ceil(max(len(row[0]) for row in encoded.values()) / 8)
rows_cut = sum(row[-1] or conversations[name] != pairs[name] for name, row in encoded.items())


def as_arrays(names):
    pad = partial(keras.utils.pad_sequences, maxlen=LENGTH + 1, padding="post")
    tokens = pad([encoded[name][0] for name in names], dtype="int32")
    weights = pad([encoded[name][1] for name in names], dtype="float32")
    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, 1:], bool)}
    return inputs, tokens[:, 1:], weights[:, 1:]


train_arrays = as_arrays(training)
test_batches = tf.data.Dataset.from_tensor_slices(as_arrays(held_out)).batch(batch)
say(f"Every row has {LENGTH} tokens. {rows_cut} of {len(encoded):,} were cut to length.")
print(f"The loss counts {train_arrays[2].mean():.0%} of the positions.")

# %% [markdown]
"""
By default Keras divides a weighted loss by *all* the positions. `mean_with_sample_weight` divides by the
counted ones, so that the loss is the surprise at a token of a response, however much padding there is. Keras
averages a loss batch by batch, so we add the same figure as a metric, `per_token`, which is exact over them all.

Your own pairs are trained in full on any device. To try the notebook out first, set `preset` to `"quick"`, which makes a **trial** of a dozen
steps. The order of the rows comes from the seed alone, so that a resumed run can go on with the same batches.
"""

# %% tags=["numbers"]
is_trial = preset == "quick" if pairs_file else settings.preset == "quick"
rounds, rate = epochs or 2, float(learning_rate or 0.003)
steps = steps_per_epoch or (6 if is_trial else math.ceil(len(training) / batch))

for weight, value in zip(lm.trainable_weights, new_adapters, strict=True):
    weight.assign(value)  # If this cell runs again, it starts afresh.
lm.compile(
    optimizer=keras.optimizers.Adam(rate),
    loss=keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight"),
    weighted_metrics=[keras.metrics.SparseCategoricalCrossentropy("per_token", from_logits=True)],
    sampler="greedy",  # It takes the likeliest token, so a prompt always gets the same answer.
)
lm.optimizer.build(lm.trainable_variables)
state = [*lm.trainable_variables, *lm.optimizer.variables]  # All that training changes.
folder = os.path.expanduser(checkpoint_dir or new_checkpoint_folder())
checkpoint = f"{folder}/tuning.npz"
tf.io.gfile.makedirs(folder)


def batches_for(first_step, last_step):
    random, passes = np.random.default_rng(seed), last_step * batch // len(training) + 1
    order = np.concatenate([random.permutation(len(training)) for _ in range(passes)])
    rows = order[first_step * batch : last_step * batch]
    chosen = keras.tree.map_structure(lambda array: array[rows], train_arrays)
    return tf.data.Dataset.from_tensor_slices(chosen).batch(batch, drop_remainder=True)


# %% [markdown]
"""
Before you commit to hours of training, we time a few real steps, and then undo them. The estimate leaves out compiling and scoring. If
it is too long, interrupt the notebook, and lower `epochs` or `LONGEST`, or move to a TPU.
"""

# %% tags=["estimate", "nbval-ignore-output"]
untouched, clock = [each.numpy() for each in state], nbhelpers.EpochTimer(batch)
try:
    lm.fit(batches_for(0, 1), shuffle=False, verbose=0)  # It compiles.
    lm.fit(batches_for(0, 3), callbacks=[clock], shuffle=False, verbose=0)
finally:
    for variable, value in zip(state, untouched, strict=True):
        variable.assign(value)

estimated_seconds = clock.seconds_per_step * rounds * steps
say(f"{'Only a trial' if is_trial else 'Training'}: {rounds} epochs of {steps} batches of {batch}.")
say(f"Estimated from a few steps on this device: about {math.ceil(estimated_seconds / 60)} min.")

# %% [markdown]
"""
## Before

Generating has its own shape: always the same number of prompts, padded to the same length. Generation stops a row at the
end token, and its `padding_mask` then says how far the row got.
"""


# %% tags=["answer"]
def answer(lm, chat, prompts, length, at_once=1):
    """For each prompt's tokens, the model's response, and whether it reached the end token."""
    assert max(map(len, prompts)) < length, f"A prompt fills all {length} tokens. Raise length."
    answers = []
    for first in range(0, len(prompts), at_once):
        some = prompts[first : first + at_once]
        ids = keras.utils.pad_sequences(
            (some * at_once)[:at_once], length, padding="post", value=-1
        )
        inputs = {"token_ids": ids.clip(min=0), "padding_mask": ids >= 0}
        # lm.generate wraps this, and fails on Gemma 3 when it has no preprocessor.
        outputs = jax.device_get(lm.make_generate_function()(inputs, [chat.end_id]))
        for row, prompt in enumerate(some):
            new = outputs["token_ids"][row][outputs["padding_mask"][row]][len(prompt) :].tolist()
            text = chat.tokenizer.detokenize([token for token in new if token != chat.end_id])
            answers.append((text.strip(), chat.end_id in new))
    return answers


# %% [markdown]
"""
**Exact match** is the share of held-out prompts whose answer equals the wanted response, character for
character. It suits tasks with one right answer. For free text, go by the loss, and read the samples. `stopped` is
the share of answers that reached the end token.
"""

# %% tags=["before", "nbval-ignore-output"]
prompts = [tokens[:start] for tokens, _, start, _ in map(encoded.get, held_out)]
wanted = [turns[-1]["content"].strip() for turns in held_out.values()]


def examine():
    at_once = len(devices) * math.ceil(min(len(prompts), 32) / len(devices))
    texts, stops = zip(*answer(lm, chat, prompts, LENGTH + 16, at_once), strict=True)
    figures = {
        "loss": lm.evaluate(test_batches, verbose=0, return_dict=True)["per_token"],
        "exact match": np.mean([a == b for a, b in zip(texts, wanted, strict=True)]),
        "stopped": np.mean(stops),
    }
    say(", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
    for turns, text in zip(held_out.values(), texts[:3], strict=False):
        print(f"\n  asked  {turns[-2]['content'][:70]!r}")
        print(f"  wanted {turns[-1]['content'][:70]!r}\n  said   {text[:70]!r}")
    return figures | {"answers": texts}


before = examine()

# %% [markdown]
"""
The model cannot know our format, and it seldom stops in the room that it has.

## A checkpoint of the adapters alone

The frozen weights can be downloaded again, so a checkpoint needs only `state`: the adapters, and the optimizer's variables, which include its count of
steps. We write to a draft and then rename it, so that a run that dies while it saves keeps its last good file.
The checkpoint also notes what it belongs to, because resuming on other data would go wrong in silence.
"""


# %% tags=["checkpoint"]
def identity():
    return {
        "model": [model_preset, DTYPE, INT8, RANK],
        "rows": hashlib.sha256(repr([encoded[name] for name in training]).encode()).hexdigest(),
        "most_held": most_held,
        "seed": seed,
        "batch_size": batch,
        "learning_rate": rate,
    }


def save():
    is_sound = all(np.isfinite(each.numpy()).all() for each in state)
    assert is_sound, "A weight is not finite, so the last checkpoint stays. Lower learning_rate."
    content = io.BytesIO()
    np.savez(content, *(each.numpy() for each in state), identity=json.dumps(identity()))
    with tf.io.gfile.GFile(f"{checkpoint}.draft", "wb") as file:
        file.write(content.getvalue())
    tf.io.gfile.rename(f"{checkpoint}.draft", checkpoint, overwrite=True)


def restore():
    """Load the checkpoint, if there is one, and return the number of steps taken."""
    earlier, saved = read_checkpoint(folder)
    if earlier:
        earlier = upgraded(earlier)
        if changed := [name for name, value in identity().items() if earlier.get(name) != value]:
            raise nbhelpers.CheckpointError(
                f"{checkpoint} is from a run that differs in: {', '.join(changed)}. "
                "Change that back, or set another checkpoint_dir."
            )
        for number, variable in enumerate(state):
            variable.assign(saved[f"arr_{number}"])
    return int(lm.optimizer.iterations.numpy())


# %% tags=["upgrade", "hide-input"]
# Recognise a checkpoint from release 0.3.0, which laid out its rows without a template.
def rows_in_0_3():
    plain, form = keras_hub.tokenizers.Tokenizer.from_preset(model_preset), FORMATS[chat.end]
    roles = {"assistant": "model", "system": "user"} if chat.end == "<end_of_turn>" else {}
    gap = np.asarray(plain(form["gap"])).tolist() if "gap" in form else []
    asked = {questions_in(pairs[name])[-1] for name in held_out}
    for turns in (each for each in pairs.values() if questions_in(each)[-1] not in asked):
        headers = [form["header"] % roles.get(each["role"], each["role"]) for each in turns]
        headers = [np.asarray(plain(text)).tolist() for text in headers]
        texts = [np.asarray(plain(each["content"].strip())).tolist() for each in turns]
        most, room = LONGEST, LONGEST - 1 - sum(len(each) + 1 + len(gap) for each in headers)
        while most and sum(min(len(text), most) for text in texts) > room:
            most -= 1
        tokens = [plain.start_token_id] if form.get("starts") else []
        weights = [0] * len(tokens)
        for each, header, text in zip(turns, headers, texts, strict=True):
            counts, start = int(each["role"] == "assistant"), len(tokens) + len(header)
            tokens += header + text[:most] + [chat.end_id] + gap
            weights += [0] * len(header) + [counts] * len(text[:most])
            weights += [counts * (len(text) <= most)] + [0] * len(gap)
        yield tokens, weights, start, max(map(len, texts)) > most


def upgraded(earlier):
    earlier = {"most_held": most_held} | earlier
    if "pairs" not in earlier or chat.end not in FORMATS:
        return earlier
    if earlier["pairs"] != hashlib.sha256(repr(list(rows_in_0_3())).encode()).hexdigest():
        return earlier
    say("This checkpoint is from release 0.3.0. Its remaining steps use the model's chat template.")
    return earlier | {"rows": identity()["rows"]}


# %% [markdown]
"""
## Tune, and look again

We call `fit` for a stretch of about a minute at a time. After each stretch, and after each epoch, we save and report. To try resuming, raise
`epochs`, set the `checkpoint_dir` that this cell prints, and run the notebook again.
"""

# %% tags=["nbval-ignore-output", "train"]
after, start_step, last_step = None, restore(), rounds * steps
if start_step > last_step:
    raise nbhelpers.CheckpointError(
        f"{checkpoint} has taken {start_step} steps, and you ask for {last_step}. Raise epochs."
    )
say(f'Starting at step {start_step}. To resume this run, set checkpoint_dir="{folder}"')
if (seen := last_step * batch) < len(training):
    say(f"Only {seen:,} of the {len(training):,} pairs are used.")

stretch, step, log = math.ceil(60 / clock.seconds_per_step), start_step, []
options = {"callbacks": [keras.callbacks.TerminateOnNaN()], "shuffle": False, "verbose": 0}
while step < last_step:
    count = min(stretch, steps - step % steps)
    figures = lm.fit(batches_for(step, step + count), **options).history
    save()
    log += [{"epoch": step // steps} | {name: figures[name][0] for name in figures}] * count
    step += count
    say(f"Step {step} of {last_step}: loss {figures['loss'][0]:.3f}")
history = pd.DataFrame(log).groupby("epoch").mean().to_dict("list") if log else {}

after = examine()
assert np.isfinite(after["loss"]), "The held-out loss is not finite. Lower learning_rate."

# %% [markdown]
"""
So short a run can leave a few slips, such as a 10 that is read as 1. A score means little without something to beat. The untuned model is one rival. The other is the best
*constant* answer, which is what a model scores if it learns the format and ignores the prompt.
"""

# %% tags=["nbval-ignore-output"]
assert after, "Training did not finish. Run its cell again."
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
## Hand the model over

We save the adapters alone, as `tuned.lora.h5`. That file is small, but only a program that sets up LoRA as we did can use it. So we also **merge** the adapters into the model, as in
lesson 17: Keras adds them to their kernels when it saves. The folder `merged` is then an ordinary preset. We put the template and the
tokenizer in it too, as `chat.json`, because a chat model is of little use without them.

Every file goes first into a subfolder called `draft`, so that a run that fails replaces nothing. **The notebook's last cell puts them in place.**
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
assert after, "Training did not finish. Run its cell again."
adapters = settings.new_folder("adapters") / "tuned.lora.h5"
merged_folder = str(settings.draft / "merged")
lm.backbone.save_lora_weights(adapters)
probe, _, _ = as_arrays(list(held_out)[: len(devices)])
with jax.default_matmul_precision("highest"):  # Or a TPU would round the inputs of each product.
    tuned_logits = lm.predict_on_batch(probe).astype("float32")

if hasattr(tokenizer, "merges"):  # The template's text has its own start token, if it needs one.
    preprocessor.add_start_token = False

with keras.device("cpu:0"), jax.default_matmul_precision("highest"):
    keras.distribution.set_distribution(None)
    whole = lm
    if INT8:  # Merge into the kernels as they were before rounding.
        whole = keras_hub.models.CausalLM.from_preset(model_preset, dtype=DTYPE)
        whole.backbone.load_lora_weights(adapters)
    save_preset(whole, preprocessor, merged_folder, chat.end)
    del whole
    Path(merged_folder, "chat.json").write_text(json.dumps(about))

    merged = keras_hub.models.CausalLM.from_preset(merged_folder, dtype=DTYPE)
    merged_logits = keras.ops.convert_to_numpy(merged(probe)).astype("float32")
keras.distribution.set_distribution(distribution)  # You may want to train again.

merged_gap = np.abs(merged_logits - tuned_logits).max() / np.abs(tuned_logits).max()
# bfloat16 and int8 round the weights, and an accelerator has its own arithmetic.
tolerance = 1e-4 if (settings.device, DTYPE, INT8) == ("cpu", "float32", False) else 0.1
assert merged_gap < tolerance, f"The merged model's logits are off by {merged_gap:.1e}."
print(f"Loaded on a CPU, its logits are the tuned model's, to {merged_gap:.0e} of the largest.")

# %% [markdown]
"""
KerasHub can write some families, among them Llama, Gemma and Qwen 2.5, for Hugging Face's `transformers`. Its export knows nothing of chat, so
we add the template and the end token. Without that token, the model would not stop there either.
"""

# %% tags=["export", "nbval-ignore-output"]
exported = settings.draft / "hugging_face"


def update_json(name, **values):
    file = exported / name
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))


try:
    with keras.device("cpu:0"):
        merged.export_to_transformers(exported)
except ValueError as error:
    if "not implemented" not in str(error):
        raise
    say(f"KerasHub cannot export a {type(merged).__name__} for transformers.")
else:
    for name in ("config.json", "generation_config.json"):
        update_json(name, eos_token_id=chat.end_id)
    for_chat = {"chat_template": about["template"], "additional_special_tokens": chat.marks}
    for_chat["clean_up_tokenization_spaces"] = False  # It would drop spaces before punctuation.
    if about["tokenizer"]:
        (exported / "tokenizer.json").write_text(about["tokenizer"], encoding="utf-8")
        for_chat["tokenizer_class"] = "PreTrainedTokenizerFast"  # It uses that file as it is.
    update_json("tokenizer_config.json", eos_token=chat.end, **for_chat)
    print("hugging_face holds", *sorted(os.listdir(exported)))

# %% [markdown]
"""
### Use it, without `nbhelpers`

With `transformers`, these lines are all that you need:

```python
from transformers import pipeline

assistant = pipeline("text-generation", "outputs/21_instruction_tuning/hugging_face")
print(assistant([{"role": "user", "content": "Hi"}])[0]["generated_text"][-1]["content"])
```

With KerasHub, copy `Chat` and `answer` with their imports, load the model with `CausalLM.from_preset("outputs/21_instruction_tuning/merged")`, and
add this function. It returns each answer, and whether the model stopped by itself. If it did not, raise `length`, which must hold the question and its answer.
Each new length compiles again.
"""


# %% tags=["reply"]
def replies(model, folder, conversations, length=256):
    chat = Chat(json.loads(Path(folder, "chat.json").read_text()), model.preprocessor.tokenizer)
    prompts = [chat.ids_of(chat.text_of(turns, ask=True)) for turns in conversations]
    model.compile(sampler="greedy")
    return answer(model, chat, prompts, length)


# %% tags=["nbval-ignore-output"]
question = [{"role": "user", "content": "Score, as JSON: A lovely film. I give it 8 out of 10."}]
if pairs_file:
    question = min(held_out.values(), key=lambda turns: len(str(turns)))[:-1]
room = len(chat.ids_of(chat.text_of(question, ask=True))) + 32

with keras.device("cpu:0"):
    keras.distribution.set_distribution(None)
    [(reply, has_stopped)] = replies(merged, merged_folder, [question], room)
keras.distribution.set_distribution(distribution)
print(question[-1]["content"], reply if has_stopped else f"{reply} ...", sep="\n")

# %% [markdown]
"""
## Gemma on a free TPU

For real work you will want a larger model. These are the changes for Gemma 3. The cells above already
know its chat template. We have tried them on a tiny Gemma with random weights, and not on the real one.

| | Colab: one chip, v5e-1 | Kaggle: eight chips, v5e-8 |
| --- | --- | --- |
| `model_preset` | `"gemma3_instruct_1b"` | `"gemma3_instruct_4b_text"` |
| `DTYPE` | `"bfloat16"` | `"bfloat16"` |
| `batch_size` | 4 | 8, which is one row for each chip |
| `learning_rate` | Start from 0.0002: a longer run needs smaller steps | The same |
| The licence | Accept it once, on the model's page at kaggle.com/models/keras/gemma3 | The same |
| The token | Make an API token in your Kaggle settings, and add it to Colab's Secrets as `KAGGLE_API_TOKEN` | None. Add the model to the notebook as an input |

Gemma is **gated**: it comes under Google's own terms of use, which also bind a model that you tune from it.
Without the licence or the token, KerasHub only says that the preset has no `config.json`. A gated `hf://`
preset, such as Llama, needs its licence accepted on Hugging Face, and a token in `HF_TOKEN`.

Will they fit? [Preflight](10_preflight.ipynb) needs only the shapes, so nothing is downloaded. We ask about
rows of 512 tokens.
"""

# %% tags=["nbval-ignore-output", "gemma"]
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

- Use the model's own chat template and tokenizer. Count only the responses in the loss, with their end token.
- Keep to one shape for training and one for generating.
- Compare with the untuned model and with a constant answer, on pairs that were held out.
- A checkpoint needs only the adapters, the optimizer, and a way back to the same batches.
- Hand over a merged model, with its template and its end token.

Next: [22. A competition](22_competition.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert after, "Training did not finish. Run its cell again."
results = nbhelpers.save_results(
    settings,
    model=model_preset,
    data=source,
    preset="quick" if is_trial else "full",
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
    estimated_training_seconds=estimated_seconds,
    merged_logit_gap=merged_gap,
    int8=None,
    gemma_preflights=estimates,
)
