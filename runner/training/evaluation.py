"""Scores a model on a held-out split, counting each sample once over all ranks."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from runner.data.source import Batch
from runner.reporting.figures import Figures
from runner.sparse.stages import Tensors
from runner.tasks.base import Task
from runner.tasks.confusion import class_averages, count_pairs
from runner.training.engine import Engine


class EvaluationStoppedError(Exception):
    """A stop was requested; every rank raises this together."""


class Scores(NamedTuple):
    figures: Figures  # the task's metrics by name, None for any that this data does not have, and `samples`
    confusion: Tensor | None  # of a task that sorts samples into classes


def evaluate(
    engine: Engine, task: Task, batches: Generator[Batch, None, None], weights: Tensors | None = None
) -> Figures:
    return score_split(engine, task, batches, weights).figures


def score_split(
    engine: Engine,
    task: Task,
    batches: Generator[Batch, None, None],
    weights: Tensors | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Scores:
    by_batch: dict[str, list[Tensor]] = {}
    pairs: list[Tensor] = []
    samples, stopped = 0, False
    with engine.evaluating(weights) as forward, closing(batches):
        for batch in batches:
            if stopped := should_stop():
                break
            outputs = forward(batch.inputs)
            measured = task.measure(outputs, batch)
            if "loss" not in measured:
                measured["loss"] = task.loss(outputs, batch) * batch.size
            for name, total in measured.items():
                by_batch.setdefault(name, []).append(torch.as_tensor(total))
            if (sorted_as := task.class_pairs(outputs, batch)) is not None:
                pairs.append(sorted_as)
            samples += batch.size
    own = {name: torch.stack(totals).cpu().double().sum(0) for name, totals in by_batch.items()}
    pairs = [torch.cat(pairs).cpu()] if pairs else []
    sums, everyones_pairs, counts, stops = zip(*engine.ranks.gather((own, pairs, samples, stopped)), strict=True)
    if any(stops):
        raise EvaluationStoppedError
    # The first rank has a part of every batch, where a later one may have none at all.
    totals = {name: torch.stack([each[name] for each in sums if name in each]).sum(0) for name in sums[0]}
    figures = {"loss": float(totals["loss"]) / sum(counts)}
    confusion = None
    if everyones_pairs[0]:
        confusion = count_pairs(torch.cat([part for each in everyones_pairs for part in each]))
        figures |= class_averages(confusion)
    figures |= {name: float(value) for name, value in task.figures(totals, sum(counts)).items()}
    return Scores(dict.fromkeys(metric.name for metric in task.metrics) | figures | {"samples": sum(counts)}, confusion)


def prefixed(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix}_{name}": value for name, value in figures.items()}
