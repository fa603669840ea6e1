import io
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from image_folders import NAMES, write_clean, write_untidy
from PIL import Image

import nbhelpers
from nbhelpers import DataError

FASHION = nbhelpers.load_data("fashion_mnist")
X, Y = FASHION.x_train[:120], FASHION.y_train[:120]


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


def test_an_untidy_folder_equals_a_clean_one(tmp_path, load):
    clean = examples(load(write_clean(tmp_path / "clean", X, Y)))
    untidy = load(write_untidy(tmp_path / "zip" / "my photos", X, Y).parent)
    assert examples(untidy) == clean
    assert sorted(clean) == sorted(expected(names=NAMES))
    assert untidy.skipped == {}
    assert set(untidy.splits["validation"].labels) == set(range(10))
    assert np.any(np.diff(untidy.splits["train"].labels) < 0), "training rows must be shuffled"


def test_split_folders_are_respected(tmp_path, load):
    write_untidy(tmp_path / "d" / "Train", X[:100], Y[:100])
    write_clean(tmp_path / "d" / "seg_test" / "seg_test", X[100:], Y[100:])
    images = load(tmp_path / "d")
    assert list(images.splits) == ["train", "test"]
    assert sorted(examples(images, "test")) == sorted(expected(slice(100, None), NAMES))


@pytest.mark.parametrize("inner", ["", "unknown"])
def test_unlabelled_test_images_keep_their_order(tmp_path, load, inner):
    write_clean(tmp_path / "d" / "train", X, Y)
    (folder := tmp_path / "d" / "test" / inner).mkdir(parents=True)
    for row in range(12):
        Image.fromarray(X[row, ..., 0]).save(folder / f"{row}.png")
    images = load(tmp_path / "d")
    assert examples(images, "test") == [(x.tobytes(), None) for x in X[:12]]
    assert images.splits["validation"].labelled


def test_a_class_may_be_called_train(tmp_path, load):
    write_clean(tmp_path / "d", X, Y)
    (tmp_path / "d" / "Bag").rename(tmp_path / "d" / "train")
    assert "train" in load(tmp_path / "d").class_names


def test_a_cmyk_jpeg_is_not_inverted(tmp_path, load):
    write_clean(tmp_path / "d" / "train", X, Y)
    (tmp_path / "d" / "test").mkdir()
    Image.fromarray(X[0, ..., 0]).convert("CMYK").save(tmp_path / "d/test/a.JPEG", quality=100)
    [(pixels, _)] = load(tmp_path / "d").splits["test"].examples().as_numpy_iterator()
    assert np.abs(pixels.astype(int) - X[0]).max() <= 2


def test_unusable_files_are_named(tmp_path, load, capsys):
    folder = write_clean(tmp_path / "d", X, Y)
    whole = next(folder.glob("Bag/*.png")).read_bytes()
    bad = {"Bag/cut.png": whole[:100], "Bag/empty.jpg": b"", "Bag/a.txt": b"hi", "loose.png": whole}
    for name, content in bad.items():
        (folder / name).write_bytes(content)
    (folder / "Bag" / "loop").symlink_to(folder)
    images, printed = load(folder), capsys.readouterr().out
    assert set(images.skipped) == set(bad)
    assert all(name in printed for name in bad)
    assert len(examples(images)) == len(X)


def test_a_huge_image_is_refused_from_its_header(tmp_path, load):
    folder, huge = write_clean(tmp_path / "d", X, Y), io.BytesIO()
    Image.new("1", (9000, 9000)).save(huge, "PNG")
    (folder / "Bag" / "huge.png").write_bytes(huge.getvalue()[:100])
    with pytest.raises(DataError, match=r"Bag/huge\.png has more than 64 million"):
        load(folder)


