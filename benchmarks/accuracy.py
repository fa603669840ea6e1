"""Preflight's estimate against the TPU compiler's recorded memory, and against others' times."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from typing import Any

import nbhelpers
import tpu_check
from benchmarks import runs
from tpu_check.targets import GIB


def memory_rows(backend: str, least_bytes: int) -> list[dict[str, Any]]:
    rows = []
    for name, run in tpu_check.recorded_runs().items():
        theirs = run["figures"].get("hbm_bytes") or 0
        if run["backend"] != backend or theirs < least_bytes:
            continue
        report, verdict = runs.estimate_recorded(run), run["figures"]["verdict"]
        assert report.hbm_bytes and report.hbm_range_bytes
        low, high = report.hbm_range_bytes
        rows.append(
            {
                "Run": name,
                "Slice": run["tpu"],
                "Compiler, GiB": f"{'at least ' * (verdict == 'fails')}{theirs / GIB:.3g}",
                "Estimate, GiB": f"{report.hbm_bytes / GIB:.3g}",
                "Range": f"{low / GIB:.3g} to {high / GIB:.3g}",
                "Error": report.hbm_bytes / theirs - 1,
                "Verdict": report.verdict,
                "Role": "chosen on" if name in runs.MEMORY_CHOSEN_ON else "held out",
            }
        )
    return rows


def time_rows() -> list[dict[str, Any]]:
    rows = []
    for run in runs.PUBLISHED:
        estimate = 1000 * (runs.estimate_published(run).estimated_step_seconds or 0)
        rows.append(
            {
                "Run": f"{run.model} [{run.source}]",
                "Slice": run.tpu,
                "Rows": run.rows,
                "Published, ms": run.milliseconds,
                "Estimate, ms": f"{estimate:.3g}",
                "Error": estimate / run.milliseconds - 1,
                "Role": run.role,
            }
        )
    return rows


def logged_rows() -> list[dict[str, Any]]:
    rows = []
    for run in runs.LOGGED:
        report = runs.estimate_logged(run)
        assert report.estimated_step_seconds and report.hours_range
        estimate, (low, high) = 1000 * report.estimated_step_seconds, report.hours_range
        holds = low <= run.milliseconds / 1000 <= high
        rows.append(
            {
                "Run": f"{run.model} [{run.source}]",
                "Batch": run.batch_size,
                "Steps a call": "one" if run.one_step_a_call else "many",
                "Logged, ms": run.milliseconds,
                "Estimate, ms": f"{estimate:.0f}",
                "Error": estimate / run.milliseconds - 1,
                "Range, ms": f"{1000 * low:.0f} to {1000 * high:.0f}" + ", missed" * (not holds),
                "Verdict": report.verdict,
                "Role": run.role,
            }
        )
    return rows


def print_table(rows: list[dict[str, Any]]) -> None:
    cells = [list(rows[0]), ["---"] * len(rows[0])]
    cells += [list((row | {"Error": f"{row['Error']:+.0%}"}).values()) for row in rows]
    print(*(f"| {' | '.join(map(str, line))} |" for line in cells), "", sep="\n")
    for roles in (["chosen on"], ["held out"], ["chosen on", "held out"]):
        errors = [abs(row["Error"]) for row in rows if row["Role"] in roles]
        median, worst = statistics.median(errors), max(errors)
        print(f"{len(errors)} {' or '.join(roles)}: median error {median:.0%}, worst {worst:.0%}")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="also the figures under 1 GiB")
    parser.add_argument("--tensorflow-rows", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    least_bytes = 1 if options.small else GIB
    with contextlib.redirect_stdout(sys.stderr):
        nbhelpers.setup("tensorflow" if options.tensorflow_rows else "jax", "cpu")
    if options.tensorflow_rows:
        print(json.dumps(memory_rows("tensorflow", least_bytes)))
        return
    # Each run is estimated on the backend that it was compiled from, and a process has only one.
    command = [sys.executable, "-m", "benchmarks.accuracy", "--tensorflow-rows", *sys.argv[1:]]
    on_tensorflow = json.loads(subprocess.check_output(command))
    print_table(on_tensorflow + memory_rows("jax", least_bytes))
    print('"At least" means that the compiler refused the step.\n')
    print_table(time_rows())
    print_table(logged_rows())
    print(runs.SOURCES)


if __name__ == "__main__":
    main()
