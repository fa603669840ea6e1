"""The files that a run reads, so that a sweep can tell when its results are out of date."""

import contextlib
import functools
import glob
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nbhelpers.runtime.outputs import LEDGER, file_digest

# Any other path in a notebook may be one that it writes.
ALWAYS_READ = (
    *("data", "labels", "text_file", "pairs_file", "photo"),
    *("model_file", "model_preset", "backbone_weights"),
)
Listing = tuple[tuple[str, int, int], ...]  # Each file's path, size and time of change.


def paths_in(text: str) -> list[str]:
    """The quoted texts and the imported modules in some code, any of which may be a file."""
    modules = re.findall(r"(?m)^ *(?:from|import) (\w+)", text)
    quoted = re.findall(r"""["']([^"'\n]+)["']""", text)
    return [*quoted, *(f"{name}.py" for name in modules), *modules]


def listings(code: str, values: Mapping[str, Any]) -> tuple[dict[str, Listing], set[str]]:
    """What exists of all that a notebook names, by absolute path, and which it certainly reads."""
    data = [*(values.get(name) for name in ALWAYS_READ), os.getenv("MNIST_FILE")]
    certain = {_absolute(text) for text in data if isinstance(text, str) and text}
    others = [value for name, value in values.items() if not name.endswith("_dir")]
    possible = {_absolute(text) for text in paths_in(f"{code}\n{others}") if "*" not in text}
    # A text such as "/" or "." would take in the whole disk or project.
    possible = {path for path in possible if not Path.cwd().is_relative_to(path)}
    found = {path: listing(path) for path in certain | possible}
    return {path: files for path, files in found.items() if files}, certain


def _absolute(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def listing(path: str) -> Listing:
    """`path` is a file, a folder or a pattern."""
    files = []
    for match in [path] if os.path.exists(path) else glob.glob(path):
        for file in _files_under(match):
            with contextlib.suppress(OSError):
                if os.path.isfile(file) and os.access(file, os.R_OK):
                    files.append((file, (status := os.stat(file)).st_size, status.st_ctime_ns))
    return tuple(sorted(files))


def _files_under(path: str) -> Iterator[str]:
    yield path
    for folder, inner, names in os.walk(path):
        is_output = folder != path and (LEDGER in names or "run.json" in names)
        inner[:] = [] if is_output else [name for name in inner if not name.startswith((".", "__"))]
        for name in [] if is_output else names:
            is_ours = name in ("index.html", "compare.png") or name.endswith(".ipynb")
            if not (is_ours or name.startswith(".")):
                yield os.path.join(folder, name)


@functools.lru_cache(maxsize=64)  # Content is read again only when the listing has changed.
def digest(files: Listing) -> str:
    """By content and relative name, so that data which was only copied or touched is the same."""
    top = os.path.commonpath([file for file, *_ in files])
    contents = [(os.path.relpath(file, top), file_digest(Path(file))) for file, *_ in files]
    return hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
