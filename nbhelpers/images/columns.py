"""What a table's columns say of each image: its class and its split."""

import re

import pandas as pd

from nbhelpers.errors import DataError
from nbhelpers.images.items import LABEL_WORDS, SPLIT_OF_WORD, listing, split_of, whole, words
from nbhelpers.images.tables import refuse

SPLIT_COLUMN = re.compile("(?i)^(split|partition)$|h[eo]ld.?out")
NO_CLASS = r"|#\S+[!?]|#N/?[A-Z]|##+|Err: ?\d+|-?\d*[.,](\d{1,2}|\d{4,})"
MISSING_MARKS = {"na", "n/a", "<na>", "nan", "inf", "null", "none", "?", "-"}
FEW_CLASSES = 20


def _gives_splits(cells: pd.Series) -> bool:
    """Generous, because rows that were meant to be held out must never be trained on."""
    found = {SPLIT_OF_WORD.get(cell.lower()) for cell in set(cells)} - {None}
    holds_out = "train" in found and any(map(SPLIT_COLUMN.search, set(cells)))
    by_name = split_of(cells.name) or SPLIT_COLUMN.search(cells.name)
    return bool(by_name or holds_out or len(found) > 1)


def splits_of_rows(spare: pd.DataFrame, usual: str) -> pd.Series:
    """From columns such as split or is_valid. Any one of them can hold a row out."""
    splits = pd.Series(usual, spare.index)
    for name in (name for name in spare if _gives_splits(spare[name])):
        known = SPLIT_OF_WORD
        if words(name)[:1] == ["is"] and (flagged := split_of(name)):
            yes, no = ("train", "validation") if flagged == "train" else (flagged, "train")
            known = {"1": yes, "true": yes, "0": no, "false": no}
        said = spare[name].map(whole).str.lower().map(known)
        refuse(
            said.isna(), f"{name!r} seems to give splits. Use {listing(known, 10)}, or rename it."
        )
        splits = splits.where(said == "train", said)
    return splits


def label_columns(spare: pd.DataFrame, in_sample: set[str]) -> list[str]:
    """The one column of labels, or the several that are one-hot."""
    rest = [name for name in spare if not _gives_splits(spare[name])]
    usual = [name for name in rest if LABEL_WORDS.intersection(words(name))]
    found = [name for name in rest if name.lower() in in_sample] or usual or rest
    if len(found) == 1 or (found and spare[found].map(whole).isin(["0", "1"]).all(axis=None)):
        return found
    raise DataError(f"Set label_column. The labels could be in: {listing(found, 20) or 'none'}.")


def labels_of_rows(columns: pd.DataFrame, confirmed: bool) -> pd.Series:
    """From one column, or from several that are one-hot. Doubtful classes must be `confirmed`."""
    if columns.shape[1] > 1:
        marked = columns.map(whole) == "1"
        refuse(marked.sum(axis=1) != 1, f"give one of {listing(columns)} a 1, or set label_column.")
        return marked.idxmax(axis=1)
    labels = columns.iloc[:, 0].map(whole)
    classes = labels.drop_duplicates()
    classes.index += ", " + classes.map(repr)
    refuse(classes.str.fullmatch(NO_CLASS), "that is no class. Mend it, or set label_column.")
    numbers = pd.to_numeric(classes.str.replace(",", "."), errors="coerce")
    # Many numbered classes run from 0 or 1 without a gap.
    amounts = classes.str.contains("[.,eE]") | (FEW_CLASSES < len(classes) < numbers.max())
    visible = classes.map(lambda label: "".join(filter(str.isprintable, label)))
    loosely = visible.str.casefold().str.replace(r" |^0+|\.$", "", regex=True)
    doubts = {
        "a missing label": classes.str.lower().isin(MISSING_MARKS),
        "a class spelt another way": loosely.duplicated(),
        "an amount, as in lesson 22": numbers.notna() & amounts,
        "a mistyped number": numbers.isna() & (numbers.count() == len(classes) - 1 > 1),
        "several labels, as in lesson 22": _are_lists(classes),
    }
    for doubt, doubtful in () if confirmed else doubts.items():
        refuse(doubtful, f"that could be {doubt}. If not, set label_column={labels.name!r}.")
    return labels


def _are_lists(classes: pd.Series) -> pd.Series:
    """Names may share a word, as retrievers do. Tags stand alone too, or mix in many ways."""
    tags = classes.str.split(r"[ ,;|]+", regex=True)
    uses, lengths = tags.explode().value_counts(), tags.map(len)
    sharing = (lengths > 1) & tags.map(lambda each: uses[each].max() > 1)
    mixed = sharing.mean() > 0.5 and (lengths[sharing].nunique() > 1 or len(classes) >= len(uses))
    return (sharing & (tags.map(set(classes).issuperset) | mixed)) | classes.str.contains(r"[;|\[]")
