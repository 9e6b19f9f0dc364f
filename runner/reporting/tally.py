"""Each class's counts, from a sparse confusion matrix."""

from collections.abc import Sequence

import numpy as np


class Tally:
    def __init__(self, classes: Sequence[str], confusion: np.ndarray) -> None:
        self.pairs = confusion[confusion[:, 2] > 0]
        true, predicted, counts = self.pairs.T
        self.class_count = len(classes)
        size = max(len(classes), self.pairs[:, :2].max(initial=-1) + 1)
        # A model may have more outputs than the data has classes.
        self.names = [*classes, *(f"output {index}" for index in range(len(classes), size))]
        self.samples, self.predicted, self.right = np.zeros((3, size), np.int64)
        np.add.at(self.samples, true, counts)
        np.add.at(self.predicted, predicted, counts)
        np.add.at(self.right, true, counts * (true == predicted))
        wrong = self.pairs[true != predicted]
        self._wrong = wrong[np.lexsort((wrong[:, 1], -wrong[:, 2], wrong[:, 0]))]
        self._starts = np.searchsorted(self._wrong[:, 0], np.arange(size + 1))

    def mistakes(self, index: int, most: int) -> list[list[int]]:
        """The classes that this one is taken for, each with its count, the commonest first."""
        return self._wrong[self._starts[index] : self._starts[index + 1]][:most, 1:].tolist()

    def weakest(self, most: int) -> list[int]:
        """The classes with a mistake, by rising recall. Of equals, the one with more samples comes first."""
        failing = np.flatnonzero(self.right < self.samples)
        samples = self.samples[failing]
        return failing[np.lexsort((-samples, self.right[failing] / samples))][:most].tolist()

    def score(self, index: int) -> str:
        return f"{self.right[index]:,} of {self.samples[index]:,}"
