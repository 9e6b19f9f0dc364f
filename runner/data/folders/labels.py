"""Labels for validation images that lie in one flat folder."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from runner.data.archives import read_members
from runner.data.cache import Arrays, cached_version
from runner.data.decoding import EXTENSIONS
from runner.data.folders.matlab import read_synsets
from runner.data.folders.tables import WNID, Names, labels_by_name, lines_of, read_bytes, single_column, unknown_class
from runner.errors import UserError

_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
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
    "annotations",
)


def find_source(places: Sequence[Path], split: str) -> Path | None:
    entries = [
        place / name
        for place in places
        for name in sorted(os.listdir(place))  # noqa: PTH208 (a Path for each of 50,000 images is slow)
        if name[0] != "." and not name.lower().endswith(EXTENSIONS)
    ]
    names = [entry.name.lower() for entry in entries]
    for pattern in _SOURCES:
        wanted = pattern.format(split.lower())
        for name, entry in zip(names, entries, strict=True):
            if name == wanted or (wanted[0] == "*" and fnmatchcase(name, wanted)):
                if name == "annotations":
                    entry = entry / "CLS-LOC" / "val"
                    if entry.is_dir():
                        return entry
                elif "devkit" not in name or _is_archive(entry) or _ground_truth_in(entry):
                    return entry
    return None


def read_labels(source: Path, files: Sequence[str], classes: Sequence[str]) -> tuple[list[int], tuple[str, ...]]:
    """The label of each of `files`, and the classes. Given none, they are the source's WordNet ids, sorted."""
    if not source.exists():
        raise UserError(f"dataset.val_labels: {source} does not exist.")
    if source.is_dir() and not _ground_truth_in(source):
        wnids = listed = [_annotated_class(source / f"{file.rpartition('.')[0]}.xml") for file in files]
    else:
        if _is_archive(source):
            listed = _from_devkit_archive(source)
        elif source.suffix == ".bin":
            listed = _from_torchvision(source)
        else:
            source = _ground_truth_in(source) or source
            lines = lines_of(read_bytes(source), source)
            named = tuple(classes) or _sorted_ids(WNID.findall("\n".join(lines)))
            if labels := _from_table(lines, files, named, source):
                return labels, named
            listed = _from_list(lines, source, files[0])
        wnids = _in_file_order(listed, files, source)
    classes = tuple(classes) or _sorted_ids(listed)
    names = Names.of(classes)
    labels = []
    for file, wnid in zip(files, wnids, strict=True):
        if (label := names.find(wnid)) is None:
            raise unknown_class(wnid, classes, f"{source}, for {file}")
        labels.append(label)
    return labels, classes


def _from_table(lines: list[str], files: Sequence[str], classes: Sequence[str], source: Path) -> list[int]:
    """Empty when no row names a file. Cached, since matching ImageNet's 50,000 rows takes over a second."""
    version = hashlib.sha256(json.dumps([lines, files, classes]).encode()).digest()

    def match() -> Arrays:
        return {"labels": np.array(labels_by_name(lines, files, classes, source) or [], np.int64)}

    return cached_version("labels", source, version, match)["labels"].tolist()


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
        return _translated(numbers, read_synsets(read_bytes(meta), meta), source)
    if (mapping := source.with_name("map_clsloc.txt")).is_file():
        rows = (re.search(r"(n\d{8})\W+(\d{1,9})\b", line) for line in lines_of(read_bytes(mapping), mapping))
        return _translated(numbers, {int(row[2]): row[1] for row in rows if row}, source)
    raise UserError(
        f"{source} holds the devkit's class numbers, which are not in the folders' order. "
        "Put the devkit's meta.mat beside it, or use LOC_val_solution.csv."
    )


def _from_devkit_archive(archive: Path) -> list[str]:
    contents = read_members(archive, (_GROUND_TRUTH, "meta.mat"))
    if len(contents) < 2:
        raise UserError(f"{archive} lacks {_GROUND_TRUTH} or meta.mat. Use ILSVRC2012_devkit_t12.tar.gz.")
    source = archive / _GROUND_TRUTH
    numbers = single_column(lines_of(contents[_GROUND_TRUTH], source), source)
    return _translated(numbers, read_synsets(contents["meta.mat"], archive / "meta.mat"), source)


def _translated(numbers: list[str], synsets: dict[int, str], source: Path) -> list[str]:
    if unknown := [number for number in numbers if int(number) not in synsets]:
        raise UserError(f"{source} holds the class number {unknown[0]}, which the devkit does not define.")
    return [synsets[int(number)] for number in numbers]


def _from_torchvision(source: Path) -> list[str]:
    import torch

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
