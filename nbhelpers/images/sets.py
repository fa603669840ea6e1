"""A reader's own images, checked and resized once, and staged as shards for streaming."""

import csv
import itertools
import os
import re
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from nbhelpers._checks import IMAGE_SIZE, SEED, optional, require
from nbhelpers._errors import DataError
from nbhelpers.data.datasets import Data
from nbhelpers.images import submission
from nbhelpers.images.files import Decoder, side_lengths
from nbhelpers.images.items import PREDICTION_COLUMNS, Options, Source, listing
from nbhelpers.images.records import Shards, write_shards
from nbhelpers.images.sources import SHARD_NAME, read_source
from nbhelpers.images.spool import Spool
from nbhelpers.images.vocabulary import parse_splits
from nbhelpers.runtime.ownership import claim, say

HELD_OUT_SINGLY = (
    "Single images were held out, at random. If several show one patient or scene, validation "
    "will score too well. Keep each group in one split, with splits or a table's split column, "
    "or use lesson 22's group_column."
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


@dataclass(frozen=True)
class ImageSet:
    label: str
    class_names: list[str]
    splits: dict[str, Split]  # "train", and one or both of "validation" and "test".
    skipped: dict[str, str]  # Each file that was left out, and why.
    fingerprint: str  # Of the training pixels, labels and hold-out, so that a checkpoint can tell.
    submission: "submission.Submission | None" = None  # What a competition wants back.
    grey_bits: int = 16  # How many bits the 16-bit grey images really use.
    _claim: Any = field(default=None, repr=False)

    @property
    def train_examples(self) -> int:
        return self.splits["train"].count()

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(split.names):,} {name}" for name, split in self.splits.items())
        shape = self.splits["train"].image_shape
        return f"{self.label}: {counts} images of {shape}, in {len(self.class_names)} classes"

    def write_predictions(self, path: Any, split: str, probabilities: np.ndarray) -> None:
        """A CSV for people to read, with each image's likeliest class and its probability."""
        with Path(path).open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(PREDICTION_COLUMNS)
            for name, row in zip(self.splits[split].names, probabilities, strict=True):
                guess = self.class_names[row.argmax()]
                writer.writerow([_as_text(name), _as_text(guess), f"{row.max():.4f}"])


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    is_formula = re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"-\d+", cell)
    return f"'{cell}" if is_formula else cell


