"""The list of a split's images, whether they lie in folders, in tars or in a table's rows.

However they were shuffled or sharded, they get the order and the keys that they would have in class folders, so a run
on them is the same run.
"""

import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.data.cache import Entry, cached, digest, stamp
from runner.data.decoding import EXTENSIONS
from runner.data.folders.imagenet import imagenet_ids
from runner.data.folders.tables import sort_classes, spelling, whole_number
from runner.data.history import keys_of
from runner.errors import UserError

log = logging.getLogger(__name__)

_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found")
# A folder changed this recently could change again within the same tick of a coarse clock.
_SETTLED_NS = 2 * 10**9
_APPENDED_CLASS = re.compile(r"(?<=\d)_n\d{8}(?=\.JPEG$)")  # in the names of a copy of ImageNet


class Contents(NamedTuple):
    folders: list[str]
    files: list[str]
    broken_links: list[str]


def list_folder(folder: str | Path, extensions: tuple[str, ...] = EXTENSIONS) -> Contents:
    """Sorted names, of files only those with the extensions."""
    found = Contents([], [], [])
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not is_litter(entry.name)):
            # The name first: a farm of a million symbolic links then needs no stat for each.
            if entry.name.lower().endswith(extensions) and not entry.is_dir(follow_symlinks=False):
                found.files.append(entry.name)
            elif entry.is_dir():
                found.folders.append(entry.name)
            elif entry.is_symlink() and not entry.is_file():
                found.broken_links.append(entry.name)
    return Contents(*map(sorted, found))


def is_litter(name: str) -> bool:
    """Whether a folder or a file is hidden, or is what a tool left behind."""
    return name.startswith(".") or name.lower() in _LITTER


def has_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:  # stopping at the first spares listing all of a flat folder
        at_top = any(entry.name.lower().endswith(EXTENSIONS) and not is_litter(entry.name) for entry in entries)
    return at_top or any(found.files for _, _, found in _walk(folder))


def warn_of_broken_links(folder: Path, links: Sequence[str]) -> None:
    if links:
        shown = ", ".join(links[:9])
        log.warning("Links in %s lead nowhere, and are left out: %s. Is a disk not mounted?", folder, shown)


class Texts:
    """Many strings in one array. A list would be copied into every worker, as reading it changes reference counts."""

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


class Listing(ABC):
    """`entry` is what `arrange` gives. What is cached of the images is kept under `source`, a file or a folder."""

    cure: str  # for images that nothing labels

    def __init__(self, root: Path, source: Path, entry: Entry) -> None:
        self.root, self.source, self._entry = root, source, entry
        self.paths = Texts(entry["paths"])  # as they would be in class folders
        self.keys: np.ndarray = entry["keys"]  # of the paths
        self.classes: list[str] = entry["classes"]  # those that have images here
        self.class_of: np.ndarray = entry["class_of"]  # for each image; -1 for one without a class
        self.numbers: list[int] = entry["numbers"]  # one for each class, where the labels are numbers
        self.listed: list[str] = entry["listed"]  # the publisher's names for all the numbers
        self.empty_folders: list[str] = entry.get("empty_folders", [])
        self.has_labels: bool = entry["has_labels"]  # other than the folders in its paths

    def __len__(self) -> int:
        return len(self.class_of)

    def name(self, index: int) -> str:
        return self.paths[index].rpartition("/")[2]

    @abstractmethod
    def path(self, index: int) -> str: ...

    @abstractmethod
    def content(self, index: int) -> bytes | None:
        """None for an image that is a file of its own, at its `path`."""

    def version(self, rows: np.ndarray) -> object:
        """Changes when one of the images at `rows` does."""
        return self._entry.get("version"), digest([rows.tobytes()])

    def check(self) -> "Listing":
        """Says which files are left out, and refuses a listing without images."""
        warn_of_broken_links(self.root, self._entry.get("broken_links", []))
        for reason, paths in self._entry["unread"].items():
            log.warning("Ignoring %d image(s), such as %s: %s.", len(paths), self.root / paths[0], reason)
        if len(self) == 0:
            raise UserError(f"{self.root} holds no images in a format that is read, such as JPEG or PNG.")
        return self

    def name_numbers(self, classes: Sequence[str], training: "Listing | None" = None) -> None:
        """A number without a listed name means what it does in `training`, or else a position among `classes`."""
        if not self.numbers or self.listed:
            return
        if training is not None and training.numbers:
            named = dict(enumerate(training.listed)) | dict(zip(training.numbers, training.classes, strict=True))
            self.classes = [named.get(number, str(number)) for number in self.numbers]
            return
        are_positions = list(map(whole_number, self.classes)) == self.numbers and self.numbers[-1] < len(classes)
        # Not where the numbers are classes themselves, as digits are among letters.
        if are_positions and None in map(whole_number, classes) and not set(self.classes) <= set(classes):
            log.info("The class numbers in %s count the %s classes from 0.", self.root, f"{len(classes):,}")
            self.classes = [classes[number] for number in self.numbers]


class FolderListing(Listing):
    """`unread` gives the reason for each extension that is left out."""

    cure = "Set dataset.root to the folder that has a folder for each class"

    def __init__(self, root: Path, unread: dict[str, str]) -> None:
        def is_fresh(entry: Entry) -> bool:
            return np.array_equal([stamp(f"{root}/{folder}") for folder in entry["folders"]], entry["stamps"])

        super().__init__(root, root, cached("listing", root, unread, lambda: _scan(root, unread), is_fresh))

    def path(self, index: int) -> str:
        return f"{self.root}{os.sep}{os.fsdecode(_encoded(self.paths[index]))}"

    def content(self, index: int) -> None:
        return None

    def version(self, rows: np.ndarray) -> object:
        return digest((self.paths[row], stamp(self.path(row))) for row in rows.tolist())


