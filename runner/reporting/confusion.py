"""confusion.png: the whole matrix while its names fit, and beyond that the weakest classes by name."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.reporting.classes import ClassCounts
from runner.reporting.plotting import fonts_for, picture
from runner.reporting.tables import printable, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CONFUSION_FILE = "confusion.png"

_MOST_IN_MATRIX = 20
_MOST_LISTED = 25
_MOST_CELLS = 100  # along a side of the map of mistakes
_LONGEST_NAME = 32


def draw_confusion(path: Path, classes: Sequence[str], confusion: np.ndarray, split: str = "validation") -> None:
    counts = ClassCounts(classes, confusion)
    size, weakest = len(counts.names), counts.weakest(_MOST_LISTED)
    listed = [*weakest, *(other for index in weakest for other, _ in counts.mistakes(index, 2))]
    labels, fonts, note = _labels(counts.names, range(size) if size <= _MOST_IN_MATRIX else listed)
    title = f"{split.capitalize()} split: {counts.right.sum():,} of {counts.samples.sum():,} right\n"
    if size <= _MOST_IN_MATRIX:
        side = max(3.2, size * max(0.36, 0.1 + 0.08 * len(str(counts.samples.max()))))  # inches, to fit each count
        with picture(path, side, side, fonts) as figure:
            _matrix(axes := figure.add_axes((0, 0, 1, 1)), counts, labels)
            axes.set_title(f"{title}Colour is the share of the row: blue is right, red is wrong.{note}")
        return
    title += f"Classes with a mistake: {np.count_nonzero(counts.right < counts.samples):,} of {size:,}.{note}"
    bars = 0.21 * len(weakest) + 0.1
    with picture(path, 9, 3.9 + bars, fonts) as figure:
        figure.subplots_adjust(0, 0, 1, 1, hspace=1.8 / (bars + 3))  # 0.9 inches between the rows
        grid = figure.add_gridspec(2, 2, height_ratios=(bars, 3))
        figure.suptitle(title, x=0, y=1 + 0.3 / figure.get_figheight(), ha="left", va="bottom")
        if weakest:
            _weakest(figure.add_subplot(grid[0, 0]), counts, labels, weakest)
        _recalls(figure.add_subplot(grid[1, 0]), counts)
        _mistakes(figure.add_subplot(grid[1, 1]), counts)


def _labels(names: Sequence[str], shown: Iterable[int]) -> tuple[dict[int, str], list[str], str]:
    """Names as they can be drawn, the fonts that they need, and a key. One that is then unclear gets its number."""
    texts = {index: shortened(printable(names[index]), _LONGEST_NAME) for index in shown}
    fonts, undrawable = fonts_for("".join(texts.values()))
    drawn = {index: "".join("?" if each in undrawable else each for each in text) for index, text in texts.items()}
    uses = Counter(drawn.values())
    unclear = {index: f"{text} #{index}" for index, text in drawn.items() if text != texts[index] or uses[text] > 1}
    note = "\n#: the class's place in classes.csv, from 0." * bool(unclear)
    return drawn | unclear, fonts, note + "  ?: no installed font has the letter." * bool(undrawable)


def _matrix(axes: "Axes", counts: ClassCounts, labels: dict[int, str]) -> None:
    shares = np.zeros((len(labels), len(labels)))  # of each row, so that a rare class shows as clearly
    for true, predicted, count in counts.pairs:
        shares[true, predicted] = share = count / counts.samples[true]
        axes.text(predicted, true, str(count), ha="center", va="center", color="white" if share > 0.65 else "black")
    axes.imshow(np.where(np.eye(len(labels), dtype=bool), shares, -shares), cmap="RdBu", vmin=-1.15, vmax=1.15)
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(list(labels), labels.values(), **(slant if max(map(len, labels.values())) > 3 else {}))
    axes.set_yticks(list(labels), labels.values())
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.grid(False)
    for row, (right, samples) in enumerate(zip(counts.right, counts.samples, strict=True)):
        _beside(axes, row, f"{counts.score(row)} ({right / samples:.1%})" if samples else "no samples")


def _weakest(axes: "Axes", counts: ClassCounts, labels: dict[int, str], weakest: list[int]) -> None:
    samples, right = counts.samples[weakest], counts.right[weakest]
    commonest = np.array([counts.mistakes(index, 1)[0][1] for index in weakest])
    parts = (("other mistakes", samples, "#f4b69c"), ("commonest mistake", right + commonest, "#c13639"))
    for label, end, colour in (*parts, ("right", right, "#2f79b5")):  # each is drawn over the one before
        axes.barh(range(len(weakest)), 100 * end / samples, color=colour, label=label)
    axes.set(xlim=(0, 100), ylim=(len(weakest) - 0.5, -0.5), xlabel="share of the class's samples (%)")
    axes.set_yticks(range(len(weakest)), [labels[index] for index in weakest])
    axes.set_title("The weakest classes")
    axes.legend(loc="lower left", bbox_to_anchor=(1, 1), ncols=3, reverse=True, borderpad=0)
    axes.grid(False)
    for row, index in enumerate(weakest):
        taken_for = ", ".join(f"{labels[other]} ({count:,})" for other, count in counts.mistakes(index, 2))
        _beside(axes, row, f"{counts.score(index)}; taken for {taken_for}")


def _recalls(axes: "Axes", counts: ClassCounts) -> None:
    seen = counts.samples > 0
    recalls, classes = np.unique(100 * counts.right[seen] / counts.samples[seen], return_counts=True)
    edges = np.cumsum([0, *classes])
    axes.stairs(recalls, edges, fill=True, color="#2f79b5", zorder=2)
    axes.set(title="Every class's recall", xlabel="classes, weakest first", ylabel="recall (%)")
    axes.set(xlim=(0, max(edges[-1], 1)), ylim=(0, 100))
    axes.locator_params(nbins=5, integer=True)


def _mistakes(axes: "Axes", counts: ClassCounts) -> None:
    """Neighbouring classes share a cell, so the map's size does not grow with their number."""
    span = math.ceil(len(counts.names) / _MOST_CELLS)
    cells = np.zeros((math.ceil(len(counts.names) / span),) * 2)
    true, predicted, numbers = counts.wrong.T
    np.add.at(cells, (true // span, predicted // span), numbers)
    end, shown = len(cells) * span - 0.5, np.ma.masked_equal(cells, 0)
    image = axes.imshow(shown, "Reds", vmin=0, vmax=max(cells.max(), 1), extent=(-0.5, end, end, -0.5))
    axes.figure.colorbar(image).ax.locator_params("y", nbins=5, integer=True)
    title = "Mistakes" + f", {span:,} classes to a cell" * (span > 1)
    axes.set(title=title, xlabel="predicted class", ylabel="true class")
    axes.locator_params(nbins=5, integer=True)
    axes.grid(False)


def _beside(axes: "Axes", row: int, text: str) -> None:
    axes.annotate(text, (1, row), (6, 0), axes.get_yaxis_transform(), "offset points", va="center")
