"""Every private name of Keras, JAX and TensorFlow that this package uses. Each has a test.

A hosted runtime chooses its own versions, so each is looked up only where it is needed, and one
that has gone raises `VersionError`. Only compile/worker.py has others, and it pins its JAX.
Nothing is imported here at the top: a rehearsed script has to choose Keras's backend itself.
"""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from tpu_check.errors import VersionError

# Keras 3.16 has the first, and 3.13 the second.
JAX_NN_MODULES = ("keras.src.backend.jax.ops.nn", "keras.src.backend.jax.nn")
Patch = contextlib.AbstractContextManager[Any]


def _gone(name: str, library: str) -> VersionError:
    version = importlib.import_module(library).__version__
    return VersionError(
        f"tpu_check needs the private name {name}, which {library} {version} does not have. "
        f"Upgrade nbhelpers, which holds tpu_check, or install the {library} in its "
        "requirements.txt."
    )


def _private(owner: Any, name: str, library: str = "keras") -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _gone(name, library) from None


def _module(*names: str) -> Any:
    """The first of these that exists."""
    for name in names:
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    raise _gone(names[0], library=names[0].partition(".")[0])


def _keras() -> Any:
    return importlib.import_module("keras")


def _stored(owner: Any, name: str) -> Any:
    """An attribute that is about to be overwritten, which does nothing unless it is stored so."""
    if name not in vars(owner):
        raise _gone(name, "keras")
    return vars(owner)[name]


def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Patch:
    return mock.patch.object(owner, name, wrap(_private(owner, name)))


# Layers and models


def all_layers(model: Any) -> list[Any]:
    """The model and every layer inside it, however deeply nested."""
    return list(_private(model, "_flatten_layers")())


def own_trainable_variables(layer: Any) -> list[Any]:
    """Without those of the layers inside it. Freezing the layer does not empty the list."""
    return list(_private(layer, "_trainable_variables"))


def functional_of(sequential: Any) -> Any:
    """The Functional model that does a Sequential's work, or None if it has no input yet."""
    return _private(sequential, "_functional")


def symbolic_builder(model: Any) -> Callable[[Any], None]:
    """What `fit` calls with a batch, to make the variables of the loss and the metrics."""
    build = _private(model, "_symbolic_build")
    return lambda batch: build(data_batch=batch)


# What `compile` makes


def function_of(loss: Any) -> Any:
    """The function inside a built-in loss, or inside Keras's wrapper. Otherwise the loss itself."""
    wrapper = _private(_module("keras.src.losses.losses"), "LossFunctionWrapper")
    return _private(loss, "fn") if isinstance(loss, wrapper) else loss


def ignored_class(loss: Any) -> int | None:
    """The class that a built-in loss leaves out. `get_config` would import TensorFlow to say so."""
    ignored: int | None = _private(loss, "_fn_kwargs").get("ignore_class")
    return ignored


def given_metrics(model: Any) -> list[Any]:
    """The `metrics` and `weighted_metrics` that `compile` was given."""
    metrics = _stored(model, "_compile_metrics")
    if metrics is None:
        return []
    return [_private(metrics, "_user_metrics"), _private(metrics, "_user_weighted_metrics")]


def unbuilt_loss_and_metrics(model: Any) -> dict[str, Any]:
    """Fresh copies of what `compile` made, by the attribute of the model that holds each."""
    fresh = {}
    if (loss := _stored(model, "_compile_loss")) is not None:
        given = _private(loss, "_user_loss"), _private(loss, "_user_loss_weights")
        fresh["_compile_loss"] = type(loss)(*given, output_names=_private(loss, "output_names"))
    if (metrics := _stored(model, "_compile_metrics")) is not None:
        names = _private(metrics, "output_names")
        fresh["_compile_metrics"] = type(metrics)(*given_metrics(model), output_names=names)
    return fresh


def variables_known_to(optimizer: Any) -> list[Any]:
    """Those that it was built for."""
    return list(_private(optimizer, "_trainable_variables"))


# Variables


def wrapped_initialisation(wrap: Callable[[Any], Any]) -> Patch:
    """Replaces the function of a variable and its initializer that gives it its first value."""
    return _wrapped(_keras().Variable, "_initialize_with_initializer", wrap)


def tensorflow_value_setter() -> Callable[[Any, Any], None]:
    """A function that makes a new variable's `tf.Variable` from a tensor."""
    return _private(_keras().Variable, "_initialize")


