"""The JAX backend: Keras distributions, and one compiled loop over the model's stateless step."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from nbhelpers._errors import DataError, SetupError
from nbhelpers.runtime import environment

MODEL_SEES_GLOBAL_BATCH = True
# By default a SavedModel is compiled for this machine's accelerator, and runs on nothing else.
CPU_EXPORT_OPTIONS = {
    "jax2tf_kwargs": {"native_serialization_platforms": ("cpu",), "with_gradient": False}
}
# A call's batches wait in device memory. Larger ones make steps too long to gain from fusing.
MOST_STACKED_BYTES = 256 * 2**20
apply_adam = keras.optimizers.Adam.update_step  # XLA fuses it.


class DataParallel(keras.distribution.DataParallel):
    """Keras's distribution, with the members of a TensorFlow strategy that the lessons share."""

    @property
    def num_replicas_in_sync(self) -> int:
        return int(self.device_mesh.devices.size)

    def distribute_datasets_from_function(self, host_dataset: Callable[[Any], Any]) -> Any:
        """Call a function that batches for one replica, and join its batches for this host."""
        import tensorflow as tf

        replicas, hosts = self.num_replicas_in_sync, jax.process_count()
        shares = host_dataset(tf.distribute.InputContext(hosts, jax.process_index(), replicas))
        groups = shares.batch(replicas // hosts, drop_remainder=True)

        def joined(group: Any) -> Any:
            return tf.reshape(group, [-1, *group.shape[2:]])

        return groups.map(lambda *parts: tf.nest.map_structure(joined, parts))


def start_devices(device: str, replicas: int) -> set[str]:
    try:
        with environment.without_import_banner():
            import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")  # Here TensorFlow only reads data.
    except (ImportError, RuntimeError):  # It is absent, or the reader has already started it.
        pass
    try:
        if platforms := os.getenv("JAX_PLATFORMS"):  # JAX read it on import, maybe before set-up.
            jax.config.update("jax_platforms", platforms)
        _split_cpu(replicas)
        return {"cpu", jax.default_backend()}
    except RuntimeError as error:
        raise SetupError(f"JAX cannot start its devices: {error}\nRestart the kernel.") from error


def _split_cpu(replicas: int) -> None:
    if jax.config.jax_num_cpu_devices >= replicas:
        return
    count = max(replicas, environment.DEMONSTRATION_REPLICAS)
    environment.reserve_jax_threads(count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        # JAX has started, as a look at jax.devices() makes it. With no accelerator open and no
        # array to lose, it can start again. Otherwise cpu_strategy will say so if it matters.
        if jax.default_backend() == "cpu" and not jax.live_arrays():
            jax.extend.backend.clear_backends()
            cpu_strategy.cache_clear()
            jax.config.update("jax_num_cpu_devices", count)


def connect(kind: str, tpu_name: str, replicas: int) -> DataParallel:
    strategy = cpu_strategy(replicas) if kind == "cpu" else DataParallel(devices=jax.devices(kind))
    keras.distribution.set_distribution(strategy)
    return strategy


@functools.cache
def cpu_strategy(replicas: int) -> DataParallel:
    return DataParallel(devices=require_cpu_devices(replicas)[:replicas])


def require_cpu_devices(count: int, exactly: bool = False) -> list[Any]:
    _split_cpu(count)
    try:
        devices = list(jax.devices("cpu"))
    except RuntimeError:  # It started under JAX_PLATFORMS=tpu.
        devices = []
    if len(devices) < count or (exactly and len(devices) > count):
        raise SetupError(
            f"JAX has already started with {len(devices)} CPU device(s), so it cannot have "
            f"{count}. Restart the kernel, and run set-up before any other use of JAX."
        )
    return devices


def strategy_of(model: Any) -> DataParallel:
    """A distribution over the devices that hold the model, which need not be Keras's default."""
    if model.built and model.variables:
        sharding = model.variables[0].value.sharding
        on_mesh = isinstance(sharding, NamedSharding)
        devices = sharding.mesh.devices.flat if on_mesh else sharding.device_set
    elif default := keras.distribution.distribution():  # Where its variables are going to be.
        devices = default.device_mesh.backend_mesh.devices.flat
    else:
        devices = jax.devices()[:1]
    return DataParallel(devices=list(devices))


def is_chief(model: Any) -> bool:
    return bool(jax.process_index() == 0)


def divergence_advice(replicas: int, batch_size: int | None = None) -> str:
    return 'To find the op, call jax.config.update("jax_debug_nans", True) and train again.'


def _mesh_of(model: Any) -> Any:
    if jax.process_count() > 1:
        raise SetupError("Under JAX, train and predict drive one process. On several, use fit.")
    return strategy_of(model).device_mesh.backend_mesh


class TrainSteps:
    """Runs `model.train_step` on the next batches, which reach the device in stacks.

    The model's variables are out of date, and must not be read, from `run` until `write_back`.
    """

    def __init__(self, model: Any, batches: Any, steps: int, steps_per_execution: int) -> None:
        mesh = _mesh_of(model)
        self._variables = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        self._shardings = jax.tree.map(lambda v: _sharding_on(mesh, v.value), self._variables)
        self._state: Any = None
        batch = keras.tree.map_structure(_described, batches.element_spec)
        batch_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(batch))
        self._length = max(min(steps, steps_per_execution, MOST_STACKED_BYTES // batch_bytes), 1)

        step = jax.jit(model.train_step)
        program = functools.partial(loop_steps, step)
        # XLA's CPU convolutions are several times slower inside a loop than outside one.
        if mesh.devices.flat[0].platform == "cpu" and _convolves(step, self._read_state(), batch):
            self._length, program = 1, functools.partial(_single_step, step)
        self._program = jax.jit(program, donate_argnums=0, out_shardings=(None, self._shardings))

        by_rows = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names[0]))
        sparse = _sparse_losses(model, self._read_state(), batch)
        self._stacks = _stacks_on_device(batches.take(steps), self._length, by_rows, sparse)
        self._stack, self._size, self._used = None, 0, 0

    def _read_state(self) -> Any:
        values = jax.tree.map(lambda variable: variable.value, self._variables)
        return jax.device_put(values, self._shardings)

    def _send_next_stack(self) -> None:
        (self._stack, self._size), self._used = next(self._stacks, (None, 0)), 0

    def run(self, count: int) -> dict[str, Any]:
        """Queue `count` steps, and return the last one's scalar logs."""
        if self._state is None:
            self._state = self._read_state()
        if self._stack is None:
            self._send_next_stack()
        logs: dict[str, Any] = {}
        while count:
            if self._stack is None:
                raise EOFError
            begin, end = self._used, min(self._used + count, self._size)
            jax.block_until_ready(logs)  # Or the stacks of queued calls would fill the device.
            logs, self._state = self._program(self._state, self._stack, begin, end)
            self._used, count = end, count - (end - begin)
            if end == self._size:
                self._send_next_stack()  # The call was only queued, so this overlaps with it.
        return {name: value for name, value in logs.items() if value.ndim == 0}

    def write_back(self) -> None:
        if self._state is not None:
            jax.tree.map(lambda variable, new: variable.assign(new), self._variables, self._state)
            self._state = None


def loop_steps(step: Any, state: Any, stack: Any, begin: Any, end: Any) -> Any:
    """Apply `step` to the batches of a stack from `begin` up to `end`.

    One program serves every count. A second one for the remainder would round differently, and
    then a resumed run would drift away from an unbroken one.
    """

    def step_at(index: Any, carried: Any) -> Any:
        return step(carried[1], jax.tree.map(lambda batches: batches[index], stack))

    logs, _ = jax.eval_shape(step_at, 0, (None, state))
    no_logs = jax.tree.map(lambda log: np.zeros(log.shape, log.dtype), logs)
    return jax.lax.fori_loop(begin, end, step_at, (no_logs, state))


def _single_step(step: Any, state: Any, stack: Any, begin: Any, end: Any) -> Any:
    return step(state, jax.tree.map(lambda batches: batches[0], stack))


def _described(spec: Any) -> Any:
    if not spec.shape.is_fully_defined():
        raise DataError(
            f"JAX compiles for fixed shapes, and the batches hold one of {spec.shape}. Pad or "
            "resize in tf.data, and declare the shape with tf.ensure_shape."
        )
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype.as_numpy_dtype)


