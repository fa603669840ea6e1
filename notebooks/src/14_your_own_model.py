# %% [markdown]
"""
# 14. Your own model and data

This is the notebook to keep. Set `data`, and edit the model's cell. The notebook checks the model for a TPU, trains it with
`fit` and checkpoints, and writes its predictions and a model for a CPU. Left as it is, it trains on Fashion-MNIST, which takes about a minute with a CPU's sample.
Its authors have never run it on a TPU.

| Your images are | Set `data` to | Notes |
| --- | --- | --- |
| In TensorFlow Datasets | Its name, such as `"cifar10"` | |
| In folders, one for each class | The top folder | Also as `train/cat`, `val/cat` and `test/cat` |
| Listed in a CSV, as in a competition | The top folder | It reads `train.csv`, and fills in a `sample_submission.csv` |
| In **TFRecord** files, TensorFlow's format for many examples in one file | A file, a folder or a pattern | Name the features below. Files with `val` or `test` in their path are held out |
| In NumPy arrays | An `.npz` file | `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test` |

The task is to choose one class for each image. For text, for a number or several labels, or to cross-validate, take
[lesson 22](22_competition.ipynb). For a table or for masks, adapt the program of [lesson 3](03_keras_fit.ipynb) or [lesson 13](13_keras_on_jax.ipynb).
From a terminal, `nbhelpers run my_copy.ipynb -p data photos` runs your edited copy.
"""

# %% tags=["parameters"]
from typing import Optional, Union

# Start with these
data: Optional[str] = None  # A TFDS name, a folder, TFRecords or an .npz. None is Fashion-MNIST
group_column: Optional[str] = None  # What to hold out whole, such as patient. See below
image_size: Optional[int] = None  # The images' side. None is theirs, up to 96, or 160 with model
model: Optional[str] = None  # None is the model on this page. Or name one such as MobileNetV2
epochs: Optional[int] = None  # None is 5, or up to 30 for a small data set
batch_size: Optional[int] = None  # The global batch. None is 64, or less for a tiny data set
learning_rate: Optional[float] = None  # Adam's rate at the start. None is 0.003, or 1e-4 with model
checkpoint_dir: Optional[str] = None  # A folder or gs:// path to resume from. None starts anew

# Only if the data cell asks for them
splits: Union[str, dict, None] = None  # Which folder is which. None goes by their names
labels: Optional[str] = None  # A CSV or TSV that labels the images. None looks for one in data
id_column: Optional[str] = None  # In that table: the column that names the image
label_column: Optional[str] = None  # In that table: the column that gives the class
image_feature: str = "image"  # In TFRecords: the encoded image
label_feature: str = "label"  # In TFRecords: the class, as a number or a name
id_feature: Optional[str] = None  # In TFRecords: what to call each row of the CSV

# Finer points of training
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
steps_per_execution: Optional[int] = None  # The most steps in a call. None is 50, or 1 on a CPU
backbone_weights: str = "imagenet"  # With model: imagenet, or a weights file
balance_classes: bool = False  # Weigh each class's loss so that rare classes count as much
patience: Optional[int] = None  # Stop after this many epochs without a better validation loss

# Checks and outputs
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.85
preflight_tpu: Optional[str] = "v5e-8"  # The TPU that preflight checks for. None switches it off
preflight_method: str = "auto"  # estimate, compile or auto (the TPU compiler where it can be had)
submission: str = "auto"  # What submission.csv holds: labels, probabilities or auto (as its sample)
photo: Optional[str] = None  # An image file for the exported model to classify. None makes one

# The runtime, as in every lesson
backend: str = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a trial), full or auto (full on an accelerator, or with your data)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("14_your_own_model", globals(), extras=["sklearn"])

# %% tags=["imports"]
import io
import json
import math
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image

from nbhelpers import say  # A print that also reaches `nbhelpers run`.

assert not model or hasattr(keras.applications, model), f"keras.applications has no model {model}."
assert patience is None or patience > 0, f"patience must be 1 or more, not {patience}."
assert not photo or os.path.isfile(os.path.expanduser(photo)), f"The photo {photo} is not a file."
methods, answers = ("auto", "estimate", "compile"), ("auto", "labels", "probabilities")
assert preflight_method in methods, f"preflight_method must be one of {methods}."
assert submission in answers, f"submission must be one of {answers}."

