"""The words that name a split, wherever they stand: on a folder, a file, an array or a table."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from nbhelpers._errors import DataError, ParameterError

SPLITS = ("train", "validation", "test")
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
FILLERS = ("set", "data", "dataset", "split", "images", "image", "imgs", "img", "labels", "seg")
_RUN_TOGETHER = re.compile(f"({'|'.join(SPLIT_OF_WORD)})({'|'.join(FILLERS)})")
USE_SPLITS = 'Say what to read with splits="train=..., test=...".'


def words(name: str) -> list[str]:
    """`TrainSet`, `train_set`, `trainset` and `train set 2` all have the words train and set."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    joined = ((word, _RUN_TOGETHER.fullmatch(word)) for word in found)
    return [part for word, match in joined for part in (match.groups() if match else [word])]


def splits_in(name: str) -> list[str]:
    return [SPLIT_OF_WORD[word] for word in words(name) if word in SPLIT_OF_WORD]


def split_of(name: str) -> str | None:
    """The split that a name mentions, if it mentions exactly one."""
    mentioned = set(splits_in(name))
    return mentioned.pop() if len(mentioned) == 1 else None


def is_only_a_split(name: str) -> bool:
    """True of `test_images`, and not of `test tube`, which could be a class."""
    return bool(split_of(name)) and all(w in SPLIT_OF_WORD or w in FILLERS for w in words(name))


def refuse_rivals(folders: Iterable[str]) -> None:
    """train1 and train2 are parts of one split, but train and train_masks may be anything."""
    first: dict[str | None, tuple[str, list[str]]] = {}
    for name in filter(split_of, folders):
        rest = [word for word in words(name) if word not in SPLIT_OF_WORD]
        rival, rival_rest = first.setdefault(split_of(name), (name, rest))
        if rival_rest != rest:
            raise DataError(f"{rival} and {name} name one split, yet may differ. {USE_SPLITS}")


def parse_splits(splits: Any) -> dict[str, str]:
    """The `splits` argument, a mapping or "train=a, test=b", as the split of each place."""
    if isinstance(splits, Mapping):
        listed = {k: v if isinstance(v, list | tuple) else [v] for k, v in splits.items()}
        pairs = [(str(name), str(place)) for name, places in listed.items() for place in places]
    else:
        pairs = [pair.partition("=")[::2] for pair in str(splits).split(",")]
    split_of_place: dict[str, str] = {}
    for name, place in ((name.strip().lower(), place.strip()) for name, place in pairs):
        if name not in SPLIT_OF_WORD or not place or place in split_of_place:
            raise ParameterError(f"Each split needs its own place, unlike {splits!r}. {USE_SPLITS}")
        split_of_place[place] = SPLIT_OF_WORD[name]
    if "train" not in split_of_place.values():
        raise ParameterError(f"splits must say where train is. It is {splits!r}.")
    return split_of_place
