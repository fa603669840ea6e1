"""Which reader `data` calls for."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import tensorflow as tf

from nbhelpers.datasets import Data, load_tfds
from nbhelpers.errors import DataError, ParameterError
from nbhelpers.images.arrays import read_npz
from nbhelpers.images.folders import Parts, Tree, read_folders
from nbhelpers.images.items import (
    SPLIT_OF_WORD,
    USE_SPLITS,
    Item,
    Options,
    Source,
    absent,
    listing,
    split_of,
)
from nbhelpers.images.labelled import read_labelled
from nbhelpers.images.tfrecords import read_records

RECORD_FILE = re.compile(r"(?i)\.(tfrec(ords?)?|tfr|records?)\b|-\d{5}-of-\d{5}(\.gz)?$")
TABLE_FILE = re.compile(r"(?i)\.[ct]sv$")
SAMPLE_FILE = re.compile(r"(?i)(?=.*submission).*(sample|example|format)")
OUTPUT_FILE = re.compile(r"(?i)submission|predict|out_of_fold")


def parse_splits(splits: str | Mapping[str, object]) -> dict[str, str]:
    """The `splits` argument, a mapping or "train=a, test=b", as the split of each place."""
    if isinstance(splits, Mapping):
        listed = {k: v if isinstance(v, list | tuple) else [v] for k, v in splits.items()}
        splits = ",".join(f"{name}={place}" for name in listed for place in listed[name])
    pairs = [pair.partition("=") for pair in str(splits).split(",")]
    found = {at.strip(): SPLIT_OF_WORD.get(name.strip().lower(), "") for name, _, at in pairs}
    if "train" not in found.values() or "" in (*found, *found.values()) or len(found) < len(pairs):
        raise ParameterError(f"{splits!r} needs a train, and a place for each split. {USE_SPLITS}")
    return found


def read_source(data: Data | str | Path, staging: Path, how: Options) -> Source:
    name = "" if isinstance(data, Data) else os.path.expanduser(data)
    if os.path.isdir(name):
        return _read_directory(Tree(Path(name), leave_out=staging), how)
    if TABLE_FILE.search(name) or how.labels or how.id_column or how.label_column:
        raise ParameterError("For a table, set data to the folder of images, and labels to it.")
    if isinstance(data, Data):
        return Source(lambda: _bundled_items(data), {}, list(data.class_names))
    if name.lower().endswith(".npz"):
        return read_npz(Path(name), how)
    if not (os.path.isfile(name) or re.search(r"://|[*?\[]", name)):
        return _read_tfds(name, how.splits)
    try:
        walked = tf.io.gfile.walk(name) if tf.io.gfile.isdir(name) else []
        files = [os.path.join(top, file) for top, _, files in walked for file in files]
        files = list(filter(RECORD_FILE.search, files)) or tf.io.gfile.glob(name)
    except tf.errors.OpError as error:
        raise DataError(f"Cannot list {name}. Are you signed in? The cause: {error}") from error
    if not files:
        raise DataError(f"No file matches {name!r}. Check the path.")
    return read_records(files, how)


def _read_directory(tree: Tree, how: Options) -> Source:
    depth = len(tree.unwrapped()) + 2  # At the top, or in a folder there, as in train/_classes.csv.
    found = [file for file in tree.files if TABLE_FILE.search(file[-1]) and len(file) <= depth]
    samples = [tree.files[file] for file in found if SAMPLE_FILE.match(file[-1])]
    if len(samples) > 1:
        raise DataError(f"There are several sample submissions: {listing(samples)}. Keep one.")
    sample = next(iter(samples), None)
    records = [str(path) for file, path in tree.files.items() if RECORD_FILE.search(file[-1])]
    if tree.images and how.labels != "none" and (tables := _tables(tree, found, how.labels)):
        source = read_labelled(tree, tables, sample, how)
    elif how.id_column or how.label_column:
        raise DataError(f"No table in {tree.root} labels its images. Name one with labels.")
    elif records and not tree.subfolders[()]:
        source = read_records(records, how)
    else:
        source = read_folders(tree, how.splits, may_nest=bool(how.group_column))
    return source._replace(sample_submission=sample)


def _tables(tree: Tree, files: list[Parts], labels: str | Path | None) -> dict[Path, str]:
    """The split of each table, by its name or its folder's, with the training table first."""
    inputs = (file for file in files if not OUTPUT_FILE.search(file[-1]))
    splits = {tree.files[f]: split_of(f[-1]) or split_of("".join(f[-2:-1])) for f in inputs}
    wanted = "train" if "train" in splits.values() else None
    training = [path for path, split in splits.items() if split == wanted]
    if labels:
        training = list(filter(Path.is_file, [Path(labels).expanduser(), tree.root / labels]))[:1]
        if not training:
            raise DataError(f"labels names {labels}, which is not a file, here or in data.")
    if len(training) > 1:
        raise DataError(f'Set labels to one of {listing(training)}, or to "none" for no table.')
    if not training:
        return {}
    others = {path: split for path, split in splits.items() if not path.samefile(training[0])}
    held_out = {path: split for path, split in others.items() if split in ("validation", "test")}
    return {training[0]: "train", **held_out}


def _bundled_items(data: Data) -> Iterator[Item]:
    for split, x, y in (("train", data.x_train, data.y_train), ("test", data.x_test, data.y_test)):
        for row in range(len(y)):
            yield Item(f"{split}/{row}", split, int(y[row]), x[row], data.label, {})


def _read_tfds(name: str, splits: dict[str, str]) -> Source:
    datasets, info = load_tfds(name)
    image, label = (info.features[key] for key in info.supervised_keys[:2])
    if type(image).__name__ != "Image" or not hasattr(label, "names"):
        raise DataError(f"TFDS's {name} is not images with class labels. Choose another.")
    for place in splits.keys() - datasets.keys():
        raise absent(place, datasets, "splits")
    chosen = splits or {theirs: ours for theirs in datasets if (ours := split_of(theirs))}

    def items() -> Iterator[Item]:
        for theirs, ours in chosen.items():
            for row, (x, y) in enumerate(datasets[theirs].as_numpy_iterator()):
                yield Item(f"{theirs}/{row}", ours, int(y) if y >= 0 else None, x, theirs, {})

    unread = {str(theirs): "it is in no split" for theirs in datasets if theirs not in chosen}
    return Source(items, unread, label.names)
