"""Rehearse the sample scripts and the course's recipes here and at another commit, in turns."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.commits import ROOT, checkout_of
from nbhelpers.datasets import SAMPLES
from nbhelpers.environment import OFFLINE
from nbhelpers.tools.lessons import all_lessons
from scripts.cells import programs_of

LEFT_OUT = (6, 8, 9)  # Lesson 6's recipe trains nothing, and the other two download their data.

# Work that does not train, which is timed against plain Python.
CHORES = {
    "a long loop": "import math\ntotal = 0\nfor n in range(10**8): total += math.sqrt(n)",
    "short loops": (
        "def tidy(words): return [word.lower() for word in words]\n"
        "words = 'One Two Three'.split()\nfor n in range(3 * 10**7): tidy(words)"
    ),
    "10,000 new files": "for n in range(10**4): open(f'{n}.txt', 'w').close()",
}


def programs() -> dict[str, str]:
    scripts = sorted((ROOT / "tests" / "tpu_check" / "scripts").glob("*.py"))
    found = {script.stem: script.read_text() for script in scripts}
    for number in range(len(all_lessons())):
        for text in programs_of(number) if number not in LEFT_OUT else []:
            backend = "jax" if '"jax"' in text else "tensorflow"
            found[f"recipe {number:02}, {backend}"] = text
    return found


def timed(text: str, command: list[str], variables: dict[str, str]) -> tuple[float, object]:
    """The seconds that a program takes in an empty folder, and what a rehearsal of it found."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(text)
        began = time.perf_counter()
        subprocess.run([sys.executable, *command], cwd=folder, env=variables, capture_output=True)
        seconds = time.perf_counter() - began
        if "rehearse" not in command:
            return seconds, None
        report = json.loads(Path(folder, "report.json").read_text())
    findings = [(each["kind"], each["severity"], each["line"]) for each in report["findings"]]
    return seconds, (report["finished"], findings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the one to compare with")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the programs' names")
    parser.add_argument("--rounds", type=int, default=1, help="the best time counts")
    arguments = parser.parse_args()
    rehearse = ["-m", "nbhelpers", "rehearse", "train.py", "--json", "report.json"]
    with checkout_of(arguments.commit) as other, tempfile.TemporaryDirectory() as tfds:
        build = [sys.executable, "-m", "scripts.sample_tfds", tfds]
        subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
        data = {"SAMPLES": str(SAMPLES), "MNIST_FILE": str(SAMPLES / "mnist.npz")}
        here = os.environ | OFFLINE | data | {"TFDS_DATA_DIR": tfds, "PYTHONPATH": str(ROOT)}
        there = here | {"PYTHONPATH": str(other)}
        print(f"{'Program':24}{'Seconds':>8}{'Against':>8}{'Ratio':>7}  Finished, and findings")
        for turn, (name, text) in enumerate((programs() | CHORES).items()):
            if not re.search(arguments.only, name):
                continue
            sides = [
                (rehearse, here),
                (["train.py"], here) if name in CHORES else (rehearse, there),
            ]
            runs: list[list[tuple[float, object]]] = [[], []]
            for round_ in range(arguments.rounds):
                for side in (0, 1) if (turn + round_) % 2 else (1, 0):
                    runs[side].append(timed(text, *sides[side]))
            (ours, found), (theirs, before) = (min(each, key=lambda run: run[0]) for each in runs)
            said = f"{found}" if before in (None, found) else f"{found}, but was {before}"
            print(f"{name:24}{ours:8.1f}{theirs:8.1f}{ours / theirs:7.2f}  {said}", flush=True)


if __name__ == "__main__":
    main()
