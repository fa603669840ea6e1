"""Which training images are held out for validation."""

import numpy as np
import pandas as pd

from nbhelpers.errors import DataError
from nbhelpers.images.items import Item, Label, absent, listing, whole

FOLDS = 5


def must_hold_out(items: list[Item], need_validation: bool) -> bool:
    labelled = {item.split for item in items if item.label is not None}
    return "validation" not in labelled and (need_validation or "test" not in labelled)


def training_groups(
    items: list[Item], group_column: str | None, need_validation: bool
) -> list[str]:
    """Each training image's group, if any. Data that seems to have groups must say so, or not."""
    items = [item for item in items if item.label is not None]
    table = pd.DataFrame([item.groups for item in items], dtype=object).fillna("")
    in_training = np.array([item.split == "train" for item in items], bool)
    if group_column and group_column != "none":
        return _named_groups(table, in_training, group_column.lower(), items)
    if group_column:
        return []
    classes = [str(item.label) for item in items if item.split == "train"]
    for name, column in table.items():
        groups, last_parts = column[in_training], column.map(lambda each: each.rpartition("/")[2])
        if groups.nunique() < 2 or list(last_parts[in_training]) == classes:
            continue
        if must_hold_out(items, need_validation) and groups.nunique() < len(groups):
            raise DataError(
                f"Images share a {name}, such as {listing(groups.unique(), 3)}. To hold out "
                f'whole groups, set group_column="{name}". If they are unrelated, set "none".'
            )
        if shared := _in_two_splits(last_parts if name == "folder" else column, in_training):
            raise DataError(
                f"Your splits share a {name}, such as {listing(shared, 3)}, which would flatter "
                'the score. Move those images, or set group_column="none" if they are unrelated.'
            )
    return []


def _in_two_splits(groups: pd.Series, in_training: np.ndarray) -> list[str]:
    names = groups.map(whole).str.casefold()
    return sorted(set(names[in_training]) & set(names[~in_training]) - {""})


def _named_groups(
    table: pd.DataFrame, in_training: np.ndarray, name: str, items: list[Item]
) -> list[str]:
    if name not in table:
        raise absent(name, [*table, "none"], "group_column")
    groups = table[name].map(whole).str.casefold()
    if name == "folder":
        above, groups = groups.str.rpartition("/")[0], groups.str.rpartition("/")[2]
        if above[in_training].nunique() > 1:
            raise DataError("The folders differ at two depths. Give the groups in a table.")
    if (lacking := in_training & (groups == "")).any():
        raise DataError(f"{items[lacking.argmax()].name} has no {name} to give its group.")
    if shared := _in_two_splits(groups, in_training):
        raise DataError(f"The groups {listing(shared)} are each in two splits. Move them.")
    return list(groups[in_training])


def held_out(
    labels: list[Label | None], groups: list[str], random: np.random.Generator
) -> set[int]:
    """The rows of a fifth of each class, as nearly as whole groups allow."""
    classes, choices = pd.Series(labels), []
    names, numbers = np.unique(groups, return_inverse=True)
    if not groups:  # Stored checkpoints rely on exactly this draw.
        by_class = (each.index for _, each in classes.groupby(classes, sort=False))
        drawn = [random.permutation(rows)[: round(len(rows) / FOLDS)] for rows in by_class]
        choices = [np.concatenate(drawn)]
    elif (folds := min(FOLDS, len(names), classes.value_counts().max())) > 1:
        from sklearn.model_selection import StratifiedGroupKFold

        # Shuffled here, because its own shuffle differs between releases.
        shuffled = random.permutation(len(names))[numbers]
        splitter = StratifiedGroupKFold(folds)
        choices = [rows for _, rows in splitter.split(classes, classes, shuffled)]
    for rows in choices:
        if len(rows) and classes.drop(rows).nunique() == classes.nunique():
            return set(rows.tolist())
    raise DataError("There is too little to hold out. A class needs 3 images, or 2 whole groups.")
