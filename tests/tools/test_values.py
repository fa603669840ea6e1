"""How the values of -p and -f are read: by a parameter's annotation, or else by its default."""

import re

import pytest
from tiny_notebooks import save

from nbhelpers.tools import runner
from nbhelpers.tools.cli import main

PARAMETERS = """
learning_rate = batch_size = mine = None
tag = "a=b"  # Try tag=c
flag = False
width = 1
sizes = [8]
shape = (1, 2)
rates = {"a": 1}
weights = {0: 1}
data: Optional[str] = None
patience: Optional[int] = None
splits: Optional[Union[str, dict]] = None
names: Optional[list[str]] = None
"""


@pytest.fixture
def injected(tmp_path, monkeypatch, capsys):
    """The values that `nbhelpers run` would give the notebook, or else its complaint."""

    def stop(jobs, *_):
        raise StopIteration(jobs[0].parameters)

    def injected(content, *words):
        (file := tmp_path / "p.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        notebook = save(tmp_path / "mine.ipynb", parameters=PARAMETERS)
        try:
            assert main(["run", notebook, "-f", str(file), *words]) == 2
        except StopIteration as reached:
            return reached.value
        return capsys.readouterr().err

    monkeypatch.setattr(runner, "run_jobs", stop)
    return injected


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("data: 2024\npatience: 007\nsplits: 1", {"data": "2024", "patience": 7, "splits": "1"}),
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
        ("data", "[ab]", "[ab]"),
        ("names", "[a, b]", ["a", "b"]),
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
        ("patience: many", "patience must be a number"),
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
