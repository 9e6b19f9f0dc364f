"""Choosing the labelled images among the files of a folder."""

import logging
from pathlib import Path

import numpy as np

from runner.data.decoding import EXTENSIONS
from runner.data.folders.image_files import FileImages
from runner.data.folders.index import FileIndex, ImageIndex
from runner.data.folders.outputs import imagenet_ids
from runner.data.folders.packed import PackedIndex
from runner.data.folders.tables import Names, unknown_class
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

Classes = tuple[str, ...]
Found = tuple[Classes, FileImages | None, FileImages | None]  # with the training and the held-out images


def indexed(folder: Path) -> FileIndex:
    index = FileIndex(folder)
    require_images(index, " Unpack the archives in it first." * (len(index) == 0 and any(folder.glob("*.zip"))))
    return index


def require_images(index: ImageIndex, cure: str = "") -> None:
    if index.unsupported:
        log.warning(
            "Ignoring %d image(s) in a format that is not read, such as %s. Convert them to JPEG or PNG to use them.",
            len(index.unsupported),
            index.root / index.unsupported[0],
        )
    if len(index) == 0:
        raise UserError(f"{index.root} holds no images ({', '.join(EXTENSIONS)}).{cure}")


def folder_labels(index: ImageIndex, classes: Classes) -> np.ndarray:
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


def packed_training(index: PackedIndex, known: Classes | None, options: DatasetOptions) -> tuple[FileImages, Classes]:
    if len(index.tops) < 2 and not (known and index.tops):
        found = f"only the class {index.tops[0]}" if index.tops else "no labelled images"
        raise UserError(f"{index.root} has {found}. Training needs two or more classes.")
    classes = known or tuple(index.listed or index.tops)
    if not known and (absent := sorted(set(classes).difference(index.tops))):
        log.warning("%d listed class(es), such as %s, have no images in %s.", len(absent), absent[0], index.root)
    index.name_numbers(classes)
    labels = folder_labels(index, classes)
    warn_of_unused(index, labels, "without a class")
    return labelled_files(index, labels, options), classes


def warn_of_unused(index: ImageIndex, labels: np.ndarray, reason: str) -> None:
    if len(unused := np.flatnonzero(labels < 0)):
        log.warning("Ignoring %d image(s) %s, such as %s", len(unused), reason, index.path(unused[0]))


def labelled_files(index: ImageIndex, labels: np.ndarray, options: DatasetOptions, part: str = "") -> FileImages:
    rows = np.flatnonzero(labels >= 0)
    return FileImages(index, rows, labels[rows], options.channels or 3, part)
