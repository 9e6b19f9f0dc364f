"""A model's stages, and how its tensors pass from each to the next. The runner and the wrappers share it."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.sparse.growth.options import GrowthOptions, Init
from runner.sparse.growth.widening import Widening
from runner.sparse.stages import Tensors
from runner.sparse.structure.architecture import apply_architecture, owner_of, saved_tensors
from runner.sparse.structure.blocks import Block, absent_modules, repeated_blocks
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.trace import Inputs, Trace, both_traces, outputs_of, spare_copy
from runner.sparse.structure.widths import Widths
from runner.utils.torch_private import tree_map_only

log = logging.getLogger(__name__)

_UNCHANGED = 1e-4
_ROUNDING = 1e-5  # of the largest output


class Size(NamedTuple):
    width: float = 1.0
    depth: float = 1.0


class FoundSize(NamedTuple):
    """A trained model's, which need not be the same share of the whole in every layer."""

    width: Mapping[Extent, int]  # the sets of channels that are not whole
    depth: Mapping[tuple[str, ...], int]  # each run's blocks, by the modules of its first


AnySize = Size | FoundSize


def stage_sizes(options: GrowthOptions, count: int) -> list[Size]:
    doubling, whole = [2.0 ** (index + 1 - count) for index in range(count)], [1.0] * count
    widths = options.widths or (doubling if options.kind in ("width", "compound") else whole)
    depths = options.depths or (doubling if options.kind in ("depth", "compound") else whole)
    return [Size(width, depth) for width, depth in zip(widths, depths, strict=True)]


