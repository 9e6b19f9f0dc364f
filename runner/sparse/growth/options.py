"""The options of `sparse=width`, `sparse=depth`, `sparse=compound` and `sparse=resolution`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import Positive, PositiveInt, Scale

Init = Literal["preserve", "copy", "pairs"]

# Each stage's part of the budget in a run that has neither `epochs_each_stage` nor `full_share`.
# With another number of stages, the last keeps its part and the others split the rest evenly.
DEFAULT_SHARES = (0.25, 0.55, 0.2)

_PER_STAGE = ("epochs_each_stage", "widths", "depths", "image_sizes", "batch_sizes", "lr_scales")


@dataclass(frozen=True)
class GrowthOptions:
    kind: Literal["width", "depth", "compound", "resolution"] = "width"
    # Each list has an entry for every stage. Unset, it follows from the kind and from `full_share`.
    epochs_each_stage: tuple[int, ...] | None = None  # the last may be -1, for the remaining epochs
    widths: tuple[Scale, ...] | None = None  # shares of the channels, ending at 1
    depths: tuple[Scale, ...] | None = None  # shares of the repeated blocks, ending at 1
    image_sizes: tuple[PositiveInt | Scale, ...] | None = None  # heights in pixels, or shares that end at 1
    batch_sizes: tuple[PositiveInt, ...] | None = None
    lr_scales: tuple[Positive, ...] | None = None
    last_epoch_share: Scale = 1.0  # the part of the run's last epoch to train
    width_multiple: PositiveInt | Literal["auto"] = "auto"  # channels round up to a multiple of this
    init: Init = "preserve"  # how new units start: with the outputs unchanged, as copies, or in pairs that cancel
    rescale: bool = False  # old weights, for their new fan-in, where a BatchNorm undoes it
    cohort_lr: bool = False  # a rate for each stage's new weights, in proportion to their norm
    full_share: Annotated[float, Interval(gt=0, lt=1)] | None = 0.6  # of the budget, at full size
    shrink: Literal["resize", "crop"] = "resize"  # how an image gets smaller: all of it coarser, or a random window
    rewarm: Positive | None = None  # new weights warm up to this many times the rate, then return to it
    rewarm_epochs: Positive = 1.0
    grow_heads: bool = True  # attention whose heads cannot change in size grows their number
    keep_head_size: bool = False  # all attention does
    keep_stem: bool = True  # the convolutions that open a residual network are not repeated blocks
    shrink_trained: bool = False  # the first stage may cut down a model that comes trained

    def __post_init__(self) -> None:
        lengths = self._list_lengths()
        for key, length in lengths.items():
            if length < 2:
                raise UserError(f"sparse.{key} needs an entry for each of two or more stages; sparse=none has one.")
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"sparse.{key} has {length}" for key, length in lengths.items())
            raise UserError(f"Each list needs one entry a stage, but {found}.")
        if self.epochs_each_stage is not None:
            *early, last = self.epochs_each_stage
            if min(early) < 1 or (last < 1 and last != -1):
                raise UserError(
                    f"sparse.epochs_each_stage={list(self.epochs_each_stage)}: each entry must be 1 or more, "
                    "except that the last may be -1 for the remaining epochs."
                )
        for key, scales in (("widths", self.widths), ("depths", self.depths), ("image_sizes", self.image_shares)):
            if scales is not None and (scales[-1] != 1 or list(scales) != sorted(scales)):
                raise UserError(f"sparse.{key}={list(scales)} must never fall and must end at 1, the full model.")

    def _list_lengths(self) -> dict[str, int]:
        return {key: len(getattr(self, key)) for key in _PER_STAGE if getattr(self, key) is not None}

    @property
    def image_shares(self) -> tuple[float, ...] | None:
        return self.image_sizes if self.image_sizes and min(self.image_sizes) < 1 else None

    @property
    def stage_count(self) -> int | None:
        """The number of stages the user's lists ask for; None when it is ours to choose."""
        return next(iter(self._list_lengths().values()), None)

    @property
    def shares(self) -> tuple[float, ...]:
        """Of the budget, for each of the stages that there are when no list is given."""
        return DEFAULT_SHARES if self.full_share is None else (1 - self.full_share, self.full_share)

    @property
    def paces_by_compute(self) -> bool:
        """Whether `scheduler.follows=auto` means compute. A schedule spelled out in epochs keeps to epochs."""
        return self.epochs_each_stage is None and self.full_share is not None

    @property
    def multiples(self) -> tuple[int, ...]:
        """What channel counts round up to: the first of these at which the model shrinks."""
        if self.width_multiple != "auto":
            return (self.width_multiple,)
        return (8, 4, 2, 1) if self.epochs_each_stage is None else (1,)

    def check_budget(self, epochs: int | None) -> None:
        """Raises UserError if the stages do not fit `epochs`, which is None when the budget is in steps."""
        if epochs is None:
            return
        if self.epochs_each_stage is None:
            if self.stage_count is not None and epochs < self.stage_count:
                raise UserError(f"epochs={epochs} is too few for the {self.stage_count} stages that sparse lists.")
            return
        *early, last = self.epochs_each_stage
        given = f"sparse.epochs_each_stage={list(self.epochs_each_stage)}"
        if last == -1 and sum(early) >= epochs:
            raise UserError(
                f"{given} leaves none of epochs={epochs} for the full model. "
                f"Set epochs to {sum(early) + 1} or more, or shorten the stages."
            )
        if last != -1 and sum(early) + last != epochs:
            raise UserError(
                f"{given} sums to {sum(early) + last}, but epochs={epochs}. "
                "Make them equal, or end the list with -1 for the remaining epochs."
            )
