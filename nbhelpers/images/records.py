"""Images of one size in TFRecord shards, streamed in memory that does not grow with the data."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

SHARD_BYTES = 100 * 2**20
FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}


@dataclass(frozen=True)
class Shards:
    files: tuple[str, ...]
    image_shape: tuple[int, ...]

    def _parse(self, records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        parsed = tf.io.parse_example(records, FEATURES)
        pixels = tf.io.decode_raw(parsed["image"], tf.uint8)
        images = tf.reshape(pixels, (*records.shape, *self.image_shape))
        return images, tf.cast(parsed["label"], tf.int32)

    def examples(self) -> tf.data.Dataset:
        """Each (uint8 image, label) once, in the order written."""
        return tf.data.TFRecordDataset(list(self.files)).map(self._parse)


@dataclass(frozen=True)
class Split(Shards):
    names: tuple[str, ...]
    labels: np.ndarray  # -1 for an image without a label.

    @property
    def labelled(self) -> bool:
        return bool(np.all(self.labels >= 0))

    def count(self) -> int:
        return len(self.names)


def write_shards(
    examples: Iterable[tuple[np.ndarray, int]], prefix: Path, image_shape: Sequence[int]
) -> Shards:
    """Write (uint8 image, label) pairs, in order, to files of about 100 MB."""
    a_shard = max(SHARD_BYTES // math.prod(image_shape), 1)
    names = []
    for number, group in itertools.groupby(enumerate(examples), lambda pair: pair[0] // a_shard):
        names.append(f"{prefix}-{number:05d}.tfrecord")
        with tf.io.TFRecordWriter(names[-1]) as writer:
            for _, (image, label) in group:
                record = tf.train.Example()
                record.features.feature["image"].bytes_list.value.append(image.tobytes())
                record.features.feature["label"].int64_list.value.append(label)
                writer.write(record.SerializeToString())
    return Shards(tuple(names), tuple(image_shape))
