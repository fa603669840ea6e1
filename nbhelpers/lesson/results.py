"""Writing results.json."""

import json
import math
import platform
import statistics
from collections.abc import Mapping
from typing import Any

from nbhelpers import __version__
from nbhelpers._errors import SetupError
from nbhelpers.lesson.comparison import FORMAT_VERSION
from nbhelpers.lesson.settings import Settings
from nbhelpers.runtime.machine import find_chip, installed_versions


def save_results(
    settings: Settings, plan: Any = None, data: Any = None, test: Any = None, **figures: Any
) -> dict[str, Any]:
    """Write the lesson's results.json. `test` is a (loss, accuracy, examples) score.

    `data` is a data set, or just its name. The figure `history` may be Keras's, a `Run` or losses
    by step, and is stored by epoch.
    """
    settings.check_current()
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "lesson": settings.lesson,
        "backend": settings.backend,
        "device": settings.device,
        "chip": find_chip() if settings.device == "tpu" else None,
        "preset": settings.preset,
        "seed": settings.parameters["seed"],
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
    if plan and figures.get("steps", 0) > plan.steps:  # Resumed from a longer run, or run twice.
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
    draft = settings.folder / "results.json.tmp"
    try:
        draft.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        draft.replace(settings.folder / "results.json")
        for file, written in settings.leftovers.items():
            if file.exists() and file.stat().st_mtime_ns == written:  # This run did not replace it.
                file.replace(file.with_suffix(".previous.csv"))
    except OSError as error:
        raise SetupError(
            f"Cannot write results in {settings.folder} ({error}). Free some space, and run this "
            "cell again."
        ) from error
    return results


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
