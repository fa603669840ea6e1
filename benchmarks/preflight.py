"""Compile the reference models for three TPU slices, and other models for one; print tables."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import nbhelpers
from tpu_check.report import size_text
from tpu_check.targets import TARGETS

REFERENCE_MODELS = ("small_cnn", "mlp", "wide_cnn", "fashion_cnn", "imdb_lstm")
PER_CORE = 128


def other_models() -> dict[str, Callable[[], Any]]:
    import keras
    from keras import layers

    def transformer() -> Any:
        tokens = keras.Input((128,), dtype="int32")
        x = layers.Embedding(10_000, 256)(tokens)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
        return keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))

    def two_towers() -> Any:
        ids = [keras.Input((), dtype="int32") for _ in range(2)]
        towers = [layers.Dense(128, "relu")(layers.Embedding(100_000, 64)(each)) for each in ids]
        return keras.Model(ids, layers.Dense(5)(layers.Concatenate()(towers)))

    def segmenter() -> Any:
        image = keras.Input((128, 128, 3))
        skip = layers.Conv2D(32, 3, padding="same", activation="relu")(image)
        x = layers.Conv2D(64, 3, 2, padding="same", activation="relu")(skip)
        x = layers.Conv2DTranspose(32, 3, 2, padding="same", activation="relu")(x)
        return keras.Model(image, layers.Conv2D(3, 1)(layers.Concatenate()([x, skip])))

    def text(*middle: Any) -> Any:
        tokens = keras.Input((200,), dtype="int32")
        return keras.Sequential([tokens, layers.Embedding(10_000, 128), *middle, layers.Dense(2)])

    def rotating() -> Any:
        stack = [layers.RandomRotation(0.1), layers.Flatten(), layers.Dense(10)]
        return keras.Sequential([keras.Input((28, 28, 1)), *stack])

    return {
        "Transformer, 2 blocks": transformer,
        "Two-tower recommender": two_towers,
        "Small U-Net": segmenter,
        "Bidirectional GRU": lambda: text(layers.Bidirectional(layers.GRU(64))),
        "Text CNN": lambda: text(layers.Conv1D(128, 5), layers.GlobalMaxPooling1D()),
        "With RandomRotation": rotating,
    }


def check(net: Any, tpu: str, batch_size: int | None = None) -> tuple[Any, float]:
    import keras

    binary = net.output_shape[-1] == 1
    loss = keras.losses.BinaryCrossentropy if binary else keras.losses.SparseCategoricalCrossentropy
    net.compile("adam", loss(from_logits=True))
    began = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        report = nbhelpers.preflight(net, tpu, batch_size or PER_CORE * TARGETS[tpu].replicas)
    return report, time.perf_counter() - began


def summary(report: Any) -> str:
    if not report.ok or not report.compiled:
        return " ".join(finding.message for finding in report.findings)
    seconds = report.estimated_step_seconds
    return f"{size_text(report.hbm_bytes)}, " + (
        f"{1000 * seconds:.3g} ms" if seconds else "no estimate"
    )


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def timing() -> None:
    row("small_cnn", "Seconds")
    row("---", "---")
    for state in ("First check", "Cached"):
        row(state, f"{check(nbhelpers.build_model('small_cnn'), 'v5e-8')[1]:.1f}")


def reference() -> None:
    row("Target", *REFERENCE_MODELS)
    row(*["---"] * (len(REFERENCE_MODELS) + 1))
    for tpu in ("v3-8", "v5e-8", "v6e-8"):
        row(tpu, *(summary(check(nbhelpers.build_model(n), tpu)[0]) for n in REFERENCE_MODELS))


def others() -> None:
    row("On v5e-8", "Memory, estimated step", "GFLOP", "Bound by")
    row(*["---"] * 4)
    for name, build in other_models().items():
        report, _ = check(build(), "v5e-8")
        row(
            name,
            summary(report),
            f"{report.flops / 1e9:.3g}" if report.flops else "",
            report.bound or "",
        )


def main() -> None:
    tables = {table.__name__: table for table in (timing, reference, others)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=tables, help="default: all")
    chosen = parser.parse_args().table or list(tables)
    nbhelpers.setup("auto", "cpu")
    nbhelpers.preflight  # noqa: B018 (imported now, so that no timing includes it)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["NBHELPERS_CACHE_DIR"] = empty_cache
        for name in chosen:
            print()
            tables[name]()


if __name__ == "__main__":
    main()
