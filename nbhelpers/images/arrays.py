"""Images in an .npz file."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nbhelpers.errors import DataError
from nbhelpers.images.items import (
    GROUP_NAME,
    Item,
    Label,
    Options,
    Source,
    absent,
    plain_label,
    split_of,
)

IMAGES_WORD = re.compile(r"(?i)(?<![a-z])(x|images)(?![a-z])")
ROUNDING = 0.01  # How far arithmetic may have pushed a pixel out of its range.


def read_npz(path: Path, how: Options) -> Source:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            spelling = {key.lower(): key for key in stored}
            arrays = {key: stored[spelling[key]] for key in spelling}
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DataError(f"Cannot read {path} ({error}). Save plain arrays with NumPy.") from error
    usual = {key: split_of(key) or "train" for key in arrays if IMAGES_WORD.search(key)}
    splits = {key.lower(): split for key, split in how.splits.items()} or usual
    for key in splits.keys() - usual.keys():
        raise absent(key, usual, "splits")
    labels_of = {key: name for key in usual for name in _label_names(key) if name in arrays}
    groups = [key for key in arrays if how.may_group(key) or GROUP_NAME.search(key)]
    spare = sorted(arrays.keys() - {*usual, *labels_of.values(), *groups})
    if not how.splits and (spare or len(set(usual.values())) < len(usual)):
        raise DataError(
            f"{path.name} holds {', '.join(arrays)}. Name the arrays x and y, or x_train, y_train "
            'and so on, or choose among them with splits, as in "train=x_a, test=x_b".'
        )
    white = {key: _white(key, {each: arrays[each] for each in splits}) for key in splits}

    def items() -> Iterator[Item]:
        for key in (key for key in arrays if key in splits):
            count = len(arrays[key])
            labels = _labels(arrays[labels_of[key]], count) if key in labels_of else [None] * count
            for row, (image, label) in enumerate(zip(arrays[key], labels, strict=True)):
                pixels = np.rint(image * (255.0 / white[key])).clip(0, 255).astype(np.uint8)
                own = {
                    name: str(arrays[name][row]) for name in groups if len(arrays[name]) == count
                }
                yield Item(f"{spelling[key]}[{row}]", splits[key], label, pixels, key, own)

    return Source(items, dict.fromkeys(sorted(usual.keys() - splits), "it is in no split"))


def _label_names(key: str) -> list[str]:
    return [IMAGES_WORD.sub(word, key) for word in ("y", "labels")]


def _white(key: str, images: dict[str, np.ndarray]) -> int:
    """The value of white, which all floats share, and so do all whole numbers."""
    x = images[key]
    if x.ndim < 3 or x.shape[3:] not in ((), (1,), (3,), (4,)) or x.dtype.kind not in "buif":
        raise DataError(f"{key} is {x.dtype}{x.shape}, not (n, height, width[, 1, 3 or 4]) pixels.")
    low, high, is_float = x.min(initial=0), x.max(initial=0), x.dtype.kind == "f"
    alike = (each for each in images.values() if (each.dtype.kind == "f") == is_float)
    white = 1 if all(each.max(initial=0) <= 1 + ROUNDING for each in alike) else 255
    too_dark = is_float and white == 255 and 0 < high < 8
    if too_dark or not -ROUNDING <= low <= high <= 255 + ROUNDING:
        raise DataError(f"{key} runs from {low:g} to {high:g}. Store all pixels as 0-255 or 0-1.")
    return white


def _labels(labels: np.ndarray, count: int) -> list[Label]:
    if (
        labels.ndim == 2
        and labels.shape[1] > 1
        and labels.dtype.kind in "buif"
        and (np.sum(labels > 0, axis=1) == 1).all()
    ):
        labels = labels.argmax(axis=1)
    if labels.size != count:
        raise DataError(f"{count} images need one label or one-hot row each, not {labels.shape}.")
    return list(map(plain_label, labels.ravel().tolist()))
