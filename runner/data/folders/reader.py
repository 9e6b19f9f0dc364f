"""From a root folder to labelled splits."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.data.folders import listed
from runner.data.folders.image_files import FileImages, prepare, white_level
from runner.data.folders.index import ImageIndex, has_images, listing
from runner.data.folders.labels import GENERAL_TABLES, find_source, read_labels
from runner.data.folders.layout import TAR_SUFFIXES, Layout, find_layout, role_of, unwrapped
from runner.data.folders.outputs import as_outputs, imagenet_ids
from runner.data.folders.selection import (
    Classes,
    Found,
    class_numbers,
    folder_labels,
    indexed,
    labelled_files,
    packed_training,
    require_images,
    warn_of_unused,
)
from runner.data.folders.tar_index import TarIndex
from runner.data.folders.tar_layout import TarLayout, Tars, find_tars
from runner.data.images import Corpus, Images
from runner.data.options import DatasetOptions
from runner.errors import UserError, suggest

log = logging.getLogger(__name__)

_Tabled = tuple[Path, FileImages]  # the table of the training images, with them


class _Side(NamedTuple):
    """Where the held-out images are."""

    name: str
    places: list[Path]  # where label files may lie, nearest first
    base: Path
    has_training: bool

    @property
    def is_spare(self) -> bool:
        """A competition's test images have no labels, and a part of the training images can take their place."""
        return self.has_training and role_of(Path(self.name)) == "test"


def read_folders(
    root: Path,
    options: DatasetOptions,
    need_train: bool,
    classes: Classes | None,
    workers: int,
    imagenet_head: bool | None = None,
) -> Corpus:
    """`classes`, if given, takes the place of the training folders' names. `imagenet_head` is as for `open_data`."""
    root = _existing(root.absolute())
    layout = Layout(root.parent) if root.is_file() else find_layout(root)
    if (tars := find_tars(root, layout, need_train)) is not None:
        found: Found | None = _from_tars(tars, layout, options, need_train, classes, workers)
    else:
        found = None if layout.has_splits else listed.from_lists(root, options)
    if not layout.has_splits:
        scored_whole = not need_train and role_of(root) in ("val", "test")
        layout = Layout(root.parent, held_out=layout.base) if scored_whole else Layout(layout.base, train=layout.base)
    found = found or _from_folders(root, layout, options, need_train, classes)
    return corpus_of(found, options, need_train, workers, imagenet_head)


def corpus_of(
    found: Found, options: DatasetOptions, need_train: bool, workers: int, imagenet_head: bool | None
) -> Corpus:
    names, train, held_out = found
    from_training = train is not None and held_out is not None
    if held_out is not None and not need_train:
        train = None
    splits = [files for files in (train, held_out) if files is not None]
    if imagenet_head is not None and (outputs := as_outputs(names, imagenet_head, from_training)):
        names = outputs[0]
        for files in splits:
            files.relabel(np.array(outputs[1]))
    white = white_level(splits, options) if options.pixels == "seen" else None

    def ready(files: FileImages | None) -> Images | None:
        return None if files is None else prepare(files, names, replace(options, white_level=white), workers)

    return Corpus(names, ready(train), ready(held_out), white)


def _from_folders(
    root: Path, layout: Layout, options: DatasetOptions, need_train: bool, classes: Classes | None
) -> Found:
    if layout.train is None and need_train:
        raise UserError(f"{layout.base} has no train folder with images. Training needs train/CLASS/IMAGE.")
    folder = layout.train and unwrapped(layout.train)
    table = folder and listed.training_table(folder, layout.base, options)
    train = held_out = None
    if table is None and layout.held_out is None:
        _warn_of_unused_column(options)
    if folder is not None and (need_train or classes is None or table):
        train, classes = _training_files(folder, table, classes, options)
    if layout.held_out is not None:
        held_out, classes = _held_out_files(layout, root, classes, options, (table, train) if table and train else None)
    if held_out is None:
        if options.val_labels is not None:
            raise UserError(f"dataset.val_labels is set, but {layout.base} has no val folder for it to label.")
        if train is None:
            train, classes = _training_files(folder or layout.base, table, classes, options)
    assert classes is not None
    return classes, train, held_out


