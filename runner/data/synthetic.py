"""Generated images that a model can learn. They are the same under every seed, as a real dataset is."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from runner.data.images import ArrayImages, Corpus, Images, Picture
from runner.data.sampling import derive, generator
from runner.data.source import DataInfo

_HELD_BYTES = 2**26
_GRID = 4
_NOISE_WINDOWS = 2**20


class SyntheticImages(Images):
    """A coarse pattern for each class, a tint that survives global pooling, and noise for each image."""

    def __init__(self, info: DataInfo, count: int, split: str) -> None:
        self.channels, height, width = info.input_shape
        self.size = height, width
        classes = len(info.classes)
        self.labels = np.arange(count) % classes
        random = generator("synthetic")
        tints = random.integers(0, 80, (classes, 1, 1, self.channels), np.uint8)
        self._patterns = tints + random.integers(0, 80, (classes, _GRID, _GRID, self.channels), np.uint8)
        self._rows, self._columns = (np.arange(side) * _GRID // side for side in self.size)
        self._noise = generator(split).integers(0, 96, math.prod(info.input_shape) + _NOISE_WINDOWS, np.uint8)

    def pixels(self, index: int) -> np.ndarray:
        pattern = self._patterns[self.labels[index]].take(self._columns, axis=1).take(self._rows, axis=0)
        start = derive(index) % _NOISE_WINDOWS
        return pattern + self._noise[start : start + pattern.size].reshape(pattern.shape)

    def open(self, index: int, seed: int) -> AbstractContextManager[tuple[Picture, int]]:
        return nullcontext((self.pixels(index), int(self.labels[index])))


def generate(info: DataInfo, need_train: bool) -> Corpus:
    def split(name: str, count: int) -> Images:
        images = SyntheticImages(info, count, name)
        if count * math.prod(info.input_shape) > _HELD_BYTES:
            return images
        return ArrayImages(np.stack([images.pixels(index) for index in range(count)]), images.labels)

    train = split("train", info.train_samples) if need_train else None
    return Corpus(info.classes, train, split("val", info.val_samples))
