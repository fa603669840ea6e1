# %% [markdown]
"""
# 9. An LSTM for IMDB reviews

In 2018 Chengwei Zhang's [How to train Keras model x20 times faster with TPU for free](https://www.dlology.com/blog/how-to-train-keras-model-x20-times-faster-with-tpu-for-free/)
taught many people to use Colab's TPU. Its code no longer runs. This lesson trains the same network, which tells good film reviews from bad, with today's Keras.

You will turn text into numbers of one shape, train with `fit`, and adapt the learning rate to a larger batch. Then you will judge a review of your own on a CPU.
It is written for both JAX, which drives Colab's TPU, and TensorFlow, but its authors have run it only on CPUs. There the lesson uses a sample and a smaller network, and takes about a minute.

If you have the old code, this is what to change.

| In 2018 | Today |
| --- | --- |
| `tf.contrib.tpu.keras_to_tpu_model(model, ...)` | Nothing is converted. Build and compile the model inside `strategy.scope()` |
| `TPUDistributionStrategy`, with the address in `COLAB_TPU_ADDR` | `keras.distribution.DataParallel()` on JAX, which finds the chips by itself. On TensorFlow, [lesson 1](01_connect.ipynb)'s `TPUStrategy` |
| Layers from `tensorflow.python.keras` | `keras.layers` |
| `tf.train.RMSPropOptimizer` | Any of `keras.optimizers`. We use Adam |
| `Input(..., batch_size=128)`, and a second model for predicting | One model with an open batch size. Give `fit` whole batches instead |
| A batch of `128 * 8`, for eight cores | Count the devices, since Colab's TPU is a single chip |

The cells that begin with `# Recipe` add up to a program of your own, which you can take away at the end.
"""

# %% tags=["parameters"]
from typing import Optional

backend: str = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas: int = 2  # Logical CPU devices, without an accelerator. An LSTM is slow on many
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson
model: Optional[str] = None  # None is imdb_lstm on all the data, and imdb_lstm_small on quick
epochs: Optional[int] = None  # None is 20 for imdb_lstm, and 3 for the small one
steps_per_epoch: Optional[int] = None  # None is one pass over the training examples
batch_size: Optional[int] = None  # The global batch. None is 128, or 32 for the small one
learning_rate: float = 0.001  # Adam's rate
steps_per_execution: int = 1  # The most steps in one call to the device
min_accuracy: Optional[float] = None  # The run fails below this validation accuracy, such as 0.75

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("09_imdb_lstm", globals())  # Before Keras is imported.

# %% [markdown]
"""
## Connect, and load the data

The **strategy** gives each device a copy of the model, called a **replica**, and a share of every batch. The IMDB data set has 25,000 reviews for training and
25,000 for testing, each labelled 0 for negative or 1 for positive. We load their text, so that the model can later read text of yours in the same way.

The program that you take away replaces this one cell with a few lines of plain Keras.
"""

# %% tags=["connect"]
strategy = settings.connect()
replica_count, folder = strategy.num_replicas_in_sync, settings.draft
usual_model = "imdb_lstm" if settings.preset == "full" else "imdb_lstm_small"

imdb = nbhelpers.load_data("imdb_reviews", settings.preset)
reviews, labels, test_reviews, test_labels = imdb.x_train, imdb.y_train, imdb.x_test, imdb.y_test
print(f"{imdb}\nA review with the label {labels[0]}: {reviews[0][:200]}...")

# %% [markdown]
"""
## The network

Each word becomes a number, called a **token**. The network looks each token up in a table of vectors. An **LSTM** reads those vectors in order, and keeps a
running summary. A dense layer turns the last summary into one score.

The tutorial's network reads 500 tokens, and knows 10,000 words. That is slow on a CPU, so `imdb_lstm_small` is the same design at a smaller size. Each has its own
batch and epochs, which apply unless you set those parameters.
"""

# %% tags=["recipe", "model"]
# Recipe: the network.
import json
import math
import re
import time
from collections import Counter

