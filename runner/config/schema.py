"""Every setting, with its type, its limits and its one default. Each package keeps its own group's options."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval

from runner.data.options import DatasetOptions
from runner.hardware.options import AmpOptions, DeviceOptions
from runner.optim.options import EmaOptions, OptimizerOptions, WarmupOptions
from runner.utils.bounds import Count, Positive, PositiveInt, Probability, Resumable
from runner.utils.units import seconds_in
from runner.utils.user_classes import UserClass
from runner.weights.options import ExportOptions

CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True)
class EarlyStoppingOptions:
    patience: PositiveInt | None = None  # epochs without a better objective; unset: train to the end


@dataclass(frozen=True)
class ReferencePoint:
    """Where a run that is known to end well stood after an epoch."""

    epoch: PositiveInt = 1
    train_loss: float | None = None
    score: float | None = None  # the task's headline, on the validation split


@dataclass(frozen=True)
class CheckOptions:
    only: tuple[str, ...] | str = ()  # names, their first parts or wildcards; none: every check


@dataclass(frozen=True)
class Config:
    # Each group's field holds the settings of the option chosen, as runner/config/groups.py lists them.
    model: Any
    dataset: DatasetOptions
    optimizer: Resumable[OptimizerOptions]
    scheduler: Resumable[WarmupOptions]
    amp: Resumable[AmpOptions]
    device: Resumable[DeviceOptions]
    sparse: Any
    task: Any
    logger: Resumable[Any]

    mode: Literal["train", "eval", "plan", "export", "predict", "check"] = "train"
    resume: Resumable[str | None] = None  # a run folder, a checkpoint or a sweep's folder
    weights: str | None = None  # a file to evaluate, export or start from
    inputs: str | None = None  # mode=predict: an image, or a folder of them at any depth

    # conf/config.yaml has `auto` for some of these. Their defaults here are what they are without a preset.
    preset: Literal["auto", "scratch", "finetune", "recovery", "none"] = "none"
    epochs: Resumable[Count] = 6
    steps: Resumable[Count | None] = None  # a budget in optimizer steps, instead of epochs
    time: Resumable[float | str | None] = None  # a budget on the clock, instead of either: 90s, 20m, 8h
    start_epoch: Count = 0  # epochs to count as done, to take over another tool's run from weights=
    batch_size: PositiveInt = 64  # samples in an optimizer step, over all ranks
    accumulate: Resumable[PositiveInt] = 1  # micro-batches in a step
    clip_grad_norm: Resumable[Positive | None] = None
    label_smoothing: Resumable[Probability] = 0.0
    freeze: Resumable[tuple[str, ...] | str] = ()  # by name or wildcard; "!name" makes an exception
    freeze_norm_stats: Resumable[bool] = False  # BatchNorm trains on its stored statistics, and leaves them so
    seed: Annotated[int, Interval(ge=0, lt=2**32)] = 0
    ema: EmaOptions = field(default_factory=EmaOptions)
    early_stopping: Resumable[EarlyStoppingOptions] = field(default_factory=EarlyStoppingOptions)
    objective: Resumable[str | None] = None  # chooses the best checkpoint and ranks a sweep; unset: the headline
    reference: Resumable[tuple[ReferencePoint, ...]] = ()  # shown beside the run's own figures

    workers: Resumable[Annotated[int, Interval(ge=0, le=4096)] | None] = None  # of each rank; unset: its cores
    devices: Resumable[Annotated[int, Interval(ge=1, le=256)]] = 1  # processes on this machine
    sync_batchnorm: Resumable[bool] = False
    compile: Resumable[bool | CompileMode] = False
    capture: Resumable[bool | Literal["auto"]] = "auto"  # on a card: record each stage's step once, and replay it

    checkpoint_every: Resumable[Positive | None] = None  # minutes between saves within an epoch
    log_every: Resumable[PositiveInt] = 50  # steps between points of the loss curve, each a host sync
    limit_train_batches: PositiveInt | None = None  # in an epoch, for trial runs
    limit_val_batches: Resumable[PositiveInt | None] = None
    config_dir: Resumable[str | None] = None  # where a user's classes are imported from; --config-dir sets it
    export: Resumable[ExportOptions] = field(default_factory=ExportOptions)
    check: CheckOptions = field(default_factory=CheckOptions)

    # By group. Such a group's options above then hold only the keys that the runner reads for any class.
    user_classes: dict[str, UserClass] = field(default_factory=dict)

    @property
    def seconds(self) -> float | None:
        return None if self.time is None else seconds_in(self.time)

    @property
    def frozen(self) -> tuple[str, ...]:
        return (self.freeze,) if isinstance(self.freeze, str) else self.freeze

    @property
    def asks_to_choose(self) -> bool:
        """Whether the run needs scores that it may act on, which a test split's are not."""
        return self.early_stopping.patience is not None or self.objective not in (None, "val_acc1")

    @property
    def is_pretrained(self) -> bool:
        return getattr(self.model, "pretrained", False)

    @property
    def origin(self) -> str | None:
        """Where the starting weights come from, if not from the seed."""
        return self.weights or (f"the published {self.model.name}" if self.is_pretrained else None)
