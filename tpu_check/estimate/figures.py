"""The estimate's part of a report."""

from dataclasses import replace

from tpu_check.estimate.links import Collective
from tpu_check.estimate.memory import estimate_memory, stored_arrays
from tpu_check.estimate.speed import collectives_of, estimate_speed
from tpu_check.estimate.step import Step
from tpu_check.estimate.tensors import notable_tensors
from tpu_check.report import Report
from tpu_check.rules.finding import Finding
from tpu_check.targets import Target
from tpu_check.trace.layouts import Footprint
from tpu_check.trace.lowered import Lowered

OPEN_LOOP = Finding(
    None,
    "A loop runs an unknown number of times, so there is no estimate of speed.",
    "Give it a fixed count.",
    "warning",
)


def with_memory(report: Report, target: Target, lowered: Lowered, step: Step) -> Report:
    memory = estimate_memory(step, target)
    return replace(
        report,
        evidence="estimated",
        hbm_bytes=memory.likely,
        hbm_range_bytes=memory.range,
        argument_bytes=memory.arguments,
        **notable_tensors(stored_arrays(step), lowered.marks),
    )


def with_speed(
    report: Report, target: Target, lowered: Lowered, step: Step, held: Footprint | None
) -> Report:
    if not step.program.passes_known:
        return report.with_findings(OPEN_LOOP)
    if lowered.traced.whole_slice:
        collectives = collectives_of(step)
    elif held and target.replicas > 1:  # TensorFlow's replicas share nothing but their gradients.
        updates = 1 / (held.model.optimizer.gradient_accumulation_steps or 1)
        collectives = [Collective("all-reduce", held.gradients, target.replicas, updates)]
    elif lowered.traced.summed_bytes and target.replicas > 1:
        collectives = [Collective("all-reduce", lowered.traced.summed_bytes, target.replicas)]
    else:
        collectives = []
    speed, chip = estimate_speed(step, target, collectives), target.chip
    if not speed.bytes_moved:  # The step computes nothing.
        return report
    intensity, ridge = speed.flops / speed.bytes_moved, chip.peak_flops / chip.hbm_bytes_per_second
    return replace(
        report,
        flops=speed.flops,
        flops_per_byte=intensity,
        ridge_flops_per_byte=ridge,
        bound="compute" if intensity > ridge else "memory",
        collectives=report.collectives if report.compiled else speed.collectives,
        communication_seconds=speed.communication_seconds,
        estimated_step_seconds=speed.seconds,
        peak_fraction=speed.flops / chip.peak_flops / speed.seconds,
    )