import keras
import numpy as np
from keras import layers


def imdb_lstm(length, known_words, width, units):
    return keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            layers.Embedding(known_words, width),
            layers.LSTM(units),
            layers.Dense(1),  # A logit: above 0 means positive.
        ]
    )


SIZES = {
    "imdb_lstm": {"length": 500, "known_words": 10_000, "width": 128, "units": 32},
    "imdb_lstm_small": {"length": 100, "known_words": 5_000, "width": 32, "units": 16},
}
USUAL = {
    "imdb_lstm": {"batch_size": 128, "epochs": 20},
    "imdb_lstm_small": {"batch_size": 32, "epochs": 3},
}
model_name = model or usual_model
assert model_name in SIZES, f"model must be one of {list(SIZES)}, and not {model_name!r}."
sizes = SIZES[model_name]
loss = keras.losses.BinaryCrossentropy(from_logits=True)


def new_metrics():
    return [keras.metrics.BinaryAccuracy(name="accuracy", threshold=0)]  # For a logit, not 0.5.


# %% [markdown]
"""
## From words to one shape

A TPU has no string type, so we make the tokens outside the model. The **vocabulary** numbers the commonest words of the training reviews. It keeps 1 for any other word,
and 0 for **padding**, which fills out a short review.

A TPU also compiles its step for one shape, so every review gets the same length. We keep the end of a long review, where the verdict tends to be. We pad a short one
in front, so that its words are the last thing that the LSTM reads.

A tenth of the training reviews are held out as validation data, so that no choice of ours depends on the test set.
"""


# %% tags=["recipe", "data"]
# Recipe: the tokens.
def words(text):
    return re.findall(r"[\w']+", text.lower().replace("<br />", " "))


def encode(texts, vocabulary, length):
    numbered = [[vocabulary.get(word, 1) for word in words(text)] for text in texts]
    return keras.utils.pad_sequences(numbered, length, padding="pre", truncating="pre")


strays = np.setdiff1d([*labels, *test_labels], [0, 1])  # The loss would accept any number.
assert len(strays) == 0, f"Labels must be 0 or 1. Renumber these: {strays}."

