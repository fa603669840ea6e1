"""The files that a run reads, so that a sweep can tell when its results are out of date."""

import contextlib
import functools
import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from nbformat import NotebookNode

from nbhelpers.outputs import LEDGER, file_digest
from nbhelpers.tools.lessons import cells_of, parameters_of, tagged
from nbhelpers.tools.mentions import QUOTED, imported

# Any other path in a notebook may be one that it writes.
ALWAYS_READ = (
    *("data", "labels", "text_file", "pairs_file", "photo"),
    *("model_file", "model_preset", "backbone_weights"),
)
Listing = tuple[tuple[str, int, int], ...]  # Each file's path, size and time of change.


class Inputs:
    """What exists, at this moment, of all that a notebook's parameters and code name."""

    def __init__(self, notebook: NotebookNode, given: dict[str, object]) -> None:
        values = {name: each.default for name, each in parameters_of(notebook).items()} | given
        cells = [c for c in cells_of(notebook, "code") if c not in tagged(notebook, "parameters")]
        code = "\n".join(cell.source for cell in cells)
        data = [*map(values.get, ALWAYS_READ), os.getenv("MNIST_FILE")]
        self.certain = {_absolute(text) for text in data if isinstance(text, str) and text}
        others = [value for name, value in values.items() if not name.endswith("_dir")]
        modules = [name.partition(".")[0] for name in imported(code)]
        texts = [*QUOTED.findall(f"{code}\n{others}"), *modules, *(f"{m}.py" for m in modules)]
        possible = {_absolute(text) for text in texts if "*" not in text}
        # A text such as "/" or "." would take in the whole disk or project.
        paths = self.certain | {path for path in possible if not Path.cwd().is_relative_to(path)}
        self.listings = {path: files for path in sorted(paths) if (files := listing(path))}
        self.digests = {path: digest(files) for path, files in self.listings.items()}

    def were_read(self) -> dict[str, str]:
        """After a run, the digests from before it, without those of what the run seems to write."""
        same = {path for path, files in self.listings.items() if listing(path) == files}
        return {path: each for path, each in self.digests.items() if path in same | self.certain}

    def are_as(self, recorded: dict[str, str] | None) -> bool:
        if recorded is None:  # That run noted none, so its data may have changed.
            return self.certain.isdisjoint(self.digests)
        now = self.digests
        return all(
            now[path] == earlier if path in now else earlier in now.values()  # It may have moved.
            for path, earlier in recorded.items()
        )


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
