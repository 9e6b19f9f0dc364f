"""results.png: several runs' accuracy against training time."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.lines import Line2D

from runner.reporting.figures import Metric
from runner.reporting.plotting import colours, picture, time_unit
from runner.reporting.ranking import Group
from runner.reporting.tables import printable, shortened

_MOST_NAMED = 10
_LONGEST_LABEL = 80


def draw_tradeoff(path: Path, ranked: Sequence[Group], headline: Metric) -> None:
    groups = [group for group in ranked if any(run.metrics for run in group.runs)]
    palette = colours(_MOST_NAMED)
    del palette[7]  # its grey is for the unnamed
    named = min(len(groups), len(palette))
    unit, unit_name = time_unit(max(run.figure("train_seconds") or 0 for group in groups for run in group.runs))
    handles = [Line2D([], [], color=palette[at], marker="o", label=_label(groups[at])) for at in range(named)]
    if len(groups) > named:
        handles.append(Line2D([], [], color="0.75", marker="o", label=f"{len(groups) - named} more"))

    legend_height = 0.2 * -(-len(handles) // 2) + 0.15
    height = 4.6 + legend_height
    with picture(path, 11.5, height) as figure:
        margins = {"left": 0.06, "right": 0.985, "bottom": (0.5 + legend_height) / height, "top": 1 - 0.35 / height}
        curves, ends = figure.subplots(1, 2, gridspec_kw={**margins, "wspace": 0.16})
        for at, group in reversed(list(enumerate(groups))):  # the best is drawn last, on top
            colour = palette[at] if at < named else "0.75"
            completed = group.status == "completed"
            for run in group.runs:
                times = list(itertools.accumulate(row.get("train_seconds", 0) / unit for row in run.metrics))
                scores = [row.get(headline.key, float("nan")) for row in run.metrics]
                curves.plot(times, scores, "-o" if completed else "--o", color=colour, markevery=[-1], lw=1.1, ms=4)
            seconds, accuracy = group.statistic("train_seconds"), group.statistic(headline.key)
            if completed and seconds and accuracy:
                spread = {"xerr": (seconds[1] or 0) / unit, "yerr": accuracy[1] or 0}
                ends.errorbar(seconds[0] / unit, accuracy[0], **spread, fmt="o", color=colour, elinewidth=1.1)
        for axes, title in (
            (curves, "During training, a line a run"),
            (ends, "At the end: mean and spread over seeds"),
        ):
            axes.set(title=title, xlabel=f"training time ({unit_name})", ylabel=f"validation {headline.axis_title}")
            axes.set_xlim(0, axes.get_xlim()[1] * 1.03)
        figure.legend(handles=handles, loc="lower center", ncols=2)


def _label(group: Group) -> str:
    label = printable(" ".join(f"{key}={value}" for key, value in group.labels.items())) or "all runs"
    label = shortened(label, _LONGEST_LABEL)
    return label if group.status == "completed" else f"{label} ({group.status})"
