"""Checks what the wrappers and the callbacks are given."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from runner.errors import UserError, suggest
from runner.sparse.growth.options import GrowthOptions
from runner.utils.typed import checked, convert_fields

log = logging.getLogger(__name__)
Count = Literal["forward", "optimizer"]

_SHARED_WITH_THE_RUNNER = (
    *("widths", "depths", "width_multiple", "init", "rescale", "rewarm", "rewarm_epochs"),
    *("grow_heads", "keep_head_size", "keep_stem", "shrink_trained"),
)


@dataclass(frozen=True)
class Settings:
    options: GrowthOptions
    count: Count = "forward"

    @classmethod
    def checked(cls, kind: Any, epochs_each_stage: Any, keywords: Mapping[str, Any]) -> "Settings":
        _check_epochs(epochs_each_stage)
        known = (*_SHARED_WITH_THE_RUNNER, "count")
        for key in keywords:
            if key not in known:
                raise TypeError(f"Growth has no option {key}. {suggest(key, known)}")
        shared = {key: keywords[key] for key in keywords if key != "count"}
        epochs = (*map(int, epochs_each_stage[:-1]), -1)
        try:
            kind = checked(Literal["width", "depth"], kind, "kind")
            options = GrowthOptions(kind, epochs, **convert_fields(GrowthOptions, shared))
        except UserError as error:
            raise UserError(str(error).replace("; sparse=none has one", "").replace("sparse.", "")) from None
        return cls(options, checked(Count, keywords.get("count", "forward"), "count"))

    def stage_starts(self, steps_per_epoch: int) -> list[int]:
        early = (self.options.epochs_each_stage or ())[:-1]
        return [int(steps_per_epoch * epochs) for epochs in itertools.accumulate(early, initial=0)]


def check_type(name: str, value: Any, types: Any, wanted: str) -> None:
    if not isinstance(value, types) or isinstance(value, bool):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}.")


def check_steps_per_epoch(steps_per_epoch: Any) -> None:
    check_type("steps_per_epoch", steps_per_epoch, Integral, "an int")
    if steps_per_epoch < 1:
        raise UserError(f"steps_per_epoch must be 1 or more, not {steps_per_epoch}.")


def _check_epochs(epochs_each_stage: Any) -> None:
    check_type("epochs_each_stage", epochs_each_stage, list | tuple, "a list or tuple")
    if any(not isinstance(epochs, Integral) or isinstance(epochs, bool) for epochs in epochs_each_stage):
        raise TypeError(f"epochs_each_stage must hold ints, not {epochs_each_stage}.")
    if len(epochs_each_stage) < 2 or min(epochs_each_stage[:-1]) < 1 or epochs_each_stage[-1] < -1:
        raise UserError(
            f"epochs_each_stage={list(epochs_each_stage)} needs two or more entries of 1 or more; the last may be -1."
        )


class TrainerSettings:
    """A callback's, whose trainer counts the steps and may know the length of an epoch."""

    def __init__(
        self, kind: str, epochs_each_stage: Any, steps_per_epoch: int | None, keywords: dict[str, Any]
    ) -> None:
        Settings.checked(kind, epochs_each_stage, {})  # so that the arguments are checked in their order
        if steps_per_epoch is not None:
            check_steps_per_epoch(steps_per_epoch)
        if keywords.get("count", "optimizer") != "optimizer":
            raise UserError("A callback counts optimizer steps, as its trainer does. Leave count out.")
        self.settings = Settings.checked(kind, epochs_each_stage, keywords | {"count": "optimizer"})
        self._steps_per_epoch = steps_per_epoch

    def steps_per_epoch(self, trainers: int | None, total_steps: float) -> int:
        steps = self._steps_per_epoch or trainers
        if not steps:
            raise UserError("The training data has no length, so give GrowthCallback a steps_per_epoch.")
        if 0 < total_steps <= (last := self.settings.stage_starts(steps)[-1]):
            log.warning(
                "Training ends after %d steps, and the model reaches its full size only after %d.", total_steps, last
            )
        return steps
