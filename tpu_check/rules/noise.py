"""Random numbers that are the same in every step."""

from collections.abc import Container, Iterator

from tpu_check.estimate.program import Op, Program
from tpu_check.rules.finding import Finding, warning
from tpu_check.trace.lowered import Marks

CAN_CHANGE = {"parameter", "carry", "rng", "rng-get-and-update-state", "custom-call"}
SAME_NOISE = "Its random numbers come from a fixed seed, so every step draws the same ones."
USE_A_GENERATOR = (
    "Make a keras.random.SeedGenerator in the layer's __init__, and pass that as the seed. In a "
    "step of your own, pass in a new key each time, or the non-trainable variables that the "
    "last step returned."
)


def fixed_noise(program: Program, marks: Marks, constant: Container[Op] = ()) -> Iterator[Finding]:
    """`constant` are the arguments that are known to be the same in every call."""
    changing: set[Op] = set()
    layers: dict[str | None, None] = {}
    for op in program.ops:
        if (op.kind in CAN_CHANGE and op not in constant) or not changing.isdisjoint(op.operands):
            changing.add(op)
        elif _is_a_draw(op):
            layers[marks.layer_at(op.scope)] = None
    for layer in layers:
        yield warning("randomness", SAME_NOISE, USE_A_GENERATOR, layer)


def _is_a_draw(op: Op) -> bool:
    """TensorFlow has one op for it. JAX writes the arithmetic out, in functions of these names."""
    is_jaxs = (op.kind, "jit(_uniform)" in op.scope) == ("bitcast-convert", True)
    is_jaxs |= op.kind == "xor" and op.size > 4 and "jit(_randint)" in op.scope
    return is_jaxs or op.kind == "rng-bit-generator"
