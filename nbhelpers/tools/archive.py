"""The helpers' source as one line of text, for a notebook that has to carry it."""

import base64
import io
import re
import zipfile
from pathlib import Path

import nbhelpers
import tpu_check
from nbhelpers.tools import lessons

ROOT = lessons.PACKAGE.parent
LAZY = {  # The module behind each name that is imported on first use.
    f"{package.__name__}.{name}": f"{package.__name__}.{module}"
    for package in (nbhelpers, tpu_check, nbhelpers.exercises)
    for name, module in package._MODULE_OF.items()
}


def helper_archive(code: str | None) -> str:
    """A zip, in base64, of what `code` and the doctor need, or of everything if it is None."""
    files = [*ROOT.glob("nbhelpers/**/*"), *ROOT.glob("tpu_check/**/*")]
    files = [file for file in files if file.suffix in (".py", ".pyi", ".json", ".j2")]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file in sorted(files if code is None else _needed(code, files)):
            # Without dates, the same source gives the same text.
            entry = zipfile.ZipInfo(file.relative_to(ROOT).as_posix())
            archive.writestr(entry, file.read_text(encoding="utf-8"), zipfile.ZIP_DEFLATED)
    return base64.b64encode(packed.getvalue()).decode()


def _needed(code: str, files: list[Path]) -> list[Path]:
    # A module's .pyi or .json file has the module's name, and so goes wherever it does.
    name_of = {
        file: ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for file in files
    }
    modules = {name: file for file, name in name_of.items() if file.suffix == ".py"}
    reached: set[str] = set()
    pending = {"nbhelpers.__main__", "nbhelpers.tools.doctor", *_names_in(code)}
    while pending := pending - reached:
        reached.add(name := pending.pop())
        pending |= {name.rpartition(".")[0], LAZY.get(name, name)}
        if name in modules:
            source = modules[name].read_text(encoding="utf-8")
            read_as_files = (file for file in files if f'"{file.name}"' in source)
            pending |= _names_in(source) | {name_of[file] for file in read_as_files}
    return [file for file in files if name_of[file] in reached]


def _names_in(source: str) -> set[str]:
    """The dotted names that some code uses. Read as text, since a cell need not be Python."""
    source = re.sub(r"(?m)^if TYPE_CHECKING:.*\n( .*\n)+", "", source)
    names = {f"nbhelpers.exercises.{name}" for name in re.findall(r"\bcheck\(\s*(\w+)", source)}
    for module, imported in re.findall(r"from ([\w.]+) import (\([^)]*|.*)", source):
        names |= {f"{module}.{name}" for name in re.findall(r"\w+", imported)}
    for package in re.findall(r"(?m)^ *import (nbhelpers|tpu_check)", source):
        names |= {*re.findall(rf"\b{package}(?:\.\w+)*", source)}
    for start in re.findall(r'import_module\(f?"([\w.]+)', source):  # A backend may complete it.
        names |= {start, f"{start}tensorflow", f"{start}jax"}
    return names
