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
from nbformat import NotebookNode

from nbhelpers import ownership
from nbhelpers.errors import ParameterError, UnavailableError
from nbhelpers.machine import find_chip
from nbhelpers.outputs import RESULTS, Outputs
from nbhelpers.parameters import COUNT, require
from nbhelpers.tools import inputs, outcomes, pages
from nbhelpers.tools.kernel import execute
from nbhelpers.tools.lessons import cells_of, parameters_of
from nbhelpers.tools.outcomes import RECORD, UNFINISHED, Outcome


@dataclass(frozen=True)
class Job:
    name: str
    notebook: Path
    content: NotebookNode  # As it was when the command began, whatever becomes of the file.
    parameters: dict[str, Any]
    folder: Path
    may_skip: bool = False  # If it needs a package or a download that is out of reach.
    only_once: bool = False  # In a sweep, where a run that is done is not repeated.

    @property
    def executed(self) -> Path:
        return self.folder / self.notebook.name

    def is_done(self) -> bool:
        """Whether it has succeeded before, on the files as they are now."""
        earlier = outcomes.recorded_outcome(self.folder)
        if not earlier or earlier.status:
            return False
        return inputs.Inputs(self.content, self.parameters).are_as(earlier.inputs)

    def claim(self) -> ownership.Claim:
        """Own the folder, unless another run does or it has a reader's file in the way."""
        folder, executed, elsewhere = self.folder, self.executed, "Choose another --out."
        claim = ownership.claim_output(folder, elsewhere, "Wait for it, or choose another --out.")
        has_record, whole = (folder / RECORD).exists(), outcomes.read_json(executed, "metadata")
        # A full disk can cut a run's notebook short.
        was_executed = "papermill" in whole["metadata"] if whole else has_record
        is_ours = {
            folder / RECORD: outcomes.read_json(folder / RECORD, "status"),
            folder / RESULTS: outcomes.results_in(folder),
            executed: was_executed and executed != self.notebook,
            executed.with_suffix(".html"): has_record or executed.exists(),
        }
        for path in is_ours:
            if path.exists() and not is_ours[path]:
                raise ParameterError(f"The run would overwrite {path}. {elsewhere}")
        return claim


def code_digest(content: NotebookNode) -> str:
    code = [cell.source for cell in cells_of(content, "code")]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:8]


def run_jobs(
    jobs: list[Job], at_once: int, top: Path, write_index: Callable[[], None]
) -> list[Outcome]:
    """Run them all, whatever fails. A folder that is in the way is refused before any starts.

    The index is written as each begins, so that even after a kill it shows no earlier success.
    """
    require("--jobs", at_once, COUNT)
    want_chip = [job for job in jobs if job.parameters.get("device") != "cpu"]
    if min(at_once, len(want_chip)) > 1 and find_chip():
        raise ParameterError("A TPU serves one process at a time. Drop --jobs, or use device cpu.")
    pages.check_index(top)
    for job in jobs:
        if job is jobs[0] or job.folder.exists():  # The first shows that folders can be made.
            job.claim()
    at_once = min(at_once, len(jobs)) or 1
    read, write = os.pipe()
    try:
        with open(read) as pipe, ThreadPoolExecutor(at_once) as pool, open(write, "w") as lifeline:
            batch = _Batch(jobs, at_once, top, write_index, pipe, lifeline)
            return list(pool.map(batch.run, range(len(jobs))))
    finally:
        with contextlib.suppress(OSError):  # Each run has said that the disk is full.
            write_index()


@dataclass(frozen=True)
class _Batch:
    jobs: list[Job]
    at_once: int
    top: Path
    write_index: Callable[[], None]
    pipe: IO[str]  # The kernels end when this does, which is when `lifeline` closes:
    lifeline: IO[str]  # on Ctrl-C, or with this process however that dies.

    def run(self, position: int) -> Outcome:
        job, number = self.jobs[position], f"[{position + 1}/{len(self.jobs)}]"
        outcome = Outcome(job.name, 1, error=UNFINISHED, parameters=job.parameters)
        if self.lifeline.closed:
            return outcome
        prefix = "    " if self.at_once == 1 else f"{number} "
        print(f"{number} {job.name}", flush=True)
        try:
            claim = job.claim()
            if job.only_once and job.is_done():  # Another sweep finished it while this one waited.
                outcome = Outcome(job.name)
            else:
                self._run(job, outcome, prefix)
            del claim  # Unlocks it now, though a traceback may keep this frame alive.
        except ParameterError as error:  # The folder is another's now, so nothing is recorded.
            outcome = Outcome(job.name, 1, error=f"FAILED: {error}")
        except OSError as error:
            fix = "Free some space, or choose another --out."
            outcome = Outcome(job.name, 1, error=f"FAILED: cannot write ({error}). {fix}")
        print(f"{prefix}{outcome.error or f'done in {outcome.seconds:.0f} s'}", flush=True)
        return outcome

    def _run(self, job: Job, outcome: Outcome, prefix: str) -> None:
        outputs, began = Outputs(job.folder, job.folder.name), time.perf_counter()
        outcome.title, outcome.code = pages.title_of(job.content), code_digest(job.content)
        outcome.jobs = self.at_once
        outputs.retire(job.folder / RESULTS)
        outcome.record(job.folder)  # As unfinished, which is what stays on record after a kill.
        outputs.make_way(job.executed)  # A reader may have answered its exercise.
        job.executed.with_suffix(".html").unlink(missing_ok=True)
        self.write_index()
        watched = inputs.Inputs(job.content, job.parameters) if job.only_once else None
        self._execute(job, outcome, prefix)
        for path in filter(Path.exists, (job.executed, job.folder / RESULTS)):
            outputs.note(path)  # A notebook may write its results itself.
        outcome.inputs = watched.were_read() if watched else None
        outcome.seconds = time.perf_counter() - began
        outcome.left = outcomes.results_digest(job.folder)
        outcome.results = {} if outcome.status else outcomes.results_in(job.folder)
        coming = {each.executed.with_suffix(".html") for each in self.jobs}
        pages.write_page(job.executed, outcome, self.top, coming)
        outcome.record(job.folder)

    def _execute(self, job: Job, outcome: Outcome, prefix: str) -> None:
        values = dict(job.parameters)
        if "output_dir" in parameters_of(job.content):
            values["output_dir"] = str(job.folder.parent)
        try:
            execute(job.content, job.executed, values, prefix, self.pipe)
            outcome.status, outcome.error = 0, ""
        except papermill.PapermillExecutionError as error:
            outcome.status = 2 if error.ename == "ParameterError" else 1
            outcome.skipped = job.may_skip and error.ename == UnavailableError.__name__
            cell = f"cell [{error.exec_count}] ({error.source.strip().splitlines()[0]})"
            cause = "Skipped" if outcome.skipped else f"FAILED in {cell}: {error.ename}"
            outcome.error = f"{cause}: {error.evalue}"
        except RuntimeError as error:  # The kernel died, or never started.
            outcome.interrupted = self.lifeline.closed
            if not outcome.interrupted:
                outcome.error = f"FAILED: {error}. Memory may have run out."
