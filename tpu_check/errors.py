"""Errors whose message names a cause and a fix."""


class UsageError(ValueError):
    """An argument, or the model that it names, cannot be checked as it is."""


class BackendError(RuntimeError):
    """Keras is set to a backend that has no route to a TPU here."""
