"""Executing one notebook with papermill, in a fresh kernel of this interpreter."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import Engine, papermill_engines

from nbhelpers.ownership import NOTICES, RUN_FOLDER

# Kills a kernel and its children when a pipe closes, which it does however the runner dies. It is
# a process of its own, because a kernel that is busy in compiled code notices nothing.
GUARD = "import os, sys; sys.stdin.read(); getattr(os, 'killpg', os.kill)(int(sys.argv[1]), 9)"


class ProgressEngine(Engine):
    """Names each section as it is reached, and passes on what the helpers had to say."""

    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **options: Any) -> None:
        prefix, folder, pipe = options["prefix"], options["folder"], options["pipe"]

        def announce(cell: Any, cell_index: int) -> None:
            if cell.cell_type == "markdown" and cell.source.startswith("## "):
                heading = cell.source.splitlines()[0].removeprefix("## ")
                print(f"{prefix}{cell_index / len(nb_man.nb.cells):4.0%}  {heading}", flush=True)

        def relay(**_: Any) -> None:
            for line in notices.read().splitlines():
                print(f"{prefix}      {line}", flush=True)

        client = PapermillNotebookClient(nb_man, kernel_name=kernel_name, on_cell_start=announce)
        client.log = logging.getLogger("papermill")
        # Shutting down interrupts the kernel, which may log that as an error.
        client.extra_arguments = ["--IPKernelApp.log_level=CRITICAL"]
        # A "python3" kernel that the user has registered may belong to another environment.
        client.create_kernel_manager().kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
        variables = os.environ | {"PYDEVD_DISABLE_FILE_VALIDATION": "1"}  # Silences a debugger.
        with contextlib.ExitStack() as cleanup:
            if pipe:
                variables[RUN_FOLDER] = str(folder.resolve())
                cleanup.callback((folder / NOTICES).unlink, missing_ok=True)
                notices = cleanup.enter_context(open(folder / NOTICES, "w+", encoding="utf-8"))
                client.on_cell_executed = relay
            client.start_new_kernel(env=variables)
            command = [sys.executable, "-I", "-c", GUARD, str(client.km.provisioner.pid)]
            guard = Popen(command, stdin=pipe or PIPE, stderr=DEVNULL, start_new_session=True)
            cleanup.enter_context(guard)
            cleanup.callback(guard.kill)
            client.execute()


papermill_engines.register("nbhelpers", ProgressEngine)


def execute(
    notebook: Any, executed: Path, values: dict[str, Any], prefix: str = "    ", pipe: Any = None
) -> None:
    """Execute a notebook, saving it to `executed` as it goes. `prefix` begins progress lines.

    A runner, which holds the lock of that file's folder, passes a `pipe` whose end ends the kernel.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # Failures are raised, not logged.
    marked = {"papermill": {}, **notebook.metadata}  # Marks the file as a run's from the start.
    # Given the object instead of a file, papermill would copy it whole into the result's metadata.
    nbformat.write(nbformat.from_dict({**notebook, "metadata": marked}), executed)
    path = str(executed).replace("{", "{{").replace("}", "}}")  # papermill formats its paths.
    ours = {"engine_name": "nbhelpers", "prefix": prefix, "folder": executed.parent, "pipe": pipe}
    papermill.execute_notebook(
        path, path, values, kernel_name="python3", language="python", progress_bar=False, **ours
    )
