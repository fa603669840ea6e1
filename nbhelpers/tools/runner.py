"""`nbhelpers run`: execute notebooks, and sum them up for the terminal and for the browser."""

import os
from pathlib import Path

from nbhelpers.errors import ParameterError
from nbhelpers.tools import pages
from nbhelpers.tools.jobs import Job, run_jobs
from nbhelpers.tools.lessons import (
    Parameter,
    all_lessons,
    find_notebook,
    parameters_of,
    read_notebook,
)
from nbhelpers.tools.outcomes import recorded_outcome, table
from nbhelpers.tools.values import check_declared, read_given, values_for

COLUMNS = (
    *("validation accuracy", "out-of-fold score", "test accuracy", "examples/s"),
    *("model", "backend", "device", "seconds", "exercises"),
)


def main(
    wanted: list[str], settings: list[list[str]], files: list[str], out: str | None, at_once: int
) -> int:
    """Run the notebooks, or all lessons, and return the exit status."""
    given = read_given(files, settings)
    paths = list(dict.fromkeys(map(find_notebook, wanted))) or all_lessons()
    contents = {path: read_notebook(path) for path in paths}
    declared = {path: parameters_of(contents[path], path.name) for path in paths}
    check_declared(given, *declared.values())
    output_dir = given.pop("output_dir", "outputs")
    top = output_folder(out or output_dir)
    jobs = [
        Job(name, path, contents[path], values_for(given, declared[path]), top / name, not wanted)
        for path, name in _names(paths).items()
    ]
    outcomes = run_jobs(jobs, at_once, top, lambda: _write_index(top))
    rows = [
        {"lesson": each.name, "status": each.state.replace("failed", "FAILED")}
        | {label: each.facts()[label] for label in COLUMNS}
        for each in outcomes
    ]
    print(f"\n{table(rows)}\n\nRead them: {top / pages.INDEX}")
    return max((outcome.status for outcome in outcomes if not outcome.skipped), default=0)


def output_folder(given: object) -> Path:
    values = values_for({"output_dir": given}, {"output_dir": Parameter("outputs")})
    return Path(values["output_dir"]).expanduser().resolve()


def _names(paths: list[Path]) -> dict[Path, str]:
    """Each run's folder. If notebooks share a name, as a class's do, it says where each is."""
    if len({path.stem for path in paths}) == len(paths):
        return {path: path.stem for path in paths}
    shared = os.path.commonpath([path.parent for path in paths])
    places = {path: "-".join(path.parent.relative_to(shared).parts) for path in paths}
    names = {path: Path(places[path], path.stem).as_posix() for path in paths}
    if len(set(names.values())) < len(paths):
        raise ParameterError("Two notebooks would share an output folder. Rename one.")
    return names


def _write_index(top: Path) -> None:
    """List every run in the folder, whichever command made it."""
    runs = {}
    for folder in sorted(filter(Path.is_dir, [*top.glob("*"), *top.glob("*/*")])):
        if outcome := recorded_outcome(folder):
            whose = "" if folder.parent == top else f"{folder.parent.name}: "
            outcome.name = whose + (outcome.title or folder.name)
            runs[folder] = outcome
    pages.write_index(top, runs)
