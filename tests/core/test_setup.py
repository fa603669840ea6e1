"""Diagnosis, set-up, connecting and the doctor, on described machines."""

import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import tensorflow as tf
from conftest import HAS_COMPILER, ROOT, cli, run, tiny_model, write_pci

import nbhelpers
from nbhelpers import devices_tensorflow as tensorflow_backend
from nbhelpers import environment, machine
from nbhelpers import preparation as setup
from nbhelpers.diagnosis import choose_backend, diagnose, diagnose_extras
from nbhelpers.machine import Machine, inspect_machine
from nbhelpers.versions import BOUNDS, bounded
from scripts.cells import run_cells

V5E, NETWORK_CARD = ("0x1ae0", "0x0063"), ("0x1ae0", "0x0042")
COMMON = dict.fromkeys(["importlib-resources", "matplotlib", "pillow", "scipy"], "1") | {
    "tensorflow-datasets": "4.9.10",
    "tensorflow-metadata": "1.21.0",
    "keras": "3.13.2",
    "jax": "0.11.2",
    "numpy": "2.1.3",
}
COLAB_CPU = Machine("Colab", None, (3, 13), COMMON | {"tensorflow": "2.20.0", "protobuf": "5.29.6"})
COLAB_TPU = Machine("Colab", "v5e", (3, 13), COMMON | {"libtpu": "0.0.50", "protobuf": "7.36.2"})
KAGGLE = Machine("Kaggle", "v5e", (3, 12), COLAB_TPU.packages | {"tensorflow-cpu": "2.20.0"})
RECIPE = {"tensorflow-tpu": "2.19.1", "protobuf": "5.29.6", "tensorflow-metadata": "1.17.2"}
MENDED = Machine("Kaggle", "v5e", (3, 12), COLAB_TPU.packages | RECIPE)
TENSORFLOW_CPU = "tensorflow-cpu" + BOUNDS["tensorflow"]


@pytest.mark.parametrize(
    ("variables", "devices", "platform", "chip"),
    [
        ({}, [], "local", None),
        ({}, [NETWORK_CARD, ("0x8086", "0x0063")], "local", None),
        ({}, [NETWORK_CARD, ("0x1ae0", "0x005e")], "TPU VM", "v4"),
        ({}, [("0x1ae0", "0x0083")], "TPU VM", "TPU8i"),
        ({}, [("0x1ae0", "0x007c")], "TPU VM", "TPU8t"),
        ({"COLAB_TPU_1VM": ""}, [NETWORK_CARD], "Colab", None),
        ({"COLAB_TPU_1VM": "1"}, [("0x1ae0", "0x006f")], "Colab", "v6e"),
        ({"COLAB_TPU_1VM": "1"}, [], "Colab", "unidentified"),
        ({"ISTPUVM": "1"}, [V5E], "Kaggle", "v5e"),
        ({"KAGGLE_KERNEL_RUN_TYPE": "Batch", "COLAB_RELEASE_TAG": "x"}, [], "Kaggle", None),
    ],
)
def test_platform_and_chip(tmp_path, variables, devices, platform, chip):
    os.environ.update(variables, NBHELPERS_PCI_DIR=str(write_pci(tmp_path, *devices)))
    machine = inspect_machine()
    assert (machine.platform, machine.chip) == (platform, chip)


def test_each_platform_gets_its_own_plan():
    mend = ["tensorflow-metadata==1.17.2"]
    held = ["keras==3.13.2", "numpy==2.1.3", "protobuf==5.29.6", "jax==0.11.2"]
    assert diagnose(COLAB_CPU, "tensorflow").install == [*mend, *held]
    kaggle = diagnose(KAGGLE, "tensorflow")
    assert (kaggle.remove, kaggle.install) == (
        ["tensorflow-cpu"],
        ["tensorflow-tpu==2.19.1", *mend],
    )
    assert diagnose(MENDED, "tensorflow").advice() == diagnose(KAGGLE, "jax").advice() == ""
    assert diagnose(COLAB_TPU, "jax").install[0] == TENSORFLOW_CPU


