"""Gives a lowered step its figures: from the compiler, from the estimate, or some from each."""

from dataclasses import replace

from tpu_check.compile import compiler
from tpu_check.compile.examine import with_compiled_memory
from tpu_check.estimate.figures import with_memory, with_speed
from tpu_check.estimate.step import Step
from tpu_check.report import Report
from tpu_check.targets import Target
from tpu_check.trace.layouts import Footprint
from tpu_check.trace.lowered import Lowered

METHODS = ("auto", "estimate", "compile")


def judge(
    report: Report,
    target: Target,
    lowered: Lowered,
    step: Step,
    held: Footprint | None,
    method: str,
    timeout: float,
) -> Report:
    """The speed is always the estimate's. `method` says where the memory is from."""
    if method == "compile" or (method == "auto" and compiler.is_within_reach()):
        earlier = len(report.findings)
        report = with_compiled_memory(report, target, lowered, timeout)
        if report.evidence:
            return with_speed(report, target, lowered, step, held) if report.compiled else report
        if report.findings[earlier].severity == "error":  # It ran, and was stopped or crashed.
            return report
        if method == "compile":
            is_hopeless = report.state_bytes > report.hbm_limit_bytes
            return replace(report, hbm_bytes=report.state_bytes) if is_hopeless else report
    return with_speed(with_memory(report, target, lowered, step), target, lowered, step, held)
