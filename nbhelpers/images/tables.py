"""CSV and TSV files as spreadsheets save them, and the images that their ids stand for."""

import csv
import io
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from nbhelpers._errors import DataError, suggestion
from nbhelpers.images.items import absent, listing
from nbhelpers.images.tree import text

TABLE_FILE = re.compile(r"\.[ct]sv$", re.IGNORECASE)
DEEPEST = 32  # Folders that count in an id, so that a cell full of slashes costs no more.


class Table(NamedTuple):
    path: Path
    columns: dict[str, list[str]]  # Every cell is text, so that 007 stays 007.
    lines: list[int]  # Where each row begins in the file.

    def column(self, wanted: str) -> str | None:
        """A column's name, in the table's own letter case."""
        same = (name for name in self.columns if name.casefold() == wanted.strip().casefold())
        return next(same, None)

    def named_column(self, wanted: str, argument: str) -> str:
        if (name := self.column(wanted)) is None:
            raise absent(f"{self.path.name} has no column", wanted, self.columns, argument)
        return name

    def at(self, row: int) -> str:
        return f"Line {self.lines[row]} of {self.path.name}"


class Finder:
    """Finds names by id. An id may lack the folder or the extension, or differ in letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_ending: dict[str, list[str]] = {}
        for name in names:
            for ending in _endings(name.casefold()):
                self._by_ending.setdefault(ending, []).append(name)

    def alike(self, image_id: str) -> list[str]:
        """In any letter case. This takes no longer when a thousand folders each hold a 1.png."""
        return next(filter(None, map(self._by_ending.get, _keys(image_id.casefold()))), [])

    def find(self, image_id: str) -> list[str]:
        alike = self.alike(image_id)
        return [name for name in alike if _endings(name).intersection(_keys(image_id))] or alike

    def count(self, ids: Iterable[str]) -> int:
        return sum(bool(self.alike(image_id)) for image_id in set(ids))

    def hint(self, image_id: str) -> str:
        files = [ending for ending in self._by_ending if "/" not in ending]
        if padded := [file for file in files if file != image_id == file.lstrip("0")]:
            return f" There is a {padded[0]!r}; a spreadsheet may have dropped leading zeros."
        return suggestion(image_id, files[:5000])


def _endings(name: str) -> set[str]:
    """/a/1.png, a/1.png and 1.png, with and without the extension. A slash begins a whole name."""
    forms = (f"/{form}".split("/") for form in (name, re.sub(r"\.[a-zA-Z]+$", "", name)))
    return {"/".join(parts[depth:]) for parts in forms for depth in range(len(parts))}


def _keys(image_id: str) -> list[str]:
    """An id ends a name or, if it is a path from another machine, a whole name ends it."""
    parts = text(image_id).replace("\\", "/").removeprefix("./").lstrip("/").split("/")[-DEEPEST:]
    return ["/".join(parts), *("/" + "/".join(parts[depth:]) for depth in range(1, len(parts)))]


def read_table(path: Path, images: Finder) -> Table:
    rows = _filled_cells(path)
    _refuse_swallowed_rows(path, rows, images)
    # A title is narrower than the rows. The header may be too, by the cell over a row counter.
    widths = [len(cells) for cells in rows.values()] or [0]
    least = max(statistics.mode(widths) - 1, min(max(widths), 2))
    top = next((line for line, cells in rows.items() if len(cells) >= least), 0)
    if not (lines := [line for line in rows if line > top]):
        raise DataError(f"{path.name} has no rows. It needs a header, and a line for each image.")
    header, counter = rows[top], min(map(min, rows.values()))
    if len({name.casefold() for name in header.values()}) < len(header):
        raise DataError(f"Line {top} of {path.name} names a column twice. Rename, or add a header.")
    if wide := [
        line for line in lines if any(at not in header for at in {*rows[line]} - {counter})
    ]:
        raise DataError(
            f"Line {wide[0]} of {path.name} has more cells than its header, on line {top}. Quote "
            "any value that holds the separator, name every column, and delete the title, if any."
        )
    columns = {name: [rows[line].get(at, "") for line in lines] for at, name in header.items()}
    return Table(path, columns, lines)


def _filled_cells(path: Path) -> dict[int, dict[int, str]]:
    """By line and position. Rows are not padded, so a very wide one costs only its own length."""
    try:
        content = path.read_text(encoding="utf-8-sig")
    except (ValueError, OSError) as error:
        raise DataError(f"Cannot read {path.name} ({error}). Save it as CSV UTF-8.") from error
    separator = max("\t;,|", key=lambda mark: sum(mark in line for line in content.split("\n")))
    csv.field_size_limit(max(len(content), csv.field_size_limit()))  # A cell may hold a whole mask.
    reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    for cells in reader:
        if filled := {at: cell.strip() for at, cell in enumerate(cells) if cell.strip()}:
            rows[line] = filled
        line = reader.line_num + 1
    return rows


def _refuse_swallowed_rows(path: Path, rows: dict[int, dict[int, str]], images: Finder) -> None:
    """A note may run over several lines. But if it holds an id that no row has, those were rows."""
    every_cell = {cell for cells in rows.values() for cell in cells.values()}
    for line, cells in rows.items():
        long_cells = (cell for cell in cells.values() if "\n" in cell)
        pieces = (piece.strip(' "') for cell in long_cells for piece in re.split("[\n\t;,|]", cell))
        if any(piece not in every_cell and images.alike(piece) for piece in pieces):
            raise DataError(f"Line {line} of {path.name}: close its quote, which hides later rows.")


def find_each(table: Table, column: str, finders: list[Finder], rows: Iterable[int]) -> list[str]:
    """The one image that each row's id names, from the first of `finders` that has it."""
    ids, missing = table.columns[column], []
    row_of_image: dict[str, int] = {}
    if any(finder.alike(column) for finder in finders):
        raise DataError(f"{table.path.name} has no header. Add a first line such as: id,label")
    for row in rows:
        found = next(filter(None, (finder.find(ids[row]) for finder in finders)), [])
        if not found:
            missing.append(row)
        elif len(found) > 1:
            raise DataError(
                f"{table.at(row)}: the id {ids[row]!r} fits several images: {listing(found)}. "
                "Write the folder and extension into the ids, or name one folder with splits."
            )
        elif (first_row := row_of_image.setdefault(found[0], row)) != row:
            earlier = f"line {table.lines[first_row]}"
            raise DataError(f"{table.at(row)}: {ids[row]!r} is a duplicate of {earlier}. Keep one.")
    if missing:
        first = ids[missing[0]]
        hint = next(filter(None, (finder.hint(first) for finder in finders)), "")
        others = f" Nor have {listing(ids[row] for row in missing[1:])}." if missing[1:] else ""
        title = " If that line is the header, delete the title above it." * (missing == [0])
        raise DataError(
            f"{table.at(missing[0])}: the id {first!r} has no image.{hint}"
            f"{others} Add the images, or delete the rows.{title}"
        )
    return list(row_of_image)
