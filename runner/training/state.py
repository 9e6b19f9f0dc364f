"""Everything that a checkpoint must hold for a run to go on."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from runner.reporting.figures import Figures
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
