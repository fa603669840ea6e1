"""One notebook, changed so that it runs where the course is not installed."""

import ast
import json
import pprint
import re
from pathlib import Path
from urllib.parse import quote

import nbformat
from nbformat import NotebookNode
from papermill.translators import PythonTranslator

import nbhelpers
from nbhelpers.errors import ParameterError
from nbhelpers.machine import find_chip
from nbhelpers.parameters import RULES
from nbhelpers.tools import lessons
from nbhelpers.tools.archive import helper_archive
from nbhelpers.tools.mentions import QUOTED
from nbhelpers.tools.neighbours import files_to_carry, refuse_local_values

UNPACK = """\
# @title The course's helpers: run this cell, there is no need to read it
# The long line is source code from nbhelpers {version}: a zip archive, in xz, in base64.
# It is unpacked into a temporary folder, sys.path[0], where you can read it.
import base64
import io
import lzma
import os
import sys
import tempfile
import zipfile

_archive = "{archive}"

if "nbhelpers" not in sys.modules:
    sys.path.insert(0, tempfile.mkdtemp(prefix="nbhelpers-"))
    zipfile.ZipFile(io.BytesIO(lzma.decompress(base64.b64decode(_archive)))).extractall(sys.path[0])
    # So that `!python -m nbhelpers doctor` works too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.getenv("PYTHONPATH")]))
# This notebook carries no data, so the quick preset takes its sample from TFDS.
os.environ["NBHELPERS_SAMPLE_SOURCE"] = "tfds\""""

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
REQUIRE_TPU = f"""\
# @title Stop unless this machine has a TPU
from {find_chip.__module__} import find_chip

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

_files = {files}

for _name, _code in _files.items():
    _file = pathlib.Path(_name)
    if _file.exists() and _file.read_text("utf-8-sig", "surrogateescape") != _code:
        raise RuntimeError(f"Another {{_name}} is here. Delete it, or skip this cell to use it.")
    _file.parent.mkdir(parents=True, exist_ok=True)
    _file.write_text(_code, "utf-8", "surrogateescape")
importlib.invalidate_caches()"""
# How the cells begin that an earlier export added to a notebook that is exported again.
ADDED_CELLS = tuple(source[:30] for source in (UNPACK, INSTALL, REQUIRE_TPU, OWN_FILES))

# The newest Colab runtime with Python 3.12. Nobody has confirmed that it is offered with a TPU.
TENSORFLOW_RUNTIME = "2026.07"
ON_TENSORFLOW = re.compile(r"""nbhelpers\.start\([^)]*globals\(\)[^)]*backend=["']tensorflow""")
COURSE_LINK = re.compile(r"\[([^\]]*)\]\((?:(\d\d_\w+\.ipynb)|\.\./(docs/[\w-]+\.md))(#[\w-]+)?\)")
SET_AGAIN = "# Set by the export. As under papermill, the lines above use the defaults."
FIELD_TYPES = {str: "string", int: "integer", bool: "boolean"}


def make_standalone(
    notebook: NotebookNode,
    path: Path,
    values: dict[str, object],
    device: str,
    repo: str | None,
    all_helpers: bool,
) -> None:
    """Change a pruned notebook in place."""
    files = _files_carried_before(notebook)
    notebook.cells = [cell for cell in notebook.cells if not cell.source.startswith(ADDED_CELLS)]
    for number, cell in enumerate(notebook.cells):  # An editor's ids are random, or missing.
        cell.id = f"cell-{number}"
    if not (cells := lessons.cells_of(notebook, "code")):
        raise ParameterError(f"{path.name} has no code cell, so there is nothing to run.")
    is_lesson, code = path in lessons.all_lessons(), "\n".join(cell.source for cell in cells)
    declared = lessons.parameters_of(notebook, path.name)
    written = {name: each.code for name, each in declared.items()}
    written |= {name: repr(value) for name, value in values.items()}
    refuse_local_values(path, code, {name: QUOTED.findall(written[name]) for name in written})
    files |= files_to_carry(path, code)
    for cell in lessons.tagged(notebook, "parameters")[:1]:
        own = {name: value for name, value in values.items() if name in declared}
        cell.source = _with(_as_form(cell.source, declared) if is_lesson else cell.source, own)

    if repo:
        added = {"helpers": INSTALL.format(repo=repo)}
    else:  # A reader's own code may reach the helpers in ways that we cannot see.
        archive = helper_archive(code if is_lesson and not (all_helpers or files) else None)
        added = {"helpers": UNPACK.format(version=nbhelpers.__version__, archive=archive)}
    if device == "tpu" and values.get("tpu_name", "local") == "local":
        added["require-tpu"] = REQUIRE_TPU
    if files:
        added["own-files"] = OWN_FILES.format(files=pprint.pformat(files, width=200))
    for name, source in added.items():
        cell = nbformat.v4.new_code_cell(source, id=name)
        cell.metadata.jupyter = {"source_hidden": True}
        notebook.cells.insert(notebook.cells.index(cells[0]), cell)
    for cell in notebook.cells:
        if title := lessons.collapsed_title(cell):
            cell.metadata.update({"cellView": "form", "_kg_hide-input": True})  # Colab, Kaggle.
            if cell.cell_type == "code" and not cell.source.startswith(("# @title", "%%")):
                cell.source = f"# @title {title}\n{cell.source}"

    if device != "cpu":  # Colab picks an upload's hardware from these.
        notebook.metadata.accelerator = "GPU" if device == "gpu" else "TPU"
    if device in ("tpu", "auto"):
        notebook.metadata.colab = {"gpuType": "V5E1"}
        if ON_TENSORFLOW.search(code):
            notebook.metadata.colab["runtime_attributes"] = {"runtime_version": TENSORFLOW_RUNTIME}


