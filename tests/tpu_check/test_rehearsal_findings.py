"""Each usual mistake is found on its line, and real scripts rehearse as they are."""

import json
import re
import sys
from pathlib import Path

import pytest
from conftest import BACKEND, cli, run
from mistakes import CASES, CLOCK, ONLY_IN_A_REHEARSAL, script_of
from test_notebooks import LESSONS
from test_recipes import RECIPES, recipe_of

from nbhelpers.datasets import SAMPLES

SCRIPTS = Path(__file__).with_name("scripts")
KINDS = {
    *("short_batch", "recompiles", "placement", "uncompiled", "precision", "out_of_range"),
    *("not_finite", "input_bound", "memory", "attention", "unsupported_op", "crash"),
    *("randomness", "clipping"),
}
later, slow, both_backends = pytest.mark.later_lesson, pytest.mark.slow, pytest.mark.both_backends


def rehearsed(script, folder, *options, env=None):
    done = cli("rehearse", script, "--json", "report.json", *options, cwd=folder, env=env)
    assert "This was no TPU" in done.stdout, done.stderr
    report = json.loads((folder / "report.json").read_text())
    has_error = any(each["severity"] == "error" for each in report["findings"])
    assert done.returncode == (1 if has_error else 3 if report["unchecked"] else 0)
    return report | {"printed": done.stdout, "log": done.stderr}


def rehearsed_text(text, folder, *options, env=None):
    (folder / "train.py").write_text(text)
    return rehearsed("train.py", folder, *options, env=env)


def test_every_kind_has_a_case():
    """But for `network`, whose cases are with the tests of confinement."""
    assert {name.split()[0] for cases in CASES.values() for name in cases} == KINDS


