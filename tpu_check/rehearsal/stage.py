"""What the parts of a rehearsal share, in the script's process."""

import collections
import contextlib
import inspect
import json
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpu_check.rehearsal.report import Finding, Fit, Place, Refusal, Rehearsal


class Stage:
    def __init__(self, report: Rehearsal, file: Path, shadow_root: str) -> None:
        self.report, self.steps, self.replicas = report, report.steps, report.replicas
        self.own_code: dict[str, Place] = {}  # The script, its cells and its modules, by file name.
        self.is_busy = False  # Inside a call of Keras or a compiled function: loops are left alone.
        self.is_in_keras = False  # Inside fit, evaluate or predict.
        self.updates_seen = 0  # Calls of an optimizer, traced or run.
        self.steps_run = 0  # Of the script's own training loops.
        self.rounds_run = 0  # Whole fits, and whole training loops.
        self.fit_calls: collections.Counter[Place] = collections.Counter()  # In the real run.
        self.fits: dict[Place, Fit] = {}  # For one call each.
        self.on_training: Callable[[], None] = lambda: None
        self.refusals: dict[tuple[str, Place, bool], Refusal] = {}  # The first on each line.
        self._lock = threading.RLock()  # Refusals are reported from a thread of their own.
        self._findings: dict[tuple[Any, ...], Finding] = {}
        self._file, self._shadow_root, self._process = file, shadow_root, os.getpid()

    def count_step(self) -> None:
        self.steps_run += 1
        self.on_training()

    def count_round(self) -> None:
        self.rounds_run += 1
        self.on_training()

    def place_of(self, frames: Iterable[tuple[Any, int]]) -> Place | None:
        """The first of these frames and lines that is in the script's own code."""
        for frame, line in frames:
            if own := self.own_code.get(name := frame.f_code.co_filename):
                return replace(own, line=line, source=linecache.getline(name, line).strip()[:200])
        return None

    def here(self) -> Place:
        """The line of the script that is running."""
        stack = traceback.walk_stack(inspect.currentframe())
        return self.place_of(stack) or Place(self.report.script)

    def is_called_by_script(self) -> bool:
        """Whether the function that asks was called straight from the script's own code."""
        frame: Any = inspect.currentframe()
        return frame.f_back.f_back.f_code.co_filename in self.own_code

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        before, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = before

    def find(
        self,
        kind: str,
        message: str,
        fix: str,
        severity: str = "error",
        place: Place | None = None,
        about: str = "",
    ) -> None:
        """Add a finding. It replaces an earlier one of its kind, on its line, about the same."""
        place, message = place or self.here(), message.replace(self._shadow_root, "")
        finding = Finding(**vars(place), kind=kind, severity=severity, message=message, fix=fix)
        self._findings[kind, place, about] = finding
        self.save()

    def adopt(self, finding: Any, place: Place | None = None) -> None:
        """Add a finding of preflight's."""
        message = f"In {finding.layer}: {finding.message}" if finding.layer else finding.message
        if finding.limit or not finding.kind:
            self.note(f"{self.here()}: {message} {finding.fix}")
        else:
            self.find(finding.kind, message, finding.fix, finding.severity, place, finding.fix)

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
            self.save()

    def give_up(self, reason: str) -> None:
        """The check cannot be finished, which need not be the script's fault."""
        self.report.unchecked.append(reason.replace(self._shadow_root, ""))
        self.save()

    def save(self) -> None:
        """After every change, so that a process that is killed still leaves its findings."""
        if os.getpid() != self._process:  # A fork of the script has no report to write.
            return
        with self._lock:
            self.report.findings = list(self._findings.values())
            self.report.fits = [
                replace(fit, steps=fit.steps and fit.steps * self.fit_calls[place])
                for place, fit in self.fits.copy().items()
            ]
            draft = self._file.with_suffix(".tmp")
            draft.write_text(json.dumps(self.report.to_dict()))
            draft.replace(self._file)

    def say(self, text: str) -> None:
        print(f"[rehearsal] {text}", file=sys.stderr)