class GrowthPlan:
    """Takes and gives CPU tensors under the plain model's names, and leaves `model` as it is."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        sizes: Sequence[Size],
        *,
        init: Init,
        multiple: int = 1,
        rescale: bool = False,
        grow_heads: bool = True,
        keep_head_size: bool = False,
        keep_stem: bool = True,
        seed: int = 0,
        name: str = "",
        are_inputs_real: bool = False,
    ) -> None:
        self._init, self._multiple, self._seed = init, multiple, seed
        self.model_name = name or type(model).__name__
        self._model = model = spare_copy(model)
        self._inputs, self._are_inputs_real = inputs, are_inputs_real
        traces = both_traces(model, inputs)
        self.widths = None
        if any(size.width < 1 for size in sizes):
            scales = [size.width for size in sizes]
            self.widths = Widths(model, inputs, traces, scales, multiple, grow_heads, keep_head_size)
            for reason, layers in self.widths.kept_whole().items():
                more = f" and {len(layers) - 3} more layers" if len(layers) > 3 else ""
                log.warning("Keeping %s%s at full width: %s.", ", ".join(layers[:3]), more, reason)
        self.in_depth = any(size.depth < 1 for size in sizes)
        self.runs = repeated_blocks(model, inputs, traces[0], keep_stem) if self.in_depth else []
        loud = [block for run in self.runs for block in run[1:] if max(block.silencers.values(), default=1) == 1]
        if loud and init != "copy":
            log.info(
                "Accuracy will dip at a growth: blocks such as %s cannot start as the identity.", loud[0].modules[0]
            )
        self._normalised = _normalised_layers(traces[0]) if rescale else {}

    @classmethod
    def following(
        cls, options: GrowthOptions, model: nn.Module, inputs: Inputs, sizes: Sequence[Size], **others: Any
    ) -> "GrowthPlan":
        keys = ("init", "multiple", "rescale", "grow_heads", "keep_head_size", "keep_stem")
        return cls(model, inputs, sizes, **{key: getattr(options, key) for key in keys}, **others)

    def architecture(self, size: AnySize) -> dict[str, Any]:
        architecture = self.widths.architecture(self.widths.leaf_size(size.width)) if self.widths else {}
        if absent := absent_modules(self._absent(size)):
            architecture["absent"] = absent
        return architecture

    def refuse_if_nothing_shrinks(self, smallest: Size) -> None:
        found, name = self.architecture(smallest), self.model_name
        no_width, no_depth = smallest.width < 1 and "shapes" not in found, smallest.depth < 1 and "absent" not in found
        if no_width and not found:
            rounded = f" in multiples of sparse.width_multiple={self._multiple}" * (self._multiple > 1)
            raise UserError(f"No layer of {name} can be made narrower{rounded}. Grow it in depth, or train it whole.")
        if no_depth and not found:
            raise UserError(f"{name} has no repeated blocks to leave out, so it cannot grow in depth. Grow its width.")
        if no_width or no_depth:
            log.warning("%s can grow only in %s.", name, "depth" if no_width else "width")

    def cut_tensors(self, size: AnySize) -> set[str]:
        """The names of those that are smaller or absent at `size`."""
        absent, narrowed = _prefixes(self._absent(size)), self.architecture(size).get("shapes", ())
        return {name for name, _ in saved_tensors(self._model) if name in narrowed or name.startswith(absent)}

    def shrink(self, initial: Tensors, size: AnySize) -> Tensors:
        """The starting weights at `size`, from the plain model's, with each layer's output variance kept."""
        absent = _prefixes(self._absent(size))
        weights = {name: tensor for name, tensor in initial.items() if not name.startswith(absent)}
        if widening := self.widening(size, Size()):
            for name in filter(widening.changes, weights):
                weights[name] = widening.narrowed(name, weights[name])
                if (ratio := widening.fan_in_ratio(name)) != 1:
                    weights[name] *= math.sqrt(ratio)
        return weights

    def added_blocks(self, before: AnySize, after: Size) -> list[tuple[Block, Block]]:
        """Each with the last block that its run had before."""
        spans = ((run, _kept(run, before), _kept(run, after)) for run in self.runs)
        return [(block, run[old - 1]) for run, old, new in spans for block in run[old:new]]

    def grow(self, weights: Tensors, before: AnySize, after: Size, initial: Tensors) -> Tensors:
        """`initial` is the untrained plain model's state, which new blocks may start from."""
        widening = self.widening(before, after)
        return self.complete(widening.weights(weights) if widening else weights, before, after, initial)

    def complete(self, widened: Tensors, before: AnySize, after: Size, initial: Tensors) -> Tensors:
        """What is left of a growth once the weights have their new width: rescaling, and the new blocks."""
        weights = dict(widened)
        if self._normalised and (widening := self.widening(before, after)):
            self._rescale(weights, widening)
        if self.added_blocks(before, after):
            fresh = self.shrink(initial, after)
            for run in self.runs:
                old = run[: _kept(run, before)]
                for index, block in enumerate(run[len(old) : _kept(run, after)]):
                    weights |= self._new_block(block, old, index, weights, fresh)
        return weights

    def report_change(self, old: Tensors, before: AnySize, new: Tensors, after: Size) -> None:
        """Says by how much a growth has changed the outputs in evaluation mode, if it has."""
        pairs = list(zip(self.outputs(old, before), self.outputs(new, after), strict=False))
        changes = [
            (float((now - then).abs().nan_to_num(0).max()), float(then.abs().nan_to_num(0, 0).max()))
            for then, now in pairs
            if then.shape == now.shape and then.numel()
        ]
        change, size = max(changes, default=(0.0, 0.0))
        if change > max(_UNCHANGED, _ROUNDING * size):
            log.warning("This growth changes the model's outputs by up to %.2g; they reached %.2g.", change, size)

    def holding(self, weights: Tensors, size: AnySize) -> nn.Module:
        """A copy of the model at `size`, which shares these tensors."""
        model = spare_copy(self._model)
        apply_architecture(model, self.architecture(size))
        new: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
        for name, tensor in list(saved_tensors(model)):
            values = weights[name].to(tensor.device, tensor.dtype)
            values = nn.Parameter(values) if isinstance(tensor, nn.Parameter) else values
            setattr(*owner_of(model, name), new.setdefault(tensor, values))
        return model

    def outputs(self, weights: Tensors, size: AnySize) -> list[Tensor]:
        """In evaluation mode, on the sample that the plan was made from."""
        model, generator = self.holding(weights, size), torch.Generator().manual_seed(0)
        if self._are_inputs_real:  # their zeros may be targets or masks, which take no other values
            return outputs_of(model, self._inputs)

        def lively(tensor: Tensor) -> Tensor:
            """A made-up sample may be all zeros, which would hide most changes."""
            is_blank = tensor.is_floating_point() and tensor.ndim > 1 and not tensor.any()
            return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor) if is_blank else tensor

        return outputs_of(model, Inputs(*tree_map_only(Tensor, lively, (self._inputs.args, self._inputs.kwargs))))

    def widening(self, before: AnySize, after: Size) -> Widening | None:
        if self.widths is None or before.width == after.width:
            return None
        return Widening(self.widths, before.width, after.width, self._init, f"{self._seed} {after}")

    def _absent(self, size: AnySize) -> list[Block]:
        return [block for run in self.runs for block in run[_kept(run, size) :]]

    def _new_block(self, block: Block, old: list[Block], index: int, weights: Tensors, fresh: Tensors) -> Tensors:
        own = _within(block, fresh)
        if self._init != "copy":
            silencers = block.silencers
            return {name: tensor * silencers[name] if name in silencers else tensor for name, tensor in own.items()}
        shapes = [tensor.shape for tensor in own.values()]
        # A run's first block often has other shapes; until a second exists there is nothing to copy.
        candidates = [_within(source, weights) for source in old]
        alike = [found for found in candidates if [tensor.shape for tensor in found.values()] == shapes]
        source = alike[index % len(alike)] if alike else own
        return {name: tensor.clone() for name, tensor in zip(own, source.values(), strict=True)}

    def _rescale(self, weights: Tensors, widening: Widening) -> None:
        """Yuan et al.'s variance transfer, where BatchNorm's statistics can take the change up."""
        for name, (scaled, variance, eps) in self._normalised.items():
            if name in weights and (ratio := widening.fan_in_ratio(name)) != 1:
                for each in scaled:
                    weights[each] = weights[each] / math.sqrt(ratio)
                weights[variance] = ((weights[variance] + eps) / ratio - eps).clamp(min=0)


