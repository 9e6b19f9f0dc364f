"""`time=`: keeps the stages that are still to come at the length that makes the run end when its time does."""

import bisect
import logging
import math
import statistics
import time
from collections import deque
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
_ENDING_SECONDS = 5.0  # for the pictures, and for Python to start and exit
_LAP = 0.01  # of the budget, between two fits
_MOST_STEPS = 2**40


class Clock:
    """Changes `stages` and `spans` in place. All ranks call it at the same steps, and go by the first's time."""

    def __init__(self, parts: Components, stages: list[Stage], progress: Progress, pace: Pace, began: float) -> None:
        self._parts, self._stages, self._progress = parts, stages, progress
        self._budget, self._began = parts.config.seconds or math.inf, began - progress.seconds
        self._steps_per_epoch = parts.facts().steps_per_epoch
        progress.planned_steps = progress.planned_steps or [stage.steps for stage in stages]
        self._planned = parts.spans(self._with_steps(progress.planned_steps))
        # A step takes its stage's weight times the pace, and other work is counted in steps. Medians keep one stall
        # from ending a stage or a ramp, which could not be undone.
        shares = (max(self._flops(stage) * stage.batch_size, 1) / max(pace.step_flops, 1) for stage in stages)
        self._weights = [share**STEP_TIME_POWER for share in shares]
        # An epoch's end takes no longer for a larger batch.
        batches = ((stage.batch_size / parts.config.batch_size) ** STEP_TIME_POWER for stage in stages)
        self._end_weights = [weight / batch for weight, batch in zip(self._weights, batches, strict=True)]
        self._paces = deque([pace.step_seconds], maxlen=5)
        self._epoch_ends = deque([pace.epoch_end_seconds / pace.step_seconds], maxlen=3)
        self._result = pace.result_seconds / pace.step_seconds
        self._lap_start = 0.0, -1, -1  # its time, step and stage
        self._is_warm, self.next_fit = False, 0
        self.spans: list[Span] = []
        self._take([stage.steps for stage in stages])

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    def start(self) -> None:
        """For a new budget. Raises UserError if it is too short."""
        has_begun = self._progress.step > 0
        useful = self._steps_at(0 if has_begun else _USEFUL_STEPS * len(self._stages))
        least = self._parts.ranks.broadcast(self.spent + self._seconds_for(useful))
        if least > self._budget:
            raise UserError(
                f"time={self._parts.config.time} is too short {'to finish' if has_begun else 'for a useful run'} "
                f"here, where a step takes {self._pace:.2g} seconds. Give time={math.ceil(1.25 * least)}s or more."
            )
        self.fit()
        epochs = sum(span.stage.steps / span.steps_per_epoch for span in self.spans)
        log.info("Fitting the run to %s, which at the present speed is %.3g epochs.", duration(self._budget), epochs)

    def lap(self) -> None:
        """Notes how long the steps, or the end of an epoch, have taken since the last call."""
        self._parts.device.synchronize()
        progress, (then, step, stage) = self._progress, self._lap_start
        self._lap_start = self.spent, progress.step, progress.stage
        seconds = self._lap_start[0] - then
        if stage != progress.stage:
            self._is_warm, self._paces = False, deque([self._pace], self._paces.maxlen)
        elif step == progress.step:
            self._epoch_ends.append(seconds / self._end_weights[stage] / self._pace)
        elif self._is_warm:
            self._paces.append(seconds / self._weights[stage] / (progress.step - step))
        else:  # a stage's first step also compiles and allocates
            self._is_warm = True

    def fit(self) -> None:
        """Only before a step, since the present stage always keeps one more."""
        left = self._budget - self.spent
        too_many = bisect.bisect(range(_MOST_STEPS), left, key=lambda total: self._seconds_for(self._steps_at(total)))
        lap = min(_LAP * self._budget, left / 8) / (self._pace * self._weights[self._progress.stage])
        decided = self._steps_at(too_many - 1), self._progress.step + max(1, int(lap) * self._is_warm)
        steps, self.next_fit = self._parts.ranks.broadcast(decided)
        self._take(steps)

    @property
    def _pace(self) -> float:
        return statistics.median_low(self._paces)

    def _steps_at(self, total: int) -> list[int]:
        """Of each stage, had the whole plan been scaled to `total` steps. What is done stays done."""
        progress, planned = self._progress, self._progress.planned_steps
        steps = [max(total * each // sum(planned), self._parts.strategy.least_steps) for each in planned]
        steps[: progress.stage] = [stage.steps for stage in self._stages[: progress.stage]]
        steps[progress.stage] = max(steps[progress.stage], progress.stage_step + 1)
        return steps

    def _seconds_for(self, steps: list[int]) -> float:
        """From now to the command's end."""
        progress, epoch_end = self._progress, statistics.median_low(self._epoch_ends)
        work = self._end_weights[-1] * self._result
        for index in range(progress.stage, len(steps)):
            is_present = index == progress.stage
            left = steps[index] - progress.stage_step * is_present
            ends = math.ceil((left + progress.tally.batches * is_present) / self._planned[index].steps_per_epoch)
            ends += not is_present and self._stages[index].is_scored_on_entry(self._stages[index - 1])
            work += self._weights[index] * left + self._end_weights[index] * ends * epoch_end
        return self._pace * work + _ENDING_SECONDS

    def _take(self, steps: list[int]) -> None:
        self._stages[:] = self._with_steps(steps)
        spans = lay_out(self._stages, self._steps_per_epoch, self._flops)
        self.spans[:] = map(Span.with_schedule_of, spans, self._planned)
        self._parts.strategy.stretch = steps[self._progress.stage] / self._progress.planned_steps[self._progress.stage]

    def _with_steps(self, steps: list[int]) -> list[Stage]:
        return [replace(stage, steps=each) for stage, each in zip(self._stages, steps, strict=True)]

    def _flops(self, stage: Stage) -> float:
        return self._parts.cost(stage.architecture, stage).train_flops
