"""Labelled images, whichever way they are stored."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from runner.data.options import DatasetOptions

# A PIL image, perhaps not yet decoded, or an array of height x width x channels.
Picture = Image.Image | np.ndarray
Size = tuple[int, int]  # height, width


class Images(ABC):
    labels: np.ndarray  # int64
    channels: int
    size: Size  # of the first image
    dtype: type = np.uint8
    in_memory: bool = False
    keys: np.ndarray | None = None  # of files: one for each one's name

    def __len__(self) -> int:
        return len(self.labels)

    def relabel(self, mapping: np.ndarray) -> None:
        self.labels = mapping[self.labels]

    def fingerprints(self) -> np.ndarray | None:
        """Of files, unless they are too many to read: a key for each one's content."""
        return None

    def name(self, index: int) -> str:
        """By which a person finds the image: its path, or else its number in the dataset, from 0."""
        return f"#{index}"

    def known_labels(self) -> np.ndarray | None:
        """None when only reading every sample would tell."""
        return self.labels

    def packed(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Of images in memory: an array that has all their pixels end to end, and the shape of each."""
        return None

    @abstractmethod
    def open(self, index: int, seed: int) -> AbstractContextManager[tuple[Picture, int]]:
        """An image and its label. A failure to decode it inside the block names the image."""


class ArrayImages(Images):
    """Images of one size, as one array of count x height x width x channels."""

    in_memory = True

    def __init__(self, array: np.ndarray, labels: np.ndarray) -> None:
        self.array = array
        self.labels = labels.astype(np.int64)
        self.size = array.shape[1], array.shape[2]
        self.channels = array.shape[3]

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        return self.array, np.tile(self.array.shape[1:], (len(self), 1))

    def open(self, index: int, seed: int) -> AbstractContextManager[tuple[Picture, int]]:
        return nullcontext((self.array[index], int(self.labels[index])))


class PackedImages(Images):
    """Decoded images of several sizes, end to end in one array."""

    in_memory = True

    def __init__(self, pixels: np.ndarray, shapes: np.ndarray, labels: np.ndarray) -> None:
        self.labels = labels
        self.size = int(shapes[0, 0]), int(shapes[0, 1])
        self.channels = int(shapes[0, 2])
        self._pixels = pixels
        self._shapes = shapes
        self._starts = np.concatenate([[0], shapes.prod(axis=1).cumsum()])

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        return self._pixels, self._shapes

    def open(self, index: int, seed: int) -> AbstractContextManager[tuple[Picture, int]]:
        pixels = self._pixels[self._starts[index] : self._starts[index + 1]]
        return nullcontext((pixels.reshape(self._shapes[index]), int(self.labels[index])))


@dataclass(frozen=True)
class Corpus:
    """A dataset as it was found. A part is None when it does not exist or was not asked for."""

    classes: tuple[str, ...]
    train: Images | None
    held_out: Images | None
    levels: dict[str, int] = field(default_factory=dict)  # the arguments of `as_seen` that its files call for
    is_test: bool = False  # `held_out` is a test split, whose scores should choose nothing


@dataclass(frozen=True)
class DataRequest:
    """What a run asks of a dataset."""

    options: DatasetOptions
    need_train: bool = True
    classes: tuple[str, ...] | None = None  # of the weights that are scored. They take the place of the data's own
    workers: int = 0
    imagenet_head: bool | None = None  # if weights without class names are scored: whether they have 1,000 outputs
    is_new: bool = True  # not a run that is resumed, or weights that are scored
    levels: dict[str, int] | None = None  # of such a run or weights, where they record how they saw their images


@dataclass(frozen=True)
class Split:
    images: Images
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)
