"""What only JAX can get wrong: its devices, its placement, and its one compiled program."""

import json
import sys
from functools import partial

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import run, tiny_data, tiny_model

import nbhelpers
from nbhelpers import largest_difference

pytestmark = pytest.mark.jax
X, Y = tiny_data()
BATCHES = partial(nbhelpers.training_batches, X, Y, 16, 0)


@pytest.fixture(autouse=True)
def no_default_distribution():
    yield
    keras.distribution.set_distribution(None)


def test_connect_sets_the_distribution_that_it_announces(capsys):
    strategy = nbhelpers.connect("cpu", replicas=8)
    assert "DataParallel: 8 replicas on logical CPU devices" in capsys.readouterr().out
    assert (keras.distribution.distribution(), strategy.num_replicas_in_sync) == (strategy, 8)
    assert len(nbhelpers.build_model("mlp").weights[0].value.devices()) == 8


def test_a_model_trains_where_it_was_built_whatever_the_default():
    nbhelpers.connect("cpu", replicas=8)
    model, reference = tiny_model(2), tiny_model(8)
    for each in (model, reference):
        nbhelpers.train(each, BATCHES, 3)
    variables = model.variables + model.optimizer.variables
    assert {len(variable.value.devices()) for variable in variables} == {2}
    assert largest_difference(*([nbhelpers.predict(m, X, 7)] for m in (model, reference))) < 1e-5


def test_sharded_weights_stay_sharded():
    mesh = keras.distribution.DeviceMesh((2, 4), ["batch", "model"], jax.devices("cpu")[:8])
    layout = keras.distribution.LayoutMap(mesh)
    layout[".*wide/kernel"] = (None, "model")

    def new_model():
        keras.utils.set_random_seed(0)
        dense = [keras.layers.Dense(8, name="wide"), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,)), *dense])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    with keras.distribution.ModelParallel(layout_map=layout, batch_dim_name="batch").scope():
        sharded = new_model()
    reference = new_model()
    reference.set_weights(sharded.get_weights())
    for model in (sharded, reference):
        nbhelpers.train(model, BATCHES, 5)
    assert sharded.weights[0].value.addressable_shards[0].data.shape == (4, 2)
    assert largest_difference(sharded.get_weights(), reference.get_weights()) < 1e-6


@pytest.mark.parametrize("replicas", [1, 8])
def test_any_mix_of_call_lengths_is_one_program(replicas, monkeypatch):
    traced, loop = [], jax.lax.fori_loop
    monkeypatch.setattr(jax.lax, "fori_loop", lambda *given: traced.append(1) or loop(*given))
    model = tiny_model(replicas)
    nbhelpers.train(model, BATCHES, 47, steps_per_execution=10, report_every=13)
    assert (len(traced), model.optimizer.iterations.numpy()) == (1, 47)


@pytest.mark.parametrize("label", [3, -1])
@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", None])
def test_a_label_out_of_range_is_named_even_in_a_late_batch(label, loss):
    model, labels = tiny_model(), np.where(np.arange(len(Y)) == 60, label, Y)
    model.compile("sgd", loss or model.loss)
    batches = tf.data.Dataset.from_tensor_slices((X, labels)).batch(16, drop_remainder=True)
    with pytest.raises(nbhelpers.DataError, match=f"label is {label}, .* from 0 to 2"):
        nbhelpers.train(model, batches, 4, steps_per_execution=1)
    assert np.isfinite(nbhelpers.predict(model, X)).all()


def test_a_label_out_of_range_is_found_in_the_output_that_has_it():
    features = keras.Input((4,))
    heads = {name: keras.layers.Dense(n, "softmax")(features) for name, n in (("b", 2), ("a", 3))}
    model = keras.Model(features, heads)
    model.compile("sgd", dict.fromkeys(heads, "sparse_categorical_crossentropy"))
    nbhelpers.train(model, nbhelpers.training_batches(X, {"a": Y, "b": Y % 2}, 16), 2)
    with pytest.raises(nbhelpers.DataError, match=r"label is 2, .* from 0 to 1"):
        nbhelpers.train(model, nbhelpers.training_batches(X, {"a": Y % 2, "b": Y}, 16), 2)


