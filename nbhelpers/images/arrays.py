"""Images in an .npz file."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nbhelpers._errors import DataError, suggestion
from nbhelpers.images.items import Item, Source, listing, plain_label
from nbhelpers.images.vocabulary import split_of

ROLE_OF_WORD = {"x": "x", "images": "x", "y": "y", "labels": "y"}
ROUNDING = 0.01  # How far arithmetic may have pushed a pixel out of its range.
SPLITS_EXAMPLE = 'splits="train=x_a, test=x_b"'


def read_npz(path: Path, splits: dict[str, str]) -> Source:
    with _opened(path) as (archive, arrays):
        labels_of = _pairs(arrays.files)
        split_of_key = _named_splits(labels_of, splits) if splits else _found_splits(labels_of)
        if not any(split == "train" and labels_of[key] for key, split in split_of_key.items()):
            raise DataError(
                f"{path} holds {', '.join(arrays.files)}. Name the arrays x and y, or x_train, "
                "y_train, x_test and y_test."
            )
        used = {*split_of_key, *(labels_of[key] for key in split_of_key)}
        skipped = {key: "it belongs to no split" for key in arrays.files if key not in used}
        tops = _ranges(archive, list(split_of_key))

    def items() -> Iterator[Item]:
        with _opened(path) as (archive, arrays):
            for key, split in split_of_key.items():
                count, top = tops[key]
                labels = _labels(arrays, labels_of[key], key, count)
                for row, image in enumerate(_rows(archive, key)):
                    pixels = np.rint(image * (255.0 / top)).clip(0, 255).astype(np.uint8)
                    label = None if labels is None else plain_label(labels.item(row))
                    yield Item(f"{key}[{row}]", split, label, pixels, key)

    scales = ", ".join(f"0 to {top} in {key}" for key, (_, top) in tops.items())
    return Source(items, skipped=skipped, notes=[f"Pixels were read as running from {scales}."])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, Any]]:
    try:
        with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
            yield archive, arrays
    except DataError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DataError(
            f"Cannot read {path} ({error}). Save plain arrays with np.savez."
        ) from error


def _pairs(keys: list[str]) -> dict[str, str | None]:
    """Each array of images, with the labels whose name is otherwise the same."""
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for key in keys:
        parts = key.lower().replace("-", "_").split("_")
        roles = {ROLE_OF_WORD[part] for part in parts if part in ROLE_OF_WORD}
        if len(roles) == 1:
            rest = tuple(sorted(part for part in parts if part not in ROLE_OF_WORD))
            first = groups.setdefault(rest, {}).setdefault(roles.pop(), key)
            if first != key:
                raise DataError(f"{first} and {key} have the same meaning. Rename or drop one.")
    pairs = {group["x"]: group.get("y") for group in groups.values() if "x" in group}
    spare = [group["y"] for group in groups.values() if "x" not in group]
    for key in [key for key, labels in pairs.items() if labels is None]:  # x_val with y_valid.
        same_split = [labels for labels in spare if split_of(labels) == split_of(key)]
        if len(same_split) > 1:
            raise DataError(f"Each of {listing(same_split)} could label {key}. Keep one.")
        pairs[key] = next(iter(same_split), None)
    return pairs


def _named_splits(labels_of: dict[str, Any], splits: dict[str, str]) -> dict[str, str]:
    for key in splits.keys() - labels_of.keys():
        raise DataError(
            f"splits names {key!r}, which is not an array of images.{suggestion(key, labels_of)} "
            f"There are {listing(labels_of)}."
        )
    return {key: splits[key] for key in labels_of if key in splits}


def _found_splits(labels_of: dict[str, Any]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in labels_of:
        split = split_of(key) or "train"
        if rivals := [other for other in found if found[other] == split]:
            raise DataError(
                f"{rivals[0]} and {key} could each be the {split} images. Say which is which with "
                f"{SPLITS_EXAMPLE}."
            )
        found[key] = split
    return found


def _ranges(archive: zipfile.ZipFile, keys: list[str]) -> dict[str, tuple[int, int]]:
    """Each array's number of images, and the value of white: one for all arrays of a kind."""
    counts, highs, is_float = {}, {}, {}
    for key in keys:
        count, low, high, is_float[key] = 0, 0.0, 0.0, False
        for image in _rows(archive, key):
            count, is_float[key] = count + 1, image.dtype.kind == "f"
            low, high = np.minimum(low, image.min()), np.maximum(high, image.max())
        neither_range = is_float[key] and 1 + ROUNDING < high < 8
        if neither_range or not -ROUNDING <= low <= high <= 255 + ROUNDING:
            raise DataError(
                f"{key} runs from {low:g} to {high:g}. Store pixels as 0-255 or as 0-1."
            )
        counts[key], highs[key] = count, high

    ranges = {}
    for key in keys:
        brightest = max(
            (other for other in keys if is_float[other] == is_float[key]), key=highs.__getitem__
        )
        top = 1 if highs[brightest] <= 1 + ROUNDING else 255
        if is_float[key] and 0 < highs[key] <= 1 + ROUNDING < top:
            raise DataError(
                f"{key} runs up to {highs[key]:g}, and {brightest} up to {highs[brightest]:g}. "
                "Store pixels as 0-255 or as 0-1 in all of them."
            )
        ranges[key] = counts[key], top
    return ranges


def _labels(arrays: Any, name: str | None, images: str, count: int) -> np.ndarray | None:
    if name is None:
        return None
    labels = np.asarray(arrays[name])
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif":
        one_hot = (np.count_nonzero(labels, axis=1) == 1) & (labels.max(axis=1) > 0)
        if not one_hot.all():
            raise DataError(
                f"Row {one_hot.argmin()} of {name} is not one-hot. Each image needs exactly one "
                "class, so drop the unlabelled ones."
            )
        labels = labels.argmax(axis=1)
    if labels.size != count:
        raise DataError(
            f"{images} has {count} images, so it needs one label each, not {labels.shape}."
        )
    return labels


def _rows(archive: zipfile.ZipFile, key: str) -> Iterator[np.ndarray]:
    """An array's rows, without holding the array in memory."""
    with archive.open(f"{key}.npy") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read(file)
        if len(shape) < 3 or shape[3:] not in ((), (1,), (3,), (4,)) or dtype.kind not in "buif":
            raise DataError(
                f"{key} is {dtype}{list(shape)}. Images must be numbers shaped (n, height, width), "
                "or (n, height, width, channels) with 1, 3 or 4 channels."
            )
        if column_major:  # Its rows are scattered through the file.
            yield from np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return
        row_bytes = int(np.prod(shape[1:])) * dtype.itemsize
        for _ in range(shape[0]):
            yield np.frombuffer(file.read(row_bytes), dtype).reshape(shape[1:])
