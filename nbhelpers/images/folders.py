"""Images whose folders name their classes, and perhaps their splits."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from nbhelpers.errors import DataError
from nbhelpers.images.items import USE_SPLITS, Item, Source, absent, listing, split_of, text

Parts = tuple[str, ...]  # A path under `data`, as its names.
CLUTTER = re.compile(r"(?i)\..*|__macosx|thumbs\.db|desktop\.ini|@eadir")
IMAGE_FILE = re.compile(r"(?i).*\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pgb]m)|[^.]*(?<!-of-\d{5})")
NO_CLASS = re.compile(r"(?i)(.*[_ -])?(masks|labels|annotations)|images|pred|unlabell?ed")
MASK_SUFFIX = re.compile(r"(?i)[_ -]mask(_\d+)?(?=\.\w+$)")


class Tree:
    """The files under a folder, listed once."""

    def __init__(self, root: Path, leave_out: Path) -> None:
        self.root = root
        self.files = dict(_walk(root, {root.resolve(), leave_out.resolve()}))
        self.images = [file for file in self.files if IMAGE_FILE.fullmatch(file[-1])]
        self.subfolders: dict[Parts, list[Parts]] = {(): []}  # Those with images, at any depth.
        for folder in sorted({file[:end] for file in self.images for end in range(1, len(file))}):
            self.subfolders[folder] = []
            self.subfolders[folder[:-1]].append(folder)

    def unwrapped(self, folder: Parts = ()) -> Parts:
        """Unzipping often adds a folder around everything."""
        inner = self.subfolders[folder]
        is_a_wrapper = len(inner) == 1 and self.subfolders[inner[0]]
        return self.unwrapped(inner[0]) if is_a_wrapper else folder

    def matching(self, place: str) -> list[Parts]:
        wanted = Path(text(os.path.relpath(self.root / place, self.root))).parts
        as_deep = (folder for folder in self.subfolders if len(folder) == len(wanted))
        found = [each for each in as_deep if each == wanted or all(map(fnmatchcase, each, wanted))]
        if not found:
            raise absent(place, ["/".join(each) or "." for each in self.subfolders], "splits")
        return found


def _walk(folder: Path, visited: set[Path]) -> Iterator[tuple[Parts, Path]]:
    """Links are followed, unless they lead back up."""
    for entry in sorted(os.scandir(folder), key=lambda entry: _natural_order(entry.name)):
        name, path = text(entry.name), folder / entry.name
        if CLUTTER.fullmatch(name):
            continue
        if not entry.is_dir():
            yield (name,), path
        elif path.resolve() not in visited:
            for parts, file in _walk(path, visited | {path.resolve()}):
                yield (name, *parts), file


def _natural_order(name: str) -> tuple[list[int | str], str]:
    """2.png before 10.png."""
    parts = re.split(r"([0-9]+)", text(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def innermost(file: Parts, folders: dict[Parts, str]) -> Parts | None:
    return next((file[:end] for end in reversed(range(len(file))) if file[:end] in folders), None)


def read_folders(tree: Tree, told: dict[str, str], may_nest: bool) -> Source:
    splits = told or _usual_splits(tree, may_nest)
    place_of = {folder: place for place in splits for folder in tree.matching(place)}
    in_each_class = {place for place in splits if Path(place).parent.name == "*"}  # As in */test.
    items, skipped = [], {}
    for file, path in tree.files.items():
        name, folder = "/".join(file), innermost(file, place_of)
        unmasked = (*file[:-1], MASK_SUFFIX.sub("", file[-1]))
        if folder is None or (not told and unmasked != file and unmasked in tree.files):
            skipped[name] = "it is in no split" if folder is None else "it is another image's mask"
            continue
        place, home = place_of[folder], tree.unwrapped(folder)
        class_is_above = place in in_each_class and not tree.subfolders[folder]
        depth = len(folder) - 2 if class_is_above else len(home)
        label = file[depth] if depth < len(file) - 1 and file[: len(home)] == home else None
        if (
            splits[place] == "test"
            and label in ("test", "unknown")
            and not tree.subfolders[home][1:]
        ):
            label = None  # Keras's own loaders need such a folder around unlabelled images.
        groups = {"folder": "/".join(file[:depth] + file[depth + 1 : -1])}
        items.append(Item(name, splits[place], label, path, f"{place}/", groups))
    return Source(lambda: items, skipped)


def _usual_splits(tree: Tree, may_nest: bool) -> dict[str, str]:
    """Class folders, at the top or else in one folder for each split."""
    top = tree.unwrapped()
    found = {folder: split_of(folder[-1]) for folder in tree.subfolders[top]}
    # A class may be called "train", so a training split has class folders of its own.
    has_splits = any(split == "train" and tree.subfolders[each] for each, split in found.items())
    one_each = None not in found.values() and len(set(found.values())) == len(found)
    has_held_out = "validation" in found.values() or "test" in found.values()
    if (has_splits and not one_each) or (has_held_out and not has_splits):
        raise DataError(
            f"{listing(map('/'.join, found))} are not one folder of classes for each split. "
            f'{USE_SPLITS} "train=." makes them the classes, and labels names a table of classes.'
        )
    found = found if has_splits else {top: "train"}
    for home in map(tree.unwrapped, found):
        _refuse_doubtful_classes(tree, home, may_nest)
    return {"/".join(folder) or ".": split for folder, split in found.items() if split}


def _refuse_doubtful_classes(tree: Tree, home: Parts, may_nest: bool) -> None:
    classes, above = tree.subfolders[home], "/".join(home) or "."
    inner = sorted({each[-1] for folder in classes for each in tree.subfolders[folder]})
    are_groups = may_nest and len(inner) > len(classes) and not any(map(split_of, inner))
    if inner and not are_groups:
        raise DataError(
            f"The folders in {above} hold folders too: {listing(inner)}. For the outer ones as "
            f'classes, set splits="train={above}", and for the inner, "train={above}/*". For '
            f'splits in each class, write "train={above}/*/a, test={above}/*/b". If the other '
            'folders are groups, such as patients, set group_column="folder", or else "none".'
        )
    for folder in (folder for folder in classes if NO_CLASS.fullmatch(folder[-1])):
        raise DataError(f"{'/'.join(folder)} may not be a class. Move it away. {USE_SPLITS}")
