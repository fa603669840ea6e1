"""The functions that take a path, and how each is sent to the shadow."""

import builtins
import functools
import os
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tpu_check.rehearsal.imports import Importer
from tpu_check.rehearsal.listing import Listing
from tpu_check.rehearsal.shadow import Shadow

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each module, its functions with their leading arguments. After the colon is what is done with
# that path: it is read, listed, written, removed, discarded with all that it holds, entered,
# opened in the mode that follows, or written in. To peek and to own are to read and to write
# without following a link. SQLite's path may be a URI, which holds the mode.
FUNCTIONS = {
    "builtins": ["open file:open"],
    "os": [
        "open path:open",
        *("stat path:read", "statvfs path:read", "access path:read"),
        *("listxattr path:read", "getxattr path:read", "lstat path:peek", "readlink path:peek"),
        *("listdir path:list", "scandir path:list", "chdir path:enter"),
        *("truncate path:write", "chmod path:write", "chown path:write", "utime path:write"),
        *("setxattr path:write", "mkdir path:remove", "mkfifo path:remove", "rmdir path:remove"),
        *("remove path:remove", "unlink path:remove", "symlink src:target dst:remove"),
        *("rename src:own dst:remove", "replace src:own dst:remove", "link src:write dst:remove"),
    ],
    "shutil": ["rmtree path:remove"],
    "dbm": ["open file:in"],
    "sqlite3": ["connect database:sqlite"],
    "h5py": ["File.__init__ self name:open"],
    "safetensors.numpy": ["save_file tensor_dict filename:write", "load_file filename:read"],
    "jax": ["profiler.start_trace log_dir:in", "profiler.trace log_dir:in"],
    "keras": [
        "callbacks.OrbaxCheckpoint.__init__ self directory:in",
        "callbacks.TensorBoard.__init__ self log_dir:in",
    ],
    "orbax.checkpoint": [
        "CheckpointManager.__init__ self directory:in",
        *("Checkpointer.save self directory:in", "Checkpointer.restore self directory:read"),
        "AsyncCheckpointer.save self directory:in",
        "AsyncCheckpointer.restore self directory:read",
    ],
    "tensorflow": [
        *("io.gfile.GFile.__init__ self name:open", "io.gfile.copy src:read dst:write"),
        *("io.gfile.exists path:read", "io.gfile.isdir path:read", "io.gfile.stat path:read"),
        *("io.gfile.listdir path:list", "io.gfile.walk top:list", "io.gfile.glob pattern:read"),
        *("io.gfile.makedirs path:write", "io.gfile.mkdir path:write"),
        *("io.gfile.remove path:remove", "io.gfile.rmtree path:discard"),
        "io.gfile.rename src:write dst:remove",
        *("io.read_file filename:read", "io.write_file filename:write"),
        "io.TFRecordWriter.__init__ self path:write",
        "data.TFRecordDataset.__init__ self filenames:read",
        *("data.Dataset.cache self filename:in", "data.Dataset.snapshot self path:in"),
        "data.Dataset.save self path:in",
        *(
            "train.Checkpoint.save self file_prefix:in",
            "train.Checkpoint.write self file_prefix:in",
        ),
        "train.Checkpoint.restore self save_path:read",
        "train.Checkpoint.read self save_path:read",
        "train.CheckpointManager.__init__ self checkpoint directory:in",
        "train.latest_checkpoint checkpoint_dir:list",
        *("saved_model.save obj export_dir:in", "saved_model.load export_dir:read"),
        *("summary.create_file_writer logdir:in", "profiler.experimental.start logdir:in"),
        "profiler.experimental.Profile.__init__ self logdir:in",
    ],
}
WITHOUT_FOLLOWING = {"read": "peek", "write": "own"}
PLAIN_SCANDIR = os.scandir


def redirect(shadow: Shadow, importer: Importer, refuse: Callable[[str], object]) -> None:
    plain_open = builtins.open
    for module in FUNCTIONS:
        importer.after(module, functools.partial(_redirect_module, module, shadow))
    for loaded in list(sys.modules.values()):  # io and bz2, for two, have their own name for it.
        for name, value in list(getattr(loaded, "__dict__", {}).items()):
            if value is plain_open:
                setattr(loaded, name, builtins.open)
    sys.addaudithook(functools.partial(_refuse_other_writes, shadow, refuse))


