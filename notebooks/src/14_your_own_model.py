# %% [markdown]
"""
# 14. Your own model and data

This is the notebook to keep. Set `data`, edit one cell, and it checks that your model would
work on a TPU, trains it with checkpoints, and writes a CSV of predictions and a model for the
CPU. The training is plain `fit`, as in lessons 3 and 13. Left as it is, the notebook trains on Fashion-MNIST in
about a minute on a CPU.

| Your images are | Set `data` to | Notes |
| --- | --- | --- |
| In TensorFlow Datasets | Its name, such as `"cifar10"` | |
| In folders, one for each class | The top folder | With or without `train`, `val` and `test`, above or below the classes |
| Listed in a CSV, as in a competition | The top folder | It finds the table of labels, and fills in a `sample_submission.csv` |
| In **TFRecord** files, TensorFlow's format for many examples in one file | A file, a folder or a pattern | Name the features below. Files with `val` or `test` in their path are held out |
| In NumPy arrays | An `.npz` file | `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test` |

The task here is to choose one class for each image. For text, for a number or several labels, or to
cross-validate, take [lesson 22](22_competition.ipynb), which is on JAX. For a table or for masks, a
section near the end says what to replace.

From a terminal, `nbhelpers run my_copy.ipynb -p data photos` runs your edited copy. It
works on either backend, as long as your model is written with Keras's own layers and `keras.ops`.
"""

# %% tags=["parameters"]
# Start with these
data = None  # A TFDS name, a folder, TFRecord files or an .npz; None is Fashion-MNIST
image_size = None  # The side of the square images; None follows the data, up to 96
model = None  # None for the model cell, or a keras.applications name such as "MobileNetV2"
epochs = None  # None takes the model's default, here and below
batch_size = None  # The global batch, shared among the replicas
learning_rate = None  # The optimizer's step size
checkpoint_dir = None  # A folder, on Drive or gs://, to save in and resume from; None starts anew

# Only if the data cell asks for them
splits = None  # Such as "train=2023, test=2024"; None goes by the names of folders and files
labels = None  # A CSV or TSV that labels the images; None looks for one in data
id_column = None  # In that table: the column that names the image; None finds it
label_column = None  # In that table: the column that gives the class; None finds it
image_feature = "image"  # In TFRecords: the encoded image
label_feature = "label"  # In TFRecords: the class, as a number or a name
id_feature = None  # In TFRecords: what to call each row of the CSV

# Finer points of training
steps_per_epoch = None  # Optimizer updates in an epoch
steps_per_execution = None  # Steps in one call to the device
backbone_weights = "imagenet"  # With a keras.applications model: imagenet, or a weights file
balance_classes = False  # Weigh each class's loss so that rare classes count as much
patience = None  # Stop after this many epochs without a better validation loss; None never does

# Checks and outputs
min_accuracy = None  # The run fails below this validation accuracy, such as 0.85
preflight_tpu = "v5e-8"  # The TPU that preflight checks for; None switches it off
preflight_method = "auto"  # estimate, compile or auto (the TPU compiler where it can be had)
submission = "auto"  # What submission.csv holds: labels, probabilities or auto (as the sample does)
photo = None  # An image file for the exported model to classify; None makes one from the data

# The runtime, as in every lesson
backend = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas = 8  # Logical CPU devices, used when there is no accelerator
preset = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed = 0  # The same seed repeats a CPU run
output_dir = "outputs"  # Results go in a subfolder named after the lesson

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("14_your_own_model", globals())  # Before Keras is imported.

# %%
import io
import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image

strategy = settings.connect()

# %% [markdown]
"""
## Your images

Each image is read once, turned upright, converted to RGB, stretched to a square and written to
TFRecord files, each called a **shard** of the data, which training then streams from disk. If nothing labelled is held
out, a fifth of each class will be.

**Read what this cell prints.** It says which files became which split, what the classes are, and
what was skipped. A model learns the wrong task as happily as the right one, and this is the
cheapest moment to notice. Where a folder or a table could be read in two ways, the cell stops, and
names the parameter that settles it. Often that is `splits`, which gives each split its folder, as
in `"train=2023, test=2024"`. In it, `.` is the top folder and `*` is any name.
"""

