"""A run's settings: its runtime's parameters, checked and resolved, and its folder."""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbhelpers import devices, environment, notebook, ownership
from nbhelpers.errors import ParameterError, SetupError
from nbhelpers.machine import find_chip, inspect_machine
from nbhelpers.outputs import RESULTS, Outputs, last_results, read_results
from nbhelpers.parameters import RUNTIME, check_parameters, check_types, plain
from nbhelpers.preparation import setup

_owned: list[ownership.Claim] = []  # The latest output folder's, and no earlier one's.
verdicts: dict[str, tuple[bool, str]] = {}  # Whether each exercise passed, and what it was told.


@dataclass(frozen=True)
class Settings:
    lesson: str
    backend: str  # Never "auto".
    device: str  # Never "auto".
    preset: str  # Never "auto".
    platform: str  # "Colab", "Kaggle", "TPU VM" or "local".
    folder: Path
    parameters: dict[str, Any]  # The runtime's, as they were given.
    namespace: Mapping[str, Any] = field(repr=False, compare=False)
    notebook: str = field(repr=False, compare=False)  # Its file's name, if that is known.

    @property
    def draft(self) -> Path:
        """Where a run writes its model and other files. `save_results` puts them in `folder`."""
        (draft := Outputs(self.folder).draft).mkdir(exist_ok=True)
        return draft

    def check_current(self) -> None:
        """Refuse to go on if the notebook has since asked for another runtime."""
        for name in self.parameters.keys() - {"seed"}:  # A training cell reads that one itself.
            before, now = self.parameters[name], plain(self.namespace.get(name))
            if type(now) is type(before) and now != before:
                restart = "Restart the kernel. " * (name in ("backend", "device", "tpu_name"))
                raise ParameterError(
                    f"{name} was {before!r} when the set-up cell ran, and is now {now!r}. "
                    f"{restart}Run the set-up cell again, and then every cell after it."
                )

    def connect(self) -> Any:
        """The strategy for the device that was chosen, as `nbhelpers.connect` describes it."""
        self.check_current()
        return devices.strategy_for(
            self.device, self.parameters["tpu_name"], self.parameters["replicas"]
        )

    @property
    def chip(self) -> str | None:
        """The generation of the TPU that this run uses, if it uses one."""
        return find_chip() if self.device == "tpu" else None

    def tpu_slice(self, replicas: int) -> str:
        """Preflight's name for this run's chips, or Colab's "v5e-1" if it has none that we know."""
        chip = self.chip
        cores_in_a_replica = {"v4": 2, "v5p": 2, "v5e": 1, "v6e": 1, "TPU7x": 1}.get(chip or "")
        return f"{chip}-{cores_in_a_replica * replicas}".lower() if cores_in_a_replica else "v5e-1"

    @property
    def cpu_export_options(self) -> dict[str, Any]:
        """Arguments for `model.export`, to write a SavedModel for a CPU even beside a TPU."""
        for_jax = {"native_serialization_platforms": ("cpu",), "with_gradient": False}
        return {"jax2tf_kwargs": for_jax} if self.backend == "jax" else {}

    def new_folder(self, name: str) -> Path:
        """An empty, numbered folder, so that a run neither reuses nor deletes an earlier one's."""
        number = 1
        while (folder := self.folder / f"{name}-{number}").exists():
            number += 1
        folder.mkdir()
        return folder


