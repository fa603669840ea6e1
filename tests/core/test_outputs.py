"""What a run replaces in its folder, and when. The models here are just text."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import run
from hypothesis import given
from hypothesis import strategies as st

import nbhelpers
from nbhelpers.notebook import injected_names
from nbhelpers.outputs import Outputs

NAMES = ("digits.keras", "digits.weights.h5", "server/weights")


def write(folder, text, names=NAMES):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def finish(folder, text, names=NAMES, notebook=""):
    (outputs := Outputs(folder, notebook)).begin()
    write(outputs.draft, text, names)
    outputs.publish(text)
    outputs.tidy()


def contents(folder):
    files = (file for file in folder.rglob("[!.]*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_a_success_replaces_a_runs_files_and_leaves_nothing_else(tmp_path):
    for text in ("first", "second", "third"):
        finish(tmp_path, text)
    expected = dict.fromkeys([*NAMES, "results.json"], "third")
    assert contents(tmp_path) == expected | {"results.previous.json": "second"}


def test_a_failure_replaces_nothing_and_its_draft_is_kept(tmp_path):
    finish(tmp_path, "good")
    Outputs(tmp_path).begin()
    write(tmp_path / "draft", "bad", NAMES[:1])
    Outputs(tmp_path).tidy()
    Outputs(tmp_path).begin()
    expected = dict.fromkeys([*NAMES, "results.previous.json"], "good")
    assert contents(tmp_path) == expected | {"draft.kept-1/digits.keras": "bad"}


class Killed(BaseException):
    pass


def test_stopped_at_any_move_no_results_describe_another_model(tmp_path, monkeypatch):
    def stopping(real):
        def move(*arguments):
            if next(moves) == moment:
                raise Killed
            return real(*arguments)

        return move

    for moment in itertools.count():
        (folder := tmp_path / str(moment)).mkdir()
        finish(folder, "old")
        moves = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            try:
                finish(folder, "new")
                break
            except Killed:
                pass
        left = contents(folder)
        left.setdefault("server/weights", left.get("server.previous/weights"))
        assert {left.get(name) for name in NAMES} <= {"old", "new"}, moment
        if "results.json" in left:
            assert {left[name] for name in NAMES} == {left["results.json"]}
        finish(folder, "next")
        assert not [name for name in contents(folder) if "kept" in name and "draft" not in name]
    assert moment > len(NAMES)


def test_a_full_disk_replaces_nothing_and_the_last_cell_can_run_again(configure, monkeypatch):
    write((settings := configure()).draft, "old")
    nbhelpers.save_results(settings, mark="old")
    write((settings := configure()).draft, "new")

    def fill_the_disk(source, target, **_):
        Path(target).write_text("ne")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(nbhelpers.SetupError, match="Free some"):
        patch.setattr(shutil, "copyfile", fill_the_disk)
        nbhelpers.save_results(settings, mark="new")
    left = contents(settings.folder)
    assert {left[name] for name in NAMES} == {"old"} and "results.json" not in left
    nbhelpers.save_results(settings, mark="new")
    assert {contents(settings.folder)[name] for name in NAMES} == {"new"}


EDITS = st.sampled_from([*NAMES, "server/notes", "results.previous.json", "digits.previous.keras"])
RUNS = st.tuples(st.sets(st.sampled_from(NAMES)), st.sampled_from(["lesson", "copy"]))


@given(st.lists(EDITS | RUNS, max_size=8))
def test_no_order_of_runs_and_edits_loses_a_readers_text(tmp_path_factory, events):
    folder, readers = tmp_path_factory.mktemp("run"), set()
    for number, event in enumerate(events):
        if isinstance(event, str):
            readers.discard(contents(folder).get(event))  # They overwrote that themselves.
            readers.add(f"reader {number}")
            write(folder, f"reader {number}", [event])
        else:
            finish(folder, f"run {number}", *event)
            assert {contents(folder)[name] for name in event[0]} <= {f"run {number}"}
        assert readers <= set(contents(folder).values())


def test_a_model_that_this_run_did_not_write_cannot_pass_for_its_own(configure):
    write((settings := configure()).draft, "trained")
    nbhelpers.save_results(settings)
    nbhelpers.save_results(configure(model_file=settings.folder / "digits.keras"))
    names = set(contents(settings.folder)) - {"results.json", "results.previous.json"}
    assert names == {"digits.keras", "digits.previous.weights.h5", "server.previous/weights"}


def test_a_readers_own_results_file_is_not_replaced(configure, tmp_path):
    write(tmp_path, '{"mine": 1}', ["lesson/results.json"])
    with pytest.raises(nbhelpers.ParameterError, match="would overwrite"):
        configure()
    assert contents(tmp_path) == {"lesson/results.json": '{"mine": 1}'}


def test_a_child_process_does_not_replace_a_readers_script(tmp_path):
    write(tmp_path, "mine", ["job.py"])
    for script in ("1", "2"):
        nbhelpers.start_processes(script, tmp_path).wait()
    assert {file.name: file.read_text() for file in tmp_path.glob("*.py")} == {
        "job.py": "2",
        "job.kept-1.py": "mine",
    }


def test_a_copy_leaves_the_lessons_folder_alone_whichever_ran_first(configure, monkeypatch):
    def run_as(name):
        monkeypatch.setenv("JPY_SESSION_NAME", f"{name}.ipynb")
        write((settings := configure()).draft, name, NAMES[:1])
        nbhelpers.save_results(settings)
        return settings.folder

    order = ("mine", "lesson", "mine", "lesson")
    assert [(folder := run_as(name)).name for name in order] == ["lesson", "lesson", *order[2:]]
    assert contents(folder)["digits.kept-1.keras"] == "mine"


def run_with(configure, text, names=NAMES, **given):
    write((settings := configure(**given)).draft, text, names)
    nbhelpers.save_results(settings)
    return contents(settings.folder)


def test_a_trial_keeps_the_files_of_a_run_on_all_the_data(configure):
    run_with(configure, "trial")
    assert not [name for name in run_with(configure, "real", preset="full") if "kept" in name]
    for text in ("second trial", "third trial"):
        left = run_with(configure, text, NAMES[1:])
    assert {left[name] for name in NAMES[1:]} == {"third trial"}
    assert {name: text for name, text in left.items() if "kept" in name} == {
        "digits.kept-1.keras": "real",
        "digits.kept-1.weights.h5": "real",
        "server.kept-1/weights": "real",
    }


def test_a_copy_whose_name_is_unknown_keeps_the_lessons_model(configure):
    lesson = ["", "seed = 0", "# Parameters\nseed = 1", "train()"]
    run_with(configure, "first", In=lesson, seed=1)
    lesson[2] = "# Parameters\nseed = 2"
    assert "digits.kept-1.keras" not in run_with(configure, "second", In=lesson, seed=2)
    left = run_with(configure, "mine", In=["", "seed = 0", "train_mine()"])
    assert (left["digits.keras"], left["digits.kept-1.keras"]) == ("mine", "second")


def test_a_job_that_has_lost_its_accelerator_does_not_train_on_the_sample(configure):
    write((settings := configure(preset="full")).draft, "real")
    nbhelpers.save_results(settings, device="tpu")
    for preset in ("auto", "full"):  # The first attempt has set the results aside.
        with pytest.raises(nbhelpers.SetupError, match="had a TPU, and this one has only the CPU"):
            configure(device="auto", preset=preset)
    assert configure(device="cpu", preset="auto").preset == "quick"
    assert {contents(settings.folder)[name] for name in NAMES} == {"real"}


CELL = "output_dir: str = 'a'\nepochs = 3\nmine = 1\ntoken = ''"


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([CELL, "# Parameters\nepochs = 2\nmine = [1]"], ["epochs", "mine"]),
        ([CELL, "# Parameters\nPAPERMILL_INPUT_PATH = 'a'"], []),
        ([CELL, "import nbhelpers", "# Parameters\nwidth = 2"], []),
        (["# Parameters\nseed = 0", "# Parameters\nseed = 0\nwidth = 2"], []),
        (["1 +", "# Parameters\nwidth = 2"], []),
    ],
)
def test_only_papermills_cell_is_taken_for_its_parameters(cells, names):
    assert injected_names({"In": ["", *cells]}) == names


def test_the_text_none_from_a_yaml_file_is_refused(tmp_path):
    cells = ["", "seed = 0\ncheckpoint_dir = None", "# Parameters\ncheckpoint_dir = 'None'"]
    names = {"In": cells, "output_dir": tmp_path, "checkpoint_dir": "None"}
    with pytest.raises(nbhelpers.ParameterError, match="write null"):
        nbhelpers.start("11_checkpoints", names)


def test_results_name_what_papermill_set_but_no_text_of_the_readers(tmp_path):
    cells = ["", CELL, "# Parameters\nepochs = 2\nmine = 5\ntoken = 'secret'"]
    exec("\n".join(cells), names := {"In": cells})
    nbhelpers.save_results(nbhelpers.start("03_keras_fit", names | {"output_dir": tmp_path}))
    text = (tmp_path / "03_keras_fit" / "results.json").read_text()
    assert json.loads(text)["parameters"] == {"epochs": 2, "mine": 5} and "secret" not in text


def test_a_reader_who_goes_on_past_a_failed_check_replaces_nothing(tmp_path):
    script = """
