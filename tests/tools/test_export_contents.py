"""An export holds what its notebook needs and no more, and runs in an empty folder."""

import json
import os
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from conftest import run
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output, new_raw_cell
from papermill.parameterize import parameterize_notebook
from tiny_notebooks import save

from nbhelpers.tools.cli import main
from nbhelpers.tools.lessons import read_notebook, tagged

PRIVATE = "someone-private"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(words):
    return main(["export", *words.split()])


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def test_only_listed_metadata_stays():
    folds = {"tags": ["a"], "cellView": "form", "_kg_hide-output": True}
    traces = dict.fromkeys(("id", "outputId", "_uuid", "unheard_of"), PRIVATE)
    traces |= {name: {"user": PRIVATE} for name in ("executionInfo", "colab", "papermill")}
    traces["execution"] = {"iopub.status.busy": PRIVATE}
    code = new_code_cell("# @title A", id=PRIVATE, outputs=[new_output("stream", text=PRIVATE)])
    code.metadata = folds | traces | {"jupyter": {"source_hidden": True, "by": PRIVATE}}
    code["unheard_of"] = PRIVATE
    picture = {"image/png": "AAAA"}
    prose = new_markdown_cell("![](attachment:a%20b.png)", metadata=traces)
    prose.attachments = {"a b.png": picture, f"{PRIVATE}.png": picture}
    raw = new_raw_cell("b", metadata={"format": "text/latex"} | traces)
    about = {name: {"value": PRIVATE} for name in ("widgets", "papermill", "vscode", "kaggle")}
    about["colab"] = {"authorship_tag": PRIVATE, "provenance": [PRIVATE], "mount_file_id": PRIVATE}
    about["language_info"] = {"name": "python", "version": PRIVATE}
    save("mine.ipynb", code, prose, raw, authors=[{"name": PRIVATE}], accelerator="GPU", **about)

    assert export("out mine.ipynb") == 0
    assert PRIVATE not in Path("out/mine.ipynb").read_text()
    nbformat.validate(notebook := read_notebook(Path("out/mine.ipynb")))
    _, code, prose, raw = notebook.cells
    assert code.metadata == folds | {"jupyter": {"source_hidden": True}, "_kg_hide-input": True}
    assert (prose.attachments, raw.metadata) == ({"a b.png": picture}, {"format": "text/latex"})
    assert (notebook.metadata.accelerator, notebook.metadata.colab) == ("TPU", {"gpuType": "V5E1"})


@pytest.mark.parametrize("pulled_to", ["out/mine", ".", None])
def test_a_notebook_from_kaggle_loses_its_machine_and_not_its_data(pulled_to, capsys):
    old = {"accelerator": "nvidiaTeslaT4", "dockerImageVersionId": 30787, "isGpuEnabled": True}
    save("mine.ipynb", "1", kaggle=old | {"dataSources": [{"sourceId": 5, "sourceType": "x"}]})
    pulled = {"id_no": 7, "docker_image": "old", "enable_gpu": True, "keywords": ["gpu"]}
    pulled |= {"code_file": "mine.ipynb", "dataset_sources": ["me/photos"]}
    if pulled_to:
        write({f"{pulled_to}/kernel-metadata.json": json.dumps(pulled)})
    assert export("out mine.ipynb --kaggle me") == 0
    assert "kaggle" not in read_notebook(Path("out/mine/mine.ipynb")).metadata
    metadata = json.loads(Path("out/mine/kernel-metadata.json").read_text())
    assert not {"id_no", "docker_image", "keywords"} & metadata.keys()
    assert (metadata["enable_gpu"], metadata["machine_shape"]) == (False, "TpuV5E8")
    assert metadata["dataset_sources"] == (["me/photos"] if pulled_to else [])
    assert ("had 1 data source" in capsys.readouterr().out) == (not pulled_to)


def test_a_new_export_keeps_what_the_reader_added_to_kaggles_file():
    save("mine.ipynb", "1")
    assert export("out mine.ipynb --kaggle me") == 0
    file, added = Path("out/mine/kernel-metadata.json"), {"keywords": ["nlp"], "docker_image": "a"}
    file.write_text(json.dumps(json.loads(file.read_text()) | added))
    assert export("out mine.ipynb --kaggle me") == 0
    assert json.loads(file.read_text()).items() >= added.items()


def computed(notebook):
    names = {}
    for cell in notebook.cells:
        if cell.id != "helpers":
            exec(cell.source, names)
    return names["batch_size"], names["rate"]


