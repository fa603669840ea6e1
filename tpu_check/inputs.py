"""The shapes and types of the batches that `fit` would feed, and what a TPU would object to."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from nbhelpers._errors import ParameterError
from tpu_check.report import Finding

ASK_FOR_DATA = "Pass data=, a batched dataset or arrays, to nbhelpers.preflight in Python."
USUAL_TYPES = {"float32", "bfloat16", "int32", "int64", "int8", "uint8", "uint32", "bool"}
PEEKED_BATCHES = 4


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


@dataclass
class Batch:
    specs: Any
    size: int | None = None  # Where the data has one.
    findings: list[Finding] = field(default_factory=list)


def batch_from_model(model: Any) -> Batch:
    """(inputs, labels), worked out from the model's inputs and its loss."""
    try:
        functional = model._functional if isinstance(model, keras.Sequential) else model
        inputs, outputs = functional._inputs_struct, functional._outputs_struct
    except AttributeError:
        raise ParameterError(f"The model has no keras.Input to read. {ASK_FOR_DATA}") from None

    def label(output: Any, loss: Any) -> Spec:
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        function = getattr(loss, "fn", loss)
        name = getattr(function, "__name__", type(function).__name__)
        if not getattr(function, "__module__", "").startswith("keras.") or name == "ctc":
            raise ParameterError(f"The labels' shape does not follow from the loss. {ASK_FOR_DATA}")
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
        raise ParameterError(f"Not every output has a loss. {ASK_FOR_DATA}")
    labels = keras.tree.pack_sequence_as(outputs, list(map(label, flat, losses)))
    specs = keras.tree.map_structure(lambda x: Spec((None, *x.shape[1:]), x.dtype), inputs)
    return Batch((specs, labels))


def batch_from_data(data: Any, model: Any) -> Batch:
    # A KerasHub task tokenises inside fit(), on the host, before its step sees anything.
    preprocess = model.preprocess_samples if getattr(model, "preprocessor", None) else None
    if hasattr(data, "element_spec") and hasattr(data, "take"):
        return _from_dataset(data.map(preprocess) if preprocess else data)
    if isinstance(data, keras.utils.PyDataset):
        batch = _from_arrays(first := data[0])
        return replace(batch, size=len(keras.tree.flatten(first)[0]))
    if preprocess:
        parts = data if isinstance(data, tuple) else (data,)
        data = preprocess(*(_first_rows(part) for part in parts))
    return _from_arrays(data)


def _first_rows(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _first_rows(column) for name, column in part.items()}
    return part[:2]


def _from_arrays(data: Any) -> Batch:
    """A whole data set or one batch: their first axis is the examples either way."""

    def described(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: described(column) for name, column in part.items()}
        if isinstance(part, tuple) or (
            isinstance(part, list) and part and hasattr(part[0], "shape")
        ):
            return type(part)(map(described, part))
        if part is None:
            return None
        array = part if hasattr(part, "dtype") and hasattr(part, "shape") else np.asarray(part)
        if not len(array.shape):
            raise ParameterError(
                f"data must be a batched tf.data.Dataset, or arrays as (x, y), not {data!r:.80}."
            )
        dtype = str(getattr(array.dtype, "name", array.dtype))
        if dtype.startswith(("str", "bytes", "object")):
            dtype = "string"
        elif dtype.startswith("float"):  # fit() casts arrays, though not datasets.
            dtype = keras.config.floatx()
        return Spec((None, *array.shape[1:]), dtype)

    return Batch(described(data))


def _from_dataset(data: Any) -> Batch:
    def described(spec: Any) -> Spec:
        shape = None if spec.shape.rank is None else tuple(spec.shape)
        return Spec(shape, spec.dtype.name, type(spec).__name__.removesuffix("Spec"))

    specs = keras.tree.map_structure(described, data.element_spec)
    flat = keras.tree.flatten(specs)
    shapes = [spec.shape for spec in flat if spec.shape is not None]
    if () in shapes or len({shape[0] for shape in shapes} - {None}) > 1:
        raise ParameterError("data is not batched. Add .batch(n, drop_remainder=True).")
    batch = Batch(specs, next((shape[0] for shape in shapes if shape[0]), None))
    whole_batches = batch.size is not None
    dense = all(spec.kind == "Tensor" for spec in flat)
    if dense and not (whole_batches and all(spec.is_static for spec in flat)):
        _fill_in_from_first_batches(batch, data)
    if not whole_batches:
        message = (
            "The data's last batch may be short, and only whole batches were checked. A TPU must "
            "pad that one or compile again, and some ops that read the batch's size then fail."
        )
        batch.findings.append(Finding(None, message, "Batch with drop_remainder=True.", "warning"))
    return batch


def _fill_in_from_first_batches(batch: Batch, data: Any) -> None:
    """Windows, generators and py_function leave shapes open that never really vary."""
    peeked = itertools.islice(data.take(PEEKED_BATCHES), PEEKED_BATCHES)
    seen = [[tuple(tensor.shape) for tensor in keras.tree.flatten(each)] for each in peeked]
    if not seen or () in seen[0]:
        return
    batch.size = batch.size or seen[0][0][0]
    filled = []
    for index, (path, spec) in enumerate(keras.tree.flatten_with_path(batch.specs)):
        rest = {shapes[index][1:] for shapes in seen}
        if not spec.is_static and len(rest) == 1:
            shape = rest.pop()
            spec = replace(spec, shape=(None, *shape))
            message = (
                f"{_name(path, batch.specs)} has an open shape. It was checked as "
                f"{shape}, which the first {len(seen)} batches have. Another would compile again."
            )
            batch.findings.append(
                Finding(None, message, "Declare it with tf.ensure_shape.", "warning")
            )
        filled.append(spec)
    batch.specs = keras.tree.pack_sequence_as(batch.specs, filled)


def _name(path: tuple[Any, ...], specs: Any) -> str:
    role = "input"
    if isinstance(specs, tuple | list) and len(specs) <= 3:
        role, path = ("input", "label", "weight")[path[0]], path[1:]
    where = "/".join(str(step + 1 if isinstance(step, int) else repr(step)) for step in path)
    return f"The {role} {where}".strip()


def check_specs(specs: Any) -> list[Finding]:
    findings = []
    for path, spec in keras.tree.flatten_with_path(specs):
        name, severity = _name(path, specs), "error"
        if spec is None:
            continue
        if spec.kind != "Tensor":
            message = f"{name} is a {spec.kind}; a TPU takes dense ones."
            fix = "Pad it to a fixed size in tf.data."
        elif not spec.is_static:
            message = f"{name} has the unknown shape {spec.shape}; a TPU compiles for fixed ones."
            fix = "Pad or resize in tf.data, fix the shape with tf.ensure_shape, and pass data=."
        elif spec.dtype == "string":
            message = f"{name} holds strings, and a TPU has no string type."
            fix = "Tokenise or decode first, in tf.data, and give the model numbers."
        elif spec.dtype not in USUAL_TYPES:
            message = f"{name} is {spec.dtype}, which a TPU has to convert or emulate."
            fix, severity = "Cast it to float32 or int32 in tf.data.", "warning"
        else:
            continue
        findings.append(Finding(None, message, fix, severity))
    return findings


def with_batch(specs: Any, size: int) -> Any:
    def sized(spec: Any) -> Any:
        return spec and replace(spec, shape=(size, *spec.shape[1:]))

    return keras.tree.map_structure(sized, specs)
