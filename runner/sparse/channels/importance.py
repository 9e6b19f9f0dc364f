"""How much each channel matters. Scores are for each position along each axis of a parameter, to be summed by set."""

import torch
from torch import Tensor

from runner.sparse.stages import LiveWeights, StepHook, Tensors

ByAxis = dict[str, list[Tensor]]


def magnitudes(weights: Tensors, parameters: list[str]) -> ByAxis:
    """The squared weights of the layers."""
    return {name: _axis_sums(weights[name].square()) for name in parameters if weights[name].ndim > 1}


class Taylor(StepHook):
    """Silencing a slice of weights changes the loss by about its sum of weight x gradient. Adds up the squares."""

    def __init__(self, live: LiveWeights, sums: ByAxis) -> None:
        self._parameters, self._sums = live.parameters, sums

    def with_gradients(self, step: int, skipped: Tensor) -> None:
        if skipped:
            return
        for name, weight in self._parameters.items():
            if weight.grad is not None and not weight.grad.is_sparse:
                squares = [each.square() for each in _axis_sums(weight.float() * weight.grad.float())]
                earlier = self._sums.get(name)
                self._sums[name] = list(map(torch.add, earlier, squares)) if earlier else squares


def _axis_sums(values: Tensor) -> list[Tensor]:
    return [values.movedim(axis, 0).reshape(size, -1).sum(1) for axis, size in enumerate(values.shape)]