@pytest.mark.parametrize(
    "cells",
    [
        ["batch_size = 32\nrate = 0.001 * batch_size / 32"],
        ["batch_size = rate = 32"],
        ["batch_size = 32\nrate = 1\nbatch_size *= 2"],
        ["batch_size = 32\nrate = 1\nif rate:\n    batch_size = 8"],
        ["def scaled():\n    return batch_size / 32\nbatch_size: int = 32\nrate = scaled()"],
        ["batch_size = 32", "rate = batch_size / 32"],
        ["batch_size = 32", "batch_size = 8\nrate = batch_size"],
    ],
)
def test_values_are_those_of_papermill(cells):
    save("mine.ipynb", *(new_code_cell(cell, metadata={"tags": ["parameters"]}) for cell in cells))
    original = read_notebook(Path("mine.ipynb"))
    original.metadata.papermill = {}
    injected = parameterize_notebook(original, {"batch_size": 1024}, False, "", "python3", "python")
    assert export("out mine.ipynb -p batch_size 1024") == 0
    assert computed(read_notebook(Path("out/mine.ipynb"))) == computed(injected)


def test_a_local_default_is_replaced_and_not_uploaded():
    save("mine.ipynb", parameters=f"data: str = '/home/{PRIVATE}/photos'  # Mine")
    assert export("out mine.ipynb -p data /kaggle/input/photos") == 0
    [cell] = tagged(read_notebook(Path("out/mine.ipynb")), "parameters")
    assert cell.source == 'data: str = "/kaggle/input/photos"  # Mine'


def test_a_form_field_stays_on_the_line_that_counts():
    field = '  # @param {"type": "integer"}'
    save("mine.ipynb", parameters=f"batch_size = 32{field}\nrate = batch_size / 32")
    assert export("a mine.ipynb -p batch_size 64") == export("b a/mine.ipynb -p batch_size 96") == 0
    notebook = read_notebook(Path("b/mine.ipynb"))
    lines = tagged(notebook, "parameters")[0].source.splitlines()
    assert [line for line in lines if "@param" in line] == [f"batch_size = 96{field}"]
    assert computed(notebook) == (96, 1)


@pytest.mark.parametrize("options", ["", "--kaggle me"])
def test_a_name_belongs_to_the_notebook_that_was_exported_under_it(options, capsys):
    save("a/mine.ipynb", "first = 1")
    save("b/mine.ipynb", "second = 1")
    assert export(f"out a/mine.ipynb b/mine.ipynb {options}") == 2
    assert export(f"out a/mine.ipynb {options}") == 0
    assert export(f"out b/mine.ipynb {options}") == 2
    assert "export of another notebook" in capsys.readouterr().err
    [exported] = Path("out").rglob("*.ipynb")
    assert "first = 1" in exported.read_text()
    save("a/mine.ipynb", "edited = 1")
    assert export(f"out a/mine.ipynb {options}") == 0
    assert "edited = 1" in exported.read_text()


def test_names_that_kaggle_takes_for_one_are_refused():
    save("my_net.ipynb", "1")
    save("My-net.ipynb", "2")
    assert [export(f"out {name}.ipynb --kaggle me") for name in ("my_net", "My-net")] == [0, 2]


def test_an_export_with_no_origin_is_replaced_by_its_lesson_alone():
    assert export("out 1") == 0
    old = read_notebook(file := Path("out/01_connect.ipynb"))
    del old.metadata["nbhelpers_origin"]
    nbformat.write(old, file)
    save("01_connect.ipynb", "1")
    assert (export("out 01_connect.ipynb"), export("out 1")) == (2, 0)


def test_two_clones_give_the_same_export():
    for clone in (PRIVATE, "other"):
        save(f"{clone}/mine.ipynb", "import utils")
        write({f"{clone}/utils.py": "x = 1"})
        assert export(f"{clone}/out {clone}/mine.ipynb") == 0
    assert Path(PRIVATE, "out/mine.ipynb").read_text() == Path("other/out/mine.ipynb").read_text()


PROJECT = {
    "utils.py": 'from nets.small import SIZE\nNAME = \'é"""\\\\\'\n',
    "nets/__init__.py": "",
    "nets/small.py": "from . import parts\nfrom .deep.more import ONE\nSIZE = parts.TWO + ONE\n",
    "nets/parts.py": "TWO = 2\r\n",
    "nets/deep/more.py": "ONE = 1",
    "nets/unused.py": PRIVATE,
    "scripts/job.py": "import beside\nopen('job.txt', 'w').write(beside.WORD)",
    "scripts/beside.py": "WORD = 'ran'",
    "magic.py": "FROM_RUN = 4",
    "src/late.py": "FIVE = 5",
    "named.py": "SIX = 6",
    "tasks/__main__.py": "import os, listed as other",
    "listed.py": "",
    "plugins/first.py": "",
    "made.py": PRIVATE,
    "unused.py": PRIVATE,
}
USES = [
    "%%time\nimport utils\n# import unused",
    "%run magic.py\n!python scripts/job.py",
    "import subprocess, sys\nsubprocess.run([sys.executable, '-u', '-m', 'tasks'], check=True)",
    "%%writefile made.py\nSEVEN = 7",
    "import importlib, sys\nsys.path.append('src')\nimport late, made",
    "six = importlib.import_module('named').SIX",
    "name = 'first'\nimportlib.import_module(f'plugins.{name}')",
    "assert (utils.SIZE, FROM_RUN, late.FIVE, six, made.SEVEN) == (3, 4, 5, 6, 7)",
    "assert utils.NAME == 'é' + '\"' * 3 + chr(92)",
]