def _scan(root: Path, unread: dict[str, str]) -> Entry:
    stamps: dict[str, tuple[int, int, int]] = {}
    paths: list[str] = []
    broken_links: list[str] = []
    announce_at = time.monotonic() + 2
    for folder, folder_stamp, found in _walk(root):
        stamps[folder] = folder_stamp
        paths += (folder + name for name in found.files)
        broken_links += (folder + name for name in found.broken_links)
        if time.monotonic() > announce_at:
            log.info("Listing the images in %s; later starts reuse the list.", root)
            announce_at = float("inf")
    entry = arrange(paths, None, [], root, unread)
    empty = {folder.partition("/")[0] for folder in stamps} - {"", *entry["classes"]}
    stamps |= dict.fromkeys(broken_links, (-1, -1, -1))  # so that the list is made again when their disk comes
    watched = {"folders": list(stamps), "stamps": np.array(list(stamps.values()))}
    return entry | watched | {"empty_folders": sorted(empty), "broken_links": broken_links}


def _walk(
    root: Path, folder: str = "", ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, tuple[int, int, int], Contents]]:
    """Each folder (relative, ending in a slash), its stamp and its contents. Follows links, but not in circles."""
    path = f"{root}/{folder}"
    if (real := os.path.realpath(path)) not in ancestors:
        before, found = stamp(path), list_folder(path)
        yield folder, before if abs(time.time_ns() - before[0]) > _SETTLED_NS else (0, 0, 0), found
        for name in found.folders:
            yield from _walk(root, f"{folder}{name}/", (*ancestors, real))


def arrange(
    paths: Sequence[str],
    labels: Sequence[str | None] | None,
    listed: Sequence[str],
    where: Path,
    unread: dict[str, str],
) -> Entry:
    """Without `labels`, each path's first folder is its class. `listed` are the names of labels that are numbers.

    The entry's `order` gives, for each image of the listing, its position in `paths`.
    """
    kept: list[int] = []
    left_out: dict[str, list[str]] = {}
    for at, path in enumerate(paths):
        if reason := unread.get(path[path.rfind(".") :].lower()):
            left_out.setdefault(reason, []).append(path)
        else:
            kept.append(at)
    paths, listed, numbers = [paths[at] for at in kept], _distinct_names(listed), list[int]()
    if labels is None:
        folders = [path.partition("/")[0] if "/" in path else None for path in paths]
        names = {folder: folder for folder in sorted(filter(None, set(folders)))}
    else:
        labels = [labels[at] for at in kept]
        folder_of, names, numbers = _label_folders(paths, labels, listed, where)
        folders = list(map(folder_of.get, labels))
        paths = list(map(_in_class_folder, paths, folders))
    positions: dict[str | None, int] = {folder: position for position, folder in enumerate(names)}
    class_of = np.array([positions.get(folder, -1) for folder in folders], np.int64)
    # As a tree is walked: by name, and a folder's own files before those of its subfolders.
    walked = ["\1".join(path.rpartition("/")[::2]).replace("/", "\2") for path in paths]
    order = np.array(sorted(range(len(paths)), key=walked.__getitem__), np.int64)
    order = order[np.argsort(class_of[order], kind="stable")]
    paths = [paths[at] for at in order.tolist()]
    return {
        "order": np.array(kept, np.int64)[order],
        "paths": Texts.pack(paths),
        "keys": keys_of(_encoded(path.replace("/", os.sep)) for path in _told_apart(paths)),
        "classes": list(names.values()),
        "class_of": class_of[order],
        "numbers": numbers,
        "listed": listed if numbers else [],
        "has_labels": labels is not None,
        "unread": left_out,
    }


def _label_folders(
    paths: Sequence[str], labels: Sequence[str | None], listed: Sequence[str], where: Path
) -> tuple[dict[str | None, str], dict[str, str], list[int]]:
    """The folder of each label; each folder's class, in order; and their numbers if the labels are numbers."""
    texts = {label for label in set(labels) if label and label != "-1"}
    number_of: dict[str | None, int] = {text: number for text in texts if (number := whole_number(text)) is not None}
    numbers = sorted(set(number_of.values()))
    if len(number_of) < len(texts) or (not listed and len(set(map(spelling, texts))) > len(numbers)):  # 0101 and 101
        return {text: text for text in texts}, {text: text for text in sort_classes(texts)}, []
    if listed and numbers and numbers[-1] >= len(listed):
        raise UserError(
            f"{where} has the class number {numbers[-1]}, but its list of class names runs from 0 to "
            f"{len(listed) - 1}. Correct the label or the list."
        )
    named = dict(enumerate(listed)) or _names_in_paths(paths, map(number_of.get, labels))
    folders = named or {number: str(number) for number in numbers}
    names = named or {number_of[text]: spelling(text) for text in texts}
    folder_of = {text: folders[number] for text, number in number_of.items()}
    return folder_of, {folders[number]: names[number] for number in numbers}, numbers


def _distinct_names(listed: Sequence[str]) -> list[str]:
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


def _in_class_folder(path: str, folder: str | None) -> str:
    path = _APPENDED_CLASS.sub("", path)
    name = path.rpartition("/")[2]
    if folder is None:
        return name
    _, found, below = f"/{path}".rpartition(f"/{folder}/")
    return f"{folder}/{below if found else name}"


def _told_apart(paths: Sequence[str]) -> Iterable[str]:
    """Shards may each count from 0, and rows may have no names at all. Equal paths are neighbours."""
    repeats = 0
    for at, path in enumerate(paths):
        repeats = repeats + 1 if at and path == paths[at - 1] else 0
        yield f"{path}\0{repeats}" if repeats else path


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
