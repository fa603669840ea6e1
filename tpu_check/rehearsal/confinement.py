"""The script's process gives up its rights, and proves that they are gone before it goes on."""

import json
import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from tpu_check.errors import ConfinementError
from tpu_check.rehearsal import guard, kernel
from tpu_check.rehearsal.job import Job


def confine(job: Job, channel: socket.socket) -> bool:
    """Tell the warden whether it worked. A platform's name or a call's success proves nothing."""
    try:
        _give_up_rights(job, channel)
    except (ConfinementError, OSError) as error:
        channel.send(json.dumps({"failure": str(error)}).encode())
        return False
    channel.send(json.dumps({"proved": True}).encode())
    return True


def _give_up_rights(job: Job, channel: socket.socket) -> None:
    bait, own = job.bait, job.scratch / "proof"
    changes: dict[str, Callable[[], object]] = {
        "write to a file": lambda: bait.write_text("changed"),
        "make a file": lambda: bait.with_suffix(".new").mkdir(),
        "delete a file": bait.unlink,
    }
    kernel.write_only_in([*job.writable, *guard.DEVICES, guard.SHARED_MEMORY])
    _require_refusal(changes)  # Before the guard listens, so that Landlock is proved alone.

    listener = kernel.filter_calls(guard.watched_calls(job.online), guard.ABSENT_CALLS)
    socket.send_fds(channel, [b"{}"], [listener])
    os.close(listener)
    _require_refusal(
        {
            "cut a file short": lambda: os.truncate(bait, 0),
            "change a file's mode": lambda: bait.chmod(0o400),
            "change a file's time": lambda: os.utime(bait),
        }
    )
    if not job.online:
        _require_refusal(
            {
                "send over TCP": lambda: _send(socket.SOCK_STREAM, job.ports["tcp"]),
                "send over UDP": lambda: _send(socket.SOCK_DGRAM, job.ports["udp"]),
            }
        )
    _require_scratch(own)


def _require_refusal(attempts: Mapping[str, Callable[[], object]]) -> None:
    for name, attempt in attempts.items():
        try:
            attempt()
        except PermissionError:
            continue
        raise ConfinementError(f"in a trial, it could still {name}")


def _send(kind: socket.SocketKind, port: int) -> None:
    with socket.socket(socket.AF_INET, kind) as sender:
        sender.connect(("127.0.0.1", port))
        sender.send(b"trial")


def _require_scratch(file: Path) -> None:
    try:
        file.write_text("allowed")
    except OSError as error:
        raise ConfinementError(f"it could not write to scratch space ({error.strerror})") from error
