import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbhelpers
from nbhelpers._checks import check_batch_divides
from nbhelpers.training.plan import largest_divisor

MNIST = nbhelpers.load_data("mnist")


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
        ({"tpu_name": "pod"}, "names a remote TPU"),
        ({"output_dir": "gs://bucket"}, "local folder"),
        ({"epoch": 1}, "No parameter is called 'epoch'. Did you mean 'epochs'"),
        ({"backend": "torch"}, "backend must be one of"),
        ({"model": "smal_cnn"}, "Did you mean 'small_cnn'"),
        ({"model": "imdb_lstm"}, "model must be one of small_cnn"),
        ({"batch_size": 100}, "Use 96 or 104"),
        ({"batch_size": 4}, "Use 8."),
        ({"batch_size": 16_000}, "larger than the 12,000"),
    ],
)
def test_bad_values_are_refused_with_the_fix(configure, values, message):
    with pytest.raises(nbhelpers.ParameterError, match=message):
        nbhelpers.plan_training(configure(**values), MNIST, 8)


def test_auto_means_quick_on_a_cpu(configure):
    settings = configure(preset="auto", device="auto")
    assert (settings.device, settings.preset) == ("cpu", "quick")


def test_an_empty_text_field_is_a_parameter_left_unset(configure):
    assert nbhelpers.plan_training(configure(model=""), MNIST, 8).model == "small_cnn"


def test_a_backend_that_set_up_was_not_told_about_is_refused(configure):
    with pytest.raises(nbhelpers.SetupError, match="set up for tensorflow"):
        configure(backend="jax")


def test_a_namespace_still_gives_the_parameters(tmp_path):
    namespace = {"device": "cpu", "output_dir": tmp_path, "epochs": 7, "backend": np, "mine": 1}
    assert nbhelpers.plan_training(nbhelpers.configure("old", namespace), MNIST, 8).epochs == 7


def test_the_recipe_follows_the_argument_and_not_the_parameters(configure):
    settings = configure(data="photos")
    assert nbhelpers.plan_training(settings, MNIST, 8).model == "small_cnn"
    assert nbhelpers.plan_training(settings, MNIST, 8, own_model=True).model == "own_model"


def test_a_default_batch_is_fitted_to_the_replicas(configure):
    assert nbhelpers.plan_training(configure(), MNIST, 3).batch_size == 255


def test_only_fit_needs_a_divisor_of_the_epoch(configure, capsys):
    settings = configure(steps_per_epoch=300, steps_per_execution=64)
    assert nbhelpers.plan_training(settings, MNIST, 8).steps_per_execution == 60
    assert "using 60" in capsys.readouterr().out
    assert nbhelpers.plan_training(settings, MNIST, 8, for_fit=False).steps_per_execution == 64


@given(st.integers(1, 2000), st.integers(1, 200))
def test_largest_divisor(number, limit):
    assert largest_divisor(number, limit) == max(n for n in range(1, limit + 1) if number % n == 0)


@given(st.integers(1, 5000), st.integers(1, 64))
def test_suggested_batches_are_the_nearest_that_divide(batch, replicas):
    try:
        check_batch_divides(batch, replicas)
    except nbhelpers.ParameterError as error:
        offered = [int(n) for n in re.findall(r"\d+", str(error).split("Use")[1])]
        near = range(max(batch - replicas, 1), batch + replicas)
        assert offered == [n for n in near if n % replicas == 0]
    else:
        assert batch % replicas == 0


def test_results_hold_plain_values_and_refuse_nan(configure):
    settings = configure()
    nbhelpers.save_results(settings, test=(np.float32(0.5), 1.0, np.int64(7)), row=np.arange(2))
    with pytest.raises(FloatingPointError, match="test_loss"):
        nbhelpers.save_results(settings, test=(np.float32("nan"), 1.0, 7))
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
