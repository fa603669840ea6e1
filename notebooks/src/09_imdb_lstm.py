# %% [markdown]
"""
# 9. Sequences and large batches

Film reviews are strings of any length. A TPU takes numbers in fixed shapes. How do we get from
one to the other, and what happens to learning when eight chips make the batch eight times larger?

You will tokenise real reviews, train a small model on them four ways, and try it on your own sentences on
the CPU. The `quick` preset takes a minute or two on a CPU. The model is small so that we can train it so
often. For the best score on text, start from a pretrained one, as [lesson 22](22_competition.ipynb) does.
"""

# %% tags=["parameters"]
backend = "auto"  # tensorflow, jax or auto (JAX beside a TPU that TensorFlow cannot drive)
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas = 8  # Logical CPU devices, used when there is no accelerator
preset = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed = 0  # The same seed repeats a CPU run
output_dir = "outputs"  # Results go in a subfolder named after the lesson
model = None  # imdb_lstm or imdb_lstm_small; None takes the preset's
epochs = None  # None takes the model's default, here and below
steps_per_epoch = None  # Optimizer updates in an epoch
batch_size = None  # The smaller global batch; the larger is eight times this
learning_rate = None  # The optimizer's step size
steps_per_execution = None  # Steps in one call to the device
min_accuracy = None  # The run fails below this validation accuracy, such as 0.75

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

settings = nbhelpers.start("09_imdb_lstm", globals())  # Before Keras is imported.

# %%
import json
import re
from collections import Counter
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf  # noqa: F401 (for the exercise)

strategy = settings.connect()

# %%
imdb, x_val, y_val = nbhelpers.load_data("imdb_reviews", settings.preset).hold_out(0.1)
plan = nbhelpers.plan_training(
    settings, imdb, strategy.num_replicas_in_sync, for_fit=False, optimizer="Adam"
)
if settings.preset == "quick" and batch_size is None:
    # The sample is small, so we start small, or the large batch would get only a dozen updates.
    size = max(32 // plan.replicas, 1) * plan.replicas
    plan = replace(
        plan,
        batch_size=size,
        learning_rate=plan.learning_rate if learning_rate else 0.001,
        epochs=epochs or 3,
        steps_per_epoch=steps_per_epoch or imdb.train_examples // size,
    )
print(f"{imdb}, {len(y_val):,} for validation", plan, sep="\n")
print(f"\nA {imdb.class_names[imdb.y_train[0]]} review: {imdb.x_train[0][:200]}...")

# %% [markdown]
"""
## The model

It looks up each word's number, or **token**, in a table of vectors. An **LSTM** reads those in
order, keeping a running summary, and a dense layer turns the last summary into one score. The two
presets differ only in size.
"""

# %% tags=["imdb_lstm"]
SIZES = {"imdb_lstm_small": (100, 5_000, 32, 16), "imdb_lstm": (500, 10_000, 128, 32)}
length, vocabulary_size, width, units = SIZES[plan.model]


def imdb_lstm():
    return keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            keras.layers.Embedding(vocabulary_size, width),
            keras.layers.LSTM(units),
            keras.layers.Dense(1),  # A logit: above 0 means positive.
        ]
    )


# %% [markdown]
"""
## From words to a fixed shape

A TPU has no string type, so tokenising happens outside the model. We number the commonest words
of the *training* reviews, keeping 0 for padding and 1 for any other word.
"""


# %%
def words(text):
    return re.findall(r"[\w']+", text.lower().replace("<br />", " "))


counts = Counter(word for review in imdb.x_train for word in words(review))
commonest = counts.most_common(vocabulary_size - 2)
vocabulary = {word: number for number, (word, _) in enumerate(commonest, start=2)}
print(f"{len(vocabulary):,} words, starting with {list(vocabulary)[:6]}")

# %% [markdown]
"""
Every new shape costs a new compile, so each review gets the same length. We keep the end of a
long review, where the verdict tends to be, and pad a short one in front, so that the words are
the last thing the LSTM reads.
"""


