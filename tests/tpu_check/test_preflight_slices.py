"""Preflight across a whole slice: targets, layouts, remedies and communication."""

import functools
import re
import tracemalloc

import keras
import numpy as np
import pytest
from conftest import SOUND, tiny_data, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from test_preflight_verdicts import asked, said  # noqa: F401

import nbhelpers
from nbhelpers import ParameterError, preflight
from scripts.cells import twin_of
from tpu_check.compile import compiler
from tpu_check.estimate.links import Collective, collective_seconds
from tpu_check.targets import GIB, TARGETS, find_target

# ruff: noqa: F811 (The fixture `asked` is imported.)
on_jax = pytest.mark.jax
MIB = 2**20


def wide(depth=2, width=4096, last=4096):
    stack = [layers.Dense(width, "gelu", name=f"wide_{n}") for n in range(depth - 1)]
    model = keras.Sequential([keras.Input((width,)), *stack, layers.Dense(last, name="last")])
    model.compile("adam", "mse")
    return model


def layout_of(**patterns):
    def layout(mesh):
        layout_map = keras.distribution.LayoutMap(mesh)
        for name, axes in patterns.items():
            layout_map[f".*{name}.*kernel"] = axes
        return layout_map

    return layout


@pytest.mark.parametrize(
    ("name", "replicas"),
    [
        ("v5e-4", 4),
        ("v5litepod-256", 256),
        ("v6e-4", 4),
        ("v3-32", 32),
        ("v5p-8", 4),
        ("TPU7x-8", 8),
    ],
)
def test_googles_names(name, replicas):
    assert find_target(name).replicas == replicas


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("v5e-6", "v5e-4, v5e-8"),
        ("v3-16", "v3-8, v3-32"),
        ("v5p", "v5p-8, v5p-16"),
        ("v6e-512", ": v6e-256"),
        ("v5-8", "Did you mean"),
    ],
)
def test_a_name_that_is_no_slice_gets_the_nearest(name, nearest):
    with pytest.raises(ParameterError, match=nearest):
        preflight(wide, name)


@on_jax
@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_the_compiler_knows_every_target(name, compiles, monkeypatch):
    answers, real = [], compiler.compile_for
    monkeypatch.setattr(compiler, "compile_for", lambda *a: answers.append(real(*a)) or answers[-1])
    assert preflight(lambda x: x.sum(), name, 1536 * 2, np.zeros(8)).compiled
    assert answers[0]["replicas"] == TARGETS[name].replicas


@on_jax
def test_a_model_compiles_for_the_slice_unchanged_and_is_cached(compiles, monkeypatch):
    model = tiny_model(8, metrics=["accuracy"])
    report = preflight(model, "v5e-4", 64)
    assert (report.verdict, report.findings, report.backend) == ("passes", [], "jax")
    assert (report.weight_bytes, report.optimizer_bytes) == (4 * 67, 8 * 67 + 8)
    assert report.collectives == {"all-reduce": 1}
    assert 0 < report.communication_seconds < report.estimated_step_seconds
    assert 0 < report.peak_fraction < 1 and report.bound == "memory"
    assert not model.optimizer.built
    with nbhelpers.cpu_strategy(8).scope():
        assert list(model.fit(*tiny_data(), batch_size=16, verbose=0).history) == [
            "accuracy",
            "loss",
        ]

    monkeypatch.setattr(compiler, "_run_worker", None)  # Only the cache can answer now.
    for same in (model, functools.partial(tiny_model, metrics=["accuracy"])):
        assert preflight(same, "v5e-4", 64).hbm_bytes == report.hbm_bytes


@on_jax
def test_a_function_allocates_no_weights(asked):
    import jax

    before = sum(array.nbytes for array in jax.live_arrays())
    tracemalloc.start()
    held = []
    report = preflight(lambda: held.append(wide(8, 2**15, 2**15)) or held[0], layout="fsdp")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (report.weight_bytes, report.optimizer_bytes) == pytest.approx((4 * GIB, 8 * GIB), 1e-3)
    assert peak + sum(array.nbytes for array in jax.live_arrays()) - before < 100 * MIB


