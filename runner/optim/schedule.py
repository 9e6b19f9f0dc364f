"""The learning rate, as a function of progress through the data, so that a stage may change the batch size."""

import itertools
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from runner.errors import UserError
from runner.optim.options import DecayOptions, MultiStepOptions, PlateauOptions, StepOptions, WarmupOptions
from runner.training.timeline import Span

log = logging.getLogger(__name__)

# (epochs done, epochs in all) -> a factor on the configured rate
Curve = Callable[[float, float], float]
_LEAST_USEFUL_SHARE = 0.05
_POINTS = 200  # of a stage, at which the rate is sampled


@dataclass(frozen=True)
class Schedule:
    options: WarmupOptions
    curve: Curve

    def at(self, span: Span, stage_step: float) -> float:
        """The factor for the step that follows so many of the stage's."""
        spent = span.spent if self.options.follows == "compute" else None
        return self.factor(span.schedule_position(stage_step), span.schedule_epochs, spent)

    def shares(self, spans: list[Span]) -> list[float]:
        """Each stage's part of the learning rate, summed over the run's epochs."""
        sums = []
        for span in spans:
            stage = span.stage
            steps = (stage.steps * (point + 0.5) / _POINTS for point in range(_POINTS))
            sums.append(
                sum(self.at(span, step) for step in steps) * stage.lr_scale * stage.steps / span.steps_per_epoch
            )
        return [each / (sum(sums) or 1) for each in sums]

    def warn_of_waste(self, spans: list[Span]) -> None:
        if (warmup := self.options.warmup_epochs) > spans[0].schedule_epochs:
            log.warning(
                "scheduler.warmup_epochs=%g is longer than the run (%.3g epochs), so the rate never reaches "
                "optimizer.lr",
                *(warmup, spans[0].schedule_epochs),
            )
        shares, is_whole = self.shares(spans), [not span.stage.architecture for span in spans]
        if is_whole[-1] and not is_whole[0]:
            share = sum(itertools.compress(shares, is_whole))
            if share < _LEAST_USEFUL_SHARE:
                log.warning(
                    "The full-size model gets %.1f%% of the run's summed learning rate, so its new units will learn "
                    "little. Give the last stage more epochs, or use scheduler=wsd or scheduler.follows=compute.",
                    100 * share,
                )

    def factor(self, done: float, total: float, spent: Callable[[float], float] | None = None) -> float:
        """`spent` gives the compute used by an epoch, for a curve that is to follow it. A warm-up never does."""
        options = self.options
        if options.per_epoch:
            done = math.floor(done)
        if done < options.warmup_epochs:
            return options.warmup_start + (1 - options.warmup_start) * done / options.warmup_epochs
        if spent and (start := spent(options.warmup_epochs)) < spent(total):
            elapsed = (spent(done) - start) / (spent(total) - start)
            done = options.warmup_epochs + elapsed * (total - options.warmup_epochs)
        return self.curve(done, total)


def built_in_curve(options: WarmupOptions) -> Curve:
    """Decays span what is left after the warm-up; milestones count from the run's start."""

    def curve(done: float, total: float) -> float:
        if isinstance(options, StepOptions):
            return _power(options.gamma, math.floor(done / options.step_size))
        if isinstance(options, MultiStepOptions):
            return _power(options.gamma, sum(done >= milestone for milestone in options.milestones))
        if isinstance(options, DecayOptions):
            elapsed = (done - options.warmup_epochs) / (total - options.warmup_epochs)
            left = (1 + math.cos(math.pi * elapsed)) / 2 if options.kind == "cosine" else 1 - elapsed
            return options.final_factor + (1 - options.final_factor) * left
        if isinstance(options, PlateauOptions):
            left = min(1, (total - done) / (options.decay_share * (total - options.warmup_epochs)))
            return options.final_factor + (1 - options.final_factor) * left
        return 1.0

    return curve


def _power(gamma: float, times: int) -> float:
    if times * math.log10(gamma) > 30:
        raise UserError(f"scheduler.gamma={gamma:g} would raise the rate over 1e30 times in this run. Lower it.")
    return gamma**times


def torch_scheduler_curve(make_scheduler: Callable[[torch.optim.Optimizer], Any], lr: float) -> Curve:
    """Tabulates one of torch's schedulers, stepped once an epoch, so that it has no state to save."""

    @cache
    def factors(epochs: int) -> list[float]:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
        scheduler = make_scheduler(optimizer)
        table = [optimizer.param_groups[0]["lr"] / lr]
        with warnings.catch_warnings(action="ignore"):
            for _ in range(epochs - 1):
                scheduler.step()
                table.append(optimizer.param_groups[0]["lr"] / lr)
        return table

    return lambda done, total: factors(math.ceil(total))[math.floor(done)]