def _kept(run: list[Block], size: AnySize) -> int:
    if isinstance(size, FoundSize):
        return size.depth[run[0].modules]
    return math.ceil(round(len(run) * size.depth, 6))


def _prefixes(blocks: list[Block]) -> tuple[str, ...]:
    return tuple(f"{name}." for block in blocks for name in block.modules)


def _within(block: Block, tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in sorted(tensors) if name.startswith(_prefixes([block]))}


def _normalised_layers(trace: Trace) -> dict[str, tuple[list[str], str, float]]:
    """For each weight whose output only a BatchNorm reads: what scales with it, the variance, and the eps."""
    readers = Counter(value for op in trace.ops for value in op.inputs)
    layers: dict[str, tuple[list[str], str, float]] = {}
    for op in trace.ops:
        if "batch_norm" not in op.name or op.arguments.get("running_var") is None:
            continue
        layer, mean, variance = op.inputs[0].producer, op.arguments["running_mean"], op.arguments["running_var"]
        if layer and layer.name in ("convolution", "mm", "addmm") and readers[op.inputs[0]] == 1 and variance.name:
            own = [name for value in layer.inputs for name in value.made_of]
            weights = [value.made_of[0] for value in layer.inputs if value.made_of and len(value.shape) > 1]
            layers |= {name: ([*own, mean.name], variance.name, op.arguments.get("eps", 0.0)) for name in weights}
    return layers
