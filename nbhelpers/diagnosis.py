"""What stands between a machine and a Keras backend, and what would mend it. Changes nothing."""

import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

from nbhelpers.machine import Machine
from nbhelpers.parameters import BACKEND, one_of, require
from nbhelpers.versions import (
    BOUNDS,
    KERAS_HUB_NEEDS,
    KERAS_HUB_PINS,
    LAST_TENSORFLOW_THAT_IT_BREAKS,
    LEAST_KERAS,
    METADATA_FOR_PROTOBUF_5,
    NUMPY_THAT_BREAKS_TENSORFLOW,
    TPU_NAME_NEEDS,
    TPU_TENSORFLOW,
    WORKING_TPU_TENSORFLOWS,
    bounded,
)

# pip upgrades any of these to suit a new package, even if that breaks TensorFlow or libtpu.
HELD = ("keras", "numpy", "protobuf", "jax")
PACKAGE_OF_EXTRA = {"orbax": "orbax-checkpoint", "grain": "grain", "sklearn": "scikit-learn"}
EXTRAS = (*PACKAGE_OF_EXTRA, "keras_hub")

ONLY_FOR_JAX = ("TPU7x", "TPU8i", "TPU8t")  # They are newer than TensorFlow's last build for TPUs.


@dataclass
class Diagnosis:
    problems: list[str] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    install: list[str] = field(default_factory=list)
    install_alone: list[str] = field(default_factory=list)  # Without their dependencies.
    dead_end: str | None = None  # Set when no install can help; says what to do instead.

    def need(self, problem: str, *requirements: str) -> None:
        self.problems.append(problem)
        self.install += [name for name in requirements if name not in self.install]

    def hold_the_rest(self, machine: Machine) -> None:
        """Make pip choose releases that suit this machine, instead of changing it to suit them."""
        if not self.install:
            return
        asked = {re.split(r"[^\w-]", requirement)[0] for requirement in self.install}
        held = {name: machine.packages[name] for name in HELD if name in machine.packages}
        if not machine.hosted and machine.release("numpy") < (2,):
            held.pop("numpy", None)  # No jax that we support runs on it.
        self.install += [f"{name}=={held[name]}" for name in held if name not in asked]
        if "numpy" not in {*asked, *held}:
            self.install += bounded("numpy")

    @property
    def pip_commands(self) -> list[list[str]]:
        commands = {
            ("uninstall", "-y"): self.remove,
            ("install",): self.install,
            ("install", "--no-deps"): self.install_alone,
        }
        return [[*command, *names] for command, names in commands.items() if names]

    @property
    def cause(self) -> str:
        return " ".join(self.problems)

    @property
    def fix(self) -> str:
        if self.dead_end or not self.problems:
            return self.dead_end or ""
        commands = "".join(f"\n    python -m pip {shlex.join(each)}" for each in self.pip_commands)
        return f"Run this, then restart the kernel:{commands}"

    def advice(self) -> str:
        return f"{self.cause} {self.fix}".strip()


def tensorflow_can_drive(machine: Machine) -> bool:
    """Whether the TensorFlow that is installed now can use this machine's chip."""
    return _has_tpu_build(machine) and machine.chip not in ONLY_FOR_JAX


def choose_backend(backend: str, machine: Machine, tpu_name: str = "local") -> str:
    """Resolve "auto": KERAS_BACKEND, else JAX if only it can drive the chip, else TensorFlow."""
    require("backend", backend, BACKEND)
    if backend != "auto":
        return backend
    if chosen := os.getenv("KERAS_BACKEND"):
        require("The variable KERAS_BACKEND", chosen, one_of("tensorflow", "jax"))
        return chosen
    only_jax = machine.chip and tpu_name == "local" and not tensorflow_can_drive(machine)
    return "jax" if only_jax else "tensorflow"


def jax_route(counterpart: str | None = None) -> str:
    """The way onto a chip that TensorFlow cannot drive."""
    if counterpart:
        return f"Or take the nearest JAX counterpart, {counterpart}, in a fresh kernel."
    return (
        "Or use JAX, in a fresh kernel: set backend to 'jax' if the lesson has that parameter, and "
        "otherwise take 13_keras_on_jax or 15_jax_custom_loop."
    )


