"""The reader's files that a notebook uses. Their code is carried, and their data is refused."""

import ast
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from IPython.core.inputtransformer2 import TransformerManager

from nbhelpers._errors import ParameterError
from nbhelpers.tools.credentials import refuse_secrets

NEVER_CARRIED = {"nbhelpers", "tpu_check", *sys.stdlib_module_names}
MODULE = re.compile(r"\w{1,99}(\.\w{1,99})*(\.\*)?")
HOLDS_PYTHON = re.compile(r"\A\s*%%(time|timeit|capture|prun|writefile)\b.*")
WRITTEN = re.compile(r"\A\s*%%writefile +[\"']?([^-\s\"'][^\s\"']*)")
# The rest of a command that runs a file, as in `%run train.py` and `!python -m models.train`.
COMMAND = re.compile(r"(?:^|[\s;&/])(?:%run|%load|python[\d.]*|bash|sh|\{sys\.executable\}) +(.+)")
SHELL_CALLS = ("system", "getoutput", "run", "call", "check_call", "check_output", "Popen")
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


def modules_to_carry(notebook: Path, cells: list[str]) -> dict[str, bytes]:
    """The files that the cells import or run, directly or not, by their path from the notebook."""
    home = notebook.parent
    written = {home / match[1] for cell in cells if (match := WRITTEN.match(cell))}
    fetches = " ".join(FETCHES.findall("\n".join(cells)))
    carried: dict[str, bytes] = {}
    roots = [home]
    pending = [(notebook, [node for cell in cells for node in _nodes(cell)])]
    while pending:
        user, nodes = pending.pop(0)
        roots += _added_to_path(nodes, home, user)
        _refuse_data(user, nodes, home, written, bool(fetches))
        for file in _files_used(user, nodes, roots):
            name = Path(os.path.relpath(file, home)).as_posix()
            top = next(part for part in Path(name).parts if part != "..")
            if file in written or name in carried or re.search(rf"/{re.escape(top)}\b", fetches):
                continue
            if name.startswith("../") or file.suffix not in (".py", ".ipy", ".sh"):
                raise ParameterError(
                    f"{user.name} uses {name}, which cannot be carried. An export carries .py "
                    f"files in {notebook.name}'s folder or below it, so put the code in one."
                )
            carried[name] = file.read_bytes().replace(b"\r\n", b"\n")
            source = carried[name].decode("utf-8-sig", errors="replace")
            refuse_secrets(source, name)
            if file.suffix == ".sh":
                source = re.sub(r"(?m)^", "!", source)
            pending.append((file, _nodes(source)))
    return dict(sorted(carried.items()))


def refuse_local_values(notebook: Path, cells: list[str], parameters: str) -> None:
    """Refuse a parameters cell that names something which only this machine has."""
    code = "\n".join(cells)
    fetches = bool(FETCHES.search(code))
    texts_of = {
        target.id: _texts(statement)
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


def _refuse_data(
    user: Path, nodes: list[ast.AST], home: Path, written: set[Path], fetches: bool
) -> None:
    """Refuse code that reads a file of this machine by name, and nowhere seems to make it."""
    read = []
    for call, name in _calls(nodes):
        texts = _texts(call.func if name in ("read_text", "read_bytes") else call)
        if command := re.search(r"pip install .*?(?:-r|-e) +(\S+)", " ".join(texts)):
            read.append(command[1])
        writes = any(re.fullmatch(r"[wax][bt+]*", text) for text in texts[1:])
        takes_folder = name.endswith(("_directory", "load_images"))
        if READS.fullmatch(name) and texts and not writes and (takes_folder or _is_path(texts[0])):
            read.append(texts[0])
    everywhere = _all_texts(nodes)
    finds_its_folder = any(isinstance(node, ast.Name) and node.id == "__file__" for node in nodes)
    for text in dict.fromkeys(read + everywhere):
        is_only_read = text in read and everywhere.count(text) <= read.count(text)
        is_beside = finds_its_folder and os.path.isfile(user.parent / text)
        if home / text in written or text.endswith(".py"):
            continue
        if is_beside or (is_only_read and _stays_behind(text, home, fetches)):
            raise ParameterError(f"{user.name} reads {text}, on this machine. {TO_UPLOAD}")


def _nodes(source: str) -> list[ast.AST]:
    """Everything in a cell or a file. A magic becomes the call that IPython makes of it."""
    source = re.sub(r"(?m)^( *)%time +|^( *)%a(?=import )", r"\1\2", HOLDS_PYTHON.sub("", source))
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(TransformerManager().transform_cell(source))))
    lines = source.splitlines()  # It may be for a newer Python, and most lines parse alone.
    return [node for line in lines for node in _nodes(line.strip())] if len(lines) > 1 else []


