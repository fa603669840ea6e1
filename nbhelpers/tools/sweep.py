"""`nbhelpers sweep`: one notebook with every combination of some parameters."""

import hashlib
import itertools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from nbhelpers._checks import check_batch_divides
from nbhelpers._errors import DataError, ParameterError
from nbhelpers.lesson.notebook import check_names
from nbhelpers.runtime.machine import find_chip
from nbhelpers.tools import compare, pages
from nbhelpers.tools.jobs import Job, check_jobs, code_digest, run_jobs
from nbhelpers.tools.lessons import find_notebook, parameters_of, read_notebook
from nbhelpers.tools.runner import checked, output_folder
from nbhelpers.tools.values import Word, read_files, typed


def main(wanted: str, tried: dict[str, list[str]], files: list[str], out: str, at_once: int) -> int:
    """Run the combinations that `out` does not hold yet, and return the exit status."""
    axes = {name: [value] for name, value in read_files(files).items()}
    axes |= {name: list(map(Word, texts)) for name, texts in tried.items()}
    notebook = find_notebook(wanted)
    content = read_notebook(notebook)
    declared, top = parameters_of(content, notebook.name), output_folder(out, None)
    defaults = {name: each.default for name, each in declared.items()}
    check_names(axes, list(defaults))
    if "output_dir" in axes:
        raise ParameterError("A sweep gives each run its own output_dir, under --out. Drop it.")
    by_folder: dict[Path, Job] = {}
    for combination in itertools.product(*axes.values()):
        given = zip(axes, combination, strict=True)
        values = {key: typed(key, value, declared[key]) for key, value in given}
        varied = [f"{key}={values[key]}" for key in axes if len(axes[key]) > 1]
        name = " ".join(varied) or notebook.stem
        output_dir = top / _folder_name(values, notebook.stem, code_digest(content))
        try:
            values = checked(values, defaults, output_dir)
            _check_together(defaults | values)
        except ParameterError as error:
            raise ParameterError(f"Nothing was run, because {name} cannot work. {error}") from error
        folder = output_dir / notebook.stem  # 0.01 and 1e-2 share it, and so are one run.
        by_folder[folder] = Job(
            name, notebook, content, values, folder, top / pages.INDEX, only_once=True
        )
    jobs = list(by_folder.values())
    checkpoint_dirs = Counter((defaults | job.parameters).get("checkpoint_dir") for job in jobs)
    if any(folder and count > 1 for folder, count in checkpoint_dirs.items()):
        raise ParameterError("The runs of a sweep cannot share a checkpoint_dir. Leave it unset.")
    check_jobs(jobs, at_once)
    pages.check_index(top)

    missing = [job for job in jobs if not job.is_done()]
    print(f"{len(jobs)} combinations, of which {len(jobs) - len(missing)} are already done.")
    outcomes = run_jobs(missing, at_once, lambda: compare.Comparison(top).write_index())
    print()
    try:
        compare.main(top)
    except DataError as error:  # A notebook need not write results.
        print(f"{error}\nRead them: {top / pages.INDEX}")
    return int(any(outcome.status for outcome in outcomes))


def _folder_name(values: dict[str, Any], notebook: str, code: str) -> str:
    """By everything that makes the run, so that a wider sweep finds it and an edit does not."""
    identity = json.dumps([values, notebook, code], sort_keys=True)
    pairs = ",".join(f"{name}={value}" for name, value in sorted(values.items()))
    readable = re.sub(r"[^\w.=,-]+", "_", pairs, flags=re.ASCII)
    return f"{readable[:100]}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def _check_together(values: dict[str, Any]) -> None:
    """What a kernel would refuse, as far as that is known without starting one."""
    device, local = values.get("device"), values.get("tpu_name", "local") == "local"
    if device == "tpu" and local and not find_chip():
        raise ParameterError("device='tpu', but no TPU was found.")
    accelerated = find_chip() or Path("/dev/nvidiactl").exists() or not local
    on_cpus = device == "cpu" or (device == "auto" and not accelerated)
    if on_cpus and values.get("replicas") and values.get("batch_size"):
        check_batch_divides(values["batch_size"], values["replicas"])
    data = values.get("data")
    is_path = isinstance(data, str) and re.fullmatch(r"[/.~][^*?\[]*", data)
    if is_path and not Path(str(data)).expanduser().exists():
        raise ParameterError(f"data names {data}, which does not exist.")
