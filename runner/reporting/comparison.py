"""Compares runs: a table, results.csv and results.png."""

import re
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from runner.reporting.ranking import Group, headlines, objective_of, ranked_groups
from runner.reporting.results import RunResult
from runner.reporting.tables import MASKS_NOTE, as_text, csv_text, format_table, printable
from runner.utils import units
from runner.utils.files import write_atomically

RESULTS_FILE = "results.csv"
PLOT_FILE = "results.png"

_SUMMARY_COLUMNS = (
    *("status", "val_acc1", "val_acc5", "val_loss", "best_acc1", "ema_val_acc1", "test_acc1", "val_samples", "params"),
    *("sparsity", "epochs", "steps", "train_seconds", "train_flops", "skipped_steps", "peak_memory_bytes"),
    *("device", "amp", "amp_dtype", "world_size", "error"),
)


def compare(runs: Sequence[RunResult], folder: Path) -> str:
    """Writes results.csv and results.png into `folder`, and returns the text to show."""
    groups = ranked_groups(runs)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / RESULTS_FILE, results_csv(runs, folder))
    files = [folder / RESULTS_FILE]
    if any(run.metrics for run in runs):
        from runner.reporting.tradeoff import draw_tradeoff  # matplotlib is slow to load

        draw_tradeoff(folder / PLOT_FILE, groups, headlines(runs)[0])
        files.append(folder / PLOT_FILE)

    lines = [results_table(groups, objective_of(runs)), ""]
    if any(len(group.runs) > 1 for group in groups):
        lines.append("Figures are the mean +- the standard deviation over seeds. Time is training time.")
    if any(run.figure("sparsity") for run in runs):
        lines.append(MASKS_NOTE)
    for run in runs:
        if run.status == "failed":
            lines.append(printable(f"Failed: {run.folder.name}: {' '.join(str(run.summary.get('error')).split())}"))
        elif count := run.figure("val_trained_on"):
            lines.append(printable(f"Flattered: {run.folder.name} was trained on {count:,} of its validation samples."))
    if len(groups) > 1 and groups[0].status == "completed":
        lines.append(f"Best: {_command(groups[0])}")
    lines += [f"Wrote {printable(str(path))}" for path in files]
    return "\n".join(lines)


def results_table(groups: Sequence[Group], objective: str) -> str:
    columns = {key: [group.labels[key] for group in groups] for key in groups[0].labels}
    columns["seeds"] = [_seeds(group) for group in groups]
    if any(group.status != "completed" for group in groups):
        columns["status"] = [group.status for group in groups]
    figures: dict[str, tuple[str, Callable[[float, float | None], str]]] = {
        objective: (objective, partial(_with_spread, "{:.2f}".format if "acc" in objective else "{:.4f}".format)),
        **{
            f"{split}_{metric.name}": (f"{split} {metric.short_title}", partial(_with_spread, metric.number))
            for metric in headlines([run for group in groups for run in group.runs])
            for split in ("val", "test")
        },
        "train_seconds": ("time", lambda mean, spread: _with_spread(units.duration, mean, spread)),
        "train_flops": ("FLOPs", lambda mean, spread: _with_spread(units.si, mean, spread or None)),
        "sparsity": ("sparsity", lambda mean, spread: _with_spread("{:.1%}".format, mean, spread or None)),
        "params": ("params", lambda mean, _: f"{mean:,.0f}"),
    }
    for name, (title, show) in figures.items():
        statistics = [group.statistic(name) for group in groups]
        if name in ("train_seconds", "train_flops"):  # a run that was refused, or only scored, has none to show
            statistics = [statistic if statistic and statistic[0] else None for statistic in statistics]
        if any(statistics):
            columns[title] = [show(*statistic) if statistic else units.MISSING for statistic in statistics]
    return format_table(list(columns), list(zip(*columns.values(), strict=True)))


def results_csv(runs: Sequence[RunResult], folder: Path) -> str:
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
    return printable(shlex.join(["python", "-m", "runner", *flags, *overrides]))


def _seeds(group: Group) -> str:
    seeds = [units.MISSING if run.seed is None else str(run.seed) for run in group.runs]
    return ",".join(seeds) if len(seeds) <= 5 else f"{len(seeds)} runs"


def _with_spread(show: Callable[[float], str], mean: float, spread: float | None) -> str:
    return show(mean) if spread is None else f"{show(mean)} +- {show(spread)}"
