"""Slow: real installs in scratch environments, including Colab's and Kaggle's package sets."""

import json
import shlex
import shutil
import sys

import pytest
from conftest import HAS_COMPILER, ROOT, run, write_pci

from scripts.compat import COLAB_KERNEL, COLAB_TPU, make_environment, versions_in

pytestmark = pytest.mark.slow
HOSTED = [
    *("keras==3.13.2", "numpy==2.1.3", "tensorflow-datasets==4.9.10"),
    *("importlib-resources", "matplotlib"),
]
COLAB_CPU = [
    *("tensorflow==2.20.0", "protobuf==5.29.6", "tensorflow-metadata==1.21.0"),
    *(*HOSTED, *COLAB_KERNEL, "papermill"),
]


@pytest.fixture
def environment(tmp_path):
    yield lambda version, requirements: make_environment(tmp_path / "env", version, requirements)
    shutil.rmtree(tmp_path / "env")


@pytest.fixture
def chip(tmp_path):
    """A described v5e, which nothing may ask a metadata server about."""
    folder = write_pci(tmp_path / "pci", ("0x1ae0", "0x0063"))
    return {"NBHELPERS_PCI_DIR": folder, "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}


def run_export(python, name, tmp_path, variables, *parameters):
    variables = variables | {"PATH": f"{python.parent}:/usr/bin:/bin"}
    notebook = ROOT / "notebooks" / "colab" / f"{name}.ipynb"
    return run(
        python, "-m", "papermill", notebook, "out.ipynb", *parameters, cwd=tmp_path, env=variables
    )


@pytest.fixture(params=["wheel", "git"])
def course(request, tmp_path):
    """What to give pip. The wheel is built from the working tree, and git has the last commit."""
    if request.param == "git":
        return f"git+{ROOT.as_uri()}"
    built = run(sys.executable, "-m", "build", "--wheel", "-o", tmp_path / "dist", ROOT)
    assert built.returncode == 0, built.stderr[-3000:]
    return str(next(tmp_path.glob("dist/*.whl")))


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_lessons_run_without_the_lock(environment, course, version, tmp_path):
    """Each case has an empty environment, and shares only pip's downloads with the others.

    To run one, add `-k "without_the_lock and git and 3.13"`.
    """
    python = environment(version, [course])
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    consistent = run(python, "-m", "pip", "check", **outside)
    assert consistent.returncode == 0, consistent.stdout

    lessons = ["00_quickstart", "03_keras_fit", "14_your_own_model"]
    done = run(python.with_name("nbhelpers"), "run", *lessons, **outside)
    assert done.returncode == 0, done.stdout + done.stderr
    installed = versions_in(python)
    for lesson in lessons:  # Their kernels must have been this environment's.
        used = json.loads((tmp_path / "outputs" / lesson / "results.json").read_text())["versions"]
        assert used["python"].startswith(version)
        assert (used["tensorflow"], used["jax"]) == (installed["tensorflow"], installed["jax"])


def test_the_printed_command_mends_a_numpy_that_breaks_tensorflow(environment):
    python = environment("3.13", ["tensorflow==2.22.1", "numpy==2.6.0"])
    assert "_tf_api_names" in run(python, "-c", "import tensorflow").stderr
    code = "import nbhelpers; nbhelpers.setup(); import tensorflow, tensorflow_datasets"
    refused = run(python, "-c", code, cwd=ROOT)
    assert "TensorFlow cannot be imported with NumPy 2.6.0" in refused.stderr
    _, *arguments = shlex.split(refused.stderr.splitlines()[-1])
    assert run(python, *arguments).returncode == 0
    done = run(python, "-c", code, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-3000:]


def test_extras_leave_colabs_packages_alone(environment):
    """The newest Orbax needs a newer protobuf, and the newest jax a newer NumPy."""
    python = environment("3.13", COLAB_CPU)
    before = versions_in(python)
    code = """
import nbhelpers; nbhelpers.setup("jax", extras=["orbax", "grain", "sklearn"])
import tensorflow, tensorflow_datasets as tfds, orbax.checkpoint, grain, sklearn; tfds.core
"""
    done = run(python, "-c", code, cwd=ROOT, env={"COLAB_TPU_1VM": ""})
    assert done.returncode == 0, done.stderr[-3000:]
    after = versions_in(python)
    assert [name for name in before if after[name] != before[name]] == ["tensorflow-metadata"]


def test_colab_cpu_mends_tfds_and_trains(environment, tfds_folder, tmp_path):
    python = environment("3.13", COLAB_CPU)
    variables = {"COLAB_TPU_1VM": "", "TFDS_DATA_DIR": tfds_folder}
    done = run_export(python, "03_keras_fit", tmp_path, variables)
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads((tmp_path / "outputs/03_keras_fit/results.json").read_text())
    assert results["versions"]["tensorflow-metadata"] == "1.17.2"
    assert results["data"] == "mnist (TFDS sample)"


def test_on_colab_tpu_asking_tensorflow_for_the_chip_is_an_error(environment, chip, tmp_path):
    """`make compat` runs every export on these packages."""
    python = environment("3.13", COLAB_TPU)
    variables = chip | {"COLAB_TPU_1VM": "1"}
    done = run_export(python, "03_keras_fit", tmp_path, variables, "-p", "device", "tpu")
    assert (done.returncode, "no build for Python 3.13" in done.stderr) == (1, True)
    assert "tensorflow_cpu" not in run(python, "-m", "pip", "freeze").stdout.replace("-", "_")


@pytest.mark.skipif(not HAS_COMPILER, reason="tensorflow-tpu needs libtpu. Run `make compiler`.")
@pytest.mark.parametrize(
    ("variable", "packages"),
    [
        ("ISTPUVM", [*HOSTED, "tensorflow-cpu==2.20.0", "jax==0.6.2", "libtpu==0.0.17"]),
        ("COLAB_TPU_1VM", COLAB_TPU),
    ],
    ids=["Kaggle", "Colab with Python 3.12"],
)
def test_the_tpu_recipe_installs_once(environment, chip, variable, packages):
    python = environment("3.12", packages)
    options = {"cwd": ROOT, "env": chip | {variable: "1"}}
    outputs, frozen = [], []
    for _ in range(2):
        done = run(python, "-c", "import nbhelpers; nbhelpers.setup()", **options)
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
        frozen.append(run(python, "-m", "pip", "freeze").stdout)
    assert ["Installing" in output for output in outputs] == [True, False]
    assert frozen[0] == frozen[1]
    assert "tensorflow_tpu==2.19.1" in frozen[0].replace("-", "_")

    # The TPU build must import beside the rest, and train when the chip is left alone.
    code = """
import nbhelpers; nbhelpers.setup(); strategy = nbhelpers.connect("cpu", replicas=2)
import keras, tensorflow_datasets as tfds; tfds.core
with strategy.scope():
    net = nbhelpers.build_model("mlp"); net.compile("adam", "sparse_categorical_crossentropy")
mnist = nbhelpers.load_data("mnist")
net.fit(mnist.x_train[:16] / 255, mnist.y_train[:16], 8)
"""
    done = run(python, "-c", code, **options)
    assert done.returncode == 0, done.stderr[-3000:]
