# %% [markdown]
"""
# 22. A competition

You have `train.csv`, `test.csv` and `sample_submission.csv`. How do you get from those to a good
submission, and estimate its score before you send it?

You will fine-tune a pretrained text or image model several times, each time holding out another part of
the rows, called a **fold**. You will score it on those rows, average the models into a submission, and keep them for a later run that only predicts. This
notebook is a template to keep: for your own competition, set the parameters and run it. It assumes
[lesson 13](13_keras_on_jax.ipynb). By default it downloads 90 MB from huggingface.co, and then takes about two
minutes on a CPU.

| Your competition | `task` | `target_columns` | Also set |
| --- | --- | --- | --- |
| Texts, each of one class | `"class"` | `"label"` | |
| Yes or no, scored by AUC | `"class"` | `"target"` | `submission = "probabilities"` |
| Two texts, and a column of 0 or 1 for each class | `"class"` | `"a_wins, b_wins, tie"` | `input_column = "text_a, text_b"` |
| Texts with any number of labels | `"labels"` | `"toxic, insult, threat"` | |
| Images with tags, such as `cloudy road` | `"labels"` | `"tags"` | `model_preset = "hf://timm/resnet18.a1_in1k"` |
| Images with a score, and several of each patient | `"number"` | `"severity"` | That model, and `group_column = "patient"` |

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional, Union

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 1  # Logical CPU devices, without an accelerator; each holds the whole model
preset: str = "auto"  # quick (a trial), full or auto (a trial only on a CPU without your data)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
data: Optional[str] = None  # The folder with the three files; None makes one from the IMDB reviews
model_preset: str = "hf://sentence-transformers/all-MiniLM-L6-v2"  # For texts or for images
input_column: Union[str, list] = "review"  # The text or image file; put commas between several
target_columns: Union[str, list] = "sentiment"  # What to predict; put commas between several
task: str = "class"  # class (one of several), labels (any of several) or number
group_column: Optional[str] = None  # Rows that share this, such as a patient, stay in one fold
folds: int = 3  # How many models to train
submission: str = "auto"  # labels, probabilities, or auto, which goes by the sample's values
positive_class: Union[str, int, None] = None  # Of two classes, the one that a submission scores
models_from: Optional[str] = None  # An earlier run's folder, to predict with and train nothing
epochs: Optional[int] = None  # For each fold; None is 3, or 2 for a trial
batch_size: Optional[int] = None  # The global batch; None is 64 for full, and otherwise 16
learning_rate: Optional[float] = None  # The highest; None suits the kind of model
min_accuracy: Optional[float] = None  # If the score is accuracy, the run fails below this one

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "22_competition", globals(), backend="jax", extras=["keras_hub", "sklearn"]
)

# %% tags=["imports"]
import csv
import glob
import hashlib
import inspect
import io
import json
import math
import re
import warnings
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import jax
import keras
import keras_hub
import numpy as np
import pandas as pd
import tensorflow as tf
from PIL import Image
from scipy import sparse, special
from sklearn import metrics
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from nbhelpers import DataError, say  # `say` is a print that also reaches `nbhelpers run`.

# %% [markdown]
"""
## The job

A model is no use without what was decided around it, such as its columns and the order of its classes. We gather those facts in `job` as we go, and
save it beside the models. A run with `models_from` loads it instead, and skips every step that trains.

Your own data gets real settings on any device. To try the notebook out first, set `preset` to `"quick"`, which makes a **trial** with short texts or small images.
"""

# %% tags=["job"]
assert task in ("class", "labels", "number"), f"task must be class, labels or number, not {task!r}."
kinds = "auto", "labels", "probabilities"
assert submission in kinds, f"submission must be one of {', '.join(kinds)}, not {submission!r}."
assert folds >= 2, f"folds must be 2 or more, not {folds}."
assert input_column and target_columns, "Name the input_column and the target_columns."

NUMBERS = {
    "quick": {"tokens": 64, "side": 64, "epochs": 2, "batch": 16, "rate": 1e-4},
    "on a CPU": {"tokens": 256, "side": 224, "epochs": 3, "batch": 16, "rate": 5e-5},
    "full": {"tokens": 256, "side": 224, "epochs": 3, "batch": 64, "rate": 3e-5},
}
scale = "on a CPU" if data and (preset, settings.device) == ("auto", "cpu") else settings.preset
is_training, numbers = not models_from, NUMBERS[scale]


def names_in(columns):
    return [
        str(each).strip() for each in (columns.split(",") if isinstance(columns, str) else columns)
    ]


if is_training:
    job = SimpleNamespace(inputs=names_in(input_column), targets=names_in(target_columns))
    job.task, job.model, job.scale = task, model_preset, scale
    job.submission, job.positive_class = submission, positive_class
else:
    models_file = Path(models_from).expanduser() / "models.json"
    if not models_file.is_file():
        raise DataError(
            f"There is no {models_file}. Set models_from to the folder of a run that finished and "
            "kept its models, such as outputs/22_competition."
        )
    job = SimpleNamespace(**json.loads(models_file.read_text()))
    saved_in = models_file.parent / job.models
    job.submission = job.submission if submission == "auto" else submission
    job.positive_class = job.positive_class if positive_class is None else positive_class
    say(f"Only predicting {job.targets} from {job.inputs}, with the models in {saved_in}.")
    origin = "only a trial" if job.scale == "quick" else "trained in full"
    say(f"They were {origin}, and their out-of-fold {job.metric} was {job.score:.3f}.")

# %% [markdown]
"""
## The three files

`train.csv` has the inputs and their answers. `test.csv` has inputs alone. `sample_submission.csv` shows
what to send back: its first column is the id of each test row, and the others are for your predictions. Many image competitions have no `test.csv`, and
then the sample's ids name the test images.

