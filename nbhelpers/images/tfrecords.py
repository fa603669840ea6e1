"""Images in TFRecord files."""

import fnmatch
import functools
import itertools
import operator
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from nbhelpers._errors import DataError
from nbhelpers.images.files import side_lengths
from nbhelpers.images.items import Item, Options, Source, absent, listing, plain_label
from nbhelpers.images.tree import RECORD_FILE, is_clutter
from nbhelpers.images.vocabulary import USE_SPLITS, refuse_rivals, split_of, splits_in

FRAME_BYTES = 16  # Around each record: its length, and two checksums.
ID_FEATURES = ("id", "image_id", "image_name")


def bucket_files(data: str) -> list[str]:
    """The records at any depth under a bucket's folder, or the files that match a pattern."""
    try:
        if not tf.io.gfile.isdir(data):
            return list(tf.io.gfile.glob(data))
        walked = tf.io.gfile.walk(data)
        found = [f"{top.rstrip('/')}/{name}" for top, _, names in walked for name in names]
    except tf.errors.OpError as error:
        raise DataError(
            f"Cannot list {data}. In Colab, sign in first: from google.colab import auth; "
            f"auth.authenticate_user(). The cause: {error}"
        ) from error
    found = [file for file in found if not is_clutter(os.path.basename(file))]
    return [file for file in found if RECORD_FILE.search(os.path.basename(file))] or found


def read_records(data: str, files: list[str], options: Options) -> Source:
    if not files:
        raise DataError(f"No file matches {data!r}. Check the path.")
    common = os.path.dirname(os.path.commonprefix(files))  # noqa: RUF071 (commonpath breaks gs://)
    paths = {file.removeprefix(common).lstrip("/\\"): file for file in sorted(files)}
    names = [name for name, file in paths.items() if next(_records(file), None) is not None]
    skipped = dict.fromkeys(sorted(paths.keys() - names), "it is empty")
    if options.splits:
        split_of_file = _named_splits({name: paths[name] for name in names}, options.splits)
        skipped |= {name: "splits leaves it out" for name in names if name not in split_of_file}
    else:
        split_of_file = _found_splits(names, os.path.basename(common))
        refuse_rivals(os.path.basename(os.path.dirname(name)) for name in names)
        _refuse_copies([paths[n] for n in names if split_of_file[n] == "train"], options)

    def items() -> Iterator[Item]:
        for name, split in split_of_file.items():
            for row, stored in enumerate(_records(paths[name])):
                yield _item(stored, name, row, split, options)

    return Source(items, skipped=skipped)


def _named_splits(paths: dict[str, str], splits: dict[str, str]) -> dict[str, str]:
    """A place is a file, a folder or a pattern, and matches the end of a path."""
    found: dict[str, str] = {}
    for place, split in sorted(splits.items(), key=lambda pair: pair[0] != "."):
        ending = "*" if place == "." else place.strip("/").removeprefix("./")
        matches = [
            name
            for name, path in paths.items()
            if any(fnmatch.fnmatchcase(f"/{name}", f"*/{ending}{rest}") for rest in ("", "/*"))
            or any(f"/{each}".endswith(f"/{ending}") for each in (path, os.path.dirname(path)))
            or ("/" in ending and fnmatch.fnmatchcase(f"/{path}", f"*/{ending}"))
        ]
        if not matches:
            raise absent("No record file matches", place, paths, "splits")
        if "." not in splits and (twice := [n for n in matches if found.get(n, split) != split]):
            raise DataError(f"splits puts {listing(twice)} in two splits. Narrow the patterns.")
        found |= dict.fromkeys(matches, split)
    return {name: found[name] for name in paths if name in found}


