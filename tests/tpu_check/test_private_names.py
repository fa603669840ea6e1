"""Each private name still does its job, and its loss is an error that says so."""

import ast
import contextlib
import importlib
import re
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
from conftest import BACKEND, ROOT, tiny_data, tiny_model
from keras import layers

import nbhelpers
import tpu_check
from tpu_check import _internals
from tpu_check.errors import VersionError

both_backends, on_jax = pytest.mark.both_backends, pytest.mark.jax
preflight = partial(tpu_check.preflight, batch_size=8, method="estimate")
WORKER = ROOT / "tpu_check" / "compile" / "worker.py"


@contextlib.contextmanager
def without(owner, name):
    """Takes a name from an object, a module, or a class and all that it inherits from."""
    holders = owner.__mro__ if isinstance(owner, type) else [owner]
    held = [(holder, vars(holder)[name]) for holder in holders if name in vars(holder)]
    assert held, f"{name} has gone already."
    for holder, _ in held:
        # Keras's own __delattr__ and __setattr__ would use the names that are being taken.
        (type if isinstance(holder, type) else object).__delattr__(holder, name)
    try:
        yield
    finally:
        for holder, value in held:
            (type if isinstance(holder, type) else object).__setattr__(holder, name, value)


def names_the_loss_of(name, library="keras"):
    version = importlib.import_module(library).__version__
    said = re.escape(f"{name}, which {library} {version} does not have. Upgrade")
    return pytest.raises(VersionError, match=said)


def model_parallel():
    mesh = keras.distribution.DeviceMesh((2, 4), ["batch", "model"])
    layout_map = keras.distribution.LayoutMap(mesh)
    layout_map[".*kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layout_map), layout_map


def dense():
    return keras.Sequential([keras.Input((4,)), layers.Dense(8)])


def private_names_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        elif isinstance(node, ast.keyword):
            names = [node.arg or ""]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value] if re.fullmatch(r"[\w.]+", node.value) else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", "")
            names = [f"{package}.{alias.name}" for alias in node.names]
        else:
            continue
        private = r"(^|\.)_[a-z]|keras(_hub)?\.src|tensorflow\.(python|core|compiler)|jaxlib"
        yield from (name for name in names if re.search(private, name))


def test_no_other_module_uses_a_private_name():
    files = set((ROOT / "tpu_check").rglob("*.py")) - {WORKER}
    found = {(file.name, name) for file in files for name in private_names_in(file)}
    documented_by_python = {"_exit", "_current_frames"}
    endings_in_hlo = {"_batch_dims", "_contracting_dims"}
    allowed = {"_internals.py", "tpu_check._internals", *documented_by_python, *endings_in_hlo}
    assert {(file, name) for file, name in found if not allowed & {file, name}} == set()


@on_jax
def test_rounding_names_the_loss_of_jaxs_rules():
    from jax._src.interpreters import mlir

    name = "_platform_specific_lowerings"
    with without(mlir, name), names_the_loss_of(name, "jax"), tpu_check.tpu_rounding():
        pass


def test_a_rehearsal_names_the_loss_of_what_reads_data():
    from keras.src.trainers import data_adapters
    from keras.src.trainers.data_adapters import array_slicing
    from tensorflow_datasets.core.utils import gcs_utils

    x, y = tiny_data(10)
    assert _internals.data_adapter((x, y, None), 4).num_batches == 3
    column = pd.Series(y)
    assert _internals.rows_as_numpy(column, slice(2, 5)).tolist() == y[2:5, None].tolist()
    with without(array_slicing, "convert_to_sliceable"), names_the_loss_of("convert_to_sliceable"):
        _internals.rows_as_numpy(column, slice(2, 5))
    assert len(_internals.validation_split((x, y), 0.2)[1][0]) == 2
    with without(data_adapters, "get_data_adapter"), names_the_loss_of("get_data_adapter"):
        _internals.data_adapter((x, y, None), 4)
    name = "train_validation_split"
    with without(array_slicing, name), names_the_loss_of(name):
        _internals.validation_split((x, y), 0.2)
    name = "_is_gcs_disabled"
    with without(gcs_utils, name), names_the_loss_of(name, "tensorflow_datasets"):
        _internals.keep_tfds_offline()


def test_importing_needs_no_private_name():
    tree = ast.parse((ROOT / "tpu_check" / "_internals.py").read_text())
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    of_libraries = [line for line in map(ast.unparse, imports) if re.search("keras|jax|flow", line)]
    assert of_libraries == []


