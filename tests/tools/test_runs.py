"""Runs and sweeps: what is refused, how a failure is reported, and who owns an output folder."""

import fcntl
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest
from conftest import CLEAN_ENVIRONMENT, cli
from nbformat.v4 import new_code_cell, new_notebook
from tiny_notebooks import parsed, save, without_kernels

import nbhelpers
from nbhelpers.ownership import say
from nbhelpers.tools import jobs
from nbhelpers.tools.cli import main
from nbhelpers.tools.kernel import execute

PARAMETERS = """
output_dir = "outputs"
device = "cpu"
replicas = 8
learning_rate = batch_size = checkpoint_dir = None
tag = "a"
sizes = [8]
"""


@pytest.fixture(autouse=True)
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(save("mine.ipynb", "'starter'", parameters=PARAMETERS))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run 3 -p epoch 1", "Did you mean 'epochs'"),
        ("run 03 -p epochs 0", "1 or more"),
        ("run 03_keras_fit -p epochs many", "not 'many'"),
        ("run 01 -p epochs 1", "No parameter is called 'epochs'"),
        ("run 03_keras_fitt", "Did you mean '03_keras_fit'"),
        ("run 23", "number from 0 to 22"),
        (f"run {__file__}", "not a Jupyter notebook"),
        ("sweep mine.ipynb -p batch_size 8 0", "batch_size must be .*not 0"),
        (
            "sweep mine.ipynb -p batch_size 8 12 -p replicas 4 8",
            "12 does not divide.*multiple of 8",
        ),
        ("sweep mine.ipynb -p tag a b -p checkpoint_dir saved", "cannot share a checkpoint_dir"),
        ("sweep mine.ipynb -p tga a b", "Did you mean 'tag'"),
        ("sweep mine.ipynb -p sizes [1,2] 3", "sizes is '3'"),
        ("sweep mine.ipynb -p tag", "one or more values"),
        ("sweep mine.ipynb -p tag a b --jobs 0", "1 or more"),
        (f"sweep mine.ipynb -p tag {'a ' * 1001}", "1,001 combinations"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_usage_starts_no_run(capsys, words, message):
    assert main([*words.split(), "--out", "out"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()


def test_a_failure_is_named_and_kept_and_the_rest_run(capsys):
    text = "2024 {x} \"<b>\" 'é' \\n"
    save("a <i>.ipynb", "raise KeyError('<script>')")
    save("dead.ipynb", "import os; os._exit(1)")
    checks = f"assert (batch_size, tag) == (2, {text!r}) and output_dir.endswith('out {{put}}')"
    speaks = f"from {say.__module__} import say; say('Understood')"
    save("mine {1}.ipynb", checks, speaks, "raise SystemExit(0)", "1 / 0", parameters=PARAMETERS)
    notebooks = ["a <i>.ipynb", "dead.ipynb", "mine {1}.ipynb"]
    values = ["-p", "batch_size", "2", "-p", "tag", text]
    assert main(["run", *notebooks, *values, "--out", "out {put}", "--jobs", "3"]) == 1

    said, out = capsys.readouterr().out, Path("out {put}")
    assert "FAILED in cell [1] (raise KeyError" in said and "Memory may have run out" in said
    assert re.search(r"\[3/3\] +Understood", said) and re.search(r"mine \{1\} +ok", said)
    assert "KeyError" in (out / "a <i>" / "a <i>.ipynb").read_text()
    assert "import os" not in str(nbformat.read(out / "dead" / "dead.ipynb", 4).metadata)
    page = parsed(out / "index.html")
    assert not page.select("script, i") and list(out.rglob(".notices")) == []
    assert [(out / unquote(link["href"])).exists() for link in page.select("a")] == [True] * 3


def test_a_sweep_survives_a_failure_and_then_runs_what_is_missing(monkeypatch, capsys):
    def figures(_, values):
        ran.append(rate := values["learning_rate"])
        if rate == broken:
            raise RuntimeError("Kernel died")
        score = rate + values["batch_size"] / 1000  # The test figures favour the other end.
        return {"validation_accuracy": score, "test_accuracy": 1 - score, "history": {"loss": [1]}}

    without_kernels(monkeypatch, figures)
    words = (
        "sweep mine.ipynb -p learning_rate 1e-1 0.1 0.5 -p batch_size 8 16 -p tag ../x --out out"
    )
    ran, broken = [], 0.5
    assert main(words.split()) == 1
    assert capsys.readouterr().out.count("Left out learning_rate=0.5") == 2
    assert ran == [0.1, 0.1, 0.5, 0.5]

    ran, broken = [], None
    assert main(words.split()) == 0
    assert "4 combinations, of which 2 are already done" in capsys.readouterr().out
    assert ran == [0.5, 0.5] and len(parsed("out/index.html").select("li")) == 4
    assert Path("out/compare.png").read_bytes().startswith(b"\x89PNG")
    assert main(["compare", "out", "--json"]) == 0
    assert [run["name"] for run in json.loads(capsys.readouterr().out)] == [
        f"learning_rate={rate} batch_size={size}" for rate in (0.5, 0.1) for size in (16, 8)
    ]


def test_a_sweep_does_not_repeat_what_another_finished_meanwhile(monkeypatch):
    def figures(_, values):
        ran.append(values["tag"])
        if ran == ["a"]:
            assert main([*words, "b"]) == 0
        return {}

    ran, words = [], ["sweep", "mine.ipynb", "--out", "out", "-p", "tag"]
    without_kernels(monkeypatch, figures)
    assert main([*words, "a", "b"]) == 0
    assert ran == ["a", "b"]


def is_locked(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def test_a_run_locks_only_its_own_folder_and_an_edit_does_not_reach_it(notebook, monkeypatch):
    def figures(executed, _):
        notebook.write_text(notebook.read_text().replace("starter", "edited"))
        locked = list(filter(is_locked, Path.cwd().glob("out/*/mine")))
        seen.append((locked == [executed.parent], "starter" in executed.read_text()))
        return {}

    seen = []
    without_kernels(monkeypatch, figures)
    assert main(["sweep", "mine.ipynb", "-p", "tag", "a", "b", "--out", "out"]) == 0
    assert seen == [(True, True)] * 2


def test_a_folder_in_use_is_refused_and_the_index_keeps_other_runs(monkeypatch, capsys):
    without_kernels(monkeypatch, lambda *_: {})
    (earlier := Path("out/03_keras_fit")).mkdir(parents=True)
    (earlier / "results.json").write_text('{"format_version": 1, "lesson": "03_keras_fit"}')
    (folder := Path("out/mine")).mkdir()
    fcntl.flock(owner := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    assert main(["run", "mine.ipynb", "--out", "out"]) == 2
    assert "Another run is using" in capsys.readouterr().err
    with pytest.raises(nbhelpers.ParameterError, match="Another run is using"):
        nbhelpers.start("mine", {"device": "cpu", "output_dir": "out"})
    os.close(owner)
    assert list(folder.iterdir()) == []
    assert main(["run", "mine.ipynb", "--out", "out"]) == 0
    assert [each.text for each in parsed("out/index.html").select("h2")] == ["03_keras_fit", "mine"]


def test_notebooks_of_one_name_each_get_a_folder(monkeypatch):
    without_kernels(monkeypatch, lambda *_: {})
    assert main(["run", save("a/same.ipynb", "1"), save("b/same.ipynb", "2"), "--out", "out"]) == 0
    links = {link.text: link["href"] for link in parsed("out/index.html").select("a")}
    assert links == {"a: same": "a/same/same.html", "b: same": "b/same/same.html"}
    assert parsed("out/a/same/same.html").nav.a["href"] == "../../index.html"


@pytest.mark.parametrize(
    "name",
    ["index.html", "mine/mine.ipynb", "mine/results.json", "mine/mine.html", "mine/run.json"],
)
def test_a_run_overwrites_nothing_of_a_readers(notebook, capsys, name):
    Path("out/mine").mkdir(parents=True)
    Path("out", name).write_bytes(content := notebook.read_bytes())
    assert main(["run", "mine.ipynb", "--out", "out"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert Path("out", name).read_bytes() == content


def test_an_answer_in_a_runs_notebook_is_kept(monkeypatch):
    without_kernels(monkeypatch, lambda *_: {})
    executed = Path("outputs/mine/mine.ipynb")
    for answer in ("starter", "my answer", "starter"):
        assert main(["run", "mine.ipynb"]) == 0
        executed.write_text(executed.read_text().replace("starter", answer))
    [kept] = executed.parent.glob("*kept*")
    assert "my answer" in kept.read_text()


def test_runs_cannot_share_a_chip(monkeypatch, capsys):
    monkeypatch.setattr(jobs, "find_chip", lambda: "v5e")
    assert main(["run", "mine.ipynb", save("other.ipynb", "1"), "--jobs", "2"]) == 2
    assert "one process at a time" in capsys.readouterr().err


@pytest.mark.later_lesson
def test_a_notebook_executes_without_a_run_folder(tmp_path):
    source = "import os; print(os.getenv('NBHELPERS_RUN_FOLDER'))"
    execute(new_notebook(cells=[new_code_cell(source)]), tmp_path / "done.ipynb", {})
    assert nbformat.read("done.ipynb", 4).cells[0].outputs[0].text == "None\n"


@pytest.mark.later_lesson
def test_a_folder_that_the_locale_cannot_spell_gets_a_message():
    Path("p.yaml").write_text("output_dir: résultats", encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    done = cli("run", "mine.ipynb", "-f", "p.yaml", env=ascii_only)
    assert (done.returncode, "Set LANG" in done.stderr) == (2, True), done.stderr


def test_a_read_only_folder_gets_a_message(capsys, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not bind root.
    assert main(["run", "mine.ipynb"]) == 2
    assert "read-only" in capsys.readouterr().err


@pytest.mark.later_lesson
def test_a_full_disk_gets_a_message():
    done = subprocess.run(
        [sys.executable, "-B", "-m", "nbhelpers", "run", "mine.ipynb"],
        env=CLEAN_ENVIRONMENT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "Free some space" in done.stdout
