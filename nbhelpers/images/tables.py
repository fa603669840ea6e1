"""CSV and TSV files as spreadsheets save them, and the images that their ids stand for."""

import io
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nbhelpers._errors import DataError, suggestion
from nbhelpers.images.items import listing
from nbhelpers.images.tree import text

TABLE_FILE = re.compile(r"\.[ct]sv$", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, list[str]]  # Every cell is text, so that 007 stays 007.
    lines: list[int]  # Where each row stands in the file.

    def column(self, wanted: str) -> str | None:
        """A column's name, in the table's own letter case."""
        same = (name for name in self.columns if name.casefold() == wanted.strip().casefold())
        return next(same, None)

    def named_column(self, wanted: str, argument: str) -> str:
        if (name := self.column(wanted)) is None:
            raise DataError(
                f"{self.name} has no column {wanted!r}.{suggestion(wanted, self.columns)} "
                f"Set {argument} to one of: {listing(self.columns, 20)}."
            )
        return name

    def at(self, row: int) -> str:
        return f"Line {self.lines[row]} of {self.name}"


def read_table(path: Path) -> Table:
    import pandas as pd

    try:
        content = path.read_text(encoding="utf-8-sig")
        lines = content.split("\n")
        separator = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
        cells = pd.read_csv(
            io.StringIO(content),
            sep=separator,
            names=range(max(line.count(separator) for line in lines) + 1),
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (ValueError, OSError) as error:
        raise DataError(
            f"Cannot read {path.name} as a table ({error}). Save it as CSV UTF-8."
        ) from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    filled = cells != ""
    cells, widths = cells.loc[filled.any(axis=1), filled.any()], filled.sum(axis=1)
    if len(cells) < 2:
        raise DataError(f"{path.name} has no rows. It needs a header, and a line for each image.")

    # A title is narrower than the rows. The header may be too, by the cell over a row counter.
    least = max(statistics.mode(widths[widths > 0]) - 1, min(widths.max(), 2))
    header = widths.index[widths >= least][0]
    rows = cells.loc[header + 1 :]
    columns: dict[str, list[str]] = {}
    for position, name in cells.loc[header].items():
        strays = rows.index[rows[position] != ""]
        if not name and len(strays) and position != cells.columns[0]:
            raise DataError(
                f"Line {strays[0] + 1} of {path.name} has more cells than its header, on line "
                f"{header + 1}. Quote any value that holds {separator!r}, name every column, and "
                "delete any title above the header."
            )
        if name.casefold() in map(str.casefold, columns):
            raise DataError(
                f"{path.name} has two columns called {name!r}. Rename one, or add a header."
            )
        if name:
            columns[name] = rows[position].tolist()
    return Table(path.name, columns, [index + 1 for index in rows.index])


class Finder:
    """Finds names by id. An id may lack the folder or the extension, or differ in letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_ending: dict[str, list[str]] = {}
        for name in names:
            ending = name.rpartition("/")[2].casefold()
            for key in {ending, _without_extension(ending)}:
                self._by_ending.setdefault(key, []).append(name)

    def find(self, image_id: str) -> list[str]:
        wanted = "/" + text(image_id).replace("\\", "/").removeprefix("./").lstrip("/")
        candidates = self._by_ending.get(wanted.rpartition("/")[2].casefold(), [])
        for fold in (str, str.casefold):
            if found := [name for name in candidates if _same(fold(wanted), fold(f"/{name}"))]:
                return found
        return []

    def count(self, ids: Iterable[str]) -> int:
        return sum(bool(self.find(image_id)) for image_id in set(ids))

    def hint(self, image_id: str) -> str:
        number = image_id.lstrip("0")
        same_number = [key for key in self._by_ending if number and key.lstrip("0") == number]
        if same_number:
            return f" There is a {same_number[0]!r}; a spreadsheet may have dropped leading zeros."
        return suggestion(image_id, list(self._by_ending)[:5000])


def _without_extension(name: str) -> str:
    return re.sub(r"\.[a-zA-Z]+$", "", name)


def _same(wanted: str, name: str) -> bool:
    """Either may have more folders in front: a table can hold paths from another machine."""
    forms = (name, _without_extension(name))
    return any(form.endswith(wanted) or wanted.endswith(form) for form in forms)


def find_each(table: Table, column: str, finders: list[Finder], rows: Iterable[int]) -> list[str]:
    """The one image that each row's id names, from the first of `finders` that has it."""
    ids, missing = table.columns[column], []
    row_of_image: dict[str, int] = {}
    if any(finder.find(column) for finder in finders):
        raise DataError(f"{table.name} has no header. Add a first line such as: id,label")
    for row in rows:
        found = next(filter(None, (finder.find(ids[row]) for finder in finders)), [])
        if not found:
            missing.append(row)
        elif len(found) > 1:
            raise DataError(
                f"{table.at(row)}: the id {ids[row]!r} fits several images: {listing(found)}. "
                "Write the folder and extension into the ids, or name one folder with splits."
            )
        elif row_of_image.setdefault(found[0], row) != row:
            raise DataError(
                f"{table.at(row)}: the id {ids[row]!r} is a duplicate of line "
                f"{table.lines[row_of_image[found[0]]]}. Give each image one row."
            )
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
