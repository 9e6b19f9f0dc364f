"""Compares runs: a table with its verdict, results.csv and results.png."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runner.reporting.figures import Metric
from runner.reporting.plotting import colours, fonts_for, picture, time_unit
from runner.reporting.ranking import Group, headlines, is_within_noise, objective_of, ranked_groups
from runner.reporting.results import SWEEP_FILE, RunResult
from runner.reporting.tables import MASKS_NOTE, as_text, csv_text, format_table, printable, shortened
from runner.utils import units
from runner.utils.files import write_atomically

_SUMMARY_COLUMNS = (
    *("status", "val_acc1", "val_acc5", "val_loss", "best_acc1", "ema_val_acc1", "test_acc1", "val_samples", "params"),
    *("sparsity", "epochs", "steps", "train_seconds", "train_flops", "skipped_steps", "peak_memory_bytes"),
    *("device", "amp", "amp_dtype", "world_size", "error"),
)
_WIDEST_SETTINGS = 50  # letters, over all their columns
_LONGEST_LABEL = 60


def compare(runs: Sequence[RunResult], folder: Path) -> str:
    """Writes results.csv and results.png into `folder`, and returns the text to show."""
    objective, metrics = objective_of(runs), headlines(runs)
    groups = ranked_groups(runs, objective)
    names, settings_left_out = _name_columns(groups)
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / "results.csv"]
    write_atomically(files[0], _results_csv(runs, folder))
    verdict, commands, tied = _verdict(groups, objective)
    ranks = ["1=" if group in tied else str(at + 1) for at, group in enumerate(groups)]
    if any(metrics[0].key in row for run in runs for row in run.metrics):
        files.append(folder / "results.png")
        _draw(files[1], groups, names, ranks, metrics[0], verdict)

    columns = names | _figure_columns(groups, objective, metrics) | ({"rank": ranks} if tied else {})
    lines = list(settings_left_out)
    if any(len(group.runs) > 1 for group in groups):
        lines.append("Figures are the mean +- the standard deviation over seeds. Time is training time.")
    if any(run.figure("sparsity") for run in runs):
        lines.append(MASKS_NOTE)
    for run in runs:
        if run.status == "failed":
            lines.append(f"Failed: {run.folder.name}: {' '.join(str(run.summary.get('error')).split())}")
        elif count := run.figure("val_trained_on"):
            lines.append(f"Flattered: {run.folder.name} was trained on {count:,} of its validation samples.")
    lines += [*verdict, *commands, *(f"Wrote {path}" for path in files)]
    table = format_table(list(columns), list(zip(*columns.values(), strict=True)))
    return "\n".join([table, "", *map(printable, lines)])


def _name_columns(groups: Sequence[Group]) -> tuple[dict[str, list[str]], list[str]]:
    """The columns that tell the rows apart. Settings that are too wide for the table come as lines to put under it."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    settings = {key: [_shown(group.settings.get(key)) for group in groups] for key in keys}
    fits = sum(max(map(len, (key, *cells))) for key, cells in settings.items()) <= _WIDEST_SETTINGS
    paths = [run.folder.resolve() for group in groups for run in group.runs]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    completed = [str(group.settings) for group in groups if group.status == "completed"]
    if fits and (root / SWEEP_FILE).is_file() and len(set(completed)) == len(completed):
        return settings, []
    folders = [
        str(group.runs[0].folder.resolve().relative_to(root)) + f" (+{len(group.runs) - 1})" * (len(group.runs) > 1)
        for group in groups
    ]
    column = {"folder": [shortened(name, _LONGEST_LABEL) for name in folders]}
    if fits:
        return column | settings, []
    typed = (" ".join(f"{key}={_shown(value)}" for key, value in group.settings.items()) for group in groups)
    return column, [*(f"{name}: {text}" for name, text in zip(folders, typed, strict=True) if text), ""]


def _figure_columns(groups: Sequence[Group], objective: str, metrics: Sequence[Metric]) -> dict[str, list[str]]:
    columns = {"seeds": [_seeds(group) for group in groups]}
    if any(group.status != "completed" for group in groups):
        columns["status"] = [group.status for group in groups]
    figures: dict[str, tuple[str, Callable[[float], str]]] = {
        objective: (objective, "{:.2f}".format if "acc" in objective else "{:.4f}".format),
        **{
            f"{split}_{metric.name}": (f"{split} {metric.short_title}", metric.number)
            for metric in metrics
            for split in ("val", "test")
        },
        "train_seconds": ("time", units.duration),
        "train_flops": ("FLOPs", units.si),
        "sparsity": ("sparsity", "{:.1%}".format),
        "params": ("params", "{:,.0f}".format),
    }
    for name, (title, show) in figures.items():
        cells = []
        for group in groups:
            mean, spread = group.statistic(name) or (None, None)
            if mean is None or (mean == 0 and name in ("train_seconds", "train_flops")):  # refused, or only scored
                cells.append(units.MISSING)
            else:
                cells.append(f"{show(mean)} +- {show(spread)}" if spread else show(mean))
        if set(cells) != {units.MISSING}:
            columns[title] = cells
    return columns


