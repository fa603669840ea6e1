# %% [markdown]
"""
# 1. Connect to the accelerator

How do you start a TPU, and how do you know that your code has reached it? You will connect to one, run
a matrix product on it, and then look inside the chip. It takes about ten seconds.

**TensorFlow gets a TPU on Kaggle or on a Google Cloud VM, but not on Colab's stock TPU runtime.** Without
one, lessons 1 to 5 split your CPU into eight stand-ins, and say so. To use Colab's chip, take the JAX
shortcut from [lesson 13](13_keras_on_jax.ipynb). The outputs stored here come from a CPU, because the
authors have never run this code on a TPU.

Every lesson opens with the same two cells. The first holds the parameters that you can change. The second
checks them, and on Colab and Kaggle installs what is missing.
"""

# %% tags=["parameters"]
device: str = "auto"  # auto, tpu, gpu or cpu
tpu_name: str = "local"  # Or a Cloud TPU's name, or its grpc:// address
replicas: int = 8  # Logical CPU devices, used when there is no accelerator
preset: str = "auto"  # quick (a sample), full (all the data) or auto (full on an accelerator)
seed: int = 0  # The same seed repeats a CPU run
output_dir: str = "outputs"  # Results go in a subfolder named after the lesson

# %% tags=["setup", "nbval-ignore-output"]
import nbhelpers

# Before Keras is imported.
settings = nbhelpers.start("01_connect", globals(), backend="tensorflow", on_jax="13_keras_on_jax")

# %% [markdown]
"""
## Connect

A **Tensor Processing Unit** is a chip for multiplying matrices. It sits in an ordinary computer, the
**host**, which runs your Python and sends the chip its work. The part of a chip that computes is a **core**.

Starting a TPU takes three calls. The resolver knows where the TPU is, and `"local"` means that it is
attached to this machine. Connecting makes a remote TPU's hosts visible. Initialising starts the cores and
clears their memory, so we do it only once.

Set-up has looked at this machine, and `settings.device` says what it found: a TPU, or else GPUs, or else
the CPU.
"""

# %% tags=["connecting"]
import numpy as np
import tensorflow as tf

if settings.device == "tpu" and "topology" not in globals():
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu_name)
    tf.config.experimental_connect_to_cluster(resolver)
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)

# %%
cores = [core.name for core in tf.config.list_logical_devices(settings.device.upper())]
if settings.device == "cpu":
    cores = cores[:replicas]
    print(f"No accelerator is in use: these are {len(cores)} logical CPU device(s), not a TPU.")
print(*cores, sep="\n")

# %% [markdown]
"""
If those names end in `TPU:0`, `TPU:1` and so on, you are connected. If they end in `CPU:0`, set-up has
asked TensorFlow to present one processor as several **logical devices**. They add no speed. But they
behave like separate cores, so they expose the mistakes that spoil training on many.

## The mistake: trusting the request

`tf.device` asks for the operations, or **ops**, inside it to run on the device that you name. Let us ask
for a core that does not exist.
"""

# %%
a, b = np.random.default_rng(seed).normal(size=(2, 256, 256)).astype("float32")

with tf.device("/TPU:9999"):
    misplaced = tf.matmul(a, b)

print("It ran, on", misplaced.device)

# %% [markdown]
"""
There was no error and no warning. When TensorFlow cannot place an op where you asked, it quietly uses
another device. That is how people come to train for hours on the CPU of a TPU's host.

## The cure: ask the result

Take your device names from the list above, and read where the result was made. Every tensor remembers that.
We use the last core, since the first is where things land anyway.

The course checks its claims with `assert`. If one is ever false, the notebook stops there and says why.
"""

# %%
with tf.device(cores[-1]):
    product = tf.matmul(a, b)

error = np.abs(product.numpy() - a @ b).max() / np.abs(a @ b).max()
print("Shape:", product.shape)
assert product.device.endswith(cores[-1]), f"We asked for {cores[-1]}, and got {product.device}."
assert error < 0.01, f"The product is {error:.1%} away from NumPy's, and should be within 1%."
print("It was made where we asked, and is within 1% of NumPy's product.")

