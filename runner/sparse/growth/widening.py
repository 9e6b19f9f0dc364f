"""How the units that a width growth adds start out. Each way leaves the model's outputs as they were.

    preserve  random incoming weights, and zero outgoing ones
    pairs     random incoming weights shared by two units, whose outgoing weights cancel
    copy      duplicates of old units, which share their outgoing weights with them, unevenly

Units under LayerNorm or GroupNorm are always duplicated: any other value would change their neighbours' outputs.
"""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from runner.sparse.growth.options import Init
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.widths import Widths

# How unevenly duplicates share a weight, against the layer's typical weight. Equal shares would never part.
_UNEVENNESS = 0.5


@dataclass(frozen=True)
class Lineage:
    """For each position of a widened dimension, where it comes from."""

    old_size: int
    source: Tensor  # the old position whose bias, statistics and the like it takes
    is_new: Tensor
    is_random: Tensor  # new, and not a duplicate
    twin: Tensor  # the position whose random weights it shares, perhaps itself
    sign: Tensor  # of a random unit's outgoing weights; 1 for the others

    def __len__(self) -> int:
        return len(self.source)

    def times(self, inner: "Lineage") -> "Lineage":
        return Lineage(
            self.old_size * inner.old_size,
            (self.source[:, None] * inner.old_size + inner.source).flatten(),
            (self.is_new[:, None] | inner.is_new).flatten(),
            (self.is_random[:, None] | inner.is_random).flatten(),
            (self.twin[:, None] * len(inner) + inner.twin).flatten(),
            (self.sign[:, None] * inner.sign).flatten(),
        )

    def then(self, after: "Lineage") -> "Lineage":
        return Lineage(
            self.old_size + after.old_size,
            torch.cat([self.source, after.source + self.old_size]),
            torch.cat([self.is_new, after.is_new]),
            torch.cat([self.is_random, after.is_random]),
            torch.cat([self.twin, after.twin + len(self)]),
            torch.cat([self.sign, after.sign]),
        )


class Widening:
    """The step from one width to a greater one. It takes and gives CPU tensors."""

    def __init__(self, widths: Widths, before: float, after: float, init: Init) -> None:
        self._widths = widths
        self._before, self._after = widths.leaf_size(before), widths.leaf_size(after)
        self._init = init
        self._mixed = widths.coupling.mixed()
        self._lineages: dict[Extent, Lineage] = {}

    def changes(self, name: str) -> bool:
        return bool(self._changed_axes(name))

    def fan_in_ratio(self, name: str) -> float:
        """How many times more inputs the layer sums over afterwards."""
        axes = self._changed_axes(name).items()
        return math.prod(len(lineage) / lineage.old_size for axis, lineage in axes if self._sums_over(name, axis))

    def narrowed(self, name: str, wide: Tensor) -> Tensor:
        """The entries that exist before the step."""
        for axis, lineage in self._changed_axes(name).items():
            wide = wide.index_select(axis, (~lineage.is_new).nonzero()[:, 0])
        return wide

    def padded(self, name: str, narrow: Tensor, fill: float | None) -> Tensor:
        """Old entries in their new places. The others are `fill`, or with None their source's value."""
        for axis, lineage in self._changed_axes(name).items():
            if narrow.shape[axis] == lineage.old_size:  # a factored optimizer state lacks some dimensions
                narrow = narrow.index_select(axis, lineage.source)
                if fill is not None:
                    narrow.index_fill_(axis, lineage.is_new.nonzero()[:, 0], fill)
        return narrow

    def widened(self, name: str, weight: Tensor, generator: torch.Generator) -> Tensor:
        if not any(self._sums_over(name, axis) for axis in range(weight.ndim)):
            return self.padded(name, weight, None)
        axes = self._changed_axes(name)
        # A new unit's incoming weights get the norm that an old unit's have.
        spread = weight.square().mean().sqrt().item() / math.sqrt(self.fan_in_ratio(name))
        for axis in sorted(axes, key=lambda axis: not self._sums_over(name, axis)):
            widen = _outgoing if self._sums_over(name, axis) else _incoming
            weight = widen(weight.movedim(axis, 0), axes[axis], spread, generator).movedim(0, axis)
        return weight.contiguous()

    def _sums_over(self, name: str, axis: int) -> bool:
        return name in self._widths.dims and self._widths.dims[name][axis] in self._widths.coupling.summed

    def _changed_axes(self, name: str) -> dict[int, Lineage]:
        lineages = enumerate(map(self._lineage, self._widths.dims.get(name, [])))
        return {axis: lineage for axis, lineage in lineages if len(lineage) != lineage.old_size}

    def _lineage(self, extent: Extent) -> Lineage:
        extent = extent.resolved()
        if extent not in self._lineages:
            parts = [self._lineage(part) for part in extent.parts] or [self._leaf_lineage(extent)]
            self._lineages[extent] = reduce(Lineage.then if extent.is_sum else Lineage.times, parts)
        return self._lineages[extent]

    def _leaf_lineage(self, leaf: Extent) -> Lineage:
        old, new = self._before(leaf), self._after(leaf)
        init = "copy" if leaf in self._mixed else self._init
        twin = torch.arange(new, device="cpu")
        is_new = twin >= old
        is_random = is_new & (init != "copy")
        sign = (~is_random).float()
        if init == "pairs":
            pairs = (new - old) // 2
            twin[old + pairs : old + 2 * pairs] -= pairs
            sign[old : old + pairs], sign[old + pairs : old + 2 * pairs] = 1, -1
        return Lineage(old, twin % old, is_new, is_random, twin, sign)


def _incoming(weight: Tensor, lineage: Lineage, spread: float, generator: torch.Generator) -> Tensor:
    wide = weight[lineage.source]
    wide[lineage.is_random] = _random_rows(wide, lineage, spread, generator)
    return wide


def _outgoing(weight: Tensor, lineage: Lineage, spread: float, generator: torch.Generator) -> Tensor:
    def column(values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (weight.ndim - 1))

    wide = weight.new_zeros(len(lineage), *weight.shape[1:])
    sources = lineage.source[~lineage.is_random]
    shares = weight[sources]
    if len(sources) > lineage.old_size:
        noise = torch.empty_like(shares).normal_(0, _UNEVENNESS * spread, generator=generator)
        remainder = weight.index_add(0, sources, noise, alpha=-1) / column(sources.bincount())
        shares = noise + remainder[sources]
    wide[~lineage.is_random] = shares
    if (signs := lineage.sign[lineage.is_random]).any():
        wide[lineage.is_random] = _random_rows(wide, lineage, spread, generator) * column(signs)
    return wide


def _random_rows(wide: Tensor, lineage: Lineage, spread: float, generator: torch.Generator) -> Tensor:
    distinct, rows = lineage.twin[lineage.is_random].unique(return_inverse=True)
    return wide.new_empty(len(distinct), *wide.shape[1:]).normal_(0, spread, generator=generator)[rows]
