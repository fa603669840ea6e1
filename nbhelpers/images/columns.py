"""Which column of a table names the images, and which gives their classes."""

import re
import unicodedata

from nbhelpers._errors import DataError
from nbhelpers.images.items import listing
from nbhelpers.images.tables import Finder, Table
from nbhelpers.images.tree import text
from nbhelpers.images.vocabulary import SPLIT_OF_WORD, words

LABEL_WORDS = {"label", "labels", "class", "target", "category"}
ID_WORDS = {"id", "image", "img", "file", "filename", "path"}
FLAGS = {"1": True, "true": True, "0": False, "false": False}
MISSING_MARKS = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}


def id_columns(table: Table, finder: Finder, sample: Table | None) -> list[str]:
    """The column of ids, then any that name the same images."""
    counts = {name: finder.count(cells) for name, cells in table.columns.items()}
    best = max(counts.values())
    likely = [name for name, count in counts.items() if count and count > best / 2]
    if sample and (shared := [name for name in likely if sample.column(name)]):
        likely = [shared[0], *(name for name in likely if _agree(table, finder, shared[0], name))]
    if not all(_agree(table, finder, likely[0], other) for other in likely[1:]):
        raise DataError(
            f"In {table.name}, each of the columns {listing(likely)} could name the images. "
            "Choose with id_column."
        )
    return list(dict.fromkeys(likely)) or [_likely_id_column(table)]


def _agree(table: Table, finder: Finder, first: str, second: str) -> bool:
    pairs = zip(table.columns[first], table.columns[second], strict=True)
    return all(set(finder.find(one)) & set(finder.find(other)) for one, other in pairs)


def _likely_id_column(table: Table) -> str:
    """The column to blame when no id has an image."""
    named = (name for name in table.columns if ID_WORDS.intersection(words(name)))
    return next(named, next(iter(table.columns)))


def split_column(table: Table) -> str | None:
    """A column of words such as train and test, which then decides each row's split."""
    for name, cells in table.columns.items():
        if _flagged_split(name) and {cell.lower() for cell in cells} <= FLAGS.keys():
            return name
        if {"split", "set", "subset", "partition", "usage"}.intersection(words(name)):
            unknown = {cell for cell in cells if cell.lower() not in SPLIT_OF_WORD}
            if len(unknown) == len(set(cells)):
                continue
            if unknown:
                raise DataError(
                    f"The column {name!r} of {table.name} gives splits, but also holds "
                    f"{listing(map(repr, sorted(unknown)))}. Use train, validation or test."
                )
            return name
    return None


def _flagged_split(name: str) -> str | None:
    """The split that a column such as is_valid marks."""
    first, *rest = words(name) or [""]
    split = SPLIT_OF_WORD.get(rest[0]) if first == "is" and rest else None
    return None if split == "train" else split


def splits_in_column(table: Table, name: str) -> list[str]:
    cells = [cell.lower() for cell in table.columns[name]]
    if flagged := _flagged_split(name):
        return [flagged if FLAGS[cell] else "train" for cell in cells]
    return [SPLIT_OF_WORD[cell] for cell in cells]


def label_columns(table: Table, taken: list[str | None], sample: Table | None) -> list[str]:
    """The one column of labels, or the several that are one-hot."""
    rest = [name for name in table.columns if name not in taken]
    asked = [name for name in rest if sample and sample.column(name)]
    if sample and not asked:  # The sample may have a column for each of one column's classes.
        asked = [name for name in rest if all(map(sample.column, set(table.columns[name])))]
    named = [name for name in rest if LABEL_WORDS.intersection(words(name))]
    for candidates in (asked, rest):
        if len(candidates) == 1 or (candidates and _are_flags(table, candidates) and not named):
            return candidates
    if len(named) == 1:
        return named
    if not rest:
        raise DataError(f"{table.name} has no column of labels beside its ids. Add one.")
    raise DataError(
        f"In {table.name}, each of the columns {listing(named or rest, 20)} could hold the labels. "
        "Choose with label_column."
    )


def _are_flags(table: Table, names: list[str]) -> bool:
    return all(set(map(_whole, table.columns[name])) <= {"0", "1"} for name in names)


def _whole(cell: str) -> str:
    """3.0 is how a spreadsheet or pandas may write the class 3."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def labels_in(table: Table, names: list[str], confirmed: bool) -> list[str]:
    """Each row's class, or "". `confirmed` means that the reader named the column."""
    if len(names) > 1:
        return [_one_hot(table, names, row) for row in range(len(table.lines))]
    labels = [text(_whole(cell)) for cell in table.columns[names[0]]]
    spellings: dict[str, str] = {}
    for row, label in enumerate(labels):
        if re.fullmatch(r"-?\d*[.,]\d+", label):
            raise DataError(
                f"{table.at(row)}: {label} in the column {names[0]!r} is not a class. Use whole "
                "numbers or names, or choose another column with label_column."
            )
        first = spellings.setdefault(_loosely(label), label)
        if not confirmed and (first != label or label.casefold() in MISSING_MARKS):
            doubt = (
                f"the class {first!r} spelt another way" if first != label else "a missing label"
            )
            raise DataError(
                f"{table.at(row)}: {label!r} could be {doubt}. Mend it or, if it is a class of "
                f"its own, confirm that with label_column={names[0]!r}."
            )
    several = [each for each in spellings.values() if _is_a_list(each, spellings)]
    if several and not confirmed:
        raise DataError(
            f"{table.at(labels.index(several[0]))}: {several[0]!r} could be several labels, and an "
            f"image needs exactly one. To learn it as one class, set label_column={names[0]!r}."
        )
    return labels


def _is_a_list(label: str, classes: dict[str, str]) -> bool:
    parts = re.split(r"[ ,;|]+", label)
    return len(parts) > 1 and all(_loosely(part) in classes for part in parts)


def _loosely(label: str) -> str:
    """What is left of a label without its letter case, leading zeros, spacing or full stop."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"^0+(?=\d+$)|(?<=\w)\.$", "", plain)


def _one_hot(table: Table, names: list[str], row: int) -> str:
    marked = [name for name in names if _whole(table.columns[name][row]) == "1"]
    if len(marked) != 1:
        raise DataError(
            f"{table.at(row)} marks {len(marked)} of the columns {listing(names)}, and an image "
            "needs exactly one class. To learn one of those columns, choose it with label_column."
        )
    return text(marked[0])
