"""CSV and TSV files, and the images that their ids stand for."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from nbhelpers.errors import DataError
from nbhelpers.images.items import listing, text


def read_table(path: Path) -> pd.DataFrame:
    """Every cell as text, so that 007 stays 007. The index says where a row is, for messages."""
    as_written = {"dtype": str, "na_filter": False, "header": None, "skip_blank_lines": False}
    try:
        content = path.read_text(encoding="utf-8-sig")
        separator = max(",;\t|", key=content.partition("\n")[0].count)
        cells = pd.read_csv(
            io.StringIO(content), sep=separator, skipinitialspace=True, **as_written
        )
    except ValueError as error:
        raise DataError(
            f"Cannot read {path.name} ({str(error).strip()}). Save it as CSV UTF-8, with the "
            "header on its first line, and quote any value that holds the separator."
        ) from error
    cells.index = [f"Line {row + 1} of {path}" for row in cells.index]
    cells = cells.map(lambda cell: text(cell.strip()))
    cells = cells.loc[cells.any(axis=1), cells.any()]
    runs_on = cells.map(lambda cell: "\n" in cell).any(axis=1)
    refuse(runs_on, "a cell runs over several lines. Close its quote, or remove the line break.")
    if len(cells) < 2 or cells.iloc[0].str.lower().duplicated().any() or not all(cells.iloc[0, 1:]):
        raise DataError(f"{path.name} needs a header first, with a new name for each column.")
    table = cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)
    return table.drop(columns="", errors="ignore")  # pandas saves its row numbers with no name.


def refuse(faulty: pd.Series, why: str) -> None:
    if faulty.any():
        raise DataError(f"{faulty.idxmax()}: {why}")


class Finder:
    """Finds names by id. An id may lack the folders or the extension, or differ in letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_ending: dict[str, list[str]] = {}
        for name in names:
            for form in {name.casefold(), re.sub(r"\.[a-z]+$", "", name.casefold())}:
                parts = form.split("/")
                for depth in range(len(parts)):
                    self._by_ending.setdefault("/".join(parts[depth:]), []).append(name)

    def find(self, image_id: str) -> list[str]:
        return self._by_ending.get(image_id.casefold().replace("\\", "/").removeprefix("./"), [])

    def count(self, ids: Iterable[str]) -> int:
        return sum(bool(self.find(image_id)) for image_id in set(ids))

    def ids_in(self, table: pd.DataFrame) -> pd.Series:
        return table[max(table, key=lambda name: self.count(table[name]))]


def only_image(found: list[str], line: str, image_id: str) -> str:
    if len(found) != 1:
        raise DataError(
            f"{line}: the id {image_id!r} must fit one image, and fits {listing(found) or 'none'}. "
            "Write the end of its path with any leading zeros, delete the row, or set splits."
        )
    return found[0]
