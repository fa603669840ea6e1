"""The tuned path, and the ways in which Keras goes wrong on several replicas."""

import contextlib
from collections import Counter
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import BACKEND, tiny_data, tiny_model

import nbhelpers
from nbhelpers import largest_difference

pytestmark = pytest.mark.both_backends
X, Y = tiny_data()
BATCHES = partial(nbhelpers.training_batches, X, Y, 16, 0)
FROZEN = partial(keras.optimizers.SGD, 0.0)


def fit(model, replicas, batches, **options):
    with nbhelpers.cpu_strategy(replicas).scope():
        return model.fit(batches, verbose=0, shuffle=False, **options).history


def fit_as_planned(configure, rows, **parameters):
    data = type("Rows", (), {"name": "mnist", "train_examples": rows})
    plan = nbhelpers.plan_training(configure(batch_size=8, **parameters), data, 8)
    model = tiny_model(8, steps_per_execution=plan.steps_per_execution)
    batches = nbhelpers.training_batches(X[:rows], Y[:rows], 8)
    fit(model, 8, batches, epochs=plan.epochs, steps_per_epoch=plan.steps_per_epoch)
    return int(model.optimizer.iterations.numpy())


@pytest.mark.later_lesson
def test_fit_on_eight_cpus_trains_exactly_the_steps_asked_for(configure):
    assert (
        fit_as_planned(configure, 64, epochs=1, steps_per_epoch=300, steps_per_execution=64) == 300
    )


def test_two_epochs_of_four_steps_from_five_batches(configure):
    assert fit_as_planned(configure, 40, epochs=2, steps_per_epoch=4) == 8


def test_keras_still_overshoots_as_lesson_3_says():
    model = tiny_model(steps_per_execution=64)
    fit(model, 1, BATCHES(), steps_per_epoch=300)
    assert model.optimizer.iterations.numpy() == 320


@pytest.mark.parametrize("replicas", [1, 8])
def test_fit_and_evaluate_give_the_true_loss_when_rows_do_not_divide(replicas):
    model = tiny_model(replicas, FROZEN, weighted_metrics=["accuracy"])
    for rows in (64, 67):
        x, y = tiny_data(rows)
        exact = nbhelpers.score(nbhelpers.predict(model, x, 20), y)
        loss = exact.loss + 0.01 * np.sum(model.get_weights()[0] ** 2)
        batches = nbhelpers.evaluation_batches(x, y, 64)
        with nbhelpers.cpu_strategy(replicas).scope():
            assert model.evaluate(batches, verbose=0) == pytest.approx([loss, exact.accuracy], 1e-5)
        assert fit(model, replicas, batches)["loss"] == pytest.approx([loss], 1e-5)


@pytest.fixture(autouse=True)
def fused_however_small(monkeypatch):
    if BACKEND == "tensorflow":
        monkeypatch.setattr("nbhelpers.backends.tensorflow.LEAST_FUSED_SIZE", 0)


@pytest.mark.skipif(BACKEND == "jax", reason="JAX compiles every step.")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_train_compiles_with_xla_when_fit_would(jit_compile):
    class Numbered(keras.layers.Layer):
        def call(self, x):
            return x + tf.strings.to_number(tf.strings.as_string(x))  # XLA has no strings.

    model = keras.Sequential([keras.Input((4,)), Numbered(), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    refusal = pytest.raises(tf.errors.InvalidArgumentError, match="XLA")
    with refusal if jit_compile else contextlib.nullcontext():
        assert nbhelpers.train(model, BATCHES, 1).step == 1


@pytest.mark.parametrize("optimizer", [partial(keras.optimizers.SGD, 0.1), nbhelpers.FusedAdam])
def test_train_on_eight_replicas_equals_fit_on_one(optimizer):
    reference = tiny_model(
        1, keras.optimizers.Adam if optimizer is nbhelpers.FusedAdam else optimizer
    )
    history = fit(reference, 1, BATCHES(), steps_per_epoch=7)
    model = tiny_model(8, optimizer)
    run = nbhelpers.train(model, BATCHES, 7, steps_per_execution=4)
    assert largest_difference(model.get_weights(), reference.get_weights()) < 1e-6
    assert largest_difference(model.get_weights(), tiny_model().get_weights()) > 1e-3
    assert run.losses == {7: pytest.approx(history["loss"][0], 1e-5)}


@pytest.mark.skipif(BACKEND == "jax", reason="Only TensorFlow has sparse gradients.")
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"weight_decay": 0.1}])
def test_fused_adam_on_sparse_gradients_is_adam_on_dense_ones(options):
    tables = []
    for kind in (keras.optimizers.Adam, nbhelpers.FusedAdam):
        table, optimizer = keras.Variable(X), kind(0.01, **options)
        for rows in ([1, 1, 5], [2, 5], [7]):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table.value, rows) ** 2)
            gradient = tape.gradient(loss, table)
            dense = kind is keras.optimizers.Adam
            optimizer.apply([tf.convert_to_tensor(gradient) if dense else gradient], [table])
        tables.append(table.numpy())
    np.testing.assert_allclose(*tables, atol=1e-6)


