"""The FLOPs of a traced forward pass, as a function of the channel counts."""

import math
import re
from collections import Counter

from runner.sparse.structure.coupling import MATRIX_PRODUCTS, Coupling
from runner.sparse.structure.extents import Extent, LeafSize
from runner.sparse.structure.trace import Trace


class Flops:
    """Counts convolutions and matrix products, as torch's FlopCounterMode does."""

    def __init__(self, coupling: Coupling, trace: Trace) -> None:
        # Each operator's count is a constant times a product of the extents that can change.
        self._terms: Counter[tuple[Extent, ...]] = Counter()
        for op in trace.ops:
            if op.name == "convolution":
                positions = op.inputs[0] if op.arguments["transposed"] else op.outputs[0]
                dims = [*coupling.dims(positions), *coupling.dims(op.arguments["weight"])[1:]]
            elif re.fullmatch(MATRIX_PRODUCTS, op.name):
                dims = [*coupling.dims(op.inputs[-2]), coupling.dims(op.inputs[-1])[-1]]
            else:
                continue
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
