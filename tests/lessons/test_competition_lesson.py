"""Lesson 22: its tables, folds and submissions, and whole competitions of each kind."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import cli
from hypothesis import given, settings
from hypothesis import strategies as st
from lesson_parts import cells_before_the_model, command_for, in_one_process, results_of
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
    """The lesson's variables after the cells that need no model."""
    for name, text in files.items():
        saved = change(text)
        (folder / name).write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    given = {"data": folder, "folds": 2, "input_column": "text", "target_columns": "label"}
    cells = "job", "folder", "reader", "tables", "target", "form", "score", "finder"
    names = cells_before_the_model(22, *cells, **given | parameters)
    names["job"].reads_text = True
    return run_cells(22, "folds", **names)


@pytest.mark.parametrize(
    "change",
    [
        str,
        "\ufeff\n{}\n\n".format,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: re.sub(",(?!\n)", ";", text) + ";\n",
        lambda text: re.sub(",(?!\n)", "\t", text),
        lambda text: text.replace("id,", "id ,").replace(",no", ", no"),
        lambda text: text.replace("id,text", "ID,TEXT").replace("label,", "Label,"),
        lambda text: text.replace("010,x", "010,"),
    ],
)
def test_files_as_people_save_them_read_as_clean_ones(change, tmp_path):
    names = prepared(tmp_path, change)
    assert names["train"]["text"].iloc[0] == 'Two lines,\na café; "so"'
    assert (names["job"].outputs, list(names["test"]["id"])) == (["NA", "no"], ["007", "010"])
    assert names["truth"].tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    ("old", "new", "parameters", "said"),
    [
        ("", "", {"input_column": "review"}, "needs one column called 'review'"),
        ("d,no", "d,", {}, "train.csv, line 6: label is ''"),
        ("d,no", "d,No.", {}, "line 6: label is 'No.', which other rows spell another way"),
        ("d,no", "d,NA NO", {"task": "labels"}, "line 6: label is 'NA NO', which other rows"),
        ("010,x", "010,x,x", {}, "Expected 2 fields in line 2, saw 3"),
        ("010,x", "010", {}, "test.csv, line 2, has fewer cells"),
        ("003,c", "003", {}, "train.csv, line 5, has fewer cells"),
        ("003,c", '003,"c', {}, "unexpected end"),
        ("007,no", "7,no", {}, "sample_submission.csv, line 2: id is '7'"),
        ("007,y", "010,y", {}, "test.csv, line 3: id is '010'"),
        ("no,0,0", 'no,"0,5",0', {"target_columns": "a", "task": "number"}, "line 6: a is '0,5'"),
        ("no,0,0", "no,2,0", {"target_columns": "a, b", "task": "labels"}, "must be 0 or 1"),
        ("", "", {"target_columns": "a, b"}, "line 5: a is '1', and exactly one of"),
        ("", "", {"target_columns": ["a", "b"], "task": "labels"}, "asks for ['label']"),
        ("007,no", "007,No", {}, "do not show what is wanted"),
        ("", "", {"target_columns": "id"}, "set task to 'number'"),
        ("", "", {"group_column": "label", "folds": 3}, "too few different rows or groups"),
        ("", "", {"models_from": "nowhere"}, "There is no nowhere/models.json"),
    ],
)
def test_a_fault_gets_its_cause_and_line(old, new, parameters, said, tmp_path):
    with pytest.raises(nbhelpers.DataError, match=re.escape(said)):
        prepared(tmp_path, lambda text: text.replace(old, new), **parameters)


@pytest.mark.parametrize(("second", "said"), [('"{}', "by line 22"), ('{}"', "line 2, opens a")])
def test_stray_quotes_in_a_tsv_swallow_no_rows(second, said, tmp_path):
    rows = [{0: '"{}', 20: second}.get(n, "{}").format(f"text {n}") + "\tno" for n in range(40)]
    with pytest.raises(nbhelpers.DataError, match=said):
        prepared(tmp_path, files=FILES | {"train.csv": "\n".join(["text\tlabel", *rows])})


