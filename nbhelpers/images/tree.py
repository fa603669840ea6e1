"""The files under a folder, listed once. Paths are tuples of names, from the folder down."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from nbhelpers._errors import DataError

Parts = tuple[str, ...]
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
RECORD_FILE = re.compile(r"\.(tfrec(ords?)?|tfr|records?)\b|-\d{5}-of-\d{5}(\.gz)?$", re.IGNORECASE)
IMAGE_FILE = re.compile(
    r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pgb]m)$|(^|/)[^./]*$", re.IGNORECASE
)


class Tree:
    def __init__(self, root: Path, leave_out: Path) -> None:
        self.root = root
        self._leave_out = leave_out.resolve()
        self.subfolders: dict[Parts, list[Parts]] = {}  # Those that hold files, at any depth.
        try:
            self.files = list(self._walk((), frozenset()))
        except OSError as error:
            raise DataError(f"Cannot list {error.filename}: {error.strerror}.") from error
        self.records = [file for file in self.files if RECORD_FILE.search(file[-1])]
        self.images = [file for file in self.files if looks_like_image(file[-1])]

    def _walk(self, folder: Parts, above: frozenset[Path]) -> Iterator[Parts]:
        path = self.path(folder).resolve()
        self.subfolders[folder] = []
        for entry in sorted(os.scandir(path), key=lambda entry: _natural_order(entry.name)):
            inner = (*folder, entry.name)
            if is_clutter(entry.name):
                continue
            if not entry.is_dir():
                yield inner
                continue
            leads_back_up = Path(entry.path).resolve() in {path, self._leave_out, *above}
            if not leads_back_up and (files := list(self._walk(inner, above | {path}))):
                self.subfolders[folder].append(inner)
                yield from files

    def path(self, parts: Parts) -> Path:
        return self.root.joinpath(*parts)

    def unwrapped(self, folder: Parts = ()) -> Parts:
        """Unzipping often adds a folder around everything."""
        inner = self.subfolders[folder]
        lone = len(inner) == 1 and self.subfolders[inner[0]]
        return self.unwrapped(inner[0]) if lone else folder


def is_clutter(name: str) -> bool:
    return name[:1] in ("", ".") or name.lower() in CLUTTER


def looks_like_image(name: str) -> bool:
    """Enough to tell a layout by. Whether a file is an image is settled by its content."""
    return bool(IMAGE_FILE.search(name)) and not RECORD_FILE.search(os.path.basename(name))


def text(*parts: str) -> str:
    """One spelling for each accent (macOS decomposes them), and nothing that cannot be printed."""
    printable = "/".join(parts).encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", printable)


def folder_text(folder: Parts) -> str:
    return f"{text(*folder)}/" if folder else "./"


def _natural_order(name: str) -> tuple[list[int | str], str]:
    """2.png before 10.png."""
    parts = re.split(r"([0-9]+)", text(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
