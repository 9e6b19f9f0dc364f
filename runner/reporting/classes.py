"""How each class fared: classes.csv, and the line that names the weakest.

A `confusion` is sparse: an integer array of rows (true class, predicted class, count), with each pair once.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner.reporting.tables import as_text, csv_text, printable, shortened
from runner.utils.files import write_atomically

log = logging.getLogger(__name__)

CLASSES_FILE = "classes.csv"

_MOST_NAMED = 3
_LONGEST_NAME = 40


class ClassCounts:
    """Each class's samples, predictions and right answers."""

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
        self.wrong = wrong[np.lexsort((wrong[:, 1], -wrong[:, 2], wrong[:, 0]))]
        self._starts = np.searchsorted(self.wrong[:, 0], np.arange(size + 1))

    def mistakes(self, index: int, most: int) -> list[list[int]]:
        """The classes that this one is taken for, each with its count, the commonest first."""
        return self.wrong[self._starts[index] : self._starts[index + 1]][:most, 1:].tolist()

    def weakest(self, most: int) -> list[int]:
        """The classes with a mistake, by rising recall. Of equals, the one with more samples comes first."""
        failing = np.flatnonzero(self.right < self.samples)
        samples = self.samples[failing]
        return failing[np.lexsort((-samples, self.right[failing] / samples))][:most].tolist()

    def score(self, index: int) -> str:
        return f"{self.right[index]:,} of {self.samples[index]:,}"


def report_classes(folder: Path, classes: Sequence[str], confusion: np.ndarray, split: str = "validation") -> None:
    """Writes classes.csv, and logs the weakest classes."""
    counts = ClassCounts(classes, confusion)
    rows: list[list[object]] = [["class", "samples", "recall", "precision", "f1", "most_often_taken_for"]]
    for index, name in enumerate(counts.names):
        right, samples, predicted = (int(each[index]) for each in (counts.right, counts.samples, counts.predicted))
        scores = _percent(right, samples), _percent(right, predicted), _percent(2 * right, samples + predicted)
        taken_for = next((counts.names[other] for other, _ in counts.mistakes(index, 1)), None)
        rows.append([as_text(name), samples, *scores, as_text(taken_for)])
    write_atomically(folder / CLASSES_FILE, csv_text(rows))
    if counts.samples.any():
        log.info("%s", _closing_line(counts, split))


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None


def _closing_line(counts: ClassCounts, split: str) -> str:
    def name(index: int) -> str:
        return shortened(printable(counts.names[index]), _LONGEST_NAME)

    named = [
        f"{name(index)} ({counts.score(index)}, most often taken for {name(counts.mistakes(index, 1)[0][0])})"
        for index in counts.weakest(_MOST_NAMED)
    ]
    if named:
        line = f"Weakest {'classes' if named[1:] else 'class'} on the {split} split: {'; '.join(named)}."
    else:
        line = f"Every sample of the {split} split is right."
    if (never_right := np.count_nonzero((counts.samples > 0) & (counts.right == 0))) > _MOST_NAMED:
        line += f" {never_right:,} classes have no sample right."
    if len(unseen := np.flatnonzero(counts.samples[: counts.class_count] == 0)):
        line += f" It has no sample of {name(unseen[0]) if len(unseen) == 1 else f'{len(unseen):,} classes'}."
    return line
