"""What a run tells its reports. The field names are those of metrics.csv and summary.json."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["completed", "interrupted", "failed"]


@dataclass(frozen=True)
class EpochRecord:
    """A row of metrics.csv. Accuracies are percentages, and sparsity is a fraction of the prunable weights."""

    epoch: int  # from 1, over the whole run
    step: int  # optimizer steps so far, over the whole run
    stage: int  # from 0
    params: int
    sparsity: float
    lr: float  # of the epoch's last step
    train_loss: float
    val_loss: float
    val_acc1: float
    train_seconds: float  # this epoch, with data loading and stage changes, without validation
    val_acc5: float | None  # None with five classes or fewer
    images_per_second: float
    train_flops: float  # this epoch
    image_size: int
    batch_size: int
    loss_scale: float
    skipped_steps: int  # so far
    ema_val_acc1: float | None = None
    val_acc1_before_change: float | None = None  # these two are set in the first epoch after a growth
    val_acc1_after_change: float | None = None


@dataclass(frozen=True)
class StepRecord:
    """The mean training loss since the last record, sent every `log_every` steps."""

    step: int
    stage: int
    train_loss: float
    lr: float
    loss_scale: float


@dataclass(frozen=True)
class StageOutline:
    """A stage as planned, for the progress display."""

    name: str
    epochs: int
    steps: int
    flops: float  # over the whole stage; weighs the estimate of the time left


@dataclass(frozen=True)
class StageSummary:
    name: str
    epochs: int
    params: int
    sparsity: float
    val_acc1: float  # at the stage's end
    train_seconds: float
    train_flops: float
    best_val_acc1: float
    val_acc1_at_entry: float | None = None  # just after the growth
    test_acc1: float | None = None  # lottery rounds, each a result of its own, when `val_fraction` is above 0
    is_control: bool = False


@dataclass
class Summary:
    """summary.json. A figure that the run did not reach is None."""

    status: Status
    mode: str = "train"
    error: str | None = None
    val_acc1: float | None = None
    val_acc5: float | None = None
    val_loss: float | None = None
    val_samples: int | None = None
    best_acc1: float | None = None
    ema_val_acc1: float | None = None
    test_acc1: float | None = None
    params: int | None = None
    sparsity: float | None = None
    sparsity_by_layer: dict[str, dict[str, int]] = field(default_factory=dict)  # name -> weights, zeros
    epochs: int = 0
    steps: int = 0
    train_seconds: float = 0.0
    train_flops: float = 0.0
    skipped_steps: int = 0
    peak_memory_bytes: int | None = None
    stages: list[StageSummary] = field(default_factory=list)
    plan: list[dict[str, Any]] | None = None  # mode=plan: each stage's projection, and a dense run's
    dense_plan: dict[str, Any] | None = None
    device: str | None = None
    amp: str | None = None
    amp_dtype: str | None = None
    world_size: int = 1
    versions: dict[str, str] = field(default_factory=dict)
    hparams: dict[str, Any] = field(default_factory=dict)  # the same scalar settings for every run
