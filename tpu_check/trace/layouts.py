"""Which axis of which weight is split over which axis of the mesh."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras

from tpu_check import _internals
from tpu_check.errors import UsageError
from tpu_check.report import size_text
from tpu_check.rules.finding import Finding

AXES = ("batch", "model")
LARGE_BYTES = 64 * 2**20  # A weight that is worth a warning if every replica holds all of it.
SMALL_SIZE = 2**14  # Numbers in a weight that costs more to gather than to copy.
Axes = list[Any]  # For each axis of an array: None, a mesh axis's name, or a list of names.


@dataclass
class Layout:
    mesh: dict[str, int]
    batch_axes: list[str]
    weights: dict[int, Axes] = field(default_factory=dict)  # By id. Any other is replicated.
    findings: list[Finding] = field(default_factory=list)

    def pieces(self, axes: Iterable[Any]) -> int:
        return math.prod(self.mesh[name] for name in keras.tree.flatten(list(axes)) if name)

    def bytes_of(self, variable: Any, axes: Axes) -> int:
        """What one replica holds."""
        return variable_bytes(variable) // self.pieces(axes)


def variable_bytes(variable: Any) -> int:
    bits = (
        "".join(
            filter(
                str.isdigit, str(getattr(variable.dtype, "name", variable.dtype)).partition("_")[0]
            )
        )
        or "8"
    )
    return math.prod(variable.shape) * max(int(bits) // 8, 1)


def check_layout_arguments(layout: Any, mesh: Any, replicas: int) -> None:
    if not (
        layout is None or layout == "fsdp" or (callable(layout) and not hasattr(layout, "keys"))
    ):
        raise UsageError(
            'layout must be "fsdp", or a function that takes a DeviceMesh and returns a LayoutMap, '
            f"not {layout!r}."
        )
    is_shape = isinstance(mesh, tuple | list) and [type(size) for size in mesh] == [int, int]
    if mesh is not None and not (is_shape and min(mesh) > 0 and math.prod(mesh) == replicas):
        raise UsageError(
            f"mesh must be the sizes of the axes (batch, model), which multiply to the target's "
            f"{replicas} replicas, such as (1, {replicas}). It is {mesh!r}."
        )


def choose_layout(
    weights: list[Any], layout: Any, shape: Any, replicas: int, current: Any
) -> Layout:
    """`current` is the distribution that Keras had when the model was handed over."""
    mesh = dict(zip(AXES, shape or (1, replicas), strict=True))
    if layout == "fsdp":  # Each chip holds a piece of every weight, and a piece of the batch.
        chosen = Layout(mesh, list(AXES))
        chosen.weights = {id(each): longest_axis(each.shape, mesh["model"]) for each in weights}
    elif layout:
        chosen = _from_layout_map(weights, layout, mesh)
    elif own := _own_shardings(weights):
        chosen = _from_own_distribution(weights, own, shape, replicas, current)
    else:
        return Layout({"batch": replicas}, ["batch"])
    _check_weights(chosen, weights)
    chosen.findings = [replace(finding, kind="placement") for finding in chosen.findings]
    return chosen


def longest_axis(shape: tuple[int, ...], pieces: int) -> Axes:
    dividing = [axis for axis, size in enumerate(shape) if size % pieces == 0]
    if not dividing or math.prod(shape) < SMALL_SIZE:
        return []
    return [None] * max(dividing, key=shape.__getitem__) + ["model"]


def _from_layout_map(weights: list[Any], function: Any, mesh: dict[str, int]) -> Layout:
    devices = [f"tpu:{number}" for number in range(math.prod(mesh.values()))]
    layout_map = function(keras.distribution.DeviceMesh(tuple(mesh.values()), list(AXES), devices))
    if not isinstance(layout_map, keras.distribution.LayoutMap):
        raise UsageError(f"The layout function must return a LayoutMap, not {layout_map!r}.")
    chosen = Layout(mesh, ["batch"], findings=_unmatched_patterns(layout_map, weights))
    for weight in weights:
        try:
            found = layout_map[weight.path]
        except ValueError as error:  # Several patterns match.
            raise UsageError(f"The layout is ambiguous. {error}") from error
        chosen.weights[id(weight)] = list(found.axes) if found else []
    return chosen


def _unmatched_patterns(layout_map: Any, weights: list[Any]) -> list[Finding]:
    findings = []
    for pattern in layout_map:
        alone = keras.distribution.LayoutMap(layout_map.device_mesh)  # Keras's own matching.
        alone[pattern] = ()
        if not any(alone[weight.path] is not None for weight in weights):
            example = max(weights, key=variable_bytes).path
            message = f"The layout's pattern {pattern!r} matches no weight."
            fix = f"Match the whole of a path such as {example!r}, beginning with .* if need be."
            findings.append(Finding(None, message, fix, "warning"))
    return findings


def _own_shardings(weights: list[Any]) -> dict[int, Any]:
    """How the model was laid out when it was built, unless that was plain data parallelism."""
    found: dict[int, Any] = {}
    for weight in weights:
        sharding = _internals.sharding_of(weight)
        if hasattr(sharding, "spec"):  # Only a sharding over a mesh has one.
            found[id(weight)] = sharding
    is_model_parallel = any(len(each.mesh.shape) > 1 or any(each.spec) for each in found.values())
    return found if is_model_parallel else {}


def _from_own_distribution(
    weights: list[Any], shardings: dict[int, Any], shape: Any, replicas: int, current: Any
) -> Layout:
    built_on = dict(next(iter(shardings.values())).mesh.shape)
    is_current = isinstance(current, keras.distribution.ModelParallel) and list(built_on) == list(
        current.device_mesh.axis_names
    )
    batch_axis = current.batch_dim_name if is_current else next(iter(built_on))
    chosen = Layout(dict(built_on), [batch_axis])
    chosen.weights = {key: list(sharding.spec) for key, sharding in shardings.items()}
    if is_current:
        chosen.findings += _unmatched_patterns(_internals.layout_map_of(current), weights)
    if shape and len(built_on) == len(shape):
        chosen.mesh = dict(zip(built_on, shape, strict=True))
    elif math.prod(built_on.values()) != replicas:
        split = [name for name in built_on if any(name in each.spec for each in shardings.values())]
        chosen.mesh = dict.fromkeys(built_on, 1) | {(split or list(built_on))[-1]: replicas}
        message = (
            f"The model's mesh {built_on} is not this slice's size, so {chosen.mesh} was used."
        )
        chosen.findings.append(Finding(None, message, "Choose another with mesh=.", "warning"))
    return chosen


def _check_weights(layout: Layout, weights: list[Any]) -> None:
    uneven, whole = [], []
    for weight in weights:
        axes = layout.weights.get(id(weight), [])
        if len(axes) > len(weight.shape):
            message = f"The layout {tuple(axes)} has more axes than {weight.path} {weight.shape}."
            layout.findings.append(Finding(None, message, "Narrow the pattern, or shorten it."))
        elif any(
            size % layout.pieces([axis]) for size, axis in zip(weight.shape, axes, strict=False)
        ):
            uneven.append((weight, axes))
        elif layout.pieces(axes) == 1 and variable_bytes(weight) >= LARGE_BYTES:
            whole.append(weight)
    if uneven:
        weight, axes = uneven[0]
        message = (
            f"{weight.path} {tuple(weight.shape)} does not divide as {tuple(axes)} over the mesh "
            f"{layout.mesh}{_and_others(uneven)}."
        )
        fix = "Split another axis, pad this one to a multiple, or choose another mesh."
        layout.findings.append(Finding(None, message, fix))
    if whole and math.prod(layout.mesh.values()) > 1:
        weight = max(whole, key=variable_bytes)
        message = (
            f"Every replica holds all of {weight.path} {tuple(weight.shape)}, "
            f"{size_text(variable_bytes(weight))}{_and_others(whole)}."
        )
        fix = "Add a pattern that splits it, on an axis that the mesh divides."
        layout.findings.append(Finding(None, message, fix, "warning"))


def _and_others(found: list[Any]) -> str:
    return f"; likewise {len(found) - 1} more" if len(found) > 1 else ""


def slot_axes(slots: list[Any], weights: list[Any], layout: Layout) -> list[Axes]:
    """An optimizer's variable is named after its weight, and is split as that weight is."""
    by_name = {(each.path.replace("/", "_"), tuple(each.shape)): each for each in weights}

    def axes_of(slot: Any) -> Axes:
        name = slot.name
        while name := name.rpartition("_")[0]:
            if (weight := by_name.get((name, tuple(slot.shape)))) is not None:
                return layout.weights.get(id(weight), [])
        return []

    return list(map(axes_of, slots))


class Footprint(NamedTuple):
    """What one replica holds, as far as the variables tell."""

    weights: int
    optimizer: int
    gradients: int
    model: Any


def footprint(model: Any, layout: Layout) -> Footprint:
    optimizers = [each for each in vars(model).values() if isinstance(each, keras.Optimizer)]
    slots = [slot for optimizer in optimizers for slot in optimizer.variables]

    def held(weights: list[Any]) -> int:
        return sum(layout.bytes_of(each, layout.weights.get(id(each), [])) for each in weights)

    optimizer = sum(map(layout.bytes_of, slots, slot_axes(slots, model.weights, layout)))
    return Footprint(held(model.weights), optimizer, held(model.trainable_weights), model)
