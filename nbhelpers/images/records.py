"""Images of one size in TFRecord shards, streamed in memory that does not grow with the data."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

SHARD_BYTES = 100 * 2**20
SHUFFLE_BYTES = 64 * 2**20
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

    def count(self) -> int:
        return int(tf.data.TFRecordDataset(list(self.files)).reduce(0, lambda n, _: n + 1))

    def training_batches(
        self, batch_size: int, seed: int = 0, start_step: int = 0
    ) -> tf.data.Dataset:
        """Endless shuffled batches with pixels from 0 to 1, beginning with batch `start_step`.

        A pass's order depends on the seed and its number alone, so resuming rereads part of one.
        """
        buffer = min(10_000, max(SHUFFLE_BYTES // math.prod(self.image_shape), 1))
        first_pass, into_pass = divmod(start_step * batch_size, self.count() if start_step else 1)

        def records_of_pass(number: tf.Tensor) -> tf.data.Dataset:
            files = tf.data.Dataset.from_tensor_slices(list(self.files))
            files = _shuffled(files, len(self.files), seed, number)
            records = files.interleave(tf.data.TFRecordDataset, cycle_length=4)
            return _shuffled(records, buffer, seed, number)

        return (
            tf.data.Dataset.counter(first_pass)
            .flat_map(records_of_pass)
            .skip(into_pass)  # Before parsing, so that catching up only costs the reading.
            .batch(batch_size, drop_remainder=True)
            .map(self._parse)
            .map(_scaled)
            .repeat()  # Already endless, but fit() keeps the batch static only if it can tell.
            .prefetch(2)
        )

    def evaluation_batches(self, batch_size: int) -> tf.data.Dataset:
        """Whole (image, label, weight) batches for `weighted_metrics`. Padding has weight 0."""
        count = self.count()
        rows = np.arange(count + -count % batch_size)
        # Their mean is 1, because Keras divides a weighted loss by the number of rows.
        weights = np.where(rows < count, len(rows) / count, 0).astype(np.float32)
        records = tf.data.TFRecordDataset(list(self.files)).repeat()
        return (
            tf.data.Dataset.zip(records, tf.data.Dataset.from_tensor_slices(weights))
            .batch(batch_size, drop_remainder=True)
            .map(lambda batch, weight: (*_scaled(*self._parse(batch)), weight))
            .prefetch(2)
        )


@dataclass(frozen=True)
class Split(Shards):
    names: tuple[str, ...]
    labels: np.ndarray  # -1 for an image without a label.

    @property
    def labelled(self) -> bool:
        return bool(np.all(self.labels >= 0))

    def count(self) -> int:
        return len(self.names)


def _scaled(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(images, tf.float32) * (1 / 255), labels


def _shuffled(strings: tf.data.Dataset, size: int, seed: int, number: tf.Tensor) -> tf.data.Dataset:
    """`Dataset.shuffle` mixes in TensorFlow's global seed, which a resumed run may lack."""
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(strings),
        buffer_size=size,
        seed=seed,
        seed2=number + 1,  # Two zeros would ask for a random order.
        reshuffle_each_iteration=False,
        output_types=[tf.string],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(shuffled, strings.element_spec)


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
