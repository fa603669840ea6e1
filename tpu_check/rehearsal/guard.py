"""Judges each system call by which the script could change a file, or reach another program.

Landlock alone leaves out modes, times and most sockets, and does not say what it has refused.
A rehearsal has to know that, or it would blame the script for a command that failed.
"""

import ctypes
import errno
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from tpu_check.rehearsal.job import remove
from tpu_check.rehearsal.kernel import Bits, Call
from tpu_check.rehearsal.shadow import is_under

AT_FDCWD, AT_SYMLINK_NOFOLLOW, LONGEST_PATH, WHOLE = -100, 0x100, 4096, 0xFFFFFFFF
SET_FILE_FLAGS = (0x40086602, 0x401C5820)  # The requests of `ioctl` that chattr makes.
# Newer ways to do the same: io_uring, openat2, fchmodat2, setxattrat, removexattrat and
# file_setattr. Programs fall back on the old ones. The numbers hold on every processor.
ABSENT_CALLS = (425, 437, 452, 463, 466, 469)
SHARED_MEMORY = "/dev/shm"  # Python's locks between processes live there, and people's data too.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts")
# The C library asks these who a user is, and reads /etc if they do not answer.
NAME_SERVICES = ("/run/nscd", "/run/systemd", "/var/lib/sss")
OWN_FILES = {  # They mean another file in each process.
    "/proc/self": "",
    "/proc/thread-self": "",
    "/dev/fd": "/fd",
    "/dev/stdout": "/fd/1",
    "/dev/stderr": "/fd/2",
}


class Target(NamedTuple):
    """The positions of the arguments that name a file."""

    path: int | None = None
    folder: int | None = None  # A descriptor: where the path starts, or without one the file.
    follows_link: bool = False
    flags: int | None = None  # These can say not to follow it.


FILE_CALLS = {
    name: targets
    for names, targets in {
        "open creat truncate chmod chown utime utimes": [Target(0, None, True)],
        "setxattr removexattr": [Target(0, None, True)],
        "openat fchmodat futimesat": [Target(1, 0, True)],
        "utimensat": [Target(1, 0, True, flags=3)],
        "fchownat": [Target(1, 0, True, flags=4)],
        "fchmod fchown fsetxattr fremovexattr ioctl": [Target(None, 0)],
        "mkdir mknod rmdir unlink lchown lsetxattr lremovexattr": [Target(0)],
        "mkdirat mknodat unlinkat": [Target(1, 0)],
        "rename link": [Target(0), Target(1)],
        "renameat renameat2 linkat": [Target(1, 0), Target(3, 2)],
        "symlink": [Target(1)],
        "symlinkat": [Target(2, 1)],
    }.items()
    for name in names.split()
}
MAKERS = ("open", "creat", "mk", "link", "symlink", "rename")  # How those that make files begin.
NETWORK_CALLS = ("socket", "socketpair", "connect")
WRITING = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)
ONLY_IF = {
    "open": [Bits(1, flag, flag) for flag in WRITING],
    "openat": [Bits(2, flag, flag) for flag in WRITING],
    "ioctl": [Bits(1, WHOLE, request) for request in SET_FILE_FLAGS],
    # The shadow makes thousands of links in a folder that it has open. Landlock covers those.
    "symlinkat": [Bits(1, WHOLE, AT_FDCWD & WHOLE)],
}


def watched_calls(online: bool) -> dict[str, Sequence[Bits]]:
    return {name: ONLY_IF.get(name, []) for name in (*FILE_CALLS, *NETWORK_CALLS * (not online))}


class Verdict(NamedTuple):
    error: int = 0
    kind: str = ""  # "write" or "network", for a refusal that the report should explain.
    path: str = ""