strategy = settings.connect()

# %% [markdown]
"""
Colab's disk is lost with its runtime, which is just when you need a checkpoint. So on Colab, this cell asks to mount your
Google Drive, and checkpoints go there. `data` can then be a folder under `/content/drive/MyDrive` too.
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


# %% [markdown]
"""
## Your images

Each image is read once, turned upright, converted to RGB and stretched to a square. The squares go into TFRecord files, called
**shards**, so that training can stream more images than fit in memory.

If your data holds out nothing labelled, a fifth of it becomes validation data. The same happens if you set `patience` or
`min_accuracy` and have only a test split, because test data must make no choices. If several images show one patient or scene,
set `group_column` to the table's column that says whose they are. If they lie in folders such as `cat/patient-7/`, set it to `"folder"`. Each patient is then held out whole, so that
the model is validated on patients that it has never seen. The text `"none"` says that your images are unrelated.

**Read what this cell prints**, because a model learns the wrong task as happily as the right one. If your files could be read in
two ways, the cell stops, and names the parameter that settles it. [Your own data](../docs/own-data.md) has examples.
"""

# %% tags=["data"]
history = scores = None  # They would describe the earlier data.
dataset = nbhelpers.load_images(
    data or nbhelpers.load_data("fashion_mnist", settings.preset),
    settings.folder / "shards",
    160 if model and image_size is None else image_size,  # A pretrained network wants more detail.
    seed,
    image_feature,
    label_feature,
    id_feature or None,
    splits=splits or None,
    labels=labels or None,
    id_column=id_column or None,
    label_column=label_column or None,
    group_column=group_column or None,
    need_validation=patience is not None or min_accuracy is not None,
)
train_set, class_names = dataset.splits["train"], dataset.class_names
held_out = {
    name: each for name, each in dataset.splits.items() if name != "train" and each.labelled
}
say(f"Each image has the shape {train_set.image_shape}. To change that, set image_size.")
if dataset.submission:
    say(f"submission.csv will hold {dataset.submission.kind(submission)}.")

# %% [markdown]
"""
## The model: edit this cell

It takes pixels from 0 to 1, and returns one score for each class. The scores may be logits, as here, or a softmax. Keras's own layers and
`keras.ops` work on either backend. On a TPU, switch on bfloat16 by starting the cell with `keras.config.set_dtype_policy("mixed_bfloat16")`.

With few images, **fine-tuning** a pretrained network usually does better. Set `model` to a name from `keras.applications`, and
the second function is used instead.
"""


# %% tags=["model"]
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


history = scores = None  # They would describe the earlier model.

# %% [markdown]
"""
## The batches

A resumed run should see the very images that an unbroken run would see. So the order of each pass over the data depends only on
the seed and the pass's number. The augmentation is **stateless**, which means that the seed and the step fix its randomness.

Augmentation belongs in tf.data, on the host, because some of its ops do not compile for a TPU. Ours shifts each image a little.
Add flips if a mirror image keeps its class.

