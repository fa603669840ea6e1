"""The lessons' copies for Colab and Kaggle, and the helpers that they carry."""

import base64
import io
import json
import lzma
import re
import sys
import zipfile

import nbformat
import papermill
import pytest
from conftest import ROOT, run
from tiny_notebooks import save

import nbhelpers
from nbhelpers.tools import lessons
from nbhelpers.tools.cli import main
from nbhelpers.tools.lessons import (
    PACKAGE,
    all_lessons,
    declared_parameters,
    parameters_of,
    read_notebook,
    tagged,
)

EXERCISE_MODULES = set(nbhelpers.exercises._MODULE_OF.values())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    assert main(["export", str(folder)]) == 0
    return folder


def helpers_cell(path):
    return next(cell for cell in read_notebook(path).cells if cell.id == "helpers")


def unpack(path, folder):
    archive = re.search(r'_archive = "(.*)"', helpers_cell(path).source)[1]
    zipfile.ZipFile(io.BytesIO(lzma.decompress(base64.b64decode(archive)))).extractall(folder)
    return folder


def test_lesson_3_carries_few_helpers(exported, tmp_path):
    assert len(helpers_cell(exported / "03_keras_fit.ipynb").source) < 60_000
    carried = {file.stem for file in unpack(exported / "03_keras_fit.ipynb", tmp_path).rglob("*")}
    assert len([name for name in carried if name in EXERCISE_MODULES]) == 1
    assert not carried & {"images", "tpu_check"}


def test_an_upload_has_a_doctor_and_says_what_it_lacks(exported, tmp_path):
    unpack(exported / "02_strategy.ipynb", tmp_path)
    python = [sys.executable, "-S"]  # Without site-packages, where the whole course is installed.
    done = run(*python, "-m", "nbhelpers", "doctor", "--json", cwd=tmp_path)
    assert "problems" in json.loads(done.stdout), done.stderr
    for words in ("run", "preflight a.keras"):
        done = run(*python, "-m", "nbhelpers", *words.split(), cwd=tmp_path)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert f"not the {words.split()[0]} command" in done.stderr
        assert "`nbhelpers export DIR --all-helpers`" in done.stderr
    for name in ("preflight", "load_images", "Checkpoints"):
        done = run(*python, "-c", f"from nbhelpers import {name}", cwd=tmp_path)
        assert re.search(f"SetupError: .* not {name}.*--all-helpers", done.stderr)


@pytest.mark.later_lesson
def test_each_lesson_can_import_what_it_uses_from_its_archive_alone(exported, tmp_path):
    backends = [file for file in PACKAGE.rglob("*.py") if "\ndef connect(" in file.read_text()]
    assert backends, "These are imported by a name that is worked out."
    for path in exported.iterdir():
        folder = unpack(path, tmp_path / path.stem)
        code = lessons.cells_of(read_notebook(path), "code")
        (folder / "lesson.txt").write_text("\n".join(c.source for c in code if c.id != "helpers"))
        commands = {file.stem for file in (folder / "nbhelpers" / "tools").iterdir()}
        assert commands == {"__init__", "cli", "doctor"}
        assert all((folder / file.relative_to(ROOT)).exists() for file in backends)
    done = run(sys.executable, ROOT / "tests" / "tools" / "import_alone.py", *tmp_path.iterdir())
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == [lesson.stem for lesson in all_lessons()]


def test_an_export_carries_the_files_that_its_modules_read(exported, tmp_path):
    unpack(exported / "10_preflight.ipynb", tmp_path)
    for pattern in ("**/*.json", "**/worker.py", "trace/on_*.py"):
        expected = {file.name for file in (ROOT / "tpu_check").glob(pattern)}
        assert {file.name for file in (tmp_path / "tpu_check").glob(pattern)} == expected != set()


