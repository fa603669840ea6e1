"""Preflight, against the real TPU compiler wherever a test takes the `compiles` fixture."""

import json
import tomllib

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import ROOT, SOUND, cli, tiny_data, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import nbhelpers
from nbhelpers import ParameterError, preflight
from tpu_check.compile import compiler, hlo
from tpu_check.estimate.search import MOST_PROBES, largest_batch
from tpu_check.targets import CHIPS, TARGETS


def sequential(*stack, loss="mse"):
    model = keras.Sequential(list(stack))
    model.compile("adam", loss)
    return model


def dataset(*specs):
    return tf.data.Dataset.from_generator(lambda: iter(()), output_signature=specs)


def test_a_distributed_model_compiles_unchanged_and_is_cached(compiles, monkeypatch):
    model = tiny_model(8, metrics=[])
    weights = model.get_weights()
    report = preflight(model, "v5e-8", 1024)
    assert (report.ok, report.compiled, report.findings) == (True, True, [])
    assert 0 < report.hbm_bytes < report.hbm_limit_bytes
    assert "estimate" in repr(report)
    assert (report.weight_bytes, report.collectives) == (4 * 67, {"all-reduce": 1})
    assert 0 < report.communication_seconds < report.estimated_step_seconds
    assert not model.optimizer.built
    assert nbhelpers.largest_difference(weights, model.get_weights()) == 0
    model.fit(*tiny_data(), batch_size=16, verbose=0)
    assert model.optimizer.iterations.numpy() == 4

    monkeypatch.setattr(compiler, "_run_worker", None)  # Only the cache can answer now.
    state = [variable.numpy() for variable in model.optimizer.variables]
    for same in (model, tiny_model(1, metrics=[])):
        assert preflight(same, "v5e-8", 1024).hbm_bytes == report.hbm_bytes
    assert nbhelpers.largest_difference(state, model.optimizer.variables) == 0


def test_several_inputs_outputs_and_mixed_precision():
    ids, values = keras.Input((5,), dtype="int32", name="i"), keras.Input((3,), name="v")
    embedded = layers.Flatten()(layers.Embedding(50, 8)(ids))
    x = layers.Dense(16, dtype="mixed_float16")(layers.Concatenate()([embedded, values]))
    model = keras.Model({"i": ids, "v": values}, [layers.Dense(n, name=f"o{n}")(x) for n in (1, 4)])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    model.compile(optimizer, {"o1": "mse", "o4": "sparse_categorical_crossentropy"})
    report = preflight(model, "v4-8", 64)
    assert (report.verdict, report.replicas) == (SOUND, 4)


def test_an_open_ended_loop_gets_no_time():
    def halve(x):
        return tf.while_loop(lambda x: tf.reduce_sum(x) > 1, lambda x: [x / 2], [x])

    report = preflight(halve, data=dataset(tf.TensorSpec((64, 4))).map(lambda x: x))
    assert (report.verdict, report.estimated_step_seconds) == (SOUND, None)


@pytest.mark.parametrize(
    "tpu",
    ["v5e-8", *(pytest.param(f"{n}-8", marks=pytest.mark.slow) for n in CHIPS if n != "v5e")],
)
def test_out_of_memory_at_the_limit_that_the_compiler_has(compiles, monkeypatch, tpu):
    answers, real = [], compiler.compile_for
    monkeypatch.setattr(compiler, "compile_for", lambda *a: answers.append(real(*a)) or answers[-1])
    stack = [layers.Dense(1024, "tanh", name=f"wide{n}") for n in range(12)]
    model = sequential(keras.Input((8,)), *stack, layers.Dense(1))
    hbm_gib = TARGETS[tpu].chip.hbm_gib
    per_core = 2**16 * round(hbm_gib + 0.5)
    report = preflight(model, tpu, per_core * TARGETS[tpu].replicas)
    assert not report.ok
    assert report.hbm_bytes > report.hbm_limit_bytes
    assert report.findings[0].layer.startswith("wide")
    assert f"({hbm_gib}G)" in answers[0]["rejected"]
    if tpu != "v5e-8":
        assert preflight(tiny_model(), tpu).ok
        assert answers[1]["replicas"] == TARGETS[tpu].replicas


def test_each_unsupported_layer_is_named_whatever_its_class(no_compiler):
    class Homemade(layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape)

    inner = keras.Sequential([layers.RandomRotation(0.1, name="spin>")])
    report = preflight(
        sequential(keras.Input((8, 8, 1)), inner, Homemade(name="mine"), layers.Dense(1))
    )
    found = {finding.layer: finding for finding in report.findings}
    assert not report.ok
    assert "ImageProjectiveTransformV3" in found["spin>"].message
    assert "tf.data" in found["spin>"].fix
    assert "PyFunc" in found["mine"].message
    assert "spin&gt;" in report._repr_html_()


def test_strings_are_refused(no_compiler):
    words = layers.TextVectorization(vocabulary=["a"], output_sequence_length=4, name="words")
    report = preflight(sequential(keras.Input((1,), dtype="string"), words, layers.Embedding(9, 2)))
    assert not report.ok
    assert [finding.layer for finding in report.findings] == [None, "words"]
    assert all("Tokenise" in finding.fix for finding in report.findings)


