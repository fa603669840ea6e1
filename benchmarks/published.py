"""Preflight's estimates against runs that other people measured on real TPUs.

docs/measurements.md gives the sources. Nothing in the estimate was fitted to these runs.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import nbhelpers
from tpu_check.targets import GIB, TARGETS


class Run(NamedTuple):
    name: str
    tpu: str
    batch: int | None  # For one replica. None for a bare matrix product.
    milliseconds: float
    check: Callable[..., Any]
    memory_gib: tuple[float, float] | None = None  # The peak, and the step's own part of it.
    counted: bool = True  # In the medians.


def product(side: int, tpu: str, batch_size: None) -> Any:
    import jax
    import numpy as np

    replicas = TARGETS[tpu].replicas  # Each multiplies a matrix of its own.
    square = np.broadcast_to(np.zeros((), jax.numpy.bfloat16), (side, side))
    step = partial(lambda right, left: left.astype(right.dtype) @ right, square)
    return nbhelpers.preflight(step, tpu, side * replicas, square)


def published_runs() -> list[Run]:
    from benchmarks.published_models import gpt, resnet, wide_cnn

    def model(build: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
        return partial(nbhelpers.preflight, partial(build, *arguments), timeout=3600)

    half = "mixed_bfloat16"
    return [
        Run("ResNet-50, bfloat16 [1]", "v3-8", 128, 126.6, model(resnet, 50, 224, half)),
        Run("ResNet-50, bfloat16 [1]", "v3-32", 32, 60.4, model(resnet, 50, 224, half)),
        Run("ResNet-50, bfloat16 [1]", "v2-32", 32, 71.9, model(resnet, 50, 224, half)),
        Run("ResNet-50, float32 [2]", "v4-8", 128, 72.4, model(resnet, 50, 224, "float32")),
        Run("ResNet-RS-50, 160 px [3]", "v3-8", 128, 70, model(resnet, 50, 160, half, True)),
        Run("ResNet-RS-101, 160 px [3]", "v3-8", 128, 120, model(resnet, 101, 160, half, True)),
        Run("ResNet-RS-152, 224 px [3]", "v3-8", 128, 320, model(resnet, 152, 224, half, True)),
        Run("GPT [4]", "v6e-1", 1, 37, model(gpt)),
        Run("GPT [4]", "v6e-1", 2, 65, model(gpt), (13.26, 6.04)),
        Run("GPT [4]", "v6e-1", 4, 126, model(gpt), (19.87, 12.67)),
        Run("GPT [4]", "v6e-1", 6, 198, model(gpt), (28.78, 21.86)),
        Run("8192 x 8192 product [4]", "v6e-1", None, 1.77, partial(product, 8192)),
        Run("8192 x 8192 product [5]", "v5e-1", None, 6.047, partial(product, 8192)),
        Run("4096 x 4096 product [5]", "v5e-1", None, 0.827, partial(product, 4096)),
        # The guide does not say which of the two chips it had.
        Run("`wide_cnn` [6], not counted", "v2-8", 25, 10, model(wide_cnn), counted=False),
        Run("`wide_cnn` [6], not counted", "v3-8", 25, 10, model(wide_cnn), counted=False),
    ]


def row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=int, nargs="+", metavar="ROW", help="counted from 0")
    only = parser.parse_args().only
    with contextlib.redirect_stdout(sys.stderr):
        nbhelpers.setup("jax", "cpu", tf_data=False)
    runs = published_runs()

    row("Run", "Slice", "Batch", "Measured, ms", "Estimate, ms", "Error", "Exchange, ms", "Of peak")
    row(*["---"] * 8)
    errors: dict[Run, float] = {}
    memories: list[Any] = []
    for run in [runs[number] for number in only] if only else runs:
        batch = run.batch and run.batch * TARGETS[run.tpu].replicas
        with contextlib.redirect_stdout(sys.stderr):
            report = run.check(run.tpu, batch)
        if not report.estimated_step_seconds:
            sys.exit(f"{run.name} got no estimate.\n{report}")
        estimate = 1000 * report.estimated_step_seconds
        errors[run] = estimate / run.milliseconds - 1
        figures = (
            f"{estimate:.3g}",
            f"{errors[run]:+.0%}",
            f"{1000 * report.communication_seconds:.2g}",
        )
        row(
            run.name,
            run.tpu,
            run.batch or "",
            run.milliseconds,
            *figures,
            f"{report.peak_fraction:.0%}",
        )
        memories += [(run.batch, *run.memory_gib, report)] if run.memory_gib else []

    errors = {run: error for run, error in errors.items() if run.counted}
    training = [error for run, error in errors.items() if run.batch]
    for kind, chosen in (("runs", list(errors.values())), ("training runs", training)):
        if chosen:
            print(
                f"\nMedian error of {len(chosen)} {kind}: {statistics.median(map(abs, chosen)):.0%}"
            )

    print()
    row(
        "GPT's batch",
        "Step's own, GiB",
        "Ours",
        "Error",
        "Peak, GiB",
        "Ours, with the state twice",
        "Error",
    )
    row(*["---"] * 7)
    for batch, peak, own, report in memories:
        state = (report.weight_bytes + report.optimizer_bytes) / GIB
        ours = report.hbm_bytes / GIB
        cells: list[Any] = [batch]
        # That run did not donate its state, so it held the old and the new at once.
        for theirs, mine in ((own, ours - state), (peak, ours + state)):
            cells += [theirs, f"{mine:.2f}", f"{mine / theirs - 1:+.0%}"]
        row(*cells)


if __name__ == "__main__":
    main()
