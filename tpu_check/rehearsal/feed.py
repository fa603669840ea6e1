"""Hands the batches that were kept to Keras, as the kind of data that they came from."""

import math
from typing import Any

import keras
import numpy as np

from tpu_check.data.reader import Data, rows_of, tensors_of


class _Batches(keras.utils.PyDataset):
    def __init__(self, batches: list[Any]) -> None:
        super().__init__()
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Any:
        return self.batches[index]


def rounded_up(rows: int, shares: int) -> int:
    return math.ceil(rows / shares) * shares


def feed(found: Data, shares: int) -> dict[str, Any]:
    """Arguments for Keras. Each batch is filled up with its own rows, to divide into `shares`."""

    def filled(batch: Any) -> Any:
        rows = rows_of(batch)
        chosen = np.arange(rounded_up(rows, shares)) % rows
        return keras.tree.map_structure(lambda each: _rows(each, chosen), batch)

    def joined(*parts: Any) -> Any:
        return None if parts[0] is None else np.concatenate(parts)

    batches = [filled(each) if rows_of(each) % shares else each for each in found.to_run.values()]
    if found.arrays is not None and all(
        isinstance(each, np.ndarray) for each in tensors_of(batches[0])
    ):
        arrays = keras.tree.map_structure(joined, *batches)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(arrays)
        return {"x": x, "y": y, "sample_weight": weights, "batch_size": max(map(rows_of, batches))}
    needs_tf_data = found.declared is not None or keras.backend.backend() == "tensorflow"
    data = _dataset(batches) if needs_tf_data else _Batches(batches)
    return {"x": data, "y": None, "sample_weight": None, "batch_size": None}


def _rows(tensor: Any, chosen: Any) -> Any:
    if not hasattr(tensor, "row_splits"):
        return None if tensor is None else tensor[chosen]
    import tensorflow as tf

    return tf.gather(tensor, chosen)


def _dataset(batches: list[Any]) -> Any:
    import tensorflow as tf

    def spec_of(*parts: Any) -> Any:
        first, *others = map(tf.type_spec_from_value, parts)
        return first.most_specific_common_supertype(others)

    signature = tf.nest.map_structure(spec_of, *batches)
    dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))
