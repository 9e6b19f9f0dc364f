"""Everything that a checkpoint must hold for a run to go on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from runner.reporting.figures import Figures, Metric, objectives
from runner.sparse.stages import ModelState, Stage
from runner.training.mistakes import no_mistakes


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
    best: float | None = None  # the task's headline, for the best checkpoint
    val_samples: int | None = None
    history: list[Figures] = field(default_factory=list)  # the rows of metrics.csv
    tests: dict[int, Figures] = field(default_factory=dict)  # by stage
    sparsity_by_layer: dict[str, dict[str, int]] = field(default_factory=dict)  # of the latest real stage
    mistakes: Tensor = field(default_factory=no_mistakes)  # on training images
    start: Figures = field(default_factory=dict)  # of the starting weights, if the run has scored them
    best_by: str | None = None  # the column that chooses the best checkpoint; None: the headline
    best_row: Figures = field(default_factory=dict)  # of that checkpoint; epoch 0 is the starting weights
    stale_epochs: int = 0  # since then, of those that could have been the best
    # Of a run with time=: the clock, over all its processes, and each stage's steps before they were fitted to it.
    seconds: float = 0.0
    planned_steps: list[int] = field(default_factory=list)

    def has_stalled(self, patience: int | None) -> bool:
        return patience is not None and self.stale_epochs >= patience and not self.tally.batches

    def has_ended(self, stage: Stage, patience: int | None) -> bool:
        """Whether `stage`, the present one, is over."""
        return (self.stage_step == stage.steps and not self.tally.batches) or self.has_stalled(patience)

    def beats(self, row: Figures, rival: Figures, metrics: Sequence[Metric]) -> bool:
        """Whether an epoch's row is better than another's. A tie goes to the lower loss."""
        # Five classes have no top-5, for one.
        key = self.best_by if self.best_by and row.get(self.best_by) is not None else metrics[0].key
        if row[key] == rival.get(key):
            return row["val_loss"] < rival.get("val_loss", -math.inf)
        bar, smaller_is_better = rival.get(key), objectives(metrics)[key]
        return bar is None or math.isnan(bar) or (row[key] < bar if smaller_is_better else row[key] > bar)

    def choose(self, row: Figures, headline: Metric) -> None:
        """Makes an epoch the best. Where the moving average was what chose it, that is its model."""
        self.best = row.get(self.best_by) if self.best_by == f"ema_{headline.key}" else None
        self.best = row[headline.key] if self.best is None else self.best
        self.best_row = row | {headline.key: self.best}

    @property
    def is_at_best(self) -> bool:
        """Whether the state is that of the best epoch's end."""
        return not self.tally.batches and self.best_row.get("epoch") == self.epoch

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
