"""The lessons under plain papermill, nbval and nbconvert, as the manual's page on runs has them."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import nbformat
import numpy as np
import psutil
import pytest
from conftest import CLEAN_ENVIRONMENT, ROOT, run, score_of
from test_notebooks import LESSONS, nbval, results_in

import nbhelpers
from nbhelpers.tools.lessons import LESSONS as NOTEBOOKS
from nbhelpers.tools.lessons import cells_of, read_notebook, tagged

later_lesson, slow = pytest.mark.later_lesson, pytest.mark.slow
BRIEFLY = {"epochs": 1, "steps_per_epoch": 6, "replicas": 1}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command_for(notebook, **parameters):
    pairs = [str(word) for name, value in parameters.items() for word in ("-p", name, value)]
    return [sys.executable, "-m", "papermill", str(notebook), "out.ipynb", *pairs]


def papermill(notebook, fails_with=None, **parameters):
    """Returns the lesson's folder."""
    done = run(*command_for(notebook, **parameters))
    assert done.returncode == bool(fails_with), done.stderr[-3000:]
    if fails_with:
        [error] = [o for c in read_notebook(Path("out.ipynb")).cells for o in errors_of(c)]
        assert re.search(fails_with, f"{error.ename}: {error.evalue}"), error.evalue
    return Path("outputs", notebook.stem)


def errors_of(cell):
    return [output for output in cell.get("outputs", []) if output.output_type == "error"]


def edited(number, right, wrong, folder="."):
    notebook = read_notebook(LESSONS[number])
    cell = next(cell for cell in cells_of(notebook, "code") if right in cell.source)
    cell.source = cell.source.replace(right, wrong)
    Path(folder).mkdir(exist_ok=True)
    nbformat.write(notebook, path := Path(folder, LESSONS[number].name))
    return path


