"""Writing results.json."""

import json
import math
import os
import platform
import statistics
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nbhelpers import __version__
from nbhelpers._errors import SetupError
from nbhelpers.lesson.comparison import FORMAT_VERSION
from nbhelpers.lesson.notebook import failed_checks
from nbhelpers.lesson.settings import Settings, verdicts
from nbhelpers.runtime.machine import installed_versions
from nbhelpers.runtime.outputs import Outputs


def save_results(
    settings: Settings, plan: Any = None, data: Any = None, test: Any = None, **figures: Any
) -> dict[str, Any]:
    """End a run: put the files of `settings.draft` in place, and write results.json beside them.

    `test` is a (loss, accuracy, examples) score. `data` is a data set, or just its name. The figure
    `history` may be Keras's, a `Run` or losses by step, and is stored by epoch.
    """
    settings.check_current()
    for message in failed_checks.values():
        raise SetupError(
            f"This run's files stay in {settings.draft}, because an earlier cell failed: {message}"
            "\nMend that cell and run it again, and then this one."
        )
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "lesson": settings.lesson,
        "notebook": settings.notebook,
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "parameters": _set_by_papermill(settings),
        "backend": settings.backend,
        "device": settings.device,
        "chip": settings.chip,
        "preset": settings.preset,
        "seed": settings.parameters["seed"],
        "exercises": {name: passed for name, (passed, _) in verdicts.items()},
        "exercise_verdicts": {name: said for name, (_, said) in verdicts.items()},
    }
    if plan:
        results |= vars(plan)
    if isinstance(data, str):
        results["data"] = data
    elif data:
        results |= {"data": data.label, "train_examples": data.train_examples}
    if test:
        results |= dict(zip(("test_loss", "test_accuracy", "test_examples"), test, strict=True))
    results |= figures
    if plan and "steps" in figures:  # It may have stopped early, or resumed a longer run.
        results["epochs"] = math.ceil(figures["steps"] / plan.steps_per_epoch)
    history = figures.get("history")
    if isinstance(history, Mapping) or hasattr(history, "logs") or hasattr(history, "history"):
        results["history"] = _history_by_epoch(history, results.get("steps_per_epoch"))
    results["versions"] = {
        "python": platform.python_version(),
        "nbhelpers": __version__,
        **installed_versions(),
    }
    # The round trip turns tensors and NumPy values into plain ones.
    results = json.loads(json.dumps(results, default=lambda value: value.__array__().tolist()))
    broken = [k for k, v in results.items() if isinstance(v, float) and not math.isfinite(v)]
    if broken:
        raise FloatingPointError(f"Not finite: {', '.join(broken)}. Try a lower learning_rate.")
    outputs = Outputs(settings.folder, settings.notebook)
    given = {**settings.parameters, **settings.namespace}  # A live one may have changed.
    texts = (given[name] for name in settings.parameters if isinstance(given[name], str))
    try:
        for file, written in settings.leftovers.items():
            is_old = file.exists() and file.stat().st_mtime_ns == written
            if is_old and not (settings.draft / file.name).exists():
                outputs.retire(file)
        in_use = [Path(os.path.expanduser(text)).resolve() for text in texts]
        outputs.publish(json.dumps(results, indent=2) + "\n", in_use)
    except OSError as error:
        raise SetupError(
            f"Cannot write results in {settings.folder} ({error}). Free some space, and run this "
            "cell again."
        ) from error
    return results


def _set_by_papermill(settings: Settings) -> dict[str, Any]:
    """Results get passed around, so a text of the reader's own is left out: it may be a token."""
    given = {name: settings.namespace[name] for name in settings.injected if name != "output_dir"}
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    return numbers | {name: value for name, value in settings.parameters.items() if name in given}


def _history_by_epoch(history: Any, steps_per_epoch: int | None) -> dict[str, list[Any]]:
    """Lists of equal length, from Keras's history, a `Run`, or a loop's losses by step."""
    by_step = getattr(history, "logs", None) or getattr(history, "history", history)
    if not isinstance(by_step, Mapping):  # A run that had nothing left to train.
        return {}
    if not steps_per_epoch or all(isinstance(key, str) for key in by_step):
        return dict(by_step)
    by_epoch: dict[int, list[Any]] = {}
    for step, logs in by_step.items():
        reports = by_epoch.setdefault(math.ceil(step / steps_per_epoch), [])
        reports.append(logs if isinstance(logs, Mapping) else {"loss": logs})
    means = {
        name: [statistics.fmean(logs[name] for logs in reports) for reports in by_epoch.values()]
        for reports in list(by_epoch.values())[:1]
        for name in reports[0]
    }
    return {"epoch": list(by_epoch), **means}
