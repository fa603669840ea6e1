"""The reference models. Each returns logits; image models take 0 to 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import layers

from nbhelpers.parameters import one_of, require


def _image_classifier(batch_size: int | None, *body: Any) -> list[Any]:
    # The logits stay float32 under mixed precision, so that the loss is computed accurately.
    return [keras.Input((28, 28, 1), batch_size), *body, layers.Dense(10, dtype="float32")]


def _mlp(batch_size: int | None) -> list[Any]:
    hidden = [layers.Dense(units, "relu") for units in (512, 256, 128, 64)]
    return _image_classifier(batch_size, layers.Flatten(), *hidden)


def _small_cnn(batch_size: int | None) -> list[Any]:
    blocks = []
    for filters in (16, 32):
        blocks += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return _image_classifier(batch_size, *blocks, layers.Flatten(), layers.Dense(128, "relu"))


def _wide_cnn(batch_size: int | None) -> list[Any]:
    convolutions = [layers.Conv2D(256, 3, activation="relu") for _ in range(2)]
    hidden = [layers.Dense(units, "relu") for units in (256, 128)]
    return _image_classifier(batch_size, *convolutions, layers.Flatten(), *hidden)


def _fashion_cnn(batch_size: int | None, full: bool) -> list[Any]:
    blocks = []
    for filters in (64, 128, 256) if full else (16, 32):
        blocks += [
            # A short run needs moving averages that catch up quickly.
            layers.BatchNormalization(momentum=0.99 if full else 0.9),
            layers.Conv2D(filters, 5 if full else 3, padding="same", activation="elu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25 if full else 0.1),
        ]
    head = [layers.Dense(256 if full else 64, "elu"), layers.Dropout(0.5 if full else 0.2)]
    return _image_classifier(batch_size, *blocks, layers.Flatten(), *head)


def _lstm(batch_size: int | None, length: int, words: int, width: int, units: int) -> list[Any]:
    tokens = keras.Input((length,), batch_size, dtype="int32")
    return [tokens, layers.Embedding(words, width), layers.LSTM(units), layers.Dense(1)]


MODELS: dict[str, Callable[[int | None], list[Any]]] = {
    "small_cnn": _small_cnn,
    "mlp": _mlp,
    "wide_cnn": _wide_cnn,
    "fashion_cnn_small": partial(_fashion_cnn, full=False),
    "fashion_cnn": partial(_fashion_cnn, full=True),
    "imdb_lstm_small": partial(_lstm, length=100, words=5_000, width=32, units=16),
    "imdb_lstm": partial(_lstm, length=500, words=10_000, width=128, units=32),
}


def build_model(name: str, batch_size: int | None = None) -> Any:
    """Build a reference model. `batch_size` goes into its `Input`; None leaves it open."""
    require("model", name, one_of(*MODELS))
    return keras.Sequential(MODELS[name](batch_size), name=name)