def _redirect_module(module: str, shadow: Shadow) -> None:
    for entry in FUNCTIONS[module]:
        dotted, *arguments = entry.split()
        above, _, name = dotted.rpartition(".")
        try:
            owner = attrgetter(above)(sys.modules[module]) if above else sys.modules[module]
            function = getattr(owner, name)
        except AttributeError:  # This version lacks it, so the script cannot call it either.
            continue
        redirected = _Redirected(function, arguments, shadow).as_used_in(owner)
        setattr(owner, name, redirected)
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if function in able:
                able.add(redirected)


class _Redirected:
    """Like the built-in function that it may stand for, it does not become a method of a class."""

    def __init__(self, function: Any, arguments: list[str], shadow: Shadow) -> None:
        functools.update_wrapper(self, function)
        self._function, self._shadow = function, shadow
        self._uses = [argument.partition(":")[::2] for argument in arguments]

    def as_used_in(self, owner: Any) -> Callable[..., Any]:
        if not isinstance(owner, type):
            return self
        return functools.wraps(self._function)(lambda *args, **kwargs: self(*args, **kwargs))

    def __reduce__(self) -> Any:
        return self._function.__qualname__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_by_descriptor = any(value for name, value in kwargs.items() if name.endswith("dir_fd"))
        if self._shadow.is_working or is_by_descriptor:
            return self._function(*args, **kwargs)
        given = list(args)
        for position, (name, use) in enumerate(self._uses):
            mode = next(iter(args[position + 1 :]), kwargs.get("mode", kwargs.get("flags", "r")))
            if not kwargs.get("follow_symlinks", True):
                use = WITHOUT_FOLLOWING.get(use, use)
            if use and position < len(given):
                given[position] = self._placed(given[position], use, mode)
            elif use and name in kwargs:
                kwargs[name] = self._placed(kwargs[name], use, mode)
        result = self._function(*given, **kwargs)
        # By descriptor is how rmtree lists, and it must not follow a placeholder.
        if self._function is PLAIN_SCANDIR and int not in map(type, (*args, *kwargs.values())):
            return Listing(result, self._shadow)
        return result

    def _placed(self, path: Any, use: str, mode: Any) -> Any:
        shadow = self._shadow
        if isinstance(path, list | tuple):
            return [self._placed(each, use, mode) for each in path]
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:"):
            return path
        match use:
            case "open" if isinstance(mode, int) and mode & WRITING_FLAGS:
                placed = shadow.for_writing(path, keep=not mode & os.O_TRUNC)
            case "open" if isinstance(mode, str) and set(mode) & set("wax+"):
                placed = shadow.for_writing(path, keep="w" not in mode)
            case "open" | "read":
                placed = shadow.for_reading(path)
            case "peek":
                placed = shadow.for_reading(path, follow=False)
            case "target":
                placed = shadow.for_reading(path) if os.path.isabs(path) else path
            case "list":
                placed = shadow.for_listing(path)
            case "sqlite" if isinstance(path, str) and path.startswith("file:"):
                placed = self._placed_uri(path)
            case "write" | "sqlite":
                placed = shadow.for_writing(path)
            case "own":
                placed = shadow.for_writing(path, follow=False)
            case "remove":
                placed = shadow.for_removing(path)
            case "discard":
                placed = shadow.emptied(path)
            case "enter":
                placed = path if shadow.is_exempt(path) else shadow.copy_folder(path)
            case _:
                placed = shadow.for_writing_in(path)
        is_moved_bytes = isinstance(path, bytes) and placed is not path
        return os.fsencode(placed) if is_moved_bytes else placed

    def _placed_uri(self, uri: str) -> str:
        parts = urlsplit(uri)
        mode = parse_qs(parts.query).get("mode")
        if mode == ["memory"]:
            return uri
        file = self._placed(unquote(parts.path), "read" if mode == ["ro"] else "write", None)
        return f"file:{quote(file)}?{parts.query}"


def _refuse_other_writes(
    shadow: Shadow, refuse: Callable[[str], object], event: str, details: tuple[Any, ...]
) -> None:
    """Python reports every file that it opens, by whichever function."""
    if event != "open" or shadow.is_working:
        return
    path, _, flags = details
    if isinstance(path, int) or not flags & WRITING_FLAGS or shadow.would_take(path):
        return
    shadow.for_writing(path)  # That is enough if the path is relative.
    if not shadow.would_take(path):
        refuse(shadow.real_name(path))
