"""metrics.csv: a row an epoch."""

import csv
import os
from pathlib import Path

from runner.reporting.figures import Figures, epoch_columns
from runner.reporting.logger import Logger, RunInfo
from runner.reporting.tables import csv_text
from runner.utils.files import write_atomically

METRICS_FILE = "metrics.csv"


class MetricsFile(Logger):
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


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """The whole rows, without their empty cells. A run that is still writing may have left half a row."""
    try:
        text = (folder / METRICS_FILE).read_text(encoding="utf-8")
        rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())
        return [{column: float(cell) for column, cell in row.items() if cell} for row in rows]
    except (OSError, TypeError, ValueError):
        return []
