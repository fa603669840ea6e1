"""Runs the TPU compiler in a child process, and caches its answers by content."""

import contextlib
import gzip
import hashlib
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import zlib
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpu_check.rules.finding import Finding
from tpu_check.targets import Target

if TYPE_CHECKING:
    from tpu_check.trace.lowered import Exported

PINS = {"jax": "0.10.2", "libtpu": "0.0.42.1"}  # Other pairs crash, or have other interfaces.
REQUIREMENTS = [f"{name}=={version}" for name, version in PINS.items()]
ALSO_NEEDED = ["flatbuffers", "numpy<2.6"]  # Left to itself, that jax takes any later NumPy.
STABLEHLO_VERSION = "1.17.0"  # The newest that the pinned jax can read.
WORKER = Path(__file__).with_name("worker.py")


class CompilerUnavailable(Exception):
    """There is no TPU compiler here. The arguments are the reason and the fix."""

    def finding(self) -> Finding:
        reason, fix = self.args
        return Finding(None, f"The step was not compiled: {reason}.", fix, "warning", limit=True)


class CompilerFailed(Exception):
    """The compiler gave no answer. The arguments are the reason and the fix."""


def cache_folder() -> Path:
    default = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "nbhelpers")
    return Path(os.getenv("NBHELPERS_CACHE_DIR") or default).expanduser().resolve()


def compile_for(target: Target, exported: "Exported", timeout: float) -> dict[str, Any]:
    """The worker's answer for an exported step."""
    request = json.dumps({"topology": target.topology, "plan": exported.plan})
    content = "\n".join([*REQUIREMENTS, WORKER.read_text(), request, exported.identity])
    cached = cache_folder() / "preflight" / f"{hashlib.sha256(content.encode()).hexdigest()}.gz"
    with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):  # Absent or damaged.
        return dict(json.loads(gzip.decompress(cached.read_bytes())))

    answer = _run_worker(target, request, exported.step, timeout)
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_bytes(gzip.compress(answer, compresslevel=1))
    return dict(json.loads(answer))


def _run_worker(target: Target, request: str, step: bytes, timeout: float) -> bytes:
    interpreter, search_path = _interpreter()
    # What set-up exported for a real chip must not reach a compiler for a described one.
    foreign = ("TPU_", "LIBTPU_", "JAX_", "XLA_", "PJRT_", "TF_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    variables |= search_path | {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": target.name.replace("v5e", "v5litepod"),
        "NO_GCE_CHECK": "true",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "request.json").write_text(request)
        (folder / "step").write_bytes(step)
        with (folder / "log").open("w") as log:
            command = [*interpreter, str(WORKER), scratch]
            child = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        _wait(child, f"Compiling for {target.name}", timeout)
        if status := child.returncode:
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            said = (folder / "log").read_text(errors="replace").strip()[-400:]
            raise CompilerFailed(
                f"The TPU compiler {how}. {said}".strip(),
                "This says nothing about the model. The machine may be short of memory.",
            )
        return (folder / "answer.json").read_bytes()


def _wait(child: "subprocess.Popen[bytes]", label: str, timeout: float) -> None:
    """Show the elapsed time on one line. However this ends, Ctrl-C included, so does the child."""
    began, rewrites = time.monotonic(), sys.stdout.isatty()
    print(f"{label}:", end="", flush=True)
    try:
        while (left := began + timeout - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(min(left, 1 if rewrites else 15))
                return
            elapsed = f"{time.monotonic() - began:.0f} s"
            print(f"\r{label}: {elapsed}" if rewrites else f" {elapsed},", end="", flush=True)
        raise CompilerFailed(
            f"The TPU compiler was stopped after {timeout:g} s.", "Pass a longer timeout."
        )
    finally:
        child.kill()
        child.wait()
        print(f"\r{label}:" if rewrites else "", f"{time.monotonic() - began:.0f} s in all")


def need_flatbuffers() -> None:
    """JAX serialises with it without declaring it, and a runtime without TensorFlow may lack it."""
    if importlib.util.find_spec("flatbuffers") is None:
        _, search_path = _interpreter()
        sys.path += search_path.values()  # Last, so it supplies only what the host lacks.


def is_within_reach() -> bool:
    """Whether this machine has a libtpu, or is a disposable runtime that can be given one."""
    return _is_linux_on_x86() and ("libtpu" in _installed() or _is_hosted())


def _is_linux_on_x86() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def _is_hosted() -> bool:
    on_kaggle = bool(os.getenv("KAGGLE_KERNEL_RUN_TYPE") or os.getenv("ISTPUVM"))
    return on_kaggle or "COLAB_RELEASE_TAG" in os.environ or "COLAB_TPU_1VM" in os.environ


def _installed() -> dict[str, str]:
    versions = {}
    for name in PINS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _interpreter() -> tuple[list[str], dict[str, str]]:
    """How to start a Python that has the pinned pair: its command, and extra variables."""
    if not _is_linux_on_x86():
        raise CompilerUnavailable(
            "the TPU compiler exists only for Linux on x86-64",
            "Run this check there, for instance on a Colab CPU runtime.",
        )
    if _installed() == PINS and importlib.util.find_spec("flatbuffers"):
        return [sys.executable, "-P"], {}
    if not is_within_reach():
        raise CompilerUnavailable(
            "the TPU compiler, an optional extra, is not installed",
            f"Run: python -m pip install {' '.join(REQUIREMENTS)}",
        )
    # -S hides the host's packages, leaving the private ones.
    return [sys.executable, "-P", "-S"], {"PYTHONPATH": str(_private_packages())}


def _private_packages() -> Path:
    name = "-".join([sys.implementation.cache_tag, *PINS.values(), "flatbuffers"])
    folder = cache_folder() / "compiler" / name
    if folder.is_dir():
        return folder
    print(f"Installing the TPU compiler, once, in a folder of its own ({', '.join(REQUIREMENTS)}).")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, name)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--retries=1"]
            command = [*pip, "--target", str(draft), *REQUIREMENTS, *ALSO_NEEDED]
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=1200)
            draft.rename(folder)  # Only a finished install gets the real name.
    except (OSError, subprocess.SubprocessError) as error:
        if not folder.is_dir():  # Another process may have finished first.
            said = str(getattr(error, "stderr", None) or error).strip()[-300:]
            raise CompilerUnavailable(
                f"the TPU compiler could not be installed ({said})",
                "Check the network (on Kaggle, turn on Internet) and the free disk space.",
            ) from error
    return folder
