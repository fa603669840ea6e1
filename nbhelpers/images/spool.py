"""A source's images, resized into one temporary file, and their classes and splits settled."""

import hashlib
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from nbhelpers._errors import DataError, suggestion
from nbhelpers.images.files import Decoder, Unreadable, resized
from nbhelpers.images.items import Item

HELD_OUT = 0.2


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
                self.skipped[item.name] = "it has no class" if item.origin else "it is in no split"
                continue
            try:
                pixels = resized(decoder.decode(item.name, item.content), size).tobytes()
            except Unreadable as reason:
                self.skipped[item.name] = str(reason)
                continue
            self.rows[item.split].append(item._replace(content=b"", position=file.tell()))
            file.write(pixels)
            self.whole_digest.update(pixels + f"{item.label} {item.split}".encode())
            if item.split == "train":
                self.training_digest.update(pixels + str(item.label).encode())

        test = self.rows["test"]
        if self.has_labels("test"):  # Strays among labelled test images.
            self.skipped |= {row.name: "it has no class" for row in test if row.label is None}
            self.rows["test"] = [row for row in test if row.label is not None]

    def pixels(self, row: Item) -> np.ndarray:
        self._file.seek(row.position)
        return np.frombuffer(self._file.read(int(np.prod(self.shape))), np.uint8)

    def classes(self, source: str) -> list[Any]:
        """The training classes, after giving each one spelling in all the splits."""
        labels = {row.label for row in self.rows["train"]}
        numbers = {str(label): label for label in labels if isinstance(label, int)}
        spelling = {label: numbers.get(str(label), label) for label in labels}  # 0 is "0".
        classes = sorted(set(spelling.values()), key=lambda label: (isinstance(label, str), label))
        if len(classes) < 2:
            raise DataError(
                f"{source} has readable training images of {len(classes)} class(es), and needs two "
                "or more. In a folder, give each class a subfolder, such as cats/1.jpg and "
                "dogs/2.jpg, or name a CSV or TSV file with labels. For data that is not image "
                "files, lesson 14 shows what to replace."
            )
        for row in (*self.rows["validation"], *self.rows["test"]):
            if row.label is not None and row.label not in spelling:
                folded = str(row.label).strip().casefold()
                alike = [each for each in classes if str(each).strip().casefold() == folded]
                if len(alike) != 1:
                    raise DataError(
                        f"{row.name} is of class {row.label!r}, which has no training images."
                        f"{suggestion(row.label, map(str, classes))} Rename the class, or add some."
                    )
                spelling[row.label] = alike[0]
        for rows in self.rows.values():
            rows[:] = [row._replace(label=spelling.get(row.label)) for row in rows]
        return classes

    def has_labels(self, split: str) -> bool:
        return any(row.label is not None for row in self.rows[split])

    def hold_out(self, random: np.random.Generator) -> None:
        """Move a fifth of each class from training to validation."""
        training = self.rows["train"]
        by_class: dict[Any, list[int]] = {}
        for row in training:
            by_class.setdefault(row.label, []).append(row.position)
        held: set[int] = set()
        for positions in by_class.values():
            held.update(random.permutation(positions)[: round(HELD_OUT * len(positions))])
        if not held:
            raise DataError("There are too few images to hold any out. A class needs at least 3.")
        self.rows["validation"] = [row for row in training if row.position in held]
        self.rows["train"] = [row for row in training if row.position not in held]
