"""The settings of `sparse=prune`, `sparse=lottery` and `sparse=rigl`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import Count, NonNegative, PositiveInt, Scale, Share

Scope = Literal["global", "layer"]
Rate = Annotated[float, Interval(gt=0, lt=1)]

_DEFAULT_SPARSITY = 0.9


@dataclass(frozen=True)
class PruneOptions:
    kind: Literal["prune"] = "prune"
    sparsity: Share = _DEFAULT_SPARSITY  # the final share of prunable weights at zero
    schedule: Literal["gradual", "one_shot"] = "gradual"  # gradual is a cubic ramp
    start_epoch: NonNegative | None = None  # unset, these two are fitted to the run
    end_epoch: NonNegative | None = None
    updates: PositiveInt = 100  # prunings along the ramp
    scope: Scope = "global"  # one threshold, or the same share of each layer
    pattern: str | None = None  # N:M keeps N of every M inputs, and so sets the sparsity
    exclude: tuple[str, ...] = ()  # layers that stay dense, by name or wildcard

    def __post_init__(self) -> None:
        if self.schedule == "one_shot" and self.end_epoch is not None:
            raise UserError("sparse.end_epoch does not apply to sparse.schedule=one_shot; set sparse.start_epoch.")
        if self.start_epoch is not None and self.end_epoch is not None and self.start_epoch > self.end_epoch:
            raise UserError(f"sparse.start_epoch={self.start_epoch:g} is after sparse.end_epoch={self.end_epoch:g}.")
        agrees = math.isclose(self.sparsity, self.final_sparsity, abs_tol=1e-3)
        if not agrees and self.sparsity != _DEFAULT_SPARSITY:
            raise UserError(
                f"sparse.pattern={self.pattern} fixes the sparsity at {self.final_sparsity:g}; "
                f"leave out sparse.sparsity={self.sparsity:g}."
            )

    @property
    def n_of_m(self) -> tuple[int, int] | None:
        if self.pattern is None:
            return None
        match = re.fullmatch(r"([0-9]{1,4}):([0-9]{1,4})", self.pattern)
        if not match or not 0 < int(match[1]) < int(match[2]):
            raise UserError(f"sparse.pattern={self.pattern} must be N:M, N weights kept of every M, such as 2:4.")
        return int(match[1]), int(match[2])

    @property
    def final_sparsity(self) -> float:
        pattern = self.n_of_m
        return self.sparsity if pattern is None else 1 - pattern[0] / pattern[1]

    def check_budget(self, epochs: int | None) -> None:
        for key, epoch in (("end_epoch", self.end_epoch), ("start_epoch", self.start_epoch)):
            if epochs is not None and epoch is not None and epoch > epochs:
                raise UserError(
                    f"sparse.{key}={epoch:g} is past the end of the run (epochs={epochs}). "
                    f"Raise epochs, or set sparse.{key}=null to fit the schedule to the run."
                )


@dataclass(frozen=True)
class LotteryOptions:
    kind: Literal["lottery"] = "lottery"
    rounds: Annotated[int, Interval(ge=1, le=1000)] = 3  # prunings; round 0 is dense
    rate: Rate = 0.2  # the share of the survivors that each removes
    output_rate: Share | None = None  # another for the last layer
    scope: Scope = "global"
    exclude: tuple[str, ...] = ()
    rewind: Literal["weights", "lr"] = "weights"  # lr keeps the trained weights
    rewind_step: Count = 0  # of round 0
    reinit_rounds: tuple[PositiveInt, ...] = ()  # controls: these rounds' masks on new weights
    random_rounds: tuple[PositiveInt, ...] = ()  # controls: these rounds' masks, shuffled within each layer

    def __post_init__(self) -> None:
        if self.rewind == "lr" and self.rewind_step:
            raise UserError("sparse.rewind=lr keeps the trained weights, so leave out sparse.rewind_step.")

    def check_budget(self, epochs: int | None) -> None:
        if epochs == 0:
            raise UserError("sparse=lottery trains before each pruning, so epochs must be at least 1.")


@dataclass(frozen=True)
class LayerSparsity:
    """A sparsity of their own for the layers whose names match."""

    match: str = ""
    sparsity: Share | None = None

    def __post_init__(self) -> None:
        if not self.match or self.sparsity is None:
            raise UserError("Each of sparse.layers needs a name and a sparsity, as in [{match:head,sparsity:0.5}].")


@dataclass(frozen=True)
class RigLOptions:
    kind: Literal["rigl"] = "rigl"
    sparsity: Share = 0.9
    distribution: Literal["auto", "erk", "uniform", "magnitude"] = "auto"  # auto: erk, or magnitude from masked weights
    layers: tuple[LayerSparsity, ...] = ()
    exclude: tuple[str, ...] = ()
    regrow: Literal["gradient", "random", "none"] = "gradient"  # the other two are controls
    drop_fraction: Scale = 0.3  # of each layer's weights at first; it falls to 0 along a cosine
    every: PositiveInt | None = None  # steps between rewirings; unset: 100, or fewer in a short run
    until: Scale = 0.75  # the share of the run after which the masks are fixed
