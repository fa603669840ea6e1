"""Preflight's findings on attention, beside what Keras does when it is told that it has a TPU.

No TPU is involved: the platform is patched, and JAX interprets the kernel on the CPU.
"""

import contextlib
import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
from conftest import ROOT, TESTS_ON_PATH, run
from keras import layers, ops
from test_private_names import names_the_loss_of, without

import tpu_check
from tpu_check import _internals

on_jax = pytest.mark.jax
preflight = partial(tpu_check.preflight, batch_size=8, method="estimate")
ROWS, LENGTH, HEADS, WIDTH = 2, 128, 2, 4
LOWER_TRIANGLE = np.tri(LENGTH, dtype=bool)


@pytest.fixture(autouse=True)
def as_keras_starts():
    """Set-up has thrown the switch on JAX."""
    was_disabled = keras.config.is_flash_attention_enabled() is False
    keras.config.enable_flash_attention()
    yield
    if was_disabled:
        keras.config.disable_flash_attention()
    else:
        keras.config.enable_flash_attention()


@contextlib.contextmanager
def looking_like_a_tpu(interpreted=True):
    """Yields the mock that makes the splash kernel."""
    import jax
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    make = partial(splash.make_splash_mha, interpret=interpreted)
    with (
        mock.patch.object(jax, "devices", lambda *_: [SimpleNamespace(platform="tpu")]),
        mock.patch.object(splash, "make_splash_mha", side_effect=make) as made,
    ):
        yield made


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def model_with(attend, length=LENGTH):
    x = keras.Input((length, HEADS * WIDTH))
    model = keras.Model(x, attend(layers.Dense(HEADS * WIDTH)(x)))
    model.compile("sgd", "mse")
    return model


def multi_head(x, dropout=0.0, flash_attention=None, **options):
    layer = layers.MultiHeadAttention(
        HEADS, WIDTH, dropout=dropout, flash_attention=flash_attention, name="looks"
    )
    return layer(x, x, **options)


def grouped(x):
    return layers.GroupQueryAttention(WIDTH, HEADS, 1, name="looks")(x, x)


class Direct(layers.Layer):
    def __init__(self, **options):
        super().__init__(name="looks")
        self.attend = partial(ops.dot_product_attention, **options)

    def call(self, x):
        heads = ops.reshape(x, (-1, x.shape[1], HEADS, WIDTH))
        return ops.reshape(self.attend(heads, heads, heads), (-1, *x.shape[1:]))


def found(report):
    return [finding for finding in report.findings if finding.kind == "attention"]


@on_jax
@pytest.mark.parametrize(
    "attend",
    [multi_head, grouped, *(partial(multi_head, flash_attention=on) for on in (False, True))],
)
def test_an_unmasked_layer_is_an_error(attend):
    report = preflight(model_with(attend))
    [finding] = report.findings
    assert (report.verdict, finding.layer, finding.kind) == ("fails", "looks", "attention")
    assert "causal" in finding.message and "several chips" in finding.message
    assert "keras.config.disable_flash_attention()" in finding.fix


@on_jax
def test_the_switch_mends_only_what_is_built_after_it_and_leaves_the_estimate():
    early = model_with(multi_head)
    keras.config.disable_flash_attention()
    faulty, mended = preflight(early), preflight(partial(model_with, multi_head))
    assert (len(found(faulty)), mended.findings) == (1, [])
    assert (faulty.hbm_bytes, faulty.flops) == (mended.hbm_bytes, mended.flops)
    assert tpu_check.Report.from_dict(faulty.to_dict()) == faulty
    [finding] = found(preflight(model_with(Direct())))
    assert finding.layer == "looks" and finding.fix.startswith("Pass flash_attention=False")


@on_jax
@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"use_causal_mask": True}])
def test_a_layer_that_avoids_the_kernel_is_sound(options):
    assert preflight(model_with(partial(multi_head, **options))).findings == []


def test_tensorflow_has_no_such_fault():
    assert preflight(model_with(multi_head)).findings == []


