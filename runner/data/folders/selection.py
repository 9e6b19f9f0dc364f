"""Choosing the labelled images among the files of a folder."""

import logging
from pathlib import Path

import numpy as np

from runner.data.decoding import EXTENSIONS
from runner.data.folders.image_files import FileImages
from runner.data.folders.index import FileIndex
from runner.data.folders.outputs import imagenet_ids
from runner.data.folders.tables import Names, unknown_class
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

Classes = tuple[str, ...]
Found = tuple[Classes, FileImages | None, FileImages | None]  # with the training and the held-out images


def indexed(folder: Path) -> FileIndex:
    index = FileIndex(folder)
    if index.unsupported:
        log.warning(
            "Ignoring %d image(s) in a format that is not read, such as %s. Convert them to JPEG or PNG to use them.",
            len(index.unsupported),
            folder / index.unsupported[0],
        )
    if len(index) == 0:
        has_archives = any(folder.glob("*.tar*")) or any(folder.glob("*.zip"))
        cure = " Unpack the archives in it first." * has_archives
        raise UserError(f"{folder} holds no images ({', '.join(EXTENSIONS)}).{cure}")
    return index


def folder_labels(index: FileIndex, classes: Classes) -> np.ndarray:
    """-1 for images outside the class folders."""
    return np.array([*class_numbers(tuple(index.tops), classes, index.root), -1], np.int64)[index.top_of]


def class_numbers(found: Classes, classes: Classes, where: Path) -> list[int]:
    spellings = [(name, number) for number, name in enumerate(classes)]
    if classes == imagenet_ids():  # ImageNet-V2 names its folders by position
        spellings += [(str(number), number) for number in range(len(classes))]
    numbers = list(map(Names(spellings).find, found))
    if None in numbers:
        raise unknown_class(found[numbers.index(None)], classes, where)
    return [number for number in numbers if number is not None]


def warn_of_unused(index: FileIndex, labels: np.ndarray, reason: str) -> None:
    if len(unused := np.flatnonzero(labels < 0)):
        log.warning("Ignoring %d image(s) %s, such as %s", len(unused), reason, index.path(unused[0]))


def labelled_files(index: FileIndex, labels: np.ndarray, options: DatasetOptions, part: str = "") -> FileImages:
    rows = np.flatnonzero(labels >= 0)
    return FileImages(index, rows, labels[rows], options.channels or 3, part)
