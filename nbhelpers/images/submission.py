"""A competition's submission.csv: its columns, its rows and what goes in them."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbhelpers._errors import DataError
from nbhelpers.images.items import listing
from nbhelpers.images.tables import Finder, Table, find_each
from nbhelpers.images.vocabulary import words

ID, CLASS = "id", "class"


@dataclass(frozen=True)
class Submission:
    columns: dict[str, str | int]  # ID, CLASS, or the number of the class whose probability it is.
    ids: list[str]
    rows: list[int]  # Where each id's image is in the test split.
    class_names: list[str]

    def __repr__(self) -> str:
        def meaning(role: str | int) -> str:
            if isinstance(role, int):
                return f"the probability of {self.class_names[role]!r}"
            return "the image" if role == ID else "the predicted class"

        columns = listing((f"{name!r} ({meaning(role)})" for name, role in self.columns.items()), 3)
        text = f"A submission has {len(self.ids):,} rows, with the columns {columns}."
        if len(self.class_names) == 2 and CLASS in self.columns.values():
            text += " For a probability instead, as AUC needs, put 0.5 in the sample's column."
        return text

    def write(self, path: Any, probabilities: np.ndarray) -> None:
        """Write it from the test split's probabilities. Nothing is escaped: a program scores it."""
        with Path(path).open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(self.columns)
            for image_id, row in zip(self.ids, self.rows, strict=True):
                chances = probabilities[row]
                named: dict[Any, str] = {ID: image_id, CLASS: self.class_names[chances.argmax()]}
                roles = self.columns.values()
                writer.writerow(named[r] if r in named else f"{chances[r]:.7g}" for r in roles)


def from_ids(ids: Sequence[str], id_name: str, class_names: list[str]) -> Submission:
    _refuse_duplicates(ids)
    return Submission({id_name: ID, "label": CLASS}, list(ids), list(range(len(ids))), class_names)


def from_sample(
    sample: Table, names: Sequence[str], class_names: list[str], label_column: str | None
) -> Submission:
    """`names` are the test split's files or, for records, their ids."""
    _refuse_duplicates(names)
    finder, row_of = Finder(names), {name: row for row, name in enumerate(names)}
    id_name = max(sample.columns, key=lambda name: finder.count(sample.columns[name]))
    found = find_each(sample, id_name, [finder], range(len(sample.lines)))
    answers = [name for name in sample.columns if name != id_name]
    roles = {id_name: ID} | _roles(sample, answers, class_names, label_column)
    columns = {name: roles[name] for name in sample.columns}
    return Submission(columns, sample.columns[id_name], [row_of[n] for n in found], class_names)


def _refuse_duplicates(ids: Sequence[str]) -> None:
    if repeated := [image_id for image_id, count in Counter(ids).items() if count > 1]:
        raise DataError(
            f"The test records have duplicate ids: {listing(repeated)}. Check id_feature, and "
            "that data names each file once."
        )


def _roles(
    sample: Table, answers: list[str], classes: list[str], label_column: str | None
) -> dict[str, str | int]:
    number_of = {name.casefold(): number for number, name in enumerate(classes)}
    if len(answers) > 1 and {name.casefold() for name in answers} == number_of.keys():
        return {name: number_of[name.casefold()] for name in answers}
    if len(answers) != 1:
        raise DataError(
            f"{sample.name} asks for the columns {listing(answers) or '(none)'}. It needs one for "
            f"the class, or one for each of {listing(classes)}. Check label_column."
        )
    [answer] = answers
    numbers = _numbers(sample.columns[answer])
    fractions = any(not number.is_integer() for number in numbers)
    if fractions and not 0 <= numbers[0] <= numbers[-1] <= 1:
        raise DataError(
            f"The column {answer!r} of {sample.name} holds amounts such as {numbers[-1]:g}, so the "
            "task is a regression. These images are read for classification only."
        )
    if len(classes) == 2 and (fractions or (numbers and answer.casefold() in number_of)):
        named = [
            number_of[word] for word in (answer.casefold(), *words(answer)) if word in number_of
        ]
        negated = {"not", "non", "no"}.intersection(
            words(answer)
        ) and answer.casefold() not in number_of
        return {answer: (1 - named[0] if negated else named[0]) if named else 1}
    same_column = answer.casefold() == (label_column or "").casefold()
    if not fractions and (same_column or not numbers or _numbers(classes)):
        return {answer: CLASS}
    raise DataError(
        f"The column {answer!r} of {sample.name} holds numbers such as {numbers[0]:g}, and the "
        f"classes are {listing(classes)}, so it could want a class number or a probability. Give "
        "the classes the competition's numbers, or put a class name in that column."
    )


def _numbers(cells: list[str]) -> list[float]:
    """The distinct values, if every one is a number."""
    try:
        return sorted({float(cell.replace(",", ".")) for cell in cells})
    except ValueError:
        return []
