"""Build each supported stack of versions in .compat/, and run the lessons in it."""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROTOBUF_5 = ["protobuf==5.29.6", "tensorflow-metadata==1.17.2"]
STACKS = {
    "latest": ("3.11", ["tensorflow==2.22.0", "keras==3.16.0", "jax==0.10.2", "libtpu==0.0.42.1"]),
    # With Colab's own jax and libtpu, so that preflight has to install a compiler of its own.
    "colab": (
        "3.13",
        [
            *("tensorflow==2.20.0", "keras==3.13.2", "jax==0.7.2", "libtpu==0.0.21.1"),
            *("ipykernel==6.17.1", "ipython==7.34.0", *PROTOBUF_5),
        ],
    ),
    "tpu-era": (
        "3.12",
        ["tensorflow==2.19.1", "keras==3.16.0", "jax==0.10.2", "libtpu==0.0.42.1", *PROTOBUF_5],
    ),
}


def find_python(version: str) -> str:
    pyenv = Path(os.getenv("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in (
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python"),
    ):
        # A pyenv shim is on the PATH even when it leads nowhere.
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return str(python)
    sys.exit(f"Python {version} is not on the PATH or under pyenv. Install it, and try again.")


def make_environment(folder: Path, version: str, requirements: list[str]) -> Path:
    """Create or update a virtual environment, and return its Python."""
    subprocess.run([find_python(version), "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return python


def run_stack(name: str, lessons: list[str]) -> bool:
    folder = ROOT / ".compat" / name
    version, pins = STACKS[name]
    print(f"{name}: installing on Python {version}", flush=True)
    python = make_environment(folder, version, [*pins, "--editable", str(ROOT)])
    log = folder / "run.log"
    print(f"{name}: running the lessons; follow {log.relative_to(ROOT)}", flush=True)
    with log.open("w") as output:
        command = [
            str(python),
            "-m",
            "nbhelpers",
            "run",
            *lessons,
            "--out",
            str(folder / "outputs"),
        ]
        passed = subprocess.run(command, stdout=output, stderr=output).returncode == 0
    summary = [line for line in log.read_text().splitlines() if "%  " not in line[:12]]
    print(f"{name}: {'passed' if passed else 'FAILED'}", *summary, sep="\n", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", help="numbers or names (default: all)")
    parser.add_argument("--stack", action="append", choices=STACKS, help="default: all")
    arguments = parser.parse_args()
    stacks = arguments.stack or list(STACKS)
    # Side by side, because a lesson spends much of its time tracing on one core.
    with ThreadPoolExecutor() as pool:
        passed = list(pool.map(lambda name: run_stack(name, arguments.lessons), stacks))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
