"""Fits a resumed run's stages to a changed `epochs`, `steps` or number of ranks."""

import dataclasses
import math

from runner.errors import UserError
from runner.sparse.stages import RunFacts, Stage, Strategy
from runner.training.state import Progress


def stages_for_ranks(stages: list[Stage], before: RunFacts, now: RunFacts, progress: Progress) -> list[Stage]:
    """More ranks may drop an epoch's short last batch. A budget in epochs then keeps its epochs, and not its steps."""

    def converted(steps: int, stage: Stage) -> int:
        epochs, rest = divmod(steps, before.steps_per_epoch(stage.batch_size))
        return epochs * now.steps_per_epoch(stage.batch_size) + min(rest, now.steps_per_epoch(stage.batch_size))

    if before.steps is not None:
        return stages
    stage, tally = stages[progress.stage], progress.tally
    done = converted(progress.stage_step - tally.batches, stage)
    tally.batches = min(tally.batches, now.steps_per_epoch(stage.batch_size))
    progress.stage_step = done + tally.batches
    return [dataclasses.replace(stage, steps=converted(stage.steps, stage)) for stage in stages]


def stages_for_budget(
    strategy: Strategy, stages: list[Stage], before: RunFacts, now: RunFacts, progress: Progress
) -> list[Stage]:
    """The earlier stages stay where they are, and the last one takes up the difference."""
    if (before.epochs, before.steps) == (now.epochs, now.steps):
        return stages
    *earlier, last = stages
    if any(stage.restarts_schedule for stage in stages):
        raise UserError("A run in rounds cannot change its epochs or steps on resume: the rounds would not compare.")
    in_last, per_epoch = progress.stage == len(earlier), now.steps_per_epoch(last.batch_size)
    done = progress.stage_step if in_last else 0
    if now.steps is None and before.steps is None:
        steps = last.steps + (now.epochs - before.epochs) * per_epoch
    elif now.steps is not None:
        steps = now.steps - sum(stage.steps for stage in earlier)
    elif in_last:
        steps = done - progress.tally.batches + (now.epochs - progress.epoch) * per_epoch
    else:
        steps = (
            now.epochs - sum(math.ceil(it.steps / now.steps_per_epoch(it.batch_size)) for it in earlier)
        ) * per_epoch
    if steps < max(1, done) or not strategy.is_target(len(earlier), steps):
        raise UserError(
            f"That budget is too short: the run has done {progress.epoch} epochs ({progress.step} steps), and must "
            "still reach its full size and sparsity. Give more, or leave it as it was."
        )
    return [*earlier, dataclasses.replace(last, steps=steps)]