def _convolves(step: Any, state: Any, batch: Any) -> bool:
    return jax.lax.conv_general_dilated_p.name in str(step.trace(state, batch).jaxpr)


def _sharding_on(mesh: Any, value: Any) -> Any:
    """Where a variable already is, if that is across this mesh; otherwise a copy on each device."""
    spread = value.sharding.device_set == set(mesh.devices.flat) and mesh.size > 1
    return value.sharding if spread else NamedSharding(mesh, PartitionSpec())


def _sparse_losses(model: Any, state: Any, batch: Any) -> dict[int, tuple[int, Any]]:
    """For each array of class numbers, by position: the count of classes, and one to ignore."""
    losses = [keras.losses.get(each) for each in keras.tree.flatten(model.loss)]
    function = keras.losses.sparse_categorical_crossentropy
    options: dict[int, Any] = {
        at: {} if loss is function else loss.get_config()
        for at, loss in enumerate(losses)
        if loss is function or isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
    }
    if not options:
        return {}
    outputs = jax.eval_shape(model.predict_step, state[:2], batch)[0]
    nests = model.loss, outputs, keras.utils.unpack_x_y_sample_weight(batch)[1]
    if len({(isinstance(nest, dict), len(jax.tree.leaves(nest))) for nest in nests}) > 1:
        return {}  # Only Keras knows which labels go with which output.
    shapes = [output.shape for output in jax.tree.leaves(outputs)]
    return {at: (shapes[at][o.get("axis", -1)], o.get("ignore_class")) for at, o in options.items()}


