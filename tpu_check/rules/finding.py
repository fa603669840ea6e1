"""One fault, with its fix, and the line of a script where it lies."""

from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Place:
    file: str
    line: int | None = None
    cell: int | None = None  # In a notebook, counting every cell from 1.
    source: str = ""

    def __str__(self) -> str:
        cell = f", cell {self.cell}" if self.cell else ""
        return Path(self.file).name + cell + (f", line {self.line}" if self.line else "")


@dataclass(frozen=True)
class Finding:
    """A fault and its fix. Only a rehearsal knows its `file`, `cell`, `line` and `source`."""

    layer: str | None  #: A layer's name, "the loss" or None.
    message: str
    fix: str
    severity: str = "error"  #: Or "warning", which leaves the report ok.
    limit: bool = False  #: Whether it is a limit of the check or this machine, and not the model's.
    certain: bool = True  #: False if it rests on the estimate.
    kind: str | None = None  #: Such as "attention", for a program to select it by.
    file: str = ""
    line: int | None = None  #: In a notebook, within its cell. None if the process died.
    cell: int | None = None  #: Counting every cell from 1.
    source: str = ""

    @property
    def place(self) -> Place:
        return Place(self.file, self.line, self.cell, self.source)

    @property
    def sentences(self) -> list[str]:
        return [f"In {self.layer}: " * bool(self.layer) + self.message, f"Fix: {self.fix}"]

    def at(self, place: Place) -> "Finding":
        return replace(self, **vars(place))


def error(kind: str | None, message: str, fix: str, layer: str | None = None) -> Finding:
    return Finding(layer, message, fix, kind=kind)


def warning(kind: str | None, message: str, fix: str, layer: str | None = None) -> Finding:
    return Finding(layer, message, fix, "warning", kind=kind)


def our_limit(message: str, fix: str) -> Finding:
    return Finding(None, message, fix, "warning", limit=True)
