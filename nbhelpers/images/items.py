"""What every reader of images returns."""

import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbhelpers._errors import DataError, suggestion

Content = Path | bytes | np.ndarray
PREDICTION_COLUMNS = ["id", "label", "probability"]


class Options(NamedTuple):
    """The arguments of `load_images` that say how to read the data."""

    splits: dict[str, str]
    image_feature: str
    label_feature: str
    id_feature: str | None
    labels: Any
    id_column: str | None
    label_column: str | None


class Item(NamedTuple):
    name: str
    split: str
    label: Any  # A name, a number or None.
    content: Content
    origin: str  # The folder, file or array, to tell the reader.
    id: str | None = None  # What a record calls itself.
    position: int = 0  # Of its resized pixels, once they are spooled.


@dataclass
class Source:
    items: Callable[[], Iterable[Item]]  # Each call begins again.
    class_names: list[str] | None = None  # For numbered classes that have names.
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    label_column: str | None = None  # Set when the labels came from a table.
    sample_submission: Path | None = None


def plain_label(value: Any) -> str | int:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if not float(value).is_integer():
        raise DataError(f"The label {value} is not a class. Use whole numbers or names.")
    return int(value)


def absent(what: str, name: str, known: Collection[str], argument: str) -> DataError:
    hint = suggestion(name, known)
    return DataError(f"{what} {name!r}.{hint} Set {argument} to one of: {listing(known, 20)}.")


def listing(names: Iterable[Any], most: int = 5) -> str:
    """Names for a message, without a screenful of them."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
