"""`python -m scripts.sample_tfds DIR`: a TFDS folder made from the bundled samples.

Exported notebooks read their data through TFDS, and this lets them be checked with no download.
TFDS's own builders write the records. The folder is for checks only: it is not the full data.
"""

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import nbhelpers
from nbhelpers.datasets import SAMPLE_SIZES


def write_tfds(name: str, folder: Path) -> None:
    import tensorflow_datasets as tfds

    sample, builder = nbhelpers.load_data(name), tfds.builder(name, data_dir=folder)
    input_key, label_key = builder.info.supervised_keys

    def examples(inputs: Any, labels: Any) -> Any:
        return ((n, {input_key: inputs[n], label_key: labels[n]}) for n in range(len(labels)))

    splits = {
        "train": examples(sample.x_train, sample.y_train),
        "test": examples(sample.x_test, sample.y_test),
    }
    with mock.patch.object(type(builder), "_split_generators", lambda self, manager: splits):
        builder.download_and_prepare()


if __name__ == "__main__":
    nbhelpers.setup(device="cpu")
    for name in SAMPLE_SIZES:
        write_tfds(name, Path(sys.argv[1]))
