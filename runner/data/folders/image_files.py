"""Image files as a split: checked, and decoded once if they are few enough."""

import io
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from runner.data.cache import Arrays, pack, unpack
from runner.data.decoding import UnreadableImageError, as_seen, deep_levels, eight_bit, opened, pixels_of
from runner.data.folders.index import ImageIndex
from runner.data.history import keys_of
from runner.data.images import ArrayImages, Images, PackedImages, Picture
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

_PROBES = 64
_CHECKED_AT_ONCE = 1024
_MEASURED = 2048  # files of a split that are looked at for the range of 16-bit pixels
_MOST_MARKED = 200_000
_MARKED_UNANNOUNCED = 10_000
_UNCOMPRESSED = (".bmp", ".ppm", ".pgm", ".tif", ".tiff")
_MARKED_BYTES = 2**14


class FileImages(Images):
    """The files at `rows` of an index."""

    def __init__(self, index: ImageIndex, rows: np.ndarray, labels: np.ndarray, channels: int, part: str = "") -> None:
        self.index = index
        self.rows = rows
        self.labels = labels
        self.channels = channels
        self.part = part  # keeps the cache entries of two splits in one folder apart
        self.white_level: int | None = None  # set: the pixels are what a person sees

    def path(self, index: int) -> str:
        return self.index.path(self.rows[index])

    def opened(self, index: int) -> AbstractContextManager[Image.Image]:
        return opened(self.path(index), self.index.content(self.rows[index]))

    def cached(self, purpose: str, build: Callable[[], Arrays], chosen: np.ndarray | None = None) -> Arrays:
        return self.index.cached(purpose + self.part, self.rows if chosen is None else self.rows[chosen], build)

    @contextmanager
    def open(self, index: int, seed: int) -> Iterator[tuple[Picture, int]]:
        with self.opened(index) as image:
            yield self.shown(image), int(self.labels[index])

    def shown(self, image: Image.Image) -> Image.Image:
        return as_seen(image, self.white_level) if self.white_level else image


def prepare(files: FileImages, classes: tuple[str, ...], options: DatasetOptions, workers: int) -> Images:
    if options.skip_unreadable:
        files = _readable(files, workers)
    if options.pixels == "seen":
        files.white_level = options.white_level or 65535
    images = _in_memory_if_small(files, options)
    images.name = files.path  # type: ignore[method-assign]
    # With the class, since two datasets' flat folders may both hold a 1.jpg.
    class_keys = keys_of(name.encode(errors="surrogateescape") for name in classes)
    images.keys = files.index.keys[files.rows] ^ class_keys[files.labels]
    if len(files) <= _MOST_MARKED:
        images.read_marks = partial(_marks, files)
    return images


def white_level(splits: list[FileImages], options: DatasetOptions) -> int | None:
    """One for the whole dataset, since brightness may be what tells its classes apart. None without 16-bit files."""
    brightest = max(map(_brightest, splits))
    if not brightest:
        return options.white_level
    level = options.white_level or 2 ** brightest.bit_length() - 1
    log.log(
        logging.WARNING if brightest > level else logging.INFO,
        "16-bit images reach %s, and are scaled so that %s%s is white (see dataset.white_level).",
        *(f"{brightest:,}", f"{level:,}", " or more" * (brightest > level)),
    )
    return level


def _brightest(files: FileImages) -> int:
    chosen = np.unique(np.linspace(0, len(files) - 1, _MEASURED).astype(int))

    def measure() -> Arrays:
        levels = [0]
        for index in chosen.tolist():
            # Reading it for its pixels reports a broken file, or skips it.
            with suppress(UnreadableImageError), files.opened(index) as image:
                if (deep := deep_levels(image)) is not None:
                    levels.append(int(np.atleast_3d(deep)[..., :3].max()))
        return {"brightest": np.array([max(levels)])}

    return int(files.cached("range", measure, chosen)["brightest"][0])


def _marks(files: FileImages) -> np.ndarray:
    def read() -> Arrays:
        if len(files) > _MARKED_UNANNOUNCED:
            log.info("Looking for copies among the images in %s; later starts reuse the result.", files.index.root)
        return {"marks": keys_of(_excerpt(files, index) for index in range(len(files)))}

    return files.cached("marks", read)["marks"]