# %% tags=["images"]
dataset = nbhelpers.load_images(
    data or nbhelpers.load_data("fashion_mnist", settings.preset),
    settings.folder / "shards",
    image_size or (160 if model else None),  # Pretrained networks expect larger images.
    seed,
    image_feature,
    label_feature,
    id_feature,
    splits=splits,
    labels=labels,
    id_column=id_column,
    label_column=label_column,
    # Stopping early and turning a model down are choices, and test data must make none.
    need_validation=patience is not None or min_accuracy is not None,
)
train_set, class_names = dataset.splits["train"], dataset.class_names
plan = nbhelpers.plan_training(settings, dataset, strategy.num_replicas_in_sync, own_model=True)
print("", dataset, plan, sep="\n")
if dataset.submission:
    print(f"submission.csv will hold {dataset.submission.kind(submission)}.")

# %% [markdown]
"""
### The model: edit this cell

It takes images with pixels from 0 to 1, and returns one score for each class. The scores may be
logits, as here, or probabilities from a softmax: the notebook checks which before it compiles.

On a TPU, switch on bfloat16 by starting this cell with `keras.config.set_dtype_policy("mixed_bfloat16")`.
The last layer stays in float32, and so will the model that we export.
"""


# %% tags=["images", "model"]
def own_model(image_shape, classes):
    return keras.Sequential(
        [
            keras.Input(image_shape),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(classes, dtype="float32"),
        ]
    )


# %% [markdown]
"""
With few images, **fine-tuning** a pretrained network usually does better. Set `model` to a name
from `keras.applications`, and this one is used instead, at a lower learning rate.
"""


# %% tags=["images"]
def fine_tuned_model(image_shape, classes):
    backbone, preprocess = nbhelpers.build_backbone(model, backbone_weights, image_shape)
    for layer in backbone.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False  # Small batches would spoil its statistics.
    pixels = keras.Input(image_shape)
    features = backbone(preprocess(pixels * 255.0))
    return keras.Model(pixels, layers.Dense(classes, dtype="float32")(features))


def new_model():
    return (fine_tuned_model if model else own_model)(train_set.image_shape, len(class_names))


# %% [markdown]
"""
### The batches

Augmentation belongs in tf.data, on the host, because some of its ops do not compile for a TPU and
others are slow there. Ours shifts each image a little, which suits most data; add flips if a
mirror image keeps its class. The randomness is **stateless**, fixed by the seed and the step, so
a resumed run sees the same images.

A TPU wants every batch to have the same shape, so the last held-out batch is padded with rows
whose weight is 0.
"""


# %% tags=["images"]
def augment(step, batch):
    pixels, classes = batch
    size, key = pixels.shape[1], tf.stack([tf.constant(seed, tf.int64), step])
    reach = max(size // 16, 1)
    shifts = tf.random.stateless_uniform((2, len(classes), 1), key, -reach, reach + 1, tf.int32)
    rows, columns = tf.unstack(tf.clip_by_value(tf.range(size) + shifts, 0, size - 1))
    pixels = tf.gather(pixels, rows, axis=1, batch_dims=1)
    return tf.gather(pixels, columns, axis=2, batch_dims=1), classes


def batches_from(step):
    batches = train_set.training_batches(plan.batch_size, seed, step)
    return batches.enumerate(step).map(augment, tf.data.AUTOTUNE).prefetch(2)


train_labels = train_set.labels
held_out = {
    name: split.evaluation_batches(plan.batch_size)
    for name, split in dataset.splits.items()
    if name != "train" and split.labelled
}

pixels, classes = next(iter(batches_from(0)))
captions = [class_names[number] for number in classes[:16]]
nbhelpers.plots.images(pixels[:16], captions, "What the model will see")

# %% [markdown]
"""
## Compile

From here to the export, nothing is about images.

A loss that takes probabilities for logits still trains, badly, and reports wrong figures. So we
run two examples through an untrained copy of the model, and look at what comes out.
"""

# %%
inputs, _ = next(iter(batches_from(0)))
draft = new_model()
outputs = keras.ops.convert_to_numpy(
    draft(keras.tree.map_structure(lambda x: x[:2].numpy(), inputs))
)
has_sigmoid = getattr(draft.layers[-1], "activation", None) is keras.activations.sigmoid
if outputs.shape[-1] != len(class_names) or has_sigmoid:
    raise nbhelpers.ParameterError(f"End the model with layers.Dense({len(class_names)}).")
from_logits = not (outputs.min() >= 0 and np.allclose(outputs.sum(axis=-1), 1, atol=0.02))
print("The model returns", "logits." if from_logits else "probabilities.")
del draft

# On a CPU, XLA's convolutions are slower inside a loop of many steps.
single_steps = settings.device == "cpu" and steps_per_execution is None


def compiled_model():
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        net = new_model()
        rate = keras.optimizers.schedules.CosineDecay(plan.learning_rate, plan.steps)
        net.compile(
            keras.optimizers.Adam(rate),
            keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits),
            weighted_metrics=["accuracy"],  # Plain `metrics` would count the padding.
            steps_per_execution=1 if single_steps else plan.steps_per_execution,
        )
    return net


