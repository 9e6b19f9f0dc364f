"""Image files to be labelled. They go through the very code that serves a validation split."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from runner.data.archives import ARCHIVE_SUFFIXES, unpacked
from runner.data.batches import Batches
from runner.data.decoding import UnreadableImageError, as_seen, eight_bit, opened
from runner.data.folders.listing import FolderListing, list_folder
from runner.data.images import Images, Picture, Split
from runner.data.options import DatasetOptions
from runner.data.resizing import Resizer
from runner.data.source import Batch, DataInfo, Feed
from runner.errors import UserError, suggest


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes a trained model's input, with nothing left to a default or to the training data."""

    input_shape: tuple[int, int, int]  # of the run's dataset: channels, height and width
    options: DatasetOptions  # with `resize` for that height, and a `mean` and `std` for each channel
    pixels: Literal["seen", "stored"]
    levels: dict[str, int]  # the arguments of `as_seen`; none with `stored` pixels
    stage_height: int | None  # of weights that trained on smaller images than the dataset's
    reader_version: int

    def record(self) -> dict[str, Any]:
        """Plain values for another program, at the size that the model takes."""
        resizer = Resizer.scaled(self.input_shape, self.options, self.stage_height)
        size, cover = resizer.size, resizer.cover
        is_square = size[0] == size[1] and cover[0] == cover[1]
        return {
            "channels": resizer.channels,
            "image_size": size[0] if is_square else list(size),
            "resize": cover[0] if is_square else list(cover),
            "crop_mode": resizer.mode,
            "interpolation": resizer.interpolation,
            "mean": np.ravel(self.options.mean).tolist(),
            "std": np.ravel(self.options.std).tolist(),
            "pixels": self.pixels,
            "white_level": None,
            **self.levels,
        }


class InputFiles:
    """One file, or the images of a folder or an archive at any depth."""

    def __init__(self, inputs: Path) -> None:
        is_archive = inputs.is_file() and inputs.name.lower().endswith(ARCHIVE_SUFFIXES)
        self.is_single, self._inputs = not (inputs.is_dir() or is_archive), inputs
        self.root = inputs.parent if self.is_single else inputs
        try:
            if not inputs.exists():
                nearby = [name for names in list_folder(self.root) for name in names] if self.root.is_dir() else []
                hint = suggest(inputs.name, nearby) or "Give an image, or a folder of them."
                raise UserError(f"inputs={inputs} does not exist. {hint}")
            self._listing = None if self.is_single else FolderListing(unpacked(inputs) if is_archive else inputs, {})
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
        if self._listing is not None:
            if len(self._listing) == 0:
                raise UserError(f"inputs={inputs} has no images at any depth, such as JPEG or PNG files.")
            self._listing.check()

    def __len__(self) -> int:
        return 1 if self._listing is None else len(self._listing)

    def path(self, number: int) -> str:
        return str(self._inputs) if self._listing is None else self._listing.path(number)

    def name(self, number: int) -> str:
        """The path from `root`."""
        return self._inputs.name if self._listing is None else self._listing.paths[number]


class UnlabelledImages(Images):
    """A file that cannot be read is served as a black image. Its label is 1, and the others' is 0."""

    def __init__(self, files: InputFiles, preprocessing: Preprocessing) -> None:
        self._files, self._preprocessing = files, preprocessing
        self.labels = np.zeros(len(files), np.uint8)
        self.channels = preprocessing.input_shape[0]

    @contextmanager
    def open(self, index: int, seed: int) -> Iterator[tuple[Picture, int]]:
        try:
            sample = self._decoded(index), 0
        except UnreadableImageError:
            sample = Image.new("L", (1, 1)), 1
        yield sample

    def fault(self, index: int) -> str:
        """Why a file was served as unreadable. A worker hands back only pixels and a label, so it is read again."""
        try:
            self._decoded(index)
        except UnreadableImageError as error:
            return error.reason
        return "it changed while it was read"

    def batches(self, feed: Feed, workers: int) -> Generator[Batch, None, None]:
        """This rank's part of each batch, in the files' order."""
        how = self._preprocessing
        info, splits = DataInfo(how.input_shape, (), 0, len(self)), {"val": Split(self, np.arange(len(self)))}
        with closing(Batches(info, splits, how.options, seed=0, workers=workers)) as data:
            yield from data.eval_batches(feed, "val", None)

    def _decoded(self, index: int) -> Image.Image:
        how = self._preprocessing
        with opened(self._files.path(index), None, how.reader_version) as image:
            decoded = eight_bit(as_seen(image, **how.levels) if how.pixels == "seen" else image, self.channels)
            decoded.load()
        return decoded