A TPU wants every batch to have one shape. So the training batches never end, and held-out images are padded as in
[lesson 3](03_keras_fit.ipynb). The padding's rows have a weight of 0, and the real rows have more weight to make up for them.
"""


# %% tags=["batches"]
def shuffled_pass(number):
    order = {"seed": number + 1, "reshuffle_each_iteration": False}
    buffer = min(10_000, 64 * 2**20 // math.prod(train_set.image_shape))  # At most 64 MB.
    files = tf.data.Dataset.from_tensor_slices(list(train_set.files))
    records = files.shuffle(len(files), **order).interleave(tf.data.TFRecordDataset, cycle_length=4)
    return records.shuffle(buffer, **order)


def scale(images, classes):
    return tf.cast(images, tf.float32) * (1 / 255), tf.cast(classes, tf.int32)


def for_training(step, records):
    raw, whole = tf.io.FixedLenFeature([], tf.string), tf.io.FixedLenFeature([], tf.int64)
    batch = tf.io.parse_example(records, {"image": raw, "label": whole})
    images = tf.io.decode_raw(batch["image"], tf.uint8)
    images = tf.reshape(images, (len(records), *train_set.image_shape))

    side, key = images.shape[1], tf.stack([tf.constant(seed, tf.int64), step])
    reach = max(side // 16, 1)  # The largest shift, in pixels. The edge fills the gap.
    shifts = tf.random.stateless_uniform((2, len(records), 1), key, -reach, reach + 1, tf.int32)
    rows, columns = tf.unstack(tf.clip_by_value(tf.range(side) + shifts, 0, side - 1))
    images = tf.gather(images, rows, axis=1, batch_dims=1)
    return scale(tf.gather(images, columns, axis=2, batch_dims=1), batch["label"])


def batches_for(first_step, steps, size):
    tf.random.set_seed(seed)  # Each shuffle mixes this with its own seed.
    first_pass, into_pass = divmod(first_step * size, dataset.train_examples)
    last_pass = (first_step + steps) * size // dataset.train_examples
    passes = [shuffled_pass(number) for number in range(first_pass, last_pass + 1)]
    records = tf.data.Dataset.from_tensor_slices(passes).flat_map(lambda each: each).repeat()
    batches = records.skip(into_pass).batch(size, drop_remainder=True).enumerate(first_step)
    return batches.map(for_training, tf.data.AUTOTUNE).repeat().prefetch(2)


def padded_batches(split, size, in_a_call=1):
    real = len(split.labels)
    steps = math.ceil(real / (size * in_a_call)) * in_a_call  # Keras runs only whole calls.
    rows = steps * size

    def add_weights(row_numbers, batch):
        return *scale(*batch), tf.where(row_numbers < real, rows / real, 0.0)

    numbered = split.examples().repeat().take(rows).enumerate()
    return numbered.batch(size, drop_remainder=True).map(add_weights).repeat().prefetch(2), steps


images, classes = next(iter(batches_for(0, 1, 16)))
nbhelpers.plots.images(images, [class_names[n] for n in classes], "What the model will see")

# %% [markdown]
"""
## The numbers

`choose_numbers` fills in what you left at `None`. Your own data is trained in full on any device. To try the notebook out first, set
`preset` to `"quick"`, which makes a **trial** of a dozen steps. A run that names its `checkpoint_dir` is never a trial.

Two mistakes would train without any error. A loss may take probabilities for logits, or a label may lie beyond the model's
outputs, which JAX scores as no loss. So before we compile, we run two images through an untrained model and look at its outputs.
"""


# %% tags=["numbers"]
def choose_numbers():
    count, examples = strategy.num_replicas_in_sync, dataset.train_examples
    size = batch_size or max(min(64, examples) // count, 1) * count
    assert size % count == 0, f"batch_size={size} does not divide over {count} replicas."
    assert size <= examples, f"batch_size={size} is more than the {examples} training examples."
    steps = examples // size
    rounds = min(max(500 // steps, 5), 30)  # A small data set needs more passes to get 500 updates.
    is_trial = bool(data) and preset == "quick" and not checkpoint_dir
    if is_trial:
        steps, rounds = min(steps, 6), 2
    steps = steps_per_epoch or steps
    # On a CPU, convolutions are slower inside a loop of many steps.
    most_in_a_call = steps_per_execution or (1 if settings.device == "cpu" else 50)
    return SimpleNamespace(
        model=model or "own_model",
        learning_rate=float(learning_rate or (1e-4 if model else 3e-3)),
        batch_size=size,
        epochs=epochs or rounds,
        steps_per_epoch=steps,
        steps_per_execution=max(n for n in range(1, most_in_a_call + 1) if steps % n == 0),
        trial=is_trial,
    )


def returns_logits(untrained):
    inputs, _ = next(batches_for(0, 1, 2).as_numpy_iterator())
    outputs, classes = keras.ops.convert_to_numpy(untrained(inputs)), len(class_names)
    has_sigmoid = getattr(untrained.layers[-1], "activation", None) is keras.activations.sigmoid
    assert outputs.shape[-1] == classes and not has_sigmoid, f"End the model with Dense({classes})."
    return not (outputs.min() >= 0 and np.allclose(outputs.sum(axis=-1), 1, atol=0.02))


def compiled_model(numbers):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=returns_logits(new_model()))
    total_steps = numbers.epochs * numbers.steps_per_epoch
    rate = keras.optimizers.schedules.CosineDecay(numbers.learning_rate, total_steps)
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        net = new_model()
        net.compile(
            keras.optimizers.Adam(rate),
            loss,
            weighted_metrics=["accuracy"],  # Plain `metrics` would count the padding.
            steps_per_execution=numbers.steps_per_execution,
        )
    return net


# %% [markdown]
"""
## Check before you train

