"""Image files as a split: checked, and decoded once if they are few enough."""

import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from runner.data.cache import Entry, cached, digest
from runner.data.decoding import UnreadableImageError, as_seen, deep_levels, eight_bit, opened, pixels_of
from runner.data.folders.listing import Listing
from runner.data.history import keys_of
from runner.data.images import ArrayImages, DataRequest, Images, PackedImages
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

_PROBES = 64
_CHECKED_AT_ONCE = 1024
_MEASURED = 2048  # files of a split that are looked at for the range of 16-bit pixels
_MOST_DRAWINGS = 128  # of those, that are looked at for what a ground would hide
_GROUNDS = {255: "white", 0: "black", 128: "grey"}  # in order of preference
_MOST_HASHED = 200_000
_HASHED_UNANNOUNCED = 10_000
_HASHED_BYTES = 2**14
_UNCOMPRESSED = (".bmp", ".ppm", ".pgm", ".tif", ".tiff")


class FileImages(Images):
    """The images of a listing whose label is not -1. `split` keeps two splits of one folder apart in the cache."""

    def __init__(self, listing: Listing, labels: np.ndarray, split: str, options: DatasetOptions) -> None:
        self.listing, self.rows, self._split = listing, np.flatnonzero(labels >= 0), split
        self.labels, self.channels = labels[self.rows], options.channels or 3
        self.reader_version = options.reader_version
        self.levels: dict[str, int] | None = None  # for `as_seen`; None keeps the stored pixels

    def path(self, index: int) -> str:
        return self.listing.path(self.rows[index])

    def opened(self, index: int) -> AbstractContextManager[Image.Image]:
        return opened(self.path(index), self.listing.content(self.rows[index]), self.reader_version)

    def cached(self, purpose: str, build: Callable[[], Entry], chosen: np.ndarray | slice = np.s_[:]) -> Entry:
        version = self.listing.version(self.rows[chosen]), self.reader_version
        return cached(f"{purpose}-{self._split}", self.listing.source, version, build)

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` indices, from the first to the last."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int))

    @contextmanager
    def open(self, index: int, seed: int) -> Iterator[tuple[Image.Image, int]]:
        with self.opened(index) as image:
            yield image if self.levels is None else as_seen(image, **self.levels), int(self.labels[index])


def prepare(files: FileImages, levels: dict[str, int] | None, request: DataRequest) -> Images:
    if request.options.skip_unreadable:
        _drop_unreadable(files, request.workers)
    files.levels = levels
    images = _in_memory_if_small(files, request.options)
    images.name = files.path  # type: ignore[method-assign]
    images.keys = files.listing.keys[files.rows]
    if len(files) <= _MOST_HASHED:
        images.fingerprints = partial(_fingerprints, files)  # type: ignore[method-assign]
    return images


def measure_levels(splits: list[FileImages], request: DataRequest) -> dict[str, int]:
    """The arguments of `as_seen` that the files call for, unless the model has its own.

    They hold for the whole dataset, since brightness may be what tells its classes apart.
    """
    surveys = [files.cached("survey", partial(_survey, files), files.spread(_MEASURED)) for files in splits]
    levels, values = dict(request.levels or {}), [value for survey in surveys for value in survey["range"]]
    if request.options.white_level:
        levels["white_level"] = request.options.white_level
    if any(values):
        darkest, brightest = min(values), max(values)
        if darkest < 0 and request.levels is None:
            levels["black_level"] = -(2 ** (-darkest - 1).bit_length())
        if brightest > (black := levels.get("black_level", 0)):
            levels.setdefault("white_level", max(1, black + 2 ** (brightest - black).bit_length() - 1))
        white = levels.get("white_level", 65535)
        log.log(
            logging.INFO if black <= darkest and brightest <= white else logging.WARNING,
            "16-bit images start at %s and reach %s, and are scaled so that %s%s is white and %s%s is black.",
            *(f"{darkest:,}", f"{brightest:,}", f"{white:,}", " or more" * (brightest > white)),
            *(f"{black:,}", " or less" * (darkest < black)),
        )
    hidden = Counter(ground for survey in surveys for ground in survey["hiding"])
    if request.levels is None and (ground := min(_GROUNDS, key=hidden.__getitem__)) != 255:
        levels["background"] = ground
        log.info("Some drawings would not show on white, so transparent parts are made %s.", _GROUNDS[ground])
    if hidden[ground := levels.get("background", 255)]:
        log.warning("Transparent parts are made %s, on which some of these drawings do not show.", _GROUNDS[ground])
    return levels


def _survey(files: FileImages) -> Entry:
    """The lowest and the highest 16-bit values, and for each transparent drawing the grounds that would hide it."""
    values, hiding, chosen = [], [], files.spread(_MEASURED).tolist()
    drawings = set(chosen[:: 1 + len(chosen) // _MOST_DRAWINGS])
    for index in chosen:
        # Reading it for its pixels reports a broken file, or skips it.
        with suppress(UnreadableImageError), files.opened(index) as image:
            if (deep := deep_levels(image)) is not None:
                colours = np.atleast_3d(deep)[..., :3]
                values += [int(colours.min()), int(colours.max())]
            elif index in drawings and image.has_transparency_data:
                pixels = np.asarray(image.convert("RGBA"), np.int16)
                colours, alpha = pixels[..., :3], pixels[..., 3]
                for ground in _GROUNDS if alpha.min() < 255 else ():
                    shown = alpha[np.abs(colours - ground).max(axis=2) > 32].sum()
                    hiding += [ground] * bool(shown < 0.01 * alpha.sum())
    return {"range": values, "hiding": hiding}


def _fingerprints(files: FileImages) -> np.ndarray:
    def read() -> Entry:
        if len(files) > _HASHED_UNANNOUNCED:
            log.info("Looking for copies among the images in %s; later starts reuse the result.", files.listing.root)
        return {"fingerprints": keys_of(_excerpt(files, index) for index in range(len(files)))}

    return files.cached("fingerprints", read)["fingerprints"]


def _excerpt(files: FileImages, index: int) -> bytes:
    """A file's size and its middle, which tell it from others without reading all of it."""
    path, content = files.path(index), files.listing.content(files.rows[index])
    try:
        with Path(path).open("rb") if content is None else io.BytesIO(content) as file:
            if path.lower().endswith(_UNCOMPRESSED):  # these are all one size, and the middle of a page may be blank
                return file.read()
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, (size - _HASHED_BYTES) // 2))
            return size.to_bytes(8) + file.read(_HASHED_BYTES)
    except OSError as error:
        raise UnreadableImageError(path, error.strerror or "it cannot be opened") from None


def _in_memory_if_small(files: FileImages, options: DatasetOptions) -> Images:
    budget, areas = options.hold_mb * 2**20, []
    for index in files.spread(_PROBES):
        with files.opened(index) as image:
            areas.append(image.width * image.height)
    if np.mean(areas) * files.channels * len(files) > budget:
        return files
    entry = files.cached(f"pixels-{digest([files.channels, budget, files.levels])[:8]}", lambda: _decode(files, budget))
    if "pixels" not in entry:
        return files
    pixels, shapes = entry["pixels"], entry["shapes"]
    if (shapes == shapes[0]).all():
        return ArrayImages(pixels.reshape(-1, *shapes[0]), files.labels)
    return PackedImages(pixels, shapes, files.labels)


def _decode(files: FileImages, budget: int) -> Entry:
    """Nothing, if the estimate was wrong and they do not fit after all."""
    log.info("Decoding the %s images in %s; later starts reuse the result.", f"{len(files):,}", files.listing.root)
    pixels, shapes = bytearray(), []
    for index in range(len(files)):
        with files.open(index, 0) as (image, _):
            decoded = pixels_of(eight_bit(image, files.channels))
        pixels += decoded.data
        shapes.append(decoded.shape)
        if len(pixels) > budget:
            return {}
    return {"pixels": np.frombuffer(pixels, np.uint8), "shapes": np.array(shapes, np.int64)}


def _drop_unreadable(files: FileImages, workers: int) -> None:
    """Before the first step, so that the epoch's length and every count are exact."""
    root, total = files.listing.root, f"{len(files):,}"

    def check() -> Entry:
        log.info("Checking the %s images in %s; later starts reuse the result.", total, root)
        faults: list[str] = []
        with ThreadPoolExecutor(max(1, workers)) as pool:
            for first in range(0, len(files), _CHECKED_AT_ONCE):
                faults += pool.map(partial(_fault, files), range(len(files))[first : first + _CHECKED_AT_ONCE])
        return {"faults": [(index, fault) for index, fault in enumerate(faults) if fault]}

    faults = dict(files.cached("unreadable", check)["faults"])
    if len(faults) == len(files):
        raise UserError(f"None of the {total} images in {root} can be read. Of {files.path(0)}: {faults[0]}.")
    if faults:
        listed = "".join(f"\n  {files.path(index)}: {fault}" for index, fault in faults.items())
        log.warning("Skipping %d unreadable of %s images in %s:%s", len(faults), total, root, listed)
        files.rows, files.labels = np.delete(files.rows, list(faults)), np.delete(files.labels, list(faults))


def _fault(files: FileImages, index: int) -> str:
    try:
        with files.opened(index) as image:
            if files.reader_version == 1 and (image.format in ("AVIF", "HEIF") or image.info.get("reduced")):
                return "dataset.reader_version=1 reads no AVIF, HEIC or very large JPEG"
            image.draft(None, (1, 1))  # a JPEG is still read to its end
            eight_bit(image, 3).load()
    except UnreadableImageError as error:
        return error.reason
    return ""
