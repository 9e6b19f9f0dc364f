"""How each class fared: classes.csv, confusion.png and the line that names the weakest.

A `confusion` is sparse: an integer array of rows (true class, predicted class, count), with each pair once.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner.reporting.comparison import as_text
from runner.reporting.metrics import csv_text
from runner.reporting.tables import printable, shortened
from runner.reporting.tally import Tally
from runner.utils.files import write_atomically

log = logging.getLogger(__name__)

CLASSES_FILE = "classes.csv"
CONFUSION_FILE = "confusion.png"

_MOST_NAMED = 3
_LONGEST_NAME = 40


def report_classes(folder: Path, classes: Sequence[str], confusion: np.ndarray, split: str = "validation") -> None:
    """Writes classes.csv, and logs the weakest classes."""
    tally = Tally(classes, confusion)
    rows: list[list[object]] = [["class", "samples", "recall", "precision", "f1", "most_often_taken_for"]]
    for index, name in enumerate(tally.names):
        right, samples, predicted = (int(counts[index]) for counts in (tally.right, tally.samples, tally.predicted))
        scores = _percent(right, samples), _percent(right, predicted), _percent(2 * right, samples + predicted)
        taken_for = next((tally.names[other] for other, _ in tally.mistakes(index, 1)), None)
        rows.append([as_text(name), samples, *scores, as_text(taken_for)])
    write_atomically(folder / CLASSES_FILE, csv_text(rows))
    if tally.samples.any():
        log.info("%s", _closing_line(tally, split))


def draw_confusion(path: Path, classes: Sequence[str], confusion: np.ndarray, split: str = "validation") -> None:
    from runner.reporting.confusion import draw  # matplotlib is slow to load

    draw(path, Tally(classes, confusion), split)


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None


def _closing_line(tally: Tally, split: str) -> str:
    def name(index: int) -> str:
        return shortened(printable(tally.names[index]), _LONGEST_NAME)

    named = [
        f"{name(index)} ({tally.score(index)}, most often taken for {name(tally.mistakes(index, 1)[0][0])})"
        for index in tally.weakest(_MOST_NAMED)
    ]
    if named:
        line = f"Weakest {'classes' if named[1:] else 'class'} on the {split} split: {'; '.join(named)}."
    else:
        line = f"Every sample of the {split} split is right."
    if (never_right := np.count_nonzero((tally.samples > 0) & (tally.right == 0))) > _MOST_NAMED:
        line += f" {never_right:,} classes have no sample right."
    if len(unseen := np.flatnonzero(tally.samples[: tally.class_count] == 0)):
        line += f" It has no sample of {name(unseen[0]) if len(unseen) == 1 else f'{len(unseen):,} classes'}."
    return line
