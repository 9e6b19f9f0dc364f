"""Where the splits are under `dataset.root`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runner.data.archives import TAR_SUFFIXES
from runner.data.decoding import unread_formats
from runner.data.folders.listing import FolderListing, Listing, has_images, list_folder
from runner.data.images import DataRequest
from runner.errors import UserError

_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "eval"},
    "test": {"test", "testing"},
}
# A split's name may carry these, as in ILSVRC2012_img_val or train_set. Any other word may belong to a class, such as
# test_tube, so such a folder counts as a split only if it has folders inside.
_FILLERS = {"ilsvrc", "imagenet", "img", "imgs", "image", "images", "set", "data", "split"}
_KAGGLE = ("ILSVRC", "Data", "CLS-LOC")


@dataclass(frozen=True)
class Location:
    """Where a split's images are. Listing them may take minutes, so it waits until they are needed."""

    name: str
    places: list[Path]  # where label files may lie, nearest first
    listing: Callable[[], Listing]
    has_classes: Callable[[], bool] = lambda: True


@dataclass(frozen=True)
class Layout:
    base: Path  # holds the splits, or the class folders when there are none
    train: Path | None = None
    held_out: Path | None = None

    @property
    def has_splits(self) -> bool:
        return self.train is not None or self.held_out is not None

    def refuse_class_as_split(self) -> None:
        """A lone `train` among several folders like it may be the vehicle, and `training_shoes` needs only one."""
        split, *more = filter(None, (self.train, self.held_out))
        folders = [self.base / name for name in list_folder(self.base).folders]
        alike = [it.name for it in folders if not more and not roles_in(it) and _has_folders(it) and has_images(it)]
        if len(alike) > bool(role_of(split)):
            raise UserError(
                f"{split} could be a split, or a class beside {', '.join(alike[:3])}. If it is a split, set "
                f"dataset.root={split}. If it is a class, move the class folders into a new folder named train."
            )

    def locations(self, root: Path, request: DataRequest) -> tuple[Location | None, Location | None]:
        """Of the training and the held-out folder."""

        def location(name: str, folder: Path, inner: Path, top: Path) -> Location:
            places = [inner, *(it for it in inner.parents if it.is_relative_to(top) or it == self.base)]
            listing = partial(FolderListing, folder, unread_formats(request.options))
            return Location(name, places, listing, lambda: len(list_folder(folder).folders) > 1)

        train = held_out = None
        classes = request.classes or ()
        if self.train is not None:
            folder = _unwrapped(self.train)
            train, classes = location("train", folder, folder, self.base), (*classes, *list_folder(folder).folders)
        if self.held_out is not None:
            # Its one folder may be a class that happens to be called `image`.
            folder = self.held_out if (inner := _unwrapped(self.held_out)).name in classes else inner
            top = self.base.parents[2] if self.base.parts[-3:] == _KAGGLE else root
            held_out = location(self.held_out.name, folder, self.held_out, top)
        return train, held_out


def role_of(folder: Path) -> str | None:
    """`train`, `val` or `test` if the name plainly says so."""
    words = _words(folder) - _FILLERS
    return next((role for role, names in _WORDS.items() if len(words) == 1 and words <= names), None)


def roles_in(path: Path) -> list[str]:
    """Those that any word of the name stands for."""
    return [role for role, names in _WORDS.items() if _words(path) & names]


def is_filler(folder: Path) -> bool:
    """Whether the name, such as `images`, says nothing of a class or a split."""
    return bool(_words(folder)) and _words(folder) <= _FILLERS


def find_layout(root: Path) -> Layout:
    base = root
    if list_folder(root, TAR_SUFFIXES).files and not has_images(root):  # a val folder then holds no images
        return Layout(base)
    for _ in range(8):
        kaggle = [base.joinpath(*_KAGGLE[skipped:]) for skipped in range(3)]
        base = next((folder for folder in kaggle if folder.is_dir()), base)
        folders = [base / name for name in list_folder(base).folders]
        train, val, test = (_split_folder(folders, role) for role in _WORDS)
        held_out = val or test
        # Among other class folders, a lone `train` or `test` without folders inside is a class.
        lone = None if train and held_out else train or held_out
        others = (folder for folder in folders if folder != lone and not role_of(folder))
        if lone and not _has_folders(lone) and any(list_folder(folder).files for folder in others):
            return Layout(base)
        if train or held_out:
            return Layout(base, train, held_out)
        # An archive unpacked into a folder of its own.
        if len(folders) != 1 or not _has_folders(folders[0]):
            break
        base = folders[0]
    return Layout(base)


def _unwrapped(split: Path) -> Path:
    """Past a doubled folder, as in train/train/CLASS, or the `images` of val/images/FILE."""
    folders, images, _ = list_folder(split)
    if len(folders) == 1 and not images:
        inner = split / folders[0]
        if inner.name.casefold() == split.name.casefold() or is_filler(inner):
            return inner
    return split


def _words(folder: Path) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", folder.name.casefold()))


def _has_folders(folder: Path) -> bool:
    return bool(list_folder(folder).folders)


def _split_folder(folders: list[Path], role: str) -> Path | None:
    exact = [folder for folder in folders if folder.name.casefold() in _WORDS[role]]
    plain = [folder for folder in folders if role_of(folder) == role]
    loose = [folder for folder in folders if _words(folder) & _WORDS[role] and len(folders) <= 4]
    for named in (exact, plain, [folder for folder in loose if _has_folders(folder)]):
        found = {folder.resolve(): folder for folder in named if has_images(folder)}
        if len(found) > 1:
            raise UserError(
                f"{named[0].parent} has more than one {role} folder: "
                f"{', '.join(folder.name for folder in found.values())}. Rename all but the one to use."
            )
        if found:
            return next(iter(found.values()))
    if exact and role == "val" and not list_folder(exact[0], TAR_SUFFIXES).files:
        raise UserError(f"{exact[0]} holds no images. Fill it, or remove it to validate on other images.")
    return None
