"""The settings of `mode=export`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError

Format = Literal["safetensors", "compact", "onnx"]


@dataclass(frozen=True)
class ExportOptions:
    formats: tuple[Format, ...] | None = None  # None: each format that suits the model and is installed
    ema: bool = False  # the moving average of the weights, instead of the weights
    opset: Annotated[int, Interval(ge=9)] = 14  # the first with attention, and within what Ascend's ATC takes

    def __post_init__(self) -> None:
        if self.formats is not None and not self.formats:
            raise UserError("export.formats is empty. Choose from safetensors, compact and onnx, or leave it out.")
