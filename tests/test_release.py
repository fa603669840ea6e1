"""What each release promised: its names and commands, the files it stored, and its own lessons.

Every fixture was written by its release's own code: 0.1.0 is commit 1c4402e, and 0.2.0 is commit
8e4a4e0, which still called itself 0.1.0. Never write one again with later code.
"""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import json
import re
import shutil
import sys
import typing
import zipfile
from functools import partial
from pathlib import Path

import jupytext
import keras
import numpy as np
import pytest
from conftest import BACKEND, cli, run, tiny_data, tiny_model
from packaging.version import Version

import nbhelpers
from nbhelpers.tools.cli import build_parser, main
from nbhelpers.tools.lessons import declared_parameters, find_notebook

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = {path.name.removeprefix("release-"): path for path in sorted(FIXTURES.glob("release-*"))}
RELEASE, SECOND_RELEASE = RELEASES["0.1.0"], RELEASES["0.2.0"]
OUR_PACKAGES = ("nbhelpers", "tpu_check")
RETURNED_BY = {
    "Settings": "configure",
    "Plan": "plan_training",
    "Data": "load_data",
    "ImageSet": "load_images",
    "Run": "train",
    "Score": "score",
    "Processes": "start_processes",
    "Report": "preflight",
}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def exercises_checked_in(release):
    with zipfile.ZipFile(release / "lessons.zip") as lessons:
        code = "".join(lessons.read(name).decode() for name in lessons.namelist())
    return re.findall(r"exercises\.check\((\w+)\)", code)


INTERFACES = {version: read_json(path / "interface.json") for version, path in RELEASES.items()}
# The first interface lists neither exercises nor commands. The second has all of its commands.
INTERFACES["0.1.0"] |= {"exercises": exercises_checked_in(RELEASE), "commands": {}}


def each_released(part):
    cases = [(version, name) for version, pinned in INTERFACES.items() for name in pinned[part]]
    return pytest.mark.parametrize(("version", "name"), cases)


def returned_class(name):
    """Found by its annotation, because the module that defines it is private and may change."""
    return typing.get_type_hints(getattr(nbhelpers, RETURNED_BY[name]))["return"]


def public_objects():
    """Each public name, the classes that the functions return, and the members of both."""
    found = {name: getattr(nbhelpers, name) for name in nbhelpers.__all__}
    found |= {name: returned_class(name) for name in RETURNED_BY}
    _, found["Split"] = typing.get_args(typing.get_type_hints(found["ImageSet"])["splits"])
    for name, owner in list(found.items()):
        if inspect.ismodule(owner):
            members = owner.__all__
        elif inspect.isclass(owner):
            ours = [base for base in owner.__mro__ if base.__module__.startswith(OUR_PACKAGES)]
            members = [member for base in ours for member in vars(base) if member[0] != "_"]
        else:
            continue
        found |= {f"{name}.{member}": getattr(owner, member) for member in members}
        if dataclasses.is_dataclass(owner):
            found |= {f"{name}.{field.name}": None for field in dataclasses.fields(owner)}
    return found


def describe(value):
    """An exception's base classes, a callable's parameters, or nothing."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
    if not callable(value) or value.__name__ in (*RETURNED_BY, "Split", "FusedAdam"):
        return []  # Readers do not construct the first, and the last has Keras's arguments.
    parameters = inspect.signature(value).parameters.values()
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in parameters
    ]


def describe_commands(parser, command="nbhelpers"):
    """Each command's arguments, under what a user types: an option's flag, or else a position."""
    commands = {command: {}}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                commands |= describe_commands(subparser, f"{command} {name}")
            continue
        for key in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            commands[command][key] = {
                "nargs": action.nargs,
                "repeats": isinstance(action, argparse._AppendAction),
                # Whether argparse marks a "*" as required depends on the version of Python.
                "required": action.required and action.nargs != "*",
                "default": None if action.default == argparse.SUPPRESS else action.default,
                "choices": action.choices and list(action.choices),
            }
    return commands


@pytest.mark.parametrize("version", RELEASES)
def test_the_version_is_later_than_a_pinned_release(version):
    assert Version(nbhelpers.__version__) > Version(version)


@each_released("names")
def test_a_released_name_takes_the_same_calls(version, name):
    released, today = INTERFACES[version]["names"][name], describe(public_objects()[name])
    if name.endswith("Error"):
        assert today == released
        return
    for position, parameter in enumerate(released):
        [same] = [each for each in today if each[0] == parameter[0]]
        assert same[: len(parameter)] == parameter
        if parameter[1] == "POSITIONAL_OR_KEYWORD":
            assert today.index(same) == position
    old_names = [parameter[0] for parameter in released]
    for added, kind, *default in today:
        assert added in old_names or default or kind.startswith("VAR_"), f"{added} is required."


def test_type_checkers_see_every_public_name():
    stub = Path(nbhelpers.__file__).with_suffix(".pyi")
    aliases = [node for node in ast.walk(ast.parse(stub.read_text())) if type(node) is ast.alias]
    assert {alias.asname for alias in aliases} == set(nbhelpers.__all__)  # `as` exports a name.
    assert all(getattr(nbhelpers, name) for name in nbhelpers.__all__)


@each_released("commands")
def test_a_released_command_takes_the_same_arguments(version, name):
    released, today = INTERFACES[version]["commands"][name], describe_commands(build_parser())[name]
    for key, then in released.items():
        now = today[key]
        assert (now["nargs"], now["default"]) == (then["nargs"], then["default"]), key
        assert now["repeats"] or not then["repeats"], f"{key} can no longer be repeated."
        if now["choices"]:
            assert then["choices"] and {*then["choices"]} <= {*now["choices"]}, key
    for key, now in today.items():
        assert not now["required"] or released.get(key, {}).get("required"), f"{key} is required."


@each_released("lessons")
def test_a_released_lesson_keeps_its_name_and_parameters(version, name):
    released = INTERFACES[version]["lessons"][name].split()
    assert {*released} <= {*declared_parameters(find_notebook(name))}


@each_released("exercises")
def test_a_released_exercise_is_still_checked(version, name):
    # Not an Exception, so that it ends the check at its first call instead of becoming a verdict.
    class Called(BaseException):
        pass

    def answer(*_):
        raise Called

    answer.__name__ = name
    with contextlib.suppress(Called):  # An unknown name raises ParameterError.
        nbhelpers.exercises.check(answer)


@pytest.mark.both_backends
@pytest.mark.parametrize("version", RELEASES)
def test_a_released_model_with_fused_adam_loads_whole_and_trains_on(version):
    """The file holds step 4 of the run whose step 8 is the first release's newest checkpoint."""
    expected = tiny_model()
    assert nbhelpers.Checkpoints(FIXTURES / "checkpoints-format-1", expected).restore() == 8
    fused_adam = nbhelpers.FusedAdam  # Naming it registers it with Keras.
    loaded = keras.saving.load_model(RELEASES[version] / "fused_adam.keras")
    assert type(loaded.optimizer) is fused_adam
    nbhelpers.train(loaded, nbhelpers.training_batches(*tiny_data(), 16), 8, start_step=4)
    assert loaded.optimizer.iterations.numpy() == 8
    assert nbhelpers.largest_difference(loaded.get_weights(), expected.get_weights()) < 1e-6


