"""What either backend's lowering returns, and how its ops are traced back to layers."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import keras

from tpu_check.errors import MismatchError
from tpu_check.rules.finding import Finding
from tpu_check.trace.layouts import Axes

LAYER_MARK = re.compile(r"layer__(\d+)__")
THE_LOSS = "the loss"


@dataclass(frozen=True)
class Traced:
    """A step for the estimate."""

    hlo: str
    batch: list[int]  # Which of its parameters are the batch. The others are the state.
    mesh: dict[str, int]
    batch_axes: list[str]
    state_axes: list[Axes] | None  # None if the program is one replica's, which has all the state.
    summed_bytes: int = 0  # Of the gradients that such a replica has to add to the others'.
    batch_splits: list[Axes] | None = None  # Where a script has split each array in its own way.
    in_place: bool = True  # Whether the new state is written over the old.

    @property
    def whole_slice(self) -> bool:
        return self.state_axes is not None


@dataclass(frozen=True)
class Exported:
    """A step for the TPU compiler."""

    step: bytes
    text: str  # As StableHLO.
    identity: str  # The same for the same computation, whatever its layers are called.
    plan: dict[str, Any] | None = None  # The mesh and shardings, for a whole slice.


@dataclass
class Marks:
    """The layers and losses that ran while a step was traced."""

    layers: list[Any] = field(default_factory=list)
    failed_in: str | None = None

    def part_at(self, op_name: str) -> Any:
        """The innermost layer or loss that an op belongs to, or None."""
        marks = LAYER_MARK.findall(op_name)
        return self.layers[int(marks[-1])] if marks else None

    def layer_at(self, op_name: str) -> str | None:
        part = self.part_at(op_name)
        return None if part is None else _name(part)

    def layer_with_weight(self, shape: tuple[int, ...]) -> str | None:
        layers = [each for each in self.layers if isinstance(each, keras.Layer)]
        owners = [each for each in layers if any(w.shape == shape for w in each.weights)]
        return owners[0].name if len(owners) == 1 else None

    @contextlib.contextmanager
    def marking(self, scope: Callable[[str], Any], wrap: Any = lambda f: f) -> Iterator[None]:
        """Number the layers while tracing: Keras's own scope names vary, and are not unique."""
        numbers = {id(part): number for number, part in enumerate(self.layers)}

        def marked(call: Any) -> Any:
            def call_marked(part: Any, *args: Any, **kwargs: Any) -> Any:
                if isinstance(part, keras.Model) or type(part).__name__.endswith("Cell"):
                    return call(part, *args, **kwargs)
                if id(part) not in numbers:
                    numbers[id(part)] = len(self.layers)
                    self.layers.append(part)
                try:
                    with scope(f"layer__{numbers[id(part)]}__"):
                        return call(part, *args, **kwargs)
                except Exception:
                    self.failed_in = self.failed_in or _name(part)
                    raise

            return wrap(call_marked)

        with contextlib.ExitStack() as undo:
            for kind in (keras.Layer, keras.Loss):
                undo.enter_context(mock.patch.object(kind, "__call__", marked(kind.__call__)))
            yield


@dataclass(frozen=True)
class Lowered:
    marks: Marks
    traced: Traced
    export: Callable[[], Exported | Finding] | None  # On demand: only the compiler needs it.
    findings: list[Finding] = field(default_factory=list)  # Faults that did not stop the trace.


def _name(part: Any) -> str:
    return str(part.name) if isinstance(part, keras.Layer) else THE_LOSS


def mismatch(specs: Any, error: Exception) -> MismatchError:
    # AutoGraph puts a traceback in front of the message, and Keras its arguments behind it.
    message = re.sub(r'(?m)^\s*(in user code:|File ".*\n.*)\n', "", plain_text(error))
    said = " ".join(message.partition("Arguments received")[0].split())
    cause = f"{type(error).__name__}: {said[:800]}"
    failure = MismatchError(
        f"The step fails before any TPU is involved, as it would in fit. {cause}\nIt was given a "
        f"batch of {specs}. Check that this matches the model, and that data is (x, y) if the loss "
        "needs labels."
    )
    failure.cause = cause
    return failure


def plain_text(error: Exception) -> str:
    """Without the terminal colours that Keras adds."""
    return re.sub(r"\x1b\[\d*m", "", str(error))
