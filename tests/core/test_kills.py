"""Lesson 11's promise, on each backend: a kill at any moment loses nothing."""

import os
import random
import signal
import time
from functools import partial

import numpy as np
import pytest

import nbhelpers
from nbhelpers import largest_difference


def resumable_job(steps):
    import keras
    import numpy as np

    import nbhelpers

    mnist = nbhelpers.load_data("mnist")
    keras.utils.set_random_seed(0)
    model = nbhelpers.build_model("mlp")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    checkpoints = nbhelpers.Checkpoints("saved", model)
    start = checkpoints.restore()
    print(start)
    for step in range(start + 1, steps + 1):
        rows = np.random.default_rng(step).integers(12_000, size=32)
        model.train_on_batch(mnist.x_train[rows] / np.float32(255), mnist.y_train[rows])
        if step % 5 == 0:
            checkpoints.save(step)
    np.savez("final.npz", *model.get_weights())


@pytest.mark.later_lesson
@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("jax", marks=pytest.mark.slow)])
def test_killed_at_random_moments_it_ends_with_the_same_weights(tmp_path, kills, backend):
    chance, killed, whole = random.Random(0), tmp_path / "killed", tmp_path / "whole"

    def start(folder, steps):
        folder.mkdir(exist_ok=True)
        return nbhelpers.start_processes(resumable_job, folder, 1, {"steps": steps}, backend)

    def newest(pattern):
        found = (path.relative_to(killed).parts[1] for path in killed.glob(f"saved/{pattern}"))
        return max((int(name[5:]) for name in found), default=0)

    def progress(pattern, beyond):
        try:
            return newest(pattern) > beyond
        except FileNotFoundError:  # An old checkpoint was deleted under us.
            return False

    mid_save = 0
    for kill in range(kills):
        complete = newest("*/manifest.json")
        with start(killed, 10**6) as job:
            job.wait(until=partial(progress, "*/manifest.json", complete), timeout=300)
            time.sleep(chance.uniform(0, 0.3))
            # Every other kill is aimed: freeze the job until it is caught inside a save.
            while kill % 2 == 0:
                job.children[0].send_signal(signal.SIGSTOP)
                os.waitpid(job.children[0].pid, os.WUNTRACED)
                if newest("step-*") > newest("*/manifest.json"):
                    break
                job.children[0].send_signal(signal.SIGCONT)
                time.sleep(chance.uniform(0, 0.01))
        assert int(job.output().split()[-1]) == complete
        mid_save += newest("step-*") > newest("*/manifest.json")
    assert mid_save >= kills / 2

    steps = newest("step-*") + 12
    for job in [start(folder, steps) for folder in (killed, whole)]:
        job.wait()
    weights = [list(np.load(folder / "final.npz").values()) for folder in (killed, whole)]
    assert largest_difference(*weights) < 1e-5


def job_on_two_hosts():
    import keras

    keras.distribution.initialize()
    import nbhelpers

    for axis in ("hosts", "chips"):
        mesh = keras.distribution.DeviceMesh((2, 2), ("hosts", "chips"))
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*kernel"] = (None, axis)
        with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="hosts").scope():
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
            model.compile("adam", "mse")
            try:
                checkpoints = nbhelpers.Checkpoints(axis, model)
            except nbhelpers.CheckpointError as error:
                print(f"Over {axis}: {error}")
            else:
                checkpoints.save(1)


@pytest.mark.slow
def test_weights_split_over_hosts_are_refused_but_not_those_split_within_each(tmp_path):
    job = nbhelpers.start_processes(job_on_two_hosts, tmp_path, 2, backend="jax", cpu_devices=2)
    job.wait()
    [refusal] = [line for line in job.output().splitlines() if line.startswith("Over")]
    assert refusal.startswith("Over hosts") and "lesson 18" in refusal
    assert [path.parts[-3] for path in tmp_path.glob("*/*/manifest.json")] == ["chips"]
