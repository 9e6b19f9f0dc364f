"""The `model` group's settings."""

from dataclasses import dataclass
from typing import Literal

from runner.bounds import Count, PositiveInt
from runner.errors import UserError


@dataclass(frozen=True)
class ConvNetOptions:
    kind: Literal["convnet"] = "convnet"
    width: PositiveInt = 64
    blocks: PositiveInt = 4


@dataclass(frozen=True)
class QuickNetOptions:
    kind: Literal["quicknet"] = "quicknet"
    width: PositiveInt = 64
    blocks: Count = 1


@dataclass(frozen=True)
class ResNet20Options:
    kind: Literal["resnet20"] = "resnet20"
    depth: PositiveInt = 20
    width: PositiveInt = 16

    def __post_init__(self) -> None:
        nearest = 6 * max(1, round((self.depth - 2) / 6)) + 2
        if self.depth != nearest:
            raise UserError(f"model.depth={self.depth} is not of the form 6n+2. Did you mean {nearest}?")


@dataclass(frozen=True)
class TorchvisionOptions:
    kind: Literal["torchvision"] = "torchvision"
    name: str | None = None

    def __post_init__(self) -> None:
        if not self.name:
            raise UserError("model=torchvision needs a classifier's name, such as model.name=mobilenet_v2.")
