"""Labelling a listing: by its folders, by its files' names, or by tables and lists beside it."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.data.decoding import unread_formats
from runner.data.folders.columns import TEST, TRAIN, VAL, TableLabels, read_table
from runner.data.folders.imagenet import imagenet_ids
from runner.data.folders.listing import FolderListing, Listing, list_folder
from runner.data.folders.tables import Names, read_lines, sort_classes, unknown_class
from runner.data.images import DataRequest
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_LIST_FOLDERS = ("meta", "annotations", "splits", "lists", "labels")
# In order of preference: a file's name without its extension, in letters alone.
TRAIN_LISTS = ("train", "training", "trainval", "trainlist", "trainimages", "trainlabels")
VAL_LISTS = ("val", "valid", "validation", "vallist", "vallabels", "validlabels")
_TEST_LISTS = ("test", "testlist", "testimages", "testlabels")
TABLES = ("classes", "labels", "metadata", "annotations")


class Labelled(NamedTuple):
    listing: Listing
    labels: np.ndarray  # for each of its images; -1 for one that is not in this split
    classes: tuple[str, ...]
    is_test: bool = False


def by_folder(listing: Listing, classes: Sequence[str]) -> Labelled:
    numbers = class_numbers(listing.classes, classes, listing.root)
    return Labelled(listing, np.array([*numbers, -1], np.int64)[listing.class_of], tuple(classes))


def class_numbers(found: Sequence[str], classes: Sequence[str], where: Path) -> list[int]:
    positions = map(str, range(len(classes))) if classes == imagenet_ids() else ()  # ImageNet-V2's folders
    numbers = list(map(Names([*enumerate(classes), *enumerate(positions)]).find, found))
    if None in numbers:
        raise unknown_class(found[numbers.index(None)], classes, where)
    return [number for number in numbers if number is not None]


def own_classes(listing: Listing, request: DataRequest) -> tuple[str, ...]:
    """Weights without class names are taken to follow torchvision, which sorts numbers as text."""
    names = listing.listed or listing.classes
    as_text = request.imagenet_head is not None or request.options.reader_version == 1
    return tuple(names) if listing.has_labels or as_text else sort_classes(names)


def by_file_name(listing: Listing) -> TableLabels:
    """As in great_pyrenees_12.jpg or cat.0.jpg."""
    found = [re.fullmatch(r"(.*[^\W\d_])[\W_]*\d+\)?\.\w+", listing.name(row)) for row in range(len(listing))]
    if None in found:
        raise UserError(
            f"dataset.labels_from=file_names needs names such as cat_12.jpg, unlike {listing.path(found.index(None))}. "
            "Rename it, or set dataset.train_labels=FILE."
        )
    classes, labels = np.unique([match[1] for match in found if match], return_inverse=True)
    return TableLabels(labels, classes.tolist())


def by_table(
    listing: Listing, table: Path | None, val_list: Path | None, options: DatasetOptions, may_split: bool = False
) -> tuple[Labelled, Labelled | None]:
    """Without `table`, the files' names give their classes. With `may_split`, a column of it may hold some out."""
    labels, classes, strays, sides = _read_list(listing, table, (), options) if table else by_file_name(listing)
    if len(classes) < 2:
        raise UserError(f"{table or listing.root} has only the class {classes[0]}. Training needs two or more.")
    if len(rare := np.flatnonzero(np.bincount(labels[labels >= 0]) == 1)):
        log.warning("%d class(es) have a single image, such as %r. Check their spelling.", len(rare), classes[rare[0]])
    others = np.full(len(listing), -1)
    if val_list is not None:
        try:
            others, _, more, _ = _read_list(listing, val_list, classes, options)
            strays = [*strays, *more]
        except UserError as error:
            # A competition's test.csv has no classes.
            if options.val_labels or listing.classes or not val_list.name.casefold().startswith("test"):
                raise
            log.warning("The test images are not used. %s", error)
    if len(both := np.flatnonzero((labels >= 0) & (others >= 0))):
        raise UserError(
            f"{len(both):,} image(s), such as {listing.path(both[0])}, are in both {table} and {val_list}. "
            "Remove them from one, or choose the lists with dataset.train_labels and dataset.val_labels."
        )
    lists = " or ".join(source.name for source in (table, val_list) if source)
    warn_of_unused(listing, np.maximum(labels, others), f"without a class in {lists}", strays)
    is_test = _is_test_list(val_list, options)
    if may_split and sides is not None:
        scored, is_test = VAL if VAL in sides else TEST, VAL not in sides
        unused = f" Its {(sides == TEST).sum():,} test images are not used." * (scored == VAL and TEST in sides)
        log.info("The split comes from a column of %s.%s", table, unused)
        labels, others = np.where(sides == TRAIN, labels, -1), np.where(sides == scored, labels, -1)
    held_out = Labelled(listing, others, tuple(classes), is_test) if others.max() >= 0 else None
    return Labelled(listing, labels, tuple(classes)), held_out