With no `data`, we make such a competition from real film reviews. For a trial we take the shortest, which lose least when they are cut to length.
"""

# %% tags=["folder"]
if data:
    folder = Path(data).expanduser()
    source = folder.name
else:
    imdb = nbhelpers.load_data("imdb_reviews", settings.preset)
    folder, source = settings.draft / "competition", imdb.label
    names = np.array(imdb.class_names)[imdb.y_train]
    reviews = pd.DataFrame({"review": imdb.x_train, "sentiment": names})
    reviews["review"] = reviews["review"].str.replace("<br />", " ")
    shortest = (
        reviews["review"].str.len().nsmallest(600 if scale == "quick" else len(reviews)).index
    )
    reviews = reviews.loc[shortest].sample(frac=1, random_state=0)
    reviews.insert(0, "id", [f"{number:05}" for number in range(len(reviews))])
    hidden = reviews[: len(reviews) // 5]
    folder.mkdir(exist_ok=True)
    reviews[len(hidden) :].to_csv(folder / "train.csv", index=False)
    hidden[["id", "review"]].to_csv(folder / "test.csv", index=False)
    example = hidden[["id"]].assign(sentiment="negative")
    example.to_csv(folder / "sample_submission.csv", index=False)

# %% [markdown]
"""
We read every cell as text, so that the id `00042` does not become the number 42. We index each row
by its line in the file, so that an error can say where to look. The folded cell holds that one call of `pd.read_csv`, and its checks.
"""


# %% tags=["reader", "hide-input"]
# Read a table as text, and refuse one whose rows do not fit its header.
def read_table(file):
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check `data`.") from None
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8. In Excel, save it as 'CSV UTF-8'.") from None
    csv.field_size_limit(2**30)
    stream = io.StringIO(text.lstrip("\n"))
    separator = max(",;\t", key=text.lstrip("\n").partition("\n")[0].count)
    as_written = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False}
    try:  # With a header, pandas would shift every column if the first row were too long.
        cells = pd.read_csv(
            stream, sep=separator, header=None, engine="python", skipinitialspace=True, **as_written
        )
    except ValueError as error:
        line = text.count("\n") - stream.read().count("\n")
        where = "" if "fields" in str(error) else f", by line {line}"
        raise DataError(
            f"Cannot read {file}: {error}{where}. Put the header first. Put quotes round a cell "
            "that holds the separator or a quote, and double any quote inside it."
        ) from None
    filled = cells.fillna("")
    heights = 1 + filled.map(lambda cell: cell.count("\n")).sum(axis=1)
    lines = 1 + len(text) - len(text.lstrip("\n")) + heights.cumsum() - heights
    is_used = filled.map(str.strip).any(axis=1)
    for line in lines[is_used & cells.isna().any(axis=1)]:
        raise DataError(f"{file}, line {line}, has fewer cells than the header.")
    swallows_rows = filled.map(lambda cell: separator == "\t" and "\t" in cell and "\n" in cell)
    for line in lines[swallows_rows.any(axis=1)]:
        raise DataError(f"{file}, line {line}, opens a quote that takes in later rows. Use commas.")
    cells = filled.map(str.strip).set_axis(lines)[is_used.to_numpy()]
    cells = cells.loc[:, cells.any()]
    if len(cells) < 2:
        raise DataError(f"{file} has no rows below its header.")
    table = cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)
    table.attrs["file"] = file.name
    return table


def having(table, columns):
    """The table with these columns, whatever their case in the file."""
    header = list(table)
    for name in columns:
        found = [n for n, each in enumerate(header) if each == name]
        found = found or [n for n, each in enumerate(header) if each.lower() == name.lower()]
        if len(found) != 1:
            raise DataError(
                f"{table.attrs['file']} needs one column called {name!r}, and has {header[:30]}."
            )
        header[found[0]] = name
    return table.set_axis(header, axis=1)


def refuse(table, column, is_wrong, problem):
    """Stop at the first row for which `is_wrong` is true."""
    if len(lines := table.index[np.asarray(is_wrong)]):
        raise DataError(
            f"{table.attrs['file']}, line {lines[0]}: {column} is "
            f"{table.at[lines[0], column][:60]!r}, {problem} Rows with this problem: {len(lines)}."
        )


def whole(cells):
    """A spreadsheet, or pandas, may have written 1 as 1.0."""
    return cells.str.replace(r"^(-?\d+)\.0*$", r"\1", regex=True)


# %% tags=["tables"]
sample = read_table(folder / "sample_submission.csv")
ID, *asked = sample.columns
has_no_test = [ID.lower()] == [*map(str.lower, job.inputs)] and not (folder / "test.csv").exists()
test = sample if has_no_test else having(read_table(folder / "test.csv"), [ID])
refuse(test, ID, test[ID].duplicated(), "which an earlier row has too.")
refuse(sample, ID, ~sample[ID].isin(test[ID]), "which test.csv lacks. Were zeros lost?")
if len(test) > len(sample):
    say(f"{len(test) - len(sample):,} test rows are not in the sample, so they are not predicted.")
in_samples_order = pd.Index(test[ID]).get_indexer(sample[ID])
test = having(test.iloc[in_samples_order], job.inputs)

if is_training:
    grouping = [group_column] if group_column else []
    train = having(read_table(folder / "train.csv"), job.inputs + job.targets + grouping)
    for column in grouping + ([] if task == "labels" else job.targets):
        refuse(train, column, train[column] == "", "and must not be empty.")
    job.rows = len(train)
    print(train[job.inputs + job.targets].head(3).to_string(max_colwidth=60))
say(f"{source}: {job.rows:,} rows to train on, and {len(test):,} to predict")

# %% [markdown]
"""
## The target

The three tasks differ in only four things. Everything else in this notebook is the same for all.

