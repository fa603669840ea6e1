"""Images labelled by a table: read as written, or refused with the way to settle it."""

import re

import numpy as np
import pytest
from image_checks import PETS, X, Y, classes_of, competition, folders, load, sizes  # noqa: F401
from image_folders import NAMES, write_competition, write_files

from nbhelpers import DataError

# ruff: noqa: F811 (The fixture `load` is imported.)
ROWS = 30
TRUTH = {f"train_images/{row:05d}.png": NAMES[Y[row]] for row in range(ROWS)}


@pytest.fixture
def root(tmp_path):
    return write_competition(tmp_path / "d", X[:ROWS], Y[:ROWS], X[ROWS : ROWS + 2])


def edit(path, change):
    changed = change(path.read_text(encoding="utf-8"))
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


def each_line(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text, flags=re.MULTILINE)


def with_columns(header, cells):
    def change(text):
        first, *lines = text.splitlines()
        body = [cells.format(line=line, row=row) for row, line in enumerate(lines)]
        return "\n".join([header.format(line=first), *body])

    return change


def thrice(labels):
    return [f'"{label}"' for label in labels] * 3


SAME_TABLE = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank rows": lambda text: ",\n" + text.replace("\n", "\n\n,\n"),
    "header in capitals": lambda text: text.replace("image_id,label", "IMAGE_ID, LABEL "),
    "quotes": each_line(r"^(.*),(.*)$", r'"\1", "\2"'),
    "label first": each_line(r"^(.*),(.*)$", r"\2,\1"),
    "paths": each_line(r"^(\d+)", r"train_images\\\1.PNG"),
    "trailing separators": each_line(r"(.)$", r"\1,,"),
    "row counter": with_columns(",{line}", "{row},{line}"),
    "other columns": with_columns("{line},width,category", "{line},28,web"),
}


@pytest.mark.parametrize("variant", SAME_TABLE)
def test_a_table_as_people_save_it(root, load, variant):
    edit(root / "train.csv", SAME_TABLE[variant])
    images = load(root)
    assert classes_of(images, "train", "validation") == TRUTH
    assert classes_of(images, "test") == {f"test_images/0000{row}.png": None for row in range(2)}
    assert images.skipped == {}


def test_a_linked_image_folder_is_read(root, load, tmp_path):
    (root / "train_images").symlink_to((root / "train_images").rename(tmp_path / "elsewhere"))
    assert classes_of(load(root), "train", "validation") == TRUTH


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + "00999,Bag\n", r"Line 32 of .*train\.csv: the id '00999' .* none"),
        (lambda text: text + "00007.png,Bag\n", "Line 32 .* an earlier row names the same image"),
        (each_line(r"^0+(\d)", r"\1"), "leading zeros"),
        (each_line(r"^(\d+)", r"C:/mine/\1"), "end of an image's path under data"),
        (each_line(r"^00003,.*", "00003,"), "Line 5 .*'': that is no class"),
        (each_line(r"^00003,.*", "00003,N/A"), "Line 5 .* could be a missing label"),
        (each_line(r"^00029,.*", "00029,coat"), "Line 31 .* spelt another way"),
        (each_line(r"^00029,.*", "00029,Coat\u200b"), "Line 31 .* spelt another way"),
        (each_line(r"^00029,.*", "00029,Coat."), "Line 31 .* spelt another way"),
        (each_line(r"^00003,.*", "00003,Sandal Coat"), "Line 5 .* several labels"),
        (each_line(r"^00003,.*", "00003,Bag, big"), "in line 5.* quote any value"),
        (lambda text: text.partition("\n")[2], "must begin with its header"),
        (lambda text: "My labels\n" + text, "header on its first line"),
        (lambda text: "My labels,\n" + text, "needs a header first"),
        (lambda text: text.encode("utf-16"), "Save it as CSV UTF-8"),
        (lambda text: text.encode("cp1252"), "Save it as CSV UTF-8"),
        (lambda text: "", "train.csv"),
    ],
)
def test_a_faulty_table_is_named(root, load, change, message):
    edit(root / "train.csv", change)
    with pytest.raises(DataError, match=message):
        load(root)


