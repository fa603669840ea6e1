"""Images whose folders name their classes, and perhaps their splits."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from nbhelpers._errors import DataError, suggestion
from nbhelpers.images.items import Item, Source, absent, listing
from nbhelpers.images.tree import Parts, Tree, folder_text, text
from nbhelpers.images.vocabulary import is_only_a_split, refuse_rivals, split_of, words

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
    class_folders = [each for home in training for each in tree.subfolders[home]]
    classes = {text(each[-1]).casefold() for each in class_folders}
    tests = (folder for folder, place in places.items() if place.split == "test")
    wrappers = {folder for folder in tests if _only_wraps(tree.subfolders[homes[folder]], classes)}
    masks, notes = set(), []
    if not splits:
        refuse_rivals(folder[-1] for folder in places if folder)
        _refuse_masks(tree, class_folders)
        images = {text(*file) for file in tree.images}
        suffixed = filter(MASK_SUFFIX.search, images)  # Such as 1_mask.png, beside 1.png.
        masks = {name for name in suffixed if MASK_SUFFIX.sub("", name) in images}
        if merged := [text(*each) for each in class_folders if len(tree.subfolders[each]) > 1]:
            advice = 'To make their subfolders the classes, set splits="train=*".'
            notes = [f"{listing(merged)} were each read as one class. {advice}"]

    def items() -> Iterator[Item]:
        for file in (file for file in tree.files if text(*file) not in masks):
            if (folder := place_of(file, places)) is None:
                yield Item(text(*file), "train", None, tree.path(file), "")
                continue
            (split, label), home = places[folder], homes[folder]
            in_class_folder = file[: len(home)] == home and len(file) > len(home) + 1
            if label is None and in_class_folder and folder not in wrappers:
                label = text(file[len(home)])
            yield Item(text(*file), split, label, tree.path(file), folder_text(folder))

    skipped = dict.fromkeys(sorted(masks), "it is another image's mask")
    for file in (file for file in tree.files if file[-1].lower().endswith((".xlsx", ".xls"))):
        skipped[text(*file)] = "if it holds the labels, save it as CSV UTF-8"
    return Source(items, skipped=skipped, notes=notes)


def place_of(file: Parts, places: dict[Parts, Place]) -> Parts | None:
    """The innermost of the places that hold a file."""
    folders = (file[:depth] for depth in reversed(range(len(file))))
    return next((folder for folder in folders if folder in places), None)


def named_places(tree: Tree, splits: dict[str, str]) -> dict[Parts, Place]:
    places = {}
    for pattern, split in splits.items():
        relative = os.path.relpath(pattern, tree.root) if os.path.isabs(pattern) else pattern
        wanted = PurePosixPath(text(relative)).parts
        if not (found := [folder for folder in tree.subfolders if _matches(folder, wanted)]):
            known = [text(*folder) for folder in tree.subfolders if folder]
            raise absent(f"{tree.root} has no folder", pattern, known, "splits")
        for folder in found:
            class_comes_first = wanted[-2:-1] == ("*",) and not tree.subfolders[folder]
            places[folder] = Place(split, text(folder[-2]) if class_comes_first else None)
    return places


def _matches(folder: Parts, pattern: Parts) -> bool:
    pairs = zip(map(text, folder), pattern, strict=False)
    return len(folder) == len(pattern) and all(a == b or fnmatchcase(a, b) for a, b in pairs)


def _found_places(tree: Tree) -> dict[Parts, Place]:
    top = tree.unwrapped()
    folders = tree.subfolders[top]
    names = listing(map(folder_text, folders))
    named = {folder: split for folder in folders if (split := split_of(folder[-1]))}
    only_splits = sum(is_only_a_split(folder[-1]) for folder in named)
    # A class may be called "train", so a training split must have class folders of its own.
    if any(split == "train" and tree.subfolders[folder] for folder, split in named.items()):
        if not _splits_within(tree, list(named)):
            return {folder: Place(split) for folder, split in named.items()}
    elif len(set(named.values())) > 1 and (len(named) == len(folders) or only_splits > 1):
        raise DataError(
            f"{names} look like splits, but nothing labels the training images. Name a CSV or TSV "
            f"file with labels, or give each class a folder. {ALL_ARE_CLASSES}"
        )
    if not (within := _splits_within(tree, folders)):
        _refuse_doubtful_classes(tree, folders, text(*top) or ".")
        return {top: Place("train")}
    if any(len(tree.subfolders[inner]) > 1 for inner in within):
        raise DataError(f"{names} each look like a whole data set. Set data to one of them.")
    trained = {inner[:-1] for inner, place in within.items() if place.split == "train"}
    if lacking := [folder_text(folder) for folder in folders if folder not in trained]:
        raise DataError(f"{listing(lacking)} has no train folder. Add one, or set splits.")
    return within


def _refuse_doubtful_classes(tree: Tree, folders: list[Parts], top: str) -> None:
    inner = {each: {sub[-1] for sub in tree.subfolders[tree.unwrapped(each)]} for each in folders}
    names, outer = listing(map(folder_text, folders)), {folder[-1] for folder in folders}
    below = f"{top}/*".removeprefix("./")
    if len(inner) > 1 and len(shared := sorted(set.intersection(*inner.values()))) > 1:
        raise DataError(
            f"Each of {names} holds {listing(shared)}, so either level could be the classes. Set "
            f'splits="train={top}" for the outer, "train={below}" for the inner, or '
            f'"train={below}/{shared[0]}" for one part of each. splits can also name a test folder.'
        )
    for folder, parts in inner.items():
        split = split_of(folder[-1]) if is_only_a_split(folder[-1]) else None
        split = "test" if folder[-1].lower() in UNLABELLED_NAMES else split
        if split == "test" or (split and parts):
            raise DataError(
                f"{folder_text(folder)} could be a class or the {split} split, among {names}. Set "
                f'splits="train={top}", adding ", {split}={text(*folder)}" if it is a split.'
            )
        if len(parts & outer) > 1 or sum(map(is_only_a_split, parts)) > 1:
            raise DataError(
                f"{folder_text(folder)} holds {listing(sorted(parts))}, so among {names} it looks "
                f"like a whole data set. Set data to it, or move it away. {ALL_ARE_CLASSES}"
            )


def _splits_within(tree: Tree, folders: list[Parts]) -> dict[Parts, Place]:
    """The split folders one level down, as in cat/train, if any class has two."""
    below = (sub for each in folders for sub in tree.subfolders[each] if is_only_a_split(sub[-1]))
    within = {inner: Place(split_of(inner[-1]) or "", text(inner[-2])) for inner in below}
    held_out = {place.label for place in within.values() if place.split != "train"}
    trained = {place.label for place in within.values() if place.split == "train"}
    return within if held_out & trained else {}


def _only_wraps(subfolders: list[Parts], classes: set[str]) -> bool:
    """Whether a test folder's one subfolder, such as test/unknown, is no class, even misspelt."""
    name = text(subfolders[0][-1]).casefold() if len(subfolders) == 1 else ""
    is_a_class = name in classes or (suggestion(name, classes) and not is_only_a_split(name))
    return bool(name) and not is_a_class


def _refuse_masks(tree: Tree, class_folders: list[Parts]) -> None:
    """Folders such as masks or cat_masks, at any depth. But "mask" may be a class."""
    classes = {folder: words(folder[-1]) for folder in class_folders}
    names = set(map(tuple, classes.values()))
    with_images = {file[:depth] for file in tree.images for depth in range(1, len(file))}
    for folder in sorted(with_images):
        *first, last = words(folder[-1]) or [""]
        if folder in classes:
            is_a_part = last in IMAGE_WORDS | MASK_WORDS and (not first or tuple(first) in names)
        else:
            in_a_class = any(folder[:depth] in classes for depth in range(len(folder)))
            is_a_part = in_a_class and last in MASK_WORDS | {"mask"}
        if is_a_part:
            raise DataError(
                f"{folder_text(folder)} suggests images and their masks, and not classes. Lesson "
                "14 shows what to replace for masks. Or name the folders to read with splits."
            )
