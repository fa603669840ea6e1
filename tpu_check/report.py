"""A preflight report, and how it reads as text, HTML and JSON."""

from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

OMITTED = "input, calls from the host, and loop overhead"


@dataclass(frozen=True)
class Finding:
    layer: str | None
    message: str
    fix: str
    severity: str = "error"  # Or "warning", which leaves the report ok.
    limit: bool = False  # Whether it is a limit of preflight or this machine, and not the model's.


@dataclass(frozen=True)
class Remedy:
    name: str
    saves_bytes: int  # At most, for one replica, and an estimate.
    how: str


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


def _milliseconds(seconds: float) -> str:
    return f"{_rounded(1000 * seconds)} ms"


@dataclass
class Report:
    """Memory, FLOPs and tensors are for one replica. None means that a figure is not known."""

    tpu: str
    replicas: int
    batch_size: int
    hbm_limit_bytes: int
    findings: list[Finding] = field(default_factory=list)
    compiled: bool = False
    hbm_bytes: int | None = None
    flops: float | None = None
    bound: str | None = None
    estimated_step_seconds: float | None = None
    largest_tensors: list[Tensor] = field(default_factory=list)
    most_padded_tensors: list[Tensor] = field(default_factory=list)
    max_batch_size: int | None = None
    backend: str = "tensorflow"
    mesh: dict[str, int] = field(default_factory=dict)
    weight_bytes: int | None = None
    optimizer_bytes: int | None = None
    remedies: list[Remedy] = field(default_factory=list)
    collectives: dict[str, int] = field(default_factory=dict)
    communication_seconds: float | None = None
    peak_fraction: float | None = None
    flops_per_byte: float | None = None
    ridge_flops_per_byte: float | None = None
    argument_bytes: int | None = None  # The compiler's own count of the state and the batch.

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    @property
    def verdict(self) -> str:
        """Either "passes" or "fails", or "not checked" if a limit of ours stood in the way."""
        if any(each.severity == "error" and not each.limit for each in self.findings):
            return "fails"
        return "passes" if self.compiled else "not checked"

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "verdict": self.verdict, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        report = cls(
            **{key: value for key, value in stored.items() if key not in ("ok", "verdict")}
        )
        report.findings = [Finding(**each) for each in stored["findings"]]
        report.remedies = [Remedy(**each) for each in stored["remedies"]]
        for name in ("largest_tensors", "most_padded_tensors"):
            tensors = [Tensor(**each | {"shape": tuple(each["shape"])}) for each in stored[name]]
            setattr(report, name, tensors)
        return report

    def _heading(self) -> str:
        verdict = {"passes": "compiles and fits", "fails": "DOES NOT PASS"}
        return (
            f"{self.tpu} on {self.backend}, batch {self.batch_size:,} over {self.replicas} "
            f"replica(s): {verdict.get(self.verdict, 'NOT FULLY CHECKED, and no fault found')}"
        )

    def _memory_lines(self) -> list[str]:
        lines = ["not checked"]
        if self.hbm_bytes is not None:
            amount = ("" if self.compiled else "at least ") + size_text(self.hbm_bytes)
            lines = [f"{amount} of {size_text(self.hbm_limit_bytes)} on each replica"]
        if self.weight_bytes is not None and self.optimizer_bytes is not None:
            parts = {"weights": self.weight_bytes, "optimizer": self.optimizer_bytes}
            if self.hbm_bytes is not None:
                parts["the rest"] = max(self.hbm_bytes - sum(parts.values()), 0)
            lines.append(", ".join(f"{name} {size_text(size)}" for name, size in parts.items()))
        return lines

    def _speed_rows(self) -> list[tuple[str, list[str]]]:
        work, exchange, time = [], [], []
        if self.flops is not None:
            work.append(f"{_rounded(self.flops / 1e9)} GFLOP a step on each replica")
        if self.flops_per_byte is not None:
            work.append(
                f"{self.bound}-bound: {self.flops_per_byte:.3g} FLOP for each byte moved, where "
                f"the chip's peak needs {self.ridge_flops_per_byte:.3g}"
            )
        if self.collectives and self.communication_seconds is not None:
            counts = ", ".join(f"{count} {kind}" for kind, count in self.collectives.items())
            exchange.append(f"{_milliseconds(self.communication_seconds)}, estimated, for {counts}")
        if self.estimated_step_seconds is not None:
            percent = _rounded(100 * (self.peak_fraction or 0))
            time.append(
                f"{_milliseconds(self.estimated_step_seconds)}, at {percent}% "
                "of the chip's peak: an estimate, not a measurement"
            )
            time.append(f"It omits {OMITTED}.")
        return [("Work", work), ("Communication", exchange), ("Step time", time)]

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
        rows.append(("Most padding", list(map(repr, self.most_padded_tensors))))
        for finding in self.findings:
            where = f"In {finding.layer}: " if finding.layer else ""
            lines = [where + finding.message, f"Fix: {finding.fix}"]
            rows.append((finding.severity.capitalize(), lines))
        remedies = [
            f"{each.name}, up to about {size_text(each.saves_bytes)}. {each.how}"
            for each in self.remedies
        ]
        return [(name, lines) for name, lines in (*rows, ("Would save", remedies)) if lines]

    def __repr__(self) -> str:
        rows = [f"  {name:<17}" + f"\n{'':<19}".join(lines) for name, lines in self._rows()]
        return "\n".join([self._heading(), *rows])

    def _repr_html_(self) -> str:
        colour = {"passes": "#2f9464", "fails": "#c8402f"}.get(self.verdict, "#b06f10")
        bar = ""
        if self.hbm_bytes is not None:
            percent = min(100 * self.hbm_bytes / self.hbm_limit_bytes, 100)
            bar = (
                '<div title="Memory used" style="width:22em;background:#8884;margin:.5em 0">'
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
