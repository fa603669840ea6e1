"""`nbhelpers run`: execute notebooks, and sum them up for the terminal and for the browser."""

import contextlib
import os
from pathlib import Path
from typing import Any

from nbhelpers._errors import ParameterError
from nbhelpers.lesson.notebook import check_names
from nbhelpers.lesson.parameters import check_parameters
from nbhelpers.tools import pages
from nbhelpers.tools.compare import aligned
from nbhelpers.tools.jobs import Job, check_jobs, run_jobs
from nbhelpers.tools.lessons import (
    LESSONS,
    Parameter,
    all_lessons,
    find_notebook,
    parameters_of,
    read_notebook,
)
from nbhelpers.tools.outcomes import recorded_outcome
from nbhelpers.tools.values import Word, read_files, typed


def main(
    wanted: list[str], settings: list[list[str]], files: list[str], out: str | None, at_once: int
) -> int:
    """Run the notebooks, or all lessons, and return the exit status."""
    given = read_files(files) | {name: Word(text) for name, text in settings}
    paths = list(dict.fromkeys(map(find_notebook, wanted))) or all_lessons()
    contents = {path: read_notebook(path) for path in paths}
    declared = {path: parameters_of(contents[path], path.name) for path in paths}
    check_names(given, list(dict.fromkeys(name for names in declared.values() for name in names)))
    top = output_folder(out, given.get("output_dir", "outputs"))
    jobs, index = [], top / pages.INDEX
    for path, name in _names(paths).items():
        defaults, folder = declared[path], top / name
        values = {key: typed(key, given[key], defaults[key]) for key in given if key in defaults}
        values = checked(values, defaults, folder.parent)
        jobs.append(Job(name, path, contents[path], values, folder, index, may_skip=not wanted))
    check_jobs(jobs, at_once)
    pages.check_index(top)
    outcomes = run_jobs(jobs, at_once, lambda: _write_index(top))
    rows = [
        {"lesson": each.name, "status": each.state.replace("failed", "FAILED"), **each.facts()}
        for each in outcomes
    ]
    shown = [key for key in rows[0] if key != "validation loss" and any(row[key] for row in rows)]
    table = aligned([shown, *([row[key] for key in shown] for row in rows)])
    print(f"\n{table}\n\nRead them: {index}")
    return max((outcome.status for outcome in outcomes if not outcome.skipped), default=0)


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


def output_folder(out: str | None, output_dir: Any) -> Path:
    chosen = out or typed("output_dir", output_dir, Parameter(""))
    check_parameters({"output_dir": chosen})
    return Path(chosen).expanduser().resolve()


def checked(values: dict[str, Any], defaults: dict[str, Any], output_dir: Path) -> dict[str, Any]:
    """The values that a notebook is given, with its output_dir if it declares one."""
    if "output_dir" in defaults:
        values = values | {"output_dir": str(output_dir)}
    check_parameters(values)
    return values


def _write_index(top: Path) -> None:
    """List every run in the folder, whichever command made it."""
    folders = sorted(filter(Path.is_dir, [*top.glob("*"), *top.glob("*/*")]))
    outcomes = {folder: outcome for folder in folders if (outcome := recorded_outcome(folder))}
    pages.write_index(top, [(folder, _title(folder, top), outcomes[folder]) for folder in outcomes])
    pages.link_pages(outcomes)


def _title(folder: Path, top: Path) -> str:
    """By the notebook that ran there. A lesson that was run by hand leaves none."""
    whose = "" if folder.parent == top else f"{folder.parent.name}: "
    for place in (folder, LESSONS):
        with contextlib.suppress(OSError, ParameterError):
            title = pages.title_of(read_notebook(place / f"{folder.name}.ipynb"))
            return whose + (title or folder.name)
    return whose + folder.name
