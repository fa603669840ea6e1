# %% [markdown]
"""
# 0. Quickstart

You will train a Keras model with a program of one screen, which you can paste into any notebook or script.
It uses every TPU chip that it finds, and the CPU if there is none. It takes under a minute.

Keras hands its arithmetic to a library, its **backend**, and that decides where you can get a chip.

| Backend | Gets a TPU on | First lessons |
| --- | --- | --- |
| JAX | Colab or Kaggle, as they come | This one, and then 13 |
| TensorFlow | Kaggle or a Google Cloud VM, but not Colab's stock TPU runtime | 1 to 6 |

In Colab, choose Runtime > Change runtime type > a TPU. In Kaggle, choose the TPU accelerator in the
notebook's settings, and turn on Internet. **The outputs stored in this course come from a CPU.** The TPU
code is real, but its authors have never run it on a TPU.

Run the collapsed cells too. They let the program run offline on a sample of MNIST's handwritten digits, and
split a CPU into several **logical devices** that stand in for chips.
"""

# %% tags=["parameters", "hide-input"]
# Parameters
device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # JAX only drives the chips of the machine that it runs on
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (the sample, if the course is installed), full (a download) or auto
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson

# %% tags=["setup", "hide-input", "nbval-ignore-output"]
# Set-up
import os
from importlib import resources

import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start(
    "00_quickstart", globals(), backend="jax", tf_data=False, spare_devices=False
)

import keras

keras.utils.set_random_seed(seed)
sample = resources.files("nbhelpers") / "samples" / "mnist.npz"
if os.getenv("MNIST_FILE") == str(sample):  # This cell has run before, perhaps with another preset.
    del os.environ["MNIST_FILE"]
if settings.preset == "quick" and sample.is_file() and not os.getenv("MNIST_FILE"):
    os.environ["MNIST_FILE"] = str(sample)
    print("The program will read the course's sample of MNIST, not all of it.")

# %% tags=["recipe", "nbval-ignore-output"]
import os

os.environ["KERAS_BACKEND"] = "jax"  # 1. Before importing Keras.

import keras
import numpy as np

devices = keras.distribution.list_devices()
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))  # 2.
keras.config.disable_flash_attention()  # 3. In case your own model has attention.