def _calls(nodes: list[ast.AST]) -> Iterator[tuple[ast.Call, str]]:
    for node in nodes:
        if isinstance(node, ast.Call):
            yield node, getattr(node.func, "attr", getattr(node.func, "id", ""))


def _texts(node: ast.AST) -> list[str]:
    """The text literals in some code, in order. Of a call, only those in its arguments."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    inside = [*node.args, *node.keywords] if isinstance(node, ast.Call) else None
    return [text for inner in inside or ast.iter_child_nodes(node) for text in _texts(inner)]


def _all_texts(nodes: list[ast.AST]) -> list[str]:
    return [text for node in nodes if isinstance(node, ast.Constant) for text in _texts(node)]


def _added_to_path(nodes: list[ast.AST], home: Path, user: Path) -> Iterator[Path]:
    for call, _ in _calls(nodes):
        if (code := ast.unparse(call)).startswith(("sys.path.append", "sys.path.insert")):
            up = [".."] * len(re.findall(r"\.parent|dirname", code))
            start = user if "__file__" in code else home
            yield Path(os.path.normpath(start.joinpath(*up, *_texts(call))))


def _files_used(user: Path, nodes: list[ast.AST], roots: list[Path]) -> Iterator[Path]:
    modules: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            if not node.level:
                modules += names
            elif node.level <= len(user.parents):
                for name in names:
                    yield from _module_files(name, user.parents[node.level - 1])
    for call, name in _calls(nodes):
        if name in ("import_module", "__import__"):
            if call.args and isinstance(call.args[0], ast.Constant) and len(call.args) == 1:
                modules += _texts(call)
            else:  # The name is worked out, so it may be any that is spelt out, or a sibling.
                modules += _all_texts(nodes)
                modules += [f"{text}*" for text in _texts(call) if text.endswith(".")]
                if user.with_name("__init__.py").exists() and user.suffix == ".py":
                    yield from sorted(user.parent.glob("*.py"))
        elif name in (*SHELL_CALLS, "run_line_magic", "run_cell_magic"):
            command = "%" * (name == "run_line_magic") + " ".join(_texts(call))
            if "sys.executable" in ast.unparse(call):
                command = f"python {command}"
            for rest in COMMAND.findall(command):
                modules += re.findall(r"^(?:-\w +)*-m +([\w.]+)", rest)
                modules += [f"{module}.__main__" for module in re.findall(r"-m +([\w.]+)", rest)]
                for word in re.findall(r"^(?:-\w +)*[\"']?([^\s\"';]+)", rest):
                    files = (roots[0] / word, roots[0] / f"{word}.py")
                    if not word.startswith(("/kaggle/", "/content/")):
                        yield from map(Path, map(os.path.normpath, filter(os.path.isfile, files)))
    # A script finds what is beside it, and `nbhelpers run` what is in the current folder.
    beside = [] if user.with_name("__init__.py").exists() else [user.parent]
    for module in modules:
        if module.partition(".")[0] not in NEVER_CARRIED and MODULE.fullmatch(module):
            found = (_module_files(module, root) for root in (*beside, *roots, Path.cwd()))
            yield from next(filter(None, found), [])


def _module_files(module: str, folder: Path) -> list[Path]:
    """What importing a dotted name from this folder runs, as far as that is there."""
    files: list[Path] = []
    for part in filter(None, module.split(".")):
        if part == "*":
            return files + sorted(folder.glob("*.py"))
        if (folder / part / "__init__.py").is_file():
            files.append(folder / part / "__init__.py")
        elif found := [*folder.glob(f"{part}.py"), *folder.glob(f"{part}.*so")]:
            return files + found
        folder /= part
    return files