def _excerpt(files: FileImages, index: int) -> bytes:
    """A file's size and its middle, which tell it from others without reading all of it."""
    path, content = files.path(index), files.index.content(files.rows[index])
    try:
        with Path(path).open("rb") if content is None else io.BytesIO(content) as file:
            if path.lower().endswith(_UNCOMPRESSED):  # these are all one size, and the middle of a page may be blank
                return file.read()
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, (size - _MARKED_BYTES) // 2))
            return size.to_bytes(8) + file.read(_MARKED_BYTES)
    except OSError as error:
        raise UnreadableImageError(path, error.strerror or "it cannot be opened") from None


def _in_memory_if_small(files: FileImages, options: DatasetOptions) -> Images:
    budget = options.hold_mb * 2**20
    if _estimated_bytes(files) > budget:
        return files
    purpose = f"pixels{files.channels}-{options.hold_mb}" + f"-seen{files.white_level}" * bool(files.white_level)
    arrays = files.cached(purpose, lambda: _decode(files, budget))
    if "pixels" not in arrays:
        return files
    pixels, shapes = arrays["pixels"], arrays["shapes"]
    if (shapes == shapes[0]).all():
        return ArrayImages(pixels.reshape(-1, *shapes[0]), files.labels)
    return PackedImages(pixels, shapes, files.labels)


def _estimated_bytes(files: FileImages) -> float:
    areas = []
    for index in np.unique(np.linspace(0, len(files) - 1, _PROBES).astype(int)):
        with files.opened(index) as image:
            areas.append(image.width * image.height)
    return float(np.mean(areas)) * files.channels * len(files)


def _decode(files: FileImages, budget: int) -> Arrays:
    """Nothing, if the estimate was wrong and they do not fit after all."""
    log.info("Decoding the %s images in %s; later starts reuse the result.", f"{len(files):,}", files.index.root)
    pixels, shapes = bytearray(), []
    for index in range(len(files)):
        with files.opened(index) as image:
            decoded = pixels_of(eight_bit(files.shown(image), files.channels))
        pixels += decoded.data
        shapes.append(decoded.shape)
        if len(pixels) > budget:
            return {}
    return {"pixels": np.frombuffer(pixels, np.uint8), "shapes": np.array(shapes, np.int64)}


def _readable(files: FileImages, workers: int) -> FileImages:
    """Found before the first step, so that the epoch's length and every count are exact."""

    def check() -> Arrays:
        log.info("Checking the %s images in %s; later starts reuse the result.", f"{len(files):,}", files.index.root)
        faults: list[str] = []
        with ThreadPoolExecutor(max(1, workers)) as pool:
            for first in range(0, len(files), _CHECKED_AT_ONCE):
                faults += pool.map(partial(_fault, files), range(first, min(first + _CHECKED_AT_ONCE, len(files))))
        return {"indices": np.flatnonzero([bool(fault) for fault in faults]), "faults": pack(filter(None, faults))}

    arrays = files.cached("unreadable", check)
    skipped = arrays["indices"]
    if len(skipped) == len(files):
        raise UserError(f"None of the {len(files):,} images in {files.index.root} can be read.")
    if len(skipped):
        faults = zip(skipped, unpack(arrays["faults"]), strict=True)
        listed = "".join(f"\n  {files.path(index)}: {fault}" for index, fault in faults)
        log.warning(
            "Skipping %d unreadable of %s images in %s:%s", len(skipped), f"{len(files):,}", files.index.root, listed
        )
    rows, labels = np.delete(files.rows, skipped), np.delete(files.labels, skipped)
    return FileImages(files.index, rows, labels, files.channels, files.part)


def _fault(files: FileImages, index: int) -> str:
    try:
        with files.opened(index) as image:
            image.draft(None, (1, 1))  # a JPEG is still read to its end
            eight_bit(image, 3).load()
    except UnreadableImageError as error:
        return error.reason
    return ""