@on_jax
def test_heads_that_do_not_divide_over_the_model_axis_avoid_the_kernel():
    def replicated(mesh):
        return keras.distribution.LayoutMap(mesh)

    check = partial(preflight, model_with(multi_head), layout=replicated)
    assert [len(found(check(mesh=mesh))) for mesh in ((4, 2), (2, 4))] == [1, 0]


@on_jax
def test_a_jitted_step_is_watched_every_time():
    import jax

    step = jax.jit(lambda x: ops.dot_product_attention(x, x, x))
    reports = [preflight(step, data=numbers(8, LENGTH, HEADS, WIDTH)) for _ in range(2)]
    assert [[finding.layer for finding in found(each)] for each in reports] == [[None]] * 2


@on_jax
@pytest.mark.parametrize(
    ("lengths", "options", "said"),
    [
        ((128, 128), {}, "causal"),
        ((256, 256), {}, "causal"),
        ((64, 64), {}, None),
        ((192, 192), {}, None),
        ((128, 256), {}, None),
        ((128, 128), {"flash_attention": False}, None),
        ((128, 128), {"is_causal": True}, None),
        ((128, 128), {"mask": "traced"}, None),
        ((128, 128), {"bias": np.zeros((1, 1, 128, 128), "float32")}, "causal"),
        ((128, 128), {"mask": LOWER_TRIANGLE.T}, "causal"),  # Keras finds no batch axis in it.
        ((128, 128), {"mask": np.tile(LOWER_TRIANGLE, (ROWS, 1, 1, 1))}, "one mask"),
    ],
)
def test_a_call_is_reported_exactly_when_keras_takes_the_kernel(lengths, options, said):
    import jax

    from tpu_check.rules import attention

    def trace():
        def attend(query, key, mask):
            given = {"mask": mask} if isinstance(options.get("mask"), str) else options
            return ops.dot_product_attention(query, key, key, **given)

        query, key = (numbers(ROWS, length, HEADS, WIDTH) for length in lengths)
        return jax.make_jaxpr(attend)(query, key, np.ones((ROWS, 1, *lengths), bool))

    with attention.watching() as findings:
        assert "pallas_call" not in str(trace())
    with looking_like_a_tpu():
        takes_the_kernel = "pallas_call" in str(trace())
    assert takes_the_kernel == bool(said)
    assert [said in finding.message for finding in findings] == [True] * takes_the_kernel


@on_jax
def test_keras_is_causal_without_the_switch_and_right_with_it():
    import jax

    faulty = model_with(multi_head)
    keras.config.disable_flash_attention()
    mended = model_with(multi_head)
    mended.set_weights(faulty.get_weights())
    x = numbers(ROWS, LENGTH, HEADS * WIDTH)
    other_ending = np.concatenate([x[:, :64], x[:, 64:] + 1], axis=1)

    def outputs(model):
        forward = jax.jit(lambda x: model(x))
        return np.asarray(forward(x)), np.asarray(forward(other_ending))

    right = outputs(faulty)
    with looking_like_a_tpu():
        causal, switched = outputs(faulty), outputs(mended)
    assert np.abs(right[0] - right[1])[:, :64].max() > 1e-3
    assert np.array_equal(causal[0][:, :64], causal[1][:, :64])
    np.testing.assert_allclose(switched, right, atol=1e-6)


@on_jax
@pytest.mark.later_lesson
def test_keras_scales_wrongly_even_with_the_right_mask():
    import jax

    x = numbers(ROWS, LENGTH, HEADS, WIDTH)
    attend = partial(ops.dot_product_attention, mask=np.tile(LOWER_TRIANGLE, (ROWS, 1, 1, 1)))
    with looking_like_a_tpu():
        by_kernel = jax.jit(attend)(x, x, x)
    np.testing.assert_allclose(by_kernel, attend(x, x, x, scale=1.0), atol=1e-4)
    assert np.abs(by_kernel - attend(x, x, x)).max() > 0.1


