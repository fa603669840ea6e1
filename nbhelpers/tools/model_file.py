"""`nbhelpers preflight`: load a .keras file safely, and check it."""

import contextlib
import json
import os
import runpy
import sys
import zipfile
from pathlib import Path
from typing import Any

from nbhelpers import environment
from nbhelpers.diagnosis import choose_backend
from nbhelpers.errors import ParameterError
from nbhelpers.machine import inspect_machine
from tpu_check.errors import UsageError
from tpu_check.report import Report
from tpu_check.targets import find_target


def main(as_json: bool, **options: Any) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # Progress must not end up in the JSON.
        report = _check(**options)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    return 0 if report.ok else 3 if report.verdict == "not checked" else 1


def _check(
    path: Path, tpu: str, imports: list[Path], loss: Any, optimizer: Any, **options: Any
) -> Report:
    try:
        find_target(tpu, "--tpu")  # Now, and not after Keras has loaded.
    except UsageError as error:
        raise ParameterError(str(error)) from None
    # Only .keras has a safe mode: the older .h5 format runs whatever code it holds.
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise ParameterError(f"{path} is not a .keras file. Write one with model.save('m.keras').")
    machine = inspect_machine()
    only_jax = not machine.tensorflow_builds and not os.getenv("KERAS_BACKEND")
    variables = environment.cpu_only("jax" if only_jax else choose_backend("auto", machine))
    os.environ.clear()
    os.environ.update(variables)
    with environment.without_import_banner():
        import keras

    from nbhelpers.optimizers import FusedAdam  # noqa: F401  Stored models may name it.
    from nbhelpers.preflights import preflight

    defined = {name: value for file in imports for name, value in _run(file).items()}
    custom = {name: value for name, value in defined.items() if callable(value) and name[0] != "_"}
    try:
        model = keras.saving.load_model(path, custom, safe_mode=True)
    except Exception as error:  # Keras raises many kinds for a file that it cannot rebuild.
        raise ParameterError(
            f"Keras cannot load {path} in safe mode. For custom layers, name the file that defines "
            "them with --import FILE.py. For lambdas, call nbhelpers.preflight(model) from Python. "
            f"Keras said: {str(error)[:400]}"
        ) from error
    if not model.compiled and not loss:
        raise ParameterError(
            f"{path} was saved without compile(). Say how it is trained, as in: --loss "
            "sparse_categorical_crossentropy --optimizer adam"
        )
    if loss or optimizer:
        try:
            model.compile(
                keras.optimizers.get(optimizer or getattr(model, "optimizer", None) or "adam"),
                keras.losses.get(custom.get(loss, loss)) if loss else model.loss,
            )
        except (ValueError, TypeError) as error:
            raise ParameterError(f"--loss and --optimizer take Keras's names. {error}") from error
    return preflight(model, tpu, **options)


def _run(file: Path) -> dict[str, Any]:
    """Run a reader's file as an import would, which leaves out its `__main__` block."""
    sys.path.insert(0, str(file.resolve().parent))
    try:
        return runpy.run_path(str(file), run_name=file.stem)
    except Exception as error:  # The reader's own code.
        raise ParameterError(f"--import {file} failed. {type(error).__name__}: {error}") from error
