"""A model's FLOPs with fewer channels, or with masked weights skipped. They are counted as FlopCounterMode does."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from runner.sparse.structure.coupling import Coupling
from runner.sparse.structure.extents import Extent, LeafSize
from runner.sparse.structure.trace import MATRIX_PRODUCTS, Op, Trace, Value

Dim = TypeVar("Dim")


def layer_ops(trace: Trace, dims: Callable[[Value], Sequence[Dim]]) -> Iterator[tuple[Op, list[Dim]]]:
    """Each convolution and matrix product, with the dimensions whose product is its number of multiply-adds."""
    for op in trace.ops:
        if op.name == "convolution":
            positions = op.inputs[0] if op.arguments["transposed"] else op.outputs[0]
            yield op, [*dims(positions), *dims(op.arguments["weight"])[1:]]
        elif op.name in MATRIX_PRODUCTS:
            yield op, [*dims(op.inputs[-2]), dims(op.inputs[-1])[-1]]


def flops_by_weight(trace: Trace) -> Counter[str]:
    """Those of products without a weight, as in attention, come under the empty name."""
    flops = Counter[str]()
    for op, sizes in layer_ops(trace, lambda value: value.shape):
        operands = [op.arguments["weight"]] if op.name == "convolution" else op.inputs[-2:]
        flops[next((name for value in operands for name in value.made_of), "")] += 2 * math.prod(sizes)
    return flops


class ChannelFlops:
    def __init__(self, coupling: Coupling, trace: Trace) -> None:
        # Each operator's count is a constant times a product of the extents that can change.
        self._terms: Counter[tuple[Extent, ...]] = Counter()
        for _, dims in layer_ops(trace, coupling.dims):
            free = tuple(dim.resolved() for dim in dims if dim.free_leaves())
            self._terms[free] += 2 * math.prod(dim.size for dim in dims if not dim.free_leaves())
        self._touching: dict[Extent, list[tuple[Extent, ...]]] = {}
        for term in self._terms:
            for leaf in {leaf for dim in term for leaf in dim.leaves()}:
                self._touching.setdefault(leaf, []).append(term)

    def total(self, leaf_size: LeafSize, only: Extent | None = None) -> int:
        """With `only`, just the operators that depend on that leaf."""
        terms = self._terms if only is None else self._touching.get(only, [])
        return sum(self._terms[term] * math.prod(dim.size_with(leaf_size) for dim in term) for term in terms)
