"""How the stages lie on epochs, steps and the learning-rate schedule."""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from runner.optim.schedule import Schedule
from runner.sparse.stages import Stage

log = logging.getLogger(__name__)

_LEAST_USEFUL_SHARE = 0.05
_POINTS = 200  # of a stage, at which the rate is sampled


def steps_per_epoch(batch_size: int, *, samples: int, world_size: int = 1, limit: int | None = None) -> int:
    """A last batch that would leave a rank a single sample is dropped, since BatchNorm cannot train on one."""
    whole, tail = divmod(samples, batch_size)
    steps = max(1, whole + (tail >= 2 * world_size))
    return steps if limit is None else min(steps, limit)


@dataclass(frozen=True)
class Span:
    """A stage's place in the run."""

    stage: Stage
    steps_per_epoch: int
    schedule_start: float  # epochs into the schedule at the stage's first step
    schedule_epochs: float  # the schedule's whole length
    course: tuple[tuple[float, float], ...] = ()  # of each stage in the schedule: its epochs, and a sample's FLOPs
    stretch: float = 1.0  # the epochs of training for each of the schedule's, where the run is fitted to the clock

    @property
    def epochs(self) -> int:
        return math.ceil(self.stage.steps / self.steps_per_epoch)

    def schedule_position(self, stage_step: float) -> float:
        return self.schedule_start + stage_step / self.steps_per_epoch / self.stretch

    def with_schedule_of(self, planned: "Span") -> "Span":
        """The planned schedule, stretched or squeezed to this one's length."""
        stretch = self.schedule_epochs / planned.schedule_epochs
        course = tuple((epochs / stretch, flops) for epochs, flops in self.course)
        return Span(
            self.stage, self.steps_per_epoch, self.schedule_start / stretch, planned.schedule_epochs, course, stretch
        )

    def samples(self, train_samples: int) -> int:
        whole_epochs, extra_steps = divmod(self.stage.steps, self.steps_per_epoch)
        batch_size = self.stage.batch_size
        return whole_epochs * min(train_samples, self.steps_per_epoch * batch_size) + extra_steps * batch_size

    def lr_factor(self, schedule: Schedule, stage_step: float) -> float:
        """For the step that follows so many of the stage's."""
        spent = self.spent if schedule.options.follows == "compute" else None
        return schedule.factor(self.schedule_position(stage_step), self.schedule_epochs, spent)

    def spent(self, position: float) -> float:
        """In proportion to the compute that the schedule has used by that position."""
        total = 0.0
        for epochs, flops in self.course:
            total, position = total + flops * min(max(position, 0), epochs), position - epochs
        return total


def lay_out(
    stages: list[Stage], steps_per_epoch: Callable[[int], int], flops: Callable[[Stage], float] = lambda stage: 1
) -> list[Span]:
    schedules: list[list[Stage]] = []
    for stage in stages:
        if stage.restarts_schedule or not schedules:
            schedules.append([])
        schedules[-1].append(stage)
    spans = []
    for members in schedules:
        lengths = [stage.steps / steps_per_epoch(stage.batch_size) for stage in members]
        course = tuple(zip(lengths, map(flops, members), strict=True))
        for index, stage in enumerate(members):
            spans.append(Span(stage, steps_per_epoch(stage.batch_size), sum(lengths[:index]), sum(lengths), course))
    return spans


def result_stage(spans: list[Span]) -> int:
    """The stage whose last model is the run's result."""
    return max(index for index, span in enumerate(spans) if not span.stage.is_control)


def lr_shares(schedule: Schedule, spans: list[Span]) -> list[float]:
    """Each stage's part of the learning rate, summed over the run's epochs."""
    sums = []
    for span in spans:
        stage = span.stage
        factors = [span.lr_factor(schedule, stage.steps * (point + 0.5) / _POINTS) for point in range(_POINTS)]
        sums.append(sum(factors) * stage.lr_scale * stage.steps / span.steps_per_epoch)
    return [each / (sum(sums) or 1) for each in sums]


def warn_of_waste(schedule: Schedule, spans: list[Span]) -> None:
    warmup, length = schedule.options.warmup_epochs, spans[0].schedule_epochs
    if warmup > length:
        log.warning(
            f"scheduler.warmup_epochs={warmup:g} is longer than the run ({length:.3g} epochs), so the rate never "
            "reaches optimizer.lr"
        )
    is_full_size = [not span.stage.architecture for span in spans]
    share = sum(itertools.compress(lr_shares(schedule, spans), is_full_size))
    if is_full_size[-1] and not is_full_size[0] and share < _LEAST_USEFUL_SHARE:
        log.warning(
            f"The full-size model gets {share:.1%} of the run's summed learning rate, so its new units will learn "
            "little. Give the last stage more epochs, or use scheduler=wsd or scheduler.follows=compute."
        )
