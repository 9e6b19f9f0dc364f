"""The `task` group's settings."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import NonNegative, Probability, Resumable


@dataclass(frozen=True)
class ClassificationOptions:
    kind: Literal["classification", "distillation"] = "classification"
    class_weights: Resumable[Literal["balanced"] | tuple[NonNegative, ...] | None] = None

    def __post_init__(self) -> None:
        if self.class_weights is not None and not any(self.class_weights):
            raise UserError("task.class_weights needs a number above 0 for at least one class, or null.")


@dataclass(frozen=True)
class DistillationOptions(ClassificationOptions):
    kind: Literal["distillation"] = "distillation"
    teacher: Resumable[str | None] = None  # a run folder or a weights file
    temperature: Resumable[Annotated[float, Interval(ge=0.01, le=100)]] = 2.0  # softens both models' probabilities
    weight: Resumable[Probability] = 0.5  # the teacher's share of the loss; the labels have the rest
