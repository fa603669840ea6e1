"""The `nbhelpers` command. Subcommands import only what they need, so `doctor` always starts."""

import argparse
import io
import sys
from pathlib import Path
from typing import Any

from nbhelpers import __version__
from nbhelpers.errors import ExplainedError, ParameterError, import_part

# A command's module has its name, but for these. Its `main` takes the arguments by name.
MODULE_OF = {"run": "runner", "export": "exporter", "preflight": "model_file"}
REPEATED: dict[str, Any] = {"action": "append", "default": []}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nbhelpers",
        description="Run and check the Keras-on-TPU lessons.",
        epilog="Exit status: 0 on success, 1 on a failed run or check, 2 on bad usage, and 3 if a "
        "check found nothing wrong but could not be finished.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="execute notebooks, and write a page for each")
    run.add_argument("wanted", nargs="*", metavar="NOTEBOOK", help="a path, name or number")
    setting = {"dest": "settings", "metavar": ("NAME", "VALUE"), **REPEATED}
    run.add_argument("-p", nargs=2, help="set a parameter in each notebook that has it", **setting)
    run.add_argument("--out", metavar="DIR", help="the output folder (default: outputs)")

    sweep = commands.add_parser("sweep", help="run a notebook with every combination of values")
    sweep.add_argument("wanted", metavar="NOTEBOOK", help="a path, name or number")
    sweep.add_argument("-p", nargs="+", help="a parameter, and the values to try", **setting)
    sweep.add_argument("--out", metavar="DIR", required=True, help="each run gets a subfolder")
    for command in (run, sweep):
        command.add_argument(
            "--jobs", dest="at_once", type=int, default=1, metavar="N", help="runs at a time"
        )

    compare = commands.add_parser("compare", help="rank and chart the runs under a folder")
    compare.add_argument("folder", type=Path, metavar="DIR")

    doctor = commands.add_parser("doctor", help="say what is wrong with this machine, and the fix")

    export = commands.add_parser("export", help="write notebooks for Colab and Kaggle")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("wanted", nargs="*", metavar="NOTEBOOK", help="default: all lessons")
    export.add_argument("-p", nargs=2, help="change a parameter's default", **setting)
    for command in (run, sweep, export):
        from_file = "parameters from a YAML file, which -p overrides"
        command.add_argument("-f", dest="files", metavar="FILE", help=from_file, **REPEATED)
    to_push = "give each a folder for `kaggle kernels push`, under this user name"
    export.add_argument("--kaggle", dest="owner", metavar="OWNER", help=to_push)
    export.add_argument("--repo", metavar="OWNER/NAME", help="install from this GitHub repository")
    export.add_argument(
        "--all-helpers", action="store_true", help="carry a lesson's unused helpers too"
    )

    check = commands.add_parser("preflight", help="say whether a model would train on a TPU")
    check.add_argument("path", type=Path, metavar="MODEL.keras", help="saved after compile()")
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
    check.add_argument("--layout", choices=["fsdp"], help="on JAX, split weights over the chips")
    check.add_argument(
        "--import",
        dest="imports",
        type=Path,
        metavar="FILE.py",
        help="run this file first, for the custom layers that it defines",
        **REPEATED,
    )

    rehearse = commands.add_parser(
        "rehearse",
        help="run a script or notebook briefly, as if on a TPU",
        epilog="After --, give the script its own arguments, or a notebook -p NAME VALUE.",
    )
    rehearse.add_argument("script", type=Path, metavar="FILE", help="a .py or .ipynb file")
    cut = "for each fit (default: 3); 0 runs none, and allocates no weights"
    rehearse.add_argument("--steps", type=int, default=3, metavar="N", help=cut)
    to_file = "write the report there too"
    rehearse.add_argument("--json", dest="report_file", type=Path, metavar="FILE", help=to_file)
    to_download = "allow it the network, uploads included, and the download caches"
    rehearse.add_argument("--online", action="store_true", help=to_download)
    at_own_risk = "run it where it cannot be confined; it may then change your files"
    rehearse.add_argument("--unconfined", action="store_true", help=at_own_risk)
    for command in (check, rehearse):
        command.add_argument("--tpu", default="v5e-8", help="the target (default: v5e-8)")
    for command in (compare, doctor, check):
        command.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
    return parser


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    passed_on: dict[str, Any] = {}
    if words[:1] == ["rehearse"]:  # What follows -- is the script's, even an option like ours.
        end = [*words, "--"].index("--")
        words, passed_on = words[:end], {"arguments": words[end + 1 :]}
    parser = build_parser()
    parsed, strays = parser.parse_known_args(words)
    if parsed.command == "export":  # A word that went astray may be a secret.
        strays = [word.partition("=")[0] if word.startswith("--") else "..." for word in strays]
    if strays:
        parser.error(f"unrecognized arguments: {' '.join(strays)}")
    arguments = vars(parsed) | passed_on
    command = arguments.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class name need not fit the terminal's locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        module = import_part(f"tools.{MODULE_OF.get(command, command)}", f"the {command} command")
        return module.main(**arguments) or 0
    except ExplainedError as error:
        print(f"nbhelpers: {error}", file=sys.stderr)
        return 2 if isinstance(error, ParameterError) else 1
    except OSError as error:
        print(f"nbhelpers: {error}. Check the permissions and the free space.", file=sys.stderr)
        return 1
    except UnicodeEncodeError as error:
        print(f"nbhelpers: Set LANG=C.UTF-8, to spell {error.object!a}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
