"""When to rewire, and how much."""

import math
from dataclasses import dataclass

from runner.errors import UserError
from runner.sparse.rewiring.options import RigLOptions

_PUBLISHED_INTERVAL = 100
_FEWEST_UPDATES = 20  # a short run rewires more often, so as to get about this many


@dataclass(frozen=True)
class Timetable:
    every: int
    end: int  # from this step on, the masks are fixed
    first_fraction: float

    @property
    def updates(self) -> int:
        return max(self.end - 1, 0) // self.every

    def fraction(self, step: int) -> float:
        """The share of each layer's weights to drop at `step`: half a cosine, down to nothing at the end."""
        return self.first_fraction * (1 + math.cos(math.pi * step / self.end)) / 2


def fit_timetable(options: RigLOptions, total_steps: int) -> Timetable:
    end = 0 if options.regrow == "none" else round(options.until * total_steps)
    if options.regrow != "none" and options.every is not None and options.every >= end:
        raise UserError(
            f"sparse.every={options.every} would never rewire: the masks are fixed from step {end} of {total_steps}. "
            "Lower it, train longer, or set sparse.every=null to fit it to the run."
        )
    every = options.every or max(1, min(_PUBLISHED_INTERVAL, end // _FEWEST_UPDATES))
    return Timetable(every, end, options.drop_fraction)
