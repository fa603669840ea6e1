"""From the laptop to a free TPU: chosen notebooks, their values, and Kaggle's own client."""

import json
import re
import subprocess
import sys
import textwrap
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import nbformat
import pytest
from conftest import ROOT, cli, run, write_pci
from hypothesis import given, settings
from hypothesis import strategies as st

import nbhelpers
from nbhelpers import machine
from nbhelpers.tools.cli import main
from nbhelpers.tools.lessons import parameters_of, read_notebook
from nbhelpers.tools.standalone import _with
from tpu_check.targets import find_target

# Kaggle's client has no setting for its address. This is its own command, with that changed.
CLIENT = """
import socket, sys
from kagglesdk import kaggle_env

address = sys.argv.pop(1)
kaggle_env._env_to_endpoint.update(dict.fromkeys(kaggle_env.KaggleEnv, address))
look_up = socket.getaddrinfo

def only_loopback(host, *arguments, **options):
    assert host == "127.0.0.1", host
    return look_up(host, *arguments, **options)

socket.getaddrinfo = only_loopback
from kaggle.cli import main
main()
"""
PARAMETERS = 'name = "é"; epochs = 3  # Passes\nwide, deep = 1, 2\nsizes: list = [\n    1,\n]'
WORK = "open('got.txt', 'w').write(repr((name, epochs, wide, deep, sizes)))"


def export(*words):
    return main(["export", *map(str, words)])


@pytest.fixture
def mine(tmp_path):
    """As an older Jupyter saves one: no cell ids, and a kernel that only its owner has."""
    cells = [nbformat.v4.new_code_cell(source) for source in (PARAMETERS, WORK)]
    cells[0].metadata.tags = ["parameters"]
    for cell in cells:
        del cell["id"]
    kernel = {"name": "my-env", "display_name": "mine"}
    notebook = {"cells": cells, "nbformat": 4, "nbformat_minor": 2}
    (path := tmp_path / "mine.ipynb").write_text(
        json.dumps(notebook | {"metadata": {"kernelspec": kernel, "accelerator": "GPU"}})
    )
    return path


