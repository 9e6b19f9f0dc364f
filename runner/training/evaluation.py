"""Scores a model on a held-out split, counting each sample once over all ranks."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.data.source import Batch
from runner.reporting.figures import Figures
from runner.sparse.stages import Tensors
from runner.tasks.base import Task
from runner.training.engine import Engine
from runner.training.mistakes import AnswerLog, no_mistakes


class EvaluationStoppedError(Exception):
    """A stop was requested; every rank raises this together."""


class Scores(NamedTuple):
    figures: Figures  # the task's metrics by name, None for any that this data does not have, and `samples`
    confusion: Tensor | None  # of a task that sorts samples into classes
    mistakes: Tensor


def score_split(
    engine: Engine,
    task: Task,
    batches: Generator[Batch, None, None],
    weights: Tensors | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Scores:
    by_batch: dict[str, list[Tensor]] = {}
    pairs: list[Tensor] = []
    answers, samples, stopped = AnswerLog(), 0, False
    with engine.evaluating(weights) as forward, closing(batches):
        for batch in batches:
            if stopped := should_stop():
                break
            outputs = forward(batch.inputs)
            for name, total in batch_sums(task, outputs, batch).items():
                by_batch.setdefault(name, []).append(total)
            if (sorted_as := task.class_pairs(outputs, batch)) is not None:
                pairs.append(sorted_as)
            answers.add(batch, [task.answers(outputs)])
            samples += batch.size
    own = {name: torch.stack(totals).cpu().double().sum(0) for name, totals in by_batch.items()}
    pairs = [torch.cat(pairs).cpu()] if pairs else []
    sums, everyones_pairs, counts, stops = zip(*engine.ranks.gather((own, pairs, samples, stopped)), strict=True)
    if any(stops):
        raise EvaluationStoppedError
    # The first rank has a part of every batch, where a later one may have none at all.
    totals = {name: torch.stack([each[name] for each in sums if name in each]).sum(0) for name in sums[0]}
    figures: Figures = {"loss": float(totals["loss"]) / sum(counts)}
    confusion = None
    if everyones_pairs[0]:
        confusion = count_pairs(torch.cat([part for each in everyones_pairs for part in each]))
        figures |= class_averages(confusion)
    figures |= {name: float(value) for name, value in task.figures(totals, sum(counts)).items()}
    figures = dict.fromkeys(metric.name for metric in task.metrics) | figures | {"samples": sum(counts)}
    return Scores(figures, confusion, answers.drain(engine.ranks, no_mistakes()))


def batch_sums(task: Task, outputs: Any, batch: Batch) -> dict[str, Tensor]:
    """What the task measures, with the loss among it."""
    sums = task.measure(outputs, batch)
    if "loss" not in sums:
        sums["loss"] = task.loss(outputs, batch) * batch.size
    return {name: torch.as_tensor(total) for name, total in sums.items()}


def prefixed(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix}_{name}": value for name, value in figures.items()}


def count_pairs(pairs: Tensor) -> Tensor:
    """Rows of (true class, predicted class, count). A full matrix would take gigabytes at ImageNet-21k's size."""
    classes = int(pairs.max()) + 1
    cells, counts = (pairs[:, 0] * classes + pairs[:, 1]).unique(return_counts=True)
    return torch.stack([cells // classes, cells % classes, counts], dim=1)


def class_averages(confusion: Tensor) -> dict[str, float]:
    """In percent. Recall is averaged over the classes with samples, and F1 over those predicted as well."""
    true, predicted, counts = confusion.unbind(1)
    classes, counts = int(confusion[:, :2].max()) + 1, counts.double()
    samples, guesses = true.bincount(counts, classes), predicted.bincount(counts, classes)
    hits = true.bincount(counts * (true == predicted), classes)
    return {
        "balanced_acc1": 100 * float((hits / samples).nanmean()),
        "f1": 100 * float((2 * hits / (samples + guesses)).nanmean()),
    }
