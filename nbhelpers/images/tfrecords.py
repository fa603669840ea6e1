"""Images in TFRecord files."""

import os
from collections.abc import Iterator
from pathlib import PurePath

import tensorflow as tf
from google.protobuf.message import DecodeError

from nbhelpers.errors import DataError
from nbhelpers.images.items import (
    USE_SPLITS,
    Item,
    Options,
    Source,
    absent,
    listing,
    plain_label,
    split_of,
)

FRAME_BYTES = 16  # Around each record: its length, and two checksums.


def read_records(files: list[str], how: Options) -> Source:
    common = os.path.dirname(os.path.commonprefix(files))  # noqa: RUF071 (commonpath breaks gs://)
    paths = {file.removeprefix(common).lstrip("/\\"): file for file in sorted(files)}
    splits = {} if how.splits else _usual_splits(list(paths))
    for place, split in sorted(how.splits.items(), key=lambda pair: pair[0] != "."):
        found = [name for name in paths if place == "." or _is_at(place, name, paths[name])]
        if not found or ("." not in how.splits and splits.keys() & found):
            raise DataError(f"In splits, {place!r} must have some of {listing(paths)} to itself.")
        splits |= dict.fromkeys(found, split)

    def items() -> Iterator[Item]:
        for name in (name for name in paths if name in splits):
            for row, record in enumerate(_records(paths[name])):
                yield _item(record, name, row, splits[name], how)

    return Source(items, {name: "it is in no split" for name in paths if name not in splits})


def _is_at(place: str, name: str, path: str) -> bool:
    """A place is a file, a folder or a pattern, and matches the end of a path."""
    ways = (PurePath(path), PurePath(path).parent, *PurePath(name).parents)
    return any(way.match(place) for way in ways)


def _usual_splits(names: list[str]) -> dict[str, str]:
    """Every file or its folder names one split, or none does. The training files share a folder."""
    said = {name: set(map(split_of, name.split("/"))) - {None} for name in names}
    splits = {name: next(filter(None, said[name]), "train") for name in names}
    training_folders = {os.path.dirname(name) for name in names if splits[name] == "train"}
    if set(map(len, said.values())) not in ({0}, {1}) or len(training_folders) != 1:
        raise DataError(f"{listing(names, 12)} do not plainly give the splits. {USE_SPLITS}")
    return splits


def _records(file: str) -> Iterator[tf.train.Example]:
    damaged = DataError(f"{file} is damaged, or is not TFRecords. If it is an archive, unpack it.")
    try:
        with tf.io.gfile.GFile(file, "rb") as opened:
            zipped, unread = opened.read(3) == b"\x1f\x8b\x08", opened.size()
            if zipped:  # gzip ends with the unpacked length, modulo 2**32.
                opened.seek(max(unread - 4, 0))
                unread = int.from_bytes(opened.read(4), "little")
        for record in tf.data.TFRecordDataset(file, "GZIP" if zipped else "").as_numpy_iterator():
            unread -= len(record) + FRAME_BYTES
            yield tf.train.Example.FromString(record)
    except (tf.errors.OpError, DecodeError) as error:
        raise damaged from error
    if unread % 2**32 or not tf.io.gfile.stat(file).length:  # TensorFlow takes a cut for the end.
        raise damaged


def _item(record: tf.train.Example, file: str, row: int, split: str, how: Options) -> Item:
    stored = record.features.feature

    def value(key: str, argument: str) -> bytes | float:
        if key not in stored:
            raise absent(key, sorted(stored), argument)
        values = getattr(stored[key], stored[key].WhichOneof("kind") or "bytes_list").value
        if len(values) != 1:
            raise DataError(f"{key!r} in {file} has {len(values)} values. {argument} needs one.")
        return values[0]

    if not isinstance(image := value(how.image_feature, "image_feature"), bytes):
        raise DataError(f"{how.image_feature!r} in {file} must be an encoded image's bytes.")
    usual = [key for key in ("class", "target") if key in stored and "label" not in stored]
    label_key = usual[0] if how.label_feature == "label" and len(usual) == 1 else how.label_feature
    id_key = how.id_feature or next(
        (k for k in ("id", "image_id", "image_name") if k in stored), ""
    )
    label = image_id = None
    if split != "test" or label_key in stored:
        label = plain_label(value(label_key, "label_feature"))
    if id_key and (split == "test" or id_key in stored):
        image_id = str(plain_label(value(id_key, "id_feature")))
    group_keys = filter(how.may_group, stored)
    groups = {key.lower(): repr(value(key, "group_column")) for key in group_keys}
    name = image_id if image_id and how.id_feature else f"{file}#{row}"
    return Item(name, split, label, image, file, groups, image_id)
