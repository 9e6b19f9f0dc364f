"""Image files as a split: checked, and decoded once if they are few enough."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from runner.data.cache import Arrays, cached_from_files, pack, unpack
from runner.data.decoding import UnreadableImageError, eight_bit, opened, pixels_of
from runner.data.folders.index import FileIndex
from runner.data.images import ArrayImages, Images, PackedImages, Picture
from runner.data.options import DatasetOptions
from runner.errors import UserError

log = logging.getLogger(__name__)

_PROBES = 64
_CHECKED_AT_ONCE = 1024


class FileImages(Images):
    """The files at `rows` of an index."""

    def __init__(self, index: FileIndex, rows: np.ndarray, labels: np.ndarray, channels: int) -> None:
        self.index = index
        self.rows = rows
        self.labels = labels
        self.channels = channels

    def path(self, index: int) -> str:
        return self.index.path(self.rows[index])

    def paths(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    @contextmanager
    def open(self, index: int, seed: int) -> Iterator[tuple[Picture, int]]:
        with opened(self.path(index)) as image:
            yield image, int(self.labels[index])


def prepare(files: FileImages, options: DatasetOptions, workers: int) -> Images:
    if options.skip_unreadable:
        files = _readable(files, workers)
    budget = options.hold_mb * 2**20
    if _estimated_bytes(files) > budget:
        return files
    purpose = f"pixels{files.channels}-{options.hold_mb}"
    arrays = cached_from_files(purpose, files.index.root, files.paths(), lambda: _decode(files, budget))
    if "pixels" not in arrays:
        return files
    pixels, shapes = arrays["pixels"], arrays["shapes"]
    if (shapes == shapes[0]).all():
        return ArrayImages(pixels.reshape(-1, *shapes[0]), files.labels)
    return PackedImages(pixels, shapes, files.labels)


def _estimated_bytes(files: FileImages) -> float:
    areas = []
    for index in np.unique(np.linspace(0, len(files) - 1, _PROBES).astype(int)):
        with opened(files.path(index)) as image:
            areas.append(image.width * image.height)
    return float(np.mean(areas)) * files.channels * len(files)


def _decode(files: FileImages, budget: int) -> Arrays:
    """Nothing, if the estimate was wrong and they do not fit after all."""
    log.info("Decoding the %s images in %s; later starts reuse the result.", f"{len(files):,}", files.index.root)
    pixels, shapes = bytearray(), []
    for path in files.paths():
        with opened(path) as image:
            decoded = pixels_of(eight_bit(image, files.channels))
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
                faults += pool.map(_fault, map(files.path, range(first, min(first + _CHECKED_AT_ONCE, len(files)))))
        return {"indices": np.flatnonzero([bool(fault) for fault in faults]), "faults": pack(filter(None, faults))}

    arrays = cached_from_files("unreadable", files.index.root, files.paths(), check)
    skipped = arrays["indices"]
    if len(skipped) == len(files):
        raise UserError(f"None of the {len(files):,} images in {files.index.root} can be read.")
    if len(skipped):
        faults = zip(skipped, unpack(arrays["faults"]), strict=True)
        listed = "".join(f"\n  {files.path(index)}: {fault}" for index, fault in faults)
        log.warning(
            "Skipping %d unreadable of %s images in %s:%s", len(skipped), f"{len(files):,}", files.index.root, listed
        )
    return FileImages(files.index, np.delete(files.rows, skipped), np.delete(files.labels, skipped), files.channels)


def _fault(path: str) -> str:
    try:
        with opened(path) as image:
            image.draft(None, (1, 1))  # a JPEG is still read to its end
            eight_bit(image, 3).load()
    except UnreadableImageError as error:
        return error.reason
    return ""
