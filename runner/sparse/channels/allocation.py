"""How much each channel matters, and how many each set keeps within a budget of FLOPs or of time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.sparse.channels.options import ChannelsOptions
from runner.sparse.stages import LiveWeights, Tensors
from runner.sparse.structure.channels import Channels
from runner.sparse.structure.refit import InputProducts

ByAxis = dict[str, list[Tensor]]  # a score for each position along each axis of a parameter, to be summed by set
Sizes = dict[str, int]
# The FLOPs or the time at these sizes: of the whole model, or of just the layers that depend on the named set.
Cost = Callable[[Sizes, str | None], float]
# Removing a block is taken to lose this share of its channels' scores. ResNet-18 did best at 0.3, and ResNet-50 at 1.
_BLOCK_LOSS = 0.5


def magnitudes(weights: Tensors, parameters: list[str]) -> ByAxis:
    """The squared weights of the layers."""
    return {name: _axis_sums(it.square()) for name, it in weights.items() if name in parameters and it.ndim > 1}


class Taylor(InputProducts):
    """Silencing a slice of weights changes the loss by about its sum of weight x gradient. Adds up the squares."""

    def __init__(self, live: LiveWeights, sums: ByAxis, grams: Tensors) -> None:
        super().__init__(live, grams)
        self._parameters, self._sums = live.parameters, sums

    def with_gradients(self, step: int, skipped: Tensor) -> None:
        super().with_gradients(step, skipped)
        if skipped:
            return
        for name, weight in self._parameters.items():
            if weight.grad is not None and not weight.grad.is_sparse:
                squares = [each.square() for each in _axis_sums(weight.float() * weight.grad.float())]
                earlier = self._sums.get(name)
                self._sums[name] = list(map(torch.add, earlier, squares)) if earlier else squares


def _axis_sums(values: Tensor) -> list[Tensor]:
    return [values.movedim(axis, 0).reshape(size, -1).sum(1) for axis, size in enumerate(values.shape)]


def roundings(options: ChannelsOptions) -> Sequence[tuple[int, int]]:
    """Each a multiple and the least width, coarsest first. Vector kernels pad channels to 8 or 16."""
    given = options.width_multiple
    return ((16, 8), (8, 8), (4, 4), (2, 2), (1, 1)) if given == "auto" else [(given, given)]


def allowed_in(channels: Channels, multiple: int, least: int) -> dict[str, list[int]]:
    steps = {name: (channels.step(name, multiple), channels.step(name, least)) for name in channels.sizes}
    return {name: allowed_sizes(size, *steps[name]) for name, size in channels.sizes.items()}


def allowed_sizes(size: int, step: int, least: int) -> list[int]:
    """The sizes that a set may take, from its own downwards."""
    return sorted({size, *range(step, size, step), min(least, size)}, reverse=True)


def allocate(
    scores: Mapping[str, Tensor],
    allowed: Mapping[str, Sequence[int]],
    cost: Cost,
    budget: float,
    blocks: Mapping[str, Sequence[str]],
) -> Sizes:
    """Steps down where the least is lost for what is saved, then back up wherever there is still room.

    `blocks` may go whole, each with its own sets. Where the budget cannot be met, everything ends at its least.
    """
    losses = {name: _losses(scores[name], choices) for name, choices in allowed.items()}
    removed = {block: _BLOCK_LOSS * sum(float(scores[name].sum()) for name in own) for block, own in blocks.items()}
    allowed = {**allowed, **dict.fromkeys(blocks, (1, 0))}
    sizes = {name: choices[0] for name, choices in allowed.items()}
    total = cost(sizes, None)

    def loss(name: str, size: int) -> float:
        if name in blocks:
            return sum(loss(own, sizes[own]) for own in blocks[name]) if size else removed[name]
        return losses[name][size]

    def moves(direction: int) -> Iterator[_Move]:
        for name, choices in allowed.items():
            if 0 <= (place := choices.index(sizes[name]) + direction) < len(choices):
                size = choices[place]
                if change := cost(sizes | {name: size}, name) - cost(sizes, name):
                    yield _Move(name, size, loss(name, size) - loss(name, sizes[name]), change)

    while total > budget and (down := list(moves(1))):
        # What a step saves beyond the budget is worth nothing.
        move = min(down, key=lambda it: it.loss / min(-it.cost, total - budget))
        sizes[move.name], total = move.size, total + move.cost
    while up := [move for move in moves(-1) if total + move.cost <= budget and move.loss <= 0]:
        move = min(up, key=lambda it: it.loss / it.cost)
        sizes[move.name], total = move.size, total + move.cost
    return sizes


class _Move(NamedTuple):
    """A set or a block at its next size, and what that adds."""

    name: str
    size: int
    loss: float
    cost: float


def _losses(scores: Tensor, choices: Sequence[int]) -> dict[int, float]:
    """At first the sum of the scores that go. It then rises faster, since the last channels have no others to help."""
    kept = scores.sort(descending=True).values.cumsum(0).tolist()
    return {size: kept[-1] * math.log(kept[-1] / kept[size - 1]) if kept[-1] else 0.0 for size in choices}
