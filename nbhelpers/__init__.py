"""Plumbing for the Keras-on-TPU lessons. `__init__.pyi` lists the public names.

Each name is imported on first use, because set-up has to run before TensorFlow is loaded.
"""

import ast
from pathlib import Path
from typing import Any

from nbhelpers._errors import import_part

__version__ = "0.4.0"

_MODULE_OF = {
    alias.name: line.module.partition(".")[2] or alias.name
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom)
    for alias in line.names
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'nbhelpers' has no attribute {name!r}")
    module = import_part(_MODULE_OF[name], name)
    return module if name == _MODULE_OF[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
