# %% [markdown]
"""
# 2. One step on every core

You have a batch of 1,024 examples and 8 cores. Who gives each core its 128, and who puts the
answers back together?

A distribution **strategy** does. You will use one to copy a variable to every core, split a
batch, run a function on each share and combine the results, and then choose a batch size. It runs
in about ten seconds.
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
settings = nbhelpers.start(
    "02_strategy", globals(), backend="tensorflow", on_jax="15_jax_custom_loop"
)

# %% [markdown]
"""
## Make the strategy

A TPU has its own class of strategy. Making one takes lesson 1's three calls and one more line.

GPUs and logical CPU devices share `MirroredStrategy`. `ReductionToOneDevice` makes that strategy add up the devices' results on
one of them. Without it, the option of Keras with which lesson 3 takes many steps in a call would fail.
"""

# %% tags=["connecting"]
import numpy as np
import tensorflow as tf

if settings.device == "tpu":
    if "topology" not in globals():  # Initialising again would wipe the chip's memory.
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu_name)
        tf.config.experimental_connect_to_cluster(resolver)
        topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    strategy = tf.distribute.TPUStrategy(resolver)
elif settings.device == "gpu":
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
else:
    cpus = [f"/CPU:{number}" for number in range(replicas)]
    strategy = tf.distribute.MirroredStrategy(cpus, tf.distribute.ReductionToOneDevice())

print(f"{type(strategy).__name__} with {strategy.num_replicas_in_sync} {settings.device} device(s)")

# %% [markdown]
"""
From here on, `settings.connect()` stands for that cell.

Both classes have the same methods, so the rest of your code need not care which it has.
Each runs one copy of your computation, a **replica**, on each core. A single replica, as on Colab's
TPU, leaves nothing to see, so in that case this lesson borrows eight logical CPU devices.
"""

# %%
demo = strategy if strategy.num_replicas_in_sync > 1 else nbhelpers.cpu_strategy(8)
count = demo.num_replicas_in_sync
print(f"Showing {count} replicas" + ("." if demo is strategy else " on logical CPU devices."))

# %% [markdown]
"""
## Variables are mirrored

Every replica needs the model's weights. But an ordinary variable lives on one device, and the strategy knows
nothing of it. Only a variable that is made inside `scope()` is **mirrored**: each replica holds a copy, and
the strategy keeps the copies equal. Compare the two.
"""

# %%
ordinary = tf.Variable(1.0)
with demo.scope():
    weight = tf.Variable(1.0)

for name, variable in (("Outside the scope:", ordinary), ("Inside the scope: ", weight)):
    variable.assign(10.0)
    print(name, [float(copy) for copy in demo.experimental_local_results(variable)])

copies = len(demo.experimental_local_results(weight))
assert copies == count, f"{count} replicas share {copies} variable(s). Make it inside the scope."

# %% [markdown]
"""
That is why models and optimizers are built in the scope.

## Batches are split

Data is the opposite, since each replica gets different examples. The examples come from a tf.data dataset, which is a stream that the host prepares.
It yields a **global batch**.
The strategy cuts it into one share for each replica, and hands you the shares together in a `PerReplica`.
Our examples are the numbers 0, 1, 2 and so on, so that you can follow each one.
"""

# %%
global_batch = 3 * count
numbers = tf.data.Dataset.range(10 * global_batch, output_type=tf.int32)
# drop_remainder makes the batch size part of the shape, which a TPU compiles for.
distributed = demo.experimental_distribute_dataset(numbers.batch(global_batch, drop_remainder=True))

batch = next(iter(distributed))
print(type(batch).__name__)
nbhelpers.plots.batch_split(demo.experimental_local_results(batch))

# %% [markdown]
"""
## Run on every replica

`run` calls a function once on each replica. Inside it, a `PerReplica` value is an ordinary
tensor, that replica's share, and a mirrored variable is that replica's copy.

Ordinarily TensorFlow is **eager**: it runs each op as Python reaches it. But XLA needs to see the
whole step, so **a TPU refuses an eager `run`**. `tf.function` supplies what it needs: it runs your
Python once to **trace** it, recording the ops as a **graph**, and runs the graph from then on. The
CPU's strategy would let you forget this, so make it a habit now.
"""


# %%
def scale(share):
    return weight * tf.cast(share, tf.float32)


@tf.function
def scale_everywhere(batch):
    return demo.run(scale, args=(batch,))


scaled = scale_everywhere(batch)
for replica, share in enumerate(demo.experimental_local_results(scaled)):
    print(f"replica {replica}: {share.numpy()}")

# %% [markdown]
"""
## Reduce or gather

The result is per-replica too, and there are two ways back to one tensor. **Reduce** adds or
averages, which suits losses and gradients. **Gather** joins the shares in order, which suits
predictions.
"""

# %%
total = demo.reduce("SUM", scaled, axis=0)  # Over the replicas, and over the batch axis.
gathered = demo.gather(scaled, axis=0)

print("Reduced: ", total.numpy())
print("Gathered:", gathered.numpy()[:8], "...")

on_one_device = 10 * np.arange(global_batch)
assert total == on_one_device.sum(), f"The total is {total}, and should be {on_one_device.sum()}."
assert np.array_equal(gathered, on_one_device), f"We gathered {gathered}, and not {on_one_device}."
print("Both are what one device would give.")

# %% [markdown]
"""
Those two bring the result to the host. Training needs a third kind, in which the sum goes back to
*every* replica, over ICI, the links between the chips. It is called an **all-reduce**. Each replica has
a gradient from its own examples, and must apply the total, or the mirrored copies would drift apart.

![Four replicas hold the gradients (1, 0), (2, 4), (0, 1) and (3, 2). After an all-reduce, every one of them holds the sum, (6, 7).](diagrams/all_reduce.png)

