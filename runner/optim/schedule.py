"""The learning rate, as a function of progress through the data, so that a stage may change the batch size."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from runner.errors import UserError
from runner.optim.options import DecayOptions, MultiStepOptions, PlateauOptions, StepOptions, WarmupOptions

# (epochs done, epochs in all) -> a factor on the configured rate
Curve = Callable[[float, float], float]


@dataclass(frozen=True)
class Schedule:
    options: WarmupOptions
    curve: Curve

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
