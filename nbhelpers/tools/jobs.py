"""Running notebooks, each in a folder of its own."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import papermill

from nbhelpers._checks import COUNT, require
from nbhelpers._errors import ParameterError, UnavailableError
from nbhelpers.runtime import ownership
from nbhelpers.runtime.machine import find_chip
from nbhelpers.runtime.outputs import RESULTS, Outputs
from nbhelpers.tools import inputs
from nbhelpers.tools.kernel import execute
from nbhelpers.tools.lessons import cells_of, parameters_of, read_notebook
from nbhelpers.tools.outcomes import (
    RECORD,
    UNFINISHED,
    Outcome,
    read_json,
    recorded_outcome,
    results_digest,
    results_in,
)
from nbhelpers.tools.pages import write_page


@dataclass(frozen=True)
class Job:
    name: str
    notebook: Path
    content: Any  # As it was when the command began, whatever becomes of the file.
    parameters: dict[str, Any]
    folder: Path
    index: Path  # The page that lists it.
    may_skip: bool = False  # If it needs a package or a download that is out of reach.
    only_once: bool = False  # In a sweep, where a run that is done is not repeated.

    def listings(self) -> tuple[dict[str, inputs.Listing], set[str]]:
        cells = cells_of(self.content, "code")
        code = "\n".join(c.source for c in cells if "parameters" not in c.metadata.get("tags", []))
        declared = parameters_of(self.content, self.notebook.name)
        values = {name: each.default for name, each in declared.items()} | self.parameters
        return inputs.listings(code, values) if self.only_once else ({}, set())

    def is_done(self) -> bool:
        """Whether it has succeeded before, on the files as they are now."""
        if not (earlier := recorded_outcome(self.folder)) or earlier.status:
            return False
        found, certain = self.listings()
        if earlier.inputs is None:  # It noted none, so its data may have changed.
            return certain.isdisjoint(found)
        now = {path: inputs.digest(files) for path, files in found.items()}
        return all(
            now[path] == digest if path in now else digest in now.values()  # It may have moved.
            for path, digest in earlier.inputs.items()
        )


def code_digest(content: Any) -> str:
    code = [cell.source for cell in cells_of(content, "code")]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:8]


def claim_folder(job: Job) -> ownership.Claim:
    """Own the job's folder, unless another run does or it has a reader's file in the way."""
    folder, executed = job.folder, job.folder / job.notebook.name
    if_in_use = "Wait for it, or choose another --out."
    claim = ownership.claim_output(folder, "Choose another --out.", if_in_use)

    ran_before = (folder / RECORD).exists() or executed.exists()
    is_ours = {
        RECORD: lambda path: read_json(path, "status"),
        RESULTS: lambda _: results_in(folder),
        executed.name: lambda path: path != job.notebook and _was_executed(path),
        executed.with_suffix(".html").name: lambda _: ran_before,
    }
    for name, check in is_ours.items():
        if (folder / name).exists() and not check(folder / name):
            raise ParameterError(f"The run would overwrite {folder / name}. Choose another --out.")
    return claim


def _was_executed(path: Path) -> bool:
    whole = read_json(path, "metadata")
    # A full disk can cut a run's notebook short.
    return "papermill" in whole["metadata"] if whole else (path.parent / RECORD).exists()


def run_jobs(jobs: list[Job], at_once: int, write_index: Callable[[], object]) -> list[Outcome]:
    """Run them all, whatever fails. A folder that is in the way is refused before any starts.

    The index is written as each begins, so that even after a kill it shows no earlier success.
    """
    for job in jobs:
        if job is jobs[0] or job.folder.exists():  # The first shows that folders can be made.
            claim_folder(job)
    at_once = min(at_once, len(jobs)) or 1

    def run(position: int, job: Job) -> Outcome:
        if lifeline.closed:
            return Outcome(job.name, 1)
        number = f"[{position + 1}/{len(jobs)}]"
        prefix = "    " if at_once == 1 else f"{number} "
        print(f"{number} {job.name}", flush=True)
        try:
            claim = claim_folder(job)
        except ParameterError as error:  # The folder is another's now, so nothing is recorded.
            outcome = Outcome(job.name, 1, error=f"FAILED: {error}")
        else:
            outcome = _run(job, prefix, at_once, pipe, lifeline, write_index)
            del claim  # Unlocks it now, though a traceback may keep this frame alive.
        print(f"{prefix}{outcome.error or f'done in {outcome.seconds:.0f} s'}", flush=True)
        return outcome

    # The kernels end when `lifeline` closes: on Ctrl-C, or with this process however that dies.
    read, write = os.pipe()
    try:
        with open(read) as pipe, ThreadPoolExecutor(at_once) as pool, open(write, "w") as lifeline:
            return list(pool.map(run, range(len(jobs)), jobs))
    finally:
        with contextlib.suppress(OSError):  # Each run has said that the disk is full.
            write_index()


def check_jobs(jobs: list[Job], at_once: int) -> None:
    require("--jobs", at_once, COUNT)
    want_chip = [job for job in jobs if job.parameters.get("device") != "cpu"]
    if at_once > 1 and len(want_chip) > 1 and find_chip():
        raise ParameterError(
            "A TPU serves one process at a time. Drop --jobs, or set device to cpu."
        )


def _run(
    job: Job,
    prefix: str,
    at_once: int,
    pipe: IO[str],
    lifeline: IO[str],
    write_index: Callable[[], object],
) -> Outcome:
    if job.only_once and job.is_done():  # Another sweep finished it while this one waited.
        return Outcome(job.name)
    given = {name: value for name, value in job.parameters.items() if name != "output_dir"}
    outcome = Outcome(job.name, 1, parameters=given, code=code_digest(job.content), jobs=at_once)
    outputs, executed = Outputs(job.folder, job.folder.name), job.folder / job.notebook.name
    began = time.perf_counter()
    try:
        outputs.retire(job.folder / RESULTS)
        outcome.error = UNFINISHED  # What stays on record after a kill.
        outcome.record(job.folder)
        outputs.make_way(executed)  # A reader may have answered its exercise.
        executed.with_suffix(".html").unlink(missing_ok=True)
        write_index()
        before, certain = job.listings()
        digests = {path: inputs.digest(files) for path, files in before.items()}
        _execute(job, outcome, prefix, pipe, lifeline)
        outputs.note(executed)
        if (job.folder / RESULTS).exists():  # A notebook may write that itself.
            outputs.note(job.folder / RESULTS)
        was_read = certain | {path for path in before if inputs.listing(path) == before[path]}
        if job.only_once:
            outcome.inputs = {path: digests[path] for path in sorted(was_read & digests.keys())}
        outcome.seconds, outcome.left = time.perf_counter() - began, results_digest(job.folder)
        outcome.results = {} if outcome.status else results_in(job.folder)
        write_page(executed, outcome, job.index)
        outcome.record(job.folder)
    except OSError as error:
        fix = "Free some space, or choose another --out."
        outcome.status, outcome.results = 1, {}
        outcome.error = f"FAILED: cannot write in {job.folder} ({error}). {fix}"
    return outcome


def _execute(job: Job, outcome: Outcome, prefix: str, pipe: IO[str], lifeline: IO[str]) -> None:
    executed = job.folder / job.notebook.name
    try:
        execute(job.content, executed, job.parameters, prefix, pipe)
        outcome.status, outcome.error = 0, ""
    except papermill.PapermillExecutionError as error:
        outcome.status = 2 if error.ename == "ParameterError" else 1
        outcome.skipped = job.may_skip and error.ename == UnavailableError.__name__
        cell = f"cell [{error.exec_count}] ({error.source.strip().splitlines()[0]})"
        cause = "Skipped" if outcome.skipped else f"FAILED in {cell}: {error.ename}"
        outcome.error = f"{cause}: {error.evalue}"
    except RuntimeError as error:  # The kernel died, or never started.
        outcome.interrupted = lifeline.closed
        if not outcome.interrupted:
            # By papermill's record: the kernel may have died before it announced the cell's number.
            code = cells_of(read_notebook(executed), "code")
            started = sum(bool(cell.metadata.papermill.start_time) for cell in code)
            outcome.error = f"FAILED in cell [{started}]: {error}. Memory may have run out."
