"""Notes what the script was refused, with the line that asked for it."""

import contextlib
import inspect
import json
import math
import os
import select
import socket
import sys
import threading
import time
import traceback
from types import FrameType
from typing import NoReturn

from tpu_check.rehearsal.report import Refusal
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.finding import Place, warning

NOTHING_SENT = "The script tried to use the network here. That was refused, and nothing was sent."
GO_ONLINE = (
    "If it needs a download, rehearse with --online (online=True in Python), or download it first. "
    "With --online an upload really happens too."
)
LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def record(
    stage: Stage, kind: str, path: str, frame: FrameType | None, deadline: float = math.inf
) -> Refusal:
    """After `deadline` the refused call has returned, and the script may have moved on."""
    frames = list(traceback.walk_stack(frame)) if frame else []
    in_script = stage.place_of(frames)
    place = in_script or Place(stage.report.script)
    # As it is imported, a library tries things that it can do without. urllib3 tries IPv6.
    modules = (each.f_code for each, _ in frames if each.f_code.co_name == "<module>")
    is_in_import = any(code.co_filename not in stage.own_code for code in list(modules)[:1])
    has_left_script = not in_script and time.monotonic() > deadline
    is_gits_lock = path.endswith("/index.lock")  # Even `git status` tries that.
    is_incidental = (is_in_import and not has_left_script) or is_gits_lock
    refusal = Refusal(kind, path, place, is_incidental)
    stage.refusals.setdefault((kind, place, is_incidental), refusal)
    return refusal


def announce(stage: Stage, refusal: Refusal) -> None:
    """Once for each line."""
    if refusal.is_incidental or not any(each is refusal for each in list(stage.refusals.values())):
        return
    stage.say(f"{refusal.place}: {refusal} was refused.")
    if refusal.kind == "network":
        report_network(stage, refusal.place)
    else:
        stage.note(note_on(refusal))


def note_on(refusal: Refusal) -> str:
    return f"{refusal.place}: {refusal} was refused, which is no fault of the script's."


def report_network(stage: Stage, place: Place) -> None:
    stage.find(warning("network", NOTHING_SENT, GO_ONLINE), place)


def refuse(stage: Stage, kind: str, path: str = "") -> NoReturn:
    """For what Python is about to do itself."""
    announce(stage, refusal := record(stage, kind, path, inspect.currentframe()))
    raise PermissionError(f"The rehearsal refused {refusal}.")


def keep_python_offline(stage: Stage) -> None:
    """Without confinement this is all that can be done. It binds no child or compiled code."""

    def audit(event: str, details: tuple[object, ...]) -> None:
        is_new = event == "socket.__new__" and details[1] in (socket.AF_INET, socket.AF_INET6)
        if is_new or event in LOOK_UPS:
            refuse(stage, "network")

    sys.addaudithook(audit)


class News:
    """Hears from the warden of each call that it is about to refuse."""

    def __init__(self, stage: Stage, channel: socket.socket) -> None:
        self._stage, self._channel, self._lock = stage, channel, threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # The script may close every descriptor.
            while select.select([self._channel], [], []):
                self.catch_up()

    def catch_up(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            while True:
                call_id, thread, kind, path, deadline = json.loads(
                    self._channel.recv(2**16, socket.MSG_DONTWAIT)
                )
                frame = self._frame_of(thread)
                refusal = record(self._stage, kind, os.fsdecode(path), frame, deadline)
                announce(self._stage, refusal)
                noted = {"noted": call_id, "counts": not refusal.is_incidental}
                self._channel.send(json.dumps(noted).encode())

    def _frame_of(self, native_id: int) -> FrameType | None:
        """Where that thread is in the script. For a child process, where the script waits."""
        frames, main = sys._current_frames(), threading.main_thread()
        thread = next((each for each in threading.enumerate() if each.native_id == native_id), main)
        frame = frames.get(thread.ident or 0)
        is_in_script = frame and self._stage.place_of(traceback.walk_stack(frame))
        return frame if is_in_script else frames.get(main.ident or 0)