# %% [markdown]
"""
Why allow an error as large as 1%? A TPU rounds the inputs of a product to **bfloat16**, a 16-bit format
that keeps two or three decimal digits. To see why that is worth it, look inside.

## Inside the chip

![A host, which runs Python and tf.data, sends calls and batches to a TPU chip and gets losses back. The chip has its own memory, a core with matrix units and a vector unit, and links to other chips.](diagrams/chip.png)

You will meet four abbreviations in Google's pages and in profiles.

| Name | Stands for | What it does |
| --- | --- | --- |
| **HBM** | High-bandwidth memory | It holds your model and the batch. A step that does not fit in it fails |
| **VMEM** | Vector memory | It is a core's own small, fast memory, through which the numbers pass from HBM |
| **MXU** | Matrix multiply unit | It multiplies matrices. We call it the **matrix unit** |
| **ICI** | Inter-chip interconnect | It links the chips directly, so that they can add up their gradients without the host |

A core owes its speed to its matrix units. A CPU fetches numbers, multiplies them and stores the result,
over and over. A matrix unit is a grid of multipliers that hand their results straight to their neighbours,
so a number is fetched once and used along a whole row. Multipliers for bfloat16 are small, so a great many
fit on a chip.

Here is a 3 x 3 unit, applying a dense layer to one example. A real one is 128 x 128, or 256 x 256 on the
newest chips.

![The example (1, 2, 3) enters a 3 by 3 grid of weights from the left. Each cell multiplies its input by its weight and adds the sum from the cell above. The output (4, 9, 7) leaves at the bottom.](diagrams/matrix_unit.png)

To keep such a grid full, every move has to be planned in advance. So a compiler, **XLA**, first turns a
whole training step into one program, for one set of tensor shapes. On a TPU, our lone product above would become
a tiny program of its own, which is fine for a test and far too slow for training. Most of this course follows
from that.

## What it buys

[JAX's documentation](https://docs.jax.dev/en/latest/pallas/tpu/matmul.html) times one v5e chip
multiplying two matrices of 8,192 x 8,192 in 6 milliseconds. That is 180 trillion operations a second,
about a thousand times what a laptop's CPU does. A whole model gains far less, because it is not all
large products.

| A TPU pays when | It does not when |
| --- | --- |
| The work is mostly large matrix products and convolutions | The model is small, or mostly handles strings or branches |
| Every step has the same shapes | Shapes keep changing, since each new one is compiled again |
| Batches are large, and training takes hours | The run is over before compiling has paid off |

## Getting one

TPUs are rented in **slices**, which are groups of chips that ICI joins. A slice's name is a generation and a
size. The size counts cores, so `v5e-8` is eight chips and `v3-8` is four. Large slices span several hosts,
and are cut from an installation called a **pod**.

| Generation | Cores in a chip | HBM of a chip | Trillion operations a second, by Google's rating | You meet it |
| --- | --- | --- | --- | --- |
| v2, v3 | 2 | 16, 32 GB | 45, 123 | In older tutorials |
| v4, v5p | 2, working as one | 32, 95 GB | 275, 459 | In Google Cloud |
| **v5e** | 1 | 16 GB | 197 | **Free in Colab (`v5e-1`) and Kaggle (`v5e-8`)** |
| v6e | 1 | 32 GB | 918 | In paid Colab (`v6e-1`) |
| TPU7x | 2 | 192 GB | 2,307 | In Google Cloud, where TensorFlow cannot drive it |

Free Colab gives you one chip, so tutorials that speak of its eight cores are out of date. We still learn on
eight, because code that is right on eight is right on one, and the reverse is not true.

- **On Kaggle,** choose the TPU accelerator in the notebook's settings, and turn on Internet. Set-up then
  installs the build of TensorFlow that drives a TPU.
- **On Colab,** that build works only if Runtime > Change runtime type offers a TPU together with an older runtime
  version, with Python 3.12. Otherwise take the JAX shortcut.
- **Google Cloud** rents you the host and its chips, as a TPU VM that you log in to. It
  [charges by the chip and the hour](https://cloud.google.com/tpu/pricing).

[From your laptop to a free TPU](../docs/free-tpu.md) gives the quotas, and [Runtimes](../docs/runtimes.md)
says what was checked without a chip.
"""

