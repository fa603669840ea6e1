"""`nbhelpers export`: lessons that open in Colab or Kaggle with no checkout."""

import ast
import base64
import hashlib
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat

from nbhelpers import __version__
from nbhelpers._errors import ParameterError
from nbhelpers.lesson.course import CPU_ONLY, JAX_COUNTERPARTS
from nbhelpers.lesson.parameters import OPTIONAL_TEXT, RULES
from nbhelpers.tools.lessons import PACKAGE, all_lessons, embed_diagrams, read_notebook, tagged

UNPACK = """\
# @title The course's helpers: run this cell, there is no need to read it
# The long line is a zip archive, in base64, of the source of nbhelpers and tpu_check {version}.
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
LESSON_LINK = re.compile(r"\[([^\]]*)\]\((\d\d_\w+\.ipynb)\)")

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


def export_lessons(folder: Path, repo: str | None = None) -> list[Path]:
    if repo is not None and not re.fullmatch(r"[\w-]+/[\w.-]+", repo, re.ASCII):
        raise ParameterError(f"--repo must be a GitHub repository as OWNER/NAME, not {repo!r}.")
    targets = {lesson: folder / lesson.name for lesson in all_lessons()}
    for target in targets.values():
        if target.exists():
            existing = read_notebook(target)
            if existing.metadata.get("nbhelpers_export") != _fingerprint(existing):
                raise ParameterError(
                    f"{target} is not an untouched export, and would be overwritten. "
                    "Move it, or export to another folder."
                )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for lesson, target in targets.items():
            nbformat.write(_standalone(lesson, repo, _path_in_repository(target)), target)
    except OSError as error:
        raise ParameterError(f"Cannot write to {folder} ({error}). Choose another.") from error
    return list(targets.values())


def _fingerprint(notebook: Any) -> str:
    cells = [(cell.source, bool(cell.get("outputs"))) for cell in notebook.cells]
    return hashlib.sha256(json.dumps(cells).encode()).hexdigest()[:16]


def _path_in_repository(target: Path) -> str:
    """Where a badge finds the notebook: its place in the checkout, or else the usual one."""
    target = target.resolve()
    root = next((parent for parent in target.parents if (parent / ".git").exists()), None)
    return target.relative_to(root).as_posix() if root else f"notebooks/colab/{target.name}"


def _standalone(lesson: Path, repo: str | None, path_in_repository: str) -> Any:
    notebook = read_notebook(lesson)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code:
        cell.outputs, cell.execution_count = [], None
    for cell in tagged(notebook, "parameters"):
        cell.source = "\n".join(map(_form_field, cell.source.splitlines()))
    folder = quote(path_in_repository).rpartition("/")[0]
    siblings = f"https://colab.research.google.com/github/{repo}/blob/main/{folder}".rstrip("/")
    # An upload has no neighbours, so without a repository a link becomes the file's name.
    link = rf"[\1]({siblings}/\2)" if repo else r"\1 (`\2`)"
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = LESSON_LINK.sub(link, cell.source)
    embed_diagrams(notebook)
    notebook.metadata.update(_runtime_request(lesson.stem))

    if repo:
        source = INSTALL.format(repo=repo)
        page = f"{repo}/blob/main/{quote(path_in_repository)}"
        notebook.cells[0].source += (
            "\n\n[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]"
            f"(https://colab.research.google.com/github/{page}) "
            "[![Open in Kaggle](https://kaggle.com/static/images/open-in-kaggle.svg)]"
            f"(https://kaggle.com/kernels/welcome?src=https://github.com/{page})"
        )
    else:
        source = UNPACK.format(version=__version__, archive=_helper_archive())
    hidden = {"cellView": "form", "jupyter": {"source_hidden": True}, "_kg_hide-input": True}
    helpers = nbformat.v4.new_code_cell(source, id="helpers", metadata=hidden)
    notebook.cells.insert(notebook.cells.index(code[0]), helpers)
    notebook.metadata["nbhelpers_export"] = _fingerprint(notebook)
    return notebook


def _runtime_request(lesson: str) -> dict[str, Any]:
    """The metadata from which Colab picks the hardware for an uploaded notebook."""
    if lesson in CPU_ONLY:
        return {}
    colab: dict[str, Any] = {"gpuType": "V5E1"}
    if lesson in JAX_COUNTERPARTS:
        colab["runtime_attributes"] = {"runtime_version": TENSORFLOW_RUNTIME}
    return {"accelerator": "TPU", "colab": colab}


def _form_field(line: str) -> str:
    """`name = value  # Comment` as a Colab form field, which is still plain Python."""
    assignment, _, comment = line.partition("  # ")
    name, _, text = assignment.partition(" = ")
    value = ast.literal_eval(text)
    if name in OPTIONAL_TEXT and value is None:  # A text field, so that no quotes are needed.
        value, assignment, comment = "", f'{name} = ""', comment.replace("None", "empty")
    kinds = {str: "string", int: "integer", bool: "boolean"}
    field = json.dumps(RULES[name].choices or {"type": kinds.get(type(value), "raw")})
    return f"# @markdown `{name}`: {comment}\n{assignment}  # @param {field}"


def _helper_archive() -> str:
    """The package's source as base64 text. Without dates, the same source gives the same text."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        packages = (PACKAGE, PACKAGE.with_name("tpu_check"))
        files = (file for package in packages for file in package.rglob("*"))
        for file in sorted(file for file in files if file.suffix in (".py", ".json")):
            entry = zipfile.ZipInfo(file.relative_to(PACKAGE.parent).as_posix())
            archive.writestr(entry, file.read_text(encoding="utf-8"), zipfile.ZIP_DEFLATED)
    return base64.b64encode(packed.getvalue()).decode()
