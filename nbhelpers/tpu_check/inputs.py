"""The shapes and types of one batch, and what a TPU would object to in them."""

from typing import Any

import keras
import tensorflow as tf

from nbhelpers._errors import ParameterError
from nbhelpers.tpu_check.report import Finding

ASK_FOR_DATA = "Pass data=, a batched tf.data.Dataset, to nbhelpers.preflight in Python."
FED_AS_IS = {
    "float32",
    "bfloat16",
    "int32",
    "int64",
    "int8",
    "uint8",
    "uint32",
    "bool",
    "complex64",
}


def specs_from_model(model: Any) -> Any:
    """(inputs, labels) with an open batch, worked out from the model's inputs and its loss."""
    try:
        functional = model._functional if isinstance(model, keras.Sequential) else model
        inputs, outputs = functional._inputs_struct, functional._outputs_struct
    except AttributeError:
        raise ParameterError(f"The model has no keras.Input to read. {ASK_FOR_DATA}") from None

    def spec(tensor: Any) -> Any:
        return tf.TensorSpec((None, *tensor.shape[1:]), tensor.dtype, tensor.name)

    def label(output: Any, loss: Any) -> Any:
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        function = getattr(loss, "fn", loss)
        name = getattr(function, "__name__", type(function).__name__)
        if not getattr(function, "__module__", "").startswith("keras.") or name == "ctc":
            raise ParameterError(f"The labels' shape does not follow from the loss. {ASK_FOR_DATA}")
        if name.startswith("sparse") or name == "circle":
            return tf.TensorSpec((None, *output.shape[1:-1]), tf.int32)
        return tf.TensorSpec((None, *output.shape[1:]), tf.float32)

    flat, loss = keras.tree.flatten(outputs), model.loss
    if isinstance(loss, dict) and not isinstance(outputs, dict):
        losses = [loss.get(name) for name in functional.output_names]
    else:
        losses = keras.tree.flatten(loss)
        losses *= len(flat) if len(losses) == 1 else 1
    if len(losses) != len(flat):
        raise ParameterError(f"Not every output has a loss. {ASK_FOR_DATA}")
    labels = keras.tree.pack_sequence_as(outputs, list(map(label, flat, losses)))
    return keras.tree.map_structure(spec, inputs), labels


def specs_from_data(data: Any) -> tuple[Any, int | None]:
    """A dataset's element, and its batch size if that is static."""
    if not isinstance(data, tf.data.Dataset):
        raise ParameterError(
            f"data must be a batched tf.data.Dataset, not {type(data).__name__}. For arrays, use "
            "tf.data.Dataset.from_tensor_slices((x, y)).batch(n, drop_remainder=True)."
        )
    shapes = [
        spec.shape for spec in tf.nest.flatten(data.element_spec) if spec.shape.rank is not None
    ]
    if any(shape.rank == 0 for shape in shapes) or len({shape[0] for shape in shapes} - {None}) > 1:
        raise ParameterError("data is not batched. Add .batch(n, drop_remainder=True).")
    return data.element_spec, shapes[0][0] if shapes else None


def has_static_shape(spec: Any) -> bool:
    dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None
    return dense and spec.shape[1:].is_fully_defined()


def check_specs(specs: Any) -> list[Finding]:
    findings = []
    for number, spec in enumerate(tf.nest.flatten(specs), 1):
        name = f"Tensor {number} of the batch"
        if not isinstance(spec, tf.TensorSpec):
            message = (
                f"{name} is a {type(spec).__name__.removesuffix('Spec')}; a TPU takes dense ones."
            )
            fix = "Pad it to a fixed size in tf.data."
        elif not has_static_shape(spec):
            message = f"{name} has the unknown shape {spec.shape}; a TPU compiles for fixed ones."
            fix = "Pad or resize in tf.data, fix the shape with tf.ensure_shape, and pass data=."
        elif spec.dtype == tf.string:
            message = f"{name} holds strings, and a TPU has no string type."
            fix = "Tokenise or decode first, in tf.data, and give the model numbers."
        elif spec.dtype.name not in FED_AS_IS:
            message = f"{name} is {spec.dtype.name}, which is not a type that TPUs are fed."
            fix = "Cast it to float32 or int32 in tf.data."
        else:
            continue
        findings.append(Finding(None, message, fix))
    return findings


def with_batch(specs: Any, size: int) -> Any:
    return tf.nest.map_structure(lambda s: tf.TensorSpec((size, *s.shape[1:]), s.dtype), specs)
