"""Images whose folders name their classes, and perhaps their splits."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from nbhelpers._errors import DataError, suggestion
from nbhelpers.images.items import Item, Source, listing
from nbhelpers.images.tree import Parts, Tree, folder_text, text
from nbhelpers.images.vocabulary import SPLITS_EXAMPLE, is_only_a_split, split_of, words

IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages", "inputs"}
MASK_WORDS = {"masks", "labels", "annotations", "segmentations", "trimaps", "gt"}
MASK_SUFFIX = re.compile(r"[_ -]mask(_\d+)?(?=\.\w+$)", re.IGNORECASE)
UNLABELLED_NAMES = {"pred", "predict", "prediction", "unlabeled", "unlabelled"}
ALL_ARE_CLASSES = 'If they really are classes, say so with splits="train=."'


class Place(NamedTuple):
    """A folder that holds one split: in class folders, or else all of the class `label`."""

    split: str
    label: str | None = None


def read_folders(tree: Tree, splits: dict[str, str]) -> Source:
    places = named_places(tree, splits) if splits else _found_places(tree)
    homes = {folder: tree.unwrapped(folder) for folder in places}
    training = [homes[folder] for folder, place in places.items() if place.split == "train"]
    classes = {text(each[-1]) for home in training for each in tree.subfolders(home)}
    if not splits:
        for home in training:
            _refuse_masks(tree, home)
    wrappers = {
        folder
        for folder, place in places.items()
        if place.split == "test" and _only_wraps(tree, homes[folder], classes)
    }

    masks = _masks_beside_images(tree) if not splits else set()

    def items() -> Iterator[Item]:
        for file in (file for file in tree.files if file not in masks):
            folder = place_of(file, places)
            if folder is None:
                yield Item(text(*file), "train", None, tree.path(file), "")
                continue
            split, label = places[folder]
            home = homes[folder]
            in_class_folder = file[: len(home)] == home and len(file) > len(home) + 1
            if label is None and in_class_folder and folder not in wrappers:
                label = text(file[len(home)])
            yield Item(text(*file), split, label, tree.path(file), folder_text(folder))

    skipped = {text(*file): "it is another image's mask" for file in sorted(masks)}
    for file in (file for file in tree.files if file[-1].lower().endswith((".xlsx", ".xls"))):
        skipped[text(*file)] = "if it holds the labels, save it as CSV UTF-8"
    class_folders = (each for home in training for each in tree.subfolders(home))
    merged = [folder_text(each) for each in class_folders if len(tree.subfolders(each)) > 1]
    note = (
        f"{listing(merged)} have subfolders, and each was still read as one class. To make the "
        'subfolders the classes, set splits="train=*".'
    )
    return Source(items, skipped=skipped, notes=[note] if merged and not splits else [])


def _masks_beside_images(tree: Tree) -> set[Parts]:
    """Files such as 1_mask.png, in the same folder as 1.png."""
    suffixed = ((file, MASK_SUFFIX.sub("", file[-1])) for file in tree.images)
    originals = {file: (*file[:-1], name) for file, name in suffixed if name != file[-1]}
    images = set(tree.images) if originals else set()
    return {file for file, original in originals.items() if original in images}


def place_of(file: Parts, places: dict[Parts, Place]) -> Parts | None:
    """The innermost of the places that hold a file."""
    folders = (file[:depth] for depth in reversed(range(len(file))))
    return next((folder for folder in folders if folder in places), None)


def named_places(tree: Tree, splits: dict[str, str]) -> dict[Parts, Place]:
    places = {}
    for pattern, split in splits.items():
        wanted = PurePosixPath(text(pattern)).parts
        if os.path.isabs(pattern):
            wanted = PurePosixPath(text(os.path.relpath(pattern, tree.root))).parts
        found = [folder for folder in tree.folders() if _matches(folder, wanted)]
        if not found:
            known = [text(*folder) for folder in tree.folders() if folder]
            raise DataError(
                f"splits names {pattern!r}, which is not a folder in {tree.root}."
                f"{suggestion(pattern, known)} It has {listing(known)}."
            )
        for folder in found:
            class_comes_first = wanted[-2:-1] == ("*",) and not tree.subfolders(folder)
            places[folder] = Place(split, text(folder[-2]) if class_comes_first else None)
    return places


def _matches(folder: Parts, pattern: Parts) -> bool:
    return len(folder) == len(pattern) and all(
        name == wanted or fnmatch.fnmatchcase(name, wanted)
        for name, wanted in zip(map(text, folder), pattern, strict=True)
    )


def _found_places(tree: Tree) -> dict[Parts, Place]:
    top = tree.unwrapped()
    folders = tree.subfolders(top)
    names = listing(map(folder_text, folders))
    named = {folder: split for folder in folders if (split := split_of(folder[-1]))}
    # A class may be called "train", so a training split must have class folders of its own.
    if any(split == "train" and tree.subfolders(folder) for folder, split in named.items()):
        if not _splits_within(tree, list(named)):
            return {folder: Place(split) for folder, split in named.items()}
    elif len(set(named.values())) > 1 and (
        len(named) == len(folders) or sum(is_only_a_split(folder[-1]) for folder in named) > 1
    ):
        raise DataError(
            f"{names} look like splits, but the training images have neither class folders nor "
            "a table of labels. Name a CSV or TSV file with labels, or move the images into a "
            f"folder for each class. {ALL_ARE_CLASSES}"
        )
    if within := _splits_within(tree, folders):
        return _class_first_places(tree, folders, within)

    _refuse_doubtful_classes(tree, folders)
    return {top: Place("train")}


def _refuse_doubtful_classes(tree: Tree, folders: list[Parts]) -> None:
    names = listing(map(folder_text, folders))
    top = text(*folders[0][:-1]) + "/" if folders and folders[0][:-1] else ""
    for folder in folders:
        split = split_of(folder[-1]) if is_only_a_split(folder[-1]) else None
        split = "test" if folder[-1].lower() in UNLABELLED_NAMES else split
        if split == "test" or (split and tree.subfolders(folder)):
            raise DataError(
                f"{folder_text(folder)} could be a class or the {split} split, among {names}. "
                f'Say which with splits="train={top or "."}", adding ", {split}={text(*folder)}" '
                "if it is a split."
            )
    inner = {
        folder: {each[-1] for each in tree.subfolders(tree.unwrapped(folder))} for folder in folders
    }
    if len(inner) > 1 and len(shared := sorted(set.intersection(*inner.values()))) > 1:
        raise DataError(
            f"Each of {names} holds {listing(shared)}, so either level could be the classes. If "
            f"the first are splits, name them with {SPLITS_EXAMPLE}. If they only group classes, "
            f'set splits="train={top}*". If they are the classes, set splits="train={top or "."}", '
            f'or splits="train={top}*/{shared[0]}" to read only that part of each.'
        )
    for folder, parts in inner.items():
        copies = len(parts & {other[-1] for other in folders}) > 1
        if copies or sum(map(is_only_a_split, parts)) > 1:
            raise DataError(
                f"{folder_text(folder)} holds {listing(sorted(parts))}, so among {names} it looks "
                f"like a whole data set, and no class. Set data to it, or move it away. "
                f"{ALL_ARE_CLASSES}"
            )


def _splits_within(tree: Tree, folders: list[Parts]) -> dict[Parts, str]:
    """The split folders one level down, as in cat/train, if any class has two."""
    within = {
        inner: split_of(inner[-1]) or ""
        for folder in folders
        for inner in tree.subfolders(folder)
        if is_only_a_split(inner[-1])
    }
    held_out = {inner[:-1] for inner, split in within.items() if split != "train"}
    trained = {inner[:-1] for inner, split in within.items() if split == "train"}
    return within if held_out & trained else {}


def _class_first_places(
    tree: Tree, folders: list[Parts], within: dict[Parts, str]
) -> dict[Parts, Place]:
    if any(len(tree.subfolders(inner)) > 1 for inner in within):
        raise DataError(
            f"{listing(map(folder_text, folders))} each look like a whole data set, with splits "
            f"and classes. Set data to one of them. {ALL_ARE_CLASSES}"
        )
    trained = {inner[:-1] for inner, split in within.items() if split == "train"}
    if lacking := [folder_text(folder) for folder in folders if folder not in trained]:
        raise DataError(
            f"Some classes are divided into splits, but {listing(lacking)} has no train folder. "
            f"Divide them all, or name the folders with {SPLITS_EXAMPLE}."
        )
    return {inner: Place(split, text(inner[-2])) for inner, split in within.items()}


def _only_wraps(tree: Tree, home: Parts, classes: set[str]) -> bool:
    """Whether a test folder's one subfolder, such as test/unknown, is no class, even misspelt."""
    if len(tree.subfolders(home)) != 1:
        return False
    name = text(tree.subfolders(home)[0][-1])
    near_a_class = suggestion(name.casefold(), map(str.casefold, classes))
    return name not in classes and (is_only_a_split(name) or not near_a_class)


def _refuse_masks(tree: Tree, home: Parts) -> None:
    """Cats and dogs are often both numbered from 1, so shared file names alone prove nothing."""
    stems: dict[str, set[str]] = {folder[-1]: set() for folder in tree.subfolders(home)}
    pictures = [name for name in stems if IMAGE_WORDS.intersection(words(name)[-1:])]
    masks = [name for name in stems if MASK_WORDS.issuperset(words(name) or [""])]
    bare = [name for name in pictures if len(words(name)) == 1]
    if not bare and not masks:
        return
    for file in tree.images:
        if file[: len(home)] == home and len(file) > len(home) + 1:
            stems[file[len(home)]].add(file[-1].partition(".")[0])
    for first in (*bare, *masks):
        for second, theirs in stems.items():
            paired = len(stems[first] & theirs) > len(theirs) / 2
            by_name = first in bare and second in masks
            if first != second and theirs and (paired or by_name):
                raise DataError(
                    f"{folder_text((*home, first))} and {folder_text((*home, second))} look like "
                    "images and their masks, not two classes. Lesson 14 shows what to replace for "
                    f'masks. If they are classes, say so with splits="train={text(*home) or "."}"'
                )
