"""The estimate against the compiler's recorded memory, published times, and the other backend."""

import json
import statistics
import sys

import pytest
from conftest import BACKEND, ROOT, TESTS_ON_PATH, run
from model_zoo import ROWS, ZOO

import tpu_check
from benchmarks import runs
from tpu_check.estimate.memory import CODE_BYTES
from tpu_check.targets import GIB

RECORDED = tpu_check.recorded_runs()
LARGE = [name for name, run in RECORDED.items() if (run["figures"].get("hbm_bytes") or 0) >= GIB]
QUICK_MEMORY = ["hungry", "Small U-Net", "2.1 B, fsdp", "as written", "+ sharded weights"]
QUICK_MEMORY += ["+ rematerialisation", "+ accumulation", "data parallel"]
COUNTED = [each for each in runs.PUBLISHED if each.role != "not counted"]
QUICK_TIMES = [each for each in COUNTED if "product" in each.model or each.tpu in ("v3-32", "v4-8")]
LARGE_ROWS = 8 * 1024
# The backends run other programs here: their own loops, CTC and normal numbers, and on JAX a
# similarity over the global batch where TensorFlow has one replica's.
OTHER_PROGRAMS = {"bidirectional_lstm", "speech_with_ctc", "own_step_diffusion"}
OTHER_PROGRAMS |= {"own_step_contrastive"}


def subsets(quick, whole):
    marks = [pytest.mark.later_lesson, pytest.mark.slow]
    return [
        pytest.param(quick, id="quick", marks=marks[0]),
        pytest.param(whole, id="all", marks=marks),
    ]


@pytest.mark.both_backends
@pytest.mark.parametrize("names", subsets(QUICK_MEMORY, LARGE))
def test_memory_against_the_compiler(names):
    errors = []
    for recorded in (RECORDED[name] for name in names if RECORDED[name]["backend"] == BACKEND):
        report, theirs = runs.estimate_recorded(recorded), recorded["figures"]
        same_model = pytest.approx(theirs.get("weight_bytes", report.weight_bytes), rel=0.005)
        assert report.weight_bytes == same_model, (
            "The model is no longer the one that was compiled."
        )
        errors.append(abs(report.hbm_bytes / theirs["hbm_bytes"] - 1))
        assert report.verdict.removeprefix("likely ") in (theirs["verdict"], "too close to call")
        low, high = report.hbm_range_bytes
        assert theirs["hbm_bytes"] <= high
        assert low <= theirs["hbm_bytes"] or theirs["verdict"] == "fails"  # That is a lower bound.
    assert statistics.median(errors) <= 0.10 and max(errors) <= 0.30


@pytest.mark.jax
@pytest.mark.parametrize("published", subsets(QUICK_TIMES, COUNTED))
def test_time_against_published_runs(published):
    seconds = [runs.estimate_published(each).estimated_step_seconds for each in published]
    errors = [
        abs(1000 * s / each.milliseconds - 1) for s, each in zip(seconds, published, strict=True)
    ]
    assert statistics.median(errors) <= 0.20 and max(errors) <= 0.45


@pytest.mark.jax
@pytest.mark.parametrize("logged", subsets(runs.LOGGED[:2], runs.LOGGED[:8]))
def test_time_and_hours_against_logged_runs(logged):
    reports = {run: runs.estimate_logged(run) for run in logged}
    assert all(report.ok for report in reports.values()), "Each of these really trained."
    errors = [
        abs(1000 * report.estimated_step_seconds / run.milliseconds - 1)
        for run, report in reports.items()
        if run.role != "hours only"
    ]
    assert statistics.median(errors) <= 0.15
    ranges = {run: report.hours_range for run, report in reports.items()}
    missed = [
        run for run, (low, high) in ranges.items() if not low <= run.milliseconds / 1000 <= high
    ]
    assert len(missed) <= len(logged) // 8
    assert all(high <= 2.5 * low for low, high in ranges.values())


def zoo_memory():
    def memory(model, data, rows):
        return tpu_check.preflight(model, "v5e-8", rows, data, method="estimate").hbm_bytes

    examples = {name: build() for name, build in ZOO.items() if name != "with_rotation"}
    return {
        name: [memory(*each, rows) for rows in (ROWS, LARGE_ROWS)]
        for name, each in examples.items()
    }


@pytest.mark.slow
def test_the_backends_agree_on_memory():
    """TensorFlow refuses the rotation, so that model has no figure to compare."""
    code = "import json, conftest, test_estimate_accuracy as t; print(json.dumps(t.zoo_memory()))"
    variables = {"KERAS_BACKEND": "jax"} | TESTS_ON_PATH
    done = run(sys.executable, "-c", code, cwd=ROOT, env=variables)
    on_jax = json.loads(done.stdout.splitlines()[-1])
    for name, (small, large) in zoo_memory().items():
        assert small == pytest.approx(on_jax[name][0], rel=0.25), name
        # At so few rows, the allowance for code is most of the figure, and hides any difference.
        if name not in OTHER_PROGRAMS:
            assert large - CODE_BYTES == pytest.approx(on_jax[name][1] - CODE_BYTES, rel=0.25), name
