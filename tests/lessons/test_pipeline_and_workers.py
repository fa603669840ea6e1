"""Lesson 7's pipelines, and the script that lesson 12 leaves."""

import json
import re
import sys
import types
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import BACKEND, run
from test_tpu_path import described_strategy

import nbhelpers
from nbhelpers.environment import OFFLINE
from nbhelpers.tools.lessons import tagged
from scripts.cells import FENCED, execute, programs_of, run_cells, twin_of

pytestmark = pytest.mark.later_lesson
WITHOUT_THE_COURSE = "import sys; sys.modules['nbhelpers'] = None\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    keras.distribution.set_distribution(None)


def continue_lesson_7(names, *tags):
    for tag in tags:
        [cell] = tagged(twin_of(7), tag)
        execute(cell.source, names)
    return names


@pytest.fixture
def lesson_7():
    """Its variables, with 100 training images in its files."""
    names = run_cells(7, "parameters", "data", nbhelpers=nbhelpers, use_all_data=False)
    for array in ("x_train", "y_train", "x_validation", "y_validation", "x_test", "y_test"):
        names[array] = names[array][:100]
    names |= {"strategy": nbhelpers.cpu_strategy(2), "replica_count": 2, "hardware": "cpu"}
    names |= {"folder": Path(), "epochs": 1, "steps_per_epoch": 2, "batch_size": 16}
    return continue_lesson_7(names, "files", "measure", "batching", "pipeline", "model")


def test_the_check_of_a_pipeline_counts_lost_and_mislabelled_examples(lesson_7):
    count, batches = lesson_7["count_wrong_examples"], lesson_7["cached_batches"]
    files = lesson_7["png_files"]
    assert count(batches(files, 16)) == 0
    assert count(batches(files[:-1], 16)) == 2 * 12  # The last of eight shards holds 12 of 100.
    assert count(batches(files, 16).map(lambda images, labels: (images, labels + 1))) == 200
    with pytest.raises(AssertionError, match="24 examples were lost"):
        lesson_7["measure"]("short of a shard", batches(files[:-1], 16))


@pytest.mark.parametrize(
    ("need", "said"), [(5, "is met by: quick\n"), (50, "No pipeline meets the need")]
)
def test_the_verdict_follows_the_figures(need, said, capsys):
    helper = mock.Mock()
    run_cells(7, "verdict", nbhelpers=helper, need=need, speeds={"slow": 1, "quick": 10})
    assert said in capsys.readouterr().out
    assert helper.plots.bars.call_args.kwargs["marks"] == {"the need": need}


@pytest.mark.both_backends
def test_lesson_7_trains_alike_twice_and_saves_only_a_good_enough_model(lesson_7):
    first = continue_lesson_7(lesson_7, "training", "saving")["test"]
    saved = Path("model.keras").read_bytes()
    net = keras.saving.load_model("model.keras")
    guesses = np.argmax(net(lesson_7["x_test"] / np.float32(255)), axis=1)
    assert first["accuracy"] == pytest.approx(np.mean(guesses == lesson_7["y_test"]))

    lesson_7["min_accuracy"] = 0.99
    with pytest.raises(AssertionError, match=r"below min_accuracy=0\.99"):
        continue_lesson_7(lesson_7, "training", "saving")
    assert (lesson_7["test"], Path("model.keras").read_bytes()) == (None, saved)
    assert lesson_7["score"](lesson_7["x_test"], lesson_7["y_test"]) == pytest.approx(first)


@pytest.mark.both_backends
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"y_train": np.array([3, 10])}, r"labels \[10\] are not in"),
        ({"batch_size": 15}, "does not divide over 2"),
        ({"learning_rate": 1e38}, "not finite"),
    ],
)
def test_lesson_7_refuses_to_train_on(change, said, lesson_7):
    names = lesson_7 | change
    with pytest.raises(AssertionError, match=said):
        continue_lesson_7(names, "training")
    assert names["history"] is None


