"""confusion.png: the whole matrix while its names fit, and beyond that the weakest classes by name."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from runner.reporting.canvas import fonts_for, picture, widest
from runner.reporting.tables import printable, shortened
from runner.reporting.tally import Tally

_MOST_IN_MATRIX = 20
_MOST_LISTED = 25
_MOST_CELLS = 100  # along a side of the overview
_LONGEST_NAME = 32


def draw(path: Path, tally: Tally, split: str) -> None:
    if len(tally.names) <= _MOST_IN_MATRIX:
        _draw_matrix(path, tally, split)
    else:
        _draw_weakest(path, tally, split)


class _Labels(dict[int, str]):
    """The names of some classes, as they can be drawn. One that cannot be told from the rest gets its number."""

    def __init__(self, tally: Tally, shown: Iterable[int]) -> None:
        texts = {index: shortened(printable(tally.names[index]), _LONGEST_NAME) for index in shown}
        self.fonts, undrawable = fonts_for("".join(texts.values()))
        drawn = {at: "".join("?" if each in undrawable else each for each in text) for at, text in texts.items()}
        uses = Counter(drawn.values())
        unclear = {index for index, text in drawn.items() if text != texts[index] or uses[text] > 1}
        super().__init__({index: f"{text} #{index}" if index in unclear else text for index, text in drawn.items()})
        self.note = "#: the class's place in classes.csv, from 0." * bool(unclear)
        self.note += "  ?: no installed font has the letter." * bool(undrawable)


def _draw_matrix(path: Path, tally: Tally, split: str) -> None:
    every = range(len(tally.names))
    labels = _Labels(tally, every)
    counts = np.zeros((len(every), len(every)), np.int64)
    counts[tally.pairs[:, 0], tally.pairs[:, 1]] = tally.pairs[:, 2]
    shares = counts / np.maximum(tally.samples, 1)[:, None]  # of each row, so that a rare class shows as clearly
    side = max(3.2, len(every) * max(0.36, 0.1 + widest([str(counts.max())])))
    names = widest(labels.values(), labels.fonts)
    slanted = names + 0.1 > side / len(every)
    left, bottom = names + 0.6, (0.72 * names if slanted else 0) + 0.85
    scores = [_recall(tally, index) for index in every]
    width, height = max(left + side + 0.3 + widest(scores), 6.2), bottom + side + 0.7
    with picture(path, width, height, labels.fonts) as figure:
        axes = _place(figure, left, bottom, side, side)
        colours = np.where(np.eye(len(every), dtype=bool), shares, -shares)
        axes.imshow(colours, cmap="RdBu", vmin=-1.15, vmax=1.15)
        for true, predicted, count in tally.pairs:
            ink = "white" if shares[true, predicted] > 0.65 else "black"
            axes.text(predicted, true, str(count), ha="center", va="center", color=ink)
        slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
        axes.set_xticks(every, list(labels.values()), **slant)
        axes.set_yticks(every, list(labels.values()))
        axes.set(xlabel="predicted class", ylabel="true class")
        axes.grid(False)
        _beside(axes, scores)
        _caption(figure, tally, split, "Colour is the share of the row: blue is right, red is wrong.", labels.note)


def _draw_weakest(path: Path, tally: Tally, split: str) -> None:
    weakest = tally.weakest(_MOST_LISTED)
    mistakes = [tally.mistakes(index, 2) for index in weakest]
    labels = _Labels(tally, [*weakest, *(other for row in mistakes for other, _ in row)])
    texts = [
        f"{tally.score(index)}; taken for " + ", ".join(f"{labels[other]} ({count:,})" for other, count in row)
        for index, row in zip(weakest, mistakes, strict=True)
    ]
    names = [labels[index] for index in weakest]
    left, bars, rows = widest(names, labels.fonts) + 0.3, 2.6, 0.21 * len(weakest)
    width = max(left + bars + 0.3 + max(widest(texts, labels.fonts), 4.5), 9)
    with picture(path, width, 4.6 + (rows + 0.95 if weakest else 0), labels.fonts) as figure:
        if weakest:
            axes = _place(figure, left, 4.55, bars, rows)
            _bars(axes, tally, weakest, mistakes)
            axes.set_yticks(range(len(weakest)), names)
            _beside(axes, texts)
        _recalls(_place(figure, 0.7, 0.75, width - 5.8, 2.9), tally)
        _overview(_place(figure, width - 4.2, 0.75, 3.6, 2.9), tally)
        failing = np.count_nonzero(tally.right < tally.samples)
        _caption(figure, tally, split, f"Classes with a mistake: {failing:,} of {len(tally.names):,}.", labels.note)


def _bars(axes: Axes, tally: Tally, weakest: list[int], mistakes: list[list[list[int]]]) -> None:
    samples, right = tally.samples[weakest], tally.right[weakest]
    commonest = np.array([row[0][1] for row in mistakes])
    parts = (("other mistakes", samples, "#f4b69c"), ("commonest mistake", right + commonest, "#c13639"))
    for label, end, colour in (*parts, ("right", right, "#2f79b5")):  # each is drawn over the one before
        axes.barh(range(len(weakest)), 100 * end / samples, color=colour, label=label)
    axes.set(xlim=(0, 100), ylim=(len(weakest) - 0.5, -0.5), xlabel="share of the class's samples (%)")
    axes.set_title("The weakest classes")
    axes.legend(loc="lower left", bbox_to_anchor=(1, 1), ncols=3, reverse=True, borderpad=0)
    axes.grid(False)


def _recalls(axes: Axes, tally: Tally) -> None:
    seen = tally.samples > 0
    recalls, classes = np.unique(100 * tally.right[seen] / tally.samples[seen], return_counts=True)
    edges = np.cumsum([0, *classes])
    axes.fill_between(np.repeat(edges, 2)[1:-1], np.repeat(recalls, 2), color="#2f79b5", lw=0, zorder=2)
    axes.set(title="Every class's recall", xlabel="classes, weakest first", ylabel="recall (%)")
    axes.set(xlim=(0, max(edges[-1], 1)), ylim=(0, 100))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _overview(axes: Axes, tally: Tally) -> None:
    """Neighbouring classes share a cell, so the matrix's size does not grow with their number."""
    size = len(tally.names)
    span = -(-size // _MOST_CELLS)
    cells = np.zeros((-(-size // span),) * 2)
    true, predicted, counts = tally.pairs[tally.pairs[:, 0] != tally.pairs[:, 1]].T
    np.add.at(cells, (true // span, predicted // span), counts)
    end = len(cells) * span - 0.5
    shown = np.ma.masked_equal(cells, 0)
    image = axes.imshow(shown, "Reds", vmin=0, vmax=max(cells.max(), 1), extent=(-0.5, end, end, -0.5))
    axes.figure.colorbar(image, ticks=MaxNLocator(5, integer=True))
    axes.set(title="Mistakes" + f", {span:,} classes to a cell" * (span > 1))
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.locator_params(nbins=5, integer=True)
    axes.grid(False)


def _recall(tally: Tally, index: int) -> str:
    samples = tally.samples[index]
    return f"{tally.score(index)} ({tally.right[index] / samples:.1%})" if samples else "no samples"


def _beside(axes: Axes, texts: list[str]) -> None:
    for row, text in enumerate(texts):
        axes.annotate(text, (1, row), (6, 0), axes.get_yaxis_transform(), "offset points", va="center")


def _caption(figure: Figure, tally: Tally, split: str, key: str, note: str) -> None:
    right, samples, inches = tally.right.sum(), tally.samples.sum(), figure.dpi_scale_trans
    title = f"{split.capitalize()} split: {right:,} of {samples:,} right"
    figure.text(0.15, figure.get_figheight() - 0.27, title, size=11, transform=inches)
    figure.text(0.15, figure.get_figheight() - 0.47, key, color="0.35", transform=inches)
    figure.text(0.15, 0.08, note, color="0.35", size=8, transform=inches)


def _place(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Axes placed in inches."""
    across, up = figure.get_size_inches()
    return figure.add_axes((left / across, bottom / up, width / across, height / up))
