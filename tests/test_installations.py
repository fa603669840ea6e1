"""Slow: real installs in scratch environments, including Colab's and Kaggle's package sets."""

import json
import shutil
import sys

import pytest
from conftest import HAS_COMPILER, ROOT, run, write_pci

from scripts.compat import make_environment

pytestmark = pytest.mark.slow
HOSTED = ["keras==3.13.2", "tensorflow-datasets==4.9.10", "importlib-resources", "matplotlib"]
KERNEL = ["ipykernel==6.17.1", "ipython==7.34.0", "papermill"]
COLAB_TPU = [*HOSTED, "jax==0.7.2", "libtpu==0.0.21.1", "protobuf==7.35.1"]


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


def test_a_wheel_and_a_git_url_both_carry_the_lessons(environment, tmp_path):
    assert run(sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT).returncode == 0
    python = environment("3.12", [str(next(tmp_path.glob("*.whl")))])
    command = [python.with_name("nbhelpers"), "run", "0", "3", "14"]
    done = run(*command, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert run(python, "-m", "pip", "uninstall", "-y", "nbhelpers").returncode == 0
    assert run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}").returncode == 0
    done = run(*command, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_colab_cpu_mends_tfds_and_trains(environment, tfds_folder, tmp_path):
    pins = ["tensorflow==2.20.0", "protobuf==5.29.6", "tensorflow-metadata==1.21.0"]
    python = environment("3.13", [*HOSTED, *KERNEL, *pins])
    variables = {"COLAB_TPU_1VM": "", "TFDS_DATA_DIR": tfds_folder}
    done = run_export(python, "03_keras_fit", tmp_path, variables)
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads((tmp_path / "outputs/03_keras_fit/results.json").read_text())
    assert results["versions"]["tensorflow-metadata"] == "1.17.2"
    assert results["data"] == "mnist (TFDS sample)"


def test_on_colab_tpu_asking_tensorflow_for_the_chip_is_an_error(environment, chip, tmp_path):
    """`make compat` runs every export on these packages."""
    python = environment("3.13", [*COLAB_TPU, *KERNEL])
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
nbhelpers.train(net, nbhelpers.training_batches(mnist.x_train, mnist.y_train, 8), 2)
"""
    done = run(python, "-c", code, **options)
    assert done.returncode == 0, done.stderr[-3000:]
