"""Images in class folders, and image files as people really save them."""

import io
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from image_checks import X, Y, classes_of, examples, expected, folders, load, rows_of, sizes  # noqa: F401
from image_folders import NAMES, write_clean, write_files, write_untidy
from PIL import Image

import nbhelpers
from nbhelpers import DataError, ParameterError
from nbhelpers.images.items import split_of

# ruff: noqa: F811 (The fixture `load` is imported.)


def test_an_untidy_folder_equals_a_clean_one(tmp_path, load):
    clean = examples(load(write_clean(tmp_path / "clean", X, Y)))
    untidy = load(write_untidy(tmp_path / "zip" / "my photos", X, Y).parent)
    assert examples(untidy) == clean
    assert sorted(clean) == sorted(expected(names=NAMES))
    assert untidy.skipped == {}


def test_a_cmyk_jpeg_is_not_inverted(tmp_path, load):
    root = folders(tmp_path, "train/cat", "train/dog")
    (root / "test").mkdir()
    Image.fromarray(X[0, ..., 0]).convert("CMYK").save(root / "test/a.JPEG", quality=100)
    [(pixels, _)] = load(root).splits["test"].examples().as_numpy_iterator()
    assert np.abs(pixels.astype(int) - X[0]).max() <= 2


def test_twelve_bits_in_sixteen(tmp_path, load, capsys):
    names = [f"{label}/{row}.png" for row, label in enumerate(Y)]
    images = load(write_files(tmp_path / "grey", names, X.astype("uint16") * 16))
    assert (sorted(examples(images)), images.grey_bits) == (sorted(expected()), 12)
    assert "read as 12-bit" in capsys.readouterr().out
    for name, pixels in zip(names, X.astype("uint16").repeat(3, -1) * 16, strict=True):
        tf.io.write_file(str(tmp_path / "colour" / name), tf.io.encode_png(pixels))
    with pytest.raises(DataError, match="nearly black"):
        load(tmp_path / "colour")


def test_unusable_files_are_named(tmp_path, load, capsys):
    root = folders(tmp_path, "cat", "dog")
    png = (root / "cat/0.png").read_bytes()
    bad = {"cat/cut.png": png[:100], "cat/empty.jpg": b"", "cat/a.txt": b"hi", "loose.png": png}
    bad |= {"cat/1_mask.png": png, "old.tfrec": b"?"}
    for name, content in (bad | {"dog/x_mask.png": png}).items():
        (root / name).write_bytes(content)
    images, printed = load(root), capsys.readouterr().out
    assert set(images.skipped) == set(bad)
    assert all(name in printed for name in bad)
    assert len(classes_of(images)) == 11


def test_a_huge_image_is_refused_from_its_header(tmp_path, load):
    root, huge = folders(tmp_path, "cat", "dog"), io.BytesIO()
    Image.new("1", (9000, 9000)).save(huge, "PNG")
    (root / "cat" / "huge.png").write_bytes(huge.getvalue()[:100])
    with pytest.raises(DataError, match=r"cat/huge\.png has more than 64,000,000 pixels"):
        load(root)


def test_linked_folders_are_read_and_a_loop_is_not(tmp_path, load):
    root = folders(tmp_path, "cat", "dog")
    before = load(root).fingerprint
    (root / "dog").symlink_to((root / "dog").rename(tmp_path / "elsewhere"))
    (root / "cat" / "loop").symlink_to(root)
    (tmp_path / "link").symlink_to(root)
    assert load(tmp_path / "link").fingerprint == before


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", ["TrainSet", "trainset", "seg_train", "train2017", "Training Data", "x_train"]),
        ("validation", ["val", "Valid", "eval-0.tfrec", "x_dev", "valset"]),
        ("test", ["TestSet", "test_images", "TESTING"]),
        (None, ["contest", "trainer", "oval", "device", "train_test_split"]),
    ],
)
def test_the_words_for_a_split(split, names):
    assert [split_of(name) for name in names] == [split] * len(names)


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("TrainSet/cat TrainSet/dog seg_test/seg_test/cat seg_test/seg_test/dog", None),
        ("cat/train dog/train cat/test dog/test", "train=*/train, test=*/test"),
        ("learn/cat learn/dog exam/cat exam/dog", "train=learn, test=exam"),
        ("cat/a dog/a cat/b dog/b", {"train": "./*/a", "test": ["*/b"]}),
        ("train/cat train/dog test/cat test/dog copy/train/cat", "train=train, test=test"),
        ("cat dog test/cat test/dog", "train=., test=test"),
    ],
)
def test_two_splits_of_two_classes(tmp_path, load, names, splits, capsys):
    root = folders(tmp_path, *names.split())
    if splits:
        with pytest.raises(DataError, match="splits"):
            load(root)
    images = load(root, splits=splits)
    truth = [
        (x.tobytes(), name) for x, name in zip(X, np.repeat(["cat", "dog"] * 2, 5), strict=False)
    ]
    assert sorted(examples(images, "train")) == sorted(truth[:10])
    assert examples(images, "test") == truth[10:]
    said = capsys.readouterr().out
    assert "train: 10 images from" in said and "2 classes: cat (5), dog (5)" in said


