"""The estimate's arithmetic, against sums that can be done by hand, and its remedies."""

import itertools
import json
import math
from functools import partial

import keras
import numpy as np
import pytest
from conftest import BACKEND, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from model_zoo import compiled

import tpu_check
from benchmarks.models.lessons import lesson_16_cases
from benchmarks.runs import estimate_recorded
from tpu_check.estimate.speed import _taps_along
from tpu_check.estimate.step import lay_out, tiled_size
from tpu_check.targets import GIB, TARGETS
from tpu_check.trace.lowered import Traced

both_backends = pytest.mark.both_backends
preflight = partial(tpu_check.preflight, method="estimate")
MIB = 2**20


def stack(shape, *parts, loss="mse", optimizer="adam"):
    return compiled(keras.Sequential([keras.Input(shape), *parts]), loss, optimizer)


def dense(depth, width, optimizer="adam"):
    parts = (layers.Dense(width, "tanh", use_bias=False) for _ in range(depth))
    return stack((width,), *parts, optimizer=optimizer)


def gpt(**changes):
    build = lesson_16_cases()["as written"]["model"]
    return partial(build, **changes)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4))
def test_padding_never_shrinks_an_array_and_ignores_the_order_of_axes(shape):
    assert tiled_size(tuple(shape)) >= math.prod(shape)
    assert len({tiled_size(order) for order in itertools.permutations(shape)}) == 1
    assert tiled_size((*shape, 8, 128)) == math.prod(shape) * 1024


@both_backends
def test_padding_equals_the_compilers_on_every_recorded_tensor():
    figures = [run["figures"] for run in tpu_check.recorded_runs().values()]
    tensors = [each for run in figures for each in run.get("largest_tensors", [])]
    assert len(tensors) > 20
    for tensor in tensors:
        batch_and_channels = (0, 3) if "conv" in (tensor["layer"] or "") else None
        size = (
            tiled_size(tuple(tensor["shape"]), batch_and_channels)
            * {"f32": 4, "bf16": 2}[tensor["dtype"]]
        )
        assert size == pytest.approx(tensor["padded_bytes"], rel=0.002), tensor


@given(*(st.integers(1, 6) for _ in range(3)), st.integers(-2, 3), *[st.integers(1, 3)] * 3)
def test_a_windows_taps_equal_a_count_of_them(length, window, outputs, pad, stride, spread, reach):
    data = {place * spread for place in range(length)}
    places = (out * stride - pad + tap * reach for out in range(outputs) for tap in range(window))
    counted = sum(place in data for place in places) / outputs
    assert _taps_along(length, window, outputs, pad, stride, spread, reach) == counted


@both_backends
def test_dense_layers_by_hand():
    report = preflight(dense(3, 1024), "v5e-8", 8 * 2048, examples=8 * 2048 * 3600)
    assert report.flops == (3 + 3 + 2) * 2 * 2048 * 1024**2  # The input needs no gradient.
    assert report.argument_bytes == pytest.approx(3 * 12 * MIB + 2 * 8 * MIB, rel=0.001)
    low, high = report.hbm_range_bytes
    assert low <= report.argument_bytes + 3 * 8 * MIB < report.hbm_bytes < high
    assert report.collectives == {"all-reduce": 1}
    assert report.estimated_hours == pytest.approx(report.estimated_step_seconds)
    assert tpu_check.Report.from_dict(report.to_dict()) == report


@both_backends
def test_a_convolution_by_hand_and_a_depthwise_one_is_slow_for_its_work():
    plain, depthwise = (
        preflight(stack((34, 34, 128), layer), "v5e-1", 128)
        for layer in (layers.Conv2D(128, 3), layers.DepthwiseConv2D(3))
    )
    assert plain.flops == 2 * 2 * 128 * 32 * 32 * 9 * 128 * 128 == 128 * depthwise.flops
    assert plain.peak_fraction > 50 * depthwise.peak_fraction


@both_backends
def test_a_small_batch_of_images_is_padded_as_the_compiler_padded_it():
    run = tpu_check.recorded_runs()["lesson 14's model"]
    ours, theirs = estimate_recorded(run).largest_tensors[0], run["figures"]["largest_tensors"][0]
    assert list(ours.shape) == theirs["shape"]
    assert ours.padded_bytes == pytest.approx(theirs["padded_bytes"], rel=0.002)


@both_backends
def test_loops_count_by_their_passes_and_keep_each_ones_activations():
    short, long = (preflight(stack((n, 128), layers.LSTM(128)), "v5e-1", 128) for n in (100, 200))
    forward = 200 * 2 * 128 * 256 * 512
    assert long.flops == 2 * short.flops == 2.5 * forward  # The input needs no gradient.
    assert long.hbm_bytes - short.hbm_bytes > 100 * 4 * 128 * 128 * 4  # Four gates, at least.


