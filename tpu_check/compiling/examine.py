"""Fills in a report with what the compiler says about a lowered step."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tpu_check.compiling import compiler, hlo
from tpu_check.estimate import add_estimate
from tpu_check.lowered import Lowered
from tpu_check.remedies import Footprint, explain_out_of_memory
from tpu_check.report import Finding, Report, Tensor
from tpu_check.targets import Target


def examine(
    report: Report, target: Target, lowered: Lowered, held: Footprint | None, timeout: float
) -> None:
    report.findings += lowered.findings
    if held:
        report.weight_bytes, report.optimizer_bytes = held.weights, held.optimizer
    if lowered.step is None:
        return
    state_bytes = held.weights + held.optimizer if held else 0
    try:
        answer = compiler.compile_for(target, lowered, timeout)
    except compiler.CompilerUnavailable as error:
        if state_bytes > report.hbm_limit_bytes:  # No compiler could make that fit.
            report.hbm_bytes = state_bytes
            explain_out_of_memory(report, target, held)
        else:
            report.findings.append(error.finding())
        return
    except compiler.CompilerFailed as error:
        report.findings.append(Finding(None, error.args[0], error.args[1], limit=True))
        return

    if "rejected" not in answer:
        _record_program(report, target, answer, lowered, held)
    elif needed := _hbm_needed(answer["rejected"], state_bytes):
        report.hbm_bytes = max(needed, report.hbm_limit_bytes + 1)  # The message rounds.
        shapes_are_one_replicas = lowered.plan is None or target.replicas == 1
        if shapes_are_one_replicas:
            _record_tensors(report, hlo.products_before_compiling(lowered.text), lowered)
    else:
        said = answer["rejected"]
        fix = "Use ordinary numeric ops on fixed shapes here, or try a smaller batch."
        message = f"The TPU compiler rejected the step: {said[:400]}"
        report.findings.append(Finding(lowered.layer_at(said), message, fix))
    if report.hbm_bytes and report.hbm_bytes > report.hbm_limit_bytes:
        explain_out_of_memory(report, target, held)


def _hbm_needed(error: str, state_bytes: int) -> int | None:
    if "RESOURCE_EXHAUSTED" not in error or "hbm" not in error.lower():
        return None
    if amount := re.search(r"(\d+\.\d+)([MGT])\b", error):
        needed = int(float(amount[1]) * 1024 ** ("MGT".index(amount[2]) + 2))
    elif single := re.search(r"size=(\d+)", error):  # One tensor is larger than all of memory.
        needed = int(single[1])
    else:
        return None
    return max(needed, state_bytes)


def _record_program(
    report: Report, target: Target, answer: dict[str, Any], lowered: Lowered, held: Footprint | None
) -> None:
    analysis = hlo.analyse(answer["hlo"], target.chip)
    # One core's step has no all-reduce of its own.
    if lowered.plan is None and held and target.replicas > 1:
        analysis.collectives.append(hlo.Collective("all-reduce", held.gradients, target.replicas))
    report.compiled, report.hbm_bytes = True, answer["hbm_bytes"]
    report.argument_bytes = answer["argument_bytes"]
    report.collectives = dict(Counter(each.kind for each in analysis.collectives))
    _record_tensors(report, analysis.arrays, lowered)
    if analysis.trip_counts_known:
        add_estimate(report, target, analysis, answer)
    else:
        message = "A loop runs an unknown number of times, so there is no estimate of speed."
        report.findings.append(Finding(None, message, "Give it a fixed count.", "warning"))


def _record_tensors(report: Report, arrays: Iterable[hlo.Array], lowered: Lowered) -> None:
    def top(candidates: Iterable[hlo.Array], size: Callable[[hlo.Array], int]) -> list[Tensor]:
        chosen: dict[tuple[Any, ...], Tensor] = {}
        for array in sorted(candidates, key=size, reverse=True):
            layer = lowered.layer_with_weight(array.shape) or lowered.layer_at(array.op_name)
            chosen.setdefault((array.dtype, array.shape), Tensor(layer, *array[1:]))
            if len(chosen) == 3:
                break
        return list(chosen.values())

    # Among equals, one that a layer can be named for goes first.
    named_first = sorted(arrays, key=lambda array: lowered.layer_at(array.op_name) is None)
    named_first = [array for array in named_first if array.bytes]
    report.largest_tensors = top(named_first, lambda array: array.padded_bytes)
    padded = [a for a in named_first if len(a.shape) > 1 and a.padded_bytes >= 1.05 * a.bytes]
    report.most_padded_tensors = top(padded, lambda array: array.padded_bytes - array.bytes)
