"""The base of every task. The loop, the engine and the cost model know a network's purpose only through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.data.source import Batch, DataInfo
from runner.errors import UserError
from runner.reporting.figures import LOSS, Metric
from runner.weights.read import WeightsFile

__all__ = ["Batch", "Metric", "Task"]


@dataclass(frozen=True)
class TrainingContext:
    """What a task may need before the first step."""

    info: DataInfo
    preprocessing: dict[str, Any]  # of the run's images, as a checkpoint stores it
    device: torch.device
    class_counts: Callable[[], np.ndarray | None] | None  # of the training split; None where the data is not open
    # From weights and what they take and give, to their forward pass on the device, and its FLOPs for a sample.
    load_teacher: Callable[[WeightsFile, DataInfo], tuple[Callable[[Tensor], Tensor], float]]


class Task(ABC):
    """Only `loss` has to be written. A task keeps no state between batches."""

    # The first is the headline: tables and pictures show it, and it is the usual `objective`.
    metrics: tuple[Metric, ...] = (LOSS,)
    # Whether a user's dataset gives images, to be resized, augmented and normalised. If not, it is only batched.
    reads_images = False
    # What `loss` spends on a sample beside the model's own passes, for `train_flops`.
    extra_flops = 0.0

    def teacher_weights(self) -> WeightsFile | None:
        """Those of a model that the task learns from. What it trained on counts as trained on by the run."""
        return None

    def prepare_training(self, context: TrainingContext) -> None:  # noqa: B027
        """Called once, by the modes that take training steps."""

    def example(self, info: DataInfo, samples: int, image_size: int | None = None) -> Batch:
        """A made-up batch on the CPU, with which the model is measured, traced and exported."""
        return info.blank_batch(samples, image_size)

    def outputs(self, returned: Any) -> Any:
        """The part of what the model returns that the methods below need. They get it in fp32."""
        return returned

    @abstractmethod
    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The mean over the batch's samples."""

    def measure(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Sums over a held-out batch's samples, by name. The loss is added, unless one is named `loss`."""
        return {}

    def figures(self, sums: dict[str, Tensor], samples: int) -> dict[str, float]:
        """The metrics, from those sums over the whole split and all ranks."""
        return {name: float(total) / samples for name, total in sums.items()}

    def class_pairs(self, outputs: Any, batch: Batch) -> Tensor | None:
        """Where samples have classes: a row for each, of its true and its predicted class. They give classes.csv."""
        return None

    def answers(self, outputs: Any) -> tuple[Tensor, Tensor] | None:
        """Where samples have classes: the probability of each one's likeliest, and that class. For mistakes.csv."""
        return None

    def predict(self, outputs: Any) -> Any:
        """The answers for a batch."""
        return outputs

    def check(self, outputs: Any, batch: Batch, info: DataInfo) -> None:
        """Raises UserError unless the model's outputs for the example suit the task."""
        loss = self.loss(outputs, batch)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UserError(f"{type(self).__name__}.loss must return a tensor of one number, the mean over the batch.")