@on_jax
def test_keras_crashes_on_several_chips():
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["batch"])
    by_rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    step = jax.jit(lambda x: ops.dot_product_attention(x, x, x), in_shardings=by_rows)
    with looking_like_a_tpu(interpreted=False):
        traced = step.trace(numbers(8, LENGTH, HEADS, 128))
    with pytest.raises(NotImplementedError, match="cannot be automatically partitioned"):
        traced.lower(lowering_platforms=("tpu",))


@on_jax
def test_a_soft_cap_is_lost_as_the_finding_says():
    import jax

    options = {"is_causal": True, "attn_logits_soft_cap": 0.1}
    [finding] = preflight(lambda: model_with(Direct(**options), 16)).findings
    assert (finding.layer, finding.severity) == ("looks", "error")
    assert "attn_logits_soft_cap" in finding.message and "tanh" in finding.fix

    x = numbers(ROWS, LENGTH, HEADS, WIDTH)
    with looking_like_a_tpu():
        capped = jax.jit(partial(ops.dot_product_attention, **options))(x, x, x)
    np.testing.assert_allclose(capped, ops.dot_product_attention(x, x, x, is_causal=True), 0, 1e-5)


def gemma_2(cap, dropout):
    """Whether its outputs differ on a patched platform, and the fixes that preflight offers."""
    import jax
    import keras_hub

    keras.config.disable_flash_attention()
    backbone = keras_hub.models.GemmaBackbone(
        16, 1, 2, 1, 8, 8, 4, attention_logit_soft_cap=cap, dropout=dropout
    )
    batch = {"token_ids": np.arange(8)[None], "padding_mask": np.ones((1, 8), bool)}
    here = jax.jit(lambda batch: backbone(batch))(batch)
    with looking_like_a_tpu():
        there = jax.jit(lambda batch: backbone(batch))(batch)
    report = preflight(keras_hub.models.GemmaCausalLM(backbone), data=(batch, batch["token_ids"]))
    return bool(np.abs(here - there).max() > 1e-3), [finding.fix for finding in found(report)]


@on_jax
@pytest.mark.slow
def test_gemma_2_loses_its_cap_whatever_the_switch():
    """In a process of its own, since KerasHub needs an older Keras than the course's."""
    from tpu_check.rules.attention import ADD_DROPOUT

    folders = [os.environ.get("PYTHONPATH"), Path(sys.prefix, "keras-for-hub")]
    path = os.pathsep.join(map(str, filter(None, [*folders, TESTS_ON_PATH["PYTHONPATH"]])))
    cases = "[(0.1, 0), (0.1, 1e-9), (None, 0)]"
    code = f"import json, test_attention as t; print(json.dumps([t.gemma_2(*c) for c in {cases}]))"
    done = run(
        sys.executable, "-c", code, cwd=ROOT, env={"KERAS_BACKEND": "jax", "PYTHONPATH": path}
    )
    assert done.returncode == 0, done.stderr
    capped, with_dropout, uncapped = json.loads(done.stdout.splitlines()[-1])
    assert capped == [True, [ADD_DROPOUT]]
    assert with_dropout == uncapped == [False, []]


@on_jax
def test_watching_shows_a_script_its_real_devices_and_leaves_nothing_behind():
    import jax

    from tpu_check.rules import attention

    before, x = (jax.devices, keras.Layer.__call__), numbers(ROWS, LENGTH, HEADS, WIDTH)
    with attention.watching() as findings:
        devices, watched = jax.devices(), ops.dot_product_attention(x, x, x)
    assert (devices, len(findings)) == (jax.devices(), 1)
    assert np.array_equal(watched, ops.dot_product_attention(x, x, x))
    assert (jax.devices, keras.Layer.__call__) == before


@on_jax
def test_a_missing_name_is_an_error_and_no_clean_report(monkeypatch):
    model, module = model_with(multi_head), _internals._module(*_internals.JAX_NN_MODULES)
    for name in ("wrap_flash_attention", "dot_product_attention"):
        with without(module, name), names_the_loss_of(name):
            preflight(model)
    monkeypatch.setattr(_internals, "JAX_NN_MODULES", ("keras.src.moved",))
    with names_the_loss_of("keras.src.moved"):
        preflight(model)
