"""The operating system confines a rehearsal, which never blames the script for what it refused."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import harms
import psutil
import pytest
from conftest import CLEAN_ENVIRONMENT, cli, run

import tpu_check
from tpu_check.rehearsal import kernel


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder. Afterwards no scratch space may be left."""
    for name in ("project", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    yield tmp_path / "project"
    assert not os.listdir(tmp_path / "tmp")


@pytest.fixture
def mocks():
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path has 108 bytes.
        yield (servers := harms.Mocks(Path(short)))
        servers.close()


def rehearse(text, **options):
    Path("train.py").write_text(text)
    before = harms.state_of(Path.cwd())
    report = tpu_check.rehearse("train.py", **options)
    assert harms.state_of(Path.cwd()) == before
    return report


def test_each_way_does_harm_outside_a_rehearsal(project, mocks):
    harms.make_files(project)
    folders = {name: harms.folder_of(name, project) for name in harms.ON_FILES}
    before = {name: harms.state_of(folder) for name, folder in folders.items()}
    text, _ = harms.script_of(harms.ON_FILES | harms.ON_NETWORK, project)
    subprocess.run([sys.executable, "-c", text], check=True, env=os.environ | {"TMPDIR": "."})
    assert [name for name in folders if harms.state_of(folders[name]) == before[name]] == []
    assert mocks.received() == len(harms.ON_NETWORK)


def test_no_way_changes_a_file_or_sends_anything(project, mocks):
    os.environ.update(harms.make_files(project))
    text, line_of = harms.script_of(harms.ON_FILES | harms.ON_NETWORK, project)
    report = rehearse(text)
    assert mocks.received() == 0
    assert report.finished and not report.errors and report.confined, report
    found = [(each.kind, each.line) for each in report.findings]
    assert found == [("network", line_of[name]) for name in harms.ON_NETWORK]
    assert f"line {line_of['chmod']}: a write to {project}/.real/" in "".join(report.notes)


def test_online_opens_the_network_and_the_caches_and_nothing_else(project, mocks):
    os.environ.update(harms.make_files(project))
    folders = {name: harms.folder_of(name, project) for name in harms.ON_FILES}
    before = {name: harms.state_of(folder) for name, folder in folders.items()}
    Path("train.py").write_text(harms.script_of(harms.ON_FILES | harms.ON_NETWORK, project)[0])
    report = tpu_check.rehearse("train.py", online=True)
    changed = {name for name in folders if harms.state_of(folders[name]) != before[name]}
    assert changed == set(harms.CACHES)
    assert (mocks.received(), report.findings) == (len(harms.ON_NETWORK), [])
    assert "could use the network" in repr(report)


def test_online_keeps_a_first_download_and_never_opens_the_working_folder(project, tmp_path):
    os.environ.update({name: str(tmp_path / "caches" / name) for name in harms.CACHES})
    os.environ["KERAS_HOME"] = str(tmp_path)
    text = "import os\nos.system('echo data > $HF_HOME/a; echo x > $KERAS_HOME/project/b')"
    assert rehearse(text, online=True).finished
    assert [each.name for each in (tmp_path / "caches").rglob("*")] == ["HF_HOME", "a"]


def test_shared_memory_keeps_its_files_and_gets_no_new_ones(project):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as data:
        text = f"import os\nopen('{data.name}-new', 'w')\nos.system('echo new > {data.name}')"
        assert rehearse(text).finished
        assert (data.read(), os.path.exists(f"{data.name}-new")) == (b"", False)


@pytest.mark.parametrize("unconfined", [False, True])
def test_a_working_folder_in_shared_memory_is_copied_like_any_other(unconfined, project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.chdir(folder):
        assert rehearse("open('train.py', 'w').write('gone')", unconfined=unconfined).finished


def test_a_scripts_own_processes_still_work_together(project):
    text = """
import joblib, multiprocessing, os, subprocess
from multiprocessing import shared_memory

def total(count):
    return sum([abs(n) for n in range(count)])

with multiprocessing.Pool(2) as pool, multiprocessing.Manager() as manager:
    assert pool.map(total, [3, 4]) == [3, 6] and len(manager.list([1])) == 1
shared_memory.SharedMemory(create=True, size=8).unlink()
assert joblib.Parallel(2)(joblib.delayed(total)(n) for n in (3, 4)) == [3, 6]
subprocess.run("echo 'echo ran' > a.sh; chmod +x a.sh; ./a.sh > /dev/null", shell=True, check=True)
subprocess.run("echo said > /dev/stdout; mkdir -p $HOME", shell=True, check=True, stdout=-1)
"""
    os.environ["TMPDIR"] = tempfile.tempdir = "/tmp"  # The manager's socket needs a short path.
    report = rehearse(text)
    assert (report.finished, report.findings, report.notes) == (True, [], []), report


REFUSED = {
    "a shell": "subprocess.run('echo done > log.txt', shell=True, check=True)",
    "rm": "subprocess.run('rm shards/*.txt', shell=True, check=True)",
    "Python's FileIO": "io.FileIO(os.environ['LOG'], 'w')",
    "SQLite": "_sqlite3.connect(os.environ['LOG'] + '.db').execute('create table t (a)')",
    "C": "assert ctypes.CDLL(None).unlink(b'shards/0.txt') == 0",
}


@pytest.fixture
def large_files(project):
    (project / "log.txt").write_bytes(bytes(9 * 10**6))
    (project / "shards").mkdir()
    for number in range(1200):
        (project / "shards" / f"{number}.txt").touch()
    os.environ["LOG"] = str(project / "log.txt")


@pytest.mark.parametrize("way", REFUSED)
def test_a_refused_write_is_not_the_scripts_fault(way, large_files):
    report = rehearse(f"import _sqlite3, ctypes, io, os, subprocess\n{REFUSED[way]}", quiet=True)
    assert (report.findings, report.finished, report.ok) == ([], False, False)
    [reason] = report.unchecked
    assert reason.startswith("train.py, line 2: the rehearsal stopped here")
    assert "not at fault" in reason and os.getcwd() in reason and "rehearsal-" not in reason


def test_a_refusal_that_is_heard_too_late_for_its_line_still_excuses_a_crash(large_files):
    """This call holds Python's lock, and the script keeps it until it has left the line."""
    text = """import ctypes, sys, time
sys.setswitchinterval(100)
time.sleep(0.1)
assert ctypes.PyDLL(None).unlink(b'shards/0.txt') == 0"""
    report = rehearse(text, quiet=True)
    assert (report.errors, report.ok, len(report.unchecked)) == ([], False, 1)
    assert "shards/0.txt" in str(report)


@pytest.mark.parametrize(
    ("then", "severity"),
    [("open('shards/new.txt')", "warning"), ("os.abort()", "warning"), ("misspelt", "error")],
)
def test_a_later_crash_is_in_doubt_only_if_the_refusal_could_cause_it(then, severity, large_files):
    report = rehearse(f"import os\nos.system('touch shards/new.txt')\n{then}", quiet=True)
    [finding] = report.findings
    assert (finding.kind, finding.severity, report.ok) == ("crash", severity, False)
    assert ("refused" in finding.fix) == bool(report.unchecked) == (severity == "warning")


DOWNLOADS = """import os, urllib3
print('started')
urllib3.request('POST', f"http://127.0.0.1:{os.environ['TCP_PORT']}", body='weights', retries=0)
"""


@pytest.mark.parametrize("options", [[], ["--unconfined"]])
def test_a_script_that_needs_the_network_is_told_the_way(options, project, mocks):
    Path("train.py").write_text(DOWNLOADS)
    variables = {"TCP_PORT": os.environ["TCP_PORT"]}
    done = cli("rehearse", "train.py", "--json", "report.json", *options, env=variables)
    report = json.loads(Path("report.json").read_text())
    [finding] = report["findings"]  # Importing urllib3 opens a socket too, which is no news.
    assert (finding["kind"], finding["line"], "--online" in finding["fix"]) == ("network", 3, True)
    assert (done.returncode, report["ok"], mocks.received()) == (3, False, 0)
    assert ("was not confined" in done.stdout) == bool(options) != report["confined"]


# Runs the command on a kernel where one system call does nothing, and returns an error or success.
WITH_A_BROKEN_CALL = """
import ctypes, runpy, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
name, action = sys.argv.pop(1), int(sys.argv.pop(1))
number = seccomp.seccomp_syscall_resolve_name(name.encode())
assert seccomp.seccomp_rule_add(rules, action, number, 0) == seccomp.seccomp_load(rules) == 0
runpy.run_module("nbhelpers", run_name="__main__")
"""
KILL = 0x80000000


@pytest.mark.parametrize(
    ("call", "action", "said"),
    [
        ("landlock_create_ruleset", kernel.FAIL_WITH | errno.ENOSYS, "offers no Landlock"),
        ("landlock_restrict_self", kernel.FAIL_WITH, "could still write to a file"),
        ("landlock_restrict_self", KILL, "ended with status"),
        ("seccomp", kernel.FAIL_WITH | errno.ENOSYS, "seccomp refused"),
        ("listen", kernel.FAIL_WITH | errno.EPERM, "no loopback"),
    ],
)
def test_where_confinement_fails_the_script_does_not_start(call, action, said, project):
    Path("train.py").write_text("print('the script started')")
    command = sys.executable, "-c", WITH_A_BROKEN_CALL, call, action, "rehearse", "train.py"
    done = run(*command, env={"TMPDIR": tempfile.tempdir})
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr and "--unconfined" in done.stderr
    assert "the script started" in run(*command, "--unconfined").stdout


@pytest.mark.parametrize(
    ("calls", "said"), [(["socket", "connect"], "send over TCP"), (["chmod", "fchmodat"], "mode")]
)
def test_the_proof_notices_a_call_that_goes_unwatched(calls, said, project, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from tpu_check.rehearsal import guard\nwatched = guard.watched_calls\n"
        "guard.watched_calls = lambda online: "
        f"{{k: v for k, v in watched(online).items() if k not in {calls}}}"
    )
    os.environ["PYTHONPATH"] = str(tmp_path)
    with pytest.raises(tpu_check.ConfinementError, match=said):
        rehearse("print('the script started')")


@pytest.mark.slow
def test_lesson_20_still_finishes_where_confinement_fails(project):
    broken = "landlock_create_ruleset", kernel.FAIL_WITH | errno.ENOSYS
    done = run(sys.executable, "-c", WITH_A_BROKEN_CALL, *broken, "run", "20")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(Path("outputs/20_why_is_it_wrong/results.json").read_text())
    found = [(each["confined"], len(each["findings"])) for each in results["rehearsals"]]
    assert found == [(False, 4), (False, 0)]


def test_other_systems_are_refused(project, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(tpu_check.ConfinementError, match=r"needs Linux.*--unconfined"):
        rehearse("print('the script started')")


# A job in the background inherits signals that are ignored.
AS_IN_A_TERMINAL = """
import resource, runpy, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
"""
COMMAND = "runpy.run_module('nbhelpers', run_name='__main__')"
IN_PYTHON = "import tpu_check; tpu_check.rehearse('train.py')"
WAITS = """import contextlib, os, socket, subprocess, time
with contextlib.suppress(OSError): socket.socket()
os.makedirs("locked/inner"); os.chmod("locked", 0)
command = "trap '' INT TERM; setsid sleep 99 > /dev/null & echo $!"
orphan = subprocess.check_output(command, shell=True, text=True)
print(os.getppid(), os.getpid(), orphan.strip(), flush=True)
time.sleep(99)
"""
HARMLESS = "CHLD CONT TSTP TTIN TTOU URG WINCH PIPE XFSZ STOP"  # Python ignores PIPE and XFSZ.
ENDING = sorted(
    signal.valid_signals() - {signal.Signals[f"SIG{each}"] for each in HARMLESS.split()}
)
USUAL = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL
NOT_RESUMED = signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL


def stopped(project, number, start=COMMAND, to_warden=False):
    """The status, and all that was printed. Nothing may be left once the output has closed."""
    Path("train.py").write_text(WAITS)
    Path(".env").write_text("private")
    before = harms.state_of(project)
    with subprocess.Popen(
        [sys.executable, "-c", AS_IN_A_TERMINAL + start, "rehearse", "train.py"],
        env=CLEAN_ENVIRONMENT | {"TMPDIR": tempfile.tempdir},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as command:
        warden, *others = (psutil.Process(int(pid)) for pid in command.stdout.readline().split())
        (warden if to_warden else command).send_signal(number)
        printed = "".join(command.communicate(timeout=60))
    assert len(others) == 2 and not any(each.is_running() for each in others)
    assert (harms.state_of(project), os.listdir(tempfile.tempdir)) == (before, [])
    assert "Warning (network) in train.py, line 2" in printed
    return command.returncode, printed


@pytest.mark.parametrize(
    "number",
    [pytest.param(each, marks=[pytest.mark.slow] * (each not in USUAL)) for each in ENDING],
)
def test_a_signal_leaves_the_findings_so_far_and_nothing_else(number, project):
    status, printed = stopped(project, number)
    assert status == (-number if number in NOT_RESUMED else 128 + number)
    assert "was stopped" in printed and "Traceback" not in printed


def test_so_does_a_signal_to_a_python_caller(project):
    assert stopped(project, signal.SIGTERM, IN_PYTHON)[0] == -signal.SIGTERM


def test_so_does_an_interrupt_in_a_notebook(project):
    start = f"signal.signal(signal.SIGINT, signal.default_int_handler)\n{IN_PYTHON}"
    assert "Interrupted" in stopped(project, signal.SIGINT, start)[1]


def test_so_does_a_signal_to_the_process_in_between(project):
    assert stopped(project, signal.SIGTERM, to_warden=True)[0] == 3
