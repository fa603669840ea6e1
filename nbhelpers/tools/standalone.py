"""One notebook, changed so that it runs where the course is not installed."""

import ast
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from nbformat import NotebookNode
from papermill.translators import PythonTranslator

import nbhelpers
from nbhelpers._errors import ParameterError
from nbhelpers.lesson.parameters import RULES
from nbhelpers.tools import lessons
from nbhelpers.tools.archive import helper_archive
from nbhelpers.tools.local_data import refuse_local_values
from nbhelpers.tools.neighbours import modules_to_carry

UNPACK = """\
# @title The course's helpers: run this cell, there is no need to read it
# The long line is a zip archive, in base64, of source from nbhelpers and tpu_check {version}.
# It is unpacked into a temporary folder, sys.path[0], where you can read it.
import base64
import io
import os
import sys
import tempfile
import zipfile

_archive = "{archive}"

if "nbhelpers" not in sys.modules:
    sys.path.insert(0, tempfile.mkdtemp(prefix="nbhelpers-"))
    zipfile.ZipFile(io.BytesIO(base64.b64decode(_archive))).extractall(sys.path[0])
    # So that `!python -m nbhelpers doctor` works too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.getenv("PYTHONPATH")]))
# This notebook carries no data, so the quick preset takes its sample from TFDS.
os.environ["NBHELPERS_SAMPLE_SOURCE"] = "tfds\""""

# The newest Colab runtime with Python 3.12. Nobody has confirmed that it is offered with a TPU.
TENSORFLOW_RUNTIME = "2026.07"
ON_TENSORFLOW = re.compile(r"""nbhelpers\.start\([^)]*globals\(\)[^)]*backend=["']tensorflow""")
LESSON_LINK = re.compile(r"\[([^\]]*)\]\((\d\d_\w+\.ipynb)\)")
MANUAL_LINK = re.compile(r"\[([^\]]*)\]\(\.\./(docs/[\w-]+\.md)(#[\w-]+)?\)")
SET_AGAIN = "# Set by the export. As under papermill, the lines above use the defaults."
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}

INSTALL = """\
# @title Install the helper package from {repo}
import importlib.util
import subprocess
import sys

if importlib.util.find_spec("nbhelpers") is None:
    # --no-deps: the next cell works out what this runtime needs.
    _pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    if subprocess.run([*_pip, "git+https://github.com/{repo}"]).returncode:
        raise RuntimeError("Could not install from {repo}. On Kaggle, turn on Internet.")
    importlib.invalidate_caches()"""

# It reads the list of hardware, since starting JAX or TensorFlow here would be too early.
REQUIRE_TPU = """\
# @title Stop unless this machine has a TPU
from nbhelpers.runtime.machine import find_chip

if not find_chip():
    raise RuntimeError(
        "This notebook was exported for a TPU, and this machine has none. Check the accelerator, "
        "your quota and that your account is verified, or export it again with -p device cpu."
    )"""

# In the current folder, where `import`, `%run` and `!python` all look.
OWN_FILES = """\
# @title Your own files, which were beside this notebook
import importlib
import pathlib

_files = {{
{files}}}

for _name, _code in _files.items():
    _file = pathlib.Path(_name)
    if not _file.exists():
        _file.parent.mkdir(parents=True, exist_ok=True)
        _file.write_bytes(_code)
    elif _file.read_bytes().splitlines() != _code.splitlines():
        raise RuntimeError(f"Another {{_name}} is here. Delete it, or skip this cell to use it.")
importlib.invalidate_caches()"""
# How the cells begin that an earlier export added to a notebook that is exported again.
ADDED_CELLS = tuple(source[:30] for source in (UNPACK, INSTALL, REQUIRE_TPU, OWN_FILES))


def fingerprint(notebook: Any) -> str:
    cells = [(cell.source, bool(cell.get("outputs"))) for cell in notebook.cells]
    return hashlib.sha256(json.dumps(cells).encode()).hexdigest()[:16]