# %% [markdown]
"""
## Preflight

This checks the training step and its batches for a TPU, without using one. It estimates the memory
and the time, and says "likely passes" if there is room to spare. Where the real TPU compiler can be
had, as on Colab and Kaggle, it asks that for the memory instead, which takes longer. A failed check
does not stop the notebook, since a CPU or GPU may still train the model, so read the report before
you switch runtimes.

Look at how many times its data each tensor takes. A TPU stores a tensor in tiles of 8 x 128 numbers, and the default
batch gives each of eight chips only 8 small images, which fill little of a tile
([lesson 10](10_preflight.ipynb)). That is harmless while memory is plentiful, and shrinks as you
raise `batch_size` for the TPU.

The report names the backend that it judged, which is the one in use. JAX compiles some ops that
TensorFlow cannot, so check with the `backend` that you will use on the TPU.
"""

# %% tags=["nbval-ignore-output"]
report = None
if preflight_tpu:
    report = nbhelpers.preflight(
        compiled_model(),
        preflight_tpu,
        data=batches_from(0),
        validation_data=held_out.get("validation"),
        examples=plan.steps * plan.batch_size,
        method=preflight_method,
    )
report

# %% [markdown]
"""
## Train

This cell holds the choices that `fit` offers. Add any Keras callback of your own to the list.
"""

# %% tags=["callbacks"]
callbacks = [keras.callbacks.TerminateOnNaN()]
if patience:
    callbacks.append(keras.callbacks.EarlyStopping(patience=patience, restore_best_weights=True))

class_weight = None
if balance_classes:
    counts = np.bincount(np.ravel(train_labels), minlength=len(class_names)).clip(min=1)
    class_weight = dict(enumerate(counts.mean() / counts))

verbose = 2  # A line for each epoch; 1 draws a progress bar.

# %% [markdown]
"""
`Checkpoints`, from [lesson 11](11_checkpoints.ipynb), is one more callback, and saves after each
epoch. If the run is cut off, set `checkpoint_dir` to the folder printed here and run all again. In
Colab, start with a folder on Drive.

Three things make the resumed run equal to an unbroken one. The batches begin at the restored step,
`initial_epoch` tells `fit` how far it had come, and the checkpoint remembers how much patience the
callbacks had left. It refuses to resume if the seed, the batch or the data has changed.
"""

# %% tags=["nbval-ignore-output"]
net = compiled_model()
folder = checkpoint_dir or settings.new_folder("checkpoints")
checkpoints = nbhelpers.Checkpoints(
    folder,
    net,
    callbacks=callbacks,
    seed=seed,
    batch_size=plan.batch_size,
    learning_rate=plan.learning_rate,
    balance_classes=balance_classes,
    data=dataset.fingerprint,
)
start = checkpoints.restore()
epochs_done = start // plan.steps_per_epoch
print(f"Starting at step {start}, with checkpoints in {folder}")

watched = "validation" if "validation" in held_out else "test"
if watched == "test":
    print("There is no validation split, so val_ figures are the test split's. Only watch them.")

