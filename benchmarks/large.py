"""Preflight on models of billions of parameters: its verdicts, and what they cost to get."""

import argparse
import contextlib
import os
import resource
import sys
import tempfile
import time
from functools import partial
from typing import Any

import nbhelpers
from tpu_check.report import size_text


def transformer(depth: int, width: int, heads: int, hidden: int, words: int, lora: int = 0) -> Any:
    """A decoder as Gemma builds one: heads of 256, a gated MLP, and one table for in and out."""
    import keras
    from keras import layers, ops

    class Table(layers.Embedding):
        def call(self, x: Any, reverse: bool = False) -> Any:
            return ops.matmul(x, ops.transpose(self.embeddings)) if reverse else super().call(x)

        def compute_output_spec(self, x: Any, reverse: bool = False) -> Any:
            return keras.KerasTensor((*x.shape[:2], words if reverse else width))

    table, tokens = Table(words, width, name="table"), keras.Input((512,), dtype="int32")
    x = table(tokens)
    for block in range(depth):
        normed = layers.RMSNormalization()(x)
        query, key, value = (
            layers.EinsumDense("btd,dhk->bthk", (None, heads, 256), name=f"{role}_{block}")(normed)
            for role in ("query", "key", "value")
        )
        attended = ops.dot_product_attention(query, key, value, is_causal=True)
        x += layers.EinsumDense("bthk,hkd->btd", (None, width), name=f"merge_{block}")(attended)
        normed = layers.RMSNormalization()(x)
        gate, up = (
            layers.Dense(hidden, use_bias=False, name=f"{role}_{block}")(normed)
            for role in ("gate", "up")
        )
        x += layers.Dense(width, use_bias=False, name=f"down_{block}")(ops.gelu(gate) * up)
    model = keras.Model(tokens, table(layers.RMSNormalization()(x), reverse=True))
    for layer in model.layers if lora else ():
        layer.trainable = layer.name.startswith(("query", "value"))
        if layer.trainable:
            layer.enable_lora(lora)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def tensor_parallel(mesh: Any) -> Any:
    import keras

    layout = keras.distribution.LayoutMap(mesh)
    layout[r".*table/embeddings"] = ("model", None)
    layout[r".*(query|key|value)_\d+/kernel"] = (None, "model", None)
    layout[r".*merge_\d+/kernel"] = ("model", None, None)
    layout[r".*(gate|up)_\d+/kernel"] = (None, "model")
    layout[r".*down_\d+/kernel"] = ("model", None)
    return layout


TWO_BILLION = partial(transformer, 10, 4096, 16, 10_240, 32_768)
GEMMA_7B = partial(transformer, 28, 3072, 16, 24_576, 256_000)
CASES = {
    "2.1 B, replicated, 8 x 512 tokens": (TWO_BILLION, 8, None),
    "2.1 B, `fsdp`, 8 x 512": (TWO_BILLION, 8, "fsdp"),
    "Gemma 7B's shape, LoRA 4, tensor parallel, 2 x 512": (
        partial(GEMMA_7B, 4),
        2,
        tensor_parallel,
    ),
    "The same, all weights trained, 8 x 512": (GEMMA_7B, 8, tensor_parallel),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=int, nargs="+", metavar="ROW", help="counted from 0")
    rows = parser.parse_args().only or range(len(CASES))
    print("| On v5e-8, in float32 | Verdict | A chip needs | Weights | Optimizer | Seconds |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["NBHELPERS_CACHE_DIR"] = empty_cache
        for name, (build, batch, layout) in (list(CASES.items())[row] for row in rows):
            with contextlib.redirect_stdout(sys.stderr):
                nbhelpers.setup("jax", "cpu", tf_data=False)
                preflight, began = nbhelpers.preflight, time.perf_counter()
                report = preflight(build, "v5e-8", batch, layout=layout, timeout=3600)
                seconds = time.perf_counter() - began
                print(report)
            sizes = (report.hbm_bytes, report.weight_bytes, report.optimizer_bytes)
            cells = [
                name,
                report.verdict,
                *(size_text(size or 0) for size in sizes),
                f"{seconds:.0f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    ours, compiler = (
        resource.getrusage(who).ru_maxrss / 1e6
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(f"\nPeak host memory: {ours:.1f} GB here, and {compiler:.1f} GB in the compiler.")


if __name__ == "__main__":
    main()
