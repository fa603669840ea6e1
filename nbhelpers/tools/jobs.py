"""One run of one notebook in a folder of its own, and the record that it leaves there."""

import contextlib
import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import papermill

from nbhelpers._checks import COUNT, require
from nbhelpers._errors import ParameterError, UnavailableError
from nbhelpers.lesson.comparison import read_results
from nbhelpers.runtime import ownership
from nbhelpers.runtime.machine import find_chip
from nbhelpers.tools.kernel import execute
from nbhelpers.tools.lessons import cells_of, read_notebook
from nbhelpers.tools.pages import write_page

RECORD, RESULTS = "run.json", "results.json"


@dataclass(frozen=True)
class Job:
    name: str
    notebook: Path
    content: Any  # As it was when the command began, whatever becomes of the file.
    parameters: dict[str, Any]
    folder: Path
    may_skip: bool = False  # If it needs a package or a download that is out of reach.
    only_once: bool = False  # Another sweep may finish it while this one waits for its turn.


@dataclass
class Outcome:
    name: str
    status: int = 0
    seconds: float = 0.0
    error: str = ""
    skipped: bool = False
    parameters: dict[str, Any] = field(default_factory=dict)  # Those that were set.
    code: str = ""  # A digest of the notebook's code.
    jobs: int = 1  # How many ran at once.
    left: str | None = None  # A digest of the results that it left.
    results: dict[str, Any] = field(default_factory=dict)


def code_digest(content: Any) -> str:
    code = [cell.source for cell in cells_of(content, "code")]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:8]


def read_json(path: Path, key: str) -> dict[str, Any] | None:
    """The file's content, if it is a JSON object with `key`, which shows that it is ours."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) and key in content else None


def recorded_outcome(folder: Path) -> Outcome | None:
    """How the last run in a folder ended. One made by hand or by a release leaves only results."""
    record, results = read_json(folder / RECORD, "status"), _results_in(folder)
    ran_by_hand_since = record and record.get("left") not in (None, _file_digest(folder / RESULTS))
    if not record or (results and ran_by_hand_since):
        return Outcome(folder.name, results=results) if results else None
    names = {each.name for each in fields(Outcome)}
    record.setdefault("name", folder.name)
    outcome = Outcome(**{name: value for name, value in record.items() if name in names})
    outcome.results = {} if outcome.status else results
    return outcome


def _results_in(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        return read_results(folder / RESULTS)
    return {}


def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8] if path.exists() else ""


def claim_folder(job: Job) -> ownership.Claim:
    """Own the job's folder, unless another run does or it has a reader's file in the way."""
    folder, executed = job.folder, job.folder / job.notebook.name
    if_in_use = "Wait for it, or choose another --out."
    claim = ownership.claim_output(folder, "Choose another --out.", if_in_use)

    ran_before = (folder / RECORD).exists() or executed.exists()
    is_ours = {
        RECORD: lambda path: read_json(path, "status"),
        RESULTS: lambda _: ran_before or _results_in(folder),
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


def run_jobs(jobs: list[Job], at_once: int) -> list[Outcome]:
    """Run them all, whatever fails. A folder that is in the way is refused before any starts."""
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
            outcome = _run(job, prefix, at_once, pipe, lifeline)
            del claim  # Unlocks it now, though a traceback may keep this frame alive.
        print(f"{prefix}{outcome.error or f'done in {outcome.seconds:.0f} s'}", flush=True)
        return outcome

    # The kernels end when `lifeline` closes: on Ctrl-C, or with this process however that dies.
    read, write = os.pipe()
    with open(read) as pipe, ThreadPoolExecutor(at_once) as pool, open(write, "w") as lifeline:
        return list(pool.map(run, range(len(jobs)), jobs))


def check_jobs(jobs: list[Job], at_once: int) -> None:
    require("--jobs", at_once, COUNT)
    want_chip = [job for job in jobs if job.parameters.get("device") != "cpu"]
    if at_once > 1 and len(want_chip) > 1 and find_chip():
        raise ParameterError(
            "A TPU serves one process at a time. Drop --jobs, or set device to cpu."
        )


def _run(job: Job, prefix: str, at_once: int, pipe: IO[str], lifeline: IO[str]) -> Outcome:
    if job.only_once and (done := recorded_outcome(job.folder)) and not done.status:
        return done
    given = {name: value for name, value in job.parameters.items() if name != "output_dir"}
    outcome = Outcome(job.name, 1, parameters=given, code=code_digest(job.content), jobs=at_once)
    executed, results = job.folder / job.notebook.name, job.folder / RESULTS
    began = time.perf_counter()
    try:
        outcome.error = "It has not finished."  # What stays on record after a kill.
        _record(outcome, job.folder)
        if results.exists():  # Kept, but never mistaken for this run's.
            results.replace(job.folder / "results.previous.json")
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
            if lifeline.closed:
                return outcome
            # By papermill's record: the kernel may have died before it announced the cell's number.
            code = cells_of(read_notebook(executed), "code")
            started = sum(bool(cell.metadata.papermill.start_time) for cell in code)
            outcome.error = f"FAILED in cell [{started}]: {error}. Memory may have run out."
        outcome.seconds = time.perf_counter() - began
        outcome.left = _file_digest(results)
        write_page(executed)
        _record(outcome, job.folder)
    except OSError as error:
        fix = "Free some space, or choose another --out."
        outcome.status = 1
        outcome.error = f"FAILED: cannot write in {job.folder} ({error}). {fix}"
    outcome.results = {} if outcome.status else _results_in(job.folder)
    return outcome


def _record(outcome: Outcome, folder: Path) -> None:
    record = {name: value for name, value in asdict(outcome).items() if name != "results"}
    write_whole(folder / RECORD, json.dumps(record, indent=2) + "\n")


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one move, since another run may be reading or writing it too."""
    draft = path.with_name(f".{path.name}-{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
