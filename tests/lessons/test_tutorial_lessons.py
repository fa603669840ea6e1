"""Lessons 8 and 9: their networks, their guards, and the programs that a reader takes away."""

import io
import json
import re
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
from conftest import run

import nbhelpers
from nbhelpers.environment import OFFLINE
from nbhelpers.tools.lessons import tagged
from scripts.cells import FENCED, execute, twin_of

each_lesson = pytest.mark.parametrize("number", [8, 9])
on_both = pytest.mark.both_backends
SMALL = {8: "fashion_cnn_small", 9: "imdb_lstm_small"}
MODEL_FILE = {8: "model.keras", 9: "sentiment/model.keras"}
TINY = {"epochs": 2, "batch_size": 16, "steps_per_epoch": 2}
ROWS, TEST_ROWS = 70, 9  # Neither the 63 for training nor the 7 for validation fill their batches.


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def few_examples(number):
    data = nbhelpers.load_data({8: "fashion_mnist", 9: "imdb_reviews"}[number])
    return (
        data.x_train[:ROWS],
        data.y_train[:ROWS],
        data.x_test[:TEST_ROWS],
        data.y_test[:TEST_ROWS],
    )


def run_tagged(number, names, *tags):
    for tag in tags:
        [cell] = tagged(twin_of(number), tag)
        execute(cell.source, names)
    return names


def connected(number, replicas=1, **changes):
    """A lesson's variables as its "connect" cell leaves them, with a few examples."""
    names = run_tagged(number, {}, "parameters")
    inputs = "images" if number == 8 else "reviews"
    arrays = (inputs, "labels", f"test_{inputs}", "test_labels")
    names |= dict(zip(arrays, few_examples(number), strict=True))
    names |= {"strategy": nbhelpers.cpu_strategy(replicas), "replica_count": replicas}
    names |= {"folder": Path(), "usual_model": SMALL[number], "nbhelpers": nbhelpers}
    return names | TINY | changes


def prepared(number, replicas=1, **changes):
    in_order = ("data", "model") if number == 8 else ("model", "data")
    return run_tagged(number, connected(number, replicas, **changes), *in_order, "fitting")


def trained(number, replicas=1, **changes):
    return run_tagged(number, prepared(number, replicas, **changes), "training")


@pytest.mark.parametrize("name", ["fashion_cnn", "imdb_lstm", *SMALL.values()])
def test_the_network_on_the_page_is_the_one_that_build_model_names(name):
    def layers_of(net):
        return net.input_shape, [each.get_config() | {"name": type(each)} for each in net.layers]

    if name.startswith("fashion"):
        names = run_tagged(
            8, {"keras": keras, "layers": keras.layers, "CLASSES": range(10)}, "model"
        )
        shown = names["new_model"](name)
    else:
        names = run_tagged(9, {"model": name}, "model")
        shown = names["imdb_lstm"](**names["sizes"])
    assert layers_of(shown) == layers_of(nbhelpers.build_model(name))


@on_both
@pytest.mark.later_lesson
@each_lesson
def test_a_run_takes_its_steps_and_scores_each_validation_example_once(number):
    names = trained(number, replicas=2, steps_per_epoch=3, steps_per_execution=4)
    net, history = names["net"], names["history"]
    assert (net.steps_per_execution, int(net.optimizer.iterations.numpy())) == (3, 6)

    run_tagged(number, names, "saving", "predicting" if number == 8 else "loading")
    plain = names["on_cpu"].evaluate(names["x_val"], names["y_val"], verbose=0)
    assert [history["val_loss"][-1], history["val_accuracy"][-1]] == pytest.approx(plain, abs=1e-4)

    # The cell for the CPU has run in between, as in a notebook that is stepped through.
    again = run_tagged(number, names, "training")["history"]
    assert again["loss"] == pytest.approx(history["loss"], abs=1e-5)
    with pytest.raises(AssertionError, match="Train and save the model first"):
        run_tagged(number, names, "predicting" if number == 8 else "loading")


@on_both
def test_short_epochs_go_on_through_the_data():
    names = prepared(8)
    names["x_train"] = np.arange(63, dtype="int32")
    with names["strategy"].scope():
        table = keras.layers.Embedding(63, 10, "zeros")  # A row moves when its example is seen.
        net = keras.Sequential([keras.Input((), dtype="int32"), table])
        net.compile("sgd", names["loss"])
    names["train"](net, 16, 2, epochs=2, verbose=0)
    assert table.get_weights()[0].any(axis=1).sum() == 63


