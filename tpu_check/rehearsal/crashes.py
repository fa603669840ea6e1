"""Says what stopped a script, and whether that was its own fault or the rehearsal's."""

import re
import signal
import subprocess
import traceback
from dataclasses import replace

from tpu_check.errors import UsageError, VersionError
from tpu_check.rehearsal.refusals import note_on, report_network
from tpu_check.rehearsal.report import Refusal, Rehearsal
from tpu_check.rehearsal.shadow import Shadow
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules import finding
from tpu_check.rules.finding import Place
from tpu_check.rules.removed import replacement_for

# A pattern in the exception's text, the kind of mistake behind it, and the fix.
KNOWN = [
    (
        r"should be divisible by|does not evenly divide|IndivisibleError",
        "short_batch",
        "Make that axis a multiple of the devices that share it. Drop a short batch, or pad it.",
    ),
    (
        r"Received incompatible devices",
        "placement",
        "Set the distribution before you build or load the model, and keep it until you are done.",
    ),
    (
        r"Mixing different tf.distribute|in the distribution strategy scope|colocate_vars_with",
        "placement",
        "Build the model, its optimizer and its metrics, and compile, in one strategy.scope().",
    ),
    (
        r"Detected unsupported operations",
        "unsupported_op",
        "Move that op into tf.data, or rebuild it from other ops.",
    ),
    (
        r"outside the valid range|is not in \[0, ",
        "out_of_range",
        "Number labels and tokens from 0, and give the model room for the largest.",
    ),
    (
        r"Unable to automatically build the model",
        "crash",
        "Give the model a call(), or build its parts and then set model.built = True before fit.",
    ),
    (
        r"merge_call. called while defining a new graph",
        "crash",
        "Logical replicas cannot accumulate gradients. Rehearse this script for one chip.",
    ),
]
MEND_IT = "Mend this, and rehearse again: the rest of the script has not been checked."
MAY_BE_THE_CUT = (
    " If this line needs a trained model, or what a later step or epoch would have left, the cause "
    "is that the rehearsal cut training short."
)
RESULTS_OF_CUTS = (AssertionError, LookupError, FileNotFoundError, ValueError, SystemExit)
NEVER_FROM_A_REFUSAL = (NameError, SyntaxError, ArithmeticError, KeyError)
FROM_OUTSIDE = (OSError, subprocess.SubprocessError)
REST = "The rest of the script was not examined."
GET_PAST = "To get past it, write to a new file, by a path that is relative to the working folder."
# Modules that only examine. What is raised in them, or in a library below them, is our mistake.
EXAMINERS = ("review", "feed", "not_finite", "stage", "report", "refusals")
# These also run the script's model and data, so only what is raised in them is.
RUNNERS = ("calls", "tpu_check.data.reader")


