"""The lessons' own cells, run until their first distributed step, which is traced or compiled.

Nothing here runs on a TPU: the TPUStrategy is real, and its devices are only described.
"""

import functools
import itertools

import keras
import pytest
import tensorflow as tf
from conftest import SOUND
from tensorflow.core.protobuf.tpu import topology_pb2
from tensorflow.python.client.session import _DeviceAttributes
from tensorflow.python.tpu.tpu_system_metadata import TPUSystemMetadata

import nbhelpers
from nbhelpers.settings import Settings
from nbhelpers.tools.lessons import cells_of, tagged
from scripts.cells import execute, twin_of

BASICS = ["03", "04"]
LATER = ["05", "06", "07", "08", "09", "11", "14"]
# Training stops where it would need the chip, so these reach each lesson's step for scoring.
SCORING = {
    "03": "net.evaluate(validation_batches, steps=validation_steps, verbose=0)",
    "04": "score(validation_examples)",
    "05": "",  # It scores on the host.
}
later_lesson, slow = pytest.mark.later_lesson, pytest.mark.slow
# These cells only time pipelines or run preflight, which is slow and makes no step.
SKIPPED_CELLS = (
    *('measure("', "speeds.items()))", "def eight_steps(", "nbhelpers.preflight("),
    *("estimated_seconds =", "def short_run(", "kill_gap =", "def fit_with_backup("),
)


class DescribedTPU(tf.distribute.cluster_resolver.SimpleClusterResolver):
    def __init__(self, cores):
        super().__init__(tf.train.ClusterSpec({}))
        self.cores, self.tpu_hardware_feature = cores, topology_pb2.TPUHardwareFeature()

    def get_tpu_system_metadata(self):
        names = ["CPU:0", *(f"TPU:{core}" for core in range(self.cores))]
        host = "/job:localhost/replica:0/task:0/device:"
        devices = [_DeviceAttributes(host + name, name[:3], 0, 0) for name in names]
        return TPUSystemMetadata(self.cores, 1, self.cores, None, devices)


def described_strategy(cores):
    tf.config.set_soft_device_placement(True)
    strategy = tf.distribute.TPUStrategy(DescribedTPU(cores))
    on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    for name in ("experimental_distribute_dataset", "distribute_datasets_from_function"):
        setattr(strategy, name, functools.partial(getattr(strategy, name), options=on_host))
    return strategy


class Reached(BaseException):
    """Carries the first call of `strategy.run` out of the lesson."""


def run_lesson(number, strategy, on_run, tmp_path, monkeypatch, done):
    """Execute a lesson's cells with `strategy` until `done()`, going on past failed TPU steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Settings, "connect", lambda _: strategy)
    monkeypatch.setattr(strategy, "run", functools.partial(on_run, strategy.run))
    names, notebook = {}, twin_of(number)
    sources = [cell.source for cell in cells_of(notebook, "code")]
    if number in SCORING:  # Their recipes are enough, and must take their branches for a TPU.
        *recipe, _ = (cell.source for cell in tagged(notebook, "recipe"))
        sources = [*sources[:2], recipe[0], "hardware = 'tpu'", *recipe[1:], SCORING[number]]
    for source in sources:
        if not any(text in source for text in SKIPPED_CELLS):
            try:
                execute(source, names)
            except tf.errors.InvalidArgumentError as error:
                assert "No OpKernel was registered to support Op 'TPU" in error.message
            except Reached:
                pass
            if done():
                keras.config.set_dtype_policy("float32")  # Lesson 3 sets another on a TPU.
                return names
    pytest.fail("The lesson ended before its step was reached.")


@pytest.mark.parametrize(
    ("lesson", "cores"),
    [
        *itertools.product(BASICS, [1, 8]),
        *(pytest.param(number, 8, marks=later_lesson) for number in LATER),
        *(pytest.param(number, 1, marks=slow) for number in LATER),
    ],
)
def test_traces_under_the_real_tpu_strategy(lesson, cores, tmp_path, monkeypatch):
    graphs, inputs = {}, []

    @tf.autograph.experimental.do_not_convert
    def record(real_run, step, args=()):
        result = real_run(step, args)
        graph = tf.compat.v1.get_default_graph()
        if any(op.type == "TPUReplicateMetadata" for op in graph.get_operations()):
            graphs[step.__name__] = graph
            inputs.extend(tf.nest.flatten(args, expand_composites=True))
        return result

    wanted = {"train_step", "test_step"} if SCORING.get(lesson) else {"train_step"}
    strategy = described_strategy(cores)
    names = run_lesson(
        lesson, strategy, record, tmp_path, monkeypatch, lambda: wanted <= set(graphs)
    )

    size = names["size"]
    assert all(x.shape.is_fully_defined() for x in inputs)
    assert {x.shape[0] for x in inputs} == {size // cores}
    ops = graphs["train_step"].get_operations()
    [metadata] = [op for op in ops if op.type == "TPUReplicateMetadata"]
    assert metadata.get_attr("num_replicas") == cores
    assert not metadata.get_attr("padding_map")
    model = names["imdb_lstm"](**names["sizes"]) if lesson == "09" else names["net"]
    # Batch norm has sums of its own, outside the optimizer's scope.
    sums = [op for op in ops if op.type == "CrossReplicaSum" and "adam" in op.name]
    summed = [op.outputs[0].shape for op in sums]
    assert summed == [variable.shape for variable in model.trainable_variables]


@later_lesson
@pytest.mark.parametrize("lesson", BASICS + [pytest.param(number, marks=slow) for number in LATER])
def test_passes_preflight_for_v5e(lesson, tmp_path, monkeypatch):
    steps = []

    @tf.autograph.experimental.do_not_convert
    def record(_, step, args=()):
        steps.append((step, tf.nest.map_structure(tf.TensorSpec.from_tensor, args)))
        raise Reached

    with monkeypatch.context() as patch:
        run_lesson(lesson, tf.distribute.get_strategy(), record, tmp_path, patch, lambda: steps)
    step, specs = steps[0]
    data = tf.data.Dataset.from_generator(lambda: iter(()), output_signature=specs)
    report = nbhelpers.preflight(lambda args: step(*args), "v5e-8", data=data)
    assert report.verdict == SOUND, report
    assert report.flops > 1e6