def test_the_readers_modules_arrive(tmp_path):
    write({f"project/{name}": text for name, text in PROJECT.items()})
    save("project/mine.ipynb", *USES)
    assert export("first project/mine.ipynb") == 0
    shutil.rmtree("project")
    assert export("empty first/mine.ipynb") == 0  # An export of it keeps them.
    assert PRIVATE not in Path("empty/mine.ipynb").read_text()
    variables = {"TMPDIR": tmp_path, "IPYTHONDIR": tmp_path / "ipython"}
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    done = run(sys.executable, "-m", "papermill", "mine.ipynb", "-", cwd="empty", env=variables)
    assert done.returncode == 0, done.stderr
    assert Path("empty/job.txt").read_text() == "ran"


def test_a_carried_file_never_replaces_another():
    write({"utils.py": "x = 1"})
    save("mine.ipynb", "import utils")
    assert export("out mine.ipynb") == 0
    cell = read_notebook(Path("out/mine.ipynb")).cells[1].source
    exec(cell, {})
    write({"utils.py": "x = 2"})
    with pytest.raises(RuntimeError, match=r"Another utils\.py"):
        exec(cell, {})
    assert Path("utils.py").read_text() == "x = 2"


LOCAL = {
    "shared.py": "",
    "own/other.ipynb": "{}",
    "own/train.csv": "",
    "own/photos/a.png": "",
    "own/requirements.txt": "",
    "own/words.py": "WORDS = Path('train.csv').read_text()",
    "own/inner/words.txt": "",
    "own/inner/finds.py": "FILE = Path(__file__).with_name('words.txt')",
    "own/go.sh": "",
}


@pytest.mark.parametrize(
    ("parameters", "code", "said"),
    [
        ("", "import sys\nsys.path.append('..')\nimport shared", "uses ../shared.py"),
        ("", "%run other.ipynb", "uses other.ipynb"),
        ("", "!bash go.sh", "uses go.sh"),
        ("", "from inner import finds", "finds.py reads inner/words.txt"),
        ("", "import words", "words.py reads train.csv"),
        ("", "pd.read_csv('train.csv')", "reads train.csv"),
        ("", "keras.utils.image_dataset_from_directory('photos')", "reads photos"),
        ("", "%pip install -r requirements.txt", "reads requirements.txt"),
        ("table = 'train.csv'", "1", "parameter table"),
        ("data = Path('photos')", "1", "parameter data"),
        ("shards = ['photos/*.png']", "1", "parameter shards"),
        ("output_dir = '/home/someone/runs'", "1", "parameter output_dir"),
    ],
)
def test_what_would_be_missing_is_refused(parameters, code, said, capsys):
    write(LOCAL)
    save("own/mine.ipynb", code, parameters=parameters)
    assert export("out own/mine.ipynb") == 2
    assert said in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(
    ("parameters", "code"),
    [
        ("model = 'photos'\ncheckpoint_dir = 'photos'\nsep = '/'", "tfds.load('photos')"),
        ("table = 'train.csv'", "frame.to_csv(table)"),
        ("", "frame.to_csv('train.csv')\npd.read_csv('train.csv')"),
        ("data = 'photos'", "!unzip /content/drive/MyDrive/all.zip\npd.read_csv('train.csv')"),
        ("", "!wget https://example.com/words.py\nimport words"),
        ("", "open('train.csv', 'w')  # Not pd.read_csv('train.csv')"),
        ("data = '/kaggle/input/photos'", "1"),
    ],
)
def test_what_the_notebook_makes_or_fetches_is_not_missed(parameters, code):
    write(LOCAL)
    save("own/mine.ipynb", code, parameters=parameters)
    assert export("out own/mine.ipynb") == 0


@pytest.mark.parametrize(("lesson", "name"), [(14, "data"), (21, "pairs_file")])
def test_a_lesson_is_not_sent_to_look_for_local_data(lesson, name, capsys):
    write({"photos/a.png": ""})
    assert export(f"out {lesson} -p {name} photos") == 2
    assert f"parameter {name}" in capsys.readouterr().err
