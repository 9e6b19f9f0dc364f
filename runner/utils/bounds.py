"""Annotations for settings. The config parser enforces them wherever an options class uses one."""

from typing import Annotated, TypeVar

from annotated_types import Interval

Count = Annotated[int, Interval(ge=0)]
PositiveInt = Annotated[int, Interval(ge=1)]
NonNegative = Annotated[float, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0)]
Probability = Annotated[float, Interval(ge=0, le=1)]
Share = Annotated[float, Interval(ge=0, lt=1)]
Scale = Annotated[float, Interval(gt=0, le=1)]


_T = TypeVar("_T")
RESUMABLE = "resumable"
# A resumed run may change it: the model, the stages and the position in the data stay meaningful.
Resumable = Annotated[_T, RESUMABLE]
