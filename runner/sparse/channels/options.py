"""The settings of `sparse=channels`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import NonNegative, PositiveInt


@dataclass(frozen=True)
class ChannelsOptions:
    kind: Literal["channels"] = "channels"
    flops: Annotated[float, Interval(gt=0, lt=1)] = 0.5  # the share of the forward FLOPs to keep, at most
    score: Literal["taylor", "magnitude"] = "taylor"  # what ranks channels; taylor is their effect on the loss
    score_batches: PositiveInt = 16  # that the Taylor score is taken on, before each cut
    cuts: Annotated[int, Interval(ge=1, le=100)] = 1  # each takes the same share of what is left
    start_epoch: NonNegative | None = None  # unset: at once from weights=, else after a quarter of the run
    end_epoch: NonNegative | None = None  # of the last of several cuts; unset: fitted to the run
    width_multiple: PositiveInt | Literal["auto"] = "auto"  # auto: 16, or less where the target needs it
    exclude: tuple[str, ...] = ()  # layers that keep their output channels, by name or wildcard

    def __post_init__(self) -> None:
        if self.cuts == 1 and self.end_epoch is not None:
            raise UserError("sparse.end_epoch is for the last of several cuts. Set sparse.start_epoch or sparse.cuts.")
        if self.start_epoch is not None and self.end_epoch is not None and self.start_epoch >= self.end_epoch:
            raise UserError(
                f"sparse.start_epoch={self.start_epoch:g} must be before sparse.end_epoch={self.end_epoch:g}."
            )
