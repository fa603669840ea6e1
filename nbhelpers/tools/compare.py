"""`nbhelpers compare`: the runs under a folder, named by what differs, ranked and charted."""

import functools
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nbhelpers.comparison import MUST_MATCH
from nbhelpers.errors import DataError, ParameterError
from nbhelpers.outputs import PREVIOUS_RESULTS, RESULTS, read_results
from nbhelpers.tools import inputs, pages
from nbhelpers.tools.outcomes import FIGURES, RECORD, Outcome, recorded_outcome, table

DESCRIPTIVE = ("lesson", "device", "chip", "replicas", "preset", "seed", *MUST_MATCH)
# Never a test figure, since choosing by that would flatter the winner.
RANKED_BY = ("validation_accuracy", "validation_loss", "out_of_fold_score")
CHART, CHART_MARK = "compare.png", "nbhelpers compare"
MOST_LINES = 8


def main(folder: Path, as_json: bool = False) -> None:
    found = Comparison(top := folder.expanduser())
    for place, run in found.others.items():
        line = f"Left out {run.name} ({found.at(place)}): {run.error}"
        print(line, file=sys.stderr if as_json else sys.stdout)
    if not found.runs:
        raise DataError(f"There is no {RESULTS} of a finished run under {folder}.")
    described, rows = [], []
    for place, run in found.runs.items():
        where, target = {"folder": found.at(place)}, run.results.get("estimated_for") or ""
        known = {"name": run.name, "parameters": run.parameters, "code": run.code, "jobs": run.jobs}
        described.append(run.results | known | where)
        rows.append({"run": run.name, **run.figures(), "estimated for": target, **where})
    if as_json:
        print(json.dumps(described, indent=2))
        return
    print(table(rows))
    print("", *found.notes(), sep="\n")
    no_chart = _chart(list(found.runs.values()), top / CHART)
    print(no_chart or f"The chart: {top / CHART}")
    try:
        found.write_index("" if no_chart else CHART)
        print(f"Read them: {top / pages.INDEX}")
    except (OSError, ParameterError) as error:
        print(f"There is no page. {error}")


class Comparison:
    """The runs under a folder: those that count in `runs`, best first, and the `others`."""

    def __init__(self, top: Path) -> None:
        self.top, self._listing = top, functools.cache(inputs.listing)
        files = (path for name in (RESULTS, PREVIOUS_RESULTS, RECORD) for path in top.rglob(name))
        folders = sorted({path.parent for path in files})
        found = {folder: outcome for folder in folders if (outcome := self._outcome(folder))}
        self.others = {folder: each for folder, each in found.items() if each.status}
        self.succeeded = {folder: each for folder, each in found.items() if not each.status}
        self.runs = {folder: each for folder, each in self.succeeded.items() if each.results}
        self._name()
        self.basis = self._rank()

    def _outcome(self, folder: Path) -> Outcome | None:
        outcome = recorded_outcome(folder)
        if (folder / RESULTS).exists() and not (outcome and outcome.status):
            try:
                results = read_results(folder / RESULTS)
                if not all(isinstance(results.get(key) or 0, int | float) for key in FIGURES):
                    raise ValueError("a figure is not a number")
            except ValueError as error:
                return Outcome(RESULTS, 1, error=f"It cannot be compared, because {error}.")
        if outcome and not outcome.status:
            for path, digest in (outcome.inputs or {}).items():
                files = self._listing(path)  # None of them, if the sweep is from another machine.
                if files and inputs.digest(files) != digest:
                    reason = f"{path} has changed since it ran."
                    return replace(outcome, status=1, outdated=True, error=reason, results={})
        return outcome

    def _name(self) -> None:
        """Name each run by the parameters that were set apart, then by whatever else it takes."""
        given = list(dict.fromkeys(name for run in self.runs.values() for name in run.parameters))

        def value(folder: Path, key: str) -> str:
            run = self.runs[folder]
            return {"code": run.code, "folder": self.at(folder)}.get(key) or run.as_run(key)

        def names(keys: list[str]) -> list[str]:
            return [" ".join(f"{key}={value(run, key)}" for key in keys) for run in self.runs]

        keys = [key for key in ("lesson", *given) if len(set(names([key]))) > 1]
        for key in (*DESCRIPTIVE, "code", "folder"):
            if len(set(names([*keys, key]))) > len(set(names(keys))):
                keys.append(key)
        for (folder, run), name in zip(self.runs.items(), names(keys), strict=True):
            alone = " ".join(f"{key}={run.as_run(key)}" for key in given)
            run.name = name or alone or run.results.get("lesson", self.at(folder))

    def _rank(self) -> str:
        """Sort the best first, and return the figure that decided. Runs without it come last."""
        for key in RANKED_BY:
            scored = [run.results for run in self.runs.values() if run.results.get(key) is not None]
            if len({results.get("metric") for results in scored}) != 1:
                continue
            is_an_error = key == "validation_loss" or scored[0].get("metric") == "RMSE"
            sign = -1 if scored[0].get("higher_is_better", not is_an_error) else 1
            score = {folder: run.results.get(key) for folder, run in self.runs.items()}
            order = sorted(score, key=lambda run: (score[run] is None, sign * (score[run] or 0)))
            self.runs = {folder: self.runs[folder] for folder in order}
            return key
        return ""

    def at(self, folder: Path) -> str:
        return folder.relative_to(self.top).as_posix()

    def notes(self) -> Iterator[str]:
        every = [run.results for run in self.runs.values()]
        if self.basis:
            yield f"Ranked by {self.basis.replace('_', ' ')}."
        elif every:
            yield "The runs are not ranked, because they have no validation score in common."
        if len({(run["data"], run.get("train_examples")) for run in every if "data" in run}) > 1:
            yield "These runs did not all use the same data, so their scores may not be comparable."
        if any(run.jobs > 1 for run in self.runs.values()):
            yield "Some runs shared the machine (--jobs), so their speeds are not comparable."

    def write_index(self, chart: str = "") -> None:
        best = next(iter(self.runs)) if self.basis else None
        listed = self.others | self.runs | self.succeeded
        pages.write_index(self.top, listed, self.notes(), best, chart)


def _chart(runs: list[Outcome], path: Path) -> str:
    """Draw the histories, or return why not."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    best = [run for run in runs if run.results.get("history")][:MOST_LINES]
    if not best:
        return "No run has a history to chart."
    if path.exists() and CHART_MARK.encode() not in path.read_bytes():
        return f"There is no chart, because it would overwrite {path}. Move that file."
    wanted = ("loss", "val_loss", "val_accuracy", "test_loss", "test_accuracy", "accuracy")
    panels = [name for name in wanted if any(name in run.results["history"] for run in best)]
    panels = panels[:3] or ["loss"]
    figure = Figure((max(4 * len(panels), 7), 3.4 + 0.25 * len(best)), 110, layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        lines = []
        for run in best:
            values = run.results["history"].get(panel, [])
            epochs = run.results["history"].get("epoch") or range(1, len(values) + 1)
            lines += axes.plot(epochs if values else [], values, "o-", markersize=3)
        axes.set(title=panel.replace("val_", "validation_").replace("_", " "), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    names = [run.name.replace("$", r"\$") for run in best]  # Or it would be a formula.
    figure.legend(lines, names, loc="outside lower left", frameon=False)
    try:
        figure.savefig(path, metadata={"Software": CHART_MARK})
    except OSError as error:
        return f"There is no chart, because {path} cannot be written ({error.strerror})."
    return ""