@pytest.mark.later_lesson
def test_target_accuracy_stops_training_once_it_is_reached():
    names = prepared(8, epochs=4, model="mlp", target_accuracy=0.5)
    scores = [{"loss": 1.0, "accuracy": accuracy} for accuracy in (0.4, 0.5, 0.6, 0.7)]
    with mock.patch.object(keras.Sequential, "evaluate", side_effect=scores):
        run_tagged(8, names, "training")
    assert names["history"]["val_accuracy"] == [0.4, 0.5]
    assert names["used"]["model"] == names["net"].name == "mlp"


@each_lesson
def test_a_model_below_min_accuracy_is_not_saved(number):
    names = {"history": {"val_accuracy": [0.9, 0.5]}, "min_accuracy": 0.6, "folder": Path()}
    with pytest.raises(AssertionError, match=r"is 0\.5000, which is below min_accuracy=0\.6"):
        run_tagged(number, names, "saving")
    assert not list(Path().iterdir())


@pytest.mark.later_lesson
@each_lesson
def test_a_run_that_diverges_leaves_nothing_to_save(number):
    names = prepared(number, learning_rate=1e38, history={"val_accuracy": [1.0]})
    with pytest.raises(AssertionError, match="The loss is not finite"):
        run_tagged(number, names, "training")
    with pytest.raises(AssertionError, match="Training did not finish"):
        run_tagged(number, names, "saving")


@pytest.mark.parametrize(
    ("number", "changes", "message"),
    [
        (8, {"labels": np.arange(ROWS) % 10 + 1}, "Labels run from 1 to 10"),
        (8, {"test_labels": np.full(TEST_ROWS, -1)}, "Labels run from -1"),
        (9, {"labels": np.arange(ROWS) % 2 + 1}, r"Renumber these: \[2\]"),
        (9, {"model": "mlp"}, "model must be one of"),
        *((n, {"batch_size": 15}, "does not divide over 2 replicas") for n in (8, 9)),
        *((n, {"batch_size": 64}, "more than the 63 examples") for n in (8, 9)),
    ],
)
def test_bad_input_is_refused_before_training(number, changes, message):
    with pytest.raises(AssertionError, match=message):
        trained(number, replicas=2, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "imdb_lstm"}, "model must be one of"),
        ({"target_accuracy": 92}, "target_accuracy must be a fraction"),
        ({"compare_with": "absent"}, "absent, which does not exist"),
    ],
)
def test_lesson_8_checks_its_own_parameters_at_set_up(changes, message):
    names = run_tagged(8, {}, "parameters") | changes
    with mock.patch("nbhelpers.start"), pytest.raises(AssertionError, match=message):
        run_tagged(8, names, "setup")


def test_lesson_9_refuses_tokens_that_were_made_for_another_model():
    with pytest.raises(AssertionError, match="model has changed"):
        run_tagged(9, prepared(9) | {"model": "imdb_lstm"}, "training")


def test_a_review_is_padded_and_cut_in_front():
    encode, vocabulary = prepared(9)["encode"], {"good": 2, "isn't": 3}
    tokens = encode(["Isn't<br />GOOD, Zoë!", "", "good a b c isn't"], vocabulary, 4)
    assert tokens.tolist() == [[0, 3, 2, 1], [0, 0, 0, 0], [1, 1, 1, 3]]


def test_the_chart_hatches_published_figures_and_runs_that_differ():
    used = {"model": "fashion_cnn", "batch_size": 512}
    alike = used | {"format_version": 1, "backend": "jax", "optimizer": "Adam", "epochs": 1}
    alike |= {"data": "clothes", "train_examples": 3, "device": "gpu", "replicas": 1}
    alike |= {"test_accuracy": 0.9, "examples_per_second": 7}
    Path("runs").mkdir()
    Path("runs/a.json").write_text(json.dumps(alike))
    Path("runs/b.json").write_text(json.dumps(alike | {"batch_size": 8, "examples_per_second": 6}))

    names = {"used": used, "history": {"loss": [1]}, "y_train": [0] * 3, "speeds": {"ours": 5}}
    names |= {"settings": SimpleNamespace(backend="jax", device="cpu"), "compare_with": "runs"}
    names |= {"net": SimpleNamespace(optimizer=keras.optimizers.Adam()), "nbhelpers": nbhelpers}
    with mock.patch("nbhelpers.plots.bars") as draw:
        run_tagged(8, names | {"fashion": SimpleNamespace(label="clothes")}, "chart")

    bars, hatched = draw.call_args.args[0], draw.call_args.kwargs["flagged"]
    assert [speed for label, speed in bars.items() if label not in hatched] == [5, 7]
    assert [label.endswith("another batch_size") for label in hatched] == [False, False, True]
    assert all("TensorFlow's guide" in label for label in hatched[:2])


