"""Labels that come from a file, and not from class folders."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from runner.data.archives import read_members
from runner.data.cache import Arrays, cached_version, pack, unpack
from runner.data.decoding import EXTENSIONS
from runner.data.folders.columns import class_cells, classes_in, split_column
from runner.data.folders.matlab import read_synsets
from runner.data.folders.tables import (
    WNID,
    Names,
    labels_in,
    lines_of,
    match_table,
    read_bytes,
    single_column,
    unknown_class,
)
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
# Names that may as well belong to a table of something else.
GENERAL_TABLES = ("_classes.csv", "metadata.csv")


def find_source(places: Sequence[Path], split: str, general_tables: bool) -> Path | None:
    entries = [
        place / name
        for place in places
        for name in sorted(os.listdir(place))  # noqa: PTH208 (a Path for each of 50,000 images is slow)
        if name[0] != "." and not name.lower().endswith(EXTENSIONS)
    ]
    names = [entry.name.lower() for entry in entries]
    for pattern in _SOURCES + GENERAL_TABLES * general_tables:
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


def read_labels(
    source: Path, files: Sequence[str], classes: Sequence[str], column: str | int | None = None
) -> tuple[list[int], tuple[str, ...]]:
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
            if labels := from_table(lines, files, named, source, column, partial=False)[0]:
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


def from_table(
    lines: list[str],
    files: Sequence[str],
    classes: Sequence[str],
    source: Path,
    column: str | int | None,
    partial: bool,
) -> tuple[list[int], tuple[str, ...], list[str]]:
    """The labels (none when no row names a file), the classes, and what other rows have in place of a file.

    Cached, since matching ImageNet's 50,000 rows takes over a second.
    A `partial` table chooses among the files, and the others get -1. It may also define the classes.
    """
    version = hashlib.sha256(json.dumps([lines, files, classes, column, partial]).encode()).digest()

    def match() -> Arrays:
        labels, names, strays = labels_by_name(lines, files, classes, source, column, partial)
        # As JSON, since `pack` takes only what the locale allows in a file's name.
        return {"labels": np.array(labels, np.int64), "texts": pack([json.dumps([names, strays])])}

    arrays = cached_version("labels", source, version, match)
    names, strays = json.loads(unpack(arrays["texts"])[0])
    return arrays["labels"].tolist(), tuple(names), strays


def labels_by_name(
    lines: list[str],
    files: Sequence[str],
    classes: Sequence[str],
    source: Path,
    column: str | int | None,
    partial: bool,
) -> tuple[list[int], Sequence[str], list[str]]:
    if (table := match_table(lines, files, source, bare_names=partial)) is None:
        return [], classes, []
    if not classes and not partial:
        raise UserError(
            f"The weights carry no class names, and {source} alone does not give their order. "
            "Set dataset.root to a folder that also holds the train folder."
        )
    cells = class_cells(table, column, classes)
    unlabelling = (table.file_column, split_column(table) if partial and column is None else -1)
    if partial and not any(any(table.column(at)) for at in range(table.width) if at not in unlabelling):
        cells = [files[file].rpartition("/")[0].partition("/")[0] for file in table.files]  # a list: folders label
        if not any(cells):
            return [], classes, []
    classes = classes or classes_in(table, cells or [])
    labels = labels_in(table, cells, files, classes)
    if not partial and -1 in labels:
        example = files[labels.index(-1)]
        raise UserError(f"{source} has no label for {labels.count(-1):,} of {len(files):,} images, such as {example}.")
    return labels, classes, table.strays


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
