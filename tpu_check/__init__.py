"""Will a Keras model train on a TPU? `preflight` says, on a machine that has none.

It lowers one training step, estimates it or has the TPU compiler compile it, and reports.
`rehearse` does the same for a whole script, and `tpu_rounding` makes a CPU round as a TPU does.
Each name is imported on first use, so that importing the package does not fix Keras's backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_check.check import preflight as preflight
    from tpu_check.errors import BackendError as BackendError
    from tpu_check.errors import ConfinementError as ConfinementError
    from tpu_check.errors import UsageError as UsageError
    from tpu_check.recorded import recorded_runs as recorded_runs
    from tpu_check.rehearsal.launch import rehearse as rehearse
    from tpu_check.report import Report as Report
    from tpu_check.rounding import tpu_rounding as tpu_rounding

_MODULE_OF = {
    "preflight": "check",
    "rehearse": "rehearsal.launch",
    "tpu_rounding": "rounding",
    "Report": "report",
    "recorded_runs": "recorded",
    "UsageError": "errors",
    "BackendError": "errors",
    "ConfinementError": "errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'tpu_check' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tpu_check.{_MODULE_OF[name]}"), name)
