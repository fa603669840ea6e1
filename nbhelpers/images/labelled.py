"""Images whose classes are in a table, as competitions give them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nbhelpers._errors import DataError
from nbhelpers.images import columns
from nbhelpers.images.folders import named_places, place_of
from nbhelpers.images.items import Item, Source, listing
from nbhelpers.images.tables import TABLE_FILE, Finder, Table, find_each, read_table
from nbhelpers.images.tree import Parts, Tree, folder_text, text
from nbhelpers.images.vocabulary import split_of, words

# Where a split's ids are looked for, in turn: 1.png may well be in both train/ and test/.
SEARCH_ORDER = {
    "train": ("train", None),
    "validation": ("validation", None, "train"),
    "test": ("test", None, "train"),
}


class TableOptions(NamedTuple):
    labels: str | None
    id_column: str | None
    label_column: str | None


def tables_in(tree: Tree) -> list[Parts]:
    """Those at the top, which may be inside a wrapper, or in a folder of their own beside it."""
    depth = len(tree.unwrapped()) + 2
    return [file for file in tree.files if TABLE_FILE.search(file[-1]) and len(file) <= depth]


def split_of_table(file: Parts) -> str | None:
    """By its own name, or else by its folder's, as in train/_classes.csv."""
    return next(filter(None, map(split_of, reversed(file[-2:]))), None)


def is_sample(file: Parts) -> bool:
    name = file[-1].lower()
    return "submission" in name and any(word in name for word in ("sample", "example", "format"))


def find_sample(tree: Tree) -> Path | None:
    samples = [file for file in tables_in(tree) if is_sample(file)]
    if len(samples) > 1:
        raise DataError(
            f"There are several sample submissions: {listing(text(*each) for each in samples)}. "
            "Keep one."
        )
    return tree.path(samples[0]) if samples else None


class Competition:
    """A folder's images and tables, which are read into one entry for each image."""

    def __init__(self, tree: Tree, splits: dict[str, str], options: TableOptions) -> None:
        self._tree, self._options = tree, options
        places = named_places(tree, splits)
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
        self._used: set[Path] = set()

    def read(self) -> Source | None:
        """None if the folder has no table about its images."""
        if not (found := self._training_table()):
            return None
        path, table = found
        sample_path = find_sample(self._tree)
        sample = read_table(sample_path) if sample_path else None
        self._used = {path.resolve(), (sample_path or path).resolve()}
        label_names = self._add(table, "train", sample)
        for file in tables_in(self._tree):
            split, other = split_of_table(file), self._tree.path(file)
            is_new = other.resolve() not in self._used and "submission" not in file[-1].lower()
            if split in ("validation", "test") and is_new:
                self._used.add(other.resolve())
                self._add(read_table(other), split, sample, label_names)
        self._add_unlabelled(sample)

        used = {
            file for file in tables_in(self._tree) if self._tree.path(file).resolve() in self._used
        }
        unused = (text(*file) for file in self._tree.files if file not in used)
        skipped = {name: "no table lists it" for name in unused if name not in self._entries}
        kind = "one-hot columns" if len(label_names) > 1 else "column"
        note = f"The labels are the {kind} {listing(map(repr, label_names))} of {table.name}."
        return Source(self._items, None, skipped, [note], label_names[0])

    def _training_table(self) -> tuple[Path, Table] | None:
        if given := self._options.labels:
            for path in (Path(os.path.expanduser(given)), self._tree.root / given):
                if path.is_file():
                    return path, read_table(path)
            raise DataError(f"labels names {given!r}, which is not a file, here or in data.")
        files = [file for file in tables_in(self._tree) if "submission" not in file[-1].lower()]
        named = [file for file in files if split_of_table(file) == "train"]
        candidates = named or [file for file in files if not split_of_table(file)]
        about_images, problems = [], []
        for file in candidates if self._files else []:
            try:
                table = read_table(self._tree.path(file))
            except DataError as error:
                problems.append((file, error))
                continue
            if any(map(self._any_image.count, table.columns.values())) or self._all_flat():
                about_images.append((self._tree.path(file), table))
        for file, problem in problems:
            if file in named or "labels" in words(file[-1]) or self._all_flat():
                raise problem
        if len(about_images) > 1:
            names = listing(path.relative_to(self._tree.root) for path, _ in about_images)
            raise DataError(f"Each of {names} could hold the training labels. Choose with labels.")
        return about_images[0] if about_images else None

    def _all_flat(self) -> bool:
        """Whether the training images share one folder, which leaves only a table to label them."""
        training = self._names["train"] or self._names[None]
        folders = {name.rpartition("/")[0] for name in training}
        return len(folders) == 1 and not self._tree.records

    def _add(
        self, table: Table, split: str, sample: Table | None, known: list[str] | None = None
    ) -> list[str]:
        """Enter a table's rows, and return its label columns. `known` are the training table's."""
        options, splitter = self._options, columns.split_column(table)
        if options.id_column:
            ids = [table.named_column(options.id_column, "id_column")]
        else:
            ids = columns.id_columns(table, self._any_image, sample)
        if known is not None:
            names = [name for name in map(table.column, known) if name]
        elif options.label_column:
            names = [table.named_column(options.label_column, "label_column")]
        else:
            names = columns.label_columns(table, [*ids, splitter], sample)

        count = len(table.lines)
        # A test table may fill its label columns with one placeholder.
        blank = all(len(set(table.columns[name])) == 1 for name in names)
        labels = [""] * count
        if names and not (split == "test" and blank):
            labels = columns.labels_in(table, names, confirmed=bool(options.label_column))
        splits = columns.splits_in_column(table, splitter) if splitter else [split] * count
        for each in SEARCH_ORDER:
            rows = [row for row in range(count) if splits[row] == each]
            finders = [self._finders[place] for place in SEARCH_ORDER[each]]
            for row, name in zip(rows, find_each(table, ids[0], finders, rows), strict=True):
                if not labels[row] and each != "test":
                    raise DataError(f"{table.at(row)} has no label. Add one, or delete the row.")
                if name in self._entries:
                    raise DataError(
                        f"{table.at(row)}: {name} is a duplicate, being in the "
                        f"{self._entries[name][0]} split too. Give each image one row."
                    )
                self._entries[name] = (each, labels[row] or None, table.name)
        return names

    def _add_unlabelled(self, sample: Table | None) -> None:
        names = list(self._names["test"])
        if sample and not names:  # The test images share a folder with the others.
            for cells in sample.columns.values():
                if self._finders[None].count(cells) > len(cells) / 2:
                    names += [name for cell in cells for name in self._finders[None].find(cell)]
        for name in names:
            self._entries.setdefault(name, ("test", None, ""))

    def _items(self) -> Iterator[Item]:
        labels = {label for _, label, _ in self._entries.values() if label}
        numbered = all(label.isdecimal() and str(int(label)) == label for label in labels)
        for name, (split, label, table) in self._entries.items():
            file = self._files[name]
            origin = folder_text(file[:-1]) + (f" in {table}" if table else "")
            value = int(label) if label and numbered else label  # So that 2 sorts before 10.
            yield Item(name, split, value, self._tree.path(file), origin)
