"""Checks for the lessons' exercises. A check prints its verdict and never stops a notebook."""

import logging
import warnings
from typing import Any

from nbhelpers.errors import ParameterError, import_part, suggestion
from nbhelpers.exercises.marking import Answer, Trial, as_table, hint_for
from nbhelpers.settings import verdicts

__all__ = ["check"]

# A module is imported when it is needed, since a JAX runtime may have no TensorFlow.
_EXERCISES = {
    "on_tensorflow": "squares_on sum_of_squares ported mended_step worst_of_many worker_batches",
    "on_keras": "with_probabilities pipeline in_bfloat16 fixed_batches resume",
    "on_preflight": "made_to_fit one_shape",
    "on_rounding": "look_up",
    "on_tuning": "label_weights best_threshold",
    "on_jax": "split_rows fused both_ways adapt_only my_rows bucketed",
}
_MODULE_OF = {name: module for module, names in _EXERCISES.items() for name in names.split()}
_RETURN_FUNCTIONS = ("mended_step", "worst_of_many")


class _NoAnswer(Exception):
    pass


def check(answer: Answer) -> None:
    """Check an exercise's function, which is recognised by its name. Results record the verdict."""
    name = answer.__name__
    if name not in _MODULE_OF:
        raise ParameterError(f"No exercise is called {name!r}.{suggestion(name, _MODULE_OF)}")
    try_out = getattr(import_part(f"exercises.{_MODULE_OF[name]}", f"the check of {name}"), name)

    def attempt(*arguments: Any) -> Any:
        result = answer(*arguments)
        if result is None or result is ...:
            raise _NoAnswer(
                f"Not attempted yet: make {name} return its answer, and run this cell again."
            )
        is_function = callable(result) and hasattr(result, "__name__")
        if is_function and name not in _RETURN_FUNCTIONS:
            raise _NoAnswer(f"Not yet: that is {result.__name__} itself. Call it, and return that.")
        return result

    trials: list[Trial] = []
    verdict = "Correct!"
    try:
        # A library's warning about a wrong answer would only bury the hint.
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            for trial in try_out(attempt):
                passed = trial.passed
                trials.append(trial)
                if not passed:  # Later trials may rely on this one.
                    verdict = f"Not yet: {trial.hint}"
                    break
    except _NoAnswer as reason:
        verdict = str(reason)
    except Exception as error:
        verdict = f"Not yet: trying {name} raised {hint_for(error)}"
    finally:
        logging.disable(logging.NOTSET)
    verdicts[name] = verdict == "Correct!", verdict
    print(verdict)
    if trials:
        print(as_table(trials))
