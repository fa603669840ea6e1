"""How a run ended, from what it left in its folder, whichever command or release made it."""

import contextlib
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from nbhelpers.outputs import PREVIOUS_RESULTS, RESULTS, file_digest, read_results, write_whole

RECORD, UNFINISHED = "run.json", "It has not finished."
FIGURES = {  # Each one's label and format.
    "validation_accuracy": ("validation accuracy", ".4f"),
    "validation_loss": ("validation loss", ".4f"),
    "out_of_fold_score": ("out-of-fold score", ".4f"),
    "test_accuracy": ("test accuracy", ".4f"),
    "test_loss": ("test loss", ".4f"),
    "examples_per_second": ("examples/s", ",.0f"),
    "step_seconds": ("step seconds", ".3g"),
    "estimated_step_seconds": ("estimated step seconds", ".3g"),
}


@dataclass
class Outcome:
    name: str
    status: int = 0
    seconds: float = 0.0
    error: str = ""
    skipped: bool = False
    interrupted: bool = False
    parameters: dict[str, Any] = field(default_factory=dict)  # Those that were set.
    title: str = ""  # The notebook's.
    code: str = ""  # A digest of the notebook's code.
    inputs: dict[str, str] | None = None  # In a sweep, a digest of each path that it read.
    jobs: int = 1  # How many ran at once.
    left: str | None = None  # A digest of the results that it left.
    # The rest is not recorded.
    results: dict[str, Any] = field(default_factory=dict)
    outdated: bool = False

    @property
    def state(self) -> str:
        for name in ("skipped", "interrupted", "outdated"):
            if getattr(self, name):
                return name
        return "unfinished" if self.error == UNFINISHED else "failed" if self.status else "ok"

    def as_run(self, name: str) -> str:
        """A parameter's value. If the lesson lowered a number, what really ran comes first."""
        ran = self.results.get(name)
        asked = self.parameters.get(name, self.results.get(name, "default"))
        is_other = type(asked) is type(ran) is int and asked != ran
        return f"{ran} (asked {asked})" if is_other else str(asked)

    def figures(self) -> dict[str, str]:
        """By their labels. One that the run lacks is empty."""
        found = {key: value for key, value in self.results.items() if value is not None}
        has_validation = found.keys() & {"validation_accuracy", "validation_loss"}
        if has_validation and found.get("scored_split") == "validation":
            # With no labelled test data, a lesson repeats its validation score there.
            found = {key: value for key, value in found.items() if not key.startswith("test")}
        return {
            label: format(found[key], style) if key in found else ""
            for key, (label, style) in FIGURES.items()
        }

    def facts(self) -> dict[str, str]:
        found, marks = self.results, self.results.get("exercises") or {}
        return self.figures() | {
            "model": str(found.get("model", "")),
            "backend": found.get("backend", ""),
            "device": f"{found['device']} x{found['replicas']}" if "replicas" in found else "",
            "seconds": f"{self.seconds:.0f}" if self.seconds else "",
            "exercises": ", ".join(f"{n}: {'passed' if marks[n] else 'not yet'}" for n in marks),
        }

    def record(self, folder: Path) -> None:
        record = {k: v for k, v in asdict(self).items() if k not in ("results", "outdated")}
        write_whole(folder / RECORD, json.dumps(record, indent=2) + "\n")


def table(rows: list[dict[str, str]]) -> str:
    """Rows under their keys, without the columns that are empty."""
    shown = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [shown, *([row[key] for key in shown] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def read_json(path: Path, key: str) -> dict[str, Any] | None:
    """The file's content, if it is a JSON object with `key`, which shows that it is ours."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) and key in content else None


def recorded_outcome(folder: Path) -> Outcome | None:
    """How the last run in a folder ended. One under plain papermill leaves only its results."""
    record, results = read_json(folder / RECORD, "status"), results_in(folder)
    # A run that was killed noted no digest, and had put the results before it aside.
    if record and (record.get("left") or "") == results_digest(folder):
        record.setdefault("name", folder.name)
        known = {each.name for each in fields(Outcome)}.intersection(record)
        outcome = Outcome(**{name: record[name] for name in known})
        outcome.results = {} if outcome.status else results
        return outcome
    if results:
        return Outcome(folder.name, parameters=results.get("parameters", {}), results=results)
    if not (folder / RESULTS).exists() and (record or (folder / PREVIOUS_RESULTS).exists()):
        return Outcome(folder.name, 1, error=UNFINISHED)
    return None


def results_in(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        return read_results(folder / RESULTS)
    return {}


def results_digest(folder: Path) -> str:
    return file_digest(folder / RESULTS)[:8] if (folder / RESULTS).exists() else ""
