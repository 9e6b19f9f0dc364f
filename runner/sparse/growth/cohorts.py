"""Yuan et al.'s learning rate for each cohort: the weights of a layer that one growth added."""

import torch
from torch import Tensor, nn

from runner.sparse.stages import StepHook


class CohortRates(StepHook):
    """Scales each cohort's update by its norm over the first cohort's. That suits any optimizer."""

    def __init__(self, cohorts: list[tuple[nn.Parameter, Tensor]]) -> None:
        self._layers = [
            (weight, [(born == stage).to(weight.device, weight.dtype) for stage in born.unique()])
            for weight, born in cohorts
        ]
        self._before: list[Tensor] = []

    def before_step(self, step: int) -> None:
        self._before = [weight.clone() for weight, _ in self._layers]

    def after_step(self, step: int) -> None:
        for (weight, members), before in zip(self._layers, self._before, strict=True):
            norms = [torch.linalg.vector_norm(before * cohort) for cohort in members]
            # A cohort that starts at zero must still be able to leave it.
            rates = [(norm / norms[0].clamp(min=1e-12)).clamp(0.1, 10) for norm in norms]
            change = (weight - before) * sum(rate * cohort for rate, cohort in zip(rates, members, strict=True))
            weight.copy_(before + change)
        self._before = []
