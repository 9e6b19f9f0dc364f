"""When to prune, and how far."""

import math
from dataclasses import dataclass

from runner.errors import UserError
from runner.sparse.pruning.options import PruneOptions
from runner.sparse.stages import RunFacts

# Defaults, as shares of the run. A new model first learns which weights matter; a trained one knows.
_RAMP_START, _RAMP_END, _ONE_SHOT = 0.1, 0.7, 0.5


@dataclass(frozen=True)
class Ramp:
    """Zhu and Gupta's cubic ramp, as `updates` prunings between two steps. With no length it is one shot."""

    start: int
    end: int
    updates: int

    def progress(self, step: int) -> float:
        """The share of the pruning that is done once `step` steps have been taken."""
        if step >= self.end:
            return 1.0
        if step <= self.start:
            return 0.0
        updates = min(self.updates, self.end - self.start)
        done = (step - self.start) * updates // (self.end - self.start)
        return 1 - (1 - done / updates) ** 3


def fit_ramp(options: PruneOptions, facts: RunFacts) -> Ramp:
    total = facts.total_steps

    def step_of(key: str, epoch: float | None) -> int | None:
        if epoch is None:
            return None
        step = round(epoch * facts.steps_per_epoch(facts.batch_size))
        if step > total:
            raise UserError(
                f"sparse.{key}={epoch:g} is step {step}, past the end of the run at step {total}. "
                f"Train longer, or set sparse.{key}=null to fit the schedule to the run."
            )
        return step

    end, start = step_of("end_epoch", options.end_epoch), step_of("start_epoch", options.start_epoch)
    if options.schedule == "one_shot":
        if start is None:
            start = 0 if facts.from_weights else int(_ONE_SHOT * total)
        return Ramp(start, start, 1)
    if end is None:
        end = math.ceil(_RAMP_END * total - 1e-9)
        if start is not None and start >= end:
            end = math.ceil((start + total) / 2)
    if start is None:
        start = 0 if facts.from_weights else round(end * _RAMP_START / _RAMP_END)
    return Ramp(start, end, options.updates)
