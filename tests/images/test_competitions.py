"""Images labelled by a table, and the submission that a competition wants back."""

import csv
import re

import numpy as np
import pytest
from image_folders import NAMES, write_clean, write_competition, write_files, write_records
from test_own_images import X, Y, examples, expected, load  # noqa: F401

from nbhelpers import DataError

# ruff: noqa: F811 (The fixture `load` is imported.)
ROWS = 60
TRUTH = sorted(expected(slice(ROWS), NAMES))


@pytest.fixture
def root(tmp_path):
    return write_competition(tmp_path / "d", X[:ROWS], Y[:ROWS], X[ROWS : ROWS + 4])


def edit(path, change):
    changed = change(path.read_text(encoding="utf-8"))
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def each_line(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text, flags=re.MULTILINE)


def with_columns(header, cells):
    def change(text):
        first, *lines = text.splitlines()
        body = [cells.format(line=line, row=row) for row, line in enumerate(lines)]
        return "\n".join([header.format(line=first), *body])

    return change


SAME_TABLE = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n,\n" + text.replace("\n", "\n\n,\n"),
    "upper-case header": lambda text: text.replace("image_id,label", "IMAGE_ID, Label "),
    "title": lambda text: "My labels\n\n" + text,
    "title with empty cells": lambda text: "My labels,\n" + text,
    "title over semicolons": lambda text: "Labels, 2026\n" + text.replace(",", ";"),
    "quotes": each_line(r"^(.*),(.*)$", r'"\1", "\2"'),
    "label first": each_line(r"^(.*),(.*)$", r"\2,\1"),
    "extensions": each_line(r"^(\d+)", r"\1.PNG"),
    "paths": each_line(r"^(\d+)", r"C:\\data\\train_images\\\1.png"),
    "trailing separators": each_line(r"(.)$", r"\1,,"),
    "row counter": with_columns(",{line}", "{row},{line}"),
    "other columns": with_columns("{line},width,source", "{line},28,web"),
}


@pytest.mark.parametrize("variant", SAME_TABLE)
def test_a_table_as_people_save_it(root, load, variant):
    edit(root / "train.csv", SAME_TABLE[variant])
    images = load(root)
    assert sorted(examples(images, "train", "validation")) == TRUTH
    assert examples(images, "test") == [(x.tobytes(), None) for x in X[ROWS : ROWS + 4]]
    assert images.skipped == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + "00999,Bag\n", "Line 62 of train.csv: the id '00999' has no image"),
        (lambda text: text + "00007,Bag\n", "Line 62 .* '00007' is a duplicate of line 9"),
        (lambda text: text + "00007.png,Bag\n", "is a duplicate of line 9"),
        (each_line(r"^0+(\d)", r"\1"), "has no image"),
        (each_line(r"^0+([1-9]\d)", r"\1"), "dropped leading zeros"),
        (with_columns("{line},category", "{line},x"), None),
        (each_line(r"^00003,.*", "00003,"), "Line 5 of train.csv has no label"),
        (each_line(r"^00003,.*", "00003,#N/A"), "could be a missing label"),
        (each_line(r"^00059,.*", "00059,bag"), "the class 'Bag' spelt another way"),
        (each_line(r"^00059,.*", "00059,Bag."), "the class 'Bag' spelt another way"),
        (each_line(r"^00003,.*", "00003,Bag Coat"), "could be several labels"),
        (each_line(r"^00003,.*", "00003,0.37"), "0.37 in the column 'label' is not a class"),
        (each_line(r"^00003,.*", "00003,Bag, big"), "Line 5 .* more cells than its header"),
        (lambda text: text.partition("\n")[2], "has no header"),
        (lambda text: "Labels, 2026\n" + text, "delete the title"),
        (lambda text: text.encode("utf-16"), "Save it as CSV UTF-8"),
        (lambda text: text.encode("cp1252"), "Save it as CSV UTF-8"),
        (lambda text: "", "train.csv"),
    ],
)
def test_a_faulty_table_is_named(root, load, change, message):
    edit(root / "train.csv", change)
    if message is None:  # The sample settles which column is meant.
        assert sorted(examples(load(root), "train", "validation")) == TRUTH
        (root / "sample_submission.csv").unlink()
        message = "columns label, category could hold the labels. Choose with label_column"
    with pytest.raises(DataError, match=message):
        load(root)


def test_the_arguments_settle_tables_and_columns(root, load, tmp_path):
    (root / "sample_submission.csv").unlink()
    lines = [f"{row:05d},{NAMES[Y[row]]},{ROWS - 1 - row:05d},x" for row in range(ROWS)]
    (root / "train.csv").write_text("\n".join(["a,b,c,d", *lines]), encoding="utf-8")
    with pytest.raises(
        DataError, match=r"columns a, c could name the images\. Choose with id_column"
    ):
        load(root)
    with pytest.raises(DataError, match="Set label_column to one of: a, b, c, d"):
        load(root, id_column="a", label_column="e")
    table = (root / "train.csv").rename(tmp_path / "elsewhere.csv")
    images = load(root, labels=table, id_column="A", label_column="b")
    assert sorted(examples(images, "train", "validation")) == TRUTH


def test_numbered_files_are_not_mistaken_for_numbered_classes(tmp_path, load):
    root = write_files(tmp_path / "d", [f"{row}.png" for row in range(ROWS)], X)
    lines = [f"{Y[row] + 5}.0\t{row}\t{'val' if row % 6 == 0 else 'Train'}" for row in range(ROWS)]
    (root / "all.tsv").write_text("\n".join(["y\tn\tsplit", *lines]))
    images = load(root)
    names = [str(number + 5) for number in range(10)]
    assert images.class_names == names
    assert examples(images, "validation") == expected(slice(0, ROWS, 6), names)