An optimizer does this for you. Here it is by hand, with the numbers 0, 1, 2 and so on for gradients.
"""


# %%
def add_up_everywhere():
    context = tf.distribute.get_replica_context()
    return context.all_reduce("SUM", context.replica_id_in_sync_group)


sums = tf.function(lambda: demo.run(add_up_everywhere))()
all_reduced = [int(value) for value in demo.experimental_local_results(sums)]
print("After the all-reduce, the replicas hold", all_reduced)
assert all_reduced == [sum(range(count))] * count, (
    f"Every replica should hold the sum, {sum(range(count))}, but they hold {all_reduced}."
)

# %% [markdown]
"""
## Choosing a batch size

What if the batch does not divide among the replicas? Here are 23 examples on eight logical CPU devices. Each
replica takes the mean of its share, as it would take the mean of its losses, and we average those means.
"""

# %%
eight = nbhelpers.cpu_strategy(8)
uneven = tf.data.Dataset.range(23, output_type=tf.float32).batch(23, drop_remainder=True)
shares = eight.experimental_local_results(next(iter(eight.experimental_distribute_dataset(uneven))))

print("Examples on each replica:", [len(share) for share in shares])
mean_of_means, true_mean = np.mean([np.mean(share) for share in shares]), np.mean(np.arange(23))
print(f"The mean of the replicas' means: {mean_of_means}\nThe true mean: {true_mean}")
assert mean_of_means != true_mean, "The two agree, so this batch does not show the mistake."

# %% [markdown]
"""
Nothing complained, and the answer is wrong, because an example in a small share counts for more. With 20 examples
the last replica would get none at all, and its mean would be NaN. So one rule is firm: **the global batch must divide by the number of replicas.** The other three aims are trade-offs.

| Aim for | Because | The price |
| --- | --- | --- |
| At least 128 a replica, or 256 on v6e | Loading weights into the matrix unit takes time, and a large batch shares that cost | More memory, and fewer updates an epoch |
| A multiple of 8 a replica | Memory is laid out in **tiles** of 8 x 128 numbers, and a part-filled tile is padded | Fewer sizes to choose from |
| Steps that use every example | A last, partial batch is dropped | It often conflicts with the two above |

Here is how some candidates fare on MNIST's 60,000 training images and 8 cores.
"""

# %%
print("global  a core  multiple of 8  steps  left over")
for size in (200, 960, 1024, 1200, 1600):
    steps, left_over = divmod(60_000, size)
    print(f"{size:>6}{size // 8:>8}{size // 8 % 8 == 0!s:>15}{steps:>7}{left_over:>11}")

# %% [markdown]
"""
None meets all three. When the data is reshuffled for each epoch, different examples are left over
each time, so the third aim is usually the one to give up. Evaluation is another matter, as the
next lesson shows.

So here is the course's rule: **start at 128 examples for each replica, or 256 on v6e, and double that for as long as
the step fits in memory and trains more examples a second.** Later, [lesson 10](10_preflight.ipynb) works
out where doubling stops paying, and [lesson 9](09_imdb_lstm.ipynb) adapts the learning rate to it.
"""

# %% [markdown]
"""
## Exercise

`batch` is a per-replica batch of numbers. Return the sum of their squares as one number, using
`run` and `reduce`. The check runs on logical CPU devices, but refuses what a TPU would.
"""


# %% tags=["exercise", "nbval-ignore-output"]
def sum_of_squares(strategy, batch):
    return None  # Your answer goes here.


nbhelpers.exercises.check(sum_of_squares)

# %% [markdown] tags=["solution"]
"""
<details><summary>Solution</summary>

```python
def sum_of_squares(strategy, batch):
    @tf.function  # A TPU refuses an eager run.
    def everywhere(batch):
        squares = strategy.run(lambda share: share * share, args=(batch,))
        return strategy.reduce("SUM", squares, axis=0)

    return everywhere(batch)


nbhelpers.exercises.check(sum_of_squares)
```

</details>
"""

# %% [markdown]
"""
## The recipe

Here is the whole pattern: connect, mirror, split, run and reduce. To use it without the course, put
[lesson 1](01_connect.ipynb)'s recipe in place of its first two statements.
"""

# %% tags=["recipe"]
import tensorflow as tf

strategy = settings.connect()

with strategy.scope():
    factor = tf.Variable(10.0)

size = 128 * strategy.num_replicas_in_sync
batches = tf.data.Dataset.range(2 * size, output_type=tf.float32).batch(size, drop_remainder=True)


@tf.function
def scaled_sum(batch):
    scaled = strategy.run(lambda share: factor * share, args=(batch,))
    return strategy.reduce("SUM", scaled, axis=0)


sums = [float(scaled_sum(batch)) for batch in strategy.experimental_distribute_dataset(batches)]
exact = 10 * sum(range(2 * size))
assert abs(sum(sums) / exact - 1) < 1e-5, f"The replicas gave {sum(sums):.0f}, and not {exact}."
print(f"Ten times the sum of 0 to {2 * size - 1} is {sum(sums):.0f}")

# %% [markdown]
"""
## Takeaways

- Variables are mirrored, and batches are split.
- `run` goes from one program to many replicas; `reduce` and `gather` come back.
- The global batch must divide by the number of replicas. Start with 128 examples for each, or 256 on v6e.

Next: [3. Train with Keras fit](03_keras_fit.ipynb).
"""

# %% tags=["bookkeeping", "nbval-ignore-output"]
# Bookkeeping: put this run's files in place, and its figures in results.json.
results = nbhelpers.save_results(
    settings,
    replicas=strategy.num_replicas_in_sync,
    total=total,
    gathered=gathered,
    all_reduced=all_reduced,
)
