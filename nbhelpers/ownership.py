"""One process at a time owns a folder, and a run reports through the one that it owns.

The lock is the operating system's, on the folder itself. It leaves no file behind, and ends with
its process however that dies, so a killed job never blocks the next.
"""

import os
import sys
import weakref
from pathlib import Path

from nbhelpers.errors import ParameterError

# `nbhelpers run` holds a lesson's folder on behalf of its kernel, and names it in this variable.
RUN_FOLDER = "NBHELPERS_RUN_FOLDER"
NOTICES = ".notices"  # A file there, which it relays: a cell's output never reaches a terminal.


def say(text: str) -> None:
    """Print a notice, which `nbhelpers run` also shows in its terminal."""
    print(text)
    if folder := os.getenv(RUN_FOLDER):
        with open(Path(folder, NOTICES), "a", encoding="utf-8", errors="backslashreplace") as file:
            print(text, file=file)


class Claim:
    """The folder is owned for as long as something refers to this."""


_claims: "weakref.WeakValueDictionary[tuple[int, int], Claim]" = weakref.WeakValueDictionary()


def claim(folder: Path, refusal: Exception) -> Claim:
    """Own an existing folder, or raise `refusal`. A process never refuses itself."""
    status = folder.stat()
    identity = (status.st_dev, status.st_ino)
    if held := _claims.get(identity):
        return held
    held = Claim()
    if os.getenv(RUN_FOLDER) != str(folder.resolve()):
        try:
            weakref.finalize(held, os.close, _lock(folder))
        except BlockingIOError:
            raise refusal from None
        except OSError:
            say(f"This file system cannot lock {folder.name}, so run one job at a time in it.")
    _claims[identity] = held
    return held


def claim_output(folder: Path, elsewhere: str, if_in_use: str) -> Claim:
    """Make and own a run's output folder. The two texts are the fixes that a refusal offers."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ParameterError(f"Cannot make {folder} ({error}). {elsewhere}") from error
    except UnicodeEncodeError as error:
        raise ParameterError(f"This locale cannot spell {folder!a}. Set LANG=C.UTF-8.") from error
    if not os.access(folder, os.W_OK):
        raise ParameterError(f"{folder} is read-only. {elsewhere}")
    return claim(folder, ParameterError(f"Another run is using {folder}. {if_in_use}"))


def _lock(folder: Path) -> int:
    if sys.platform == "win32":
        raise OSError("Windows has no lock for a folder.")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
