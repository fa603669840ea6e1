"""Will a Keras model train on a TPU? `preflight` says, on a machine that has none.

It lowers one training step, estimates it or has the TPU compiler compile it, and reports. Each name
is imported on first use, so that importing the package does not load Keras and fix its backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_check.check import preflight as preflight
    from tpu_check.errors import BackendError as BackendError
    from tpu_check.errors import UsageError as UsageError
    from tpu_check.recorded import recorded_runs as recorded_runs
    from tpu_check.report import Report as Report

_MODULE_OF = {
    "preflight": "check",
    "Report": "report",
    "recorded_runs": "recorded",
    "UsageError": "errors",
    "BackendError": "errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'tpu_check' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tpu_check.{_MODULE_OF[name]}"), name)