@pytest.mark.parametrize(
    ("machine", "variable", "tpu_name", "expected"),
    [
        (COLAB_CPU, "", "local", "tensorflow"),
        (COLAB_CPU, "jax", "local", "jax"),
        (COLAB_TPU, "", "local", "jax"),
        (COLAB_TPU, "tensorflow", "local", "tensorflow"),
        (KAGGLE, "", "local", "jax"),
        (KAGGLE, "", "my-pod", "tensorflow"),
        (MENDED, "", "local", "tensorflow"),
    ],
)
def test_the_automatic_backend(machine, variable, tpu_name, expected):
    os.environ["KERAS_BACKEND"] = variable
    assert choose_backend("auto", machine, tpu_name) == expected
    assert choose_backend("jax", machine, tpu_name) == "jax"


def test_a_working_tensorflow_of_googles_images_is_kept():
    image = replace(MENDED, packages=MENDED.packages | {"tensorflow-tpu": "2.18.0"})
    assert diagnose(image, "tensorflow").advice() == ""
    finds_no_chip = replace(MENDED, packages=MENDED.packages | {"tensorflow-tpu": "2.20.0"})
    assert diagnose(finds_no_chip, "tensorflow").remove == ["tensorflow-tpu"]


@pytest.mark.parametrize("name", ["local", "grpc://127.0.0.1:8470", "my-pod"])
def test_only_a_tpus_name_needs_googles_api_client(name):
    asked = diagnose_extras(MENDED, (), name).install[:2]
    assert asked == (["google-api-python-client<3", "oauth2client<5"] if name == "my-pod" else [])


def test_another_backend_is_refused():
    os.environ["KERAS_BACKEND"] = "torch"
    with pytest.raises(nbhelpers.ParameterError, match="KERAS_BACKEND must be one of"):
        nbhelpers.setup("auto")


def test_the_quickstart_needs_nothing_on_colab_or_kaggle():
    stock = {name: v for name, v in COLAB_TPU.packages.items() if name != "importlib-resources"}
    for each in (replace(COLAB_TPU, packages=stock), COLAB_CPU, KAGGLE):
        assert diagnose(each, "jax", tf_data=False).problems == []


def test_only_keras_on_jax_needs_scipy():
    packages = {name: version for name, version in MENDED.packages.items() if name != "scipy"}
    assert diagnose(Machine("local", None, (3, 12), packages), "jax").install[:1] == bounded(
        "scipy"
    )
    assert diagnose(Machine("local", None, (3, 12), packages), "tensorflow").install == []


@pytest.mark.parametrize(("version", "too_old"), [("3.9.2", True), ("3.10.0", False)])
def test_an_old_keras_is_upgraded_and_not_pinned(version, too_old):
    found = diagnose(replace(COLAB_TPU, packages=COLAB_TPU.packages | {"keras": version}), "jax")
    asked = [each for each in found.install if each.startswith("keras")]
    assert asked == (bounded("keras") if too_old else [f"keras=={version}"])


@pytest.mark.parametrize(
    ("machine", "backend", "message"),
    [
        (COLAB_TPU, "tensorflow", r"(?s)Python 3\.12.*13_keras_on_jax"),
        (Machine("Colab", "TPU7x", (3, 12), {}), "tensorflow", "(?s)TPU7x.*13_keras_on_jax"),
        (Machine("Colab", "TPU8t", (3, 12), {}), "tensorflow", "(?s)TPU8t.*13_keras_on_jax"),
        (MENDED, "jax", "Factory reset"),
    ],
)
def test_asking_for_a_chip_on_a_closed_route_stops_and_installs_nothing(
    set_up, machine, backend, message
):
    with pytest.raises(nbhelpers.SetupError, match=message):
        set_up(machine, backend=backend, device="tpu")
    assert set_up.pip == []


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_colabs_tpu_image_gets_a_tensorflow_that_leaves_the_chip_alone(set_up, device):
    del os.environ["TPU_LOAD_LIBRARY"]
    after = replace(COLAB_TPU, packages=COLAB_TPU.packages | {"tensorflow-cpu": "2.22.0"})
    set_up(COLAB_TPU, after, device=device)
    assert [command[:2] for command in set_up.pip] == [["install", TENSORFLOW_CPU]]
    assert os.environ["TPU_LOAD_LIBRARY"] == "0"


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"tpu_name": "my-pod"}])
def test_a_run_without_this_hosts_chip_gets_no_tpu_recipe(set_up, options, capsys):
    client = {"google-api-python-client": "2.0.0", "oauth2client": "4.1.3"}  # For a TPU's name.
    set_up(replace(KAGGLE, packages=KAGGLE.packages | client), **options)
    assert (set_up.pip, "tensorflow-tpu" in capsys.readouterr().out) == ([], False)
    set_up(replace(MENDED, packages=MENDED.packages | client), **options)
    assert not set(environment.PLUGIN_VARIABLES) & set(os.environ)