def run_cells(notebook, folder, *chips, **variables):
    """Where nothing is installed, on a machine with these chips."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    (folder / "cells.py").write_text(code)
    variables |= {"NBHELPERS_PCI_DIR": write_pci(folder / f"pci-{len(chips)}", *chips)}
    return run(sys.executable, "-S", "cells.py", cwd=folder, env=variables | {"TMPDIR": folder})


def test_only_the_chosen_notebooks_are_written_each_with_its_own_values(mine, tmp_path):
    hostile = 'a"); import os  # @param \\\n'
    values = ["-p", "epochs", 1, "-p", "name", hostile, "-p", "deep", 9, "-p", "sizes", "[4, 5]"]
    assert export(tmp_path / "out", 13, mine, *values) == 0
    lesson, own = (read_notebook(path) for path in sorted((tmp_path / "out").iterdir()))
    assert parameters_of(lesson)["epochs"].default == 1
    assert 'epochs = 1  # @param {"type": ' in lesson.cells[2].source
    nbformat.validate(own)
    assert (own.metadata.kernelspec.name, own.metadata.accelerator) == ("python3", "TPU")
    assert run_cells(own, tmp_path).returncode == 0
    assert (tmp_path / "got.txt").read_text() == repr((hostile, 1, 1, 9, [4, 5]))


@settings(max_examples=30)
@given(st.recursive(st.text() | st.integers() | st.floats(allow_nan=False) | st.none(), st.lists))
def test_any_value_arrives_as_itself(value):
    names = {}
    exec(_with(PARAMETERS, dict.fromkeys(("name", "epochs", "sizes"), value)), names)
    assert [names[name] for name in ("name", "epochs", "sizes", "wide")] == [value] * 3 + [1]


@pytest.mark.parametrize("options", [["--kaggle", "me"], ["-p", "device", "tpu"]])
def test_an_export_for_a_tpu_stops_on_a_cpu_before_it_does_anything(options, mine, tmp_path):
    assert export(tmp_path / "out", mine, *options) == 0
    notebook = read_notebook(next((tmp_path / "out").rglob("*.ipynb")))
    assert "This notebook was exported for a TPU" in run_cells(notebook, tmp_path).stderr
    assert not (tmp_path / "got.txt").exists()
    assert run_cells(notebook, tmp_path, ("0x1ae0", "0x0063")).returncode == 0


@pytest.mark.parametrize(
    ("words", "device", "shape"),
    [("13", "tpu", "TpuV5E8"), ("18", "cpu", ""), ("13 -p device cpu", "cpu", "")],
)
def test_kaggle_is_asked_for_the_device_that_the_lesson_insists_on(words, device, shape, tmp_path):
    assert export(tmp_path, *words.split(), "--kaggle", "me") == 0
    [folder] = tmp_path.iterdir()
    metadata = json.loads((folder / "kernel-metadata.json").read_text())
    notebook = read_notebook(folder / metadata["code_file"])
    assert (parameters_of(notebook)["device"].default, metadata["machine_shape"]) == (
        device,
        shape,
    )
    assert ("require-tpu" in [cell.id for cell in notebook.cells]) == (device == "tpu")


def test_exporting_again_keeps_the_readers_sources_and_adds_no_second_cell(mine, tmp_path):
    assert export(tmp_path / "a", mine, "--kaggle", "me") == 0
    file = tmp_path / "a" / "mine" / "kernel-metadata.json"
    edited = json.loads(file.read_text()) | {"dataset_sources": ["me/photos"], "title": "Run 2!"}
    file.write_text(json.dumps(edited), encoding="utf-8-sig")
    assert export(tmp_path / "a", mine, "--kaggle", "me", "-p", "epochs", 9) == 0
    assert json.loads(file.read_text()) == edited | {"id": "me/run-2"}

    assert export(tmp_path / "b", file.with_name("mine.ipynb"), "-p", "device", "cpu") == 0
    again = read_notebook(tmp_path / "b" / "mine.ipynb")
    assert (len(again.cells), again.metadata.get("accelerator")) == (3, None)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("13 -p epoch 1", "Did you mean 'epochs'"),
        ("1 13 -p epochs 0", "1 or more"),
        ("13 --kaggle me/lesson", "your user name"),
        ("13 large.ipynb --kaggle me", "Kaggle takes less than 1,000,000"),
        ("13 数字.ipynb --kaggle me", "Rename 数字.ipynb"),
        ("13 13-keras-on-jax.ipynb", "under one name"),
        ("large.ipynb -p epochs 1", "Give the cell that sets them the tag"),
        ("ran.ipynb", "holds the values of a run"),
    ],
)
def test_a_refusal_writes_nothing(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("large", "数字", "13-keras-on-jax", "ran"):
        cell = nbformat.v4.new_code_cell("#" * (10**6 if name == "large" else 1))
        cell.metadata.tags = ["injected-parameters"] if name == "ran" else []
        nbformat.write(nbformat.v4.new_notebook(cells=[cell]), f"{name}.ipynb")
    assert export("out", *words.split()) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_kaggles_variable_is_no_chip(mine, tmp_path):
    assert export(tmp_path / "out", mine, "--kaggle", "me") == 0
    notebook = read_notebook(tmp_path / "out" / "mine" / "mine.ipynb")
    assert "exported for a TPU" in run_cells(notebook, tmp_path, ISTPUVM=1).stderr
    assert run_cells(notebook, tmp_path, ("0x1ae0", "0x0063"), ISTPUVM=1).returncode == 0


@pytest.mark.parametrize(
    ("variable", "file", "chip"),
    [
        ("ISTPUVM", "vfio/vfio", None),  # The driver's own file, which is there with no device.
        ("ISTPUVM", "accel/accel0", None),  # A laptop's neural processor.
        ("ISTPUVM", "vfio/0", "unidentified"),
        ("ISTPUVM", "accel0", "unidentified"),
        ("ELSEWHERE", "vfio/0", None),
    ],
)
def test_an_unlisted_chip_on_kaggle_needs_its_file(variable, file, chip, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.setattr(machine, "DEVICE_FILES", tmp_path)
    monkeypatch.setenv("NBHELPERS_PCI_DIR", str(write_pci(tmp_path / "pci")))
    monkeypatch.setenv(variable, "1")
    assert machine.find_chip() == chip


@pytest.fixture
def kaggle(tmp_path):
    """Runs the real client against a stand-in, which keeps each request and has one output."""
    # Apart from the course's packages, whose kagglehub holds an older version of its SDK.
    python = tmp_path / "client" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "client"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "kaggle==2.2.5", "six"], check=True)
    requests, results = [], {"format_version": 1, "device": "cpu", "test_accuracy": 0.5}
    results |= {"step_seconds": 0.0123, "estimated_step_seconds": 0.0045, "estimated_for": "v5e-8"}

    class StandIn(BaseHTTPRequestHandler):
        def answer(self, content):
            body = json.dumps(content).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            output = {"fileName": "outputs/mine/results.json", "url": f"{address}/results"}
            answers = {"SaveKernel": {"versionNumber": 1}}
            answers["ListKernelSessionOutput"] = {"files": [output]}
            self.answer(answers[self.path.rpartition("/")[2]])

        def do_GET(self):
            self.answer(results)

    def kaggle(*words):
        variables = {"HOME": tmp_path, "KAGGLE_USERNAME": "me", "KAGGLE_KEY": "made-up"}
        variables["no_proxy"] = "127.0.0.1"
        done = run(python, "-c", CLIENT, address, *words, env=variables, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, requests[-1]

    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield kaggle
        server.shutdown()


@pytest.mark.slow
def test_kaggles_client_pushes_an_export_and_compare_reads_what_it_fetches(kaggle, mine, tmp_path):
    assert export(tmp_path / "out", 14, mine, "-p", "epochs", 7, "--kaggle", "me") == 0
    for name, slug in (("14_your_own_model", "14-your-own-model"), ("mine", "mine-notebook")):
        said, sent = kaggle("kernels", "push", "-p", f"out/{name}")
        assert said.startswith("Kernel version 1 successfully pushed")  # With no warning first.
        assert (sent["slug"], sent["machineShape"]) == (f"me/{slug}", "TpuV5E8")
        assert sent["isPrivate"] and sent["enableInternet"] and sent["enableTpu"]
        pushed = nbformat.reads(sent["text"], 4)
        assert parameters_of(pushed)["epochs"].default == 7
        assert "exported for a TPU" in run_cells(pushed, tmp_path).stderr

    kaggle("kernels", "output", "me/mine-notebook", "-p", "runs/kaggle")
    table = cli("compare", "runs", cwd=tmp_path).stdout
    assert re.search(r"0\.5000 +0\.0123 +0\.0045 +v5e-8 +kaggle/outputs/mine", table), table


def test_the_manuals_cell_carries_checkpoints_into_the_next_run(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "free-tpu.md").read_text()
    [cell] = re.findall(r"(?s)```python\n(.*?)```", page)
    cell = textwrap.dedent(cell).replace("/kaggle/input", str(tmp_path / "input"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError):  # A run that was meant to resume must not start afresh.
        exec(cell, {})
    (earlier := tmp_path / "input" / "first-run" / "checkpoints" / "step-7").mkdir(parents=True)
    (earlier / "manifest.json").write_text("{}")
    exec(cell, {})
    assert (tmp_path / "checkpoints" / "step-7" / "manifest.json").exists()


@pytest.mark.parametrize(
    ("chip", "device", "replicas", "name"),
    [
        ("0x0063", "tpu", 8, "v5e-8"),
        ("0x006f", "tpu", 1, "v6e-1"),
        ("0x005e", "tpu", 4, "v4-8"),
        ("0x0076", "tpu", 8, "tpu7x-8"),
        ("0x0063", "cpu", 1, "v5e-1"),
    ],
)
def test_a_run_is_estimated_for_its_own_chips(chip, device, replicas, name, tmp_path, monkeypatch):
    started = nbhelpers.start("mine", {"device": "cpu", "output_dir": tmp_path})
    monkeypatch.setenv("NBHELPERS_PCI_DIR", str(write_pci(tmp_path / "pci", ("0x1ae0", chip))))
    assert replace(started, device=device).tpu_slice(replicas) == name
    assert find_target(name).replicas == replicas
