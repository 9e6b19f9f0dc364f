"""The settings of `mode=export`."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import Count, PositiveInt

Format = Literal["safetensors", "compact", "onnx", "onnx_int8", "torch_export"]
_FIRST_PER_CHANNEL_OPSET = 13


@dataclass(frozen=True)
class ExportOptions:
    formats: tuple[Format, ...] | None = None  # None: those of the first three that suit and are installed
    ema: bool = False  # the moving average of the weights, instead of the weights
    opset: Annotated[int, Interval(ge=9)] = 14  # the first with attention, and within what Ascend's ATC takes
    calibration_samples: PositiveInt = 512  # of the training split, for onnx_int8
    reduce_range: bool = True  # onnx_int8: 7-bit weights, whose sums cannot overflow on x86 processors without VNNI
    val_samples: Count | None = None  # to score each file on; None: as many as the model's cost allows

    def __post_init__(self) -> None:
        if self.formats is not None and not self.formats:
            raise UserError(f"export.formats is empty. Choose from {', '.join(get_args(Format))}, or leave it out.")
        if self.quantises and self.opset < _FIRST_PER_CHANNEL_OPSET:
            raise UserError(
                f"onnx_int8 has a scale for each channel, which export.opset={self.opset} cannot express. "
                f"Set export.opset to {_FIRST_PER_CHANNEL_OPSET} or more."
            )

    @property
    def quantises(self) -> bool:
        return "onnx_int8" in (self.formats or ())
