"""The script's process: set the stage, run the script, and record how it ended."""

import contextlib
import importlib.util
import os
import signal
import socket
import sys
import threading
import traceback
import types
from functools import partial
from pathlib import Path
from typing import Any

from tpu_check import _internals
from tpu_check.rehearsal import crashes, refusals, writers
from tpu_check.rehearsal.confinement import confine
from tpu_check.rehearsal.imports import Importer
from tpu_check.rehearsal.job import Job
from tpu_check.rehearsal.loops import Loops
from tpu_check.rehearsal.shadow import Shadow
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.finding import Place

NOTHING_TRAINED = (
    "The script ended before it trained anything, so no training was checked. It may need "
    "arguments, or train in another process."
)


def main(folder: str, lifeline: int, to_warden: int | None = None) -> None:
    job = Job.load(folder)
    report = job.read_report()
    script, shadow = Path(report.script), Shadow(job.scratch, job.caches)
    stage = Stage(report, job.report_file, shadow.root)
    # Copying is quicker before each call has to ask the warden.
    os.chdir(shadow.copy_folder(os.getcwd()))
    shadow.copy_folder(script.parent)
    sys.argv = [shadow.for_writing(script), *job.arguments]

    news = None
    if to_warden is not None:  # Before any thread starts, since it binds only those that follow.
        channel = socket.socket(fileno=to_warden)
        if not confine(job, channel):
            return
        news = refusals.News(stage, channel)
    elif not job.online:
        refusals.keep_python_offline(stage)
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    # Otherwise closing a tf.data iterator can wait a minute for its autotuning thread.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    stage.say(f"This is no TPU: {report.tpu} is played by {report.replicas} logical CPU device(s).")

    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    loops, process = Loops(stage), os.getpid()
    importer = Importer(sys.path[0], loops, shadow)
    writers.redirect(shadow, importer, partial(refusals.refuse, stage, "write"))
    _step_in(importer, stage)
    failure = None
    try:
        if script.suffix == ".ipynb":
            from tpu_check.rehearsal.notebook import run_notebook

            run_notebook(script, job.parameters, loops, stage)
        else:
            _run_script(script, loops)
        report.finished = True
    except BaseException as error:  # The script's own code, which can raise anything.
        if os.getpid() != process:  # A fork of the script has no report to write.
            raise
        report.finished = isinstance(error, SystemExit) and not error.code
        if not report.finished:
            traceback.print_exception(failure := error)
    if news:
        news.catch_up()
    if failure:
        crashes.record(failure, stage, shadow)
    if report.finished and not (stage.records or stage.steps_run):
        stage.give_up(NOTHING_TRAINED)
    stage.save()
    job.end_mark.touch()
    sys.stdout.flush()
    os._exit(0)  # Threads that wait to fill a cut data set's queue would keep the process alive.


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _run_script(script: Path, loops: Loops) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = sys.argv[0]
    source = importlib.util.decode_source(script.read_bytes())
    loops.run(source, str(script), Place(str(script)), vars(module))


def _step_in(importer: Importer, stage: Stage) -> None:
    """Each library is changed only once the script has imported it, and so chosen its backend."""

    def into_jax(stage: Stage) -> None:
        from tpu_check.rehearsal import on_jax

        on_jax.step_in(stage)

    def into_tensorflow(stage: Stage) -> None:
        from tpu_check.rehearsal import on_tensorflow

        on_tensorflow.step_in(stage)

    def into_keras(stage: Stage) -> None:
        from tpu_check.rehearsal import on_keras

        on_keras.step_in(stage, importer)

    hooks: dict[str, Any] = {"jax": into_jax, "tensorflow": into_tensorflow, "keras": into_keras}
    for library, hook in hooks.items():
        importer.after(library, partial(hook, stage))
    importer.after("tensorflow_datasets", _internals.keep_tfds_offline)
