"""`time=`: keeps the stages that are still to come at the length that makes the run end when its time does."""

import bisect
import logging
import math
import time
from dataclasses import replace

from runner.errors import UserError
from runner.sparse.stages import Stage
from runner.training.components import Components
from runner.training.forecast import Pace
from runner.training.state import Progress
from runner.training.timeline import Span, lay_out
from runner.utils.units import STEP_TIME_POWER, duration

log = logging.getLogger(__name__)

_USEFUL_STEPS = 20  # in each stage, on average
_ENDING_SECONDS = 3.0  # for the pictures, and for Python to start and exit
_LAP, _MEMORY = 0.01, 0.03  # of the budget: between two fits, and what the pace is averaged over
_MOST_STEPS = 2**40


class Clock:
    """Changes `stages` and `spans` in place. All ranks call it at the same steps, and go by the first's time."""

    def __init__(self, parts: Components, stages: list[Stage], progress: Progress, pace: Pace, began: float) -> None:
        self._parts, self._stages, self._progress = parts, stages, progress
        self._budget, self._began = parts.config.seconds or math.inf, began - progress.seconds
        progress.planned_steps = progress.planned_steps or [stage.steps for stage in stages]
        self._steps_per_epoch = parts.facts().steps_per_epoch
        self._planned = parts.spans(
            [replace(it, steps=steps) for it, steps in zip(stages, progress.planned_steps, strict=True)]
        )
        # A step's time is its stage's weight times the pace. An epoch's end takes as long as so many of its steps.
        self._weights = [
            (max(self._flops(it) * it.batch_size, 1) / max(pace.step_flops, 1)) ** STEP_TIME_POWER for it in stages
        ]
        self._pace, self._epoch_end = pace.step_seconds, pace.epoch_end_seconds / pace.step_seconds
        self._lap, self._timed = (0.0, -1, -1), 0.0  # its start, as a time, a step and a stage; the stage's time so far
        self._is_warm, self.next_fit = False, 0
        self.spans: list[Span] = []
        self._take([stage.steps for stage in stages])

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    def start(self) -> None:
        """For a new budget. Raises UserError if it is too short."""
        progress, planned = self._progress, self._progress.planned_steps
        useful = 0 if progress.step else _USEFUL_STEPS * len(planned)
        least = self._parts.ranks.broadcast(self.spent + self._seconds_for(self._steps_at(useful)))
        if least > self._budget:
            purpose = "to finish this run" if progress.step else "for a useful run here"
            raise UserError(
                f"time={self._parts.config.time} is too short {purpose}, where a step takes {self._pace:.2g} seconds. "
                f"Give time={math.ceil(1.25 * least)}s or more."
            )
        self._fit()
        epochs = sum(span.stage.steps / span.steps_per_epoch for span in self.spans)
        log.info("Fitting the run to %s, which at the present speed is %.3g epochs.", duration(self._budget), epochs)

    def lap(self) -> None:
        """Notes how long the steps, or the end of an epoch, have taken since the last call."""
        self._parts.device.synchronize()
        progress, (then, step, stage) = self._progress, self._lap
        self._lap = self.spent, progress.step, progress.stage
        seconds, weight = self._lap[0] - then, self._weights[progress.stage]
        if stage != progress.stage:
            self._is_warm, self._timed = False, 0.0
        elif step == progress.step:
            self._epoch_end = seconds / (self._pace * weight)
        elif not self._is_warm:  # a stage's first step also compiles and allocates
            self._is_warm = True
        else:
            self._timed += seconds
            memory = min(self._timed, _MEMORY * self._budget, (self._budget - then) / 4)
            share = seconds / memory if memory > seconds else 1
            self._pace += share * (seconds / (progress.step - step) / weight - self._pace)

    def refit(self) -> None:
        """Before a step, which the present stage always keeps."""
        self.lap()
        self._fit()

    def _fit(self) -> None:
        left = self._budget - self.spent
        total = bisect.bisect(range(_MOST_STEPS), left, key=lambda total: self._seconds_for(self._steps_at(total)))
        lap = min(_LAP * self._budget, left / 8) / (self._pace * self._weights[self._progress.stage])
        decided = self._steps_at(total - 1), self._progress.step + max(1, int(lap) * self._is_warm)
        steps, self.next_fit = self._parts.ranks.broadcast(decided)
        self._take(steps)

    def _steps_at(self, total: int) -> list[int]:
        """Of each stage, had the whole plan been scaled to `total` steps. What is done stays done."""
        progress, planned = self._progress, self._progress.planned_steps
        steps = [max(total * each // sum(planned), self._parts.strategy.least_steps) for each in planned]
        steps[: progress.stage] = [stage.steps for stage in self._stages[: progress.stage]]
        steps[progress.stage] = max(steps[progress.stage], progress.stage_step + 1)
        return steps

    def _seconds_for(self, steps: list[int]) -> float:
        """From now to the command's end."""
        progress, info, work = self._progress, self._parts.info, 0.0
        for index in range(progress.stage, len(steps)):
            is_present = index == progress.stage
            left = steps[index] - progress.stage_step * is_present
            epochs = math.ceil((left + progress.tally.batches * is_present) / self._planned[index].steps_per_epoch)
            work += self._weights[index] * (
                left + (epochs + (not is_present)) * self._epoch_end
            )  # it is scored on entry
        # The test split is scored at the end, and the result once more unless it is the last model.
        work += self._weights[-1] * self._epoch_end * (info.test_samples / info.val_samples + 0.5)
        return self._pace * work + _ENDING_SECONDS

    def _take(self, steps: list[int]) -> None:
        self._stages[:] = [replace(stage, steps=each) for stage, each in zip(self._stages, steps, strict=True)]
        spans = lay_out(self._stages, self._steps_per_epoch, self._flops)
        self.spans[:] = map(Span.with_schedule_of, spans, self._planned)
        self._parts.strategy.stretch = steps[self._progress.stage] / self._progress.planned_steps[self._progress.stage]

    def _flops(self, stage: Stage) -> float:
        return self._parts.cost(stage.architecture, stage).train_flops
