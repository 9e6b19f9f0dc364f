"""The settings of `sparse=channels`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import NonNegative, PositiveInt


@dataclass(frozen=True)
class ChannelsOptions:
    kind: Literal["channels"] = "channels"
    speedup: Annotated[float, Interval(gt=1)] | None = None  # how many times faster the model must run, as measured
    runtime: Literal["onnxruntime", "torch"] = "onnxruntime"  # that measures it: on the CPU, or on the run's device
    timed_batch: PositiveInt = 1
    flops: Annotated[float, Interval(gt=0, lt=1)] | None = None  # or the share of the FLOPs to keep; with neither, 0.5
    score: Literal["taylor", "magnitude"] = "taylor"  # what ranks channels; taylor is their effect on the loss
    score_batches: PositiveInt = 16  # for the Taylor score and the refit, before each cut
    refit: bool = True  # a layer that loses inputs makes up for them with those that it keeps
    cuts: Annotated[int, Interval(ge=1, le=100)] = 1  # each takes the same share of what is left
    start_epoch: NonNegative | None = None  # unset: at once from weights=, else after a quarter of the run
    end_epoch: NonNegative | None = None  # of the last of several cuts; unset: fitted to the run
    width_multiple: PositiveInt | Literal["auto"] = "auto"  # auto: 16, or less where the layer or `flops` needs it
    exclude: tuple[str, ...] = ()  # layers that keep their output channels, by name or wildcard

    @property
    def share(self) -> float:
        """Of the starting model's time or FLOPs, to keep at most."""
        return 1 / self.speedup if self.speedup else self.flops or 0.5

    def __post_init__(self) -> None:
        if self.speedup and self.flops:
            raise UserError("sparse.speedup and sparse.flops are two ways to say how much to cut. Give only one.")
        if not self.speedup and (self.runtime, self.timed_batch) != ("onnxruntime", 1):
            raise UserError("sparse.runtime and sparse.timed_batch are for timing a cut. Add sparse.speedup=2.")
        if self.cuts == 1 and self.end_epoch is not None:
            raise UserError("sparse.end_epoch is for the last of several cuts. Set sparse.start_epoch or sparse.cuts.")
        if self.start_epoch is not None and self.end_epoch is not None and self.start_epoch >= self.end_epoch:
            raise UserError(
                f"sparse.start_epoch={self.start_epoch:g} must be before sparse.end_epoch={self.end_epoch:g}."
            )
