"""Errors whose message names a cause and a fix."""


class UsageError(ValueError):
    """An argument, or the model that it names, cannot be checked as it is."""


class MismatchError(UsageError):
    """A step fails on its batch, as it would in `fit`."""

    cause = ""  # What the step's own exception said.


class ConfinementError(UsageError):
    """This machine cannot keep a rehearsed script from changing files and using the network."""


class BackendError(RuntimeError):
    """Keras, as it is set up or installed here, cannot be checked."""


class VersionError(BackendError):
    """The installed Keras, JAX or TensorFlow lacks a private name that this package needs."""