def _path_in_repository(target: Path) -> str:
    """Where a badge finds the notebook: its place in the checkout, or else the usual one."""
    target = target.resolve()
    root = next((parent for parent in target.parents if (parent / ".git").exists()), None)
    return target.relative_to(root).as_posix() if root else f"notebooks/colab/{target.name}"


def make_standalone(
    notebook: Any,
    path: Path,
    target: Path,
    values: dict[str, Any],
    device: str,
    repo: str | None,
    all_helpers: bool,
) -> None:
    """Change a pruned notebook in place."""
    files = _files_carried_before(notebook)
    notebook.cells = [cell for cell in notebook.cells if not cell.source.startswith(ADDED_CELLS)]
    for number, cell in enumerate(notebook.cells):  # An editor's ids are random, or missing.
        cell.id = f"cell-{number}"
    code = lessons.cells_of(notebook, "code")
    if not code:
        raise ParameterError(f"{path.name} has no code cell, so there is nothing to run.")
    if lessons.tagged(notebook, "injected-parameters"):
        raise ParameterError(f"{path} holds the values of a run. Export the notebook that was run.")
    is_lesson = path in lessons.all_lessons()
    for cell in lessons.tagged(notebook, "parameters")[:1]:
        if is_lesson:
            cell.source = _as_form(cell.source, lessons.parameters_of(notebook, path.name))
        cell.source = _with_values(cell.source, values)
        refuse_local_values(path, [cell.source for cell in code], cell.source)
    sources = [cell.source for cell in code]
    files |= modules_to_carry(path, sources)
    page = f"{repo}/blob/main/{quote(_path_in_repository(target))}"
    siblings = f"https://colab.research.google.com/github/{page.rpartition('/')[0]}"
    # An upload has no neighbours, so without a repository a link becomes the file's name.
    link = rf"[\1]({siblings}/\2)" if repo else r"\1 (`\2`)"
    to_manual = rf"[\1](https://github.com/{repo}/blob/main/\2\3)" if repo else r"\1 (`\2`)"
    for cell in lessons.cells_of(notebook, "markdown"):
        cell.source = MANUAL_LINK.sub(to_manual, LESSON_LINK.sub(link, cell.source))
    lessons.embed_diagrams(notebook)
    notebook.metadata.update(_runtime_request("\n".join(sources), device), kernelspec=KERNEL)

    if repo:
        source = INSTALL.format(repo=repo)
    else:  # A reader's own code may reach the helpers in ways that we cannot see.
        uses = "\n".join(sources) if is_lesson and not (all_helpers or files) else None
        source = UNPACK.format(version=nbhelpers.__version__, archive=helper_archive(uses))
    if repo and notebook.cells[0].cell_type == "markdown":
        notebook.cells[0].source += (
            "\n\n[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]"
            f"(https://colab.research.google.com/github/{page}) "
            "[![Open in Kaggle](https://kaggle.com/static/images/open-in-kaggle.svg)]"
            f"(https://kaggle.com/kernels/welcome?src=https://github.com/{page})"
        )
    added = {"helpers": source}
    if device == "tpu" and values.get("tpu_name", "local") == "local":
        added["require-tpu"] = REQUIRE_TPU
    if files:
        added["own-files"] = _own_files_cell(files)
    for name, source in added.items():
        cell = nbformat.v4.new_code_cell(source, id=name)
        cell.metadata.jupyter = {"source_hidden": True}
        notebook.cells.insert(notebook.cells.index(code[0]), cell)
    for cell in notebook.cells:
        if title := lessons.collapsed_title(cell):
            cell.metadata.update({"cellView": "form", "_kg_hide-input": True})  # Colab, Kaggle.
            keeps_first_line = cell.source.startswith(("# @title", "%%"))
            if cell.cell_type == "code" and not keeps_first_line:
                cell.source = f"# @title {title}\n{cell.source}"
    notebook.metadata["nbhelpers_export"] = fingerprint(notebook)


