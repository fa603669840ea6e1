"""Folders, records and arrays that are easy to misread: each is read rightly, or refused."""

import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from conftest import tiny_model
from hypothesis import given
from hypothesis import strategies as st
from image_folders import write_files, write_records
from test_own_images import X, Y, examples, expected, load  # noqa: F401
from test_resuming import owned_by_another_process

import nbhelpers
from nbhelpers import DataError, ParameterError
from nbhelpers.images import records
from nbhelpers.images.vocabulary import split_of

# ruff: noqa: F811 (The fixture `load` is imported.)
TWO = [0, 1] * 5


def folders(root, *names):
    files = [f"{name}/{number}.png" for name in names for number in range(5)]
    return write_files(root / "d", files, X)


def sizes(images):
    return {name: len(split.names) for name, split in images.splits.items()}


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", ["TrainSet", "trainset", "seg_train", "train2017", "Training Data", "x_train"]),
        ("validation", ["val", "Valid", "eval-0.tfrec", "x_dev", "valset"]),
        ("test", ["TestSet", "test_images", "TESTING"]),
        (None, ["contest", "trainer", "oval", "device", "train_test_split"]),
    ],
)
def test_the_vocabulary(split, names):
    assert [split_of(name) for name in names] == [split] * len(names)


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("TrainSet/cat TrainSet/dog TestSet/cat TestSet/dog", None),
        ("cat/train dog/train cat/test dog/test", None),
        ("train/cat train/dog test/Cat test/DOG", None),
        ("learn/cat learn/dog exam/cat exam/dog", "train=learn, test=exam"),
        ("cat/a dog/a cat/b dog/b", {"train": "*/a", "test": ["*/b"]}),
        ("train/cat train/dog test/cat test/dog copy/train/cat copy/test/cat", None),
        ("cat dog test/cat test/dog", "train=., test=test"),
    ],
)
def test_two_splits_of_two_classes(tmp_path, load, names, splits, capsys):
    images = load(folders(tmp_path, *names.split()), splits=splits)
    classes = ["cat"] * 5 + ["dog"] * 5
    truth = [(x.tobytes(), name) for x, name in zip(X, classes * 2, strict=False)]
    assert sorted(examples(images, "train")) == sorted(truth[:10])
    assert examples(images, "test") == truth[10:]
    said = capsys.readouterr().out
    assert "train: 10 images from" in said and "2 classes: cat (5), dog (5)" in said


def test_a_lone_test_class_in_another_case_is_labelled(tmp_path, load):
    images = load(folders(tmp_path, "train/cat", "train/dog", "test/Cat"))
    assert images.splits["test"].labels.tolist() == [0] * 5


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images masks", "images and their masks"),
        ("train/images train/masks", "images and their masks"),
        ("train_images test_images", "Name a CSV or TSV file with labels"),
        ("learn/cat learn/dog exam/cat exam/dog", "either level could be the classes"),
        ("cat dog copy/cat copy/dog", "copy/ holds cat, dog, so among"),
        ("a/a/train/x a/a/test/x b/b/x b/b/y", "like a whole data set"),
        ("cat/images cat/masks dog/images dog/masks", r"train=\*/images"),
        ("no yes pred", "could be a class or the test split"),
        ("cat dog test", "could be a class or the test split"),
        ("cat/train cat/test dog", "dog/ has no train folder"),
        ("a/train/x a/train/y a/val/x b/train/x b/train/y", "each look like a whole data set"),
        ("train/cat train/dog test/cats", "Did you mean 'cat'"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, load, names, message):
    with pytest.raises(DataError, match=message):
        load(folders(tmp_path, *names.split()))


@pytest.mark.parametrize("names", ["cat dog", "mask no_mask", "invalid valid", "car train"])
def test_classes_may_share_file_names_and_sound_like_something_else(tmp_path, load, names):
    assert load(folders(tmp_path, *names.split())).class_names == names.split()


@pytest.mark.parametrize(
    ("splits", "message"),
    [("train=dgo", "Did you mean 'dog'"), ("test=dog", "where train is"), ("cat", "own place")],
)
def test_bad_splits_are_explained(tmp_path, load, splits, message):
    with pytest.raises((DataError, ParameterError), match=message):
        load(folders(tmp_path, "cat", "dog"), splits=splits)


def test_masks_beside_their_images_are_not_trained_on(tmp_path, load):
    root = write_files(folders(tmp_path, "cat", "dog"), ["cat/1_mask.png", "dog/x_mask.png"], X)
    assert list(load(root).skipped) == ["cat/1_mask.png"]


