"""What a TPU would object to in the types, sizes and shapes of the batches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import keras

from tpu_check.data.reader import Data, first_bad_row, tensors_of
from tpu_check.data.specs import ASK_FOR_DATA, names_of
from tpu_check.rules.compiles import PAD_THEM, USUAL_COMPILES, too_many_compiles
from tpu_check.rules.finding import Finding, error, our_limit, warning

USUAL_TYPES = {"float32", "bfloat16", "int32", "int64", "int8", "uint8", "uint32", "bool"}
PAD_THE_LAST = {
    "training": "Or pad it with rows of sample weight 0.",
    "prediction": "Or pad the input to a multiple of {shares} rows, and trim the result.",
}
MEND_THE_EXAMPLE = "Mend or drop that example. Look for missing values, and for a division by zero."
STEPS_ARGUMENT = {"training": "steps_per_epoch", "validation": "validation_steps"}


def type_faults(data: Data) -> Iterator[Finding]:
    for name, spec in zip(names_of(data.specs, data.role), tensors_of(data.specs), strict=True):
        if spec.kind != "Tensor":
            message = f"{name} is a {spec.kind}; a TPU takes dense ones."
            yield error("unsupported_op", message, "Pad it to a fixed size in tf.data.")
        elif not spec.is_static:  # No fault: XLA compiles for the shape that each batch has.
            message = f"{name} has the unknown shape {spec.shape}, so there is no step to check."
            yield our_limit(message, ASK_FOR_DATA)
        elif spec.dtype == "string":
            fix = "Tokenise or decode first, in tf.data, and give the model numbers."
            yield error(
                "unsupported_op", f"{name} holds strings, and a TPU has no string type.", fix
            )
        elif spec.dtype not in USUAL_TYPES:
            message = f"{name} is {spec.dtype}, which a TPU has to convert or emulate."
            yield warning("precision", message, "Cast it to float32 or int32 in tf.data.")


def unequal_lengths(data: Data) -> Iterator[Finding]:
    lengths = [each.shape[0] for each in tensors_of(data.arrays)]
    if len(set(lengths)) > 1:
        counts = ", ".join(f"{length:,}" for length in lengths)
        message = f"The {data.role} arrays have unequal lengths ({counts}), which Keras refuses."
        yield error("crash", message, "Give each array one row for each example.")


def short_batches(data: Data, shares: int) -> Iterator[Finding]:
    """JAX must divide every batch over the replicas, where TensorFlow pads a short one."""
    on_jax, size = keras.backend.backend() == "jax", data.batch_size
    if not (uneven := [rows for rows in data.sizes if rows % shares]):
        return
    is_usual = size in uneven and (data.sizes[size] > 1 or data.arrays is None)
    if is_usual:
        below = size // shares * shares
        fix = f"Use {f'{below:,} or ' * bool(below)}{below + shares:,}, and whole batches."
    elif data.arrays is None:
        fix = "Leave that batch out, as drop_remainder=True does in tf.data and Grain."
    else:
        fix = f"Keep a multiple of {shares} examples, counted after any validation_split."
    if not is_usual:
        fix += " " + PAD_THE_LAST.get(data.role, PAD_THE_LAST["training"]).format(shares=shares)
    which = f"a batch size of {size:,}" if is_usual else f"a batch of {uneven[0]:,}"
    harm = "Keras on JAX crashes on it" if on_jax else "a TPU has to pad it"
    message = (
        f"The {data.role} data has {which}, which does not divide over {shares} replicas, "
        f"and {harm}."
    )
    is_fatal = on_jax or (is_usual and data.role == "training")
    yield (error if is_fatal else warning)("short_batch", message, fix)


def varying_shapes(data: Data) -> Iterator[Finding]:
    lengths = {tuple(shape[1:] for shape in each) for each in data.shapes}
    if len(lengths) > 1 or len(data.shapes) > USUAL_COMPILES:  # Not just short batches.
        first, *_, last = sorted((list(each) for each in data.shapes), key=repr)
        fix = f"{PAD_THEM} One batch has the shapes {first}, and another {last}."
        yield too_many_compiles(f"The {data.role} step", len(data.shapes), data.read, fix)


def unseen_batches(data: Data) -> Iterator[Finding]:
    """A tf.data.Dataset that was not read to its end is only as regular as it declares."""
    declared = [] if data.has_last else tensors_of(data.declared)
    seen = f"the {data.read:,} that were read"
    if declared and not any(spec.shape and spec.shape[0] for spec in declared):
        message = f"The {data.role} data does not promise whole batches after {seen}."
        unknown = our_limit(message, "Batch with drop_remainder=True.")
        yield replace(unknown, kind="short_batch")
    if any(spec.kind == "Tensor" and not spec.is_static for spec in declared):
        message = (
            f"The {data.role} data has an open shape, and was checked at the largest of {seen}."
        )
        yield replace(our_limit(message, "Declare it with tf.ensure_shape."), kind="recompiles")


def wrong_length(data: Data, steps: int | None, passes: int, is_once: bool) -> Iterator[Finding]:
    """A call takes `steps` batches, or all, in each of its passes. A generator gives them once."""
    if data.is_endless and not steps:
        message = f"The {data.role} data has no end, so a pass over it would never finish."
        yield error("crash", message, f"Pass {STEPS_ARGUMENT.get(data.role, 'steps')}.")
    wanted = (steps or data.count or 0) * (passes if is_once else 1)
    if data.count and data.count < wanted:
        message = f"The {data.role} data runs out after {data.count:,} of {wanted:,} batches."
        if is_once:
            yield error("crash", message, "Put the generator's loop in `while True:`.")
        else:
            yield warning("crash", message, "Make it repeat, or ask for fewer steps.")


def bad_value_in(data: Data, numbers: Iterable[int]) -> str | None:
    """Where the first NaN or infinity is, among these of the batches that were kept."""
    for number in numbers:
        batch = data.to_run[number]
        for name, tensor in zip(names_of(batch), tensors_of(batch), strict=True):
            if (row := first_bad_row(tensor)) is not None:
                example = number * data.batch_size + row
                return f"{name} already holds one, in row {row}, which is example {example:,}."
    return None


def bad_values(data: Data) -> Iterator[Finding]:
    """For data whose effect is not watched. The step may mask such a value, so it is a warning."""
    if cause := bad_value_in(data, data.to_run):
        message = f"The {data.role} data would give a NaN or an infinity, unless that is masked."
        yield warning("not_finite", f"{message} {cause}", MEND_THE_EXAMPLE)
