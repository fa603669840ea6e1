"""A reader's own images, checked and resized once, and staged as shards for streaming."""

import contextlib
import itertools
import os
import re
import statistics
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

from nbhelpers.datasets import Data
from nbhelpers.errors import DataError, ParameterError
from nbhelpers.images import holdout
from nbhelpers.images.files import Decoder
from nbhelpers.images.items import Options, Source, listing
from nbhelpers.images.records import Split, write_shards
from nbhelpers.images.sources import parse_splits, read_source
from nbhelpers.images.spool import Spool
from nbhelpers.images.submission import KINDS, Submission, submission_for
from nbhelpers.ownership import Claim, claim, say
from nbhelpers.parameters import COUNT, SEED, Rule, optional, require

IMAGE_SIZE = Rule("from 8 to 1024", lambda size: COUNT.accepts(size) and 8 <= size <= 1024)
# Named by content, so that a shard replaces neither a reader's file nor another set's.
SHARD_NAME = re.compile(r"(train|validation|test)-([0-9a-f]{16})-\d{5}\.tfrecord")
FORMULA = r"^(?!-\d+$)(?=[=+\-@\t\r])"  # A spreadsheet runs it, unless an apostrophe comes first.


@dataclass(frozen=True)
class ImageSet:
    label: str
    class_names: list[str]
    splits: dict[str, Split]  # "train", and one or both of "validation" and "test".
    skipped: dict[str, str]  # Each file that was left out, and why.
    fingerprint: str  # Of the training pixels, labels and hold-out, so that a checkpoint can tell.
    submission: Submission | None  # What a competition wants back.
    grey_bits: int  # How many bits the 16-bit grey images really use.
    _claim: Claim = field(repr=False)

    @property
    def train_examples(self) -> int:
        return self.splits["train"].count()

    def __repr__(self) -> str:
        counts = ", ".join(f"{split.count():,} {name}" for name, split in self.splits.items())
        shape = self.splits["train"].image_shape
        return f"{self.label}: {counts} images of {shape}, in {len(self.class_names)} classes"

    def write_predictions(self, path: str | Path, split: str, probabilities: np.ndarray) -> None:
        """A CSV for people to read, with each image's likeliest class and its probability."""
        guesses = np.take(self.class_names, probabilities.argmax(axis=1))
        table = pd.DataFrame({"id": self.splits[split].names, "label": guesses}, dtype=object)
        table = table.map(lambda cell: re.sub(FORMULA, "'", cell))
        table["probability"] = probabilities.max(axis=1)
        table.to_csv(path, index=False, float_format="%.4f")


def load_images(
    data: Data | str | Path,
    folder: str | Path,
    image_size: int | None = None,
    seed: int = 0,
    image_feature: str = "image",
    label_feature: str = "label",
    id_feature: str | None = None,
    *,
    labels: str | Path | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    splits: str | Mapping[str, object] | None = None,
    need_validation: bool = False,
    group_column: str | None = None,
    submission: str | None = None,
) -> ImageSet:
    """Stage `data` in `folder`: a TFDS name, a folder, TFRecords, an .npz or `load_data`'s result.

    It prints what it read, and refuses an unusual form with the parameter that reads it.
    Without labelled validation or test images, a fifth of each class is held out for validation;
    with `need_validation`, also when only test images are labelled. `group_column` keeps related
    images together: it is a column, "folder" for the folder that holds each image, or "none".
    Given `submission`, it also checks that the competition's file can be written that way.
    Links to folders are followed. In a table, a row with a 0 in `is_train` goes to validation.
    """
    require("image_size", image_size, optional(IMAGE_SIZE))
    require("seed", seed, SEED)
    require("submission", submission or None, optional(KINDS))
    label, folder = data.label if isinstance(data, Data) else os.fspath(data), Path(folder)
    places, features = parse_splits(splits) if splits else {}, (image_feature, label_feature)
    how = Options(places, *features, id_feature, labels, id_column, label_column, group_column)
    theirs = [file for file in folder.glob("*") if not SHARD_NAME.fullmatch(file.name)]
    if theirs and folder.resolve().is_relative_to(Path(label).expanduser().resolve()):
        raise ParameterError(f"{folder} holds the data itself. Choose another for the shards.")
    try:
        source = read_source(data, folder, how)
        if isinstance(listed := source.items(), list):  # Files can be refused before they are read.
            holdout.training_groups(listed, group_column, need_validation)
        size = image_size or _usual_size(source)
        folder.mkdir(parents=True, exist_ok=True)
        owned = claim(folder, DataError(f"Another job is using {folder}. Choose another folder."))
        with tempfile.TemporaryFile(dir=folder) as file:
            spool = Spool(file, source.items(), size, decoder := Decoder())
            if (bits := decoder.bits_in_use()) < 16:
                say(f"The 16-bit images are read as {bits}-bit, which they fit.")
                spool = Spool(file, source.items(), size, Decoder(bits))
            skipped = spool.skipped | source.skipped
            for name, reason in itertools.islice(skipped.items(), 20):
                say(f"Skipped {name}: {reason}.")
            if len(skipped) > 20:
                say(f"Skipped {len(skipped) - 20:,} more; `.skipped` lists them all.")
            groups = holdout.training_groups(spool.items(), group_column, need_validation)
            names = spool.number_the_classes(source.class_names)
            wanted = submission_for(source, spool.rows["test"], names, id_feature, submission)
            spool.hold_out_and_shuffle(groups, need_validation, seed)
            staged = _stage(spool, folder)
    except (OSError, tf.errors.OpError) as error:
        raise DataError(
            f"Cannot stage {label} in {folder}, which must be writable, and have room for twice "
            f"the resized images. The cause: {error}"
        ) from error
    counts = np.bincount(staged["train"].labels, minlength=len(names))
    sizes = (f"{name} ({count:,})" for name, count in zip(names, counts, strict=True))
    say(f"{len(names)} classes: {listing(sizes, 12)}")
    fingerprint = f"{spool.training_digest.hexdigest()[:16]}+{staged['train'].count()}"
    return ImageSet(label, names, staged, skipped, fingerprint, wanted, bits, owned)


def _usual_size(source: Source) -> int:
    sides = []
    for item in itertools.islice(source.items(), 100):
        with contextlib.suppress(OSError):  # The spool reports the files that cannot be read.
            sides.append(min(Decoder().decode(item.name, item.content).size))
    return int(np.clip(statistics.median_low(sides or [0]), 16, 96))


def _stage(spool: Spool, folder: Path) -> dict[str, Split]:
    digest, staged = spool.whole_digest.hexdigest()[:16], {}
    for name in os.listdir(folder):
        if (shard := SHARD_NAME.fullmatch(name)) and shard[2] != digest:
            (folder / name).unlink()
    for split, rows in spool.rows.items():
        if rows:
            labels = np.array([-1 if row.label is None else row.label for row in rows], np.int32)
            examples = zip(map(spool.pixels, rows), labels, strict=True)
            files = write_shards(examples, folder / f"{split}-{digest}", spool.shape).files
            staged[split] = Split(files, spool.shape, tuple(row.name for row in rows), labels)
            kind = "images" if staged[split].labelled else "unlabelled images"
            origins = listing(sorted({row.origin for row in rows}), 3)
            say(f"{split}: {len(rows):,} {kind} from {origins}")
    return staged