@pytest.mark.parametrize("replicas", [1, 4])
@pytest.mark.parametrize(
    "options", [{"use_ema": True}, {"clipvalue": 1e3, "weight_decay": 0.1}], ids=["ema", "decay"]
)
@pytest.mark.later_lesson
def test_train_reports_what_fit_reports_each_epoch(options, replicas):
    optimizer = partial(keras.optimizers.Adam, 0.01, **options)
    reference, model = (tiny_model(n, optimizer, metrics=["accuracy"]) for n in (1, replicas))
    history = fit(reference, 1, BATCHES(), epochs=2, steps_per_epoch=4)
    run = nbhelpers.train(model, BATCHES, 8, steps_per_execution=3, report_every=4)
    for name in ("loss", "accuracy"):
        assert [run.logs[step][name] for step in (4, 8)] == pytest.approx(history[name], 1e-5)
    assert largest_difference(model.get_weights(), reference.get_weights()) < 1e-5


class LearnsTheOpposite(keras.Sequential):
    """A step of its own, which shifts the labels and renames the loss."""

    def train_step(self, *arguments):
        *state, (x, y) = arguments
        result = super().train_step(*state, (x, (y + 1) % 3))
        logs = {"shifted_loss": (result[0] if state else result)["loss"]}
        return (logs, result[1]) if state else logs