def test_an_export_collapses_each_hidden_cell(tmp_path, monkeypatch):
    path = tmp_path / "01_mine.ipynb"
    save(path, "shown = 1", "saved = 1", parameters="# A comment.\n\nseed = 0  # Any number")
    parameters, _, last = (lesson := read_notebook(path)).cells
    last.metadata.tags = ["bookkeeping"]
    parameters.metadata.jupyter = last.metadata.jupyter = {"source_hidden": True}
    nbformat.write(lesson, path)
    monkeypatch.setattr(lessons, "all_lessons", lambda: [path])
    assert main(["export", str(tmp_path / "out")]) == 0

    helpers, parameters, shown, last = read_notebook(tmp_path / "out" / path.name).cells
    assert (shown.source, shown.metadata) == ("shown = 1", {})
    assert last.source == "# @title Record this run\nsaved = 1"
    assert 'seed = 0  # @param {"type": "integer"}' in parameters.source
    for cell in (helpers, parameters, last):
        assert cell.source.startswith("# @title ") and cell.source.count("@title") == 1
        assert cell.metadata.cellView == "form" and cell.metadata["_kg_hide-input"]


def test_the_committed_exports_are_current_and_small(exported):
    committed = ROOT / "notebooks" / "colab"
    assert {path.name for path in committed.iterdir()} == {path.name for path in all_lessons()}
    for path in exported.iterdir():
        assert path.read_text() == (committed / path.name).read_text(), "Run `make notebooks`."
        assert path.stat().st_size < 1_000_000


def test_all_helpers_carries_the_whole_source(tmp_path):
    assert main(["export", str(tmp_path / "all"), "1", "3", "--all-helpers"]) == 0
    [helpers] = {helpers_cell(path).source for path in (tmp_path / "all").iterdir()}
    check = "import subprocess; subprocess.run([sys.executable, '-Sm', 'nbhelpers', '--version'])"
    (tmp_path / "cell.py").write_text(f"{helpers}\n{check}")
    done = run(sys.executable, "-S", "cell.py", env={"TMPDIR": tmp_path}, cwd=tmp_path)
    assert done.stdout.strip() == nbhelpers.__version__, done.stderr
    [unpacked] = tmp_path.glob("*/nbhelpers")

    def sources(package):
        return {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}

    assert sources(unpacked) == sources(PACKAGE)


@pytest.mark.parametrize("lesson", all_lessons(), ids=lambda path: path.stem)
def test_an_export_is_ready_to_upload(exported, lesson):
    notebook, number = read_notebook(exported / lesson.name), int(lesson.name[:2])
    nbformat.validate(notebook)
    prose = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert re.findall(r"\]\((?!https://|data:image/png)[^)]*\)", prose) == []

    colab = notebook.metadata.get("colab", {})
    assert notebook.metadata.get("accelerator") == (None if number in (10, 12, 18) else "TPU")
    assert colab.get("gpuType") == (None if number in (10, 12, 18) else "V5E1")
    assert ("runtime_attributes" in colab) == (number in (1, 2, 3, 4, 5))

    [parameters] = tagged(notebook, "parameters")
    fields = dict(re.findall(r"(?m)^(\w+) = .*  # @param (.*)$", parameters.source))
    assert list(fields) == declared_parameters(lesson)
    assert list(papermill.inspect_notebook(str(exported / lesson.name))) == list(fields)
    for name, declared in parameters_of(read_notebook(lesson)).items():
        if declared.annotation == "Optional[str]":  # A text field, so that no quotes are needed.
            assert json.loads(fields[name]) == {"type": "string"}
    exec(parameters.source, {})


def test_a_repository_export_installs_from_it(tmp_path):
    assert main(["export", str(tmp_path), "1", "--repo", "owner/name"]) == 0
    text = json.dumps(read_notebook(tmp_path / "01_connect.ipynb"))
    assert "git+https://github.com/owner/name" in text
    assert "github/owner/name/blob/main/notebooks/colab/01_connect.ipynb" in text
    assert (
        "](https://colab.research.google.com/github/owner/name/blob/main/notebooks/colab/02_"
        in text
    )
    assert "kaggle.com/kernels/welcome" in text
    assert main(["export", str(tmp_path), "--repo", 'o/n"; import os']) == 2


def test_export_never_overwrites_edits(tmp_path):
    assert main(["export", str(tmp_path), "3"]) == main(["export", str(tmp_path), "3"]) == 0
    mine = tmp_path / "03_keras_fit.ipynb"
    mine.write_text(edited := mine.read_text().replace("epochs = 3", "epochs = 4"))
    assert main(["export", str(tmp_path), "3"]) == 2
    assert mine.read_text() == edited
