"""mistakes.csv and mistakes.png: the images that a model gets most surely wrong."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.reporting.plotting import fonts_for, picture
from runner.reporting.tables import as_text, csv_text, printable, shortened
from runner.utils.files import write_atomically

MISTAKES_FILE, MISTAKES_PICTURE = "mistakes.csv", "mistakes.png"
MOST_LISTED = 500  # of each split
_HEADER = ("path", "split", "label", "prediction", "probability")
_COLUMNS, _MOST_SHOWN = 6, 12
_LONGEST_LINE = 28
_TITLES = {
    "train": "Training images that the model kept getting wrong: check their labels",
    "val": "Validation images that it gets most surely wrong",
    "test": "Test images that it gets most surely wrong",
}


class Mistake(NamedTuple):
    path: str
    split: str
    label: str
    prediction: str
    probability: float
    pixels: Callable[[], np.ndarray]  # height x width x channels


def write_mistakes(folder: Path, mistakes: Sequence[Mistake]) -> None:
    rows = ([*map(as_text, mistake[:4]), f"{mistake.probability:.6g}"] for mistake in mistakes)
    write_atomically(folder / MISTAKES_FILE, csv_text([_HEADER, *rows]).encode(errors="backslashreplace"))


def draw_mistakes(path: Path, mistakes: Sequence[Mistake]) -> None:
    """The first few of each split."""
    splits = {split: [*own][:_MOST_SHOWN] for split, own in itertools.groupby(mistakes, lambda it: it.split)}
    heights = [math.ceil(len(shown) / _COLUMNS) for shown in splits.values()]
    fonts, _ = fonts_for("".join("".join(_lines(mistake)) for shown in splits.values() for mistake in shown))
    with picture(path, 2.1 * _COLUMNS, 2.5 * sum(heights) + 0.4 * len(heights) or 1, fonts) as figure:
        if not splits:
            figure.text(0.5, 0.5, "No image is wrong.")
            return
        parts = figure.subfigures(len(splits), height_ratios=[2.5 * rows + 0.4 for rows in heights], squeeze=False)
        for part, rows, (split, shown) in zip(parts.flat, heights, splits.items(), strict=True):
            part.suptitle(_TITLES[split], x=0.01, y=0.99, ha="left", fontsize=12)
            inch = 1 / (2.5 * rows + 0.4)
            margins = {"left": 0.01, "right": 0.99, "top": 1 - 0.95 * inch, "bottom": 0.1 * inch, "hspace": 0.38}
            for axes, mistake in itertools.zip_longest(part.subplots(rows, _COLUMNS, gridspec_kw=margins).flat, shown):
                axes.set_axis_off()
                if mistake:
                    axes.imshow(_viewable(mistake.pixels()), cmap="gray", vmin=0, vmax=1)
                    axes.set_title("\n".join(_lines(mistake)), fontsize=8)


def _lines(mistake: Mistake) -> list[str]:
    path = "/".join(Path(mistake.path).parts[-2:])
    lines = path, f"labelled {mistake.label}", f"taken for {mistake.prediction} ({mistake.probability:.0%})"
    return [shortened(printable(line), _LONGEST_LINE) for line in lines]


def _viewable(pixels: np.ndarray) -> np.ndarray:
    """From 0 to 1, in colour or else in grey."""
    low, high = (0, 255) if pixels.dtype == np.uint8 else (pixels.min(), pixels.max())
    scaled = (pixels.astype(np.float32) - low) / (high - low or 1)
    return scaled if pixels.shape[2] == 3 else scaled.mean(2)