@pytest.fixture
def set_up(monkeypatch):
    """Runs set-up on a described machine, which becomes `after` once pip has installed."""

    def set_up(
        before, after=None, backend="tensorflow", pip_status=0, pip_says="no route", **options
    ):
        def pip(command, **_):
            set_up.pip.append(command[5:])
            return subprocess.CompletedProcess(command, pip_status, "", pip_says)

        monkeypatch.setattr(setup, "inspect_machine", lambda: after if set_up.pip else before)
        monkeypatch.setattr(setup, "subprocess", SimpleNamespace(run=pip))
        nbhelpers.setup(backend, **options)

    set_up.pip = []
    monkeypatch.setattr(setup, "_stale_modules", set())
    return set_up


def test_without_internet_kaggle_loses_nothing(set_up):
    with pytest.raises(nbhelpers.SetupError, match="Turn on Internet"):
        set_up(KAGGLE, pip_status=1)
    assert [command[:2] for command in set_up.pip] == [["install", "--dry-run"]]


def test_a_conflict_of_versions_is_not_blamed_on_the_network(set_up):
    with pytest.raises(nbhelpers.SetupError, match="No release suits this runtime"):
        set_up(KAGGLE, pip_status=1, pip_says="ERROR: ResolutionImpossible")


@pytest.mark.parametrize("options", [{}, {"backend": "jax", "tf_data": False}])
def test_a_numpy_that_breaks_tensorflow_stops_set_up_on_a_laptop(set_up, options):
    packages = COMMON | {"tensorflow": "2.22.1", "numpy": "2.6.0"}
    with pytest.raises(nbhelpers.SetupError, match=r"(?s)NumPy 2\.6\.0.*install 'numpy.*<2\.6'"):
        set_up(Machine("local", None, (3, 13), packages), **options)
    assert set_up.pip == []


def test_replacing_a_loaded_module_asks_for_a_restart_until_it_happens(set_up):
    for _ in range(2):
        with pytest.raises(nbhelpers.SetupError, match="Restart once"):
            set_up(KAGGLE, MENDED)
    assert [command[0] for command in set_up.pip] == ["install", "uninstall", "install"]


def test_elsewhere_the_commands_are_only_printed(set_up, capsys):
    set_up(Machine("TPU VM", "v4", (3, 12), KAGGLE.packages))
    assert set_up.pip == []
    assert "python -m pip install tensorflow-tpu==2.19.1" in capsys.readouterr().out


def test_variables_give_the_chip_to_one_library():
    for name in ("JAX_PLATFORMS", "TPU_LOAD_LIBRARY", "NO_GCE_CHECK"):
        del os.environ[name]
    environment.prepare(KAGGLE, "jax")
    assert not {"JAX_PLATFORMS", "NO_GCE_CHECK", *environment.PLUGIN_VARIABLES} & set(os.environ)

    with mock.patch("importlib.util.find_spec", lambda _: SimpleNamespace(origin="/l/__init__.py")):
        for _ in range(2):
            environment.prepare(MENDED, "tensorflow")
    assert os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "/l/libtpu.so"
    assert os.environ["TF_XLA_FLAGS"] == "--tf_mlir_enable_mlir_bridge=true"
    assert os.environ["JAX_PLATFORMS"] == "cpu"
    assert not set(environment.PLUGIN_VARIABLES) & set(environment.cpu_only())