# %% [markdown]
"""
## Exercise

This function should square each matrix on a core of its own: the first on `cores[0]`, the second on `cores[1]`,
and so on. Its numbers are right, but one core does all the work. Mend it. The check uses logical CPU devices.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def squares_on(cores, matrices):
    return [tf.matmul(matrix, matrix) for matrix in matrices]


nbhelpers.exercises.check(squares_on)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def squares_on(cores, matrices):
    squares = []
    for core, matrix in zip(cores, matrices, strict=True):
        with tf.device(core):
            squares.append(tf.matmul(matrix, matrix))
    return squares


nbhelpers.exercises.check(squares_on)
```

</details>
"""

# %% [markdown]
"""
## The recipe

This cell finds the devices and connects to them, with no help from the course. Begin any TensorFlow program with this
cell, and it will use a TPU if there is one.

Placing work by hand on each core is tedious, so the cell ends with a **strategy**, an object that does that
for you. The next lesson explains it. Later lessons shorten this whole cell to `settings.connect()`.

The usual TensorFlow cannot drive a TPU, so on a TPU's host first replace it, under Python 3.12 or older:

```sh
pip uninstall -y tensorflow tensorflow-cpu
pip install tensorflow-tpu==2.19.1
```

The later lessons read their data with TensorFlow Datasets. Beside that build, and on Colab's CPU and GPU
runtimes, it needs two more packages before it will import:

```sh
pip install tensorflow-datasets tensorflow-metadata==1.17.2 importlib-resources
```
"""

# %% tags=["recipe"]
import os
from importlib import metadata, util

# Before TensorFlow is imported, tell its build for TPUs where to find the chip's driver.
if any(metadata.distributions(name="tensorflow-tpu")) and util.find_spec("libtpu"):
    driver = os.path.join(os.path.dirname(util.find_spec("libtpu").origin), "libtpu.so")
    os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", driver)
    os.environ["NEXT_PLUGGABLE_DEVICE_USE_C_API"] = "true"
    os.environ["PJRT_DEVICE"] = "TPU"
    os.environ["TF_XLA_FLAGS"] = "--tf_mlir_enable_mlir_bridge=true"
    os.environ["JAX_PLATFORMS"] = "cpu"  # Keras imports JAX, which must leave the chip alone.

import tensorflow as tf

if tf.config.list_physical_devices("TPU"):
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    if "topology" not in globals():  # Initialising again would wipe the chip's memory.
        tf.config.experimental_connect_to_cluster(resolver)
        topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    hardware, strategy = "tpu", tf.distribute.TPUStrategy(resolver)
else:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if not tf.config.get_logical_device_configuration(cpu):  # Only before the first tensor.
        eight = [tf.config.LogicalDeviceConfiguration()] * 8
        tf.config.set_logical_device_configuration(cpu, eight)
    hardware = "gpu" if tf.config.list_logical_devices("GPU") else "cpu"
    stand_ins = tf.config.list_logical_devices(hardware.upper())
    strategy = tf.distribute.MirroredStrategy(stand_ins, tf.distribute.ReductionToOneDevice())

print(f"Devices of the kind {hardware}: {strategy.num_replicas_in_sync}")

# %% [markdown]
"""
## Takeaways

- Resolve, connect and initialise once, before you make any variable.
- TensorFlow moves work to another device in silence, so check where a result was made.
- A TPU runs whole compiled steps, and rewards large, fixed shapes.
- Logical CPU devices test correctness, and never speed.

Next: [2. One step on every core](02_strategy.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings, replicas=len(cores), product_device=product.device, product_error=error
)
