"""From a root folder, or any listings, to labelled splits."""

import logging
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from runner.data.archives import ARCHIVE_SUFFIXES, unpacked
from runner.data.folders import imagenet, lists
from runner.data.folders.files import FileImages, measure_levels, prepare
from runner.data.folders.layout import Layout, Location, find_layout, role_of, roles_in
from runner.data.folders.listing import FolderListing, Listing, has_images, list_folder, warn_of_broken_links
from runner.data.folders.lists import Labelled
from runner.data.folders.shards import find_tars
from runner.data.folders.tars import needs_unpacking
from runner.data.images import Corpus, DataRequest
from runner.errors import UserError, suggest

log = logging.getLogger(__name__)

Splits = tuple[Labelled | None, Labelled | None]  # the training and the held-out images


def read_folders(root: Path, request: DataRequest) -> Corpus:
    root = root.absolute()
    if root.is_dir():
        return _read_root(root, request)
    if not root.exists():
        hint = suggest(root.name, list_folder(root.parent).folders) if root.parent.is_dir() else ""
        raise UserError(f"dataset.root: the folder {root} does not exist. {hint}".rstrip())
    if not root.name.lower().endswith(ARCHIVE_SUFFIXES) or root.suffix.lower() == ".zst":
        raise UserError(f"dataset.root is the file {root}. Name a folder, or a .zip, .tar or .tar.gz archive.")
    if root.suffix.lower() == ".tar" and (request.options.reader_version == 1 or not needs_unpacking(root)):
        return _read_root(root, request)
    corpus = _read_root(folder := unpacked(root), request)
    for images in filter(None, (corpus.train, corpus.held_out)):  # named by the archive, which outlasts the cache
        images.name = lambda at, name=images.name: name(at).replace(str(folder), str(root), 1)  # type: ignore
    return corpus


def _read_root(root: Path, request: DataRequest) -> Corpus:
    layout = Layout(root.parent) if root.is_file() else find_layout(root)
    train, held_out = find_tars(root, layout, request)
    splits: Splits | None = None
    if layout.has_splits:
        warn_of_broken_links(layout.base, list_folder(layout.base).broken_links)
        if request.is_new and request.options.labels_from == "auto" and not (train or held_out):
            layout.refuse_class_as_split()
    elif not (train or held_out or (splits := lists.from_lists(root, request))):
        if (zips := list_folder(root, (".zip",)).files) and not has_images(root):
            raise UserError(f"{root} holds no images. Unpack the archives in it, or set dataset.root={root / zips[0]}")
        is_scored = not request.need_train and role_of(root) in ("val", "test")
        layout = Layout(root.parent, held_out=layout.base) if is_scored else Layout(layout.base, train=layout.base)
    if splits is None:
        in_folders = layout.locations(root, request)
        train, held_out = train or in_folders[0], held_out or in_folders[1]
        if train is None and request.need_train:
            raise UserError(f"{layout.base} has no images to train on: no train folder, and no tar named for training.")
        splits = label_splits(train, held_out, request)
    used = [part.listing.root for part in splits if part and isinstance(part.listing, FolderListing)]
    _announce_others(root, used, None if request.need_train else layout.train)
    return corpus_of(splits, request)


def label_splits(train: Location | None, held_out: Location | None, request: DataRequest) -> Splits:
    """The training images are listed only if they are needed, or the held-out ones cannot be labelled without them."""
    options, classes = request.options, request.classes
    scored = held_out.listing().check() if held_out else None
    table = _training_table(train, request) if train else None
    # Only the training images say what a number stands for, unless it is one of ImageNet's.
    is_numbered = scored and scored.numbers and not scored.listed and classes != imagenet.imagenet_ids()
    training = validation = None
    if train and (request.need_train or classes is None or table or is_numbered):
        training = _label_training(train, table, request)
        classes = training.classes
    if held_out and scored:
        # For weights without class names, an empty folder still stands for an output.
        own = scored.listed or scored.classes
        classes = classes or tuple(sorted([*own, *scored.empty_folders]) if own and scored.empty_folders else own)
        scored.name_numbers(classes, training.listing if training else None)
        tabled = (table, training.listing) if table and training else None
        validation = _label_held_out(held_out, scored, classes, request, train is not None, tabled)
        validation = validation and validation._replace(is_test=roles_in(Path(held_out.name)) == ["test"])
    elif options.val_labels is not None:
        raise UserError("dataset.val_labels is set, but the data has no val folder or tar for it to label.")
    if train and not training and not validation:
        training = _label_training(train, table, request)
    uses_column = table or not training or training.listing.has_labels or (scored and not scored.classes)
    if options.label_column is not None and not (uses_column or options.val_labels):
        log.warning("dataset.label_column has no effect, since no table labels these images. Set dataset.train_labels.")
    return training, validation


