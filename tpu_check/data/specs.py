"""The shapes and types of the batches that `fit` would feed."""

import math
from dataclasses import dataclass, replace
from typing import Any

import keras

from tpu_check import _internals
from tpu_check.errors import UsageError

ASK_FOR_DATA = "Pass data=, a batched dataset or arrays, to preflight in Python."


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


def specs_of(batch: Any) -> Any:
    def described(array: Any) -> Spec | None:
        if array is None:
            return None
        dtype = str(getattr(array.dtype, "name", array.dtype))
        if dtype.startswith(("str", "bytes", "object")):
            dtype = "string"
        elif dtype.startswith("float"):  # fit() casts arrays, though not datasets.
            dtype = keras.config.floatx()
        return Spec((None, *array.shape[1:]), dtype)

    return keras.tree.map_structure(described, batch)


def declared_specs(dataset: Any, role: str) -> Any:
    """Those of a tf.data.Dataset. One that is already spread over the replicas has none."""

    def described(spec: Any) -> Spec:
        shape = None if spec.shape.rank is None else tuple(spec.shape)
        return Spec(shape, spec.dtype.name, type(spec).__name__.removesuffix("Spec"))

    if not hasattr(dataset, "take"):
        return None
    specs = keras.tree.map_structure(described, dataset.element_spec, none_is_leaf=False)
    shapes = [spec.shape for spec in keras.tree.flatten(specs) if spec and spec.shape is not None]
    if () in shapes or len({shape[0] for shape in shapes} - {None}) > 1:
        raise UsageError(f"The {role} data is not batched. Add .batch(n, drop_remainder=True).")
    return specs


def at_largest(specs: Any, seen: set[tuple[tuple[int, ...], ...]]) -> Any:
    """Each tensor at the largest shape that was read. Open shapes often never really vary."""
    shapes = zip(*seen, strict=True)

    def filled(spec: Spec) -> Spec:
        lengths = [shape[1:] for shape in next(shapes)]
        if spec.kind != "Tensor":
            return spec
        return replace(spec, shape=(None, *max(lengths, key=math.prod)))

    return keras.tree.pack_sequence_as(
        specs, [each and filled(each) for each in keras.tree.flatten(specs)]
    )


def names_of(batch: Any, role: str = "training") -> list[str]:
    """What to call each tensor of a batch, such as "The validation input 'age'"."""
    names, prefix = [], "" if role == "training" else f"{role} "
    for path, tensor in keras.tree.flatten_with_path(batch):
        part = "input"
        if isinstance(batch, tuple | list) and len(batch) <= 3:
            part, path = ("input", "label", "weight")[path[0]], path[1:]
        where = "/".join(str(step + 1 if isinstance(step, int) else repr(step)) for step in path)
        names += [f"The {prefix}{part} {where}".strip()] * (tensor is not None)
    return names


def with_batch(specs: Any, size: int) -> Any:
    def sized(spec: Any) -> Any:
        return spec and replace(spec, shape=(size, *spec.shape[1:]))

    return keras.tree.map_structure(sized, specs)
