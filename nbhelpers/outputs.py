"""A run's output folder, in which nothing is replaced too soon, and nothing of a reader's at all.

A run writes its files in `draft`, and they move into place when it has succeeded. The folder keeps
a ledger with a digest of all that runs have written, so any other content is a reader's.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import threading
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbhelpers.ownership import say

FORMAT_VERSION = 1  # Of the results.
RESULTS, PREVIOUS_RESULTS, LEDGER = "results.json", "results.previous.json", ".written"


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one move, since another run may be reading or writing it too."""
    draft = path.with_name(f".{path.name}-{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def marked(path: Path, mark: str) -> Path:
    """The mark goes before every ending, since Keras insists on `.weights.h5`."""
    first, dot, endings = path.name.partition(".")
    return path.with_name(f"{first}.{mark}{dot}{endings}")


def keep(path: Path, reason: str) -> None:
    names = (marked(path, f"kept-{number}") for number in itertools.count(1))
    kept = path.rename(next(itertools.filterfalse(os.path.lexists, names)))
    say(f"{path.name} {reason}, so it is kept as {kept.name}.")


@dataclass(frozen=True)
class Outputs:
    folder: Path
    notebook: str = ""  # What another notebook wrote here is as safe as a reader's file.

    @property
    def draft(self) -> Path:
        return self.folder / "draft"

    def note(self, path: Path, published: bool = False) -> None:
        """Enter a file or folder in the ledger, on a new line even if the last was cut short."""
        with open(self.folder / LEDGER, "a", encoding="utf-8") as ledger:
            ledger.write(f"\n{self._digest(path)} {path.name if published else ''}")

    def wrote(self, path: Path) -> bool:
        return not path.is_symlink() and self._digest(path) in dict(self._entries())

    def make_way(self, path: Path) -> None:
        """If a reader made or edited what is at `path`, keep it under another name."""
        if os.path.lexists(path) and not self.wrote(path):
            keep(path, "is not as a finished run left it")

    def write(self, name: str, text: str) -> Path:
        self.make_way(path := self.folder / name)
        write_whole(path, text)
        self.note(path)
        return path

    def retire(self, path: Path) -> None:
        """Put `.previous` in the name of an earlier run's file, so that it cannot pass for new."""
        if path.exists():
            self.make_way(previous := marked(path, "previous"))
            if previous.is_dir():
                shutil.rmtree(previous)
            path.replace(previous)

    def begin(self) -> None:
        self.retire(self.folder / RESULTS)
        self.tidy()
        self.make_way(self.draft)  # A run that failed may have left a model there.
        self.draft.mkdir()

    def tidy(self) -> None:
        """Delete the draft, if it is empty or all of it has been published."""
        with contextlib.suppress(OSError):
            if not any(self.draft.iterdir()) or self.wrote(self.draft):
                shutil.rmtree(self.draft)

    def publish(self, results: str, in_use: Collection[Path] = (), why_keep: str = "") -> None:
        """Put the draft's files in place, and then the results that describe them.

        They are copied, because a live notebook may read them again. All that needs room on the
        disk is done first. What an earlier run published and this one did not is retired, unless
        it holds a path that is `in_use`. With `why_keep`, nothing of that run's is replaced.
        """
        incoming = self.folder / ".incoming"
        shutil.rmtree(incoming, ignore_errors=True)
        try:
            self.draft.mkdir(exist_ok=True)
            skipped = shutil.ignore_patterns(LEDGER)
            shutil.copytree(self.draft, incoming, ignore=skipped, copy_function=shutil.copyfile)
            (incoming / RESULTS).write_text(results, encoding="utf-8")
            names = sorted(os.listdir(incoming), key=lambda name: name == RESULTS)
            earlier = {
                self.folder / name for _, name in self._entries() if name not in ("", *names)
            }
            for name in names:
                self.note(incoming / name, published=True)

            self.retire(self.folder / RESULTS)
            for path in earlier:
                is_in_use = any(each.is_relative_to(path.resolve()) for each in in_use)
                if path.exists() and not is_in_use and self.wrote(path):
                    if why_keep:
                        keep(path, why_keep)
                    else:
                        self.retire(path)
            for name in names:
                if why_keep and (self.folder / name).exists():
                    keep(self.folder / name, why_keep)
                self._replace(self.folder / name, incoming / name)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)
        with contextlib.suppress(OSError):  # At worst the draft is kept.
            self.note(self.draft)

    def _replace(self, old: Path, new: Path) -> None:
        self.make_way(old)
        if old.is_dir():  # That takes two moves, and a kill between them must not lose it.
            self.retire(old)
            new.replace(old)
            shutil.rmtree(marked(old, "previous"))
        else:
            new.replace(old)

    def _entries(self) -> list[tuple[str, str]]:
        ledger = self.folder / LEDGER
        lines = ledger.read_text("utf-8", "replace").splitlines() if ledger.exists() else []
        return [line.partition(" ")[::2] for line in lines]

    def _digest(self, path: Path) -> str:
        files = sorted(filter(Path.is_file, [path, *path.rglob("*")]))
        contents = [(file.relative_to(path).as_posix(), file_digest(file)) for file in files]
        return hashlib.sha256(ascii([self.notebook, contents]).encode()).hexdigest()[:16]


def read_results(path: Path) -> dict[str, Any]:
    """A results file's content. A ValueError says why there is none."""
    try:
        results = json.loads(path.read_bytes())
        is_newer = results["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"it has no readable results ({error!r})") from error
    if is_newer:
        raise ValueError("it was written by a newer nbhelpers")
    return {"backend": "tensorflow", **results}  # The first release had no other.


def last_results(folder: Path) -> dict[str, Any]:
    """Those of the last run that succeeded in this folder, or none."""
    for name in (RESULTS, PREVIOUS_RESULTS):
        with contextlib.suppress(ValueError):
            return read_results(folder / name)
    return {}
