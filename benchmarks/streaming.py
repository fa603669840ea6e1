"""Do lesson 14's batches slow down or grow when the TFRecords hold ten times the examples?

The larger set is MNIST's training images written ten times over. Each run is a fresh process
that trains `mlp` on one CPU device for one whole pass, so that every record is read.
"""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path

import nbhelpers


def one_pass(files: list[str], examples: int) -> None:
    import json
    import math
    import time
    from pathlib import Path
    from types import SimpleNamespace
    from unittest import mock

    import keras
    import tensorflow as tf

    import nbhelpers
    from nbhelpers.images.records import Shards
    from scripts.cells import run_cells

    net = nbhelpers.build_model("mlp")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile("adam", loss, steps_per_execution=50)
    given = {"tf": tf, "math": math, "seed": 0, "train_set": Shards(tuple(files), (28, 28, 1))}
    given |= {"dataset": SimpleNamespace(train_examples=examples), "class_names": range(10)}
    names = run_cells(14, "batches", **given, nbhelpers=mock.Mock())  # It draws no chart.
    batches = names["batches_for"](0, examples // 200, 200)
    net.fit(batches, steps_per_epoch=50, shuffle=False, verbose=0)  # So that tracing is not timed.
    began = time.perf_counter()
    net.fit(batches, steps_per_epoch=examples // 200, shuffle=False, verbose=0)
    seconds = time.perf_counter() - began
    # Not ru_maxrss, which starts from the parent's peak.
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps([1e6 * seconds / examples, peak_kib / 1024]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    nbhelpers.setup()
    from nbhelpers.images.records import write_shards

    mnist = nbhelpers.load_data("mnist", "full")
    pairs = list(zip(mnist.x_train, mnist.y_train, strict=True))
    measured: dict[int, list[list[float]]] = {1: [], 10: []}
    with tempfile.TemporaryDirectory() as scratch:
        shards = {
            times: write_shards(
                itertools.chain(*[pairs] * times), Path(scratch, f"x{times}"), (28, 28, 1)
            )
            for times in measured
        }
        for _, times in itertools.product(range(rounds), measured):
            arguments = {"files": shards[times].files, "examples": times * len(pairs)}
            child = nbhelpers.start_processes(one_pass, Path(scratch), arguments=arguments)
            child.wait()
            measured[times].append(json.loads(child.output().splitlines()[-1]))
    for column, name in enumerate(("Microseconds an example", "Peak memory, MiB")):
        small, large = (
            statistics.median(run[column] for run in runs) for runs in measured.values()
        )
        print(f"{name}: {small:.1f} at 1x, {large:.1f} at 10x; ratio {large / small:.2f}")


if __name__ == "__main__":
    main()
