"""`os.scandir`, showing each of the shadow's placeholders as the file that it stands for."""

import os
from collections.abc import Iterator
from typing import Any, Self

from tpu_check.rehearsal.shadow import Shadow


class _Original:
    """`shutil.copytree`, for one, would ask a link for a target that the real file lacks."""

    def __init__(self, entry: os.DirEntry[str]) -> None:
        self._entry, self.name, self.path = entry, entry.name, entry.path

    def __fspath__(self) -> str:
        return self.path

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_file()

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._entry.stat()

    def inode(self) -> int:
        return self.stat().st_ino


class Listing:
    def __init__(self, entries: Any, shadow: Shadow) -> None:
        self._entries, self._shadow, self.close = entries, shadow, entries.close

    def __iter__(self) -> Iterator[os.DirEntry[str] | _Original]:
        return self

    def __next__(self) -> os.DirEntry[str] | _Original:
        entry = next(self._entries)
        is_placeholder = entry.is_symlink() and self._shadow.is_placeholder(entry.path)
        return _Original(entry) if is_placeholder else entry

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
