"""The course's names for `tpu_check`, which raise the course's own errors."""

import functools
from typing import Any

import tpu_check
from nbhelpers.errors import ParameterError, SetupError
from nbhelpers.parameters import one_of, require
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
    require("lesson", lesson, one_of("16_sharded_transformer"))
    runs = [run for run in tpu_check.recorded_runs().values() if run["model"] == "lesson 16's GPT"]
    versions = runs[0]["versions"]
    made_with = f"Keras {versions['keras']} and the TPU compiler in libtpu {versions['libtpu']}"
    print(f"Stored reports, not compiled in this run. They come from {made_with}.")
    return {
        run["name"]: Report.from_dict(run["figures"] | {"evidence": "compiled"}) for run in runs
    }