@later
@both_backends
def test_one_report_has_every_mistake_on_its_line_and_preflight_agrees(tmp_path):
    text, lines = script_of(BACKEND, CASES[BACKEND], mended=False)
    report = rehearsed_text(text, tmp_path)
    found = [(each["kind"], each["severity"], each["line"]) for each in report["findings"]]
    cases = CASES[BACKEND].items()
    assert found == [(name.split()[0], severity, lines[name]) for name, (severity, *_) in cases]
    for finding, (_, said, _) in zip(report["findings"], CASES[BACKEND].values(), strict=True):
        assert said in finding["message"] + finding["fix"] and finding["fix"]
        assert finding["source"].endswith("# <-") and "rehearsal-" not in finding["message"]
    assert (report["finished"], report["backend"]) == (False, BACKEND)

    shared = [name for name in CASES[BACKEND] if not ONLY_IN_A_REHEARSAL.search(name)]
    (tmp_path / "both.py").write_text(script_of(BACKEND, shared, mended=False, preflight=True)[0])
    done = run(sys.executable, "both.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    printed = [line.removeprefix("FOUND") for line in done.stdout.splitlines() if "FOUND" in line]
    by_name = dict(zip(CASES[BACKEND], report["findings"], strict=True))
    assert [gist(json.loads(line)) for line in printed] == [gist(by_name[name]) for name in shared]


def gist(finding):
    """Keras numbers the layers that have no name, and the two scripts make different ones."""
    said = [finding[key] for key in ("kind", "severity", "layer", "message", "fix")]
    return re.sub(r"_\d+", "", repr(said))


@later
@both_backends
def test_the_same_scripts_mended_have_no_finding(tmp_path):
    report = rehearsed_text(script_of(BACKEND, CASES[BACKEND], mended=True)[0], tmp_path)
    assert (report["findings"], report["finished"]) == ([], True), report["log"]
    hours = sum(fit["steps"] * fit["step_seconds"] for fit in report["fits"]) / 3600
    assert report["estimated_hours"] == pytest.approx(hours)
    assert report["fits"][0]["steps"] == 10 * (1 + 1000)


LARGE = """
import keras, numpy as np, resource
from keras import layers

model = keras.Sequential([keras.Input((2**15,)), *(layers.Dense(2**15) for _ in range(8))])
model.load_weights("not_downloaded_yet.weights.h5")
model.compile("adam", "mse", metrics=["mae"])
x = np.ones((16, 2**15), "float32")
history = model.fit(x, x, 8, epochs=10)
loss, error = model.evaluate(x, x)
assert model.predict(x).shape == x.shape and len(history.history["loss"]) == 10
model.save("large.keras")
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 4 * 2**20
"""


@later
@both_backends
def test_with_no_steps_a_model_of_34_gigabytes_is_judged(tmp_path):
    options = "--steps", 0, "--tpu", "v5e-1"
    report = rehearsed_text(LARGE, tmp_path, *options, env={"KERAS_BACKEND": BACKEND})
    assert report["finished"], report["log"]
    [memory] = [each for each in report["findings"] if each["kind"] == "memory"]
    assert (memory["severity"], memory["line"]) == ("error", 9)
    assert report["fits"][0]["hbm_bytes"] > 3 * 8 * 4 * 2**30  # The weights and Adam's averages.


AGREES = """
import jax, keras, ml_dtypes, numpy as np, pandas as pd

assert jax.default_backend() == "tpu" and len(jax.devices("tpu")) == jax.device_count() == 4
keras.distribution.set_distribution(keras.distribution.DataParallel())
x = np.random.default_rng(0).normal(size=(1000, 64)).astype("float32")
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(2)])
rounded = [a.astype(ml_dtypes.bfloat16).astype("float32") for a in (x, model.get_weights()[0])]
by_hand = rounded[0] @ rounded[1]
np.testing.assert_allclose(model.predict(x[:100]), by_hand[:100], atol=1e-5)
many = model.predict(pd.DataFrame(x))
assert many.shape == (1000, 2) and np.allclose(many[:96], by_hand[:96], atol=1e-5)

model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), steps_per_execution=50)
y = pd.Series(np.arange(1000) % 2)
for epoch in range(300):
    model.fit(x, y, 40, class_weight={0: 1.0, 1: 2.0}, verbose=0)
assert (epoch, model.steps_per_execution) == (299, 50)
assert int(model.optimizer.iterations) <= 4 * 300

def endless():
    while True:
        yield x[:8], y[:8].to_numpy()
model.fit(endless(), steps_per_epoch=10, epochs=20, verbose=0)

import grain
rows = grain.MapDataset.range(1000).map(lambda row: (x[row], row % 2))
model.fit(rows.batch(20), epochs=3, shuffle=False, verbose=0)
"""


@later
@pytest.mark.jax
def test_the_script_sees_the_slice_and_its_rounding_and_whole_results(tmp_path):
    report = rehearsed_text(
        CLOCK + AGREES, tmp_path, "--tpu", "v5e-4", env={"KERAS_BACKEND": "jax"}
    )
    assert (report["findings"], report["finished"]) == ([], True), report["log"]
    assert [fit["steps"] for fit in report["fits"]] == [300 * 25, 200, 150]


@slow
@pytest.mark.parametrize("name", sorted(file.stem for file in SCRIPTS.glob("*.py")))
def test_a_script_in_the_manner_of_a_public_example(name, tmp_path, tfds_folder):
    errors = ["placement"] * (name == "vae")  # It is on TensorFlow, and never connects to a TPU.
    variables = {"SAMPLES": SAMPLES, "TFDS_DATA_DIR": tfds_folder}
    report = rehearsed(SCRIPTS / f"{name}.py", tmp_path, env=variables)
    assert report["finished"] and "Finished" in report["printed"], report["log"]
    assert [each["kind"] for each in report["findings"] if each["severity"] == "error"] == errors
    assert report["estimated_hours"] > 0
    assert [file.name for file in tmp_path.iterdir()] == ["report.json"]


@slow
@pytest.mark.parametrize(("number", "backend"), [(0, "jax"), *RECIPES])
def test_a_recipe_of_the_course_has_no_error(number, backend, tmp_path, tfds_folder):
    variables = {"MNIST_FILE": SAMPLES / "mnist.npz", "TFDS_DATA_DIR": tfds_folder}
    report = rehearsed_text(recipe_of(number, backend), tmp_path, env=variables)
    trains = number not in (1, 2)
    assert (report["ok"], report["finished"]) == (trains, True), report["printed"]
    assert bool(report["hours_range"]) == trains and (report["findings"] == [] or trains)


@slow
@pytest.mark.parametrize(("number", "tpu"), [(13, "v5e-1"), (13, "v5e-8")])
def test_a_lesson_rehearses_as_a_notebook(number, tpu, tmp_path):
    report = rehearsed(LESSONS[number], tmp_path, "--tpu", tpu, "--", "-p", "epochs", 50)
    assert report["ok"] and report["finished"], report["printed"]
    assert report["fits"][0]["steps"] == 50 * 42 and report["fits"][0]["cell"]