@on_jax
def test_the_worker_finds_its_private_names():
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir

    assert set(private_names_in(WORKER)) == {
        *("jax._src.compiler", "jax._src.interpreters.mlir"),
        *("jax._src.lib.xla_client", "jax._src.lib.mlir.ir"),
    }
    used = [compiler.get_compile_options, mlir.make_ir_context, xla_client.DeviceList]
    assert all(map(callable, [*used, ir.Module.parse]))


@both_backends
def test_nested_layers_and_their_own_variables():
    inner = dense()
    model = keras.Sequential([keras.Input((4,)), inner])
    model.trainable = False
    assert {model, inner, inner.layers[0]} <= set(_internals.all_layers(model))
    assert _internals.own_trainable_variables(inner) == []
    assert len(_internals.own_trainable_variables(inner.layers[0])) == 2


@both_backends
def test_a_sequentials_functional_model():
    assert _internals.functional_of(dense()).output.shape == (None, 8)
    assert _internals.functional_of(keras.Sequential([layers.Dense(1)])) is None


@both_backends
def test_the_function_of_a_loss():
    function = keras.losses.sparse_categorical_crossentropy
    assert _internals.function_of(keras.losses.SparseCategoricalCrossentropy()) is function
    assert _internals.function_of(function) is function


@both_backends
def test_the_class_that_a_loss_ignores():
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=255)
    assert _internals.ignored_class(loss) == loss.get_config()["ignore_class"] == 255
    with without(loss, "_fn_kwargs"), names_the_loss_of("_fn_kwargs"):
        _internals.ignored_class(loss)


@both_backends
def test_spares_are_built_in_place_of_the_models_own_metrics():
    model = dense()
    model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mape"])
    assert _internals.given_metrics(model) == [["mae"], ["mape"]]
    before = len(model.metrics_variables)
    with mock.patch.dict(vars(model), _internals.unbuilt_loss_and_metrics(model)):
        _internals.symbolic_builder(model)((np.ones((2, 4)), np.ones((2, 8))))
        assert len(model.metrics_variables) == before + 4
    assert len(model.metrics_variables) == before


@both_backends
def test_a_placeholder_stands_for_the_initializer():
    with importlib.import_module(f"tpu_check.trace.on_{BACKEND}").new_model(
        lambda: keras.Variable("ones", (8, 8), "int32")
    ) as variable:
        assert np.array_equal(variable.value, np.zeros((8, 8)))


@both_backends
def test_an_optimizer_knows_the_variables_that_it_was_built_for():
    optimizer, kernel = keras.optimizers.SGD(), dense().weights[0]
    assert _internals.variables_known_to(optimizer) == []
    optimizer.build([kernel])
    assert [id(each) for each in _internals.variables_known_to(optimizer)] == [id(kernel)]
    with names_the_loss_of("_trainable_variables"):
        _internals.variables_known_to(SimpleNamespace())


@both_backends
def test_a_variable_has_no_value_until_it_is_initialised():
    with keras.StatelessScope():
        variable = keras.Variable("ones", (2,))
        assert not _internals.has_value(variable)
    assert _internals.has_value(variable)


@both_backends
def test_a_value_is_swapped_for_a_while():
    variable, other = keras.Variable(1.0), keras.Variable(2.0)
    with _internals.swapped_value(variable, other.value):
        assert variable.numpy() == 2
    assert variable.numpy() == 1


@on_jax
def test_a_layout_is_read_from_weights_and_from_placeholders():
    from tpu_check.trace.on_jax import new_model

    distribution, layout_map = model_parallel()
    assert _internals.layout_map_of(distribution) is layout_map
    with distribution.scope(), new_model(dense) as unallocated:
        assert tuple(_internals.sharding_of(unallocated.weights[0]).spec) == (None, "model")
    with distribution.scope():
        assert tuple(_internals.sharding_of(dense().weights[0]).spec) == (None, "model")
    assert _internals.sharding_of(dense().weights[0]) is None


def test_tensorflows_kernel_registry():
    assert "CPU" in _internals.kernel_devices("MatMul")


