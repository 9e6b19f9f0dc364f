"""Holds the masks in each step, and moves them when the timetable says so."""

from dataclasses import asdict, dataclass

import numpy as np
from torch import Tensor

from runner.sparse.pruning.holding import HoldMasks
from runner.sparse.pruning.layers import Layers
from runner.sparse.pruning.selection import survivors
from runner.sparse.rewiring.choice import rewired_at_random, rewired_by_gradient
from runner.sparse.rewiring.flops import Flops
from runner.sparse.rewiring.moments import Moments
from runner.sparse.rewiring.timetable import Timetable
from runner.sparse.stages import LiveWeights, ModelState, Tensors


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
        self._timetable, self._tally = Timetable(**state.memory["timetable"]), Tally(**state.memory["tally"])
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
