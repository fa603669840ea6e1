# %% [markdown]
"""
# 22. A competition

You have `train.csv`, `test.csv` and `sample_submission.csv`. How do you get from those to a good
submission, and estimate its score before you send it?

You will fine-tune a pretrained text or image model several times, each time holding out another part of
the rows, called a **fold**. You will score it on those rows, and average the models into a submission. The target can be one class, several labels or a number. This
notebook is a template to keep: for your own competition, set the parameters and run it. It assumes
[lesson 13](13_keras_on_jax.ipynb). By default it downloads 90 MB from huggingface.co, and then takes two
or three minutes on a CPU.

| Your competition | `model_preset` | `task` | `target_columns` |
| --- | --- | --- | --- |
| Texts, each of one class | The default, or another of BERT's kind | `"class"` | `"label"` |
| Yes or no, scored by AUC | The same | `"class"` | `"target"`, and `submission = "probabilities"` |
| Texts with a 0 or 1 for each label | The same | `"labels"` | `"toxic, insult, threat"` |
| Images with tags, such as `cloudy road` | `"hf://timm/resnet18.a1_in1k"`, or another image model | `"labels"` | `"tags"` |
| Images with a score, and several of each patient | The same | `"number"` | `"severity"`, and `group_column = "patient"` |

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.
"""

# %% tags=["parameters"]
from typing import Optional, Union

device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 1  # Logical CPU devices, without an accelerator; each holds the whole model
preset: str = "auto"  # quick (short texts, small images), full or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
data: Optional[str] = None  # The folder with the three files; None makes one from the IMDB reviews
model_preset: str = "hf://sentence-transformers/all-MiniLM-L6-v2"  # For texts or for images
input_column: str = "review"  # The column with the text, or with the image's file name
target_columns: Union[str, list] = "sentiment"  # What to predict; put commas between several
task: str = "class"  # class (one of several), labels (any of several) or number
group_column: Optional[str] = None  # Rows that share this, such as a patient, stay in one fold
folds: int = 3  # How many models to train
submission: str = "auto"  # labels, probabilities, or auto, which goes by the sample's values
epochs: Optional[int] = None  # For each fold; None is 2, or 3 for the full preset
batch_size: Optional[int] = None  # The global batch; None is 16, or 64 for full
learning_rate: Optional[float] = None  # The highest; None suits the kind of model
min_accuracy: Optional[float] = None  # If the score is accuracy, the run fails below this one

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "22_competition", globals(), backend="jax", extras=["keras_hub", "sklearn"]
)
for name, value, choices in (
    ("task", task, ("class", "labels", "number")),
    ("submission", submission, ("auto", "labels", "probabilities")),
):
    assert value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}."
assert folds >= 2, f"folds must be 2 or more, not {folds}."
assert isinstance(target_columns, str | list) and target_columns, "Name the target_columns."

# %% [markdown]
"""
## The three files

`train.csv` has the inputs and their answers. `test.csv` has inputs alone. `sample_submission.csv` shows
what to send back: its first column is the id of each test row, and the others are for your predictions.

With no `data`, we make such a competition from real film reviews. For the `quick` preset we take the
shortest, which lose least when they are cut to length. Point `data` at a folder like it, such as one under
`/kaggle/input`. Many image competitions have no `test.csv`, and then the sample's ids name the test images.
"""

# %%
from pathlib import Path

import numpy as np
import pandas as pd

quick = settings.preset == "quick"
if data:
    folder = Path(data).expanduser()
    source = folder.name
