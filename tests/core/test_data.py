import os
import socket
import sys

import numpy as np
import pytest
from conftest import run

import nbhelpers
from nbhelpers import datasets


@pytest.mark.parametrize("name", datasets.SAMPLE_SIZES)
def test_samples_have_every_class_and_no_leak(name):
    data = nbhelpers.load_data(name)
    assert (len(data.x_train), len(data.x_test)) == datasets.SAMPLE_SIZES[name]
    assert set(data.y_train) == set(data.y_test) == set(range(len(data.class_names)))
    key = str if name == "imdb_reviews" else np.ndarray.tobytes
    assert not set(map(key, data.x_train)) & set(map(key, data.x_test))


def test_samples_stay_under_10_mb():
    assert sum(file.stat().st_size for file in datasets.SAMPLES.iterdir()) < 10_000_000


@pytest.mark.parametrize(
    ("name", "count"), [("fashion_cnn", 1_619_470), ("imdb_lstm", 1_300_641), ("mlp", 575_050)]
)
def test_reference_models_have_their_published_sizes(name, count):
    assert nbhelpers.build_model(name).count_params() == count


def test_full_reads_the_tfds_folder(tfds_folder):
    os.environ["TFDS_DATA_DIR"] = str(tfds_folder)
    full, sample = nbhelpers.load_data("mnist", "full"), nbhelpers.load_data("mnist")

    def pairs(images, labels):
        return sorted(zip(map(np.ndarray.tobytes, images), labels, strict=True))

    assert pairs(full.x_train, full.y_train) == pairs(sample.x_train, sample.y_train)
    assert (full.label, len(full.y_test)) == ("mnist (TFDS)", 2000)


def test_a_standalone_notebook_takes_a_named_slice(tfds_folder, monkeypatch):
    os.environ.update(TFDS_DATA_DIR=str(tfds_folder), NBHELPERS_SAMPLE_SOURCE="tfds")
    monkeypatch.setitem(datasets.SAMPLE_SIZES, "mnist", (50, 10))
    assert (
        repr(nbhelpers.load_data("mnist")) == "mnist (TFDS sample): 50 training, 10 test examples"
    )


def test_missing_data_is_reported_when_the_network_is_silent(tmp_path):
    code = (
        "import nbhelpers, nbhelpers.datasets as net; net.REACH_SECONDS = 1;"
        "nbhelpers.setup(); nbhelpers.load_data('mnist', 'full')"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:  # A proxy that never answers.
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        variables = {"https_proxy": proxy, "http_proxy": proxy, "no_proxy": ""}
        done = run(sys.executable, "-c", code, env=variables | {"TFDS_DATA_DIR": tmp_path})
    assert "DataError: mnist is not in" in done.stderr
    assert "TFDS_DATA_DIR" in done.stderr


def test_a_download_with_a_wrong_checksum_names_its_cause(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    def load(*_, **__):
        raise tfds.download.download_manager.NonMatchingChecksumError("another file")

    os.environ["TFDS_DATA_DIR"] = str(tmp_path)
    monkeypatch.setattr(datasets, "check_reachable", lambda _: None)
    monkeypatch.setattr(tfds, "load", load)
    with pytest.raises(nbhelpers.DataError, match="not the file that TFDS expects"):
        nbhelpers.load_data("mnist", "full")
