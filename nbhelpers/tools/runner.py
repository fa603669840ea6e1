"""`nbhelpers run`: execute notebooks, and sum them up for the terminal and for the browser."""

import html
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nbhelpers._errors import ParameterError
from nbhelpers.lesson.parameters import check_parameters
from nbhelpers.tools.compare import aligned
from nbhelpers.tools.jobs import Job, Outcome, check_jobs, recorded_outcome, run_jobs, write_whole
from nbhelpers.tools.lessons import all_lessons, find_notebook, parameter_defaults, read_notebook
from nbhelpers.tools.values import Word, check_names, read_files, typed

TITLE = "Keras on TPUs: your run"
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: .4rem .8rem; border-bottom: 1px solid #ddd }
pre { color: #b3261e; white-space: pre-wrap; margin: 0 }
"""


def main(
    wanted: list[str], settings: list[list[str]], files: list[str], out: str | None, at_once: int
) -> int:
    """Run the notebooks, or all lessons, and return the exit status."""
    given = read_files(files) | {name: Word(text) for name, text in settings}
    paths = list(dict.fromkeys(map(find_notebook, wanted))) or all_lessons()
    if len({path.stem for path in paths}) < len(paths):
        raise ParameterError("Two notebooks share a name, and so an output folder. Rename one.")
    contents = {path: read_notebook(path) for path in paths}
    declared = {path: parameter_defaults(contents[path], path.name) for path in paths}
    check_names(given, list(dict.fromkeys(name for names in declared.values() for name in names)))
    output_dir = output_folder(out, given.get("output_dir", "outputs"))
    jobs = []
    for path, defaults in declared.items():
        values = {key: typed(key, given[key], defaults[key]) for key in given if key in defaults}
        values = checked(values, defaults, output_dir)
        folder = output_dir / path.stem
        jobs.append(Job(path.stem, path, contents[path], values, folder, may_skip=not wanted))
    check_jobs(jobs, at_once)
    index = output_dir / "index.html"
    if index.exists() and TITLE.encode() not in index.read_bytes():
        raise ParameterError(f"The run would overwrite {index}. Choose another --out.")
    outcomes = run_jobs(jobs, at_once)
    write_whole(index, _index_page(output_dir))
    rows = [_cells(outcome) for outcome in outcomes]
    table = aligned([list(rows[0]), *(list(row.values()) for row in rows)])
    print(f"\n{table}\n\nRead them: {index}")
    return max((outcome.status for outcome in outcomes if not outcome.skipped), default=0)


def output_folder(out: str | None, output_dir: Any) -> Path:
    chosen = out or typed("output_dir", output_dir, "")
    check_parameters({"output_dir": chosen})
    return Path(chosen).expanduser().resolve()


def checked(values: dict[str, Any], defaults: dict[str, Any], output_dir: Path) -> dict[str, Any]:
    """The values that a notebook is given, with its output_dir if it declares one."""
    if "output_dir" in defaults:
        values = values | {"output_dir": str(output_dir)}
    check_parameters(values)
    return values


def _cells(outcome: Outcome) -> dict[str, str]:
    found = outcome.results
    accuracy, speed = found.get("test_accuracy"), found.get("examples_per_second")
    split = " (validation)" if found.get("scored_split") == "validation" else ""
    return {
        "lesson": outcome.name,
        "status": "skipped" if outcome.skipped else "FAILED" if outcome.status else "ok",
        "seconds": f"{outcome.seconds:.0f}" if outcome.seconds else "",
        "backend": found.get("backend", ""),
        "device": f"{found['device']} x{found['replicas']}" if "replicas" in found else "",
        "model": found.get("model", ""),
        "test accuracy": "" if accuracy is None else f"{accuracy:.4f}{split}",
        "examples/s": "" if speed is None else f"{speed:,.0f}",
    }


def _index_page(output_dir: Path) -> str:
    """List every run in the folder, whichever command made it."""
    headings = _cells(Outcome(""))
    rows = ["".join(f"<th>{heading}</th>" for heading in headings)]
    for folder in sorted(output_dir.iterdir()):
        page = folder / f"{folder.name}.html"
        if not (outcome := recorded_outcome(folder)):
            continue
        name, *rest = map(html.escape, _cells(outcome).values())
        if page.exists():
            name = f'<a href="{quote(folder.name)}/{quote(page.name)}">{name}</a>'
        rows.append("".join(f"<td>{cell}</td>" for cell in (name, *rest)))
        if outcome.error:
            error = html.escape(outcome.error)
            rows.append(f'<td colspan="{len(headings)}"><pre>{error}</pre></td>')
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Keras on TPUs</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{STYLE}</style><h1>{TITLE}</h1>"
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        "<p>Logical CPU devices check correctness. Their speed says nothing about a TPU's.</p>"
    )
