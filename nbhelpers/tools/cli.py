"""The `nbhelpers` command. Subcommands import only what they need, so `doctor` always starts."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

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

    doctor = commands.add_parser("doctor", help="say what is wrong with this machine, and the fix")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.set_defaults(command=_doctor)

    export = commands.add_parser("export", help="write notebooks for Colab and Kaggle")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("--repo", metavar="OWNER/NAME", help="install from this GitHub repository")
    export.set_defaults(command=_export)

    check = commands.add_parser("preflight", help="compile a model's training step for a TPU")
    check.add_argument("model", type=Path, metavar="MODEL.keras", help="saved after compile()")
    check.add_argument("--tpu", default="v5e-8", help="the target (default: v5e-8)")
    check.add_argument("--batch-size", type=int, default=1024, metavar="N", help="global batch")
    check.add_argument("--find-max-batch", action="store_true", help="find the largest that fits")
    check.add_argument("--timeout", type=float, default=600, metavar="S", help="for one compile")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.set_defaults(command=_preflight)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except ExplainedError as error:
        print(f"nbhelpers: {error}", file=sys.stderr)
        return 2 if isinstance(error, ParameterError) else 1
    except KeyboardInterrupt:
        return 130


def _run(arguments: argparse.Namespace) -> int:
    from nbhelpers.tools.runner import run_notebooks

    return run_notebooks(arguments.notebooks, arguments.pairs, arguments.out)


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
            timeout=arguments.timeout,
        )
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return 0 if report.ok else 1