@pytest.mark.later_lesson
def test_naming_train_is_enough_to_load_fused_adam():
    code = "import keras, sys; from nbhelpers import train; "
    code += "[keras.saving.load_model(path) for path in sys.argv[1:]]"
    files = [release / "fused_adam.keras" for release in RELEASES.values()]
    done = run(sys.executable, "-c", code, *files)
    assert done.returncode == 0, done.stderr


def copy_of(name, tmp_path):
    return Path(shutil.copytree(SECOND_RELEASE / name, tmp_path / name))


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
            nbhelpers.training_batches(*tiny_data(), 16, 0, step),
            initial_epoch=step // 4,
            epochs=epochs,
            steps_per_epoch=4,
            validation_data=nbhelpers.evaluation_batches(*held_out, 16),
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
@pytest.mark.parametrize("written_on", ["tensorflow", "jax"])
def test_released_further_optimizers_resume_and_end_as_unbroken(written_on, tmp_path, capsys):
    model, name = with_further_optimizers(), f"further-optimizers-{written_on}"
    assert nbhelpers.Checkpoints(copy_of(name, tmp_path), model).restore() == 4
    assert capsys.readouterr().out == ""
    update_each_part(model, 4)
    assert_weights_equal(model, read_json(SECOND_RELEASE / "unbroken.json")[name])


@pytest.mark.both_backends
def test_a_released_learning_rate_reveals_a_changed_schedule(tmp_path, capsys):
    model = with_further_optimizers(decay_steps=12)
    nbhelpers.Checkpoints(copy_of(f"further-optimizers-{BACKEND}", tmp_path), model).restore()
    assert "from 0.05 to 0.075" in capsys.readouterr().out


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


def cut_down_to(stored, today):
    """Today's JSON without the keys that were added since, at any depth."""
    if isinstance(stored, dict):
        return {key: cut_down_to(value, today[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [cut_down_to(*pair) for pair in zip(stored, today, strict=True)]
    return today


@pytest.mark.parametrize("verdict", ["passes", "fails", "not checked"])
def test_a_released_report_loads_whole_to_the_same_verdict(verdict):
    path = SECOND_RELEASE / f"report-{verdict.replace(' ', '-')}.json"
    stored, report = read_json(path), returned_class("Report").from_dict(read_json(path))
    assert (report.verdict, report.ok) == (verdict, stored["ok"])
    assert cut_down_to(stored, report.to_dict()) == stored
    for text in (stored["tpu"], *(finding["fix"] for finding in stored["findings"])):
        assert text in repr(report)


@pytest.mark.slow
@each_released("lessons")
def test_a_released_lesson_runs_unchanged(version, name, tmp_path):
    from test_notebooks import check_released_claims

    with zipfile.ZipFile(RELEASES[version] / "lessons.zip") as lessons:
        notebook = jupytext.reads(lessons.read(f"{name}.py").decode(), "py:percent")
    jupytext.write(notebook, tmp_path / f"{name}.ipynb")
    done = cli("run", tmp_path / f"{name}.ipynb", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = read_json(tmp_path / name / "results.json")
    check_released_claims(int(name[:2]), results, tmp_path / name)
