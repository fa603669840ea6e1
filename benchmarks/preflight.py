"""What an estimate costs, in time and host memory. Each model gets a fresh process."""

import argparse
import contextlib
import importlib
import resource
import subprocess
import sys
import time
from functools import partial
from typing import Any

import nbhelpers
import tpu_check

MODELS = ("small_cnn", "ResNet50", "Gemma 7B's shape", "4 blocks", "40 blocks")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("MODEL", "BACKEND"))
    if only := parser.parse_args().only:
        print(measure(*only))
        return
    print("| Model | Backend | Verdict | Seconds | Peak, GB |\n" + "| --- " * 5 + "|", flush=True)
    for backend in ("jax", "tensorflow"):
        for name in MODELS:
            command = [sys.executable, "-m", "benchmarks.preflight", "--only", name, backend]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
