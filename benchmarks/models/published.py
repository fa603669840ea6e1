"""Models that other people have timed on TPUs, rebuilt in Keras from their descriptions."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

RESNET_BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def _convolved(x: Any, filters: int, size: int, stride: int = 1, relu: bool = True) -> Any:
    decay = keras.regularizers.L2(5e-5)
    x = layers.Conv2D(filters, size, stride, "same", use_bias=False, kernel_regularizer=decay)(x)
    x = layers.BatchNormalization()(x)
    return ops.relu(x) if relu else x


def resnet(depth: int, side: int, policy: str, rs: bool = False) -> Any:
    """ResNet v1.5, which strides in its 3 x 3 convolutions, or with `rs` ResNet-RS."""
    keras.config.set_dtype_policy(policy)
    x = images = keras.Input((side, side, 3), dtype=keras.config.dtype_policy().compute_dtype)
    if rs:
        for filters, stride in ((32, 2), (32, 1), (64, 1), (64, 2)):
            x = _convolved(x, filters, 3, stride)
    else:
        x = layers.MaxPooling2D(3, 2, "same")(_convolved(x, 64, 7, 2))
    for stage, blocks in enumerate(RESNET_BLOCKS[depth]):
        filters = 64 * 2**stage
        for block in range(blocks):
            shortcut, stride = x, 2 if stage and not block else 1
            if not block:
                pooled = layers.AveragePooling2D(2, 2, "same")(x) if rs and stride == 2 else x
                shortcut = _convolved(pooled, 4 * filters, 1, 1 if rs else stride, relu=False)
            x = _convolved(_convolved(x, filters, 1), filters, 3, stride)
            x = _convolved(x, 4 * filters, 1, relu=False)
            if rs:  # Squeeze and excitation.
                summary = layers.GlobalAveragePooling2D(keepdims=True)(x)
                gate = layers.Conv2D(filters, 1, activation="relu")(summary)
                x = x * layers.Conv2D(4 * filters, 1, activation="sigmoid")(gate)
            x = ops.relu(x + shortcut)
    x = layers.GlobalAveragePooling2D()(x)
    x = layers.Dropout(0.25)(x) if rs else x
    model = keras.Model(images, layers.Dense(1000, dtype="float32")(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True), loss)
    keras.config.set_dtype_policy("float32")
    return model


def efficientnet_b6(side: int) -> Any:
    keras.config.set_dtype_policy("mixed_bfloat16")
    options = {"weights": None, "classifier_activation": None, "input_shape": (side, side, 3)}
    model = keras.applications.EfficientNetB6(**options)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.RMSprop(momentum=0.9), loss)
    keras.config.set_dtype_policy("float32")
    return model


def product(side: int) -> dict[str, Any]:
    """Preflight's arguments for one product of two square matrices."""
    square = np.broadcast_to(np.zeros((), "bfloat16"), (side, side))
    step = partial(lambda right, left: left.astype(right.dtype) @ right, square)
    return {"model": step, "data": square}


def _normed(x: Any) -> Any:
    return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-6)


def _rotated(x: Any) -> Any:
    half = x.shape[-1] // 2
    rates = 10_000.0 ** (-ops.arange(half, dtype="float32") / half)
    angles = ops.outer(ops.arange(x.shape[1], dtype="float32"), rates)[:, None]
    cos, sin = ops.cast(ops.cos(angles), x.dtype), ops.cast(ops.sin(angles), x.dtype)
    first, second = x[..., :half], x[..., half:]
    return ops.concatenate([first * cos + second * sin, second * cos - first * sin], -1)


class Block(layers.Layer):
    """Causal attention over a window, computed in full and masked, and a squared-ReLU MLP."""

    def __init__(self, heads: int, window: int) -> None:
        super().__init__()
        self.heads, self.window = heads, window

    def build(self, shape: Any) -> None:
        width = shape[-1]
        split = (self.heads, width // self.heads)
        self.query, self.key, self.value = (self.add_weight((width, *split)) for _ in range(3))
        self.merge = self.add_weight((*split, width))
        self.up, self.down = (
            self.add_weight((width, 4 * width)),
            self.add_weight((4 * width, width)),
        )
        self.mix = self.add_weight((2,), "ones")

    def call(self, x: Any, embedded: Any) -> Any:
        kernels = (self.query, self.key, self.value)
        query, key, value = (ops.einsum("btc,chd->bthd", _normed(x), each) for each in kernels)
        query, key = _normed(_rotated(query)), _normed(_rotated(key))
        scores = ops.einsum("bthd,bshd->bhts", query, key) * query.shape[-1] ** -0.5
        back = ops.arange(x.shape[1])[:, None] - ops.arange(x.shape[1])
        scores = ops.where((back >= 0) & (back < self.window), scores, -1e30)
        attended = ops.einsum("bhts,bshd->bthd", ops.softmax(scores), value)
        x = (
            self.mix[0] * x
            + self.mix[1] * embedded
            + ops.einsum("bthd,hdc->btc", attended, self.merge)
        )
        return x + ops.matmul(ops.square(ops.relu(ops.matmul(_normed(x), self.up))), self.down)


def gpt(depth: int = 16, width: int = 1024, length: int = 2048, words: int = 32_768) -> Any:
    """tpuchat's GPT by default. Its float32 learning rate turns all of it into float32."""
    tokens = keras.Input((length,), dtype="int32")
    x = embedded = _normed(layers.Embedding(words, width)(tokens))
    for number in range(1, depth + 1):
        x = Block(width // 128, length // 2 if number % 4 else length)(x, embedded)
    logits = 15 * ops.tanh(layers.Dense(words, use_bias=False)(_normed(x)) / 15)
    model = keras.Model(tokens, logits)
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
