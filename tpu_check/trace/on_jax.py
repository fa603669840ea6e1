"""From a step on JAX to a program for a whole slice, without allocating its state."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.extend.mlir
import keras
import numpy as np

from tpu_check import _internals
from tpu_check.compile import compiler
from tpu_check.errors import UsageError, VersionError
from tpu_check.rules import attention
from tpu_check.rules.finding import Finding, our_limit
from tpu_check.trace import layouts
from tpu_check.trace.isolation import build_by_calling, placeholders, with_spares
from tpu_check.trace.layouts import Layout
from tpu_check.trace.lowered import THE_LOSS, Exported, Lowered, Marks, Traced, mismatch, plain_text

WHOLE_SLICE = True
# What JAX raises when a step needs a value, or a shape, that is not known until it runs.
NEEDS_VALUES = re.compile(
    r"Concretization\w+Error|Tracer\w+ConversionError|NonConcrete\w+Error|Shapes must be 1D"
)
READS_A_METRIC = (
    "'NoneType' object is not callable"  # Keras looks for an emptied one's initializer.
)
METRIC_IN_A_LAYER = Finding(
    None,
    "It updates a metric inside call(), and on JAX fit crashes on that.",
    "Return the value from the model, and update the metric in compute_loss or compute_metrics.",
    kind="crash",
)


@contextlib.contextmanager
def unallocated() -> Iterator[None]:
    """Each new variable is one zero, viewed in the variable's shape, which takes no memory.

    Building inside `jax.eval_shape` would do the same, but would also turn the constants that
    layers keep, such as positions and masks, into placeholders that the step cannot use.
    """
    with _without_distribution():  # This makes a variable, which a layout map might match.
        set_value = _internals.jax_value_setter()

    def fill(variable: Any) -> None:
        set_value(variable, np.broadcast_to(np.zeros((), _dtype_of(variable)), variable.shape))

    with placeholders(fill), _traced_as_zeros():
        yield


def _traced_as_zeros() -> contextlib.AbstractContextManager[Any]:
    """Keras finds a layer's output shape by tracing it, in a StatelessScope.

    Colab's jax 0.7.2 copies every NumPy array that a trace meets, so each view would grow to its
    full size. Zeros that are made inside the trace take no memory on any version.
    """
    value_in = keras.StatelessScope.get_current_value

    def value_or_zeros(scope: Any, variable: Any) -> Any:
        value = value_in(scope, variable)
        stored = _internals.stored_value(variable)
        is_view_of_one_zero = isinstance(stored, np.ndarray) and set(stored.strides) == {0}
        if value is None and is_view_of_one_zero:
            return jax.numpy.zeros(stored.shape, stored.dtype)
        return value

    return mock.patch.object(keras.StatelessScope, "get_current_value", value_or_zeros)


@contextlib.contextmanager
def new_model(build: Callable[[], Any]) -> Iterator[Any]:
    before = keras.distribution.distribution()
    try:
        with unallocated():
            with attention.accepting_tpu_options():
                model = build()
            yield model
    finally:  # The function may have set one.
        keras.distribution.set_distribution(before)


@contextlib.contextmanager
def prepared(model: Any, specs: Any) -> Iterator[bool]:
    """A model with every variable that its step needs. Yields whether `fit` could build it."""
    with attention.accepting_tpu_options():
        callable_on_batch = model.built or build_by_calling(model, specs)
    if not model.weights:
        raise UsageError("The model has no weights yet. Build it, or each of its parts, first.")
    with _without_distribution(), with_spares(model, keep_built=True):
        if not model.optimizer.built:
            with unallocated():
                model.optimizer.build(model.trainable_variables)
        build_loss_and_metrics = _internals.symbolic_builder(model)
        # A custom step may need none of what this builds. Any other meets the fault when traced.
        with (
            attention.accepting_tpu_options(),
            contextlib.suppress(Exception),
            mock.patch.dict(vars(model), built=True),
        ):
            build_loss_and_metrics(specs)
        yield callable_on_batch


@contextlib.contextmanager
def _without_distribution() -> Iterator[None]:
    """Its devices are this machine's, and must not be written into the program."""
    before = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(before)


def _described(each: Any) -> Any:
    if each is None:
        return None
    dtype = each.dtype if hasattr(each, "sharding") else jax.numpy.dtype(each.dtype)
    return jax.ShapeDtypeStruct(each.shape, jax.dtypes.canonicalize_dtype(dtype, True))


def lower_model(model: Any, specs: Any, layout: Layout) -> Lowered | list[Finding]:
    weights = [*model.trainable_variables, *model.non_trainable_variables]
    axes = [layout.weights.get(id(weight), []) for weight in weights]
    axes += layouts.slot_axes(model.optimizer.variables, weights, layout)
    axes += [[]] * len(model.metrics_variables)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([jax.ShapeDtypeStruct(v.shape, _dtype_of(v)) for v in group] for group in groups)
    with contextlib.ExitStack() as undo:
        for variable in model.metrics_variables:  # As fit does, so that only the state has them.
            undo.enter_context(_internals.swapped_value(variable, None))
        return _lower(model.train_step, state, axes, specs, layout, returns_state=True)


