"""What a kernel can find out about the notebook that it runs."""

import ast
import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nbhelpers.errors import ParameterError, suggestion
from nbhelpers.parameters import RUNTIME, plain

HEADING = re.compile(r"# Parameters\n\w+ = ")  # Of the cell that papermill adds.
failed_checks: dict[str, str] = {}  # The message of each cell that has not passed since it failed.


def file_stem() -> str | None:
    """The notebook's name, under the commands of papermill, nbconvert, nbval and JupyterLab."""
    places = [
        *_command_of("papermill", "nbconvert"),
        _under_nbval(),
        os.getenv("JPY_SESSION_NAME", ""),
    ]
    return next((Path(place).stem for place in places if place.endswith(".ipynb")), None)


def code_digest(namespace: Mapping[str, Any]) -> str:
    """Stands for the cells that have run, apart from the values that papermill set."""
    cells = {cell for cell in _cells_run(namespace) if not HEADING.match(cell)}
    return hashlib.sha256(ascii(sorted(cells)).encode()).hexdigest()[:16]


def _cells_run(namespace: Mapping[str, Any]) -> list[str]:
    cells = namespace.get("In")
    return cells if isinstance(cells, list) else []


def _under_nbval() -> str:
    path = os.getenv("PYTEST_CURRENT_TEST", "").partition("::")[0]
    return path if path.endswith(".ipynb") else ""


def watch_checks(namespace: Mapping[str, Any]) -> None:
    """Keep `failed_checks`. papermill stops at a failure, but nbval and a reader can go on."""
    failed_checks.clear()
    if "get_ipython" in namespace:
        events = namespace["get_ipython"]().events
        if _note_ending not in events.callbacks["post_run_cell"]:
            events.register("pre_run_cell", lambda info: failed_checks.pop(_cell_of(info), None))
            events.register("post_run_cell", _note_ending)


def _note_ending(result: Any) -> None:
    error = result.error_before_exec or result.error_in_exec
    if isinstance(error, AssertionError) or (error and _under_nbval()):
        failed_checks[_cell_of(result.info)] = str(error)


def _cell_of(info: Any) -> str:
    """Not every program gives a cell an id, and mending a cell seldom changes its start."""
    return str(getattr(info, "cell_id", None) or info.raw_cell.partition("\n")[0])


def _command_of(*programs: str) -> list[str]:
    """The command that started this kernel, if it is one of these programs."""
    if "JPY_PARENT_PID" not in os.environ:
        return []
    import psutil  # Every kernel has it.

    with contextlib.suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        if any(Path(word).name.endswith(programs) for word in words[:3]):
            return list(words)
    return []


def injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """The parameters that papermill set. It accepts any name, so a misspelt one is refused here.

    Its values arrive in a cell just after the parameters cell, and IPython keeps both in `In`.
    """
    for earlier, cell in itertools.pairwise(_cells_run(namespace)):
        declared = _assigned_in(earlier)
        if HEADING.match(cell) and set(declared).intersection(RUNTIME):
            may_be_typed = HEADING.match(earlier) or os.getenv("JPY_SESSION_NAME")
            if may_be_typed and not _command_of("papermill"):  # Readers use that heading too.
                break
            names = [name for name in _assigned_in(cell) if not name.startswith("PAPERMILL_")]
            check_names(names, list(dict.fromkeys(declared)))
            for name in names:
                if isinstance(namespace.get(name), str) and namespace[name] == "None":
                    raise ParameterError(f"{name} is the text 'None'. In a YAML file, write null.")
            return names
    return []


def texts_in(namespace: Mapping[str, Any]) -> list[str]:
    """The variables that may name a file, a folder or a bucket."""
    values = (plain(value) for name, value in namespace.items() if not name.startswith("_"))
    return [each for each in values if isinstance(each, str) and each.isprintable()]


def refuse_if_written_for_jax(lesson: str) -> None:
    """A copy of a JAX lesson that does not say so would get TensorFlow in silence."""
    package = Path(__file__).parent
    for file in (folder / "notebooks" / f"{lesson}.ipynb" for folder in (package, package.parent)):
        if file.is_file() and rb"backend=\"jax\"" in file.read_bytes():
            raise ParameterError(f"{lesson} needs JAX. Copy the set-up cell of today's lesson.")


def _assigned_in(cell: str) -> list[str]:
    with contextlib.suppress(SyntaxError):
        names = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))
        return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []


def check_names(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise ParameterError(
                f"No parameter is called {name!r}.{suggestion(name, known)} "
                f"The choices are: {', '.join(known)}."
            )