def competition(targets, header, *rows):
    """Six training rows with these targets in turn, and a sample with these answers."""
    train = pd.DataFrame({"text": [*"abcdef"], **{k: np.resize(v, 6) for k, v in targets.items()}})
    sample = f"id,{header}\n007,{rows[0]}\n010,{rows[-1]}"
    return FILES | {"train.csv": train.to_csv(index=False), "sample_submission.csv": sample}


FRAUD, BINARY = {"label": ["fraud", "legit"]}, {"label": ["0", "1"]}
TWO, ONE_LABEL = {"a": [1, 0], "b": [0, 1]}, {"task": "labels"}
LABELS, CHANCES = {"submission": "labels"}, {"submission": "probabilities"}
FIRST, SECOND = [0.2, 0.9], [0.8, 0.1]


@pytest.mark.parametrize(
    ("targets", "sample", "parameters", "expected"),
    [
        (FRAUD, ["label", "legit"], {}, [["legit", "fraud"]]),
        (FRAUD, ["is_fraud", "0.5"], {}, [FIRST]),
        (FRAUD, ["isFraud", "0"], CHANCES, [FIRST]),
        (FRAUD, ["is_fraud", "0"], LABELS, [[0, 1]]),
        (FRAUD, ["label", "0.5"], {"positive_class": "fraud"}, [FIRST]),
        (FRAUD, ["LEGIT,Fraud", "0,0"], {}, [SECOND, FIRST]),
        ({"label": ["No", "Yes"]}, ["label", "No"], CHANCES, [SECOND]),
        (BINARY, ["target", "0.5"], {}, [SECOND]),
        (BINARY, ["target", "0", "1"], LABELS, [["1", "0"]]),
        ({"label": ["0", "1", "0.0", "1.0"]}, ["target", "0"], LABELS, [["1", "0"]]),
        (BINARY, ["target", ""], ONE_LABEL, [[0, 1]]),
        (BINARY, ["target", "0.5"], ONE_LABEL, [FIRST]),
        (TWO, ["b,a", "0.5,0.5"], {}, [SECOND, FIRST]),
        (TWO, ["b,a", "0,0"], LABELS, [[1, 0], [0, 1]]),
        (TWO, ["winner", "a"], {}, [["b", "a"]]),
        (TWO, ["b,a", "0,1"], ONE_LABEL | LABELS, [[1, 0], [0, 1]]),
        (TWO, ["b,a", ".5,0"], ONE_LABEL, [SECOND, FIRST]),
        (TWO, ["b,a", "0,0"], {"task": "number"}, [SECOND, FIRST]),
        ({"label": ["x y", "x", "y"]}, ["tags", "x y"], ONE_LABEL, [["y", "x"]]),
    ],
)
def test_the_submission_takes_the_samples_form(targets, sample, parameters, expected, tmp_path):
    files = competition(targets, *sample)
    names = prepared(tmp_path, files=files, target_columns=list(targets), **parameters)
    table = names["as_columns"](np.transpose([FIRST, SECOND])[:, : len(names["job"].outputs)])
    assert list(table) == sample[0].split(",") and table.T.to_numpy().tolist() == expected


@pytest.mark.parametrize(
    ("targets", "sample", "parameters", "said"),
    [
        (BINARY, ["target", "0"], {}, "Set submission"),
        (BINARY, ["target", "0.0"], ONE_LABEL, "Set submission"),
        (BINARY, ["target", "0", "1"], {}, "Set submission"),
        (TWO, ["a,b", "0,0"], ONE_LABEL, "Set submission"),
        (TWO, ["a,b", "0,1"], ONE_LABEL, "Set submission"),
        (FRAUD, ["target", "0.5"], {}, "Set positive_class"),
        (FRAUD, ["not_fraud", "0.5"], {}, "Set positive_class"),
        (FRAUD, ["target", "0"], LABELS, "Set positive_class"),
        (BINARY, ["target", "0.5"], {"positive_class": 2}, "Set positive_class"),
        ({"label": [*"xyz"]}, ["label", "0.5"], {}, "One column cannot hold"),
    ],
)
def test_it_stops_and_asks_where_it_would_have_to_guess(
    targets, sample, parameters, said, tmp_path
):
    files = competition(targets, *sample)
    with pytest.raises(nbhelpers.DataError, match=said):
        prepared(tmp_path, files=files, target_columns=list(targets), **parameters)


