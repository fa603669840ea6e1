"""A step, or any compiled function, that is compiled again and again."""

from tpu_check.rules.finding import Finding, error, warning

USUAL_COMPILES = 3  # The first call, the next with its results as inputs, and a short last batch.
FEW_SHAPES = 6  # As length buckets give.
PAD_THEM = "Pad every batch to one shape, or to one of a few lengths."


def too_many_compiles(what: str, compiles: int, calls: int, fix: str) -> Finding:
    is_endless = compiles > FEW_SHAPES or 2 * compiles > calls
    message = (
        f"{what} compiles {compiles:,} times in {calls:,} calls. On a TPU each compile can take "
        "from seconds to minutes."
    )
    return (error if is_endless else warning)("recompiles", message, fix)