@pytest.mark.parametrize("inner", ["", "unknown/", "test/"])
def test_unlabelled_test_images_keep_their_order(tmp_path, load, inner):
    names = [f"test/{inner}{row}.png" for row in range(12)]
    images = load(write_files(folders(tmp_path, "train/cat", "train/dog"), names, X))
    assert list(classes_of(images, "test").items()) == [(name, None) for name in names]
    assert images.splits["validation"].labelled


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images masks", "images may not be a class.*splits"),
        ("train/cat train/dog train/cat_masks", "cat_masks may not be a class"),
        ("no yes pred", "pred may not be a class"),
        ("train_images test_images", "labels names a table"),
        ("cat dog test", '"train=." makes them the classes'),
        ("train/cat train/dog train_masks/cat", "not one folder of classes for each split"),
        ("cat dog copy/cat copy/dog", "hold folders too: cat, dog"),
        ("train/cat train/dog train/cat/masks", 'hold folders too: masks.*splits="train=train"'),
        ("train/cat train/dog test/cats", "Did you mean 'cat'"),
        ("train/cat train/dog test/Cat", "Did you mean 'cat'"),
        ("cat", "Give each class a subfolder"),
    ],
)
def test_an_unusual_folder_is_refused(tmp_path, load, names, message):
    with pytest.raises(DataError, match=message):
        load(folders(tmp_path, *names.split()))


@pytest.mark.parametrize(
    ("names", "splits"), [("mask no_mask", None), ("car train", None), ("invalid valid", "train=.")]
)
def test_a_class_may_sound_like_something_else(tmp_path, load, names, splits):
    assert load(folders(tmp_path, *names.split()), splits=splits).class_names == names.split()


def test_folders_called_1_and_1_point_0_are_one_class(tmp_path, load):
    assert load(folders(tmp_path, "0", "1", "1.0")).class_names == ["0", "1"]


@pytest.mark.parametrize(
    ("splits", "message"),
    [("train=dgo", "Did you mean 'dog'"), ("test=dog", "needs a train"), ("cat", "a place for")],
)
def test_bad_splits_are_explained(tmp_path, load, splits, message):
    with pytest.raises((DataError, ParameterError), match=message):
        load(folders(tmp_path, "cat", "dog"), splits=splits)


def test_a_path_that_does_not_exist_is_explained(tmp_path, load):
    with pytest.raises(ParameterError, match="not a file, a folder or a TFDS"):
        load(tmp_path / "absent")


def test_a_folder_is_listed_once(tmp_path, load, monkeypatch):
    root = folders(tmp_path, "train/cat", "train/dog", "test")
    listed, scandir = [], os.scandir
    monkeypatch.setattr("os.scandir", lambda path: listed.append(path) or scandir(path))
    assert sizes(load(root))["test"] == 5
    assert listed.count(root / "test") == 1


def test_a_class_that_looks_like_a_formula_stays_text(tmp_path, load):
    images = load(folders(tmp_path, "=1+1", "-1"))
    images.write_predictions(tmp_path / "out", "validation", np.eye(2))
    [_, first, second] = rows_of(tmp_path / "out")
    assert (first[1], second[1], second[0][:5]) == ("-1", "'=1+1", "'=1+1")


def test_a_backbone_takes_its_weights_from_a_file(tmp_path):
    source = keras.applications.MobileNet(include_top=False, weights=None, input_shape=(32, 32, 3))
    source.save_weights(file := str(tmp_path / "b.weights.h5"))
    backbone, preprocess = nbhelpers.build_backbone("MobileNet", file, (32, 32, 3))
    assert nbhelpers.largest_difference(backbone.get_weights(), source.get_weights()) == 0
    assert preprocess(np.array([0.0, 255.0])).tolist() == [-1, 1]
    with pytest.raises(ParameterError, match="Did you mean 'ResNet50'"):
        nbhelpers.build_backbone("Resnet50", file, (32, 32, 3))
