"""`nbhelpers export`: notebooks that open in Colab or Kaggle with no checkout."""

import hashlib
import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

import nbformat

from nbhelpers._errors import ParameterError
from nbhelpers.lesson.notebook import check_names
from nbhelpers.lesson.parameters import check_parameters
from nbhelpers.tools import kaggle_folder, lessons
from nbhelpers.tools.credentials import refuse_secret_values, refuse_secrets
from nbhelpers.tools.pruning import pruned
from nbhelpers.tools.standalone import fingerprint, make_standalone
from nbhelpers.tools.values import Word, read_files, typed

ORIGIN, LESSON = "nbhelpers_origin", "lesson"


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
    for word in (str(folder), *wanted, *files, repo or "", owner or ""):  # Errors repeat these.
        refuse_secrets(word, "the command")
    if repo is not None and not re.fullmatch(r"[\w-]+/[\w.-]+", repo, re.ASCII):
        raise ParameterError("--repo must be a GitHub repository as OWNER/NAME.")
    if owner is not None and not re.fullmatch(r"[\w-]+", owner, re.ASCII):
        raise ParameterError("--kaggle must be your user name on Kaggle.")
    paths = list(dict.fromkeys(map(lessons.find_notebook, wanted))) or lessons.all_lessons()
    if len({_slug(path) for path in paths}) < len(paths):
        raise ParameterError("Two notebooks would be exported under one name. Rename one.")
    originals = {path: _read(path) for path in paths}
    notebooks = {path: pruned(originals[path], path.name) for path in paths}
    declared = {path: lessons.parameters_of(notebooks[path], path.name) for path in paths}
    given = read_files(files) | {name: Word(text) for name, text in settings}
    _refuse_secret_parameters(given)
    if given.keys() - {"device"} and not any(declared.values()):
        raise ParameterError(
            f"{paths[0].name} declares no parameters. Give the cell that sets them the tag "
            "`parameters`, which in JupyterLab is under Property Inspector > Common Tools."
        )
    known = ["device", *(name for names in declared.values() for name in names)]
    check_names(given, list(dict.fromkeys(known)))

    texts, notes = {}, []
    for path, notebook in notebooks.items():
        defaults = {"device": lessons.Parameter()} | declared[path]
        values = {key: typed(key, given[key], defaults[key]) for key in given if key in defaults}
        _refuse_secret_parameters(values)  # Text may have become a mapping, with names in it.
        check_parameters(values)
        device = values.get("device") or _usual_device(defaults["device"].default, bool(owner))
        if (
            owner and defaults["device"].default == "auto"
        ):  # So that set-up refuses an idle chip too.
            values["device"] = device
        target = folder / path.stem / path.name if owner else folder / path.name
        origin = _origin(path, folder)
        if target.exists():
            _refuse_to_overwrite(target, origin)
        for other in folder.glob("*/*.ipynb") if owner else ():
            if other.stem == other.parent.name and _slug(other) == _slug(path):
                _refuse_to_overwrite(other, origin)  # Kaggle takes a_b and A-b for one notebook.
        make_standalone(notebook, path, target, values, device, repo, all_helpers)
        notebook.metadata[ORIGIN] = origin
        if not nbformat.validator.isvalid(notebook):  # The details would quote the notebook.
            raise ParameterError(f"{path.name} has a malformed tag or attachment. Remove it.")
        texts[target] = nbformat.writes(notebook) + "\n"
        metadata = {}
        if owner:
            metadata = kaggle_folder.metadata_for(path, target, texts[target], owner, device)
            texts[target.with_name(kaggle_folder.METADATA)] = json.dumps(metadata, indent=2) + "\n"
            command = shlex.join(["kaggle", "kernels", "push", "-p", str(target.parent)])
            notes.append(f"To run it with device {device}: {command}")
        had = kaggle_folder.count_sources(originals[path].metadata)
        if had and not any(map(metadata.get, kaggle_folder.SOURCES)):
            fix = f"List them in {kaggle_folder.METADATA}" if owner else "Add them again"
            notes.append(
                f"{path.name} had {had} data source(s) on Kaggle, which the export cannot name. "
                f"{fix} before you run it."
            )
    try:
        for target, text in texts.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ParameterError(f"Cannot write to {folder} ({error}). Choose another.") from error
    print(f"Wrote {len(paths)} notebook(s) to {folder}.", *dict.fromkeys(notes), sep="\n")


def _usual_device(default: object, for_kaggle: bool) -> str:
    """Nobody watches a run that was pushed to Kaggle, so there it insists on the TPU."""
    if default in ("tpu", "gpu", "cpu"):
        return str(default)
    return "tpu" if for_kaggle else "auto"


def _read(path: Path) -> nbformat.NotebookNode:
    logging.disable()  # nbformat logs whatever it finds invalid, with any secret in it.
    try:
        return lessons.read_notebook(path)
    finally:
        logging.disable(logging.NOTSET)


def _refuse_secret_parameters(values: Mapping[str, object]) -> None:
    for name, value in values.items():
        refuse_secrets(name, "a parameter's name")
        refuse_secret_values(name, value, f"the parameter {name}")


def _slug(path: Path) -> str:
    return re.sub(r"[\W_]+", "-", path.stem.lower())


def _origin(path: Path, folder: Path) -> str:
    """Tells notebooks of one name apart. It shows no path, and is the same in every clone."""
    if path in lessons.all_lessons():
        return LESSON
    try:
        route = Path(os.path.relpath(path, folder.resolve()))
    except ValueError:  # They are on two of Windows's drives.
        route = path
    return hashlib.sha256(os.fsencode(route.as_posix())).hexdigest()[:8]


def _refuse_to_overwrite(target: Path, origin: str) -> None:
    existing = _read(target)
    if existing.metadata.get("nbhelpers_export") != fingerprint(existing):
        raise ParameterError(
            f"{target} is not an untouched export, and would be overwritten. "
            "Move it, or export to another folder."
        )
    # An export of an earlier release does not say where it is from, so its name must do.
    has_lessons_name = target.name in (lesson.name for lesson in lessons.all_lessons())
    if existing.metadata.get(ORIGIN, LESSON if has_lessons_name else origin) != origin:
        raise ParameterError(
            f"{target} is the export of another notebook, and the two would go under one name. "
            "Rename yours, export to another folder, or delete that file if yours has only moved."
        )
