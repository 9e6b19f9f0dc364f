"""Which tar files under `dataset.root` hold which split."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from runner.data.folders.index import has_images, listing
from runner.data.folders.layout import TAR_SUFFIXES, Layout, role_of, roles_in
from runner.data.folders.tables import read_bytes
from runner.errors import UserError

log = logging.getLogger(__name__)

_WITHOUT_IMAGES = re.compile("devkit|bbox|annotation", re.IGNORECASE)  # downloaded along with ImageNet
_SHARD_NUMBER = re.compile(r"(\d+)(?:-of-(\d+))?$")
_DEEPEST = 3


@dataclass(frozen=True)
class Tars:
    """One split."""

    name: str
    files: list[Path]
    places: list[Path]  # where label files may lie, nearest first

    @property
    def pattern(self) -> Path:
        """For messages."""
        first = self.files[0]
        shared = series_of(first) if series_of(first) == series_of(self.files[-1]) else ""
        return first if len(self.files) == 1 else first.with_name(f"{shared}*.tar")


@dataclass(frozen=True)
class TarLayout:
    root: Path  # a folder
    train: Tars | None
    held_out: Tars | None


def stem_of(name: str) -> str:
    return next((name[: -len(suffix)] for suffix in TAR_SUFFIXES if name.lower().endswith(suffix)), name)


def series_of(tar: Path) -> str:
    """What the names of a set of shards have in common."""
    return _SHARD_NUMBER.sub("", stem_of(tar.name))


def find_tars(root: Path, layout: Layout, need_train: bool) -> TarLayout | None:
    """None where there are none, or where the unpacked images in `layout` are enough."""
    if layout.has_splits:
        return _beside_folders(root, layout, need_train)
    if root.is_dir() and has_images(root):
        return None
    top = root.parent if root.is_file() else root
    files = [root] if root.is_file() else list(_tars_under(root, _DEEPEST))
    train, val, test, others = (_split(files, role, top) for role in ("train", "val", "test", None))
    if not need_train and not (train or val or test) and role_of(top) in ("val", "test"):
        val, others = others, None
    if train and others:
        log.warning("Ignoring %d tar file(s) named for no split, such as %s", len(others.files), others.files[0])
    return _checked(TarLayout(top, train or others, val or test)) if files else None


def _beside_folders(root: Path, layout: Layout, need_train: bool) -> TarLayout | None:
    # A test folder may have no labels, and a part of the training images is then scored.
    if layout.held_out and (layout.train or not (need_train or role_of(layout.held_out) == "test")):
        return None
    top = root if layout.base.is_relative_to(root) else layout.base
    files = list(_tars_under(layout.base, 0, (layout.train, layout.held_out)))
    if layout.held_out is not None:
        train = _split(files, "train", top)
        return _checked(TarLayout(top, train, None)) if train else None
    if val := _split([file for file in files if file.parent != layout.base], "val", top):
        return _checked(TarLayout(top, None, val))
    # Runs on such a root have always validated on a part of the training images, and must resume on the same part.
    if unused := [file for file in files if _role(file, top)[0] == "val"]:
        log.warning("%s is not read beside unpacked images. To validate on it, move it into a val folder.", unused[0])
    return None


def _tars_under(folder: Path, depth: int, unpacked: Collection[Path | None] = ()) -> Iterator[Path]:
    """Folders are searched to `depth`, and one further if they are named for a split."""
    folders, names = listing(folder, TAR_SUFFIXES)
    present = set(names)
    for name in names:
        is_compressed_copy = (plain := f"{stem_of(name)}.tar") != name and plain in present
        if not is_compressed_copy and not _WITHOUT_IMAGES.search(name):
            yield folder / name
    for inner in (folder / name for name in folders):
        if inner not in unpacked and (depth > 0 or (depth == 0 and role_of(inner))):
            yield from _tars_under(inner, depth - 1)


def _role(tar: Path, top: Path) -> tuple[str | None, Path]:
    """With what the split's other tars share: a folder, or the start of their names."""
    for folder in tar.relative_to(top).parents:
        if role := role_of(folder):
            return role, top / folder
    roles = roles_in(Path(stem_of(tar.name)))
    return (roles[0], tar.parent / series_of(tar)) if len(roles) == 1 else (None, tar.parent)


def _split(files: list[Path], role: str | None, top: Path) -> Tars | None:
    sets: dict[Path, list[Path]] = {}
    for file in files:
        own, shared = _role(file, top)
        if own == role:
            sets.setdefault(shared, []).append(file)
    # ILSVRC2012_img_train.tar goes before ILSVRC2012_img_train_t3.tar.
    chosen = [shared for shared in sets if role and role_of(shared)] or list(sets)
    if not chosen:
        return None
    if len(chosen) > 1:
        examples = ", ".join(str(sets[shared][0].relative_to(top)) for shared in chosen[:4])
        raise UserError(f"{top} has more than one set of {role or 'image'} tars: {examples}. Keep only the one to use.")
    files = sets[chosen[0]]
    places = [folder for folder in files[0].parents if folder.is_relative_to(top)]
    return Tars(chosen[0].name if chosen[0] in places else role or "", files, places)


def _checked(layout: TarLayout) -> TarLayout:
    """A download that stopped between two shards leaves no damaged file to tell of it."""
    for tars in filter(None, (layout.train, layout.held_out)):
        if missing := _missing_by_list(tars) or _missing_by_number(tars):
            log.warning(
                "%s: %s shard(s) are missing, such as %s. Only the %s that are there are read.",
                *(tars.pattern, f"{len(missing):,}", missing[0], f"{len(tars.files):,}"),
            )
    return layout


def _missing_by_list(tars: Tars) -> list[str]:
    """timm's _info.json lists the shards of each split."""
    if (source := next((path for place in tars.places if (path := place / "_info.json").is_file()), None)) is None:
        return []
    present = {file.name for file in tars.files}
    try:
        lists = [set(split["filenames"]) for split in json.loads(read_bytes(source))["splits"].values()]
        return sorted(name for names in lists if names & present for name in names - present)
    except (ValueError, LookupError, TypeError, AttributeError):
        log.warning("%s does not list the shards, so a missing one may go unnoticed.", source)
        return []


def _missing_by_number(tars: Tars) -> list[str]:
    series = series_of(tars.files[0])
    found = [match for file in tars.files if (match := _SHARD_NUMBER.search(stem_of(file.name)))]
    if len(found) < len(tars.files) or series == "n" or {series} != set(map(series_of, tars.files)):  # n: WordNet ids
        return []
    numbers = {int(match[1]) for match in found}
    total = int(found[0][2] or 0)  # as in train-00003-of-00016, counted from 0 or from 1
    first = int(total in numbers) if total else min(numbers)
    expected = range(first, first + total if total else max(numbers))
    # Numbers far apart, such as dates, count nothing.
    return [f"number {number}" for number in expected if number not in numbers] if len(expected) < 100_000 else []
