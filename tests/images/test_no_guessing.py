"""Data that could be read in two ways is read as written, or refused with the way to settle it."""

import tracemalloc

import numpy as np
import pytest
from image_folders import write_files, write_records
from test_competitions import rows_of
from test_image_layouts import TWO, folders, sizes
from test_own_images import X, load  # noqa: F401

from nbhelpers import DataError, ParameterError
from nbhelpers.images import tables
from nbhelpers.images.items import Options
from nbhelpers.images.labelled import Competition
from nbhelpers.images.tree import Tree

# ruff: noqa: F811 (The fixture `load` is imported.)
PETS = ["cat", "dog"] * 6
CHANCES = np.array([[0.25, 0.75], [0.875, 0.125]])


@pytest.fixture
def competition(tmp_path):
    """Each of `rows` is a line of train.csv after its id. The test images are called a and b."""

    def write(rows, header="label", sample=None):
        names = [f"train/p{row}.png" for row in range(len(rows))]
        root = write_files(tmp_path / "d", [*names, "test/a.png", "test/b.png"], X)
        lines = [f"p{row},{cells}" for row, cells in enumerate(rows)]
        (root / "train.csv").write_text("\n".join([f"id,{header}", *lines]), encoding="utf-8")
        if sample:
            (root / "sample_submission.csv").write_text(sample)
        return root

    return write


def thrice(labels):
    return [f'"{label}"' for label in labels] * 3


def written(images, tmp_path, **options):
    images.submission.write(tmp_path / "out.csv", CHANCES, **options)
    return [row[1:] for row in rows_of(tmp_path / "out.csv")[1:]]


@pytest.mark.parametrize("label_column", [None, "label"])
@pytest.mark.parametrize("labels", ["1 1,000 5 5,000", "1 1.000 5 5.000", "1,000 5,000"])
def test_thousands_stay_as_written(competition, load, labels, label_column):
    images = load(competition(thrice(labels.split())), label_column=label_column)
    assert images.class_names == labels.split()


@pytest.mark.parametrize("labels", ["1 2", "1.0 2", "1,0 2,0", "1.000 2.000"])
def test_a_whole_number_has_one_fingerprint_however_it_is_written(competition, load, labels):
    assert load(competition(thrice(labels.split()))).fingerprint == "ecec5b2526888277+4"


@pytest.mark.parametrize(
    ("labels", "sample"),
    [
        (range(1, 101, 4), "id,label\na,0.0\nb,0.0"),
        (range(1, 6), "id,score\na,0.0\nb,0.0"),
        (range(1, 26), "id,label\na,0\nb,0"),
        (range(18, 40), None),
        (["1.375", "2.125"], None),
        (["1E+00", "2E+00"], None),
    ],
)
def test_amounts_are_refused_unless_confirmed(competition, load, labels, sample):
    root = competition(thrice(labels), sample=sample)
    with pytest.raises(DataError, match=r"Line 2 .* a regression.* label_column='label'"):
        load(root)
    assert load(root, label_column="label").class_names == list(map(str, labels))


@pytest.mark.parametrize(
    "labels",
    [
        ["item top bright", "item shoe"],
        ["clear primary", "haze primary water", "cloudy"],
        ["red top", "red shoe", "blue top", "blue shoe"],
        ["top|bright", "shoe"],
        ["['top', 'red']", "['shoe']"],
        ["0 5 25", "0 7", "3"],
    ],
)
def test_tags_are_refused_unless_confirmed(competition, load, labels):
    root = competition(thrice(labels))
    with pytest.raises(DataError, match=r"Line 2 .* several labels.* label_column='label'"):
        load(root)
    assert load(root, label_column="label").class_names == sorted(labels)


@pytest.mark.parametrize(
    "labels",
    [["golden retriever", "labrador retriever", "pug"], ["#1", "#ff0000"], range(25)],
)
def test_ordinary_classes_need_no_confirming(competition, load, labels):
    root = competition(thrice(labels), sample="id,label\na,0\nb,0")
    assert load(root).class_names == list(map(str, labels))