| `task` | The model has an output for each | The loss | The outputs become | The score |
| --- | --- | --- | --- | --- |
| `class` | Class | Cross-entropy | Probabilities that sum to 1 (softmax) | Accuracy |
| `labels` | Label | Binary cross-entropy | A probability each (sigmoid) | Mean AUC |
| `number` | Column | Squared error | The number itself | RMSE |

AUC measures how well the probabilities rank the rows, and RMSE is the size of a typical error.

`truth` holds the answers. A class is one whole number, because a column for each of 15,000 classes would take gigabytes. A new output layer starts near zero, so we
scale numbers to a mean of 0 and a spread of 1, and scale the predictions back.
"""


# %% tags=["target"]
def numbers_in(columns):
    for column in columns:
        values = pd.to_numeric(train[column], errors="coerce").astype(float)
        refuse(train, column, ~np.isfinite(values), "and not a number with a decimal point.")
        refuse(train, column, ~values.isin([0, 1]) & (task != "number"), "and must be 0 or 1.")
    return train[columns].apply(pd.to_numeric).to_numpy(float)


def refuse_two_spellings(names):
    """Such as good and Good. For single letters, the case may well be the point."""
    spellings = pd.Series(names.value_counts().index, dtype=str)  # The commonest is first.
    plain = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    rarer = spellings[plain.duplicated() & (plain.str.len() > 1)]
    lines = names.index[names.isin(rarer)]
    problem = "which other rows spell another way. Give each class one name of its own."
    refuse(train, names.name, train.index.isin(lines), problem)


def read_answers():
    """The names of the model's outputs, and the truth."""
    first = whole(train[job.targets[0]])
    if job.has_tags:
        refuse(train, first.name, first.str.contains("[,;|]"), "but only spaces may separate tags.")
        refuse_two_spellings(tags := first.str.split().explode())
        if tags.nunique() * len(train) > 10**8:
            raise DataError("The tags times the rows are over 100 million. Drop the rarest tags.")
        answers = first.str.split().str.join(" ").str.get_dummies(" ")
        return list(answers), answers.to_numpy(float)
    if task != "class":
        return job.targets, numbers_in(job.targets)
    if len(job.targets) > 1:
        marks = numbers_in(job.targets)
        problem = f"and exactly one of {job.targets} must be 1. Otherwise set task to 'labels'."
        refuse(train, first.name, marks.sum(axis=1) != 1, problem)
        return job.targets, marks.argmax(axis=1)
    refuse_two_spellings(first)
    truth, names = pd.factorize(first, sort=True)
    if len(names) > len(train) / 2:
        raise DataError(
            f"The classes in {first.name} seldom recur. For an amount, set task to 'number'."
        )
    return list(names), truth


if is_training:
    is_yes_or_no = whole(train[job.targets[0]]).isin(["0", "1", ""]).all()
    job.has_tags = task == "labels" and len(job.targets) == 1 and not is_yes_or_no
    job.outputs, truth = read_answers()
    if not np.any(truth.std(axis=0)):
        raise DataError(f"Every row has the same {job.targets}, so there is nothing to learn.")
    y = truth.astype("int32" if task == "class" else "float32")
    if task == "number":
        job.centre, job.spread = truth.mean(0).tolist(), truth.std(0).clip(1e-12).tolist()
        y = ((truth - job.centre) / job.spread).astype("float32")


def to_predictions(raw):
    if job.task == "number":
        return raw.astype(float) * job.spread + job.centre
    raw = raw.astype("float32")
    return special.softmax(raw, axis=1) if job.task == "class" else special.expit(raw)


print(f"The model will have {len(job.outputs):,} output(s):", *job.outputs[:20])

# %% [markdown]
"""
Now decide how the submission will look, so that a mismatch shows before any training. If the sample has
a column for each of the model's outputs, each gets its own. Otherwise it must have one column, for the
class's name, the tags, or the probability of one of two classes.

Two mistakes here can cost a competition, and neither raises an error. One is to send hard **labels** where the score needs **probabilities**. A sample of 0s and 1s cannot say
which it wants, so the folded cell then stops and asks for `submission`. The other is to send the probability of the wrong class. It must be the class that
the column is named after, as `fraud` is in `is_fraud`, or a plain yes, such as 1 or `true`. Otherwise the cell asks for `positive_class`. **Read what it prints.**
"""

# %% tags=["form", "hide-input"]
# Decide what the submission holds, and in which columns.
NO_AND_YES = ["0", "1"], ["-1", "1"], ["false", "true"], ["no", "yes"], ["negative", "positive"]
number_of = {name.lower(): n for n, name in enumerate(job.outputs)}
number_of |= {name: n for n, name in enumerate(job.outputs)}


def output_named(column):
    without_prefix = re.sub(r"^(is|has|probability|prob)[_ ]?", "", column.lower())
    spellings = column, column.lower(), without_prefix, column.removesuffix(".0")
    return next((number_of[name] for name in spellings if name in number_of), None)


def kind_of_sample():
    if any(0 < value < 1 for value in pd.to_numeric(list(shown - {*job.outputs}), "coerce")):
        return "probabilities"
    if job.task == "class" and one_each:
        return "probabilities"
    if one_each:
        is_clear = shown == {""} and len(asked) == 1
    elif job.task == "class" and len(job.outputs) == 2:
        is_clear = shown <= {*job.outputs} - {"-1", "0", "1"}
    else:
        is_clear = job.has_tags or shown <= {*job.outputs, ""}
    if not is_clear:
        raise DataError(
            f"The sample's values {sorted(shown)[:3]} do not show what is wanted. Set submission "
            f"to 'probabilities' for AUC or log loss, or to 'labels' for {job.outputs[:3]}."
        )
    return "labels"


