"""Running a lesson with other parameters, or without some of its cells."""

import json
import re
from pathlib import Path

import nbformat
from conftest import cli

from nbhelpers.tools.lessons import cells_of, find_notebook, read_notebook
from scripts.cells import execute, twin_of


def command_for(notebook, out, **parameters):
    pairs = [word for name, value in parameters.items() for word in ("-p", name, value)]
    return ["run", notebook, *pairs, "--out", out]


def results_of(notebook, out, **parameters):
    done = cli(*command_for(notebook, out, **parameters))
    assert done.returncode == 0, done.stdout + done.stderr
    [path] = out.glob("*/results.json")
    return json.loads(path.read_text())


def without_cells(number, folder, *texts, **values):
    """A copy of a lesson without the cells that hold these texts. `values` are set, and saved."""
    path = find_notebook(str(number))
    notebook = read_notebook(path)
    notebook.cells = [each for each in notebook.cells if not any(t in each.source for t in texts)]
    last = notebook.cells[-1]
    for name, value in values.items():
        last.source = f"{name} = {value}\n{last.source}".replace(
            "    settings,\n", f"    settings,\n    {name}={name},\n"
        )
    nbformat.write(notebook, folder / path.name)
    return folder / path.name


def run_tagged(number, names, *tags):
    for cell in cells_of(twin_of(number), "code"):
        if set(tags).intersection(cell.metadata.get("tags", [])):
            execute(cell.source, names)


def run_whole(number, **parameters):
    """Every cell of a lesson, in this process. Returns its variables."""
    first, *others = cells_of(twin_of(number), "code")
    execute(first.source, names := {})
    names |= {name: value for name, value in parameters.items() if name in names}
    for cell in others:
        if magic := re.match(r'%%writefile "(.*)"\n', cell.source):
            Path(magic[1].format_map(names)).write_text(cell.source[magic.end() :])
        else:
            execute(cell.source, names)
    return names
