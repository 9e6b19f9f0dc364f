"""curves.png: a run's curves, each stage in its own colour."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from runner.reporting.canvas import colours, picture, time_unit
from runner.reporting.figures import Figures, Metric
from runner.reporting.logger import StageOutline
from runner.utils import units

_LEGEND_COLUMNS = 6
_MOST_MARKERS = 60
_JUMPING = ("params", "images_per_second")  # these change at a growth, and not over the epoch after it
_HOLLOW: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "markersize": 7}


def draw_curves(path: Path, outline: Sequence[StageOutline], history: Sequence[Figures], headline: Metric) -> None:
    palette, at_entry = colours(len(outline)), f"{headline.key}_after_change"
    stages = [record["stage"] for record in history]
    epochs = [float(record["epoch"]) for record in history]
    seconds = list(itertools.accumulate(record["train_seconds"] for record in history))
    unit, unit_name = time_unit(seconds[-1])
    times = [second / unit for second in seconds]
    pruned = any(record["sparsity"] for record in history)
    growths = [at for at, record in enumerate(history) if at and record[at_entry] is not None]

    def panel(axes: Axes, title: str, name: str, xs: Sequence[float] = epochs, **style: Any) -> None:
        ys = [record[name] for record in history]
        _plot_by_stage(axes, xs, ys, stages, palette, style)
        for at in growths:  # a grown stage's line starts at its boundary
            lead_in = {**style, "marker": "", "color": palette[stages[at]], "linewidth": _line_width(len(xs))}
            start = ys[at] if name in _JUMPING else ys[at - 1]
            if name == headline.key:
                start, lead_in = history[at][at_entry], {**lead_in, **_HOLLOW, "markevery": [0]}
            axes.plot(xs[at - 1 : at + 1], [start, ys[at]], **lead_in)
        axes.set(title=title, xlabel="epoch" if xs is epochs else f"training time ({unit_name})")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=xs is epochs, min_n_ticks=1))
        axes.locator_params(axis="y", nbins=6)

    handles = [
        Line2D([], [], color=palette[stage], linewidth=3, label=f"{stage}: {outline[stage].name}")
        for stage in sorted(set(stages))
    ]
    if growths:
        handles.append(Line2D([], [], color="0.3", linestyle="", label="just after a growth", **_HOLLOW))
    legend_rows = math.ceil(len(handles) / _LEGEND_COLUMNS)
    height = 6.6 + 0.2 * legend_rows
    with picture(path, 12.5, height) as figure:
        margins = {"left": 0.055, "right": 0.985, "bottom": 0.5 / height, "top": 6.15 / height}
        grid = figure.subplots(2, 3, gridspec_kw={**margins, "hspace": 0.38, "wspace": 0.2})
        (by_epoch, by_time, loss), (rate, size, speed) = grid
        panel(by_epoch, f"Validation {headline.axis_title}", headline.key)
        panel(by_time, f"Validation {headline.axis_title} against time", headline.key, times)
        by_time.set_xlim(left=0)
        panel(loss, "", "val_loss", linestyle=":", marker="")
        panel(loss, "Loss: training (solid) and validation (dotted)", "train_loss")
        panel(rate, "Learning rate at each epoch's end", "lr")
        if pruned:
            panel(size, f"Sparsity, of {history[-1]['params']:,} parameters", "sparsity")
            size.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            panel(size, "Parameters", "params")
        panel(speed, f"{'Images' if history[-1]['image_size'] else 'Samples'} a second", "images_per_second")
        for axes in (speed,) if pruned else (speed, size):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: units.si(value)))
        figure.legend(handles=handles, loc="upper center", ncols=min(len(handles), _LEGEND_COLUMNS))


def _plot_by_stage(
    axes: Axes,
    xs: Sequence[float],
    ys: Sequence[float],
    stages: Sequence[int],
    palette: Sequence[Any],
    style: dict[str, Any],
) -> None:
    sparse = len(xs) <= _MOST_MARKERS
    style = {"marker": "o" if sparse else "", "markersize": 3.5, "linewidth": _line_width(len(xs)), **style}
    boundaries = []
    for stage, members in itertools.groupby(range(len(xs)), key=stages.__getitem__):
        first, *rest = members
        span = slice(first, first + len(rest) + 1)
        axes.plot(
            xs[span], ys[span], color=palette[stage], **(style if rest else {**style, "marker": style["marker"] or "."})
        )
        if first:
            boundaries.append(xs[first - 1])
    across = axes.get_xaxis_transform()
    axes.vlines(boundaries, 0, 1, transform=across, colors="0.6", linestyles="--", linewidth=0.6, zorder=1)
    axes.grid(False, axis="x")


def _line_width(points: int) -> float:
    return 1.5 if points <= _MOST_MARKERS else 0.9
