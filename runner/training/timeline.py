"""How the stages lie on epochs, steps and the learning-rate schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from runner.sparse.stages import Stage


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

    @property
    def epochs(self) -> int:
        return math.ceil(self.stage.steps / self.steps_per_epoch)

    def schedule_position(self, stage_step: float) -> float:
        return self.schedule_start + stage_step / self.steps_per_epoch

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
