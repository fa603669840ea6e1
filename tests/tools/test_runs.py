"""Parameter files, sweeps, comparisons, and who owns an output folder."""

import json
import os
import re
import resource
import subprocess
import sys

import nbformat
import pytest
from conftest import CLEAN_ENVIRONMENT, cli
from test_resuming import owned_by_another_process

import nbhelpers
from nbhelpers import ParameterError
from nbhelpers.tools import runner
from nbhelpers.tools.cli import main
from nbhelpers.tools.kernel import execute
from nbhelpers.tools.pages import write_page

PARAMETERS = 'output_dir = "outputs"\nlearning_rate = None\nbatch_size = None\nreplicas = 8\n'
PARAMETERS += (
    'device = "cpu"\ncheckpoint_dir = None\ntag = "a"\nmine = None\nflag = False\nwidth = 1'
)
PARAMETERS += '\nsizes = [8]\nshape = (1, 2)\nrates = {"a": 1}\nweights = {0: 1}\nsplits: str | dict | None = None'
# The validation figures favour the high rate, and the test figures the low one.
WRITES_RESULTS = """
import json, os, pathlib
from nbhelpers.runtime.ownership import say
say(f"Understood {tag}")
assert not (learning_rate == 0.5 and os.path.exists(f"{output_dir}/../broken"))
results = dict(format_version=1, lesson="mine", history={"loss": [1, learning_rate or 0]})
results.update(validation_accuracy=(learning_rate or 0) + (batch_size or 0) / 1000)
results.update(test_accuracy=1 - results["validation_accuracy"])
pathlib.Path(output_dir, "mine", "results.json").write_text(json.dumps(results))
"""


def write_notebook(path, source=WRITES_RESULTS):
    parameters = nbformat.v4.new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})
    cells = [parameters, nbformat.v4.new_code_cell(source)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


@pytest.fixture
def notebook(tmp_path):
    return write_notebook(tmp_path / "mine.ipynb")


@pytest.fixture
def injected(notebook, tmp_path, monkeypatch, capsys):
    """The values that `nbhelpers run` would give the notebook, or else its complaint."""

    def stop(jobs, _):
        raise StopIteration(jobs[0].parameters)

    def injected(content, *words):
        (tmp_path / "p.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        try:
            assert main(["run", str(notebook), "-f", str(tmp_path / "p.yaml"), *words]) == 2
        except StopIteration as reached:
            return {name: value for name, value in reached.value.items() if name != "output_dir"}
        return capsys.readouterr().err

    monkeypatch.setattr(runner, "check_jobs", stop)
    return injected


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("learning_rate: 1e-3", {"learning_rate": 0.001}),
        ("tag: 007\nmine: 007\nwidth: 007", {"tag": "007", "mine": "007", "width": 7}),
        ("tag: no\nflag: Yes\nmine: true", {"tag": "no", "flag": True, "mine": True}),
        ("tag: 2026-12-25\nmine: 1:30", {"tag": "2026-12-25", "mine": "1:30"}),
        (
            "mine: '3'\nbatch_size:\nlearning_rate: null",
            {"mine": "3", "batch_size": None, "learning_rate": None},
        ),
        ("mine: [1e-3, a, {b: 2}]", {"mine": [0.001, "a", {"b": 2}]}),
        ("\ufeff---\r\n# Mine\r\n\r\nbatch_size : 64  # Big\r\n", {"batch_size": 64}),
        ('{"batch_size": 64, "tag": "é"}'.encode("utf-16"), {"batch_size": 64, "tag": "é"}),
    ],
)
def test_a_parameter_file(injected, content, values):
    assert injected(content) == values


