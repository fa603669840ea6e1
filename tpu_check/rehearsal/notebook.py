"""Runs a notebook's cells in the script's process, without its shell commands."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_check.errors import UsageError
from tpu_check.rehearsal.loops import Loops
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.finding import Place

# Any other magic may install, start a server or run a shell, and so is skipped.
HARMLESS = {"time", "timeit", "env", "cd", "pwd", "run", "writefile"}
RUNS_A_SCRIPT = re.compile(r"\bpython[\d.]* .*\.py\b")  # That may train.
ONLY_WRAPS_THE_CELL = re.compile(r"\A(\s*)%%(time|capture)\b")


def code_cells(file: Path, parameters: Mapping[str, Any]) -> dict[int, str | None]:
    """Each cell's source by its number, with `parameters` set at the end of the tagged one.

    It is None for a cell that is tagged as true only after all the training.
    """
    try:
        cells = json.loads(file.read_bytes())["cells"]
        code = {n: cell for n, cell in enumerate(cells, 1) if cell["cell_type"] == "code"}
        sources = {number: "".join(cell["source"]) for number, cell in code.items()}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} is not a Jupyter notebook. Save it again as .ipynb.") from error
    tagged = [n for n in code if "parameters" in code[n].get("metadata", {}).get("tags", [])]
    for name, value in parameters.items():  # As under papermill, only the first such cell counts.
        if not (tagged and re.search(rf"\b{re.escape(name)}\b", sources[tagged[0]])):
            raise UsageError(f'{file.name} has no {name} in a cell tagged "parameters".')
        sources[tagged[0]] += f"\n{name} = {value!r}"
    untrue = [n for n in code if "needs-training" in code[n].get("metadata", {}).get("tags", [])]
    return sources | dict.fromkeys(untrue)


def run_notebook(file: Path, parameters: Mapping[str, Any], loops: Loops, stage: Stage) -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    def skip(command: str) -> None:
        tell = stage.give_up if RUNS_A_SCRIPT.search(command) else stage.note
        tell(f"{stage.here()}: `{command.strip()[:80]}` was not run.")

    class Shell(InteractiveShell):
        def system(self, command: str) -> None:
            skip(f"!{command}")

        def getoutput(self, command: str, *options: Any, **named: Any) -> list[str]:
            skip(f"!{command}")
            return []

        def run_line_magic(self, name: str, line: str, depth: int = 1) -> Any:
            if name in HARMLESS:
                return super().run_line_magic(name, line, depth + 1)
            return None if name in ("matplotlib", "config") else skip(f"%{name} {line}")

        def run_cell_magic(self, name: str, line: str, cell: str) -> Any:
            is_harmless = name in HARMLESS
            return super().run_cell_magic(name, line, cell) if is_harmless else skip(f"%%{name}")

        def enable_gui(self, gui: Any = None) -> None:
            """Matplotlib asks for this, and there are no windows."""

    shell = Shell.instance(config=Config(HistoryManager={"enabled": False}))
    with shell.builtin_trap:
        for number, source in code_cells(file, parameters).items():
            if source is None:
                stage.note(f"Cell {number} is tagged needs-training, so it was not run.")
                continue
            source = ONLY_WRAPS_THE_CELL.sub(r"\1#", source)
            python = shell.transform_cell(source)
            dropped = len(re.findall("\n", source[: len(source) - len(source.lstrip())]))
            place = Place(str(file), cell=number)
            loops.run("\n" * dropped + python, f"{file}, cell {number}", place, shell.user_ns)