def _from_tars(
    tars: TarLayout, layout: Layout, options: DatasetOptions, need_train: bool, classes: Classes | None, workers: int
) -> Found:
    """A split without tars is read from its folder in `layout`, if it has one."""
    has_training = tars.train is not None or layout.train is not None
    if need_train and not has_training:
        raise UserError(f"{tars.root} has no images to train on. Training needs tars with `train` in their names.")

    def index_of(split: Tars) -> TarIndex:
        require_images(index := TarIndex(split, options, workers))
        return index

    def read_training(classes: Classes | None) -> tuple[FileImages | None, Classes, Path | None]:
        if tars.train is None:
            assert layout.train is not None
            table = listed.training_table(unwrapped(layout.train), layout.base, options)
            return *_training_files(unwrapped(layout.train), table, classes, options), table
        index = index_of(tars.train)
        if (table := listed.table_for_tars(index, tars.train.places, options)) is None and not index.has_labels:
            _warn_of_unused_column(options)
        if table or options.labels_from == "file_names":
            classes, train, _ = listed.labelled_by(index, table, None, options)
            return train, classes, table
        return *packed_training(index, classes, options), None

    scored = index_of(tars.held_out) if tars.held_out else None
    # Only the training images say what a number stands for, unless it is one of ImageNet's.
    is_numbered = scored is not None and scored.numbers and not scored.listed and classes != imagenet_ids()
    lacks_names = scored is not None and (classes is None or (is_numbered and tars.train is not None))
    train = held_out = table = None
    if has_training and (need_train or lacks_names):
        train, classes, table = read_training(classes)
    tabled = (table, train) if table and train else None
    if tars.held_out is not None and scored is not None:
        classes = classes or tuple(scored.listed or scored.tops)
        scored.name_numbers(classes, train.index if train and isinstance(train.index, TarIndex) else None)
        side = _Side(tars.held_out.name, tars.held_out.places, tars.root, has_training)
        if options.labels_from == "file_names":
            held_out, classes = _named_files(scored, side, classes, options)
        else:
            held_out, classes = _labelled(scored, side, classes, options, tabled)
    elif layout.held_out is not None:
        held_out, classes = _held_out_files(replace(layout, train=tars.root), tars.root, classes, options, tabled)
    elif options.val_labels is not None:
        raise UserError(f"dataset.val_labels is set, but {tars.root} has no validation images for it to label.")
    if held_out is None and train is None:
        train, classes, _ = read_training(classes)
    assert classes is not None
    return classes, train, held_out


def _warn_of_unused_column(options: DatasetOptions) -> None:
    if options.label_column is not None:
        log.warning("dataset.label_column has no effect, since no table labels these images. Set dataset.train_labels.")


def _existing(root: Path) -> Path:
    if root.is_file() and root.name.lower().endswith(TAR_SUFFIXES):
        return root
    if root.is_file():
        raise UserError(f"dataset.root is the file {root}. Unpack it if it is an archive, and name the folder.")
    if not root.is_dir():
        hint = suggest(root.name, listing(root.parent)[0]) if root.parent.is_dir() else ""
        raise UserError(f"dataset.root: the folder {root} does not exist. {hint}".rstrip())
    return root


def _training_files(
    folder: Path, table: Path | None, known: Classes | None, options: DatasetOptions
) -> tuple[FileImages, Classes]:
    index = indexed(folder)
    if table or options.labels_from == "file_names":
        classes, train, _ = listed.labelled_by(index, table, None, options)
        assert train is not None
        return train, classes
    if len(index.tops) < 2 and not (known and index.tops):
        found = f"only the class folder {index.tops[0]}" if index.tops else "images but no class folders"
        raise UserError(
            f"{folder} has {found}. Set dataset.root to the folder that has a folder for each of two or more classes, "
            "or else set dataset.train_labels=FILE (a table of images and classes) or dataset.labels_from=file_names."
        )
    if options.labels_from == "auto" and not known:
        listed.refuse_parts_as_classes(index)
    if index.empty_tops:
        log.warning("Folders in %s without images are not classes: %s", folder, ", ".join(index.empty_tops))
    labels = folder_labels(index, classes := known or tuple(index.tops))
    warn_of_unused(index, labels, "outside the class folders")
    return labelled_files(index, labels, options), classes


