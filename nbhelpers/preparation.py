"""A lesson's first step: make the runtime ready before TensorFlow, JAX or Keras is imported."""

import importlib
import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from nbhelpers import environment
from nbhelpers._internals import avoid_fused_attention
from nbhelpers.diagnosis import (
    EXTRAS,
    Diagnosis,
    choose_backend,
    diagnose,
    diagnose_extras,
    jax_route,
    numpy_breaks_tensorflow,
)
from nbhelpers.errors import SetupError, UnavailableError
from nbhelpers.machine import TENSORFLOW_BUILDS, Machine, inspect_machine
from nbhelpers.parameters import DEVICE, TEXT, one_of, require
from nbhelpers.versions import KERAS_HUB_PINS

_MODULE_OF_PACKAGE = dict.fromkeys(TENSORFLOW_BUILDS, "tensorflow") | {
    "protobuf": "google.protobuf",
    "pillow": "PIL",
    "orbax-checkpoint": "orbax.checkpoint",
}
_stale_modules: set[str] = set()  # Remembered, so that running the cell again cannot hide them.


def setup(
    backend: str = "tensorflow",
    device: str = "auto",
    tpu_name: str = "local",
    *,
    tf_data: bool = True,
    extras: Sequence[str] = (),
) -> None:
    """Prepare this runtime for a Keras backend: "tensorflow", "jax" or "auto".

    `device` and `tpu_name` say whether this host's TPU is wanted. With `tf_data=False`, a JAX run
    does without TensorFlow. `extras` names further libraries: "orbax", "grain", "sklearn" and
    "keras_hub". Packages are changed on Colab and Kaggle only; elsewhere the commands are printed.
    On JAX, Keras's flash attention is switched off.
    """
    require("device", device, DEVICE)
    require("tpu_name", tpu_name, TEXT)
    for extra in extras:
        require("Each of extras", extra, one_of(*EXTRAS))
    if "keras_hub" in extras:
        _use_keras_for_hub()
    machine = inspect_machine()
    backend = choose_backend(backend, machine, tpu_name)
    use_chip = device in ("auto", "tpu") and tpu_name == "local"
    found = diagnose(machine, backend, use_chip, tf_data)
    if found.dead_end and (backend, device) == ("tensorflow", "auto"):
        use_chip = False  # Choosing the device will say so, and name the ways onto the chip.
        found = diagnose(machine, backend, use_chip, tf_data)
    if found.dead_end and machine.hosted:
        other_route = f"\n{jax_route()}" if backend == "tensorflow" else ""
        raise SetupError(found.advice() + other_route)
    if found.problems and machine.hosted:
        machine = _mend(machine, found)
        found = diagnose(machine, backend, use_chip, tf_data)
    lacks_tensorflow = (backend == "tensorflow" or tf_data) and not machine.tensorflow_builds
    if lacks_tensorflow or numpy_breaks_tensorflow(machine):
        raise SetupError(found.advice())
    if (missing := diagnose_extras(machine, extras, tpu_name)).problems:
        if not machine.hosted:
            raise UnavailableError(missing.advice())
        machine = _mend(machine, missing)

    plugin_before = os.getenv(environment.PLUGIN_VARIABLES[0])
    environment.prepare(machine, backend, use_chip)
    if "tensorflow" in sys.modules and os.getenv(environment.PLUGIN_VARIABLES[0]) != plugin_before:
        _stale_modules.add("tensorflow")
    if "keras" in sys.modules and sys.modules["keras"].backend.backend() != backend:
        _stale_modules.add("keras")
    if _stale_modules:
        menu = {
            "Colab": "Runtime > Restart session and run all",
            "Kaggle": "Run > Restart & clear cell outputs, then Run all",
        }.get(machine.platform, "Kernel > Restart, then run all cells")
        raise SetupError(
            f"Set-up is done, but {', '.join(sorted(_stale_modules))} was loaded before it and "
            f"cannot be reloaded. Restart once: {menu}."
        )
    warnings.filterwarnings("ignore", "IProgress not found")  # Downloads show a plain bar instead.
    logging.getLogger("tensorflow").addFilter(_is_news)
    chip = f"TPU chip {machine.chip}" if machine.chip else "no TPU chip"
    print(found.advice() or f"Ready for Keras on {backend} ({machine.platform}, {chip}).")
    if backend == "jax" and {"keras", "jax", "scipy"} <= machine.packages.keys():
        _disable_flash_attention("keras_hub" in extras)


def _disable_flash_attention(with_keras_hub: bool) -> None:
    with environment.without_import_banner():
        config = importlib.import_module("keras").config
        if with_keras_hub:
            avoid_fused_attention(importlib.import_module("keras_hub"))
    if config.is_flash_attention_enabled() is not False:
        config.disable_flash_attention()
        print("Flash attention is off, because on a TPU Keras makes it causal when it has no mask.")


def _use_keras_for_hub() -> None:
    """`make` keeps KerasHub's Keras apart, since it cannot load what the course's own has saved."""
    folder = Path(sys.prefix, "keras-for-hub")
    if folder.is_dir() and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        if "keras" in sys.modules:
            _stale_modules.add("keras")
        print(f"Using Keras {KERAS_HUB_PINS['keras']}, which KerasHub needs, in this process only.")


def _is_news(record: logging.LogRecord) -> bool:
    """Drop TensorFlow's chatter about what the lessons do on purpose, and keep its warnings."""
    is_expected = "eagerly has significant overhead" in str(record.msg)
    return record.levelno > logging.INFO and not is_expected


def _mend(before: Machine, found: Diagnosis) -> Machine:
    wanted = ", ".join(found.install + found.install_alone)
    print(*found.problems, f"Installing {wanted}; this can take a few minutes.")
    if found.remove:
        # Remove nothing until its replacement is known to be within reach.
        _pip(before, "install", "--dry-run", *found.install)
    for command in found.pip_commands:
        _pip(before, *command)
    importlib.invalidate_caches()
    after = inspect_machine()
    for package, version in before.packages.items():
        module = _MODULE_OF_PACKAGE.get(package, package.replace("-", "_"))
        if after.packages.get(package) != version and module in sys.modules:
            _stale_modules.add(module)
    return after


def _pip(machine: Machine, *arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--retries=1", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        fix = "Check the network connection"
        if "ResolutionImpossible" in done.stderr:
            fix = "No release suits this runtime's packages. Start a fresh runtime, or an older one"
        elif machine.platform == "Kaggle":
            fix = "Turn on Internet in the notebook's settings (it needs a verified account)"
        raise SetupError(
            f"pip could not {' '.join(arguments)}. {fix}, then run this cell again. "
            f"pip said:\n{done.stderr.strip()[-800:]}"
        )