timer = nbhelpers.EpochTimer(plan.batch_size)
net.fit(
    batches_from(start),
    initial_epoch=epochs_done,
    epochs=epochs_done if checkpoints.stopped_early else plan.epochs,
    steps_per_epoch=plan.steps_per_epoch,
    validation_data=held_out[watched],
    class_weight=class_weight,
    callbacks=[*callbacks, timer, checkpoints],  # Last, so that it sees what the others decided.
    shuffle=False,  # The batches are shuffled already.
    verbose=verbose,
)

history = checkpoints.history  # Unlike fit's, it includes the epochs before a restart.
if history:
    curves = {"training (running mean)": history["loss"], watched: history["val_loss"]}
    curves = {name: dict(zip(history["epoch"], y, strict=True)) for name, y in curves.items()}
    nbhelpers.plots.lines(curves, "Loss during training", "epoch", "cross-entropy")

# %% [markdown]
"""
## Evaluate and export

Every labelled split that was held out gets a score. Set it beside that of always guessing the
commonest class, which is what a model that learnt nothing achieves.
"""

# %% tags=["nbval-ignore-output"]
scores = {}
for name, batches in held_out.items():
    examples = batches.unbatch().filter(lambda x, y, weight: tf.reduce_max(weight) > 0)
    truth = np.array([y for _, y, _ in examples.as_numpy_iterator()])
    predicted = nbhelpers.predict(net, examples, plan.batch_size)
    scores[name] = nbhelpers.score(predicted, truth, from_logits=from_logits)
    commonest = np.bincount(truth.ravel()).max() / truth.size
    print(f"{name}: {scores[name]}; always guessing one class gives {commonest:.4f}")
scored = "test" if "test" in scores else "validation"

assert np.isfinite(scores[scored].loss), "The loss is not finite. Lower learning_rate."
if min_accuracy is not None:
    reached = scores["validation"].accuracy
    assert reached >= float(min_accuracy), (
        f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
    )

# %% [markdown]
"""
We export a copy of the model that is outside the strategy, as in [lesson 6](06_cpu_inference.ipynb), so
that it loads anywhere. So that a run that fails replaces nothing, every file goes first into a subfolder called `draft`.
**The notebook's last cell puts them in place**, and writes the figures to `results.json`, where `nbhelpers compare` finds them.
"""

# %%
export = settings.draft / "export"
export.mkdir(exist_ok=True)
keras.distribution.set_distribution(None)
keras.config.set_dtype_policy("float32")  # Whatever it trained in, a CPU is quicker in this.
with keras.device("cpu"):
    cpu_net = new_model()
    cpu_net.set_weights(net.get_weights())
    cpu_net.save(export / "model.keras")
    cpu_net.export(str(export / "saved_model"), verbose=False, **settings.cpu_export_options)
print("Exported model.keras and saved_model.")

