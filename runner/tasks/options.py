"""The `task` group's settings."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.bounds import Probability


@dataclass(frozen=True)
class DistillationOptions:
    kind: Literal["distillation"] = "distillation"
    teacher: str | None = None
    temperature: Annotated[float, Interval(ge=0.01, le=100)] = 2.0
    weight: Probability = 0.5
