# %% [markdown]
"""
# 0. Quickstart: a whole TPU run on one screen

You will train a Keras model with a short program that you can paste into any notebook or script.
It uses every TPU chip that it finds, and the CPU if there is none. It takes under a minute.

## Why a TPU?

Training a neural network is mostly multiplying matrices, and a **Tensor Processing Unit** is a
chip built for little else. [Google rates one v5e chip](https://cloud.google.com/tpu/docs/v5e) at
197 trillion operations a second, where a laptop's CPU manages a few hundred billion. Colab lends
you one of those chips free, and Kaggle lends you eight.

What you gain depends on the model. Two reports from 2018, on a much older TPU, give the range:
[an LSTM](https://www.dlology.com/blog/how-to-train-keras-model-x20-times-faster-with-tpu-for-free/)
trained about 20 times as fast as on a desktop GPU, with eight times the batch, and
[a small convolutional network](https://medium.com/the-artificial-impostor/keras-for-tpus-on-google-colaboratory-free-7c00961fed69)
about twice as fast as on Colab's GPU. Large models and large batches gain most.

To get one in Colab, choose Runtime > Change runtime type > a TPU. In Kaggle, choose the TPU
accelerator in the notebook's settings, and turn on Internet.

**The outputs stored in this course come from a CPU.** The TPU code is real, but its authors have
never run it on a TPU.

## The program

It learns to read MNIST's handwritten digits. Four things in it are there for the TPU, and they are
numbered. The rest is the Keras that you know.

Run the collapsed cells too. The program does not need them, but they let the course run it offline on
a sample of the data, time it, and split a CPU into several **logical devices** that stand in for
chips. A **device** is anything that Keras can compute on.
"""

# %% tags=["parameters", "hide-input"]
# Parameters
device = "auto"  # auto, tpu, gpu or cpu
tpu_name = "local"  # JAX only drives the chips of the machine that it runs on
replicas = 8  # Logical CPU devices, used when there is no accelerator
preset = "auto"  # quick (the sample, if the course is installed), full (a download) or auto
seed = 0  # The same seed repeats a CPU run
output_dir = "outputs"  # Results go in a subfolder named after the lesson

# %% tags=["setup", "hide-input"]
# Set-up
import os
from importlib import resources

import nbhelpers

settings = nbhelpers.start("00_quickstart", globals())  # Before Keras is imported.

import keras

keras.utils.set_random_seed(seed)
sample = resources.files("nbhelpers") / "samples" / "mnist.npz"
if settings.preset == "quick" and sample.is_file():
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

probabilities = np.asarray(model(x_test))
print(f"Test accuracy: {np.mean(probabilities.argmax(axis=1) == mnist['y_test']):.3f}")

# %% [markdown]
"""
The line that begins "Training on" names the devices. If they start with `tpu`, you have just trained on
one. If they start with `cpu`, the same program will use a TPU when it has one.

1. **The backend is JAX.** Keras hands its arithmetic to a library, its **backend**. JAX is the
   one that Colab's and Kaggle's TPUs come with, and it finds the chips by itself.
2. **`DataParallel` uses every device.** It gives each a copy of the weights and a share of each
   batch, and keeps the copies equal. Set it before you build the model.
3. **Flash attention is off.** This model has no attention, but yours may. On a TPU, Keras gives
   `MultiHeadAttention` a special kernel which, when there is no mask, can hide every later position
   from each earlier one. Nothing warns you, so switch it off before you build a model.
4. **Every batch has one size.** A TPU runs a training step as a program that was compiled for one
   shape of input. A short last batch would be compiled again, and one that does not divide among
   the devices is an error.

That last rule also holds for `evaluate`, `predict` and validation data, which is why the program
calls `model(x_test)`: that takes any number of rows. Save your model before you experiment, because
on JAX a call that fails in this way can leave it without its weights.
[Lesson 13](13_keras_on_jax.ipynb) shows how to pad a short batch.

Compiling is also why the first epoch took longest. Let us time it apart from the steps, on a new
copy of the model.
"""

# %% tags=["nbval-ignore-output"]
timer = nbhelpers.EpochTimer(batch_size)
copy = keras.models.clone_model(model)
copy.compile("adam", "sparse_categorical_crossentropy")
copy.fit(x_train[:rows], mnist["y_train"][:rows], batch_size, verbose=0, callbacks=[timer])
print(f"Compiling took about {timer.compile_seconds:.1f} s, once.")
print(f"After that, a step takes {1000 * timer.seconds_per_step:.1f} ms.")

# %% [markdown]
"""
A TPU should make the second number smaller, and not the first. So a run as short as this one has
little to gain, and a run of hours has a lot. Here is what the model has learned.
"""

# %%
logits = np.log(probabilities + 1e-30)
pictures, labels = x_test.reshape(-1, 28, 28), mnist["y_test"]
nbhelpers.plots.predictions(pictures, labels, logits, list("0123456789"))

# %% [markdown]
"""
## Which lessons to take

Every lesson also runs without a TPU, so you can save your TPU hours for training. There are two ways in.

| Your TPU is | Start with | Because |
| --- | --- | --- |
| Colab's or Kaggle's | [13. Keras on JAX](13_keras_on_jax.ipynb), then [15. A custom loop on JAX](15_jax_custom_loop.ipynb) | They come with JAX |
| Driven by TensorFlow | [1. Connect](01_connect.ipynb), and on to lesson 5 | `TPUStrategy` is TensorFlow's route, and most TPU code that you will meet uses it |

After either, take what you need. Lessons 6 to 11 and 14 run on both backends.

| To | Take |
| --- | --- |
| Use the trained model on a CPU | [Lesson 6](06_cpu_inference.ipynb) |
| Keep the chip fed | [Lesson 7](07_input_pipeline.ipynb) |
| Compare devices, and try bfloat16 | [Lesson 8](08_fashion_cnn.ipynb) |
| Train on text, with large batches | [Lesson 9](09_imdb_lstm.ipynb) |
| Learn whether a model will run, without a TPU | [Lesson 10](10_preflight.ipynb) |
| Survive a lost runtime | [Lesson 11](11_checkpoints.ipynb) |
| Train on your own images | [Lesson 14](14_your_own_model.ipynb) |
| Fit a model that is too large for one chip | [Lesson 16](16_sharded_transformer.ipynb), on JAX |
| Fine-tune a pretrained language model | [Lesson 17](17_finetune_language_model.ipynb), on JAX |
| Train on many machines | [Lesson 18](18_jax_multi_host.ipynb) on JAX, or [lesson 12](12_multi_worker.ipynb) on TensorFlow |
"""

# %% tags=["bookkeeping"]
# Bookkeeping: this run's figures go to results.json.
source = "bundled sample" if os.getenv("MNIST_FILE") == str(sample) else ".npz file"
results = nbhelpers.save_results(
    settings,
    data=f"mnist ({source})",
    train_examples=len(x_train),
    test=nbhelpers.score(logits, labels),
    model="quickstart",
    replicas=len(devices),
    batch_size=batch_size,
    epochs=len(model.history.epoch),
    steps_per_epoch=rows // batch_size,
    steps=model.optimizer.iterations.numpy(),
    history=model.history,
    examples_per_second=timer.examples_per_second,
)
