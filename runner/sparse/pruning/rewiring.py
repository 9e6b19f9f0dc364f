"""When to rewire, and how much."""

import math
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from runner.errors import UserError
from runner.sparse.pruning.flops import Flops
from runner.sparse.pruning.masks import HoldMasks, Layers
from runner.sparse.pruning.options import RigLOptions
from runner.sparse.pruning.selection import rewired_at_random, rewired_by_gradient, survivors
from runner.sparse.stages import LiveWeights, ModelState, Tensors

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


@dataclass
class Tally:
    steps: int = 0
    dense_gradient_steps: int = 0
    rewired_weights: int = 0
    is_due: bool = False  # it outlasts a step only if that overflowed


class Rewire(HoldMasks):
    """Rewires between the backward pass and the optimizer, so a new weight leaves zero in the step that chose it."""

    def __init__(
        self, state: ModelState, live: LiveWeights, layers: Layers, flops: Flops, seed: int, by_gradient: bool
    ) -> None:
        super().__init__(state.masks, live)
        self._layers, self._flops, self._seed, self._by_gradient = layers, flops, seed, by_gradient
        self._timetable, self._tally = UpdateSchedule(**state.memory["timetable"]), Tally(**state.memory["tally"])
        self._movable = [
            name for name in layers.shapes if live.parameters[name].requires_grad and not self.masks[name].all()
        ]

    def before_step(self, step: int) -> None:
        tally, timetable = self._tally, self._timetable
        tally.steps += 1
        tally.is_due = step < timetable.end and (tally.is_due or step % timetable.every == 0)
        if not tally.is_due:
            super().before_step(step)

    def with_gradients(self, step: int, skipped: Tensor) -> None:
        tally = self._tally
        if not tally.is_due:
            return
        tally.dense_gradient_steps += self._by_gradient
        gradients = {name: grad for name in self._movable if (grad := self.live.parameters[name].grad) is not None}
        # A static loss scale skips nothing, so it takes a look as well.
        if not skipped and all(gradient.isfinite().all() for gradient in gradients.values()):
            self._rewire(step, gradients)
            tally.is_due = False
        super().before_step(step)

    def figures(self) -> dict[str, float]:
        tally, movable = self._tally, {name: self.masks[name] for name in self._movable}
        dense_gradient_share = tally.dense_gradient_steps / max(tally.steps, 1)
        return {
            "sparse_forward_flops": self._flops.forward(self.masks),
            "sparse_train_flops_share": self._flops.training_share(self.masks, movable, dense_gradient_share),
            "rewired_weights": tally.rewired_weights,
        }

    def save(self, state: ModelState) -> None:
        super().save(state)
        state.memory["tally"] = asdict(self._tally)

    def _rewire(self, step: int, gradients: Tensors) -> None:
        fraction, random = self._timetable.fraction(step), np.random.default_rng([self._seed, step])
        moments, moved = Moments(self.live), {}
        for name, gradient in gradients.items():
            weight, before = self.live.parameters[name].detach().cpu(), self.masks[name]
            if not (count := int(fraction * survivors(before))):
                continue
            if self._by_gradient:
                moved[name] = rewired_by_gradient(weight, gradient.cpu(), before, count).contiguous()
            else:
                moved[name] = rewired_at_random(weight, before, count, random).contiguous()
            moments.move(name, before, moved[name], gradient)
            self._tally.rewired_weights += survivors(moved[name] & ~before)
        self.hold(self.masks | moved)
        # Before the optimizer, or weight decay would give the dropped weights momentum again.
        super().after_step(step)
        self._layers.zero(self.live.ema, moved)


class Moments:
    """For one rewiring."""

    def __init__(self, live: LiveWeights) -> None:
        self._moments = {name: live.moments(name) for name in live.parameters}
        # Optimizers name their state as they like. What they divide by is told by being nowhere negative.
        self._signed: set[tuple[int, int]] = set()
        for moments in self._moments.values():
            for index, moment in enumerate(moments):
                if (index, len(moments)) not in self._signed and (moment < 0).any():
                    self._signed.add((index, len(moments)))

    def move(self, name: str, before: Tensor, after: Tensor, gradient: Tensor) -> None:
        """From the mask `before` to the mask `after`. `gradient` is the dense one."""
        moments = self._moments[name]
        before, after = before.to(gradient.device), after.to(gradient.device)
        for index, moment in enumerate(moments):
            if (index, len(moments)) in self._signed:
                moment.masked_fill_(~(before & after), 0)
            else:
                moment.copy_(torch.where(before, moment.float(), _estimate(moment, before, gradient)))
                moment.masked_fill_(~after, 0)


def _estimate(moment: Tensor, active: Tensor, gradient: Tensor) -> Tensor:
    """The layer's mean, raised for a gradient above the layer's mean square. As a ratio, that holds under clipping."""
    squares = gradient.float().square()
    usual_moment, usual_square = ((values * active).sum() / active.sum() for values in (moment.float(), squares))
    steepness = (squares / usual_square).nan_to_num(nan=1, posinf=1).clamp(min=1)
    return (usual_moment * steepness).clamp(max=torch.finfo(moment.dtype).max)
