"""Finds attention that is right on this machine, and that Keras on JAX gets wrong on a TPU.

On a TPU, Keras's `dot_product_attention` tries JAX's splash kernel. It makes up a causal mask where
it has none, and the kernel cannot be split over chips. Where Keras gives the kernel up, it drops
`attn_logits_soft_cap`. Rather than copy the conditions, which depend on the versions of both
libraries, each call is first made as if on a TPU, to see which way it goes. Then it is made as
usual, so the program stays this machine's.

In Keras 3.13.2 and 3.16.0, the kernel takes queries and keys of one length that is a multiple of
128, with no dropout, and with no mask or a constant one. In an eager call every mask is constant,
but only the training step is checked.

    with attention.watching() as findings:
        jax.jit(step).trace(state, batch)

A function that JAX has traced before is not run again, and so is not seen. `jax.clear_caches()`
makes it forget.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import keras
import numpy as np

from tpu_check import _internals
from tpu_check.rules.finding import Finding

A_TPU = SimpleNamespace(platform="tpu")  # All that Keras and KerasHub ask of a device here.
OBEY_THE_SWITCH = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)

TURNS_CAUSAL = (
    "On a TPU, Keras would use the splash kernel here with a causal mask of its own, so that each "
    "position silently sees only those up to itself. On several chips the step would crash."
)
KEEPS_ONE_MASK = (
    "On a TPU, Keras would use the splash kernel here, with one mask for the whole batch, no bias "
    "and scores that are scaled wrongly. On several chips the step would crash."
)
LOSES_THE_CAP = (
    "On a TPU, Keras would fall back here to an attention that silently ignores "
    "attn_logits_soft_cap."
)
USE_THE_SWITCH = (
    "Call keras.config.disable_flash_attention() before you build or load the model, and again "
    "after any clear_session(). The layer's own flash_attention=False has no effect."
)
PASS_THE_ARGUMENT = (
    "Pass flash_attention=False to keras.ops.dot_product_attention, which ignores "
    "keras.config.disable_flash_attention(). If the call is not yours to change, use a length "
    "that is not a multiple of 128."
)
WRITE_IT_OUT = (
    "Write this attention with keras.ops.einsum and softmax, and cap its scores with "
    "cap * tanh(scores / cap). Turning flash attention off does not keep the cap."
)
ADD_DROPOUT = (
    "Give the backbone's attention a dropout too small to matter, such as dropout=1e-9 for Gemma. "
    "KerasHub then uses its own attention, which keeps the cap. It ignores "
    "keras.config.disable_flash_attention()."
)


@contextlib.contextmanager
def watching(head_shards: int | None = None) -> Iterator[list[Finding]]:
    """Yields a list, which gains a finding for each faulty layer that runs inside the block.

    `head_shards` is the size of a ModelParallel mesh's axis "model", since the kernel refuses heads
    that do not divide over it. The default is that of the distribution that is set.
    """
    watcher = _Watcher(head_shards)
    with (
        accepting_tpu_options(),
        _internals.wrapped_jax_attention(watcher.around_attention),
        mock.patch.object(keras.Layer, "__call__", watcher.around_layer(keras.Layer.__call__)),
    ):
        yield watcher.findings


@contextlib.contextmanager
def accepting_tpu_options() -> Iterator[None]:
    """On a CPU, Keras refuses a soft cap and `flash_attention=True`. Here it ignores them."""
    real_devices = jax.devices
    checks_the_cap = inspect.unwrap(keras.ops.dot_product_attention).__code__

    def devices(*args: Any, **kwargs: Any) -> Any:
        caller = getattr(inspect.currentframe(), "f_back", None)
        # Any other caller, such as a script that makes a mesh, needs the real ones.
        is_the_check = caller is not None and caller.f_code is checks_the_cap
        return [A_TPU] if is_the_check else real_devices(*args, **kwargs)

    def never_insisting(attend: Any) -> Any:
        @functools.wraps(attend)
        def attend_anyhow(*args: Any, **kwargs: Any) -> Any:
            insists = kwargs.get("flash_attention") is True
            if insists and jax.devices()[0].platform != "tpu":
                kwargs["flash_attention"] = False
            return attend(*args, **kwargs)

        return attend_anyhow

    with (
        mock.patch.object(jax, "devices", devices),
        _internals.wrapped_jax_attention(never_insisting),
    ):
        yield


def _as_if_on_a_tpu() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(jax, "devices", lambda *args, **kwargs: [A_TPU])


@dataclass
class _Watcher:
    head_shards: int | None
    findings: list[Finding] = field(default_factory=list)
    running: list[Any] = field(default_factory=list)  # Layers, with the innermost last.

    def around_layer(self, call: Any) -> Any:
        def watched_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            self.running.append(layer)
            try:
                if _is_gemmas_attention(layer):
                    with _as_if_on_a_tpu():
                        call(layer, *args, **kwargs)
                return call(layer, *args, **kwargs)
            finally:
                self.running.pop()

        return watched_call

    def around_attention(self, attend: Any) -> Any:
        @functools.wraps(attend)
        def watched_attention(*args: Any, **kwargs: Any) -> Any:
            self._judge(functools.partial(attend, *args, **kwargs))
            if jax.devices()[0] is A_TPU:  # Inside a layer's trial, where no kernel could run.
                kwargs["flash_attention"] = False
            return attend(*args, **kwargs)

        return watched_attention

    def _judge(self, attend: functools.partial[Any]) -> None:
        options = attend.keywords  # Keras passes all but the query, key and value by name.
        has_cap = options.get("attn_logits_soft_cap") is not None
        may_try_kernel = options.get("flash_attention") is not False
        kernel = _kernel_call(attend, self.head_shards) if may_try_kernel else None
        if kernel and kernel.is_accepted:
            message = KEEPS_ONE_MASK if kernel.has_mask else TURNS_CAUSAL
        elif has_cap:
            message = LOSES_THE_CAP
        else:
            return
        layer = self.running[-1] if self.running else None
        name = None if layer is None else layer.name
        finding = Finding(name, message, _fix(layer, has_cap), kind="attention")
        if finding not in self.findings:
            self.findings.append(finding)


def _is_gemmas_attention(layer: Any) -> bool:
    """KerasHub's layers of this family call `dot_product_attention` only if they see a TPU."""
    lineage = type(layer).__mro__
    is_hub_attention = any(
        each.__module__.startswith("keras_hub.") and "Attention" in each.__name__
        for each in lineage
    )
    return is_hub_attention and hasattr(layer, "logit_soft_cap")


