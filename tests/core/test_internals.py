"""Each private name is there today, and its loss is a clear error that spares lesson 0."""

import re
import sys
from types import SimpleNamespace
from unittest import mock

import keras
import pytest
from conftest import ROOT, run, tiny_data, tiny_model

import nbhelpers
from nbhelpers import _internals

pytestmark = pytest.mark.both_backends
X, Y = tiny_data()


def test_keras_still_has_each_private_name():
    inner = keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((4,)), keras.Sequential([inner])])
    model.compile("adam", "sparse_categorical_crossentropy")
    assert inner in _internals.all_layers(model)
    assert inner not in _internals.inner_layers(model) != []
    model.optimizer.build(model.trainable_variables)
    optimized = _internals.optimized_variables(model.optimizer)
    assert [each.path for each in optimized] == [each.path for each in model.weights]


def test_a_callback_can_see_the_others():
    seen, stopper = [], keras.callbacks.TerminateOnNaN()
    look = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.extend(_internals.callbacks_of_running_fit())
    )
    tiny_model().fit(X, Y, callbacks=[stopper, look], verbose=0)
    assert stopper in seen and _internals.callbacks_of_running_fit() is None


def test_tfds_asks_no_cloud_storage_about_a_data_set(monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "gcs_path", lambda *_: mock.Mock())
    assert tfds.core.utils.gcs_utils.gcs_listdir("datasets") is None


@pytest.mark.parametrize(
    ("use", "arguments"),
    [
        (_internals.all_layers, ()),
        (_internals.inner_layers, ()),
        (_internals.optimized_variables, ()),
        (_internals.avoid_fused_attention, ()),
    ],
)
def test_a_name_that_has_gone_is_a_clear_error(use, arguments, monkeypatch):
    for library in ("keras", "tensorflow_datasets", "keras_hub"):
        monkeypatch.setitem(sys.modules, library, SimpleNamespace(__version__="99"))
    with pytest.raises(nbhelpers.SetupError, match=r"needs \S+, which \w+ 99 no longer has"):
        use(object(), *arguments)


def test_lesson_0s_timer_needs_no_private_name(monkeypatch):
    monkeypatch.setattr(_internals, "_private", lambda *_: pytest.fail("It used a private name."))
    timer = nbhelpers.EpochTimer(16)
    tiny_model().fit(X, Y, 16, callbacks=[timer], verbose=0)
    assert timer.examples_per_second > 0


def test_every_public_name_is_there_and_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name in nbhelpers.__all__:
        assert getattr(nbhelpers, name) and f"`{name}`" in reference, name


@pytest.mark.parametrize(
    "name",
    [
        "plan_training",
        "train",
        "predict",
        "score",
        "training_batches",
        "evaluation_batches",
        "configure",
    ],
)
def test_a_helper_that_guessed_is_refused_with_what_to_write(name):
    with pytest.raises(AttributeError, match=r"is gone\. .*(lesson|start)"):
        getattr(nbhelpers, name)
    assert f"`{name}`" in (ROOT / "CHANGELOG.md").read_text()


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"(?<!self)(?<!nbhelpers)(?<!tpu_check)\._[a-z]\w*|keras\.src|\._src")
    sources = [*ROOT.glob("nbhelpers/**/*.py"), *ROOT.glob("notebooks/src/*.py")]
    found = {
        (source.name, name)
        for source in sources
        if source.name != "_internals.py"
        for name in private.findall(source.read_text(encoding="utf-8"))
    }
    assert {name for _, name in found} <= {"._exit", "._replace"}, found  # Python's own.


ATTEND = """
import sys
from unittest import mock
import nbhelpers
if sys.argv[1] == "set up":
    nbhelpers.setup("jax", tf_data=False)
    nbhelpers.setup("jax", tf_data=False)
import jax, keras, numpy as np
from jax.experimental import pallas

x = np.random.default_rng(0).normal(size=(1, 128, 128)).astype("float32")
changed_end = np.concatenate([x[:, :-1], 9 * x[:, -1:]], axis=1)
call = pallas.pallas_call
with (
    mock.patch("jax.devices", lambda *_: [mock.Mock(platform="tpu")]),
    mock.patch.object(pallas, "pallas_call", lambda *a, **o: call(*a, **o | {"interpret": True})),
):
    attention = keras.layers.MultiHeadAttention(1, 128)
    first, second = (np.asarray(attention(each, each))[0, 0] for each in (x, changed_end))
print("causal" if np.array_equal(first, second) else "sees the end")
"""


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="It is JAX's kernel.")
@pytest.mark.later_lesson
@pytest.mark.parametrize("version", ["installed", pytest.param("3.13.2", marks=pytest.mark.slow)])
def test_set_up_keeps_attention_from_turning_causal_on_what_looks_like_a_tpu(version, tmp_path):
    if version != "installed":  # Colab's.
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path
        assert run(*pip, f"keras=={version}").returncode == 0
    variables = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "PYTHONPATH": tmp_path}
    plain, ours = (run(sys.executable, "-c", ATTEND, how, env=variables) for how in ("", "set up"))
    assert plain.stdout.endswith("causal\n"), plain.stderr[-2000:]
    assert ours.stdout.endswith("sees the end\n") and ours.stdout.count("Flash attention") == 1


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="It is JAX's kernel.")
def test_set_up_keeps_gemma_2s_soft_cap_on_what_looks_like_a_tpu():
    script = """
from unittest import mock
import nbhelpers
nbhelpers.setup("jax", extras=["keras_hub"])
import jax, keras_hub, numpy as np
gemma = keras_hub.models.GemmaBackbone(20, 1, 1, 1, 8, 8, 8, attention_logit_soft_cap=0.01)
tokens = {"token_ids": np.arange(8)[None], "padding_mask": np.ones((1, 8), bool)}
on_cpu = gemma(tokens)
with mock.patch("jax.devices", lambda *_: [mock.Mock(platform="tpu")]):
    print(np.abs(jax.jit(lambda given: gemma(given))(tokens) - on_cpu).max())
"""
    done = run(sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr[-2000:]
    assert float(done.stdout.split()[-1]) < 1e-5
