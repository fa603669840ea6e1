"""Notebooks of a cell or two, and a stand-in for the kernel that would run them."""

import json
from pathlib import Path

import nbformat
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_notebook

from nbhelpers.tools import jobs

HOSTILE = '"><script>alert(1)</script> & <i>'


def save(path, *sources, parameters=None, **metadata):
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in sources]
    if parameters:
        cells.insert(0, new_code_cell(parameters, metadata={"tags": ["parameters"]}))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(new_notebook() | {"cells": cells, "metadata": metadata}))
    return str(path)


def without_kernels(monkeypatch, figures_for):
    """Each run calls `figures_for(executed, values)`, and leaves what it returns as results."""

    def execute(content, executed, values, *_):
        nbformat.write(nbformat.from_dict(content | {"metadata": {"papermill": {}}}), executed)
        results = {"format_version": 1, "lesson": executed.stem} | figures_for(executed, values)
        executed.with_name("results.json").write_text(json.dumps(results))

    monkeypatch.setattr(jobs, "execute", execute)


def parsed(file):
    return BeautifulSoup(Path(file).read_text(encoding="utf-8"), "html.parser")
