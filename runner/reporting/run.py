"""Everything that a run shows and leaves, but for its checkpoints, train.log and summary.json."""

import logging
import time
from pathlib import Path
from typing import Any

from runner.reporting.board import Board
from runner.reporting.metrics import append_metrics, rewrite_metrics
from runner.reporting.progress import Progress
from runner.reporting.records import EpochRecord, StageOutline, StepRecord, Summary
from runner.reporting.results import SWEEP_FILE, read_overrides, settings_of
from runner.reporting.tables import MASKS_NOTE, sparsity_table, stage_table

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PICTURES = 120.0


class RunReporter:
    """Used on rank 0 only. On resume, `history` and `start_step` are the checkpoint's, and later output is dropped."""

    def __init__(
        self,
        folder: Path,
        outline: list[StageOutline],
        history: list[EpochRecord],
        start_step: int,
        hparams: dict[str, Any],
        start_seconds: float = 0,
    ) -> None:
        self._folder = folder
        self._outline = outline
        self._history = list(history)
        self._drawn_at = time.monotonic()
        self._progress = Progress(outline, start_step, start_seconds)
        folder.mkdir(parents=True, exist_ok=True)
        rewrite_metrics(folder, history)
        in_sweep = (folder.parent / SWEEP_FILE).is_file()
        self._board = Board(folder, outline, history, start_step, by_stage=not in_sweep)
        swept = settings_of(read_overrides(folder)) if in_sweep else {}  # every job has the same keys
        unswept = {key: value for key, value in hparams.items() if f"optimizer.{key}" not in swept}  # such as lr
        self._board.add_hparams(folder.absolute().name, unswept | swept)

    def begin_epoch(self, epoch: int, stage: int, steps_in_epoch: int, done_in_epoch: int) -> None:
        self._progress.begin_epoch(epoch, stage, steps_in_epoch, done_in_epoch)

    def advance(self, images: int) -> None:
        """Counts one optimizer step."""
        self._progress.advance(images)

    def log_step(self, record: StepRecord) -> None:
        self._progress.loss = record.train_loss
        self._board.add_step(record, time.time())
        self._board.flush()

    def log_epoch(self, record: EpochRecord) -> None:
        self._history.append(record)
        append_metrics(self._folder, record)
        self._board.add_epoch(record, time.time())
        self._board.flush()
        log.info("%s", self._progress.epoch_line(record))
        if time.monotonic() - self._drawn_at > SECONDS_BETWEEN_PICTURES:
            self._draw()

    def finish(self, summary: Summary) -> None:
        self._progress.close()
        if summary.stages:
            log.info("\n%s\n", stage_table(summary.stages))
        if summary.sparsity and summary.sparsity_by_layer:
            log.info("%s\n%s\n", sparsity_table(summary.sparsity_by_layer), MASKS_NOTE)
        self._board.add_results(summary)
        self._draw(summary)

    def close(self) -> None:
        self._progress.close()
        self._board.close()

    def _draw(self, summary: Summary | None = None) -> None:
        if not self._history:
            return
        from runner.reporting.curves import draw_curves  # matplotlib is slow to load, so training starts first
        from runner.reporting.lottery import draw_lottery

        try:
            draw_curves(self._folder / "curves.png", self._outline, self._history)
            if summary is not None and len({stage.sparsity for stage in summary.stages}) > 1:
                draw_lottery(self._folder / "lottery.png", summary.stages)
        except Exception as error:  # a picture is not worth a run
            log.warning("Could not draw the run's pictures: %s", error)
        self._drawn_at = time.monotonic()
