"""A shadow of the file system, which takes whatever the script writes.

The shadow begins as placeholders, which are links to the real files. On the way to anything that is
written, each folder's placeholder becomes a folder of them, and the file itself a copy. The script
runs in the shadow of its working folder, so that code outside Python finds by a relative path what
the script wrote. This lets a script go on. It is confinement that keeps the real files safe.
"""

import collections
import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# How much of a folder is copied in advance, for writers that cannot be intercepted.
MOST_ENTRIES, MOST_BYTES, LARGEST_FOLDER, LARGEST_FILE = 5000, 2**27, 1000, 2**23
PLACEHOLDER = "/."  # Its target begins so, which tells it from a link of the user's.


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class Shadow:
    def __init__(self, scratch: Path, caches: Sequence[str]) -> None:
        self._scratch, self.root = str(scratch), str(scratch / "files")
        self._temporary = str(scratch / "tmp")
        self._exempt = "/dev", "/proc", self._scratch, *caches, *map(os.path.realpath, caches)
        self._changed: set[str] = set()  # Real names, of what was written, made or removed.
        self._with_news: set[str] = set()  # The folders that hold those.
        self._prefixes: set[str] = set()  # A checkpoint "a/b" is files such as "a/b-1.index".
        self._lock, self._thread = threading.RLock(), threading.local()
        os.symlink(f"{PLACEHOLDER}/", self.root)

    @property
    def is_working(self) -> bool:
        """Whether this thread is in one of the methods here, whose own calls are not redirected."""
        return getattr(self._thread, "is_working", False)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            before, self._thread.is_working = self.is_working, True
            try:
                yield
            finally:
                self._thread.is_working = before

    def real_name(self, path: Any) -> str:
        """The absolute name that a path has outside the rehearsal. A bucket is /gs:/bucket."""
        name = os.fsdecode(path)
        name = os.path.abspath(f"/{name}" if "://" in name else name)
        return name.removeprefix(self.root) or "/"

    def is_exempt(self, path: Any) -> bool:
        name = os.path.abspath(os.fsdecode(path))
        return not is_under(name, self.root) and any(is_under(name, each) for each in self._exempt)

    def has_own(self, path: str) -> bool:
        """Whether the script has written this file, which is then not where its real name says."""
        place = self.for_reading(path)
        with self._working():
            return place is not path and os.path.isfile(place) and not _stood_for(place)

    def is_placeholder(self, place: Any) -> bool:
        with self._working():
            return bool(_stood_for(place))

    def would_take(self, path: Any) -> bool:
        """Whether a write to this very path would leave the real files alone."""
        with self._working():
            written = os.path.realpath(os.fsdecode(path))
        is_device = os.fsdecode(path).startswith(("/dev/", "/proc/"))  # As /dev/stdout is.
        return is_device or is_under(written, self.root) or self.is_exempt(written)

    def for_reading(self, path: Any, follow: bool = True) -> Any:
        """The shadow's path if the script has changed it, or one above it. Otherwise the same.

        Without `follow`, the caller wants to see a link itself, and so must not get a placeholder.
        """
        name = above = self.real_name(path)
        if is_under(name, self._temporary):
            name = above = self.real_name(self._past_temporary_links(name, follow))
        while above not in self._changed and above != "/":
            above = os.path.dirname(above)
        is_changed = above in self._changed or name.startswith(tuple(self._prefixes))
        place = self.root + name if is_changed else path
        if follow:
            return place
        with self._working():
            return _stood_for(place) or place

    def for_listing(self, path: Any) -> Any:
        name = self.real_name(path)
        has_news = name in self._with_news
        is_relative = not os.path.isabs(path) and "://" not in os.fsdecode(path)
        path = path if is_relative else self.root + name if has_news else self.for_reading(path)
        with self._working():  # A walk does not go through links, so it must not meet ours.
            folder = os.path.realpath(os.fsdecode(path))
            if is_under(folder, self.root) and os.path.isdir(folder):
                for entry in list(os.scandir(folder)):
                    with contextlib.suppress(PermissionError):  # The walk may not want this one.
                        self._open_up(entry.path)
        return path

    def for_writing(self, path: Any, keep: bool = True, follow: bool = True) -> Any:
        """Where to write in its place. Without `keep`, the old content need not be copied."""
        place = self.for_removing(path, follow)
        if place is not path:
            with self._working():
                if _stood_for(place) and os.path.isfile(place):
                    self._copy(place, keep)
        return place

    def for_removing(self, path: Any, follow: bool = False) -> Any:
        """Its place in a folder of the shadow's own, where a file may still be a placeholder."""
        outside = self._past_temporary_links(path, follow)
        if self.is_exempt(outside):
            return path
        given, is_bucket = self.real_name(outside), "://" in os.fsdecode(path)
        with self._working():
            name = self._open_way_to(given, follow)
            if name != given and self.is_exempt(name):  # A link leads there.
                return name
            nearest = next(each for each in (Path(name), *Path(name).parents) if each.exists())
            if not is_bucket and not os.access(nearest, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fsdecode(path))
            if is_bucket:  # It has no folders that could be missing.
                os.makedirs(os.path.dirname(self.root + name), exist_ok=True)
            self._open_up(self.root + name)
            self._changed |= {given, name}
            self._with_news |= {os.path.dirname(given), os.path.dirname(name)}
        return self.root + name

    def emptied(self, path: Any) -> Any:
        """For a library that removes a folder, and would follow the links in it."""
        place = self.for_writing(path)
        with self._working():
            if is_under(os.fsdecode(place), self.root) and os.path.isdir(place):
                shutil.rmtree(place)
                os.mkdir(place)
        return place

    def for_writing_in(self, path: Any) -> Any:
        """For a library that is given a folder, or the start of its files' names."""
        place = self.for_writing(path)
        if place is not path:
            with self._working():
                if os.path.isdir(place):
                    self.copy_folder(place)
                self._prefixes.add(self.real_name(path))
        return place

    def copy_folder(self, folder: Any) -> str:
        """Copy a folder's small files, nearest first, and return its place in the shadow."""
        with self._working():
            top = self.root + self._open_way_to(self.real_name(folder), follow=True)
            pending, seen, entries, size = collections.deque([top]), {top}, 0, 0
            while pending and entries < MOST_ENTRIES:
                with contextlib.suppress(OSError):  # What cannot be read cannot be copied.
                    self._open_up(current := pending.popleft())
                    for entry in list(os.scandir(current))[:MOST_ENTRIES]:
                        entries += 1
                        if self._is_worth_opening(entry):
                            name = self._open_way_to(self.real_name(entry.path), follow=True)
                            if not self.is_exempt(name) and self.root + name not in seen:
                                seen.add(self.root + name)
                                pending.append(self.root + name)
                        elif _stood_for(entry.path) and os.path.isfile(entry):
                            more = entry.stat().st_size
                            if more <= min(LARGEST_FILE, MOST_BYTES - size):
                                size += more
                                self._copy(entry.path, keep=True)
        return top

    def _is_worth_opening(self, entry: os.DirEntry[str]) -> bool:
        """Data sets, version control and virtual environments stay placeholders."""
        if entry.name.startswith(".") or not os.path.isdir(entry) or not os.access(entry, os.R_OK):
            return False
        names = os.listdir(entry)
        return len(names) <= LARGEST_FOLDER and "pyvenv.cfg" not in names

    def _past_temporary_links(self, path: Any, follow: bool) -> Any:
        """A link in a temporary folder can lead to a real file."""
        name = os.path.abspath(os.fsdecode(path))
        if not is_under(name, self._temporary):
            return path
        above, last = (name, "") if follow else os.path.split(name)
        with self._working():
            return os.path.join(os.path.realpath(above), last)

    def _open_way_to(self, name: str, follow: bool) -> str:
        """Open the folders above it, and return the name that it has once links are followed."""
        reached = ""
        for part in Path(name).parts[1:]:
            self._open_up(self.root + reached)
            above, reached = reached or "/", f"{reached}/{part}"
            place = self.root + reached
            if (follow or reached != name) and os.path.islink(place) and not _stood_for(place):
                with contextlib.suppress(FileNotFoundError):
                    os.stat(place)  # It raises if the links form a circle.
                target = os.readlink(place)
                if target != self._kept_inside(target):
                    os.unlink(place)
                    os.symlink(self._kept_inside(target), place)
                onward = self.real_name(os.path.join(above, target) + name.removeprefix(reached))
                return onward if self.is_exempt(onward) else self._open_way_to(onward, follow)
        return name

    def _kept_inside(self, target: str) -> str:
        """What a link must say to lead to the same name in the shadow."""
        leads_out = os.path.isabs(target) and not self.is_exempt(target)
        return self.root + self.real_name(target) if leads_out else target

    def _open_up(self, place: str) -> None:
        """Turn a folder's placeholder into a folder of placeholders, with the user's links kept."""
        if not ((real := _stood_for(place)) and os.path.isdir(real)):
            return
        entries = list(os.scandir(real))
        with _keeping_times(os.path.dirname(place)):
            os.unlink(place)
            os.mkdir(place)
        folder = os.open(place, os.O_RDONLY)
        try:
            for entry in entries:
                link = self._kept_inside(os.readlink(entry)) if entry.is_symlink() else None
                os.symlink(link or PLACEHOLDER + entry.path, entry.name, dir_fd=folder)
        finally:
            os.close(folder)
        if _stood_for(head := f"{place}/HEAD") and os.path.isfile(head):
            self._copy(head, keep=True)  # git disowns a repository where this is a link.
        times = os.stat(real)
        os.utime(place, ns=(times.st_atime_ns, times.st_mtime_ns))

    def _copy(self, place: str, keep: bool) -> None:
        draft = os.path.join(self._scratch, f"copy-{os.getpid()}")  # The script may have forked.
        if keep:
            shutil.copy2(place, draft)
        else:
            Path(draft).write_bytes(b"")
            shutil.copymode(place, draft)
        with _keeping_times(os.path.dirname(place)):
            os.replace(draft, place)


@contextlib.contextmanager
def _keeping_times(folder: str) -> Iterator[None]:
    """A script may look for the latest of its runs' folders."""
    times = os.stat(folder)
    yield
    os.utime(folder, ns=(times.st_atime_ns, times.st_mtime_ns))


def _stood_for(place: Any) -> str | None:
    """The real file, if this is a placeholder."""
    target = os.fsdecode(os.readlink(place)) if os.path.islink(place) else ""
    return target.removeprefix(PLACEHOLDER) if target.startswith(f"{PLACEHOLDER}/") else None
