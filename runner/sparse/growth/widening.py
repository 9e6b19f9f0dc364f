"""How the units that a width growth adds start out. Each way leaves the model's outputs as they were.

    preserve  random incoming weights, and zero outgoing ones
    pairs     random incoming weights shared by two units, whose outgoing weights cancel
    copy      duplicates of old units, which share their outgoing weights with them, unevenly

Units under LayerNorm or GroupNorm are always duplicated: any other value would change their neighbours' outputs.
Where duplicates are summed with no weight to share, as in attention, the layer or norm before the sum shares them out.
"""

import math
import zlib

import torch
from torch import Tensor

from runner.sparse.growth.options import Init
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.gains import Gain, Term
from runner.sparse.structure.resizing import IndexMap, Resizing
from runner.sparse.structure.widths import Width, Widths

# How unevenly duplicates share a weight, against the layer's typical weight. Equal shares would never part.
_UNEVENNESS = 0.5


class Widening(Resizing):
    """The step from one width to a greater one."""

    def __init__(self, widths: Widths, before: Width, after: Width, init: Init, seed: str) -> None:
        super().__init__(widths, self._map_leaf)
        self._before, self._after = widths.leaf_size(before), widths.leaf_size(after)
        self._init, self._seed = init, seed
        self._scales = before, after
        self._mixed = widths.coupling.mixed()
        tied = widths.coupling.looked_up & widths.coupling.summed  # embeddings that also serve as a head
        self._tied = {leaf for extent in tied for leaf in extent.leaves()}
        self._copied_tables = {extent for extent in tied if self._mixed.intersection(extent.leaves())}
        self._terms: dict[str, dict[Term, Gain]] = {}
        for gain in widths.gains:
            if self._mixed.intersection(gain.channels.leaves()) and self._map(gain.channels).is_new.any():
                for term in gain.terms:
                    self._terms.setdefault(term.name, {})[term] = gain

    def fan_in_ratio(self, name: str) -> float:
        """How many times more inputs the layer sums over afterwards."""
        axes = self._changed_axes(name).items()
        return math.prod(len(index) / index.old_size for axis, index in axes if self._sums_over(name, axis))

    def outgoing(self, name: str, wide: Tensor) -> tuple[Tensor, Tensor]:
        """Of a layer that gained inputs: its weights from the new ones, and from the old."""
        axis, index = next(item for item in self._changed_axes(name).items() if self._sums_over(name, item[0]))
        by_input = wide.detach().cpu().movedim(axis, 0)
        return by_input[index.is_new], by_input[~index.is_new]

    def narrowed(self, name: str, wide: Tensor) -> Tensor:
        """The entries that exist before the step."""
        for axis, index in self._changed_axes(name).items():
            wide = wide.index_select(axis, (~index.is_new).nonzero()[:, 0])
        return wide

    def weight(self, name: str, tensor: Tensor) -> Tensor:
        # Seeded by name, so that ranks, tied tensors and the EMA all get the same new weights.
        name = self._widths.first_name[name]
        wide = self._widened(name, tensor.float(), self._generator(name))
        for term, gain in self._terms.get(name, {}).items():
            wide = self._shared_out(wide, term, gain)
        return wide.to(tensor.dtype)

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))

    def _shared_out(self, wide: Tensor, term: Term, gain: Gain) -> Tensor:
        """Scaled so that the duplicates of a channel add as much to the gain's product as it did alone."""
        generator, shares = self._generator(f"product {gain.product}"), {}
        for leaf in gain.channels.leaves():
            source = self._map(leaf).source
            parts = 1 + _UNEVENNESS * (2 * torch.rand(len(source), generator=generator, device="cpu") - 1)
            shares[leaf] = parts / source.bincount(parts)[source]
        before, after = (self._widths.constant_factor(gain, scale) for scale in self._scales)
        return self.scaled(wide, term, gain, shares, before / after)

    def _widened(self, name: str, weight: Tensor, generator: torch.Generator) -> Tensor:
        is_table = self._copied_tables.intersection(self._widths.dims[name])
        if is_table or not any(self._sums_over(name, axis) for axis in range(weight.ndim)):
            return self.padded(name, weight, None)
        axes = self._changed_axes(name)
        # A new unit's incoming weights get the norm that an old unit's have.
        spread = weight.square().mean().sqrt().item() / math.sqrt(self.fan_in_ratio(name))
        for axis in sorted(axes, key=lambda axis: not self._sums_over(name, axis)):
            widen = _outgoing if self._sums_over(name, axis) else _incoming
            weight = widen(weight.movedim(axis, 0), axes[axis], spread, generator).movedim(0, axis)
        return weight.contiguous()

    def _map_leaf(self, leaf: Extent) -> IndexMap:
        old, new = self._before(leaf), self._after(leaf)
        init = "copy" if leaf in self._mixed else "preserve" if leaf in self._tied else self._init
        twin = torch.arange(new, device="cpu")
        is_new = twin >= old
        is_random = is_new & (init != "copy")
        sign = (~is_random).float()
        if init == "pairs":
            pairs = (new - old) // 2
            twin[old + pairs : old + 2 * pairs] -= pairs
            sign[old : old + pairs], sign[old + pairs : old + 2 * pairs] = 1, -1
        return IndexMap(old, twin % old, is_new, is_random, twin, sign)


def _incoming(weight: Tensor, index: IndexMap, spread: float, generator: torch.Generator) -> Tensor:
    wide = weight[index.source]
    wide[index.is_random] = _random_rows(wide, index, spread, generator)
    return wide


def _outgoing(weight: Tensor, index: IndexMap, spread: float, generator: torch.Generator) -> Tensor:
    def column(values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (weight.ndim - 1))

    wide = weight.new_zeros(len(index), *weight.shape[1:])
    sources = index.source[~index.is_random]
    shares = weight[sources]
    if len(sources) > index.old_size:
        noise = torch.empty_like(shares).normal_(0, _UNEVENNESS * spread, generator=generator)
        remainder = weight.index_add(0, sources, noise, alpha=-1) / column(sources.bincount())
        shares = noise + remainder[sources]
    wide[~index.is_random] = shares
    if (signs := index.sign[index.is_random]).any():
        wide[index.is_random] = _random_rows(wide, index, spread, generator) * column(signs)
    return wide


def _random_rows(wide: Tensor, index: IndexMap, spread: float, generator: torch.Generator) -> Tensor:
    distinct, rows = index.twin[index.is_random].unique(return_inverse=True)
    return wide.new_empty(len(distinct), *wide.shape[1:]).normal_(0, spread, generator=generator)[rows]