def _own_files_cell(files: dict[str, bytes]) -> str:
    entries = ""
    for name, code in files.items():
        lines = "".join(f"        {line!r}\n" for line in code.splitlines(keepends=True) or [b""])
        entries += f"    {name!r}: (\n{lines}    ),\n"
    return OWN_FILES.format(files=entries)


def _files_carried_before(notebook: NotebookNode) -> dict[str, bytes]:
    """An export that is exported again has left its neighbours behind, so it keeps its copies."""
    for cell in notebook.cells:
        if cell.source.startswith(OWN_FILES[:30]):
            try:
                return ast.literal_eval(cell.source.split("\n_files = ")[1].split("\n\nfor ")[0])
            except (IndexError, SyntaxError, ValueError):
                raise ParameterError("Mend or delete the cell called Your own files.") from None
    return {}


def _with_values(source: str, values: Mapping[str, object]) -> str:
    """A parameters cell that ends with these values, and otherwise computes what it did.

    papermill sets its values after the cell, so what the cell derives comes from the defaults. A
    default is therefore replaced only where nothing can see it. Otherwise the value is set again
    at the end, and takes its form field along.
    """
    for name, value in values.items():
        body = ast.parse(source).body
        if not (uses := [statement for statement in body if name in _names_in(statement)]):
            continue
        new, field = PythonTranslator.translate(value), b""
        lines = source.encode().splitlines(keepends=True)  # The parser counts columns in bytes.
        from_last_use = ast.Module(body[body.index(uses[-1]) :], [])
        may_be_seen = any(isinstance(node, ast.Call) for node in ast.walk(from_last_use))
        match uses[-1]:
            case ast.Assign([ast.Name(target)], old) | ast.AnnAssign(ast.Name(target), _, old):
                if target == name and old and not may_be_seen:
                    before = lines[old.lineno - 1][: old.col_offset]
                    after = lines[(old.end_lineno or 0) - 1][old.end_col_offset :]
                    lines[old.lineno - 1 : old.end_lineno] = [before + new.encode() + after]
                    source = b"".join(lines).decode()
                    continue
        form = re.compile(rf"({name}\s*[:=].*?)( *# ?@param.*)".encode())
        for statement in uses:
            if found := form.match(line := lines[statement.lineno - 1]):
                lines[statement.lineno - 1], field = found[1] + line[found.end() :], found[2]
        source = b"".join(lines).decode()
        heading = "" if SET_AGAIN in source else f"\n\n{SET_AGAIN}"
        source += f"{heading}\n{name} = {new}{field.decode()}"
    return source


def _names_in(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}


def _runtime_request(code: str, device: str) -> dict[str, Any]:
    """The metadata from which Colab picks the hardware for an uploaded notebook."""
    if device in ("cpu", "gpu"):
        return {"accelerator": "GPU"} if device == "gpu" else {}
    colab: dict[str, Any] = {"gpuType": "V5E1"}
    if ON_TENSORFLOW.search(code):
        colab["runtime_attributes"] = {"runtime_version": TENSORFLOW_RUNTIME}
    return {"accelerator": "TPU", "colab": colab}


def _as_form(source: str, parameters: Mapping[str, lessons.Parameter]) -> str:
    """A lesson's parameters as a Colab form, whose fields state their types themselves."""

    def field(line: re.Match[str]) -> str:
        name, value, comment = line.groups()
        parameter = parameters[name]
        kind = {str: "string", int: "integer", bool: "boolean"}.get(type(parameter.default), "raw")
        if parameter.takes(str) and parameter.default is None:  # A text field needs no quotes.
            kind, value, comment = "string", '""', comment.replace("None", "empty")
        form = json.dumps((name in RULES and RULES[name].choices) or {"type": kind})
        return f"# @markdown `{name}`: {comment}\n{name} = {value}  # @param {form}"

    source = re.sub(r"(?m)^from typing import .*\n+", "", source)
    return re.sub(r"(?m)^(\w+)(?:: .*?)? = (.*?)  # (.*)", field, source)
