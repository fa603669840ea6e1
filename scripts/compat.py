"""Build each supported stack of versions in .compat/, and run the lessons in it."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from nbhelpers.datasets import SAMPLES
from nbhelpers.environment import OFFLINE
from nbhelpers.tools.lessons import (
    all_lessons,
    declared_parameters,
    find_notebook,
    parameters_of,
    read_notebook,
    tagged,
)
from nbhelpers.versions import KERAS_HUB_NEEDS, KERAS_HUB_PINS

ROOT = Path(__file__).resolve().parents[1]
# The stacks get a libtpu only if `make compiler` has shown that the package index offers one.
HAS_COMPILER = importlib.util.find_spec("libtpu") is not None
NEEDS_LIBTPU = (
    "Skipped, because they need libtpu itself: the compiler's second opinion in lessons 10 and 14, "
    "which estimated instead, and doctor on colab-tpu. Run `make compiler` first to include them."
)
HUB_PINS = {name: f"{name}=={version}" for name, version in KERAS_HUB_PINS.items()}
PROTOBUF_5 = ["protobuf==5.29.6", "tensorflow-metadata==1.17.2"]
COLAB_KERNEL = ["ipykernel==6.17.1", "ipython==7.34.0"]
STACKS = {
    # What `pip install .` gives today. New releases reach the newest Python first.
    "unpinned": ("3.13", []),
    "latest": ("3.11", ["tensorflow==2.22.0", "keras==3.16.0", "jax==0.10.2", "libtpu==0.0.42.1"]),
    # Colab's CPU runtime, with the oldest jax that we support. Its libtpu is not the compiler's,
    # so preflight has to install a compiler of its own.
    "colab": (
        "3.13",
        [
            *("tensorflow==2.20.0", "keras==3.13.2", "jax==0.7.2", "libtpu==0.0.21.1"),
            *("numpy==2.1.3", *COLAB_KERNEL, *PROTOBUF_5),
        ],
    ),
    "tpu-era": (
        "3.12",
        ["tensorflow==2.19.1", "keras==3.16.0", "jax==0.10.2", "libtpu==0.0.42.1", *PROTOBUF_5],
    ),
}
# Colab's TPU image, which has no TensorFlow. It runs the exports, beside a described chip.
COLAB_TPU = [
    *("keras==3.13.2", "jax==0.11.2", "libtpu==0.0.50", "protobuf==7.36.2", "numpy==2.1.3"),
    *("scipy==1.16.3", "orbax-checkpoint==0.12.8", "tokenizers==0.23.3", "grain==0.2.18"),
    *("scikit-learn==1.6.1", "tensorflow-datasets==4.9.10", "pandas==2.2.3", "matplotlib"),
    *COLAB_KERNEL,
    "papermill",  # Not on the image: it stands in for Run all.
]


def find_python(version: str) -> str:
    pyenv = Path(os.getenv("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in (
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python"),
    ):
        # A pyenv shim is on the PATH even when it leads nowhere.
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return str(python)
    sys.exit(f"Python {version} is not on the PATH or under pyenv. Install it, and try again.")


def make_environment(
    folder: Path, version: str, requirements: list[str], libtpu: bool = HAS_COMPILER
) -> Path:
    """Return the Python of a new environment. In an old one, pip would keep what it found."""
    requirements = [each for each in requirements if libtpu or not each.startswith("libtpu")]
    subprocess.run([find_python(version), "-m", "venv", "--clear", folder], check=True)
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return python


def versions_in(python: Path) -> dict[str, str]:
    """The versions of the packages that set-up knows."""
    code = (
        "import json; from nbhelpers.machine import installed_versions;"
        "print(json.dumps(installed_versions()))"
    )
    return dict(json.loads(subprocess.check_output([python, "-c", code], cwd=ROOT)))


def add_keras_hub(python: Path) -> None:
    """Install KerasHub and its Keras as `make` does, leaving the stack's own Keras in place."""
    pip = [str(python), "-m", "pip", "install", "--quiet"]
    stack = [f"{name}=={version}" for name, version in versions_in(python).items()]
    for_tuning = [HUB_PINS["tokenizers"], *KERAS_HUB_NEEDS]
    subprocess.run([*pip, *for_tuning, *stack], check=True)
    install = [*pip, "--no-deps"]
    subprocess.run([*install, HUB_PINS["keras-hub"]], check=True)
    apart = ["--upgrade", "--target", str(python.parents[1] / "keras-for-hub")]
    subprocess.run([*install, *apart, HUB_PINS["keras"]], check=True)


def run_stack(name: str, lessons: list[str], libtpu: bool) -> bool:
    folder = ROOT / ".compat" / name
    version, pins = STACKS[name]
    print(f"{name}: installing on Python {version}", flush=True)
    python = make_environment(folder, version, [*pins, "--editable", str(ROOT)], libtpu)
    chosen = ", ".join(" ".join(each) for each in versions_in(python).items())
    print(f"{name}: has {chosen}", flush=True)
    add_keras_hub(python)
    log = folder / "run.log"
    print(f"{name}: running the lessons; follow {log.relative_to(ROOT)}", flush=True)
    with log.open("w") as output:
        command = [
            str(python),
            "-m",
            "nbhelpers",
            "run",
            *lessons,
            "--out",
            str(folder / "outputs"),
        ]
        passed = subprocess.run(command, stdout=output, stderr=output).returncode == 0
    summary = [line for line in log.read_text().splitlines() if "%  " not in line[:12]]
    print(f"{name}: {'passed' if passed else 'FAILED'}", *summary, sep="\n", flush=True)
    return passed


