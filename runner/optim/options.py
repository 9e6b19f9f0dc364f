"""The settings of the `optimizer` and `scheduler` groups, and of `ema`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import NonNegative, Positive, PositiveInt, Probability, Scale, Share

Gamma = Annotated[float, Interval(gt=0, le=1000)]


@dataclass(frozen=True)
class ParamGroup:
    """Settings of their own for the parameters whose names match. Unset, a setting is the optimizer's."""

    match: str = ""
    lr: NonNegative | None = None
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None

    def __post_init__(self) -> None:
        if not self.match:
            raise UserError("Each of optimizer.param_groups needs a name to match, as in [{match:head,lr_scale:10}].")


@dataclass(frozen=True)
class OptimizerOptions:
    """What the runner reads for any optimizer."""

    kind: str = ""
    lr: NonNegative = 0.0
    decay_norms: bool = True  # whether weight decay applies to normalisation layers
    decay_biases: bool = True
    decay_tokens: bool = False  # and to what the model's `no_weight_decay()` lists, such as a ViT's class token
    param_groups: tuple[ParamGroup, ...] = ()  # a parameter goes to the first that matches


@dataclass(frozen=True)
class SgdOptions(OptimizerOptions):
    kind: Literal["sgd", "npu_fused_sgd"] = "sgd"
    lr: NonNegative = 0.1
    momentum: Share = 0.9
    nesterov: bool = False
    weight_decay: NonNegative = 5e-4

    def __post_init__(self) -> None:
        if self.nesterov and not self.momentum:
            raise UserError("optimizer.nesterov=true needs optimizer.momentum above 0.")


@dataclass(frozen=True)
class AdamOptions(OptimizerOptions):
    kind: Literal["adam", "adamw", "npu_fused_adam", "muon"] = "adam"
    lr: NonNegative = 1e-3
    betas: tuple[Share, ...] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0  # added to the gradient

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise UserError(f"optimizer.betas takes two numbers, such as [0.9,0.999], not {list(self.betas)}.")


@dataclass(frozen=True)
class AdamWOptions(AdamOptions):
    kind: Literal["adamw", "muon"] = "adamw"
    weight_decay: NonNegative = 0.01  # times lr, taken off the weights


@dataclass(frozen=True)
class MuonOptions(AdamWOptions):
    """`betas` and `eps` are for the parameters that go to AdamW."""

    kind: Literal["muon"] = "muon"
    lr: NonNegative = 0.02
    decay_norms: bool = False
    decay_biases: bool = False
    betas: tuple[Share, ...] = (0.9, 0.99)
    weight_decay: NonNegative = 0.1
    momentum: Share = 0.8
    nesterov: bool = True


@dataclass(frozen=True)
class WarmupOptions:
    kind: str = ""
    warmup_epochs: NonNegative = 0.0
    warmup_start: Probability = 0.01  # as a share of optimizer.lr, like final_factor
    per_epoch: bool = False  # the rate changes only between epochs
    follows: Literal["auto", "epochs", "compute"] = "auto"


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
    decay_share: Scale = 0.6  # the last part of the run, over which the rate falls linearly
    final_factor: Probability = 0.0


@dataclass(frozen=True)
class StepOptions(WarmupOptions):
    kind: Literal["step"] = "step"
    step_size: Positive = 30  # epochs
    gamma: Gamma = 0.1


@dataclass(frozen=True)
class MultiStepOptions(WarmupOptions):
    kind: Literal["multistep"] = "multistep"
    milestones: tuple[NonNegative, ...] = (30, 60, 80)  # epochs
    gamma: Gamma = 0.1

    def __post_init__(self) -> None:
        if list(self.milestones) != sorted(self.milestones):
            ordered = ",".join(f"{epoch:g}" for epoch in sorted(self.milestones))
            raise UserError(f"scheduler.milestones must be in order. Did you mean [{ordered}]?")


@dataclass(frozen=True)
class EmaOptions:
    decay: Share | None = None  # for each update; unset: no average is kept
    every: PositiveInt = 1  # steps between updates
    warmup_epochs: NonNegative = 0.0  # until then the average is a copy of the weights
