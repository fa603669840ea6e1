"""How runs are ranked, the page that lists them, and when a sweep's results are out of date."""

import json
import re
import shutil

import pytest
from tiny_notebooks import HOSTILE, parsed, save, without_kernels

import nbhelpers
from nbhelpers.tools import pages
from nbhelpers.tools.cli import main


def write_runs(top, *runs, **shared):
    """As plain papermill leaves them."""
    for number, figures in enumerate(runs):
        (top / str(number)).mkdir(parents=True)
        results = {"format_version": 1, "lesson": "mine", **shared}
        (top / str(number) / "results.json").write_text(json.dumps(results | figures))


def scored(metric, *scores, **more):
    return [{"metric": metric, "out_of_fold_score": score, **more} for score in scores]


@pytest.mark.parametrize(
    ("runs", "order"),
    [
        ([{"validation_accuracy": n / 4, "test_accuracy": 1 - n / 4} for n in (1, 3, 2)], "120"),
        ([{"test_accuracy": 0.9}, {"validation_loss": 2}, {"validation_loss": 1}], "210"),
        (scored("accuracy", 0.6, 0.8, 0.7), "120"),
        (scored("RMSE", 0.7, 0.8, 0.6), "201"),
        (scored("log loss", 0.7, 0.8, 0.6, higher_is_better=False), "201"),
        ([{"test_accuracy": 0.5, "test_loss": 2}, {"test_accuracy": 0.9, "test_loss": 1}], None),
        (scored("accuracy", 0.6) + scored("mean AUC", 0.8), None),
    ],
)
def test_runs_are_ranked_only_by_a_validation_score(tmp_path, capsys, runs, order):
    write_runs(tmp_path, *runs)
    assert main(["compare", str(tmp_path)]) == 0
    assert ("not ranked" in capsys.readouterr().out) == (order is None)
    page = parsed(tmp_path / "index.html")
    assert "".join(link["href"][0] for link in page.select("li a")) == (order or "01")
    assert [entry.a["href"][0] for entry in page.select("li.best")] == list(order or "")[:1]


def test_the_page_shows_what_ran_as_text_and_failures_first(tmp_path):
    asked = [{"steps_per_execution": count, "tag": f"{HOSTILE}$x^{count}$"} for count in (1, 500)]
    write_runs(
        tmp_path,
        {"parameters": asked[0], "steps_per_execution": 1, "validation_accuracy": 0.5},
        {"parameters": asked[1], "steps_per_execution": 93, "validation_accuracy": 0.75},
        {"validation_accuracy": 0.99},
        history={"loss": [2, 1]},
    )
    (tmp_path / "2" / "results.json").rename(tmp_path / "2" / "results.previous.json")
    (tmp_path / "3").mkdir()
    record = {"name": "broken", "status": 1, "error": HOSTILE, "left": ""}
    (tmp_path / "3" / "run.json").write_text(json.dumps(record))
    assert main(["compare", str(tmp_path)]) == 0

    page = parsed(tmp_path / "index.html")
    _, failed, best, _ = entries = page.select("li")
    states = ["unfinished", "failed", "ok, the best", "ok"]
    assert [entry.strong.text for entry in entries] == states and failed.pre.text == HOSTILE
    for text in ("steps_per_execution: 93 (asked 500)", HOSTILE, "validation accuracy: 0.7500"):
        assert text in best.text
    assert (tmp_path / page.img["src"]).is_file() and not page.select("script, i")


def test_compare_takes_released_results_and_spares_a_readers_chart(tmp_path, capsys):
    shared = {"format_version": 1, "lesson": "03", "history": {"loss": [1]}}
    runs = [{"test_accuracy": 0.5}, {"test_accuracy": 0.9, "backend": "jax"}, {"format_version": 2}]
    for number, figures in enumerate(runs):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "results.json").write_text(json.dumps(shared | figures))
    (tmp_path / "compare.png").write_text("mine")
    assert main(["compare", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert re.findall(r"(?m)^backend=(\w+)", said) == ["tensorflow", "jax"]
    assert "The runs are not ranked" in said and "newer nbhelpers" in said
    assert (tmp_path / "compare.png").read_text() == "mine"


def test_runs_that_were_trained_differently_are_flagged(tmp_path):
    ours = {"format_version": 1, "device": "cpu", "replicas": 1, "backend": "tensorflow"}
    ours |= {"examples_per_second": 10, "test_accuracy": 0.9}
    changes = {"backend": "jax", "learning_rate": 1, "epochs": 2, "steps_per_execution": 3}
    (tmp_path / "a.json").write_text(json.dumps(ours | changes))
    (tmp_path / "b.json").write_text(json.dumps({k: ours[k] for k in ours if k != "backend"}))
    flagged = [run["differs_in"] for run in nbhelpers.compare_results(ours, [tmp_path])]
    assert flagged == [list(changes), []]


def test_compare_spares_a_readers_page(tmp_path, capsys):
    write_runs(tmp_path, {})
    (tmp_path / "index.html").write_text("mine")
    assert main(["compare", str(tmp_path)]) == 0
    assert "There is no page" in capsys.readouterr().out
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Returns the widths that were run. Each run adds to a log that its code names."""

    def figures(_, values):
        ran.append(values["width"])
        with open("log.txt", "a") as log:
            log.write("ran")
        return {"validation_accuracy": values["width"] / 10}

    def sweep(*words):
        ran.clear()
        assert main(["sweep", "mine.ipynb", "--out", "out", "-p", "width", *words]) == 0
        return ran

    ran = []
    monkeypatch.chdir(tmp_path)
    without_kernels(monkeypatch, figures)
    monkeypatch.setattr(pages, "write_page", lambda *_: None)  # The slowest part of such a run.
    parameters = "width = 0\ndata = 'photos'\nlabels = None\ntable = 'own.csv'\nseparator = '/'"
    code = "import helper\nread('named.csv'), open('log.txt', 'a')"
    save("mine.ipynb", code, parameters=parameters)
    (tmp_path / "photos" / "cats").mkdir(parents=True)
    for name in ("photos/cats/1.png", "own.csv", "named.csv", "helper.py", "a.rec", "log.txt"):
        (tmp_path / name).write_text("1")
    return sweep


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        *((name, []) for name in ("photos/cats/1.png", "photos/cats/2.png", "own.csv")),
        *((name, []) for name in ("named.csv", "helper.py")),
        ("b.rec", ["-p", "data", "*.rec"]),
    ],
)
def test_a_sweep_runs_again_when_what_it_read_has_changed(sweep, tmp_path, changed, words):
    assert sweep("1", "2", *words) == [1, 2]
    assert sweep("1", "2", *words) == []
    (tmp_path / changed).write_text("2")
    assert sweep("1", *words) == [1]
    states = [each.text for each in parsed(tmp_path / "out" / "index.html").select("li strong")]
    assert states == ["outdated", "ok, the best"]


def test_data_that_was_only_copied_or_that_holds_the_sweep_is_unchanged(sweep, tmp_path):
    assert sweep("1") == [1]
    shutil.copytree(tmp_path / "photos", tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "photos")
    (tmp_path / "copy").rename(tmp_path / "photos")
    assert sweep("1") == []
    assert sweep("2", "-p", "data", "out") == [2]
    assert sweep("2", "-p", "data", "out") == []
