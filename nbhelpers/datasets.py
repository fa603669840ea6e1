"""The course's three data sets, as NumPy arrays: a bundled sample, or all of it from TFDS."""

import contextlib
import io
import json
import os
import threading
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbhelpers.errors import DataError, ParameterError, suggestion
from nbhelpers.parameters import one_of, require

REACH_SECONDS = 10
SAMPLES = Path(__file__).parent / "samples"
SAMPLE_SIZES = {
    "mnist": (12_000, 2_000),
    "fashion_mnist": (8_000, 1_000),
    "imdb_reviews": (4_200, 800),
}
CLASS_NAMES = {
    "mnist": tuple("0123456789"),
    "fashion_mnist": (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "imdb_reviews": ("negative", "positive"),
}


@dataclass(frozen=True, eq=False)
class Data:
    """Images are uint8, shaped (n, 28, 28, 1); reviews are strings; labels are int32."""

    name: str
    source: str
    class_names: tuple[str, ...]
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    @property
    def train_examples(self) -> int:
        return len(self.y_train)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.source})"

    def __repr__(self) -> str:
        return f"{self.label}: {self.train_examples:,} training, {len(self.y_test):,} test examples"


def load_data(name: str, preset: str = "quick") -> Data:
    """Load "mnist", "fashion_mnist" or "imdb_reviews": a real sample ("quick") or all ("full")."""
    require("name", name, one_of(*SAMPLE_SIZES))
    require("preset", preset, one_of("quick", "full"))
    if preset == "full":
        source, arrays = "TFDS", read_tfds(name, "train", "test")
    elif os.getenv("NBHELPERS_SAMPLE_SOURCE") == "tfds":  # Standalone notebooks bundle no data.
        train, test = SAMPLE_SIZES[name]
        source, arrays = "TFDS sample", read_tfds(name, f"train[:{train}]", f"test[:{test}]")
    else:
        with np.load(SAMPLES / f"{name}.npz") as stored:
            source, arrays = "bundled sample", dict(stored)
        if name == "imdb_reviews":
            for key in ("x_train", "x_test"):
                arrays[key] = np.array(json.loads(arrays[key].tobytes()), dtype=object)
    return Data(name, source, CLASS_NAMES[name], **arrays)


def read_tfds(name: str, train_split: str, test_split: str) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for part, split in (("train", train_split), ("test", test_split)):
        dataset, _ = load_tfds(name, split)
        batches = list(dataset.batch(4096).as_numpy_iterator())
        x, y = (np.concatenate(column) for column in zip(*batches, strict=True))
        if x.dtype == object:
            x = np.array([text.decode() for text in x], dtype=object)
        arrays |= {f"x_{part}": x, f"y_{part}": y.astype(np.int32)}
    return arrays


def check_tfds(name: str) -> None:
    """Stop within seconds if TFDS has no such (input, label) pairs on disk or within reach.

    Offline, `tfds.load` itself goes on trying for minutes.
    """
    import tensorflow_datasets as tfds

    if not hasattr(tfds, "core"):
        raise DataError("TensorFlow Datasets failed to import. `nbhelpers doctor` gives the fix.")
    known = tfds.list_builders(with_community_datasets=False)
    if name.split("/")[0].split(":")[0] not in known:
        raise ParameterError(
            f"{name!r} is not a file, a folder or a TFDS data set.{suggestion(name, known)}"
        )
    builder = tfds.builder(name, data_dir=_tfds_folder())
    if not builder.info.supervised_keys:
        raise DataError(f"TFDS's {name} does not consist of (input, label) pairs. Choose another.")
    if not builder.is_prepared():
        try:
            check_reachable(next(iter(builder.url_infos or {}), None))
        except OSError as error:
            raise _no_download(name, error) from error
        print(f"Downloading {name} with TensorFlow Datasets.")


def load_tfds(name: str, split: str | None = None) -> tuple[Any, Any]:
    """`tfds.load` as (input, label) pairs with the data set's info, failing fast when offline."""
    check_tfds(name)
    import tensorflow_datasets as tfds

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return tfds.load(
                name, split=split, data_dir=_tfds_folder(), as_supervised=True, with_info=True
            )
    except tfds.download.download_manager.NonMatchingChecksumError as error:
        raise DataError(
            f"What was downloaded for {name} is not the file that TFDS expects. A proxy or a "
            "sign-in page may have answered in its place. Try again on another network, or point "
            "TFDS_DATA_DIR at a folder that has it."
        ) from error
    except (OSError, tfds.download.DownloadError) as error:
        raise _no_download(name, error) from error


def _tfds_folder() -> str | None:
    return os.getenv("TFDS_DATA_DIR") or None  # TFDS itself reads it only once, on import.


def _no_download(name: str, error: Exception) -> DataError:
    return DataError(
        f"{name} is not in {_tfds_folder() or '~/tensorflow_datasets'} and cannot be downloaded "
        f"({error}). Connect to the internet (on Kaggle, turn on Internet in the settings), or "
        "point TFDS_DATA_DIR at a folder that has it. An installed course also runs offline with "
        "preset 'quick'."
    )


def check_reachable(url: str | None) -> None:
    """Downloaders retry for minutes, and a name lookup ignores timeouts: hence the thread."""
    if url is None:
        return
    outcome: list[OSError | None] = [TimeoutError(f"no answer in {REACH_SECONDS} s")]

    def ask() -> None:
        try:
            request = urllib.request.Request(url, method="HEAD")
            urllib.request.urlopen(request, timeout=REACH_SECONDS).close()
            outcome.append(None)
        except OSError as error:  # An HTTP error is still an answer: some hosts refuse HEAD.
            outcome.append(None if isinstance(error, urllib.error.HTTPError) else error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(REACH_SECONDS)
    if failure := outcome[-1]:
        raise failure
