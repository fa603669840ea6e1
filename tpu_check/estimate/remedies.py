"""For a step that may not fit: which part is to blame, and what each remedy would leave."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tpu_check import _internals
from tpu_check.estimate.memory import NO_CHANGES, Changes, Memory, estimate_memory
from tpu_check.estimate.step import Step
from tpu_check.report import Remedy, Report, size_text
from tpu_check.rules.finding import Finding
from tpu_check.targets import Target
from tpu_check.trace.layouts import Footprint

WORTH_LISTING = 0.05  # Of the memory that the step needs.
LORA_FROM = 10**8  # Bytes of trained weights. A smaller model is seldom a pretrained one.


@dataclass(frozen=True)
class Attempt:
    """A step, with the remedies that have been applied to it so far."""

    step: Step
    target: Target
    held: Footprint
    changes: Changes = NO_CHANGES
    names: tuple[str, ...] = ()
    how: tuple[str, ...] = ()

    @functools.cached_property
    def memory(self) -> Memory:
        return estimate_memory(self.step, self.target, self.changes)

    @property
    def rows(self) -> int:
        """Of the batch, on one replica."""
        return self.step.shape_of(self.step.batch[0])[0]

    def named(self, name: str, how: str, **changes: Any) -> "Attempt":
        names, hows = (*self.names, name), (*self.how, how)
        return replace(self, names=names, how=hows, changes=replace(self.changes, **changes))


def with_memory_advice(
    report: Report, target: Target, step: Step, held: Footprint | None
) -> Report:
    """The report, with a finding and remedies unless its memory has room to spare."""
    needed, limit = report.hbm_bytes or 0, report.hbm_limit_bytes
    low, high = report.hbm_range_bytes or (needed, needed)
    if high <= limit:
        return report
    amount = f"{'about' if report.hbm_range_bytes else 'at least'} {size_text(needed)}"
    is_certain = not report.hbm_range_bytes or (report.argument_bytes or 0) > limit
    opening = "Out of memory" if is_certain else "Likely out of memory"
    message = f"{opening}: the step needs {amount} on each replica."
    if low <= limit:
        message = "The range holds the chip's limit, so only the compiler or a chip can tell."
    fix = "Lower the batch (preflight can find the largest that fits), or use mixed_bfloat16."
    culprit, remedies = next(iter(report.largest_tensors), None), []
    if held:
        parts = {
            "the weights": held.weights,
            "the optimizer's state": held.optimizer,
            "activations and gradients": needed - held.weights - held.optimizer,
        }
        largest = max(parts, key=parts.__getitem__)
        message += f" The largest part is {largest}, at {size_text(parts[largest])}."
        culprit = culprit if largest.startswith("activations") else None
        remedies = _remedies(Attempt(step, target, held), report.backend)
        enough = [remedy.name for remedy in remedies if remedy.verdict == "likely passes"]
        fix = (
            f"Any of these is likely enough: {'; '.join(enough)}."
            if enough
            else "Use a smaller model."
        )
    if culprit:
        message += f" The largest tensor is {culprit!r}."
    severity = "error" if low > limit else "warning"
    layer = culprit.layer if culprit else None
    finding = Finding(layer, message, fix, severity, certain=is_certain, kind="memory")
    return replace(report.with_findings(finding), remedies=remedies)


def _remedies(start: Attempt, backend: str) -> list[Remedy]:
    """Each one alone, and if none that keeps the slice is enough, a few together."""
    needs_jax = "" if backend == "jax" else " It needs the JAX backend."
    # From those that leave the training as it is to those that change it.
    on_this_slice: list[Callable[[Attempt], Attempt | None]] = [
        lambda attempt: _sharding(attempt, needs_jax),
        _bfloat16,
        lambda attempt: _rematerialisation(attempt, backend),
        _smaller_batch,
        _lighter_optimizer,
        _lora,
    ]
    before = start.memory

    def helps(attempt: Attempt | None, than: Memory) -> bool:
        return bool(attempt and attempt.memory.total < (1 - WORTH_LISTING) * than.total)

    alone = [remedy(start) for remedy in (*on_this_slice, _accumulation)]
    attempts = [attempt for attempt in alone if attempt and helps(attempt, before)]
    if not any(attempt.memory.fits for attempt in attempts):
        together = start
        for remedy in on_this_slice:
            further = None if together.memory.fits else remedy(together)
            together = further if further and helps(further, together.memory) else together
        attempts += [together] if len(together.names) > 1 and together.memory.fits else []
    attempts += filter(None, [_larger_slice(start)])

    remedies = []
    for attempt in attempts:
        after, name, how = attempt.memory, " + ".join(attempt.names), " ".join(attempt.how)
        remedies.append(
            Remedy(name, before.likely - after.likely, how, after.likely, after.verdict)
        )
    return sorted(remedies, key=lambda remedy: -remedy.saves_bytes)


def _sharding(attempt: Attempt, needs_jax: str) -> Attempt | None:
    replicas = attempt.target.replicas
    if replicas == 1:
        return None
    step = attempt.step.fully_sharded(replicas)
    share = sum(map(step.bytes_of, step.state)) / sum(map(attempt.step.bytes_of, step.state))
    weights, optimizer, gradients, model = attempt.held
    held = Footprint(int(weights * share), int(optimizer * share), int(gradients * share), model)
    how = f'Split the weights and optimizer over the chips: layout="fsdp".{needs_jax}'
    return replace(attempt, step=step, held=held).named("sharding", how)


def _bfloat16(attempt: Attempt) -> Attempt | None:
    every_layer = _internals.all_layers(attempt.held.model)
    layers = [each for each in every_layer if _internals.own_trainable_variables(each)]
    if 2 * sum(each.compute_dtype == "float32" for each in layers) <= len(layers):
        return None
    return attempt.named("bfloat16", 'Compute under the "mixed_bfloat16" policy.', bfloat16=True)


def _rematerialisation(attempt: Attempt, backend: str) -> Attempt | None:
    tool = "keras.RematScope" if backend == "jax" else "keras.remat"
    how = f"Compute the inside of each block again for the backward pass, with {tool}."
    return attempt.named("rematerialisation", how, rematerialised=True)


def _halved_until_it_fits(attempt: Attempt) -> tuple[Attempt, int]:
    divisor = 1
    while attempt.rows > 1 and not attempt.memory.fits:
        attempt, divisor = replace(attempt, step=attempt.step.with_fewer_rows(2)), 2 * divisor
    return attempt, divisor


def _smaller_batch(attempt: Attempt) -> Attempt | None:
    smaller, _ = _halved_until_it_fits(attempt)
    return smaller.named("a smaller batch", f"Use batch_size={smaller.step.batch_size}.")


def _accumulation(attempt: Attempt) -> Attempt | None:
    if attempt.held.model.optimizer.gradient_accumulation_steps:
        return None
    with_a_sum = replace(attempt.changes, added_state_bytes=attempt.held.gradients)
    smaller, divisor = _halved_until_it_fits(replace(attempt, changes=with_a_sum))
    how = (
        f"Use batch_size={smaller.step.batch_size}, and give the optimizer "
        f"gradient_accumulation_steps={divisor}."
    )
    return smaller.named("accumulation", how)


def _lighter_optimizer(attempt: Attempt) -> Attempt | None:
    held = attempt.held
    has_sum = bool(held.model.optimizer.gradient_accumulation_steps)
    spare = held.optimizer - (1 + has_sum) * held.gradients
    how = "Use keras.optimizers.Lion, which keeps one number for each weight, and tune its rate."
    return attempt.named("a lighter optimizer", how, added_state_bytes=-spare)


def _lora(attempt: Attempt) -> Attempt | None:
    held = attempt.held
    if held.gradients * attempt.target.replicas < LORA_FROM or 2 * held.gradients < held.weights:
        return None
    how = "For a pretrained model, freeze the weights and train adapters, with enable_lora(rank)."
    # It replaces the optimizer's state, so an earlier saving in that no longer counts.
    kept = [n for n, name in enumerate(attempt.names) if name != "a lighter optimizer"]
    names, hows = (tuple(each[n] for n in kept) for each in (attempt.names, attempt.how))
    attempt = replace(attempt, names=names, how=hows)
    return attempt.named("LoRA", how, frozen=True, added_state_bytes=-held.optimizer)


def _larger_slice(start: Attempt) -> Attempt | None:
    """The smallest that is enough, with the same batch unless a replica would get no row."""
    state_fits = start.memory.arguments < start.target.hbm_limit_bytes / 2
    is_split = any(any(start.step.sharding.of(op)) for op in start.step.state)
    step, layout = start.step, ""
    if is_split or not state_fits:
        step, layout = step.fully_sharded(start.target.replicas), ', layout="fsdp" on JAX'
    for target in start.target.larger():
        larger = step.on_replicas(target.replicas, start.step.batch_size)
        attempt = replace(start, step=larger, target=target)
        if attempt.memory.fits:
            how = f"Check {target.name}, with batch_size={larger.batch_size}{layout}."
            return attempt.named("a larger slice", how)
    return None
