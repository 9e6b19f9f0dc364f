"""The learning rate, as a function of progress through the data, so that a stage may change the batch size."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from runner.training.options import DecayOptions, MultiStepOptions, StepOptions, WarmupOptions

# (epochs done, epochs in all) -> a factor on the configured rate
Curve = Callable[[float, float], float]


@dataclass(frozen=True)
class Schedule:
    options: WarmupOptions
    curve: Curve

    def factor(self, done: float, total: float) -> float:
        options = self.options
        if options.per_epoch:
            done = math.floor(done)
        if done < options.warmup_epochs:
            return options.warmup_start + (1 - options.warmup_start) * done / options.warmup_epochs
        return self.curve(done, total)


def built_in_curve(options: WarmupOptions) -> Curve:
    """Decays span what is left after the warm-up; milestones count from the run's start."""

    def curve(done: float, total: float) -> float:
        if isinstance(options, StepOptions):
            return options.gamma ** math.floor(done / options.step_size)
        if isinstance(options, MultiStepOptions):
            return options.gamma ** sum(done >= milestone for milestone in options.milestones)
        if isinstance(options, DecayOptions):
            elapsed = (done - options.warmup_epochs) / (total - options.warmup_epochs)
            left = (1 + math.cos(math.pi * elapsed)) / 2 if options.kind == "cosine" else 1 - elapsed
            return options.final_factor + (1 - options.final_factor) * left
        return 1.0

    return curve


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
