"""What a rehearsal's three processes agree on, and the folder that they share."""

import contextlib
import json
import os
import shutil
import signal
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType

from tpu_check.rehearsal.report import Rehearsal

# Those that end a process unless it catches them. The faults, such as SIGSEGV, cannot be resumed.
ENDING_SIGNALS = {
    number
    for number in signal.valid_signals()
    if getattr(number, "name", "").removeprefix("SIG")
    not in {"KILL", "STOP", "CHLD", "CONT", "TSTP", "TTIN", "TTOU", "URG", "WINCH", "INFO"}
    | {"SEGV", "BUS", "FPE", "ILL"}
}


@dataclass
class Job:
    folder: str
    arguments: list[str]
    parameters: dict[str, object]
    quiet: bool
    online: bool
    confined: bool
    caches: list[str]  # Those of downloads, if the script may write to them.
    ports: dict[str, int] = field(default_factory=dict)  # Of the warden's listeners, for the proof.

    @property
    def scratch(self) -> Path:
        return Path(self.folder, "scratch")

    @property
    def bait(self) -> Path:
        """A file outside the scratch space, which the proof tries to change."""
        return Path(self.folder, "bait")

    @property
    def report_file(self) -> Path:
        return self.scratch / "report.json"

    @property
    def end_mark(self) -> Path:
        """It exists once the report is whole."""
        return self.scratch / "ended"

    @property
    def writable(self) -> list[str]:
        return [str(self.scratch), *self.caches]

    def save(self) -> None:
        Path(self.folder, "job.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: str) -> "Job":
        return cls(**json.loads(Path(folder, "job.json").read_text()))

    def read_report(self) -> Rehearsal:
        return Rehearsal.from_dict(json.loads(self.report_file.read_text()))

    def command(self, module: ModuleType, *descriptors: int) -> list[str]:
        """Calls a module's `main` in a new Python, with this job and those open descriptors."""
        start = (
            f"import sys; sys.path.append(sys.argv[1]); import {module.__name__} as part; "
            "part.main(sys.argv[2], *map(int, sys.argv[3:]))"
        )
        home = Path(__file__).resolve().parents[2]
        return [sys.executable, "-P", "-c", start, *map(str, (home, self.folder, *descriptors))]


def remove(path: str) -> None:
    """Also what the script made read-only. No link is followed, since most lead to real files."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        os.chmod(path, 0o700)
        with os.scandir(path) as entries:
            folders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        for folder in folders:
            remove(folder)
        shutil.rmtree(path)
