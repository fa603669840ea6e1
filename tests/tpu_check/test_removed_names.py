"""Code from older tutorials gets its replacement, from the table that Troubleshooting shows."""

import pytest
from conftest import BACKEND, ROOT
from test_rehearsal_findings import rehearsed_text

from tpu_check.rules.removed import REMOVED, replacement_for

OPENING = """import os
import jax, keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
"""
# The start of each name in the table, and lines that use it as published guides do.
OLD_CODE = {
    "`has no attribute 'contrib'`": [
        "tf.contrib.tpu.keras_to_tpu_model(model)",
        "tf.contrib.distribute.TPUStrategy()",
        "from tensorflow.contrib import tpu",
        "tf.estimator.tpu.RunConfig()",
    ],
    "`sync_to_cpu": ["model.sync_to_cpu()"],
    "`KeyError": ["'grpc://' + os.environ['COLAB_TPU_ADDR']", "os.environ['TPU_NAME']"],
    "`jax.tools": ["import jax.tools.colab_tpu; jax.tools.colab_tpu.setup_tpu()"],
    "`tensorflow.python.keras": ["from tensorflow.python.keras.layers import LSTM"],
    "`tf.train": ["tf.train.RMSPropOptimizer(0.01)", "tf.train.AdamOptimizer()"],
    "`tf.Session": ["tf.Session()", "tf.placeholder(tf.float32)"],
    "`experimental_run_v2": [
        "tf.distribute.get_strategy().experimental_run_v2(abs)",
        "model.compile('adam', 'mse', experimental_steps_per_execution=50)",
    ],
    "`fit_generator": ["model.fit_generator(None)"],
    "`Adam(lr": ["keras.optimizers.Adam(lr=0.1)"],
    "`metric.reset_states": ["keras.metrics.Mean().reset_states()"],
    "`save_weights": ["model.save_weights('model.h5')"],
    "A Keras variable": ["jax.jit(lambda weights: weights)(model.trainable_variables)"],
}


@pytest.mark.both_backends
@pytest.mark.parametrize("removed", REMOVED, ids=lambda each: each.name)
def test_each_name_is_recognised_from_the_exception_that_it_really_raises(removed, monkeypatch):
    for name in ("COLAB_TPU_ADDR", "TPU_NAME"):
        monkeypatch.delenv(name, raising=False)
    [lines] = [lines for start, lines in OLD_CODE.items() if removed.name.startswith(start)]
    if removed.name.startswith("A Keras variable") and BACKEND != "jax":
        pytest.skip("Only Keras on JAX has variables that JAX could be given.")
    for line in lines:
        with pytest.raises(Exception) as raised:
            exec(OPENING + line, {})
        advice = replacement_for(f"{raised.typename}: {' '.join(str(raised.value).split())} {line}")
        assert advice and removed.replacement in advice, raised.value


def test_an_ordinary_mistake_is_not_taken_for_old_code():
    assert replacement_for("NameError: name 'optimizer' is not defined model.fit(x, y)") is None


def test_troubleshooting_shows_the_same_table():
    entries = "".join(f"\n### {each.name}\n\n{each.replacement}\n" for each in REMOVED)
    section = (
        (ROOT / "docs" / "troubleshooting.md").read_text().partition("\n## Code from older")[2]
    )
    assert section[section.index("\n###") :] == entries


def test_a_rehearsal_gives_the_replacement_as_its_fix(tmp_path):
    text = "import os\naddress = 'grpc://' + os.environ['COLAB_TPU_ADDR']"
    [finding] = rehearsed_text(text, tmp_path)["findings"]
    assert (finding["line"], 'TPUClusterResolver("local")' in finding["fix"]) == (2, True)
