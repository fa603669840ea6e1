"""Lesson 22: its tables, folds and submissions, and whole competitions of each kind."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import cli
from hypothesis import given, settings
from hypothesis import strategies as st
from lesson_parts import command_for, results_of
from PIL import Image

import nbhelpers
from scripts.cells import run_cells

slow = pytest.mark.slow
RESNET = "hf://timm/resnet18.a1_in1k"
FILES = {
    "train.csv": 'id,text,label,a,b\n001,"Two lines,\na café; ""so""",NA,1,0\n002,b,no,0,1\n'
    "003,c,NA,1,1\n004,d,no,0,0\n005,e,NA,0,0\n006,f,no,1,0\n",
    "test.csv": "id,text\n010,x\n007,y\n",
    "sample_submission.csv": "id,label\n007,no\n010,no\n",
}


def prepared(folder, change=str, files=FILES, **parameters):
    """The lesson's variables after the cells that come before the model."""
    for name, text in files.items():
        saved = change(text)
        (folder / name).write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    names = {
        "np": np,
        "pd": pd,
        "Path": Path,
        "folder": folder,
        "source": "",
        "seed": 0,
        "folds": 2,
    }
    names |= {"input_column": "text", "target_columns": "label", "task": "class"}
    names |= {"group_column": None, "submission": "auto", "min_accuracy": None}
    return run_cells(22, "reader", "tables", "target", "form", "folds", **names | parameters)


@pytest.mark.parametrize(
    "change",
    [
        str,
        "\ufeff\n{}\n\n".format,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: re.sub(",(?!\n)", ";", text) + ";\n",
        lambda text: text.replace("id,", "id ,").replace(",no", ", no"),
    ],
)
def test_files_as_people_save_them_read_as_clean_ones(change, tmp_path):
    names = prepared(tmp_path, change)
    assert names["train"]["text"].iloc[0] == 'Two lines,\na café; "so"'
    assert (names["outputs"], list(names["test"]["id"])) == (["NA", "no"], ["007", "010"])
    assert names["truth"][:, 0].tolist() == [1, 0] * 3


@pytest.mark.parametrize(
    ("old", "new", "parameters", "said"),
    [
        ("", "", {"input_column": "review"}, "line 1, needs one column called 'review'"),
        ("d,no", "d,", {}, "train.csv, line 6: label is ''"),
        ("003,c", "003,c,c", {}, "line 5: it has 6 cells"),
        ("003,c", '003,"c', {}, "line 5: unexpected end"),
        ("007,no", "7,no", {}, "sample_submission.csv, line 2: id is '7'"),
        ("007,y", "010,y", {}, "test.csv, line 3: id is '010'"),
        ("no,0,0", 'no,"0,5",0', {"target_columns": "a", "task": "number"}, "line 6: a is '0,5'"),
        ("no,0,0", "no,2,0", {"target_columns": "a, b", "task": "labels"}, "must be 0 or 1"),
        ("", "", {"target_columns": ["a", "b"], "task": "labels"}, "asks for ['label']"),
        ("007,no", "007,No", {}, "are not spelt as the classes"),
        ("", "", {"target_columns": "id"}, "set it to 'number'"),
        ("", "", {"group_column": "label", "folds": 3}, "too few rows or groups"),
    ],
)
def test_a_fault_gets_its_cause_and_line(old, new, parameters, said, tmp_path):
    with pytest.raises(nbhelpers.DataError, match=re.escape(said)):
        prepared(tmp_path, lambda text: text.replace(old, new), **parameters)


@pytest.mark.parametrize(
    ("sample", "parameters", "expected"),
    [
        ("label\nno", {}, {"label": ["no", "NA"]}),
        ("label\n0.5", {}, {"label": [0.8, 0.1]}),
        ("NA\n0.5", {}, {"NA": [0.2, 0.9]}),
        ("label\nno", {"submission": "probabilities"}, {"label": [0.8, 0.1]}),
        ("no,NA\n0,0", {}, {"no": [0.8, 0.1], "NA": [0.2, 0.9]}),
        ("b,a\n0,0", {"task": "labels", "target_columns": "a,b"}, {"b": [1, 0], "a": [0, 1]}),
        (
            "b,a\n.5,0",
            {"task": "labels", "target_columns": "a,b"},
            {"b": [0.8, 0.1], "a": [0.2, 0.9]},
        ),
        ("tags\nNA no", {"task": "labels"}, {"tags": ["no", "NA"]}),
        (
            "b,a\n0,0",
            {"task": "number", "target_columns": "a,b"},
            {"b": [0.8, 0.1], "a": [0.2, 0.9]},
        ),
    ],
)
def test_the_submission_takes_the_samples_form(sample, parameters, expected, tmp_path):
    header, row = sample.split("\n")
    files = FILES | {"sample_submission.csv": f"id,{header}\n007,{row}\n010,{row}"}
    names = prepared(tmp_path, files=files, **parameters)
    columns = names["as_columns"](np.array([[0.2, 0.8], [0.9, 0.1]]))
    assert list(columns.to_dict("list").items()) == list(expected.items())