@pytest.mark.parametrize(
    ("spec", "batch_size", "verdict", "message"),
    [
        (tf.TensorSpec((64, 4)), None, "likely passes", "an estimate, not compiled"),
        (tf.TensorSpec((None, 4)), 64, "likely passes", "drop_remainder=True"),
        (tf.TensorSpec((100, 4)), None, "fails", "Use 96 or 104"),
        (tf.TensorSpec((64, None)), None, "not checked", "unknown shape"),
        (tf.TensorSpec((64, 4), tf.float64), None, "likely passes", "float64"),
        (tf.RaggedTensorSpec((64, None)), None, "fails", "RaggedTensor"),
    ],
)
def test_input_checks_need_no_compiler(no_compiler, spec, batch_size, verdict, message):
    data = dataset(spec, tf.TensorSpec(spec.shape[:1], tf.int32))
    report = preflight(tiny_model(), batch_size=batch_size, data=data)
    assert report.verdict == verdict and message in repr(report)


def test_a_custom_train_step_is_the_one_checked(no_compiler):
    class Chatty(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            tf.print(data[0])
            return super().train_step(data)

    model = Chatty()
    model.compile("sgd", "mse")
    with pytest.raises(ParameterError, match="Pass data="):
        preflight(model)
    report = preflight(model, data=dataset(tf.TensorSpec((8, 4)), tf.TensorSpec((8, 1))))
    assert "PrintV2" in report.findings[0].message


def test_bad_usage_is_explained():
    with pytest.raises(ParameterError, match="v2, v3, v4, v5e, v5p, v6e, tpu7x"):
        preflight(tiny_model(), "v9")
    with pytest.raises(ParameterError, match="compile"):
        preflight(nbhelpers.build_model("mlp"))
    with pytest.raises(ParameterError, match="not batched"):
        preflight(tiny_model(), data=tf.data.Dataset.from_tensor_slices(tiny_data()))
    with pytest.raises(ParameterError, match="Pass data="):
        preflight(sequential(keras.Input((2,)), layers.Dense(1), loss=lambda y, p: y - p))


def test_the_extra_pins_the_compiler():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = project["optional-dependencies"]["preflight"]
    assert [line.split(";")[0] for line in extra] == compiler.REQUIREMENTS


@pytest.mark.later_lesson
def test_the_command_line(tmp_path):
    sequential(keras.Input((4,)), layers.Dense(1)).save(tmp_path / "good.keras")
    sequential(keras.Input((8, 8, 1)), layers.RandomRotation(0.1), layers.Dense(1)).save(
        tmp_path / "bad.keras"
    )
    sequential(keras.Input((4,)), layers.Lambda(lambda x: x)).save(tmp_path / "code.keras")
    sequential(keras.Input((None, 4)), layers.Dense(1)).save(tmp_path / "open.keras")
    options = {"cwd": tmp_path, "env": {"NBHELPERS_CACHE_DIR": tmp_path / "cache"}}

    words = ("--tpu", "v6e-1", "--batch-size", 8, "--examples", 8000, "--json")
    good = cli("preflight", "good.keras", *words, **options)
    report = json.loads(good.stdout)
    assert (good.returncode, report["ok"], report["findings"]) == (0, True, [])
    assert 0 < report["hbm_bytes"] < report["hbm_limit_bytes"]
    assert report["estimated_hours"] == pytest.approx(report["estimated_step_seconds"] / 3.6)
    assert cli("preflight", "good.keras", "--tpu", "v9", **options).returncode == 2
    bad = cli("preflight", "bad.keras", **options)
    assert (bad.returncode, "DOES NOT PASS" in bad.stdout) == (1, True)
    unsafe = cli("preflight", "code.keras", **options)
    assert (unsafe.returncode, "safe mode" in unsafe.stderr) == (2, True)
    unknown = cli("preflight", "open.keras", **options)
    assert (unknown.returncode, "NOT FULLY CHECKED" in unknown.stdout) == (3, True)
    assert cli("preflight", "absent.keras", **options).returncode == 2


@given(st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_tile_padding(rows, columns, transposed):
    order = "0,1" if transposed else "1,0"
    [array] = hlo.arrays_in(f"bf16[{rows},{columns}]{{{order}:T(8,128)(2,1)S(1)}}")
    minor, major = (rows, columns) if transposed else (columns, rows)
    assert array.bytes == 2 * rows * columns
    assert array.padded_bytes == 2 * 128 * np.ceil(minor / 128) * 8 * np.ceil(major / 8)


@given(st.integers(0, 10**9), st.integers(10**5, 10**8), st.integers(1, 2**16))
def test_the_search_ends_near_the_limit(fixed, each, start):
    limit, probes = 16 * 10**9, []
    found = largest_batch(lambda size: probes.append(size) or fixed + each * size, limit, start)
    best = (limit - fixed) // each
    assert best - max(8, 0.05 * best) <= found <= best
    assert found in probes
    assert len(probes) <= MOST_PROBES


def test_the_search_knows_when_nothing_fits():
    assert largest_batch(lambda size: 100 + size, limit=50, start=128) == 0
