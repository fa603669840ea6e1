"""Saving a run and resuming it exactly, from a loop of your own or as a callback of `fit`."""

import json
import math
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from nbhelpers import checkpoint_state as state
from nbhelpers._internals import all_layers, callbacks_of_running_fit
from nbhelpers.checkpoint_configuration import configuration_of, first_change
from nbhelpers.checkpoint_files import CheckpointFolder
from nbhelpers.errors import CheckpointError
from nbhelpers.optimizers import optimizers_in, steps_since, update_counts
from nbhelpers.ownership import say
from nbhelpers.parameters import COUNT, require

# Callbacks by the name of their own class, since a subclass may keep anything.
LOGGERS = ("History", "ProgbarLogger", "CSVLogger", "TensorBoard", "RemoteMonitor", "EpochTimer")
STATELESS = (*LOGGERS, "TerminateOnNaN", "LearningRateScheduler", "Checkpoints")
REMEMBERED = ("EarlyStopping", "ReduceLROnPlateau", "ModelCheckpoint")
CALLBACK_MEMORY = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")
UNKNOWN_BEST = math.nan  # No figure improves on it, so the best file is safe meanwhile.


class Checkpoints(keras.callbacks.Callback):
    """Saves and restores a compiled model's weights, optimizers and step.

    `settings` are plain values that a resumed run must share, such as the seed and batch size.
    After `restore`, the attribute holds only those that the run recorded when it began.
    Among the callbacks of `fit`, it saves after each epoch and keeps `history` across restarts.
    List it after the `callbacks` given here, whose patience and best figures it then keeps too.
    `save_frozen=False` leaves out the weights that are frozen now, until their values change.
    """

    def __init__(
        self,
        folder: Any,
        model: Any,
        keep: int = 3,
        *,
        callbacks: Sequence[Any] = (),
        save_frozen: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__()
        require("keep", keep, COUNT)
        # A model with a train_step and no call(), such as a GAN, never counts as built itself.
        parts_built = model.layers and all(layer.built for layer in model.layers)
        if getattr(model, "optimizer", None) is None or not (model.built or parts_built):
            raise CheckpointError("Build and compile the model before making its Checkpoints.")
        state.refuse_split_weights(model)
        state.build_optimizer(model, model.optimizer, model.trainable_variables)
        self.folder = os.path.expanduser(os.fspath(folder)).rstrip("/")
        self.history: dict[str, list[Any]] = {}
        self.stopped_early = False  # Whether these callbacks ended the run that was restored.
        self._net, self._files = model, CheckpointFolder(self.folder, keep)
        self._is_chief = state.is_chief(model)
        self.settings = json.loads(json.dumps(settings))
        self._described = list(dict.fromkeys(map(_describe_callback, callbacks)))
        self._callbacks: dict[str, Any] = {}
        for callback in filter(_has_state, callbacks):
            name = _describe_callback(callback)
            while name in self._callbacks:
                name += " again"
            self._callbacks[name] = callback
        self._memory: dict[str, dict[str, Any]] = {}
        frozen = [] if save_frozen else state.positions(model, model.non_trainable_weights)
        self._frozen = state.fingerprints(model, frozen)
        self._latest: int | None = None
        self._restored_optimizer = None

    def restore(self) -> int:
        """Load the newest intact checkpoint and return its step, or 0 if there is none."""
        found = self._files.newest()
        if found is None:
            self._latest = 0
            return 0
        manifest, stored = found
        frozen = dict(manifest.get("left_out", []))
        saved, ours = manifest["identity"], self._identity(frozen)
        same_phase = saved.get("trained_weights") in (None, ours["trained_weights"])
        self._check_identity(saved, ours, () if same_phase else ("optimizer", "trained_weights"))
        if same_phase and (change := first_change(manifest.get("configuration", {}), self._net)):
            raise self._files.refusal(f"belong to another run: {change}", "Change that back")
        if state.fingerprints(self._net, frozen) != frozen:
            raise self._files.refusal("leave out other frozen weights", "Load the original ones")
        weights = self._net.weights
        left_out = {at: weights[at].numpy() for at in frozen}
        if same_phase:
            self._load(manifest, stored, left_out)
        # A model that already holds these very weights is going on to its next phase.
        elif not all(map(np.array_equal, weights, state.stored_group(stored, "weights", left_out))):
            raise self._files.refusal(
                "belong to another phase of fine-tuning, which trained other weights",
                "Freeze and compile as in that phase before restore(), skipping any earlier phase",
            )
        # What was stored may have been trained, and then a new model lacks it even if it is frozen.
        self._frozen = frozen if self._frozen else {}
        self.history = manifest.get("history", {})
        self.settings = {name: value for name, value in self.settings.items() if name in saved}
        self._latest = int(manifest["step"])
        return self._latest

    def save(self, step: int) -> None:
        """Write a checkpoint, and only then drop the oldest. Of several workers, the chief does."""
        self._restored_optimizer = None
        if not self._is_chief or (step and step == self._latest):
            return
        self._files.own(continues=self._latest is not None and step >= self._latest)
        model = self._net
        # Compared anew, because BatchNormalization's statistics change without being trainable.
        unchanged = self._frozen.items() & state.fingerprints(model, self._frozen).items()
        left_out = dict(sorted(unchanged))
        identity, optimizers = self._identity(left_out), optimizers_in(all_layers(model))
        built = {name: each for name, each in optimizers.items() if each.built}
        others = {name: each for name, each in built.items() if each is not model.optimizer}
        described = {name: state.describe_optimizer(model, each) for name, each in others.items()}
        groups, memories = state.variable_groups(model, others), {}
        groups["weights"] = state.without(left_out, model.weights)
        for number, (name, callback) in enumerate(self._callbacks.items()):
            known = {key: getattr(callback, key, None) for key in CALLBACK_MEMORY}
            memory = {key: np.asarray(value).item() for key, value in known.items()}
            memories[name] = {key: value for key, value in memory.items() if value is not None}
            if best := getattr(callback, "best_weights", None):
                group = memories[name]["best_weights_group"] = f"best_weights_{number}"
                groups[group] = state.without(left_out, best)
        manifest = {
            "step": step,
            "identity": identity,
            "configuration": configuration_of(model),
            "left_out": list(left_out.items()),
            "other_optimizers": described,
            "learning_rates": state.learning_rates(optimizers),
            "history": self.history,
            "callbacks": memories,
            "stopped_with": self._described if self.stopped_early else None,
        }
        self._files.write(step, manifest, state.snapshot(groups, step))
        self._latest = step

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model is not self._net:
            raise CheckpointError("These Checkpoints were made for another model than this fit's.")
        if not self.params["steps"]:
            raise CheckpointError("The length of an epoch is unknown. Give fit steps_per_epoch.")
        if self._is_chief:  # Now, so that a folder in use does not cost an epoch to find out.
            self._files.own(continues=self._latest is not None)
        if self._restored_optimizer not in (None, self.model.optimizer):
            say("The optimizer starts afresh. To resume a saved one, restore() after compile().")
        running = callbacks_of_running_fit() or list(self._callbacks.values())
        for place, callback in enumerate(running):
            kind = type(callback).__name__
            kept = callback in self._callbacks.values() and self not in running[:place]
            if kind in REMEMBERED and _has_state(callback) and not kept:
                fix = "Give it to Checkpoints(callbacks=[...]), and list it before them in fit."
                say(f"A resumed {kind} would forget its best figure. {fix}")
            elif kind not in REMEMBERED + STATELESS:
                say(f"If {kind} keeps state or changes weights, resuming will not be exact.")
        for name, callback in self._callbacks.items():  # Each has just reset itself.
            for key, value in self._memory.pop(name, {}).items():
                setattr(callback, key, value)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        steps, latest = self.params["steps"], self._latest or 0
        epochs_done, into_epoch = divmod(latest, steps)
        if into_epoch:
            problem = f"stop at step {latest}, which is not at the end of an epoch of {steps} steps"
            raise self._files.refusal(problem, "Go back to the steps_per_epoch that saved them")
        if epoch != epochs_done:
            raise CheckpointError(
                f"The model is at step {latest}, but fit began at epoch {epoch}. Give fit "
                f"initial_epoch={epochs_done}."
            )
        self._counts = update_counts(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = {name: float(value) for name, value in logs.items() if np.ndim(value) == 0}
        if not math.isfinite(figures.get("loss", 0)):  # Saving would push out the sound ones.
            raise FloatingPointError(
                f"The loss is {figures['loss']} in epoch {epoch + 1}, which was not saved. "
                "Lower the learning rate, and check the range of the labels and inputs."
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
        for callback in self._callbacks.values():
            # Only after its first epoch does a ModelCheckpoint know whether higher is better.
            if getattr(callback, "best", None) is UNKNOWN_BEST and callback.monitor_op:
                past = [each for each in self.history.get(callback.monitor, []) if each is not None]
                callback.best = (max if callback.monitor_op(1, 0) else min)(past, default=None)
                callback.on_epoch_end(epoch, logs)
        figures = {"epoch": epoch + 1} | figures
        earlier = len(self.history.get("epoch", []))
        for name in self.history | figures:  # None where an epoch lacks it, as validation may.
            self.history.setdefault(name, [None] * earlier).append(figures.get(name))
        self.stopped_early = bool(self.model.stop_training)
        self.save((epoch + 1) * steps)
        self._latest = (epoch + 1) * steps  # Also on the workers that do not write.

    def on_train_end(self, logs: Any = None) -> None:
        self._files.claim = None

    def _identity(self, left_out: dict[int, str]) -> dict[str, Any]:
        """As it is now: between two phases, the model is unfrozen and compiled again."""
        model = self._net
        state.build_optimizer(model, model.optimizer, model.trainable_variables)
        algorithm, trained = state.describe_optimizer(model, model.optimizer)
        return {
            # With the positions left out, so that a release that needs every weight refuses.
            "model": [*state.describe_layers(model), *left_out],
            "optimizer": [algorithm, len(model.optimizer.variables)],
            "trained_weights": trained,
            **self.settings,
        }

    def _check_identity(self, saved: Any, here: dict[str, Any], free: Sequence[str]) -> None:
        for name, ours in here.items():
            theirs = saved.get(name, ours)
            # Release 0.1.0 fingerprinted images without the count after the "+".
            if name == "data" and str(ours).startswith(f"{theirs}+"):
                say("This older checkpoint cannot confirm that the same images are held out.")
            elif theirs != ours and name not in free:
                detail = "" if isinstance(ours, list) else f" ({theirs!r}, not {ours!r})"
                problem = f"belong to another {name}{detail}"
                raise self._files.refusal(problem, f"Go back to that {name}")

    def _load(self, manifest: dict[str, Any], stored: dict[str, Any], left_out: Any) -> None:
        model, rates = self._net, manifest.get("learning_rates", {})
        optimizers = state.with_stored_names(optimizers_in(all_layers(model)), rates)
        if "other_optimizers" not in manifest and len(optimizers) > 1:
            say("This older checkpoint holds only model.optimizer. The others start afresh.")
        others = {}
        for name, (algorithm, positions) in manifest.get("other_optimizers", {}).items():
            others[name] = optimizers.get(name)
            if not others[name] or state.describe_optimizer(model, others[name])[0] != algorithm:
                raise self._files.refusal("belong to other optimizers", "Go back to those")
            state.build_optimizer(model, others[name], [model.weights[at] for at in positions])

        compiled = state.learning_rates(optimizers, only_constant=True)
        pairs: list[tuple[Any, Any]] = []
        for name, variables in state.variable_groups(model, others).items():
            values = state.stored_group(stored, name, left_out if name == "weights" else {})
            if [tuple(each.shape) for each in variables] != [each.shape for each in values]:
                raise self._files.refusal("hold other variables", "Go back to their model")
            pairs += zip(variables, values, strict=True)
        for variable, value in pairs:
            variable.assign(value.astype(variable.dtype))  # The backends' integers differ.
        self._restored_optimizer = model.optimizer
        _report_rates(compiled, rates, state.learning_rates(optimizers))

        self.stopped_early = manifest.get("stopped_with") == self._described
        self._memory = manifest.get("callbacks", {})
        for memory in self._memory.values():
            if group := memory.pop("best_weights_group", None):
                memory["best_weights"] = state.stored_group(stored, group, left_out)
        # Release 0.2.0 kept one memory for all the callbacks that share a description.
        mixed_up = self._memory.keys() != self._callbacks.keys()
        for name, callback in self._callbacks.items():
            keeps_best = isinstance(callback, keras.callbacks.ModelCheckpoint)
            if keeps_best and callback.save_best_only and (mixed_up or not self._memory[name]):
                self._memory[name] = {"best": UNKNOWN_BEST}


def _report_rates(compiled: Any, saved: dict[str, float], restored: dict[str, float]) -> None:
    for name, now in restored.items():
        if not math.isclose(now, compiled.get(name, now), rel_tol=1e-5):
            say(
                f"The learning rate is now the checkpoint's {now:.3g}, not the "
                f"{compiled[name]:.3g} that was compiled. To change it, set it after restore()."
            )
        elif name not in compiled | saved:
            say(f"The learning rate resumes at {now:.3g}; the checkpoint has none to compare.")
        elif not math.isclose(now, saved.get(name, now), rel_tol=1e-4, abs_tol=1e-9):
            say(
                f"The learning rate jumps from {saved[name]:.3g} to {now:.3g}: its schedule has "
                "changed, as more epochs change it. The run will not equal an unbroken one."
            )


def _has_state(callback: Any) -> bool:
    kind = type(callback).__name__
    return callback.save_best_only if kind == "ModelCheckpoint" else kind not in STATELESS


def _describe_callback(callback: Any) -> str:
    options = [getattr(callback, name, None) for name in ("monitor", "patience")]
    return " ".join(str(part) for part in (type(callback).__name__, *options) if part is not None)