@pytest.mark.slow
@pytest.mark.both_backends
def test_lesson_7s_recipe_runs_without_the_course(tfds_folder):
    notebook = twin_of(7)
    on_tensorflow, on_jax = FENCED.findall(tagged(notebook, "take-away")[0].source)
    opening = [on_jax] if BACKEND == "jax" else [*programs_of(1), on_tensorflow]
    parameters = [tagged(notebook, "parameters")[0].source, "epochs = 1"]
    recipe = [cell.source for cell in tagged(notebook, "recipe")]
    Path("recipe.py").write_text("\n".join([WITHOUT_THE_COURSE, *opening, *parameters, *recipe]))
    variables = OFFLINE | {"TFDS_DATA_DIR": tfds_folder, "JAX_PLATFORMS": "cpu"}
    done = run(sys.executable, "recipe.py", env=variables)
    assert done.returncode == 0, done.stderr[-3000:]
    assert float(re.search(r"([\d.]+) in the test", done.stdout)[1]) > 0.8


class Alone(tf.distribute.OneDeviceStrategy):
    """The real strategy cannot be made in a process that has already used TensorFlow."""

    cluster_resolver = types.SimpleNamespace(task_id=None)

    def __init__(self):
        super().__init__("/CPU:0")


def script_text():
    [cell] = tagged(twin_of(12), "script")
    return cell.source.partition("\n")[2]


@pytest.fixture
def script(monkeypatch):
    """Lesson 12's script as a module, which trains alone in this process."""
    module = types.ModuleType("train")
    monkeypatch.setitem(sys.modules, "train", module)  # AutoGraph looks for it there.
    execute(script_text(), vars(module))
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", Alone)
    return module


def write_data(name="data.npz", **changes):
    sample = nbhelpers.load_data("mnist")
    arrays = {}
    for split, rows in {
        "train": slice(40),
        "validation": slice(40, 60),
        "test": slice(60, 90),
    }.items():
        arrays |= {f"x_{split}": sample.x_train[rows], f"y_{split}": sample.y_train[rows]}
    np.savez(name, **arrays | changes)
    return Path(name).resolve()


def train(script, *options):
    keras.backend.clear_session()  # Layers are named as in a new process.
    usual = ["train.py", "--data=data.npz", "--epochs=2", "--batch-size=16"]
    with mock.patch.object(sys, "argv", [*usual, *options]):
        script.main()


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text())


def weights_in(folder):
    return keras.saving.load_model(Path(folder, "model.keras")).get_weights()


@pytest.mark.parametrize(("workers", "replicas"), [(2, 2), (3, 3), (2, 4)])
def test_workers_split_the_lone_batches_from_any_step(workers, replicas, script):
    def rows(context, first_step, batches):
        mine = script.my_batches(context, np.zeros(50, "uint8"), np.arange(50), 12, 1, first_step)
        return np.concatenate([labels for _, labels in mine.take(batches)])

    lone = rows(tf.distribute.InputContext(), 0, 9).reshape(9, 12)
    assert sorted(lone.flat[:50]) == list(range(50)) and any(lone.flat[:50] != lone.flat[50:100])
    contexts = [tf.distribute.InputContext(workers, n, replicas) for n in range(workers)]
    shards = [rows(each, 3, 6 * replicas // workers).reshape(6, -1) for each in contexts]
    assert np.array_equal(np.sort(np.hstack(shards)), np.sort(lone[3:]))


@pytest.mark.parametrize("last_saved", [1, 2])
def test_a_resumed_script_ends_where_an_unbroken_one_does(last_saved, script):
    write_data()
    train(script, "--output=unbroken")
    Path("checkpoints/checkpoint").write_text(f'model_checkpoint_path: "step-{last_saved}"')
    train(script, "--output=resumed")
    unbroken, resumed = report_in("unbroken"), report_in("resumed")
    assert (unbroken["resumed_at"], resumed["resumed_at"], resumed["steps"]) == (0, last_saved, 4)
    assert resumed["history"] == unbroken["history"]
    assert nbhelpers.largest_difference(weights_in("unbroken"), weights_in("resumed")) == 0


def test_a_finished_run_is_neither_taken_for_another_nor_replaced_by_a_bad_one(script):
    write_data()
    write_data("other.npz", y_train=np.zeros(40, "int32"))
    train(script)
    finished, saved = report_in("."), Path("model.keras").read_bytes()
    data, net = np.load("data.npz"), keras.saving.load_model("model.keras")
    loss = script.LOSS(data["y_test"], net(data["x_test"] / np.float32(255)))
    assert finished["test_loss"] == pytest.approx(float(loss), rel=1e-4)
    for options, said in [
        (["--learning-rate=0.1"], "since the checkpoint: schedule"),
        (["--seed=1"], "since the checkpoint: batches"),
        (["--data=other.npz"], "since the checkpoint: data"),
        (["--model=model.keras"], "since the checkpoint: model"),
        (["--min-accuracy=0.99"], r"below min_accuracy=0\.99"),
        (["--learning-rate=1e38", "--checkpoints=new"], "not finite"),
    ]:
        with pytest.raises(SystemExit, match=said):
            train(script, *options)
        assert Path("model.keras").read_bytes() == saved

    train(script)
    assert report_in(".") == finished | {"resumed_at": 4, "examples_per_second": None}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"y_train": np.full(40, 10)}, r"y_train has the labels \[10\]"),
        ({"x_test": np.zeros((30, 28, 28, 1), "float32")}, "x_test must be uint8"),
        ({"y_validation": np.zeros(19, "int32")}, r"x_validation must be uint8 \(19,"),
    ],
)
def test_the_script_refuses_bad_data_before_it_trains(changes, said, script):
    write_data(**changes)
    with pytest.raises(SystemExit, match=said):
        train(script)
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("option", ["--epochs=0", "--steps-per-execution=0", "--min-accuracy=95"])
def test_the_script_refuses_a_bad_option(option, script, capsys):
    with pytest.raises(SystemExit):
        train(script, option)
    assert f"{option.partition('=')[0]} must be" in capsys.readouterr().err


