"""A preflight report, and how it reads as text, HTML and JSON."""

import textwrap
from dataclasses import asdict, dataclass, field, replace
from html import escape
from typing import Any

from tpu_check.rules.finding import Finding

RED, AMBER, GREEN = "#c8402f", "#b06f10", "#2f9464"
HEADINGS = {
    "passes": ("compiles and fits", GREEN),
    "likely passes": ("likely passes", GREEN),
    "too close to call": ("TOO CLOSE TO CALL", AMBER),
    "likely fails": ("LIKELY FAILS", RED),
    "fails": ("DOES NOT PASS", RED),
    "not checked": ("NOT FULLY CHECKED, and no fault found", AMBER),
}
TEXT_WIDTH, LABEL_WIDTH = 100, 19


@dataclass(frozen=True)
class Remedy:
    name: str
    saves_bytes: int  #: For one replica, and an estimate.
    how: str
    hbm_bytes: int | None = None  #: What the step would then need.
    verdict: str | None = None  #: What its estimate would then be.

    def __repr__(self) -> str:
        if self.hbm_bytes is None:  # In a report that an earlier release stored.
            return f"{self.name}, up to about {size_text(self.saves_bytes)} less. {self.how}"
        return f"{self.name}: about {size_text(self.hbm_bytes)}, {self.verdict}. {self.how}"


@dataclass(frozen=True)
class Tensor:
    layer: str | None
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    padded_bytes: int

    def __repr__(self) -> str:
        padding = self.padded_bytes / self.bytes
        where = f" in {self.layer}" if self.layer else ""
        text = f"{self.dtype}{list(self.shape)}{where}: "
        return (
            text + size_text(self.padded_bytes) + f", {padding:.1f}x its data" * (padding >= 1.05)
        )


def size_text(count: float) -> str:
    unit, power = ("GiB", 30) if count >= 2**30 else ("MiB", 20) if count >= 2**20 else ("KiB", 10)
    return f"{count / 2**power:,.2f} {unit}"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def milliseconds(seconds: float) -> str:
    return f"{_rounded(1000 * seconds)} ms"


def duration(hours: float) -> str:
    count, unit = (hours, "hours") if hours >= 1 else (60 * hours, "minutes")
    return f"{_rounded(count)} {unit}" if hours >= 1 / 60 else f"{_rounded(3600 * hours)} seconds"


def allowance(hours_range: tuple[float, float]) -> str:
    least, most = hours_range
    span = f"{duration(least)} to {duration(most)}"
    if least < 1 / 60:  # Compiling alone takes longer than such a bottom.
        span = "a minute" if most < 1 / 60 else f"up to {duration(most)}"
    return f"Allow {span}, and more for compiling, validation and any wait for input."