def stand_in_for_fashion_mnist():
    """Code that makes `keras.datasets` return a few examples, since its cache takes no sample."""
    np.savez("few.npz", *(np.squeeze(array).astype("uint8") for array in few_examples(8)))
    return (
        "import keras, numpy\n"
        "few = list(numpy.load('few.npz').values())\n"
        "keras.datasets.fashion_mnist.load_data = lambda: (few[:2], few[2:])\n"
    )


def cache_imdb(downloads):
    """An archive laid out as the authors' is, with its folder of unlabelled reviews."""
    reviews, labels, test_reviews, test_labels = few_examples(9)
    texts = {"train/unsup/0_0.txt": "No label."}
    for split, pairs in (("train", (reviews, labels)), ("test", (test_reviews, test_labels))):
        for row, (review, label) in enumerate(zip(*pairs, strict=True)):
            texts[f"{split}/{'pos' if label else 'neg'}/{row}_5.txt"] = review
    with tarfile.open(downloads / "aclImdb_v1.tar.gz", "w:gz") as archive:
        for name, text in texts.items():
            member = tarfile.TarInfo(f"aclImdb/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))


def program_of(number, backend):
    """Put together as "Take it with you" says, and shortened."""
    lesson = twin_of(number)
    [opening] = FENCED.findall(tagged(lesson, "take-away")[0].source)
    if backend == "tensorflow":
        opening = re.sub(r"(?m)^(os.environ|strategy =).*\n", "", opening)
        opening = re.sub(r"(?<=replica_count = ).*", "strategy.num_replicas_in_sync", opening)
        opening = f"{tagged(twin_of(1), 'recipe')[0].source}\n{opening}"
    parameters, *recipe = (
        c.source for c in tagged(lesson, "parameters") + tagged(lesson, "recipe")
    )
    return "\n\n".join(
        [opening, parameters, "epochs, batch_size, steps_per_epoch = 1, 8, 2", *recipe]
    )


@pytest.mark.parametrize(
    ("number", "backend"),
    [
        pytest.param(9, "jax", marks=pytest.mark.later_lesson),
        pytest.param(8, "jax", marks=pytest.mark.slow),
        *(pytest.param(number, "tensorflow", marks=pytest.mark.slow) for number in (8, 9)),
    ],
)
def test_the_program_trains_the_full_network_without_the_course(number, backend, tmp_path):
    (downloads := tmp_path / "keras_home" / "datasets").mkdir(parents=True)
    program = program_of(number, backend)
    if number == 8:
        program = program.replace("\nimport keras\n", f"\n{stand_in_for_fashion_mnist()}", 1)
    else:
        cache_imdb(downloads)
    Path("program.py").write_text(program, encoding="utf-8")

    hidden = ["nbhelpers", "tensorflow"] if backend == "jax" else ["nbhelpers"]
    start = f"import runpy, socket, sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    start += "socket.getaddrinfo = None\n"  # A download must fail, and not leave this machine.
    variables = OFFLINE | {"KERAS_HOME": downloads.parent, "JAX_PLATFORMS": "cpu"}
    variables |= {"JAX_NUM_CPU_DEVICES": 2, "PJRT_NPROC": 4}
    done = run(sys.executable, "-c", f"{start}runpy.run_path('program.py')", env=variables)
    assert done.returncode == 0, done.stderr[-3000:]

    # The file gives the score that was printed, here on another backend if that was JAX.
    saved = keras.saving.load_model(MODEL_FILE[number], compile=False)
    assert saved.count_params() == {8: 1_619_470, 9: 1_300_641}[number]
    *_, inputs, labels = few_examples(number)
    if number == 8:
        guesses = np.argmax(saved(inputs / np.float32(255)), axis=1)
    else:
        vocabulary = json.loads(Path("sentiment/vocabulary.json").read_text(encoding="utf-8"))
        guesses = np.ravel(saved(prepared(9)["encode"](inputs, vocabulary, 500))) > 0
        assert done.stdout.count("% positive: ") == 3
    assert re.search(rf"on {TEST_ROWS} \w+: {np.mean(guesses == labels):.4f}", done.stdout)