@both_backends
def test_the_update_is_shared_among_the_steps_that_accumulate():
    def seconds(steps):
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=steps)
        return preflight(partial(dense, 4, 2048, optimizer), "v5e-1", 8).estimated_step_seconds

    two, four, many = map(seconds, (2, 4, 64))
    assert many < 0.85 * two
    assert (two - four) / (four - many) == pytest.approx(
        (1 / 2 - 1 / 4) / (1 / 4 - 1 / 64), rel=0.01
    )


@both_backends
def test_random_bits_take_time():
    plain, dropping = (
        preflight(stack((512, 128), layers.Dense(128), layers.Dropout(rate)), "v3-8", 1024)
        for rate in (0, 0.1)
    )
    bits = 128 * 512 * 128 * 60 / (2 * 1024 * 0.94e9)
    assert dropping.estimated_step_seconds > max(bits, 1.1 * plain.estimated_step_seconds)


@both_backends
def test_the_hours_allow_for_a_call_only_where_fit_makes_one():
    model, reports = dense(3, 1024), []
    for model.steps_per_execution in (1, 100):
        reports.append(preflight(model, "v5e-8", 1024, examples=1024 * 3600))
    (low, often), (same_low, seldom) = (report.hours_range for report in reports)
    assert low == same_low < reports[0].estimated_hours < seldom < often
    assert 0.015 * 0.99 < often - seldom < 0.02
    assert tpu_check.Report.from_dict(json.loads(json.dumps(reports[0].to_dict()))) == reports[0]


@both_backends
def test_an_older_keras_on_jax_still_calls_for_each_step(monkeypatch):
    monkeypatch.setattr(keras, "version", lambda: "3.13.2")
    model, tops = dense(3, 1024), set()
    for model.steps_per_execution in (1, 100):
        tops.add(preflight(model, "v5e-8", 1024, examples=1024 * 3600).hours_range[1])
    assert len(tops) == (1 if keras.backend.backend() == "jax" else 2)


def test_a_kernels_gradient_is_not_stored_for_each_example(monkeypatch):
    """Keras 3.13 leaves it to tf.matmul to spread a kernel over a batch of sequences."""
    import tensorflow as tf

    reports = [preflight(stack((64, 1024), layers.Dense(1024)), "v5e-1", 256)]
    monkeypatch.setattr(layers.Dense, "call", lambda self, x: tf.matmul(x, self.kernel) + self.bias)
    reports.append(preflight(stack((64, 1024), layers.Dense(1024)), "v5e-1", 256))
    assert reports[1].flops == reports[0].flops
    assert reports[1].hbm_bytes == pytest.approx(reports[0].hbm_bytes, rel=0.1)


def test_a_constant_that_jax_passes_as_a_parameter_is_neither_state_nor_batch():
    hlo = """ENTRY main {
      table = f32[64,4]{1,0} parameter(0)
      weight = f32[4]{0} parameter(1)
      rows = f32[8,64]{1,0} parameter(2)
      out = f32[8,4]{1,0} dot(rows, table), lhs_contracting_dims={1}, rhs_contracting_dims={0}
      ROOT both = (f32[8,4]{1,0}, f32[4]{0}) tuple(out, weight)
    }"""
    step = lay_out(Traced(hlo, [1], {"batch": 8}, ["batch"], [[]]))
    assert [[op.shape for op in ops] for ops in (step.batch, step.state)] == [[(8, 64)], [(4,)]]
    assert (64, 4) in [kernel.op.shape for kernel in step.kernels]


@both_backends
def test_int8_weights_take_a_quarter():
    def tuned(mode):
        model = dense(4, 1024)
        if mode:
            model.quantize(mode)
        for layer in model.layers:
            layer.enable_lora(2)
        return preflight(compiled(model, "mse"), "v5e-1", 8)

    whole, quantised = tuned(None), tuned("int8")
    assert whole.argument_bytes - quantised.argument_bytes == pytest.approx(12 * MIB, rel=0.01)
    assert quantised.hbm_bytes < whole.hbm_bytes / 2


@pytest.mark.jax
@pytest.mark.parametrize("generation", {each.generation: 0 for each in TARGETS.values()})
def test_every_target_takes_a_layout(generation):
    for target in (each for each in TARGETS.values() if each.generation == generation):
        report = preflight(partial(dense, 1, 1536), target.name, 3072, layout="fsdp")
        state = 3 * 4 * 1536**2 / target.replicas
        assert report.verdict == "likely passes"
        assert state <= report.state_bytes <= 1.01 * state
        assert ("all-gather" in report.collectives) == (target.replicas > 1)


def hungry(policy="float32", **options):
    wide = [layers.Dense(2048, "tanh", dtype=policy) for _ in range(6)]
    last = [layers.GlobalAveragePooling1D(dtype=policy), layers.Dense(8)]
    return stack((1024, 128), *wide, *last, optimizer=keras.optimizers.Adam(**options))


def remedy(report, name):
    [found] = [each for each in report.remedies if each.name == name]
    return found