**Preflight**, from [lesson 10](10_preflight.ipynb), checks the training step and its batches for a TPU, without using one. It
estimates the memory and the time, and says "likely passes" if there is room to spare. On Colab and Kaggle it also installs the real TPU compiler,
and asks that. To skip the compiler, set `preflight_method` to `"estimate"`. It judges the backend that is in use, so
check with the one that you will use on the TPU. `preflight_tpu` names Kaggle's eight chips, so for Colab's one, set it to `"v5e-1"`. A failed check does not stop the notebook, since a CPU or GPU may still train the model.
"""

# %% tags=["nbval-ignore-output"]
asked, report = choose_numbers(), None
if preflight_tpu:
    split = held_out.get("validation")
    report = nbhelpers.preflight(
        compiled_model(asked),
        preflight_tpu,
        data=batches_for(0, asked.steps_per_epoch, asked.batch_size),
        validation_data=padded_batches(split, asked.batch_size)[0] if split else None,
        examples=asked.epochs * asked.steps_per_epoch * asked.batch_size,
        method=preflight_method,
    )
report

# %% [markdown]
"""
The default batch of 64 suits a small data set. It leaves each of eight replicas only 8 images, which is why a report for `v5e-8` shows
so much padding. With many images, raise `batch_size` towards 128 for each replica.

Before you commit to hours of training, we time a few real steps of a model that we then throw away. The estimate leaves out
compiling and validation. If it is too long, interrupt the notebook, and lower `image_size` or `epochs`, or move to a TPU.
"""

# %% tags=["estimate", "nbval-ignore-output"]
asked = choose_numbers()
few = asked.steps_per_execution * max(10 // asked.steps_per_execution, 2)  # Whole calls.
clock = nbhelpers.EpochTimer(asked.batch_size)  # It leaves out the first call, which compiles.
options = {"steps_per_epoch": few, "callbacks": [clock], "shuffle": False, "verbose": 0}
compiled_model(asked).fit(batches_for(0, few, asked.batch_size), **options)

estimated_seconds = clock.seconds_per_step * asked.epochs * asked.steps_per_epoch
kind = "Only a trial" if asked.trial else "Training"
say(f"{kind}: {asked.epochs} epochs of {asked.steps_per_epoch} batches of {asked.batch_size}.")
say(f"Estimated from {few} steps on this device: about {math.ceil(estimated_seconds / 60)} min.")

# %% [markdown]
"""
## Train

`Checkpoints`, from [lesson 11](11_checkpoints.ipynb), is a callback that saves after each epoch. If the run is cut off, set the
`checkpoint_dir` that this cell prints, and run all again. The batches then begin at the restored step, and `initial_epoch` tells
`fit` how far it had come. A checkpoint refuses to resume if the model, the data, the seed, the batch, the learning rate or `balance_classes` has changed.
If you have no validation split, `fit` watches nothing, since the test split is scored only once.
"""

# %% tags=["training", "nbval-ignore-output"]
history = scores = None  # Until this run has finished.
used = choose_numbers()
size, steps = used.batch_size, used.steps_per_epoch
callbacks = [keras.callbacks.TerminateOnNaN()]  # Add any of your own.
options = {"shuffle": False, "verbose": 2}
if "validation" in held_out:
    batches, count = padded_batches(held_out["validation"], size, used.steps_per_execution)
    options |= {"validation_data": batches, "validation_steps": count}
if patience:
    assert "validation" in held_out, "patience needs validation data. Run the data cell again."
    callbacks.append(keras.callbacks.EarlyStopping(patience=patience, restore_best_weights=True))
if balance_classes:
    counts = np.bincount(train_set.labels, minlength=len(class_names)).clip(min=1)
    options["class_weight"] = dict(enumerate(counts.mean() / counts))

net = compiled_model(used)
checkpoints = nbhelpers.Checkpoints(
    checkpoint_dir or new_checkpoint_folder(),
    net,
    callbacks=callbacks,
    seed=seed,
    batch_size=size,
    learning_rate=used.learning_rate,
    balance_classes=balance_classes,
    data=dataset.fingerprint,
)
start = checkpoints.restore()
if not used.trial:
    say(f'Starting at step {start}. To resume this run, set checkpoint_dir="{checkpoints.folder}"')

timer = nbhelpers.EpochTimer(size)
net.fit(
    batches_for(start, max(used.epochs * steps - start, 0), size),
    initial_epoch=start // steps,
    epochs=0 if checkpoints.stopped_early else used.epochs,
    steps_per_epoch=steps,
    callbacks=[*callbacks, timer, checkpoints],  # Last, so that it sees what the others decided.
    **options,
)
history = checkpoints.history  # Unlike fit's, it includes the epochs before a restart.

if history:
    curves = {"training": history["loss"]}
    if "validation" in held_out:
        curves["validation"] = history["val_loss"]
    by_epoch = {name: dict(enumerate(each, history["epoch"][0])) for name, each in curves.items()}
    nbhelpers.plots.lines(by_epoch, "Loss during training", "epoch", "loss")

# %% [markdown]
"""
## Score and export

