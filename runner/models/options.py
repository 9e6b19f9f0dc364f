"""The `model` group's settings."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import PositiveInt, Share


@dataclass(frozen=True)
class ConvNetOptions:
    kind: Literal["convnet"] = "convnet"
    width: PositiveInt = 64
    blocks: Annotated[int, Interval(ge=1, le=1000)] = 4


@dataclass(frozen=True)
class QuickNetOptions:
    kind: Literal["quicknet"] = "quicknet"
    width: PositiveInt = 32  # of the first group; the other two have three times that
    blocks: Annotated[int, Interval(ge=0, le=1000)] = 1  # after the first convolution of each group


@dataclass(frozen=True)
class LeNetOptions:
    kind: Literal["lenet300"] = "lenet300"
    leak: Share = 0.01  # the slope below zero; 0 is a plain ReLU


@dataclass(frozen=True)
class ResNet20Options:
    kind: Literal["resnet20"] = "resnet20"
    depth: Annotated[int, Interval(ge=1, le=6002)] = 20
    width: PositiveInt = 16  # of the first group

    def __post_init__(self) -> None:
        nearest = 6 * max(1, round((self.depth - 2) / 6)) + 2
        if self.depth != nearest:
            raise UserError(f"model.depth={self.depth} is not of the form 6n+2. Did you mean {nearest}?")


@dataclass(frozen=True)
class TorchvisionOptions:
    kind: Literal["torchvision"] = "torchvision"
    name: str | None = None
    pretrained: bool = False  # the publisher's weights and preprocessing

    def __post_init__(self) -> None:
        if not self.name:
            raise UserError("model=torchvision needs a classifier's name, such as model.name=mobilenet_v2.")


@dataclass(frozen=True)
class TimmOptions:
    kind: Literal["timm"] = "timm"
    name: str | None = None
    pretrained: bool = False

    def __post_init__(self) -> None:
        if not self.name:
            raise UserError("model=timm needs a classifier's name, such as model.name=resnet18.a1_in1k.")
