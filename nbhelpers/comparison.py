"""Lining up the results of several runs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nbhelpers.errors import DataError
from nbhelpers.outputs import read_results

MUST_MATCH = (
    *("model", "batch_size", "data", "train_examples", "backend", "optimizer", "learning_rate"),
    *("epochs", "steps_per_epoch", "steps_per_execution"),
)


def compare_results(reference: dict[str, Any], folders: Iterable[Any]) -> list[dict[str, Any]]:
    """Every results file under `folders`, with `name`, and `differs_in` against `reference`."""
    ours, runs = {"backend": "tensorflow", **reference}, {}
    for folder in (Path(folder).expanduser() for folder in folders if folder):
        if not folder.exists():
            raise DataError(f"{folder} does not exist. Name a folder of results files.")
        files = set(folder.rglob("*.json")) - set(folder.rglob("*.previous.json"))
        for path in sorted(files) if folder.is_dir() else [folder]:
            try:
                run = read_results(path)
                float(run["examples_per_second"]), float(run["test_accuracy"])
                name = f"{run.get('chip') or run['device'].upper()} x{run['replicas']}"
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                print(f"Left out {path.name}: not the results of a timed run ({error!r}).")
                continue
            differs_in = [key for key in MUST_MATCH if run.get(key) != ours.get(key)]
            runs[json.dumps(run, sort_keys=True)] = run | {"name": name, "differs_in": differs_in}
    return list(runs.values())
