"""Training images whose classes or sides of the split are written somewhere other than in their folders' names."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.data.folders.columns import SIDE_OF, split_column
from runner.data.folders.index import ImageIndex, listing
from runner.data.folders.labels import from_table
from runner.data.folders.selection import Classes, Found, folder_labels, indexed, labelled_files, warn_of_unused
from runner.data.folders.tables import Names, fold, lines_of, match_table, read_bytes
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_LIST_FOLDERS = ("meta", "annotations", "splits", "lists", "labels")
_TEXT = (".csv", ".tsv", ".txt")
# In order of preference: a file's name without its extension, in letters alone.
_TRAIN_LISTS = ("train", "training", "trainval", "trainlist", "trainimages", "trainlabels")
VAL_LISTS = ("val", "valid", "validation", "vallist", "vallabels", "validlabels")
_TEST_LISTS = ("test", "testlist", "testimages", "testlabels")
_TABLES = ("classes", "labels", "metadata", "annotations")


class Listed(NamedTuple):
    labels: np.ndarray  # for each file of an index, or -1
    classes: Classes
    strays: tuple[str, ...] = ()  # the rows that name no image, each with its place


def from_lists(root: Path, options: DatasetOptions) -> Found | None:
    """One folder of images, which files beside it divide or label. None when there are no such files."""
    images = _image_folder(root)
    if options.train_labels is None and (images is None or options.labels_from == "folders"):
        return None
    index = indexed(images or root)
    if options.labels_from == "file_names":
        return labelled_by(index, None, None, options)
    train_list, val_list = _find_lists(images) if images else (None, None)
    if options.train_labels is not None:
        train_list = Path(options.train_labels).expanduser()
        val_list = val_list if val_list and val_list.resolve() != train_list.resolve() else None
    if options.val_labels is not None:
        val_list = Path(options.val_labels).expanduser()
    if train_list is None and len(index.tops) < 2:
        train_list = find_text([index.root, index.root.parent], _TABLES)
    if train_list is not None:
        return labelled_by(index, train_list, val_list, options, reads_sides=val_list is None)
    if len(index.tops) < 2:
        return None
    labels = folder_labels(index, classes := tuple(index.tops))
    if val_list is not None:
        others, _, strays = _read_list(index, val_list, classes, options)
        _account_for_rest(index, np.maximum(labels, others), strays, "outside the class folders")
    elif (trains := _numbered_split(index)) is not None:
        others = np.where(trains, -1, labels)
    else:
        return None
    if (labels := np.where(others < 0, labels, -1)).max() < 0:
        raise UserError(f"{val_list} lists every image, which leaves none to train on. Set dataset.train_labels=FILE.")
    return classes, labelled_files(index, labels, options), labelled_files(index, others, options, "-val")


def training_table(folder: Path, base: Path, options: DatasetOptions) -> Path | None:
    """For a training folder that has no class folders."""
    if options.train_labels is not None:
        return Path(options.train_labels).expanduser()
    if options.labels_from != "auto" or len(listing(folder)[0]) > 1:
        return None
    places = [folder, *(parent for parent in folder.parents if parent.is_relative_to(base))]
    return find_text(places, _TRAIN_LISTS + _TABLES)


def table_for_tars(index: ImageIndex, places: list[Path], options: DatasetOptions) -> Path | None:
    """For training images that their tars do not label."""
    if options.train_labels is not None:
        return Path(options.train_labels).expanduser()
    if index.tops or options.labels_from == "file_names":
        return None
    if options.labels_from == "auto" and (table := find_text(places, _TRAIN_LISTS + _TABLES)):
        return table
    raise UserError(
        f"Nothing labels the images in {index.root}, such as {index.name(0)}. Each needs a class folder, or a .cls "
        "file beside it. Or set dataset.label_column (a field of its .json file), dataset.train_labels=FILE (a table "
        "of images and classes) or dataset.labels_from=file_names."
    )


def labelled_by(
    index: ImageIndex,
    train_list: Path | None,
    val_list: Path | None,
    options: DatasetOptions,
    reads_sides: bool = False,
) -> Found:
    """Without `train_list`, the files' names give their classes. With `reads_sides`, a column of it may split them."""
    labels, classes, strays = _read_list(index, train_list, (), options) if train_list else by_file_name(index)
    if len(classes) < 2:
        raise UserError(f"{train_list or index.root} has only the class {classes[0]}. Training needs two or more.")
    if len(rare := np.flatnonzero(np.bincount(labels[labels >= 0]) == 1)):
        log.warning("%d class(es) have a single image, such as %r. Check their spelling.", len(rare), classes[rare[0]])
    others = np.full(len(index), -1)
    if val_list is not None:
        try:
            others, _, more = _read_list(index, val_list, classes, options)
            strays += more
        except UserError as error:
            # A competition's test.csv has no classes.
            if options.val_labels or index.tops or not val_list.name.casefold().startswith("test"):
                raise
            log.warning("The test images are not used. %s", error)
    if len(both := np.flatnonzero((labels >= 0) & (others >= 0))):
        raise UserError(
            f"{len(both):,} image(s), such as {index.path(both[0])}, are in both {train_list} and {val_list}. "
            "Remove them from one, or choose the lists with dataset.train_labels and dataset.val_labels."
        )
    lists = " or ".join(source.name for source in (train_list, val_list) if source)
    _account_for_rest(index, np.maximum(labels, others), strays, f"without a class in {lists}")
    if reads_sides and train_list and (sides := _sides(index, train_list)) is not None:
        scored = "val" if "val" in sides else "test"
        labels, others = np.where(sides == "train", labels, -1), np.where(sides == scored, labels, -1)
    held_out = labelled_files(index, others, options, "-val") if others.max() >= 0 else None
    return classes, labelled_files(index, labels, options), held_out


