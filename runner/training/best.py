"""Which epoch's model is the best."""

import math
from collections.abc import Sequence

from runner.reporting.figures import Figures, Metric, objectives
from runner.training.state import Progress


def deciding_figure(objective: str | None, metrics: Sequence[Metric], has_ema: bool) -> str:
    """The column of metrics.csv that stands for `objective`. Test data never chooses, and nor can a cost."""
    headline = metrics[0].key
    if objective == f"ema_{headline}" and has_ema:
        return objective
    split, _, name = (objective or "").partition("_")
    return f"val_{name}" if split in ("val", "test") and name != "samples" else headline


def improves(value: float, bar: float | None, smaller_is_better: bool) -> bool:
    return bar is None or math.isnan(bar) or (value < bar if smaller_is_better else value > bar)


def beats_best(row: Figures, progress: Progress, metrics: Sequence[Metric]) -> bool:
    headline = metrics[0].key
    # Five classes have no top-5, for one.
    key = progress.best_by if progress.best_by and row.get(progress.best_by) is not None else headline
    best = progress.best_row or {headline: progress.best}  # a run that was taken over brings only its score
    return improves(row[key], best.get(key), objectives(metrics)[key])


def is_at_best(progress: Progress, headline: Metric) -> bool:
    """Whether the state is that of the best epoch's end."""
    if progress.tally.batches or not progress.history:
        return False
    if progress.best_row:
        return progress.best_row["epoch"] == progress.epoch
    return progress.best == progress.history[-1][headline.key]
