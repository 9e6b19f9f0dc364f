"""Chooses the weights to prune or regrow. It works on the CPU in fp32, with seeded generators, so ranks agree."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from runner.sparse.stages import Tensors

_LARGEST = torch.finfo(torch.float32).max


def prune_smallest(
    weights: Mapping[str, Tensor], masks: Tensors, zeros: int, protected: Tensors | None = None
) -> Tensors:
    """New masks, inside `masks`, with `zeros` weights pruned in all. They are the smallest that are not protected."""
    wanted = zeros - sum(mask.numel() - survivors(mask) for mask in masks.values())
    candidates = {name: mask & ~protected[name] if protected else mask for name, mask in masks.items()}
    sizes = [survivors(mask) for mask in candidates.values()]
    wanted = min(wanted, sum(sizes))
    if wanted <= 0:
        return dict(masks)

    scores = np.concatenate([_magnitudes(weights[name]).numpy()[mask.numpy()] for name, mask in candidates.items()])
    threshold = np.partition(scores, wanted - 1)[wanted - 1]
    keep = scores >= threshold
    ties = np.flatnonzero(scores == threshold)
    tied_losers = wanted - int(np.count_nonzero(~keep))
    # Evenly spaced, so that equal weights (common in half precision) do not all leave the first layer.
    keep[ties[np.arange(tied_losers) * len(ties) // tied_losers]] = False

    pruned = {}
    for (name, mask), kept in zip(candidates.items(), np.split(keep, np.cumsum(sizes)[:-1]), strict=True):
        pruned[name] = masks[name].clone(memory_format=torch.contiguous_format)
        pruned[name].numpy()[mask.numpy()] = kept
    return pruned


def prune_sparing_layers(weights: Mapping[str, Tensor], masks: Tensors, zeros: int) -> tuple[Tensors, list[str]]:
    """As `prune_smallest`, but each layer keeps its largest weight. Also names the layers that would be empty."""
    pruned = prune_smallest(weights, masks, zeros)
    emptied = [name for name, mask in pruned.items() if masks[name].any() and not mask.any()]
    if emptied:
        protected = {name: _argmax_mask(weights[name], mask) for name, mask in masks.items()}
        pruned = prune_smallest(weights, masks, zeros, protected)
    return pruned, emptied


def n_of_m_mask(weight: Tensor, mask: Tensor, kept: int, group: int) -> Tensor:
    """The `kept` largest survivors of every `group` consecutive input channels."""
    scores = _magnitudes(weight).masked_fill(~mask, -1).movedim(1, -1)
    groups = scores.reshape(-1, group)
    winners = groups.argsort(dim=1, descending=True, stable=True)[:, :kept]
    keep = torch.zeros(groups.shape, dtype=torch.bool).scatter_(1, winners, True)
    return (keep.view(scores.shape).movedim(-1, 1) & mask).contiguous()


def shuffled(mask: Tensor, within: Tensor, generator: torch.Generator) -> Tensor:
    """As many survivors as `mask` has, at random places where `within` is True."""
    result = torch.zeros(mask.shape, dtype=torch.bool)
    result[within] = torch.randperm(survivors(within), generator=generator) < survivors(mask)
    return result


def survivors(mask: Tensor) -> int:
    return int(torch.count_nonzero(mask))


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


def _magnitudes(weight: Tensor) -> Tensor:
    # NaN counts as largest: pruning it would hide a diverged run.
    return weight.detach().cpu().float().abs().nan_to_num_(nan=_LARGEST, posinf=_LARGEST)


def _argmax_mask(weight: Tensor, mask: Tensor) -> Tensor:
    keep = torch.zeros(mask.numel(), dtype=torch.bool)
    keep[_magnitudes(weight).masked_fill(~mask, -1).flatten().argmax()] = True
    return keep.view(mask.shape)