from IPython import InteractiveShell
shell = InteractiveShell.instance()
def saved():
    return shell.run_cell("nbhelpers.save_results(settings);").success
shell.run_cell("import nbhelpers; settings = nbhelpers.start('01_connect', globals())")
shell.run_cell("assert 1 == 2", cell_id="proof")
assert not saved()
shell.run_cell("assert 1 == 1", cell_id="proof")
for is_ready in (False, True):
    last = shell.run_cell(f"assert {is_ready}; nbhelpers.save_results(settings);", cell_id="last")
    assert last.success == is_ready
shell.run_cell("a_slip_of_the_fingers")
assert saved()
"""
    done = run(sys.executable, "-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_that_was_set_aside_is_not_compared(configure):
    settings = configure()
    results = nbhelpers.save_results(settings, replicas=1, examples_per_second=9, test_accuracy=1)
    older = results | {"examples_per_second": 5}
    (settings.folder / "results.previous.json").write_text(json.dumps(older))
    [run] = nbhelpers.compare_results(results, [settings.folder])
    assert run["examples_per_second"] == 9


def test_a_new_output_dir_releases_the_old_one(configure, tmp_path):
    first, second = (configure(output_dir=tmp_path / name).folder for name in ("first", "second"))
    lock = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), 6)"  # Or fail at once.
    assert [run(sys.executable, "-c", lock, each).returncode for each in (first, second)] == [0, 1]