def positive_output():
    if job.has_tags or len(job.outputs) > 2:
        raise DataError("One column cannot hold all the probabilities. Set submission to 'labels'.")
    name = asked[0] if job.positive_class is None else str(job.positive_class)
    if output_named(name) is not None:
        return output_named(name)
    if job.positive_class is None and (names := sorted(map(str.lower, job.outputs))) in NO_AND_YES:
        return number_of[names[1]]
    raise DataError(f"Is {asked[0]} about {' or '.join(job.outputs)}? Set positive_class to one.")


places = [0] if len(job.outputs) == len(asked) == 1 else [*map(output_named, asked)]
one_each = len(asked) == len(job.outputs) and set(places) == set(range(len(asked)))
one_each = one_each and not (job.has_tags and len(asked) == 1)
if not (one_each or (len(asked) == 1 and (job.task == "class" or job.has_tags))):
    raise DataError(
        f"sample_submission.csv asks for {asked[:30]}, and the model predicts {job.outputs[:30]}. "
        "Check target_columns and task."
    )
shown = set(whole(pd.Series(pd.unique(sample[asked].to_numpy().ravel()))))
kind = "numbers" if job.task == "number" else job.submission
kind = kind_of_sample() if kind == "auto" else kind
is_flag = job.task == "class" and len(job.outputs) == 2 and shown <= {"0", "1"} - {*job.outputs}
writes_names = not one_each and kind == "labels" and not is_flag
places = places if one_each or writes_names else [positive_output()]


def as_columns(predicted):
    """Predictions in the sample's columns."""
    if writes_names and job.has_tags:
        predicted = [" ".join(np.compress(row >= 0.5, job.outputs)) for row in predicted]
    elif writes_names:
        predicted = np.take(job.outputs, predicted.argmax(axis=1))
    elif kind == "labels" and job.task == "class":
        predicted = np.equal.outer(predicted.argmax(axis=1), places).astype(int)
    else:
        predicted = (predicted[:, places] >= 0.5) * 1 if kind == "labels" else predicted[:, places]
    return pd.DataFrame(predicted, columns=asked)


of_class = "" if one_each or writes_names else f" for the class {job.outputs[places[0]]!r}"
say(f"The submission will hold {kind}{of_class}, in the column(s) {asked[:30]}.")

# %% [markdown]
"""
**AUC** is the chance that a row with a label gets a higher probability than a row without it, so guessing
scores 0.5. Two classes are scored by AUC if you ask for probabilities. **RMSE** is the root of the mean squared error, and lower is better.
**Log loss** is the cross-entropy of the probabilities, by which many competitions with classes are scored. Lower is better there too.
To use it, for the task `class` with up to 1,000 classes, add `score_name = "log loss"` to the next cell, just above the line that sets `job.metric`.
Any other score belongs in that cell too.
"""

# %% tags=["score"]
score_name = {"class": "accuracy", "labels": "mean AUC", "number": "RMSE"}[job.task]
if job.task == "class" and len(job.outputs) == 2 and job.submission == "probabilities":
    score_name = "mean AUC"
job.metric = score_name = score_name if is_training else job.metric
higher_is_better = score_name not in ("RMSE", "log loss")
if min_accuracy is not None and score_name != "accuracy":
    raise nbhelpers.ParameterError(f"min_accuracy does not apply to a task scored by {score_name}.")
has_many_classes = job.task == "class" and len(job.outputs) > 1000


def to_keep(predicted):
    """Of many classes, we keep only the likeliest one's number for each training row."""
    return predicted.argmax(axis=1) if has_many_classes else predicted


def score(truth, predicted):
    if score_name == "accuracy":
        return metrics.accuracy_score(truth, predicted if has_many_classes else predicted.argmax(1))
    if score_name == "log loss":
        return metrics.log_loss(truth, predicted, labels=range(len(job.outputs)))
    if score_name == "RMSE":
        return metrics.root_mean_squared_error(truth, predicted)
    if job.task == "class":
        return metrics.roc_auc_score(truth, predicted[:, 1])
    varies = truth.std(axis=0) > 0  # A label that never changes has no AUC.
    return metrics.roc_auc_score(truth[:, varies], predicted[:, varies])


# %% [markdown]
"""
## The model

KerasHub puts a new output layer on a pretrained **backbone**, the part of a model that turns an input
into features. It also brings the **preprocessor** that the backbone was trained with: a tokenizer, which
turns a text into numbered pieces called tokens, or the scaling of pixels for images. We ask for no activation, because our losses take raw outputs.
`DataParallel` comes first, as in lesson 13, so that every chip gets a copy of the model and a share of each batch.
"""

# %% tags=["devices"]
devices = jax.devices(settings.device)[: replicas if settings.device == "cpu" else None]
usual_batch = numbers["batch"] if is_training else job.batch
job.batch = batch = batch_size or len(devices) * math.ceil(usual_batch / len(devices))
if batch % len(devices):
    raise nbhelpers.ParameterError(f"batch_size must be a multiple of {len(devices)}.")
# On one device, a distribution only costs a second compile.
distribution = keras.distribution.DataParallel(devices=devices) if len(devices) > 1 else None
keras.distribution.set_distribution(distribution)


# %% tags=["download", "nbval-ignore-output"]
def new_model():
    nbhelpers.check_preset(model_preset)  # Offline, this stops at once.
    inputs = keras_hub.models.Backbone.from_preset(model_preset, load_weights=False).input
    job.reads_text = isinstance(inputs, dict) and "token_ids" in inputs
    models = keras_hub.models
    Classifier = models.TextClassifier if job.reads_text else models.ImageClassifier
    keras.utils.set_random_seed(seed)
    return Classifier.from_preset(model_preset, num_classes=len(job.outputs), activation=None)


