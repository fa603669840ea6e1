"""What a notebook needs from this machine: an export carries its code, and refuses its data."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from nbhelpers.errors import ParameterError
from nbhelpers.tools.credentials import refuse_secrets
from nbhelpers.tools.mentions import QUOTED, imported, module_files, without_comments

NEVER_CARRIED = {"nbhelpers", "tpu_check", *sys.stdlib_module_names}
WRITTEN = re.compile(r"(?m)^%%writefile +[\"']?([^-\s\"'][^\s\"']*)")
# What a command runs, as in `%run train.py` and `[sys.executable, "-m", "models.train"]`.
COMMAND = re.compile(
    r"(?:%run|%load|\bpython[\d.]*|\bsys\.executable|[!;&] ?(?:ba)?sh)[\s}\"',]+"
    r"(?P<options>(?:-\w[\s\"',]+)*)(?P<target>[\w./-]+)"
)
# After a line like this, there is no knowing which files the notebook finds.
FETCHES = re.compile(
    r"(?:\b(?:wget|curl|unzip|gdown|tar -?x\w*|git clone|git\+https|gsutil|extractall|"
    r"kaggle \w+ download|unpack_archive|urlretrieve|files\.upload|chdir)\b|%cd ).*"
)
OPENS = r"\(\s*(?:\w+=|\[|Path\()*r?[\"']"  # A call, as far as its first argument's text.
READS = (
    rf"\b(?:open|read\w*|load\w*|genfromtxt|imread|TFRecordDataset){OPENS}([^\"'\n]*[./][^\"'\n]*)"
    r"[\"'](?!(?:, *|[^)\n]*mode=)[\"'][wax])",
    rf"(?:_from_directory|load_images){OPENS}([^\"'\n]+)",
    rf"Path{OPENS}([^\"'\n]+)[\"']\)\.read_",
    r"pip install .*?-[re] +(\S+)",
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


def files_to_carry(notebook: Path, cells: str) -> dict[str, str]:
    """The files that the cells import or run, directly or not, by their path from the notebook."""
    home, written = notebook.parent, set(map(os.path.normpath, WRITTEN.findall(cells)))
    fetches = " ".join(FETCHES.findall(without_comments(cells)))
    carried: dict[str, str] = {}
    roots, pending = [home], [(notebook, without_comments(cells))]
    for user, code in pending:
        reads = [text for pattern in READS for text in re.findall(pattern, code)]
        if "__file__" in code:  # It finds what is beside it.
            beside = filter(os.path.isfile, map(user.parent.joinpath, QUOTED.findall(code)))
            reads += [os.path.relpath(file, home) for file in beside]
        for text in reads:
            is_made = text in written or QUOTED.findall(code).count(text) > reads.count(text)
            if not (is_made or text.endswith(".py")) and _stays_behind(text, home, fetches):
                raise ParameterError(f"{user.name} reads {text}, on this machine. {TO_UPLOAD}")
        for added in re.findall(r"sys\.path\.(?:append|insert)\((.*)", code):
            up = [".."] * len(re.findall(r"\.parent|dirname", added))
            start = user if "__file__" in added else home
            roots.append(Path(os.path.normpath(start.joinpath(*up, *QUOTED.findall(added)))))
        for file in _files_used(user, code, roots):
            name = Path(os.path.relpath(file, home)).as_posix()
            top = re.escape(name.replace("../", "").partition("/")[0])
            if name in written or name in carried or re.search(rf"/{top}\b", fetches):
                continue
            if name.startswith("../") or file.suffix != ".py":
                raise ParameterError(
                    f"{user.name} uses {name}, which cannot be carried. An export carries .py "
                    f"files in {notebook.name}'s folder or below it, so put the code in one."
                )
            carried[name] = file.read_text("utf-8-sig", "surrogateescape")
            refuse_secrets(carried[name], name)
            pending.append((file, without_comments(carried[name])))
    return carried


def _files_used(user: Path, code: str, roots: list[Path]) -> Iterator[Path]:
    modules = imported(code)
    for options, target in COMMAND.findall(code):
        if "-m" in options:
            modules.append(f"{target}.__main__")
        elif not target.startswith(("/kaggle/", "/content/")):
            yield from filter(os.path.isfile, (roots[0] / target, roots[0] / f"{target}.py"))
    for package in re.findall(r"""import_module\(\s*f?["']([\w.]+)\.[{"']""", code):
        files = roots[0].joinpath(*package.split(".")).glob("*.py")  # It may be any of these.
        modules += [f"{package}.{file.stem}" for file in files]
    # A script finds what is beside it, and `nbhelpers run` what is in the current folder.
    beside = [] if user.with_name("__init__.py").exists() else [user.parent]
    for module in modules:
        if dots := len(module) - len(module.lstrip(".")):
            yield from module_files(module, user.parent.joinpath(*[".."] * (dots - 1)))
        elif module.partition(".")[0] not in NEVER_CARRIED:
            found = (module_files(module, root) for root in (*beside, *roots, Path.cwd()))
            yield from next(filter(None, found), [])


def refuse_local_values(notebook: Path, cells: str, texts_of: dict[str, list[str]]) -> None:
    """Refuse a parameter that names something which only this machine has."""
    fetches = " ".join(FETCHES.findall(without_comments(cells)))
    for name, texts in texts_of.items():
        is_output = IS_OUTPUT.search(name) or re.search(WRITES.replace("NAME", name), cells)
        # A plain word, such as "mnist", may be a folder's name by chance.
        paths = [text for text in texts if IS_PLACE.search(name) or "." in text or "/" in text]
        is_missed = any(_stays_behind(path, notebook.parent, fetches) for path in paths)
        if any(map(HOME.match, texts)) or (is_missed and not is_output):
            raise ParameterError(
                f"The parameter {name} of {notebook.name} names a file or folder on this "
                f"machine. {TO_UPLOAD}"
            )


def _stays_behind(text: str, home: Path, fetches: str) -> bool:
    path = Path(os.path.expanduser(re.sub(r"[^/]*\*.*", "", text)))  # A pattern's folder.
    if path.is_absolute():
        is_anywhere = len(path.parts) < 3 or path.parts[1] in ON_EVERY_MACHINE
        return not is_anywhere and os.path.exists(path)
    found = any(os.path.exists(folder / path) for folder in (home, Path.cwd()))
    return path.name not in ("", "..") and found and not fetches
