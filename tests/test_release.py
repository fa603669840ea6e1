"""What each release stored opens whole. `lessons/test_stored_folders.py` has the lessons' folders.

Every fixture was written by its release's own code: 0.1.0 is commit 1c4402e, 0.2.0 is commit
8e4a4e0, which still called itself 0.1.0, and 0.3.0 is commit 823de8d. Never write one again with
later code.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import jupytext
import keras
import numpy as np
import pytest
from conftest import BACKEND, tiny_batches, tiny_data, tiny_model, train_steps
from packaging.version import Version

import nbhelpers
from nbhelpers.tools.cli import main
from tpu_check.report import Report

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = {path.name.removeprefix("release-"): path for path in sorted(FIXTURES.glob("release-*"))}
SECOND_RELEASE, THIRD_RELEASE = RELEASES["0.2.0"], RELEASES["0.3.0"]
since_the_second = pytest.mark.parametrize(
    "release", [SECOND_RELEASE, THIRD_RELEASE], ids=lambda path: path.name
)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("version", RELEASES)
def test_the_version_is_later_than_a_stored_release(version):
    assert Version(nbhelpers.__version__) > Version(version)


@pytest.mark.both_backends
@pytest.mark.parametrize("version", RELEASES)
def test_a_released_model_with_fused_adam_loads_whole_and_trains_on(version):
    """The file holds step 4 of the run whose step 8 is the first release's newest checkpoint."""
    expected = tiny_model()
    assert nbhelpers.Checkpoints(FIXTURES / "checkpoints-format-1", expected).restore() == 8
    fused_adam = nbhelpers.FusedAdam  # Naming it registers it with Keras.
    loaded = keras.saving.load_model(RELEASES[version] / "fused_adam.keras")
    assert type(loaded.optimizer) is fused_adam
    train_steps(loaded, 4, 8, replicas=0)
    assert loaded.optimizer.iterations.numpy() == 8
    assert nbhelpers.largest_difference(loaded.get_weights(), expected.get_weights()) < 1e-6


def copy_of(name, tmp_path, release=SECOND_RELEASE):
    return Path(shutil.copytree(release / name, tmp_path / name))


def assert_weights_equal(model, expected):
    # Not to the last bit: the release may have run on the other backend, or another processor.
    for weight, values in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(weight, values, atol=1e-4)


def with_callbacks(folder, best_file):
    """The model, callbacks and Checkpoints that wrote `fit-checkpoints` and `fit-stopped`."""
    model = tiny_model(optimizer=partial(keras.optimizers.Adam, 0.05))
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2),
        keras.callbacks.EarlyStopping(patience=7, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(best_file, save_best_only=True),
    ]
    return model, callbacks, nbhelpers.Checkpoints(folder, model, callbacks=callbacks, seed=0)


def fit_from(step, model, callbacks, epochs=30):
    held_out = (part[64:] for part in tiny_data(96))
    with nbhelpers.cpu_strategy(1).scope():
        model.fit(
            tiny_batches(step),
            initial_epoch=step // 4,
            epochs=epochs,
            steps_per_epoch=4,
            validation_data=tuple(held_out),
            callbacks=callbacks,
            shuffle=False,
            verbose=0,
        )


@pytest.mark.both_backends
@pytest.mark.parametrize("position", [-2, -1], ids=["in the cooldown", "with patience part spent"])
def test_a_released_fit_resumes_and_ends_as_an_unbroken_one(position, tmp_path):
    """Its best epoch is past and its rate is lowered, so each callback's memory shapes the rest."""
    folder, best_file = copy_of("fit-checkpoints", tmp_path), tmp_path / "best.keras"
    saved = sorted(folder.iterdir())
    for later in saved[len(saved) + position + 1 :]:
        shutil.rmtree(later)
    model, callbacks, checkpoints = with_callbacks(folder, best_file)
    step = checkpoints.restore()
    assert (f"step-{step:09d}", checkpoints.stopped_early) == (saved[position].name, False)

    fit_from(step, model, [*callbacks, checkpoints])
    unbroken = read_json(SECOND_RELEASE / "unbroken.json")["fit"]
    for name, values in unbroken["history"].items():
        assert checkpoints.history[name] == pytest.approx(values, rel=1e-4), name
    assert_weights_equal(model, unbroken["weights"])  # EarlyStopping's best, from before the break.
    assert not best_file.exists(), "ModelCheckpoint took a worse epoch for the best."