@both_backends
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (lambda model: keras.Layer, "_flatten_layers"),
        (lambda model: model, "_functional"),
        (lambda model: model.loss, "fn"),
        (lambda model: model, "_compile_loss"),
        (lambda model: model._compile_loss, "_user_loss"),
        (lambda model: model._compile_loss, "_user_loss_weights"),
        (lambda model: model._compile_loss, "output_names"),
        (lambda model: model, "_compile_metrics"),
        (lambda model: model._compile_metrics, "_user_metrics"),
        (lambda model: model._compile_metrics, "_user_weighted_metrics"),
        (lambda model: model._compile_metrics, "output_names"),
        (lambda model: sys.modules["keras.src.losses.losses"], "LossFunctionWrapper"),
        (lambda model: keras.Variable, "_initialize_with_initializer"),
    ],
)
def test_a_missing_name_is_an_error(owner, name):
    model = tiny_model(metrics=["accuracy"])
    # Keras's own code needs some of these, and after a renaming it would have the new name.
    uses = {
        "_flatten_layers": _internals.all_layers,
        "_compile_loss": _internals.unbuilt_loss_and_metrics,
        "_compile_metrics": _internals.given_metrics,
        "_initialize_with_initializer": lambda model: preflight(tiny_model),
    }
    with without(owner(model), name), names_the_loss_of(name):
        uses.get(name, preflight)(model)


@both_backends
def test_a_missing_list_of_variables_is_an_error():
    with names_the_loss_of("_trainable_variables"):
        _internals.own_trainable_variables(SimpleNamespace())


@both_backends
def test_a_renamed_value_is_not_assigned_in_silence():
    """Under this class the name can still be read and written, but nothing is stored under it."""
    moved = property(lambda self: self.moved, lambda self, value: vars(self).update(moved=value))
    with mock.patch.object(keras.Variable, "_value", moved, create=True):
        distributed = tiny_model(8)
        with names_the_loss_of("_value"):
            preflight(distributed)


@on_jax
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (lambda model: keras.Model, "_symbolic_build"),
        (lambda model: model.weights[0], "_layout"),
        (lambda model: keras.distribution.distribution(), "_layout_map"),
    ],
)
def test_a_missing_name_is_an_error_on_jax(owner, name):
    with model_parallel()[0].scope():
        model = dense()
        model.compile("sgd", "mse")
        with without(owner(model), name), names_the_loss_of(name):
            preflight(model)


@both_backends
def test_a_missing_way_to_fill_a_placeholder_is_an_error():
    name = "_initialize_layout" if BACKEND == "jax" else "_initialize"
    with without(keras.Variable, name), names_the_loss_of(name):
        preflight(tiny_model)


def test_the_kernel_registry_is_needed_only_to_explain_a_refusal(monkeypatch):
    import tensorflow as tf

    from tpu_check.trace import on_tensorflow

    on_tensorflow._has_xla_kernel.cache_clear()
    registry = "tensorflow.python.framework.kernels"
    monkeypatch.setitem(sys.modules, registry, None)
    assert preflight(tiny_model()).ok
    with names_the_loss_of(registry, "tensorflow"):
        preflight(lambda x: tf.numpy_function(np.abs, [x], x.dtype), data=tiny_data(8)[0])


@both_backends
def test_the_course_reports_it_as_a_fault_of_set_up():
    model = tiny_model()
    with without(model, "_functional"), pytest.raises(nbhelpers.SetupError, match="_functional"):
        nbhelpers.preflight(model)


@on_jax
def test_a_newer_jax_writes_its_step_for_the_compilers(monkeypatch):
    import jax

    from tpu_check.compile import compiler
    from tpu_check.trace.on_jax import serialized_for_compiler

    monkeypatch.setitem(compiler.PINS, "jax", "0.4.0")
    monkeypatch.setattr(compiler, "STABLEHLO_VERSION", "1.9.0")
    export = jax.export.export(jax.jit(lambda x: jax.numpy.linalg.qr(x).Q), platforms=["tpu"])
    step = serialized_for_compiler(export(np.eye(4, dtype="float32")))
    assert b"StableHLO_v1.9.0" in step
    assert "custom_call @Qr" in jax.export.deserialize(bytearray(step)).mlir_module()


@on_jax
def test_the_compilers_jax_reads_the_version_that_is_written_for_it():
    import jax
    from jaxlib.mlir.dialects import stablehlo

    from tpu_check.compile import compiler

    if jax.__version__ != compiler.PINS["jax"]:
        pytest.skip("Only the compiler's jax knows what it reads.")
    assert stablehlo.get_current_version() == compiler.STABLEHLO_VERSION
