"""Finding the reader's own code that a notebook uses, so that an export can carry it."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from nbhelpers._errors import ParameterError
from nbhelpers.tools.credentials import refuse_secrets
from nbhelpers.tools.local_data import FETCHES, refuse_data
from nbhelpers.tools.syntax import all_texts_in, calls_in, nodes_of, texts_in

NEVER_CARRIED = {"nbhelpers", "tpu_check", *sys.stdlib_module_names}
MODULE = re.compile(r"\w{1,99}(\.\w{1,99})*(\.\*)?")
WRITTEN = re.compile(r"\A\s*%%writefile +[\"']?([^-\s\"'][^\s\"']*)")
# The rest of a command that runs a file, as in `%run train.py` and `!python -m models.train`.
COMMAND = re.compile(r"(?:^|[\s;&/])(?:%run|%load|python[\d.]*|bash|sh|\{sys\.executable\}) +(.+)")
SHELL_CALLS = ("system", "getoutput", "run", "call", "check_call", "check_output", "Popen")


def modules_to_carry(notebook: Path, cells: list[str]) -> dict[str, bytes]:
    """The files that the cells import or run, directly or not, by their path from the notebook."""
    home = notebook.parent
    written = {home / match[1] for cell in cells if (match := WRITTEN.match(cell))}
    fetches = " ".join(FETCHES.findall("\n".join(cells)))
    carried: dict[str, bytes] = {}
    roots = [home]
    pending = [(notebook, [node for cell in cells for node in nodes_of(cell)])]
    while pending:
        user, nodes = pending.pop(0)
        roots += _added_to_path(nodes, home, user)
        refuse_data(user, nodes, home, written, bool(fetches))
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
            pending.append((file, nodes_of(source)))
    return dict(sorted(carried.items()))


def _added_to_path(nodes: list[ast.AST], home: Path, user: Path) -> Iterator[Path]:
    for call, _ in calls_in(nodes):
        if (code := ast.unparse(call)).startswith(("sys.path.append", "sys.path.insert")):
            up = [".."] * len(re.findall(r"\.parent|dirname", code))
            start = user if "__file__" in code else home
            yield Path(os.path.normpath(start.joinpath(*up, *texts_in(call))))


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
    for call, name in calls_in(nodes):
        if name in ("import_module", "__import__"):
            if call.args and isinstance(call.args[0], ast.Constant) and len(call.args) == 1:
                modules += texts_in(call)
            else:  # The name is worked out, so it may be any that is spelt out, or a sibling.
                modules += all_texts_in(nodes)
                modules += [f"{text}*" for text in texts_in(call) if text.endswith(".")]
                if user.with_name("__init__.py").exists() and user.suffix == ".py":
                    yield from sorted(user.parent.glob("*.py"))
        elif name in (*SHELL_CALLS, "run_line_magic", "run_cell_magic"):
            command = "%" * (name == "run_line_magic") + " ".join(texts_in(call))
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