def record(error: BaseException, stage: Stage, shadow: Shadow) -> None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    place = stage.place_of(frames) or Place(stage.report.script)
    if isinstance(error, SyntaxError) and error.filename in stage.own_code:
        source = (error.text or "").strip()
        place = replace(stage.own_code[error.filename], line=error.lineno, source=source)
    # Keras adds terminal colours, and lists its arguments behind the cause.
    cause = re.sub(r"\x1b\[\d*m", "", str(error)).partition("Arguments received")[0]
    said = f"{type(error).__name__}: {' '.join(cause.split())}"
    shortened = said if len(said) < 600 else f"{said[:300]} ... {said[-250:]}"
    message, has_trained = (
        f"The script stopped here. {shortened}",
        stage.rounds_run + stage.steps_run > 0,
    )
    refusal = _refusal_behind(error, place, stage)

    modules = (
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    if replacement := replacement_for(" ".join([said, place.source, *modules])):
        stage.find(finding.error("crash", message, replacement), place)
    elif known := next((each[1:] for each in KNOWN if re.search(each[0], said)), None):
        stage.find(finding.error(known[0], message, known[1]), place)
    elif refusal and refusal.place == place:
        if refusal.kind == "network":
            report_network(stage, place)
        stage.report.notes = [note for note in stage.report.notes if note != note_on(refusal)]
        stage.give_up(
            f"{place}: the rehearsal stopped here, because it refused {refusal}. The script is not "
            f"at fault. {REST} {f'{GET_PAST} ' * (refusal.kind == 'write')}({shortened})"
        )
    elif _is_ours(error, stage):
        stage.give_up(
            f"{place}: the rehearsal itself failed here. That is a fault in tpu_check, and not in "
            f"the script. {REST} ({shortened})"
        )
    elif doubt := _doubt(error, said, refusal, shadow, stage):
        stage.find(finding.warning("crash", message, f"{doubt}, so this may be no fault."), place)
        stage.give_up(f"{place}: the script stopped here, perhaps because of the rehearsal. {REST}")
    else:
        the_cut = MAY_BE_THE_CUT if has_trained and isinstance(error, RESULTS_OF_CUTS) else ""
        stage.find(finding.error("crash", message, MEND_IT + the_cut), place)


def _refusal_behind(error: BaseException, place: Place, stage: Stage) -> Refusal | None:
    """One on the line that failed, or else the latest: a command can fail without an exception."""
    if isinstance(error, NEVER_FROM_A_REFUSAL):
        return None
    latest_first = list(stage.refusals.values())[::-1]
    asked_for = [each for each in latest_first if not each.is_incidental]
    suspects = latest_first if isinstance(error, FROM_OUTSIDE) else asked_for
    return next((each for each in suspects if each.place == place), next(iter(asked_for), None))


def _doubt(
    error: BaseException, said: str, refusal: Refusal | None, shadow: Shadow, stage: Stage
) -> str | None:
    """What the rehearsal did that may have caused the error."""
    if refusal:
        return f"The rehearsal had refused {refusal} ({refusal.place})"
    if isinstance(error, ValueError) and "subpath" in said and shadow.root in said:
        return "In a rehearsal the working folder is a scratch copy, which has another path"
    paths = re.findall(r"(?<![\w.])/[^\s'\",:]+", said) if isinstance(error, FROM_OUTSIDE) else []
    for path in paths:
        if not path.startswith(shadow.root) and shadow.has_own(path):
            return f"Commands and compiled code cannot see what the script wrote to {path}"
    if not stage.steps and stage.records and isinstance(error, RESULTS_OF_CUTS):
        return "With 0 steps the model has no weights, and saves nothing"
    return None


def _is_ours(error: BaseException, stage: Stage) -> bool:
    below: list[str] = []  # The modules that ran after the script's own code, innermost last.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__")).removeprefix(f"{__package__}.")
        is_own = frame.f_code.co_filename in stage.own_code
        below = [] if is_own else [*below, module]
    if isinstance(error, UsageError | SystemExit) or not below:
        return False
    is_examining = any(module in EXAMINERS for module in below)
    return is_examining or below[-1] in RUNNERS or isinstance(error, VersionError)


def record_death(report: Rehearsal, status: int, after_refusal: bool) -> None:
    """For a process that ended with no exception."""
    named = {each.value: each.name for each in signal.Signals}
    how = f"by {named.get(-status, f'signal {-status}')}" if status < 0 else f"with status {status}"
    message = f"The script's process ended {how}, with no Python exception."
    severity, fix = "error", "Look at the last lines that it printed."
    if status == -signal.SIGKILL:
        fix = "This machine may have run out of memory. With steps set to 0, the model needs none."
    elif after_refusal:
        severity = "warning"
        fix += " The rehearsal had refused it something, so this may be no fault."
        report.unchecked.append(f"The script died, perhaps because of a refusal. {REST}")
    report.findings.append(
        finding.Finding(None, message, fix, severity, kind="crash", file=report.script)
    )
