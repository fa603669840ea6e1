"""Running a lesson with other parameters, or without some of its cells."""

import json

import nbformat
from conftest import cli

from nbhelpers.tools.lessons import find_notebook, read_notebook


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
