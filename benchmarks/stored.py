"""Make the preflight reports that lessons 16 and 17 show without waiting for them.

The models are the lessons' own: the cells tagged "preflighted" are run, and must define `CASES`,
which maps a name to preflight's arguments.
"""

import argparse
import ast
import hashlib
import importlib.util
import json
import time
from pathlib import Path
from typing import Any

import jupytext

import nbhelpers
from nbhelpers.runtime.machine import installed_versions
from nbhelpers.tools.lessons import tagged
from tpu_check.compiling.compiler import PINS
from tpu_check.stored import FOLDER

TWINS = Path(__file__).resolve().parents[1] / "notebooks" / "src"


def code_of(twin: Path) -> str:
    return "\n".join(cell.source for cell in tagged(jupytext.read(twin), "preflighted"))


def digest(code: str) -> str:
    """Of the code alone, so that a new comment does not make the reports stale."""
    return hashlib.sha256(ast.unparse(ast.parse(code)).encode()).hexdigest()[:12]


def store(twin: Path, without_compiler: bool) -> None:
    code, reports = code_of(twin), {}
    namespace: dict[str, Any] = {"nbhelpers": nbhelpers}
    exec(code, namespace)
    for name, arguments in namespace["CASES"].items():
        began = time.perf_counter()
        report = nbhelpers.preflight(**arguments, timeout=3600)
        print(f"{name}, in {time.perf_counter() - began:.0f} s\n{report}", flush=True)
        if report.verdict == "not checked" and not (without_compiler and report.ok):
            raise SystemExit(f"{name} got no verdict, so nothing was stored.")
        reports[name] = report.to_dict()
    compiler = f"the TPU compiler in libtpu {PINS['libtpu']}"
    if without_compiler:
        compiler = "no TPU compiler, so only the weights and the optimizer were counted"
    made_with = f"Keras {installed_versions()['keras']} and {compiler}"
    stored = {"code": digest(code), "made_with": made_with, "reports": reports}
    (FOLDER / f"{twin.stem}.json").write_text(json.dumps(stored, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lesson", type=int, choices=(16, 17))
    parser.add_argument(
        "--without-compiler", action="store_true", help="where there is none: count the state only"
    )
    options = parser.parse_args()
    if options.without_compiler == bool(importlib.util.find_spec("libtpu")):
        parser.error("Pass --without-compiler if, and only if, the compiler is not installed.")
    nbhelpers.setup(
        "jax", "cpu", tf_data=False, extras=["keras_hub"] if options.lesson == 17 else []
    )
    [twin] = TWINS.glob(f"{options.lesson}_*.py")
    store(twin, options.without_compiler)


if __name__ == "__main__":
    main()
