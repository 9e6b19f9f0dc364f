"""`task=distillation`: classification that also learns from a trained model's outputs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from runner.tasks.base import Batch
from runner.tasks.classification import Classification


class Distillation(Classification):
    """Held-out data is scored as in classification, so only training needs the teacher."""

    def __init__(self, temperature: float = 2.0, weight: float = 0.5, label_smoothing: float = 0.0) -> None:
        super().__init__(label_smoothing)
        self.temperature, self.weight = temperature, weight

    def learn_from(self, teacher: Callable[[Tensor], Tensor], flops: float) -> None:
        """`teacher` gives logits for the run's own inputs and classes, at `flops` a sample."""
        self._teacher, self.extra_flops = teacher, flops

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        with torch.no_grad():
            soft_targets = (self._teacher(batch.inputs) / self.temperature).softmax(1)
        gaps = kl_div((outputs / self.temperature).log_softmax(1), soft_targets, reduction="none").sum(1)
        gap = self.weighted_mean(gaps, batch.targets)
        # Softening divides the gradients by the temperature's square (Hinton et al., 2015).
        return (1 - self.weight) * super().loss(outputs, batch) + self.weight * self.temperature**2 * gap