def jax_value_setter() -> Callable[[Any, Any], None]:
    """A function that gives a new variable its layout, and an array that it leaves in place."""
    choose_layout = _private(_keras().Variable, "_initialize_layout")
    # A new variable has no value yet, so only a finished one can show that the name still holds.
    _stored(_keras().Variable(0.0, name="finished"), "_value")

    def set_value(variable: Any, value: Any) -> None:
        choose_layout(variable)
        variable._value = value

    return set_value


def stored_value(variable: Any) -> Any:
    """The variable's own array, whatever scope it is read in."""
    return _stored(variable, "_value")


def has_value(variable: Any) -> bool:
    """One that was made while a function was traced, or that failed to be made, has none."""
    return vars(variable).get("_value") is not None


def swapped_value(variable: Any, value: Any) -> Patch:
    _stored(variable, "_value")
    return mock.patch.dict(vars(variable), _value=value)


def sharding_of(variable: Any) -> Any:
    """JAX's sharding for a variable that was made under a distribution, or None."""
    if _keras().backend.backend() != "jax":
        return None
    layout = _private(variable, "_layout")
    is_in_keras_terms = isinstance(layout, _keras().distribution.TensorLayout)
    return _private(layout, "backend_layout") if is_in_keras_terms else layout


def layout_map_of(model_parallel: Any) -> Any:
    return _private(model_parallel, "_layout_map")


# Data


def data_adapter(x_y_and_weights: tuple[Any, ...], batch_size: int | None) -> Any:
    """What cuts any data that `fit` takes into batches, here in their own order."""
    adapters = _module("keras.src.trainers.data_adapters")
    return _private(adapters, "get_data_adapter")(*x_y_and_weights, batch_size)


def rows_as_numpy(array: Any, rows: slice) -> Any:
    """Some rows of whatever `fit` takes for an array, such as a DataFrame, as it reads them."""
    if array is None or isinstance(array, _module("numpy").ndarray):
        return array if array is None else array[rows]
    slicing = _module("keras.src.trainers.data_adapters.array_slicing")
    sliceable = _private(slicing, "convert_to_sliceable")(array)
    return _private(sliceable, "convert_to_numpy")(sliceable[rows])


def validation_split(arrays: Any, fraction: float) -> tuple[Any, Any]:
    slicing = _module("keras.src.trainers.data_adapters.array_slicing")
    return tuple(_private(slicing, "train_validation_split")(arrays, fraction))


def keep_tfds_offline() -> None:
    """Otherwise TFDS asks Google's storage about every data set, even one that is on disk."""
    storage = _module("tensorflow_datasets.core.utils.gcs_utils")
    _private(storage, "_is_gcs_disabled", "tensorflow_datasets")
    storage._is_gcs_disabled = True


# Kernels


def wrapped_cpu_lowering(primitive: Any, wrap: Callable[[Any], Any]) -> Patch:
    """Replaces the rule by which JAX writes one of its primitives for a CPU."""
    mlir = _module("jax._src.interpreters.mlir")
    for_cpu = _private(mlir, "_platform_specific_lowerings", "jax")["cpu"]
    if primitive not in for_cpu:
        raise _gone(f"_platform_specific_lowerings[{primitive}]", "jax")
    entry = for_cpu[primitive]
    wrapped = dataclasses.replace(entry, rule=wrap(_private(entry, "rule", "jax")))
    return mock.patch.dict(for_cpu, {primitive: wrapped})


def wrapped_jax_attention(wrap: Callable[[Any], Any]) -> Patch:
    """Replaces the function in which `keras.ops.dot_product_attention` and the layers all end."""
    return _wrapped(_module(*JAX_NN_MODULES), "dot_product_attention", wrap)


def wrapped_splash_kernel(wrap: Callable[[Any], Any]) -> Patch:
    """Replaces the function through which that one calls the splash kernel."""
    return _wrapped(_module(*JAX_NN_MODULES), "wrap_flash_attention", wrap)


def kernel_devices(op: str) -> list[str]:
    """The kinds of device for which TensorFlow has a kernel of this op."""
    registry = _module("tensorflow.python.framework.kernels")
    found = _private(registry, "get_registered_kernels_for_op", "tensorflow")(op)
    kernels = _private(found, "kernel", "tensorflow")
    return [_private(kernel, "device_type", "tensorflow") for kernel in kernels]