def test_without_test_csv_the_samples_ids_are_the_inputs(tmp_path):
    files = {name: FILES[name] for name in ("train.csv", "sample_submission.csv")}
    assert list(prepared(tmp_path, files=files, input_column="ID")["test"]["ID"]) == ["007", "010"]


def test_images_are_found_through_a_linked_folder(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
    for name in ("007", "010"):
        Image.new("L", (2, 2)).save(tmp_path / "elsewhere" / f"{name}.png")
    (tmp_path / "data" / "test").symlink_to(tmp_path / "elsewhere")
    names = prepared(tmp_path / "data", input_column="id")
    found = names["paths_of"](names["test"], "test")
    assert list(found) == sorted(map(str, tmp_path.resolve().glob("elsewhere/*")))


@pytest.mark.parametrize(
    ("device", "preset", "tokens", "epochs"),
    [("cpu", "auto", 256, 3), ("cpu", "quick", 64, 2), ("tpu", "auto", 256, 3)],
)
def test_own_data_gets_real_settings_unless_it_asks_for_a_trial(device, preset, tokens, epochs):
    runtime = SimpleNamespace(device=device, preset="quick" if device == "cpu" else "full")
    names = cells_before_the_model(22, "job", data="mine", preset=preset, settings=runtime)
    assert (names["numbers"]["tokens"], names["numbers"]["epochs"]) == (tokens, epochs)


@settings(max_examples=15)
@given(
    st.integers(0, 99),
    st.integers(2, 4),
    st.sampled_from(["class", "labels", "number"]),
    st.sampled_from([None, "patient"]),
)
def test_no_group_or_input_is_on_both_sides_of_a_fold(tmp_path_factory, seed, folds, task, group):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"text": random.integers(0, 400, 120), "label": random.integers(0, 3, 120)}
    )
    table["patient"] = random.integers(0, 60, 120)
    files = FILES | {"train.csv": table.to_csv(), "sample_submission.csv": "id,label\n007,0"}
    options = {"task": task, "folds": folds, "group_column": group, "seed": seed}
    fold_of = prepared(tmp_path_factory.mktemp("groups"), files=files, **options)["fold_of"]
    assert set(fold_of) == set(range(folds)) and table["text"].duplicated().any()
    for column in filter(None, ("text", group)):
        assert (pd.Series(fold_of).groupby(table[column]).nunique() == 1).all()


def test_two_texts_in_either_order_share_a_fold(tmp_path):
    rows = [f"{a},{b},{a > b}" for n in range(30) for a, b in ((n, n + 50), (n + 50, n))]
    files = {"train.csv": "\n".join(["a,b,label", *rows]), "test.csv": "id,a,b\n1,2,3"}
    files["sample_submission.csv"] = "id,label\n1,True"
    fold_of = prepared(tmp_path, files=files, input_column="a, b")["fold_of"]
    assert fold_of[::2].tolist() == fold_of[1::2].tolist() and fold_of.mean() == 0.5


def test_rows_that_the_sample_does_not_ask_for_are_counted(tmp_path, capsys):
    prepared(tmp_path, files=FILES | {"test.csv": FILES["test.csv"] + "011,z\n"})
    assert "1 test rows are not in the sample" in capsys.readouterr().out


def write_competition(folder, table, test_rows, sample):
    folder.mkdir()
    table = table.rename_axis("id").reset_index()
    table[test_rows:].to_csv(folder / "train.csv", index=False)
    table[:test_rows].filter(regex="id|text").to_csv(folder / "test.csv", index=False)
    table[:test_rows][["id"]].assign(**sample).to_csv(folder / "sample_submission.csv", index=False)