We predict each split that was held out, and cut off the padding's rows. Compare the accuracy with that of always guessing the
commonest class, which is what a model that learned nothing achieves.
"""

# %% tags=["scoring", "nbval-ignore-output"]
assert history is not None, "Training did not finish. Run its cell again."
scores, measured, outputs = None, {}, {}
net.steps_per_execution = 1  # With more, `predict` may hold all of a call's batches on the chip.
for name in sorted(dataset.splits.keys() - {"train"}):
    truth = dataset.splits[name].labels
    batches, count = padded_batches(dataset.splits[name], size)
    outputs[name] = net.predict(batches, steps=count, verbose=0)[: len(truth)]
    assert np.isfinite(outputs[name]).all(), "The outputs are not finite. Lower learning_rate."
    if name in held_out:  # A competition's test images have no labels.
        loss = float(net.loss(truth, outputs[name]))
        accuracy = np.mean(outputs[name].argmax(axis=1) == truth)
        measured[name] = {"loss": loss, "accuracy": accuracy, "examples": len(truth)}
        guessing = np.bincount(truth).max() / len(truth)
        print(f"{name}: loss {loss:.4f}, accuracy {accuracy:.4f}; guessing gives {guessing:.4f}")

if min_accuracy is not None:
    assert "validation" in held_out, "min_accuracy needs validation data. Run the data cell again."
    reached = measured["validation"]["accuracy"]
    assert reached >= float(min_accuracy), (
        f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
    )
scores, scored = measured, "test" if "test" in measured else "validation"

# %% [markdown]
"""
We save a float32 copy of the model, made outside the strategy. A second process turns that into a SavedModel with TensorFlow on
the CPU, because an older TensorFlow cannot read one that JAX exported ([lesson 6](06_cpu_inference.ipynb)). That process does not know any
layers of your own, so a model that has some is exported from here.

Every file goes first into a subfolder called `draft`, so that a run that fails replaces nothing. **The notebook's last cell puts them in place.**
"""

# %% tags=["export"]
assert scores, "The model that was trained last has not been scored. Run that cell first."
export = settings.draft / "export"
export.mkdir(exist_ok=True)
policy, distribution = keras.config.dtype_policy(), keras.distribution.distribution()
keras.config.set_dtype_policy("float32")
keras.distribution.set_distribution(None)
with keras.device("cpu"):
    cpu_net = new_model()
    cpu_net.set_weights(net.get_weights())
    cpu_net.save(export / "model.keras")

# A chip can serve only one process, and these variables hide it from the second.
variables = {name: value for name, value in os.environ.items() if "PLUGGABLE" not in name}
variables |= {"TPU_LOAD_LIBRARY": "0", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1"}
variables["KERAS_BACKEND"] = "tensorflow"
script = "import keras; keras.saving.load_model('model.keras').export('saved_model')"
command = [sys.executable, "-c", script]
done = subprocess.run(command, cwd=export, env=variables, capture_output=True, text=True)
if done.returncode:
    say(f"Exporting from here, since the second process failed: {done.stderr[-500:]}")
    with keras.device("cpu"):
        cpu_net.export(str(export / "saved_model"), verbose=False, **settings.cpu_export_options)
keras.config.set_dtype_policy(policy)  # Both are global, and you may want to train again.
keras.distribution.set_distribution(distribution)

# %% [markdown]
"""
## Predictions

