"""A competition's submission.csv: its columns, its rows and what goes in them."""

from pathlib import Path

import numpy as np
import pandas as pd

from nbhelpers.errors import DataError, ParameterError
from nbhelpers.images.items import LABEL_WORDS, Item, Source, listing, whole, words
from nbhelpers.images.tables import Finder, only_image, read_table, refuse
from nbhelpers.ownership import say
from nbhelpers.parameters import one_of, require

KINDS = one_of("auto", "labels", "probabilities")
FILLERS = {"is", "has", "prob", "probability", "pred", "predicted", "prediction", *LABEL_WORDS}
NO_AND_YES = (["0", "1"], ["false", "true"], ["no", "yes"], ["negative", "positive"])


class Submission:
    """Fills in a sample submission. `rows` says where each of its images is in the test split."""

    def __init__(self, sample: pd.DataFrame, test: list[Item], class_names: list[str]) -> None:
        row_of = {item.id or item.name: row for row, item in enumerate(test)}
        finder, self.sample, self.class_names = Finder(row_of), sample, class_names
        ids = finder.ids_in(sample)
        refuse(ids.duplicated(), "an earlier row has the same id.")
        self.rows = [row_of[only_image(finder.find(id_), line, id_)] for line, id_ in ids.items()]
        self.chosen = "auto"
        self._answers = [name for name in sample if name != ids.name]
        self._classes = [name.lower() for name in class_names]
        asked = set(map(str.lower, self._answers))
        if len(asked) != 1 and (odd := asked.symmetric_difference(self._classes)):
            raise DataError(f"The sample's columns and the classes differ: {listing(sorted(odd))}.")

    def __repr__(self) -> str:
        text = f"A submission has {len(self.rows):,} rows, and the columns {listing(self.sample)}."
        if len(self._answers) == 1 and len(self.class_names) == 2:
            first_is_named = self._class_named_by(self._answers[0]) == 0
            text += f" A probability is that of {self.class_names[0 if first_is_named else 1]!r}."
        return text

    def kind(self, submission: str = "auto") -> str:
        """Whether `write` gives "labels" or "probabilities". Call it to be refused early."""
        require("submission", submission, KINDS)
        kind = self.chosen if submission == "auto" else submission
        kind = self._kind_of_sample() if kind == "auto" else kind
        if kind == "probabilities":
            self._class_to_score(self._answers[0])
        return kind

    def write(self, path: str | Path, probabilities: np.ndarray, submission: str = "auto") -> None:
        """Write it from the test split's probabilities. Nothing is escaped: a program scores it."""
        chances, answers = probabilities[self.rows], {}
        best, kind = chances.argmax(axis=1), self.kind(submission)
        for column in self._answers:
            if kind == "probabilities":
                answers[column] = chances[:, self._class_to_score(column)]
            elif (named := self._class_named_by(column)) is not None:
                answers[column] = (best == named).astype(int)
            else:
                answers[column] = np.take(self.class_names, best)
        table = pd.DataFrame({name: answers.get(name, self.sample[name]) for name in self.sample})
        table.to_csv(path, index=False, float_format="%.7g", lineterminator="\n")

    def _kind_of_sample(self) -> str:
        cells = self.sample[self._answers[0]]
        numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").dropna()
        are_two, has_fractions = len(self._classes) == 2, (numbers % 1).any()
        if len(self._answers) > 1 or (are_two and has_fractions and numbers.between(0, 1).all()):
            return "probabilities"
        could_be_chances = are_two and not (numbers.empty and cells.isin(self.class_names).any())
        fits = numbers.empty or cells.map(whole).isin(self.class_names).all()
        if fits and not could_be_chances:
            return "labels"
        raise ParameterError(
            f"The sample holds {listing(map(repr, cells.unique()), 3)}, which does not show what "
            'is wanted. Set submission="probabilities" for AUC or log loss, or submission="labels" '
            f"to write {listing(self.class_names)}. For an amount, take lesson 22."
        )

    def _class_named_by(self, column: str) -> int | None:
        """A column for each class has its name. Of two classes, is_fraud names fraud."""
        if len(self._answers) > 1:
            return self._classes.index(column.lower())
        rest = [word for word in words(column) if word not in FILLERS]
        names = [words(name) for name in self.class_names]
        return names.index(rest) if rest and len(names) == 2 and names.count(rest) == 1 else None

    def _class_to_score(self, column: str) -> int:
        if (named := self._class_named_by(column)) is not None:
            return named
        if len(self._classes) > 2:
            raise ParameterError('One column cannot hold all the classes. Set submission="labels".')
        if self._classes not in NO_AND_YES and not FILLERS.issuperset(words(column)):
            raise DataError(
                f"Is {column!r} the probability of {' or of '.join(self.class_names)}? Give that "
                "class the column's name, or call the classes 0 and 1."
            )
        return 1


def submission_for(
    source: Source, test: list[Item], classes: list[str], id_name: str | None, kind: str | None
) -> Submission | None:
    """From the sample or, without one, from the test records' ids."""
    if source.sample_submission:
        sample = read_table(source.sample_submission)
    elif test and all(item.id for item in test):
        sample = pd.DataFrame({id_name or "id": [item.id for item in test], "label": ""})
        sample.index = [f"The test record {item.name}" for item in test]
        kind = "labels" if kind in (None, "", "auto") else kind
    else:
        return None
    submission = Submission(sample, test, classes)
    if kind:
        submission.chosen = submission.kind(kind)
    say(repr(submission))
    return submission