# %% [markdown]
"""
## Text, tables or masks

<details><summary>What to replace</summary>

Delete the sections "Your images" and "Predictions for images". In place of the first, paste one of
these three cells, and after it the fourth. Each of the three reads the file that `data` names, and
defines the inputs `x`, the class numbers `y`, `class_names` and `new_model`.

**Text**, from a CSV with the columns `text` and `label`. A TPU has no strings, so words become
numbers on the host, and every text gets the same length. New text will need the same vocabulary, so it is saved.

```python
import pandas as pd

table = pd.read_csv(data, dtype=str)
texts = table["text"].fillna("").tolist()
y, class_names = pd.factorize(table["label"], sort=True)
vectorizer = layers.TextVectorization(max_tokens=10_000, output_sequence_length=200)
vectorizer.adapt(texts)
x = np.asarray(vectorizer(texts), "int32")
(settings.draft / "vocabulary.json").write_text(json.dumps(vectorizer.get_vocabulary()))


def new_model():
    tokens = keras.Input((200,), dtype="int32")
    meaning = layers.GlobalAveragePooling1D()(layers.Embedding(10_000, 32)(tokens))
    return keras.Model(tokens, layers.Dense(len(class_names))(meaning))
```

**A table**, from a CSV with a column `label`, and numbers without gaps in the others.

```python
import pandas as pd

table = pd.read_csv(data)
y, class_names = pd.factorize(table.pop("label"), sort=True)
x = table.to_numpy("float32")


def new_model():
    standardise = layers.Normalization(mean=x.mean(axis=0), variance=x.var(axis=0))
    hidden = layers.Dense(64, activation="relu")
    return keras.Sequential([keras.Input(x.shape[1:]), standardise, hidden, layers.Dense(len(class_names))])
```

**Masks**, from an `.npz` with uint8 `images` shaped (n, height, width, channels), and `masks`
shaped (n, height, width) that give each pixel's class. Leave `balance_classes` off.

```python
arrays = np.load(data)
class_names = np.unique(arrays["masks"])
x, y = arrays["images"], np.searchsorted(class_names, arrays["masks"]).astype("int32")


def new_model():
    hidden = [layers.Conv2D(16, 3, padding="same", activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input(x.shape[1:]), *hidden, layers.Conv2D(len(class_names), 1)])
```

**Then, for all three**, hold out a fifth and make the batches.

```python
import hashlib
from functools import partial
from types import SimpleNamespace

if (y < 0).any() or np.isnan(x).any():
    raise nbhelpers.DataError("Some labels or numbers are missing. Fill them in, or drop the rows.")
held, kept = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) // 5])
fingerprint = hashlib.sha256(x.tobytes() + y.tobytes()).hexdigest()
dataset = SimpleNamespace(label=data, train_examples=len(kept), fingerprint=fingerprint, skipped={})
plan = nbhelpers.plan_training(settings, dataset, strategy.num_replicas_in_sync, own_model=True)

class_names, train_labels = [str(name) for name in class_names], y[kept]
batches_from = partial(nbhelpers.training_batches, x[kept], y[kept], plan.batch_size, seed)
held_out = {"validation": nbhelpers.evaluation_batches(x[held], y[held], plan.batch_size)}
print(f"{len(kept):,} training examples, of the classes {class_names}", plan, sep="\n")
```

</details>
"""

# %% [markdown]
"""
## Predictions for images

`predictions.csv` is for you to read. It has a row for each test image, or else each validation
image. A competition also gets `submission.csv`, with exactly the columns, rows and ids of its
sample.
"""


# %% tags=["images", "nbval-ignore-output"]
def probabilities_for(split):
    outputs = nbhelpers.predict(net, split.examples(), plan.batch_size, scale_pixels=True)
    return np.asarray(keras.ops.softmax(outputs)) if from_logits else outputs


last = "test" if "test" in dataset.splits else "validation"
probabilities = {name: probabilities_for(dataset.splits[name]) for name in {last, scored}}
dataset.write_predictions(settings.draft / "predictions.csv", last, probabilities[last])
print(f"predictions.csv has {len(probabilities[last]):,} rows, for the {last} images.")
if dataset.submission:
    dataset.submission.write(settings.draft / "submission.csv", probabilities["test"], submission)
    print("Wrote submission.csv.")

guesses = probabilities[scored].argmax(axis=1)
nbhelpers.plots.confusion_matrix(dataset.splits[scored].labels, guesses, class_names)

# %% [markdown]
"""
### A new photo, without `nbhelpers`

A model is only right on inputs that were prepared as its training images were, so the steps are
saved beside it, in `model.json`. The easiest one to forget is the first. A phone stores its
pictures sideways, with a note of which way is up, and most libraries ignore the note.

Unless you set `photo`, we make such a file from a held-out image.
"""

# %% tags=["images"]
about = {
    "class_names": class_names,
    "image_shape": train_set.image_shape,
    "pixels": "RGB, 0 to 1",
    "outputs": "logits" if from_logits else "probabilities",
    "grey_bits": dataset.grey_bits,
    "preprocessing": [
        "Turn upright by the EXIF orientation",
        "Of 16-bit grey, which fills grey_bits bits, keep the upper 8",
        "Lay on white if transparent, and convert to RGB",
        "Stretch to image_shape: box filter if no side grows, else bilinear",
        "Divide by 255",
    ],
}
(export / "model.json").write_text(json.dumps(about, indent=2))

