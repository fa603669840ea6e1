"""`nbhelpers doctor`: what this machine has, what is wrong with it, and the fix."""

import json
import platform
import subprocess
import sys
from typing import Any

from nbhelpers import environment
from nbhelpers.diagnosis import choose_backend, diagnose, tensorflow_can_drive
from nbhelpers.machine import Machine, inspect_machine

# Each runs in a child process, where a crash cannot take the doctor with it.
TENSORFLOW_PROBE = """
import tensorflow as tf, keras
print(*sorted({device.device_type for device in tf.config.list_physical_devices()}))
"""
JAX_PROBE = "import jax, keras; print(*sorted({'CPU', jax.default_backend().upper()}))"
TFDS_PROBE = "import tensorflow_datasets as tfds; tfds.core"
PROBES = {
    "tensorflow": {"TensorFlow": TENSORFLOW_PROBE, "TensorFlow Datasets": TFDS_PROBE},
    "jax": {"JAX": JAX_PROBE, "TensorFlow": "import tensorflow", "TensorFlow Datasets": TFDS_PROBE},
}
PROBE_SECONDS = 120


def main(as_json: bool) -> int:
    report = examine()
    print(json.dumps(report, indent=2) if as_json else as_text(report))
    return 0 if report["ok"] else 1


def examine() -> dict[str, Any]:
    """Judge the backend that suits this machine, and say how the other one stands."""
    machine = inspect_machine()
    routes = {backend: diagnose(machine, backend) for backend in PROBES}
    backend = _backend_to_judge(machine)
    found, problems, devices = routes[backend], [], []
    if found.problems:
        problems.append({"message": found.cause, "fix": found.fix})

    if machine.tensorflow_builds:
        # JAX's chip is left closed, because a notebook that asks for the doctor is holding it.
        environment.prepare(machine, backend, use_chip=backend == "tensorflow")
        for name, code in PROBES[backend].items():
            output, failure = _probe(code)
            if failure:
                fix = found.fix or _reinstall_advice(machine)
                problems.append({"message": f"{name} does not import: {failure}", "fix": fix})
                break
            devices += output.split()
    if backend == "tensorflow" and machine.chip and "TPU" not in devices and not problems:
        message = "The packages are right, but TensorFlow sees no TPU."
        fix = "Stop any other process or kernel that holds the chip, and try again."
        problems.append({"message": message, "fix": fix})
    ready = "Its packages are installed."
    return {
        "ok": not problems,
        "platform": machine.platform,
        "chip": machine.chip,
        "backend": backend,
        "devices": devices,
        "versions": {"python": platform.python_version(), **machine.packages},
        "problems": problems,
        "tensorflow_route": routes["tensorflow"].advice() or ready,
        "jax_route": routes["jax"].advice() or ready,
    }


def _backend_to_judge(machine: Machine) -> str:
    if machine.chip:  # The one that can use it, whichever a lesson has since put in KERAS_BACKEND.
        return "tensorflow" if tensorflow_can_drive(machine) else "jax"
    return choose_backend("auto", machine)


def _probe(code: str) -> tuple[str, str | None]:
    """The last line that the code printed, and why it failed if it did."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "", f"no answer in {PROBE_SECONDS} s"
    output, error = ((text.strip().splitlines() or [""])[-1] for text in (done.stdout, done.stderr))
    failure = f"{error or 'it crashed'} (status {done.returncode})"
    return output, failure if done.returncode else None


def _reinstall_advice(machine: Machine) -> str:
    if machine.hosted:
        return "Delete this runtime, start a new one and run the lesson's first cells."
    return "Reinstall the course in a new virtual environment (in a clone, remove .venv first)."


def as_text(report: dict[str, Any]) -> str:
    devices = ", ".join(report["devices"]) or "none"
    if report["chip"] and report["backend"] == "jax":
        devices += " (the chip was not opened)"
    rows = {
        "platform": report["platform"],
        "TPU chip": report["chip"] or "none",
        "backend checked": report["backend"],
        "devices": devices,
        **report["versions"],
    }
    lines = [f"{name:<21}{value}" for name, value in rows.items()]
    for problem in report["problems"]:
        lines += ["", f"Problem: {problem['message']}", f"Fix: {problem['fix']}"]
    if report["ok"]:
        lines += ["", "No problems found."]
    lines.append(f"Keras on TensorFlow: {report['tensorflow_route']}")
    return "\n".join([*lines, f"Keras on JAX: {report['jax_route']}"])
