"""Makes JAX's products and convolutions on a CPU round as a TPU's do."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from tpu_check import _internals

ONE_PASS_IN_BFLOAT16 = (
    None,
    (lax.Precision.DEFAULT, lax.Precision.DEFAULT),
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
)


@contextlib.contextmanager
def tpu_rounding() -> Iterator[None]:
    """Inside the block, a product on the CPU first rounds both of its operands to bfloat16.

    That is a TPU's default, for the products in a gradient too. One that asks for more precision,
    by its own argument or by `jax.default_matmul_precision`, is left alone. So is a product with a
    vector, which a TPU does not send to its matrix unit. JAX's caches are cleared on the way in and
    out, so jitted functions compile again.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(jax.clear_caches)
        for primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
            undo.enter_context(_internals.wrapped_cpu_lowering(primitive, _rounding_first))
        jax.clear_caches()
        yield


def _rounded(*operands: Any) -> list[Any]:
    # XLA may drop a cast to bfloat16 and back, but never this op.
    return [
        lax.reduce_precision(each, exponent_bits=8, mantissa_bits=7)
        if each.dtype in ("float32", "float16")
        else each
        for each in operands
    ]


def _has_a_vector(context: Any, options: dict[str, Any]) -> bool:
    """Whether a product has only one row or one column, for each of its batch's examples."""
    if "window_strides" in options:  # A convolution.
        return False
    sides = zip(context.avals_in, *options["dimension_numbers"], strict=True)
    return any(
        all(size == 1 for axis, size in enumerate(side.shape) if axis not in (*summed, *batch))
        for side, summed, batch in sides
    )


def _rounding_first(rule: Any) -> Any:
    def rounding_rule(context: Any, *operands: Any, **options: Any) -> Any:
        if options["precision"] in ONE_PASS_IN_BFLOAT16 and not _has_a_vector(context, options):
            same_shapes = context.replace(primitive=None, avals_out=context.avals_in)
            operands = mlir.lower_fun(_rounded)(same_shapes, *operands)
            options["precision"] = None
        return rule(context, *operands, **options)

    return rounding_rule
