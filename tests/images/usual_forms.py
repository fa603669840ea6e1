"""The forms of data that need no parameter, and all that a checkpoint relies on in each."""

import hashlib
import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tensorflow as tf
from image_checks import FASHION, X, Y
from image_folders import NAMES, write_clean, write_competition, write_files, write_records

import nbhelpers
from scripts.cells import run_cells


def split_folders(root):
    write_clean(root / "Train", X[:100], Y[:100])
    write_clean(root / "test", X[100:], Y[100:])
    return root


def numbered_folders(root):
    return write_files(root, [f"{row % 12}/{row}.png" for row in range(120)], X)


def numbered_table(root):
    write_files(root / "images", [f"{row}.png" for row in range(120)], X)
    lines = [f"{row}.png,{row % 12}.0" for row in reversed(range(120))]
    (root / "labels.csv").write_text("\n".join(["file,class", *lines]))
    return root


def one_hot_table(root):
    ids = [f"Train_{row}" for row in range(40)] + ["Test_0", "Test_1"]
    write_files(root, [f"images/{each}.jpg" for each in ids], X)
    lines = [f"{each},{row % 2},{1 - row % 2}" for row, each in enumerate(ids[:40])]
    (root / "train.csv").write_text("\n".join(["image_id,rust,healthy", *lines]))
    (root / "test.csv").write_text("image_id\nTest_0\nTest_1")
    (root / "sample_submission.csv").write_text("image_id,rust,healthy\nTest_1,.5,.5\nTest_0,.5,.5")
    return root


def table_of_class_folders(root):
    names = [f"train_images/{NAMES[label]}/{row}.png" for row, label in enumerate(Y[:100])]
    write_files(root, [*names, "test_images/900.png"], X)
    lines = [f"{row}.png,{NAMES[label]},{row % 7}" for row, label in enumerate(Y[:100])]
    (root / "train.csv").write_text("\n".join(["image_id,label,age", *lines]), encoding="utf-8")
    (root / "sample_submission.csv").write_text("image_id,label\n900.png,")
    return root


def table_with_splits(root):
    write_files(root, [f"{row}.png" for row in range(120)], X)
    lines = [f"{Y[row] + 5}\t{row}\t{'val' if row % 6 == 0 else 'Train'}" for row in range(120)]
    (root / "all.tsv").write_text("\n".join(["y\tn\tsplit", *lines]))
    return root


def records(root):
    write_records(root / "train10-60.tfrec", X[:60], label=Y[:60])
    write_records(root / "train9-50.tfrec", X[60:110], "GZIP", label=Y[60:110])
    write_records(root / "test0-10.tfrec", X[110:], id=list("abcdefghij"))
    return root


def npz(root, **arrays):
    root.mkdir()
    np.savez(root / "d.npz", **arrays)
    return root / "d.npz"


FORMS = {
    "class folders": lambda root: write_clean(root, X, Y),
    "split folders": split_folders,
    "numbered folders": numbered_folders,
    "competition": lambda root: write_competition(root, X[:100], Y[:100], X[100:]),
    "numbered table": numbered_table,
    "one-hot table": one_hot_table,
    "table of class folders": table_of_class_folders,
    "table with splits": table_with_splits,
    "records": records,
    "npz": lambda root: npz(root, x=X, y=Y),
    "npz of floats": lambda root: npz(
        root, X_train=X[:99] / 255, y_train=np.eye(10)[Y[:99]], X_test=X[99:] / 255, y_test=Y[99:]
    ),
    "bundled": lambda root: replace(
        FASHION, x_train=FASHION.x_train[:160], y_train=FASHION.y_train[:160]
    ),
}


def lesson_14s_batches(shards, seed):
    """Its `batches_for`, without the augmentation."""
    count = sum(1 for _ in shards.examples())
    given = {"train_set": shards, "dataset": SimpleNamespace(train_examples=count), "seed": seed}
    given |= {"nbhelpers": mock.Mock(), "class_names": mock.MagicMock(), "math": math, "tf": tf}
    names = run_cells(14, "batches", **given)
    names["for_training"] = lambda _, records: names["scale"](*shards._parse(records))
    return names["batches_for"]


def what_resuming_needs(data, folder):
    """The fingerprint, and a digest of the class order, the splits and two passes of batches."""
    images = nbhelpers.load_images(data, folder, seed=3, need_validation=True)
    names = {name: split.names for name, split in images.splits.items()}
    digest = hashlib.sha256(repr((images.class_names, names)).encode())
    batches = lesson_14s_batches(images.splits["train"], 3)(2, images.train_examples // 8, 16)
    for pixels, labels in batches.take(images.train_examples // 8).as_numpy_iterator():
        digest.update(pixels.tobytes() + labels.tobytes())
    return images.fingerprint, digest.hexdigest()[:16]
