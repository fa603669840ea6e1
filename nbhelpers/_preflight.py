"""The course's names for `tpu_check`, which raise the course's own errors."""

import functools
import json
from pathlib import Path
from typing import Any

import tpu_check
from nbhelpers._checks import one_of, require
from nbhelpers._errors import ParameterError, SetupError
from tpu_check.report import Report


@functools.wraps(tpu_check.preflight)
def preflight(*arguments: Any, **options: Any) -> Report:
    try:
        return tpu_check.preflight(*arguments, **options)
    except tpu_check.UsageError as error:
        raise ParameterError(str(error)) from error.__cause__
    except tpu_check.BackendError as error:
        raise SetupError(str(error)) from None


def stored_preflights(lesson: str) -> dict[str, Report]:
    """Reports that were made in advance for a lesson's `CASES`, whatever you have changed."""
    require("lesson", lesson, one_of("16_sharded_transformer", "17_finetune_language_model"))
    if lesson.startswith("16"):
        runs = [
            run for run in tpu_check.recorded_runs().values() if run["model"] == "lesson 16's GPT"
        ]
        reports = {run["name"]: run["figures"] | {"evidence": "compiled"} for run in runs}
        versions = runs[0]["versions"]
        made_with = f"Keras {versions['keras']} and the TPU compiler in libtpu {versions['libtpu']}"
    else:  # Only readers' copies of release 0.2.0 ask for these, and they know no newer verdicts.
        stored = json.loads(Path(__file__).with_name("_lesson_17_reports.json").read_bytes())
        reports, made_with = stored["reports"], stored["made_with"]
    print(f"Stored reports, not compiled in this run. They come from {made_with}.")
    return {name: Report.from_dict(report) for name, report in reports.items()}
