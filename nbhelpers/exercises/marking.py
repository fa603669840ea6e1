"""What every check is made of: trials of an answer, each shown beside what was expected."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Answer = Callable[..., Any]
WIDEST_VALUE = 40
# What readers' mistakes raise, as a pattern in the exception's text, and what to try instead.
LIKELY_MISTAKES = {
    r"NameError": "Run the cells above this one first, and check the spelling.",
    r"refuses an eager": "Call strategy.run from inside a function that has @tf.function.",
    r"positional args must be a list or tuple": "args is a tuple: write args=(batch,).",
    r"before the loop|does not match type int32|out of scope": (
        "A value that a graph's loop carries must begin as a tensor, such as tf.constant(0.0)."
    ),
    r"larger rank|pad to a smaller size": "Cut long rows before you pad.",
    r"PerReplica": "That holds a tensor for each replica. Compute on it inside strategy.run.",
    r"reduction dimension 0 for input with 0 dimensions|`value` with rank 0": (
        "Each replica has already summed its share, so no batch axis is left. Use axis=None."
    ),
    r"symbolic `?tf.Tensor|SymbolicTensor|Graph execution": (
        "While a function is traced, tensors have no values. Use ops such as tf.maximum."
    ),
    r"created in the distribution strategy scope|different tf.distribute.Strategy": (
        "Build and compile the model inside one `with strategy.scope()`."
    ),
    r"incompatible with|Invalid input shape": "A model takes a batch, such as (1, 28, 28, 1).",
    r"Cannot batch tensors with different shapes": "Give every row one length before you batch.",
    r"divisible by": "An axis must divide by the devices that it is split over. Split another.",
    r"Resource axis|not found in mesh": "A PartitionSpec may name only the mesh's own axes.",
    r"carry input and carry output": "A scanned step returns the new state first, then the rest.",
}


class Trial(NamedTuple):
    given: str
    yours: Any
    expected: Any
    hint: str  # Shown if the two differ.

    @property
    def passed(self) -> bool:
        yours, expected = np.asarray(self.yours), np.asarray(self.expected)
        if yours.shape != expected.shape:
            return False
        if yours.dtype.kind in "iuf" and expected.dtype.kind == "f":
            return bool(np.allclose(yours, expected, rtol=1e-4, atol=1e-6))
        return bool(np.array_equal(yours, expected))


Trials = Iterator[Trial]


def hint_for(error: Exception) -> str:
    said = f"{type(error).__name__}: {error}"
    hints = [hint for pattern, hint in LIKELY_MISTAKES.items() if re.search(pattern, said)]
    lines = re.sub(r"\x1b\[\d+m", "", said).strip().splitlines()  # Keras sets some in bold.
    if lines[0].endswith("in user code:"):  # AutoGraph puts the real error last.
        lines = [line.strip() for line in lines if re.match(r" {4}\w+: ", line)][-1:] or lines
    return "\n".join([lines[0][:200], *(f"Hint: {hint}" for hint in hints[:1])])


def as_table(trials: list[Trial]) -> str:
    rows = [("", "yours", "expected", "")]
    rows += [
        (each.given, _shown(each.yours), _shown(each.expected), "" if each.passed else "<-")
        for each in trials
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _shown(value: Any) -> str:
    if hasattr(value, "__array__") or isinstance(value, float):
        array = np.asarray(value)
        value = (array.astype(float).round(4) if array.dtype.kind == "f" else array).tolist()
    text = " ".join(str(value).split())
    return text if len(text) <= WIDEST_VALUE else f"{text[: WIDEST_VALUE - 3]}..."