def corpus_of(splits: Splits, request: DataRequest) -> Corpus:
    options, (train, held_out) = request.options, splits
    classes = next(part.classes for part in (held_out, train) if part)
    parts = {"train": train if request.need_train or not held_out else None, "val": held_out}
    files = {name: FileImages(*part[:2], name, options) for name, part in parts.items() if part}
    if request.imagenet_head is not None:
        classes, outputs = imagenet.as_outputs(classes, request.imagenet_head, bool(train and held_out))
        for images in files.values():
            images.relabel(np.array(outputs))
    levels = measure_levels(list(files.values()), request) if options.pixels == "seen" else None
    ready = {name: prepare(images, levels, request) for name, images in files.items()}
    return Corpus(classes, ready.get("train"), ready.get("val"), levels or {}, bool(held_out and held_out.is_test))


def _training_table(train: Location, request: DataRequest) -> Path | None:
    options = request.options
    if options.train_labels is not None:
        return Path(options.train_labels).expanduser()
    if options.labels_from != "auto" or not (table := lists.find_text(train.places, lists.TRAIN_LISTS + lists.TABLES)):
        return None
    if not train.has_classes():
        return table
    if request.need_train:
        log.info("%s is not used, since the images have classes already. To use it, set dataset.train_labels.", table)
    return None


def _label_training(train: Location, table: Path | None, request: DataRequest) -> Labelled:
    listing, known, options = train.listing().check(), request.classes, request.options
    if table or options.labels_from == "file_names":
        return lists.by_table(listing, table, None, options)[0]
    if len(listing.classes) < (1 if known else 2):
        found = f"only the class {listing.classes[0]}" if listing.classes else "no labelled images"
        others = ", or else set dataset.train_labels=FILE (a table of classes) or dataset.labels_from=file_names"
        raise UserError(
            f"{listing.root} has {found}, and training needs two or more classes. "
            f"{listing.cure}{others * bool(train.places)}."
        )
    if options.labels_from == "auto" and request.is_new and not listing.has_labels:
        _refuse_parts_as_classes(listing)
    if listing.empty_folders:
        log.warning("Folders in %s without images are not classes: %s", listing.root, ", ".join(listing.empty_folders))
    if not known and (absent := sorted(set(listing.listed).difference(listing.classes))):
        log.warning("%d listed class(es), such as %s, have no images in %s.", len(absent), absent[0], listing.root)
    listing.name_numbers(classes := known or lists.own_classes(listing, request))
    return _announced(lists.by_folder(listing, classes))