if is_training:
    net = new_model()
    preprocessor, net.preprocessor = net.preprocessor, None  # We will call it ourselves.
else:
    net = keras.saving.load_model(saved_in / f"{job.folds[0]}.keras")
    preprocessor = keras.saving.load_model(saved_in / "preprocessor.keras")
print(f"The model has {net.count_params():,} parameters.")

# %% [markdown]
"""
## Inputs of one shape

A TPU compiles for one shape, so every text is cut or padded to one number of tokens, and every image is
resized. That size is in `NUMBERS`, and it is the first thing to raise when you have the time. Several texts go into one row, with a separator token
between them, so that the model can compare them. They share that row's length, and the longest text is cut first.

Tokens are small, so we make them all now. Images are not, so we keep only their paths, and read each batch
from disk when it is needed. They can be JPEG, PNG, BMP or GIF files. A table can name an image by its path, by its file's name, or by that without
the extension. If the train and test folders both have that name, each table takes its own.
"""


# %% tags=["finder", "hide-input"]
# Find the image that each row names.
def is_image(path):
    try:
        with Image.open(path) as image:  # This reads only the header.
            return image.format in ("JPEG", "PNG", "BMP", "GIF", "MPO")
    except OSError:
        return False


def paths_of(table, own_folder):
    if len(job.inputs) > 1:
        raise DataError(f"{job.model} reads one image, so input_column must name one column.")
    [column], by_ending = job.inputs, defaultdict(list)
    for file in map(Path, glob.glob("**", root_dir=folder, recursive=True)):  # It follows links.
        if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".gif"):
            for ending in ("/".join(file.parts[n:]) for n in range(len(file.parts))):
                by_ending[ending].append(file)
                by_ending[ending.removesuffix(file.suffix)].append(file)

    def candidates(name):
        files = by_ending[Path(name.replace("\\", "/")).as_posix()]
        own = [file for file in files if own_folder in str(file.parent).lower()]
        return list({str((folder / file).resolve()) for file in own or files})

    found = table[column].map(candidates)
    refuse(table, column, found.map(len) == 0, f"and {folder} has no such image.")
    refuse(table, column, found.map(len) > 1, "which several files match. Add its folder.")
    paths = [files[0] for files in found]
    refuse(table, column, [not is_image(path) for path in paths], "which is not an image.")
    return np.array(paths)


