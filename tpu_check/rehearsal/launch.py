"""`rehearse`: start the script in a process of its own, and leave nothing of it behind."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tpu_check.errors import ConfinementError, UsageError
from tpu_check.rehearsal.job import Job, remove
from tpu_check.rehearsal.report import Rehearsal
from tpu_check.rehearsal.shadow import is_under
from tpu_check.targets import find_target

MOST_DEVICES = 64
# Online, downloads go to their usual places, so that the next run does not fetch them again.
CACHES = {
    "KERAS_HOME": "~/.keras",
    "HF_HOME": "~/.cache/huggingface",
    "HF_HUB_CACHE": "~/.cache/huggingface/hub",
    "KAGGLEHUB_CACHE": "~/.cache/kagglehub",
    "TFDS_DATA_DIR": "~/tensorflow_datasets",
}
DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "NO_GCE_CHECK": "true",  # These two keep the libraries from asking a metadata server.
    "TPU_SKIP_MDS_QUERY": "1",
}
ALWAYS = {
    "JAX_PLATFORMS": "cpu",
    "TPU_LOAD_LIBRARY": "0",
    "CUDA_VISIBLE_DEVICES": "-1",
    "MPLBACKEND": "agg",  # Or plt.show() would wait for its window to be closed.
    "WANDB_MODE": "disabled",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
}
# These would open a real chip, or carry this process's own split of the CPU into the script.
DROPPED = (
    *("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", "NEXT_PLUGGABLE_DEVICE_USE_C_API", "PJRT_DEVICE"),
    "JAX_NUM_CPU_DEVICES",
)


class Interrupted(KeyboardInterrupt):
    """Holds what a rehearsal had found when it was interrupted."""

    def __init__(self, report: Rehearsal) -> None:
        super().__init__(f"\n{report}")
        self.report = report


def rehearse(
    script: str | os.PathLike[str],
    tpu: str = "v5e-8",
    steps: int = 3,
    arguments: Sequence[str] = (),
    *,
    parameters: Mapping[str, Any] | None = None,
    quiet: bool = False,
    online: bool = False,
    unconfined: bool = False,
) -> Rehearsal:
    """Run a Keras script or notebook as if on a TPU slice, briefly, and report what would go wrong.

    It runs on as many logical CPU devices as `tpu` has replicas, and no TPU is used. Each `fit` is
    cut to `steps` steps and its last batch; with 0, no weights are allocated and no step is run.
    `arguments` are a script's command line, and `parameters` replace those in a notebook's cell
    tagged "parameters". `quiet` hides what the script prints.

    The script can write only to scratch space, which is thrown away, and can send nothing. `online`
    allows it the network and the download caches. Where the operating system cannot enforce this,
    `ConfinementError` is raised and the script does not start. `unconfined` runs it without.
    """
    target, file = find_target(tpu), Path(script).expanduser().absolute()
    _check_arguments(file, steps, arguments, parameters)
    if steps and target.replicas > MOST_DEVICES:
        raise UsageError(
            f"{target.name} has {target.replicas} replicas, and steps can be run on at most "
            f"{MOST_DEVICES} logical devices. Name a smaller slice, or set steps to 0."
        )
    if sys.platform == "win32":
        raise UsageError("A rehearsal cannot run on Windows itself. Use WSL 2.")
    if sys.platform != "linux" and not unconfined:
        raise _cannot_confine("that needs Linux")
    limit, confined = target.hbm_limit_bytes, not unconfined
    blank = Rehearsal(str(file), target.name, target.replicas, limit, steps, confined, online)
    words, caches = list(map(str, arguments)), _caches(file) if online else []
    folder = os.path.realpath(tempfile.mkdtemp(prefix="rehearsal-"))
    try:
        job = Job(folder, words, dict(parameters or {}), quiet, online, confined, caches)
        (job.scratch / "tmp").mkdir(parents=True)
        job.save()
        job.report_file.write_text(json.dumps(blank.to_dict()))
        return _run_warden(job, target.replicas)
    finally:
        remove(folder)  # The warden has done so, if it started.


def _cannot_confine(reason: str) -> ConfinementError:
    return ConfinementError(
        f"The script was not started, because it cannot be confined here: {reason}. With "
        "--unconfined (unconfined=True in Python) it runs all the same, but its commands and "
        "compiled code can then change your files and use the network."
    )


def _caches(script: Path) -> list[str]:
    """Never one that holds the script or the working folder, which would then be unprotected."""
    named = (os.path.expanduser(os.getenv(name) or usual) for name, usual in CACHES.items())
    protected = os.getcwd(), os.path.realpath(script)
    return [
        os.path.abspath(cache)
        for cache in named
        if not any(is_under(each, os.path.realpath(cache)) for each in protected)
    ]


def _check_arguments(file: Path, steps: Any, arguments: Any, parameters: Any) -> None:
    if not file.is_file():
        raise UsageError(f"{file} is not a file. Name a .py script or an .ipynb notebook.")
    if file.suffix not in (".py", ".ipynb"):
        raise UsageError(
            f"{file.name} is neither a .py script nor an .ipynb notebook. To check a saved model, "
            "use preflight."
        )
    if type(steps) is not int or steps < 0:
        raise UsageError(f"steps must be a whole number, 0 or more, not {steps!r}.")
    if isinstance(arguments, str):
        raise UsageError(f"arguments must be a list of words, such as {arguments.split()}.")
    if parameters and file.suffix == ".py":
        raise UsageError("Only a notebook has parameters. Give a script its arguments.")
    if file.suffix == ".ipynb":
        from tpu_check.rehearsal.notebook import code_cells

        code_cells(file, parameters or {})  # It refuses a bad file now, and not in the child.


def _run_warden(job: Job, replicas: int) -> Rehearsal:
    from tpu_check.rehearsal import warden  # It needs what Windows lacks.

    inherited = {name: value for name, value in os.environ.items() if name not in DROPPED}
    variables = DEFAULTS | inherited | ALWAYS
    # Each device needs a thread for its queued call, and one for the running call's all-reduce.
    variables["PJRT_NPROC"] = str(2 * max(replicas, 8))
    # The warden ends the rehearsal when this side closes, which it does however this process dies.
    ours, theirs = socket.socketpair()
    ours.settimeout(None)
    command, passed = job.command(warden, theirs.fileno()), [theirs.fileno()]
    with subprocess.Popen(command, env=variables, pass_fds=passed, start_new_session=True), ours:
        theirs.close()
        is_interrupted = False
        try:
            ours.recv(1, socket.MSG_PEEK)
        except KeyboardInterrupt:
            is_interrupted = True
            ours.shutdown(socket.SHUT_WR)
        with ours.makefile("rb") as stream:
            answer = stream.read()
    stored, failure = json.loads(answer) if answer else (None, None)
    if is_interrupted:
        raise Interrupted(Rehearsal.from_dict(stored)) if stored else KeyboardInterrupt
    if failure:
        raise _cannot_confine(failure)
    if not stored:
        raise ChildProcessError("The process that watches the script ended without a report")
    return Rehearsal.from_dict(stored)