photo_file = photo or io.BytesIO()
if not photo:
    pixels, number = next(dataset.splits[scored].examples().as_numpy_iterator())
    note = Image.Exif()
    note[0x0112] = 6  # Orientation: turn a quarter clockwise to view.
    sideways = Image.fromarray(pixels).resize((600, 600), Image.Resampling.NEAREST).rotate(90)
    sideways.save(photo_file, "JPEG", exif=note)
    print("A sideways JPEG of the class", class_names[number])

# %% [markdown]
"""
This cell is all that your application needs. Copy it, and give `classify` the export's folder
and an image file.
"""

# %% tags=["images", "recipe", "nbval-ignore-output"]
import json
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageOps


def prepare(file, about):
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white.
        upper_bits = np.asarray(image) >> (about["grey_bits"] - 8)
        image = Image.fromarray(upper_bits.clip(0, 255).astype("uint8"))
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    side = about["image_shape"][0]
    method = Image.Resampling.BOX if min(image.size) >= side else Image.Resampling.BILINEAR
    return np.asarray(image.resize((side, side), method), "float32") / 255


def classify(export_folder, file):
    about = json.loads(Path(export_folder, "model.json").read_text())
    classifier = keras.saving.load_model(Path(export_folder, "model.keras"))
    scores = classifier(prepare(file, about)[None])[0]
    chances = np.asarray(keras.ops.softmax(scores) if about["outputs"] == "logits" else scores)
    return about["class_names"][chances.argmax()], round(float(chances.max()), 3)


classify(export, photo_file)

# %% [markdown]
"""
## Exercise

`photos` is a tf.data.Dataset of `(image, label)` pairs, and the images come in all sizes. A model
with `Input((None, None, 3))` takes these batches on a GPU, but a TPU would compile again for every
new shape. Change the batches until preflight has nothing to say, with images of `side` x `side`. The
check shows you its first complaint.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def one_shape(photos, side, size):
    return photos.padded_batch(size)


nbhelpers.exercises.check(one_shape)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def one_shape(photos, side, size):
    squares = photos.map(lambda image, label: (tf.image.resize(image, [side, side]), label))
    return squares.batch(size, drop_remainder=True)  # A short last batch is a new shape too.


nbhelpers.exercises.check(one_shape)
```

</details>
"""

# %% [markdown]
"""
## Takeaways

- Read what the data cell understood before you trust any score.
- Get it right on the CPU with a few steps, pass preflight, and only then change the runtime.
- On the TPU, set `batch_size` to 128 for each replica, or as near as a small data set allows, and raise the
  learning rate with it ([lesson 9](09_imdb_lstm.ipynb)). To try several values, run
  `nbhelpers sweep my_copy.ipynb -p learning_rate 0.001 0.003 -p batch_size 512 1024 --out sweep`.
- `fit` needs `steps_per_execution` to divide the epoch, so the plan lowers it until it does. If the
  plan shows only a few steps an execution, set `steps_per_epoch` to a round number.
- If steps are far slower than preflight's estimate, look at the input first ([lesson
  7](07_input_pipeline.ipynb)).

When the notebook is right on your laptop, [send it to a free TPU](../docs/free-tpu.md).

Next: [15. A custom loop on JAX](15_jax_custom_loop.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
figures = {"step_seconds": timer.seconds_per_step}
estimate = report
if settings.device == "tpu":  # The chips that ran it need not be those of preflight_tpu.
    tpu = settings.tpu_slice(plan.replicas)
    estimate = nbhelpers.preflight(net, tpu, data=batches_from(0), method="estimate")
if estimate:
    figures |= {
        "estimated_step_seconds": estimate.estimated_step_seconds,
        "estimated_for": estimate.tpu,
    }
if "validation" in scores:
    figures["validation_loss"], figures["validation_accuracy"], _ = scores["validation"]
else:  # So that nothing ranks runs by the test split without saying so.
    history = {name.replace("val_", "test_"): values for name, values in history.items()}

results = nbhelpers.save_results(
    settings,
    plan,
    dataset,
    scores[scored],
    **figures,
    history=history,
    steps=net.optimizer.iterations.numpy(),
    start_step=start,
    steps_per_execution=net.steps_per_execution,
    examples_per_second=timer.examples_per_second,
    scored_split=scored,
    class_names=class_names,
    skipped=dataset.skipped,
    preflight=report.to_dict() if report else None,
)
