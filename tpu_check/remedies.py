"""For a step that does not fit: which part is to blame, and what would help most."""

import math
from typing import Any, NamedTuple

from tpu_check.report import Finding, Remedy, Report, size_text
from tpu_check.targets import Target

WORTH_LISTING = 0.02  # Of the memory that the step needs.


class Footprint(NamedTuple):
    """What one replica holds, as far as the variables tell."""

    weights: int
    optimizer: int
    gradients: int
    whole: int  # The part of those three that every replica has a copy of.
    rows: int  # Of the batch.
    model: Any


def explain_out_of_memory(report: Report, target: Target, held: Footprint | None) -> None:
    needed = report.hbm_bytes or 0
    message = f"Out of memory: the step needs at least {size_text(needed)} on each replica."
    fix = "Lower the batch (preflight can find the largest that fits), or use bfloat16."
    layer = next((tensor.layer for tensor in report.largest_tensors), None)
    if held:
        parts = {
            "the weights": held.weights,
            "the optimizer's state": held.optimizer,
            "activations and gradients": needed - held.weights - held.optimizer,
        }
        largest = max(parts, key=parts.__getitem__)
        message += f" The largest part is {largest}, at {size_text(parts[largest])}."
        layer = layer if largest.startswith("activations") else None
        report.remedies = _remedies(report, target, held)
        names = ", ".join(remedy.name for remedy in report.remedies)
        fix = f"Largest saving first: {names}." if names else "Use a smaller model."
    report.findings.append(Finding(layer, message, fix))


def _remedies(report: Report, target: Target, held: Footprint) -> list[Remedy]:
    """Each saving is worked out from the sizes alone. Only compiling again can confirm it."""
    needed = report.hbm_bytes or 0
    state = held.weights + held.optimizer
    activations = max(needed - state - held.gradients, 0)
    if state > report.hbm_limit_bytes:  # Then no saving in activations is of any use yet.
        activations = 0
    state = min(state + held.gradients, needed)
    whole = min(held.whole, state)
    layers = [layer for layer in held.model._flatten_layers() if layer._trainable_variables]
    all_but_one_row = activations * (1 - 1 / held.rows)
    needs_jax = " It needs the JAX backend." if report.backend != "jax" else ""

    remat = "keras.RematScope" if report.backend == "jax" else "keras.remat around a block"

    options = [
        (
            "sharding",
            whole * (1 - 1 / target.replicas),
            f'Split the weights and optimizer over the chips: layout="fsdp".{needs_jax}',
        ),
        (
            "rematerialisation",  # Keeping every square-root-th layer's output is the optimum.
            0
            if _rematerialises(held.model)
            else activations * (1 - 1 / math.sqrt(len(layers) or 1)),
            f"Compute activations again for the backward pass, with {remat}.",
        ),
        (
            "accumulation",
            all_but_one_row - held.gradients,
            "Divide batch_size by N, and give the optimizer gradient_accumulation_steps=N.",
        ),
        ("a smaller batch", all_but_one_row, "find_max_batch=True finds the largest that fits."),
        _bfloat16(layers, state, activations),
    ]
    if larger := target.next_larger():
        shared = state - whole + (activations if held.rows > 1 else 0)
        saving = shared * (1 - target.replicas / larger.replicas)
        options.append(("a larger slice", saving, f"Check {larger.name}, with the same batch."))
    useful = [
        Remedy(name, int(saving), how)
        for name, saving, how in options
        if saving > WORTH_LISTING * needed
    ]
    return sorted(useful, key=lambda remedy: -remedy.saves_bytes)


def _bfloat16(layers: list[Any], state: int, activations: int) -> tuple[str, float, str]:
    def mostly_float32(role: str) -> bool:
        return sum(getattr(layer, role) == "float32" for layer in layers) > len(layers) / 2

    mixed = activations / 2 if mostly_float32("compute_dtype") else 0
    if mostly_float32("variable_dtype") and state / 2 > mixed:
        how = (
            'Store weights under the "bfloat16" policy: safe if frozen, lossy if they are trained.'
        )
        return "bfloat16", mixed + state / 2, how
    return "bfloat16", mixed, 'Compute under the "mixed_bfloat16" policy.'


def _rematerialises(model: Any) -> bool:
    return any(getattr(layer, "_remat_mode", None) for layer in model._flatten_layers())