def test_jax_keeps_a_cpu_beside_the_chip():
    os.environ["JAX_PLATFORMS"] = "tpu"
    for _ in range(2):
        environment.prepare(COLAB_TPU, "jax")
    assert os.environ["JAX_PLATFORMS"] == "tpu,cpu"


def test_a_chip_that_tensorflow_cannot_drive_is_announced_or_refused(tmp_path, capsys):
    os.environ["NBHELPERS_PCI_DIR"] = str(write_pci(tmp_path / "pci", V5E))
    settings = nbhelpers.start("lesson", {"output_dir": tmp_path}, on_jax="15_jax_custom_loop")
    assert (settings.device, settings.preset) == ("cpu", "quick")
    said = capsys.readouterr().out
    assert all(text in said for text in ("NOT USING THE TPU (v5e)", "Or take", "15_jax_custom"))
    assert nbhelpers.connect("auto") is nbhelpers.cpu_strategy(8)
    assert "NOT USING THE TPU" in capsys.readouterr().out
    assert nbhelpers.connect("cpu") is nbhelpers.cpu_strategy(8)
    assert "NOT USING" not in capsys.readouterr().out
    with pytest.raises(nbhelpers.SetupError, match=r"\(v5e\) is present.*cannot see it"):
        nbhelpers.connect("tpu")


def test_a_chip_that_the_right_tensorflow_cannot_see_is_an_error(monkeypatch):
    monkeypatch.setattr("nbhelpers.devices.inspect_machine", lambda: MENDED)
    with pytest.raises(nbhelpers.SetupError, match="another process holds the chip"):
        nbhelpers.connect("auto")


@pytest.mark.later_lesson
def test_logical_cpus_stay_local_once_a_remote_worker_is_connected(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}"]}
    serve = f"import tensorflow as tf; tf.distribute.Server({cluster}).join()"
    client = f"""
import nbhelpers; nbhelpers.setup(); nbhelpers.connect("cpu")
import tensorflow as tf
from nbhelpers.devices_tensorflow import cpu_strategy
spec = tf.train.ClusterSpec({cluster})
master = "grpc://{cluster["worker"][0]}"
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(spec, master)
tf.config.experimental_connect_to_cluster(resolver)
assert "/job:worker" in (tf.ones(1) + 1).device
with cpu_strategy(4).scope():
    copies = tf.Variable(1.0).values
print([copy.device for copy in copies])
"""
    with nbhelpers.start_processes(serve, tmp_path):
        done = run(sys.executable, "-c", client, env={"no_grpc_proxy": "127.0.0.1"})
    assert done.returncode == 0, done.stderr[-2000:]
    assert str([tensorflow_backend.local_cpu(n) for n in range(4)]) in done.stdout


