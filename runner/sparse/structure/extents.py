"""The algebra of tensor dimensions that must change size together.

An extent is a leaf, a product of extents (a flattened feature map, attention heads) or a sum of them (a
concatenation). Tying two extents makes their leaves one, and where their structures clash both stay whole.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Extent:
    size: int
    parts: tuple["Extent", ...] = ()
    is_sum: bool = False
    whole_because: str | None = None  # of a leaf that may not shrink; empty where that needs no explanation
    same_as: "Extent | None" = None

    def resolved(self) -> "Extent":
        extent = self
        while extent.same_as is not None:
            extent = extent.same_as
        return extent

    def leaves(self) -> Iterator["Extent"]:
        extent = self.resolved()
        if not extent.parts:
            yield extent
        for part in extent.parts:
            yield from part.leaves()

    def free_leaves(self) -> list["Extent"]:
        return [leaf for leaf in self.leaves() if leaf.whole_because is None and leaf.size > 1]

    def factors(self) -> list["Extent"]:
        extent = self.resolved()
        if extent.is_sum or not extent.parts:
            return [extent] if extent.size != 1 else []
        return [factor for part in extent.parts for factor in part.factors()]

    def keep_whole(self, because: str) -> None:
        for leaf in self.leaves():
            if leaf.whole_because is None or not because:
                leaf.whole_because = because

    def size_with(self, leaf_size: "LeafSize") -> int:
        extent = self.resolved()
        if not extent.parts:
            return leaf_size(extent)
        sizes = [part.size_with(leaf_size) for part in extent.parts]
        return sum(sizes) if extent.is_sum else math.prod(sizes)


LeafSize = Callable[[Extent], int]


def fixed(size: int, because: str = "") -> Extent:
    return Extent(size, whole_because=because)


def product(parts: Sequence[Extent]) -> Extent:
    parts = [part for part in parts if part.size != 1]
    if len(parts) < 2:
        return parts[0] if parts else fixed(1)
    return Extent(math.prod(part.size for part in parts), tuple(parts))


def concatenation(parts: Sequence[Extent]) -> Extent:
    return parts[0] if len(parts) == 1 else Extent(sum(part.size for part in parts), tuple(parts), is_sum=True)


def tie(first: Extent, second: Extent) -> None:
    first, second = first.resolved(), second.resolved()
    if first is second or first.size == 1:
        return
    if first.parts and not second.parts:
        first, second = second, first
    if not first.parts:
        if first.whole_because is not None:
            second.keep_whole(first.whole_because)
        first.same_as = second
        return
    if not first.is_sum and not second.is_sum:
        theirs = second.factors()
        pairs = zip(regroup([first], [factor.size for factor in theirs]), theirs, strict=True)
    elif first.is_sum == second.is_sum and _sizes(first.parts) == _sizes(second.parts):
        pairs = zip(first.parts, second.parts, strict=True)
    else:
        for extent in (first, second):
            extent.keep_whole("its channels are split up in two different ways")
        return
    for one, other in pairs:
        tie(one, other)


def regroup(dims: Sequence[Extent], shape: Sequence[int]) -> list[Extent]:
    """The dimensions after a reshape to `shape`."""
    waiting = [dim for dim in dims if dim.size != 1]
    wanted = [size for size in shape if size != 1]
    results: list[Extent] = []
    while wanted:
        sources, sizes = [waiting.pop(0)], [wanted.pop(0)]
        while (have := math.prod(_sizes(sources))) != math.prod(sizes):
            if have < math.prod(sizes):
                sources.append(waiting.pop(0))
            else:
                sizes.append(wanted.pop(0))
        results += [product(sources)] if len(sizes) == 1 else _divide(sources, sizes)
    return [fixed(1) if size == 1 else results.pop(0) for size in shape]


def _divide(sources: list[Extent], sizes: list[int]) -> list[Extent]:
    factors = [factor for source in sources for factor in source.factors()]
    results = []
    for size in sizes:
        taken: list[Extent] = []
        while (missing := size // math.prod(_sizes(taken))) > 1:
            factors[:1] = factors[0].factors()  # it may occur twice, and have been split already
            factor = factors.pop(0)
            if missing % factor.size == 0:
                taken.append(factor)
            elif factor.size % missing == 0 and not factor.parts:
                outer, inner = (
                    Extent(n, whole_because=factor.whole_because) for n in (missing, factor.size // missing)
                )
                factor.same_as = product([outer, inner])
                taken.append(outer)
                factors.insert(0, inner)
            else:
                because = "a reshape interleaves its channels"
                for source in sources:
                    source.keep_whole(because)
                return [fixed(size, because) for size in sizes]
        results.append(product(taken))
    return results


def _sizes(extents: Sequence[Extent]) -> list[int]:
    return [extent.size for extent in extents]
