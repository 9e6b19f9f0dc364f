"""Image files to be labelled. They go through the very code that serves a validation split."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from runner.data.batches import Batches
from runner.data.decoding import EXTENSIONS, UNSUPPORTED_EXTENSIONS, UnreadableImageError, as_seen, eight_bit, opened
from runner.data.folders.index import FileIndex, listing
from runner.data.images import Images, Picture, Split
from runner.data.options import DatasetOptions, Interpolation
from runner.data.resizing import Resizer
from runner.data.source import Batch, DataInfo, Feed
from runner.errors import UserError, suggest


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes a trained model's input, with nothing left to a default or to the training data."""

    input_shape: tuple[int, int, int]  # of the run's dataset: channels, height and width
    resize: int  # at that height
    interpolation: Interpolation
    mean: tuple[float, ...]  # one for each channel
    std: tuple[float, ...]
    pixels: Literal["seen", "stored"]
    white_level: int | None  # None with `stored` pixels
    stage_height: int | None  # of weights that trained on smaller images than the dataset's

    def record(self) -> dict[str, Any]:
        """Plain values for another program, at the size that the model takes."""
        resizer = Resizer.scaled(self.input_shape, self.resize, self.interpolation, self.stage_height)
        size, cover = resizer.size, resizer.cover
        is_square = size[0] == size[1] and cover[0] == cover[1]
        return {
            "channels": resizer.channels,
            "image_size": size[0] if is_square else list(size),
            "resize": cover[0] if is_square else list(cover),
            "interpolation": self.interpolation,
            "mean": list(self.mean),
            "std": list(self.std),
            "pixels": self.pixels,
            "white_level": self.white_level,
        }


class InputFiles:
    """One file, or a folder's images at any depth, followed by those in formats that cannot be decoded."""

    def __init__(self, inputs: Path) -> None:
        self.is_single = not inputs.is_dir()
        self.root = inputs.parent if self.is_single else inputs
        self._prefix = len(os.path.join(self.root, ""))  # noqa: PTH118 (a Path drops the last separator)
        try:
            if not inputs.exists():
                nearby = [name for names in listing(self.root) for name in names] if self.root.is_dir() else []
                hint = suggest(inputs.name, nearby) or "Give an image, or a folder of them."
                raise UserError(f"inputs={inputs} does not exist. {hint}")
            self._index = None if self.is_single else FileIndex(inputs)
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename}: {error.strerror}. Give inputs= that you may read."
            ) from None
        self._indexed = 0 if self._index is None else len(self._index)
        self._others = [inputs.name] if self._index is None else self._index.unsupported
        if not len(self):
            raise UserError(f"inputs={inputs} has no images at any depth. Their names end in {', '.join(EXTENSIONS)}.")

    def __len__(self) -> int:
        return self._indexed + len(self._others)

    def path(self, number: int) -> str:
        if self._index is not None and number < self._indexed:
            return self._index.path(number)
        return str(self.root / self._others[number - self._indexed])

    def name(self, number: int) -> str:
        """The path from `root`."""
        return self.path(number)[self._prefix :].replace(os.sep, "/")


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
            if (suffix := Path(self._files.path(index)).suffix.lower()) in UNSUPPORTED_EXTENSIONS:
                return f"{suffix} files are not supported; convert it to JPEG or PNG"
            return error.reason
        return "it changed while it was read"

    def batches(self, feed: Feed, workers: int) -> Generator[Batch, None, None]:
        """This rank's part of each batch, in the files' order."""
        how = self._preprocessing
        options = DatasetOptions(
            "custom", resize=how.resize, interpolation=how.interpolation, mean=how.mean, std=how.std
        )
        info, splits = DataInfo(how.input_shape, (), 0, len(self)), {"val": Split(self, np.arange(len(self)))}
        with closing(Batches(info, splits, options, seed=0, workers=workers)) as data:
            yield from data.eval_batches(feed, "val", None)

    def _decoded(self, index: int) -> Image.Image:
        white_level = self._preprocessing.white_level
        with opened(self._files.path(index)) as image:
            decoded = eight_bit(as_seen(image, white_level) if white_level else image, self.channels)
            decoded.load()
        return decoded
