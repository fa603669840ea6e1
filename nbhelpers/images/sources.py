"""Which reader `data` calls for."""

import contextlib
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
from nbhelpers.images.items import Item, Options, Source, absent, listing
from nbhelpers.images.labelled import Competition, find_sample
from nbhelpers.images.tables import TABLE_FILE
from nbhelpers.images.tfrecords import bucket_files, read_records
from nbhelpers.images.tree import Tree, looks_like_image, text
from nbhelpers.images.vocabulary import split_of

# Named by content, so that a shard replaces neither a reader's file nor another set's.
SHARD_NAME = re.compile(r"(train|validation|test)-([0-9a-f]{16})-\d{5}\.tfrecord")
HOLDS_THE_DATA = "{} holds the data itself, so shards cannot be written there. Choose another."


def read_source(data: Any, staging: Path, options: Options) -> Source:
    name = "" if isinstance(data, Data) else os.path.expanduser(data)
    path = Path(name)
    wants_a_table = bool(options.labels or options.id_column or options.label_column)
    if name and "://" not in name and path.is_dir():
        return _read_directory(path, staging, options, wants_a_table)
    if TABLE_FILE.search(name):
        raise ParameterError(f"Set data to the folder of images, and labels to {path.name}.")
    if wants_a_table:
        raise ParameterError("labels, id_column and label_column need a folder of images as data.")
    if isinstance(data, Data):
        return Source(lambda: _bundled_items(data), list(data.class_names))
    if "://" in name:
        return read_records(name, bucket_files(name), options)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path, options.splits)
    if path.is_file() or re.search(r"[*?\[]", name):
        files = [name] if path.is_file() else glob.glob(name, recursive=True)
        if staging.resolve() in {Path(file).resolve().parent for file in files}:
            raise ParameterError(HOLDS_THE_DATA.format(staging))
        return read_records(name, files, options)
    return _read_tfds(name, options.splits)


def _read_directory(root: Path, staging: Path, options: Options, wants_a_table: bool) -> Source:
    inside = staging.resolve().is_relative_to(root.resolve())
    contents = os.listdir(staging) if inside and staging.is_dir() else []
    if staging.resolve() == root.resolve() or not all(map(SHARD_NAME.fullmatch, contents)):
        raise ParameterError(HOLDS_THE_DATA.format(staging))
    tree = Tree(root, leave_out=staging)
    source = Competition(tree, options).read() if tree.images or options.labels else None
    if source is None and wants_a_table:
        raise DataError(f"No table in {root} names its images. Name one with labels.")
    in_folders = []
    with contextlib.suppress(DataError):  # A layout that is in doubt gives no classes.
        items = [] if wants_a_table else read_folders(tree, options.splits).items()
        in_folders = [item for item in items if item.label and looks_like_image(item.name)]
    has_classes = len({item.label for item in in_folders if item.split == "train"}) > 1
    if source is None and tree.records and not has_classes:
        source = read_records(str(root), [str(tree.path(file)) for file in tree.records], options)
        if tree.images:
            source.notes.append(f"Left out {listing(text(*f) for f in tree.images)}: not records.")
    elif source is None or (has_classes and _repeats_the_folders(source, in_folders, tree)):
        source = read_folders(tree, options.splits)
    source.sample_submission = find_sample(tree)
    return source


def _repeats_the_folders(source: Source, in_folders: list[Item], tree: Tree) -> bool:
    """Whether a table that was not asked for only lists what the folders say. It may not differ."""
    in_table = [item for item in source.items() if item.label is not None]
    by_folder = {item.name: item.label for item in in_folders if item.split == "train"}
    by_table = {item.name: item.label for item in in_table if item.split == "train"}
    pairs = {(by_folder.get(name), label) for name, label in by_table.items()}
    folders, classes = set(by_folder.values()), set(by_table.values())
    same_names = classes & folders or set(map(str, classes)) == folders
    differs = same_names and any(folder and folder != str(label) for folder, label in pairs)
    if differs or (len(in_table) < len(by_folder) / 2 and not find_sample(tree)):
        raise DataError(
            f"{source.notes[0]} But that table contradicts the class folders, or leaves out most "
            "of their images. To learn from it, name it with labels. Otherwise move it away."
        )
    adds_a_split = len(in_table) > len(by_table) and len(in_folders) == len(by_folder)
    one_to_one = by_folder.keys() == by_table.keys() and len(pairs) == len(folders) == len(classes)
    return one_to_one and not adds_a_split and not find_sample(tree)


def _bundled_items(data: Data) -> Iterator[Item]:
    for split, x, y in (("train", data.x_train, data.y_train), ("test", data.x_test, data.y_test)):
        for row in range(len(y)):
            yield Item(f"{split}/{row}", split, int(y[row]), x[row], data.label)


def _read_tfds(name: str, splits: dict[str, str]) -> Source:
    datasets, info = load_tfds(name)
    image, label = (info.features[key] for key in info.supervised_keys[:2])
    if type(image).__name__ != "Image" or not hasattr(label, "names"):
        raise DataError(f"TFDS's {name} is not images with class labels. Choose another.")
    for place in splits.keys() - datasets.keys():
        raise absent(f"TFDS's {name} has no split", place, datasets, "splits")
    chosen = splits or {theirs: ours for theirs in datasets if (ours := split_of(theirs))}

    def items() -> Iterator[Item]:
        for theirs, ours in chosen.items():
            for row, (x, y) in enumerate(datasets[theirs].as_numpy_iterator()):
                number = int(y) if y >= 0 else None
                yield Item(f"{theirs}/{row}", ours, number, x, f"TFDS's {theirs}")

    unread = (str(theirs) for theirs in datasets if theirs not in chosen)
    return Source(items, label.names, dict.fromkeys(unread, "splits does not name it"))
