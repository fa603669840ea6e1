import numpy as np
import pytest
from conftest import tiny_batches, tiny_model

import nbhelpers

pytestmark = pytest.mark.both_backends


def fit(model, batches, **options):
    with nbhelpers.cpu_strategy(1).scope():
        model.fit(batches, verbose=0, shuffle=False, **options)


@pytest.mark.parametrize("known_length", [True, False])
def test_the_timer_counts_only_the_steps_that_ran(known_length):
    batches, timer = tiny_batches().take(10), nbhelpers.EpochTimer(16)
    data = batches if known_length else batches.filter(lambda *_: True)
    fit(tiny_model(steps_per_execution=50), data, epochs=2, callbacks=[timer])
    assert [steps for steps, _ in timer._executions] == [10, 10]


def test_the_timer_keeps_the_first_execution_apart(monkeypatch):
    ticks = iter([0, 12, 20, 22, 30, 32])
    clock = type("Clock", (), {"perf_counter": ticks.__next__})
    monkeypatch.setattr("nbhelpers.measuring.time", clock)
    model, timer = tiny_model(steps_per_execution=10), nbhelpers.EpochTimer(batch_size=100)
    fit(model, tiny_batches(), epochs=3, steps_per_epoch=10, callbacks=[timer])
    assert (timer.examples_per_second, timer.compile_seconds) == (500, 10)


def test_keras_still_overshoots_as_lessons_3_and_13_say():
    model = tiny_model(steps_per_execution=4)
    fit(model, tiny_batches(), steps_per_epoch=6)
    assert model.optimizer.iterations.numpy() == 8


def test_largest_difference_does_not_hide_nan():
    assert np.isnan(nbhelpers.largest_difference([0.0, np.nan, 1.0], [0.0, 0.0, 0.0]))
