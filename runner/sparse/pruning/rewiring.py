"""RigL's step: when to rewire and how much, and what becomes of the optimizer's state."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from runner.errors import UserError
from runner.sparse.pruning.masks import HoldMasks, PrunableLayers
from runner.sparse.pruning.options import RigLOptions
from runner.sparse.pruning.selection import rewired_at_random, rewired_by_gradient, survivors
from runner.sparse.stages import LiveWeights, ModelState, Tensors
from runner.utils.model_calls import PASSES_PER_STEP

_PUBLISHED_INTERVAL = 100
_FEWEST_UPDATES = 20  # a short run rewires more often, so as to get about this many


@dataclass(frozen=True)
class UpdateSchedule:
    every: int
    end: int  # from this step on, the masks are fixed
    first_fraction: float

    @property
    def updates(self) -> int:
        return max(self.end - 1, 0) // self.every

    def fraction(self, step: int) -> float:
        """The share of each layer's weights to drop at `step`: half a cosine, down to nothing at the end."""
        return self.first_fraction * (1 + math.cos(math.pi * step / self.end)) / 2


def fit_schedule(options: RigLOptions, total_steps: int) -> UpdateSchedule:
    end = 0 if options.regrow == "none" else round(options.until * total_steps)
    if options.regrow != "none" and options.every is not None and options.every >= end:
        raise UserError(
            f"sparse.every={options.every} would never rewire: the masks are fixed from step {end} of {total_steps}. "
            "Lower it, train longer, or set sparse.every=null to fit it to the run."
        )
    every = options.every or max(1, min(_PUBLISHED_INTERVAL, end // _FEWEST_UPDATES))
    return UpdateSchedule(every, end, options.drop_fraction)


@dataclass(frozen=True)
class SparseFlops:
    """The arithmetic that kernels would do if they skipped every masked weight."""

    by_weight: Mapping[str, float]  # of one sample's dense forward pass

    def saved(self, masks: Tensors) -> float:
        return sum(self.by_weight.get(name, 0) * (1 - survivors(mask) / mask.numel()) for name, mask in masks.items())

    def forward(self, masks: Tensors) -> float:
        return sum(self.by_weight.values()) - self.saved(masks)

    def training_share(self, masks: Tensors, rewired: Tensors, dense_gradient_share: float) -> float:
        """Of dense training's FLOPs, when that share of the steps needs the whole gradient of the `rewired` layers."""
        needed = self.forward(masks) + dense_gradient_share * self.saved(rewired) / PASSES_PER_STEP
        return needed / self.forward({}) if self.by_weight else 1.0


@dataclass
class Counters:
    steps: int = 0
    dense_gradient_steps: int = 0
    rewired_weights: int = 0
    is_due: bool = False  # it outlasts a step only if that overflowed


class Rewire(HoldMasks):
    """Rewires between the backward pass and the optimizer, so a new weight leaves zero in the step that chose it."""

    def __init__(
        self,
        state: ModelState,
        live: LiveWeights,
        layers: PrunableLayers,
        flops: SparseFlops,
        seed: int,
        regrow: str,
        as_planned: Callable[[int], int] = int,
    ) -> None:
        super().__init__(layers.masks_of(state), live)
        self._layers, self._flops, self._seed, self._by_gradient = layers, flops, seed, regrow == "gradient"
        self._schedule, self._counters = UpdateSchedule(**state.memory["timetable"]), Counters(**state.memory["tally"])
        self._as_planned = as_planned
        self._movable = [name for name in layers.shapes if not self.masks[name].all()]

    def before_step(self, step: int) -> None:
        counters, schedule = self._counters, self._schedule
        counters.steps += 1
        before, now = self._as_planned(step - 1), self._as_planned(step)
        counters.is_due = now < schedule.end and (counters.is_due or now // schedule.every > before // schedule.every)
        if not counters.is_due:
            super().before_step(step)

    def with_gradients(self, step: int, skipped: Tensor) -> None:
        counters = self._counters
        if not counters.is_due:
            return
        counters.dense_gradient_steps += self._by_gradient
        gradients = {name: grad for name in self._movable if (grad := self.live.parameters[name].grad) is not None}
        # A static loss scale skips nothing, so it takes a look as well.
        if not skipped and all(gradient.isfinite().all() for gradient in gradients.values()):
            self._rewire(step, gradients)
            counters.is_due = False
        super().before_step(step)

    def figures(self) -> dict[str, float]:
        counters, movable = self._counters, {name: self.masks[name] for name in self._movable}
        dense_gradient_share = counters.dense_gradient_steps / max(counters.steps, 1)
        return {
            "sparse_forward_flops": self._flops.forward(self.masks),
            "sparse_train_flops_share": self._flops.training_share(self.masks, movable, dense_gradient_share),
            "rewired_weights": counters.rewired_weights,
        }

    def save(self, state: ModelState) -> None:
        super().save(state)
        state.memory["tally"] = asdict(self._counters)

    def _rewire(self, step: int, gradients: Tensors) -> None:
        fraction, random = self._schedule.fraction(self._as_planned(step)), np.random.default_rng([self._seed, step])
        signed, moved = _signed_moments(self.live), {}
        for name, gradient in gradients.items():
            weight, before = self.live.parameters[name].detach().cpu(), self.masks[name]
            if not (count := int(fraction * survivors(before))):
                continue
            if self._by_gradient:
                moved[name] = rewired_by_gradient(weight, gradient.cpu(), before, count).contiguous()
            else:
                moved[name] = rewired_at_random(weight, before, count, random).contiguous()
            _move_moments(self.live.moments(name), signed, before, moved[name], gradient)
            self._counters.rewired_weights += survivors(moved[name] & ~before)
        self.hold(self.masks | moved)
        # Before the optimizer, or weight decay would give the dropped weights momentum again.
        super().after_step(step)
        self._layers.zero(self.live.ema or {}, moved)


def _signed_moments(live: LiveWeights) -> set[tuple[int, int]]:
    """Optimizers name their state as they like, so momentum is told from what they divide by through its signs.

    A kind of moment goes by its place among a parameter's moments, and by how many those are.
    """
    signed = set()
    for moments in map(live.moments, live.parameters):
        for index, moment in enumerate(moments):
            if (index, len(moments)) not in signed and (moment < 0).any():
                signed.add((index, len(moments)))
    return signed


def _move_moments(moments: list[Tensor], signed: set[tuple[int, int]], old: Tensor, new: Tensor, grad: Tensor) -> None:
    """From the mask `old` to the mask `new`. `grad` is the dense gradient."""
    old, new = old.to(grad.device), new.to(grad.device)
    for index, moment in enumerate(moments):
        if (index, len(moments)) in signed:
            moment.masked_fill_(~(old & new), 0)
        else:
            moment.copy_(torch.where(old, moment.float(), _estimate(moment, old, grad))).masked_fill_(~new, 0)


def _estimate(moment: Tensor, active: Tensor, gradient: Tensor) -> Tensor:
    """The layer's mean, raised for a gradient above the layer's mean square. As a ratio, that holds under clipping."""
    squares = gradient.float().square()
    usual_moment, usual_square = ((values * active).sum() / active.sum() for values in (moment.float(), squares))
    steepness = (squares / usual_square).nan_to_num(nan=1, posinf=1).clamp(min=1)
    return (usual_moment * steepness).clamp(max=torch.finfo(moment.dtype).max)
