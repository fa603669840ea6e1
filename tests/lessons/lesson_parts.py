"""Running a lesson with other parameters, or without some of its cells."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
from conftest import cli, run

import nbhelpers
from nbhelpers.tools.lessons import cells_of, find_notebook, read_notebook, tagged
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


def cells_before_the_model(number, *tags, **parameters):
    """Run a KerasHub lesson's cells that need no model. This process cannot import KerasHub."""
    notebook, names = twin_of(number), {"nbhelpers": nbhelpers}
    names["settings"] = SimpleNamespace(preset="quick", device="cpu", platform="local")
    execute(tagged(notebook, "parameters")[0].source, names)
    execute(tagged(notebook, "imports")[0].source.replace("import keras_hub\n", ""), names)
    names |= parameters
    for tag in tags:
        execute(tagged(notebook, tag)[0].source, names)
    return names


def in_one_process(number, folder, *runs):
    """Several runs of a KerasHub lesson, as `several_runs.py` describes. Returns their reports."""
    script = Path(__file__).with_name("several_runs.py")
    done = run(sys.executable, script, number, json.dumps(runs, default=str), cwd=folder)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return json.loads((folder / "reports.json").read_text())
