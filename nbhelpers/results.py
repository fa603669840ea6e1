"""Writing results.json."""

import json
import math
import os
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nbhelpers import __version__
from nbhelpers.errors import ParameterError, SetupError
from nbhelpers.machine import inspect_machine, installed_versions
from nbhelpers.notebook import code_digest, failed_checks, file_stem, injected_names, texts_in
from nbhelpers.outputs import FORMAT_VERSION, Outputs, last_results
from nbhelpers.ownership import RUN_FOLDER
from nbhelpers.settings import Settings, verdicts


def save_results(
    settings: Settings, *, data: Any = None, test: Sequence[float] = (), **figures: Any
) -> dict[str, Any]:
    """End a run: put the files of `settings.draft` in place, and write results.json beside them.

    `data` is a data set, or just its name. `test` is a (loss, accuracy, examples) score. The figure
    `history` is Keras's, or a dict of lists by epoch. Others may be NumPy values or tensors.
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
        "code_digest": code_digest(settings.namespace),
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "parameters": _set_by_papermill(settings, figures),
        "backend": settings.backend,
        "device": settings.device,
        "chip": settings.chip,
        "preset": settings.preset,
        "seed": settings.parameters["seed"],
        "exercises": {name: passed for name, (passed, _) in verdicts.items()},
        "exercise_verdicts": {name: said for name, (_, said) in verdicts.items()},
    }
    if isinstance(data, str):
        results["data"] = data
    elif data:
        results |= {"data": data.label, "train_examples": data.train_examples}
    if test:
        results |= dict(zip(("test_loss", "test_accuracy", "test_examples"), test, strict=True))
    results |= figures
    if history := figures.get("history"):
        results["history"] = getattr(history, "history", history)
        if not all(isinstance(name, str) for name in results["history"]):
            raise ParameterError('history must hold lists by epoch, as in {"loss": [0.9, 0.4]}.')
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
    in_use = [Path(os.path.realpath(os.path.expanduser(t))) for t in texts_in(settings.namespace)]
    outputs = Outputs(settings.folder, settings.notebook)
    try:
        outputs.publish(json.dumps(results, indent=2) + "\n", in_use, _why_keep(settings, results))
    except OSError as error:
        raise SetupError(
            f"Cannot write results in {settings.folder} ({error}). Free some space, and run this "
            "cell again."
        ) from error
    return results


def _why_keep(settings: Settings, results: Mapping[str, Any]) -> str:
    """Why this run may not replace the last one's files, or "" if it may."""
    last = last_results(settings.folder)
    if (last.get("preset"), results["preset"]) == ("full", "quick"):
        return "is from a run on all the data, and this run was a quick one"
    # On Colab and Kaggle, a machine serves one notebook.
    is_named = os.getenv(RUN_FOLDER) or file_stem() or inspect_machine().hosted
    if not is_named and last and last.get("code_digest") != results["code_digest"]:
        return "was made by other code, perhaps another notebook's"
    return ""


def _set_by_papermill(settings: Settings, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Results get passed around, and a text may be a token. So only one that they show is kept."""
    shown = [
        each for each in (*settings.parameters.values(), *figures.values()) if type(each) is str
    ]
    names = (name for name in injected_names(settings.namespace) if name != "output_dir")
    given = {name: settings.namespace[name] for name in names}
    return {
        name: value
        for name, value in given.items()
        if isinstance(value, int | float | None) or (isinstance(value, str) and value in shown)
    }
