import sys
import time

import psutil
import pytest
from conftest import run

import nbhelpers
import tpu_check


def second_worker_fails():
    import json
    import os
    import time

    if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1:
        raise KeyError("the cause")
    time.sleep(600)


def test_one_failure_stops_all_and_is_quoted(tmp_path):
    job = nbhelpers.start_processes(second_worker_fails, tmp_path, workers=2)
    with pytest.raises(nbhelpers.ProcessError, match=r"(?s)Process 1 failed.*the cause"):
        job.wait()
    assert [child.poll() for child in job.children] == [-9, 1]


def test_a_time_limit_stops_the_job(tmp_path):
    job = nbhelpers.start_processes("import time; time.sleep(600)", tmp_path)
    with pytest.raises(nbhelpers.ProcessError, match="longer timeout"):
        job.wait(timeout=0.2)
    assert job.children[0].poll() == -9


def test_children_end_when_their_parent_is_killed(tmp_path):
    code = """
import os, nbhelpers
job = nbhelpers.start_processes("import time; print('up'); time.sleep(600)", ".")
job.wait(until=job.output)
print(job.children[0].pid, flush=True)
os.kill(os.getpid(), 9)
"""
    orphan = int(run(sys.executable, "-c", code, cwd=tmp_path).stdout)
    for _ in range(300):
        try:
            if psutil.Process(orphan).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    pytest.fail("The child outlived its parent.")


def test_a_script_gets_its_arguments_as_text_and_its_devices(tmp_path):
    script = "import os, sys; print(sys.argv[1:], os.environ['JAX_NUM_CPU_DEVICES'])"
    job = nbhelpers.start_processes(script, tmp_path, 1, {"data": "a b; $c"}, "jax", cpu_devices=3)
    job.wait()
    assert job.output() == "['--data=a b; $c'] 3\n"


def test_one_process_needs_no_network_and_so_can_be_rehearsed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "train.py"
    script.write_text("import nbhelpers\nnbhelpers.start_processes('print(1)', '.').wait()")
    report = tpu_check.rehearse(script, quiet=True)
    assert report.finished and not report.findings, report
