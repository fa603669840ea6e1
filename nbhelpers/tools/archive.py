"""The helpers' source as one line of text, for a notebook that has to carry it."""

import base64
import functools
import io
import lzma
import re
import zipfile
from pathlib import Path

import nbhelpers
import tpu_check
from nbhelpers.tools.lessons import PACKAGE
from nbhelpers.tools.mentions import QUOTED, imported, module_files, without_comments

ROOT = PACKAGE.parent
LAZY = {  # The module behind each name that is imported on first use.
    f"{package.__name__}.{name}": f"{package.__name__}.{module}"
    for package in (nbhelpers, tpu_check, nbhelpers.exercises)
    for name, module in package._MODULE_OF.items()
}


@functools.cache
def helper_archive(code: str | None) -> str:
    """What `code` and the doctor need, or everything if it is None: a zip, in xz, in base64."""
    files = [*ROOT.glob("nbhelpers/**/*"), *ROOT.glob("tpu_check/**/*")]
    files = [file for file in files if file.suffix in (".py", ".json", ".j2")]
    if code is not None:
        needed = _needed(code)  # A module's data has its name, and goes wherever it does.
        files = [file for file in files if file.with_suffix(".py") in needed]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file in sorted(files):
            # Without dates, the same source gives the same text.
            entry = zipfile.ZipInfo(file.relative_to(ROOT).as_posix())
            archive.writestr(entry, file.read_text(encoding="utf-8"))
    # Files that are compressed together are much smaller than a zip's, which it takes one by one.
    return base64.b64encode(lzma.compress(packed.getvalue())).decode()


def _needed(code: str) -> set[Path]:
    exercises = [f"nbhelpers.exercises.{name}" for name in re.findall(r"\bcheck\(\s*(\w+)", code)]
    needed: set[Path] = set()
    pending = _files_of(["nbhelpers.__main__", "nbhelpers.tools.doctor", *exercises], code)
    while pending := pending - needed:
        needed.add(file := pending.pop())
        source = file.read_text(encoding="utf-8")
        scripts = {file.parent / text for text in QUOTED.findall(source) if text.endswith(".py")}
        pending |= _files_of([], source) | set(filter(Path.is_file, scripts))
    return needed


def _files_of(names: list[str], code: str) -> set[Path]:
    """Our files behind these dotted names, and behind those that the code uses."""
    code = re.sub(r"(?m)^if TYPE_CHECKING:\n( .*\n|\n)+", "", without_comments(code))
    names = names + imported(code)
    for package in {"nbhelpers", "tpu_check"}.intersection(names):
        names += re.findall(rf"\b{package}\.\w+", code)
    for pattern in re.findall(r'import_module\(f"(.*?)"', code):
        names += [re.sub(r"\{.*\}", backend, pattern) for backend in ("tensorflow", "jax")]
    return {file for name in names for file in module_files(LAZY.get(name, name), ROOT)}
