"""The settings of the `optimizer` and `scheduler` groups, and of `ema`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import NonNegative, Positive, PositiveInt, Probability, Scale, Share

Gamma = Annotated[float, Interval(gt=0, le=1000)]


@dataclass(frozen=True)
class WarmupOptions:
    warmup_epochs: NonNegative = 0.0
    warmup_start: Probability = 0.01
    per_epoch: bool = False
    follows: Literal["auto", "epochs", "compute"] = field(default="epochs", kw_only=True)


@dataclass(frozen=True)
class ConstantOptions(WarmupOptions):
    kind: Literal["constant"] = "constant"


@dataclass(frozen=True)
class DecayOptions(WarmupOptions):
    kind: Literal["cosine", "linear"] = "cosine"
    final_factor: Probability = 0.0


@dataclass(frozen=True)
class PlateauOptions(WarmupOptions):
    kind: Literal["wsd"] = "wsd"
    decay_share: Scale = 0.6
    final_factor: Probability = 0.0


@dataclass(frozen=True)
class StepOptions(WarmupOptions):
    kind: Literal["step"] = "step"
    step_size: Positive = 30
    gamma: Gamma = 0.1


@dataclass(frozen=True)
class MultiStepOptions(WarmupOptions):
    kind: Literal["multistep"] = "multistep"
    milestones: tuple[NonNegative, ...] = (30, 60, 80)
    gamma: Gamma = 0.1

    def __post_init__(self) -> None:
        if list(self.milestones) != sorted(self.milestones):
            ordered = ",".join(f"{epoch:g}" for epoch in sorted(self.milestones))
            raise UserError(f"scheduler.milestones must be in order. Did you mean [{ordered}]?")


@dataclass(frozen=True)
class EmaOptions:
    decay: Share | None = None
    every: PositiveInt = 1
    warmup_epochs: NonNegative = 0.0


@dataclass(frozen=True)
class EarlyStoppingOptions:
    patience: PositiveInt | None = None
