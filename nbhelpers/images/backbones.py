"""The pretrained networks of `keras.applications`."""

import inspect
import os
import sys
from typing import Any

import keras

from nbhelpers.errors import ParameterError
from nbhelpers.parameters import one_of, require


def backbones() -> dict[str, Any]:
    return dict(inspect.getmembers(keras.applications, inspect.isfunction))


def build_backbone(name: str, weights: str, image_shape: tuple[int, ...]) -> tuple[Any, Any]:
    """A `keras.applications` network without its head, and the preprocessing that it expects.

    `weights` is "imagenet" or a file. The preprocessing takes pixels from 0 to 255.
    """
    known = backbones()
    require("model", name, one_of(*known))
    weights = os.path.expanduser(weights)
    if weights != "imagenet" and not os.path.isfile(weights):
        raise ParameterError(f"backbone_weights must be 'imagenet' or a file, not {weights!r}.")
    try:
        backbone = known[name](
            include_top=False, weights=weights, input_shape=image_shape, pooling="avg"
        )
    except Exception as error:  # A failed download raises a plain Exception.
        raise ParameterError(
            f"Cannot build {name} for {image_shape} images from {weights!r}. 'imagenet' needs the "
            "internet, a file must be saved from this network with include_top=False, and "
            f"image_size must be large enough. Keras said: {str(error)[:300]}"
        ) from error
    return backbone, sys.modules[known[name].__module__].preprocess_input
