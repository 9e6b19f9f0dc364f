"""The lines that end a training run: which model is its result, how sure its score is, and what has changed."""

import math
from typing import Any

from runner.reporting.figures import Figures, Metric
from runner.reporting.tables import format_table
from runner.utils import units

_Z = 1.96  # for 95% confidence
_WORTH_SAYING = 4  # points between the ends of an interval


def score_with_interval(metric: Metric, score: float, samples: int) -> str:
    """A share of few samples comes with Wilson's interval."""
    share, spread = min(max(score / 100, 0), 1), _Z**2 / samples
    middle = 100 * (share + spread / 2) / (1 + spread)
    half = 100 * math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    is_loose = metric.percent and 2 * half > _WORTH_SAYING
    return metric.show(score) + f" (likely between {middle - half:.0f} and {middle + half:.0f})" * is_loose


def outcome(summary: Figures, headline: Metric, noun: str) -> str:
    epoch, samples = summary["best_epoch"], summary["val_samples"]
    which = "the last model" if epoch in (None, summary["epochs"]) else f"the model of epoch {epoch}"
    split = "test" if summary["val_is_test"] else "validation"
    score = score_with_interval(headline, summary[headline.key], samples)
    line = f"{headline.title} {score} on {samples:,} {split} {noun}s"
    if (test := summary[f"test_{headline.name}"]) is not None:
        line += f", and {headline.show(test)} on the test split"
    if epoch == 0:
        return f"No epoch was better than the starting weights, so they are the result: {line}."
    lines = [f"The result is {which}: {line}."]
    if before := summary["before"]:
        lines.append(_before_and_after(before, summary, headline))
        if headline.best([summary[headline.key], before[headline.key]]) != summary[headline.key]:
            lines.append("It scores below the weights that it started from.")
    return "\n".join(lines)


def _before_and_after(before: Figures, after: Figures, headline: Metric) -> str:
    columns: dict[str, Any] = {headline.title: (headline.key, headline.show), "parameters": ("params", "{:,}".format)}
    columns["FLOPs"] = "flops", units.si
    if before["sparsity"] or after["sparsity"]:
        columns["sparsity"] = "sparsity", "{:.1%}".format
    models = {"before": before, "after": after}
    rows = [[name, *(show(figures[key]) for key, show in columns.values())] for name, figures in models.items()]
    return format_table(["", *columns], rows)
