"""Going on from a checkpoint: fitting its stages to a changed budget, and clearing its folder of a course it left."""

import dataclasses
import itertools
import logging
import math
from pathlib import Path
from typing import Any

from runner.data.source import Data
from runner.errors import UserError
from runner.hardware.ranks import Ranks
from runner.reporting.results import METRICS_FILE
from runner.reporting.summary import SUMMARY_FILE
from runner.sparse.stages import RunFacts, Stage, Strategy
from runner.training.calibration import plan_stages
from runner.training.checkpoint import CheckpointWriter, RunIdentity, read_checkpoint
from runner.training.components import Components
from runner.training.freezing import refuse_frozen_growth
from runner.training.state import Progress, RunState
from runner.utils.files import copy_file, has_same_content, share_file
from runner.weights import BEST, LATEST, stage_file

log = logging.getLogger(__name__)


def resume_run(parts: Components, data: Data, earlier: RunIdentity, state: RunState) -> list[Stage]:
    """The stored stages, fitted to the present budget and ranks. `state` is moved to the same place in them."""
    info, progress = parts.info, state.progress
    if info.train_samples != earlier.train_samples:
        raise UserError(
            f"This run trained on {earlier.train_samples:,} {info.noun}s, but the dataset now has "
            f"{info.train_samples:,}. Point dataset.root at the same data, or start a new run from its weights with "
            "weights=FOLDER."
        )
    if _shapes(plan_stages(parts, parts.facts(earlier.planned_budget), data)) != _shapes(earlier.stages):
        raise UserError(
            "The model's code has changed since this run began, and its stages no longer match. Restore it."
        )
    before, now = parts.facts(earlier.config, world_size=len(state.rng)), parts.facts()
    stages = _stages_for_ranks(earlier.stages, before, now, progress)
    stages = _stages_for_budget(parts.strategy, stages, before, now, progress)
    refuse_frozen_growth(parts, stages[progress.stage :])
    has_new_time = earlier.config.get("time") != parts.config.time
    if has_new_time and any(stage.restarts_schedule for stage in stages):
        raise UserError("A run in rounds cannot change its time on resume: the rounds would not compare.")
    if has_new_time or not progress.has_ended(stages[progress.stage], parts.config.early_stopping.patience):
        progress.tests.pop(progress.stage, None)  # that was the score of an end that is one no longer
    return stages


def _shapes(stages: list[Stage]) -> list[Any]:
    return [stage.is_sketch or stage.architecture for stage in stages]


def _stages_for_ranks(stages: list[Stage], before: RunFacts, now: RunFacts, progress: Progress) -> list[Stage]:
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


def _stages_for_budget(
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
        spent = sum(math.ceil(stage.steps / now.steps_per_epoch(stage.batch_size)) for stage in earlier)
        steps = (now.epochs - spent) * per_epoch
    if steps < max(1, done) or not strategy.is_target(len(earlier), steps):
        raise UserError(
            f"That budget is too short: the run has done {progress.epoch} epochs ({progress.step} steps), and must "
            "still reach its full size and sparsity. Give more, or leave it as it was."
        )
    return [*earlier, dataclasses.replace(last, steps=steps)]


def settle_folder(parts: Components, writer: CheckpointWriter, source: Path, state: RunState) -> None:
    """Makes `state`, read from `source`, the folder's latest. Nothing is deleted: it goes to `superseded_N`."""
    folder, progress, stages = writer.folder, state.progress, writer.identity.stages
    ends_stage = progress.has_ended(stages[progress.stage], parts.config.early_stopping.patience)
    goes_back = (folder / LATEST).exists() and not has_same_content(source, folder / LATEST)

    # The files of earlier stages are another course's only where the source is a copy that was kept from this one.
    suspects = [folder / stage_file(index) for index in range(0 if goes_back else progress.stage, len(stages))]
    found = {path: _progress_in(path) for path in (*suspects, folder / BEST)}
    lacking = [path for path, theirs in found.items() if theirs is None or not _leads_to(theirs, progress)]
    own_end = folder / stage_file(progress.stage)
    if (ended := found[own_end]) and not (ends_stage and ended.step == progress.step):
        lacking.append(own_end)  # the stage has since been made longer or shorter

    stale = {path for path in (*lacking, *(folder.glob("*.png") if goes_back else ())) if path.exists()}
    kept = [path for name in (LATEST, METRICS_FILE, SUMMARY_FILE) if goes_back and (path := folder / name).exists()]
    if stale or kept:
        shelf = next(path for count in itertools.count(1) if not (path := folder / f"superseded_{count}").exists())
        shelf.mkdir()
        for path in (*stale, *kept):
            share_file(path, shelf / path.name)
        log.info("The files that this run has left behind are kept in %s", shelf)
    # A kill between these two leaves stale files beside a sound checkpoint, and the next resume finds them again.
    written = writer.save(
        state, is_best=progress.is_at_best and folder / BEST in lacking, ends_stage=ends_stage and own_end in lacking
    )
    for path in stale - set(written):
        path.unlink()


def restore_best(ranks: Ranks, folder: Path, source: Path, progress: Progress) -> None:
    """A run that goes on in another folder brings its best model along. If that is lost, it chooses anew."""
    if not progress.best_row:
        return
    if ranks.is_main and not (folder / BEST).exists():
        theirs = _progress_in(source.with_name(BEST))
        if theirs and theirs.epoch == progress.best_row["epoch"] and _leads_to(theirs, progress):
            copy_file(source.with_name(BEST), folder / BEST)
    if not ranks.broadcast((folder / BEST).exists()):
        progress.best, progress.best_row, progress.stale_epochs = None, {}, 0


def _progress_in(path: Path) -> Progress | None:
    try:
        return read_checkpoint(path)[1].progress
    except UserError:  # missing or damaged
        return None


def _leads_to(earlier: Progress, progress: Progress) -> bool:
    """No two courses' epochs take the very same time, so that alone tells them apart."""
    theirs, ours = ([row["train_seconds"] for row in each.history] for each in (earlier, progress))
    return theirs == ours[: len(theirs)]
