"""Refusing to export a notebook that needs data which only this machine has."""

import ast
import os
import re
from pathlib import Path

from nbhelpers._errors import ParameterError
from nbhelpers.tools.syntax import all_texts_in, calls_in, texts_in

READS = re.compile(r"open|(read|load).*|.*_from_directory|genfromtxt|imread|TFRecordDataset")
# After a line like this, there is no knowing which files the notebook finds.
FETCHES = re.compile(
    r"(?m)^[^#\n]*(?:\b(?:wget|curl|unzip|gdown|tar -?x\w*|git clone|git\+https|gsutil|extractall|"
    r"kaggle \w+ download|unpack_archive|urlretrieve|files\.upload|chdir)\b|%cd ).*"
)
# What an earlier run wrote is here too, and the next run makes it again.
IS_OUTPUT = re.compile(r"(?i)(^|_)out(put)?s?(_|dir|$)|(checkpoint|ckpt|log)_?dir|save|cache")
WRITES = (
    r"(?:save|save_weights|savez|savefig|export|dump|to_csv|makedirs|Checkpoints?|BackupAndRestore|"
    r"TensorBoard|CSVLogger)\((?:\w+, )?(?:\w+=|f[\"']\{)?NAME\b"
    r"|\bNAME\)?\.(?:mkdir|write_)|open\(NAME, [\"'][wax]"
)
IS_PLACE = re.compile(r"(?i)data$|dir|path|folder|file|images|photo|weights|preset$")
HOME = re.compile(r"/home/\w|/Users/\w|[A-Za-z]:[\\/]")
ON_EVERY_MACHINE = ("kaggle", "content", "dev", "etc", "proc", "sys", "usr")
TO_UPLOAD = (
    "An export carries no data. Put it in a Kaggle dataset or on Colab, and name it by its path "
    "there, under /kaggle/input or /content."
)


def refuse_local_values(notebook: Path, cells: list[str], parameters: str) -> None:
    """Refuse a parameters cell that names something which only this machine has."""
    code = "\n".join(cells)
    fetches = bool(FETCHES.search(code))
    texts_of = {
        target.id: texts_in(statement)
        for statement in ast.parse(parameters).body
        for target in ast.walk(statement)
        if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
    }
    for name, texts in texts_of.items():
        is_output = IS_OUTPUT.search(name) or re.search(WRITES.replace("NAME", name), code)
        paths = [text for text in texts if IS_PLACE.search(name) or _is_path(text)]
        is_missed = any(_stays_behind(path, notebook.parent, fetches) for path in paths)
        if any(map(HOME.match, texts)) or (is_missed and not is_output):
            raise ParameterError(
                f"The parameter {name} of {notebook.name} names a file or folder on this "
                f"machine. {TO_UPLOAD}"
            )


def _is_path(text: str) -> bool:
    """A plain word, such as "mnist", may be a folder's name by chance."""
    return "." in text or "/" in text


def _stays_behind(text: str, home: Path, fetches: bool) -> bool:
    path = Path(os.path.expanduser(re.sub(r"[^/]*\*.*", "", text)))  # A pattern's folder.
    if path.is_absolute():
        is_anywhere = len(path.parts) < 3 or path.parts[1] in ON_EVERY_MACHINE
        return not is_anywhere and os.path.exists(path)
    found = any(os.path.exists(folder / path) for folder in (home, Path.cwd()))
    return path.name not in ("", "..") and found and not fetches


def refuse_data(
    user: Path, nodes: list[ast.AST], home: Path, written: set[Path], fetches: bool
) -> None:
    """Refuse code that reads a file of this machine by name, and nowhere seems to make it."""
    read = []
    for call, name in calls_in(nodes):
        texts = texts_in(call.func if name in ("read_text", "read_bytes") else call)
        if command := re.search(r"pip install .*?(?:-r|-e) +(\S+)", " ".join(texts)):
            read.append(command[1])
        writes = any(re.fullmatch(r"[wax][bt+]*", text) for text in texts[1:])
        takes_folder = name.endswith(("_directory", "load_images"))
        if READS.fullmatch(name) and texts and not writes and (takes_folder or _is_path(texts[0])):
            read.append(texts[0])
    everywhere = all_texts_in(nodes)
    finds_its_folder = any(isinstance(node, ast.Name) and node.id == "__file__" for node in nodes)
    for text in dict.fromkeys(read + everywhere):
        is_only_read = text in read and everywhere.count(text) <= read.count(text)
        is_beside = finds_its_folder and os.path.isfile(user.parent / text)
        if home / text in written or text.endswith(".py"):
            continue
        if is_beside or (is_only_read and _stays_behind(text, home, fetches)):
            raise ParameterError(f"{user.name} reads {text}, on this machine. {TO_UPLOAD}")
