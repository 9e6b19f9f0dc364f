"""Images inside larger files, indexed as if they were unpacked into class folders.

However they were shuffled or divided among those files, they then have the order and the keys of that tree, so a run
on them is the same run.
"""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from runner.data.cache import Arrays, cached_version
from runner.data.folders.index import ImageIndex
from runner.data.folders.outputs import imagenet_ids
from runner.data.folders.tables import whole_number
from runner.data.history import keys_of
from runner.errors import UserError

log = logging.getLogger(__name__)

_NO_LABEL = (None, "", "-1")
_APPENDED_CLASS = re.compile(r"(?<=\d)_n\d{8}(?=\.JPEG$)")  # in the names of a copy of ImageNet


class Texts:
    """Many strings in one array."""

    def __init__(self, packed: np.ndarray) -> None:
        self._packed = packed
        self._starts = np.concatenate([[0], np.flatnonzero(packed == 0) + 1])

    @staticmethod
    def pack(texts: Iterable[str]) -> np.ndarray:
        return np.frombuffer(bytearray(b"".join(_encoded(text.replace("\0", "")) + b"\0" for text in texts)), np.uint8)

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed.tobytes().decode(errors="surrogateescape").split("\0")[:-1])

    def __getitem__(self, at: int) -> str:
        return self._packed[self._starts[at] : self._starts[at + 1] - 1].tobytes().decode(errors="surrogateescape")


class PackedIndex(ImageIndex):
    """`build` gives the arrays of `arranged`, and any others. They are cached under `home` while `version` stands."""

    def __init__(self, root: Path, home: Path, version: object, build: Callable[[], Arrays]) -> None:
        self.root, self._home = root, home
        self._version = hashlib.sha256(json.dumps(version).encode()).digest()
        self._arrays = cached_version("packed", home, self._version, build)
        self._paths = Texts(self._arrays["paths"])
        self.keys, self.top_of = self._arrays["keys"], self._arrays["top_of"]
        self.empty_tops, self.unsupported = [], []
        # `numbers` has one for each of `tops`, where the labels are numbers. `listed` are the publisher's classes.
        self.tops, self.numbers, self.listed = json.loads(self._arrays["classes"].tobytes())

    def name(self, index: int) -> str:
        return self._paths[index].rpartition("/")[2]

    def relative_paths(self) -> list[str]:
        return list(self._paths)

    def cached(self, purpose: str, rows: np.ndarray, build: Callable[[], Arrays]) -> Arrays:
        return cached_version(purpose, self._home, hashlib.sha256(self._version + rows.tobytes()).digest(), build)

    def name_numbers(self, classes: Sequence[str], training: "PackedIndex | None" = None) -> None:
        """A number without a listed name means what it does in `training`, or else a position among `classes`."""
        if not self.numbers or self.listed:
            return
        if training is not None and training.numbers:
            named = dict(enumerate(training.listed)) | dict(zip(training.numbers, training.tops, strict=True))
            self.tops = [named.get(number, str(number)) for number in self.numbers]
            return
        are_bare = self.tops == list(map(str, self.numbers))
        if are_bare and self.numbers[-1] < len(classes) and _could_be_counted(classes, self.tops):
            log.info("The class numbers in %s count the %s classes from 0.", self.root, f"{len(classes):,}")
            self.tops = [classes[number] for number in self.numbers]


