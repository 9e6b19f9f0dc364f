"""The images that a model gets most surely wrong.

A model soon learns even a wrong label by heart, so a training image is judged by every answer that it got during
training. Those come free with the steps.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runner.data.source import Batch
from runner.hardware.ranks import Ranks

# A table of mistakes has a row for an image, the worst first: its index, its label, its surest wrong answer, that
# answer's probability, and the sum of the probabilities of all its wrong answers.
INDEX, LABEL, PREDICTION, PROBABILITY, TOTAL = range(5)
_MOST_ROWS = 100_000  # which keeps the table to 4 MB of a checkpoint


def no_mistakes() -> Tensor:
    return torch.zeros(0, 5, dtype=torch.float64)


class AnswerLog:
    """Collects batches' answers on the device, and reads them all at once."""

    def __init__(self) -> None:
        self._indices: list[np.ndarray] = []
        self._labels: list[Tensor] = []
        self._answers: list[tuple[Tensor, Tensor]] = []

    def add(self, batch: Batch, answers: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        """`answers` are the task's, for each of the batch's parts. A blend of two images has no label to get wrong."""
        if batch.indices is not None and None not in answers and not batch.targets.is_floating_point():
            self._indices.append(batch.indices)
            self._labels.append(batch.targets)
            self._answers += filter(None, answers)

    def drain(self, ranks: Ranks, earlier: Tensor) -> Tensor:
        """The table `earlier`, with the wrong answers of all ranks since the last call."""
        own = no_mistakes()
        if self._indices:
            probability, prediction = (torch.cat(parts).cpu() for parts in zip(*self._answers, strict=True))
            index, label = torch.from_numpy(np.concatenate(self._indices)), torch.cat(self._labels).cpu()
            columns = [column.double() for column in (index, label, prediction, probability, probability)]
            own = torch.stack(columns, dim=1)[(label != prediction) & probability.isfinite()]
            self._indices, self._labels, self._answers = [], [], []
        return _merged(torch.cat([earlier, *ranks.gather(own)]))


def _merged(table: Tensor) -> Tensor:
    rows = table.numpy()
    rows = rows[np.lexsort((-rows[:, PROBABILITY], rows[:, INDEX]))]
    _, surest, image = np.unique(rows[:, INDEX], return_index=True, return_inverse=True)
    merged = rows[surest]
    merged[:, TOTAL] = np.bincount(image, rows[:, TOTAL])
    return torch.from_numpy(merged[np.argsort(-merged[:, TOTAL], kind="stable")[:_MOST_ROWS]])


def persistent(table: Tensor, epochs: int) -> Tensor:
    """Without the training images that were wrong only while the model knew little, as every image is at first."""
    return table[table[:, TOTAL] > min(1, epochs / 2)]
