"""The `nbhelpers` command. Subcommands import only what they need, so `doctor` always starts."""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any

from nbhelpers import __version__
from nbhelpers._errors import ExplainedError, ParameterError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nbhelpers",
        description="Run and check the Keras-on-TPU lessons.",
        epilog="Exit status: 0 on success, 1 on a failed run or check, 2 on bad usage.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="execute notebooks, and write a page for each")
    run.add_argument("notebooks", nargs="*", metavar="NOTEBOOK", help="a path, name or number")
    run.add_argument(
        "-p",
        dest="pairs",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in each notebook that has it",
    )
    run.add_argument("--out", metavar="DIR", help="the output folder (default: outputs)")
    run.set_defaults(command=_run)

    sweep = commands.add_parser("sweep", help="run a notebook with every combination of values")
    sweep.add_argument("notebook", metavar="NOTEBOOK", help="a path, name or number")
    sweep.add_argument(
        "-p",
        dest="axes",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="a parameter, and the values to try",
    )
    sweep.add_argument("--out", metavar="DIR", required=True, help="each run gets a subfolder")
    sweep.set_defaults(command=_sweep)
    for command in (run, sweep):
        command.add_argument(
            "-f",
            dest="files",
            type=Path,
            action="append",
            default=[],
            metavar="FILE",
            help="parameters from a YAML file, which -p overrides",
        )
        command.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time")

    compare = commands.add_parser("compare", help="rank and chart the runs under a folder")
    compare.add_argument("folder", type=Path, metavar="DIR")
    compare.add_argument("--json", action="store_true", help="print their results as a list")
    compare.set_defaults(command=_compare)

    doctor = commands.add_parser("doctor", help="say what is wrong with this machine, and the fix")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.set_defaults(command=_doctor)

    export = commands.add_parser("export", help="write notebooks for Colab and Kaggle")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("--repo", metavar="OWNER/NAME", help="install from this GitHub repository")
    export.set_defaults(command=_export)

    check = commands.add_parser("preflight", help="say whether a model would train on a TPU")
    check.add_argument("model", type=Path, metavar="MODEL.keras", help="saved after compile()")
    check.add_argument("--tpu", default="v5e-8", help="the target (default: v5e-8)")
    check.add_argument("--batch-size", type=int, default=1024, metavar="N", help="global batch")
    check.add_argument("--find-max-batch", action="store_true", help="find the largest that fits")
    check.add_argument(
        "--method",
        choices=["auto", "estimate", "compile"],
        default="auto",
        help="auto uses the TPU compiler if it is installed, and else estimates",
    )
    check.add_argument("--examples", type=int, metavar="N", help="in all epochs, to give the hours")
    check.add_argument("--timeout", type=float, default=600, metavar="S", help="for one compile")
    check.add_argument("--loss", metavar="NAME", help="for a model saved without compile()")
    check.add_argument("--optimizer", metavar="NAME", help="likewise (default: adam)")
    check.add_argument(
        "--layout", choices=["fsdp"], help="on JAX, split the weights over the chips"
    )
    check.add_argument(
        "--import",
        dest="imports",
        type=Path,
        action="append",
        default=[],
        metavar="FILE.py",
        help="run this file first, for the custom layers that it defines",
    )
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.set_defaults(command=_preflight)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class name need not fit the terminal's locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.command(arguments))
    except ExplainedError as error:
        print(f"nbhelpers: {error}", file=sys.stderr)
        return 2 if isinstance(error, ParameterError) else 1
    except OSError as error:
        print(f"nbhelpers: {error}. Check the permissions and the free space.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _from_files(paths: list[Path]) -> dict[str, Any]:
    from nbhelpers.tools.values import read_parameter_file

    return {name: value for path in paths for name, value in read_parameter_file(path).items()}


def _run(arguments: argparse.Namespace) -> int:
    from nbhelpers.tools.runner import run_notebooks
    from nbhelpers.tools.values import Word

    given = _from_files(arguments.files) | {name: Word(text) for name, text in arguments.pairs}
    return run_notebooks(arguments.notebooks, given, arguments.out, arguments.jobs)


def _sweep(arguments: argparse.Namespace) -> int:
    from nbhelpers.tools.sweep import sweep
    from nbhelpers.tools.values import Word

    axes: dict[str, list[Any]] = {}
    for name, *texts in arguments.axes:
        if not texts:
            raise ParameterError(f"-p {name} needs one or more values after it.")
        axes.setdefault(name, []).extend(map(Word, texts))
    fixed = {name: [value] for name, value in _from_files(arguments.files).items()}
    if not axes:
        raise ParameterError("Name what to vary, as in: -p learning_rate 0.001 0.01")
    return sweep(arguments.notebook, fixed | axes, arguments.out, arguments.jobs)


def _compare(arguments: argparse.Namespace) -> int:
    from nbhelpers.tools.compare import compare

    compare(arguments.folder, arguments.json)
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from nbhelpers.tools import doctor

    report = doctor.examine()
    print(json.dumps(report, indent=2) if arguments.json else doctor.as_text(report))
    return 0 if report["ok"] else 1


def _export(arguments: argparse.Namespace) -> int:
    from nbhelpers.tools.exporter import export_lessons

    written = export_lessons(arguments.folder, arguments.repo)
    print(f"Wrote {len(written)} notebooks to {arguments.folder}.")
    return 0


def _preflight(arguments: argparse.Namespace) -> int:
    from nbhelpers.tools.model_file import preflight_file

    with contextlib.redirect_stdout(sys.stderr):  # Progress must not end up in the JSON.
        report = preflight_file(
            arguments.model,
            tpu=arguments.tpu,
            batch_size=arguments.batch_size,
            find_max_batch=arguments.find_max_batch,
            method=arguments.method,
            examples=arguments.examples,
            timeout=arguments.timeout,
            imports=arguments.imports,
            loss=arguments.loss,
            optimizer=arguments.optimizer,
            layout=arguments.layout,
        )
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return 0 if report.ok else 1