def start(
    lesson: str,
    namespace: Mapping[str, Any],
    *,
    backend: str | None = None,
    extras: Sequence[str] = (),
    tf_data: bool = True,
    on_jax: str | None = None,
    spare_devices: bool = True,
) -> Settings:
    """Prepare the runtime, choose the device and make the run's folder, before Keras is imported.

    `namespace` is the notebook's `globals()`. Only the runtime's parameters are kept from it.
    `backend` is for a lesson that has no such parameter. `extras` and `tf_data` are as for `setup`.
    `on_jax` names the lesson to take where TensorFlow cannot drive the chip. With `spare_devices`,
    JAX gets eight logical CPU devices for demonstrations, even if `replicas` is lower.
    """
    given = {name: plain(namespace.get(name, default)) for name, default in RUNTIME.items()}
    given["backend"] = backend or given["backend"]
    outputs = _begin_run(lesson, given["output_dir"])  # First, so that no failure leaves results.
    notebook.watch_checks(namespace)
    notebook.injected_names(namespace)
    check_parameters({**namespace, **given})  # Before anything is installed.
    check_types(namespace, namespace.get("__annotations__", {}))
    if not backend and "backend" not in namespace:
        notebook.refuse_if_written_for_jax(lesson)

    device, tpu_name, replicas = given["device"], given["tpu_name"], given["replicas"]
    if not spare_devices:
        os.environ["JAX_NUM_CPU_DEVICES"] = str(replicas)
    setup(given["backend"], device, tpu_name, tf_data=tf_data, extras=extras)
    if any(text.startswith("gs://") for text in notebook.texts_in(namespace)):
        environment.allow_cloud_credentials()
    device = devices.choose_device(device, tpu_name, replicas, on_jax)
    if devices.backend_name() == "jax":  # Lessons take its devices directly, so check them now.
        wanted = max(replicas, environment.DEMONSTRATION_REPLICAS) if spare_devices else replicas
        devices.backend_devices().require_cpu_devices(wanted, exactly=not spare_devices)

    folder, preset = outputs.folder, given["preset"]
    if folder.name != lesson and not os.getenv(ownership.RUN_FOLDER):
        print(f"Another notebook has used the folder {lesson}, so this one writes to {folder}.")
    had = last_results(folder).get("device", "cpu")
    if (given["device"], device) == ("auto", "cpu") and had != "cpu":
        raise SetupError(
            f"The last run in {folder} had a {had.upper()}, and this one has only the CPU. Get the "
            'accelerator back, or set device to "cpu" to go on without it.'
        )
    if preset == "auto":
        preset = "quick" if device == "cpu" else "full"
    where = devices.backend_name(), device, preset, inspect_machine().platform, folder
    return Settings(folder.name, *where, given, namespace, outputs.notebook)


def _begin_run(lesson: str, output_dir: str) -> Outputs:
    """Own the run's folder, and put an earlier run's results aside."""
    check_parameters({"output_dir": output_dir})
    if "://" in output_dir:
        raise ParameterError("output_dir must be a local folder. checkpoint_dir can be a bucket.")
    outputs = _outputs_for(lesson, Path(output_dir).expanduser())
    if_in_use = "Shut down its kernel, or set another output_dir."
    claim = ownership.claim_output(outputs.folder, "Set another output_dir.", if_in_use)
    if (results := outputs.folder / RESULTS).exists():
        try:
            read_results(results)
        except ValueError as error:
            raise ParameterError(
                f"The run would overwrite {results}, and {error}. Set another output_dir."
            ) from error
    if claim not in _owned:
        weakref.finalize(claim, replace(outputs, folder=outputs.folder.resolve()).tidy)
    _owned[:] = [claim]
    outputs.begin()
    verdicts.clear()
    return outputs


def _outputs_for(lesson: str, output_dir: Path) -> Outputs:
    """The lesson's folder, unless it is another notebook's. A copy then gets one of its own."""
    if given := Path(os.getenv(ownership.RUN_FOLDER, "")).name:
        return Outputs(output_dir / given, given)
    name = notebook.file_stem()
    if not name or inspect_machine().hosted:  # Kaggle gives every notebook the same name.
        name = lesson
    is_taken = last_results(output_dir / lesson).get("notebook") not in (None, name)
    if name != lesson and (is_taken or last_results(output_dir / name).get("notebook") == name):
        return Outputs(output_dir / name, name)
    return Outputs(output_dir / lesson, name)