@pytest.mark.both_backends
def test_a_released_fit_that_stopped_early_stays_stopped(tmp_path):
    *_, checkpoints = with_callbacks(copy_of("fit-stopped", tmp_path), tmp_path / "best.keras")
    history = read_json(SECOND_RELEASE / "unbroken.json")["fit"]["history"]
    assert checkpoints.restore() == 4 * history["epoch"][-1]
    assert (checkpoints.stopped_early, checkpoints.history) == (True, history)


def with_further_optimizers(decay_steps=8):
    """The model that wrote `further-optimizers-*`. As in a GAN, parts have their own optimizers."""
    model = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(3))])
    model.compile("adam")
    model.second_optimizer = keras.optimizers.RMSprop(0.01, momentum=0.9)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, decay_steps)
    model.third_optimizer = keras.optimizers.Adam(schedule)
    return model


def update_each_part(model, steps):
    optimizers = model.optimizer, model.second_optimizer, model.third_optimizer
    parts = model.trainable_weights, model.layers[1].weights, model.layers[2].weights
    for _ in range(steps):
        for optimizer, weights in zip(optimizers, parts, strict=True):
            optimizer.apply([weight - 2 for weight in weights], weights)


@pytest.mark.both_backends
@since_the_second
@pytest.mark.parametrize("written_on", ["tensorflow", "jax"])
def test_released_further_optimizers_resume_and_end_as_unbroken(
    release, written_on, tmp_path, capsys
):
    model, name = with_further_optimizers(), f"further-optimizers-{written_on}"
    assert nbhelpers.Checkpoints(copy_of(name, tmp_path, release), model).restore() == 4
    assert capsys.readouterr().out == ""
    update_each_part(model, 4)
    assert_weights_equal(model, read_json(release / "unbroken.json")[name])


@pytest.mark.both_backends
def test_a_released_learning_rate_reveals_a_changed_schedule(tmp_path, capsys):
    model = with_further_optimizers(decay_steps=12)
    nbhelpers.Checkpoints(copy_of(f"further-optimizers-{BACKEND}", tmp_path), model).restore()
    assert "from 0.05 to 0.075" in capsys.readouterr().out


def with_frozen_weights(folder, best_file):
    """The model, callbacks and Checkpoints that wrote `left-out`."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(3)])
    frozen = model.layers[0]
    # Whole eighths, whose bytes are the same on every backend and processor.
    frozen.set_weights([(np.arange(32).reshape(4, 8) % 7 - 3) / 8, np.arange(8) / 8])
    frozen.enable_lora(2)
    frozen.bias.trainable = False
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.05), loss)
    callbacks = [
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(best_file, save_best_only=True),
    ]
    checkpoints = nbhelpers.Checkpoints(folder, model, callbacks=callbacks, save_frozen=False)
    return model, callbacks, checkpoints


@pytest.mark.both_backends
def test_a_released_checkpoint_without_its_frozen_weights_ends_as_an_unbroken_run(tmp_path):
    """Its best epoch is past, so the final weights are EarlyStopping's, which leave out two too."""
    folder, best_file = copy_of("left-out", tmp_path, THIRD_RELEASE), tmp_path / "best.keras"
    [manifest] = map(read_json, folder.glob("*/manifest.json"))
    assert len(manifest["left_out"]) == 2
    with nbhelpers.cpu_strategy(1).scope():
        model, callbacks, checkpoints = with_frozen_weights(folder, best_file)
    assert checkpoints.restore() == manifest["step"]

    fit_from(manifest["step"], model, [*callbacks, checkpoints])
    unbroken = read_json(THIRD_RELEASE / "unbroken.json")["left-out"]
    for name, values in unbroken["history"].items():
        assert checkpoints.history[name] == pytest.approx(values, rel=1e-4), name
    assert_weights_equal(model, unbroken["weights"])
    assert not best_file.exists(), "ModelCheckpoint took a worse epoch for the best."


@pytest.mark.both_backends
def test_a_released_checkpoint_refuses_other_frozen_weights(tmp_path):
    folder = copy_of("left-out", tmp_path, THIRD_RELEASE)
    model, _, checkpoints = with_frozen_weights(folder, tmp_path / "best.keras")
    model.layers[0].bias.assign(np.ones(8))
    with pytest.raises(nbhelpers.CheckpointError, match="other frozen weights"):
        checkpoints.restore()