@both_backends
@pytest.mark.later_lesson
def test_the_verdict_follows_the_range_and_the_largest_batch_likely_passes():
    model = hungry()
    reports = [preflight(model, "v5e-1", rows) for rows in (128, 288, 512)]
    assert [each.verdict for each in reports] == [
        "likely passes",
        "too close to call",
        "likely fails",
    ]
    assert [each.ok for each in reports] == [True, True, False]
    largest = preflight(model, "v5e-1", 512, find_max_batch=True).max_batch_size
    verdicts = [preflight(model, "v5e-1", rows).verdict for rows in (largest, largest + 24)]
    assert verdicts == ["likely passes", "too close to call"]


@both_backends
def test_remedies_for_activations_equal_the_step_with_them_applied():
    report = preflight(hungry, "v5e-8", 4096)
    applied = {
        ("a smaller batch", "batch_size=1024"): (hungry, "v5e-8", 1024),
        ("accumulation", "steps=4"): (
            partial(hungry, gradient_accumulation_steps=4),
            "v5e-8",
            1024,
        ),
        ("bfloat16", "mixed_bfloat16"): (partial(hungry, "mixed_bfloat16"), "v5e-8", 4096),
        ("a larger slice", "v5e-32"): (hungry, "v5e-32", 4096),
    }
    assert {each.name for each in report.remedies} == {name for name, _ in applied}
    for (name, advice), arguments in applied.items():
        promised, after = remedy(report, name), preflight(*arguments)
        assert advice in promised.how
        assert promised.hbm_bytes == pytest.approx(after.hbm_bytes, rel=0.1), name
        assert promised.verdict == after.verdict, name


@pytest.mark.jax
@pytest.mark.later_lesson
def test_remedies_for_a_transformer_equal_the_step_with_them_applied():
    size = {"width": 2048, "heads": 16, "depth": 6}
    for length, name, change in (
        (1024, "rematerialisation", {"remat": True}),
        (256, "bfloat16", {"policy": "mixed_bfloat16"}),
    ):
        before, after = (
            preflight(gpt(**size, length=length, **options), "v5e-8", 160 * 1024 // length)
            for options in ({}, change)
        )
        assert remedy(before, name).hbm_bytes == pytest.approx(after.hbm_bytes, rel=0.15), name


@pytest.mark.jax
def test_remedies_for_the_state_equal_the_step_with_them_applied():
    def with_lora():
        model = dense(20, 8192)
        for layer in model.layers:
            layer.trainable = layer is model.layers[0]
        model.layers[0].enable_lora(4)
        return compiled(model, "mse")

    report = preflight(partial(dense, 20, 8192), "v3-8", 64)  # 1.3 billion parameters.
    assert (report.ok, report.verdict) == (False, "likely fails")
    assert "sharding" in report.findings[0].fix
    applied = {
        "sharding": preflight(partial(dense, 20, 8192), "v3-8", 64, layout="fsdp"),
        "a lighter optimizer": preflight(partial(dense, 20, 8192, "lion"), "v3-8", 64),
        "LoRA": preflight(with_lora, "v3-8", 64),
    }
    for name, after in applied.items():
        assert remedy(report, name).hbm_bytes == pytest.approx(after.hbm_bytes, rel=0.1), name


@both_backends
def test_logits_larger_than_the_chip_are_named():
    def language_model():
        tokens = keras.Input((512,), dtype="int32")
        logits = layers.Dense(50_257, name="head")(layers.Embedding(50_257, 64)(tokens))
        return compiled(keras.Model(tokens, logits))

    report = preflight(language_model, "v3-8", 8 * 256)
    [finding] = report.findings
    assert (report.ok, finding.layer) == (False, "head")
    assert "50257] in head: 24.54 GiB" in finding.message
    assert report.largest_tensors[0].bytes == pytest.approx(24.5 * GIB, rel=0.01)


@pytest.mark.jax
def test_a_state_too_large_for_one_chip_fails_for_certain_and_is_never_told_to_round_its_weights():
    from benchmarks.models.large import transformer

    report = preflight(partial(transformer, 18, 2048, 8, 16_384, 256_000), "v5e-1", 1)
    assert report.verdict == "fails"
    assert {"LoRA", "a lighter optimizer", "a larger slice"} <= {r.name for r in report.remedies}
    assert {remedy(report, name).verdict for name in ("LoRA", "a larger slice")} == {
        "likely passes"
    }
    assert '"bfloat16"' not in repr(report)


@both_backends
def test_the_package_stands_alone_with_errors_of_its_own():
    with pytest.raises(tpu_check.UsageError, match="method must be one of auto, estimate"):
        tpu_check.preflight(tiny_model(), method="guess")
    with pytest.raises(tpu_check.UsageError, match="examples must be a whole number"):
        tpu_check.preflight(tiny_model(), examples=1e6)
    assert preflight(tiny_model(), data=(np.ones((8, 4)), np.ones(8))).backend == BACKEND
