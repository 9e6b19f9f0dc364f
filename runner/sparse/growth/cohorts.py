"""A cohort is the weights that one growth added. They may get a rate of their own, and what they carry is logged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.plan import AnySize, GrowthPlan, Size
from runner.sparse.growth.widening import Widening
from runner.sparse.stages import StepHook

# Of the re-warming, the part spent rising. Over the rest, the rate returns to the run's own.
_RISING_SHARE = 0.25


@dataclass
class Cohorts(StepHook):
    """Rates act on each step's update, so that they suit any optimizer."""

    options: GrowthOptions
    rewarm_steps: float
    # Each gives a layer's weights that pass on what the newest units compute, and those that do so for the old ones.
    outgoing: list[Callable[[], tuple[Tensor, Tensor]]]
    newest: list[tuple[Tensor, Tensor]]  # a parameter, and 1 where the last growth added to it
    by_growth: list[tuple[Tensor, list[Tensor]]]  # a parameter, and such a mask for each cohort from the first
    _before: dict[Tensor, Tensor] = field(default_factory=dict)

    def before_step(self, step: int) -> None:
        scaled = [*self.by_growth, *(self.newest if step < self.rewarm_steps else ())]
        self._before = {weight: weight.clone() for weight, _ in scaled}

    def after_step(self, step: int) -> None:
        for weight, members in self.by_growth:  # Yuan et al.: in proportion to the cohort's norm
            before = self._before[weight]
            norms = [torch.linalg.vector_norm(before * cohort) for cohort in members]
            # A cohort that starts at zero must still be able to leave it.
            rates = [(norm / norms[0].clamp(min=1e-12)).clamp(0.1, 10) for norm in norms]
            change = (weight - before) * sum(rate * cohort for rate, cohort in zip(rates, members, strict=True))
            weight.copy_(before + change)
        if self.options.rewarm is not None and step < self.rewarm_steps:
            factor = rewarming(step / self.rewarm_steps, self.options.rewarm)
            for weight, is_new in self.newest:
                weight.addcmul_(weight - self._before[weight], is_new, value=factor - 1)
        self._before = {}

    def figures(self) -> dict[str, float]:
        sizes = [[float(part.detach().float().square().mean().sqrt()) for part in pair()] for pair in self.outgoing]
        ratios = [new / old for new, old in sizes if old]
        return {"new_unit_weight": sum(ratios) / len(ratios)} if ratios else {}


def newest_weights(
    plan: GrowthPlan, before: AnySize, after: Size, weights: Mapping[str, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Each weight that the growth added to, with 1 where it did."""
    widening, blocks = plan.widening(before, after), plan.added_blocks(before, after)
    newest = []
    for name, weight in weights.items():
        if any(block.holds(name) for block, _ in blocks):
            newest.append((weight, weight.new_ones(())))
        elif widening and widening.changes(name):
            newest.append((weight, torch.empty_like(weight).copy_(births(name, weight, [widening]))))
    return newest


def births(name: str, weight: Tensor, widenings: list[Widening]) -> Tensor:
    """For each entry of the weight, which of the widenings added it, from 1. Entries from before them have 0."""
    born = torch.zeros(weight.shape)
    for widening in reversed(widenings):
        born = widening.narrowed(name, born)
    for number, widening in enumerate(widenings, start=1):
        born = widening.padded(name, born, number)
    return born


def rewarming(done: float, peak: float) -> float:
    """The factor on new weights' rate when that share of the re-warming is done: from 1 up to `peak`, and back."""
    height = done / _RISING_SHARE if done < _RISING_SHARE else (1 - done) / (1 - _RISING_SHARE)
    return 1 + (peak - 1) * height
