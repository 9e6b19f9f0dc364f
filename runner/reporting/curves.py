"""curves.png: a run's curves, each stage in its own colour."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from runner.reporting import units
from runner.reporting.canvas import colours, picture, time_unit
from runner.reporting.records import EpochRecord, StageOutline

_LEGEND_COLUMNS = 6
_MOST_MARKERS = 60


def draw_curves(path: Path, outline: Sequence[StageOutline], history: Sequence[EpochRecord]) -> None:
    palette = colours(len(outline))
    stages = [record.stage for record in history]
    epochs = [float(record.epoch) for record in history]
    seconds = list(itertools.accumulate(record.train_seconds for record in history))
    unit, unit_name = time_unit(seconds[-1])
    times = [second / unit for second in seconds]
    pruned = any(record.sparsity for record in history)

    def panel(axes: Axes, title: str, name: str, xs: Sequence[float] = epochs, **style: Any) -> None:
        _plot_by_stage(axes, xs, [getattr(record, name) for record in history], stages, palette, style)
        axes.set(title=title, xlabel="epoch" if xs is epochs else f"training time ({unit_name})")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=xs is epochs, min_n_ticks=1))
        axes.locator_params(axis="y", nbins=5)

    reached = sorted(set(stages))
    legend_rows = math.ceil(len(reached) / _LEGEND_COLUMNS)
    height = 6.6 + 0.2 * legend_rows
    with picture(path, 12.5, height) as figure:
        margins = {"left": 0.055, "right": 0.985, "bottom": 0.5 / height, "top": 6.15 / height}
        grid = figure.subplots(2, 3, gridspec_kw={**margins, "hspace": 0.38, "wspace": 0.2})
        (by_epoch, by_time, loss), (rate, size, speed) = grid
        panel(by_epoch, "Validation accuracy (%)", "val_acc1")
        panel(by_time, "Validation accuracy (%) against time", "val_acc1", times)
        _mark_growths(by_epoch, epochs, history, palette)
        _mark_growths(by_time, times, history, palette)
        panel(loss, "", "val_loss", linestyle=":", marker="")
        panel(loss, "Loss: training (solid) and validation (dotted)", "train_loss")
        panel(rate, "Learning rate at each epoch's end", "lr")
        if pruned:
            panel(size, f"Sparsity, of {history[-1].params:,} parameters", "sparsity")
            size.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            panel(size, "Parameters", "params")
        panel(speed, "Images a second", "images_per_second")
        for axes in (speed,) if pruned else (speed, size):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: units.si(value)))
        handles = [Line2D([], [], color=palette[i], linewidth=3, label=f"{i}: {outline[i].name}") for i in reached]
        figure.legend(handles=handles, loc="upper center", ncols=min(len(reached), _LEGEND_COLUMNS))


def _plot_by_stage(
    axes: Axes,
    xs: Sequence[float],
    ys: Sequence[float],
    stages: Sequence[int],
    palette: Sequence[Any],
    style: dict[str, Any],
) -> None:
    sparse = len(xs) <= _MOST_MARKERS
    style = {"marker": "o" if sparse else "", "markersize": 3.5, "linewidth": 1.5 if sparse else 0.9, **style}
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


def _mark_growths(axes: Axes, xs: Sequence[float], history: Sequence[EpochRecord], palette: Sequence[Any]) -> None:
    """Starts a grown stage's line at the accuracy just after the growth, which shows any dip."""
    for index, record in enumerate(history):
        if index and record.val_acc1_after_change is not None:
            ys = record.val_acc1_after_change, record.val_acc1
            style: dict[str, Any] = {"marker": "o", "markevery": [0], "markerfacecolor": "none", "markersize": 6}
            axes.plot(xs[index - 1 : index + 1], ys, color=palette[record.stage], **style)