def test_a_model_in_a_scope_gets_no_xla_beside_a_tpu(monkeypatch):
    """The TPU build of TensorFlow has no XLA for the CPU, and Keras's default asks for it."""
    seen = [*tf.config.list_physical_devices("CPU"), SimpleNamespace(device_type="TPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: seen)
    outside = nbhelpers.build_model("mlp")
    outside.compile()
    assert (outside.jit_compile, tiny_model(1).jit_compile) == (True, False)


@pytest.fixture
def tpu_calls(monkeypatch):
    """Replaces TensorFlow's TPU calls with recorders that enforce their real signatures."""
    calls = mock.Mock()
    for owner, name in (
        (tf.distribute.cluster_resolver, "TPUClusterResolver"),
        (tf.config, "experimental_connect_to_cluster"),
        (tf.tpu.experimental, "initialize_tpu_system"),
        (tf.distribute, "TPUStrategy"),
    ):
        recorder = mock.create_autospec(getattr(owner, name))
        recorder.side_effect = getattr(calls, name)
        monkeypatch.setattr(owner, name, recorder)
    calls.TPUStrategy.return_value.num_replicas_in_sync = 8
    monkeypatch.setattr(tensorflow_backend, "start_devices", lambda *_: {"cpu", "tpu"})
    yield calls
    tensorflow_backend._accelerator_strategy.cache_clear()


def connection_sequence(calls, name):
    resolver = calls.TPUClusterResolver.return_value
    return [
        mock.call.TPUClusterResolver(tpu=name),
        mock.call.experimental_connect_to_cluster(resolver),
        mock.call.initialize_tpu_system(resolver),
        mock.call.TPUStrategy(resolver),
    ]


@pytest.mark.parametrize("name", ["local", "my-pod-slice", "grpc://127.0.0.1:8470"])
def test_a_tpu_is_connected_once(tpu_calls, name):
    assert nbhelpers.connect("auto", name) is nbhelpers.connect("tpu", name)
    assert tpu_calls.mock_calls == connection_sequence(tpu_calls, name)
    assert os.getenv("TPU_NAME", "local") == name


def test_lesson_1_makes_the_same_calls_once(tpu_calls):
    run_cells(
        1, "connecting", "connecting", settings=SimpleNamespace(device="tpu"), tpu_name="local"
    )
    assert tpu_calls.mock_calls == connection_sequence(tpu_calls, "local")[:3]


def test_lesson_2_adds_the_strategy_and_initialises_once(tpu_calls):
    run_cells(
        2, "connecting", "connecting", settings=SimpleNamespace(device="tpu"), tpu_name="local"
    )
    expected = connection_sequence(tpu_calls, "local")
    assert tpu_calls.mock_calls == [*expected, expected[-1]]


def test_a_failed_connection_gives_its_cause(tpu_calls):
    tpu_calls.initialize_tpu_system.side_effect = tf.errors.NotFoundError(None, None, "no cores")
    with pytest.raises(nbhelpers.SetupError, match="no cores"):
        nbhelpers.connect("tpu")


def test_import_and_set_up_leave_tensorflow_unloaded():
    code = (
        "import sys, nbhelpers; nbhelpers.setup(); print({'tensorflow', 'keras'} & {*sys.modules})"
    )
    assert run(sys.executable, "-c", code).stdout.endswith("set()\n")


@pytest.mark.skipif(sys.platform != "linux", reason="Scheduling policies are Linux's.")
@pytest.mark.parametrize(("before", "after"), [("OTHER", "BATCH"), ("IDLE", "IDLE")])
def test_set_up_asks_for_batch_scheduling_unless_a_policy_was_chosen(before, after):
    script = f"""
import os, nbhelpers
os.sched_setscheduler(0, os.SCHED_{before}, os.sched_param(0))
nbhelpers.setup()
assert os.sched_getscheduler(0) == os.SCHED_{after}
"""
    done = run(sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.later_lesson
def test_doctor_passes_this_machine():
    done = cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"]) == (0, [])
    assert "CPU" in report["devices"]
    assert report["versions"]["tensorflow"] == machine.installed_versions()["tensorflow"]


@pytest.mark.skipif(
    not HAS_COMPILER, reason="A healthy TPU runtime has libtpu. Run `make compiler`."
)
def test_doctor_passes_a_chip_that_only_jax_can_drive(tmp_path):
    described = {"NBHELPERS_PCI_DIR": write_pci(tmp_path, V5E), "COLAB_TPU_1VM": "1"}
    done = cli("doctor", "--json", env=described | {"KERAS_BACKEND": "tensorflow"})
    report = json.loads(done.stdout)
    assert (done.returncode, report["backend"], report["chip"]) == (0, "jax", "v5e")
    assert re.search(r"Python 3\.12|tensorflow-tpu==", report["tensorflow_route"])


def test_doctor_survives_a_tensorflow_that_crashes(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; os.kill(os.getpid(), 9)")
    done = cli("doctor", env={"PYTHONPATH": tmp_path})
    assert done.returncode == 1
    assert "TensorFlow does not import: it crashed (status -9)" in done.stdout


def test_doctor_works_with_nothing_installed():
    done = run(sys.executable, "-S", "-m", "nbhelpers", "doctor", cwd=ROOT)
    assert done.returncode == 1
    assert "TensorFlow is not installed" in done.stdout
