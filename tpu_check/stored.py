"""Preflight reports that take minutes each, and that `benchmarks.stored` has made in advance."""

import json
from pathlib import Path

from nbhelpers._checks import one_of, require
from tpu_check.report import Report

FOLDER = Path(__file__).with_name("reports")


def stored_preflights(lesson: str) -> dict[str, Report]:
    """The reports for a lesson's `CASES` as the course ships them, whatever you have changed."""
    require("lesson", lesson, one_of(*sorted(file.stem for file in FOLDER.glob("*.json"))))
    stored = json.loads((FOLDER / f"{lesson}.json").read_text(encoding="utf-8"))
    print(f"Stored reports, not compiled in this run. They come from {stored['made_with']}.")
    return {name: Report.from_dict(report) for name, report in stored["reports"].items()}