def test_one_column_of_0_and_1_is_one_label_and_not_two_tags(tmp_path):
    files = FILES | {"sample_submission.csv": "id,a\n007,0.5"}
    names = prepared(tmp_path, files=files, task="labels", target_columns="a")
    assert (names["outputs"], names["score_name"]) == (["a"], "mean AUC")


def test_without_test_csv_the_samples_ids_are_the_inputs(tmp_path):
    files = {name: FILES[name] for name in ("train.csv", "sample_submission.csv")}
    assert list(prepared(tmp_path, files=files, input_column="id")["test"]["id"]) == ["007", "010"]


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(2, 5), st.sampled_from(["class", "labels", "number"]))
def test_no_group_is_on_both_sides_of_a_fold(tmp_path_factory, seed, folds, task):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"text": "t", "label": random.integers(0, 3, 90)})
    table["patient"] = random.integers(0, 20, 90)
    files = FILES | {"train.csv": table.to_csv(), "sample_submission.csv": "id,label\n007,0"}
    options = {"task": task, "folds": folds, "group_column": "patient", "seed": seed}
    fold_of = prepared(tmp_path_factory.mktemp("groups"), files=files, **options)["fold_of"]
    assert set(fold_of) == set(range(folds))
    assert (pd.Series(fold_of).groupby(table["patient"]).nunique() == 1).all()


def write_photos(folder, asked):
    """Fashion-MNIST as files, with a score, tags and groups that we derive from each image."""
    fashion, count = nbhelpers.load_data("fashion_mnist"), 500
    images, classes = fashion.x_train[:count, ..., 0], fashion.y_train[:count]
    table = pd.DataFrame({"id": [f"{n % 400:04}" for n in range(count)]})
    table["brightness"], table["shop"] = images.mean(axis=(1, 2)), np.arange(count) // 10
    table["shoe"], table["top"] = (np.isin(classes, c) * 1 for c in ([5, 7, 9], [0, 2, 4, 6]))
    table["tags"] = [" ".join(t for t in ("shoe", "top") if row[t]) for _, row in table.iterrows()]
    for part, rows in (("train", table[:400]), ("test", table[400:])):
        (folder / f"{part}_images").mkdir(parents=True)
        for index, name in rows["id"].items():
            Image.fromarray(images[index]).save(folder / f"{part}_images" / f"{name}.png")
    table[:400].to_csv(folder / "train.csv", index=False)
    table[400:][["id"]].to_csv(folder / "test.csv", index=False)
    table[:399:-1][["id"]].assign(**asked).to_csv(folder / "sample_submission.csv", index=False)
    return table


def outputs_in(tmp_path):
    submitted, by_row = (
        pd.read_csv(tmp_path / "out" / "22_competition" / name, dtype={"id": str})
        for name in ("submission.csv", "out_of_fold.csv")
    )
    sample = pd.read_csv(tmp_path / "data" / "sample_submission.csv", dtype=str)
    assert list(submitted) == list(sample) and submitted["id"].equals(sample["id"])
    return submitted, by_row


@slow
def test_a_regression_on_images_with_groups(tmp_path):
    table = write_photos(tmp_path / "data", {"brightness": 0.0})
    options = {"data": tmp_path / "data", "model_preset": RESNET, "input_column": "id"}
    options |= {"target_columns": "brightness", "task": "number", "group_column": "shop"}
    results = results_of(22, tmp_path / "out", **options)
    assert results["out_of_fold_score"] < 0.9 * results["baseline_score"]
    submitted, by_row = outputs_in(tmp_path)
    assert list(by_row) == ["id", "fold", "brightness"]
    assert (by_row["fold"].groupby(table["shop"][:400]).nunique() == 1).all()
    assert np.corrcoef(submitted["brightness"], table["brightness"][:399:-1])[0, 1] > 0.5

    next((tmp_path / "out").glob("*/folds-*/1.npz")).unlink()
    again = results_of(22, tmp_path / "out", **options)
    assert (results["folds_trained"], again["folds_trained"]) == ([0, 1, 2], [1])
    assert outputs_in(tmp_path)[0].equals(submitted)

    for folder in ("train_images", "test_images"):
        (tmp_path / "data" / folder / "0003.png").unlink()
    refused = cli(*command_for(22, tmp_path / "out", **options))
    assert "train.csv, line 5: id is '0003'" in refused.stdout


@slow
@pytest.mark.parametrize("asked", [{"top": 0.5, "shoe": 0.5}, {"tags": "top"}], ids=str)
def test_several_labels(asked, tmp_path):
    write_photos(tmp_path / "data", asked)
    options = {"data": tmp_path / "data", "model_preset": RESNET, "input_column": "id"}
    results = results_of(
        22, tmp_path / "out", target_columns=",".join(asked), task="labels", **options
    )
    assert results["out_of_fold_score"] > 0.7 > results["baseline_score"] == 0.5
    assert list(outputs_in(tmp_path)[1]) == [
        "id",
        "fold",
        *(asked if "top" in asked else ["shoe", "top"]),
    ]
