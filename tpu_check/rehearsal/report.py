"""A rehearsal's report, and how it reads as text, HTML and JSON."""

import textwrap
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from tpu_check.report import AMBER, GREEN, RED, allowance, milliseconds, size_text
from tpu_check.rules.finding import Finding, Place

WIDTH = 88


@dataclass(frozen=True)
class Refusal:
    kind: str  # "write" or "network".
    path: str
    place: Place
    is_incidental: bool  # A library or git tried it, and can do without.

    def __str__(self) -> str:
        return "a use of the network" if self.kind == "network" else f"a write to {self.path}"


@dataclass(frozen=True, kw_only=True)
class Fit(Place):
    """What the training on one line would take in the real run. Memory and times are estimates.

    The steps and times are over all its calls, and the other figures are those of its worst.
    """

    steps: float | None  #: Over all its epochs, and all the times that it is called.
    batch_size: int
    verdict: str
    hbm_bytes: int | None
    step_seconds: float | None  #: The mean.
    input_seconds: float | None  #: For a batch, measured here. None for arrays.
    hours_range: tuple[float, float] | None = None

    @property
    def hours(self) -> float | None:
        if self.steps is None or self.step_seconds is None:
            return None
        return self.steps * self.step_seconds / 3600


@dataclass
class Rehearsal:
    """`to_dict()` and `--json` add `ok`, `estimated_hours`, `hours_range` and a false `ran_on_tpu`.

    It is `ok` if there was no error and `unchecked` is empty. The hours are those of all the
    training steps, or None if any is unknown.
    """

    script: str
    tpu: str
    replicas: int
    hbm_limit_bytes: int
    steps: int
    confined: bool = True
    online: bool = False
    backend: str | None = None
    finished: bool = False  #: Whether the script reached its end.
    findings: list[Finding] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  #: What was not checked, or not run.
    unchecked: list[str] = field(default_factory=list)  #: What trained, or was due to, unexamined.

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors and not self.unchecked

    @property
    def estimated_hours(self) -> float | None:
        return sum(fit.hours or 0 for fit in self.fits) if self.hours_range else None

    @property
    def hours_range(self) -> tuple[float, float] | None:
        ranges = [fit.hours_range for fit in self.fits if fit.hours_range]
        if not ranges or len(ranges) < len(self.fits) or self.unchecked:
            return None
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)

    def to_dict(self) -> dict[str, Any]:
        summary = {"ok": self.ok, "ran_on_tpu": False, "estimated_hours": self.estimated_hours}
        return summary | {"hours_range": self.hours_range} | asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Rehearsal":
        fields = {name: stored[name] for name in cls.__dataclass_fields__}
        fields["findings"] = [Finding(**each) for each in stored["findings"]]
        fields["fits"] = [Fit(**each) for each in stored["fits"]]
        return cls(**fields)

    def _heading(self) -> str:
        errors = len(self.errors)
        counts = f"{errors} error(s), {len(self.findings) - errors} warning(s)"
        counts += ", and the check was not finished" * bool(self.unchecked)
        return f"Rehearsal of {Path(self.script).name} for {self.tpu}: {counts}"

    def _opening(self) -> str:
        rounding = " Products were rounded as a TPU rounds them." * (self.backend == "jax")
        how = f"Any training was cut to {self.steps} step(s) and the last batch.{rounding}"
        if not self.steps:
            how = "No step was run, and no weights were allocated."
        end = "The script ran to its end." if self.finished else "The script stopped early."
        devices = f"{self.replicas} logical CPU device(s)"
        keras = f", with Keras on {self.backend}" if self.backend else ""
        free = " It was not confined, and may have changed real files." * (not self.confined)
        online = " It could use the network." * self.online
        return f"This was no TPU, but {devices}{keras}. {how} {end}{free}{online}"

    def _sections(self) -> list[tuple[str, str, list[str]]]:
        """Each one's title, line of the script, and sentences."""
        sections = []
        for each in sorted(self.findings, key=lambda each: (each.cell or 0, each.line or 0)):
            title = f"{each.severity.capitalize()} ({each.kind}) in {each.place}"
            sections.append((title, each.source, each.sentences))
        sections += [(f"Estimate for {fit}", fit.source, [self._cost(fit)]) for fit in self.fits]
        if len(self.fits) > 1 and self.hours_range:
            sections.append(("Estimate for the whole run", "", [allowance(self.hours_range)]))
        lists = {"Not finished": self.unchecked, "Not checked": self.notes}
        return sections + [(title, "", said) for title, said in lists.items() if said]

    def _cost(self, fit: Fit) -> str:
        said = [f"{fit.steps:,} step(s)" if fit.steps is not None else "An unknown number of steps"]
        said[0] += f" at a batch of {fit.batch_size:,}." if fit.batch_size else "."
        if fit.hbm_bytes is not None:
            memory, limit = size_text(fit.hbm_bytes), size_text(self.hbm_limit_bytes)
            said.append(f"About {memory} of {limit} on each replica.")
        if fit.step_seconds:
            said.append(f"About {milliseconds(fit.step_seconds)} a step.")
        if fit.hours_range:
            said.append(allowance(fit.hours_range))
        return " ".join(said)

    def __repr__(self) -> str:
        text = [self._heading(), textwrap.fill(self._opening(), WIDTH)]
        indented = textwrap.TextWrapper(WIDTH, "  ", "  ", break_on_hyphens=False)
        for title, source, sentences in self._sections():
            text += ["", title, *[f"  > {source}"] * bool(source), *map(indented.fill, sentences)]
        return "\n".join(text)

    def _repr_html_(self) -> str:
        colour = RED if self.errors else AMBER if self.findings or self.unchecked else GREEN
        parts = [f'<b style="color:{colour}">{escape(self._heading())}</b><br>{self._opening()}']
        for title, source, sentences in self._sections():
            code = [f"<code>{escape(source)}</code>"] * bool(source)
            parts.append("<br>".join([f"<b>{escape(title)}</b>", *code, *map(escape, sentences)]))
        return "".join(f'<p style="overflow-wrap:anywhere">{part}</p>' for part in parts)