def files_in(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {
        name: path.read_bytes()
        for path in files
        if not (name := path.relative_to(folder).as_posix()).startswith(("draft", "results"))
    }


@pytest.mark.slow
def test_a_copy_keeps_its_hands_off_the_lessons_results_and_a_failure_retires_them():
    folder = papermill(LESSONS[1])
    lessons = results_in(folder)
    assert results_in(papermill(Path(shutil.copy(LESSONS[1], "mine.ipynb")), seed=1))["seed"] == 1
    assert results_in(folder) == lessons

    papermill(LESSONS[1], "No parameter is called 'sead'. Did you mean 'seed'", sead=2)
    assert [path.name for path in folder.glob("[!.]*")] == ["results.previous.json"]
    assert json.loads((folder / "results.previous.json").read_text()) == lessons


@pytest.mark.parametrize(
    "lesson",
    [pytest.param(each, marks=[] if "03" in each.name else slow) for each in LESSONS],
    ids=lambda path: path.stem,
)
def test_a_misspelt_parameter_is_refused(lesson):
    papermill(lesson, "No parameter is called 'replica'. Did you mean 'replicas'", replica=2)


@pytest.mark.slow
def test_lesson_6_replaces_its_model_only_on_success_and_never_a_readers_file():
    (folder := Path("outputs", LESSONS[6].stem)).mkdir(parents=True)
    (folder / "results.json").write_text("mine")
    papermill(LESSONS[6], "would overwrite", **BRIEFLY)
    (folder / "results.json").rename(folder / "digits.keras")
    good = files_in(papermill(LESSONS[6], **BRIEFLY))
    assert good["digits.kept-1.keras"] == b"mine"

    papermill(LESSONS[6], "not finite", **BRIEFLY, learning_rate=1e38)
    assert files_in(folder) == good and not (folder / "results.json").exists()


@slow
@pytest.mark.parametrize(
    "number",
    [3, 4, 5, 6, 7, 8, 9, 11, 13, 14, 15],
)
def test_min_accuracy_fails_a_bad_run_with_its_score(number):
    (folder := Path("outputs", LESSONS[number].stem)).mkdir(parents=True)
    (folder / "model.keras").write_text("good")
    said = r"validation accuracy is 0\.\d{4}, which is below min_accuracy=0.9"
    papermill(LESSONS[number], said, **BRIEFLY, learning_rate=1.0, min_accuracy=0.9)
    assert (folder / "model.keras").read_text() == "good"
    assert not [*folder.glob("results.json"), *folder.glob("[!m]*.keras"), *folder.glob("export")]


@slow
@pytest.mark.parametrize("number", [3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15, 16, 17, 18, 21, 22])
def test_a_nan_stops_training(number):
    folder = papermill(
        LESSONS[number], "(?i)not finite|is nan|is inf|predicts NaN", learning_rate=1e38
    )
    assert not (folder / "results.json").exists()


@slow
@pytest.mark.parametrize("number", [4, 5])
def test_a_model_with_batch_normalisation_skips_the_claim_that_it_breaks(number):
    papermill(LESSONS[number], **BRIEFLY, model="fashion_cnn_small")
    assert "so we skip the test" in str(
        [cell.get("outputs") for cell in read_notebook(Path("out.ipynb")).cells]
    )


@slow
def test_lesson_5_has_one_history_and_records_the_steps_in_a_call_that_ran():
    first, second = (
        results_in(papermill(LESSONS[5], epochs=1, batch_size=128, steps_per_execution=count))
        for count in (1, 500)
    )
    assert first["history"]["loss"] == pytest.approx(second["history"]["loss"], rel=1e-4)
    assert second["steps_per_execution"] == second["steps_per_epoch"] == 85


@slow
def test_lesson_0_trains_on_the_file_that_the_reader_names():
    sample = nbhelpers.load_data("mnist")
    arrays = {
        name: getattr(sample, name)[:600] for name in ("x_train", "y_train", "x_test", "y_test")
    }
    np.savez("mine.npz", **arrays)
    assert run(*command_for(LESSONS[0]), env={"MNIST_FILE": "mine.npz"}).returncode == 0
    assert results_in(Path("outputs", LESSONS[0].stem))["train_examples"] == 600


SHARE = "loss(labels, outputs) + sum(net.losses) / strategy.num_replicas_in_sync\n        gradients"
PLAIN_MEAN = "tf.reduce_mean(getattr(loss, 'call', loss)(labels, outputs))"
MEAN = f"{PLAIN_MEAN} + sum(net.losses)\n        gradients"
# The lesson, its text, the mistake that replaces it, and what the learner is told.
MISTAKES = {
    "a mean for a sum": (2, 'demo.reduce("SUM"', 'demo.reduce("MEAN"', "should be 2760"),
    "unscaled pixels": (3, "tf.float32) / 255", "tf.float32)", "brightest pixel is 255"),
    "a step too few in fit": (
        3,
        "steps_per_epoch=steps,",
        "steps_per_epoch=steps - steps_in_a_call,",
        "should have taken 6",
    ),
    "plain weights on the padding": (3, "rows / real, 0.0", "1.0, 0.0", "plain Keras finds"),
    "plain metrics on the padding": (3, "weighted_metrics=", "metrics=", "plain Keras finds"),
    "test rows dropped by fit": (3, "math.ceil(real /", "math.floor(real /", "plain Keras finds"),
    "a plain mean": (4, SHARE, MEAN, "8.0 x the loss"),
    "a whole penalty on each replica": (
        4,
        SHARE,
        SHARE.replace(" / strategy.num_replicas_in_sync", ""),
        "a weight is off|A weight is off",
    ),
    "a step too few": (4, "in range(steps):", "in range(steps - 1):", "took 5 steps"),
    "plain weights in a loop": (4, "rows / real, 0.0", "1.0, 0.0", "plain Keras finds"),
    "test rows dropped by a loop": (
        4,
        "math.ceil(real /",
        "math.floor(real /",
        "plain Keras finds",
    ),
    "a plain mean in the graph": (5, SHARE, MEAN, "8.0 x the loss"),
    "a step too few in the graph": (
        5,
        "tf.range(count):\n            shares",
        "tf.range(count - 1):\n            shares",
        "exactly `count` steps",
    ),
    "the last call dropped": (
        5,
        "steps, steps_in_a_call):\n",
        "steps - 1, steps_in_a_call + 2):\n",
        "should have taken 6",
    ),
    "test rows dropped on the host": (
        5,
        "batch(256)",
        "batch(256, drop_remainder=True)",
        "plain Keras finds",
    ),
    "unscaled training pixels": (6, "tf.float32) / 255", "tf.float32)", "not to 255"),
    "a server that does not scale": (
        6,
        "Rescaling(1 / 255)",
        "Rescaling(1.0)",
        "Raw pixels: a logit",
    ),
}


@slow
@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_fails_the_run(name):
    number, right, wrong, said = MISTAKES[name]
    parameters = BRIEFLY | {"replicas": 2, "steps_per_execution": 2} if number > 2 else {}
    folder = papermill(edited(number, right, wrong), f"AssertionError: .*({said})", **parameters)
    assert not [*folder.glob("results.json"), *folder.glob("*.keras")]


@later_lesson
def test_nbval_fails_a_false_claim_and_the_run_leaves_no_results():
    done = nbval(edited(*MISTAKES["a mean for a sum"][:3]).resolve())
    assert (done.returncode, "should be 2760" in done.stdout) == (1, True)
    assert list(Path("outputs").rglob("results.json")) == []


def check_whole(folder):
    """Every model loads, and any results describe them. Returns whether there are results."""
    sample = nbhelpers.load_data("mnist")
    models = {"digits.keras": sample.x_test / np.float32(255), "server.keras": sample.x_test}
    for name, pixels in models.items():
        net = keras.saving.load_model(folder / name, compile=False)
        loss = score_of(net(pixels), sample.y_test)[0]
        if (folder / "results.json").exists():
            assert loss == pytest.approx(results_in(folder)["test_loss"], rel=1e-4)
    return (folder / "results.json").exists()


@slow
def test_killed_at_any_moment_lesson_6_leaves_a_whole_model():
    folder = papermill(LESSONS[6], **BRIEFLY)
    signs = [
        *(folder / "draft" / name for name in ("", "digits.keras", "server.keras", "server")),
        *(folder / "draft" / name for name in ("model.tflite", "from_LiteRT.npy")),
        *(folder / ".incoming" / name for name in ("", "server", "results.json")),
        folder / "results.json",
    ]
    has_results = []
    for seed, sign in enumerate(signs, 1):
        for left in ("draft", ".incoming"):
            shutil.rmtree(folder / left, ignore_errors=True)
        with psutil.Popen(
            command_for(LESSONS[6], **BRIEFLY, seed=seed), env=CLEAN_ENVIRONMENT
        ) as job:
            while not (folder / "draft").exists() and job.poll() is None:
                time.sleep(0.01)
            [kernel] = job.children()
            while not sign.exists() and job.poll() is None:
                time.sleep(0.0002)
            if job.poll() is None:
                os.killpg(kernel.pid, signal.SIGKILL)
        has_results.append(check_whole(folder))
    assert not has_results[0] and has_results[-1]


@slow
def test_with_no_room_for_its_model_lesson_6_keeps_the_old_one():
    good = files_in(folder := papermill(LESSONS[6], **BRIEFLY))
    done = subprocess.run(
        command_for(LESSONS[6], **BRIEFLY, seed=1),
        env=CLEAN_ENVIRONMENT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000)),
    )
    assert done.returncode == 1 and (folder / "draft" / "digits.keras").stat().st_size <= 250_000
    assert files_in(folder) == good and not check_whole(folder)


