"""Any model gets a verdict or a next step, and a limit of ours is never the model's fault."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import BACKEND, cli, run, tiny_data, tiny_model
from keras import layers
from model_zoo import ROWS, ZOO
from test_preflight import sequential

from nbhelpers import ParameterError, preflight
from tpu_check.compile import compiler
from tpu_check.report import allowance

both_backends = pytest.mark.both_backends
X, Y = tiny_data()


def said(report):
    return " ".join(repr(report).split())


@pytest.fixture
def asked(monkeypatch):
    """The steps that reach the compiler, which here is absent."""
    steps = []

    def unavailable(target, lowered, timeout):
        steps.append(lowered)
        raise compiler.CompilerUnavailable("there is none", "Get one.")

    monkeypatch.setattr(compiler, "is_within_reach", lambda: True)
    monkeypatch.setattr(compiler, "compile_for", unavailable)
    return steps


@pytest.mark.jax
@pytest.mark.parametrize(("layout", "verdict"), [(None, "fails"), ("fsdp", "not checked")])
def test_a_compile_without_a_compiler_refuses_only_a_state_too_large(layout, verdict, asked):
    def build():
        net = keras.Sequential([keras.Input((2**15,)), keras.layers.Dense(2**16, use_bias=False)])
        net.compile("adam", "mse")
        return net

    report = preflight(build, "v5e-8", 8, layout=layout, method="compile")
    assert (report.verdict, report.compiled) == (verdict, False)
    assert report.hbm_bytes == (None if layout else pytest.approx(12 * 2**31, abs=100))


def cannot_compile(name):
    return name == "with_rotation"


@pytest.mark.jax
def test_a_layer_that_switches_the_compiler_off_is_named():
    stack = keras.Input((8, 8, 1)), layers.RandomZoom(0.1, name="zoom"), layers.Dense(1)
    model = sequential(*stack)
    assert not model.jit_compile
    (finding,) = preflight(model, method="estimate").findings
    assert (finding.kind, finding.layer) == ("uncompiled", "zoom")
    assert "Move zoom out of the model" in finding.fix


def later_or_slow(number):
    return pytest.mark.slow if number % 3 else pytest.mark.later_lesson


@both_backends
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "own_step_vae" else later_or_slow(number))
        for number, name in enumerate(ZOO)
    ],
)
def test_each_model_is_estimated_and_reaches_the_compiler(name, asked):
    model, data = ZOO[name]()
    report = preflight(model, batch_size=ROWS, data=data)
    assert report.ok != cannot_compile(name), report
    cannot_trace = cannot_compile(name) and BACKEND == "tensorflow"
    assert len(asked) == (0 if cannot_trace else 1)
    assert ("set model.built = True" in said(report)) == name.startswith("own_step")
    assert report.backend == BACKEND
    assert report.verdict == ("fails" if cannot_compile(name) else "likely passes")


@both_backends
@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_each_model_compiles(name, compiles):
    data = ZOO[name]()[1]
    report = preflight(lambda: ZOO[name]()[0], batch_size=ROWS, data=data)
    assert report.verdict == ("fails" if cannot_compile(name) else "passes"), report
    assert cannot_compile(name) or report.collectives["all-reduce"]


@both_backends
def test_a_dataset_is_checked_at_its_own_batch_with_a_warning(asked):
    report = preflight(
        tiny_model(), data=tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(8)
    )
    assert (report.ok, report.batch_size) == (True, 8)
    assert "does not promise whole batches" in report.findings[0].message


@both_backends
def test_what_fit_would_feed_is_what_is_judged(asked):
    rows = tf.data.Dataset.from_tensor_slices(X[:, 0].astype("float64"))
    windows = rows.window(4, 1, drop_remainder=True).flat_map(lambda window: window.batch(4))
    report = preflight(tiny_model(), data=windows.map(lambda x: (x, 0)).repeat().batch(8, True))
    assert [finding.severity for finding in report.findings] == ["warning"] * 3
    assert "is float64" in said(report) and "has an open shape" in said(report)

    assert len(preflight(tiny_model(), data=(X.astype("float64"), Y.tolist())).findings) == 1
    assert len(asked) == 2


@both_backends
def test_a_task_that_tokenises_is_judged_on_its_tokens(asked):
    """As a KerasHub task does, whose fit() calls preprocess_samples on the host."""
    model = sequential(
        keras.Input((3,), dtype="int32"), layers.Embedding(9, 2), layers.Flatten(), layers.Dense(1)
    )
    model.preprocessor = lambda x: tf.tile(tf.strings.length(x)[:, None], [1, 3])
    model.preprocess_samples = lambda x, y=None, sample_weight=None: (model.preprocessor(x), y)
    pairs = (["a", "bb"] * 4, np.zeros(8, "float32"))
    for data in (pairs, tf.data.Dataset.from_tensor_slices(pairs).batch(8, True)):
        assert preflight(model, data=data).ok
    assert len(asked) == 2


@both_backends
def test_a_column_of_strings_is_named(asked):
    age, city = keras.Input((1,), name="age"), keras.Input((1,), dtype="string", name="city")
    model = (
        keras.Model({"age": age, "city": city}, layers.Dense(1)(age))
        if BACKEND == "jax"
        else keras.Model(
            {"age": age, "city": city},
            layers.Dense(1)(age * keras.ops.cast(layers.Hashing(4)(city), "float32")),
        )
    )
    model.compile("adam", "mse")
    report = preflight(model, data=({"age": X[:, :1], "city": np.full((64, 1), "Oslo")}, X[:, :1]))
    assert report.findings[0].message.startswith("The input 'city' holds strings")


@both_backends
def test_numpy_in_a_layer_or_the_loss_is_a_finding_with_advice_that_fits(asked):
    class Homemade(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return np.abs(x)

    model = sequential(keras.Input((4,)), layers.Dense(1), Homemade(name="mine"))
    [finding] = preflight(model).findings
    assert (finding.layer, "tf.data" in finding.fix) == ("mine", True)
    model = sequential(keras.Input((4,)), layers.Dense(1), loss=lambda y, guess: np.abs(y - guess))
    [finding] = preflight(model, data=(X, X[:, :1])).findings
    assert (finding.layer, "tf.data" in finding.fix) == ("the loss", False)


def test_a_fault_beside_ctc_is_the_only_one_listed(asked):
    def loss(labels, logits):
        lengths = [tf.fill(tf.shape(each)[:1], each.shape[1]) for each in (labels, logits)]
        spun = tf.numpy_function(np.abs, [logits], tf.float32)
        logits += tf.stop_gradient(tf.ensure_shape(spun, logits.shape))
        return tf.nn.ctc_loss(tf.cast(labels, tf.int32), logits, *lengths, logits_time_major=False)

    model = sequential(keras.Input((6, 2)), layers.Dense(4), loss=loss)
    [finding] = preflight(model, data=(np.zeros((8, 6, 2)), np.ones((8, 2), "int32"))).findings
    assert (finding.layer, finding.message) == ("the loss", "XLA cannot compile PyFunc.")
    assert "tf.data" not in finding.fix


@pytest.mark.jax
def test_a_callback_is_a_limit_of_the_compiler_only(asked):
    import jax

    def chatty(x):
        jax.debug.print("{}", x)
        return x + 1

    compiled, estimated = (preflight(chatty, data=X, method=way) for way in ("compile", "auto"))
    assert (compiled.ok, compiled.verdict) == (False, "not checked")
    assert estimated.verdict == "likely passes" and "calls back into Python" in said(estimated)


def test_a_tensorflow_without_xla_for_the_cpu_blames_no_model(asked, monkeypatch):
    from tpu_check.trace import on_tensorflow

    def no_xla(*_):
        raise ValueError("No registered compiler for platform Host")

    monkeypatch.setattr(type(tf.function(abs)), "experimental_get_compiler_ir", no_xla)
    monkeypatch.setattr(on_tensorflow, "_has_xla", on_tensorflow._has_xla.__wrapped__)
    report = preflight(tiny_model())
    assert (report.ok, report.verdict) == (False, "not checked")
    assert "CPU runtime" in repr(report) and "DOES NOT PASS" not in repr(report)


CUSTOM = """
import keras