def _sides(index: ImageIndex, source: Path) -> np.ndarray | None:
    """For each file, `train`, `val`, `test` or nothing, if the table has a column that says so."""
    lines = lines_of(read_bytes(source), source)
    table = match_table(lines, index.relative_paths(), source, bare_names=True)
    if table is None or (at := split_column(table)) < 0:
        return None
    sides = np.full(len(index), "", "U5")
    sides[table.files] = [SIDE_OF[fold(cell)] for cell in table.column(at)]
    unused = " Its test images are not used." if {"val", "test"} <= set(sides) else ""
    log.info("The split comes from column %d of %s.%s", at + 1, source, unused)
    return sides


def _account_for_rest(index: ImageIndex, labels: np.ndarray, strays: tuple[str, ...], reason: str) -> None:
    """A row without an image and an image without a row, both at once, are what a misspelt name leaves."""
    if strays and labels.min() < 0:
        raise UserError(
            f"{len(strays):,} row(s) name no image in {index.root}, such as {strays[0]}, and "
            f"{index.path(int(labels.argmin()))} has no row. Correct or remove those rows."
        )
    if strays:
        log.warning("Ignoring %d row(s) that name no image in %s, such as %s", len(strays), index.root, strays[0])
    warn_of_unused(index, labels, reason)


def _image_folder(root: Path) -> Path | None:
    """`images`, in the root or in the one folder that wraps everything."""
    folders = listing(root)[0]
    found = next((root / name for name in folders if name.casefold() in _IMAGE_FOLDERS), None)
    if found is None and len(folders) == 1:
        inner = root / folders[0]
        return next((inner / name for name in listing(inner)[0] if name.casefold() in _IMAGE_FOLDERS), None)
    return found


def find_text(places: list[Path], names: tuple[str, ...]) -> Path | None:
    files = [place / name for place in places for name in listing(place, _TEXT)[1]]
    for name in names:
        for file in files:
            # Roboflow's _classes.csv is a table, where classes.txt or labels.txt lists only the names.
            if re.sub(r"[\W_]", "", file.stem.casefold()) == name and not (name in _TABLES and file.suffix == ".txt"):
                return file
    return None


