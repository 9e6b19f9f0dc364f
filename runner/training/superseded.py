"""Before a run goes on, clears its folder of whatever belongs to a course that it has left."""

import itertools
import logging
from pathlib import Path

from runner.errors import UserError
from runner.reporting.metrics import METRICS_FILE
from runner.reporting.summary import SUMMARY_FILE
from runner.training.checkpoint import CheckpointWriter, read_checkpoint
from runner.training.checkpoint_names import BEST, LATEST, stage_file
from runner.training.state import Progress, RunState
from runner.utils.files import has_same_content, share_file

log = logging.getLogger(__name__)


def settle_folder(writer: CheckpointWriter, source: Path, state: RunState, *, is_best: bool, ends_stage: bool) -> None:
    """Makes `state`, read from `source`, the folder's latest. Nothing is deleted: it goes to `superseded_N`."""
    folder, progress, stages = writer.folder, state.progress, writer.identity.stages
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
        state, is_best=is_best and folder / BEST in lacking, ends_stage=ends_stage and own_end in lacking
    )
    for path in stale - set(written):
        path.unlink()


def _progress_in(path: Path) -> Progress | None:
    try:
        return read_checkpoint(path)[1].progress
    except UserError:  # missing or damaged
        return None


def _leads_to(earlier: Progress, progress: Progress) -> bool:
    """No two courses' epochs take the very same time, so that alone tells them apart."""
    theirs, ours = ([row["train_seconds"] for row in each.history] for each in (earlier, progress))
    return theirs == ours[: len(theirs)]
