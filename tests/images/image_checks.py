"""What the tests of `load_images` share."""

import csv

import pytest
from image_folders import write_files

import nbhelpers

FASHION = nbhelpers.load_data("fashion_mnist")
X, Y = FASHION.x_train[:120], FASHION.y_train[:120]
PETS = ["cat", "dog"] * 6


@pytest.fixture
def load(tmp_path):
    return lambda data, **options: nbhelpers.load_images(data, tmp_path / "shards", **options)


def examples(images, *splits):
    return [
        (x[..., 0].tobytes(), images.class_names[y] if y >= 0 else None)
        for split in splits or images.splits
        for x, y in images.splits[split].examples().as_numpy_iterator()
    ]


def expected(rows=slice(None), names="0123456789"):
    return [(x.tobytes(), names[y]) for x, y in zip(X[rows], Y[rows], strict=True)]


def classes_of(images, *splits):
    """Each image's class by its name, without reading the shards."""
    return {
        name: images.class_names[label] if label >= 0 else None
        for split in map(images.splits.get, splits or images.splits)
        for name, label in zip(split.names, split.labels, strict=True)
    }


def sizes(images):
    return {name: split.count() for name, split in images.splits.items()}


def folders(root, *names):
    files = [f"{name}/{number}.png" for name in names for number in range(5)]
    return write_files(root / "d", files, X)


def competition(root, rows, header="label", sample=None):
    """Each of `rows` is a line of train.csv after its id. The test images are called a and b."""
    names = [f"train/p{row}.png" for row in range(len(rows))]
    root = write_files(root / "d", [*names, "test/a.png", "test/b.png"], X)
    lines = [f"p{row},{cells}" for row, cells in enumerate(rows)]
    (root / "train.csv").write_text("\n".join([f"id,{header}", *lines]), encoding="utf-8")
    if sample:
        (root / "sample_submission.csv").write_text(sample)
    return root


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))
