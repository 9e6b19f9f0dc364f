"""Everything that a checkpoint must hold for a run to go on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from runner.reporting.figures import Figures, Metric, objectives
from runner.sparse.stages import ModelState, Stage


@dataclass
class EpochTally:
    """Running totals of the epoch under way."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0  # over steps with a finite loss, weighted by their samples
    loss_samples: int = 0
    figures: Figures = field(default_factory=dict)  # those of its row that are known at its start
    data_wait_seconds: float = 0.0  # a part of `seconds`


@dataclass
class Progress:
    stage: int = 0
    stage_step: int = 0
    step: int = 0
    epoch: int = 0  # finished and validated
    tally: EpochTally = field(default_factory=EpochTally)
    non_finite_streak: int = 0
    best: float | None = None  # of the task's headline
    val_samples: int | None = None
    history: list[Figures] = field(default_factory=list)  # the rows of metrics.csv
    tests: dict[int, Figures] = field(default_factory=dict)  # by stage
    sparsity_by_layer: dict[str, dict[str, int]] = field(default_factory=dict)  # of the latest real stage
    confusion: Tensor | None = None  # likewise, on the validation split
    best_by: str | None = None  # the column that chooses the best checkpoint; None: the headline
    best_row: Figures = field(default_factory=dict)  # of that checkpoint
    stale_epochs: int = 0  # since then, of those that could have been the best

    def has_stalled(self, patience: int | None) -> bool:
        return patience is not None and self.stale_epochs >= patience and not self.tally.batches

    def has_ended(self, stage: Stage, patience: int | None) -> bool:
        """Whether `stage`, the present one, is over."""
        return (self.stage_step == stage.steps and not self.tally.batches) or self.has_stalled(patience)

    def is_beaten_by(self, row: Figures, metrics: Sequence[Metric]) -> bool:
        """Whether an epoch's row is the best so far."""
        headline = metrics[0].key
        # Five classes have no top-5, for one.
        key = self.best_by if self.best_by and row.get(self.best_by) is not None else headline
        best = self.best_row or {headline: self.best}  # another tool's run brings only its score
        return improves(row[key], best.get(key), objectives(metrics)[key])

    def is_at_best(self, headline: Metric) -> bool:
        """Whether the state is that of the best epoch's end."""
        if self.tally.batches or not self.history:
            return False
        if self.best_row:
            return self.best_row["epoch"] == self.epoch
        return self.best == self.history[-1][headline.key]

    @property
    def train_seconds(self) -> float:
        return sum(row["train_seconds"] for row in self.history) + self.tally.seconds


@dataclass
class RunState:
    model: ModelState
    progress: Progress = field(default_factory=Progress)
    param_groups: list[dict[str, Any]] = field(default_factory=list)  # for readers; the config sets them on resume
    scaler: dict[str, Any] | None = None
    rng: list[dict[str, Any]] = field(default_factory=list)  # by rank


def deciding_figure(objective: str | None, metrics: Sequence[Metric], has_ema: bool) -> str:
    """The column of metrics.csv that stands for `objective`. Test data never chooses, and nor can a cost."""
    headline = metrics[0].key
    if objective == f"ema_{headline}" and has_ema:
        return objective
    split, _, name = (objective or "").partition("_")
    return f"val_{name}" if split in ("val", "test") and name != "samples" else headline


def improves(value: float, bar: float | None, smaller_is_better: bool) -> bool:
    return bar is None or math.isnan(bar) or (value < bar if smaller_is_better else value > bar)
