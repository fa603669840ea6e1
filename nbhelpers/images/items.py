"""What every reader of images is told and returns, and the usual names that they all know."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbhelpers.errors import DataError, suggestion

Label = str | int
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LABEL_WORDS = {"label", "labels", "class", "target", "category"}
GROUP_NAME = re.compile("(?i)patient|subject|participant|person|group|lesion|case|study|session")
USE_SPLITS = 'Say what to read with splits, as in "train=a, validation=b, test=c".'


class Options(NamedTuple):
    splits: dict[str, str]  # The split of each place.
    image_feature: str
    label_feature: str
    id_feature: str | None
    labels: str | Path | None
    id_column: str | None
    label_column: str | None
    group_column: str | None

    def may_group(self, name: str) -> bool:
        is_named = name.lower() == (self.group_column or "").lower()
        return self.group_column != "none" and (is_named or bool(GROUP_NAME.search(name)))


class Item(NamedTuple):
    name: str
    split: str
    label: Label | None
    content: Path | bytes | np.ndarray
    origin: str  # The folder, file or array, to tell the reader.
    groups: dict[str, str]  # Its group under each group_column that could be meant.
    id: str | None = None  # What a record calls itself.
    position: int = 0  # Of its resized pixels, once they are spooled.


class Source(NamedTuple):
    items: Callable[[], Iterable[Item]]  # Each call begins again.
    skipped: dict[str, str]
    class_names: list[str] | None = None  # For numbered classes that have names.
    sample_submission: Path | None = None


def words(name: str) -> list[str]:
    """`TrainSet`, `train_set` and `train set 2` all have the words train and set."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    """The split that a name mentions, if it mentions exactly one."""
    mentioned = {SPLIT_OF_WORD.get(word.removesuffix("set")) for word in words(name)} - {None}
    return mentioned.pop() if len(mentioned) == 1 else None


def text(name: str) -> str:
    """One spelling for each accent (macOS decomposes them), and nothing that cannot be printed."""
    printable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", printable)


def whole(label: Label) -> str:
    """pandas writes the class 3 as 3.0. Three zeros stay, since 3.000 may be three thousand."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", str(label))


def plain_label(value: bytes | str | float) -> Label:
    if isinstance(value, bytes | str):
        return text(value if isinstance(value, str) else value.decode(errors="backslashreplace"))
    if not float(value).is_integer():
        raise DataError(f"The label {value} is not a class. Use whole numbers or names.")
    return int(value)


def absent(name: str, known: Collection[str], argument: str) -> DataError:
    choices = f"Set {argument} to one of: {listing(known, 20) or 'none'}."
    return DataError(f"The data has no {name!r}.{suggestion(name, known)} {choices}")


def listing(names: Iterable[object], most: int = 5) -> str:
    """Names for a message, without a screenful of them."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
