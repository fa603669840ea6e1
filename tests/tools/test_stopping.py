"""A command that is stopped ends its kernels, and leaves no sign of an earlier success."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from conftest import CLEAN_ENVIRONMENT
from test_runs import is_locked
from tiny_notebooks import parsed, save, without_kernels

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


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.later_lesson
@pytest.mark.parametrize(
    ("stop", "jobs", "state"),
    [(signal.SIGINT, 2, "interrupted"), (signal.SIGKILL, 1, "unfinished")],
)
def test_a_rerun_that_is_stopped(tmp_path, monkeypatch, stop, jobs, state):
    names, out = "abc"[: jobs + 1], tmp_path / "out"
    notebooks = [
        save(tmp_path / f"{name}.ipynb", NEVER_ENDS, parameters="output_dir = ''") for name in names
    ]
    words = ["run", *notebooks, "--out", str(out), "--jobs", str(jobs)]
    without_kernels(monkeypatch, lambda *_: {})
    assert main(words) == 0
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
        wait_until(lambda: not any(map(is_locked, tmp_path.rglob("alive"))), 30)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        for started in tmp_path.rglob("started"):
            if is_locked(started.with_name("alive")):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(int(started.read_text()), signal.SIGKILL)
    states = [each.text for each in parsed(out / "index.html").select("strong")]
    assert states == [state] * jobs + ["ok"]  # The last one had not begun.
    page = out / "a" / "a.html"
    assert parsed(page).strong.text == state if stop == signal.SIGINT else not page.exists()
    assert "Traceback" not in (tmp_path / "said").read_text()