@dataclass
class Report:
    """Memory, FLOPs and tensors are for one replica. None means that a figure is not known.

    `to_dict()` and the command's `--json` give these fields, with `ok` and `verdict`.
    """

    tpu: str
    replicas: int
    batch_size: int
    hbm_limit_bytes: int  #: The memory that a program may use.
    findings: list[Finding] = field(default_factory=list)
    compiled: bool = False  #: Whether the TPU compiler produced a program.
    hbm_bytes: int | None = None  #: The memory needed; a lower bound if the compiler refused.
    flops: float | None = None  #: The arithmetic in a step.
    bound: str | None = None  #: Whether "compute" or "memory" limits the speed.
    estimated_step_seconds: float | None = None
    largest_tensors: list[Tensor] = field(default_factory=list)
    most_padded_tensors: list[Tensor] = field(default_factory=list)
    max_batch_size: int | None = None  #: The global batch that `find_max_batch` found.
    backend: str = "tensorflow"
    mesh: dict[str, int] = field(default_factory=dict)
    weight_bytes: int | None = None
    optimizer_bytes: int | None = None
    remedies: list[Remedy] = field(default_factory=list)
    collectives: dict[str, int] = field(default_factory=dict)  #: The exchanges between chips.
    communication_seconds: float | None = None  #: Their estimated time.
    peak_fraction: float | None = None  #: The share of the bfloat16 peak that the time implies.
    flops_per_byte: float | None = None  #: For each byte that is moved.
    ridge_flops_per_byte: float | None = None  #: What the chip needs to reach its peak.
    argument_bytes: int | None = None  #: The weights, the optimizer and the batch.
    evidence: str | None = None  #: Where the memory's figure is from: "compiled" or "estimated".
    hbm_range_bytes: tuple[int, int] | None = None  #: The low and high ends of an estimate.
    estimated_hours: float | None = None  #: Of the steps alone.
    hours_range: tuple[float, float] | None = None  #: Its top allows for the calls from Python.

    @property
    def ok(self) -> bool:
        return self.verdict in ("passes", "likely passes", "too close to call")

    @property
    def verdict(self) -> str:
        """Only the compiler "passes" a step, and only a certain fault "fails" it.

        An estimate says "likely passes", "too close to call" or "likely fails". With neither, a
        limit of ours stood in the way, and the step is "not checked".
        """
        faults = [each for each in self.findings if each.severity == "error" and not each.limit]
        if faults:
            return "fails" if any(each.certain for each in faults) else "likely fails"
        if self.hbm_range_bytes:
            has_room = self.hbm_range_bytes[1] <= self.hbm_limit_bytes
            return "likely passes" if has_room else "too close to call"
        return "passes" if self.compiled else "not checked"

    @property
    def state_bytes(self) -> int:
        """The weights and the optimizer's state, which stay from step to step."""
        return (self.weight_bytes or 0) + (self.optimizer_bytes or 0)

    def with_findings(self, *findings: Finding) -> "Report":
        return replace(self, findings=[*self.findings, *findings])

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "verdict": self.verdict, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        fields = {key: value for key, value in stored.items() if key not in ("ok", "verdict")}
        fields["findings"] = [Finding(**each) for each in stored["findings"]]
        fields["remedies"] = [Remedy(**each) for each in stored["remedies"]]
        for name in ("largest_tensors", "most_padded_tensors"):
            fields[name] = [
                Tensor(**each | {"shape": tuple(each["shape"])}) for each in stored[name]
            ]
        ranges = ("hbm_range_bytes", "hours_range")
        fields |= {name: tuple(stored[name]) for name in ranges if stored.get(name)}
        return cls(**fields)

    def _heading(self) -> str:
        return (
            f"{self.tpu} on {self.backend}, batch {self.batch_size:,} over {self.replicas} "
            f"replica(s): {HEADINGS[self.verdict][0]}"
        )

    def _memory_lines(self) -> list[str]:
        lines = []
        if self.hbm_bytes is not None:
            how = "about " if self.hbm_range_bytes else "" if self.compiled else "at least "
            amount, limit = size_text(self.hbm_bytes), size_text(self.hbm_limit_bytes)
            lines.append(f"{how}{amount} of {limit} on each replica")
        if self.hbm_range_bytes:
            low, high = map(size_text, self.hbm_range_bytes)
            lines.append(f"an estimate, not compiled: probably between {low} and {high}")
        if self.weight_bytes is not None and self.optimizer_bytes is not None:
            parts = {"weights": self.weight_bytes, "optimizer": self.optimizer_bytes}
            if (rest := (self.hbm_bytes or 0) - sum(parts.values())) > 0:
                parts["the rest"] = rest
            lines.append(", ".join(f"{name} {size_text(size)}" for name, size in parts.items()))
        return lines

    def _speed_rows(self) -> list[tuple[str, list[str]]]:
        work, exchange, time, quota = [], [], [], []
        if self.flops is not None:
            work.append(f"{_rounded(self.flops / 1e9)} GFLOP a step on each replica")
        if self.flops_per_byte is not None:
            work.append(
                f"{self.bound}-bound: {self.flops_per_byte:.3g} FLOP for each byte moved, where "
                f"the chip's peak needs {self.ridge_flops_per_byte:.3g}"
            )
        if self.collectives and self.communication_seconds is not None:
            counts = ", ".join(f"{count} {kind}" for kind, count in self.collectives.items())
            exchange.append(f"{milliseconds(self.communication_seconds)}, estimated, for {counts}")
        if self.estimated_step_seconds is not None:
            percent = _rounded(100 * (self.peak_fraction or 0))
            time.append(
                f"{milliseconds(self.estimated_step_seconds)}, at {percent}% "
                "of the chip's peak: an estimate, not a measurement"
            )
            time.append("It omits the input pipeline and the calls from Python.")
        if self.estimated_hours is not None:
            quota.append(f"about {duration(self.estimated_hours)} for the steps alone")
        if self.hours_range:
            quota.append(allowance(self.hours_range))
        return [("Work", work), ("Communication", exchange), ("Step time", time), ("Run", quota)]

    def _rows(self) -> list[tuple[str, list[str]]]:
        rows = [("Memory", self._memory_lines())]
        if len(self.mesh) > 1:
            rows.append(
                ("Mesh", [" x ".join(f"{size} {name}" for name, size in self.mesh.items())])
            )
        if self.max_batch_size is not None:
            rows.append(("Largest batch", [f"{self.max_batch_size:,} (global)"]))
        rows += self._speed_rows()
        rows.append(("Largest tensors", list(map(repr, self.largest_tensors))))
        if set(self.most_padded_tensors) != set(self.largest_tensors):
            rows.append(("Most padding", list(map(repr, self.most_padded_tensors))))
        for finding in self.findings:
            rows.append((finding.severity.capitalize(), finding.sentences))
        rows.append(("Remedies", list(map(repr, self.remedies))))
        return [(name, lines) for name, lines in rows if lines]

    def __repr__(self) -> str:
        text = [self._heading()]
        for name, lines in self._rows():
            for number, line in enumerate(lines):
                label = ("" if number else f"  {name}").ljust(LABEL_WIDTH)
                wrapper = textwrap.TextWrapper(TEXT_WIDTH, label, " " * (LABEL_WIDTH + 2))
                text.append(wrapper.fill(line))
        return "\n".join(text)

    def _repr_html_(self) -> str:
        colour = HEADINGS[self.verdict][1]
        bar = ""
        if self.hbm_bytes is not None:
            percent = min(100 * self.hbm_bytes / self.hbm_limit_bytes, 100)
            bar = (
                '<div title="Memory used" style="max-width:22em;background:#8884;margin:.5em 0">'
                f'<div style="width:{percent:.1f}%;min-width:2px;height:1em;background:{colour}">'
                "</div></div>"
            )
        style = 'style="text-align:left;vertical-align:top"'
        rows = "".join(
            f"<tr><th {style}>{name}</th><td {style}>{'<br>'.join(map(escape, lines))}"
            f"{bar if name == 'Memory' else ''}</td></tr>"
            for name, lines in self._rows()
        )
        return f'<b style="color:{colour}">{escape(self._heading())}</b><table>{rows}</table>'
