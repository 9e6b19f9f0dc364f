"""The list of image files under a folder."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from runner.data.cache import Arrays, cached, cached_from_files, pack, stamp, unpack
from runner.data.decoding import EXTENSIONS, UNSUPPORTED_EXTENSIONS
from runner.data.history import keys_of

log = logging.getLogger(__name__)

_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found")
# A folder changed this recently could change again within the same tick of a coarse clock.
_SETTLED_NS = 2 * 10**9


def listing(folder: str | Path, extensions: tuple[str, ...] = EXTENSIONS) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and images, without hidden entries or what tools leave behind."""
    folders: list[str] = []
    images: list[str] = []
    for name, is_image in _entries(folder, extensions):
        (images if is_image else folders).append(name)
    return sorted(folders), sorted(images)


def has_images(folder: Path) -> bool:
    # Stopping at the first spares listing all of a flat folder.
    at_top = any(is_image for _, is_image in _entries(folder, EXTENSIONS))
    return at_top or any(images for _, _, images in _walk(str(folder)))


def _entries(folder: str | Path, extensions: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is an image's. The others are folders."""
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name[0] == ".":
                continue
            # The name first: a farm of a million symbolic links then needs no stat for each.
            if name.lower().endswith(extensions) and not entry.is_dir(follow_symlinks=False):
                yield name, True
            elif entry.is_dir() and name.lower() not in _LITTER:
                yield name, False


def is_litter(name: str) -> bool:
    """Whether a folder or a file is hidden, or is what a tool left behind."""
    return name.startswith(".") or name.lower() in _LITTER


class ImageIndex(ABC):
    """The images of a tree of folders, in the order of a sorted walk."""

    root: Path
    keys: np.ndarray  # of the paths from the root
    unsupported: list[str]  # paths from the root
    tops: list[str]  # the folders directly under the root that hold images at any depth
    empty_tops: list[str]
    top_of: np.ndarray  # for each image; -1 for the root's own

    def __len__(self) -> int:
        return len(self.top_of)

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def path(self, index: int) -> str: ...

    @abstractmethod
    def relative_paths(self) -> list[str]: ...

    @abstractmethod
    def content(self, index: int) -> bytes | None:
        """None for an image that is a file of its own, at its `path`."""

    @abstractmethod
    def cached(self, purpose: str, rows: np.ndarray, build: Callable[[], Arrays]) -> Arrays:
        """An entry that stands until one of the images at `rows` changes."""


class FileIndex(ImageIndex):
    """Paths and their top folders, in a few flat arrays.

    A list of a million strings would be copied page by page into every worker, as reading changes reference counts.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = f"{root}{os.sep}"
        arrays = cached("index", root, self._is_fresh, self._scan)
        self._names = arrays["names"]
        self._starts = arrays["starts"]
        self.keys = arrays["keys"]
        self.unsupported = unpack(arrays["unsupported"])
        self._folders = unpack(arrays["folders"])
        self._folder_of = np.repeat(np.arange(len(self._folders), dtype=np.int32), arrays["counts"])
        tops = [folder.partition(os.sep)[0] for folder in self._folders]
        self.tops = sorted({top for top, count in zip(tops, arrays["counts"], strict=True) if top and count})
        self.empty_tops = sorted(set(tops) - {"", *self.tops})
        numbers = {top: number for number, top in enumerate(self.tops)}
        self.top_of = np.array([numbers.get(top, -1) for top in tops], np.int64)[self._folder_of]

    def name(self, index: int) -> str:
        return os.fsdecode(self._names[self._starts[index] : self._starts[index + 1] - 1].tobytes())

    def path(self, index: int) -> str:
        return self._prefix + self._folders[self._folder_of[index]] + self.name(index)

    def relative_paths(self) -> list[str]:
        folders = [folder.replace(os.sep, "/") for folder in self._folders]
        return [folders[at] + name for at, name in zip(self._folder_of.tolist(), unpack(self._names), strict=True)]

    def content(self, index: int) -> None:
        return None

    def cached(self, purpose: str, rows: np.ndarray, build: Callable[[], Arrays]) -> Arrays:
        return cached_from_files(purpose, self.root, map(self.path, rows), build)

    def _is_fresh(self, arrays: Arrays) -> bool:
        stamps = [stamp(self._prefix + folder) for folder in unpack(arrays["folders"])]
        return "keys" in arrays and np.array_equal(stamps, arrays["stamps"])

    def _scan(self) -> Arrays:
        folders, stamps, counts, names, keys = [], [], [], [], []
        unsupported: list[str] = []
        announce_at = time.monotonic() + 2
        for folder, folder_stamp, found in _walk(str(self.root)):
            images = [name for name in found if name.lower().endswith(EXTENSIONS)]
            unsupported += (folder + name for name in sorted(set(found).difference(images)))
            folders.append(folder)
            stamps.append(folder_stamp)
            counts.append(len(images))
            names.append(pack(images))
            keys.append(keys_of(os.fsencode(folder + name) for name in images))
            if time.monotonic() > announce_at:
                log.info("Listing the images in %s; later starts reuse the list.", self.root)
                announce_at = float("inf")
        packed = np.concatenate(names)
        return {
            "folders": pack(folders),
            "stamps": np.array(stamps, np.int64),
            "counts": np.array(counts, np.int64),
            "names": packed,
            "keys": np.concatenate(keys),
            "unsupported": pack(unsupported),
            "starts": np.concatenate([[0], np.flatnonzero(packed == 0) + 1]),
        }


def _walk(
    root: str, folder: str = "", ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, tuple[int, int, int], list[str]]]:
    """Each folder (relative, ending in a separator), its stamp and its images. Follows links, but not in circles."""
    path = f"{root}{os.sep}{folder}"
    real = os.path.realpath(path)
    if real in ancestors:
        return
    before = stamp(path)
    settled = abs(time.time_ns() - before[0]) > _SETTLED_NS
    folders, images = listing(path, EXTENSIONS + UNSUPPORTED_EXTENSIONS)
    yield folder, before if settled else (0, 0, 0), images
    for name in folders:
        yield from _walk(root, f"{folder}{name}{os.sep}", (*ancestors, real))
