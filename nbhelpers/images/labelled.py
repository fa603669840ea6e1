"""Images whose classes are in a table, as competitions give them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from nbhelpers._errors import DataError
from nbhelpers.images import columns
from nbhelpers.images.folders import named_places, place_of
from nbhelpers.images.items import PREDICTION_COLUMNS, Item, Options, Source, listing
from nbhelpers.images.tables import TABLE_FILE, Finder, Table, find_each, read_table
from nbhelpers.images.tree import Parts, Tree, folder_text, text
from nbhelpers.images.vocabulary import split_of, words

# Where a split's ids are looked for, in turn: 1.png may well be in both train/ and test/.
SEARCH_ORDER = {
    "train": ("train", None),
    "validation": ("validation", None, "train"),
    "test": ("test", None, "train"),
}
SAMPLE_FILE = re.compile(r"(?=.*submission).*(sample|example|format)", re.IGNORECASE)
OUTPUT_FILE = re.compile(r"submission|predict|preds|out_of_fold", re.IGNORECASE)


def tables_in(tree: Tree) -> list[Parts]:
    """Those at the top, which may be inside a wrapper, or in a folder of their own beside it."""
    depth = len(tree.unwrapped()) + 2
    return [file for file in tree.files if TABLE_FILE.search(file[-1]) and len(file) <= depth]


def find_sample(tree: Tree) -> Path | None:
    samples = [tree.path(file) for file in tables_in(tree) if SAMPLE_FILE.match(file[-1])]
    if len(samples) > 1:
        raise DataError(f"There are several sample submissions: {listing(samples)}. Keep one.")
    return next(iter(samples), None)


class Competition:
    """A folder's images and tables, which are read into one item for each image."""

    def __init__(self, tree: Tree, options: Options) -> None:
        self._tree, self._options = tree, options
        places = named_places(tree, options.splits)
        self._files = {text(*file): file for file in tree.images}
        self._names: dict[str | None, list[str]] = {None: [], **{s: [] for s in SEARCH_ORDER}}
        for name, file in self._files.items():
            if not places:
                self._names[next(filter(None, map(split_of, file[:-1])), None)].append(name)
            elif (folder := place_of(file, places)) is not None:
                self._names[places[folder].split].append(name)
        self._finders = {split: Finder(names) for split, names in self._names.items()}
        self._any_image = Finder(self._files)
        self._entries: dict[str, tuple[str, str | None, str]] = {}  # Split, label and table.
        self._split_of_table = {  # By its own name, or its folder's, as in train/_classes.csv.
            tree.path(file): next(filter(None, map(split_of, reversed(file[-2:]))), None)
            for file in tables_in(tree)
            if not OUTPUT_FILE.search(file[-1])
        }

    def read(self) -> Source | None:
        """None if the folder has no table about its images."""
        if not (table := self._training_table()):
            return None
        sample_path = find_sample(self._tree)
        sample = read_table(sample_path, self._any_image) if sample_path else None
        label_names, used = self._add(table, "train", sample), [table.path.resolve()]
        for path, split in self._split_of_table.items():
            if split in ("validation", "test") and path.resolve() not in used:
                used.append(path.resolve())
                self._add(read_table(path, self._any_image), split, sample, label_names)
        self._add_unlabelled(sample)

        unlisted = (file for file in self._tree.files if text(*file) not in self._entries)
        unused = (file for file in unlisted if self._tree.path(file).resolve() not in used)
        skipped = {text(*file): "no table lists it" for file in unused}
        kind = "one-hot columns" if len(label_names) > 1 else "column"
        note = f"The labels are the {kind} {listing(map(repr, label_names))} of {table.path.name}."
        return Source(self._items, None, skipped, [note], label_names[0])

    def _training_table(self) -> Table | None:
        if given := self._options.labels:
            for path in (Path(os.path.expanduser(given)), self._tree.root / given):
                if path.is_file():
                    return read_table(path, self._any_image)
            raise DataError(f"labels names {given!r}, which is not a file, here or in data.")
        # If the training images share one folder, only a table can label them.
        folders = {name.rpartition("/")[0] for name in self._names["train"] or self._names[None]}
        needed = len(folders) == 1 and not self._tree.records
        wanted = "train" if "train" in self._split_of_table.values() else None
        found = []
        for path in (path for path, split in self._split_of_table.items() if split == wanted):
            try:
                table = read_table(path, self._any_image)
            except DataError:
                if needed or wanted or "labels" in words(path.name):
                    raise
                continue
            is_ours = not wanted and list(table.columns) == PREDICTION_COLUMNS
            if needed or (not is_ours and any(map(self._any_image.count, table.columns.values()))):
                found.append(table)
        if len(found) > 1:
            names = listing(table.path.relative_to(self._tree.root) for table in found)
            raise DataError(f"Each of {names} could hold the training labels. Choose with labels.")
        return next(iter(found), None)

    def _add(
        self, table: Table, split: str, sample: Table | None, known: list[str] | None = None
    ) -> list[str]:
        """Enter a table's rows, and return its label columns. `known` are the training table's."""
        if id_column := self._options.id_column:
            ids = [table.named_column(id_column, "id_column")]
        else:
            ids = columns.id_columns(table, self._any_image, sample)
        rest = [name for name in table.columns if name not in ids]
        label_column = self._options.label_column
        if known:
            names = [name for name in map(table.column, known) if name]
        elif label_column:
            names = [table.named_column(label_column, "label_column")]
        else:
            names = columns.label_columns(table, rest, sample)

        # A test table may fill its label columns with one placeholder.
        blank = all(len(set(table.columns[name])) == 1 for name in names)
        labels = [""] * len(table.lines)
        if names and not (split == "test" and blank):
            labels = columns.labels_in(table, names, sample, sure=bool(label_column or known))
        splits = columns.splits_of_rows(table, [name for name in rest if name not in names], split)
        for each, places in SEARCH_ORDER.items():
            rows = [row for row, split_of_row in enumerate(splits) if split_of_row == each]
            finders = [self._finders[place] for place in places]
            for row, name in zip(rows, find_each(table, ids[0], finders, rows), strict=True):
                if not labels[row] and each != "test":
                    raise DataError(f"{table.at(row)} has no label. Add one, or delete the row.")
                if name in self._entries:
                    raise DataError(f"{table.at(row)}: {name} is in two splits. Keep one row.")
                self._entries[name] = (each, labels[row] or None, f" in {table.path.name}")
        return names

    def _add_unlabelled(self, sample: Table | None) -> None:
        names, finder = list(self._names["test"]), self._finders[None]
        if sample and not names:  # The test images share a folder with the others.
            for cells in sample.columns.values():
                if finder.count(cells) > len(cells) / 2:
                    names += [name for cell in dict.fromkeys(cells) for name in finder.find(cell)]
        for name in names:
            self._entries.setdefault(name, ("test", None, ""))

    def _items(self) -> Iterator[Item]:
        labels = {label for _, label, _ in self._entries.values() if label}
        numbered = all(re.fullmatch("0|[1-9][0-9]{0,99}", label) for label in labels)
        for name, (split, label, table) in self._entries.items():
            file = self._files[name]
            value = int(label) if label and numbered else label  # So that 2 sorts before 10.
            yield Item(name, split, value, self._tree.path(file), folder_text(file[:-1]) + table)
