"""Number types with limits. The config parser enforces them wherever an options class uses one."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class Bounds:
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def admits(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        limits = ((name.replace("_", " "), limit) for name, limit in vars(self).items() if limit is not None)
        return " and ".join(f"{words} {limit}" for words, limit in limits)


Count = Annotated[int, Bounds(at_least=0)]
PositiveInt = Annotated[int, Bounds(at_least=1)]
NonNegative = Annotated[float, Bounds(at_least=0)]
Positive = Annotated[float, Bounds(above=0)]
Probability = Annotated[float, Bounds(at_least=0, at_most=1)]
Share = Annotated[float, Bounds(at_least=0, below=1)]
Scale = Annotated[float, Bounds(above=0, at_most=1)]
