"""What an estimate costs, here and at another commit. Each model gets a fresh process."""

import argparse
import contextlib
import importlib
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import nbhelpers
import tpu_check
from benchmarks.commits import ROOT, checkout_of

MODELS = ("small_cnn", "ResNet50", "Gemma 7B's shape", "4 blocks", "40 blocks")
SECONDS = 3  # Their column in a row.


def measure(name: str, backend: str) -> str:
    with contextlib.redirect_stdout(sys.stderr):
        nbhelpers.setup(backend, "cpu")
    from benchmarks.models import large, small

    importlib.import_module(f"tpu_check.trace.on_{backend}")
    preflight = partial(tpu_check.preflight, method="estimate")
    model: Any
    if name in small.builders():
        model, batch_size = small.builders()[name](), 1024
    elif name.endswith("blocks"):
        model, batch_size = partial(large.transformer, int(name.split()[0]), 512, 2, 2048, 8192), 8
    else:
        model, batch_size = large.GEMMA_7B, 8  # It does not fit, so its remedies are timed too.
    began = time.perf_counter()
    verdict = preflight(model, "v5e-8", batch_size).verdict
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"| {name} | {backend} | {verdict} | {seconds:.1f} | {peak / 1e6:.1f} |"


def row_at(root: Path, name: str, backend: str) -> list[str]:
    command = [sys.executable, "-m", "benchmarks.preflight", "--only", name, backend]
    row = subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.DEVNULL)
    return row.strip("| \n").split(" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD", help="the one to compare with")
    parser.add_argument("--only", nargs=2, metavar=("MODEL", "BACKEND"))
    arguments = parser.parse_args()
    if arguments.only:
        print(measure(*arguments.only))
        return
    print("| Model | Backend | Verdict | Seconds | Peak, GB | Against |\n" + "| --- " * 6 + "|")
    with checkout_of(arguments.commit) as other:
        for backend in ("jax", "tensorflow"):
            for name in MODELS:
                ours, theirs = (row_at(root, name, backend) for root in (ROOT, other))
                ratio = float(ours[SECONDS]) / float(theirs[SECONDS])
                print(f"| {' | '.join(ours)} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
