"""`nbhelpers export`: notebooks that open in Colab or Kaggle with no checkout."""

import base64
import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

import nbformat
from nbformat import NotebookNode

from nbhelpers.errors import ParameterError
from nbhelpers.tools import kaggle_folder, lessons
from nbhelpers.tools.credentials import refuse_secret_values, refuse_secrets
from nbhelpers.tools.standalone import make_standalone, relink
from nbhelpers.tools.values import check_declared, read_given, values_for

ORIGIN, FINGERPRINT = "nbhelpers_origin", "nbhelpers_export"
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
# Editors add much to a cell's metadata, so what stays is what is listed.
FOLDS = ("cellView", "_kg_hide-input", "_kg_hide-output", "jp-MarkdownHeadingCollapsed")
KEPT = ("tags", "format", "raw_mimetype", *FOLDS)


def main(
    folder: Path,
    wanted: list[str],
    settings: list[list[str]],
    files: list[str],
    repo: str | None = None,
    all_helpers: bool = False,
    owner: str | None = None,
) -> None:
    """Export the notebooks, or all lessons. Everything is checked before anything is written."""
    for word in (str(folder), *wanted, *files):  # Errors repeat these.
        refuse_secrets(word, "the command")
    if repo is not None and not re.fullmatch(r"[\w-]+/[\w.-]+", repo, re.ASCII):
        raise ParameterError("--repo must be a GitHub repository as OWNER/NAME.")
    if owner is not None and not re.fullmatch(r"[\w-]+", owner, re.ASCII):
        raise ParameterError("--kaggle must be your user name on Kaggle.")
    paths = list(dict.fromkeys(map(lessons.find_notebook, wanted))) or lessons.all_lessons()
    if len({_slug(path) for path in paths}) < len(paths):
        raise ParameterError("Two notebooks would be exported under one name. Rename one.")
    notebooks = {path: _pruned(path) for path in paths}
    declared = {path: lessons.parameters_of(notebooks[path], path.name) for path in paths}
    given = read_given(files, settings)
    _refuse_secret_parameters(given)
    check_declared(given.keys() - {"device"}, *declared.values())

    texts, notes = {}, []
    for path, notebook in notebooks.items():
        values = values_for(given, {"device": lessons.Parameter()} | declared[path])
        _refuse_secret_parameters(values)  # Text may have become a mapping, with names in it.
        usual = declared[path].get("device", lessons.Parameter()).default
        # Nobody watches a run that was pushed to Kaggle, so there it insists on the TPU.
        any_device = "tpu" if owner else "auto"
        device = values.get("device", usual if usual in ("tpu", "gpu", "cpu") else any_device)
        if owner and usual == "auto":  # So that set-up refuses an idle chip too.
            values["device"] = device
        target = folder / path.stem / path.name if owner else folder / path.name
        origin = _origin(path, folder)
        earlier = [file for file in folder.glob("*/*.ipynb") if file.stem == file.parent.name]
        for other in earlier if owner else filter(Path.exists, [target]):
            if _slug(other) == _slug(path):
                _refuse_to_overwrite(other, origin)
        make_standalone(notebook, path, values, device, repo, all_helpers)
        relink(notebook, target, repo)
        notebook.metadata.update({ORIGIN: origin, FINGERPRINT: _fingerprint(notebook)})
        if not nbformat.validator.isvalid(notebook):  # The details would quote the notebook.
            raise ParameterError(f"{path.name} has a malformed cell, tag or attachment. Mend it.")
        texts[target] = nbformat.writes(notebook) + "\n"
        metadata = {}
        if owner:
            metadata = kaggle_folder.metadata_for(path, target, texts[target], owner, device)
            texts[target.with_name(kaggle_folder.METADATA)] = json.dumps(metadata, indent=2) + "\n"
        notes += kaggle_folder.notes(path, target, metadata)
    for target, text in texts.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    print(f"Wrote {len(paths)} notebook(s) to {folder}.", *notes, sep="\n")


def _pruned(path: Path) -> NotebookNode:
    """The notebook with no outputs and no trace of who ran it where. A secret in it is refused."""
    notebook = lessons.read_notebook(path)
    language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
    if not language.lower().startswith("python"):
        raise ParameterError(f"{path.name} is not a Python notebook, and an export runs as one.")
    if lessons.tagged(notebook, "injected-parameters"):
        raise ParameterError(f"{path} holds the values of a run. Export the notebook that was run.")
    numbered = enumerate(notebook.cells, 1)
    cells = [_pruned_cell(cell, f"cell {number} of {path.name}") for number, cell in numbered]
    metadata = {"language_info": {"name": "python"}, "kernelspec": KERNEL}
    return nbformat.from_dict(
        {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    )


def _pruned_cell(cell: NotebookNode, place: str) -> dict[str, object]:
    if not isinstance(cell.get("source"), str) or "cell_type" not in cell:
        raise ParameterError(f"Mend {place}, which is not code, Markdown or raw text.")
    refuse_secrets(cell.source, place)
    metadata = {name: cell.metadata[name] for name in KEPT if cell.metadata.get(name)}
    if lessons.collapsed_title(cell):
        metadata["jupyter"] = {"source_hidden": True}
    refuse_secret_values("", metadata, f"the metadata of {place}")
    new = {"cell_type": cell.cell_type, "source": cell.source, "metadata": metadata}
    if cell.cell_type == "code":
        return new | {"outputs": [], "execution_count": None}
    for name, formats in (cell.get("attachments") or {}).items():
        if f"attachment:{name}" in cell.source + unquote(cell.source):
            new.setdefault("attachments", {})[name] = formats
            for data in map(str, formats.values()):
                with contextlib.suppress(ValueError):  # Only some, such as SVG, are text in base64.
                    data += "\n" + base64.b64decode(data).decode()
                refuse_secrets(data, f"an attachment of {place}")
    return new


def _refuse_secret_parameters(values: dict[str, object]) -> None:
    for name, value in values.items():
        refuse_secrets(name, "a parameter's name")
        refuse_secret_values(name, value, f"the parameter {name}")


def _slug(path: Path) -> str:
    """Kaggle takes a_b and A-b for one notebook."""
    return re.sub(r"[\W_]+", "-", path.stem.lower())


def _origin(path: Path, folder: Path) -> str:
    """Tells notebooks of one name apart. It shows no path, and is the same in every clone."""
    if path in lessons.all_lessons():
        return "lesson"
    with contextlib.suppress(ValueError):  # They may be on two of Windows's drives.
        path = Path(os.path.relpath(path, folder.resolve()))
    return hashlib.sha256(os.fsencode(path.as_posix())).hexdigest()[:8]


def _fingerprint(notebook: NotebookNode) -> str:
    cells = [(cell.source, bool(cell.get("outputs"))) for cell in notebook.cells]
    return hashlib.sha256(json.dumps(cells).encode()).hexdigest()[:16]


def _refuse_to_overwrite(target: Path, origin: str) -> None:
    existing = lessons.read_notebook(target)
    if existing.metadata.get(FINGERPRINT) != _fingerprint(existing):
        raise ParameterError(
            f"{target} is not an untouched export, and would be overwritten. "
            "Move it, or export to another folder."
        )
    # An export of an earlier release does not say where it is from, so its name must do.
    has_lessons_name = (lessons.LESSONS / target.name).exists()
    if existing.metadata.get(ORIGIN, "lesson" if has_lessons_name else origin) != origin:
        raise ParameterError(
            f"{target} is the export of another notebook, and the two would go under one name. "
            "Rename yours, export to another folder, or delete that file if yours has only moved."
        )
