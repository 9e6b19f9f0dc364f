"""Magnitude pruning during one stage of training."""

import logging
from collections.abc import Mapping

from torch import Tensor

from runner.errors import UserError
from runner.sparse.pruning.holding import HoldMasks
from runner.sparse.pruning.layers import Layers
from runner.sparse.pruning.options import PruneOptions
from runner.sparse.pruning.ramp import fit_ramp
from runner.sparse.pruning.selection import n_of_m_mask, prune_smallest, prune_sparing_layers, survivors
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Stage, StepHook, Strategy, Tensors

log = logging.getLogger(__name__)

_CURE = "Lower sparse.sparsity, set sparse.scope=layer, or name the layer in sparse.exclude."


class Prune(Strategy):
    """`state.memory` holds the sparsity the run began with and how much of the ramp has been applied."""

    def __init__(self, options: PruneOptions) -> None:
        self.options = options

    def plan(self, facts: RunFacts) -> list[Stage]:
        self.ramp = fit_ramp(self.options, facts)
        self.layers = Layers(facts.build_model(facts.seed), self.options.exclude)
        if self.options.n_of_m:
            self._drop_layers_off_pattern(self.options.n_of_m[1])
        names = list(self.layers.shapes)
        self._groups = [names] if self.options.scope == "global" else [[name] for name in names]
        self._refuse_certain_emptying()
        return [Stage("prune", facts.total_steps, facts.batch_size)]

    def begin(self, state: ModelState) -> ModelState:
        masks = self.layers.starting_masks(state)
        start = 1 - sum(survivors(masks[name]) for name in self.layers.shapes) / self._size(list(self.layers.shapes))
        target = self.options.final_sparsity
        if start > target + 1e-3:
            log.warning(
                f"The starting weights are already {start:.1%} sparse, above the {target:.1%} asked for. "
                "Pruned weights stay pruned."
            )
        state.memory.update(start_sparsity=min(start, target), progress=self.ramp.progress(0))
        if self.ramp.progress(0):
            masks, emptied = self.choose(state.weights, masks, target, 1.0)
            if emptied:
                raise UserError(f"Pruning to {target:g} would leave no weight in {', '.join(emptied)}. {_CURE}")
        state.masks = masks
        self.layers.zero(state.weights, masks)
        self.layers.zero(state.ema, masks)
        ramp = self.ramp
        when = f"at step {ramp.end}" if ramp.start == ramp.end else f"from step {ramp.start} to step {ramp.end}"
        log.info(f"Pruning {len(self.layers.shapes)} layers to {100 * target:g}% sparsity {when}.")
        return state

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        return _FollowRamp(self, state, live)

    def is_target(self, index: int, step: int) -> bool:
        return step >= self.ramp.end

    def choose(
        self, weights: Mapping[str, Tensor], masks: Tensors, start_sparsity: float, progress: float
    ) -> tuple[Tensors, list[str]]:
        """The masks at a point of the ramp, and the layers that were saved from being emptied."""
        target = self.options.final_sparsity
        sparsity = target - (target - start_sparsity) * (1 - progress)
        pattern = self.options.n_of_m
        chosen, emptied = dict(masks), []
        for names in self._groups:
            group, zeros = {name: masks[name] for name in names}, round(sparsity * self._size(names))
            if pattern:
                final = {name: n_of_m_mask(weights[name], mask, *pattern) for name, mask in group.items()}
                chosen |= final if progress == 1 else prune_smallest(weights, group, zeros, protected=final)
            else:
                group, spared = prune_sparing_layers(weights, group, zeros)
                chosen |= group
                emptied += spared
        return chosen, emptied

    def _size(self, names: list[str]) -> int:
        return sum(self.layers.shapes[name].numel() for name in names)

    def _drop_layers_off_pattern(self, group: int) -> None:
        misfits = [name for name, shape in self.layers.shapes.items() if shape[1] % group]
        if len(misfits) == len(self.layers.shapes):
            raise UserError(f"sparse.pattern={self.options.pattern} fits no layer: inputs must divide by {group}.")
        if misfits:
            log.info(f"These layers stay dense, because their inputs do not divide by {group}: {', '.join(misfits)}.")
        for name in misfits:
            del self.layers.shapes[name]

    def _refuse_certain_emptying(self) -> None:
        sparsity = self.options.final_sparsity
        for names in self._groups:
            size = self._size(names)
            if size - round(sparsity * size) < len(names):
                smallest = min(names, key=lambda name: self._size([name]))
                raise UserError(
                    f"sparse.sparsity={sparsity} would leave no weight in {smallest}, which has "
                    f"{self._size([smallest])}. Lower it, or name the layer in sparse.exclude."
                )


class _FollowRamp(HoldMasks):
    def __init__(self, strategy: Prune, state: ModelState, live: LiveWeights) -> None:
        super().__init__(state.masks, live)
        self._strategy = strategy
        self._start_sparsity: float = state.memory["start_sparsity"]
        self._progress: float = state.memory["progress"]
        self._named: set[str] = set()

    def after_step(self, step: int) -> None:
        progress = self._strategy.ramp.progress(step)
        if progress > self._progress:
            self._prune(progress)
        super().after_step(step)

    def save(self, state: ModelState) -> None:
        super().save(state)
        state.memory.update(start_sparsity=self._start_sparsity, progress=self._progress)

    def _prune(self, progress: float) -> None:
        masks, emptied = self._strategy.choose(self.live.parameters, self.masks, self._start_sparsity, progress)
        self._progress = progress
        self.hold(masks)
        # Once is enough: an average of zeros stays zero.
        self._strategy.layers.zero(self.live.ema, masks)
        # Left alone, the momentum of a pruned weight decays to a denormal and sticks there, which slows a CPU.
        for name, mask in masks.items():
            for moment in self.live.moments(name):
                moment.masked_fill_((~mask).to(moment.device), 0)
        if unnamed := [name for name in emptied if name not in self._named]:
            self._named.update(unnamed)
            log.warning(f"Pruning would empty {', '.join(unnamed)}; only the largest weight is kept. {_CURE}")
