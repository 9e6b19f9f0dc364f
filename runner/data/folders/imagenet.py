"""ImageNet's classes, and the files that label a flat validation folder, most of which come with ImageNet."""

import logging
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import numpy as np
import torch

from runner.data.archives import unpacked
from runner.data.decoding import EXTENSIONS
from runner.data.folders.columns import read_table
from runner.data.folders.matlab import read_synsets
from runner.data.folders.tables import WNID, Names, read_bytes, read_lines, single_column, unknown_class
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

# In order of preference, in lower case. {} is the validation folder's name.
_SOURCES = (
    "loc_val_solution.csv",
    "*devkit*",
    "*validation_ground_truth.txt",
    "meta.bin",
    "*validation_synset_labels.txt",
    "{}_annotations.txt",
    "{}_labels.csv",
    "{}_labels.txt",
    "{}.csv",
    "{}.txt",
    "labels.csv",
)
# Names that may as well belong to a table of something else.
GENERAL_TABLES = ("_classes.csv", "metadata.csv")


@cache
def imagenet_ids() -> tuple[str, ...]:
    lines = Path(__file__).with_name("imagenet_ids.txt").read_text(encoding="ascii").splitlines()
    return tuple(wnid for line in lines if not line.startswith("#") for wnid in line.split())


def as_outputs(found: tuple[str, ...], imagenet_head: bool, from_training: bool) -> tuple[tuple[str, ...], list[int]]:
    """For weights that name no classes: the model's classes, and the output of each that was `found`."""
    if imagenet_head and {name.lower() for name in found} <= set(imagenet_ids()):
        log.info("The %s classes are WordNet ids, matched to ImageNet's 1,000 outputs.", f"{len(found):,}")
        return imagenet_ids(), [imagenet_ids().index(name.lower()) for name in found]
    numbers = [int(name) for name in found if name.isascii() and name.isdigit()]
    count = 1000 if imagenet_head else len(found)
    if len(numbers) == len(found) and numbers != list(range(count)):
        if max(numbers) >= count or len(set(numbers)) < len(numbers):
            log.warning("The classes are numbers, but not 0 to %d, so the outputs follow their order.", count - 1)
        elif from_training and not imagenet_head:
            log.warning(
                "The outputs are taken to follow the training folders sorted as text (0, 1, 10, 2), as in torchvision. "
                "If each folder's number is its output, set dataset.root to the validation folder."
            )
        else:
            log.info("The weights name no classes, so each folder's number is taken as its output.")
            return tuple(map(str, range(count))), numbers
    return found, list(range(len(found)))


def find_labels(places: Sequence[Path], split: str, general_tables: bool) -> Path | None:
    entries = [
        place / name
        for place in places
        for name in sorted(os.listdir(place))  # noqa: PTH208 (a Path for each of 50,000 images is slow)
        if name[0] != "." and not name.lower().endswith(EXTENSIONS)
    ]
    for pattern in _SOURCES + GENERAL_TABLES * general_tables:
        wanted = pattern.format(split.lower())
        for entry in entries:
            name = entry.name.lower()
            matches = name == wanted or (wanted[0] == "*" and fnmatchcase(name, wanted))
            if matches and ("devkit" not in name or _is_archive(entry) or _ground_truth_in(entry)):
                return entry
    boxes = (entry / "CLS-LOC/val" for entry in entries if entry.name.lower() == "annotations")
    return next(filter(Path.is_dir, boxes), None)