@pytest.fixture
def sweep(tmp_path):
    """Three finished runs, and one that failed because its notebook refuses a rate of 1 or more."""
    return copy_of("sweep", tmp_path)


def sweep_again(folder, *rates, notebook=SECOND_RELEASE / "swept.ipynb"):
    return main(["sweep", str(notebook), "-p", "learning_rate", *rates, "--out", str(folder)])


def files_of_runs(folder):
    return {path: path.read_bytes() for path in folder.glob("*/*/*") if path.is_file()}


def test_a_released_sweep_is_compared_and_ranked(sweep, capsys):
    assert main(["compare", str(sweep), "--json"]) == 0
    printed = capsys.readouterr()
    runs, rates = json.loads(printed.out), (0.1, 0.01, 0.5)  # By neither name nor test accuracy.
    assert [each["name"] for each in runs] == [f"learning_rate={rate}" for rate in rates]
    assert [each["parameters"] for each in runs] == [{"learning_rate": rate} for rate in rates]
    for each in runs:
        assert each.items() >= read_json(sweep / each["folder"] / "results.json").items()
    assert "Left out learning_rate=2" in printed.err

    assert main(["compare", str(sweep)]) == 0
    assert "Ranked by validation accuracy" in capsys.readouterr().out
    assert (sweep / "compare.png").exists()


def test_repeating_a_released_sweep_runs_only_what_failed_or_is_missing(sweep):
    before = files_of_runs(sweep)
    assert sweep_again(sweep, "0.01", "0.1", "0.5") == 0
    assert files_of_runs(sweep) == before

    assert sweep_again(sweep, "0.01", "0.1", "0.5", "2", "3") == 1
    written = {path for path, data in files_of_runs(sweep).items() if data != before.get(path)}
    ran = [read_json(folder / "run.json") for folder in sorted({path.parent for path in written})]
    assert [each["parameters"] for each in ran] == [{"learning_rate": 2}, {"learning_rate": 3}]
    assert len(list(sweep.glob("*/*/run.json"))) == 5, "The failed run must reuse its folder."


def test_an_edited_notebook_runs_anew_beside_a_released_sweep(sweep, tmp_path):
    notebook, before = jupytext.read(SECOND_RELEASE / "swept.ipynb"), files_of_runs(sweep)
    notebook.cells[-1].source = "pass"
    jupytext.write(notebook, tmp_path / "swept.ipynb")
    assert sweep_again(sweep, "0.1", notebook=tmp_path / "swept.ipynb") == 0
    assert files_of_runs(sweep).items() >= before.items()
    assert len(list(sweep.glob("*/*/run.json"))) == 5


def test_the_released_lessons_results_are_compared_whole(tmp_path, capsys):
    folder = copy_of("lessons", tmp_path, THIRD_RELEASE)
    assert main(["compare", str(folder), "--json"]) == 0
    runs = {folder / each["folder"]: each for each in json.loads(capsys.readouterr().out)}
    assert runs.keys() == {record.parent for record in folder.rglob("run.json")} != set()
    for path, each in runs.items():
        assert each.items() >= read_json(path / "results.json").items()
        assert each["parameters"] == read_json(path / "run.json")["parameters"]


def cut_down_to(stored, today):
    """Today's JSON without the keys that were added since, at any depth."""
    if isinstance(stored, dict):
        return {key: cut_down_to(value, today[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [cut_down_to(*pair) for pair in zip(stored, today, strict=True)]
    return today


@pytest.mark.parametrize(
    ("version", "verdict"),
    [
        *(("0.2.0", verdict) for verdict in ("passes", "fails", "not checked")),
        *(("0.3.0", verdict) for verdict in ("likely passes", "fails")),
    ],
)
def test_a_released_report_loads_whole_to_the_same_verdict(version, verdict):
    path = RELEASES[version] / f"report-{verdict.replace(' ', '-')}.json"
    stored, report = read_json(path), Report.from_dict(read_json(path))
    # `ok` follows from the verdict, whatever was stored beside it.
    if verdict == "not checked":
        stored["ok"] = False
    assert (report.verdict, report.ok) == (verdict, stored["ok"])
    assert cut_down_to(stored, json.loads(json.dumps(report.to_dict()))) == stored
    printed = " ".join(repr(report).split())
    for text in (stored["tpu"], *(finding["fix"] for finding in stored["findings"])):
        assert text in printed
