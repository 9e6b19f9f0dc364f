"""How tensors change size: an index map for each coupled dimension, applied alike to all of a model's state.

Growth and the removal of channels differ only in the maps that they choose.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from runner.sparse.stages import ModelState, Tensors
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.gains import Gain, Term
from runner.sparse.structure.widths import Widths

# A new weight has no direction yet, so these start at zero. Other state, such as Adam's squared gradients, sets
# the step's size and is taken from an old weight: zeros there would make the first steps huge.
DIRECTIONS = ("momentum_buffer", "exp_avg", "grad_avg", "prev")


@dataclass(frozen=True)
class IndexMap:
    """For each position of a resized dimension, where it comes from."""

    old_size: int
    source: Tensor  # the old position whose bias, statistics and the like it takes
    is_new: Tensor
    is_random: Tensor  # new, and not a duplicate
    twin: Tensor  # the position whose random weights it shares, perhaps itself
    sign: Tensor  # of a random unit's outgoing weights; 1 for the others

    @classmethod
    def keeping(cls, old_size: int, source: Tensor) -> "IndexMap":
        """Some of the old positions, and no new ones."""
        none = torch.zeros(len(source), dtype=torch.bool, device="cpu")
        return cls(old_size, source, none, none, torch.arange(len(source), device="cpu"), (~none).float())

    def __len__(self) -> int:
        return len(self.source)

    def times(self, inner: "IndexMap") -> "IndexMap":
        return IndexMap(
            self.old_size * inner.old_size,
            (self.source[:, None] * inner.old_size + inner.source).flatten(),
            (self.is_new[:, None] | inner.is_new).flatten(),
            (self.is_random[:, None] | inner.is_random).flatten(),
            (self.twin[:, None] * len(inner) + inner.twin).flatten(),
            (self.sign[:, None] * inner.sign).flatten(),
        )

    def then(self, after: "IndexMap") -> "IndexMap":
        return IndexMap(
            self.old_size + after.old_size,
            torch.cat([self.source, after.source + self.old_size]),
            torch.cat([self.is_new, after.is_new]),
            torch.cat([self.is_random, after.is_random]),
            torch.cat([self.twin, after.twin + len(self)]),
            torch.cat([self.sign, after.sign]),
        )


class Resizing:
    """Takes and gives CPU tensors. `leaf_map` says what becomes of each independent set of channels."""

    def __init__(self, widths: Widths, leaf_map: Callable[[Extent], IndexMap]) -> None:
        self._widths, self._leaf_map = widths, leaf_map
        self._maps: dict[Extent, IndexMap] = {}

    def resize_training_state(self, state: ModelState) -> None:
        """Of the optimizer and the masks."""
        for name, values in state.optimizer.items():
            state.optimizer[name] = self.optimizer_state(name, values, state.weights[name].ndim)
        state.masks = {name: self.padded(name, mask, True) for name, mask in state.masks.items()}

    def weights(self, weights: Tensors) -> Tensors:
        return {name: self.weight(name, tensor) if self.changes(name) else tensor for name, tensor in weights.items()}

    def weight(self, name: str, tensor: Tensor) -> Tensor:
        return self.padded(name, tensor, None)

    def optimizer_state(self, name: str, state: dict[str, Any], ndim: int) -> dict[str, Any]:
        """One parameter's. Old entries keep their values."""
        return {
            key: self.padded(name, value.cpu(), 0.0 if key in DIRECTIONS else None)
            if isinstance(value, Tensor) and value.ndim == ndim
            else value
            for key, value in state.items()
        }

    def changes(self, name: str) -> bool:
        return bool(self._changed_axes(name))

    def padded(self, name: str, tensor: Tensor, fill: float | None) -> Tensor:
        """Old entries in their new places. New ones are `fill`, or with None their source's value."""
        for axis, index in self._changed_axes(name).items():
            if tensor.shape[axis] == index.old_size:  # a factored optimizer state lacks some dimensions
                tensor = tensor.index_select(axis, index.source)
                if fill is not None:
                    tensor.index_fill_(axis, index.is_new.nonzero()[:, 0], fill)
        return tensor

    def scaled(self, tensor: Tensor, term: Term, gain: Gain, shares: Mapping[Extent, Tensor], factor: float) -> Tensor:
        """A resized tensor with the gain's channels multiplied by `factor`, and each by its leaf's share."""
        pieces = {extent: (torch.arange(extent.size, device="cpu") == index).float() for extent, index in term.pieces}
        for axis, extent in enumerate(self._widths.dims[term.name]):
            if set(gain.channels.leaves()).intersection(extent.leaves()) and not self._sums_over(term.name, axis):
                factors = (self._along(extent, shares.get) * factor).where(self._along(extent, pieces.get) > 0, 1)
                return ((tensor.movedim(axis, -1) + term.offset) * factors - term.offset).movedim(-1, axis).contiguous()
        return tensor

    def _along(self, extent: Extent, values_of: Callable[[Extent], Tensor | None]) -> Tensor:
        """For each position of the resized extent, the product of its parts' values. Those without any count as 1."""
        extent = extent.resolved()
        if (values := values_of(extent)) is not None:
            return values
        if not extent.parts:
            return torch.ones(len(self._map(extent)), device="cpu")
        parts = [self._along(part, values_of) for part in extent.parts]
        return torch.cat(parts) if extent.is_sum else reduce(torch.kron, parts)

    def _sums_over(self, name: str, axis: int) -> bool:
        return name in self._widths.dims and self._widths.dims[name][axis] in self._widths.coupling.summed

    def _changed_axes(self, name: str) -> dict[int, IndexMap]:
        maps = enumerate(map(self._map, self._widths.dims.get(name, [])))
        return {axis: index for axis, index in maps if len(index) != index.old_size}

    def _map(self, extent: Extent) -> IndexMap:
        extent = extent.resolved()
        if extent not in self._maps:
            parts = [self._map(part) for part in extent.parts] or [self._leaf_map(extent)]
            self._maps[extent] = reduce(IndexMap.then if extent.is_sum else IndexMap.times, parts)
        return self._maps[extent]