def _check_labels(stack: Any, sparse: dict[int, tuple[int, Any]]) -> None:
    """JAX gives a class number that is out of range a loss of 0, where TensorFlow refuses it."""
    _, labels, weights = map(jax.tree.leaves, keras.utils.unpack_x_y_sample_weight(stack))
    for at, (classes, ignored) in sparse.items():
        is_wrong = (labels[at] < 0) | (labels[at] >= classes)
        if ignored is not None:  # NumPy would compare with None one label at a time.
            is_wrong &= labels[at] != ignored
        if len(weights) == len(labels) and weights[at].shape == is_wrong.shape:
            is_wrong &= weights[at] != 0
        if is_wrong.any():
            raise DataError(
                f"A label is {labels[at][is_wrong][0]}, and the model's classes go from 0 to "
                f"{classes - 1}. Renumber the labels, or give the loss an ignore_class."
            )


def _stacks_on_device(batches: Any, length: int, sharding: Any, sparse: Any) -> Iterator[Any]:
    """Stacks of `length` batches, each with the number that are real: the last is padded."""
    import tensorflow as tf

    # Closing an iterator can wait a minute for its autotuning thread. AUTOTUNE stays parallel.
    options = tf.data.Options()
    options.autotune.enabled = False
    for stack in batches.batch(length).prefetch(1).with_options(options).as_numpy_iterator():
        _check_labels(stack, sparse)
        size = len(jax.tree.leaves(stack)[0])
        if size < length:
            stack = jax.tree.map(lambda x: np.resize(x, (length, *x.shape[1:])), stack)
        yield jax.device_put(stack, sharding), size


def predict_function(model: Any) -> Callable[[Any], Any]:
    mesh = _mesh_of(model)
    by_rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    predict_step = jax.jit(lambda state, x: model.predict_step(state, (x,))[0])

    def predict_arrays(x: Any) -> Any:
        if not model.built:
            model(jax.tree.map(lambda column: column[:1], x))
        variables = (model.trainable_variables, model.non_trainable_variables)
        state = jax.tree.map(lambda variable: variable.value, variables)
        outputs = predict_step(state, jax.device_put(x, by_rows))
        return keras.tree.map_structure(np.asarray, outputs)

    return predict_arrays
