"""A model's sets of coupled channels, and their removal from a run's state as a strategy enters a stage."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.errors import UserError, suggest
from runner.sparse.stages import ModelState, RunFacts, Tensors
from runner.sparse.structure.architecture import PRUNED, apply_architecture, combined, is_within
from runner.sparse.structure.blocks import absent_modules, repeated_blocks
from runner.sparse.structure.extents import Extent, LeafSize
from runner.sparse.structure.flops import ChannelFlops
from runner.sparse.structure.refit import refitted
from runner.sparse.structure.resizing import IndexMap, Resizing
from runner.sparse.structure.trace import Inputs, record_both_modes
from runner.sparse.structure.widths import Widths
from runner.utils.model_calls import as_arguments
from runner.utils.patterns import matches, require_matches

Sizes = Mapping[str, int]  # by set; one that is left out is whole. A block has 1, or 0 to remove it


class Channels:
    """The channels of the model as `state` has it now. Each coupled set goes by the first weight that produces it."""

    def __init__(
        self, facts: RunFacts, state: ModelState, exclude: Sequence[str] = (), *, blocks: bool = False
    ) -> None:
        """Frozen layers keep their shape, those that `exclude` names their outputs, and coupled layers follow."""
        model, inputs = facts.build_model(facts.seed), Inputs(*as_arguments(facts.example_inputs()))
        apply_architecture(model, state.architecture or {})
        for name in facts.frozen(model) & dict(model.named_parameters(remove_duplicate=False)).keys():
            model.get_parameter(name).requires_grad_(False)
        self._state, self._before = state, combined(facts.base_architecture, state.architecture or {})
        traces = record_both_modes(model, inputs)
        self._widths = Widths(model, inputs, traces, [0.5], 1, grow_heads=True)
        require_matches("sparse.exclude", exclude, [name for name, _ in model.named_parameters()], "layer")
        self._excluded = self._exclude(exclude)
        self._names: dict[Extent, str] = {}
        self._outputs: dict[str, Extent] = {}
        for name, channels in sorted(self._widths.coupling.produced, key=lambda it: len(it[1].free_leaves()) > 1):
            for index, leaf in enumerate(leaves := channels.free_leaves()):
                known_as = self._names.setdefault(leaf, name if len(leaves) == 1 else f"{name}:{index}")
                self._outputs.setdefault(known_as, channels if len(leaves) == 1 else leaf)
        runs = repeated_blocks(model, inputs, traces[0]) if blocks else []
        excluded = [name for name in self._widths.dims if any(matches(name, pattern) for pattern in exclude)]
        residual = (block for run in runs for block in run[1:] if block.zero_init)
        self._blocks = {block.modules[0]: block for block in residual if not any(map(block.holds, excluded))}
        self._names |= {Extent(1, whole_because=""): name for name in self._blocks}
        self._leaves = {name: leaf for leaf, name in self._names.items()}
        ops = {self._leaves[name]: set(block.ops(traces[0])) for name, block in self._blocks.items()}
        self._flops = ChannelFlops(self._widths.coupling, traces[0], ops)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: leaf.size for name, leaf in self._leaves.items() if leaf.whole_because is None}

    @property
    def blocks(self) -> dict[str, list[str]]:
        """The residual blocks that can be removed, each with the sets that only it has."""
        layers = {name: self.layer_flops({}, name).keys() for name in self._leaves}
        inner = {block: [name for name in self.sizes if layers[name] <= layers[block]] for block in self._blocks}
        return {block: names for block, names in inner.items() if names}

    def kept_whole(self) -> dict[str, list[str]]:
        """The layers that cannot be cut, by reason. Those that were excluded need none."""
        return self._widths.kept_whole(self._excluded)

    def width(self, name: str, sizes: Sizes) -> int:
        """The outputs of the layer that names the set. A member of the set may be a group, or a part of each head."""
        return self._outputs[name].size_with(self._leaf_size(sizes))

    def flops(self, sizes: Sizes, only: str | None = None) -> int:
        """Of the example's forward pass. With `only`, of just the layers that depend on that set."""
        return sum(self.layer_flops(sizes, only).values())

    def layer_flops(self, sizes: Sizes, only: str | None = None) -> dict[int, int]:
        return self._flops.by_layer(self._leaf_size(sizes), None if only is None else self._leaves[only])

    def step(self, name: str, multiple: int) -> int:
        """How many of the set's members go together, if its layers' widths are to stay multiples of `multiple`."""
        leaf, coupling = self._leaves[name], self._widths.coupling
        if leaf in coupling.head_counts():
            return 1
        if any(leaf in size.leaves() for each in coupling.attention for size in (each.key_size, each.value_size)):
            return multiple  # attention's kernels look at one head
        widths = [channels.size for _, channels in coupling.produced if leaf in channels.factors()]
        return multiple // math.gcd(multiple, *(width // leaf.size for width in widths))

    def totals(self, by_axis: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
        """For each channel of each set, the sum of its values, given for each position along each axis of tensors."""
        totals = {name: torch.zeros(size, dtype=torch.float64) for name, size in self.sizes.items()}
        for name, axes in by_axis.items():
            if self._widths.first_name.get(name) == name:
                for extent, values in zip(self._widths.dims.get(name, ()), axes, strict=False):
                    for leaf, sums in _by_leaf(extent, values.double()):
                        if self._names.get(leaf) in totals:
                            totals[self._names[leaf]] += sums
        return totals

    def runs_at(self, sizes: Sizes) -> bool:
        """Makes a trial run. If the model's code does not take these sizes, `self.sizes` loses the sets at fault."""
        sizes = {name: size for name, size in sizes.items() if name not in self._blocks}
        self._widths.verify({self._leaves[name]: size for name, size in sizes.items()})
        return all(name in self.sizes or size == self._leaves[name].size for name, size in sizes.items())

    def runnable(self, sizes: Sizes) -> dict[str, int]:
        """These sizes, without the sets that turn out to be fixed in the model's code."""
        while not self.runs_at(sizes):
            sizes = {name: size for name, size in sizes.items() if name in self.sizes or name in self._blocks}
        return dict(sizes)

    def architecture(self, sizes: Sizes) -> dict[str, Any]:
        architecture = combined(self._before, self._widths.architecture(self._leaf_size(sizes)))
        if absent := absent_modules([block for name, block in self._blocks.items() if sizes.get(name) == 0]):
            architecture |= {part: _outside(absent, it) for part, it in architecture.items() if part != PRUNED}
            architecture = combined(architecture, {"absent": absent})
        return architecture | {PRUNED: True}

    def keep(
        self, kept: Mapping[str, Iterable[int]], without: Iterable[str] = (), grams: Tensors | None = None
    ) -> ModelState:
        """The state with only these channels of each named set, and without these blocks: weights, optimizer state,
        EMA and masks alike. Layers that have `grams` are refitted, unless that would fill in masked weights.
        """
        chosen, whole = {}, self.sizes
        for name, indices in kept.items():
            if name not in whole:
                raise UserError(f"{name} names no set of channels that can be removed. {suggest(name, whole)}")
            source = sorted(set(map(int, indices)))
            if not source or source[0] < 0 or source[-1] >= whole[name]:
                raise UserError(f"{name} must keep one or more of its channels, 0 to {whole[name] - 1}.")
            chosen[self._leaves[name]] = torch.tensor(source)
        state = self._state
        masked = {name for name, mask in state.masks.items() if not mask.all()}
        cut = Cut(self._widths, chosen, {name: gram for name, gram in (grams or {}).items() if name not in masked})
        cut.resize_training_state(state)
        sizes = {self._names[leaf]: len(chosen[leaf]) for leaf in chosen} | dict.fromkeys(without, 0)
        state.architecture = self.architecture(sizes)
        rest = partial(_outside, state.architecture.get("absent", ()))
        state.weights, state.ema = cut.weights(rest(state.weights)), state.ema and cut.weights(rest(state.ema))
        state.optimizer, state.masks = rest(state.optimizer), rest(state.masks)
        return state

    def _leaf_size(self, sizes: Sizes) -> LeafSize:
        return lambda leaf: sizes.get(self._names.get(leaf, ""), leaf.size)

    def _exclude(self, patterns: Sequence[str]) -> set[Extent]:
        """Returns the sets that this keeps whole. A tensor that is no layer's weight keeps all of its dimensions."""
        widths, excluded = self._widths, set()
        weights = {name for name, _ in widths.coupling.produced}
        others = [
            (name, dim) for name, dims in widths.dims.items() if widths.first_name[name] not in weights for dim in dims
        ]
        for name, outputs in (*widths.coupling.produced, *others):
            if any(matches(name, pattern) for pattern in patterns):
                excluded.update(outputs.free_leaves())
                outputs.keep_whole("")
        return excluded


class Cut(Resizing):
    """Keeps the chosen channels. Narrower attention heads keep their temperature."""

    def __init__(self, widths: Widths, chosen: Mapping[Extent, Tensor], grams: Tensors) -> None:
        super().__init__(widths, lambda leaf: IndexMap.keeping(leaf.size, chosen.get(leaf, torch.arange(leaf.size))))
        sizes = {leaf: len(kept) for leaf, kept in chosen.items() if len(kept) < leaf.size}
        self._grams = grams
        self._corrections = {
            term: (gain, widths.constant_factor(gain, 1) / widths.constant_factor(gain, sizes))
            for gain in widths.gains
            if sizes.keys() & gain.channels.leaves()
            for term in gain.terms
        }

    def weight(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._grams and (inputs := self._changed_axes(name).get(1)):
            tensor = refitted(tensor, self._grams[name], inputs.source)
        tensor = super().weight(name, tensor)
        for term, (gain, factor) in self._corrections.items():
            if term.name == self._widths.first_name[name] and factor != 1:
                tensor = self.scaled(tensor, term, gain, {}, factor)
        return tensor


def _outside(modules: Collection[str], by_name: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_name.items() if not is_within(name, modules)}


def _by_leaf(extent: Extent, values: Tensor) -> Iterator[tuple[Extent, Tensor]]:
    extent = extent.resolved()
    sizes = [part.size for part in extent.parts]
    if not sizes:
        yield extent, values
    for index, part in enumerate(extent.parts):
        if extent.is_sum:
            yield from _by_leaf(part, values.split(sizes)[index])
        else:
            yield from _by_leaf(part, values.reshape(sizes).movedim(index, 0).reshape(part.size, -1).sum(1))
