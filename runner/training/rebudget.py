"""Fits a resumed run's stages to a changed `epochs` or `steps`."""

import dataclasses

from runner.errors import UserError
from runner.sparse.stages import RunFacts, Stage, Strategy
from runner.training.state import Progress


def stages_for_budget(
    strategy: Strategy, stages: list[Stage], before: RunFacts, now: RunFacts, progress: Progress
) -> list[Stage]:
    """The earlier stages stay where they are, and the last one takes up the difference."""
    if (before.epochs, before.steps) == (now.epochs, now.steps):
        return stages
    *earlier, last = stages
    if any(stage.restarts_schedule for stage in stages):
        raise UserError("A run in rounds cannot change its epochs or steps on resume: the rounds would not compare.")
    if now.steps is None and before.steps is None:
        steps = last.steps + (now.epochs - before.epochs) * now.steps_per_epoch(last.batch_size)
    else:
        steps = now.total_steps - sum(stage.steps for stage in earlier)
    done = progress.stage_step if progress.stage == len(earlier) else 0
    if steps < max(1, done) or not strategy.is_target(len(earlier), steps):
        raise UserError(
            f"That budget is too short: the run has done {progress.epoch} epochs ({progress.step} steps), and must "
            "still reach its full size and sparsity. Give more, or leave it as it was."
        )
    return [*earlier, dataclasses.replace(last, steps=steps)]