# %%
def encode(texts, vocabulary):
    numbered = [[vocabulary.get(word, 1) for word in words(text)] for text in texts]
    return keras.utils.pad_sequences(numbered, length, padding="pre", truncating="pre")


tokens_train, tokens_val = encode(imdb.x_train, vocabulary), encode(x_val, vocabulary)
print("Shape:", tokens_train.shape)
print("'Not a bad film' ends with", encode(["Not a bad film"], vocabulary)[0, -8:])
print(f"{np.mean(tokens_train == 0):.0%} of the tokens are padding, which costs as much as words.")

# %% [markdown]
"""
## What a larger batch does

The usual advice is to give each of 8 replicas the batch that one device had. Each epoch then has an
eighth of the updates, so it is a different experiment, and a comparison of accuracy between the
two says nothing about the hardware.

The remedy is to raise the learning rate, and to **warm up** to it, because large steps from random
weights can wreck a model. There are two usual rules. With SGD, multiply the rate by the same factor as
the batch, here 8. Adam already evens out the size of its steps, so with it, multiply by the **square root**
of that factor, here about 2.8. We try both, on the same hardware and with the same number of examples.
Since we are choosing between them, we score on validation data.
"""

# %%
small, large, large_steps = plan.batch_size, 8 * plan.batch_size, max(plan.steps // 8, 1)


def warming_up_to(factor):
    return keras.optimizers.schedules.CosineDecay(
        plan.learning_rate,
        decay_steps=large_steps,
        alpha=1.0,  # No decay: rise to the target and stay there.
        warmup_target=factor * plan.learning_rate,
        warmup_steps=max(large_steps // 5, 1),
    )


experiments = {
    f"batch {small}": (small, plan.steps, plan.learning_rate),
    f"batch 8 x {small}": (large, large_steps, plan.learning_rate),
    f"batch 8 x {small}, rate x 2.8, warm-up": (large, large_steps, warming_up_to(8**0.5)),
    f"batch 8 x {small}, rate x 8, warm-up": (large, large_steps, warming_up_to(8)),
}
datasets = {
    size: nbhelpers.training_batches(tokens_train, imdb.y_train, size, seed)
    for size in (small, large)
}


# %%
def train_lstm(size, steps, rate):
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        net = imdb_lstm()
        net.compile(keras.optimizers.Adam(rate), keras.losses.BinaryCrossentropy(from_logits=True))
    run = nbhelpers.train(
        net,
        datasets[size],
        steps,
        steps_per_execution=plan.steps_per_execution,
        report_every=max(steps // 8, 1),
    )
    return net, run


# %% tags=["nbval-ignore-output"]
main = f"batch {small}"  # The one that we will save.
nets, runs, scores, curves = {}, {}, {}, {}
for name, (size, steps, rate) in experiments.items():
    nets[name], runs[name] = train_lstm(size, steps, rate)
    scores[name] = nbhelpers.score(nbhelpers.predict(nets[name], tokens_val), y_val)
    curves[name] = {step * size: loss for step, loss in runs[name].losses.items()}
    print(f"{name:<36}{steps:>5} updates, validation {scores[name]}")

# %%
nbhelpers.plots.lines(curves, "The same examples, four ways", "examples seen", "training loss")

accuracies = {name: result.accuracy for name, result in scores.items()}
accuracies["always the commoner label"] = max(y_val.mean(), 1 - y_val.mean())
nbhelpers.plots.bars(accuracies, "Validation accuracy", "fraction correct", digits=3)

# %% tags=["needs-training"]
reached = accuracies[main]
assert reached >= float(min_accuracy or 0), (
    f"The validation accuracy is {reached:.4f}, which is below min_accuracy={min_accuracy}."
)

if settings.preset == "quick" and not any(
    [seed, model, epochs, steps_per_epoch, batch_size, learning_rate]
):
    _, at_the_old_rate, at_the_root, _ = (score.loss for score in scores.values())
    assert at_the_root < at_the_old_rate, (
        f"The scaled rate should lower the large batch's loss of {at_the_old_rate:.3f}, and gave {at_the_root:.3f}."
    )
    print("The square root, with its warm-up, lowered the large batch's validation loss.")
else:
    print("Which way wins depends on the settings, so we check that only with this page's own.")

# %% [markdown]
"""
The large batch at the old rate learns more slowly per example, because it has had so few updates.
The square root, with its warm-up, wins most of that back. Multiplying by 8 is less reliable with Adam: it helps
with some seeds and harms with others. With so few validation reviews, a difference of two or three points is
noise, so check on your own data. All four ran on the same device, so it was the batch and the rate that
changed the result.

## Your own sentences, on the CPU

The weights mean nothing without the vocabulary that numbered the words, so the two are saved
together. We save the first model, as a copy that has no optimizer. The notebook's last cell puts both files in place.
"""

# %%
saved = settings.draft / "sentiment"
saved.mkdir(exist_ok=True)
blueprint = imdb_lstm()
blueprint.set_weights(nets[main].get_weights())
blueprint.save(saved / "model.keras")
(saved / "vocabulary.json").write_text(json.dumps(vocabulary))
print(sorted(path.name for path in saved.iterdir()))

# %% [markdown]
"""
Edit the sentences, add as many as you like, and run the cell again. The model has only read whole
reviews, so it can misjudge a single line, above all one that turns on a "not".
"""

# %% tags=["nbval-ignore-output"]
sentences = [
    "A wonderful, moving film. The acting is superb and I loved every minute.",
    "The worst film I have seen: a boring, stupid waste of time.",
    "I expected it to be terrible, and it was not.",
]

keras.distribution.set_distribution(None)
with keras.device("cpu"):
    reader = keras.saving.load_model(saved / "model.keras")
    saved_vocabulary = json.loads((saved / "vocabulary.json").read_text())
    positive = np.ravel(keras.ops.sigmoid(reader(encode(sentences, saved_vocabulary))))
for sentence, probability in zip(sentences, positive, strict=True):
    print(f"{probability:4.0%} positive: {sentence}")

# %% [markdown]
"""
## Exercise

Text that is too large for memory has to be padded in tf.data. `reviews` is a dataset of token
vectors of any length. This pads each batch to its longest review, which suits a GPU, but would make
a TPU compile again and again. Return batches with the one shape `(size, length)`, padded and cut as
this lesson does it. `tf.pad` and `tf.ensure_shape` will help.
"""


# %% tags=["exercise", "nbval-ignore-output"]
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

# %% [markdown]
"""
## Takeaways

- Tokenise outside the model, pad to one length, and save the vocabulary with the weights.
- A larger batch means fewer updates. Scale the learning rate, warm it up, and check the result.
- Hold the batch fixed when you compare devices.

Next: [10. Preflight a model](10_preflight.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
test = nbhelpers.score(nbhelpers.predict(nets[main], encode(imdb.x_test, vocabulary)), imdb.y_test)
with keras.device("cpu"):
    reloaded_logits = nbhelpers.predict(reader, encode(imdb.x_test, saved_vocabulary), 100)
reloaded_accuracy = nbhelpers.score(reloaded_logits, imdb.y_test).accuracy
assert abs(reloaded_accuracy - test.accuracy) < 0.02, (
    f"The saved model scores {reloaded_accuracy:.3f}, and the trained one {test.accuracy:.3f}."
)

results = nbhelpers.save_results(
    settings,
    plan,
    imdb,
    test,
    validation_loss=scores[main].loss,
    validation_accuracy=scores[main].accuracy,
    steps=nets[main].optimizer.iterations.numpy(),
    examples_per_second=max(run.examples_per_second or 0 for run in runs.values()) or None,
    history=runs[main],
    accuracies=accuracies,
    reloaded_accuracy=reloaded_accuracy,
)