def test_a_label_that_is_ignored_or_weighs_nothing_may_be_out_of_range():
    labels = np.where(Y == 0, -1, Y)
    for columns, ignored in (((X, labels), -1), ((X, labels, np.float32(Y != 0)), None)):
        model = tiny_model()
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True, ignored))
        batches = tf.data.Dataset.from_tensor_slices(columns).batch(16, drop_remainder=True)
        assert nbhelpers.train(model, batches, 2).losses[2] > 0


def test_an_open_length_is_refused():
    any_width = (tf.TensorSpec((16, None)), tf.TensorSpec((16,), tf.int32))
    batches = tf.data.Dataset.from_generator(lambda: iter(()), output_signature=any_width)
    model = keras.Sequential([keras.Input((None,)), keras.layers.Lambda(lambda x: x[:, :3])])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(nbhelpers.DataError, match="ensure_shape"):
        nbhelpers.train(model, batches, 1)


def test_large_batches_are_stacked_fewer_at_a_time(monkeypatch):
    from nbhelpers.backends import jax as backend

    whole, capped = tiny_model(2), tiny_model(2)
    nbhelpers.train(whole, BATCHES, 11)
    monkeypatch.setattr(backend, "MOST_STACKED_BYTES", 3 * (X[:16].nbytes + Y[:16].nbytes))
    nbhelpers.train(capped, BATCHES, 11)
    assert backend.TrainSteps(capped, BATCHES(), 11, 50)._length == 3
    assert largest_difference(whole.get_weights(), capped.get_weights()) == 0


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


COMPILE_THE_LOOP = """
import functools, json, sys
import nbhelpers; nbhelpers.setup("jax")
import jax, keras, numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from nbhelpers.backends.jax import loop_steps

model = nbhelpers.build_model("mlp")
model.compile(nbhelpers.FusedAdam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
images, labels = np.zeros((4, 64, 28, 28, 1), "float32"), np.zeros((4, 64), "int32")
model.test_on_batch(images[0], labels[0])
model.optimizer.build(model.trainable_variables)
state = model.trainable_variables, [], model.optimizer.variables, model.metrics_variables
chips = topologies.get_topology_desc("v5e:2x4", "tpu").devices

def described(tree, count, *axes):
    sharding = NamedSharding(Mesh(chips[:count], "batch"), PartitionSpec(*axes))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

loop = jax.jit(functools.partial(loop_steps, jax.jit(model.train_step)), donate_argnums=0)
for count in (1, 8):
    stack = described((images, labels), count, None, "batch")
    program = loop.lower(described(state, count), stack, 0, 4).compile()
    memory = program.memory_analysis()
    print(json.dumps(["all-reduce" in program.as_text(), memory.alias_size_in_bytes]))
"""


def test_the_loop_compiles_for_v5e_and_updates_its_state_in_place(compiles):
    described = {"TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_WORKER_HOSTNAMES": "localhost"}
    quiet = {"TPU_SKIP_MDS_QUERY": 1, "TPU_LOG_DIR": "disabled", "ALLOW_MULTIPLE_LIBTPU_LOAD": 1}
    done = run(sys.executable, "-c", COMPILE_THE_LOOP, env=described | quiet)
    assert done.returncode == 0, done.stderr[-3000:]
    all_reduces, reused = zip(*map(json.loads, done.stdout.splitlines()[-2:]), strict=True)
    assert all_reduces == (False, True)
    assert min(reused) >= 3 * 4 * 575_050  # The weights, and Adam's two averages.


def test_an_export_is_for_the_cpu_even_beside_a_tpu(configure, tmp_path, monkeypatch):
    model, options = tiny_model(), configure().cpu_export_options
    monkeypatch.setattr("jax._src.export._export.default_export_platform", lambda: "tpu")
    model.export(str(tmp_path / "plain"), verbose=False)
    model.export(str(tmp_path / "ours"), verbose=False, **options)
    plain, ours = (tf.saved_model.load(str(tmp_path / name)) for name in ("plain", "ours"))
    assert largest_difference([ours.serve(X)], [model(X)]) < 1e-6
    with pytest.raises(tf.errors.OpError, match="TPU"):
        plain.serve(X)
