"""No patient is both trained and validated on."""

import numpy as np
import pytest
from image_checks import PETS, X, classes_of, competition, folders, load, sizes  # noqa: F401
from image_folders import write_files, write_records

from nbhelpers import DataError

# ruff: noqa: F811 (The fixture `load` is imported.)
PATIENTS = [row % 10 for row in range(40)]
CLASSES = [PETS[patient] for patient in PATIENTS]
ROWS = [f"{pet},{patient}" for pet, patient in zip(CLASSES, PATIENTS, strict=True)]


def in_folders(root, pattern):
    names = [pattern.format(pet=CLASSES[n], patient=f"p{PATIENTS[n]}", n=n) for n in range(40)]
    return write_files(root / "d", names, X)


def in_a_table_of_folders(root):
    lines = [f"{row},{pet}" for row, pet in enumerate(CLASSES)]
    (in_folders(root, "{patient}/{n}.png") / "labels.csv").write_text("\n".join(["id,y", *lines]))
    return root / "d"


def in_an_npz(root):
    np.savez(root / "d.npz", x=X[:40], y=CLASSES, patient=PATIENTS)
    return root / "d.npz"


LAYOUTS = {
    "column": (lambda root: competition(root, ROWS, "label,PATIENT"), "patient", None),
    "folders in classes": (
        lambda root: in_folders(root, "{pet}/{patient}/{n}.png"),
        "folder",
        None,
    ),
    "classes in folders": (
        lambda root: in_folders(root, "{patient}/{pet}/{n}.png"),
        "folder",
        "train=*",
    ),
    "table of folders": (in_a_table_of_folders, "folder", None),
    "records": (
        lambda root: write_records(root / "a.tfrec", X[:40], label=CLASSES, patient_id=PATIENTS),
        "patient_id",
        None,
    ),
    "npz": (in_an_npz, "patient", None),
}


def patients_in(images, split):
    row_of = {pixels.tobytes(): row for row, pixels in enumerate(X[:40])}
    rows = [
        row_of[x[..., 0].tobytes()] for x, _ in images.splits[split].examples().as_numpy_iterator()
    ]
    assert [images.class_names[y] for y in images.splits[split].labels] == [
        CLASSES[n] for n in rows
    ]
    return {PATIENTS[row] for row in rows}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_stops_and_then_holds_out_whole_groups(tmp_path, load, layout):
    write, name, splits = LAYOUTS[layout]
    with pytest.raises(DataError, match=f'group_column="{name}".* "none"'):
        load(data := write(tmp_path), splits=splits)
    images = load(data, splits=splits, group_column=name)
    trained, held = patients_in(images, "train"), patients_in(images, "validation")
    assert (len(trained), len(held), len(trained | held)) == (8, 2, 10)
    assert set(images.splits["validation"].labels) == {0, 1}

    ungrouped = load(data, splits=splits, group_column="none")
    assert sizes(ungrouped) == sizes(images) and ungrouped.fingerprint != images.fingerprint


def test_the_seed_chooses_the_groups(tmp_path, load):
    root = competition(tmp_path, ROWS, "label,Owner")
    first, again, other = (
        classes_of(load(root, seed=seed, group_column="owner"), "validation") for seed in (0, 0, 1)
    )
    assert first == again != other


def test_patients_are_not_taken_for_classes(tmp_path, load):
    with pytest.raises(DataError, match=r'for the inner, "train=\./\*"'):
        load(in_folders(tmp_path, "{patient}/{pet}/{n}.png"), group_column="folder")


def test_no_question_where_no_patient_can_leak(tmp_path, load):
    one_each = [f"{pet},{row}" for row, pet in enumerate(PETS)]
    assert sizes(load(competition(tmp_path / "a", one_each, "label,patient")))["validation"] == 2
    split = [f"{row},{'val' if row.endswith('9') else 'train'}" for row in ROWS]
    assert sizes(load(competition(tmp_path / "b", split, "label,patient,split")))["validation"] == 4


@pytest.mark.parametrize(
    ("rows", "header", "message"),
    [
        (ROWS, "label,patient_id", "Did you mean 'patient_id'"),
        ([*ROWS, "cat,"], "label,patient", r"train/p40\.png has no patient"),
        ([f"{pet},{pet}" for pet in PETS], "label,patient", "2 whole groups"),
        ([f"{pet},1" for pet in PETS], "label,patient", "2 whole groups"),
        (["cat,1,train", "dog,2,train", "cat,1.0,val"], "label,patient,split", "1 are each in two"),
    ],
)
def test_groups_that_cannot_be_kept_whole_are_refused(tmp_path, load, rows, header, message):
    with pytest.raises(DataError, match=message):
        load(competition(tmp_path, rows, header), group_column="patient")


@pytest.mark.parametrize("source", ["table", "folders"])
def test_a_patient_in_two_of_the_readers_own_splits_stops_it(tmp_path, load, source):
    places = [("cat", 1, "train"), ("cat", 2, "train"), ("dog", 3, "train"), ("dog", 4, "train")]
    places += [("cat", 1, "val"), ("dog", 5, "val")]
    if source == "table":
        rows = [f"{pet},{n},{split}" for pet, n, split in places]
        root = competition(tmp_path, rows, "label,patient,split")
        splits = None
    else:
        root = folders(tmp_path, *(f"{split}/{pet}/p{n}" for pet, n, split in places))
        splits = "train=train, validation=val"
    with pytest.raises(DataError, match="Your splits share a"):
        load(root, splits=splits)
    assert sizes(load(root, splits=splits, group_column="none"))["validation"]


def test_a_patients_visits_are_not_taken_for_groups(tmp_path, load):
    root = folders(tmp_path, *(f"{PETS[n]}/p{n}/visit{visit}" for n in range(4) for visit in "12"))
    with pytest.raises(DataError, match="two depths"):
        load(root, group_column="folder")
