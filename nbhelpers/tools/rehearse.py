"""`nbhelpers rehearse`: the command line of `tpu_check.rehearse`."""

import contextlib
import json
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tpu_check
from nbhelpers.errors import ParameterError
from tpu_check.rehearsal.job import ENDING_SIGNALS
from tpu_check.rehearsal.launch import Interrupted
from tpu_check.targets import find_target


def main(
    script: Path,
    tpu: str,
    steps: int,
    report_file: Path | None,
    arguments: list[str],
    **freedoms: bool,
) -> int:
    if report_file and (report_file.suffix != ".json" or not report_file.parent.is_dir()):
        raise ParameterError(
            f"--json needs a .json file in a folder that exists, not {report_file}."
        )
    with _interrupted_by_signals() as received:
        try:
            replicas, parameters = find_target(tpu, "--tpu").replicas, None
            if script.suffix == ".ipynb" and script.is_file():
                arguments, parameters = [], _parameters(script, arguments, replicas)
            report = tpu_check.rehearse(
                script, tpu, steps, arguments, parameters=parameters, **freedoms
            )
        except tpu_check.UsageError as error:
            raise ParameterError(str(error)) from None
        except Interrupted as interruption:
            report = interruption.report
    if report_file:  # First, since the terminal may be gone.
        report_file.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
    print(f"\n{report}")
    if received:
        return 128 + received[0]
    return 1 if report.errors else 3 if report.unchecked else 0


@contextlib.contextmanager
def _interrupted_by_signals() -> Iterator[list[int]]:
    """Any signal that would end this process acts as Ctrl-C does. A second one changes nothing."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as undo:
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                undo.callback(signal.signal, number, signal.signal(number, interrupt))
        yield received


def _parameters(file: Path, words: list[str], replicas: int) -> dict[str, Any]:
    from nbhelpers.tools.lessons import parameters_of, read_notebook, tagged
    from nbhelpers.tools.values import Word, check_declared, values_for

    if len(words) % 3 or set(words[::3]) - {"-p"}:
        raise ParameterError("A notebook's arguments are its parameters, as in: -- -p epochs 3")
    given = dict(zip(words[1::3], map(Word, words[2::3]), strict=True))
    declared = parameters_of(notebook := read_notebook(file), file.name)
    check_declared(given, declared)
    # A lesson that finds no chip makes as many logical devices as this parameter says.
    is_lesson = "replicas" in declared and tagged(notebook, "setup")
    return ({"replicas": replicas} if is_lesson else {}) | values_for(given, declared)
