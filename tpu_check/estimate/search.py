"""Finds the largest batch that fits, in few compiles."""

from collections.abc import Callable
from dataclasses import replace

from tpu_check.report import Report
from tpu_check.rules.finding import Finding

STEP = 8  # Per-core batches worth having are multiples of this.
CLOSE_ENOUGH = 0.05
MOST_PROBES = 8
LARGEST = 2**20


def with_largest_batch(
    report: Report, judge_rows: Callable[[int], Report], own_rows: int, shares: int
) -> Report:
    unanswered: list[tuple[int, Finding]] = []

    def memory_at(rows: int) -> int | None:
        trial = report if rows == own_rows else judge_rows(rows)
        if trial is not report:
            unanswered.extend((rows * shares, each) for each in trial.findings if each.limit)
        # An estimate's batch must have room to spare, or it would be too close to call.
        return trial.hbm_range_bytes[1] if trial.hbm_range_bytes else trial.hbm_bytes

    largest = largest_batch(memory_at, report.hbm_limit_bytes, own_rows) * shares
    for size, finding in unanswered[:1]:
        message = (
            f"A batch of {size:,} got no answer, so a larger batch than the one found may fit. "
            f"{finding.message}"
        )
        report = report.with_findings(replace(finding, message=message, severity="warning"))
    return replace(report, max_batch_size=largest)


def largest_batch(memory_at: Callable[[int], int | None], limit: int, start: int) -> int:
    """The largest per-core batch seen to fit, or 0. `memory_at` gives None if it cannot compile.

    Memory is nearly a straight line in the batch, so each probe aims where the line through the
    two probes nearest the limit crosses it.
    """
    fits, fails, batch = 0, LARGEST + STEP, start
    seen: list[tuple[int, int]] = []
    for _ in range(MOST_PROBES):
        memory = memory_at(batch)
        if memory is not None and memory <= limit:
            fits = batch
        else:
            fails = batch
        slack = max(STEP, CLOSE_ENOUGH * fits)
        if fails - fits <= slack and (fits or fails == 1):
            break
        aim = (fits + fails) / 2
        if memory is not None:
            seen = sorted([*seen, (batch, memory)], key=lambda point: abs(point[1] - limit))[:2]
            (b1, m1), (b0, m0) = [*seen, (0, 0)][:2]
            if (m1 - m0) * (b1 - b0) > 0:
                crossing = b1 + (limit - m1) * (b1 - b0) / (m1 - m0)
                # Just under the line; and once that fits, just far enough over it to finish.
                guess = min(max(crossing * (1 - CLOSE_ENOUGH / 3), fits + slack), LARGEST)
                aim = guess if guess < fails and crossing > 0.9 * fits else aim
        batch = max(int(aim) // STEP, fits // STEP + 1) * STEP
        if batch >= fails:
            if fits:
                break
            batch = max(fails // 2, 1)
    return fits
