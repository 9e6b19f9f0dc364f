"""Removes chosen channels from a run's state, for a strategy to call as it enters a stage."""

from collections.abc import Iterable, Mapping

import torch

from runner.errors import UserError, suggest
from runner.model_calls import as_arguments
from runner.sparse.stages import ModelState, RunFacts
from runner.sparse.structure.architecture import apply_architecture
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.resizing import IndexMap, Resizing
from runner.sparse.structure.trace import Inputs, both_traces
from runner.sparse.structure.widths import Widths


class Channels:
    """The channels of the model as `state` has it now. Each coupled set goes by the first weight that produces it."""

    def __init__(self, facts: RunFacts, state: ModelState) -> None:
        model, inputs = facts.build_model(facts.seed), Inputs(*as_arguments(facts.example_inputs()))
        apply_architecture(model, state.architecture or {})
        self._state, self._widths = state, Widths(model, inputs, both_traces(model, inputs), [0.5], 1)
        names: dict[Extent, str] = {}
        for name, channels in self._widths.coupling.produced:
            if len(leaves := channels.free_leaves()) == 1:
                names.setdefault(leaves[0], name)
        self._leaves = {name: leaf for leaf, name in names.items()}
        self.sizes = {name: leaf.size for name, leaf in self._leaves.items()}

    def keep(self, kept: Mapping[str, Iterable[int]]) -> ModelState:
        """The state with only these channels of each named set: weights, optimizer state, EMA and masks alike."""
        chosen = {}
        for name, indices in kept.items():
            if name not in self.sizes:
                raise UserError(f"{name} names no set of channels that can be removed. {suggest(name, self.sizes)}")
            source = sorted(set(map(int, indices)))
            if not source or source[0] < 0 or source[-1] >= self.sizes[name]:
                raise UserError(f"{name} must keep one or more of its channels, 0 to {self.sizes[name] - 1}.")
            chosen[self._leaves[name]] = torch.tensor(source)

        def leaf_map(leaf: Extent) -> IndexMap:
            return IndexMap.keeping(leaf.size, chosen.get(leaf, torch.arange(leaf.size)))

        state, before = self._state, self._state.architecture or {}
        Resizing(self._widths, leaf_map).apply(state)
        changed = self._widths.architecture(lambda leaf: len(leaf_map(leaf)))
        state.architecture = before | {part: before.get(part, {}) | values for part, values in changed.items()}
        return state
