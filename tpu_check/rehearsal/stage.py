"""What the parts of a rehearsal share, in the script's process."""

import collections
import contextlib
import inspect
import itertools
import json
import linecache
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from tpu_check.rehearsal.report import Fit, Refusal, Rehearsal
from tpu_check.rules.finding import Finding, Place

BEST_FIRST = ("likely passes", "too close to call", "not checked", "likely fails", "fails")
AMOUNTS = ("steps", "hours", "least", "most")


class Stage:
    def __init__(self, report: Rehearsal, file: Path, shadow_root: str) -> None:
        self.report, self.steps, self.replicas = report, report.steps, report.replicas
        self.own_code: dict[str, Place] = {}  # The script, its cells and its modules, by file name.
        self.is_busy = False  # Inside a call of Keras or a compiled function: loops are left alone.
        self.is_in_keras = False  # Inside a method of a model, or one of our own checks.
        self.is_skimming = False  # In a loop's later passes, whose steps are checked and not run.
        self.review: Any = None  # Once the script has imported Keras.
        self.strategies: dict[int, Place] = {}  # Where the script made each MirroredStrategy.
        self.updates_seen = 0  # Calls of an optimizer, and gradients of weights, traced or run.
        self.steps_run = 0  # Of the script's own training loops.
        self.rounds_run = 0  # Whole fits, and whole training loops.
        self.records = 0  # Calls that trained.
        # The real run's AMOUNTS for each line. One that is unknown is NaN, and so stays unknown.
        self.due: dict[tuple[Place, str], float] = collections.defaultdict(float)
        self._worst: dict[Place, Fit] = {}  # Of the calls on each line.
        self._eager_gradients: collections.Counter[Place] = collections.Counter()
        self._given_up: dict[str, None] = {}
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

    def count_gradients(self) -> None:
        """A gradient of weights is training, whatever optimizer it is for, if it is repeated."""
        self.updates_seen += 1
        if not self.is_busy:
            self.count_step()
            self._eager_gradients[self.here()] += 1
            if self._eager_gradients[self.here()] == 2:
                self.cannot_examine("outside jax.jit and tf.function")

    def cannot_examine(self, how: str) -> None:
        self.give_up(
            f"{self.here()}: this trains {how}, so neither its step nor its data was examined."
        )

    def record(self, call: Fit) -> None:
        place, self.records = Place(call.file, call.line, call.cell, call.source), self.records + 1
        amounts = call.steps, call.hours, *(call.hours_range or (None, None))
        for name, amount in zip(AMOUNTS, amounts, strict=True):
            self.due[place, name] += math.nan if amount is None else amount
        calls = self._worst.get(place, call), call
        self._worst[place] = max(
            calls, key=lambda each: (BEST_FIRST.index(each.verdict), each.hbm_bytes or 0)
        )
        if not self.is_skimming:
            self.save()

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

    def is_called_by_script(self, through: int = 0) -> bool:
        """Whether the function that asks was called by the script, `through` so many wrappers."""
        callers = traceback.walk_stack(inspect.currentframe())
        frame, _ = next(itertools.islice(callers, 2 + through, None))
        return frame.f_code.co_filename in self.own_code

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        before, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = before

    @contextlib.contextmanager
    def in_keras(self) -> Iterator[None]:
        with self.busy(), mock.patch.object(self, "is_in_keras", True):
            yield

    def find(self, finding: Finding, place: Place | None = None) -> None:
        """It replaces an earlier one on its line that differs only in its numbers."""
        place, message = place or self.here(), finding.message.replace(self._shadow_root, "")
        if finding.limit or not finding.kind:
            self.note(f"{place}: {finding.sentences[0]} {finding.fix}")
            return
        key = finding.kind, place, re.sub(r"\d[\d,.]*", "", finding.sentences[0])
        is_new = key not in self._findings
        self._findings[key] = replace(finding, message=message).at(place)
        if is_new:
            self.save()

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
            self.save()

    def give_up(self, reason: str) -> None:
        """The check cannot be finished, which need not be the script's fault."""
        self._given_up[reason.replace(self._shadow_root, "")] = None
        self.save()

    def save(self) -> None:
        """After every change, so that a process that is killed still leaves its findings."""
        if os.getpid() != self._process:  # A fork of the script has no report to write.
            return
        with self._lock:
            self.report.findings = list(self._findings.values())
            self.report.fits = [self._in_all(*each) for each in self._worst.copy().items()]
            self.report.unchecked = [*self._without_hours(), *self._given_up]
            draft = self._file.with_suffix(".tmp")
            draft.write_text(json.dumps(self.report.to_dict()))
            draft.replace(self._file)

    def _in_all(self, place: Place, worst: Fit) -> Fit:
        steps, hours, least, most = (self.due[place, name] for name in AMOUNTS)
        if math.isnan(steps + hours):
            return replace(
                worst, steps=None if math.isnan(steps) else round(steps), hours_range=None
            )
        step = 3600 * hours / steps if steps else worst.step_seconds
        return replace(worst, steps=round(steps), step_seconds=step, hours_range=(least, most))

    def _without_hours(self) -> Iterator[str]:
        """A line with an error has said why already."""
        failed = {str(each.place) for each in self.report.errors}
        for fit in self.report.fits:
            if not fit.hours_range and str(fit) not in failed and "fails" not in fit.verdict:
                why = "its step could not be examined, as the notes say"
                if fit.step_seconds:
                    why = "its number of steps could not be counted. Give fit steps_per_epoch and "
                    why += "validation_steps, or loop over a range"
                yield f"{fit}: this training has no estimate of its hours, since {why}."

    def say(self, text: str) -> None:
        print(f"[rehearsal] {text}", file=sys.stderr)