def test_a_training_row_never_takes_a_test_image(root, load):
    (root / "train_images" / "00001.png").unlink()
    with pytest.raises(DataError, match=r"Line 3 .* fits none"):
        load(root)


def test_the_arguments_settle_tables_and_columns(root, load, tmp_path):
    (root / "sample_submission.csv").unlink()
    lines = [f"{row:05d},{NAMES[Y[row]]},{ROWS - 1 - row:05d},x" for row in range(ROWS)]
    (root / "train.csv").write_text("\n".join(["a,b,c,d", *lines]), encoding="utf-8")
    with pytest.raises(DataError, match="Set id_column"):
        load(root)
    with pytest.raises(DataError, match=r"Set label_column\. .*: b, c, d"):
        load(root, id_column="a")
    with pytest.raises(DataError, match="Set label_column to one of: a, b, c, d"):
        load(root, id_column="a", label_column="e")
    table = (root / "train.csv").rename(tmp_path / "elsewhere.csv")
    images = load(root, labels=table, id_column="A", label_column="b")
    assert classes_of(images, "train", "validation") == TRUTH


def test_a_one_hot_row_needs_one_mark(tmp_path, load):
    with pytest.raises(DataError, match=r"Line 4 .* give one of rust, healthy a 1"):
        load(competition(tmp_path, ["1,0", "0,1", "0,0"], "rust,healthy"))


@pytest.mark.parametrize("labels", ["1 2", "1.0 2", "1,0 2,0"])
def test_a_whole_number_has_one_fingerprint_however_it_is_written(tmp_path, load, labels):
    assert load(competition(tmp_path, thrice(labels.split()))).fingerprint == "ecec5b2526888277+4"


def test_1_and_1_point_0_are_one_class(tmp_path, load):
    assert load(competition(tmp_path, thrice(["0", "1", "1.0"]))).class_names == ["0", "1"]


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        (range(1, 101, 4), "an amount"),
        (["1.375", "2.125"], "an amount"),
        (["1E+00", "2E+00"], "an amount"),
        (["1", "1,000", "1.000"], "an amount"),
        (["1", "2", "about 1"], "a mistyped number"),
        (["item shoe", "item top bright"], "several labels"),
        (["blue shoe", "blue top", "red shoe", "red top"], "several labels"),
        (["shoe", "top|bright"], "several labels"),
        (["0 5 25", "0 7", "3"], "several labels"),
    ],
)
def test_doubtful_classes_are_refused_unless_confirmed(tmp_path, load, labels, doubt):
    root = competition(tmp_path, thrice(labels))
    with pytest.raises(DataError, match=rf"Line \d .* could be {doubt}.* label_column='label'"):
        load(root)
    assert load(root, label_column="label").class_names == list(map(str, labels))


@pytest.mark.parametrize(
    "labels", [["golden retriever", "labrador retriever", "pug"], ["#1", "#ff0000"], range(25)]
)
def test_ordinary_classes_need_no_confirming(tmp_path, load, labels):
    assert load(competition(tmp_path, thrice(labels))).class_names == list(map(str, labels))


@pytest.mark.parametrize("cell", ["#REF!", "#N/A", "Err:502", "0.37"])
def test_a_spreadsheets_error_or_a_fraction_is_never_a_class(tmp_path, load, cell):
    with pytest.raises(DataError, match=r"Line 14 .* that is no class"):
        load(competition(tmp_path, [*PETS, cell]), label_column="label")


@pytest.mark.parametrize(("later", "message"), [('12"', "Line 4 .* quote"), ("", "inside string")])
def test_an_unclosed_quote_hides_no_rows(tmp_path, load, later, message):
    notes = ["", "", '"big', "", "", "", later, *[""] * 5]
    rows = [f"{pet},{note}" for pet, note in zip(PETS, notes, strict=True)]
    with pytest.raises(DataError, match=message):
        load(competition(tmp_path, rows, "label,notes"))


