"""curves.png: a run's curves, each stage in its own colour."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.reporting.figures import Figures, Metric
from runner.reporting.logger import StageOutline
from runner.reporting.plotting import colours, picture, time_unit
from runner.utils import units

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 60
_JUMPING = ("params", "images_per_second")  # these change at a growth, and not over the epoch after it
_STAR: dict[str, Any] = {"marker": "*", "color": "black", "markersize": 11, "linestyle": ""}
_CROSS: dict[str, Any] = {"marker": "x", "color": "black", "markersize": 7, "linestyle": ""}
_HOLLOW: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "markersize": 7}


def draw_curves(
    path: Path,
    outline: Sequence[StageOutline],
    history: Sequence[Figures],
    headline: Metric,
    summary: Figures,
    reference: Mapping[int, Figures],
) -> None:
    """`summary` is empty until the run ends."""
    palette, at_entry = colours(len(outline)), f"{headline.key}_after_change"
    stages = {stage: [*rows] for stage, rows in itertools.groupby(range(len(history)), lambda at: history[at]["stage"])}
    epochs = [row["epoch"] for row in history]
    seconds = list(itertools.accumulate(row["train_seconds"] for row in history))
    unit, unit_name = time_unit(seconds[-1])
    growths = [at for at, row in enumerate(history) if at and row[f"{headline.key}_before_change"] is not None]
    is_short = len(history) <= _MOST_MARKERS

    def plot(axes: "Axes", name: str, xs: Sequence[float] = epochs, **style: Any) -> None:
        ys = [row[name] for row in history]
        style = {"markersize": 3.5, "linewidth": 1.5 if is_short else 0.9} | style
        for stage, rows in stages.items():
            marker = "o" if is_short or len(rows) == 1 else ""
            axes.plot([xs[at] for at in rows], [ys[at] for at in rows], color=palette[stage], marker=marker, **style)
            if rows[0]:
                axes.axvline(xs[rows[0] - 1], color="0.6", linestyle="--", linewidth=0.6, zorder=1)
        for at in growths:  # a grown stage's line starts at its boundary
            start, lead_in = ys[at] if name in _JUMPING else ys[at - 1], style
            if name == headline.key and history[at][at_entry] is not None:
                start, lead_in = history[at][at_entry], style | _HOLLOW | {"markevery": [0]}
            axes.plot(xs[at - 1 : at + 1], [start, ys[at]], color=palette[history[at]["stage"]], **lead_in)
        axes.set_xlabel("epoch" if xs is epochs else f"training time ({unit_name})")
        axes.locator_params(nbins=6)
        axes.locator_params("x", integer=xs is epochs, min_n_ticks=1)
        axes.grid(False, axis="x")

    with picture(path, 15, 7.4) as figure:
        (by_epoch, by_time, loss), (rate, size, speed) = figure.subplots(2, 3, gridspec_kw={"hspace": 0.38})
        is_pruned = any(row["sparsity"] for row in history)
        plot(by_epoch, headline.key)
        by_epoch.set_title(f"Validation {headline.axis_title}")
        plot(by_time, headline.key, [second / unit for second in seconds])
        by_time.set(title=f"Validation {headline.axis_title} against time", xlim=(0, None))
        plot(loss, "val_loss", linestyle=":", markersize=2)
        plot(loss, "train_loss")
        loss.set_title("Loss: training (solid) and validation (dotted)")
        plot(rate, "lr")
        rate.set_title("Learning rate at each epoch's end")
        rate.yaxis.set_major_formatter("{x:.3g}")
        plot(size, "sparsity" if is_pruned else "params")
        size.set_title(f"Sparsity, of {history[-1]['params']:,} parameters" if is_pruned else "Parameters")
        plot(speed, "images_per_second")
        speed.set_title(f"{'Images' if history[-1]['image_size'] else 'Samples'} a second")
        for axes in (speed,) if is_pruned else (speed, size):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
            axes.yaxis.set_major_formatter(lambda value, _: units.si(value))
        if is_pruned:
            size.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")

        if reached := {epoch: theirs for epoch, theirs in reference.items() if epoch <= epochs[-1]}:
            for axes, name in ((by_epoch, headline.key), (loss, "train_loss")):
                axes.plot(list(reached), [theirs.get(name, math.nan) for theirs in reached.values()], **_CROSS)
            rate.plot([], label="the reference run", **_CROSS)
        if before := summary.get("before"):
            for axes in (by_epoch, by_time):
                axes.axhline(before[headline.key], color="0.3", linestyle=":", linewidth=1)
            rate.plot([], color="0.3", linestyle=":", linewidth=1, label="the starting weights")
        if (best := summary.get("best_epoch")) is not None:
            by_epoch.plot(best, summary[headline.key], **_STAR)
            by_time.plot(seconds[epochs.index(best)] / unit if best in epochs else 0, summary[headline.key], **_STAR)
            rate.plot([], label="the result", **_STAR)

        for stage in stages:  # empty lines, for the legend
            rate.plot([], color=palette[stage], linewidth=3, label=f"{stage}: {outline[stage].name}")
        if any(history[at][at_entry] is not None for at in growths):
            rate.plot([], color="0.3", linestyle="", label="just after a growth", **_HOLLOW)
        figure.legend(loc="lower center", bbox_to_anchor=(0.5, 0.91), ncols=6)