order = np.random.default_rng(0).permutation(len(labels))  # One split, whatever the seed.
held_out, kept = np.split(order, [len(order) // 10])
counts = Counter(word for review in reviews[kept] for word in words(review))
commonest = counts.most_common(sizes["known_words"] - 2)
vocabulary = {word: number for number, (word, _) in enumerate(commonest, start=2)}

x_train, y_train = encode(reviews[kept], vocabulary, sizes["length"]), labels[kept]
x_val, y_val = encode(reviews[held_out], vocabulary, sizes["length"]), labels[held_out]
print(f"Training tokens: {x_train.shape}. Validation tokens: {x_val.shape}.")
print("'Not a bad film' in 8 tokens:", encode(["Not a bad film"], vocabulary, 8)[0])

# %% [markdown]
"""
## Give `fit` whole batches

The number of rows is part of the shape too, so the last batch must not be short. As in [lesson 8](08_fashion_cnn.ipynb), `filled` tops an array up with its own first rows.
The extra validation rows get a **sample weight** of 0, and the real ones a little more than 1, so that the score stays exact.

The function `train` is what replaces `keras_to_tpu_model`. It builds and compiles in the scope, and calls `fit`. It also times a typical step, leaving out the first call to the device,
which includes compiling.

We pass NumPy arrays, which need no TensorFlow, and take one step in each call. To raise `steps_per_execution` on TensorFlow's TPU, pass
[lesson 3](03_keras_fit.ipynb)'s repeating dataset instead, since only that keeps the shape fixed there.
"""


# %% tags=["recipe", "fitting"]
# Recipe: fitting.
def filled(array, multiple):
    rows = math.ceil(len(array) / multiple) * multiple
    return array[np.arange(rows) % len(array)]


def whole_validation_batches(size):
    x, y = filled(x_val, size), filled(y_val, size)
    is_real = np.arange(len(y)) < len(y_val)
    return x, y, np.float32(is_real / is_real.mean())


def train(size, steps, epoch_count, rate, verbose=2):
    began, ended = [], []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: began.append(time.perf_counter()),
        on_train_batch_end=lambda batch, logs: ended.append(time.perf_counter()),
    )
    steps_in_a_call = max(n for n in range(1, steps_per_execution + 1) if steps % n == 0)

    keras.utils.set_random_seed(seed)
    with strategy.scope():
        net = imdb_lstm(**sizes)
        net.compile(
            keras.optimizers.Adam(rate),
            loss,
            weighted_metrics=new_metrics(),  # Plain metrics would count the extra rows.
            steps_per_execution=steps_in_a_call,
        )
        net.fit(
            filled(x_train, size * steps),
            filled(y_train, size * steps),
            batch_size=size,
            epochs=epoch_count,
            steps_per_epoch=steps,
            validation_data=whole_validation_batches(size),
            callbacks=[clock, keras.callbacks.TerminateOnNaN()],
            verbose=verbose,
        )

    losses = net.history.history["loss"] + net.history.history["val_loss"]
    assert np.isfinite(losses).all(), "The loss is not finite. Lower learning_rate."
    warm_calls = np.subtract(ended, began)[1:]
    return net, np.median(warm_calls) / steps_in_a_call if len(warm_calls) else None


# %% [markdown]
"""
## Train

Watch the validation loss. Once it rises, the network is learning the training reviews by heart, and fewer epochs would give a better model. The tutorial's 20 epochs are probably too many, so on all the data try 2 as well. To try other numbers, run the
parameters cell and then this one.
"""

# %% tags=["recipe", "training", "nbval-ignore-output"]
# Recipe: train.
history = test = None  # Until this run has finished.
assert model_name == (model or usual_model), "model has changed. Run again from the network's cell."
size = batch_size or max(USUAL[model_name]["batch_size"] // replica_count, 1) * replica_count
assert size % replica_count == 0, (
    f"batch_size={size} does not divide over {replica_count} replicas."
)
assert size <= len(y_train), f"batch_size={size} is more than the {len(y_train):,} examples."
steps = steps_per_epoch or math.ceil(len(y_train) / size)
epoch_count, rate = epochs or USUAL[model_name]["epochs"], float(learning_rate)
used = {"model": model_name, "batch_size": size, "steps_per_epoch": steps, "epochs": epoch_count}
used |= {"learning_rate": rate, "seed": seed}
print(used)

net, step_seconds = train(size, steps, epoch_count, rate)
history = net.history.history

# %% [markdown]
"""
The weights mean nothing without the vocabulary that numbered the words, so we save the two together. A model that is below your `min_accuracy` is not saved.

The files go into a subfolder called `draft`. **The notebook's last cell puts them in place**, in `outputs/09_imdb_lstm/sentiment`, so run that collapsed cell too.
"""

# %% tags=["recipe", "saving"]
# Recipe: save.
assert history, "Training did not finish. Run its cell again."
reached = history["val_accuracy"][-1]
assert reached >= float(min_accuracy or 0), (
    f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
)
saved = folder / "sentiment"
saved.mkdir(exist_ok=True)
net.save(saved / "model.keras")
(saved / "vocabulary.json").write_text(json.dumps(vocabulary), encoding="utf-8")
saved_history = history

# %% [markdown]
"""
## Adapt the learning rate to the batch

The tutorial's author measured about 20 times the speed of his desktop GPU. He gave each of the TPU's eight cores a batch of its own, so the TPU's batch was eight times the GPU's.
You would do the same on Kaggle's eight chips. But an epoch then has an eighth of the updates, so the network learns less from it.

The remedy is to raise the learning rate with the batch. With SGD, multiply it by the same factor, here 8. Adam already evens out the size of its steps, so its usual factor is the
**square root**, here about 2.8. Large steps from random weights can wreck a model, so we rise to the new rate gradually, which is called a **warm-up**.

We train twice more at eight times the batch, with the same devices and epochs. One run keeps the old rate, and the other follows the rule.
"""

# %% tags=["large-batch", "nbval-ignore-output"]
assert history, "Training did not finish. Run its cell again."
large, few_steps = 8 * size, math.ceil(steps / 8)
warming_up = keras.optimizers.schedules.CosineDecay(
    rate,
    warmup_target=math.sqrt(8) * rate,
    warmup_steps=max(epoch_count * few_steps // 5, 1),
    decay_steps=1,
    alpha=1.0,  # No decay: rise to the target, and stay there.
)

histories = {f"batch {size}": history}
for name, large_rate in (("the same rate", rate), ("rate x 2.8, warm-up", warming_up)):
    trial, _ = train(large, few_steps, epoch_count, large_rate, verbose=0)
    histories[f"batch {large}, {name}"] = trial.history.history

curves = {name: dict(enumerate(each["val_accuracy"], 1)) for name, each in histories.items()}
nbhelpers.plots.lines(curves, "The same reviews, three ways", "epoch", "validation accuracy")

# %% [markdown]
"""
With this page's own numbers, the large batch at the old rate falls behind, because it has had so few updates. The higher rate wins much or all of that back. All three ran on the same devices, so when accuracy
changes on a TPU, look at the batch before you blame the chip.

The rule is a first guess, and not a law. With a few hundred validation reviews, a difference of two or three points is noise. So the next cell checks the claim only for this
page's own numbers, and you should check it for yours.
"""

# %% tags=["needs-training"]
as_on_this_page = {"model": "imdb_lstm_small", "batch_size": 32, "steps_per_epoch": 119}
as_on_this_page |= {"epochs": 3, "learning_rate": 0.001, "seed": 0}
if settings.preset == "quick" and used == as_on_this_page:
    _, at_the_old_rate, at_the_new_rate = (curve[epoch_count] for curve in curves.values())
    assert at_the_new_rate > at_the_old_rate, (
        f"The higher rate should beat an accuracy of {at_the_old_rate:.3f}, and gave "
        f"{at_the_new_rate:.3f}. Does the schedule reach the optimizer?"
    )
    print("The higher rate, with its warm-up, raised the large batch's validation accuracy.")

# %% [markdown]
"""
## Predict on a CPU

The tutorial built a second model for this, because the batch size was part of its first. Ours takes any number of reviews. We load it outside the strategy, and inside
`keras.device("cpu")`. On JAX we first clear the default distribution.

From here on we use only the two saved files, with `words` and `encode`, as a server would. The test score is therefore that of what you would ship.
"""

# %% tags=["recipe", "loading", "nbval-ignore-output"]
# Recipe: load on a CPU, and score.
assert history and history is saved_history, "Train and save the model first."
keras.distribution.set_distribution(None)
saved_vocabulary = json.loads((saved / "vocabulary.json").read_text(encoding="utf-8"))
with keras.device("cpu"):
    on_cpu = keras.saving.load_model(saved / "model.keras", compile=False)
    on_cpu.compile(loss=loss, metrics=new_metrics(), jit_compile=False)
    x_test = encode(test_reviews, saved_vocabulary, on_cpu.input_shape[1])
    test = on_cpu.evaluate(x_test, test_labels, 500, verbose=0, return_dict=True)
print(f"Test accuracy on {len(test_labels):,} reviews: {test['accuracy']:.4f}")

# %% [markdown]
"""
Now write a review of your own, and run the cell again. The network has only read whole reviews, so it can misjudge a single line, above all one that turns on a "not".
"""


# %% tags=["recipe", "predicting", "nbval-ignore-output"]
# Recipe: predict from text.
def chance_of_positive(review):
    with keras.device("cpu"):
        logits = on_cpu(encode([review], saved_vocabulary, on_cpu.input_shape[1]))
        return float(keras.ops.sigmoid(logits)[0, 0])


for review in (
    "A wonderful, moving film. The acting is superb and I loved every minute.",
    "The worst film I have seen: a boring, stupid waste of time.",
    "I expected it to be terrible, and it was not.",
):
    print(f"{chance_of_positive(review):4.0%} positive: {review}")

# %% [markdown]
"""
For the best score on text, start from a pretrained model, as [lesson 22](22_competition.ipynb) does.

## Exercise

Text that is too large for memory has to be padded in tf.data. `reviews` is a dataset of token
vectors of any length. This pads each batch to its longest review, which suits a GPU, but would make
a TPU compile again and again. Return batches with the one shape `(size, length)`, padded and cut as
this lesson does it. These are training batches, so drop a short last one. `tf.pad` and `tf.ensure_shape` will help.
"""

# %% tags=["exercise", "nbval-ignore-output"]
import tensorflow as tf  # noqa: F401 (for your answer)


def fixed_batches(reviews, length, size):
    return reviews.padded_batch(size)


nbhelpers.exercises.check(fixed_batches)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def fixed_batches(reviews, length, size):
    def fit_to_length(tokens):
        padded = tf.pad(tokens, [[length, 0]])  # Zeros in front.
        return tf.ensure_shape(padded[-length:], [length])

    return reviews.map(fit_to_length).batch(size, drop_remainder=True)


nbhelpers.exercises.check(fixed_batches)
```

</details>
"""

# %% [markdown] tags=["take-away"]
"""
## Take it with you

The program needs only Keras, JAX and NumPy, which Colab's TPU runtime already has. Begin a new notebook or script with these lines. They connect, and download the
reviews from the data set's authors.

```python
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"  # Before Keras is imported.

import keras
import numpy as np

strategy = keras.distribution.DataParallel()
replica_count = len(keras.distribution.list_devices())

folder, usual_model = Path(), "imdb_lstm"
url = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
download = Path(keras.utils.get_file("aclImdb_v1.tar.gz", url, extract=True))


def read(split):
    files = sorted([*download.glob(f"*/{split}/neg/*"), *download.glob(f"*/{split}/pos/*")])
    texts = np.array([file.read_text(encoding="utf-8") for file in files], dtype=object)
    return texts, np.int32([file.parent.name == "pos" for file in files])


(reviews, labels), (test_reviews, test_labels) = read("train"), read("test")
```

Add this lesson's parameters cell, and then the cells that begin with `# Recipe`, in order. Of the first seven parameters, only `seed` is still used. Outside the course there is
no draft, so saving replaces the files in `sentiment` at once. For text of your own, make `read` return two NumPy arrays of yours.

For TensorFlow, begin with [lesson 1](01_connect.ipynb)'s recipe, which makes `strategy`. Then leave out the two lines above that set `KERAS_BACKEND` and `strategy`, and
set `replica_count` to `strategy.num_replicas_in_sync`.

## Takeaways

- Make tokens outside the model, pad them to one length, and save the vocabulary with the weights.
- Leave the model's batch size open, and give `fit` whole batches. The same model then predicts on a CPU.
- A larger batch means fewer updates. Raise the learning rate, warm it up, and check the result.

Next: [10. Preflight a model](10_preflight.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
assert test and history in histories.values(), "Run every cell after the training cell first."
accuracies = {name: each["val_accuracy"][-1] for name, each in histories.items()}
accuracies["always the commoner label"] = max(y_val.mean(), 1 - y_val.mean())
results = nbhelpers.save_results(
    settings,
    **used,
    steps_per_execution=net.steps_per_execution,
    replicas=replica_count,
    data=imdb.label,
    train_examples=len(y_train),
    optimizer=type(net.optimizer).__name__,
    steps=net.optimizer.iterations.numpy(),
    history=history,
    validation_loss=history["val_loss"][-1],
    validation_accuracy=history["val_accuracy"][-1],
    test_loss=test["loss"],
    test_accuracy=test["accuracy"],
    test_examples=len(test_labels),
    reloaded_accuracy=test["accuracy"],  # The test set is scored from the saved files.
    examples_per_second=step_seconds and size / step_seconds,
    accuracies=accuracies,
)
