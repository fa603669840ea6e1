"""Images in an .npz file."""

import contextlib
import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nbhelpers._errors import DataError
from nbhelpers.images.items import Item, Source, absent, listing, plain_label
from nbhelpers.images.vocabulary import USE_SPLITS, split_of

ROLE_OF_WORD = {"x": "x", "images": "x", "y": "y", "labels": "y"}
ROUNDING = 0.01  # How far arithmetic may have pushed a pixel out of its range.


def read_npz(path: Path, splits: dict[str, str]) -> Source:
    with _opened(path) as arrays:
        labels_of = _pairs(arrays.files)
        for key in splits.keys() - labels_of.keys():
            raise absent(f"{path.name} has no images called", key, labels_of, "splits")
        split_of_key = splits or {key: split_of(key) or "train" for key in labels_of}
        keys = [key for key in labels_of if key in split_of_key]
        for first, second in itertools.combinations(keys, 2):
            if not splits and (split := split_of_key[first]) == split_of_key[second]:
                raise DataError(f"{first} and {second} could each be the {split} set. {USE_SPLITS}")
        if not any(split_of_key[key] == "train" and labels_of[key] for key in keys):
            raise DataError(
                f"{path} holds {', '.join(arrays.files)}. Name the arrays x and y, or x_train, "
                "y_train, x_test and y_test."
            )
        used = {*keys, *map(labels_of.get, keys)}
        skipped = {key: "it belongs to no split" for key in arrays.files if key not in used}
        extremes = {key: np.array([(x.min(), x.max()) for x in _rows(arrays, key)]) for key in keys}
        white = {key: _white(key, extremes) for key in keys}
        labels = {key: _labels(arrays, labels_of[key], len(extremes[key])) for key in keys}

    def items() -> Iterator[Item]:
        with _opened(path) as arrays:
            for key in keys:
                for row, image in enumerate(_rows(arrays, key)):
                    pixels = np.rint(image * (255.0 / white[key])).clip(0, 255).astype(np.uint8)
                    yield Item(f"{key}[{row}]", split_of_key[key], labels[key][row], pixels, key)

    scales = ", ".join(f"0 to {top} in {key}" for key, top in white.items())
    return Source(items, skipped=skipped, notes=[f"Pixels were read as running from {scales}."])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            yield arrays
    except DataError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DataError(f"Cannot read {path} ({error}). Save plain arrays with NumPy.") from error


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


def _white(key: str, extremes: dict[str, np.ndarray]) -> int:
    """The value of white, from each image's extremes. All arrays of a kind share it."""
    low, high = extremes[key].min(initial=0), extremes[key].max(initial=0)
    is_float = extremes[key].dtype.kind == "f"
    same_kind = (each for each in extremes.values() if (each.dtype.kind == "f") == is_float)
    white = 1 if all(each.max(initial=0) <= 1 + ROUNDING for each in same_kind) else 255
    too_dark = is_float and white == 255 and 0 < high < 8
    if too_dark or not -ROUNDING <= low <= high <= 255 + ROUNDING:
        raise DataError(
            f"{key} runs from {low:g} to {high:g}. Store pixels as 0-255, or as 0-1 in all of them."
        )
    return white


def _labels(arrays: Any, name: str | None, count: int) -> list[Any]:
    if name is None:
        return [None] * count
    labels = np.asarray(arrays[name])
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif":
        one_hot = (np.count_nonzero(labels, axis=1) == 1) & (labels.max(axis=1) > 0)
        if not one_hot.all():
            raise DataError(f"Row {one_hot.argmin()} of {name} is not one-hot. Give it one class.")
        labels = labels.argmax(axis=1)
    if labels.size != count:
        raise DataError(f"{name} is shaped {labels.shape}, but {count} images need one label each.")
    return list(map(plain_label, labels.ravel().tolist()))


def _rows(arrays: Any, key: str) -> Iterator[np.ndarray]:
    """An array's rows, without holding the array in memory."""
    with arrays.zip.open(f"{key}.npy") as file:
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