def _label_held_out(
    where: Location,
    listing: Listing,
    classes: tuple[str, ...],
    request: DataRequest,
    has_training: bool,
    tabled: tuple[Path, Listing] | None,
) -> Labelled | None:
    """`tabled` is the training images' table, with them. None for a competition's test images, which have no labels."""
    options = request.options
    may_lack = has_training and role_of(Path(where.name)) == "test" and options.kind != "imagenet"
    unlabelled = f"The {len(listing):,} images in {listing.root} have no labels and are not used."
    if options.labels_from == "file_names":
        if classes and may_lack and listing.name(0).partition(".")[0].isdigit():
            log.info("%s", unlabelled)
            return None
        labels, own, *_ = lists.by_file_name(listing)
        numbers = np.array(lists.class_numbers(own, classes or own, listing.root))
        return Labelled(listing, numbers[labels], tuple(classes or own))
    if options.val_labels is not None:
        source = Path(options.val_labels).expanduser()
        return Labelled(listing, *imagenet.read_labels(source, list(listing.paths), classes, options))
    found = lists.by_folder(listing, classes)
    if not (loose := np.flatnonzero(found.labels < 0).tolist()):
        return found
    names = list(map(listing.name, loose))
    table = imagenet.find_labels(where.places, where.name, options.labels_from == "auto")
    if table is None and tabled and not may_lack:
        table = lists.find_text(where.places, lists.VAL_LISTS)
    # A row for train/1.jpg says nothing of test/1.jpg.
    if table and not (tabled and table.samefile(tabled[0]) and {*names} & {*tabled[1].paths}):
        try:
            found.labels[loose], classes = imagenet.read_labels(table, names, classes, options)
        except UserError as error:
            if not (may_lack and (tabled or table.name.lower() in imagenet.GENERAL_TABLES)):
                raise
            log.warning("%s %s", unlabelled, error)
            return None
        log.info("The labels of the images in %s come from %s", listing.root, table)
        return found._replace(classes=classes)
    if listing.classes and options.kind != "imagenet":
        return _announced(found)
    if may_lack:
        log.info("%s", unlabelled)
        return None
    needed = "LOC_val_solution.csv or ILSVRC2012_devkit_t12.tar.gz"
    if options.kind != "imagenet":
        needed = f"{where.name}.csv (an image and its class on each row) or, for ImageNet, {needed}"
    raise UserError(
        f"{len(loose):,} images in {listing.root} are not in class folders, and nothing labels them. "
        f"Put {needed} in {where.places[-1]}, or set dataset.val_labels=FILE."
    )


def _announced(found: Labelled) -> Labelled:
    reason = "without a class" if found.listing.has_labels else "outside the class folders"
    lists.warn_of_unused(found.listing, found.labels, reason)
    return found


def _refuse_parts_as_classes(listing: Listing) -> None:
    """Pictures beside their masks would train to 100%, at telling the two apart."""
    names = [name.casefold() for name in listing.classes]
    firsts = np.searchsorted(listing.class_of, range(len(names)))
    # By its own name, or by a folder in it as in birds/images/CLASS.
    folders = [listing.paths[row].rpartition("/")[0].casefold() for row in firsts]
    pictures = [name for name, folder in zip(names, folders, strict=True) if re.search("image|img", folder)]
    masks = [name for name in names if re.search("mask|annot|segm|label|trimap", name)]
    is_pair = len(names) == 2 and {*names} & {"images", "imgs", "jpegimages"}
    is_named = {*names} & {"annotations", "segmentations", "trimaps"}
    if len(names) <= 4 and (is_pair or is_named or ({*pictures} - {*masks} and {*masks} - {*pictures})):
        raise UserError(
            f"The folders in {listing.root} ({', '.join(listing.classes)}) look like parts of a dataset, not classes. "
            "Set dataset.root to the part that has the classes, dataset.labels_from=file_names if each image's name "
            "starts with its class, dataset.train_labels=FILE for a table of images and classes, or "
            "dataset.labels_from=folders if these folders are the classes."
        )


def _announce_others(root: Path, used: list[Path], unneeded: Path | None) -> None:
    """Counts the images that lie beside the folders in use, such as a test folder beside val."""
    parents = {parent for folder in used for parent in folder.parents if parent.is_relative_to(root)}
    for parent in sorted(parents):
        found = list_folder(parent)
        counts = {str(parent): len(found.files)}
        for folder in {parent / name for name in found.folders}.difference(parents, used, [unneeded]):
            with suppress(OSError):
                counts[str(folder)] = len(FolderListing(folder, {}))
        if others := ", ".join(f"{count:,} in {name}" for name, count in sorted(counts.items()) if count):
            log.info("Images outside the training and validation folders are not used: %s.", others)