# %% tags=["inputs"]
def tokens_of(table):
    def packed(rows, length):
        preprocessor.sequence_length = length
        chunks = (rows[start : start + 256] for start in range(0, len(rows), 256))
        # Without `x=`, KerasHub would take the second text for a label.
        parts = [preprocessor(x=tuple(list(each[name]) for name in job.inputs)) for each in chunks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    x = packed(table, job.size)
    lengths, cut = x["padding_mask"].sum(axis=1), 0
    if len(full := table[lengths == job.size]):  # Those that fill one more place were cut.
        cut = int(packed(full, job.size + 1)["padding_mask"][:, -1].sum())
    say(f"{table.attrs['file']}: {cut:,} of {len(table):,} rows were cut to {job.size} tokens.")
    if "segment_ids" in x:  # They say which text a token is from, and BERT knows only two.
        x["segment_ids"] = x["segment_ids"].clip(max=1)
    needed = 32 * math.ceil(lengths.max() / 32)  # If all the texts are short, pad them less.
    return {name: column[:, :needed] for name, column in x.items()}, cut


def inputs_of(table, own_folder):
    return tokens_of(table) if job.reads_text else (paths_of(table, own_folder), 0)


def read_image(path):
    image = tf.io.decode_image(tf.io.read_file(path), channels=3, expand_animations=False)
    return tf.image.resize(image, (job.size, job.size), antialias=True)


def batches_of(x, rows, y=None):
    """Those rows, in that order, in whole batches."""
    if job.reads_text:
        chosen = tf.data.Dataset.from_tensor_slices({name: x[name][rows] for name in x})
        batches = chosen.batch(batch, drop_remainder=True)
    else:
        images = tf.data.Dataset.from_tensor_slices(x[rows]).map(read_image, tf.data.AUTOTUNE)
        batches = images.batch(batch, drop_remainder=True).map(preprocessor)
    if y is not None:
        labels = tf.data.Dataset.from_tensor_slices(y[rows]).batch(batch, drop_remainder=True)
        batches = tf.data.Dataset.zip(batches, labels)
    return batches.prefetch(tf.data.AUTOTUNE)


if is_training and job.reads_text:
    job.size = min(numbers["tokens"], getattr(net.backbone, "max_sequence_length", 10**6))
elif is_training:
    job.size = net.input.shape[1] or numbers["side"]  # Some models take one size only.
    preprocessor.image_size = job.size, job.size

x_test, rows_cut = inputs_of(test, "test")
if is_training:
    x_train, cut = inputs_of(train, "train")
    rows_cut += cut
if is_training and not job.reads_text:
    problem = "which is a training image. Is the test folder missing?"
    refuse(test, job.inputs[0], np.isin(x_test, x_train), problem)
    say(f"Every image was found, and will be resized to {job.size} x {job.size}.")

# %% [markdown]
"""
## Folds

A single validation set wastes rows, and its score is noisy. So we cut the training rows into **folds**,
and train one model for each, on all the *other* folds. Every row then gets a prediction from a model
that never saw it. Those are the **out-of-fold** predictions, and their score is your best guess at the
leaderboard's.

That score is honest only if the model cannot recognise a held-out row. It can if the same text or image is in the table twice, or if several rows come from one patient or author.
So equal inputs always share a fold, even two texts in the other order. With a `group_column`, so does each **group**. An input that appears in two groups ties them together.

The folds are also **stratified**, which means that each gets its share of every class. For labels we go by a row's rarest one,
and for a number by the fifth of the sorted rows that it falls in.
"""


# %% tags=["folds"]
def strata_of(truth):
    if task == "number":
        return (5 * pd.Series(truth[:, 0]).rank(pct=True)).clip(upper=4).to_numpy(int)
    if task == "labels":
        rarity = truth / truth.sum(axis=0).clip(min=1)
        return np.where(truth.any(axis=1), rarity.argmax(axis=1), -1)
    return truth


def folds_for(same, strata):
    """`same` numbers the different inputs. Returns the fold of each row."""
    if group_column:
        group, names = pd.factorize(whole(train[group_column]), sort=True)
        nodes = len(names) + len(same)
        links = sparse.coo_array((np.ones(len(same)), (group, len(names) + same)), (nodes, nodes))
        units = sparse.csgraph.connected_components(links, directed=False)[1][group]
        commonest = pd.Series(strata).value_counts().index[:100]  # More would take too much memory.
        strata = np.where(np.isin(strata, commonest), strata, -2)
        splitter, groups = StratifiedGroupKFold, units
    else:  # Split the different inputs, by the first row of each.
        units, strata = same, strata[np.unique(same, return_index=True)[1]]
        splitter, groups = StratifiedKFold, None
    if len(set(units)) < folds:
        raise DataError(f"There are too few different rows or groups for {folds} folds.")
    if pd.Series(strata).value_counts().max() < folds:  # No class is large enough to share out.
        strata = np.zeros_like(strata)

    fold_of = np.zeros(len(strata), int)
    with warnings.catch_warnings(action="ignore"):  # A rare class cannot be in every fold.
        splits = splitter(folds, shuffle=True, random_state=seed).split(strata, strata, groups)
        for fold, (_, held_out) in enumerate(splits):
            fold_of[held_out] = fold
    return fold_of if group_column else fold_of[same]


def digest_of(file):
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


if is_training:
    if job.reads_text:
        contents = train[job.inputs].to_numpy().tolist()
    else:
        contents = [[digest_of(path)] for path in x_train]
    same, different = pd.factorize(pd.Series([repr(sorted(row)) for row in contents]))
    fold_of = folds_for(same, strata_of(truth))
    job.folds = np.unique(fold_of).tolist()
    print(f"{len(different):,} different inputs, in folds of", *np.bincount(fold_of), "rows")

# %% [markdown]
"""
## Training one fold

Adam's usual rate of 0.001 would wipe out what a pretrained Transformer knows, so it gets a tenth of that,
or less in a long run. A convolutional network with batch normalisation, such as a ResNet, is sturdier, and
learns too slowly at so small a rate. The first steps are the most dangerous for both, because the new output
layer is still random. So the rate **warms up** from zero over the first tenth of the steps, and then falls back along a cosine.

Every fold must start from the pretrained weights, or it would have seen its own held-out rows. Loading
the model again would mean compiling it again. So we keep a copy of its starting state, the optimizer's
included, and put that back.
"""

# %% tags=["training"]
LOSSES = {
    "class": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    "labels": keras.losses.BinaryCrossentropy(from_logits=True),
    "number": keras.losses.MeanSquaredError(),
}
if is_training:
    job.epochs = epochs or numbers["epochs"]
    steps = math.ceil(len(train) * (folds - 1) / folds / batch)  # In an epoch of any fold.
    has_batch_norm = any("moving_mean" in weight.name for weight in net.weights)
    job.rate = float(learning_rate or (1e-3 if has_batch_norm else numbers["rate"]))
    warm = max(job.epochs * steps // 10, 1)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(job.epochs * steps - warm, 1), warmup_target=job.rate, warmup_steps=warm
    )
    net.compile(keras.optimizers.AdamW(schedule, weight_decay=0.01), LOSSES[task], metrics=[])
    net.optimizer.build(net.trainable_variables)
    if not hasattr(net, "pretrained"):  # If this cell runs again, the model is no longer new.
        net.pretrained = tuple(variable.numpy() for variable in net.variables)
    state = [*net.variables, *net.optimizer.variables]
    at_the_start = [*net.pretrained, *(variable.numpy() for variable in net.optimizer.variables)]


def train_fold(fold, count, *callbacks):
    for variable, value in zip(state, at_the_start, strict=True):
        variable.assign(value)
    rows, random = np.flatnonzero(fold_of != fold), np.random.default_rng([seed, fold])
    passes = [np.resize(random.permutation(rows), steps * batch) for _ in range(job.epochs)]
    order = np.resize(passes, count * batch)
    callbacks = [keras.callbacks.TerminateOnNaN(), *callbacks]
    net.fit(batches_of(x_train, order, y), callbacks=callbacks, shuffle=False, verbose=0)


bare = keras.Model(net.input, net.output)  # The same layers, without the optimizer's state to save.


def predictions(x, rows):
    """For a batch at a time. The last is filled with repeats, which are dropped again."""
    filled = np.resize(rows, batch * math.ceil(len(rows) / batch))
    for number, inputs in enumerate(batches_of(x, filled).as_numpy_iterator()):
        yield to_predictions(bare.predict_on_batch(inputs)[: len(rows) - number * batch])


# %% [markdown]
"""
## Train the folds, each of them once

A session can end in the middle of a fold. So as each fold ends, we save its model and its held-out predictions, and a later run skips that fold.
That is safe only if nothing has changed. So we name the folder after a **digest**, a short code made from the data, the settings, and the text of the cells that
make the target, the model and its inputs, and that train it. If you change any of those, the run gets a new folder, and starts afresh. Delete the old ones when you have no more use for them.
To carry folds from one session to the next, set `output_dir` to a folder that lasts, such as one on Google Drive.
"""

# %% tags=["digest", "nbval-ignore-output"]
if is_training:
    one_from_each_cell = read_answers, new_model, batches_of, train_fold
    cells = ["".join(inspect.findsource(each)[0]).strip() for each in one_from_each_cell]
    code = hashlib.sha256(repr(cells).encode()).hexdigest()[:12]
    weights = [digest_of(file) for file in sorted(Path(model_preset).rglob("*")) if file.is_file()]
    recipe = [model_preset, task, job.outputs, job.size, job.epochs, batch, job.rate, seed]
    described = repr([code, weights, len(net.trainable_weights), recipe, contents])
    digest = hashlib.sha256(described.encode() + truth.tobytes() + fold_of.tobytes())
    job.models = f"folds-{digest.hexdigest()[:12]}"
    saved_in = settings.folder / job.models
    files = {fold: saved_in / f"{fold}.npz" for fold in job.folds}

# %% tags=["upgrade", "hide-input"]
# Take up folds from release 0.3.0, which kept predictions alone, if the cells are unedited.
UNEDITED = "e9ed921d5b03"
has_old_folds = any(not [*each.glob("*.keras")] for each in settings.folder.glob("folds-*"))
if is_training and has_old_folds and code == UNEDITED and len(job.inputs) == 1:
    digest = hashlib.sha256(repr([1, *recipe]).encode())
    for row in y:
        digest.update(
            np.float32(np.arange(len(job.outputs)) == row) if task == "class" else row.copy()
        )
    digest.update(fold_of.tobytes())
    for table, x in ((train, x_train), (test, x_test)):
        digest.update(repr(list(table[job.inputs[0]])).encode())
        for path in [] if job.reads_text else x:
            digest.update(Path(path).read_bytes())
    old_folder = settings.folder / f"folds-{digest.hexdigest()[:12]}"
    if old := {int(file.stem): file for file in old_folder.glob("[0-9]*.npz")}:
        files |= {fold: file for fold, file in old.items() if not files[fold].exists()}
        say(
            f"{old_folder.name} has no models. To get them for models_from, delete it and run again."
        )

# %% [markdown]
"""
Before you commit to hours of training, we time a few real steps. The estimate leaves out compiling and predicting. If it is too long, interrupt the notebook, and lower
`epochs` or the size in `NUMBERS`, or move to a TPU.
"""

# %% tags=["estimate", "nbval-ignore-output"]
to_train = [fold for fold in job.folds if is_training and not files[fold].exists()]
estimated_seconds = 0
if to_train:
    total, clock = job.epochs * steps, nbhelpers.EpochTimer(batch)
    train_fold(to_train[0], 2)  # These compile.
    train_fold(to_train[0], 4, clock)
    estimated_seconds = clock.seconds_per_step * total * len(to_train)
    what = "Only a trial" if scale == "quick" else "Training"
    say(
        f"{what}: {len(to_train)} folds of {total} batches of {batch}, at a peak rate of {job.rate:g}."
    )
    say(
        f"Estimated from a few steps on this device: about {math.ceil(estimated_seconds / 60)} min."
    )


# %% tags=["run", "nbval-ignore-output"]
def report(step, logs):
    if (step + 1) % math.ceil(60 / clock.seconds_per_step) == 0:  # About once a minute.
        say(f"Step {step + 1} of {total}: loss {logs['loss']:.3f}")


for fold in to_train:
    if files[fold].exists():  # This cell was interrupted, and is running again.
        continue
    train_fold(fold, total, keras.callbacks.LambdaCallback(on_train_batch_end=report))
    kept = []
    for predicted in predictions(x_train, np.flatnonzero(fold_of == fold)):
        if not np.isfinite(predicted).all():
            raise FloatingPointError(f"Fold {fold} predicts NaN. Lower learning_rate.")
        kept.append(to_keep(predicted))
    saved_in.mkdir(exist_ok=True)
    for saved, name in ((preprocessor, "preprocessor"), (bare, fold)):
        keras.saving.save_model(saved, saved_in / "draft.keras")
        (saved_in / "draft.keras").replace(saved_in / f"{name}.keras")
    np.savez(saved_in / "draft.npz", held_out=np.concatenate(kept))
    (saved_in / "draft.npz").replace(files[fold])  # Last, so that a half-saved fold never counts.
    say(f"Fold {fold} is trained and saved.")
print(f"{len(job.folds) - len(to_train)} of the {len(job.folds)} folds were finished earlier.")

# %% [markdown]
"""
## The score, before you submit

A score means little without a **baseline**, so we also score the best constant: the same prediction for
every row. A model that cannot beat that has learned nothing. With a few hundred rows, a score is uncertain
by a few hundredths, even if the folds happen to agree. Try another `seed` before you believe a small gain.
"""

# %% tags=["scores", "nbval-ignore-output"]
if is_training:
    by_fold = [np.load(files[fold])["held_out"] for fold in job.folds]
    by_fold = np.concatenate([to_keep(each) if each.ndim > 1 else each for each in by_fold])
    out_of_fold = by_fold[np.argsort(np.argsort(fold_of, kind="stable"))]  # In train.csv's order.
    mean = np.bincount(y, minlength=len(job.outputs)) / len(y) if task == "class" else truth.mean(0)
    constant = to_keep(mean[None]).repeat(len(truth), axis=0)
    job.baseline, job.score = score(truth, constant), score(truth, out_of_fold)

    scores = {"a constant": job.baseline, "all folds": job.score}
    for fold in job.folds:
        rows = fold_of == fold
        is_defined = score_name != "mean AUC" or truth[rows].std(axis=0).any()
        scores[f"fold {fold}"] = score(truth[rows], out_of_fold[rows]) if is_defined else None
    nbhelpers.plots.bars(scores, f"Out-of-fold {score_name}", score_name, 3, ["a constant"])

# %% tags=["needs-training"]
assert min_accuracy is None or job.score >= float(min_accuracy), (
    f"The out-of-fold accuracy is {job.score:.4f}, which is below min_accuracy={min_accuracy}."
)
beats = job.score > job.baseline if higher_is_better else job.score < job.baseline
if (
    any([data, models_from, epochs, batch_size, learning_rate])
    or "all-MiniLM-L6-v2" not in model_preset
):
    print("With your own data, model or settings, we make no claim about the score.")
else:
    assert beats, f"The model scores {job.score:.3f}, and a constant scores {job.baseline:.3f}."
print("The model beats the constant." if beats else "The model does not beat the constant.")

# %% [markdown]
"""
## The submission

Now each fold's saved model predicts the test rows. Their mistakes differ, so the mean of their predictions
is usually better than any one of them. Average first, and choose the class afterwards.

We save the out-of-fold predictions too. They let you try a threshold, or an average with another model, without
training again and without spending a submission.
"""

# %% tags=["submit", "nbval-ignore-output"]
averaged = 0
for fold in job.folds:
    if is_training and files[fold].parent != saved_in:  # An older fold, which has no model.
        averaged += np.load(files[fold])["tested"] / len(job.folds)
    else:
        bare.load_weights(saved_in / f"{fold}.keras")
        averaged += np.concatenate([*predictions(x_test, np.arange(len(test)))]) / len(job.folds)
assert np.isfinite(averaged).all(), "A test prediction is not finite. Lower learning_rate."

submitted = as_columns(averaged)
submitted.insert(0, ID, list(sample[ID]))
submitted.to_csv(settings.draft / "submission.csv", index=False)
print(submitted.head().to_string(index=False, max_cols=8))

if is_training:
    if has_many_classes:
        by_row = pd.DataFrame({"predicted": np.take(job.outputs, out_of_fold)})
    else:
        by_row = pd.DataFrame(out_of_fold, columns=job.outputs)
    by_row.insert(0, "fold", fold_of, allow_duplicates=True)
    ids = next((train[name] for name in train if name.lower() == ID.lower()), train.index)
    by_row.insert(0, ID, list(ids), allow_duplicates=True)  # With no id, the row's line.
    by_row.to_csv(settings.draft / "out_of_fold.csv", index=False)
    if all(file.parent == saved_in for file in files.values()):
        (settings.draft / "models.json").write_text(json.dumps(vars(job), indent=2))
print("The notebook's last cell will put the files in", settings.folder)

# %% [markdown]
"""
## A scoring run, with the internet off

Many competitions take a notebook in place of a file. They run it again on hidden test rows, within a time limit and with no internet. So train
first, and then submit a copy of this notebook with `models_from` set to the first run's folder. It reads only `test.csv` and the sample, and downloads no model.
It needs three things attached as inputs:

1. The competition's data, for `data`.
2. The first run's output, for `models_from`. That is the folder `22_competition`, with `models.json` and the `folds-` folder that it names.
3. The packages that the set-up cell installs, because Kaggle's image need not have the versions of KerasHub and Keras that it asks for.
   [Fine-tuning](../docs/fine-tuning.md#a-scoring-run-with-the-internet-off) shows how to collect them, and how to point the set-up cell at them.

Start from the Colab copy of this lesson, or from an [export](../docs/free-tpu.md), since those carry `nbhelpers` inside them.
`models.json` holds your parameters, but not your code, so keep any cell that you changed. Kaggle looks for `submission.csv` in the working folder, so end
with `!cp outputs/22_competition/submission.csv .` in a new last cell.

To raise your score, the usual gains are a larger backbone, five folds, and for images, random flips and crops in `batches_of` when it has a `y`.
Before you spend a TPU's time on a change, [rehearse](20_why_is_it_wrong.ipynb) your copy:
`nbhelpers rehearse my_copy.ipynb --tpu v5e-8 --online`. There `v5e-8` is Kaggle's eight chips, and `--online` lets it download the model.

## Exercise

Many competitions are scored by **F1**, which needs a yes or a no, and is high only if you find most of the
true rows and claim few false ones. For a rare label, 0.5 is seldom the best place to draw the line. Given
out-of-fold `truth` (0s and 1s) and `probabilities`, return the threshold at which
`probabilities >= threshold` has the highest F1. `sklearn.metrics.f1_score(truth, guesses)` computes it.
For several labels, your threshold would replace the 0.5 in `as_columns`.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def best_threshold(truth, probabilities):
    return None  # Your answer goes here.


nbhelpers.exercises.check(best_threshold)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def best_threshold(truth, probabilities):
    from sklearn.metrics import f1_score

    def f1_at(threshold):
        return f1_score(truth, probabilities >= threshold)

    # A hundred candidates are plenty, however many rows there are.
    return max(np.quantile(probabilities, np.linspace(0, 1, 101)), key=f1_at)


nbhelpers.exercises.check(best_threshold)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Trust the out-of-fold score, compare it with a constant, and keep equal inputs and each group in one fold.
- Fine-tune with a rate that suits the backbone and warms up, and start every fold from the pretrained weights.
- Keep one shape, compile once, and save each fold's model as it ends.
- Average the folds' probabilities before you turn them into labels.

That is the last lesson. [From your laptop to a free TPU](../docs/free-tpu.md) takes a notebook of your own to a
real chip.
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    model=job.model,
    data=source,
    preset="quick" if job.scale == "quick" else "full",
    train_examples=job.rows,
    replicas=len(devices),
    epochs=job.epochs,
    batch_size=batch,
    learning_rate=job.rate,
    task=job.task,
    metric=score_name,
    higher_is_better=higher_is_better,
    out_of_fold_score=job.score,
    baseline_score=job.baseline,
    folds_trained=to_train,
    estimated_training_seconds=estimated_seconds,
    rows_cut=rows_cut,
)
