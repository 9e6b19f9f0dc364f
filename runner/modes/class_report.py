"""Draws confusion.png for a run that scored a classifier."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from runner.reporting.classes import CONFUSION_FILE, draw_confusion

log = logging.getLogger(__name__)


def confusion_picture(folder: Path, classes: Sequence[str], confusion: Tensor) -> Path | None:
    try:
        draw_confusion(path := folder / CONFUSION_FILE, classes, confusion.numpy())
    except Exception as error:  # a picture is not worth a run
        log.warning("Could not draw %s: %s", CONFUSION_FILE, error)
        return None
    return path