else:
    imdb = nbhelpers.load_data("imdb_reviews", settings.preset)
    folder, source = settings.draft / "competition", imdb.label
    names = np.array(imdb.class_names)[imdb.y_train]
    reviews = pd.DataFrame({"review": imdb.x_train, "sentiment": names})
    reviews["review"] = reviews["review"].str.replace("<br />", " ")
    shortest = reviews["review"].str.len().nsmallest(600 if quick else len(reviews)).index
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
We read every cell as text, so that the id `00042` does not become the number 42, and we index each row
by its line in the file, so that an error can say where to look. Most of the next two cells is such checks,
which are cheaper now than after an hour of training.
"""

# %% tags=["reader"]
import csv
import io

from nbhelpers import DataError


def read_table(file, columns):
    """A table of text, indexed by line, in which these columns exist."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check `data`.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{file}, line {line}, is not UTF-8. In Excel, save as 'CSV UTF-8'."
        ) from None
    separator = max(",;\t", key=text.strip().partition("\n")[0].count)
    csv.field_size_limit(2**30)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    rows, line = {}, 1
    try:
        for row in reader:
            if "".join(row).strip():
                rows[line] = [cell.strip() for cell in row]
                if len(row) != (width := len(next(iter(rows.values())))):
                    raise csv.Error(f"it has {len(row)} cells, and not {width}")
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{file}, line {line}: {error}. Check its quotes.") from None
    if len(rows) < 2:
        raise DataError(f"{file} has no rows below its header.")
    header = rows.pop(first := min(rows))
    for name in columns:
        if header.count(name) != 1:
            raise DataError(
                f"{file}, line {first}, needs one column called {name!r}, and has {header}."
            )
    table = pd.DataFrame(list(rows.values()), list(rows), header, dtype=object)
    table.attrs["file"] = file.name
    return table


def refuse(table, column, is_wrong, problem):
    """Stop at the first row for which `is_wrong` is true."""
    if len(lines := table.index[np.asarray(is_wrong)]):
        raise DataError(
            f"{table.attrs['file']}, line {lines[0]}: {column} is "
            f"{table.at[lines[0], column][:60]!r}, {problem} Rows with this problem: {len(lines)}."
        )


# %% tags=["tables"]
is_listed = isinstance(target_columns, list)
targets = [each.strip() for each in (target_columns if is_listed else target_columns.split(","))]
grouping = [group_column] if group_column else []

sample = read_table(folder / "sample_submission.csv", [])
ID, *asked = sample.columns
train = read_table(folder / "train.csv", [input_column, *targets, *grouping])
has_no_test = input_column == ID and not (folder / "test.csv").exists()
test = sample if has_no_test else read_table(folder / "test.csv", [ID, input_column])

for column in grouping + ([] if task == "labels" else targets):
    refuse(train, column, train[column] == "", "and must not be empty.")
refuse(test, ID, test[ID].duplicated(), "which an earlier row has too.")
refuse(sample, ID, ~sample[ID].isin(test[ID]), "which test.csv lacks. Were zeros lost?")
test = test.iloc[pd.Index(test[ID]).get_indexer(sample[ID])]  # In the sample's order.

print(f"{source}: {len(train):,} rows to train on, and {len(test):,} to predict")
print(train[[input_column, *targets]].head(3).to_string(max_colwidth=60))

# %% [markdown]
"""
## The target

The three tasks differ in only four things. Everything else in this notebook is the same for all.

| `task` | The model has an output for each | The loss | The outputs become | The score |
| --- | --- | --- | --- | --- |
| `class` | Class | Cross-entropy | Probabilities that sum to 1 (softmax) | Accuracy |
| `labels` | Label | Binary cross-entropy | A probability each (sigmoid) | Mean AUC |
| `number` | Column | Squared error | The number itself | RMSE |

**AUC** is the chance that a row with a label gets a higher probability than a row without it, so guessing
scores 0.5. **RMSE** is the root of the mean squared error, and lower is better. Two classes are scored by AUC
if you ask for probabilities. For another score, change `score`, `score_name` and `higher_is_better`; for a
class, `truth` has a column of 0s and 1s for each. A new output layer starts near zero, so we train on numbers that are
scaled to a mean of 0 and a spread of 1, and scale the predictions back.
"""

# %% tags=["target"]
import keras
from scipy import special
from sklearn import metrics


def numbers_in(column):
    values = pd.to_numeric(train[column], errors="coerce").astype(float)
    refuse(train, column, ~np.isfinite(values), "and not a number with a decimal point.")
    if task == "labels":
        refuse(train, column, ~values.isin([0, 1]), "and a label must be 0 or 1.")
    return values


is_yes_or_no = pd.to_numeric(train[targets[0]], errors="coerce").isin([0, 1]).all()
has_tags = task == "labels" and len(targets) == 1 and not is_yes_or_no
if task == "class":
    if len(targets) > 1 or train[targets[0]].nunique() > len(train) / 2:
        raise DataError(
            f"{targets} is not one column of classes that recur. For several columns of 0 "
            "and 1, set task to 'labels'. For an amount, set it to 'number'."
        )
    answers = pd.get_dummies(train[targets[0]])