def from_lists(root: Path, request: DataRequest) -> tuple[Labelled, Labelled | None] | None:
    """One folder of images, which files beside it divide or label. None when there are no such files."""
    images, options = _image_folder(root), request.options
    if options.train_labels is None and (images is None or options.labels_from == "folders"):
        return None
    listing = FolderListing(images or root, unread_formats(options))
    if options.labels_from == "file_names":
        return by_table(listing.check(), None, None, options)
    places = [images.parent] if images else []
    places += [place / it for place in places for it in list_folder(place).folders if it.casefold() in _LIST_FOLDERS]
    table, val_list = find_text(places, TRAIN_LISTS), find_text(places, VAL_LISTS + _TEST_LISTS)
    if options.train_labels is not None:
        table = Path(options.train_labels).expanduser()
        val_list = val_list if val_list and val_list.resolve() != table.resolve() else None
    if options.val_labels is not None:
        val_list = Path(options.val_labels).expanduser()
    if table is None and len(listing.classes) < 2:
        table = find_text([listing.root, listing.root.parent], TABLES)
    if table is not None:
        return by_table(listing.check(), table, val_list, options, may_split=val_list is None)
    if len(listing.classes) < 2:
        return None
    _, labels, classes, _ = by_folder(listing, own_classes(listing, request))
    if val_list is not None:
        held = _read_list(listing.check(), val_list, classes, options)
    elif (trains := _numbered_split(listing)) is not None:
        held = TableLabels(np.where(trains, -1, labels), classes)
        listing.check()
    else:
        return None
    warn_of_unused(listing, np.maximum(labels, held.labels), "outside the class folders", held.strays)
    if (labels := np.where(held.labels < 0, labels, -1)).max() < 0:
        raise UserError(f"{val_list} lists every image, which leaves none to train on. Set dataset.train_labels=FILE.")
    is_test = val_list is None or _is_test_list(val_list, options)
    return Labelled(listing, labels, classes), Labelled(listing, held.labels, classes, is_test)


def _is_test_list(path: Path | None, options: DatasetOptions) -> bool:
    return path is not None and options.val_labels is None and path.name.casefold().startswith("test")


def find_text(places: Sequence[Path], names: tuple[str, ...]) -> Path | None:
    files = [place / name for place in places for name in list_folder(place, (".csv", ".tsv", ".txt")).files]
    for name in names:
        for file in files:
            # Roboflow's _classes.csv is a table, where classes.txt or labels.txt lists only the names.
            if re.sub(r"[\W_]", "", file.stem.casefold()) == name and not (name in TABLES and file.suffix == ".txt"):
                return file
    return None


def warn_of_unused(listing: Listing, labels: np.ndarray, reason: str, strays: Sequence[str] = ()) -> None:
    """A row without an image and an image without a row, both at once, are what a misspelt name leaves."""
    unused = np.flatnonzero(labels < 0)
    if strays and len(unused):
        raise UserError(
            f"{len(strays):,} row(s) name no image in {listing.root}, such as {strays[0]}, and "
            f"{listing.path(unused[0])} has no row. Correct or remove those rows."
        )
    if strays:
        log.warning("Ignoring %d row(s) that name no image in %s, such as %s", len(strays), listing.root, strays[0])
    if len(unused):
        log.warning("Ignoring %d image(s) %s, such as %s", len(unused), reason, listing.path(unused[0]))


def _image_folder(root: Path) -> Path | None:
    """`images`, in the root or in the one folder that wraps everything."""
    folders = list_folder(root).folders
    places = [root, root / folders[0]] if len(folders) == 1 else [root]
    found = (place / name for place in places for name in list_folder(place).folders)
    return next((folder for folder in found if folder.name.casefold() in _IMAGE_FOLDERS), None)


def _numbered_split(listing: Listing) -> np.ndarray | None:
    """CUB-200's form: images.txt numbers the files, and a flag for each number marks it for training (1) or not (0)."""
    sources = [listing.root.with_name(name) for name in ("images.txt", "train_test_split.txt")]
    if not all(source.is_file() for source in sources):
        return None
    paths, flags = (
        dict(row for line in read_lines(source) if len(row := line.strip().split(None, 1)) == 2) for source in sources
    )
    listed = Names((int(flags[number]), path) for number, path in paths.items() if flags.get(number) in ("0", "1"))
    sides = list(map(listed.find, listing.paths))
    if None in sides:
        raise UserError(
            f"{sources[0]} and {sources[1].name} give no side, 1 or 0, for {listing.paths[sides.index(None)]}. "
            "List the image in both, or remove it."
        )
    if len(set(sides)) < 2:
        raise UserError(f"{sources[1]} puts every image on one side. Mark training images 1 and the others 0.")
    log.info("The split comes from %s", sources[1])
    return np.array(sides, bool)


def _read_list(listing: Listing, source: Path, classes: Sequence[str], options: DatasetOptions) -> TableLabels:
    if not source.is_file():
        raise UserError(f"The label file {source} does not exist. Check dataset.train_labels and dataset.val_labels.")
    lines = read_lines(source, reader_version=options.reader_version)
    found = read_table(lines, list(listing.paths), tuple(classes), source, options.label_column, is_list=True)
    if found is None:
        raise UserError(
            f"{source} labels none of the images in {listing.root}. It needs a row for each: {listing.name(0)}, then "
            "its class. To use another file, set dataset.train_labels or dataset.val_labels."
        )
    log.info("%s of the images in %s are listed in %s", f"{(found.labels >= 0).sum():,}", listing.root, source)
    return found._replace(strays=[f"{stray[:80]!r} in {source}" for stray in found.strays])
