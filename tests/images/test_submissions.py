"""The submission that a competition wants back."""

import numpy as np
import pytest
from image_checks import PETS, X, Y, competition, folders, load, rows_of  # noqa: F401
from image_folders import write_competition, write_files, write_records

from nbhelpers import DataError, ParameterError

# ruff: noqa: F811 (The fixture `load` is imported.)
CHANCES = np.array([[0.25, 0.75], [0.875, 0.125]])
OF_FIRST, OF_SECOND = [["0.25"], ["0.875"]], [["0.75"], ["0.125"]]


def written(images, tmp_path, **options):
    images.submission.write(tmp_path / "out.csv", CHANCES, **options)
    return [row[1:] for row in rows_of(tmp_path / "out.csv")[1:]]


def test_it_has_the_samples_columns_rows_and_ids(tmp_path, load, capsys):
    images = load(write_competition(tmp_path / "d", X[:60], Y[:60], X[60:64]))
    assert "from train_images/ in train.csv" in capsys.readouterr().out
    images.submission.write(tmp_path / "out", np.eye(10)[:4])
    answers = [[f"{row:05d}", images.class_names[row]] for row in (3, 2, 1, 0)]
    assert rows_of(tmp_path / "out") == [["Image_ID", "Label"], *answers]


@pytest.mark.parametrize(
    ("sample", "submission", "answers"),
    [
        ("id,label\na,cat\nb,cat", "auto", [["dog"], ["cat"]]),
        ("id,label\na,N/A\nb,0.5", "auto", OF_SECOND),
        ("id,label\na,.5\nb,.5", "labels", [["dog"], ["cat"]]),
        ("ID,DOG,CAT\nb,0,0\na,0,0", "auto", [["0.125", "0.875"], ["0.75", "0.25"]]),
        ("id,dog,cat\na,.5,.5\nb,.5,.5", "labels", [["1", "0"], ["0", "1"]]),
    ],
)
def test_what_it_holds(tmp_path, load, sample, submission, answers):
    images = load(competition(tmp_path, PETS, sample=sample))
    assert written(images, tmp_path, submission=submission) == answers


@pytest.mark.parametrize("cell", ["0", "0.0", "1", ""])
@pytest.mark.parametrize("classes", [["0", "1"], ["cat", "dog"]])
def test_two_classes_and_a_sample_of_zeros_need_submission(tmp_path, load, classes, cell):
    root = competition(tmp_path, classes * 3, sample=f"id,label\na,{cell}\nb,{cell}")
    with pytest.raises(ParameterError, match='Set submission="probabilities"'):
        load(root, submission="auto")
    undecided = load(root)
    with pytest.raises(ParameterError, match='Set submission="probabilities"'):
        undecided.submission.kind("auto")
    assert written(undecided, tmp_path, submission="labels") == [[classes[1]], [classes[0]]]
    assert written(load(root, submission="probabilities"), tmp_path) == OF_SECOND


@pytest.mark.parametrize("column", ["is_fraud", "isFraud", "FRAUD", "fraud_probability"])
def test_a_column_that_names_a_class_gets_its_probability(tmp_path, load, column, capsys):
    root = competition(tmp_path, ["fraud", "legit"] * 3, sample=f"id,{column}\na,0.5\nb,0.5")
    images = load(root)
    assert "that of 'fraud'" in capsys.readouterr().out
    assert written(images, tmp_path) == OF_FIRST
    assert written(images, tmp_path, submission="labels") == [["0"], ["1"]]


@pytest.mark.parametrize("column", ["is_fraudulent", "not_fraud"])
def test_a_column_that_names_neither_class_is_refused(tmp_path, load, column):
    sample = f"id,{column}\na,0.5\nb,0.5"
    with pytest.raises(DataError, match="probability of fraud or of legit"):
        load(competition(tmp_path, ["fraud", "legit"] * 3, sample=sample), submission="auto")
    assert written(load(competition(tmp_path, "010101", sample=sample)), tmp_path) == OF_SECOND


@pytest.mark.parametrize(
    ("sample", "submission", "message"),
    [
        ("id,label\na,x\nc,x", "auto", r"Line 3 of .*submission\.csv: the id 'c'"),
        ("id,label\na,x\na,x", "auto", "Line 3 .* the same id"),
        ("id,x,y,pug\na,0,0,0", "auto", "differ: pug, z"),
        ("id,label\na,67.75", "auto", "For an amount"),
        ("id,label\na,0", "auto", 'submission="labels" to write x, y, z'),
        ("id,label\na,x", "probabilities", "One column cannot hold all"),
    ],
)
def test_a_sample_that_cannot_be_filled_in_is_named(tmp_path, load, sample, submission, message):
    with pytest.raises((DataError, ParameterError), match=message):
        load(competition(tmp_path, "xyz" * 3, sample=sample), submission=submission)


def test_class_folders_with_a_sample(tmp_path, load):
    root = write_files(folders(tmp_path, "train/cat", "train/dog"), ["test/1.png", "test/2.png"], X)
    (root / "sampleSubmission.csv").write_text("id,label\n1,0.5\n2,0.5\n")
    assert written(load(root), tmp_path) == OF_SECOND


def test_ids_in_test_records_make_a_submission(tmp_path, load):
    write_records(tmp_path / "d" / "train.tfrec", X[:10], label=[3, 4] * 5)
    write_records(tmp_path / "d" / "test.tfrec", X[:2], id=["007", "b"])
    load(tmp_path / "d").submission.write(tmp_path / "out", np.eye(2))
    assert rows_of(tmp_path / "out") == [["id", "label"], ["007", "3"], ["b", "4"]]
    write_records(tmp_path / "d" / "test.tfrec", X[:2], id=["b", "b"])
    with pytest.raises(DataError, match="the same id"):
        load(tmp_path / "d")