def relink(notebook: NotebookNode, target: Path, repo: str | None) -> None:
    """An upload has no neighbours, so a link leads to the repository, or becomes a file's name."""
    target = target.resolve()
    root = next((parent for parent in target.parents if (parent / ".git").exists()), None)
    folder = target.parent.relative_to(root) if root else Path("notebooks/colab")
    page = f"{repo}/blob/main/{quote((folder / target.name).as_posix())}"
    in_colab = f"https://colab.research.google.com/github/{page}"

    def moved(link: re.Match[str]) -> str:
        text, lesson, manual, anchor = link.groups("")
        if not repo:
            return f"{text} (`{lesson or manual}`)"
        if lesson:
            return f"[{text}]({in_colab.rpartition('/')[0]}/{lesson})"
        return f"[{text}](https://github.com/{repo}/blob/main/{manual}{anchor})"

    for cell in lessons.cells_of(notebook, "markdown"):
        cell.source = COURSE_LINK.sub(moved, cell.source)
    lessons.embed_diagrams(notebook)
    if repo and notebook.cells[0].cell_type == "markdown":
        notebook.cells[0].source += (
            "\n\n[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]"
            f"({in_colab}) [![Open in Kaggle](https://kaggle.com/static/images/open-in-kaggle.svg)]"
            f"(https://kaggle.com/kernels/welcome?src=https://github.com/{page})"
        )


def _files_carried_before(notebook: NotebookNode) -> dict[str, str]:
    """An export that is exported again has left its neighbours behind, so it keeps its copies."""
    for cell in notebook.cells:
        if cell.source.startswith(OWN_FILES[:30]):
            try:
                return ast.literal_eval(cell.source.split("\n_files = ")[1].split("\n\nfor ")[0])
            except (IndexError, SyntaxError, ValueError):
                raise ParameterError("Mend or delete the cell called Your own files.") from None
    return {}


def _with(source: str, values: dict[str, object]) -> str:
    """A parameters cell that ends with these values, and otherwise computes what it did.

    papermill sets its values after the cell, so what the cell derives comes from the defaults. A
    default that anything uses therefore stays, and its form field moves to the line that counts.
    """
    for name, value in values.items():
        new, tree = PythonTranslator.translate(value), ast.parse(source)
        uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
        match [statement for statement in tree.body if uses[-1] in ast.iter_child_nodes(statement)]:
            case [ast.Assign([_], old) | ast.AnnAssign(_, _, ast.expr() as old)] if len(uses) == 1:
                lines = source.encode().splitlines(keepends=True)  # The parser counts in bytes.
                before = b"".join(lines[: old.lineno - 1]) + lines[old.lineno - 1][: old.col_offset]
                after = b"".join(lines[(old.end_lineno or 1) - 1 :])[old.end_col_offset :]
                source = before.decode() + new + after.decode()
            case _:
                with_field = re.compile(rf"(?m)^({name} *[:=].*?)( *# ?@param.*)")
                field = found[2] if (found := with_field.search(source)) else ""
                heading = "" if SET_AGAIN in source else f"\n\n{SET_AGAIN}"
                source = with_field.sub(r"\1", source) + f"{heading}\n{name} = {new}{field}"
    return source


def _as_form(source: str, declared: dict[str, lessons.Parameter]) -> str:
    """A lesson's parameters as a Colab form, whose fields state their types themselves."""

    def field(line: re.Match[str]) -> str:
        name, value, comment = line.groups("")
        kind = FIELD_TYPES.get(type(declared[name].default), "raw")
        if declared[name].takes(str) and value == "None":  # A text field needs no quotes.
            kind, value, comment = "string", '""', comment.replace("None", "empty")
        form = json.dumps((name in RULES and RULES[name].choices) or {"type": kind})
        return f"# @markdown `{name}`: {comment}\n{name} = {value}  # @param {form}"

    source = re.sub(r"(?m)^from typing import .*\n+", "", source)
    return re.sub(r"(?m)^(\w+)(?:: .*?)? = (.*?)(?:  # (.*))?$", field, source)