url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
mnist = np.load(os.getenv("MNIST_FILE") or keras.utils.get_file(origin=url))
x_train, x_test = (mnist[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
print(f"Training on {len(x_train):,} images, with {', '.join(devices)}")

batch_size = 256 // len(devices) * len(devices)  # 4. An equal share for each device,
rows = len(x_train) // batch_size * batch_size  # and no short batch at the end.

model = keras.Sequential(
    [
        keras.Input((784,)),
        keras.layers.Dense(256, activation="relu"),
        keras.layers.Dense(128, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x_train[:rows], mnist["y_train"][:rows], batch_size=batch_size, epochs=6, verbose=2)

padded = np.pad(x_test, [(0, -len(x_test) % batch_size), (0, 0)])  # Up to whole batches.
probabilities = model.predict(padded, batch_size, verbose=0)[: len(x_test)]
print(f"Test accuracy: {np.mean(probabilities.argmax(axis=1) == mnist['y_test']):.3f}")

# %% [markdown]
"""
The line that begins "Training on" names the devices. If they start with `tpu`, you have just trained on
one. If they start with `cpu`, the same program will use a TPU when it has one.

Four things in the program are there for the TPU, and they are numbered. The rest is the Keras that you know.

1. **The backend is JAX.** Colab's and Kaggle's TPUs come with it, and it finds the chips by itself.
2. **`DataParallel` uses every device.** It gives each a copy of the weights and a share of each
   batch, and keeps the copies equal. Set it before you build the model.
3. **Attention stays correct.** This model has no attention, but yours may. On a TPU, Keras gives
   `MultiHeadAttention` a faster routine, **flash attention**, which can silently hide every later
   position from each earlier one. Such attention is called causal, and it is wrong for a model that
   should see its whole input. So switch flash attention off before you build a model.
4. **Every batch has one size.** A TPU cannot run Python. A training step is first **compiled**:
   turned into a program for the chip, for one shape of input. A short last batch would be compiled again, and on JAX one that does not divide among
   the devices is an error.

That last rule also holds for `evaluate`, `predict` and validation data. There we cannot drop the last
examples, so the program fills the last batch with blank images, called **padding**, and cuts their
predictions off again. [Lesson 3](03_keras_fit.ipynb) shows how to pad for `evaluate` and for validation.

## Why a TPU?

Training a neural network is mostly multiplying matrices, and a **Tensor Processing Unit** is a
chip built for little else. [Google rates one v5e chip](https://cloud.google.com/tpu/docs/v5e) at
197 trillion operations a second, where a laptop's CPU manages a few hundred billion. Colab lends
you one of those chips free, and Kaggle lends you eight.

What you gain depends on the model. Two reports from 2018, on a much older TPU, give the range.
[An LSTM](https://www.dlology.com/blog/how-to-train-keras-model-x20-times-faster-with-tpu-for-free/)
trained about 20 times as fast as on a desktop GPU, with eight times the batch.
[A small convolutional network](https://medium.com/the-artificial-impostor/keras-for-tpus-on-google-colaboratory-free-7c00961fed69)
trained about twice as fast as on Colab's GPU. Large models and large batches gain most.

The easy mistake is to judge a TPU by its first epoch, which includes compiling. So time the two apart. We do
that on a new copy of the model.
"""

# %% tags=["nbval-ignore-output"]
timer = nbhelpers.EpochTimer(batch_size)  # A callback that times each step.
copy = keras.models.clone_model(model)
copy.compile("adam", "sparse_categorical_crossentropy")
copy.fit(x_train[:rows], mnist["y_train"][:rows], batch_size, verbose=0, callbacks=[timer])
print(f"Compiling took about {timer.compile_seconds:.1f} s, once.")
print(
    f"After that, a step on this {settings.device.upper()} took {1000 * timer.seconds_per_step:.1f} ms."
)

# %% [markdown]
"""
A TPU shortens the steps, and does not shorten the compiling. So a run as short as this one has little to gain,
and a run of hours has a lot.

Here is what the model has learned. Every lesson checks its main results with `assert`, as the next cell does, and stops if one
is wrong. A run on a CPU cannot check what a lesson says about a TPU.
"""

# %% tags=["needs-training"]
assert np.isfinite(probabilities).all(), "The model predicts NaN. Lower the learning rate."
if os.getenv("MNIST_FILE") in (None, "", str(sample)):
    accuracy = np.mean(probabilities.argmax(axis=1) == mnist["y_test"])
    assert accuracy > 0.9, f"The accuracy is {accuracy:.3f}, and this model should pass 0.9."
else:
    print("MNIST_FILE names a file of your own, so we make no claim about the accuracy.")

# %%
logits = np.log(probabilities + 1e-30)
pictures, labels = x_test.reshape(-1, 28, 28), mnist["y_test"]
nbhelpers.plots.predictions(pictures, labels, logits, list("0123456789"))

# %% [markdown]
"""
## Where to go from here

Lessons 1 to 6 are the heart of the course. They take one model from connecting to a TPU, through three ways of
training it, to a server. Lessons 1 to 5 use TensorFlow, as most TPU code that you will meet does, and lesson 6 runs on either backend.

Every lesson also runs without a TPU, so you can save your TPU hours for training. If you forget a term,
look in the [glossary](../docs/glossary.md).

Next: [1. Connect to the accelerator](01_connect.ipynb).

The JAX shortcut, for Colab's free TPU: [13. Keras on JAX](13_keras_on_jax.ipynb), and then 15, 6 and 11.
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
source = "bundled sample" if os.getenv("MNIST_FILE") == str(sample) else ".npz file"
results = nbhelpers.save_results(
    settings,
    data=f"mnist ({source})",
    train_examples=len(x_train),
    test_loss=-logits[np.arange(len(labels)), labels].mean(),
    test_accuracy=np.mean(logits.argmax(axis=1) == labels),
    test_examples=len(labels),
    model="quickstart",
    replicas=len(devices),
    batch_size=batch_size,
    epochs=len(model.history.epoch),
    steps_per_epoch=rows // batch_size,
    steps=model.optimizer.iterations.numpy(),
    history=model.history,
    examples_per_second=timer.examples_per_second,
    step_seconds=timer.seconds_per_step,
    estimated_step_seconds=None,
    estimated_for=None,
)
