"""A notebook with only what it needs. Editors add much else, so what stays is what is listed."""

import base64
import contextlib
from urllib.parse import unquote

import nbformat
from nbformat import NotebookNode

from nbhelpers._errors import ParameterError
from nbhelpers.tools.credentials import refuse_secret_values, refuse_secrets

FOLDS = ("_kg_hide-input", "_kg_hide-output", "jp-MarkdownHeadingCollapsed")
RAW_FORMATS = ("format", "raw_mimetype")


def pruned(notebook: NotebookNode, name: str) -> NotebookNode:
    """A copy with no outputs and no trace of who ran it where. A secret in it is refused."""
    language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
    if not str(language).lower().startswith("python"):
        raise ParameterError(f"{name} is not a Python notebook, and an export runs as one.")
    cells = [
        _pruned_cell(cell, f"cell {number} of {name}")
        for number, cell in enumerate(notebook.cells, 1)
    ]
    metadata = {"language_info": {"name": "python"}}
    return nbformat.from_dict(
        {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    )


def _pruned_cell(cell: NotebookNode, place: str) -> dict[str, object]:
    kind, source, old = cell.get("cell_type"), cell.get("source"), cell.metadata
    if kind not in ("code", "markdown", "raw") or not isinstance(source, str):
        raise ParameterError(f"Mend {place}, which is not code, Markdown or raw text.")
    refuse_secrets(source, place)

    metadata: dict[str, object] = {name: True for name in FOLDS if old.get(name) is True}
    if isinstance(tags := old.get("tags"), list) and tags:
        metadata["tags"] = list(dict.fromkeys(tag for tag in tags if isinstance(tag, str)))
    if isinstance(old.get("jupyter"), dict) and old.jupyter.get("source_hidden"):
        metadata["jupyter"] = {"source_hidden": True}
    if old.get("cellView") in ("form", "code", "both"):
        metadata["cellView"] = old.cellView
    if kind == "raw":
        metadata |= {name: old[name] for name in RAW_FORMATS if isinstance(old.get(name), str)}
    refuse_secret_values("", metadata, f"the metadata of {place}")

    new = {"cell_type": kind, "source": source, "metadata": metadata}
    if kind == "code":
        return new | {"outputs": [], "execution_count": None}
    shown = {
        name: formats
        for name, formats in (cell.get("attachments") or {}).items()
        if any(f"attachment:{name}" in text for text in (source, unquote(source)))
    }
    for formats in shown.values():
        for data in map(str, formats.values()):
            with contextlib.suppress(ValueError):  # Only some, such as SVG, are text in base64.
                data += "\n" + base64.b64decode(data).decode()
            refuse_secrets(data, f"an attachment of {place}")
    return new | {"attachments": shown} if shown else new