@slow
def test_two_texts_are_compared_and_the_kept_models_predict_the_same_again(tiny_presets, tmp_path):
    """Neither text alone says anything about the class, which is whether they share a colour."""
    random = np.random.default_rng(0)
    first, second = random.choice(["red", "green"], (2, 400))
    table = pd.DataFrame({"text_a": [f"{colour} {n}" for n, colour in enumerate(first)]})
    table = table.assign(text_b=second, same=(first == second) * 1, other=(first != second) * 1)
    table.loc[0, "text_b"] = ""
    write_competition(tmp_path / "data", table, 40, {"same": 0.5, "other": 0.5})
    shutil.copytree(tmp_path / "data", tmp_path / "hidden", ignore=lambda *_: ["train.csv"])
    shutil.copytree(tiny_presets / "bert", tmp_path / "bert")

    given = {"data": "data", "model_preset": "bert", "folds": 2, "epochs": 50}
    given |= {
        "input_column": "text_a, text_b",
        "target_columns": "same,other",
        "learning_rate": 3e-3,
    }
    show = "results, (settings.folder / 'submission.csv').read_text()"
    edits = [
        ["activation=None", "activation=None, dropout=0.3"],
        ["weight_decay=0.01", "weight_decay=0.1"],
    ]
    trained, resumed, *edited = in_one_process(
        22,
        tmp_path,
        *[{"parameters": given, "show": show}] * 2,
        *({"parameters": given, "edit": e, "until": "estimate", "show": "to_train"} for e in edits),
    )
    assert trained[0]["out_of_fold_score"] > 0.9 > 0.6 > trained[0]["baseline_score"]
    assert (trained[0]["folds_trained"], resumed[0]["folds_trained"]) == ([0, 1], [])
    assert edited == [[0, 1]] * 2 and resumed[1] == trained[1]

    in_one_process(22, tmp_path, {"parameters": given})
    shutil.rmtree(tmp_path / "bert")
    earlier = {"data": "hidden", "models_from": "outputs/22_competition"}
    places = "outputs", "outputs", "elsewhere"  # In its own folder, it must not retire the models.
    runs = [{"parameters": earlier | {"output_dir": place}, "show": show} for place in places]
    for results, submitted in in_one_process(22, tmp_path, *runs):
        assert results["folds_trained"] == [] and submitted == trained[1]


@slow
@pytest.mark.parametrize("group", [None, "shop"])
def test_15000_classes_take_little_memory(group, tiny_presets, tmp_path):
    rows = np.arange(50_100)
    table = pd.DataFrame({"text": [f"red {n}" for n in rows], "label": rows % 15_000})
    write_competition(tmp_path / "data", table.assign(shop=rows // 2), 100, {"label": 0})
    given = {"data": "data", "model_preset": tiny_presets / "bert", "group_column": group}
    given |= {"input_column": "text", "target_columns": "label", "epochs": 1, "batch_size": 512}
    show = "__import__('resource').getrusage(0).ru_maxrss * 1024, list(by_row), len(submitted)"
    [(peak, columns, count)] = in_one_process(22, tmp_path, {"parameters": given, "show": show})
    assert peak < 4e9 and (columns, count) == (["id", "fold", "predicted"], 100)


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
    options |= {
        "preset": "quick",
        "target_columns": "brightness",
        "task": "number",
        "group_column": "shop",
    }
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

    earlier = {"data": tmp_path / "data", "models_from": tmp_path / "out" / "22_competition"}
    assert results_of(22, tmp_path / "out", **earlier)["folds_trained"] == []
    assert pd.read_csv(earlier["models_from"] / "submission.csv", dtype={"id": str}).equals(
        submitted
    )

    (tmp_path / "data" / "train_images" / "0303.png").unlink()
    refused = cli(*command_for(22, tmp_path / "out", **options))
    assert "train.csv, line 305: id is '0303'" in refused.stdout


@slow
@pytest.mark.parametrize("asked", [{"top": 0.5, "shoe": 0.5}, {"tags": "top"}], ids=str)
def test_several_labels(asked, tmp_path):
    write_photos(tmp_path / "data", asked)
    options = {"data": tmp_path / "data", "model_preset": RESNET, "input_column": "id"}
    results = results_of(
        22,
        tmp_path / "out",
        target_columns=",".join(asked),
        task="labels",
        preset="quick",
        **options,
    )
    assert results["out_of_fold_score"] > 0.7 > results["baseline_score"] == 0.5
    assert list(outputs_in(tmp_path)[1]) == [
        "id",
        "fold",
        *(asked if "top" in asked else ["shoe", "top"]),
    ]
