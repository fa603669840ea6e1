"""The TensorFlow backend: strategies, and a loop of `strategy.run` inside one `tf.function`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbhelpers._errors import SetupError
from nbhelpers._internals import adam_averages
from nbhelpers.runtime.environment import DEMONSTRATION_REPLICAS

MODEL_SEES_GLOBAL_BATCH = False
CPU_EXPORT_OPTIONS: dict[str, Any] = {}
LEAST_FUSED_SIZE = 2**15  # For a smaller variable, the fused op's fixed cost outweighs its gain.


def start_devices(device: str, replicas: int) -> set[str]:
    _split_cpu(replicas)
    if device == "cpu" and tf.config.get_visible_devices("GPU"):
        try:
            tf.config.set_visible_devices([], "GPU")
        except RuntimeError as error:
            raise SetupError("TensorFlow already uses the GPU. Restart the kernel.") from error
    return {found.device_type.lower() for found in tf.config.get_visible_devices()}


def _split_cpu(replicas: int) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    existing = len(tf.config.get_logical_device_configuration(cpu) or [])
    if existing >= replicas:
        return
    # The split is final, so leave enough for demonstrations that need several replicas.
    count = max(replicas, DEMONSTRATION_REPLICAS)
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError as error:
        if replicas > 1:
            raise SetupError(
                f"TensorFlow has already started with {existing or 1} CPU device(s), so it cannot "
                f"have {replicas}. Restart the kernel, and connect before making any tensor."
            ) from error


def connect(kind: str, tpu_name: str, replicas: int) -> Any:
    return cpu_strategy(replicas) if kind == "cpu" else _accelerator_strategy(kind, tpu_name)


def local_cpu(index: int) -> str:
    """A logical CPU's full name. Once a pod is connected, a bare "/CPU:1" means its worker's."""
    return f"/job:localhost/replica:0/task:0/device:CPU:{index}"


@functools.cache
def cpu_strategy(replicas: int) -> Any:
    _split_cpu(replicas)
    return _mirrored([local_cpu(index) for index in range(replicas)])


def _mirrored(devices: list[str] | None) -> Any:
    # The default sums with collective ops, on CPUs and GPUs alike. With those, Keras's loop of
    # many steps fails: "You must feed a value".
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


@functools.cache  # Initialising a TPU a second time would wipe its variables.
def _accelerator_strategy(kind: str, tpu_name: str) -> Any:
    if kind == "gpu":
        return _mirrored(None)
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu_name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError, OSError, ImportError) as error:
        raise SetupError(
            f"Could not connect to the TPU {tpu_name!r}: {error}\n"
            "Check tpu_name, and run `nbhelpers doctor` to check the packages."
        ) from error


def strategy_of(model: Any) -> Any:
    return model.distribute_strategy


def is_chief(model: Any) -> bool:
    return bool(model.distribute_strategy.extended.should_checkpoint)


def divergence_advice(replicas: int, batch_size: int | None = None) -> str:
    if replicas == 1:
        return "To find the op, call tf.debugging.enable_check_numerics() and train a new model."
    share = f"{batch_size // replicas} rows" if batch_size else "its share"
    return (
        f"The per-replica batch matters too: on TensorFlow each of {replicas} replicas "
        f"computes the loss on only {share} of the batch, where a loss over pairs may find none. "
        "Try one replica, or a larger batch."
    )


class TrainSteps:
    """Runs `model.train_step` on the next batches. The count is a tensor, so it traces once."""

    def __init__(self, model: Any, batches: Any, steps: int, steps_per_execution: int) -> None:
        strategy = model.distribute_strategy
        if not isinstance(batches, tf.distribute.DistributedDataset):
            batches = strategy.experimental_distribute_dataset(batches)
        self._iterator = iter(batches)
        names: list[str] = []

        def train_step(batch: Any) -> Any:
            logs = {name: tf.cast(v, tf.float32) for name, v in model.train_step(batch).items()}
            names[:] = [name for name, value in logs.items() if value.shape.rank == 0]
            # One vector, because a loop must declare what it carries before the step is traced.
            return tf.stack([logs[name] for name in names])

        if model.jit_compile and strategy.num_replicas_in_sync == 1:  # As fit does.
            train_step = tf.function(train_step, jit_compile=True)

        @tf.function
        def train_steps(iterator: Any, count: Any) -> Any:
            logs, any_length = tf.zeros([0]), tf.TensorShape([None])
            for _ in tf.range(count):
                tf.autograph.experimental.set_loop_options(shape_invariants=[(logs, any_length)])
                shares = strategy.run(train_step, (next(iterator),))
                logs = strategy.reduce("MEAN", shares, axis=None)
            return {name: logs[index] for index, name in enumerate(names)}

        self._train_steps = train_steps

    def run(self, count: int) -> dict[str, Any]:
        """Queue `count` steps, and return the last one's scalar logs."""
        try:
            return dict(self._train_steps(self._iterator, tf.constant(count)))
        except tf.errors.OutOfRangeError as error:
            raise EOFError from error

    def write_back(self) -> None:
        """Nothing to do: TensorFlow updates variables in place."""


def predict_function(model: Any) -> Callable[[Any], Any]:
    strategy = model.distribute_strategy

    def share_of(x: Any, replica: int) -> Any:
        count = strategy.num_replicas_in_sync
        return tf.nest.map_structure(lambda column: tf.split(column, count)[replica], x)

    def joined(*shares: Any) -> Any:
        return tf.concat(shares, axis=0) if shares[0].shape.rank else shares[0]

    @tf.function
    def predict_batch(x: Any) -> Any:
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: share_of(x, context.replica_id_in_sync_group)
        )
        outputs = strategy.run(model.predict_step, ((spread,),))
        return tf.nest.map_structure(joined, *strategy.experimental_local_results(outputs))

    def predict_arrays(x: Any) -> Any:
        outputs = predict_batch(tf.nest.map_structure(tf.constant, x))
        return tf.nest.map_structure(np.asarray, outputs)

    return predict_arrays


def apply_adam(optimizer: Any, gradient: Any, variable: Any, learning_rate: Any) -> None:
    gradient = tf.convert_to_tensor(gradient)  # An embedding's is sparse.
    is_small = variable.shape.num_elements() < LEAST_FUSED_SIZE
    if is_small or optimizer.amsgrad or variable.dtype != tf.float32:
        keras.optimizers.Adam.update_step(optimizer, gradient, variable, learning_rate)
        return
    momentum, velocity = adam_averages(optimizer, variable)
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=momentum.value.handle,
        v=velocity.value.handle,
        beta1_power=optimizer.beta_1**step,
        beta2_power=optimizer.beta_2**step,
        lr=tf.cast(learning_rate, tf.float32),
        beta1=optimizer.beta_1,
        beta2=optimizer.beta_2,
        epsilon=optimizer.epsilon,
        grad=gradient,
    )