def test_a_stray_record_file_is_named(tmp_path, load):
    write_records(folders(tmp_path, "cat", "dog") / "old" / "sample.tfrec", X[:10], TWO)
    images = load(tmp_path / "d")
    assert (images.class_names, list(images.skipped)) == (["cat", "dog"], ["old/sample.tfrec"])


@pytest.mark.parametrize(
    ("names", "splits", "counts"),
    [
        ("train-0.tfrec eval-0.tfrec", None, {"train": 10, "validation": 10}),
        ("train/blood_test-0.tfrec", None, {"train": 8, "validation": 2}),
        ("train/blood_test-0.tfrec val/blood_test-0.tfrec", None, {"train": 10, "validation": 10}),
        ("blood_test-train.tfrec blood_test-test.tfrec", None, {"train": 10, "test": 10}),
        ("train-00000-of-00001 test-00000-of-00001", None, {"train": 10, "test": 10}),
        ("one/0.tfrec two/0.tfrec", None, {"train": 16, "validation": 4}),
        ("a-0.tfrec a-1.tfrec b/0.tfrec c.tfrec", "train=a-*, test=b", {"train": 20, "test": 10}),
        ("train-0.tfrec extra-0.tfrec", None, "extra-0.tfrec name no split"),
        ("train/train-0.tfrec train/val-0.tfrec test/0.tfrec", None, "names two splits"),
        ("test-0.tfrec", None, "is named as training data"),
    ],
)
def test_the_splits_of_records(tmp_path, load, names, splits, counts):
    for number, name in enumerate(names.split()):
        write_records(tmp_path / "d" / name, X[10 * number :][:10], TWO)
    if isinstance(counts, str):
        with pytest.raises(DataError, match=f"{counts}.*splits="):
            load(tmp_path / "d")
    else:
        assert sizes(load(tmp_path / "d", splits=splits)) == counts


@pytest.mark.parametrize("names", ["jpeg-7x7 jpeg-14x14 jpeg-21x21 jpeg-28x28", "a b c d"])
def test_the_same_records_at_four_sizes_are_refused(tmp_path, load, names):
    for side, name in zip((7, 14, 21, 28), names.split(), strict=True):
        write_records(tmp_path / "d" / name / "train" / "0.tfrec", X[:10, :side, :side], TWO)
    with pytest.raises(DataError, match="same records") as refusal:
        load(tmp_path / "d")
    assert all(f"{name}/train" in str(refusal.value) for name in names.split())


def test_labels_as_numbers_and_as_text_are_the_same_classes(tmp_path, load):
    write_records(tmp_path / "d" / "train-0.tfrec", X[:10], TWO)
    write_records(tmp_path / "d" / "train-1.tfrec", X[10:20], list(map(str, TWO)))
    assert load(tmp_path / "d").class_names == ["0", "1"]


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_lost_records_are_named(tmp_path, load, compression):
    whole = write_records(tmp_path / "d" / "0.tfrec", X[:10], TWO, compression=compression)
    (tmp_path / "d" / "1.tfrec").touch()
    assert load(tmp_path / "d").skipped == {"1.tfrec": "it is empty"}
    content = whole.read_bytes()
    whole.write_bytes(content[:-20] if compression else content + content[:5])
    with pytest.raises(DataError, match=r"0\.tfrec is damaged"):
        load(tmp_path / "d")


def test_no_array_replaces_another(tmp_path, load):
    arrays = {"x_train": X[:100], "y_train": Y[:100], "x_dev": X[100:110], "y_dev": Y[100:110]}
    np.savez(file := tmp_path / "d.npz", **arrays)
    assert sizes(load(file)) == {"train": 100, "validation": 10}
    np.savez(file, **arrays, x_more=X[110:], y_more=Y[110:])
    with pytest.raises(DataError, match="x_train and x_more could each be the train"):
        load(file)
    images = load(file, splits="train=x_train, test=x_more")
    assert (sizes(images), list(images.skipped)) == ({"train": 100, "test": 10}, ["x_dev", "y_dev"])


def test_arrays_share_one_scale_which_is_announced(tmp_path, load, capsys):
    floats = X / np.float32(255)
    floats[floats == 1] = 1.0000001
    assert floats.max() > 1
    np.savez(file := tmp_path / "d.npz", x=floats, y=Y)
    assert sorted(examples(load(file))) == sorted(expected())
    assert "from 0 to 1 in x" in capsys.readouterr().out
    dark = X.clip(max=1)
    np.savez(file, x_train=X, y_train=Y, x_test=dark, y_test=Y)
    assert examples(load(file), "test")[0][0] == dark[0].tobytes()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x": X, "y": np.eye(10)[Y] * (np.arange(120) != 7)[:, None]},
            "Row 7 of y is not one-hot",
        ),
        ({"x": X / 200, "y": Y}, "Store pixels"),
        ({"x_train": X / 255, "y_train": Y, "x_test": X / 1}, "in all of them"),
        ({"x": X, "images": X, "y": Y}, "the same meaning"),
    ],
)
def test_ambiguous_arrays_are_refused(tmp_path, load, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "d.npz")