def test_the_command_line_overrides_the_file_and_keeps_text(injected):
    assert injected("tag: b\nwidth: 2", "-p", "tag", "007") == {"tag": "007", "width": 2}


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("sizes", "[64, 32]", [64, 32]),
        ("sizes", "[]", []),
        ("sizes", "['a (1 2)', -1]", ["a (1 2)", -1]),
        ("sizes", "None", None),
        ("shape", "[1e-3,'7', None]", [0.001, "7", None]),
        ("rates", '{"a":2, b: [true]}', {"a": 2, "b": [True]}),
        ("mine", "[[1], [2]]", [[1], [2]]),
        ("splits", "{train: a, test: b}", {"train": "a", "test": "b"}),
        ("mine", "[ab]*.png", "[ab]*.png"),
        ("tag", "[64, 32]", "[64, 32]"),
    ],
)
def test_a_list_or_mapping_on_the_command_line(injected, name, text, value):
    assert injected("width: 1", "-p", name, text)[name] == value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        *(("sizes", text, "as [64, 32]") for text in ("64", "64,32", "[64,", "{a: 1}", "")),
        *(("sizes", text, "as [64, 32]") for text in ("[64 32]", "[64; 32]", "[(1, 2), (3, 4)]")),
        ("shape", "(64, 32)", "as [64, 32]"),
        ("rates", "{a=1}", "as {a: 1, b: 2}"),
        ("rates", "[1]", "as {a: 1, b: 2}"),
        ("rates", "{a:1}", "space after the colon"),
        ("weights", "{0: 2}", "keys would arrive as text"),
    ],
)
def test_a_faulty_list_or_mapping_is_refused(injected, name, text, message):
    assert message in injected("width: 1", "-p", name, text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("width: 1\nwidth: 2", "Line 2 .* sets width again"),
        ("Batch_Size: 64", "Did you mean 'batch_size'"),
        ("learning_rate: 0,001", "not '0,001'"),
        ("width: 1,000", "with no comma"),
        ("batch_size=64", "`epochs: 3`"),
        ("", "sets no parameters"),
        ("tag: a\n\twidth: 2", "indent with spaces"),
        ("tag: a\n  width 2", "runs on into the next line"),
        ("tag: \u201ca\u201d", "curly quotes"),
        ("tag: é".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_faulty_parameter_file_is_named(injected, content, message):
    assert re.search(message, injected(content))


def test_papermills_reading_of_a_rate_is_accepted(configure):
    assert configure(learning_rate="1e-3").parameters["learning_rate"] == 0.001


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-p batch_size 8 0", "batch_size=0 cannot work"),
        ("-p batch_size 8 12 -p replicas 4 8", "batch_size=12 replicas=8 cannot work.*Use 8 or 16"),
        ("-p width 1 2 -p checkpoint_dir saved", "cannot share a checkpoint_dir"),
        ("-p widht 1 2", "Did you mean 'width'"),
        ("-p sizes [1,2] 3", "sizes is '3'"),
        ("-p width", "one or more values"),
        ("-p width 1 2 --jobs 0", "1 or more"),
    ],
)
def test_a_sweep_checks_every_combination_first(notebook, tmp_path, capsys, words, message):
    assert main(["sweep", str(notebook), *words.split(), "--out", str(tmp_path / "out")]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


@pytest.mark.later_lesson
def test_a_sweep_survives_a_failure_and_then_runs_what_is_missing(notebook, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "broken").touch()
    words = ["sweep", notebook, "-p", "learning_rate", "1e-1", 0.1, 0.5, "-p", "batch_size", 8, 16]
    first = cli(*words, "-p", "tag", "../x", "--out", out, "--jobs", 2)
    assert first.returncode == 1, first.stderr
    assert first.stdout.count("Left out learning_rate=0.5") == 2
    assert "Understood ../x" in first.stdout
    done = {path: path.stat().st_mtime_ns for path in out.rglob("results.json")}

    (out / "broken").unlink()
    second = cli(*words, "-p", "tag", "../x", "--out", out)
    assert second.returncode == 0, second.stdout + second.stderr
    assert "4 combinations, of which 2 are already done" in second.stdout
    assert {path: path.stat().st_mtime_ns for path in done} == done and len(done) == 2
    assert "Ranked by validation accuracy" in second.stdout
    assert (out / "index.html").read_text().count("<li ") == 4
    assert (out / "compare.png").read_bytes().startswith(b"\x89PNG")

    assert main(["compare", str(out), "--json"]) == 0
    assert [run["name"] for run in json.loads(capsys.readouterr().out)] == [
        f"learning_rate={rate} batch_size={size}" for rate in (0.5, 0.1) for size in (16, 8)
    ]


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


def test_a_history_by_step_is_stored_by_epoch(configure):
    results = nbhelpers.save_results(configure(), steps_per_epoch=2, history={1: 4, 2: 2, 3: 1})
    assert results["history"] == {"epoch": [1, 2], "loss": [3, 1]}


def test_the_index_keeps_earlier_lessons_and_a_lock_ends_with_its_owner(notebook, tmp_path, capsys):
    (earlier := tmp_path / "out" / "03_keras_fit").mkdir(parents=True)
    (earlier / "results.json").write_text('{"format_version": 1, "lesson": "03_keras_fit"}')
    (folder := tmp_path / "out" / "mine").mkdir()
    command = ["run", str(notebook), "--out", str(tmp_path / "out")]
    with owned_by_another_process(folder):
        assert main(command) == 2
        assert "Another run is using" in capsys.readouterr().err
        with pytest.raises(ParameterError, match="Another run is using"):
            nbhelpers.configure("mine", device="cpu", output_dir=tmp_path / "out")
    assert list(folder.iterdir()) == []
    assert main(command) == 0
    assert re.search("(?s)03_keras_fit.*mine", (tmp_path / "out" / "index.html").read_text())


@pytest.mark.parametrize(
    "name", ["index.html", "mine/mine.ipynb", "mine/results.json", "mine/mine.html"]
)
def test_a_run_overwrites_nothing_of_a_readers(notebook, tmp_path, capsys, name):
    (tmp_path / "out" / "mine").mkdir(parents=True)
    (tmp_path / "out" / name).write_bytes(content := notebook.read_bytes())
    assert main(["run", str(notebook), "--out", str(tmp_path / "out")]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "out" / name).read_bytes() == content


def test_a_notebook_may_end_itself_early(tmp_path):
    notebook = nbformat.read(write_notebook(tmp_path / "mine.ipynb", "raise SystemExit(0)"), 4)
    notebook.cells.append(nbformat.v4.new_code_cell("1 / 0"))
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    assert main(["run", str(tmp_path / "mine.ipynb"), "--out", str(tmp_path / "out")]) == 0


def test_a_page_collapses_hidden_source_and_shows_its_output(tmp_path):
    hidden = {"jupyter": {"source_hidden": True}}
    cells = [
        nbformat.v4.new_code_cell("shown_code"),
        nbformat.v4.new_markdown_cell("hidden prose", metadata=hidden),
        nbformat.v4.new_code_cell("hidden_code", metadata={"tags": ["bookkeeping"], **hidden}),
    ]
    cells[-1].outputs = [nbformat.v4.new_output("stream", text="its output")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "mine.ipynb")
    write_page(tmp_path / "mine.ipynb")
    page = (tmp_path / "mine.html").read_text()
    prose, code = re.findall(r"(?s)<details>(.*?)</details>", page)
    assert "hidden prose" in prose
    assert code.startswith("<summary>Record this run</summary>") and "hidden_code" in code
    assert "shown_code" in page.partition("<details>")[0]
    assert "its output" in page.rpartition("</details>")[2]
    assert "max-width: 64rem" in page.partition("</head>")[0]


@pytest.mark.later_lesson
def test_a_notebook_executes_without_a_run_folder(tmp_path):
    source = "import os; print(os.getenv('NBHELPERS_RUN_FOLDER'))"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    execute(notebook, tmp_path / "mine.ipynb", {})
    assert nbformat.read(tmp_path / "mine.ipynb", 4).cells[0].outputs[0].text == "None\n"


@pytest.mark.later_lesson
def test_a_folder_that_the_locale_cannot_spell_gets_a_message(notebook, tmp_path):
    (tmp_path / "p.yaml").write_text("output_dir: résultats", encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    done = cli("run", notebook, "-f", "p.yaml", env=ascii_only, cwd=tmp_path)
    assert (done.returncode, "Set LANG" in done.stderr) == (2, True), done.stderr


def test_a_read_only_folder_gets_a_message(notebook, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not bind root.
    assert main(["run", str(notebook), "--out", str(tmp_path / "out")]) == 2
    assert "read-only" in capsys.readouterr().err


@pytest.mark.later_lesson
def test_a_full_disk_gets_a_message(notebook, tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-m", "nbhelpers", "run", notebook, "--out", tmp_path / "out"],
        env=CLEAN_ENVIRONMENT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "Free some space" in done.stdout
