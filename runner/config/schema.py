"""Every setting, with its type and limits. Each package keeps its own group's options."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from runner.bounds import Bounds, Count, Positive, PositiveInt, Probability
from runner.data.options import DatasetOptions
from runner.hardware.options import AdamOptions, AmpOptions, DeviceOptions, SgdOptions
from runner.models.options import ConvNetOptions, FixedModelOptions, ResNet20Options, TorchvisionOptions
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.pruning.options import LotteryOptions, PruneOptions
from runner.training.options import (
    ConstantOptions,
    DecayOptions,
    EmaOptions,
    MultiStepOptions,
    StepOptions,
)
from runner.weights.options import ExportOptions


@dataclass(frozen=True)
class DenseOptions:
    kind: Literal["none"] = "none"

    def check_budget(self, epochs: int | None) -> None:
        """Any budget will do."""


@dataclass(frozen=True)
class UserClass:
    """A group's `_target_`, with the group's other keys as its arguments."""

    target: str
    arguments: dict[str, Any]
    optional: tuple[str, ...] = ()  # passed only if the class names them


GROUPS = ("model", "dataset", "optimizer", "scheduler", "amp", "device", "sparse")


@dataclass(frozen=True)
class Config:
    model: ConvNetOptions | ResNet20Options | FixedModelOptions | TorchvisionOptions
    dataset: DatasetOptions
    optimizer: SgdOptions | AdamOptions
    scheduler: DecayOptions | StepOptions | MultiStepOptions | ConstantOptions
    amp: AmpOptions
    device: DeviceOptions
    sparse: DenseOptions | GrowthOptions | PruneOptions | LotteryOptions
    ema: EmaOptions = field(default_factory=EmaOptions)
    export: ExportOptions = field(default_factory=ExportOptions)

    mode: Literal["train", "eval", "plan", "export"] = "train"
    resume: str | None = None
    weights: str | None = None
    epochs: Count = 6
    steps: Count | None = None
    start_epoch: Count = 0
    batch_size: PositiveInt = 64
    accumulate: PositiveInt = 1
    clip_grad_norm: Positive | None = None
    label_smoothing: Probability = 0.0
    seed: Annotated[int, Bounds(at_least=0, below=2**32)] = 0
    workers: Count | None = None
    devices: PositiveInt = 1
    sync_batchnorm: bool = False
    compile: bool = False
    checkpoint_every: Positive | None = None
    log_every: PositiveInt = 50
    limit_train_batches: PositiveInt | None = None
    limit_val_batches: PositiveInt | None = None
    objective: Literal[
        "val_acc1", "best_acc1", "ema_val_acc1", "val_acc5", "val_loss", "train_seconds", "train_flops"
    ] = "val_acc1"
    config_dir: str | None = None

    # By group. Such a group's options above then hold only the keys that the runner reads for any class.
    user_classes: dict[str, UserClass] = field(default_factory=dict)
