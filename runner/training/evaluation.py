"""Scores a model on a held-out split, counting each sample once over all ranks."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import torch

from runner.data.source import Data, Feed, HeldOut
from runner.hardware.engine import Engine
from runner.hardware.ranks import Ranks
from runner.sparse.stages import Tensors


class EvaluationStoppedError(Exception):
    """A stop was requested; every rank raises this together."""


@dataclass(frozen=True)
class Score:
    loss: float
    acc1: float
    acc5: float | None  # None with five classes or fewer
    samples: int


def evaluate(
    engine: Engine,
    data: Data,
    feed: Feed,
    ranks: Ranks,
    *,
    split: HeldOut = "val",
    limit: int | None = None,
    weights: Tensors | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Score:
    ranked = min(5, len(data.info.classes))
    per_batch = []
    samples = stopped = 0
    with engine.evaluating(weights) as predict, closing(data.eval_batches(feed, split, limit)) as batches:
        for images, targets, _ in batches:
            if stopped := should_stop():
                break
            logits = predict(images)
            top1 = logits.argmax(1) == targets
            top5 = (logits.topk(ranked).indices == targets[:, None]).any(1)
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
            per_batch.append(torch.stack([loss, top1.sum().float(), top5.sum().float()]))
            samples += len(targets)
    totals = torch.stack(per_batch).cpu().double().sum(0).tolist() if per_batch else [0.0] * 3
    loss_sum, right1, right5, count, stops = ranks.sum([*totals, samples, stopped])
    if stops:
        raise EvaluationStoppedError
    acc5 = 100 * right5 / count if len(data.info.classes) > 5 else None
    return Score(loss_sum / count, 100 * right1 / count, acc5, int(count))
