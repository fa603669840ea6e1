"""The shapes and types of the batches that `fit` would feed, and what a TPU would object to."""

from dataclasses import dataclass, replace
from typing import Any

import keras

from tpu_check import _internals
from tpu_check.errors import UsageError
from tpu_check.report import Finding

ASK_FOR_DATA = "Pass data=, a batched dataset or arrays, to preflight in Python."
USUAL_TYPES = {"float32", "bfloat16", "int32", "int64", "int8", "uint8", "uint32", "bool"}


@dataclass(frozen=True)
class Spec:
    """One tensor of a batch. This stands in for `tf.TensorSpec`, as TensorFlow may be absent."""

    shape: tuple[int | None, ...] | None
    dtype: str
    kind: str = "Tensor"  # Or RaggedTensor, SparseTensor.

    @property
    def is_static(self) -> bool:
        return self.kind == "Tensor" and self.shape is not None and None not in self.shape[1:]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape or ())}"


def specs_from_model(model: Any) -> tuple[Any, Any]:
    """(inputs, labels), worked out from the model's inputs and its loss."""
    functional = _internals.functional_of(model) if isinstance(model, keras.Sequential) else model
    if not isinstance(functional, keras.Function):
        raise UsageError(f"The model has no keras.Input to read. {ASK_FOR_DATA}")
    inputs, outputs = functional.input, functional.output

    def label(output: Any, loss: Any) -> Spec:
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        function = _internals.function_of(loss)
        name = getattr(function, "__name__", type(function).__name__)
        if not getattr(function, "__module__", "").startswith("keras.") or name == "ctc":
            raise UsageError(f"The labels' shape does not follow from the loss. {ASK_FOR_DATA}")
        if name.startswith("sparse") or name == "circle":
            return Spec((None, *output.shape[1:-1]), "int32")
        return Spec((None, *output.shape[1:]), "float32")

    flat, loss = keras.tree.flatten(outputs), model.loss
    if isinstance(loss, dict) and not isinstance(outputs, dict):
        losses = [loss.get(name) for name in functional.output_names]
    else:
        losses = keras.tree.flatten(loss)
        losses *= len(flat) if len(losses) == 1 else 1
    if len(losses) != len(flat):
        raise UsageError(f"Not every output has a loss. {ASK_FOR_DATA}")
    labels = keras.tree.pack_sequence_as(outputs, list(map(label, flat, losses)))
    specs = keras.tree.map_structure(lambda x: Spec((None, *x.shape[1:]), x.dtype), inputs)
    return specs, labels


def names_of(specs: Any, prefix: str = "") -> list[str]:
    """What to call each tensor of a batch, such as "The input 'age'"."""
    names = []
    for path, _ in keras.tree.flatten_with_path(specs):
        role = "input"
        if isinstance(specs, tuple | list) and len(specs) <= 3:
            role, path = ("input", "label", "weight")[path[0]], path[1:]
        where = "/".join(str(step + 1 if isinstance(step, int) else repr(step)) for step in path)
        names.append(f"The {prefix}{role} {where}".strip())
    return names


def check_specs(specs: Any, prefix: str = "") -> list[Finding]:
    findings = []
    for name, spec in zip(names_of(specs, prefix), keras.tree.flatten(specs), strict=True):
        severity, is_our_limit, kind = "error", False, "unsupported_op"
        if spec is None:
            continue
        if spec.kind != "Tensor":
            message = f"{name} is a {spec.kind}; a TPU takes dense ones."
            fix = "Pad it to a fixed size in tf.data."
        elif not spec.is_static:  # No fault: XLA compiles for the shape that each batch has.
            message = f"{name} has the unknown shape {spec.shape}, so there is no step to check."
            fix, is_our_limit = ASK_FOR_DATA, True
        elif spec.dtype == "string":
            message = f"{name} holds strings, and a TPU has no string type."
            fix = "Tokenise or decode first, in tf.data, and give the model numbers."
        elif spec.dtype not in USUAL_TYPES:
            message = f"{name} is {spec.dtype}, which a TPU has to convert or emulate."
            fix, severity, kind = "Cast it to float32 or int32 in tf.data.", "warning", "precision"
        else:
            continue
        findings.append(Finding(None, message, fix, severity, is_our_limit, kind=kind))
    return findings


def with_batch(specs: Any, size: int) -> Any:
    def sized(spec: Any) -> Any:
        return spec and replace(spec, shape=(size, *spec.shape[1:]))

    return keras.tree.map_structure(sized, specs)
