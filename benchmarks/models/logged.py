"""Models whose training other people logged on Kaggle's TPUs, rebuilt from their notebooks."""

from typing import Any

import keras
from keras import layers, ops

from benchmarks.models.published import RESNET_BLOCKS

XLM_R_WORDS, GPT_2_WORDS = 250_002, 50_257
DROPOUT = 0.1


def _embedded(tokens: Any, table: Any) -> Any:
    length = tokens.shape[1]
    places = ops.zeros_like(tokens) + ops.arange(length, dtype="int32")
    return table(tokens) + layers.Embedding(length, table.output_dim)(places)


def _fed_forward(x: Any) -> Any:
    return layers.Dense(x.shape[-1])(layers.Dense(4 * x.shape[-1], "gelu")(x))


def encoder(depth: int, width: int, length: int, words: int = XLM_R_WORDS) -> Any:
    """BERT's layers, which XLM-R shares, under one logit."""
    tokens = keras.Input((length,), dtype="int32")
    x = _embedded(tokens, layers.Embedding(words, width))
    x = layers.Dropout(DROPOUT)(layers.LayerNormalization()(x))
    for _ in range(depth):
        attended = layers.MultiHeadAttention(width // 64, 64, dropout=DROPOUT)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(DROPOUT)(attended))
        x = layers.LayerNormalization()(x + layers.Dropout(DROPOUT)(_fed_forward(x)))
    model = keras.Model(tokens, layers.Dense(1)(x[:, 0]))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def _attended_as_in_flax(x: Any) -> Any:
    """Keras's own layer would take the softmax in float32."""
    _, length, width = x.shape
    query, key, value = (
        layers.EinsumDense("btc,chd->bthd", (length, width // 64, 64))(x) for _ in range(3)
    )
    scores = ops.einsum("bthd,bshd->bhts", query / 8, key)
    weights = ops.softmax(ops.where(ops.tri(length, dtype="bool"), scores, -1e30))
    attended = ops.einsum("bhts,bshd->bthd", weights, value)
    return layers.EinsumDense("bthd,hdc->btc", (length, width))(attended)


def gpt_2(depth: int = 12, width: int = 768, length: int = 1024) -> Any:
    """The notebook's step leaves its dropout switched off."""
    keras.config.set_dtype_policy("mixed_bfloat16")
    tokens = keras.Input((length,), dtype="int32")
    x = _embedded(tokens, table := layers.ReversibleEmbedding(GPT_2_WORDS, width))
    for _ in range(depth):
        x += _attended_as_in_flax(layers.LayerNormalization()(x))
        x += _fed_forward(layers.LayerNormalization()(x))
    model = keras.Model(tokens, table(layers.LayerNormalization()(x), reverse=True))
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    keras.config.set_dtype_policy("float32")
    return model


def _with_head(images: Any, features: Any, classes: int) -> Any:
    model = keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(features)))
    model.compile("adam", keras.losses.CategoricalCrossentropy(from_logits=True))
    return model


def classifier(application: str, side: int, classes: int) -> Any:
    """One of `keras.applications`, under one dense layer."""
    options = {"include_top": False, "weights": None, "input_shape": (side, side, 3)}
    base = getattr(keras.applications, application)(**options)
    return _with_head(base.input, base.output, classes)


def preactivation_resnet(depth: int, side: int) -> Any:
    """It strides in the first block of a stage, where Keras's ResNet152V2 does in the last."""

    def activated(x: Any) -> Any:
        return ops.relu(layers.BatchNormalization()(x))

    def convolved(x: Any, filters: int, size: int = 1, stride: int = 1) -> Any:
        return layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)

    images = keras.Input((side, side, 3))
    x = convolved(layers.BatchNormalization(scale=False)(images), 64, 7, 2)
    x = layers.MaxPooling2D(3, 2, "same")(activated(x))
    for stage, blocks in enumerate(RESNET_BLOCKS[depth]):
        filters = 64 * 2**stage
        for block in range(blocks):
            start, stride = activated(x), 2 if stage and not block else 1
            shortcut = x if block else convolved(start, 4 * filters, 1, stride)
            x = convolved(activated(convolved(start, filters)), filters, 3, stride)
            x = shortcut + convolved(activated(x), 4 * filters)
    return _with_head(images, activated(x), 2)
