"""Chooses a layer's connections. It works on the CPU and draws only from the generator given, so ranks agree."""

import numpy as np
import torch
from torch import Tensor

from runner.sparse.pruning.selection import prune_smallest, survivors


def largest(values: Tensor, among: Tensor, count: int) -> Tensor:
    """The `count` places of largest magnitude where `among` is True, or all of them if they are fewer."""
    return prune_smallest({"": values}, {"": among}, among.numel() - count)[""]


def at_random(among: Tensor, count: int, random: np.random.Generator) -> Tensor:
    chosen = np.zeros(among.numel(), dtype=bool)
    chosen[random.choice(np.flatnonzero(among.numpy()), count, replace=False)] = True
    return torch.from_numpy(chosen).view(among.shape)


def rewired_by_gradient(weight: Tensor, gradient: Tensor, mask: Tensor, count: int) -> Tensor:
    """RigL: drops the `count` smallest weights, and takes as many of the steepest places, which may be the same."""
    kept = largest(weight, mask, survivors(mask) - count)
    # A place with no gradient, as behind a dead unit, is no better than the weight that it would replace.
    chosen = kept | largest(gradient, ~kept & (gradient != 0), count)
    if lacking := survivors(mask) - survivors(chosen):
        chosen |= largest(weight, mask & ~chosen, lacking)
    return chosen


def rewired_at_random(weight: Tensor, mask: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """SET: drops the same weights as RigL, and takes any places."""
    kept = largest(weight, mask, survivors(mask) - count)
    return kept | at_random(~kept, count, random)