elif has_tags:
    tags = train[targets[0]]
    refuse(train, targets[0], tags.str.contains("[,;|]"), "but only spaces may separate tags.")
    answers = tags.str.split().str.join(" ").str.get_dummies(" ")
else:
    answers = pd.DataFrame({column: numbers_in(column) for column in targets})

outputs, truth = list(answers.columns), answers.to_numpy(float)
if not len(outputs) or not truth.std(axis=0).any():
    raise DataError(f"Every row has the same {targets}, so there is nothing to learn.")
centre, spread = 0, 1
if task == "number":
    centre, spread = truth.mean(axis=0), np.maximum(truth.std(axis=0), 1e-12)
y = ((truth - centre) / spread).astype("float32")

loss, to_predictions, score_name = {
    "class": (
        keras.losses.CategoricalCrossentropy(from_logits=True),
        lambda z: special.softmax(z, 1),
        "accuracy",
    ),
    "labels": (keras.losses.BinaryCrossentropy(from_logits=True), special.expit, "mean AUC"),
    "number": (keras.losses.MeanSquaredError(), lambda z: z * spread + centre, "RMSE"),
}[task]
if task == "class" and len(outputs) == 2 and submission == "probabilities":
    score_name = "mean AUC"
higher_is_better = task != "number"
if min_accuracy is not None and score_name != "accuracy":
    raise nbhelpers.ParameterError(f"min_accuracy does not apply to a task scored by {score_name}.")


def score(truth, predicted):
    if score_name == "accuracy":
        return metrics.accuracy_score(truth.argmax(1), predicted.argmax(1))
    if score_name == "mean AUC":
        varies = truth.std(axis=0) > 0  # A label that never changes has no AUC.
        return metrics.roc_auc_score(truth[:, varies], predicted[:, varies])
    return metrics.root_mean_squared_error(truth, predicted)


print(f"{len(outputs)} output(s), with these means:", answers.mean().round(2).head(20).to_dict())

# %% [markdown]
"""
Now decide how the submission will look, so that a mismatch shows before any training. If the sample has
a column for each of the model's outputs, each gets its own. Otherwise it must have one column, for the
class's name, the tags, or the probability of one of two classes: the one that the column is named
after, or else the last in sorted order, such as 1.

A sample that is all zeros cannot say whether it wants labels or probabilities. **If your competition is
scored on probabilities, as by AUC, set `submission` to `"probabilities"`.**
"""

# %% tags=["form"]
one_each = set(asked) == set(outputs)
is_single = len(asked) == 1 and (len(targets) == 1)
if not (one_each or is_single):
    raise DataError(
        f"sample_submission.csv asks for {asked}, and the model predicts {outputs}. "
        "Check target_columns and task."
    )
shown = set(sample[asked].to_numpy().flat)
if one_each:
    has_labels = task == "labels" and shown <= {"0", "1"}
else:
    has_labels = has_tags or shown <= {*outputs, ""}
is_amount = pd.to_numeric(sample[asked[0]], errors="coerce").between(0, 1, "neither").any()
if submission == "auto" and task == "class" and not (one_each or has_labels or is_amount):
    raise DataError(
        f"The sample's values {sorted(shown)[:3]} are not spelt as the classes {outputs[:3]} "
        "are. Set submission to 'labels' or 'probabilities'."
    )
positive = asked[0] if asked[0] in outputs else outputs[-1]
wants_labels = submission == "labels" or (submission == "auto" and has_labels)
if task != "number" and not (one_each or wants_labels) and (has_tags or len(outputs) > 2):
    raise DataError(
        f"One column cannot hold {len(outputs)} probabilities, and the sample's values "
        f"{sorted(shown)[:3]} may not be classes. To write classes, set submission to 'labels'."
    )