def test_one_folder_with_one_hot_columns_and_a_probability_for_each(tmp_path, load):
    ids = [f"Train_{row}" for row in range(20)] + ["Test_0", "Test_1"]
    root = write_files(tmp_path / "d", [f"images/{each}.jpg" for each in ids], X)
    lines = [f"{each},{row % 2},{1 - row % 2}" for row, each in enumerate(ids[:20])]
    (root / "train.csv").write_text("\n".join(["image_id,rust,healthy", *lines]))
    (root / "sample_submission.csv").write_text("image_id,rust,healthy\nTest_1,.5,.5\nTest_0,.5,.5")
    images = load(root)
    assert images.class_names == ["healthy", "rust"]
    assert (X[1].tobytes(), "rust") in examples(images, "train", "validation")
    chances = {"images/Test_0.jpg": [0.25, 0.75], "images/Test_1.jpg": [1, 0]}
    images.submission.write(
        root / "out", np.array([chances[n] for n in images.splits["test"].names])
    )
    assert rows_of(root / "out") == [
        ["image_id", "rust", "healthy"],
        ["Test_1", "0", "1"],
        ["Test_0", "0.75", "0.25"],
    ]
    edit(root / "train.csv", lambda text: text.replace("Train_3,1,0", "Train_3,0,0"))
    with pytest.raises(DataError, match=r"Line 5 of train\.csv marks 0 of the columns"):
        load(root)


def test_a_submission_has_the_samples_columns_rows_and_ids(root, load, capsys):
    images = load(root)
    assert "from train_images/ in train.csv" in capsys.readouterr().out
    images.submission.write(root / "out", np.eye(10)[:4])
    answers = [[f"{row:05d}", images.class_names[row]] for row in (3, 2, 1, 0)]
    assert rows_of(root / "out") == [["Image_ID", "Label"], *answers]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("id,label\n00000,Bag\n00009,Bag", "sample_submission.csv: the id '00009' has no image"),
        ("id,label\n00000,Bag\n00000,Bag", "duplicate"),
        ("id,a,b\n00000,0,0", "needs one for the class, or one for each"),
        ("id,label\n00000,67.75", "the task is a regression"),
        ("id,answer\n00000,0", "a class number or a probability"),
    ],
)
def test_a_sample_that_cannot_be_filled_in_is_named(root, load, sample, message):
    (root / "sample_submission.csv").write_text(sample)
    with pytest.raises(DataError, match=message):
        load(root)


@pytest.mark.parametrize(("column", "chance"), [("label", "0.875"), ("is_cat", "0.125")])
def test_class_folders_with_a_sample_that_wants_one_probability(tmp_path, load, column, chance):
    names = [f"train/{name}/{row}.png" for name in ("cat", "dog") for row in range(5)]
    root = write_files(tmp_path / "d", [*names, "test/1.png"], X)
    (root / "sampleSubmission.csv").write_text(f"id,{column}\n1,0.5\n")
    load(root).submission.write(root / "out", np.array([[0.125, 0.875]]))
    assert rows_of(root / "out") == [["id", column], ["1", chance]]


@pytest.mark.parametrize(
    "tables",
    [
        {"train/_classes.csv": "a", "valid/_classes.csv": "b"},
        {"Train.csv": "a", "Valid.csv": "b"},
        {"labels.csv": "ab"},
    ],
)
def test_tables_can_give_the_splits(tmp_path, load, tables):
    files = {
        "a": [f"train/{n % 2}/a{n}.png" for n in range(6)],
        "b": ["valid/b0.png", "valid/b1.png"],
    }
    root = write_files(tmp_path / "d", [*files["a"], *files["b"]], X)
    if "labels.csv" in tables:
        (root / "valid").rename(root / "other")
    for table, parts in tables.items():
        rows = [
            f"{name[-6:]},{int(name[-5]) % 2},{part == 'b'}"
            for part in parts
            for name in files[part]
        ]
        (root / table).write_text("\n".join(["file,label,is_valid", *rows]))
    images = load(root)
    assert examples(images, "validation") == [(X[6].tobytes(), "0"), (X[7].tobytes(), "1")]


def test_ids_in_test_records_make_a_submission(tmp_path, load):
    write_records(tmp_path / "d" / "train.tfrec", X[:10], [3, 4] * 5)
    write_records(tmp_path / "d" / "test.tfrec", X[:2], None, ["007", "b"])
    load(tmp_path / "d").submission.write(tmp_path / "out", np.eye(2))
    assert rows_of(tmp_path / "out") == [["id", "label"], ["007", "3"], ["b", "4"]]
    write_records(tmp_path / "d" / "test.tfrec", X[:2], None, ["b", "b"])
    with pytest.raises(DataError, match="duplicate ids: b"):
        load(tmp_path / "d", id_feature="id")


def test_a_table_beside_class_folders_changes_nothing(tmp_path, load):
    root = write_clean(tmp_path / "d", X, Y)
    alone = load(root).fingerprint
    (root / "notes.csv").write_text("who,when\nus,today\n")
    lines = [f"{row}.png,{Y[row]}" for row in reversed(range(len(Y)))]
    (root / "labels.csv").write_text("\n".join(["file,number", *lines]))
    assert load(root).fingerprint == alone


def test_a_class_that_looks_like_a_formula_stays_text(tmp_path, load):
    names = [f"{name}/{row}.png" for name in ("=1+1", "-1") for row in range(5)]
    images = load(write_files(tmp_path / "d", names, X))
    images.write_predictions(tmp_path / "out", "validation", np.eye(2))
    [_, first, second] = rows_of(tmp_path / "out")
    assert (first[1], second[1], second[0][:5]) == ("-1", "'=1+1", "'=1+1")
