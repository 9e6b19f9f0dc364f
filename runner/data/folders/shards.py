"""Which tar files under `dataset.root` hold which split."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from functools import cache, partial
from pathlib import Path

from runner.data.archives import TAR_SUFFIXES, stem_of
from runner.data.folders.layout import Layout, Location, role_of, roles_in
from runner.data.folders.listing import has_images, list_folder
from runner.data.folders.tables import read_bytes
from runner.data.folders.tars import SHARD_NUMBER, TarListing, pattern_of, series_of
from runner.data.images import DataRequest
from runner.errors import UserError

log = logging.getLogger(__name__)

_WITHOUT_IMAGES = re.compile("devkit|bbox|annotation", re.IGNORECASE)  # downloaded along with ImageNet
_DEEPEST = 3


def find_tars(root: Path, layout: Layout, request: DataRequest) -> tuple[Location | None, Location | None]:
    """The training and the held-out tars. None for a split that has none, or whose images lie unpacked in `layout`."""
    top = root.parent if root.is_file() else root if layout.base.is_relative_to(root) else layout.base
    train: list[Path] = []
    held_out: list[Path] = []
    if layout.has_splits:
        files = list(_tars_under(layout.base, 0, (layout.train, layout.held_out)))
        if layout.held_out is None:
            held_out = _split([file for file in files if file.parent != layout.base], "val", top)
            if not held_out and (unused := [file for file in files if _role(file, top)[0] == "val"]):
                log.warning("%s is not read beside unpacked images. To use it, move it into a val folder.", unused[0])
        # A test folder may have no labels, and a part of the training images is then scored.
        elif layout.train is None and (request.need_train or role_of(layout.held_out) == "test"):
            train = _split(files, "train", top)
    elif root.is_file() or not has_images(root):
        files = [root] if root.is_file() else list(_tars_under(root, _DEEPEST))
        train, val, test, others = (_split(files, role, top) for role in ("train", "val", "test", None))
        if not request.need_train and not (train or val or test) and role_of(top) in ("val", "test"):
            val, others = others, []
        train, held_out = train or others, val or test
        if unused := sorted({*files} - {*train, *held_out}):
            log.warning("Ignoring %d tar file(s) that neither train nor validate, such as %s", len(unused), unused[0])
    return _location(train, top, request), _location(held_out, top, request)


def _location(tars: list[Path], top: Path, request: DataRequest) -> Location | None:
    if not tars:
        return None
    places = [folder for folder in tars[0].parents if folder.is_relative_to(top)]
    # A download that stopped between two shards leaves no damaged file to tell of it.
    if missing := _missing_by_list(tars, places) or _missing_by_number(tars):
        log.warning(
            "%s: %s shard(s) are missing, such as %s. Only the %s that are there are read.",
            *(pattern_of(tars), f"{len(missing):,}", missing[0], f"{len(tars):,}"),
        )
    (role, shared), listing = _role(tars[0], top), cache(partial(TarListing, tars, places, request))
    return Location(shared.name if shared in places else role or "", places, listing, lambda: bool(listing().classes))


def _tars_under(folder: Path, depth: int, unpacked: Collection[Path | None] = ()) -> Iterator[Path]:
    """Folders are searched to `depth`, and one further if they are named for a split."""
    folders, names, _ = list_folder(folder, TAR_SUFFIXES)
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


def _split(files: list[Path], role: str | None, top: Path) -> list[Path]:
    sets: dict[Path, list[Path]] = {}
    for file in files:
        own, shared = _role(file, top)
        if own == role:
            sets.setdefault(shared, []).append(file)
    # ILSVRC2012_img_train.tar goes before ILSVRC2012_img_train_t3.tar.
    chosen = [shared for shared in sets if role and role_of(shared)] or list(sets)
    if len(chosen) > 1:
        examples = ", ".join(str(sets[shared][0].relative_to(top)) for shared in chosen[:4])
        raise UserError(f"{top} has more than one set of {role or 'image'} tars: {examples}. Keep only the one to use.")
    return sets[chosen[0]] if chosen else []


def _missing_by_list(tars: list[Path], places: list[Path]) -> list[str]:
    """timm's _info.json lists the shards of each split."""
    if (source := next((path for place in places if (path := place / "_info.json").is_file()), None)) is None:
        return []
    present = {file.name for file in tars}
    try:
        lists = [set(split["filenames"]) for split in json.loads(read_bytes(source))["splits"].values()]
        return sorted(name for names in lists if names & present for name in names - present)
    except (ValueError, LookupError, TypeError, AttributeError):
        log.warning("%s does not list the shards, so a missing one may go unnoticed.", source)
        return []


def _missing_by_number(tars: list[Path]) -> list[str]:
    series = series_of(tars[0])
    found = [match for file in tars if (match := SHARD_NUMBER.search(stem_of(file.name)))]
    if len(found) < len(tars) or series == "n" or {series} != set(map(series_of, tars)):  # n: WordNet ids
        return []
    numbers = {int(match[1]) for match in found}
    total = int(found[0][2] or 0)  # as in train-00003-of-00016, counted from 0 or from 1
    first = int(total in numbers) if total else min(numbers)
    expected = range(first, first + total if total else max(numbers))
    # Numbers far apart, such as dates, count nothing.
    return [f"number {number}" for number in expected if number not in numbers] if len(expected) < 100_000 else []
