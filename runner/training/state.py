"""Everything that a checkpoint must hold for a run to go on."""

from dataclasses import dataclass, field
from typing import Any

from runner.reporting.records import EpochRecord
from runner.sparse.stages import ModelState


@dataclass
class EpochTally:
    """Running totals of the epoch under way."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0  # over steps with a finite loss, weighted by their samples
    loss_samples: int = 0
    val_acc1_before_change: float | None = None
    val_acc1_after_change: float | None = None


@dataclass
class Progress:
    stage: int = 0
    stage_step: int = 0
    step: int = 0
    epoch: int = 0  # finished and validated
    tally: EpochTally = field(default_factory=EpochTally)
    non_finite_streak: int = 0
    best_acc1: float | None = None
    val_samples: int | None = None
    history: list[EpochRecord] = field(default_factory=list)
    test_acc1: dict[int, float] = field(default_factory=dict)  # by stage
    sparsity_by_layer: dict[str, dict[str, int]] = field(default_factory=dict)  # of the latest real stage

    @property
    def train_seconds(self) -> float:
        return sum(record.train_seconds for record in self.history) + self.tally.seconds


@dataclass
class RunState:
    model: ModelState
    progress: Progress = field(default_factory=Progress)
    param_groups: list[dict[str, Any]] = field(default_factory=list)  # for readers; the config sets them on resume
    scaler: dict[str, Any] | None = None
    rng: list[dict[str, Any]] = field(default_factory=list)  # by rank
