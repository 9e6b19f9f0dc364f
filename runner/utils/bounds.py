"""Number types with limits. The config parser enforces them wherever an options class uses one."""

from typing import Annotated

from annotated_types import Interval

Count = Annotated[int, Interval(ge=0)]
PositiveInt = Annotated[int, Interval(ge=1)]
NonNegative = Annotated[float, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0)]
Probability = Annotated[float, Interval(ge=0, le=1)]
Share = Annotated[float, Interval(ge=0, lt=1)]
Scale = Annotated[float, Interval(gt=0, le=1)]