def test_train_runs_the_models_own_step():
    def new_model(replicas):
        keras.utils.set_random_seed(0)
        with nbhelpers.cpu_strategy(replicas).scope():
            model = LearnsTheOpposite([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
            model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    reference, model = new_model(1), new_model(2)
    history = fit(reference, 1, BATCHES(), steps_per_epoch=5)
    run = nbhelpers.train(model, BATCHES, 5)
    assert largest_difference(model.get_weights(), reference.get_weights()) < 1e-6
    assert run.logs == {5: {"shifted_loss": pytest.approx(history["shifted_loss"][0], 1e-5)}}


@pytest.mark.later_lesson
def test_convolutions_statistics_and_dropout_train_as_in_fit():
    def new_model():
        keras.utils.set_random_seed(0)
        layers = keras.layers
        stack = [layers.Reshape((4, 1)), layers.Conv1D(2, 2, use_bias=False)]
        stack += [layers.BatchNormalization(), layers.Dropout(0.5), layers.Flatten()]
        model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    reference, model = new_model(), new_model()  # Under no strategy at all.
    reference.fit(BATCHES(), steps_per_epoch=6, verbose=0, shuffle=False)
    nbhelpers.train(model, BATCHES, 6, steps_per_execution=4)
    assert largest_difference(model.variables, reference.variables) < 1e-6
    np.testing.assert_allclose(nbhelpers.predict(model, X, 24), reference(X), atol=1e-6)


def test_a_change_made_in_a_report_takes_effect():
    def freeze(run):
        seen.append(model.get_weights())
        model.optimizer.learning_rate = 0.0

    model, seen = tiny_model(2), []
    nbhelpers.train(model, BATCHES, 6, report_every=3, on_report=freeze)
    assert largest_difference(*seen) == 0
    assert largest_difference(seen[0], tiny_model().get_weights()) > 1e-3


def test_each_replica_gets_its_share_of_a_hosts_batches():
    def host_dataset(context):
        share = context.get_per_replica_batch_size(16)
        return BATCHES().rebatch(share, drop_remainder=True)

    reference, model = tiny_model(1), tiny_model(4)
    nbhelpers.train(reference, BATCHES, 5)
    batches = nbhelpers.cpu_strategy(4).distribute_datasets_from_function(host_dataset)
    assert nbhelpers.train(model, batches, 5).warm_examples == 4 * 16
    assert largest_difference(model.get_weights(), reference.get_weights()) < 1e-6


def test_calls_cover_the_steps_and_never_cross_an_execution_or_a_report(monkeypatch):
    model, batches, sizes = tiny_model(), BATCHES(), []
    device = mock.Mock(run=lambda count: sizes.append(count) or {})
    monkeypatch.setattr(nbhelpers.backends.current(), "TrainSteps", lambda *_: device)
    for start, steps, longest, every in np.random.default_rng(0).integers(1, 90, (30, 4)).tolist():
        sizes.clear()
        options = {"start_step": start, "steps_per_execution": longest, "report_every": every}
        run = nbhelpers.train(model, lambda _: batches, start + steps, **options)
        calls = Counter((n == 0, n // longest, (start + n) // every) for n in range(steps))
        assert (sizes, run.warm_examples) == (list(calls.values()), 16 * (steps - 1))


@pytest.mark.later_lesson
def test_a_seed_repeats_a_run_exactly():
    models = [tiny_model(8, nbhelpers.FusedAdam) for _ in range(2)]
    for model in models:
        nbhelpers.train(model, BATCHES, 100)
    assert largest_difference(*(model.get_weights() for model in models)) == 0


@pytest.mark.parametrize("batches", [BATCHES, BATCHES()], ids=["function", "dataset"])
def test_stopping_and_resuming_changes_nothing(batches):
    whole, parts = tiny_model(), tiny_model()
    nbhelpers.train(whole, batches, 23)
    first = nbhelpers.train(parts, batches, 23, report_every=3, on_report=lambda run: run.step > 4)
    second = nbhelpers.train(parts, batches, 23, start_step=first.step, report_every=10)
    assert (list(first.losses), list(second.losses)) == ([3, 6], [10, 20, 23])
    assert parts.optimizer.iterations.numpy() == 23
    assert largest_difference(whole.get_weights(), parts.get_weights()) == 0


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([(X, Y)], nbhelpers.ParameterError, "must be a tf.data dataset"),
        (BATCHES().take(3), nbhelpers.DataError, "Add .repeat"),
        (BATCHES().unbatch().batch(8), nbhelpers.DataError, "drop_remainder"),
        (BATCHES().rebatch(5, drop_remainder=True), nbhelpers.ParameterError, "Use 4 or 6"),
        (BATCHES().map(lambda x, y: (x * np.nan, y)), FloatingPointError, "loss is nan"),
    ],
)
def test_bad_batches_are_explained(batches, error, message):
    model = tiny_model(2, activation=None)
    with pytest.raises(error, match=message):
        nbhelpers.train(model, batches, 10)
    assert len(model.get_weights()) == 4  # It can still be read.


def test_score_matches_keras_for_one_logit():
    logits, labels = X[:, :1], Y % 2
    expected = keras.losses.BinaryCrossentropy(from_logits=True)(labels, logits[:, 0])
    result = nbhelpers.score(logits, labels)
    assert result.loss == pytest.approx(float(expected), 1e-5)
    assert result.accuracy == np.mean((logits[:, 0] > 0) == labels)


def test_largest_difference_does_not_hide_nan():
    assert np.isnan(largest_difference([0.0, np.nan, 1.0], [0.0, 0.0, 0.0]))


def test_the_epoch_timer_counts_the_steps_of_a_real_fit():
    timer = nbhelpers.EpochTimer(16)
    model = tiny_model(2, steps_per_execution=3)
    fit(model, 2, BATCHES(), epochs=2, steps_per_epoch=6, callbacks=[timer])
    assert [steps for steps, _ in timer._executions] == [3] * 4
    assert model.optimizer.iterations.numpy() == 12


def test_the_epoch_timer_keeps_the_first_execution_apart(monkeypatch):
    ticks = iter([0, 12, 20, 22, 30, 32])
    monkeypatch.setattr(
        "nbhelpers.lesson.timing.time", type("Clock", (), {"perf_counter": ticks.__next__})
    )
    timer = nbhelpers.EpochTimer(batch_size=100)
    fit(
        tiny_model(steps_per_execution=10),
        1,
        BATCHES(),
        epochs=3,
        steps_per_epoch=10,
        callbacks=[timer],
    )
    assert (timer.examples_per_second, timer.compile_seconds) == (500, 10)
