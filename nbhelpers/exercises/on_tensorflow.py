"""Checks for the exercises on TensorFlow's strategies."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbhelpers.devices_tensorflow import local_cpu
from nbhelpers.exercises.marking import Answer, Trial, Trials


class _StrictStrategy(tf.distribute.MirroredStrategy):
    """Logical CPU devices that refuse an eager `run`, by the rule that TPUStrategy has."""

    has_run = False

    def run(self, fn: Any, *arguments: Any, **options: Any) -> Any:
        is_graph = isinstance(fn, tf.types.experimental.Callable)
        if tf.executing_eagerly() and not is_graph:
            raise NotImplementedError("A TPU refuses an eager strategy.run.")
        self.has_run = True
        return super().run(fn, *arguments, **options)

    def reduce(self, *arguments: Any, **options: Any) -> Any:
        had_run, reduced = self.has_run, super().reduce(*arguments, **options)
        self.has_run = had_run  # reduce calls run too, which is not the reader's doing.
        return reduced


def strict_strategy(replicas: int) -> Any:
    devices = [local_cpu(index) for index in range(replicas)]
    return _StrictStrategy(devices, tf.distribute.ReductionToOneDevice())


def squares_on(answer: Answer) -> Trials:
    for numbers in ([0, 1, 2], [5, 3]):
        cores = [local_cpu(number) for number in numbers]
        matrices = [np.array([[1, number], [2, 3]], "float32") for number in numbers]
        squares, hint = answer(cores, matrices), "return a list, with one tensor for each matrix."
        yield Trial(f"on the cores {numbers}: results", len(squares), len(numbers), hint)
        places = [tf.DeviceSpec.from_string(square.device).device_index for square in squares]
        hint = "run each product inside a `with tf.device(core)` of its own."
        yield Trial("  made on the cores", places, numbers, hint)
        hint = "multiply each matrix by itself, with tf.matmul."
        yield Trial("  the values", squares, [matrix @ matrix for matrix in matrices], hint)


def sum_of_squares(answer: Answer) -> Trials:
    for replicas, size in ((8, 16), (4, 12)):
        strategy = strict_strategy(replicas)
        batches = tf.data.Dataset.from_tensors(tf.range(float(size)))
        result = answer(strategy, next(iter(strategy.experimental_distribute_dataset(batches))))
        values = len(strategy.experimental_local_results(result))
        hint = "that is still one value for each replica. Reduce them to one."
        yield Trial(f"0 to {size - 1} on {replicas} replicas: values", values, 1, hint)
        expected, hint = float(sum(n * n for n in range(size))), "square, and then add up."
        if np.ndim(result):
            hint = "that is still a vector. Sum over the batch axis too."
        elif np.isclose(result, expected / replicas):
            hint = f"that is {replicas} times too small: the replicas were averaged, not summed."
        elif np.isclose(result, expected / size):
            hint = 'that is the mean of the squares. Reduce with "SUM".'
        yield Trial("  the sum", result, expected, hint)
        hint = "use the `strategy` argument, and not the lesson's `demo`: square in strategy.run."
        yield Trial("  computed on the replicas", strategy.has_run, True, hint)


def ported(answer: Answer) -> Trials:
    x, y = np.ones((100, 4), "float32"), np.zeros(100, "int32")
    for replicas, steps in ((8, 60), (4, 36)):
        strategy = strict_strategy(replicas)
        net, batches = answer(strategy, x, y, steps)
        mirrored = isinstance(net.weights[0].value, tf.distribute.DistributedValues)
        hint = "make the model inside `with strategy.scope()`."
        yield Trial(f"{replicas} replicas, {steps} steps: mirrored", mirrored, True, hint)
        mirrored = isinstance(net.optimizer.iterations.value, tf.distribute.DistributedValues)
        yield Trial("  the optimizer too", mirrored, True, "compile inside the scope too.")
        # From 3.16, Keras switches it off by itself here. Earlier versions crash in fit.
        hint = "leave jit_compile off: the strategy compiles the step itself."
        yield Trial("  jit_compile", bool(net.jit_compile), False, hint)
        is_plain, hint = isinstance(batches, tf.data.Dataset), "fit distributes the data itself."
        yield Trial("  a plain dataset", is_plain, True, hint)
        size = batches.element_spec[0].shape[0]
        hint = "a TPU compiles for one shape, so promise it that no batch is short."
        yield Trial("  one batch size", size is not None, True, hint)
        hint = f"a batch of {size} does not divide among {replicas} replicas."
        yield Trial("  rows left over", size % replicas, 0, hint)
        supplied = len(list(batches.take(3 * steps)))
        hint = "the data runs out. Repeat it, before you batch."
        yield Trial("  batches for three epochs", supplied, 3 * steps, hint)
        in_a_call, hint = net.steps_per_execution, "give compile a steps_per_execution."
        yield Trial("  several steps in a call", in_a_call > 1, True, hint)
        hint = f"Keras runs whole executions, and {in_a_call} does not divide {steps}."
        yield Trial("  steps trained", len(range(0, steps, in_a_call)) * in_a_call, steps, hint)


def mended_step(answer: Answer) -> Trials:
    for replicas, rows in ((8, 16), (4, 12)):
        strategy = strict_strategy(replicas)
        x = np.random.default_rng(rows).normal(size=(rows, 2)).astype("float32")
        y = x.sum(axis=1)
        with strategy.scope():
            line = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            net, optimizer = keras.Sequential([keras.Input((2,)), line]), keras.optimizers.SGD(0.1)
            optimizer.build(net.trainable_variables)
        batches = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors((x, y)))
        answer(strategy, net, optimizer)(next(iter(batches)))

        weights, expected = net.get_weights()[0].ravel(), 0.1 * 2 * x.T @ y / rows
        hint = (
            f"the step is {weights[0] / expected[0]:.3g} times what it should be. The optimizer "
            "adds up the replicas' gradients."
        )
        yield Trial(f"weights, {rows} rows on {replicas} replicas", weights, expected, hint)


def worst_of_many(answer: Answer) -> Trials:
    strategy, losses = strict_strategy(4), [3.0, 9.0, 4.0, 1.0, 7.0, 2.0, 8.0, 5.0]
    copies = []

    def train_step(share: Any) -> Any:
        copies.append(share)  # Python runs only while tracing.
        return tf.reduce_sum(share)

    run = answer(strategy, train_step)
    is_graph = isinstance(run, tf.types.experimental.PolymorphicFunction)
    hint = "put the loop in a tf.function, over tf.range, and return that function."
    yield Trial("run is a tf.function", is_graph, True, hint)

    shares = np.repeat(np.array(losses, "float32")[:, None] / 4, 4, axis=1)
    batches = tf.data.Dataset.from_tensor_slices((shares,)).repeat()
    iterator = iter(strategy.experimental_distribute_dataset(batches))
    for expected in (losses[:3], losses[3:]):
        worst = run(iterator, tf.constant(len(expected)))
        hint = "add up the replicas' shares at each step, and keep the largest of those sums."
        yield Trial(f"the worst of {expected}", worst, max(expected), hint)
    hint = "the step was traced more than once. Loop over tf.range(count)."
    yield Trial("traces of the step", len(copies) // 4, 1, hint)


def worker_batches(answer: Answer) -> Trials:
    for workers, replicas, global_batch in ((2, 2, 8), (2, 8, 16), (3, 3, 12)):
        contexts = [tf.distribute.InputContext(workers, n, replicas) for n in range(workers)]
        datasets = [answer(each, tf.data.Dataset.range(48), global_batch) for each in contexts]
        shape, expected = datasets[0].element_spec.shape.as_list(), [global_batch // replicas]
        hint = "a batch goes to one replica: ask context.get_per_replica_batch_size, and fix it."
        yield Trial(f"{workers} workers, {replicas} replicas: shape", shape, expected, hint)
        read = [int(row) for each in datasets for row in each.unbatch().take(48 // workers)]
        hint = "the workers cut up different orders, so their parts overlap. Shard first."
        yield Trial("  distinct examples of 48", len(set(read)), 48, hint)
        first = read[: 48 // workers]
        yield Trial("  shuffled", first != sorted(first), True, "keep the shuffle.")