@pytest.mark.parametrize(
    ("header", "kept", "held"),
    [
        ("is_train", "1", "0"),
        ("is_training_image", "1.0", "0.0"),
        ("Train", "TRUE", "FALSE"),
        ("in_validation", "0", "1"),
        ("phase", "train", "val"),
        ("is_test,is_valid", "0,0", "0,1"),
    ],
)
def test_rows_that_a_column_holds_out_are_not_trained_on(competition, load, header, kept, held):
    rows = [f"{pet},{kept if row < 10 else held}" for row, pet in enumerate(PETS)]
    images = load(competition(rows, f"label,{header}"))
    assert images.splits["validation"].names == ("train/p10.png", "train/p11.png")


@pytest.mark.parametrize(
    ("header", "kept", "held"),
    [("is_train", "1", ""), ("is_train", "yes", "no"), ("split", "0", "1"), ("holdout", "0", "1")],
)
def test_a_column_of_unknown_splits_is_refused(competition, load, header, kept, held):
    rows = [f"{pet},{kept if row < 10 else held}" for row, pet in enumerate(PETS)]
    with pytest.raises(DataError, match=rf"Line \d+ .* '{header}' seems to give splits"):
        load(competition(rows, f"label,{header}"))


def test_a_column_of_splits_is_never_the_labels(competition, load):
    with pytest.raises(DataError, match="has no column of labels"):
        load(competition(["train", "val"] * 3, "split"))


@pytest.mark.parametrize(("stray", "doubt"), [("about 1", "mistyped"), ("inf", "missing")])
def test_a_stray_among_numbered_classes_is_refused(competition, load, stray, doubt):
    with pytest.raises(DataError, match=f"Line 8 .* could be a {doubt}"):
        load(competition([*thrice("12"), stray]))


def test_a_one_hot_column_may_be_called_train(competition, load):
    assert load(competition(["1,0", "0,1"] * 3, "car,train")).class_names == ["car", "train"]


@pytest.mark.parametrize("error", ["#REF!", "#DIV/0!", "#NAME?", "#N/A", "#BEZUG!", "Err:502"])
def test_a_spreadsheets_error_is_never_a_class(competition, load, error):
    with pytest.raises(DataError, match=r"Line 14 of train\.csv: .* is not a class"):
        load(competition([*PETS, error]), label_column="label")


@pytest.mark.parametrize("later", ['"small', '12"', "small"])
def test_an_unclosed_quote_is_refused(competition, load, later):
    notes = ["", "", '"big', "", "", "", later, *[""] * 5]
    rows = [f"{pet},{note}" for pet, note in zip(PETS, notes, strict=True)]
    with pytest.raises(DataError, match=r"Line 4 of train\.csv: close its quote"):
        load(competition(rows, "label,notes"))


def test_a_note_may_run_over_lines_and_later_lines_keep_their_numbers(competition, load):
    rows = ['cat,"dark, blurry, like\np3"', *(f"{pet}," for pet in PETS)]
    assert sizes(load(competition(rows, "label,notes"))) == {
        "train": 11,
        "validation": 2,
        "test": 2,
    }
    with pytest.raises(DataError, match="Line 16 "):
        load(competition([*rows, ",no label"], "label,notes"))


@pytest.mark.parametrize("name", ["predictions.csv", "first try.csv"])
def test_our_own_predictions_do_not_override_the_folders(tmp_path, load, name):
    root = folders(tmp_path, "cat", "dog")
    before = load(root)
    before.write_predictions(root / name, "validation", CHANCES)
    after = load(root)
    assert (after.fingerprint, list(after.skipped)) == (before.fingerprint, [name])


def test_a_table_that_contradicts_the_folders_must_be_named(tmp_path, load):
    root = folders(tmp_path, "cat", "dog")
    lines = [f"{pet}/{row}.png,{PETS[row]}" for pet in PETS[:2] for row in range(5)]
    (root / "guesses.csv").write_text("\n".join(["file,guess", *lines]))
    with pytest.raises(DataError, match=r"guesses\.csv.* contradicts .* name it with labels"):
        load(root)
    assert sizes(load(root, labels="guesses.csv")) == {"train": 8, "validation": 2}


@pytest.mark.parametrize(
    "extra",
    [
        "train_masks/cat",
        "train_old/cat",
        "val/cat val_gt/cat",
        "train/cat/masks",
        "train/cat_masks",
    ],
)
def test_masks_and_copies_of_a_split_are_refused(tmp_path, load, extra):
    root = folders(tmp_path, "train/cat", "train/dog", *extra.split())
    with pytest.raises(DataError, match="with splits"):
        load(root)
    assert "dog" in load(root, splits="train=train").class_names


