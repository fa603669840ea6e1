"""Logical CPU devices that pass for accelerators, so that a lesson takes its own branches for them.

No accelerator's code runs. `test_tpu_path.py` traces the steps under the real TPUStrategy.
"""

from unittest import mock

import tensorflow as tf

from nbhelpers import devices
from nbhelpers import devices_tensorflow as backend
from nbhelpers.exercises.on_tensorflow import _StrictStrategy
from tpu_check.trace import on_tensorflow

TWO_CPUS = [backend.local_cpu(index) for index in range(2)]


class StandInTPU(_StrictStrategy):
    def __init__(self, resolver):
        super().__init__(TWO_CPUS, tf.distribute.ReductionToOneDevice())


def report_two(kind, monkeypatch):
    """Until the test ends, this machine has two devices of the kind "tpu" or "gpu"."""

    def also_lists(real):
        stand_ins = tf.config.list_logical_devices("CPU")[:2]
        return lambda asked=None: stand_ins if asked == kind.upper() else real(asked)

    for name in ("list_physical_devices", "list_logical_devices"):
        monkeypatch.setattr(tf.config, name, also_lists(getattr(tf.config, name)))
    monkeypatch.setattr(devices, "choose_device", lambda *_: kind)
    monkeypatch.setattr(backend, "_accelerator_strategy", backend._accelerator_strategy.__wrapped__)

    if kind == "tpu":
        monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", mock.Mock())
        monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", mock.Mock())
        monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", mock.Mock())
        monkeypatch.setattr(tf.distribute, "TPUStrategy", StandInTPU)
        # TensorFlow's build for TPUs has no XLA for the CPU, which preflight lowers a step with.
        no_xla = mock.Mock(side_effect=ValueError("No matching device found for XLA_CPU_JIT"))
        monkeypatch.setattr(type(tf.function(id)), "experimental_get_compiler_ir", no_xla)
        monkeypatch.setattr(on_tensorflow, "_has_xla", lambda: False)
    else:
        mirror = tf.distribute.MirroredStrategy.__init__

        def mirror_every_gpu(self, devices=None, cross_device_ops=None):
            mirror(self, devices or TWO_CPUS, cross_device_ops)

        monkeypatch.setattr(tf.distribute.MirroredStrategy, "__init__", mirror_every_gpu)
