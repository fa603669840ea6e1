"""Images whose classes are in a table, as competitions give them."""

from pathlib import Path

import pandas as pd

from nbhelpers.errors import DataError
from nbhelpers.images.columns import label_columns, labels_of_rows, splits_of_rows
from nbhelpers.images.folders import Tree, innermost
from nbhelpers.images.items import Item, Options, Source, absent, listing, split_of
from nbhelpers.images.tables import Finder, only_image, read_table, refuse
from nbhelpers.ownership import say

OR_FOLDERS = 'To go by class folders instead, set labels="none".'


def read_labelled(tree: Tree, tables: dict[Path, str], sample: Path | None, how: Options) -> Source:
    """`tables` gives the split of each table, and begins with the training one."""
    paths = {"/".join(file): tree.files[file] for file in tree.images}
    home = _split_of_images(tree, how.splits)
    finder, asked = Finder(home), read_table(sample) if sample else pd.DataFrame()
    rows, groups = _rows(tables, finder, set(map(str.lower, asked)), how)
    items = []
    for row, own in zip(rows.itertuples(), groups.to_dict("index").values(), strict=True):
        fits = finder.find(row.id)
        # 1.png may be in both train/ and test/, and a held-out row may name an image in train/.
        in_split = [name for name in fits if home[name] == row.split]
        elsewhere = [name for name in fits if home[name] in (None, "train")]
        name = only_image(in_split or elsewhere, row.Index, row.id)
        folder = name.rpartition("/")[0]
        origin = f"{folder or '.'}/ in {row.table}"
        items.append(
            Item(name, row.split, row.label, paths[name], origin, {"folder": folder} | own)
        )
    names = pd.Series([item.name for item in items], rows.index)
    refuse(names.duplicated(), "an earlier row names the same image. Keep one.")
    if not how.labels:
        _refuse_class_folders([item for item in items if item.split == "train"], bool(sample))

    test = [name for name in home if home[name] == "test"]
    if sample and not test:  # The test images share a folder with the others.
        test = [name for image_id in finder.ids_in(asked) for name in finder.find(image_id)]
    for name in pd.Index(test).difference(names, sort=False):
        items.append(Item(name, "test", None, paths[name], f"{Path(name).parent}/", {}))
    used = {*tables, sample, *(item.content for item in items)}
    unused = ("/".join(file) for file, path in tree.files.items() if path not in used)
    return Source(lambda: items, dict.fromkeys(unused, "no table lists it"))


def _rows(
    tables: dict[Path, str], finder: Finder, in_sample: set[str], how: Options
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each row's id, split, table and label, and the columns that could give its group."""
    frames = [read_table(path) for path in tables]
    id_name, label_names = _columns(frames[0], finder, in_sample, how)
    say(f"The labels are in {listing(map(repr, label_names))} of {next(iter(tables)).name}.")
    spelling, parts, cells = {name.lower(): name for name in frames[0]}, [], []
    for (path, split), frame in zip(tables.items(), frames, strict=True):
        frame = frame.rename(columns=lambda name: spelling.get(name.lower(), name))
        ids = frame[id_name] if id_name in frame else finder.ids_in(frame)
        spare = frame.drop(columns=[ids.name, *label_names], errors="ignore")
        splits = splits_of_rows(spare, split)
        parts.append(pd.DataFrame({"id": ids, "split": splits, "table": path.name, "label": None}))
        is_placeholder = split == "test" and (frame.filter(label_names).nunique() == 1).all()
        cells.append(spare if is_placeholder else frame)
    rows, table = pd.concat(parts), pd.concat(cells).fillna("")
    labelled = (rows["split"] != "test") | (table[label_names] != "").any(axis=1)
    labels = labels_of_rows(table.loc[labelled, label_names], confirmed=bool(how.label_column))
    numbered = labels.str.fullmatch("0|[1-9][0-9]{0,17}").all()  # So that 2 sorts before 10.
    rows.loc[labelled, "label"] = (labels.astype(int) if numbered else labels).tolist()
    groups = [name for name in table if how.may_group(name) and name not in label_names]
    return rows, table[groups].rename(columns=str.lower)


def _split_of_images(tree: Tree, splits: dict[str, str]) -> dict[str, str | None]:
    if not splits:
        return {"/".join(f): next(filter(None, map(split_of, f[:-1])), None) for f in tree.images}
    places = {folder: splits[place] for place in splits for folder in tree.matching(place)}
    folders = {"/".join(file): innermost(file, places) for file in tree.images}
    return {name: places[folder] for name, folder in folders.items() if folder is not None}


def _columns(
    table: pd.DataFrame, finder: Finder, in_sample: set[str], how: Options
) -> tuple[str, list[str]]:
    """The column of ids, and those of labels."""
    spelling = {name.lower(): name for name in table}
    for argument, told in (("id_column", how.id_column), ("label_column", how.label_column)):
        if told and told.lower() not in spelling:
            raise absent(told, list(table), argument)
    ids = [name for name in table if finder.count(table[name]) > len(table) / 2]
    ids = [name for name in ids if name.lower() in in_sample] or ids
    ids = [spelling[how.id_column.lower()]] if how.id_column else ids
    if len(ids) != 1 or finder.find(ids[0]):
        raise DataError(
            f"Which of the columns {listing(table, 20)} names the images? Set id_column. The table "
            "must begin with its header. An id is the end of an image's path under data, with "
            f"any leading zeros. {OR_FOLDERS}"
        )
    if how.label_column:
        return ids[0], [spelling[how.label_column.lower()]]
    spare = [name for name in table if name != ids[0] and not how.may_group(name)]
    return ids[0], label_columns(table[spare], in_sample)


def _refuse_class_folders(training: list[Item], has_sample: bool) -> None:
    """A competition's table may repeat what the folders say. Otherwise either could be meant."""
    folders = [Path(item.name).parent.name for item in training]
    classes = [str(item.label) for item in training]
    if set(folders) & set(classes) and not (folders == classes and has_sample):
        raise DataError(f"The folders give classes too. Name the table with labels. {OR_FOLDERS}")
