"""A model's FLOPs with fewer channels, or with masked weights skipped. They are counted as FlopCounterMode does."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
    def __init__(self, coupling: Coupling, trace: Trace, blocks: Mapping[Extent, Collection[Op]]) -> None:
        """Each of `blocks` is a leaf of size 1, or 0 if its operators are left out."""
        # A layer's count is a constant times a product of the extents that can change.
        self._terms: list[tuple[int, list[Extent]]] = []
        self._touching: dict[Extent, list[int]] = {}
        for index, (op, dims) in enumerate(layer_ops(trace, coupling.dims)):
            free = [dim.resolved() for dim in dims if dim.free_leaves()] + [it for it in blocks if op in blocks[it]]
            self._terms.append((2 * math.prod(dim.size for dim in dims if not dim.free_leaves()), free))
            for leaf in {leaf for dim in free for leaf in dim.leaves()}:
                self._touching.setdefault(leaf, []).append(index)

    def by_layer(self, leaf_size: LeafSize, only: Extent | None = None) -> dict[int, int]:
        """By its place in the forward pass. With `only`, just the layers that depend on that leaf."""
        places = range(len(self._terms)) if only is None else self._touching.get(only, [])
        terms = ((index, *self._terms[index]) for index in places)
        return {index: factor * math.prod([dim.size_with(leaf_size) for dim in free]) for index, factor, free in terms}
