"""A lesson's own cells, for the tests and benchmarks that run them outside a notebook."""

import itertools
import linecache
import re
from pathlib import Path
from typing import Any

import jupytext

from nbhelpers.tools.lessons import tagged

TWINS = Path(__file__).resolve().parents[1] / "notebooks" / "src"
FENCED = re.compile(r"(?s)```python\n(.*?)```")
_serial = itertools.count()


def twin_of(number: int | str) -> Any:
    [twin] = TWINS.glob(f"{int(number):02}_*.py")
    return jupytext.read(twin)


def execute(source: str, names: dict[str, Any]) -> None:
    """As a kernel does, keep the source where AutoGraph will look for it."""
    file = f"cell_{next(_serial)}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names.setdefault("__name__", "__main__")
    exec(compile(source, file, "exec"), names)


def run_cells(number: int | str, *tags: str, **names: Any) -> dict[str, Any]:
    """Execute the cell with each of these tags, in this process, and return their variables."""
    notebook = twin_of(number)
    for tag in tags:
        [cell] = tagged(notebook, tag)
        execute(cell.source, names)
    return names


def programs_of(number: int) -> list[str]:
    """What a reader takes away from a lesson, put together as that lesson tells them to."""
    notebook = twin_of(number)
    recipe = tagged(notebook, "recipe")
    code = "\n\n".join(cell.source for cell in recipe)
    without_us = re.sub(r"(?m)^.*\bsettings\..*\n", "", code)
    given = [
        block for cell in tagged(notebook, "take-away") for block in FENCED.findall(cell.source)
    ]
    parameters = [tagged(notebook, "parameters")[0].source] if given else []
    if number in (2, 3, 4, 5):
        programs = [[*programs_of(1), *given, *parameters, without_us]]
    elif number in (8, 9, 13, 15):
        programs = [[*given, *parameters, without_us]]
    elif number == 7:
        on_tensorflow, on_jax = given
        openings = [[*programs_of(1), on_tensorflow], [on_jax]]
        programs = [[*opening, *parameters, code] for opening in openings]
    elif number == 11:
        on_jax, ending = given
        programs = [[opening, code, ending] for opening in (*programs_of(1), on_jax)]
    else:
        programs = [[code]] if code else []
    return ["\n\n".join(parts) for parts in programs]