def _find_lists(images: Path) -> tuple[Path | None, Path | None]:
    """Those of the training and the validation images, beside their folder."""
    base = images.parent
    places = [base, *(base / name for name in listing(base)[0] if name.casefold() in _LIST_FOLDERS)]
    return find_text(places, _TRAIN_LISTS), find_text(places, VAL_LISTS + _TEST_LISTS)


def _numbered_split(index: ImageIndex) -> np.ndarray | None:
    """CUB-200's form: images.txt numbers the files, and a flag for each number marks it for training (1) or not (0)."""
    sources = [index.root.with_name(name) for name in ("images.txt", "train_test_split.txt")]
    if not all(source.is_file() for source in sources):
        return None
    paths, flags = (
        dict(row for line in lines_of(read_bytes(source), source) if len(row := line.strip().split(None, 1)) == 2)
        for source in sources
    )
    listed = Names((path, int(flags[number])) for number, path in paths.items() if flags.get(number) in ("0", "1"))
    sides = list(map(listed.find, names := index.relative_paths()))
    if None in sides:
        raise UserError(
            f"{sources[0]} and {sources[1].name} give no side, 1 or 0, for {names[sides.index(None)]}. "
            "List the image in both, or remove it."
        )
    if len(set(sides)) < 2:
        raise UserError(f"{sources[1]} puts every image on one side. Mark training images 1 and the others 0.")
    log.info("The split comes from %s", sources[1])
    return np.array(sides, bool)


def _read_list(index: ImageIndex, source: Path, classes: tuple[str, ...], options: DatasetOptions) -> Listed:
    """The images that a table or a list names. Without `classes`, they are the ones that it has."""
    if not source.is_file():
        raise UserError(f"The label file {source} does not exist. Check dataset.train_labels and dataset.val_labels.")
    lines = lines_of(read_bytes(source), source)
    files = index.relative_paths()
    labels, classes, strays = from_table(lines, files, classes, source, options.label_column, partial=True)
    if not labels:
        raise UserError(
            f"{source} labels none of the images in {index.root}. It needs a row for each: {index.name(0)}, then its "
            "class. To use another file, set dataset.train_labels or dataset.val_labels."
        )
    log.info("%s of the images in %s are listed in %s", f"{sum(label >= 0 for label in labels):,}", index.root, source)
    return Listed(np.array(labels, np.int64), classes, tuple(f"{stray[:80]!r} in {source}" for stray in strays))


def by_file_name(index: ImageIndex) -> Listed:
    """As in great_pyrenees_12.jpg or cat.0.jpg."""
    found = [re.fullmatch(r"(.*[^\W\d_])[\W_]*\d+\)?\.\w+", index.name(row)) for row in range(len(index))]
    if None in found:
        raise UserError(
            f"dataset.labels_from=file_names needs names such as cat_12.jpg, unlike {index.path(found.index(None))}. "
            "Rename it, or set dataset.train_labels=FILE."
        )
    classes, labels = np.unique([match[1] for match in found if match], return_inverse=True)
    return Listed(labels, tuple(classes.tolist()))


def refuse_parts_as_classes(index: ImageIndex) -> None:
    """Pictures beside their masks would train to 100%, at telling the two apart."""
    names = [name.casefold() for name in index.tops]
    pictures = [name for name in names if re.search("image|img", name)]
    masks = [name for name in names if re.search("mask|annot|segm|label|trimap", name) and name not in pictures]
    is_pair = len(names) == 2 and {*names} & {"images", "imgs", "jpegimages", "annotations"}
    if is_pair or (pictures and masks and len(names) <= 4):
        raise UserError(
            f"The folders in {index.root} ({', '.join(index.tops[:6])}) look like parts of a dataset, not classes. "
            "Set dataset.labels_from=file_names if each image's name starts with its class, dataset.train_labels=FILE "
            "for a table of images and classes, or dataset.labels_from=folders if these folders are the classes."
        )