def _dtype_of(variable: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(jax.numpy.dtype(variable.dtype))


def lower_function(
    step: Callable[..., Any], bound: tuple[Any, ...], specs: Any, layout: Layout
) -> Lowered | list[Finding]:
    """`bound` are arguments that go before the batch. Their arrays are the step's state."""
    leaves, structure = jax.tree.flatten(bound)
    is_array = [isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves]

    def as_train_step(state: list[Any], batch: Any) -> Any:
        arrays = iter(state)
        merged = [
            next(arrays) if array else leaf for leaf, array in zip(leaves, is_array, strict=True)
        ]
        return None, step(*jax.tree.unflatten(structure, merged), batch)

    state = [_described(leaf) for leaf, array in zip(leaves, is_array, strict=True) if array]
    # If the step is jitted and has been traced before, its Python would not run, or be watched.
    jax.clear_caches()
    with _without_distribution():
        return _lower(as_train_step, state, [[]] * len(state), specs, layout, returns_state=False)


def serialized_for_compiler(exported: "jax.export.Exported") -> bytes:
    """A jax that is newer than the compiler's writes custom calls in a form that it cannot read."""
    compilers_jax = tuple(map(int, compiler.PINS["jax"].split(".")))
    if jax.__version_info__ > compilers_jax:
        module = jax.extend.mlir.serialize_portable_artifact(
            exported.mlir_module(), compiler.STABLEHLO_VERSION, use_mixed_serialization=True
        )
        exported = dataclasses.replace(exported, mlir_module_serialized=module)
    return bytes(exported.serialize())


def _lower(
    step: Any, state: Any, axes: list[Any], specs: Any, layout: Layout, returns_state: bool
) -> Lowered | list[Finding]:
    marks = Marks()
    flat_state, state_structure = jax.tree.flatten(state)
    flat_batch, batch_structure = jax.tree.flatten(keras.tree.map_structure(_described, specs))

    def flat_step(state: list[Any], batch: list[Any]) -> Any:
        batch = jax.tree.unflatten(batch_structure, batch)
        logs, state = step(jax.tree.unflatten(state_structure, state), batch)
        state = jax.tree.leaves(state)
        if returns_state and len(state) != len(flat_state):
            raise ValueError("train_step must return its logs, and a state like the one it took.")
        return jax.tree.leaves(logs), state

    try:
        with marks.marking(jax.named_scope), attention.watching(_head_shards(layout)) as findings:
            traced = jax.jit(flat_step, keep_unused=True).trace(flat_state, flat_batch)
    except VersionError:
        raise
    except Exception as error:  # The step is the user's code, and can raise anything.
        if marks.failed_in and READS_A_METRIC in str(error):
            return [*findings, dataclasses.replace(METRIC_IN_A_LAYER, layer=marks.failed_in)]
        if not NEEDS_VALUES.search(f"{error!r} {error}"):  # Keras may have changed its type.
            raise mismatch(specs, error) from error
        return [*findings, _needs_values(error, marks.failed_in)]
    try:
        hlo = hlo_for_a_tpu(traced)
    except (NotImplementedError, ValueError) as error:
        return [*findings, not_exported(error)]

    def export() -> Exported | Finding:
        try:
            with (
                _without_distribution(),
                marks.marking(jax.named_scope),
                attention.accepting_tpu_options(),
            ):
                exporter = jax.export.export(jax.jit(flat_step), platforms=["tpu"])
                exported = exporter(flat_state, flat_batch)
            compiler.need_flatbuffers()
            step, text = serialized_for_compiler(exported), exported.mlir_module()
        except (NotImplementedError, ValueError) as error:
            return not_exported(error)
        identity = re.sub(r"(?m)^#loc.*\n| loc\(.*?\)(?=[,)\n])", "", text)
        identity += " ".join(type(layer).__name__ for layer in marks.layers)
        plan = {
            "mesh": list(layout.mesh.values()),
            "axes": list(layout.mesh),
            "state": axes,
            "batch": [[layout.batch_axes]] * len(flat_batch),
            "returns_state": returns_state,
        }
        return Exported(step, text, identity, plan)

    batch = list(range(len(flat_state), len(flat_state) + len(flat_batch)))
    program = Traced(hlo, batch, layout.mesh, layout.batch_axes, axes)
    return Lowered(marks, program, export, findings)


def hlo_for_a_tpu(traced: "jax.stages.Traced") -> str:
    try:
        lowered = traced.lower(lowering_platforms=("tpu",))
    except (NotImplementedError, ValueError):
        if not re.search("callback|debug_print", str(traced.jaxpr)):
            raise
        lowered = traced.lower()  # JAX writes a call to Python only for the devices that it has.
    return str(lowered.as_text("hlo", debug_info=True))


def _head_shards(layout: Layout) -> int:
    """Keras goes by the axis's name. That of "fsdp" is ours, and the reader's may differ."""
    return 1 if "model" in layout.batch_axes else layout.mesh.get("model", 1)


def _needs_values(error: Exception, layer: str | None) -> Finding:
    lines = [line.strip() for line in plain_text(error).splitlines() if line.strip()]
    said = next((line for line in lines if not line.startswith("Exception encountered")), "")
    fix = "Use keras.ops instead of NumPy and Python's `if`, and keras.ops.where instead of a mask"
    fix += "." if layer == THE_LOSS else ", or move this work into tf.data."
    message = f"The step needs a tensor's value while it is being compiled. {said[:200]}"
    return Finding(layer, message, fix, kind="unsupported_op")


def not_exported(error: Exception) -> Finding:
    said = plain_text(error)[:300]
    if "callback" in said or "specified backend" in said:
        message = (
            "The step calls back into Python, which a TPU allows but preflight cannot compile."
        )
        fix = "Take out the callback or jax.debug.print for this check. It stalls a TPU too."
        return our_limit(message, fix)
    if "not found for platform tpu" in said or "only implemented on the CPU" in said:
        fix = "Rebuild it from other ops, or move it to the host."
        message = f"JAX has no TPU version of an op in the step: {said}"
        return Finding(None, message, fix, kind="unsupported_op")
    message = f"JAX could not export the step for the compiler: {said}"
    return our_limit(message, "Try it on a TPU, which may accept it.")