def arranged(paths: Sequence[str], labels: Sequence[str | None] | None, listed: Sequence[str], where: Path) -> Arrays:
    """Without `labels`, each path's first folder is its class. `listed` are the names of labels that are numbers.

    `order` gives, for each image of the index, its position in `paths`.
    """
    numbers: list[int] = []
    if labels is None:
        owners = [path.partition("/")[0] if "/" in path else None for path in paths]
        tops = sorted({owner for owner in owners if owner is not None})
    else:
        class_of, tops, numbers = _classes(paths, labels, listed, where)
        owners = list(map(class_of.get, labels))
        paths = list(map(_in_class_folder, paths, owners))
    positions = {top: position for position, top in enumerate(tops)}
    top_of = np.array([-1 if owner is None else positions[owner] for owner in owners], np.int64)
    # As a tree is walked: by name, and a folder's own files before those of its subfolders.
    walked = ["\1".join(path.rpartition("/")[::2]).replace("/", "\2") for path in paths]
    order = np.array(sorted(range(len(paths)), key=walked.__getitem__), np.int64)
    order = order[np.argsort(top_of[order], kind="stable")]
    paths = [paths[at] for at in order.tolist()]
    classes = _class_list(listed) if numbers else []
    return {
        "order": order,
        "top_of": top_of[order],
        "paths": Texts.pack(paths),
        "keys": keys_of(_encoded(path.replace("/", os.sep)) for path in _told_apart(paths)),
        "classes": np.frombuffer(bytearray(json.dumps([tops, numbers, classes]).encode()), np.uint8),
    }


def _could_be_counted(classes: Sequence[str], numbers: list[str]) -> bool:
    """Not where the numbers are classes themselves, as digits are among letters."""
    return any(whole_number(name) is None for name in classes) and not set(numbers) <= set(classes)


def _classes(
    paths: Sequence[str], labels: Sequence[str | None], listed: Sequence[str], where: Path
) -> tuple[dict[str | None, str], list[str], list[int]]:
    """The class of each label, the classes in order, and their numbers if the labels are numbers."""
    texts = {label for label in set(labels) if label is not None and label not in _NO_LABEL}
    number_of: dict[str | None, int] = {text: number for text in texts if (number := whole_number(text)) is not None}
    if len(number_of) < len(texts):
        return {text: text for text in texts}, sorted(texts), []
    numbers = sorted(set(number_of.values()))
    if listed and numbers and numbers[-1] >= len(listed):
        raise UserError(
            f"{where} has the class number {numbers[-1]}, but its list of class names runs from 0 to "
            f"{len(listed) - 1}. Correct the label or the list."
        )
    if listed:
        names = dict(enumerate(_class_list(listed)))
    else:
        names = _names_in_paths(paths, map(number_of.get, labels)) or {number: str(number) for number in numbers}
    return {text: names[number] for text, number in number_of.items()}, [names[number] for number in numbers], numbers


def _class_list(listed: Sequence[str]) -> list[str]:
    """ImageNet's classes go by their WordNet ids, as in its folders, however a publisher has worded them."""
    if len(listed) == 1000 and listed[0].startswith("tench") and listed[-1].startswith("toilet"):
        return list(imagenet_ids())
    counts = Counter(listed)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(listed)]


def _names_in_paths(paths: Sequence[str], numbers: Iterable[int | None]) -> dict[int, str] | None:
    """Where each number has a folder to itself, or a WordNet id that starts its files' names."""
    names: dict[int, str] = {}
    for path, number in zip(paths, numbers, strict=True):
        if number is not None:
            *folders, file = path.split("/")
            name = folders[-1] if folders else file[:9] if re.match(r"n\d{8}_", file) else ""
            if not name or names.setdefault(number, name) != name:
                return None
    return names if len(set(names.values())) == len(names) > 1 else None


def _in_class_folder(path: str, owner: str | None) -> str:
    path = _APPENDED_CLASS.sub("", path)
    name = path.rpartition("/")[2]
    if owner is None:
        return name
    _, found, below = f"/{path}".rpartition(f"/{owner}/")
    return f"{owner}/{below if found else name}"


def _told_apart(paths: Sequence[str]) -> Iterable[str]:
    """Shards may each count from 0, and rows may have no names at all. Equal paths are neighbours."""
    repeats = 0
    for at, path in enumerate(paths):
        repeats = repeats + 1 if at and path == paths[at - 1] else 0
        yield f"{path}\0{repeats}" if repeats else path


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
