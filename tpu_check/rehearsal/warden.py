"""The process between the caller and the script. It answers the script's system calls, and
outlives the caller to end every process and remove the scratch space, however the caller dies."""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tpu_check.errors import ConfinementError
from tpu_check.rehearsal import child, kernel
from tpu_check.rehearsal.crashes import record_death
from tpu_check.rehearsal.guard import Guard, watched_calls
from tpu_check.rehearsal.job import ENDING_SIGNALS, Job, remove
from tpu_check.rehearsal.report import Rehearsal

# For the script to note its line. It cannot while the refused call holds Python's lock.
SECONDS_TO_NOTE_A_REFUSAL = 0.5
STOPPED = "The rehearsal was stopped, so the rest of the script was not examined."


def main(folder: str, descriptor: int) -> None:
    signals, caller = _signals_as_bytes(), socket.socket(fileno=descriptor)
    report, failure = None, None
    try:
        report = Warden(Job.load(folder)).run(caller, signals)
    except ConfinementError as error:
        failure = str(error)
    finally:
        remove(folder)
    try:
        caller.sendall(json.dumps([report and report.to_dict(), failure]).encode())
    except ConnectionError:  # It has died, and so cannot show what was found.
        with contextlib.suppress(OSError):
            print(f"\n{report or failure}", file=sys.stderr)


def _signals_as_bytes() -> int:
    """No signal interrupts this process. Each one's number can be read from the descriptor."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in (*ENDING_SIGNALS, signal.SIGCHLD):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    return reading


class Warden:
    def __init__(self, job: Job) -> None:
        self._job, self._guard, self._events = job, Guard(job.writable), select.poll()
        self._channel: socket.socket | None = None
        self._listener: kernel.Listener | None = None
        self._waiting: dict[int, tuple[float, int]] = {}  # Refused calls: a deadline, and an error.
        self._is_proved = self._has_refused = False

    def run(self, caller: socket.socket, signals: int) -> Rehearsal:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._guard.free_shared_memory)
            _make_caches(self._job, cleanup)
            script = self._start(cleanup)
            cleanup.callback(_end_all, script)
            status = self._watch(script, caller.fileno(), signals)
        report = self._job.read_report()
        if status is None:
            report.unchecked.append(STOPPED)
        elif self._job.confined and not self._is_proved:
            raise ConfinementError(f"its process ended with status {status} in the attempt")
        elif status or not self._job.end_mark.exists():
            record_death(report, status, self._has_refused)
        return report

    def _start(self, cleanup: contextlib.ExitStack) -> subprocess.Popen[bytes]:
        job = self._job
        if sys.platform == "linux":  # A process that leaves its parent then becomes this one's.
            kernel.switch_on(kernel.PR_SET_CHILD_SUBREAPER)
        lifeline, held = os.pipe()  # The script sees it close, even if this process is killed.
        cleanup.callback(os.close, held)
        passed = [lifeline]
        if job.confined:
            self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._events.register(self._channel, select.POLLIN)
            passed.append(theirs.detach())
            _set_baits(job, cleanup)
        output = subprocess.DEVNULL if job.quiet else None
        script = subprocess.Popen(
            job.command(child, *passed),
            env=os.environ | {"TMPDIR": str(job.scratch / "tmp")},
            stdout=output,
            stderr=output,
            pass_fds=passed,
            start_new_session=True,
        )
        for descriptor in passed:
            os.close(descriptor)
        return script

    def _watch(self, script: subprocess.Popen[bytes], caller: int, signals: int) -> int | None:
        """The script's exit status, or None if the rehearsal is to stop before that."""
        for descriptor in (caller, signals):
            self._events.register(descriptor, select.POLLIN)
        while True:
            ready = dict(self._events.poll(100 if self._waiting else None))
            if self._channel and self._channel.fileno() in ready:
                self._hear_from_script(self._channel)
                continue  # What it said comes before its end.
            numbers = set(os.read(signals, 4096)) if signals in ready else set()
            if caller in ready or numbers - {signal.SIGCHLD}:
                return None
            if numbers and script.poll() is not None:
                return script.returncode
            if self._listener and self._listener.descriptor in ready:
                self._serve(self._listener, ready[self._listener.descriptor])
            for call_id, (deadline, _) in list(self._waiting.items()):
                if time.monotonic() > deadline:
                    self._release(call_id)

    def _hear_from_script(self, channel: socket.socket) -> None:
        text = b""
        with contextlib.suppress(ConnectionError):
            text, descriptors, *_ = socket.recv_fds(channel, 4096, 1)
        if not text:
            self._events.unregister(channel)
            return
        match json.loads(text):
            case {"failure": reason}:
                raise ConfinementError(reason)
            case {"proved": True}:
                self._is_proved = True
            case {"noted": call_id, "counts": counts}:
                self._has_refused |= counts
                self._release(call_id)
            case _:
                self._listener = kernel.Listener(descriptors[0], watched_calls(self._job.online))
                self._events.register(descriptors[0], select.POLLIN)

    def _serve(self, listener: kernel.Listener, event: int) -> None:
        if not event & select.POLLIN:  # No process is left under the filter.
            self._events.unregister(listener.descriptor)
            return
        for call in listener.receive():
            error, kind, path = self._guard.judge(call)
            if not (kind and self._is_proved and self._channel):
                listener.answer(call.id, error)
                continue
            # The call is kept waiting, so that the script is still on the line that made it.
            deadline = time.monotonic() + SECONDS_TO_NOTE_A_REFUSAL
            self._waiting[call.id] = deadline, error
            try:
                news = json.dumps([call.id, call.thread, kind, path, deadline]).encode()
                self._channel.send(news, socket.MSG_DONTWAIT)
            except OSError:
                self._release(call.id)

    def _release(self, call_id: int) -> None:
        if self._listener:
            _, error = self._waiting.pop(call_id, (0, errno.EACCES))
            self._listener.answer(call_id, error)


def _make_caches(job: Job, cleanup: contextlib.ExitStack) -> None:
    """Only a folder that exists can be made writable. One that stays empty is removed again."""

    def remove_if_empty(folder: Path) -> None:
        with contextlib.suppress(OSError):
            folder.rmdir()

    for cache in map(Path, job.caches):
        for folder in (*reversed(cache.parents), cache):
            with contextlib.suppress(OSError):
                folder.mkdir()
                cleanup.callback(remove_if_empty, folder)


def _set_baits(job: Job, cleanup: contextlib.ExitStack) -> None:
    job.bait.write_text("untouched")
    if job.online:
        return
    try:
        tcp = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
    except OSError as error:
        raise ConfinementError(f"its trial has no loopback to use ({error.strerror})") from error
    job.ports = {"tcp": tcp.getsockname()[1], "udp": udp.getsockname()[1]}
    job.save()


def _end_all(script: subprocess.Popen[bytes]) -> None:
    import psutil

    with contextlib.suppress(ProcessLookupError, PermissionError):  # Nothing is left of it.
        os.killpg(script.pid, signal.SIGKILL)
    script.wait()
    while others := psutil.Process().children():  # Each one's own children come here next.
        for process in others:
            process.kill()
            process.wait()
