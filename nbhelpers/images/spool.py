"""A source's images, resized into one temporary file."""

import hashlib
import math
from collections.abc import Iterable
from typing import IO

import numpy as np

from nbhelpers.errors import DataError, suggestion
from nbhelpers.images.files import Decoder, resized
from nbhelpers.images.holdout import held_out, must_hold_out
from nbhelpers.images.items import Item, Label, whole


class Spool:
    """Sources are often sorted by class. Spooling lets us shuffle all of one, on disk."""

    def __init__(self, file: IO[bytes], items: Iterable[Item], size: int, decoder: Decoder) -> None:
        self._file, self.shape = file, (size, size, 3)
        self.rows: dict[str, list[Item]] = {"train": [], "validation": [], "test": []}
        self.skipped: dict[str, str] = {}
        self.training_digest, self.whole_digest = hashlib.sha256(), hashlib.sha256()
        file.seek(0)
        for item in items:
            if item.label is None and item.split != "test":
                self.skipped[item.name] = "it has no class"
                continue
            try:
                pixels = resized(decoder.decode(item.name, item.content), size).tobytes()
            except OSError as reason:
                self.skipped[item.name] = str(reason)
                continue
            self.rows[item.split].append(item._replace(content=b"", position=file.tell()))
            file.write(pixels)
            self.whole_digest.update(pixels + f"{item.label} {item.split}".encode())
            if item.split == "train":
                self.training_digest.update(pixels + str(item.label).encode())

        test = self.rows["test"]
        if labelled := [row for row in test if row.label is not None]:
            self.skipped |= {row.name: "it has no class" for row in test if row.label is None}
            self.rows["test"] = labelled

    def items(self) -> list[Item]:
        return [row for rows in self.rows.values() for row in rows]

    def pixels(self, row: Item) -> np.ndarray:
        self._file.seek(row.position)
        return np.frombuffer(self._file.read(math.prod(self.shape)), np.uint8)

    def number_the_classes(self, known: list[str] | None) -> list[str]:
        """Replace each label by its class's number, and return the classes' names."""
        labels = {row.label for row in self.rows["train"] if row.label is not None}
        first_spelling: dict[str, Label] = {}  # 1, "1" and "1.0" are one class.
        in_order = sorted(labels, key=lambda label: (isinstance(label, str), label))
        for label in range(len(known)) if known else in_order:
            first_spelling.setdefault(whole(label), label)
        if len(first_spelling) < 2:
            raise DataError(
                "Two classes or more need readable training images. Give each class a subfolder, "
                "such as cats/1.jpg and dogs/2.jpg, or name a CSV or TSV file with labels. To "
                "read TFRecords that lie beside images, set data to a pattern, as in *.tfrec."
            )
        number_of = {name: number for number, name in enumerate(first_spelling)}
        for rows in self.rows.values():
            for at, row in enumerate(rows):
                if row.label is None:
                    continue
                if (name := whole(row.label)) not in number_of:
                    hint = suggestion(name, number_of) or " If it is no class, set splits."
                    raise DataError(f"{row.name}: its class {name!r} has no training images.{hint}")
                rows[at] = row._replace(label=number_of[name])
        return known or list(map(str, first_spelling.values()))

    def hold_out_and_shuffle(self, groups: list[str], need_validation: bool, seed: int) -> None:
        random, training = np.random.default_rng(seed), self.rows["train"]
        if must_hold_out(self.items(), need_validation):
            held = held_out([row.label for row in training], groups, random)
            origin = "a fifth of each class, " + ("by group" if groups else "with no group_column")
            self.rows["validation"] = [training[at]._replace(origin=origin) for at in sorted(held)]
            training = [row for at, row in enumerate(training) if at not in held]
            if groups:  # Other groups could leave the same number of images to train on.
                self.training_digest.update(str(sorted(held)).encode())
        self.rows["train"] = [training[at] for at in random.permutation(len(training))]
        self.whole_digest.update(f"{seed} {len(training)}".encode() + self.training_digest.digest())
