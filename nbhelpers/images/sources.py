"""Which reader `data` calls for."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbhelpers._errors import DataError, ParameterError
from nbhelpers.data.datasets import Data, load_tfds
from nbhelpers.images.arrays import read_npz
from nbhelpers.images.folders import read_folders
from nbhelpers.images.items import Item, Source, listing
from nbhelpers.images.labelled import Competition, TableOptions, find_sample
from nbhelpers.images.tables import TABLE_FILE
from nbhelpers.images.tfrecords import Features, bucket_files, read_records
from nbhelpers.images.tree import Tree, text
from nbhelpers.images.vocabulary import split_of

# Named by content, so that a shard replaces neither a reader's file nor another set's.
SHARD_NAME = re.compile(r"(train|validation|test)-([0-9a-f]{16})-\d{5}\.tfrecord")


def read_source(
    data: Any, staging: Path, features: Features, table: TableOptions, splits: dict[str, str]
) -> Source:
    name = "" if isinstance(data, Data) else os.path.expanduser(data)
    path = Path(name)
    if name and "://" not in name and path.is_dir():
        return _read_directory(path, staging, features, table, splits)
    if TABLE_FILE.search(name):
        raise ParameterError(f"Set data to the folder of images, and labels to {path.name}.")
    if any(table):
        raise ParameterError("labels, id_column and label_column need a folder of images as data.")
    if isinstance(data, Data):
        return Source(lambda: _bundled_items(data), list(data.class_names))
    if "://" in name:
        return read_records(name, bucket_files(name), features, splits)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path, splits)
    if path.is_file() or re.search(r"[*?\[]", name):
        files = [name] if path.is_file() else glob.glob(name, recursive=True)
        if staging.resolve() in {Path(file).resolve().parent for file in files}:
            raise _staging_is_source(staging)
        return read_records(name, files, features, splits)
    return _read_tfds(name, splits)


def _staging_is_source(staging: Path) -> ParameterError:
    return ParameterError(
        f"{staging} holds the data itself, so shards cannot be written there. Choose another."
    )


def _read_directory(
    root: Path, staging: Path, features: Features, table: TableOptions, splits: dict[str, str]
) -> Source:
    inside = staging.resolve().is_relative_to(root.resolve())
    if staging.resolve() == root.resolve() or (inside and _holds_other_files(staging)):
        raise _staging_is_source(staging)
    tree = Tree(root, leave_out=staging)
    source = Competition(tree, splits, table).read() if tree.images or table.labels else None
    if source is None and any(table):
        raise DataError(f"No table in {root} names its images. Name one with labels.")
    if source is None and tree.records and not _has_class_folders(tree, splits):
        source = read_records(
            str(root), [str(tree.path(f)) for f in tree.records], features, splits
        )
        if tree.images:
            source.notes.append(f"Left out {listing(text(*f) for f in tree.images)}: not records.")
    elif source is None or (not any(table) and _repeats_the_folders(source, tree, splits)):
        source = read_folders(tree, splits)
    source.sample_submission = find_sample(tree)
    return source


def _holds_other_files(staging: Path) -> bool:
    return staging.is_dir() and not all(map(SHARD_NAME.fullmatch, os.listdir(staging)))


def _labelled_by_folders(tree: Tree, splits: dict[str, str]) -> list[Item]:
    """The files to which a folder gives a class, or none if the layout is in doubt."""
    try:
        return [item for item in read_folders(tree, splits).items() if item.label]
    except DataError:
        return []


def _training_labels(items: list[Item], tree: Tree) -> dict[str, Any]:
    images = {text(*file) for file in tree.images}
    return {i.name: i.label for i in items if i.split == "train" and i.name in images}


def _has_class_folders(tree: Tree, splits: dict[str, str]) -> bool:
    labels = _training_labels(_labelled_by_folders(tree, splits), tree)
    return len(set(labels.values())) > 1


def _repeats_the_folders(source: Source, tree: Tree, splits: dict[str, str]) -> bool:
    """Whether a table only lists what the folders say. They then keep their class names."""
    in_folders = _labelled_by_folders(tree, splits)
    in_table = [item for item in source.items() if item.label is not None]
    table_holds_out = any(item.split != "train" for item in in_table)
    folders_hold_out = any(item.split != "train" for item in in_folders)
    if table_holds_out and not folders_hold_out:
        return False
    by_folder, by_table = _training_labels(in_folders, tree), _training_labels(in_table, tree)
    if by_folder.keys() != by_table.keys() or find_sample(tree):
        return False
    pairs = {(by_folder[name], label) for name, label in by_table.items()}
    return len(pairs) == len(set(by_folder.values())) == len(set(by_table.values()))


def _bundled_items(data: Data) -> Iterator[Item]:
    for split, x, y in (("train", data.x_train, data.y_train), ("test", data.x_test, data.y_test)):
        for row in range(len(y)):
            yield Item(f"{split}/{row}", split, int(y[row]), x[row], data.label)


def _read_tfds(name: str, splits: dict[str, str]) -> Source:
    datasets, info = load_tfds(name)
    image, label = (info.features[key] for key in info.supervised_keys[:2])
    if type(image).__name__ != "Image" or not hasattr(label, "names"):
        raise DataError(f"TFDS's {name} is not images with class labels. Choose another.")
    if unknown := splits.keys() - datasets.keys():
        raise DataError(f"splits names {listing(unknown)}, but {name} has {listing(datasets)}.")
    chosen = splits or {theirs: ours for theirs in datasets if (ours := split_of(theirs))}

    def items() -> Iterator[Item]:
        for theirs, ours in chosen.items():
            for row, (x, y) in enumerate(datasets[theirs].as_numpy_iterator()):
                yield Item(
                    f"{theirs}/{row}", ours, int(y) if y >= 0 else None, x, f"TFDS's {theirs}"
                )

    skipped = {theirs: "splits does not name it" for theirs in datasets if theirs not in chosen}
    return Source(items, label.names, {str(key): why for key, why in skipped.items()})
