"""What the real TPU compiler once said about some models. Nothing here ran on a TPU."""

import json
from pathlib import Path
from typing import Any


def recorded_runs() -> dict[str, dict[str, Any]]:
    """Each run by name: its `model`, `tpu`, `batch_size`, `layout`, `backend` and `versions`.

    Its `figures` have the names of a report's fields. Where the `verdict` is "fails", `hbm_bytes`
    is a lower bound.
    """
    stored = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    return {run["name"]: run for run in stored["runs"]}
