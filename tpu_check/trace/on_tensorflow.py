"""From one replica's step on TensorFlow to XLA's program for it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tpu_check import _internals
from tpu_check.errors import UsageError
from tpu_check.rules.finding import Finding, our_limit
from tpu_check.trace.isolation import build_by_calling, placeholders, with_spares
from tpu_check.trace.layouts import Layout, variable_bytes
from tpu_check.trace.lowered import LAYER_MARK, THE_LOSS, Exported, Lowered, Marks, Traced, mismatch

WHOLE_SLICE = False
NO_XLA = our_limit(
    "Not checked here: this build of TensorFlow, like the one for TPUs, has no XLA for the CPU.",
    "Run preflight on a CPU runtime or any machine with the ordinary build, or on the JAX backend.",
)


@contextlib.contextmanager
def unallocated() -> Iterator[None]:
    """New variables of one shape share memory that is never written, and so never resident."""

    @functools.cache
    def untouched(shape: tuple[int, ...], dtype: str) -> Any:
        is_float = dtype in ("float32", "bfloat16", "float16")
        return tf.raw_ops.Empty(shape=shape, dtype=dtype) if is_float else tf.zeros(shape, dtype)

    set_value = _internals.tensorflow_value_setter()
    with placeholders(lambda new: set_value(new, untouched(tuple(new.shape), new.dtype))):
        yield


@contextlib.contextmanager
def new_model(build: Callable[[], Any]) -> Iterator[Any]:
    _check_scope()
    with tf.device("/CPU:0"), unallocated():
        yield build()


def _check_scope() -> None:
    if tf.distribute.has_strategy():
        raise UsageError("Call preflight outside `with strategy.scope():`.")


@contextlib.contextmanager
def prepared(model: Any, specs: Any) -> Iterator[bool]:
    """A model on plain CPU variables, for a while. Yields whether `fit` could build it."""
    _check_scope()
    with model.distribute_strategy.scope():
        callable_on_batch = model.built or build_by_calling(model, specs)
    with contextlib.ExitStack() as undo, tf.device("/CPU:0"):
        variables = [*model.variables, *model.metrics_variables]
        for metric in keras.tree.flatten(_internals.given_metrics(model)):
            variables += getattr(metric, "variables", [])
        undo.enter_context(on_plain_variables(variables))
        undo.enter_context(with_spares(model))
        if type(model).train_step is keras.Model.train_step and callable_on_batch:
            with unallocated():  # Any other step builds its own.
                model.optimizer.build(model.trainable_variables)
        yield callable_on_batch


@contextlib.contextmanager
def on_plain_variables(variables: list[Any]) -> Iterator[None]:
    """XLA cannot trace a variable that a strategy made, so each gets a stand-in for a while."""
    with contextlib.ExitStack() as undo:
        for variable in {id(variable): variable for variable in variables}.values():
            value = variable.value
            if isinstance(value, tf.distribute.DistributedValues) or "CPU:0" not in value.device:
                with tf.device("/CPU:0"):
                    plain = tf.Variable(tf.zeros(value.shape, value.dtype), value.trainable)
                undo.enter_context(_internals.swapped_value(variable, plain))
        yield


def lower_model(model: Any, specs: Any, layout: Layout) -> Lowered | list[Finding]:
    return lower_function(model.train_step, (), specs, layout)


def lower_function(
    step: Callable[..., Any], bound: tuple[Any, ...], specs: Any, layout: Layout
) -> Lowered | list[Finding]:
    _check_scope()
    marks = Marks()
    flat_specs = [
        tf.TensorSpec(spec.shape, spec.dtype) for spec in keras.tree.flatten(specs) if spec
    ]

    @tf.function(jit_compile=True)
    def preflight_step(*flat: Any) -> Any:
        tensors = iter(flat)
        batch = [spec and next(tensors) for spec in keras.tree.flatten(specs)]
        return step(*bound, keras.tree.pack_sequence_as(specs, batch))

    @contextlib.contextmanager
    def tracing() -> Iterator[None]:
        as_written = tf.autograph.experimental.do_not_convert
        with marks.marking(tf.name_scope, as_written), tf.device("/CPU:0"):
            yield

    def export() -> Exported:
        with tracing():
            text = _portable(program_as(stage="stablehlo"))
        return Exported(text.encode(), text, identity=text)

    with tracing():
        try:
            traced = preflight_step.get_concrete_function(*flat_specs)
        except Exception as error:  # The step is the user's code, and can raise anything.
            if not re.search(r"symbolic (tf\.)?[Tt]ensor|'SymbolicTensor' .* 'numpy'", str(error)):
                raise mismatch(specs, error) from error
            message = "The step needs a tensor's value while it is being compiled."
            return [_unsupported(marks.failed_in, message, _fix(["PyFunc"], marks.failed_in))]
        if any(isinstance(v, tf.distribute.DistributedValues) for v in traced.variables):
            raise UsageError(
                "The step uses variables made in a strategy's scope. Build them outside it, or "
                "pass the compiled model instead of a function."
            )
        try:
            program_as = preflight_step.experimental_get_compiler_ir(*flat_specs)
            hlo = program_as(stage="hlo")
        except (ValueError, RuntimeError, tf.errors.OpError) as error:
            return _explain(str(error), traced.graph.as_graph_def(), marks)
    batch, summed = (
        list(range(len(flat_specs))),
        sum(map(variable_bytes, traced.trainable_variables)),
    )
    return Lowered(marks, Traced(hlo, batch, layout.mesh, layout.batch_axes, None, summed), export)


@functools.cache
def _has_xla() -> bool:
    doubled = tf.function(lambda x: x + x, jit_compile=True)
    try:
        doubled.experimental_get_compiler_ir(tf.TensorSpec([1]))(stage="stablehlo")
    except (ValueError, RuntimeError, tf.errors.OpError):
        return False
    return True


@functools.cache  # Each question searches the whole registry, and a graph repeats its ops.
def _has_xla_kernel(op: str) -> bool:
    return any("XLA" in device for device in _internals.kernel_devices(op))


def _portable(text: str) -> str:
    """Make the text acceptable to the TPU compiler, and the same for the same computation."""
    # TensorFlow's copies are identities that the compiler rejects; a same-type convert folds away.
    text = text.replace("mhlo.copy ", "stablehlo.convert ")
    text = re.sub(r'loc\("[^"]*":\d+:\d+[^)]*\)', "loc(unknown)", text)
    text = re.sub(
        r'loc\("([^"]*)"',
        lambda found: 'loc("{}"'.format(
            "/".join(m[0] for m in LAYER_MARK.finditer(found[1])) or "op"
        ),
        text,
    )
    names = re.findall(r"(?:module|func\.func private) @([\w.$-]+)", text)
    renamed = {name: f"f{number}" for number, name in enumerate(names)}
    return re.sub(r"@([\w.$-]+)", lambda found: "@" + renamed.get(found[1], found[1]), text)


def _unsupported(layer: str | None, message: str, fix: str) -> Finding:
    return Finding(layer, message, fix, kind="unsupported_op")


def missing_kernels(nodes: Any, graph: Any, marks: Marks) -> list[Finding]:
    """A finding for each layer with ops that XLA lacks, among these nodes of a GraphDef."""
    if not _has_xla():  # Asking also makes XLA register its kernels.
        return [NO_XLA]
    missing: dict[str | None, list[str]] = {}
    for name, op in _ops(nodes, {f.signature.name: f for f in graph.library.function}):
        if op != "Placeholder" and not _has_xla_kernel(op):
            missing.setdefault(marks.layer_at(name), []).append(op)
    return [
        _unsupported(
            layer, f"XLA cannot compile {', '.join(dict.fromkeys(ops))}.", _fix(ops, layer)
        )
        for layer, ops in missing.items()
    ]


def _explain(error: str, graph: Any, marks: Marks) -> list[Finding]:
    """XLA names only the first op that it lacks; its kernel registry knows the rest."""
    summary = error.removeprefix("Failed getting HLO text: ").split("\n")[0][:400]
    fix = "Use fixed shapes and numeric types here, or move this work into tf.data."
    rejected = _unsupported(marks.layer_at(error), f"XLA rejected the step: {summary}", fix)
    return missing_kernels(graph.node, graph, marks) or [rejected]


def _ops(nodes: Any, functions: dict[str, Any], caller: str = "") -> Iterator[tuple[str, str]]:
    for node in nodes:
        name = f"{caller}/{node.name}"
        if node.op in functions:  # A call of a function by its generated name.
            yield from _ops(functions[node.op].node_def, functions, name)
        else:
            yield name, node.op
        for attribute in node.attr.values():
            for function in (attribute.func, *attribute.list.func):
                if function.name in functions:
                    yield from _ops(functions[function.name].node_def, functions, name)


def _fix(ops: list[str], layer: str | None) -> str:
    kinds = " ".join(ops)
    if layer == THE_LOSS and "Print" not in kinds:  # It needs the outputs, so tf.data is no help.
        return "Rewrite this part of the loss with keras.ops, on tensors of fixed shape."
    if "PyFunc" in kinds:
        return "Python cannot run on a TPU. Rewrite it with keras.ops, or move it into tf.data."
    if "Print" in kinds:
        return "Return the values from the step, and print them outside it."
    if re.search("String|Lookup|Regex", kinds):
        return "Tokenise and look up first, in tf.data, and give the model integers."
    return (
        "Take this out of the model and apply it in tf.data with .map(), where it runs on the "
        "host. If gradients must pass through it, rebuild it from other ops."
    )
