"""The README's snippets and commands, run as they are written."""

import json
import re
import sys
from pathlib import Path

import pytest
from conftest import ROOT, run

from scripts.cells import twin_of

README = (ROOT / "README.md").read_text()
SNIPPETS = re.findall(r"(?s)```python\n(.*?)```\s+```text\n(.*?)```", README)


def test_every_snippet_shows_its_result_and_the_first_is_from_lesson_3():
    assert len(SNIPPETS) == README.count("```python") == 2
    _, lines = SNIPPETS[0][0].split("\n\n", 1)
    assert any(cell.source.startswith(lines) for cell in twin_of(3).cells)


@pytest.mark.later_lesson
@pytest.mark.parametrize(("code", "shown"), SNIPPETS, ids=["lesson 3", "preflight"])
def test_a_snippet_prints_what_is_shown(code, shown):
    done = run(sys.executable, "-c", code)
    assert done.returncode == 0, done.stderr
    assert set(shown.splitlines()) - set(done.stdout.splitlines()) <= {"  ..."}


@pytest.mark.later_lesson
def test_papermill_and_nbval_work_as_typed(tmp_path):
    [commands] = re.findall(r"(?s)```sh\n(source .*?)```", README)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "notebooks").mkdir()
    for lesson in re.findall(r"notebooks/\S+", commands):
        (tmp_path / lesson).write_bytes((ROOT / lesson).read_bytes())
    done = run("bash", "-ec", commands, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    trained, served = (
        json.loads(Path(tmp_path, "outputs", name, "results.json").read_text())
        for name in ("03_keras_fit", "06_cpu_inference")
    )
    assert (served["model"], served["steps"]) == ("mlp", 0)
    assert served["test_accuracy"] == pytest.approx(trained["test_accuracy"], abs=1e-6)
