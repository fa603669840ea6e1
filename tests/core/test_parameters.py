import json
import logging
import re
from typing import Optional

import numpy as np
import pytest
import tensorflow as tf

import nbhelpers


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epochs": 0}, "epochs must be a whole number, 1 or more"),
        ({"epochs": "3"}, "not '3'"),
        ({"epochs": True}, "not True"),
        ({"batch_size": 64.0}, "whole number"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"seed": -1}, "seed must be"),
        ({"preset": "quik"}, "Did you mean 'quick'"),
        ({"device": "tpu"}, "no TPU was found"),
        ({"tpu_name": "grpc://127.0.0.1:1"}, "names a remote TPU"),
        ({"output_dir": "gs://bucket"}, "local folder"),
        ({"backend": "torch"}, "backend must be one of"),
        ({"min_accuracy": 95}, "from 0 to 1"),
    ],
)
def test_bad_values_are_refused_with_the_fix(configure, values, message):
    with pytest.raises(nbhelpers.ParameterError, match=message):
        configure(**values)


@pytest.mark.parametrize(
    ("kind", "good", "bad", "message"),
    [
        (int, 0, None, "mine cannot be None. Give a whole number, or leave it out"),
        (Optional[int], None, 2.5, "mine must be a whole number, not 2.5"),  # noqa: UP045
        (float, "1e-3", "fast", "mine must be a number"),
        (bool, False, "no", "True or False"),
        (Optional[str], "", 2024, "mine must be text"),  # noqa: UP045
    ],
)
def test_a_parameter_is_held_to_its_annotation(configure, kind, good, bad, message):
    configure(mine=good, __annotations__={"mine": kind})
    with pytest.raises(nbhelpers.ParameterError, match=message):
        configure(mine=bad, __annotations__={"mine": kind})


def test_start_keeps_only_the_runtimes_values_and_leaves_a_readers_names_alone(configure):
    own = {"task": "translate", "folds": 1, "data": np.ones(3), "model": object(), "epochs": 2}
    assert configure(**own).parameters.keys().isdisjoint(own)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [("replicas", 4, "4. Run the set-up"), ("backend", "jax", "Restart")],
)
def test_a_runtime_that_was_changed_after_set_up_says_what_to_do(name, value, advice, tmp_path):
    notebook = {"output_dir": tmp_path, "backend": "auto", "replicas": 8, "epochs": 1, "seed": 0}
    settings = nbhelpers.start("mine", notebook)
    notebook |= {"epochs": 2, "seed": 1}
    nbhelpers.save_results(settings)
    notebook[name] = value
    for step in (settings.connect, lambda: nbhelpers.save_results(settings)):
        with pytest.raises(nbhelpers.ParameterError, match=f"{name} was .*{advice}"):
            step()


def test_a_copy_of_a_jax_lesson_that_names_no_backend_is_refused(tmp_path):
    with pytest.raises(nbhelpers.ParameterError, match="needs JAX"):
        nbhelpers.start("13_keras_on_jax", {"output_dir": tmp_path})
    assert nbhelpers.start("03_keras_fit", {"output_dir": tmp_path}).backend == "tensorflow"


def test_set_up_leaves_tensorflows_warning_of_retracing(configure):
    configure()
    heard, listener = [], logging.Handler()
    listener.emit = lambda record: heard.append(record.getMessage())
    tf.get_logger().addHandler(listener)
    double = tf.function(lambda number: 2 * number)
    for number in range(10):
        double(number)
    tf.get_logger().removeHandler(listener)
    assert any("retracing" in message for message in heard)


def test_papermills_reading_of_a_rate_as_text_is_accepted(configure):
    assert configure(learning_rate="1e-3", min_accuracy="9e-1").device == "cpu"


def test_auto_means_quick_on_a_cpu(configure):
    settings = configure(preset="auto", device="auto")
    assert (settings.device, settings.preset) == ("cpu", "quick")


def test_results_hold_plain_values_and_refuse_nan(configure):
    settings = configure()
    nbhelpers.save_results(settings, test=(np.float32(0.5), 1.0, np.int64(7)), row=np.arange(2))
    with pytest.raises(FloatingPointError, match="test_loss"):
        nbhelpers.save_results(settings, test=(np.float32("nan"), 1.0, 7))
    with pytest.raises(nbhelpers.ParameterError, match="lists by epoch"):
        nbhelpers.save_results(settings, history={10: 0.5, 20: 0.4})
    stored = json.loads((settings.folder / "results.json").read_text())
    assert (stored["test_loss"], stored["test_examples"], stored["row"]) == (0.5, 7, [0, 1])


def test_runs_that_differ_are_flagged_and_strays_are_named(tmp_path, capsys):
    ours = {"format_version": 1, "device": "cpu", "replicas": 1, "model": "m", "batch_size": 8}
    ours |= {"data": "d", "examples_per_second": 10, "test_accuracy": 0.9}
    others = [{}, {}, {"device": "gpu"}, {"batch_size": 64, "model": "x"}, {"format_version": 9}]
    for number, changes in enumerate(others):
        encoding = "utf-16" if number == 2 else "utf-8-sig"
        (tmp_path / f"{number}.json").write_text(json.dumps(ours | changes), encoding)
    (tmp_path / "notes.json").write_text("[1")
    runs = nbhelpers.compare_results(ours, [tmp_path, None])
    assert [(run["name"], run["differs_in"]) for run in runs] == [
        ("CPU x1", []),
        ("GPU x1", []),
        ("CPU x1", ["model", "batch_size"]),
    ]
    assert re.findall(r"Left out (\S+):", capsys.readouterr().out) == ["4.json", "notes.json"]