def load_images(
    data: Any,
    folder: Any,
    image_size: int | None = None,
    seed: int = 0,
    image_feature: str = "image",
    label_feature: str = "label",
    id_feature: str | None = None,
    *,
    labels: Any = None,
    id_column: str | None = None,
    label_column: str | None = None,
    splits: Any = None,
    need_validation: bool = False,
    group_column: str | None = None,
) -> ImageSet:
    """Stage `data` in `folder`: a TFDS name, a folder, TFRecords, an .npz or `load_data`'s result.

    It prints what it understood, and refuses what is ambiguous. `labels`, a CSV or TSV file, with
    `id_column` and `label_column`, and `splits`, as in "train=a, test=b", then settle it.
    Without labelled validation or test images, a fifth of each class is held out for validation;
    with `need_validation`, also when only test images are labelled.

    `group_column` says which images belong together, such as one patient's: a table's column,
    "folder" for the folder that holds each image, or "none" if there are no groups.
    """
    if group_column and group_column != "none":
        raise DataError("Whole groups cannot be held out. Keep each in one split, with splits.")
    require("image_size", image_size, optional(IMAGE_SIZE))
    require("seed", seed, SEED)
    label, folder = data.label if isinstance(data, Data) else os.fspath(data), Path(folder)
    places = parse_splits(splits) if splits else {}
    how = Options(places, image_feature, label_feature, id_feature, labels, id_column, label_column)
    source = read_source(data, folder, how)
    size, wanted = image_size or _usual_size(source), None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        in_use = DataError(f"Another job is using the shards in {folder}. Choose another folder.")
        owned = claim(folder, in_use)
        with tempfile.TemporaryFile(dir=folder) as file:
            spool = Spool(file, source.items(), size, decoder := Decoder())
            if (bits := decoder.bits_in_use()) < 16:
                source.notes.append(f"The 16-bit images were read as {bits}-bit, which they fit.")
                spool = Spool(file, source.items(), size, Decoder(bits))
            skipped = _report_skipped(source, spool)
            classes = list(range(len(source.class_names or []))) or spool.classes(label)
            names = source.class_names or list(map(str, classes))
            try:
                wanted = submission.plan(source, spool.rows["test"], names, id_feature or "id")
            except DataError as error:
                if source.label_column or (id_feature and not source.sample_submission):
                    raise  # A competition was plainly meant. Elsewhere a sample may be a leftover.
                source.notes.append(f"NO SUBMISSION CAN BE WRITTEN. {error}")

            random = np.random.default_rng(seed)
            test_will_do = spool.has_labels("test") and not need_validation
            if held_out := not (spool.has_labels("validation") or test_will_do):
                spool.hold_out(random)
                source.notes.append(HELD_OUT_SINGLY)
            training = spool.rows["train"]
            spool.rows["train"] = [training[at] for at in random.permutation(len(training))]
            spool.whole_digest.update(f"{seed} {held_out}".encode())
            staged = _stage(spool, classes, folder)
    except (OSError, tf.errors.OpError) as error:
        raise DataError(
            f"Cannot stage the images in {folder}. Check that it is writable, and has room for "
            f"twice the resized images. The cause: {error}"
        ) from error
    _report(spool, staged, names, held_out)
    for note in filter(None, [*source.notes, wanted]):
        say(str(note))
    fingerprint = f"{spool.training_digest.hexdigest()[:16]}+{len(training)}"
    return ImageSet(label, names, staged, skipped, fingerprint, wanted, bits, owned)


def _usual_size(source: Source) -> int:
    sizes = map(side_lengths, itertools.islice(source.items(), 100))
    return int(np.clip(statistics.median_low([min(size) for size in sizes if size] or [0]), 16, 96))


def _stage(spool: Spool, classes: list[Any], folder: Path) -> dict[str, Split]:
    digest, shape = spool.whole_digest.hexdigest()[:16], spool.shape
    for name in os.listdir(folder):
        if (shard := SHARD_NAME.fullmatch(name)) and shard[2] != digest:
            (folder / name).unlink()
    number_of = {value: number for number, value in enumerate(classes)} | {None: -1}
    staged = {}
    for split, rows in spool.rows.items():
        if rows:
            labels = np.array([number_of[row.label] for row in rows], np.int32)
            examples = zip(map(spool.pixels, rows), labels, strict=True)
            shards = write_shards(examples, folder / f"{split}-{digest}", shape)
            staged[split] = Split(shards.files, shape, tuple(row.name for row in rows), labels)
    return staged


def _report_skipped(source: Source, spool: Spool) -> dict[str, str]:
    skipped = spool.skipped | source.skipped
    if sample := source.sample_submission:
        skipped = {name: why for name, why in skipped.items() if Path(name).name != sample.name}
    for name, reason in itertools.islice(skipped.items(), 20):
        say(f"Skipped {name}: {reason}.")
    if len(skipped) > 20:
        say(f"Skipped {len(skipped) - 20:,} more; `.skipped` lists them all.")
    return skipped


def _report(spool: Spool, staged: dict[str, Split], classes: list[str], held_out: bool) -> None:
    for name, split in staged.items():
        origins = listing(sorted({row.origin for row in spool.rows[name]}), 3)
        if held_out and name == "validation":
            origins = "a fifth of each training class"
        kind = "images" if split.labelled else "unlabelled images"
        say(f"{name}: {split.count():,} {kind} from {origins}")
    counts = np.bincount(staged["train"].labels, minlength=len(classes))
    sizes = (f"{name} ({count:,})" for name, count in zip(classes, counts, strict=True))
    say(f"{len(classes)} classes: {listing(sizes, 12)}")
