"""A lesson's parameters, checked and resolved."""

import contextlib
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbhelpers import backends
from nbhelpers._errors import ParameterError, SetupError, suggestion
from nbhelpers.backends import devices
from nbhelpers.lesson import course, notebook
from nbhelpers.lesson.comparison import read_results
from nbhelpers.lesson.parameters import ONLY_BY_NAME, OPTIONAL_TEXT, RULES, check_parameters
from nbhelpers.runtime import environment, ownership
from nbhelpers.runtime.machine import find_chip, inspect_machine
from nbhelpers.runtime.outputs import PREVIOUS_RESULTS, RESULTS, Outputs
from nbhelpers.runtime.setup import setup

DEFAULTS: dict[str, Any] = {
    "device": "auto",
    "tpu_name": "local",
    "replicas": 8,
    "preset": "auto",
    "seed": 0,
    "output_dir": "outputs",
}
_owned: list[ownership.Claim] = []  # The latest output folder's, and no earlier one's.
verdicts: dict[str, tuple[bool, str]] = {}  # Whether each exercise passed, and what it was told.


@dataclass(frozen=True)
class Settings:
    lesson: str
    device: str  # Never "auto".
    preset: str  # Never "auto".
    folder: Path
    parameters: dict[str, Any]  # As they were given.
    backend: str = "tensorflow"  # Never "auto".
    # What an earlier run left in the folder, and when it wrote each.
    leftovers: Mapping[Path, int] = field(default_factory=dict, repr=False, compare=False)
    namespace: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    live: tuple[str, ...] = field(default=(), repr=False, compare=False)  # These may change.
    notebook: str = field(default="", repr=False, compare=False)  # Its file's name, if known.
    injected: tuple[str, ...] = field(default=(), repr=False, compare=False)  # By papermill.

    @property
    def draft(self) -> Path:
        """Where a run writes its model and other files. `save_results` puts them in `folder`."""
        (draft := Outputs(self.folder).draft).mkdir(exist_ok=True)
        return draft

    def check_current(self) -> None:
        """Refuse to go on with parameters that the notebook has changed since `start` read them."""
        watched = (self.parameters.keys() & self.namespace).difference(self.live)
        declared = {name: self.namespace[name] for name in watched}
        for name, value in _plain(declared).items():
            is_a_setting = RULES[name].accepts(value)  # And not, say, a reader's own `model`.
            if is_a_setting and value != self.parameters[name]:
                raise ParameterError(
                    f"{name} was {self.parameters[name]!r} when the set-up cell ran, and is now "
                    f"{value!r}. Run the set-up cell again, and then every cell after it."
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
        return dict(backends.current().CPU_EXPORT_OPTIONS)

    def new_folder(self, name: str) -> Path:
        """An empty, numbered folder, so that a run neither reuses nor deletes an earlier one's."""
        number = 1
        while (folder := self.folder / f"{name}-{number}").exists():
            number += 1
        folder.mkdir()
        return folder


def start(lesson: str, namespace: Mapping[str, Any]) -> Settings:
    """`setup` and `configure` in one, before TensorFlow, JAX or Keras is imported.

    Of `namespace`, which is usually `globals()`, only the parameters that this lesson declares are
    read. A notebook of another name has those of lesson 7.
    """
    needs = course.LESSONS.get(lesson, course.LESSONS["07_input_pipeline"])
    declared = [*course.COMMON, *needs.parameters, *([] if needs.backend else ["backend"])]
    values = DEFAULTS | _plain({name: namespace[name] for name in declared if name in namespace})
    _begin_run(lesson, values["output_dir"])  # First, so that no failure leaves old results.
    notebook.watch_checks(namespace)
    injected = tuple(notebook.injected_names(namespace))
    check_parameters(values)  # Before anything is installed.
    for name in injected:
        if name in RULES and values.get(name) == "None":
            raise ParameterError(f"{name} is the text 'None'. In a YAML file, write null.")
    for name in course.NUMBERS:
        if name in needs.live and values.get(name, 0) is None:
            raise ParameterError(
                f"{name} cannot be None in {lesson}. Give a number, or leave it out."
            )
    backend, replicas = needs.backend or values.get("backend", "auto"), values["replicas"]
    is_quickstart = lesson == "00_quickstart"  # Its program takes every device.
    if is_quickstart:
        os.environ["JAX_NUM_CPU_DEVICES"] = str(replicas)
    setup(backend, values["device"], values["tpu_name"], tf_data=needs.tf_data, extras=needs.extras)
    settings = configure(lesson, **values)
    if settings.backend == "jax":  # Lessons take its devices directly, so check them now.
        wanted = replicas if is_quickstart else max(replicas, environment.DEMONSTRATION_REPLICAS)
        backends.current().require_cpu_devices(wanted, exactly=is_quickstart)
    return replace(settings, namespace=namespace, live=needs.live, injected=injected)


def configure(
    lesson: str, namespace: Mapping[str, Any] | None = None, **parameters: Any
) -> Settings:
    """Check a lesson's parameters, choose the device and make the output folder.

    Pass the parameters by name. A `namespace`, such as `globals()`, also works, but then any
    variable that shares a parameter's name is taken for one.
    """
    for name in parameters.keys() - RULES:
        raise ParameterError(f"No parameter is called {name!r}.{suggestion(name, RULES)}")
    readable = RULES.keys() - ONLY_BY_NAME
    found = {name: value for name, value in (namespace or {}).items() if name in readable}
    values = _plain(DEFAULTS | found | parameters)
    check_parameters(values)
    backend = backends.name()
    if values.get("backend", "auto") not in ("auto", backend):
        raise SetupError(
            f"backend={values['backend']!r}, but this process is set up for {backend}. Restart the "
            "kernel, and pass backend to nbhelpers.setup()."
        )
    if any(str(value).startswith("gs://") for value in values.values()):
        environment.allow_cloud_credentials()
    outputs = _begin_run(lesson, values["output_dir"])
    folder = outputs.folder
    if folder.name != lesson and not os.getenv(ownership.RUN_FOLDER):
        print(f"Another notebook has used the folder {lesson}, so this one writes to {folder}.")

    on_jax = course.JAX_COUNTERPARTS.get(lesson)
    device = devices.choose_device(values["device"], values["tpu_name"], values["replicas"], on_jax)
    preset = values["preset"]
    if preset == "auto":
        preset = "quick" if device == "cpu" else "full"
    tables = folder / "predictions.csv", folder / "submission.csv"
    leftovers = {file: file.stat().st_mtime_ns for file in tables if file.exists()}
    return Settings(
        folder.name, device, preset, folder, values, backend, leftovers, notebook=outputs.notebook
    )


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
    is_taken = _notebook_in(output_dir / lesson) not in (None, name)
    if name != lesson and (is_taken or _notebook_in(output_dir / name) == name):
        return Outputs(output_dir / name, name)
    return Outputs(output_dir / lesson, name)


def _notebook_in(folder: Path) -> str | None:
    for name in (RESULTS, PREVIOUS_RESULTS):
        with contextlib.suppress(ValueError):
            return read_results(folder / name).get("notebook")
    return None


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    for name, value in values.items():
        if isinstance(value, os.PathLike):
            values[name] = os.fspath(value)
        elif name in OPTIONAL_TEXT and isinstance(value, str) and not value:
            values[name] = None
        elif name in ("learning_rate", "min_accuracy") and isinstance(value, str):
            with contextlib.suppress(ValueError):  # papermill's YAML takes 1e-3 for text.
                values[name] = float(value)
    return values