def _fix(layer: Any, has_cap: bool) -> str:
    if _is_gemmas_attention(layer):
        return ADD_DROPOUT
    if has_cap:
        return WRITE_IT_OUT
    return USE_THE_SWITCH if isinstance(layer, OBEY_THE_SWITCH) else PASS_THE_ARGUMENT


class _KernelCall(BaseException):
    """Ends a trial at the kernel. Keras would catch an Exception, log it and carry on."""

    def __init__(self, is_accepted: bool, has_mask: bool) -> None:
        self.is_accepted, self.has_mask = is_accepted, has_mask


def _kernel_call(attend: Callable[[], Any], head_shards: int | None) -> _KernelCall | None:
    """How Keras would call the splash kernel on a TPU, or None if it would not try to."""

    def shapes_only(kernel: Any) -> Any:
        def try_kernel(*args: Any, custom_mask: Any = None, **options: Any) -> None:
            # The kernel reads its mask's values, which JAX would hide while it works out shapes.
            options["custom_mask"] = None if custom_mask is None else np.asarray(custom_mask)
            if head_shards is not None:
                options["head_shards"] = head_shards
            try:
                jax.eval_shape(lambda: kernel(*args, **options))
                is_accepted = True
            except Exception:  # Keras falls back on any, such as that for an uneven length.
                is_accepted = False
            raise _KernelCall(is_accepted, has_mask=custom_mask is not None)

        return try_kernel

    try:
        with _as_if_on_a_tpu(), _internals.wrapped_splash_kernel(shapes_only):
            attend()
    except _KernelCall as call:
        return call
    return None