def test_records_of_masks_are_refused(tmp_path, load):
    write_records(tmp_path / "d" / "train" / "0.tfrec", X[:10], TWO)
    write_records(tmp_path / "d" / "train_masks" / "0.tfrec", X[10:20], TWO)
    with pytest.raises(DataError, match=r"train and train_masks .* splits="):
        load(tmp_path / "d")


def test_the_classes_that_a_sample_and_the_training_data_do_not_share_are_named(competition, load):
    sample = "id,a1,a2,a3,a4,a5,pug,boxer\na" + ",0" * 7
    root = competition(thrice(["a1", "a2", "a3", "a4", "a5", "husky"]), sample=sample)
    with pytest.raises(DataError, match=r"no training images: pug, boxer\. .* no column: husky\."):
        load(root)


def test_submission_chooses_between_labels_and_probabilities(competition, load, tmp_path, capsys):
    images = load(competition(["0", "1"] * 3, sample="id,label\na,0\nb,0"))
    assert 'submission="probabilities"' in capsys.readouterr().out
    assert written(images, tmp_path) == [["1"], ["0"]]
    assert written(images, tmp_path, submission="probabilities") == [["0.75"], ["0.125"]]
    with pytest.raises(ParameterError, match="Did you mean 'probabilities'"):
        images.submission.kind("probability")


@pytest.mark.parametrize(
    ("sample", "labels"),
    [
        ("id,label\na,.5\nb,.5", [["dog"], ["cat"]]),
        ("id,dog,cat\na,.5,.5\nb,.5,.5", [["1", "0"], ["0", "1"]]),
    ],
)
def test_labels_can_replace_a_samples_probabilities(competition, load, tmp_path, sample, labels):
    assert written(load(competition(PETS, sample=sample)), tmp_path, submission="labels") == labels


def test_a_sample_that_could_want_either_needs_submission(competition, load, tmp_path):
    images = load(competition(PETS, sample="id,answer\na,0\nb,0"))
    with pytest.raises(ParameterError, match="Set submission to"):
        written(images, tmp_path)
    assert written(images, tmp_path, submission="probabilities") == [["0.75"], ["0.125"]]


def test_one_column_cannot_hold_three_probabilities(competition, load):
    images = load(competition(thrice("xyz"), sample="id,label\na,x\nb,x"))
    with pytest.raises(ParameterError, match='Set submission="labels"'):
        images.submission.kind("probabilities")


@pytest.mark.parametrize("gap", ["", "N/A", "nan"])
def test_a_gap_among_a_samples_probabilities(competition, load, tmp_path, gap):
    images = load(competition(PETS, sample=f"id,label\na,{gap}\nb,0.5"))
    assert written(images, tmp_path) == [["0.75"], ["0.125"]]


def test_the_summary_says_when_single_images_were_held_out(tmp_path, load, capsys):
    load(folders(tmp_path, "train/cat", "train/dog"))
    assert "Single images were held out" in (said := capsys.readouterr().out) and "splits" in said
    load(folders(tmp_path, "val/cat", "val/dog"))
    assert "Single images" not in capsys.readouterr().out


def read_many_folders(root, count, last_note=""):
    """Every folder has a 1.png, which the label 1 and the column `file` also seem to name."""
    for number in range(count):
        (root / f"c{number}").mkdir(parents=True)
        (root / f"c{number}" / "1.png").touch()
    lines = [f"c{number}/1.png,1.png,{number % 2}," for number in range(count)]
    (root / "train.csv").write_text("\n".join(["path,file,label,notes", *lines]) + last_note)
    options = Options({}, "image", "label", None, None, None, None)
    return list(Competition(Tree(root, root / "shards"), options).read().items())


def test_finding_paths_does_not_grow_with_their_square(tmp_path, monkeypatch):
    calls, substitute = [], tables.re.sub
    monkeypatch.setattr("re.sub", lambda *args: calls.append(1) or substitute(*args))
    assert len(read_many_folders(tmp_path / "few", 30)) == 30
    for_few = len(calls)
    assert len(read_many_folders(tmp_path / "many", 120)) == 120
    assert len(calls) - for_few < 5 * for_few


@pytest.mark.parametrize("mark", ",/")
def test_one_long_cell_does_not_widen_every_row(tmp_path, mark):
    tracemalloc.start()
    items = read_many_folders(tmp_path, 100, f'"{f"x{mark}" * 70_000}"')
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(items) == 100 and peak < 10 * 2**20