def test_folders_that_cannot_work_are_explained(tmp_path, load):
    write_clean(tmp_path / "d" / "train", X, Y)
    with pytest.raises(DataError, match="give each class a subfolder"):
        load(tmp_path / "d" / "train" / "Bag")
    write_clean(tmp_path / "d" / "val", X, Y)
    (tmp_path / "d" / "val" / "Bag").rename(tmp_path / "d" / "val" / "Bags")
    with pytest.raises(DataError, match="Did you mean 'Bag'"):
        load(tmp_path / "d")
    with pytest.raises(nbhelpers.ParameterError, match="not a file, a folder or a TFDS"):
        load(tmp_path / "absent")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"images": X[..., 0] / 255, "labels": np.eye(10)[Y]},
        {"X": np.asfortranarray(X.repeat(3, -1).astype("int64")), "Y": Y[:, None].astype(float)},
        {
            "train_images": X[:99],
            "train_labels": Y[:99].astype(str),
            "x_val": X[99:],
            "y_val": Y[99:].astype(str),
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
        ({"x": X, "y": Y[:5]}, "one label each"),
        ({"x": X - 100.0, "y": Y}, "Store pixels"),
        ({"x": X * np.nan, "y": Y}, "Store pixels"),
        ({"x": X.reshape(120, -1), "y": Y}, "Images must be"),
        ({"x": X, "y": Y / 3}, "not a class"),
        ({"x": X, "y": Y.astype(object)}, "Save plain arrays"),
    ],
)
def test_bad_npz_files_are_explained(tmp_path, load, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "d.npz")


def test_competition_tfrecords(tmp_path, load):
    for split, rows in (("train", range(90)), ("val", range(90, 110)), ("test", range(110, 120))):
        (tmp_path / "d" / split).mkdir(parents=True)
        path = str(tmp_path / "d" / split / "00-28x28.tfrec")
        with tf.io.TFRecordWriter(path, "GZIP" if split == "val" else "") as writer:
            for row in rows:
                record = tf.train.Example()
                features = record.features.feature
                features["img"].bytes_list.value.append(tf.io.encode_png(X[row]).numpy())
                features["id"].bytes_list.value.append(f"id{999 - row}".encode())
                if split != "test":
                    features["class"].int64_list.value.append(Y[row])
                writer.write(record.SerializeToString())
    names = {"image_feature": "img", "label_feature": "class", "id_feature": "id"}
    for data in (tmp_path / "d", tmp_path / "d" / "*" / "*.tfrec"):
        images = load(data, **names)
        assert examples(images, "validation") == expected(slice(90, 110))
        assert images.splits["test"].names == tuple(f"id{999 - row}" for row in range(110, 120))
    with pytest.raises(DataError, match=r"Set image_feature to one of: .*id, img"):
        load(tmp_path / "d")
    (tmp_path / "d" / "train" / "01.tfrec").write_text("not records at all")
    with pytest.raises(DataError, match=r"01\.tfrec is damaged"):
        load(tmp_path / "d", **names)


def test_a_bucket_is_searched_at_every_depth(load):
    """ram:// is TensorFlow's in-memory file system, which has a bucket's interface."""
    for folder, labels in (("train/part-a", [0, 1]), ("train/part-b", [1]), ("val", [0])):
        with tf.io.TFRecordWriter(f"ram://bucket/{folder}/0.tfrec") as writer:
            for label in labels:
                record = tf.train.Example()
                png = tf.io.encode_png(np.zeros((16, 16, 1), np.uint8)).numpy()
                record.features.feature["image"].bytes_list.value.append(png)
                record.features.feature["label"].int64_list.value.append(label)
                writer.write(record.SerializeToString())
        tf.io.gfile.makedirs(f"ram://bucket/{folder}")
    with tf.io.gfile.GFile("ram://bucket/README.txt", "w") as stray:
        stray.write("Not a record.")
    splits = load("ram://bucket").splits
    assert {name: len(split.names) for name, split in splits.items()} == {
        "train": 3,
        "validation": 1,
    }


@pytest.mark.later_lesson
def test_a_tfds_name(tfds_folder, load):
    os.environ["TFDS_DATA_DIR"] = str(tfds_folder)
    assert (
        repr(load("mnist"))
        == "mnist: 12,000 train, 2,000 test images of (28, 28, 3), in 10 classes"
    )


def test_a_backbone_takes_its_weights_from_a_file(tmp_path):
    source = keras.applications.MobileNet(include_top=False, weights=None, input_shape=(32, 32, 3))
    source.save_weights(file := str(tmp_path / "b.weights.h5"))
    backbone, preprocess = nbhelpers.build_backbone("MobileNet", file, (32, 32, 3))
    assert nbhelpers.largest_difference(backbone.get_weights(), source.get_weights()) == 0
    assert preprocess(np.array([0.0, 255.0])).tolist() == [-1, 1]
    with pytest.raises(nbhelpers.ParameterError, match="Did you mean 'ResNet50'"):
        nbhelpers.build_backbone("Resnet50", file, (32, 32, 3))