def _class_names(folder: Path) -> Classes:
    """For weights that carry no class map, and no training images beside them."""
    names = listing(folder)[0]
    if not any(has_images(folder / name) for name in names):
        return ()
    log.info("With no training folder, the %d folders in %s are the classes.", len(names), folder)
    return tuple(names)


def _named_files(
    index: ImageIndex, side: _Side, classes: Classes | None, options: DatasetOptions
) -> tuple[FileImages | None, Classes]:
    if classes and side.is_spare and index.name(0).partition(".")[0].isdigit():
        log.info("The images in %s have no labels and are not used.", index.root)
        return None, classes
    labels, own, _ = listed.by_file_name(index)
    numbers = np.array(class_numbers(own, classes or own, index.root))
    return labelled_files(index, numbers[labels], options), classes or own


def _held_out_files(
    layout: Layout, root: Path, classes: Classes | None, options: DatasetOptions, tabled: _Tabled | None
) -> tuple[FileImages | None, Classes]:
    assert layout.held_out is not None
    folder = layout.held_out
    side = _Side(folder.name, layout.surroundings(root), layout.base, layout.train is not None)
    if options.labels_from == "file_names":
        return _named_files(indexed(unwrapped(folder)), side, classes, options)
    classes = classes or _class_names(unwrapped(folder))
    if not any(name in classes for name in listing(folder)[0]):
        folder = unwrapped(folder)
    return _labelled(indexed(folder), side, classes, options, tabled)


def _labelled(
    index: ImageIndex, side: _Side, classes: Classes, options: DatasetOptions, tabled: _Tabled | None
) -> tuple[FileImages | None, Classes]:
    folder, labels = index.root, folder_labels(index, classes)
    loose = np.flatnonzero(labels < 0)
    names = [index.name(row) for row in loose.tolist()]
    source = None if options.val_labels is None else Path(options.val_labels).expanduser()
    if source is not None and len(loose) == 0:
        raise UserError(f"dataset.val_labels is set, but the images in {folder} are labelled by their folders.")
    may_lack = options.kind == "folder" and side.is_spare
    if len(loose) and source is None:
        source = find_source(side.places, side.name, options.labels_from == "auto")
        if source is None and tabled and not may_lack:
            source = listed.find_text(side.places, listed.VAL_LISTS)
        # A row for train/1.jpg says nothing of test/1.jpg.
        if source and tabled and source.samefile(tabled[0]) and {*names} & {*tabled[1].index.relative_paths()}:
            source = None
    if source is None and not tabled and not isinstance(index, TarIndex):
        _warn_of_unused_column(options)
    if source is not None:
        try:
            labels[loose], classes = read_labels(source, names, classes, options.label_column)
        except UserError as error:
            if options.val_labels or not (may_lack and (tabled or source.name.lower() in GENERAL_TABLES)):
                raise
            log.warning("The images in %s are not used. %s", folder, error)
            return None, classes
        log.info("The labels of the images in %s come from %s", folder, source)
    elif len(loose) and (options.kind == "imagenet" or not index.tops):
        if may_lack:
            log.info("The images in %s have no labels and are not used.", folder)
            return None, classes
        needed = "LOC_val_solution.csv or ILSVRC2012_devkit_t12.tar.gz"
        if options.kind != "imagenet":
            needed = f"{side.name}.csv (an image and its class on each row) or, for ImageNet, {needed}"
        raise UserError(
            f"{len(loose):,} images in {folder} are not in class folders, and nothing labels them. "
            f"Put {needed} in {side.base}, or set dataset.val_labels=FILE."
        )
    warn_of_unused(index, labels, "outside the class folders")
    return labelled_files(index, labels, options), classes
