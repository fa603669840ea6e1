"""Rebuild nbhelpers/samples from TensorFlow Datasets. Honours TFDS_DATA_DIR."""

import json

import numpy as np

import nbhelpers
from nbhelpers.datasets import SAMPLE_SIZES, SAMPLES, read_tfds


def main() -> None:
    nbhelpers.setup()
    for name, (train, test) in SAMPLE_SIZES.items():
        test_split = f"test[:{test}]"
        if name == "imdb_reviews":  # Both parts come from the official training reviews.
            test_split = f"train[{train}:{train + 2 * test}]"
        arrays = read_tfds(name, f"train[:{train}]", test_split)
        if name == "imdb_reviews":  # Some reviews occur twice in the data set.
            seen = set(arrays["x_train"])
            unseen = [row for row, text in enumerate(arrays["x_test"]) if text not in seen][:test]
            arrays |= {key: arrays[key][unseen] for key in ("x_test", "y_test")}
        for key, array in arrays.items():
            if array.dtype == object:  # JSON, so that loading never needs pickle.
                arrays[key] = np.frombuffer(json.dumps(list(array)).encode(), np.uint8)
        np.savez_compressed(SAMPLES / f"{name}.npz", allow_pickle=False, **arrays)


if __name__ == "__main__":
    main()
