"""Every private name of another library that this package uses. Each has a test.

A hosted runtime chooses its own versions, so each is looked up only where it is needed.
"""

import sys
import traceback
from operator import attrgetter
from typing import Any

from nbhelpers.errors import SetupError


def _private(owner: Any, name: str, library: str = "keras") -> Any:
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        raise SetupError(
            f"This helper needs {name}, which {library} {sys.modules[library].__version__} no "
            f"longer has. Upgrade nbhelpers, or install the {library} in its requirements.txt."
        ) from None


def all_layers(model: Any) -> list[Any]:
    """The model and every layer inside it, however deeply nested."""
    return list(_private(model, "_flatten_layers")())


def inner_layers(layer: Any) -> list[Any]:
    return list(_private(layer, "_flatten_layers")(include_self=False, recursive=False))


def optimized_variables(optimizer: Any) -> list[Any]:
    return list(_private(optimizer, "_trainable_variables"))


def callbacks_of_running_fit() -> list[Any] | None:
    """Keras tells a callback nothing of the others, but the list that holds them is its caller."""
    list_type = sys.modules["keras"].callbacks.CallbackList
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((each.callbacks for each in callers if isinstance(each, list_type)), None)


def avoid_fused_attention(keras_hub: Any) -> None:
    """KerasHub's models ignore Keras's switch. Each module has its own copy of this question."""
    _private(keras_hub, "src.utils.keras_utils.fused_attention_op_available", "keras_hub")
    for name, module in list(sys.modules.items()):
        if name.startswith("keras_hub.") and "fused_attention_op_available" in vars(module):
            vars(module)["fused_attention_op_available"] = lambda: False
