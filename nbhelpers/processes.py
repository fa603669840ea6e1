"""Child processes for lessons: on the CPU, watched together, and never left behind."""

import contextlib
import inspect
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbhelpers import environment
from nbhelpers.errors import ProcessError
from nbhelpers.outputs import Outputs
from nbhelpers.parameters import COUNT, one_of, optional, require

# The parent holds the other end of standard input, so it closes however the parent dies.
_LAUNCHER = """
import os, runpy, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Processes:
    """Running children. As a context manager, it kills those still running on the way out."""

    def __init__(self, logs: list[Path]) -> None:
        self.logs = logs
        self.children: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        for child in self.children:
            child.kill()
        for child in self.children:
            child.wait()
            if child.stdin:
                child.stdin.close()

    def output(self, index: int = 0) -> str:
        """What a child has printed so far."""
        return self.logs[index].read_text(errors="replace")

    def wait(self, until: Callable[[], Any] | None = None, timeout: float = 3600) -> None:
        """Wait until all have ended, or `until()` holds. If one fails, stop the rest and raise."""
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.kill)
            while True:
                statuses = [child.poll() for child in self.children]
                if failed := [(status, n) for n, status in enumerate(statuses) if status]:
                    raise ProcessError(self._explain(*min(failed)))  # A signal is the first cause.
                if until and until():
                    cleanup.pop_all()
                    return
                if None not in statuses:
                    if until:
                        raise ProcessError("The processes ended before the awaited event.")
                    return
                if time.monotonic() > deadline:
                    raise ProcessError(f"Stopped after {timeout:g} s. Pass a longer timeout.")
                time.sleep(0.01)

    def _explain(self, status: int, index: int) -> str:
        others = " The others were stopped." * (len(self.children) > 1)
        if status < 0:
            return f"Process {index} was killed by signal {-status}.{others} Start the job again."
        errors = self.logs[index].with_suffix(".err").read_text(errors="replace")
        return f"Process {index} failed with status {status}.{others} It said:\n{errors[-1500:]}"


def start_processes(
    job: Any,
    folder: Path,
    workers: int = 1,
    arguments: dict[str, Any] | None = None,
    backend: str = "tensorflow",
    cpu_devices: int | None = None,
) -> Processes:
    """Run a script's text, or `job(**arguments)`, in new CPU-only processes inside `folder`.

    A function travels as source text, so it must do its own imports and use no globals. A script
    gets `arguments` on its command line, as `--name=value`. `backend` is the children's, whatever
    this process has, and under JAX each has `cpu_devices` devices. Several workers form a cluster
    on this machine, for `MultiWorkerMirroredStrategy` or `keras.distribution.initialize` to find.
    """
    require("backend", backend, one_of("tensorflow", "jax"))
    require("workers", workers, COUNT)
    require("cpu_devices", cpu_devices, optional(COUNT))
    folder = Path(folder).resolve()
    outputs, options = Outputs(folder), []
    if callable(job):
        outputs.write("job.json", json.dumps(arguments or {}, default=os.fspath))
        job = (
            f"import json\n\n\n{inspect.getsource(job)}\n\n"
            f"with open('job.json') as file:\n    {job.__name__}(**json.load(file))\n"
        )
    else:
        options = [f"--{name}={value}" for name, value in (arguments or {}).items()]
    script = outputs.write("job.py", job)

    variables = environment.cpu_only(backend)
    if cpu_devices:
        variables["JAX_NUM_CPU_DEVICES"] = str(cpu_devices)
    home = str(Path(__file__).resolve().parents[1])
    if Path(home).name not in ("site-packages", "dist-packages"):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [home, os.getenv("PYTHONPATH")]))
    addresses = _free_addresses(workers) if workers > 1 else []
    processes = Processes([folder / f"process-{index}.out" for index in range(workers)])
    for index, log in enumerate(processes.logs):
        if addresses:
            variables |= _cluster_variables(addresses, index)
        with log.open("w") as output, log.with_suffix(".err").open("w") as errors:
            command = [sys.executable, "-u", "-c", _LAUNCHER, str(script), *options]
            processes.children.append(
                subprocess.Popen(
                    command,
                    cwd=folder,
                    env=variables,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=errors,
                )
            )
    return processes


def _cluster_variables(addresses: list[str], index: int) -> dict[str, str]:
    """What each backend reads to find the other workers. Each ignores the other's."""
    task = {"type": "worker", "index": index}
    return {
        "TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": task}),
        "KERAS_DISTRIBUTION_JOB_ADDRESSES": ",".join(addresses),
        "KERAS_DISTRIBUTION_NUM_PROCESSES": str(len(addresses)),
        "KERAS_DISTRIBUTION_PROCESS_ID": str(index),
        "JAX_COORDINATOR_BIND_ADDRESS": addresses[0],  # It would listen on every interface.
        "no_grpc_proxy": "127.0.0.1",
    }


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]
