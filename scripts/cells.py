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
    if recipe and recipe[0].cell_type == "markdown":
        return FENCED.findall(recipe[0].source)
    code = "\n\n".join(cell.source for cell in recipe)
    if number not in (2, 3, 4, 5):
        return [code] if code else []
    opening = programs_of(1)
    for cell in tagged(notebook, "take-away"):
        opening += [*FENCED.findall(cell.source), tagged(notebook, "parameters")[0].source]
    return ["\n\n".join([*opening, re.sub(r"(?m)^.*\bsettings\..*\n", "", code)])]