class Guard:
    def __init__(self, writable: Sequence[str]) -> None:
        """The first of these places is the scratch space."""
        self._writable = [os.path.realpath(place) for place in writable]
        self._made_in_memory: set[str] = set()

    def free_shared_memory(self) -> None:
        for path in self._made_in_memory:
            remove(path)

    def judge(self, call: Call) -> Verdict:
        try:
            if call.name in NETWORK_CALLS:
                return self._judge_socket(call)
            paths = (_path_of(call, target) for target in FILE_CALLS[call.name])
            verdicts = (self._judge_file(call.name, path) for path in paths)
            return next((each for each in verdicts if each.error), Verdict())
        except (OSError, OverflowError) as error:  # What cannot be read is not allowed.
            return Verdict(getattr(error, "errno", None) or errno.EFAULT)

    def _is_writable(self, call_name: str, path: str) -> bool:
        if any(is_under(path, place) for place in self._writable):
            return True
        if not path.startswith(f"{SHARED_MEMORY}/"):
            return False
        top = "/".join(path.split("/")[:4])
        if call_name.startswith(MAKERS) and not os.path.lexists(top):
            self._made_in_memory.add(top)
        return top in self._made_in_memory

    def _judge_file(self, call_name: str, path: str) -> Verdict:
        if self._is_writable(call_name, path):
            return Verdict()
        if path.startswith(("/dev/", "/proc/")) and not path.startswith(f"{SHARED_MEMORY}/"):
            is_opened = call_name in ("open", "openat", "creat")  # Landlock allows a few devices.
            return Verdict(0 if is_opened else errno.EACCES)
        exists = os.path.lexists(path)
        if call_name.startswith("mkdir") and exists:  # As `mkdir -p` and `rm -f` expect.
            return Verdict(errno.EEXIST)
        if call_name.startswith(("unlink", "rmdir")) and not exists:
            return Verdict(errno.ENOENT, "write", path)
        return Verdict(errno.EACCES, "write", path)

    def _judge_socket(self, call: Call) -> Verdict:
        """Only the script's own processes may talk, over connections that are made in scratch."""
        refused = Verdict(errno.EACCES, "network")
        if call.name != "connect":
            family, kind = call.arguments[0] & WHOLE, call.arguments[1] & 0xF
            if family == socket.AF_NETLINK:  # It leads to the kernel, and callers do without.
                return Verdict(errno.EACCES)
            needs_connection = kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
            return Verdict() if family == socket.AF_UNIX and needs_connection else refused
        _, address, size, *_ = call.arguments
        name = _text_at(call.thread, address + 2, (size & 0xFF) - 2)  # It follows the family.
        if not name:  # An abstract name, which any program may have taken.
            return refused
        path = os.path.realpath(os.path.join(f"/proc/{call.thread}/cwd", name))
        if any(is_under(path, service) for service in NAME_SERVICES):
            return Verdict(errno.ENOENT)
        return Verdict() if is_under(path, self._writable[0]) else refused


def _text_at(thread: int, address: int, most: int = LONGEST_PATH) -> str:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, most, address).partition(b"\0")[0])
    finally:
        os.close(memory)


def _path_of(call: Call, target: Target) -> str:
    """The file that a call means, with no link left on the way to it."""
    process, arguments = f"/proc/{call.thread}", call.arguments
    address = 0 if target.path is None else arguments[target.path]
    path = _text_at(call.thread, address) if address else ""
    for alias, meaning in OWN_FILES.items():
        if is_under(path, alias):
            path = process + meaning + path.removeprefix(alias)
    if not path.startswith("/"):
        folder = AT_FDCWD if target.folder is None else ctypes.c_int(arguments[target.folder]).value
        start = os.readlink(f"{process}/cwd" if folder == AT_FDCWD else f"{process}/fd/{folder}")
        if not start.startswith("/"):  # A pipe or a socket.
            return f"{process}/fd/{folder}"
        path = os.path.join(start, path)  # With no path it ends in a slash.
    stops_at_link = target.flags is not None and arguments[target.flags] & AT_SYMLINK_NOFOLLOW
    above, name = os.path.split(path)
    if (target.follows_link and not stops_at_link) or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(above), name)