def read_labels(
    source: Path, files: Sequence[str], classes: Sequence[str], options: DatasetOptions
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The label of each of `files`, and the classes. Given none, they are the source's WordNet ids, sorted."""
    if not source.exists():
        raise UserError(f"dataset.val_labels: {source} does not exist.")
    names = [file.rpartition("/")[2] for file in files]
    if _is_archive(archive := source) and not _ground_truth_in(source := unpacked(archive)):
        raise UserError(f"{archive} lacks the validation ground truth. Use ILSVRC2012_devkit_t12.tar.gz.")
    if (source := _ground_truth_in(source) or source).is_dir():
        wnids = listed = [_annotated_class(source / f"{name.rpartition('.')[0]}.xml") for name in names]
    elif source.suffix == ".bin":
        wnids = _in_file_order(listed := _from_torchvision(source), names, source)
    else:
        lines = read_lines(source, reader_version=options.reader_version)
        named = tuple(classes) or _sorted_ids(WNID.findall("\n".join(lines)))
        if found := read_table(lines, files, named, source, options.label_column, is_list=False):
            return _completed(found.labels, files, named, source), named
        wnids = _in_file_order(listed := _from_list(lines, source, files[0]), names, source)
    classes = tuple(classes) or _sorted_ids(listed)
    labels = list(map(Names(enumerate(classes)).find, wnids))
    if None in labels:
        raise unknown_class(wnids[labels.index(None)], classes, f"{source}, for {files[labels.index(None)]}")
    return np.array(labels), classes


def _completed(labels: np.ndarray, files: Sequence[str], classes: Sequence[str], source: Path) -> np.ndarray:
    """An image without a row may have been sorted into its class folder already."""
    labels, names = labels.copy(), Names(enumerate(classes))
    for row in np.flatnonzero(labels < 0).tolist():
        label = names.find(files[row].rpartition("/")[0].partition("/")[0])
        labels[row] = -1 if label is None else label
    if len(missing := np.flatnonzero(labels < 0)):
        example = files[missing[0]]
        raise UserError(f"{source} has no label for {len(missing):,} of {len(files):,} images, such as {example}.")
    return labels


def _sorted_ids(wnids: list[str]) -> tuple[str, ...]:
    return tuple(sorted({wnid.lower() for wnid in wnids}))


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".tar.gz", ".tgz", ".tar")) and path.is_file()


def _ground_truth_in(folder: Path) -> Path | None:
    patterns = (f"{depth}*validation_ground_truth.txt" for depth in ("", "data/", "*/data/"))
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if not path.name.startswith("."))
    return next(found, None) if folder.is_dir() else None


def _from_list(lines: list[str], source: Path, example: str) -> list[str]:
    """A line for each image, in order: its WordNet id, or the devkit's number for it."""
    if wnids := single_column(lines, source, WNID):
        return wnids
    if not (numbers := single_column(lines, source)):
        raise UserError(f"{source} labels none of the images. It needs a row for each: {example}, then its class.")
    if (meta := source.with_name("meta.mat")).is_file():
        synsets = read_synsets(read_bytes(meta), meta)
    elif (mapping := source.with_name("map_clsloc.txt")).is_file():
        rows = (re.search(r"(n\d{8})\W+(\d{1,9})\b", line) for line in read_lines(mapping))
        synsets = {int(row[2]): row[1] for row in rows if row}
    else:
        raise UserError(
            f"{source} holds the devkit's class numbers, which are not in the folders' order. "
            "Put the devkit's meta.mat beside it, or use LOC_val_solution.csv."
        )
    if unknown := [number for number in numbers if int(number) not in synsets]:
        raise UserError(f"{source} holds the class number {unknown[0]}, which the devkit does not define.")
    return [synsets[int(number)] for number in numbers]


def _from_torchvision(source: Path) -> list[str]:
    try:
        _, wnids = torch.load(source, weights_only=True)
        return [str(wnid) for wnid in wnids]
    except Exception:
        raise UserError(f"{source} is damaged or is not the meta.bin that torchvision's ImageNet writes.") from None


def _annotated_class(path: Path) -> str:
    if not path.is_file() or not (found := re.search(rb"<name>\s*(n\d{8})\s*</name>", read_bytes(path))):
        raise UserError(f"{path} is missing or names no class. Use LOC_val_solution.csv or the devkit instead.")
    return found[1].decode()


def _in_file_order(wnids: list[str], files: Sequence[str], source: Path) -> list[str]:
    """By the number in each file's name, so that a missing image shifts nothing."""
    found = [re.fullmatch(r"ILSVRC2012_val_(\d{8})\.\w+", file, re.IGNORECASE) for file in files]
    numbers = [int(match[1]) for match in found if match]
    if len(numbers) < len(files):
        raise UserError(
            f"{source} labels images by their number, as in ILSVRC2012_val_00000001.JPEG, and "
            f"{files[found.index(None)]} is not named so. Remove it, or use a file of images and their classes."
        )
    if not 1 <= min(numbers) <= max(numbers) <= len(wnids):
        raise UserError(f"{source} has {len(wnids):,} labels, but the images' numbers run to {max(numbers):,}.")
    return [wnids[number - 1] for number in numbers]
