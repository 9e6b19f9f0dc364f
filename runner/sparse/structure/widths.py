"""Narrow versions of a model, each verified by a trial run.

A trace cannot see sizes that the model's own code holds, such as `self.hidden_dim` or the 400 of `x.view(-1, 400)`.
Where a trial run goes wrong, the attribute is made to follow its channels, or else those channels stay whole.
"""

import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import nn

from runner.sparse.structure.architecture import is_size, owner_of, tied_names
from runner.sparse.structure.coupling import Coupling
from runner.sparse.structure.extents import Extent, LeafSize, fixed, product
from runner.sparse.structure.gains import Gain, constant_factors, find_gains
from runner.sparse.structure.trace import Inputs, Op, Trace, Value, record, scratch_copy
from runner.utils.torch_private import Convolution, RunningNorm

log = logging.getLogger(__name__)

# "module.attribute" -> for each integer in it, the extent that it stays in proportion to
Followers = dict[str, list[Extent]]
Width = float | Mapping[Extent, int]  # a share of all channels, or the size of each set that is not whole
Failure = tuple[int, int, int]  # which scale, which trace, which event
_NO_FAILURE = (math.inf,)
_MOST_ATTRIBUTES = 3
_IN_CODE = "the model's code fixes its size"


class Widths:
    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        traces: list[Trace],
        scales: list[float],
        multiple: int,
        grow_heads: bool = False,
        keep_head_size: bool = False,
    ) -> None:
        """`traces` are of the model in evaluation mode and in training mode."""
        self._model, self._inputs, self._traces = model, inputs, traces
        self._scales: Sequence[Width] = sorted({scale for scale in scales if scale < 1})
        self._multiple, self._grow_heads = multiple, grow_heads or keep_head_size
        self._factors: dict[str, list[float]] = {}
        self.first_name = {name: names[0] for name, names in tied_names(model).items()}
        self._couple()
        if keep_head_size and self.coupling.attention:
            self._couple({attention.scores for attention in self.coupling.attention})
        elif grow_heads and self._scales and self.coupling.attention:
            self._follow_rigid_heads()

    @cached_property
    def gains(self) -> list[Gain]:
        return find_gains(self.coupling, self._traces[0])

    def constant_factor(self, gain: Gain, scale: Width) -> float:
        """What the model multiplies that gain's product by, at that width."""
        architecture = self.architecture(self.leaf_size(scale))
        if (key := repr(architecture)) not in self._factors:
            trace = record(scratch_copy(self._model, architecture), self._inputs, training=False)
            self._factors[key] = constant_factors(trace)
        return self._factors[key][gain.product]

    def leaf_size(self, scale: Width) -> LeafSize:
        if isinstance(scale, Mapping):
            return lambda leaf: scale.get(leaf, leaf.size) if leaf.whole_because is None else leaf.size
        shrinkable, head_counts = self.coupling.shrinkable(), self.coupling.head_counts()

        def size(leaf: Extent) -> int:
            if leaf not in shrinkable:
                return leaf.size
            multiple = 1 if leaf in head_counts else self._multiple
            return min(leaf.size, multiple * math.ceil(round(leaf.size * scale, 6) / multiple))

        return size

    def architecture(self, leaf_size: LeafSize) -> dict[str, Any]:
        shapes, attributes = {}, {}
        for name, dims in self.dims.items():
            if (shape := [dim.size_with(leaf_size) for dim in dims]) != [dim.size for dim in dims]:
                shapes[name] = shape
        for name, extents in self._followers.items():
            whole = getattr(*owner_of(self._model, name))
            pairs = zip(_entries(whole), extents, strict=True)
            narrow = [entry * extent.size_with(leaf_size) // extent.size for entry, extent in pairs]
            if narrow != _entries(whole):
                attributes[name] = narrow[0] if isinstance(whole, int) else narrow
        return {"shapes": shapes, "attributes": attributes} if shapes else {}

    def verify(self, sizes: Mapping[Extent, int]) -> None:
        """A trial run at these sizes too, with the same repairs."""
        scales, self._scales = self._scales, [sizes]
        self._repair_all()
        self._scales = scales

    def kept_whole(self, on_purpose: Collection[Extent] = ()) -> dict[str, list[str]]:
        """The layers that cannot shrink, by reason. The model's outputs are not among them."""
        layers: dict[str, dict[str, None]] = {}
        for weight, channels in self.coupling.produced:
            # From the innermost factor, which is the one that would shrink: a fused layer's thirds never do.
            leaves = list(channels.leaves())[::-1]
            reason = next((leaf.whole_because for leaf in leaves if leaf.whole_because), None)
            if reason and not channels.free_leaves() and not any(leaf in on_purpose for leaf in leaves):
                layers.setdefault(reason, {})[weight.removesuffix(".weight")] = None
        return {reason: list(names) for reason, names in layers.items()}

    def _couple(self, rigid: Collection[Op] = ()) -> None:
        self.coupling = Coupling(self._traces, _constants(self._model), self._grow_heads, rigid)
        saved = self.coupling.saved
        self.dims = {name: saved[first] for name, first in self.first_name.items() if first in saved}
        self._followers = self._layer_attributes()
        self._repair_all()

    def _repair_all(self) -> None:
        failure = self._first_failure()
        while failure is not None:
            failure = self._repair(failure)

    def _follow_rigid_heads(self) -> None:
        """Couples again where the model's code holds the heads' size, so that their number changes instead."""
        rigid = {
            scores
            for scores, *extents in self.coupling.attention
            if any(leaf.whole_because == _IN_CODE for extent in extents for leaf in extent.leaves())
        }
        if rigid:
            first, saving = (self.coupling, self.dims, self._followers), self._saving()
            self._couple(rigid)
            if self._saving() <= saving:
                self.coupling, self.dims, self._followers = first

    def _saving(self) -> int:
        """How many weights the smallest stage lacks."""
        leaf_size = self.leaf_size(self._scales[0])
        sizes = ([(dim.size, dim.size_with(leaf_size)) for dim in dims] for dims in self.dims.values())
        return sum(math.prod(whole for whole, _ in dims) - math.prod(part for _, part in dims) for dims in sizes)

    def _layer_attributes(self) -> Followers:
        """The size attributes of torch's own layers."""
        followers: Followers = {}
        entries = [event for trace in self._traces for event in trace.events if event.entering and event.values]
        for event in entries:
            module, prefix = self._model.get_submodule(event.module), f"{event.module}." * bool(event.module)
            given, weight = self.coupling.dims(event.values[0]), self.dims.get(f"{prefix}weight")
            sizes: Followers = {}
            if isinstance(module, Convolution) and weight:
                groups = self.coupling.groups.get(self.first_name[f"{prefix}weight"], fixed(1))
                outputs, inputs = weight[1::-1] if module.transposed else weight[:2]
                sizes = {"out_channels": [outputs], "in_channels": [product([groups, inputs])], "groups": [groups]}
            elif isinstance(module, nn.Linear) and weight:
                sizes = {"out_features": weight[:1], "in_features": weight[1:]}
            elif isinstance(module, nn.Embedding) and weight:
                sizes = {"embedding_dim": weight[1:]}
            elif isinstance(module, nn.PReLU) and weight:
                sizes = {"num_parameters": weight}
            elif isinstance(module, RunningNorm):
                sizes = {"num_features": weight or given[1:2]}
            elif isinstance(module, nn.GroupNorm):
                sizes = {"num_channels": weight or given[1:2]}
            elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
                sizes = {"normalized_shape": weight or given[-len(module.normalized_shape) :]}
            elif isinstance(module, nn.MultiheadAttention) and (out := self.dims.get(f"{prefix}out_proj.weight")):
                growing = "num_heads" if self.coupling.head_counts().intersection(out[1].leaves()) else "head_dim"
                sizes = dict.fromkeys(("embed_dim", growing), given[-1:])
                sizes |= {f"{key}dim": self.dims.get(f"{prefix}{key}_proj_weight", given)[-1:] for key in "kv"}
                sizes |= {"out_proj.out_features": out[:1], "out_proj.in_features": out[1:]}
            followers |= {prefix + key: extents for key, extents in sizes.items()}
        return followers

    def _first_failure(self) -> Failure | None:
        for scale_index, scale in enumerate(self._scales):
            leaf_size = self.leaf_size(scale)
            if not (architecture := self.architecture(leaf_size)):
                continue
            narrow = scratch_copy(self._model, architecture)
            for trace_index, expected in enumerate(self._traces):
                looks_inside = self._grow_heads and bool(self.coupling.attention) and not trace_index
                trial = record(narrow, self._inputs, training=bool(trace_index), operators=looks_inside)
                sound_ops = self._sound_ops(expected, trial, leaf_size) if looks_inside else math.inf
                for index, event in enumerate(expected.events):
                    if (
                        index == len(trial.events)
                        or event.ops_before > sound_ops
                        or self._differ(event.values, trial.events[index].values, leaf_size)
                    ):
                        return scale_index, trace_index, index
        return None

    def _sound_ops(self, expected: Trace, trial: Trace, leaf_size: LeafSize) -> float:
        """How many come before the first wrong attention. A `view` with -1 hides that from the modules' outputs."""
        scores = {attention.scores for attention in self.coupling.attention}
        for whole, narrow in zip(expected.matrix_products, trial.matrix_products, strict=False):
            if whole in scores and self._differ(whole.inputs[-2:], narrow.inputs[-2:], leaf_size):
                return expected.ops.index(whole)
        return math.inf

    def _differ(self, whole: list[Value], narrow: list[Value], leaf_size: LeafSize) -> bool:
        shapes = [tuple(dim.size_with(leaf_size) for dim in self.coupling.dims(value)) for value in whole]
        return [value.shape for value in narrow] != shapes

    def _repair(self, failure: Failure) -> Failure | None:
        """Makes the least change that gets the trial run further, and returns where it fails next."""
        suspects = self._suspects(failure)
        followers = self._followers
        for guess in self._attribute_guesses(failure, suspects):
            self._followers = followers | guess
            if ((later := self._first_failure()) or _NO_FAILURE) > failure:
                return later
        self._followers = followers
        leaves = list(dict.fromkeys(leaf for extent in suspects for leaf in extent.free_leaves()))
        for leaf in leaves:
            leaf.whole_because = _IN_CODE
            if ((later := self._first_failure()) or _NO_FAILURE) > failure:
                return later
            leaf.whole_because = None
        for leaf in leaves or self.coupling.shrinkable():
            leaf.whole_because = _IN_CODE
        return self._first_failure()

    def _suspects(self, failure: Failure) -> list[Extent]:
        """The shrinking extents that the model last worked on before it failed."""
        _, trace_index, failed_at = failure
        trace, shrinkable = self._traces[trace_index], self.coupling.shrinkable()
        for index in range(failed_at, 0, -1):
            before, after = trace.events[index - 1], trace.events[index]
            ops = trace.ops[before.ops_before : after.ops_before]
            values = [*before.values, *(value for op in ops for value in (*op.inputs, *op.outputs))]
            extents = dict.fromkeys(dim.resolved() for value in values for dim in self.coupling.dims(value))
            if suspects := [extent for extent in extents if shrinkable.intersection(extent.leaves())]:
                return suspects
        return []

    def _attribute_guesses(self, failure: Failure, suspects: list[Extent]) -> Iterator[Followers]:
        """Attributes of the running modules that equal a suspect's size: each alone, then a few together."""
        by_size = {part.size: part for extent in suspects for part in (*extent.free_leaves(), extent)}
        running: list[str] = []
        for event in self._traces[failure[1]].events[: failure[2]]:
            running = [*running, event.module] if event.entering else running[:-1]
        for path in reversed(running):
            matches = {
                name: [by_size.get(entry, fixed(1)) for entry in _entries(value)]
                for key, value in vars(self._model.get_submodule(path)).items()
                if is_size(value) and by_size.keys() & _entries(value)
                if (name := f"{path}.{key}" if path else key) not in self._followers
            }
            for count in range(1, min(len(matches), _MOST_ATTRIBUTES) + 1):
                yield from map(dict, itertools.combinations(matches.items(), count))


def warn_kept_whole(layers_by_reason: dict[str, list[str]]) -> None:
    for reason, layers in layers_by_reason.items():
        more = f" and {len(layers) - 3} more layers" if len(layers) > 3 else ""
        log.warning("Keeping %s%s at full width: %s.", ", ".join(layers[:3]), more, reason)


def _constants(model: nn.Module) -> dict[str, str]:
    """Training could never restore what shrinking took from these."""
    constants = {name: "it meets frozen weights" for name, value in model.named_parameters() if not value.requires_grad}
    for name, _ in model.named_buffers():
        if not isinstance(owner_of(model, name)[0], RunningNorm):
            constants[name] = "it meets a buffer of constants"
    return constants


def _entries(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)
