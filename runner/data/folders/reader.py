"""From a root folder to labelled splits."""

import logging
from pathlib import Path

import numpy as np

from runner.data.decoding import EXTENSIONS
from runner.data.folders.image_files import FileImages, prepare
from runner.data.folders.index import FileIndex, has_images, listing
from runner.data.folders.labels import find_source, read_labels
from runner.data.folders.layout import Layout, find_layout, role_of, unwrapped
from runner.data.folders.tables import Names, unknown_class
from runner.data.images import Corpus, Images
from runner.data.options import DatasetOptions
from runner.errors import UserError, suggest

log = logging.getLogger(__name__)


def read_folders(
    root: Path, options: DatasetOptions, need_train: bool, classes: tuple[str, ...] | None, workers: int
) -> Corpus:
    """`classes`, if given, takes the place of the training folders' names."""
    root = _existing(root.absolute())
    layout = find_layout(root)
    if not layout.has_splits:
        scored_whole = not need_train and role_of(root) in ("val", "test")
        layout = Layout(root.parent, held_out=layout.base) if scored_whole else Layout(layout.base, train=layout.base)
    if layout.train is None and need_train:
        raise UserError(f"{layout.base} has no train folder with images. Training needs train/CLASS/IMAGE.")
    channels = options.channels or 3

    train = None
    if layout.train is not None and (need_train or classes is None):
        train, classes = _training_files(unwrapped(layout.train), classes, channels)
    held_out = None
    if layout.held_out is not None:
        classes = classes or _class_names(unwrapped(layout.held_out))
        held_out, classes = _held_out_files(layout, root, classes, options, channels)
    if held_out is None:
        if options.val_labels is not None:
            raise UserError(f"dataset.val_labels is set, but {layout.base} has no val folder for it to label.")
        if train is None:
            train, classes = _training_files(unwrapped(layout.train or layout.base), classes, channels)
    elif not need_train:
        train = None

    def ready(files: FileImages | None) -> Images | None:
        return None if files is None else prepare(files, options, workers)

    assert classes is not None
    return Corpus(classes, ready(train), ready(held_out))


def _existing(root: Path) -> Path:
    if root.is_file():
        raise UserError(f"dataset.root is the file {root}. Unpack it if it is an archive, and name the folder.")
    if not root.is_dir():
        hint = suggest(root.name, listing(root.parent)[0]) if root.parent.is_dir() else ""
        raise UserError(f"dataset.root: the folder {root} does not exist. {hint}".rstrip())
    return root


def _indexed(folder: Path) -> FileIndex:
    index = FileIndex(folder)
    if index.unsupported:
        log.warning(
            "Ignoring %d image(s) in a format that is not read, such as %s. Convert them to JPEG or PNG to use them.",
            len(index.unsupported),
            folder / index.unsupported[0],
        )
    return index


def _training_files(folder: Path, known: tuple[str, ...] | None, channels: int) -> tuple[FileImages, tuple[str, ...]]:
    index = _indexed(folder)
    if len(index) == 0:
        archives = (
            " Unpack the archives in it first." if any(folder.glob("*.tar*")) or any(folder.glob("*.zip")) else ""
        )
        raise UserError(f"{folder} holds no images ({', '.join(EXTENSIONS)}).{archives}")
    if len(index.tops) < 2 and not (known and index.tops):
        found = f"only the class folder {index.tops[0]}" if index.tops else "images but no class folders"
        raise UserError(f"{folder} has {found}. It needs a folder of images for each of two or more classes.")
    if index.empty_tops:
        log.warning("Folders in %s without images are not classes: %s", folder, ", ".join(index.empty_tops))
    classes = known or tuple(index.tops)
    return _files(index, _folder_labels(index, classes), channels), classes


def _class_names(folder: Path) -> tuple[str, ...]:
    """For weights that carry no class map, and no training images beside them."""
    names = listing(folder)[0]
    if not any(has_images(folder / name) for name in names):
        return ()
    log.info("With no training folder, the %d folders in %s, sorted, are the classes.", len(names), folder)
    return tuple(names)


def _held_out_files(
    layout: Layout, root: Path, classes: tuple[str, ...], options: DatasetOptions, channels: int
) -> tuple[FileImages | None, tuple[str, ...]]:
    assert layout.held_out is not None
    folder = layout.held_out
    if not any(name in classes for name in listing(folder)[0]):
        folder = unwrapped(folder)
    index = _indexed(folder)
    if len(index) == 0:
        raise UserError(f"{folder} holds no images ({', '.join(EXTENSIONS)}).")
    labels = _folder_labels(index, classes)
    loose = np.flatnonzero(labels < 0)
    source = None if options.val_labels is None else Path(options.val_labels).expanduser()
    if source is not None and len(loose) == 0:
        raise UserError(f"dataset.val_labels is set, but the images in {folder} are labelled by their folders.")
    if len(loose):
        source = source or find_source(layout.surroundings(root), layout.held_out.name)
    if source is not None:
        labels[loose], classes = read_labels(source, [index.name(row) for row in loose.tolist()], classes)
        log.info("The labels of the images in %s come from %s", folder, source)
    elif len(loose) and (options.kind == "imagenet" or not index.tops):
        if options.kind == "folder" and layout.train is not None and role_of(layout.held_out) == "test":
            log.info("The images in %s have no labels and are not used.", folder)
            return None, classes
        needed = "LOC_val_solution.csv or ILSVRC2012_devkit_t12.tar.gz"
        if options.kind != "imagenet":
            needed = f"{layout.held_out.name}.csv (an image and its class on each row) or, for ImageNet, {needed}"
        raise UserError(
            f"{len(loose):,} images in {folder} are not in class folders, and nothing labels them. "
            f"Put {needed} in {layout.base}, or set dataset.val_labels=FILE."
        )
    return _files(index, labels, channels), classes


def _folder_labels(index: FileIndex, classes: tuple[str, ...]) -> np.ndarray:
    """-1 for images outside the class folders."""
    names = Names.of(classes)
    labels = [names.find(top) for top in index.tops]
    if None in labels:
        raise unknown_class(index.tops[labels.index(None)], classes, index.root)
    return np.array([*labels, -1], np.int64)[index.top_of]


def _files(index: FileIndex, labels: np.ndarray, channels: int) -> FileImages:
    if len(loose := np.flatnonzero(labels < 0)):
        log.warning("Ignoring %d image(s) outside the class folders, such as %s", len(loose), index.path(loose[0]))
    rows = np.flatnonzero(labels >= 0)
    return FileImages(index, rows, labels[rows], channels)