def as_columns(predicted):
    """Predictions in the sample's columns."""
    table = pd.DataFrame(predicted, columns=outputs)
    if task == "number" or not wants_labels:
        return table[asked] if one_each else table[[positive]].set_axis(asked, axis=1)
    threshold = table.max(axis=1) if task == "class" else 0.5
    chosen = table.ge(threshold, axis=0)
    if one_each:
        return chosen[asked].astype(int)
    if has_tags:
        return pd.DataFrame({asked[0]: [" ".join(table.columns[row]) for row in chosen.values]})
    return pd.DataFrame({asked[0]: table.idxmax(axis=1)})


kind = "numbers" if task == "number" else "labels" if wants_labels else "probabilities"
of_class = f" of {positive!r}" * (kind == "probabilities" and not one_each)
print(f"The submission will hold {kind}{of_class}, in the column(s) {asked}.")

# %% [markdown]
"""
## Folds

A single validation set wastes rows, and its score is noisy. So we cut the training rows into **folds**,
and train one model for each, on all the *other* folds. Every row then gets a prediction from a model
that never saw it. Those are the **out-of-fold** predictions, and their score is your best guess at the
leaderboard's.

The folds are **stratified**: each gets its share of every class. For labels we go by a row's rarest one,
and for a number by the fifth of the sorted rows that it falls in. If several rows come from one patient or author, a model can score well
by recognising the patient, which will not help on the test set. So with a `group_column`, each **group**
stays whole in one fold.
"""

# %% tags=["folds"]
import warnings

from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

if task == "number":
    strata = (5 * answers.iloc[:, 0].rank(pct=True)).clip(upper=4).astype(int).to_numpy()
else:
    rarity = truth / np.maximum(truth.sum(axis=0), 1)
    strata = np.where(truth.any(axis=1), rarity.argmax(axis=1), -1)
groups = train[group_column].to_numpy(str) if group_column else None
if (
    min(
        np.unique(strata, return_counts=True)[1].max(),
        len(set(groups if group_column else train.index)),
    )
    < folds
):
    raise DataError(f"There are too few rows or groups for {folds} folds. Lower folds.")

splitter = StratifiedGroupKFold if group_column else StratifiedKFold
fold_of = np.zeros(len(train), int)
with warnings.catch_warnings(action="ignore"):  # A rare class cannot be in every fold.
    splits = splitter(folds, shuffle=True, random_state=seed).split(y, strata, groups)
    for fold, (_, held_out) in enumerate(splits):
        fold_of[held_out] = fold

summary = answers.iloc[:, :6].groupby(fold_of).mean().round(2).rename_axis("fold")
print(summary.assign(rows=np.bincount(fold_of, minlength=folds)[summary.index]).to_string())

# %% [markdown]
"""
## The model

KerasHub puts a new output layer on a pretrained **backbone**, the part of a model that turns an input
into features. It also brings the **preprocessor** that the backbone was trained with: a tokenizer, which
turns a text into numbered pieces called tokens, or the scaling of pixels for images. We ask for no activation, because our losses take raw outputs.
`DataParallel` comes first, as in lesson 13, so that every chip gets a copy of the model and a share of each batch.
"""

# %% tags=["download", "nbval-ignore-output"]
import jax
import keras_hub
import tensorflow as tf

nbhelpers.check_preset(model_preset)  # Offline, this stops at once.
devices = jax.devices(settings.device)[: replicas if settings.device == "cpu" else None]
batch = batch_size or (16 if quick else 64)
if batch % len(devices):
    raise nbhelpers.ParameterError(f"batch_size must be a multiple of {len(devices)}.")
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))

backbone = keras_hub.models.Backbone.from_preset(model_preset, load_weights=False)
reads_text = isinstance(backbone.input, dict) and "token_ids" in backbone.input
del backbone

keras.utils.set_random_seed(seed)
Classifier = keras_hub.models.TextClassifier if reads_text else keras_hub.models.ImageClassifier
net = Classifier.from_preset(model_preset, num_classes=len(outputs), activation=None)
preprocessor, net.preprocessor = net.preprocessor, None  # We will call it ourselves.
print(f"{type(net).__name__}, with {net.count_params():,} parameters")

# %% [markdown]
"""
## Inputs of one shape

A TPU compiles for one shape, so every text is cut or padded to one number of tokens, and every image is
resized. `SIZE` is that length or side, and the first thing to raise when you have the time.

Tokens are small, so we make them all now. Images are not, so we keep only their paths, and read each batch
from disk when it is needed. A cell can name an image by its path, by its file's name, or by that without
the extension. If the train and test folders both have that name, each table takes its own.
"""