def as_the_manual_has(heading):
    """Run the first commands under a heading of the page on runs, beside the lessons."""
    manual = (ROOT / "docs" / "runs.md").read_text().partition(f"## {heading}\n")[2]
    if not Path("notebooks").exists():
        shutil.copytree(NOTEBOOKS, "notebooks")
    activate = f"source {Path(sys.executable).with_name('activate')}"
    for commands in re.findall(r"(?s)```sh\n(.*?)```", manual.partition("\n## ")[0]):
        done = run("bash", "-ec", f"{activate}\n{commands}")
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        yield done.stdout


@pytest.mark.slow
def test_a_class_gets_copies_without_solutions_and_is_marked():
    commands = as_the_manual_has("Teach a class")
    next(commands)
    copy = read_notebook(Path("handouts", LESSONS[2].name))
    [solution] = tagged(lesson := read_notebook(LESSONS[2]), "solution")
    assert [each.source for each in copy.cells] == [e.source for e in lesson.cells if e != solution]

    right = re.search(r"(?s)```python\n(.*)```", solution.source)[1]
    [exercise] = tagged(copy, "exercise")
    answers = {"right": right, "untouched": exercise.source, "wrong": right.replace("SUM", "MEAN")}
    for student, answer in answers.items():
        exercise.source = answer
        Path("students", student).mkdir(parents=True)
        nbformat.write(copy, Path("students", student, LESSONS[2].name))
    rows = re.findall(r"(?m)^(\w+)/02_strategy +ok .* sum_of_squares: (.*)", next(commands))
    assert rows == [("right", "passed"), ("untouched", "not yet"), ("wrong", "not yet")]
    verdicts = [
        results_in(Path("marks", student, LESSONS[2].stem))["exercise_verdicts"]["sum_of_squares"]
        for student in answers
    ]
    assert [verdict[:7] for verdict in verdicts] == ["Correct", "Not att", "Not yet"]
    assert nbval(Path("students", "right", LESSONS[2].name).resolve()).returncode == 0


@slow
@pytest.mark.parametrize("heading", ["Run with papermill", "A nightly job", "Check with nbval"])
def test_the_manuals_commands_work_as_typed(heading):
    assert list(as_the_manual_has(heading))
    assert results_in(sorted(Path("outputs").iterdir())[-1])["validation_accuracy"] > 0.9