def run_colab_tpu(lessons: list[str], libtpu: bool) -> bool:
    """Do as a reader would: upload each export to a stock runtime, and run all."""
    folder = ROOT / ".compat" / "colab-tpu"
    print("colab-tpu: installing on Python 3.13", flush=True)
    python = make_environment(folder, "3.13", COLAB_TPU, libtpu)
    stock = versions_in(python)
    chip = folder / "pci" / "0000:00:04.0"
    chip.mkdir(parents=True)
    (chip / "vendor").write_text("0x1ae0")
    (chip / "device").write_text("0x0063")  # A v5e.
    variables = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"} | {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "COLAB_TPU_1VM": "1",
        "NBHELPERS_PCI_DIR": str(chip.parent),
        "MNIST_FILE": str(SAMPLES / "mnist.npz"),
        "TFDS_DATA_DIR": str(folder / "tfds"),
        **OFFLINE,
    }
    # Exports carry no data, and a check should not need a download.
    build_tfds = [sys.executable, "-m", "scripts.sample_tfds", variables["TFDS_DATA_DIR"]]
    subprocess.run(build_tfds, cwd=ROOT, check=True, capture_output=True)

    def succeeds(name: str, *command: str) -> bool:
        with (folder / f"{name}.log").open("w") as log:
            options: dict[str, Any] = {"env": variables, "stdout": log, "stderr": log}
            return subprocess.run([python, "-m", *command], cwd=folder, **options).returncode == 0

    passed = []
    chosen = list(map(find_notebook, lessons)) or all_lessons()
    set_up = {each.stem: tagged(read_notebook(each), "setup")[0].source for each in chosen}
    without_tensorflow = [name for name in set_up if "tf_data=False" in set_up[name]]
    for lesson in sorted(chosen, key=lambda lesson: lesson.stem not in without_tensorflow):
        name, export = lesson.stem, str(lesson.parent / "colab" / lesson.name)
        on_jax = 'backend="tensorflow"' not in set_up[name]
        # JAX would try to open the chip, which is only a description.
        parameters = ["-p", "device", "cpu"] if on_jax else []
        if "checkpoint_dir" in declared_parameters(lesson):  # There is no Drive to mount.
            parameters += ["-p", "checkpoint_dir", f"checkpoints-{name}"]
        if not libtpu and "preflight_method" in declared_parameters(lesson):
            parameters += ["-p", "preflight_method", "estimate"]  # Or it would install a compiler.
        ok = succeeds(name, "papermill", export, lesson.name, *parameters)
        if ok:
            results = json.loads((folder / "outputs" / name / "results.json").read_text())
            announced = "NOT USING THE TPU" in (folder / lesson.name).read_text()
            device = parameters_of(read_notebook(lesson))["device"].default
            wanted_the_chip = not on_jax and device != "cpu"
            ok = results["backend"] == ("jax" if on_jax else "tensorflow")
            ok = ok and announced == wanted_the_chip
            if name in without_tensorflow:  # These come first, and must have installed nothing.
                ok = ok and "Installing" not in (folder / lesson.name).read_text()
        print(
            f"colab-tpu: {name} {'ok' if ok else 'FAILED; see its log in ' + folder.name}",
            flush=True,
        )
        passed.append(ok)
    after = versions_in(python)
    if moved := [name for name in ("numpy", "protobuf", "jax") if after[name] != stock[name]]:
        print(f"colab-tpu: FAILED, because set-up changed {', '.join(moved)}", flush=True)
        passed.append(False)
    if not libtpu:
        return all(passed)
    variables["PYTHONPATH"] = str(ROOT)
    passed.append(succeeds("doctor", "nbhelpers", "doctor"))
    print(f"colab-tpu: doctor {'ok' if passed[-1] else 'FAILED'}", flush=True)
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", help="numbers or names (default: all)")
    runners: dict[str, Any] = {name: partial(run_stack, name) for name in STACKS}
    runners["colab-tpu"] = run_colab_tpu
    parser.add_argument("--stack", action="append", choices=runners, help="default: all")
    parser.add_argument("--without-libtpu", action="store_true", help="even after `make compiler`")
    arguments = parser.parse_args()
    libtpu = HAS_COMPILER and not arguments.without_libtpu
    stacks = arguments.stack or list(runners)
    # Side by side, because a lesson spends much of its time tracing on one core.
    with ThreadPoolExecutor() as pool:
        passed = list(pool.map(lambda name: runners[name](arguments.lessons, libtpu), stacks))
    if not libtpu:
        print(NEEDS_LIBTPU)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
