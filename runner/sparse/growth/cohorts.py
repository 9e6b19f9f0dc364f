"""A cohort is the weights that one growth added. They may get a rate of their own, and what they carry is logged."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from runner.sparse.growth.plan import AnySize, GrowthPlan, Size
from runner.sparse.growth.widening import Widening
from runner.sparse.stages import StepHook

# Of the re-warming, the part spent rising. Over the rest, the rate returns to the run's own.
_RISING_SHARE = 0.25


class Cohorts(StepHook):
    """Rates act on each step's update, so that they suit any optimizer."""

    def __init__(
        self, plan: GrowthPlan, earlier: Sequence[AnySize], size: Size, weights: Mapping[str, Tensor], steps: float
    ) -> None:
        """The model has grown through the `earlier` sizes to `size`. Re-warming lasts for `steps`."""
        self._weights, self._rewarm, self._rewarm_steps = weights, plan.options.rewarm, steps
        self._widening, self._blocks = plan.widening(earlier[-1], size), plan.added_blocks(earlier[-1], size)
        # Each is a parameter with 1 where the last growth added to it, or with such a mask for every cohort.
        self._newest = list(self._newest_weights()) if self._rewarm else []
        self._by_growth: list[tuple[Tensor, list[Tensor]]] = []
        self._before: dict[Tensor, Tensor] = {}
        if plan.options.cohort_lr:
            widenings = list(filter(None, map(plan.widening, earlier, [*earlier[1:], size])))  # type: ignore[arg-type]
            for name, weight in weights.items():
                if weight.ndim > 1 and any(widening.changes(name) for widening in widenings):
                    cohort = _cohort_of(name, weight, widenings)
                    self._by_growth.append((weight, [(cohort == number).to(weight) for number in cohort.unique()]))

    def before_step(self, step: int) -> None:
        scaled = [*self._by_growth, *(self._newest if step < self._rewarm_steps else ())]
        self._before = {weight: weight.clone() for weight, _ in scaled}

    def after_step(self, step: int) -> None:
        for weight, members in self._by_growth:  # Yuan et al.: in proportion to the cohort's norm
            before = self._before[weight]
            norms = [torch.linalg.vector_norm(before * cohort) for cohort in members]
            # A cohort that starts at zero must still be able to leave it.
            rates = [(norm / norms[0].clamp(min=1e-12)).clamp(0.1, 10) for norm in norms]
            change = (weight - before) * sum(rate * cohort for rate, cohort in zip(rates, members, strict=True))
            weight.copy_(before + change)
        if self._rewarm and step < self._rewarm_steps:
            done = step / self._rewarm_steps
            factor = 1 + (self._rewarm - 1) * min(done / _RISING_SHARE, (1 - done) / (1 - _RISING_SHARE))
            for weight, is_new in self._newest:
                weight.addcmul_(weight - self._before[weight], is_new, value=factor - 1)
        self._before = {}

    def figures(self) -> dict[str, float]:
        sizes = [[float(part.detach().float().square().mean().sqrt()) for part in pair] for pair in self._outgoing()]
        ratios = [new / old for new, old in sizes if old]
        return {"new_unit_weight": sum(ratios) / len(ratios)} if ratios else {}

    def _outgoing(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A layer's weights that pass on what the newest units compute, and those that do so for the old ones."""
        for name, weight in self._weights.items():
            block, last = next((pair for pair in self._blocks if pair[0].holds(name)), (None, None))
            if block and last:
                old = self._weights.get(block.counterpart(name, last))
                if name in block.zero_init and name.endswith("weight") and old is not None:
                    yield weight, old
            elif self._widening and self._widening.fan_in_ratio(name) != 1:
                yield self._widening.outgoing(name, weight)

    def _newest_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name, weight in self._weights.items():
            if any(block.holds(name) for block, _ in self._blocks):
                yield weight, weight.new_ones(())
            elif self._widening and self._widening.changes(name):
                yield weight, torch.empty_like(weight).copy_(_cohort_of(name, weight, [self._widening]))


def _cohort_of(name: str, weight: Tensor, widenings: list[Widening]) -> Tensor:
    """For each entry of the weight, which of the widenings added it, from 1. Entries from before them have 0."""
    cohort = torch.zeros(weight.shape)
    for widening in reversed(widenings):
        cohort = widening.narrowed(name, cohort)
    for number, widening in enumerate(widenings, start=1):
        cohort = widening.padded(name, cohort, number)
    return cohort
