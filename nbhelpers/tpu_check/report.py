"""A preflight report, and how it reads as text, HTML and JSON."""

from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

OMITTED = "gradient all-reduce, input, host calls, loop overhead and ops with no cycle count"


@dataclass(frozen=True)
class Finding:
    layer: str | None
    message: str
    fix: str
    severity: str = "error"  # Or "warning", which leaves the report ok.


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


@dataclass
class Report:
    """Memory, FLOPs and tensors are for one core. None means that a figure is not known."""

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

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def _heading(self) -> str:
        verdict = "compiles and fits" if self.compiled else "passes the op and input checks"
        return (
            f"{self.tpu}, batch {self.batch_size:,} over {self.replicas} core(s): "
            f"{verdict if self.ok else 'DOES NOT PASS'}"
        )

    def _rows(self) -> list[tuple[str, list[str]]]:
        memory = "not checked"
        if self.hbm_bytes is not None:
            memory = f"{size_text(self.hbm_bytes)} of {size_text(self.hbm_limit_bytes)} a core"
        rows = [("Memory", [memory])]
        if self.max_batch_size is not None:
            rows.append(("Largest batch", [f"{self.max_batch_size:,} (global)"]))
        if self.flops is not None:
            bound = f", {self.bound}-bound" if self.bound else ""
            rows.append(("Work", [f"{self.flops / 1e9:,.2f} GFLOP a step on each core{bound}"]))
        if self.estimated_step_seconds is not None:
            estimate = (
                f"{1000 * self.estimated_step_seconds:.3g} ms: an estimate, not a measurement"
            )
            rows.append(("Step time", [estimate, f"It omits {OMITTED}."]))
        rows.append(("Largest tensors", list(map(repr, self.largest_tensors))))
        rows.append(("Most padding", list(map(repr, self.most_padded_tensors))))
        for finding in self.findings:
            where = f"In {finding.layer}: " if finding.layer else ""
            lines = [where + finding.message, f"Fix: {finding.fix}"]
            rows.append((finding.severity.capitalize(), lines))
        return [(name, lines) for name, lines in rows if lines]

    def __repr__(self) -> str:
        rows = [f"  {name:<17}" + f"\n{'':<19}".join(lines) for name, lines in self._rows()]
        return "\n".join([self._heading(), *rows])

    def _repr_html_(self) -> str:
        colour = "#2f9464" if self.ok else "#c8402f"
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
