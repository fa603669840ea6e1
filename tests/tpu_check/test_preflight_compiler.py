"""All that surrounds the TPU compiler, with a stand-in for its worker that compiles nothing."""

import json
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import BACKEND, CLEAN_ENVIRONMENT, run, tiny_model

from nbhelpers import preflight
from tpu_check.compile import compiler

pytestmark = pytest.mark.both_backends
STAND_IN = Path(__file__).with_name("stand_in_worker.py")
GIB = 2**30


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Puts the stand-in in the worker's place. Returns a function that lists what it was asked."""
    log = tmp_path / "calls.jsonl"
    log.touch()
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    monkeypatch.setenv("NBHELPERS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "WORKER", STAND_IN)
    monkeypatch.setattr(compiler, "_installed", lambda: compiler.PINS)
    monkeypatch.setattr(compiler, "_is_linux_on_x86", lambda: True)
    return lambda: list(map(json.loads, log.read_text().splitlines()))


def test_an_installed_compiler_gives_the_memory_and_the_estimate_the_speed(calls, monkeypatch):
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "0")
    report, estimate = preflight(tiny_model()), preflight(tiny_model(), method="estimate")
    assert (report.verdict, report.evidence, report.findings) == ("passes", "compiled", [])
    assert (report.hbm_bytes, report.hbm_range_bytes) == (GIB, None)
    assert repr(report.largest_tensors) == "[f32[9, 130]: 16.00 KiB, 3.5x its data]"
    assert report.collectives == {"all-gather": 1} | ({} if BACKEND == "jax" else {"all-reduce": 1})
    assert report.estimated_step_seconds == estimate.estimated_step_seconds > 0
    assert (estimate.verdict, estimate.evidence) == ("likely passes", "estimated")

    [call] = calls()
    assert call["request"]["topology"] == {"topology_name": "v5e:2x4"}
    assert (call["request"]["plan"] is None) == (BACKEND == "tensorflow")
    assert "TPU_VISIBLE_CHIPS" not in call["variables"] and call["step_bytes"] > 1000


def test_an_answer_is_cached_by_content_and_a_damaged_one_is_asked_for_again(calls):
    for size in (64, 64, 128):
        preflight(tiny_model(), batch_size=size)
    assert len(calls()) == 2
    for file in compiler.cache_folder().rglob("*.gz"):
        file.write_bytes(file.read_bytes()[:20])
    assert preflight(tiny_model(), batch_size=64).verdict == "passes" and len(calls()) == 3


@pytest.mark.parametrize(
    ("role", "message"), [("die", "signal 9"), ("hang", "stopped after 0.1 s")]
)
def test_a_killed_or_stuck_compiler_fails_the_check(calls, monkeypatch, role, message):
    def readings():
        """A clock that stands still, however slowly the worker starts, until the worker hangs."""
        yield 0
        while True:
            yield 1 if role == "hang" and calls() else 0

    monkeypatch.setattr(compiler, "time", SimpleNamespace(monotonic=readings().__next__))
    monkeypatch.setenv("STAND_IN_ROLE", role)
    report = preflight(tiny_model(), timeout=0.1)
    assert (report.ok, report.verdict) == (False, "not checked")
    assert message in report.findings[0].message
    assert not list(compiler.cache_folder().rglob("*.gz"))
    with pytest.raises(ProcessLookupError):
        os.kill(calls()[0]["pid"], 0)


def test_the_compilers_refusal_is_certain(calls, monkeypatch):
    monkeypatch.setenv("STAND_IN_ROLE", "refuse")
    report = preflight(tiny_model())
    assert (report.verdict, report.evidence, report.hbm_bytes) == ("fails", "compiled", 40 * GIB)
    assert "at least 40.00 GiB" in report.findings[0].message


def test_a_timeout_in_the_search_is_not_taken_for_a_full_chip(calls, monkeypatch):
    real = compiler.compile_for

    def only_once(*arguments):
        if calls():
            raise compiler.CompilerFailed("The TPU compiler was stopped after 1 s.", "Wait longer.")
        return real(*arguments)

    monkeypatch.setattr(compiler, "compile_for", only_once)
    report = preflight(tiny_model(), find_max_batch=True)
    assert (report.ok, report.max_batch_size) == (True, 1024)
    [finding] = report.findings
    assert "a larger batch than the one found may fit" in finding.message


def test_without_a_compiler_only_a_request_for_one_mentions_it(no_compiler):
    assert preflight(tiny_model()).findings == []
    asked = preflight(tiny_model(), method="compile")
    assert (asked.ok, asked.verdict, asked.evidence) == (False, "not checked", None)
    assert "only for Linux" in asked.findings[0].message


def test_another_libtpu_gets_a_private_compiler(calls, monkeypatch):
    monkeypatch.setattr(compiler, "_installed", lambda: {"jax": "0.7.2", "libtpu": "0.0.21.1"})
    monkeypatch.setattr(compiler, "_private_packages", lambda: "private")
    command, variables = compiler._interpreter()
    assert ("-S" in command, variables) == (True, {"PYTHONPATH": "private"})


@pytest.mark.slow
def test_the_command_uses_the_compiler_unless_told_not_to(calls, tmp_path):
    tiny_model().save(tmp_path / "m.keras")
    code = f"""
import pathlib, sys
from nbhelpers.tools.cli import main
from tpu_check.compile import compiler
compiler.WORKER, compiler._installed = pathlib.Path({str(STAND_IN)!r}), lambda: compiler.PINS
compiler._is_linux_on_x86 = lambda: True
sys.exit(main(["preflight", "m.keras", "--json", *sys.argv[1:]]))
"""
    names = ("STAND_IN_LOG", "NBHELPERS_CACHE_DIR", "KERAS_BACKEND")
    variables = {name: os.environ[name] for name in names} | {"STAND_IN_ROLE": "refuse"}
    for words, status, verdict in (([], 1, "fails"), (["--method=estimate"], 0, "likely passes")):
        done = run(sys.executable, "-c", code, *words, cwd=tmp_path, env=variables)
        assert (done.returncode, json.loads(done.stdout)["verdict"]) == (status, verdict)


@pytest.mark.skipif(platform.system() != "Linux", reason="It looks for the child in /proc.")
def test_a_long_compile_shows_its_time_on_one_line_and_can_be_interrupted():
    code = """
import signal, subprocess, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
from tpu_check.compile.compiler import _wait
child = subprocess.Popen(["sleep", "99"])
sys.stdout.isatty = lambda: True
print(child.pid)
_wait(child, "Compiling", 99)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], env=CLEAN_ENVIRONMENT, **pipes) as parent:
        child = int(parent.stdout.readline())
        assert parent.stdout.read(22) == b"Compiling:\rCompiling: "
        parent.send_signal(signal.SIGINT)
        assert parent.stdout.read().count(b"\n") == 1
    assert not os.path.exists(f"/proc/{child}")
