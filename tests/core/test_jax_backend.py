"""What only JAX can get wrong: its devices, and where things are placed."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import run, tiny_data, tiny_model

import nbhelpers
from nbhelpers import largest_difference

pytestmark = pytest.mark.jax
X, Y = tiny_data()


@pytest.fixture(autouse=True)
def no_default_distribution():
    yield
    keras.distribution.set_distribution(None)


def test_connect_sets_the_distribution_that_it_announces(capsys):
    strategy = nbhelpers.connect("cpu", replicas=8)
    assert "DataParallel: 8 replicas on logical CPU devices" in capsys.readouterr().out
    assert (keras.distribution.distribution(), strategy.num_replicas_in_sync) == (strategy, 8)
    assert len(nbhelpers.build_model("mlp").weights[0].value.devices()) == 8


def test_checkpoints_build_an_optimizer_where_its_model_is_whatever_the_default(tmp_path):
    nbhelpers.connect("cpu", replicas=8)
    nbhelpers.Checkpoints(tmp_path, model := tiny_model(2))
    assert {len(variable.value.devices()) for variable in model.optimizer.variables} == {2}


@pytest.mark.parametrize("options", [{"spare_devices": False, "replicas": 4}, {"replicas": 16}])
def test_devices_that_jax_can_no_longer_have_ask_for_a_restart(options, tmp_path):
    model, given = tiny_model(), {"output_dir": tmp_path, "replicas": options.pop("replicas")}
    with pytest.raises(nbhelpers.SetupError, match=f"have {given['replicas']}. Restart the kernel"):
        nbhelpers.start("lesson", given, backend="jax", **options)
    assert np.isfinite(model(X)).all()


@pytest.mark.parametrize(
    ("before", "variables", "outcome"),
    [
        ("import jax; jax.devices()", {"JAX_PLATFORMS": "cpu"}, "8 replicas"),
        ("import jax; kept = jax.numpy.ones(2)", {"JAX_PLATFORMS": "cpu"}, "Restart the kernel"),
        ("import jax", {"JAX_PLATFORMS": "tpu"}, "8 replicas"),
    ],
    ids=["after a look at the devices", "after making an array", "set to the TPU alone"],
)
@pytest.mark.later_lesson
def test_connecting_after_the_reader_has_used_jax(before, variables, outcome):
    code = f"{before}; import nbhelpers; nbhelpers.setup('jax', 'cpu'); nbhelpers.connect('cpu')"
    done = run(sys.executable, "-c", code, env=variables)
    assert outcome in done.stdout + done.stderr


@pytest.mark.later_lesson
def test_a_long_queue_of_all_reduces_does_not_deadlock(tmp_path):
    script = """
import nbhelpers; nbhelpers.setup("jax", tf_data=False)
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
by_rows = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
x, w = jax.device_put(np.ones((256, 512), "float32"), by_rows), np.ones((512, 512), "float32")
step = jax.jit(lambda w, x: w - 1e-9 * x.T @ (x @ w))
for _ in range(100):
    w = step(w, x)
print(len(w.block_until_ready().devices()))
"""
    assert run(sys.executable, "-c", script).stdout.endswith("8\n")


def name_every_host():
    import keras

    keras.distribution.initialize()
    import jax
    from jax.experimental import multihost_utils

    print(keras.backend.backend(), multihost_utils.process_allgather(jax.process_index()))


@pytest.mark.later_lesson
def test_workers_find_each_other(tmp_path):
    job = nbhelpers.start_processes(name_every_host, tmp_path, workers=2, backend="jax")
    job.wait(timeout=120)
    assert ["jax [0 1]" in job.output(index) for index in (0, 1)] == [True, True]


def test_an_export_is_for_the_cpu_even_beside_a_tpu(configure, tmp_path, monkeypatch):
    model, options = tiny_model(), configure().cpu_export_options
    monkeypatch.setattr("jax._src.export._export.default_export_platform", lambda: "tpu")
    model.export(str(tmp_path / "plain"), verbose=False)
    model.export(str(tmp_path / "ours"), verbose=False, **options)
    plain, ours = (tf.saved_model.load(str(tmp_path / name)) for name in ("plain", "ours"))
    assert largest_difference([ours.serve(X)], [model(X)]) < 1e-6
    with pytest.raises(tf.errors.OpError, match="TPU"):
        plain.serve(X)
