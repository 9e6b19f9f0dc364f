"""The settings of `sparse=channels`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import NonNegative, PositiveInt


@dataclass(frozen=True)
class ChannelsOptions:
    kind: Literal["channels"] = "channels"
    flops: Annotated[float, Interval(gt=0, lt=1)] = 0.5
    score: Literal["taylor", "magnitude"] = "taylor"
    score_batches: PositiveInt = 16
    cuts: Annotated[int, Interval(ge=1, le=100)] = 1
    start_epoch: NonNegative | None = None
    end_epoch: NonNegative | None = None
    width_multiple: PositiveInt | Literal["auto"] = "auto"
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.cuts == 1 and self.end_epoch is not None:
            raise UserError("sparse.end_epoch is for the last of several cuts. Set sparse.start_epoch or sparse.cuts.")
        if self.start_epoch is not None and self.end_epoch is not None and self.start_epoch >= self.end_epoch:
            raise UserError(
                f"sparse.start_epoch={self.start_epoch:g} must be before sparse.end_epoch={self.end_epoch:g}."
            )
