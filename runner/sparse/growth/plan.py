"""A model's stages, and how its tensors pass from each to the next. The runner and the wrappers share it."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from runner.errors import UserError
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.widening import Widening
from runner.sparse.stages import Tensors
from runner.sparse.structure.architecture import is_within, owner_of, saved_tensors
from runner.sparse.structure.blocks import Block, absent_modules, repeated_blocks
from runner.sparse.structure.extents import Extent
from runner.sparse.structure.trace import Inputs, Trace, outputs_of, record_both_modes, scratch_copy
from runner.sparse.structure.widths import Widths, warn_kept_whole

log = logging.getLogger(__name__)

_UNCHANGED = 1e-4
_ROUNDING = 1e-5  # of the largest output
_LAYERS = ("convolution", "mm", "addmm")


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
        self, model: nn.Module, inputs: Inputs, sizes: Sequence[Size], options: GrowthOptions, seed: int = 0
    ) -> None:
        self.options, self._seed = options, seed
        self.sample = inputs  # what the outputs are compared on
        self._model = model = scratch_copy(model)
        traces = record_both_modes(model, inputs)
        self.in_depth = any(size.depth < 1 for size in sizes)
        self.runs = repeated_blocks(model, inputs, traces[0], options.keep_stem) if self.in_depth else []
        self.widths: Widths | None = None
        if min(scales := [size.width for size in sizes]) < 1:
            heads = options.grow_heads, options.keep_head_size
            for multiple in options.multiples:
                self.widths = widths = Widths(model, inputs, traces, scales, multiple, *heads)
                if self.architecture(sizes[0]):
                    break
            warn_kept_whole(widths.kept_whole())
        inexact = [block for run in self.runs for block in run[1:] if max(block.zero_init.values(), default=1) == 1]
        if inexact and options.init != "copy":
            example = inexact[0].modules[0]
            log.info("Accuracy will dip at a growth: blocks such as %s cannot start as the identity.", example)
        self._normalised = _normalised_layers(traces[0]) if options.rescale else {}

    def architecture(self, size: AnySize) -> dict[str, Any]:
        architecture = self.widths.architecture(self.widths.leaf_size(size.width)) if self.widths else {}
        if absent := self.absent(size):
            architecture["absent"] = absent
        return architecture

    def refuse_if_nothing_shrinks(self, smallest: Size, name: str) -> None:
        found, multiple = self.architecture(smallest), self.options.multiples[-1]
        no_width, no_depth = smallest.width < 1 and "shapes" not in found, smallest.depth < 1 and "absent" not in found
        if no_width and not found:
            rounded = f" in multiples of sparse.width_multiple={multiple}" * (multiple > 1)
            raise UserError(f"No layer of {name} can be made narrower{rounded}. Grow it in depth, or train it whole.")
        if no_depth and not found:
            raise UserError(f"{name} has no repeated blocks to leave out, so it cannot grow in depth. Grow its width.")
        if no_width or no_depth:
            hint = " A lower sparse.width_multiple may let it widen." * (no_width and self.options.multiples[0] > 1)
            log.warning("%s can grow only in %s.%s", name, "depth" if no_width else "width", hint)

    def cut_tensors(self, size: AnySize) -> set[str]:
        """The names of those that are smaller or absent at `size`."""
        absent, narrowed = self.absent(size), self.architecture(size).get("shapes", ())
        return {name for name, _ in saved_tensors(self._model) if name in narrowed or is_within(name, absent)}

    def shrink(self, initial: Tensors, size: AnySize) -> Tensors:
        """The starting weights at `size`, from the plain model's, with each layer's output variance kept."""
        absent = self.absent(size)
        weights = {name: tensor for name, tensor in initial.items() if not is_within(name, absent)}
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
        weights = dict(weights)
        if widening := self.widening(before, after):
            weights = widening.weights(weights)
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

    def model_at(self, weights: Tensors, size: AnySize) -> nn.Module:
        """A copy of the model at `size`, which shares these tensors."""
        model = scratch_copy(self._model, self.architecture(size))
        new: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
        for name, tensor in list(saved_tensors(model)):
            values = weights[name].to(tensor.device, tensor.dtype)
            values = nn.Parameter(values) if isinstance(tensor, nn.Parameter) else values
            setattr(*owner_of(model, name), new.setdefault(tensor, values))
        return model

    def outputs(self, weights: Tensors, size: AnySize) -> list[Tensor]:
        return outputs_of(self.model_at(weights, size), self.sample)

    def widening(self, before: AnySize, after: Size) -> Widening | None:
        if self.widths is None or before.width == after.width:
            return None
        return Widening(self.widths, before.width, after.width, self.options.init, f"{self._seed} {after}")

    def absent(self, size: AnySize) -> dict[str, str]:
        return absent_modules([block for run in self.runs for block in run[_kept(run, size) :]])

    def _new_block(self, block: Block, old: list[Block], index: int, weights: Tensors, fresh: Tensors) -> Tensors:
        own = _within(block, fresh)
        if self.options.init != "copy":
            zero_init = block.zero_init
            return {name: tensor * zero_init[name] if name in zero_init else tensor for name, tensor in own.items()}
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


def _within(block: Block, tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in sorted(tensors) if block.holds(name)}


def _normalised_layers(trace: Trace) -> dict[str, tuple[list[str], str, float]]:
    """For each weight whose output only a BatchNorm reads: what scales with it, the variance, and the eps."""
    layers: dict[str, tuple[list[str], str, float]] = {}
    for op in trace.ops:
        if "batch_norm" not in op.name or op.arguments.get("running_var") is None:
            continue
        layer, mean, variance = op.inputs[0].producer, op.arguments["running_mean"], op.arguments["running_var"]
        if layer and layer.name in _LAYERS and len(trace.readers[op.inputs[0]]) == 1 and variance.name:
            own = [name for value in layer.inputs for name in value.made_of]
            weights = [value.made_of[0] for value in layer.inputs if value.made_of and len(value.shape) > 1]
            layers |= {name: ([*own, mean.name], variance.name, op.arguments.get("eps", 0.0)) for name in weights}
    return layers