@keras.saving.register_keras_serializable("mine")
class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x

if __name__ == "__main__":
    stack = [keras.Input((8, 8, 1)), keras.layers.RandomRotation(0.1), Doubled()]
    keras.Sequential([*stack, keras.layers.Dense(3)]).save("mine.keras")
"""


@pytest.mark.slow
def test_the_command_follows_the_backend_and_takes_custom_layers(tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM)
    subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, env=os.environ, check=True)

    def check(*words, backend="jax"):
        variables = {"KERAS_BACKEND": backend, "NBHELPERS_CACHE_DIR": tmp_path / "cache"}
        return cli("preflight", "mine.keras", *words, cwd=tmp_path, env=variables)

    assert "--import FILE.py" in check().stderr
    assert "--loss sparse" in check("--import", "mine.py").stderr
    words = ("--import", "mine.py", "--loss", "mse", "--optimizer", "sgd", "--tpu", "v5e-1")
    report = json.loads(check(*words, "--batch-size", 8, "--json").stdout)
    kinds = [each["kind"] for each in report["findings"] if each["severity"] == "error"]
    assert (kinds, report["backend"]) == (["uncompiled"], "jax")  # TensorFlow's is unsupported_op.
    assert (
        "on tensorflow, batch 1,024 over 1 replica(s): DOES NOT PASS"
        in check(*words, backend="tensorflow").stdout
    )


@both_backends
def test_a_step_that_cannot_run_anywhere_gives_its_cause_without_a_traceback():
    with pytest.raises(ParameterError, match=r"as it would in fit(?s:.*)\(x, y\)") as refusal:
        preflight(tiny_model(), data=X)
    assert 'File "' not in str(refusal.value)


def test_the_rematerialisation_that_tensorflow_is_advised_works(asked):
    class Block(layers.Dense):
        def call(self, x):
            return keras.remat(super().call)(x)

    assert preflight(sequential(keras.Input((4,)), Block(4, "tanh"), layers.Dense(1))).ok and asked


@both_backends
def test_a_builder_that_returns_something_else_is_explained():
    with pytest.raises(ParameterError, match="must return a compiled Keras model"):
        preflight(lambda: None)


def test_a_check_on_jax_does_not_wait_for_tensorflow():
    """Importing it takes ten times as long as checking a small model."""
    program = """
import sys, keras, numpy as np, tpu_check
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
before = "tensorflow" in sys.modules
data = np.ones((8, 4), "float32"), np.arange(8)
report = tpu_check.preflight(model, "v5e-1", 8, data, method="estimate")
print(report.findings[0].kind, before, "tensorflow" in sys.modules)
"""
    printed = run(sys.executable, "-c", program, env={"KERAS_BACKEND": "jax"}).stdout
    assert printed.split() == ["out_of_range", "False", "False"]


@pytest.mark.parametrize(
    ("hours", "span"),
    [
        ((0.0001, 0.01), "a minute"),
        ((0.0001, 0.05), "up to 3 minutes"),
        ((0.5, 1.25), "30 minutes to 1.25 hours"),
    ],
)
def test_a_range_of_hours_names_no_time_under_a_minute(hours, span):
    assert allowance(hours).startswith(f"Allow {span}, ")