`predictions.csv` has a row for each test image, or else for each validation image. A competition also gets `submission.csv`,
with exactly the columns, rows and ids of its sample.
"""

# %% tags=["predictions", "nbval-ignore-output"]
assert scores, "The model that was trained last has not been scored. Run that cell first."
last = "test" if "test" in dataset.splits else "validation"
from_logits = net.loss.get_config()["from_logits"]
chances = np.asarray(keras.ops.softmax(outputs[last])) if from_logits else outputs[last]
dataset.write_predictions(settings.draft / "predictions.csv", last, chances)
print(f"predictions.csv has {len(chances):,} rows, for the {last} images.")
if dataset.submission:
    dataset.submission.write(settings.draft / "submission.csv", chances, submission)

guesses = outputs[scored].argmax(axis=1)
nbhelpers.plots.confusion_matrix(dataset.splits[scored].labels, guesses, class_names)

# %% [markdown]
"""
### A new photo, without `nbhelpers`

A model is only right on inputs that were prepared as its training images were, so we save the steps beside it, in `model.json`.
The easiest one to forget is the first. A phone stores its pictures sideways, with a note of which way is up, and most libraries ignore the note.
"""

# %%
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

photo_file = os.path.expanduser(photo) if photo else io.BytesIO()
if not photo:
    pixels, number = next(dataset.splits[scored].examples().as_numpy_iterator())
    Image.fromarray(pixels).save(photo_file, "PNG")
    print("A held-out image of the class", class_names[number])

# %% [markdown]
"""
The next cell is all that your application needs. Copy it, and call `classify("outputs/14_your_own_model/export", "my.jpg")`. If your model has
layers of your own, the application must define them too.
"""

# %% tags=["classify", "nbval-ignore-output"]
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

`photos` is a tf.data.Dataset of `(image, label)` pairs, and the images come in all sizes. A model with `Input((None, None, 3))` takes
these batches on a GPU, but a TPU would compile again for every new shape. Change the batches until preflight has nothing to say,
with images of `side` x `side`. The check shows you its first complaint.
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
- Make a trial on the CPU, pass preflight, and only then [move to a free TPU](../docs/free-tpu.md).
- On a TPU, and with tens of thousands of images, raise `batch_size` towards 128 for each replica, and the learning rate with it. To try several values, run
  `nbhelpers sweep my_copy.ipynb -p learning_rate 0.001 0.003 -p patience 3 --out sweep`.
- `steps_per_execution` is lowered until it divides the epoch, so if an epoch is long, round `steps_per_epoch` to a multiple of 50.
- If steps are far slower than preflight's estimate, look at the input first ([lesson 7](07_input_pipeline.ipynb)).

Next: [15. A custom loop on JAX](15_jax_custom_loop.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert scores, "The model that was trained last has not been scored. Run that cell first."
taken, estimate = int(net.optimizer.iterations.numpy()), report
if settings.device == "tpu":  # The chips that ran it need not be those of preflight_tpu.
    tpu = settings.tpu_slice(strategy.num_replicas_in_sync)
    estimate = nbhelpers.preflight(net, tpu, data=batches_for(0, 1, size), method="estimate")

figures = vars(used) | {"epochs": math.ceil(taken / steps)}
figures |= {f"test_{name}": value for name, value in scores[scored].items()}
figures |= {f"validation_{name}": value for name, value in scores.get("validation", {}).items()}
if data:
    figures["preset"] = "quick" if used.trial else "full"
if estimate:
    figures["estimated_step_seconds"] = estimate.estimated_step_seconds
    figures["estimated_for"] = estimate.tpu
if "validation" not in scores:  # Any such figures in a checkpoint are then the test split's.
    history = {name.replace("val_", "test_"): values for name, values in history.items()}

results = nbhelpers.save_results(
    settings,
    **figures,
    replicas=strategy.num_replicas_in_sync,
    optimizer=type(net.optimizer).__name__,
    data=dataset.label,
    train_examples=dataset.train_examples,
    history=history,
    steps=taken,
    start_step=start,
    step_seconds=timer.seconds_per_step,
    examples_per_second=timer.examples_per_second,
    estimated_training_seconds=estimated_seconds,
    scored_split=scored,
    class_names=class_names,
    skipped=dataset.skipped,
    preflight=report.to_dict() if report else None,
)
