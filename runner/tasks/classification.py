"""`task=classification`: one class for each sample."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from runner.data.source import DataInfo
from runner.errors import UserError
from runner.reporting.figures import ACCURACY, LOSS
from runner.tasks.base import Batch, Metric, Task, TrainingContext
from runner.utils.model_calls import logits_of

log = logging.getLogger(__name__)

_RANKED = 5
_SHOWN = 10  # classes in a message


class Ranking(NamedTuple):
    """Each sample's likeliest classes, the likeliest first."""

    labels: Tensor
    probabilities: Tensor


class Classification(Task):
    metrics: tuple[Metric, ...] = (
        ACCURACY,
        Metric("acc5", label="top-5", percent=True),
        LOSS,
        Metric("balanced_acc1", label="balanced top-1", percent=True),
        Metric("f1", label="macro F1", percent=True),
    )
    reads_images = True
    class_weights: Tensor | None = None  # of the training loss, on the device
    _asked_weights: str | Sequence[float] | None = None

    def __init__(self, label_smoothing: float = 0.0, class_weights: str | Sequence[float] | None = None) -> None:
        self.label_smoothing, self._asked_weights = label_smoothing, class_weights

    def prepare_training(self, context: TrainingContext) -> None:
        if self._asked_weights and context.class_counts:
            weights = class_weights(self._asked_weights, context.info.classes, context.class_counts())
            self.class_weights = torch.tensor(weights).to(context.device)

    def outputs(self, returned: Any) -> Tensor:
        return logits_of(returned)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        if self.class_weights is None:
            return cross_entropy(outputs, batch.targets, label_smoothing=self.label_smoothing)
        losses = cross_entropy(outputs, batch.targets, label_smoothing=self.label_smoothing, reduction="none")
        return self.weighted_mean(losses, batch.targets)

    def weighted_mean(self, losses: Tensor, targets: Tensor) -> Tensor:
        """torch divides by the batch's own weights, which would make a run depend on how its batches are split."""
        if (weights := self.class_weights) is None:
            return losses.mean()
        return (losses * (targets @ weights if targets.is_floating_point() else weights[targets])).mean()

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        targets: Any = batch.targets
        sums = {
            "loss": cross_entropy(outputs, targets, reduction="sum"),
            "acc1": 100 * (outputs.argmax(1) == targets).sum(),
        }
        if outputs.shape[1] > _RANKED:
            sums["acc5"] = 100 * (self.predict(outputs).labels == targets[:, None]).sum()
        return sums

    def class_pairs(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        return torch.stack([batch.targets, outputs.argmax(1)], dim=1)

    def answers(self, outputs: Tensor) -> tuple[Tensor, Tensor] | None:
        return outputs.detach().softmax(1).max(1) if isinstance(outputs, Tensor) else None  # a subclass's may not be

    def predict(self, outputs: Tensor) -> Ranking:
        labels = outputs.topk(min(_RANKED, outputs.shape[1])).indices
        return Ranking(labels, outputs.softmax(1).gather(1, labels))

    def check(self, outputs: Tensor, batch: Batch, info: DataInfo) -> None:
        if info.classes and tuple(outputs.shape) != (batch.size, len(info.classes)):
            raise UserError(
                f"The model gives outputs of shape {tuple(outputs.shape[1:])} for each {info.noun}, but the dataset "
                f"has {len(info.classes)} classes. Let its constructor take `num_classes`, which the runner fills in."
            )


def class_weights(asked: str | Sequence[float], classes: Sequence[str], counts: np.ndarray | None) -> list[float]:
    """`balanced` gives every class the same total, and an average sample the weight 1. `counts` are of training."""
    if not isinstance(asked, str):
        if len(asked) != len(classes):
            order = ", ".join(classes) if len(classes) <= _SHOWN else ", ".join([*classes[:_SHOWN], "..."])
            raise UserError(
                f"task.class_weights has {len(asked)} numbers for {len(classes)} classes. Give one for each, in this "
                f"order: {order}."
            )
        weights = list(map(float, asked))
    elif counts is None:
        raise UserError(
            "task.class_weights=balanced needs the labels beforehand. Give your dataset a `targets` list, or give "
            "the weights as a list."
        )
    else:
        # A class without samples is never a target, so its weight does not matter.
        weights = (counts.sum() / np.count_nonzero(counts) / counts.clip(min=1) * (counts > 0)).tolist()
    if len(classes) <= _SHOWN:
        log.info(
            "Class weights: %s",
            ", ".join(f"{name} {weight:.3g}" for name, weight in zip(classes, weights, strict=True)),
        )
    else:
        log.info("Class weights: from %.3g to %.3g", min(weights), max(weights))
    return weights
