"""The optimizer that some stored `.keras` files name. Its registered name must never change."""

import keras


@keras.saving.register_keras_serializable(package="nbhelpers")
class FusedAdam(keras.optimizers.Adam):
    """Keras's Adam. Mention `nbhelpers.FusedAdam` before you load a model that names it."""
