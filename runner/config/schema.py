"""Every setting, with its type and limits. Each package keeps its own group's options."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval

from runner.data.options import DatasetOptions
from runner.hardware.options import AmpOptions, DeviceOptions, OptimizerOptions
from runner.optim.options import EarlyStoppingOptions, EmaOptions, WarmupOptions
from runner.utils.bounds import Count, Positive, PositiveInt, Probability
from runner.utils.user_classes import UserClass
from runner.weights.options import ExportOptions


@dataclass(frozen=True)
class CheckOptions:
    only: tuple[str, ...] | str = ()  # names, their first parts or wildcards; none: every check


@dataclass(frozen=True)
class Config:
    # Each group's field holds the settings of the option chosen, as runner/config/groups.py lists them.
    model: Any
    dataset: DatasetOptions
    optimizer: OptimizerOptions
    scheduler: WarmupOptions
    amp: AmpOptions
    device: DeviceOptions
    sparse: Any
    task: Any
    logger: Any
    ema: EmaOptions = field(default_factory=EmaOptions)
    export: ExportOptions = field(default_factory=ExportOptions)

    mode: Literal["train", "eval", "plan", "export", "predict", "check"] = "train"
    resume: str | None = None
    weights: str | None = None
    epochs: Count = 6
    steps: Count | None = None
    start_epoch: Count = 0
    batch_size: PositiveInt = 64
    accumulate: PositiveInt = 1
    clip_grad_norm: Positive | None = None
    label_smoothing: Probability = 0.0
    seed: Annotated[int, Interval(ge=0, lt=2**32)] = 0
    workers: Count | None = None
    devices: Annotated[int, Interval(ge=1, le=256)] = 1
    sync_batchnorm: bool = False
    compile: bool | Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = False
    checkpoint_every: Positive | None = None
    log_every: PositiveInt = 50
    limit_train_batches: PositiveInt | None = None
    limit_val_batches: PositiveInt | None = None
    objective: str | None = None
    config_dir: str | None = None
    inputs: str | None = field(default=None, kw_only=True)
    freeze: tuple[str, ...] | str = field(default=(), kw_only=True)
    early_stopping: EarlyStoppingOptions = field(default_factory=EarlyStoppingOptions, kw_only=True)
    check: CheckOptions = field(default_factory=CheckOptions, kw_only=True)

    # By group. Such a group's options above then hold only the keys that the runner reads for any class.
    user_classes: dict[str, UserClass] = field(default_factory=dict)

    @property
    def frozen(self) -> tuple[str, ...]:
        return (self.freeze,) if isinstance(self.freeze, str) else self.freeze

    @property
    def is_pretrained(self) -> bool:
        return getattr(self.model, "pretrained", False)

    @property
    def origin(self) -> str | None:
        """Where the starting weights come from, if not from the seed."""
        return self.weights or (f"the published {self.model.name}" if self.is_pretrained else None)
