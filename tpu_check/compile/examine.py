"""The compiler's part of a report."""

import re
from dataclasses import replace
from typing import Any

from tpu_check.compile import compiler, hlo
from tpu_check.estimate.tensors import notable_tensors
from tpu_check.report import Report
from tpu_check.rules.finding import Finding
from tpu_check.targets import Target
from tpu_check.trace.lowered import Exported, Lowered, Marks


def with_compiled_memory(
    report: Report, target: Target, lowered: Lowered, timeout: float
) -> Report:
    """If the compiler gives no answer, the report gets a finding that says why, and no evidence."""
    try:
        assert lowered.export
        exported = lowered.export()
        if isinstance(exported, Finding):
            return report.with_findings(exported)
        answer = compiler.compile_for(target, exported, timeout)
    except compiler.CompilerUnavailable as error:
        return report.with_findings(error.finding())
    except compiler.CompilerFailed as error:
        return report.with_findings(Finding(None, error.args[0], error.args[1], limit=True))

    report = replace(report, evidence="compiled")
    if "rejected" in answer:
        return _rejected(report, answer["rejected"], exported, lowered.marks)
    arrays, collectives = hlo.analyse(answer["hlo"])
    # One core's step has no all-reduce of its own.
    if exported.plan is None and report.weight_bytes and target.replicas > 1:
        collectives["all-reduce"] += 1
    return replace(
        report,
        compiled=True,
        hbm_bytes=answer["hbm_bytes"],
        argument_bytes=answer["argument_bytes"],
        collectives=dict(collectives),
        **notable_tensors(arrays, lowered.marks),
    )


def _rejected(report: Report, said: str, exported: Exported, marks: Marks) -> Report:
    if (needed := _hbm_needed(said)) is None:
        fix = "Use ordinary numeric ops on fixed shapes here, or try a smaller batch."
        message = f"The TPU compiler rejected the step: {said[:400]}"
        return report.with_findings(Finding(marks.layer_at(said), message, fix))
    tensors: dict[str, Any] = {}
    shapes_are_one_replicas = exported.plan is None or report.replicas == 1
    if shapes_are_one_replicas:
        tensors = notable_tensors(hlo.products_before_compiling(exported.text), marks)
    at_least = max(needed, report.state_bytes, report.hbm_limit_bytes + 1)  # The message rounds.
    return replace(report, hbm_bytes=at_least, **tensors)


def _hbm_needed(error: str) -> int | None:
    if "RESOURCE_EXHAUSTED" not in error or "hbm" not in error.lower():
        return None
    if amount := re.search(r"(\d+\.\d+)([MGT])\b", error):
        return int(float(amount[1]) * 1024 ** ("MGT".index(amount[2]) + 2))
    single = re.search(r"size=(\d+)", error)  # One tensor is larger than all of memory.
    return int(single[1]) if single else None
