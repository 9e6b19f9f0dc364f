"""metrics.csv: a row an epoch."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

from runner.files import write_atomically
from runner.reporting.records import EpochRecord

METRICS_FILE = "metrics.csv"
_COLUMNS = [column.name for column in fields(EpochRecord)]


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def rewrite_metrics(folder: Path, history: Sequence[EpochRecord]) -> None:
    write_atomically(folder / METRICS_FILE, csv_text([_COLUMNS, *map(_row, history)]))


def append_metrics(folder: Path, record: EpochRecord) -> None:
    with (folder / METRICS_FILE).open("a", encoding="utf-8", newline="") as file:
        file.write(csv_text([_row(record)]))


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """The whole rows, without their empty cells. A run that is still writing may have left half a row."""
    try:
        text = (folder / METRICS_FILE).read_text(encoding="utf-8")
        rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())
        return [{column: float(cell) for column, cell in row.items() if cell} for row in rows]
    except (OSError, TypeError, ValueError):
        return []


def _row(record: EpochRecord) -> list[object]:
    return [getattr(record, column) for column in _COLUMNS]