# %% tags=["inputs"]
from collections import defaultdict

from PIL import Image


def tokens_of(table):
    texts = list(table[input_column])
    refuse(table, input_column, table[input_column] == "", "and must hold a text.")
    preprocessor.sequence_length, parts, cut = SIZE + 1, [], 0
    for start in range(0, len(texts), 256):  # A row that fills one more place is too long.
        cut += int(
            np.sum(np.asarray(preprocessor(texts[start : start + 256])["padding_mask"])[:, -1])
        )
    preprocessor.sequence_length = SIZE
    for start in range(0, len(texts), 256):
        parts.append(preprocessor(texts[start : start + 256]))
    print(f"{table.attrs['file']}: {cut:,} of {len(texts):,} texts were cut to {SIZE} tokens.")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, cut


def is_image(path):
    try:
        with Image.open(path) as image:  # This reads only the header.
            return image.format in ("JPEG", "PNG", "BMP", "GIF", "MPO")
    except OSError:
        return False


def paths_of(table, own_folder):
    by_ending = defaultdict(list)
    for file in folder.rglob("*"):
        if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".gif"):
            parts = file.relative_to(folder).parts
            for ending in ("/".join(parts[n:]) for n in range(len(parts))):
                by_ending[ending].append(file)
                by_ending[ending.removesuffix(file.suffix)].append(file)

    def candidates(name):
        files = by_ending[Path(name.replace("\\", "/")).as_posix()]
        own = [f for f in files if own_folder in str(f.parent.relative_to(folder)).lower()]
        return own if len(files) > 1 and own else files

    found = table[input_column].map(candidates)
    refuse(table, input_column, found.str.len() == 0, f"and {folder} has no such image.")
    refuse(table, input_column, found.str.len() > 1, "which several files match. Add its folder.")
    paths = [str(files[0]) for files in found]
    refuse(table, input_column, [not is_image(p) for p in paths], "which is not an image.")
    return np.array(paths), 0


def read_image(path):
    image = tf.io.decode_image(tf.io.read_file(path), channels=3, expand_animations=False)
    return tf.image.resize(image, (SIZE, SIZE), antialias=True)


if reads_text:
    SIZE = 64 if quick else 256
    (x_train, train_cut), (x_test, test_cut) = tokens_of(train), tokens_of(test)
else:
    SIZE = net.backbone.input.shape[1] or (64 if quick else 224)  # Some take one size only.
    preprocessor.image_size = SIZE, SIZE
    (x_train, train_cut), (x_test, test_cut) = paths_of(train, "train"), paths_of(test, "test")
    refuse(
        test,
        input_column,
        np.isin(x_test, x_train),
        "which is a training image. Is the test folder missing?",
    )
    print(f"Every image was found, and will be resized to {SIZE} x {SIZE}.")


def batches_of(x, rows, y=None):
    """Those rows, in that order, in whole batches."""
    chosen = keras.tree.map_structure(lambda column: column[rows], x)
    inputs = tf.data.Dataset.from_tensor_slices(chosen)
    if not reads_text:
        inputs = inputs.map(read_image, num_parallel_calls=tf.data.AUTOTUNE)
    batches = inputs.batch(batch, drop_remainder=True)
    if not reads_text:
        batches = batches.map(preprocessor)
    if y is not None:
        labels = tf.data.Dataset.from_tensor_slices(y[rows]).batch(batch, drop_remainder=True)
        batches = tf.data.Dataset.zip(batches, labels)
    return batches.prefetch(tf.data.AUTOTUNE)


def predict(x, rows):
    filled = np.resize(rows, batch * int(np.ceil(len(rows) / batch)))  # Repeat some rows,
    raw = net.predict(batches_of(x, filled), verbose=0)[: len(rows)]  # and drop them again.
    return to_predictions(raw.astype(float))