@on_jax
@pytest.mark.parametrize("wrapped", [False, True], ids=["functional", "inside an unbuilt model"])
def test_no_trace_meets_a_placeholder_as_an_array_that_jax_could_copy(wrapped):
    """jax 0.7.2 copies such arrays to their full size. The locked version would hide that."""
    import jax

    met = []

    class Watched(layers.Dense):
        def call(self, x):
            met.append(self.kernel.value)
            return super().call(x)

    class Wrapper(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    def build():
        inner = keras.Sequential([keras.Input((8,)), Watched(8)])
        model = Wrapper(inner) if wrapped else inner
        model.compile("adam", "mse")
        return model

    rows = np.ones((8, 8), "float32")
    preflight(build, "v5e-1", 8, (rows, rows), method="estimate")
    assert len(met) > 1  # Once for the output's shape, and once in the step.
    assert all(isinstance(kernel, jax.core.Tracer) for kernel in met)


@on_jax
def test_a_layout_map_splits_weights_and_their_slots_but_not_the_batch(asked):
    layout = layout_of(wide=(None, "model"), last=("model", None))
    report = preflight(wide, batch_size=6, layout=layout, mesh=(2, 4))
    assert [finding.limit for finding in report.findings] == [True]
    assert report.weight_bytes == 2 * (16 * MIB + 4 * 4096)
    assert report.optimizer_bytes == 2 * report.weight_bytes + 8
    assert asked[0].plan["batch"] == [[["batch"]]] * 2


@on_jax
@pytest.mark.parametrize("as_function", [False, True])
def test_the_models_own_distribution_is_used(asked, as_function):
    def build():
        mesh = keras.distribution.DeviceMesh(
            (2, 4), ["data", "tensor"], keras.distribution.list_devices("cpu")
        )
        layout_map = layout_of(wide=(None, "tensor"), last=("tensor", None))(mesh)
        with keras.distribution.ModelParallel(layout_map=layout_map).scope():
            return wide(2, 64, 64)

    report = preflight(build if as_function else build())
    assert report.mesh == {"data": 2, "tensor": 4}
    assert report.weight_bytes == 2 * 4 * (64 * 16 + 64)
    report = preflight(build, "v5e-16")
    assert report.mesh == {"data": 1, "tensor": 16} and "not this slice's size" in said(report)


@on_jax
@pytest.mark.parametrize(
    ("layout", "ok", "message"),
    [
        (
            layout_of(wide=(None, "model"), lsat=("model", None)),
            True,
            "lsat.*kernel' matches no weight",
        ),
        (layout_of(wide=(None, "model")), True, "holds all of sequential.*/last/kernel"),
        (
            layout_of(wide=(None, "model"), last=(None, "model")),
            False,
            r"\(4096, 4100\) does not divide",
        ),
    ],
)
def test_a_faulty_layout_is_reported(asked, layout, ok, message):

    report = preflight(functools.partial(wide, last=4100), layout=layout)
    assert report.ok == ok and re.search(message, said(report))


@pytest.mark.both_backends
@pytest.mark.parametrize("options", [{"layout": "zero"}, {"mesh": (3, 2)}, {"mesh": 8}])
def test_bad_layout_arguments(options):
    with pytest.raises(ParameterError, match=r"(layout|mesh) must be"):
        preflight(wide, **options)


def test_tensorflow_refuses_a_layout():
    with pytest.raises(ParameterError, match="need the JAX backend"):
        preflight(wide, layout="fsdp")


@on_jax
@pytest.mark.later_lesson
def test_what_does_not_fit_replicated_fits_sharded():
    build = functools.partial(wide, 2, 2**15, 2**15)  # Two billion parameters.
    replicated, sharded = (preflight(build, batch_size=8, layout=way) for way in (None, "fsdp"))
    enough = [remedy.name for remedy in replicated.remedies if remedy.verdict == "likely passes"]
    assert replicated.verdict == "fails" and "sharding" in enough
    assert sharded.verdict == SOUND and sharded.communication_seconds > 0
    assert sharded.weight_bytes + sharded.optimizer_bytes == pytest.approx(3 * GIB, 1e-3)
    assert 3 * GIB < sharded.hbm_bytes < sharded.hbm_limit_bytes < replicated.hbm_bytes


class Reached(BaseException):
    pass


def lesson_step(number, tmp_path, monkeypatch):
    """Run a JAX lesson's recipe up to its fit or its loop, and return that step."""

    def fit(model, x, y=None, **_):
        raise Reached(model, x if y is None else (x, y))

    def make_loop(train_step):
        state = names["state_of"](names["net"], names["optimizer"])
        raise Reached(functools.partial(train_step, state), names["validation_examples"])

    names, notebook = {}, twin_of(number)
    with monkeypatch.context() as patch, pytest.raises(Reached) as reached:
        patch.chdir(tmp_path)
        patch.setattr(keras.Model, "fit", fit)
        for cell in notebook.cells:
            if {"parameters", "setup", "loading", "recipe"} & {*cell.metadata.get("tags", [])}:
                exec(cell.source, names)
                names["make_loop"] = make_loop
    keras.distribution.set_distribution(None)
    return reached.value.args


@on_jax
@pytest.mark.later_lesson
@pytest.mark.parametrize("number", ["00", "13", "15"])
def test_the_jax_lessons_pass_with_an_all_reduce_on_eight_chips_only(number, tmp_path, monkeypatch):
    step, data = lesson_step(number, tmp_path, monkeypatch)
    one, eight = (preflight(step, tpu, 256, data) for tpu in ("v5e-1", "v5e-8"))
    assert (one.verdict, eight.verdict) == (SOUND, SOUND)
    assert (one.collectives, "all-reduce" in eight.collectives) == ({}, True)
    assert one.flops > 4 * eight.flops > 1e6


@given(st.sampled_from(list(TARGETS.values())), st.integers(0, 34))
def test_an_all_reduce_costs_two_gathers_and_no_less_than_the_links_allow(target, power):
    gather, reduce = (
        collective_seconds(Collective(kind, 2**power, target.replicas), target)
        for kind in ("all-gather", "all-reduce")
    )
    assert reduce == 2 * gather
    every_link = 2 * len(target.shape) * target.chip.link_bytes_per_second
    assert gather == 0 if target.chips == 1 else gather >= 2**power * 0.75 / every_link


def test_a_published_all_gather():
    """How to Scale Your Model works out 560 us for this one on a line of four chips."""
    four = Collective("all-gather", 2 * 2048 * 8192, 4)
    assert collective_seconds(four, TARGETS["v5e-32"]) == pytest.approx(560e-6, 0.01)
