"""predictions.csv: a row for each file, written as the answers come."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.errors import UserError
from runner.reporting.tables import as_text, csv_text
from runner.tasks.classification import Ranking

PREDICTIONS_FILE = "predictions.csv"

Cells = dict[str, str]  # by column


def answer_cells(answers: Any, classes: Sequence[str]) -> list[Cells]:
    """For each sample, from what a task's `predict` returns."""
    if isinstance(answers, Tensor):
        rows = answers.reshape(len(answers), -1).tolist()
        return [{_column("prediction", at): _number(value) for at, value in enumerate(row)} for row in rows]
    if not isinstance(answers, Ranking):
        raise UserError(
            f"mode=predict cannot write a {type(answers).__name__} as a row. Let the task's `predict` return a tensor "
            "or a runner.tasks.classification.Ranking."
        )
    samples = []
    for labels, probabilities in zip(answers.labels.tolist(), answers.probabilities.tolist(), strict=True):
        cells: Cells = {}
        # Half precision makes ties. The first class wins them, as when the model is scored.
        for at, (label, share) in enumerate(sorted(zip(labels, probabilities, strict=True), key=_likeliest_first)):
            cells |= {_column("label", at): classes[label], _column("probability", at): _number(share)}
        samples.append(cells)
    return samples


def _likeliest_first(answer: tuple[int, float]) -> tuple[float, int]:
    return -answer[1], answer[0]


def _column(name: str, place: int) -> str:
    return f"{name}_{place + 1}" if place else name


def _number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class PredictionsFile:
    """Whatever ends the run, the file holds whole rows."""

    def __init__(self, folder: Path, answer_columns: Sequence[str]) -> None:
        self.path, self._columns = folder / PREDICTIONS_FILE, ["path", *answer_columns, "error"]
        self.path.write_bytes(b"")
        self.add([{name: name for name in self._columns}])

    def add(self, rows: Sequence[Cells]) -> None:
        text = csv_text([as_text(row.get(name)) for name in self._columns] for row in rows)
        size = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
        except OSError:
            os.truncate(self.path, size)  # a full disk may have taken half a row
            raise