def test_twelve_bits_in_sixteen(tmp_path, load, capsys):
    names = [f"{label}/{row}.png" for row, label in enumerate(Y)]
    images = load(write_files(tmp_path / "grey", names, X.astype("uint16") * 16))
    assert (sorted(examples(images)), images.grey_bits) == (sorted(expected()), 12)
    assert "read as 12-bit" in capsys.readouterr().out
    for name, pixels in zip(names, X.astype("uint16").repeat(3, -1) * 16, strict=True):
        tf.io.write_file(str(tmp_path / "colour" / name), tf.io.encode_png(pixels))
    with pytest.raises(DataError, match="nearly black"):
        load(tmp_path / "colour")


def test_listing_a_flat_folder_does_not_grow_with_its_square(tmp_path, load, monkeypatch):
    root = folders(tmp_path, "train/cat", "train/dog")
    write_files(root / "test", [f"{row}.png" for row in range(100)], X)
    listed, scandir = [], os.scandir
    monkeypatch.setattr("os.scandir", lambda path: listed.append(path) or scandir(path))
    assert sizes(load(root))["test"] == 100
    assert listed.count(root / "test") == 1


def test_staging_never_touches_a_readers_files(tmp_path):
    source = write_records(tmp_path / "d" / "train-00000.tfrecord", X[:10], TWO)
    content = source.read_bytes()
    for data in (tmp_path / "d", source, tmp_path):
        with pytest.raises(ParameterError, match="holds the data itself"):
            nbhelpers.load_images(data, tmp_path / "d")
    nbhelpers.load_images(folders(tmp_path / "other", "a", "b"), tmp_path / "d")
    assert source.read_bytes() == content


def test_shards_inside_the_data_are_not_read_as_data(tmp_path):
    root = folders(tmp_path, "cat", "dog")
    first, second = (nbhelpers.load_images(root, root / "shards") for _ in range(2))
    assert (second.skipped, second.fingerprint) == ({}, first.fingerprint)


def test_another_jobs_shards_are_left_alone(tmp_path, load):
    (tmp_path / "shards").mkdir()
    with owned_by_another_process(tmp_path / "shards"), pytest.raises(DataError, match="Another"):
        load(folders(tmp_path, "cat", "dog"))


def test_resuming_after_the_validation_folder_is_deleted_is_refused(tmp_path, load):
    root = folders(tmp_path, "train/cat", "train/dog", "val/cat", "val/dog")
    nbhelpers.Checkpoints(tmp_path / "saved", tiny_model(), data=load(root).fingerprint).save(1)
    shutil.rmtree(root / "val")
    checkpoints = nbhelpers.Checkpoints(
        tmp_path / "saved", tiny_model(), data=load(root).fingerprint
    )
    with pytest.raises(nbhelpers.CheckpointError, match="another data"):
        checkpoints.restore()


@pytest.fixture(scope="module")
def numbered_shards(tmp_path_factory):
    pairs = [(np.zeros((2, 2, 1), "uint8"), number) for number in range(23)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "SHARD_BYTES", 32)
        return records.write_shards(pairs, tmp_path_factory.mktemp("shards") / "x", (2, 2, 1))


def first_labels(batches, count):
    return [int(y) for _, labels in itertools.islice(batches, count) for y in labels]


@pytest.mark.parametrize(("size", "start"), [(1, 23), (5, 4), (7, 30)])
def test_shards_resume_where_they_were(numbered_shards, size, start):
    whole = first_labels(numbered_shards.training_batches(size, 0), start + 46)
    assert sorted(whole[:23]) == sorted(whole[23:46]) == list(range(23))
    assert whole[:23] != whole[23:46]
    tf.random.set_seed(start)
    assert (
        first_labels(numbered_shards.training_batches(size, 0, start), 46) == whole[start * size :]
    )


def test_resuming_far_ahead_does_not_reread_what_came_before(numbered_shards):
    """Rereading 10**12 batches would never end."""
    batches = numbered_shards.training_batches(23, 0, 10**12)
    assert sorted(first_labels(batches, 1)) == list(range(23))


@given(st.integers(1, 60))
def test_evaluation_counts_each_record_once(numbered_shards, size):
    weights = np.zeros(23)
    for _, labels, weight in numbered_shards.evaluation_batches(size).as_numpy_iterator():
        np.add.at(weights, labels, weight)
    assert weights == pytest.approx([(23 + -23 % size) / 23] * 23)