def _verdict(groups: Sequence[Group], objective: str) -> tuple[list[str], list[str], list[Group]]:
    """The sentences, the line with the first row's command, and the groups that share the first place."""
    first = groups[0]
    if len(groups) == 1 or first.status != "completed":
        return [], [], []
    rivals = [group for group in groups[1:] if group.status == "completed" and group.has_leak == first.has_leak]
    first_row = [f"First row: {_command(first)}"]
    if first.runs[0].summary.get("val_is_test"):
        return ["No run is named best, because these are test scores. Add dataset.val_fraction=0.1 to choose."], [], []
    if any(group.runs[0].scored_on != first.runs[0].scored_on for group in rivals):
        return ["No run is named best, because they were not all scored on the same data."], first_row, []
    lead = _lead(first, rivals[0], objective) if rivals else []
    if tied := [group for group in rivals if is_within_noise(first, group, objective)]:
        line = f"No clear best: the {len(tied) + 1} rows ranked 1= are within noise of the first. More seeds may tell."
        return [*lead, line], first_row, [first, *tied]
    caveat = "Each row is one run, so another seed may change the order. Try seed=0,1,2."
    is_one_seed = rivals and all(len(group.runs) == 1 for group in groups)
    return [*lead, *([caveat] if is_one_seed else [])], [f"Best: {_command(first)}"], []


def _lead(first: Group, second: Group, objective: str) -> list[str]:
    one, two = first.statistic(objective), second.statistic(objective)
    return [f"The first row leads the second by {abs(one[0] - two[0]):.3g} in {objective}."] if one and two else []


def _draw(
    path: Path,
    groups: Sequence[Group],
    names: dict[str, list[str]],
    ranks: list[str],
    headline: Metric,
    verdict: list[str],
) -> None:
    """The score against training time, under the verdict. The legend numbers the table's rows."""
    drawn = []
    for at, group in enumerate(groups):
        if any(headline.key in row for run in group.runs for row in run.metrics):
            parts = (f"{key}=" * (key != "folder") + cells[at] for key, cells in names.items() if cells[at] != "-")
            label = shortened(printable(" ".join(parts)), _LONGEST_LABEL) or "all runs"
            drawn.append(
                (group, f"{ranks[at]}  {label}" if group.status == "completed" else f"{label} ({group.status})")
            )
    palette = colours(10)
    del palette[7]  # its grey is for the rows that the legend does not name
    labels = [label for _, label in drawn[: len(palette)]]
    if unnamed := len(drawn) - len(labels):
        labels.append(f"{unnamed} more")
    unit, unit_name = time_unit(max(run.figure("train_seconds") or 0 for group, _ in drawn for run in group.runs))
    with picture(path, 13, 4.8, fonts_for("".join(labels))[0]) as figure:
        curves, ends = figure.subplots(1, 2, gridspec_kw={"wspace": 0.16})
        handles = []
        for at, (group, _) in enumerate(drawn):
            style: Any = {"color": palette[at] if at < len(palette) else "0.75", "zorder": 3 - at / len(drawn)}
            for run in group.runs:
                times = list(itertools.accumulate(row.get("train_seconds", 0) / unit for row in run.metrics))
                scores = [row.get(headline.key, math.nan) for row in run.metrics]
                dashes = "-o" if group.status == "completed" else "--o"
                [line] = curves.plot(times, scores, dashes, markevery=slice(-1, None), lw=1.1, ms=4, **style)
            handles.append(line)
            seconds, score = group.statistic("train_seconds"), group.statistic(headline.key)
            if group.status == "completed" and seconds and score:
                ends.errorbar(seconds[0] / unit, score[0], score[1] or 0, (seconds[1] or 0) / unit, "o", **style)
        figure.suptitle("\n".join(verdict), x=0.125, y=0.95, ha="left", va="bottom")
        curves.set_title("During training, a line a run")
        ends.set_title("At the end: mean and spread over seeds")
        for axes in (curves, ends):
            axes.set(xlabel=f"training time ({unit_name})", ylabel=f"validation {headline.axis_title}")
            axes.set_xlim(0, axes.get_xlim()[1] * 1.03)
        figure.legend(handles[: len(labels)], labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2)


def _results_csv(runs: Sequence[RunResult], folder: Path) -> str:
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    figures = [f"summary.{name}" if name in keys else name for name in _SUMMARY_COLUMNS]
    scores = (name for run in runs for name in run.summary if re.match("(val|test|best|ema)_", name))
    others = [name for name in dict.fromkeys(scores) if name not in _SUMMARY_COLUMNS]
    rows: list[list[object]] = [["folder", *keys, *figures, "overrides", *others]]
    for run in runs:
        path, base = run.folder.resolve(), folder.resolve()
        rows.append(
            [
                path.relative_to(base) if path.is_relative_to(base) else path,
                *(run.settings.get(key) for key in keys),
                *(run.summary.get(name) for name in _SUMMARY_COLUMNS),
                shlex.join(run.overrides),
                *map(run.summary.get, others),
            ]
        )
    return csv_text([as_text(cell) for cell in row] for row in rows)


def _command(group: Group) -> str:
    run = group.runs[0]
    overrides = [override for override in run.overrides if len(group.runs) == 1 or not override.startswith("seed=")]
    flags = ["--config-dir", str(run.config["config_dir"])] if run.config.get("config_dir") else []
    if "search" in run.settings:  # or the command would start the search again
        flags.append("--run")
    return shlex.join(["python", "-m", "runner", *flags, *overrides])


def _seeds(group: Group) -> str:
    seeds = [units.MISSING if run.seed is None else str(run.seed) for run in group.runs]
    return ",".join(seeds) if len(seeds) <= 5 else f"{len(seeds)} runs"


def _shown(value: Any) -> str:
    if value is None:
        return units.MISSING
    return f"{value:.5g}" if isinstance(value, float) else str(value)
