"""Errors whose message names a cause and a fix."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class ExplainedError(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython's hook: show the explanation, without a stack trace to bury it."""
        return [f"{type(self).__name__}: {self}"]


class SetupError(ExplainedError, RuntimeError):
    """The machine or its packages cannot do what was asked."""


class UnavailableError(SetupError):
    """An optional package or a download is out of reach. A run of all lessons skips this one."""


class ParameterError(ExplainedError, ValueError):
    """A parameter or argument has a value that cannot work."""


class DataError(ExplainedError, ValueError):
    """Data is missing, unreadable or too short."""


class CheckpointError(ExplainedError, RuntimeError):
    """A checkpoint cannot be written, or must not be restored."""


class ProcessError(ExplainedError, RuntimeError):
    """A child process failed, or took too long."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a misspelt one, or nothing."""
    near = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def import_part(module: str, wanted_for: str) -> ModuleType:
    """Import a module of this package, which an upload for Colab or Kaggle may not carry."""
    try:
        return importlib.import_module(f"nbhelpers.{module}")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith(("nbhelpers", "tpu_check")):
            raise
        raise SetupError(
            f"This notebook carries only the helpers that its lesson uses, and not {wanted_for}. "
            "Export it again with `nbhelpers export DIR --all-helpers`."
        ) from None
