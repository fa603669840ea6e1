"""`nbhelpers sweep`: one notebook with every combination of some parameters."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from nbhelpers.errors import DataError, ParameterError
from nbhelpers.machine import find_chip
from nbhelpers.tools import compare, pages
from nbhelpers.tools.jobs import Job, code_digest, run_jobs
from nbhelpers.tools.lessons import find_notebook, parameters_of, read_notebook
from nbhelpers.tools.runner import output_folder
from nbhelpers.tools.values import Word, check_declared, read_given, values_for

MOST_COMBINATIONS = 1000


def main(wanted: str, settings: list[list[str]], files: list[str], out: str, at_once: int) -> int:
    """Run the combinations that `out` does not hold yet, and return the exit status."""
    axes = {name: [value] for name, value in read_given(files, []).items()} | _axes(settings)
    content = read_notebook(notebook := find_notebook(wanted))
    declared, top = parameters_of(content, notebook.name), output_folder(out)
    check_declared(axes, declared)
    if "output_dir" in axes:
        raise ParameterError("A sweep gives each run its own output_dir, under --out. Drop it.")
    defaults = {name: each.default for name, each in declared.items()}
    jobs: dict[Path, Job] = {}  # 0.01 and 1e-2 share a folder, and so are one run.
    for combination in itertools.product(*axes.values()):
        values = values_for(dict(zip(axes, combination, strict=True)), declared)
        _check_together(defaults | values)
        name = " ".join(f"{key}={values[key]}" for key in axes if len(axes[key]) > 1)
        folder = top / _folder_name(values, notebook.stem, code_digest(content)) / notebook.stem
        jobs[folder] = Job(name or notebook.stem, notebook, content, values, folder, only_once=True)
    shared = Counter((defaults | job.parameters).get("checkpoint_dir") for job in jobs.values())
    if any(folder and count > 1 for folder, count in shared.items()):
        raise ParameterError("The runs of a sweep cannot share a checkpoint_dir. Leave it unset.")

    missing = [job for job in jobs.values() if not job.is_done()]
    print(f"{len(jobs)} combinations, of which {len(jobs) - len(missing)} are already done.")
    outcomes = run_jobs(missing, at_once, top, lambda: compare.Comparison(top).write_index())
    print()
    try:
        compare.main(top)
    except DataError as error:  # A notebook need not write results.
        print(f"{error}\nRead them: {top / pages.INDEX}")
    return int(any(outcome.status for outcome in outcomes))


def _axes(settings: list[list[str]]) -> dict[str, list[Word]]:
    axes: dict[str, list[Word]] = {}
    for name, *texts in settings:
        axes.setdefault(name, []).extend(map(Word, texts))
    if not axes or not all(axes.values()):
        raise ParameterError("Give -p a name and one or more values: -p learning_rate 0.001 0.01")
    if (count := math.prod(map(len, axes.values()))) > MOST_COMBINATIONS:
        raise ParameterError(
            f"That is {count:,} combinations, and a sweep takes at most {MOST_COMBINATIONS:,}. "
            "Try fewer values, or run several sweeps with the same --out."
        )
    return axes


def _folder_name(values: dict[str, Any], notebook: str, code: str) -> str:
    """By everything that makes the run, so that a wider sweep finds it and an edit does not."""
    identity = json.dumps([values, notebook, code], sort_keys=True)
    pairs = ",".join(f"{name}={value}" for name, value in sorted(values.items()))
    readable = re.sub(r"[^\w.=,-]+", "_", pairs, flags=re.ASCII)
    return f"{readable[:100]}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def _check_together(values: dict[str, Any]) -> None:
    """What a kernel would refuse, as far as that is known without starting one."""
    device = values.get("device")
    has_tpu = values.get("tpu_name", "local") != "local" or find_chip()
    if device == "tpu" and not has_tpu:
        raise ParameterError("device='tpu', but no TPU was found.")
    accelerated = has_tpu or Path("/dev/nvidiactl").exists()
    on_cpus = device == "cpu" or (device == "auto" and not accelerated)
    size, replicas = values.get("batch_size"), values.get("replicas")
    if on_cpus and size and replicas and size % replicas:
        fix = f"Use a multiple of {replicas}."
        raise ParameterError(f"batch_size={size} does not divide over {replicas} replicas. {fix}")
