"""A command runs the code that it began with, locks only what it is running, and ends whole."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time

import nbformat
import pytest
from conftest import CLEAN_ENVIRONMENT, ROOT, run

from nbhelpers.tools.cli import main

# Holds a lock that its child inherits, and then computes in C, where no thread of its own can run.
NEVER_ENDS = """
import fcntl, os, pathlib, subprocess, sys, tempfile
folder = pathlib.Path(tempfile.mkdtemp(dir=output_dir))
alive = open(folder / "alive", "w")
fcntl.flock(alive, fcntl.LOCK_EX)
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"], stdout=alive)
(folder / "started").write_text(str(os.getpid()))
sum(range(10**11))
"""
LONGER = pytest.mark.slow


def write_notebook(path, source):
    parameters = 'output_dir = "outputs"\nwidth = 0\ndepth = 0'
    cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})]
    nbformat.write(
        nbformat.v4.new_notebook(cells=[*cells, nbformat.v4.new_code_cell(source)]), path
    )
    return str(path)


def several_runs(command, folder, source, count=2):
    if command == "run":
        words = [write_notebook(folder / f"{name}.ipynb", source) for name in "abc"[:count]]
    else:
        words = [write_notebook(folder / "a.ipynb", source), "-p", "width", *"123"[:count]]
    return [command, *words, "--out", str(folder / "out")]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_free(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True


@pytest.mark.parametrize(
    ("command", "jobs", "stop"),
    [
        ("sweep", 2, signal.SIGINT),
        ("sweep", 2, signal.SIGTERM),
        pytest.param("run", 1, signal.SIGKILL, marks=LONGER),
        pytest.param("sweep", 2, signal.SIGKILL, marks=LONGER),
        pytest.param("sweep", 1, signal.SIGTERM, marks=LONGER),
        pytest.param("run", 2, signal.SIGTERM, marks=LONGER),
        pytest.param("run", 1, signal.SIGINT, marks=LONGER),
    ],
)
@pytest.mark.later_lesson
def test_kernels_and_their_children_end_with_the_command(tmp_path, command, jobs, stop):
    words = [*several_runs(command, tmp_path, NEVER_ENDS, jobs + 1), "--jobs", str(jobs)]
    with open(tmp_path / "said", "w") as said:
        process = subprocess.Popen(
            [sys.executable, "-m", "nbhelpers", *words],
            env=CLEAN_ENVIRONMENT,
            stdout=said,
            stderr=said,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # As in a terminal.
        )
    try:
        wait_until(lambda: len(list(tmp_path.rglob("started"))) == jobs)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        assert process.wait(60) == (130 if stop == signal.SIGINT else -stop)
        wait_until(lambda: all(map(is_free, tmp_path.rglob("alive"))), 30)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        for started in tmp_path.rglob("started"):
            if not is_free(started.with_name("alive")):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(int(started.read_text()), signal.SIGKILL)
    errors = [json.loads(path.read_text())["error"] for path in tmp_path.rglob("run.json")]
    assert errors == ["It has not finished."] * jobs
    index = (tmp_path / "out" / "index.html").read_text()
    assert (
        index.count(f'<li class="{"interrupted" if stop == signal.SIGINT else "unfinished"}')
        == jobs
    )
    assert "Traceback" not in (tmp_path / "said").read_text()


@pytest.mark.later_lesson
def test_ctrl_c_in_a_rerun_leaves_no_sign_of_the_earlier_success(tmp_path):
    source = """
import os, signal, time
if width:
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(100)
"""
    words = ["run", write_notebook(tmp_path / "a.ipynb", source), "--out", str(tmp_path / "out")]
    assert main(words) == 0
    assert '<li class="ok"' in (tmp_path / "out" / "index.html").read_text()
    done = subprocess.run(
        [sys.executable, "-m", "nbhelpers", *words, "-p", "width", "1"],
        env=CLEAN_ENVIRONMENT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.returncode == 130
    for page in ("index.html", "a/a.html"):
        assert (
            re.findall("<strong>(.*?)<", (tmp_path / "out" / page).read_text())[0] == "interrupted"
        )


@pytest.mark.parametrize("command", ["sweep", pytest.param("run", marks=LONGER)])
def test_an_edit_does_not_reach_the_runs_that_are_waiting(tmp_path, command):
    source = f"""
import pathlib
for path in pathlib.Path({str(tmp_path)!r}).glob("*.ipynb"):
    path.write_text(path.read_text().replace("assert " + "True", "assert False"))
assert True
"""
    assert main(several_runs(command, tmp_path, source)) == 0
    assert "assert True" not in (tmp_path / "a.ipynb").read_text()


@pytest.mark.parametrize("command", ["sweep", pytest.param("run", marks=LONGER)])
def test_a_folder_is_locked_only_while_it_runs(tmp_path, command):
    source = f"""
import fcntl, os, pathlib
locked = []
for folder in pathlib.Path({str(tmp_path)!r}).glob("out/**/[abc]"):
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        locked.append(str(folder))
assert len(locked) == 1
"""
    assert main(several_runs(command, tmp_path, source)) == 0
    assert list(tmp_path.rglob(".notices")) == []


@LONGER
def test_a_sweep_does_not_repeat_what_another_finished_meanwhile(tmp_path):
    path, out = tmp_path / "a.ipynb", str(tmp_path / "out")
    other = [sys.executable, "-m", "nbhelpers", "sweep", str(path), "-p", "width", "2"]
    source = f"""
import subprocess
if width == 1:
    subprocess.run({[*other, "--out", out]}, check=True)
with open({str(tmp_path / "ran")!r}, "a") as file:
    file.write(str(width))
"""
    assert main(["sweep", write_notebook(path, source), "-p", "width", "1", "2", "--out", out]) == 0
    assert (tmp_path / "ran").read_text() == "21"


def test_too_many_combinations_are_refused_before_the_slow_imports(tmp_path):
    notebook, values = write_notebook(tmp_path / "a.ipynb", "1"), range(100)
    words = ["sweep", notebook, "-p", "width", *values, "-p", "depth", *values]
    python = [sys.executable, "-S"]  # Without site-packages, and so without Jupyter.
    done = run(*python, "-m", "nbhelpers", *words, "--out", tmp_path / "out", cwd=ROOT)
    assert done.returncode == 2
    assert "10,000 combinations, and a sweep takes at most 1,000" in done.stderr
    assert not (tmp_path / "out").exists()