def diagnose(
    machine: Machine, backend: str, use_chip: bool = True, tf_data: bool = True
) -> Diagnosis:
    """`use_chip` is False for a run that leaves this host's TPU alone, and `tf_data` for a JAX
    run that reads no data through TensorFlow."""
    use_chip = use_chip and machine.chip is not None
    if use_chip and (closed := _dead_end(machine, backend)):
        return closed
    found = Diagnosis()
    if machine.release("keras") < LEAST_KERAS:
        found.need("Keras 3.10 or later is not installed.", *bounded("keras"))

    needs_tensorflow = backend == "tensorflow" or tf_data
    needs_tpu_build = backend == "tensorflow" and use_chip and not _has_tpu_build(machine)
    adds_tensorflow = needs_tensorflow and not machine.tensorflow_builds
    if needs_tpu_build:
        found.remove = machine.tensorflow_builds  # They all write to one folder.
        found.need(
            f"This TPU needs tensorflow-tpu {TPU_TENSORFLOW} as the only TensorFlow.",
            f"tensorflow-tpu=={TPU_TENSORFLOW}",
            METADATA_FOR_PROTOBUF_5,  # That TensorFlow brings protobuf 5 with it.
        )
    elif adds_tensorflow:
        build = "tensorflow-cpu" if machine.chip else "tensorflow"  # The chip stays JAX's.
        found.need("TensorFlow is not installed.", build + BOUNDS["tensorflow"])
    numpy_is_too_new = machine.release("numpy") >= NUMPY_THAT_BREAKS_TENSORFLOW
    if numpy_breaks_tensorflow(machine) or (adds_tensorflow and numpy_is_too_new):
        problem = f"TensorFlow cannot be imported with NumPy {machine.packages['numpy']}."
        found.need(problem, *bounded("numpy"))

    if backend == "jax":
        if use_chip and "libtpu" not in machine.packages:
            found.need("JAX has no TPU library.", "jax[tpu]" + BOUNDS["jax"])
        elif "jax" not in machine.packages:
            found.need("JAX is not installed.", *bounded("jax"))
        if "scipy" not in machine.packages:  # jax 0.12 does not bring it.
            found.need("Keras needs SciPy to import on JAX.", *bounded("scipy"))
    for_data = ["tensorflow-datasets", "importlib-resources"] if needs_tensorflow else []
    for name in (*for_data, "matplotlib", "pillow"):
        if name not in machine.packages:
            found.need(f"{name} is not installed.", *bounded(name))
    old_protobuf = () < machine.release("protobuf") < (6,)
    metadata = machine.release("tensorflow-metadata")
    if needs_tensorflow and old_protobuf and (not metadata or metadata >= (1, 18)):
        found.need(
            "TensorFlow Datasets needs an older tensorflow-metadata to import with protobuf 5.",
            METADATA_FOR_PROTOBUF_5,
        )
    elif needs_tensorflow and not needs_tpu_build and "tensorflow-datasets" not in machine.packages:
        found.install += bounded("tensorflow-metadata")  # TFDS would take any release of it.
    if not needs_tpu_build:  # That one has to lower NumPy and protobuf, and bounds both itself.
        found.hold_the_rest(machine)
    return found


def numpy_breaks_tensorflow(machine: Machine) -> bool:
    """Whether `import tensorflow` is known to crash here, which stops lessons on JAX too."""
    return machine.release("numpy") >= NUMPY_THAT_BREAKS_TENSORFLOW and any(
        machine.release(build) <= LAST_TENSORFLOW_THAT_IT_BREAKS
        for build in machine.tensorflow_builds
    )


def diagnose_extras(
    machine: Machine, extras: Collection[str], tpu_name: str = "local"
) -> Diagnosis:
    """What is missing of the libraries that only some runs use."""
    found, installed = Diagnosis(), machine.packages
    is_looked_up = tpu_name != "local" and not tpu_name.startswith("grpc://")
    if is_looked_up and not TPU_NAME_NEEDS.keys() <= installed.keys():
        wanted = (package + bound for package, bound in TPU_NAME_NEEDS.items())
        found.need("Finding a TPU by its name needs Google's API client.", *wanted)
    for extra, package in PACKAGE_OF_EXTRA.items():
        if extra in extras and package not in installed:
            found.need(f"{package} is not installed.", *bounded(package))
    if "keras_hub" in extras:
        hub, *others = (f"{name}=={version}" for name, version in KERAS_HUB_PINS.items())
        has_pins = KERAS_HUB_PINS.items() <= installed.items()
        if not has_pins or not {"huggingface-hub", "safetensors"} <= installed.keys():
            problem = f"KerasHub needs versions that work together: {', '.join([hub, *others])}."
            found.need(problem, *others, *KERAS_HUB_NEEDS)
            found.install_alone.append(hub)
    found.hold_the_rest(machine)
    return found


def _has_tpu_build(machine: Machine) -> bool:
    alone = machine.tensorflow_builds == ["tensorflow-tpu"]
    return alone and machine.packages["tensorflow-tpu"] in WORKING_TPU_TENSORFLOWS


def _dead_end(machine: Machine, backend: str) -> Diagnosis | None:
    if backend == "jax":
        if "tensorflow-tpu" not in machine.packages:
            return None
        fresh = {
            "Colab": "Choose Runtime > Disconnect and delete runtime",
            "Kaggle": "Choose Run > Factory reset",
        }.get(machine.platform, "Make a new virtual environment with jax[tpu] and tensorflow-cpu")
        return Diagnosis(
            ["tensorflow-tpu is installed, and has replaced the TPU library that JAX needs."],
            dead_end=f"{fresh}, then run this lesson again.",
        )
    if machine.chip in ONLY_FOR_JAX:
        return Diagnosis(
            [f"TensorFlow does not support {machine.chip}."], dead_end="Use an earlier TPU."
        )
    if machine.python >= (3, 13):
        older = {
            "Colab": "Under Runtime > Change runtime type, pick a runtime version with Python 3.12 "
            "(such as 2026.07), if one is offered with a TPU, and choose Run all again.",
        }.get(machine.platform, "Switch to an environment with Python 3.12, and run this again.")
        python = ".".join(map(str, machine.python))
        cause = f"The TensorFlow that can drive a TPU has no build for Python {python}."
        return Diagnosis([cause], dead_end=older)
    return None
