"""Everything that a run shows and leaves, but for its checkpoints, train.log and summary.json."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from runner.reporting.console import Console
from runner.reporting.curves import draw_curves
from runner.reporting.figures import Figures, epoch_columns
from runner.reporting.logger import Logger, RunInfo
from runner.reporting.plotting import picture
from runner.reporting.results import METRICS_FILE
from runner.reporting.tables import csv_text
from runner.reporting.tensorboard import TensorBoardLogger
from runner.reporting.trackers.redaction import redacted_error
from runner.utils.files import write_atomically

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PICTURES = 120.0


class MetricsFile(Logger):
    """metrics.csv: a row an epoch."""

    def start(self, run: RunInfo) -> None:
        self._path, self._rows, self._columns = run.folder / METRICS_FILE, list(run.history), epoch_columns(run.metrics)
        self._rewrite()

    def log(self, figures: Figures, step: int) -> None:
        if "epoch" not in figures:
            return
        self._rows.append(figures)
        if figures.keys() - self._columns:
            self._rewrite()
        else:
            size = self._path.stat().st_size
            try:
                with self._path.open("a", encoding="utf-8", newline="") as file:
                    file.write(csv_text([list(map(figures.get, self._columns))]))
            except OSError:
                os.truncate(self._path, size)  # a full disk may have taken half the row
                raise

    def _rewrite(self) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in self._rows for name in row)]))
        rows = (list(map(row.get, self._columns)) for row in self._rows)
        write_atomically(self._path, csv_text([self._columns, *rows]))


class RunReporter(Logger):
    """Passes each call on to the built-in loggers and to `tracker`, and draws the pictures."""

    def __init__(
        self, tracker: Logger, pictures: Mapping[str, Callable[[Any, Figures], None]], *, draws: bool = True
    ) -> None:
        self.console = Console()
        self._loggers = [MetricsFile(), TensorBoardLogger(), self.console]
        self._tracker = tracker
        self._pictures, self._draws = pictures, draws

    def start(self, run: RunInfo) -> None:
        self._run, self._history, self._drawn_at = run, list(run.history), time.monotonic()
        self._tell(lambda logger: logger.start(run))

    def log(self, figures: Figures, step: int) -> None:
        self._tell(lambda logger: logger.log(dict(figures), step))
        if "epoch" in figures:
            self._history.append(figures)
            if time.monotonic() - self._drawn_at > SECONDS_BETWEEN_PICTURES:
                self._draw()

    def log_picture(self, path: Path) -> None:
        self._tell(lambda logger: logger.log_picture(path))

    def finish(self, summary: Figures) -> None:
        self._draw(summary)
        self._tell(lambda logger: logger.finish(dict(summary)))

    def close(self) -> None:
        tracker, self._tracker = self._tracker, Logger()
        with ExitStack() as stack:
            stack.callback(_succeeds, tracker, lambda logger: logger.close())  # last, because it may have to wait
            for logger in self._loggers:
                stack.callback(logger.close)

    def _tell(self, call: Callable[[Logger], None]) -> None:
        if not _succeeds(self._tracker, call):
            failed, self._tracker = self._tracker, Logger()
            with suppress(Exception, SystemExit):
                failed.close()
        for logger in self._loggers:
            call(logger)

    def _draw(self, summary: Figures | None = None) -> None:
        if not (self._history and self._draws):
            return
        run = self._run
        try:
            curves = run.folder / "curves.png"
            draw_curves(curves, run.outline, self._history, run.metrics[0], summary or {}, run.reference)
            self.log_picture(curves)
            for name, draw in self._pictures.items() if summary else ():
                with picture(run.folder / name, 8, 4.8) as figure:
                    draw(figure, summary or {})
                self.log_picture(run.folder / name)
        except Exception as error:  # a picture is not worth a run
            log.warning("Could not draw the run's pictures: %s", error)
        self._drawn_at = time.monotonic()


def _succeeds(tracker: Logger, call: Callable[[Logger], None]) -> bool:
    try:
        call(tracker)
    except (Exception, SystemExit) as error:  # a tracker is not worth a run
        name = type(tracker).__name__
        log.warning("The run goes on without its logger %s, which failed: %s", name, redacted_error(error))
        return False
    return True