# %% [markdown]
"""
## A learning rate for a pretrained model

Adam's usual rate of 0.001 would wipe out what a pretrained Transformer knows, so it gets a tenth of that,
or less in a long run. A convolutional network with batch normalisation, such as a ResNet, is sturdier, and
learns too slowly at so small a rate. The first steps are the most dangerous for both, because the new output
layer is still random. So the rate **warms up** from zero over the first tenth of the steps, and then falls back along a cosine.

Every fold must start from the pretrained weights, or it would have seen its own held-out rows. Loading
the model again would mean compiling it again. So we keep a copy of its starting state, the optimizer's
included, and put that back.
"""

# %%
rounds = epochs or (2 if quick else 3)
steps = int(np.ceil(len(train) * (folds - 1) / folds / batch))  # The same in every fold.
has_batch_norm = any("moving_mean" in weight.name for weight in net.weights)
peak = float(learning_rate or (1e-3 if has_batch_norm else 1e-4 if quick else 3e-5))
warm = max(rounds * steps // 10, 1)
schedule = keras.optimizers.schedules.CosineDecay(
    0.0, max(rounds * steps - warm, 1), warmup_target=peak, warmup_steps=warm
)
net.compile(keras.optimizers.AdamW(schedule, weight_decay=0.01), loss, metrics=[])
net.optimizer.build(net.trainable_variables)
state = [*net.variables, *net.optimizer.variables]
if not hasattr(net, "pretrained"):  # If this cell runs again, the model is no longer new.
    net.pretrained = tuple(variable.numpy() for variable in state)


def train_fold(fold):
    for variable, value in zip(state, net.pretrained, strict=True):
        variable.assign(value)
    rows, random = np.flatnonzero(fold_of != fold), np.random.default_rng([seed, fold])
    order = np.concatenate(
        [np.resize(random.permutation(rows), steps * batch) for _ in range(rounds)]
    )
    batches = batches_of(x_train, order, y)
    options = {"callbacks": [keras.callbacks.TerminateOnNaN()], "shuffle": False, "verbose": 0}
    net.fit(batches, epochs=rounds, steps_per_epoch=steps, **options)
    held_out = np.flatnonzero(fold_of == fold)
    return predict(x_train, held_out), predict(x_test, np.arange(len(test)))


print(f"Each fold takes {rounds} x {steps} steps, at a peak rate of {peak:g}.")

# %% [markdown]
"""
## Train the folds, each of them once

A session can end in the middle of the fourth fold. All that we need from a fold is its predictions, so we
save those as soon as it ends, and skip a fold whose file exists. The files' folder is named after the data
and the settings, so a change to either starts afresh. **A change to the code does not**: then raise `VERSION`.
To carry folds from one session to the next, set `output_dir` to a folder that lasts.
"""

# %% tags=["nbval-ignore-output"]
import hashlib

VERSION = 1
recipe = [VERSION, model_preset, task, outputs, SIZE, rounds, batch, peak, seed]
digest = hashlib.sha256(repr(recipe).encode() + y.tobytes() + fold_of.tobytes())
for table, x in ((train, x_train), (test, x_test)):
    digest.update(repr(list(table[input_column])).encode())
    for path in [] if reads_text else x:
        digest.update(Path(path).read_bytes())
saved_in = settings.folder / f"folds-{digest.hexdigest()[:12]}"
saved_in.mkdir(exist_ok=True)

out_of_fold, test_predictions, trained = np.zeros_like(truth), [], []
for fold in np.unique(fold_of).tolist():
    if not (file := saved_in / f"{fold}.npz").exists():
        held_out, tested = train_fold(fold)
        if not np.isfinite(held_out).all():
            raise FloatingPointError(f"Fold {fold} predicts NaN. Lower learning_rate.")
        np.savez(saved_in / "draft.npz", held_out=held_out, tested=tested)
        (saved_in / "draft.npz").replace(file)  # So that a half-written file never counts.
        trained.append(fold)
    with np.load(file) as saved:
        out_of_fold[fold_of == fold] = saved["held_out"]
        test_predictions.append(saved["tested"])
    print(f"Fold {fold}:", "trained" if fold in trained else "finished earlier")

# %% [markdown]
"""
## The score, before you submit

A score means little without a **baseline**, so we also score the best constant: the same prediction for
every row. A model that cannot beat that has learned nothing. With a few hundred rows, a score is uncertain
by a few hundredths, even if the folds happen to agree. Try another `seed` before you believe a small gain.
"""

# %% tags=["nbval-ignore-output"]
baseline = score(truth, np.tile(truth.mean(axis=0), (len(truth), 1)))
overall = score(truth, out_of_fold)
scores = {"a constant": baseline, "all folds": overall}
for fold in np.unique(fold_of):
    rows = fold_of == fold
    is_defined = score_name != "mean AUC" or truth[rows].std(axis=0).any()
    scores[f"fold {fold}"] = score(truth[rows], out_of_fold[rows]) if is_defined else None
nbhelpers.plots.bars(scores, f"Out-of-fold {score_name}", score_name, 3, ["a constant"])

# %% tags=["needs-training"]
assert min_accuracy is None or overall >= float(min_accuracy), (
    f"The out-of-fold accuracy is {overall:.4f}, which is below min_accuracy={min_accuracy}."
)
beats = overall > baseline if higher_is_better else overall < baseline
if any([data, epochs, batch_size, learning_rate]) or "all-MiniLM-L6-v2" not in model_preset:
    print("With your own data, model or settings, we make no claim about the score.")
else:
    assert beats, f"The model scores {overall:.3f}, and a constant scores {baseline:.3f}."
print("The model beats the constant." if beats else "The model does not beat the constant.")

# %% [markdown]
"""
## The submission

Each fold's model has predicted the test rows. Their mistakes differ, so the mean of their predictions
is usually better than any one of them. Average first, and choose the class afterwards.

We save the out-of-fold predictions too. They let you try a threshold, or an average with another model, without
training again and without spending a submission.
"""

# %% tags=["nbval-ignore-output"]
averaged = np.mean(test_predictions, axis=0)
submitted = as_columns(averaged)
submitted.insert(0, ID, list(sample[ID]))
assert list(submitted) == list(sample), f"The sample's columns are not {list(submitted)}."
submitted.to_csv(settings.draft / "submission.csv", index=False)

by_row = pd.DataFrame(out_of_fold, columns=outputs)
by_row.insert(0, "fold", fold_of, allow_duplicates=True)
ids = list(train.get(ID, train.index))  # With no id, the row's line.
by_row.insert(0, ID, ids, allow_duplicates=True)
by_row.to_csv(settings.draft / "out_of_fold.csv", index=False)
print(submitted.head().to_string(index=False))
print("The notebook's last cell will put both files in", settings.folder)

# %% [markdown]
"""
On a TPU the `full` preset takes longer texts, larger images and a larger batch. From there, the usual gains
are a larger backbone, five folds, and for images, random flips and crops in `batches_of` when it has a `y`.
Before you spend a TPU's time on a change, [rehearse](20_why_is_it_wrong.ipynb) your copy:
`nbhelpers rehearse my_copy.ipynb --tpu v5e-8 --online`. There `v5e-8` is Kaggle's eight chips, and `--online`
lets it download the model. With Kaggle's internet switched off, `model_preset` can be the folder of a model that you add as an input.

## Exercise

Many competitions are scored by **F1**, which needs a yes or a no, and is high only if you find most of the
true rows and claim few false ones. For a rare label, 0.5 is seldom the best place to draw the line. Given
out-of-fold `truth` (0s and 1s) and `probabilities`, return the threshold at which
`probabilities >= threshold` has the highest F1. `sklearn.metrics.f1_score(truth, guesses)` computes it.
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

- Trust the out-of-fold score, compare it with a constant, and keep each group in one fold.
- Fine-tune with a rate that suits the backbone and warms up, and start every fold from the pretrained weights.
- Keep one shape, compile once, and save each fold's predictions as it ends.
- Average the folds' probabilities before you turn them into labels.

That is the last lesson. [From your laptop to a free TPU](../docs/free-tpu.md) takes a notebook of your own to a
real chip.
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    model=model_preset,
    data=source,
    train_examples=len(train),
    replicas=len(devices),
    epochs=rounds,
    batch_size=batch,
    learning_rate=peak,
    task=task,
    metric=score_name,
    higher_is_better=higher_is_better,
    out_of_fold_score=overall,
    baseline_score=baseline,
    folds_trained=trained,
    rows_cut=train_cut + test_cut,
)
