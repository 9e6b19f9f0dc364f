"""How much each channel matters, and how many each set keeps within a budget of FLOPs."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from runner.sparse.stages import LiveWeights, StepHook, Tensors

ByAxis = dict[str, list[Tensor]]  # a score for each position along each axis of a parameter, to be summed by set
Sizes = dict[str, int]
# The FLOPs at these sizes: of the whole model, or of just the layers that depend on the named set.
Cost = Callable[[Sizes, str | None], int]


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


def allowed_sizes(size: int, step: int, least: int) -> list[int]:
    """The sizes that a set may take, from its own downwards."""
    return sorted({size, *range(step, size, step), min(least, size)}, reverse=True)


def allocate(scores: Mapping[str, Tensor], allowed: Mapping[str, Sequence[int]], cost: Cost, budget: float) -> Sizes:
    """Steps down where the least is lost for each FLOP saved, then back up wherever there is still room.

    Where the budget cannot be met, every set ends at its least.
    """
    losses = {name: _losses(scores[name], choices) for name, choices in allowed.items()}
    at, sizes = dict.fromkeys(allowed, 0), {name: choices[0] for name, choices in allowed.items()}
    flops = cost(sizes, None)

    def moves(direction: int) -> list[tuple[float, int, str]]:
        """For each set, what its next size changes in loss and in FLOPs."""
        found = []
        for name, choices in allowed.items():
            if 0 <= (place := at[name] + direction) < len(choices):
                change = cost(sizes | {name: choices[place]}, name) - cost(sizes, name)
                found += [(abs(losses[name][place] - losses[name][at[name]]), abs(change), name)] * bool(change)
        return found

    def take(move: tuple[float, int, str], direction: int) -> int:
        _, change, name = move
        at[name] += direction
        sizes[name] = allowed[name][at[name]]
        return flops - direction * change

    while flops > budget and (down := moves(1)):
        # What a step saves beyond the budget is worth nothing.
        flops = take(min(down, key=lambda move: move[0] / min(move[1], flops - budget)), 1)
    while up := [move for move in moves(-1) if flops + move[1] <= budget]:
        flops = take(max(up, key=lambda move: move[0] / move[1]), -1)
    return sizes


def _losses(scores: Tensor, choices: Sequence[int]) -> list[float]:
    """At first the sum of the scores that go. It then rises faster, since the last channels have no others to help."""
    kept = scores.sort(descending=True).values.cumsum(0).tolist()
    return [kept[-1] * math.log(kept[-1] / kept[size - 1]) if kept[-1] else 0.0 for size in choices]
