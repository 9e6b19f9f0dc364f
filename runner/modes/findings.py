"""What training and `mode=eval` leave about a classifier: how each class fared, and its worst mistakes."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from runner.data.batches import Batches
from runner.data.source import Data
from runner.reporting.classes import report_classes
from runner.reporting.confusion import CONFUSION_FILE, draw_confusion
from runner.reporting.mistakes import MISTAKES_PICTURE, MOST_LISTED, Mistake, draw_mistakes, write_mistakes
from runner.run.request import Request
from runner.training.evaluation import Scores

log = logging.getLogger(__name__)

_THUMBNAIL_SIDE = 192


def report_findings(
    request: Request, data: Data, scores: Mapping[str, Scores], in_training: Tensor | None = None
) -> list[Path]:
    """`scores` are by split, and `in_training` is a table of mistakes. Returns the pictures for the loggers."""
    folder, classes, confusion = request.folder, data.info.classes, scores["val"].confusion
    if confusion is None or not classes:
        return []
    counts, title = confusion.numpy(), "test" if data.info.val_is_test else "validation"
    report_classes(folder, classes, counts, title)
    pictures = {folder / CONFUSION_FILE: partial(draw_confusion, classes=classes, confusion=counts, split=title)}
    is_right = bool((confusion[:, 0] == confusion[:, 1]).all())
    if isinstance(data, Batches) and (is_right or len(scores["val"].mistakes)):  # a task need not give answers
        tables = {"train": in_training} | {split: each.mistakes for split, each in scores.items()}
        mistakes = [it for split, table in tables.items() if table is not None for it in _named(data, split, table)]
        write_mistakes(folder, mistakes)
        pictures[folder / MISTAKES_PICTURE] = partial(draw_mistakes, mistakes=mistakes)
    drawn = _draw(pictures) if request.draws_pictures else []
    return [path for path in drawn if path.name != MISTAKES_PICTURE]  # a tracker must not upload the user's images


def _named(data: Batches, split: str, table: Tensor) -> list[Mistake]:
    classes, mistakes = data.info.classes, []
    title = "test" if split == "val" and data.info.val_is_test else split
    for *numbers, probability, _ in table[:MOST_LISTED].tolist():
        index, label, prediction = map(int, numbers)
        pixels = partial(data.thumbnail, split, index, _THUMBNAIL_SIDE)
        mistakes.append(
            Mistake(data.name(split, index), title, classes[label], classes[prediction], probability, pixels)
        )
    return mistakes


def _draw(pictures: Mapping[Path, partial[None]]) -> list[Path]:
    for path, draw in pictures.items():
        try:
            draw(path)
        except Exception as error:  # a picture is not worth a run
            log.warning("Could not draw %s: %s", path.name, error)
    return [path for path in pictures if path.exists()]
