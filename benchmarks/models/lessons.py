"""Lesson 16's own models, from the cells that it tags "preflighted"."""

from pathlib import Path
from typing import Any

import jupytext

from nbhelpers.tools.lessons import tagged

TWIN = Path(__file__).resolve().parents[2] / "notebooks" / "src" / "16_sharded_transformer.py"


def lesson_16_cases() -> dict[str, dict[str, Any]]:
    """Preflight's arguments, by the name of each case."""
    namespace: dict[str, Any] = {}
    for cell in tagged(jupytext.read(TWIN), "preflighted"):
        exec(cell.source, namespace)
    in_float32 = namespace["case"](namespace["LARGE"], 64, namespace["fully_sharded"])
    return {**namespace["LADDER"], **namespace["WAYS"], "sharded float32": in_float32}
