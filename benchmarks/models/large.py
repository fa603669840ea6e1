"""Decoders of billions of parameters."""

from functools import partial
from typing import Any

import keras
from keras import layers, ops


def transformer(depth: int, width: int, heads: int, hidden: int, words: int, lora: int = 0) -> Any:
    """A decoder as Gemma builds one: heads of 256, a gated MLP, and one table for in and out."""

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
    layout = keras.distribution.LayoutMap(mesh)
    layout[r".*table/embeddings"] = ("model", None)
    layout[r".*(query|key|value)_\d+/kernel"] = (None, "model", None)
    layout[r".*merge_\d+/kernel"] = ("model", None, None)
    layout[r".*(gate|up)_\d+/kernel"] = (None, "model")
    layout[r".*down_\d+/kernel"] = ("model", None)
    return layout


TWO_BILLION = partial(transformer, 10, 4096, 16, 10_240, 32_768)
GEMMA_7B = partial(transformer, 28, 3072, 16, 24_576, 256_000)