@pytest.mark.parametrize(
    ("header", "kept", "held"),
    [
        ("is_train", "1.0", "0.0"),
        ("phase", "train", "val"),
        ("is_test,IS_VALID", "0,False", "0,True"),
    ],
)
def test_rows_that_a_column_holds_out_are_not_trained_on(tmp_path, load, header, kept, held):
    rows = [f"{pet},{kept if row < 10 else held}" for row, pet in enumerate(PETS)]
    images = load(competition(tmp_path, rows, f"label,{header}"))
    assert images.splits["validation"].names == ("train/p10.png", "train/p11.png")


@pytest.mark.parametrize(
    ("header", "kept", "held"),
    [
        ("is_train", "1", ""),
        ("Train", "TRUE", "FALSE"),
        ("SPLIT", "0", "1"),
        ("holdout", "0", "1"),
        ("phase", "train", "holdout"),
    ],
)
def test_a_column_of_unknown_splits_is_refused(tmp_path, load, header, kept, held):
    rows = [f"{pet},{kept if row < 10 else held}" for row, pet in enumerate(PETS)]
    with pytest.raises(DataError, match=rf"Line \d+ .* '{header}' seems to give splits"):
        load(competition(tmp_path, rows, f"label,{header}"))


def test_a_column_of_splits_is_never_the_labels(tmp_path, load):
    with pytest.raises(DataError, match="Set label_column"):
        load(competition(tmp_path, ["train", "val"] * 3, "split"))


@pytest.mark.parametrize("tables", ["train/_classes.csv valid/_classes.csv", "Train.csv Valid.csv"])
def test_each_split_may_have_a_table(tmp_path, load, tables):
    root = folders(tmp_path, "train", "valid")
    for table, pets in zip(tables.split(), (PETS, PETS[1:]), strict=True):
        lines = [f"{row}.png,{pets[row]}" for row in range(5)]
        (root / table).write_text("\n".join(["file,label", *lines]))
    truth = {f"train/{row}.png": PETS[row] for row in range(5)}
    assert classes_of(load(root)) == truth | {f"valid/{n}.png": PETS[n + 1] for n in range(5)}


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        ("file\na\nb", [-1, -1]),
        ("id,label\na,0\nb,0", [-1, -1]),
        ("ID,LABEL\na,dog\nb,cat", [1, 0]),
    ],
)
def test_a_test_table_may_hold_labels_a_placeholder_or_neither(tmp_path, load, table, labels):
    (competition(tmp_path, PETS) / "test.csv").write_text(table)
    assert load(tmp_path / "d").splits["test"].labels.tolist() == labels


def test_a_table_beside_class_folders_needs_labels(tmp_path, load):
    root = folders(tmp_path, "cat", "dog")
    alone = load(root)
    alone.write_predictions(root / "predictions.csv", "validation", np.eye(2)[::-1])
    assert load(root).fingerprint == alone.fingerprint
    (root / "predictions.csv").rename(root / "first try.csv")
    with pytest.raises(DataError, match=r'Name the table with labels\. .* labels="none"'):
        load(root)
    assert load(root, labels="none").fingerprint == alone.fingerprint

    guesses = {f"{pet}/{row}.png": PETS[row] for pet in PETS[:2] for row in range(5)}
    (root / "guesses.csv").write_text("\n".join(["file,guess", *map(",".join, guesses.items())]))
    with pytest.raises(DataError, match="Set labels to one of"):
        load(root)
    assert classes_of(load(root, labels="guesses.csv", group_column="none")) == guesses


def test_splits_chooses_among_copies_of_the_images(tmp_path, load):
    root = write_files(competition(tmp_path, PETS), [f"train_small/p{n}.png" for n in range(12)], X)
    with pytest.raises(DataError, match=r"fits train/p0\.png, train_small/p0\.png.* set splits"):
        load(root)
    assert sizes(load(root, splits="train=train_small")) == {"train": 10, "validation": 2}
