"""What Linux offers a process that wants to give up its rights: Landlock and seccomp.

Both bind the process's compiled code and its children, need no root, and cannot be undone. They
are called through ctypes, so that a notebook on Colab has nothing to install.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tpu_check.errors import ConfinementError

PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38

# From linux/landlock.h. Its system calls have the same numbers on every processor.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH = 1, 1
WRITE_FILE, TRUNCATE, SCOPE_SIGNAL = 1 << 1, 1 << 14, 1 << 1
REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))

# From seccomp.h and linux/seccomp.h.
ALLOW, NOTIFY, FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
MASKED_EQUAL, WAIT_KILLABLY, CONTINUE, WAKE_ON_THIS_CORE = 7, 10, 1, 1
RECEIVE, SEND, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
NOTIFICATION, RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")


class Bits(NamedTuple):
    """Holds for a system call whose argument at `position`, under `mask`, equals `value`."""

    position: int
    mask: int
    value: int


ALWAYS = Bits(0, 0, 0)


class Call(NamedTuple):
    """A system call that waits for its answer."""

    id: int
    thread: int
    name: str
    arguments: Sequence[int]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@functools.cache
def _libseccomp() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
        library.seccomp_init.restype = ctypes.c_void_p
        library.seccomp_notify_fd.argtypes = [ctypes.c_void_p]
    except (OSError, AttributeError) as error:
        raise ConfinementError("libseccomp 2.5 or later is not installed") from error
    return library


def _system_call(number: int, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := _libc().syscall(ctypes.c_long(number), *words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def switch_on(option: int) -> None:
    _libc().prctl(option, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def write_only_in(places: Iterable[str]) -> None:
    """From now on, refuse this thread and its descendants any write outside these places."""
    try:
        version = _system_call(CREATE_RULESET, 0, 0, ASK_VERSION)
    except OSError as error:
        raise ConfinementError(f"this kernel offers no Landlock ({error.strerror})") from error
    if version < 2:  # The first version refuses every move from one folder to another.
        raise ConfinementError("this kernel's Landlock is older than that of Linux 5.19")
    on_files = WRITE_FILE | (TRUNCATE if version >= 3 else 0)
    on_folders = on_files | REMOVE_MAKE_AND_MOVE
    handled = struct.pack("=QQQ", on_folders, 0, SCOPE_SIGNAL if version >= 6 else 0)
    rules = _system_call(CREATE_RULESET, handled, len(handled), 0)
    for place in filter(os.path.exists, places):
        rights, opened = on_folders if os.path.isdir(place) else on_files, os.open(place, os.O_PATH)
        _system_call(ADD_RULE, rules, PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    switch_on(PR_SET_NO_NEW_PRIVS)
    _system_call(RESTRICT_SELF, rules, 0)
    os.close(rules)


def _number_of(name: str) -> int:
    """Negative for a call that this processor lacks."""
    return int(_libseccomp().seccomp_syscall_resolve_name(name.encode()))


def filter_calls(asked: Mapping[str, Sequence[Bits]], absent: Iterable[int]) -> int:
    """Make these calls wait for an answer, and return the descriptor on which they are heard.

    A call with conditions waits only if one of them holds. The `absent` numbers fail as they would
    on an older kernel.
    """
    library = _libseccomp()
    rules = ctypes.c_void_p(library.seccomp_init(ALLOW))

    def add(action: int, number: int, bits: Bits = ALWAYS) -> None:
        test = struct.pack("=IIQQ", bits.position, MASKED_EQUAL, bits.mask, bits.value)
        check(library.seccomp_rule_add_array(rules, action, number, int(bits != ALWAYS), test))

    def check(result: int) -> int:
        if result < 0:
            raise ConfinementError(f"seccomp refused to watch its calls ({os.strerror(-result)})")
        return result

    library.seccomp_attr_set(rules, WAIT_KILLABLY, 1)  # Where it exists, fewer calls get EINTR.
    for name, conditions in asked.items():
        if (number := _number_of(name)) >= 0:
            for bits in conditions or [ALWAYS]:
                add(NOTIFY, number, bits)
    for number in absent:
        add(FAIL_WITH | errno.ENOSYS, number)
    check(library.seccomp_load(rules))
    return check(library.seccomp_notify_fd(rules))


class Listener:
    """The other end of `filter_calls`, in a process that is not confined."""

    def __init__(self, descriptor: int, names: Iterable[str]) -> None:
        self.descriptor, self._names = descriptor, {_number_of(name): name for name in names}
        with contextlib.suppress(OSError):  # It is only faster, and needs Linux 6.6.
            fcntl.ioctl(descriptor, SET_FLAGS, WAKE_ON_THIS_CORE)

    def receive(self) -> Iterator[Call]:
        """The next call, unless its process has just died."""
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            packed = fcntl.ioctl(self.descriptor, RECEIVE, bytes(NOTIFICATION.size))
            call_id, thread, _, number, _, _, *arguments = NOTIFICATION.unpack(packed)
            yield Call(call_id, thread, self._names[number], arguments)

    def answer(self, call_id: int, error: int) -> None:
        """With no error, the kernel carries the call out."""
        with contextlib.suppress(FileNotFoundError):
            response = RESPONSE.pack(call_id, 0, -error, 0 if error else CONTINUE)
            fcntl.ioctl(self.descriptor, SEND, response)