def _found_splits(names: list[str], top_folder: str) -> dict[str, str]:
    """A folder outranks a file's name, in which "test" may be part of the data set's own."""
    mentions = {name: Counter(splits_in(os.path.basename(name))) for name in names}
    everywhere = functools.reduce(operator.and_, mentions.values()) if names else Counter()
    found: dict[str, str | None] = {}
    for name in names:
        *folders, file = name.split("/")
        by_folder = next(filter(None, map(split_of, reversed(folders))), None)
        by_file = list(mentions[name] - everywhere or mentions[name])
        leading = splits_in(re.split(r"[\W_]", file)[0])
        if (by_folder and leading and leading != [by_folder]) or (not by_folder and by_file[1:]):
            raise DataError(f"{name} names two splits. {USE_SPLITS}")
        found[name] = by_folder or next(iter(by_file), None)

    kinds = set(found.values())
    if len(kinds) == 1 and split_of(top_folder) == "train":
        return dict.fromkeys(names, "train")
    if {None, "train"} <= kinds:
        unnamed = listing(name for name, split in found.items() if split is None)
        raise DataError(f"{unnamed} name no split, though other files do. {USE_SPLITS}")
    if kinds and not kinds & {None, "train"}:
        raise DataError(f"None of {listing(names)} is named as training data. {USE_SPLITS}")
    return {name: split or "train" for name, split in found.items()}


def _refuse_copies(training: list[str], options: Options) -> None:
    """Competitions offer the same records at several image sizes, in a folder each."""
    first_files = {os.path.dirname(file): file for file in reversed(training)}
    alike: dict[Any, dict[str, Item]] = {}
    for folder, file in sorted(first_files.items()):
        records = itertools.islice(_records(file), 50)
        items = [_item(stored, file, 0, "train", options) for stored in records]
        alike.setdefault(re.sub(r"\d+x\d+", "", folder), {})[folder] = items[0]
        if len(set(labels := tuple((item.label, item.id) for item in items))) > 1:
            alike.setdefault(labels, {})[folder] = items[0]
    for firsts in (firsts for firsts in alike.values() if len(firsts) > 1):
        sizes = set(map(side_lengths, firsts.values()))
        if len(sizes) > 1 or len({item.content for item in firsts.values()}) == 1:
            raise DataError(f"{listing(firsts, 12)} may hold the same records. Set data to one.")


def _records(file: str) -> Iterator[Any]:
    try:
        with tf.io.gfile.GFile(file, "rb") as opened:
            zipped, expected = opened.read(3) == b"\x1f\x8b\x08", opened.size()
            if zipped:  # gzip ends with the unpacked length, modulo 2**32.
                opened.seek(max(expected - 4, 0))
                expected = int.from_bytes(opened.read(4), "little")
        read = 0
        for record in tf.data.TFRecordDataset(file, "GZIP" if zipped else "").as_numpy_iterator():
            read += len(record) + FRAME_BYTES
            yield tf.train.Example.FromString(record).features.feature
    except (tf.errors.OpError, DecodeError) as error:
        raise DataError(
            f"{file} is damaged, or is not a TFRecord file of tf.train.Example messages. data "
            "takes a TFDS name, a folder of images (unpack archives), TFRecords or an .npz."
        ) from error
    if (read - expected) % 2**32:  # TensorFlow takes a cut inside a record's header for the end.
        raise DataError(f"{file} is damaged: it ends in the middle of a record. Copy it again.")


def _item(stored: Any, file: str, row: int, split: str, options: Options) -> Item:
    image = _feature(stored, options.image_feature, "image_feature", file)
    if not isinstance(image, bytes):
        raise DataError(f"{options.image_feature!r} in {file} must be an encoded image's bytes.")
    label = image_id = None
    if split != "test" or options.label_feature in stored:
        label = plain_label(_feature(stored, options.label_feature, "label_feature", file))
    id_feature = options.id_feature or next((name for name in ID_FEATURES if name in stored), None)
    if id_feature and (split == "test" or id_feature in stored):
        image_id = str(plain_label(_feature(stored, id_feature, "id_feature", file)))
    name = image_id if image_id and options.id_feature else f"{file}#{row}"
    return Item(name, split, label, image, file, image_id)


def _feature(stored: Any, key: str, parameter: str, file: str) -> Any:
    if key not in stored:
        raise absent(f"{file} has no feature", key, sorted(stored), parameter)
    values = getattr(stored[key], stored[key].WhichOneof("kind") or "bytes_list").value
    if len(values) != 1:
        raise DataError(f"{key!r} in {file} has {len(values)} values; {parameter} needs just one.")
    return values[0]
