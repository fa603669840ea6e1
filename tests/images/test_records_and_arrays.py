"""TFRecords and .npz files."""

import numpy as np
import pytest
import tensorflow as tf
from image_checks import X, Y, examples, expected, load, sizes  # noqa: F401
from image_folders import write_records

from nbhelpers import DataError

# ruff: noqa: F811 (The fixture `load` is imported.)
TWO = [0, 1] * 5


@pytest.mark.parametrize("feature", ["class", "target", "kind"])
def test_competition_records(tmp_path, load, feature):
    root, ids = tmp_path / "d", [f"id{999 - row}" for row in range(10)]
    write_records(root / "train" / "00-28x28.tfrec", X[:90], **{feature: Y})
    write_records(root / "val" / "00-28x28.tfrec", X[90:110], "GZIP", **{feature: Y[90:]})
    write_records(root / "test" / "00-28x28.tfrec", X[110:], key=ids)
    told = {"id_feature": "key"}
    if feature == "kind":
        with pytest.raises(DataError, match="Set label_feature to one of: image, kind"):
            load(root)
        told["label_feature"] = feature
    for data in (root, root / "*" / "*.tfrec"):
        images = load(data, **told)
        assert examples(images, "validation") == expected(slice(90, 110))
        assert images.splits["test"].names == tuple(ids)


@pytest.mark.parametrize(
    ("names", "splits", "counts"),
    [
        ("train-0.tfrec eval-0.tfrec", None, {"train": 10, "validation": 10}),
        ("train-00000-of-00001 test-00000-of-00001", None, {"train": 10, "test": 10}),
        ("test-0.tfrec", "train=.", {"train": 8, "validation": 2}),
        ("train-0.tfrec extra-0.tfrec", "train=*.tfrec", {"train": 16, "validation": 4}),
        ("train/val-0.tfrec test/0.tfrec", "train=., test=test", {"train": 10, "test": 10}),
        ("train/0.tfrec train_masks/0.tfrec", "train=train", {"train": 8, "validation": 2}),
        ("7x7/train/0.tfrec 9x9/train/0.tfrec", "train=9x9", {"train": 8, "validation": 2}),
        ("a-0.tfrec a-1.tfrec b/0.tfrec c.tfrec", "train=a-*, test=b", {"train": 20, "test": 10}),
    ],
)
def test_the_splits_of_records(tmp_path, load, names, splits, counts):
    for name in names.split():
        write_records(tmp_path / "d" / name, X[:10], label=TWO)
    if splits:
        with pytest.raises(DataError, match="with splits"):
            load(tmp_path / "d")
    assert sizes(load(tmp_path / "d", splits=splits)) == counts


def test_no_record_file_is_in_two_splits(tmp_path, load):
    file = write_records(tmp_path / "a.tfrec", X[:10], label=TWO)
    with pytest.raises(DataError, match="to itself"):
        load(file, splits="train=*.tfrec, test=a*")


def test_a_bucket_is_searched_at_every_depth(load):
    """ram:// is TensorFlow's in-memory file system, which has a bucket's interface."""
    for folder in ("train/part-a", "val"):
        write_records(f"ram://bucket/{folder}/0.tfrec", X[:10], label=TWO)
    with tf.io.gfile.GFile("ram://bucket/README.txt", "w") as stray:
        stray.write("Not a record.")
    assert sizes(load("ram://bucket")) == {"train": 10, "validation": 10}


def test_labels_as_numbers_and_as_text_are_the_same_classes(tmp_path, load):
    write_records(tmp_path / "d" / "train-0.tfrec", X[:10], label=TWO)
    write_records(tmp_path / "d" / "train-1.tfrec", X[10:20], label=["0", "1.0"] * 5)
    assert load(tmp_path / "d").class_names == ["0", "1"]


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_lost_records_are_named(tmp_path, load, compression):
    file = write_records(tmp_path / "0.tfrec", X[:10], compression, label=TWO)
    content = file.read_bytes()
    for damaged in (content[:-20] if compression else content + content[:5], b"", b"not records"):
        file.write_bytes(damaged)
        with pytest.raises(DataError, match=r"0\.tfrec is damaged"):
            load(file)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": np.where(X == 255, 1.0000001, X / 255)[..., 0], "labels": np.eye(10)[Y]},
        {"X": np.asfortranarray(X.repeat(3, -1).astype("int64")), "Y": Y[:, None].astype(float)},
        {
            "train_images": X[:99],
            "train_labels": Y[:99].astype(str),
            "x_val": X[99:],
            "y_val": Y[99:],
        },
    ],
)
def test_npz_layouts(tmp_path, load, arrays):
    np.savez_compressed(tmp_path / "d.npz", **arrays)
    assert sorted(examples(load(tmp_path / "d.npz"))) == sorted(expected())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "holds a, b"),
        ({"x": X, "images": X, "y": Y}, "holds x, images, y"),
        ({"x": X, "y": Y[:5]}, "need one label"),
        ({"x": X, "y": np.eye(10)[Y] * (np.arange(120) != 7)[:, None]}, "one-hot row each"),
        ({"x": X - 100.0, "y": Y}, "Store all pixels"),
        ({"x": X * np.nan, "y": Y}, "Store all pixels"),
        ({"x": X / 200, "y": Y}, "Store all pixels"),
        ({"x_train": X / 255, "y_train": Y, "x_test": X / 1}, "Store all pixels"),
        ({"x": X.reshape(120, -1), "y": Y}, r"not \(n, height, width"),
        ({"x": X, "y": Y / 3}, "not a class"),
        ({"x": X, "y": Y.astype(object)}, "Save plain arrays"),
    ],
)
def test_bad_npz_files_are_explained(tmp_path, load, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "d.npz")


def test_no_array_replaces_another(tmp_path, load):
    arrays = {"x_train": X[:100], "y_train": Y[:100], "x_dev": X[100:110], "y_dev": Y[100:110]}
    np.savez(file := tmp_path / "d.npz", **arrays, x_more=X[110:], y_more=Y[110:])
    with pytest.raises(DataError, match="with splits"):
        load(file)
    images = load(file, splits="train=x_train, test=x_more")
    assert (sizes(images), list(images.skipped)) == ({"train": 100, "test": 10}, ["x_dev"])


def test_a_dark_array_shares_the_others_scale(tmp_path, load):
    dark = X.clip(max=1)
    np.savez(file := tmp_path / "d.npz", x_train=X, y_train=Y, x_test=dark, y_test=Y)
    assert examples(load(file), "test")[0][0] == dark[0].tobytes()
