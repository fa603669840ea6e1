"""Models of everyday size, each compiled with Adam in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import layers

import nbhelpers

REFERENCE_MODELS = ("small_cnn", "mlp", "wide_cnn", "fashion_cnn", "imdb_lstm")
APPLICATIONS = ("ResNet50", "MobileNetV2", "EfficientNetB0")


def builders() -> dict[str, Callable[[], Any]]:
    def application(name: str) -> Any:
        return getattr(keras.applications, name)(weights=None, classifier_activation=None)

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

    def classifier(shape: tuple[int, ...], *middle: Any) -> Any:
        return keras.Sequential([keras.Input(shape), *middle, layers.Dense(10)])

    def hungry() -> Any:
        wide = [layers.Dense(4096, "tanh") for _ in range(2)]
        return classifier((1024, 128), *wide, layers.GlobalAveragePooling1D())

    def lesson_14s() -> Any:
        blocks = []
        for filters in (16, 32):
            blocks += [layers.Conv2D(filters, 3, 1, "same", activation="relu"), layers.MaxPool2D()]
        return classifier((28, 28, 3), *blocks, layers.Flatten(), layers.Dense(128, "relu"))

    uncompiled: dict[str, Callable[[], Any]] = {
        **{name: partial(nbhelpers.build_model, name) for name in REFERENCE_MODELS},
        **{name: partial(application, name) for name in APPLICATIONS},
        "Transformer, 2 blocks": transformer,
        "Two-tower recommender": two_towers,
        "Small U-Net": segmenter,
        "Bidirectional GRU": lambda: text(layers.Bidirectional(layers.GRU(64))),
        "Text CNN": lambda: text(layers.Conv1D(128, 5), layers.GlobalMaxPooling1D()),
        "awkward": lambda: classifier((28, 28, 1), layers.Flatten(), layers.Dense(1030, "relu")),
        "hungry": hungry,
        "lesson 14's model": lesson_14s,
    }
    return {name: partial(_compiled, build) for name, build in uncompiled.items()}


def _compiled(build: Callable[[], Any]) -> Any:
    net = build()
    binary = net.output_shape[-1] == 1
    loss = keras.losses.BinaryCrossentropy if binary else keras.losses.SparseCategoricalCrossentropy
    net.compile("adam", loss(from_logits=True))
    return net
