"""Saving a run and resuming it exactly, from a loop of your own or as a callback of `fit`."""

import json
import math
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from nbhelpers import backends
from nbhelpers._checks import COUNT, divergence_advice, require
from nbhelpers._errors import CheckpointError
from nbhelpers.lesson.optimizers import steps_since, update_counts
from nbhelpers.runtime.ownership import say
from nbhelpers.training import checkpoint_state as state
from nbhelpers.training.checkpoint_files import CheckpointFolder

# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember from epoch to epoch.
CALLBACK_MEMORY = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")


class Checkpoints(keras.callbacks.Callback):
    """Saves and restores a compiled model's weights, optimizers and step.

    `settings` are plain values that a resumed run must share, such as the seed and batch size.
    Among the callbacks of `fit`, it saves after each epoch and keeps `history` across restarts.
    List it after the `callbacks` given here, whose patience and best figures it then keeps too.
    """

    def __init__(
        self,
        folder: Any,
        model: Any,
        keep: int = 3,
        *,
        callbacks: Sequence[Any] = (),
        **settings: Any,
    ) -> None:
        super().__init__()
        require("keep", keep, COUNT)
        # A model with a train_step and no call(), such as a GAN, never counts as built itself.
        parts_built = model.layers and all(layer.built for layer in model.layers)
        if getattr(model, "optimizer", None) is None or not (model.built or parts_built):
            raise CheckpointError("Build and compile the model before making its Checkpoints.")
        self.folder = os.path.expanduser(os.fspath(folder)).rstrip("/")
        self.history: dict[str, list[Any]] = {}
        self.stopped_early = False  # Whether these callbacks ended the run that was restored.
        self._net, self._files = model, CheckpointFolder(self.folder, keep)
        self._is_chief = backends.current().is_chief(model)
        self._callbacks = {_describe_callback(callback): callback for callback in callbacks}
        self._memory: dict[str, dict[str, Any]] = {}
        state.build_optimizer(model, model.optimizer, model.trainable_variables)
        identity = {
            "model": state.describe_layers(model),
            "optimizer": [state.algorithm(model.optimizer), len(model.optimizer.variables)],
            **settings,
        }
        self._identity = json.loads(json.dumps(identity))
        self._latest: int | None = None

    def restore(self) -> int:
        """Load the newest intact checkpoint and return its step, or 0 if there is none."""
        found = self._files.newest()
        if found is None:
            self._latest = 0
            return 0
        manifest, stored = found
        self._check_identity(manifest["identity"])
        self._build_other_optimizers(manifest.get("other_optimizers"))
        rates_as_compiled = state.learning_rates(self._net)
        self._assign(stored, manifest.get("other_optimizers", {}))
        self._report_rates(rates_as_compiled, manifest.get("learning_rates"))

        self.history = manifest.get("history", {})
        self.stopped_early = manifest.get("stopped_with") == list(self._callbacks)
        self._memory = manifest.get("callbacks", {})
        for memory in self._memory.values():
            if group := memory.pop("best_weights_group", None):
                memory["best_weights"] = state.stored_group(stored, group)
        self._latest = int(manifest["step"])
        return self._latest

    def save(self, step: int) -> None:
        """Write a checkpoint, and only then drop the oldest. Of several workers, the chief does."""
        if not self._is_chief or (step and step == self._latest):
            return
        if step < (self._latest or 0):
            raise self._files.already_holds()
        self._files.own(restored=self._latest is not None)
        groups, memories = state.variable_groups(self._net), {}
        for number, (name, callback) in enumerate(self._callbacks.items()):
            known = {key: getattr(callback, key, None) for key in CALLBACK_MEMORY}
            memory = {key: np.asarray(value).item() for key, value in known.items()}
            memories[name] = {key: value for key, value in memory.items() if value is not None}
            if best := getattr(callback, "best_weights", None):
                group = memories[name]["best_weights_group"] = f"best_weights_{number}"
                groups[group] = best
        manifest = {
            "identity": self._identity,
            "other_optimizers": state.describe_others(self._net),
            "learning_rates": state.learning_rates(self._net),
            "history": self.history,
            "callbacks": memories,
            "stopped_with": list(self._callbacks) if self.stopped_early else None,
        }
        self._files.write(step, manifest, state.snapshot(groups, step))
        self._latest = step

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model is not self._net:
            raise CheckpointError("These Checkpoints were made for another model than this fit's.")
        if not self.params["steps"]:
            raise CheckpointError("The length of an epoch is unknown. Give fit steps_per_epoch.")
        if self._is_chief:  # Now, so that a folder in use does not cost an epoch to find out.
            self._files.own(restored=self._latest is not None)
        for name, callback in self._callbacks.items():  # Each has just reset itself.
            for key, value in self._memory.pop(name, {}).items():
                setattr(callback, key, value)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        steps, latest = self.params["steps"], self._latest or 0
        epochs_done, into_epoch = divmod(latest, steps)
        if into_epoch:
            raise CheckpointError(
                f"The checkpoint of step {latest} is not at the end of an epoch of {steps} steps. "
                "Go back to the steps_per_epoch that saved it, or use another folder."
            )
        if epoch != epochs_done:
            raise CheckpointError(
                f"The model is at step {latest}, but fit began at epoch {epoch}. Give fit "
                f"initial_epoch={epochs_done}."
            )
        self._counts = update_counts(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = {name: float(value) for name, value in logs.items() if np.ndim(value) == 0}
        if not math.isfinite(figures.get("loss", 0)):  # Saving would push out the sound ones.
            replicas = backends.current().strategy_of(self._net).num_replicas_in_sync
            raise FloatingPointError(
                f"The loss is {figures['loss']} in epoch {epoch + 1}, which was not saved. "
                + divergence_advice(replicas)
            )
        steps, trained = self.params["steps"], steps_since(self._counts, self.model)
        if self.model.stop_training and 0 < trained < steps:
            say(f"Epoch {epoch + 1} was cut short, so it was not saved.")
            return
        if trained > steps and steps % self.model.steps_per_execution:
            say(
                f"fit trained {trained} steps in an epoch of {steps}, so resuming is not exact. "
                "Use a steps_per_execution that divides the epoch."
            )
        figures = {"epoch": epoch + 1} | figures
        earlier = len(self.history.get("epoch", []))
        for name in self.history | figures:  # None where an epoch lacks it, as validation may.
            self.history.setdefault(name, [None] * earlier).append(figures.get(name))
        self.stopped_early = bool(self.model.stop_training)
        self.save((epoch + 1) * steps)
        self._latest = (epoch + 1) * steps  # Also on the workers that do not write.

    def on_train_end(self, logs: Any = None) -> None:
        self._files.disown()

    def _refusal(self, difference: str, remedy: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoints in {self.folder} {difference}. They were left as they are. "
            f"Go back to {remedy}, or use another folder."
        )

    def _check_identity(self, saved: dict[str, Any]) -> None:
        for name, ours in self._identity.items():
            theirs = saved.get(name, ours)
            # Release 0.1.0 fingerprinted images without the count after the "+".
            if (
                name == "data"
                and isinstance(ours, str)
                and ours.partition("+")[0] == theirs != ours
            ):
                say("This older checkpoint cannot confirm that the same images are held out.")
            elif theirs != ours:
                detail = "" if isinstance(ours, list) else f" ({theirs!r}, not {ours!r})"
                raise self._refusal(f"belong to another {name}{detail}", f"that {name}")

    def _build_other_optimizers(self, saved: dict[str, Any] | None) -> None:
        ours = state.other_optimizers(self._net)
        if saved is None and ours:
            say("This older checkpoint holds only model.optimizer. The others start afresh.")
        for name, (algorithm, positions) in (saved or {}).items():
            if name not in ours or state.algorithm(ours[name]) != algorithm:
                raise self._refusal("belong to other optimizers", "those")
            weights = self._net.weights
            state.build_optimizer(self._net, ours[name], [weights[at] for at in positions])

    def _assign(self, stored: dict[str, Any], others: dict[str, Any]) -> None:
        groups = state.variable_groups(self._net)
        pairs: list[tuple[Any, Any]] = []
        for name in ("weights", "random_state", "optimizer", *others):
            variables, values = groups[name], state.stored_group(stored, name)
            if [tuple(each.shape) for each in variables] != [each.shape for each in values]:
                raise self._refusal("hold other variables than this model and optimizer", "those")
            pairs += zip(variables, values, strict=True)
        for variable, value in pairs:
            variable.assign(value.astype(variable.dtype))  # The backends' integers differ.

    def _report_rates(self, compiled: dict[str, float], saved: dict[str, float] | None) -> None:
        """A constant rate is a variable, and comes from the checkpoint. A schedule is code."""
        scheduled = state.follows_schedule(self._net)
        for name, now in state.learning_rates(self._net).items():
            before = (saved or {}).get(name)
            if not scheduled[name] and not math.isclose(now, compiled[name], rel_tol=1e-5):
                say(
                    f"The learning rate is now the checkpoint's {now:.3g}, not the "
                    f"{compiled[name]:.3g} that was compiled. To change it, set it after restore()."
                )
            elif scheduled[name] and before is None:
                say(f"The learning rate resumes at {now:.3g}; the checkpoint has none to compare.")
            elif before is not None and not math.isclose(now, before, rel_tol=1e-4, abs_tol=1e-9):
                say(
                    f"The learning rate jumps from {before:.3g} to {now:.3g}, because its schedule "
                    "has changed, as more epochs change it. The run will not equal an unbroken one."
                )


def _describe_callback(callback: Any) -> str:
    options = [getattr(callback, name, None) for name in ("monitor", "patience")]
    return " ".join(str(part) for part in (type(callback).__name__, *options) if part is not None)