def test_lesson_12s_proof_fails_on_a_gradient_that_adam_hides():
    for folder, gradient in (("alone", 0.1), ("together", 0.2)):
        weights, averages = tf.Variable([1.0]), tf.Variable([gradient])
        tf.train.Checkpoint(weights=[weights], optimizer=[averages]).write(
            f"{folder}/checkpoints/step-1"
        )
    with pytest.raises(AssertionError, match=r"optimizer of the two jobs differ by 100\.0%"):
        run_cells(
            12, "proof", tf=tf, np=np, report=True, alone=Path("alone"), together=Path("together")
        )


def test_the_scripts_model_is_the_one_that_its_name_builds(script):
    def layers_of(net):
        return [layer.get_config() | {"name": type(layer)} for layer in net.layers]

    assert layers_of(script.small_cnn()) == layers_of(nbhelpers.build_model("small_cnn"))


def test_the_scripts_loop_traces_under_the_real_tpu_strategy(script):
    strategy = described_strategy(8)
    with strategy.scope():
        net, optimizer = script.small_cnn(), keras.optimizers.Adam()
        optimizer.build(net.trainable_variables)
    images, labels = np.zeros((64, 28, 28, 1), "uint8"), np.zeros(64, "int32")
    batches = strategy.distribute_datasets_from_function(
        lambda context: script.my_batches(context, images, labels, 32, 0, 0)
    )
    loop = script.make_loop(strategy, net, optimizer)
    graph = loop.get_concrete_function(iter(batches), tf.constant(2)).graph.as_graph_def()
    ops = [node.op for function in graph.library.function for node in function.node_def]
    assert ops.count("CrossReplicaSum") == len(net.trainable_variables)


@pytest.mark.slow
def test_two_workers_train_a_given_model_as_one_does_and_refuse_to_start_apart(script):
    nbhelpers.build_model("mlp").save(model := Path("mlp.keras").resolve())
    arguments = {"data": write_data(), "model": model, "epochs": 2, "batch-size": 16}
    train(script, f"--model={model}", "--output=alone")

    (together := Path("together")).mkdir()
    watched = WITHOUT_THE_COURSE + script_text()
    with nbhelpers.start_processes(watched, together, 2, arguments) as job:
        job.wait(timeout=300)
    assert "Epoch" in job.output(0) and "Epoch" not in job.output(1)
    lone, shared = report_in("alone"), report_in(together)
    assert shared["model"] == "mlp"
    assert shared["history"]["loss"] == pytest.approx(lone["history"]["loss"], rel=1e-3)

    on_its_own_disk = """
import json, os
if json.loads(os.environ["TF_CONFIG"])["task"]["index"]:
    sys.argv.append("--checkpoints=empty")
"""
    apart = WITHOUT_THE_COURSE + on_its_own_disk + script_text()
    with pytest.raises(nbhelpers.ProcessError, match="The workers disagree"):
        nbhelpers.start_processes(apart, together, 2, arguments).wait(timeout=300)
