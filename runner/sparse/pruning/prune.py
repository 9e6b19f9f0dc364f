"""Magnitude pruning during one stage of training."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from runner.errors import UserError
from runner.sparse.pruning.masks import HoldMasks, PrunableLayers
from runner.sparse.pruning.options import PruneOptions
from runner.sparse.pruning.selection import n_of_m_mask, prune_smallest, prune_sparing_layers, survivors
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Stage, StepHook, Strategy, Tensors

log = logging.getLogger(__name__)

_CURE = "Lower sparse.sparsity, set sparse.scope=layer, or name the layer in sparse.exclude."
# Defaults, as shares of the run. A new model first learns which weights matter; a trained one knows.
_RAMP_START, _RAMP_END, _ONE_SHOT = 0.1, 0.7, 0.5


@dataclass(frozen=True)
class Ramp:
    """Zhu and Gupta's cubic ramp, as `updates` prunings between two steps. With no length it is one shot."""

    start: int
    end: int
    updates: int

    def progress(self, step: int) -> float:
        """The share of the pruning that is done once `step` steps have been taken."""
        if step >= self.end:
            return 1.0
        if step <= self.start:
            return 0.0
        updates = min(self.updates, self.end - self.start)
        done = (step - self.start) * updates // (self.end - self.start)
        return 1 - (1 - done / updates) ** 3


def fit_ramp(options: PruneOptions, facts: RunFacts) -> Ramp:
    total = facts.total_steps

    def step_of(key: str, epoch: float | None) -> int | None:
        if epoch is None:
            return None
        step = round(epoch * facts.steps_per_epoch(facts.batch_size))
        if step > total:
            raise UserError(
                f"sparse.{key}={epoch:g} is step {step}, past the end of the run at step {total}. "
                f"Train longer, or set sparse.{key}=null to fit the schedule to the run."
            )
        return step

    end, start = step_of("end_epoch", options.end_epoch), step_of("start_epoch", options.start_epoch)
    if options.schedule == "one_shot":
        if start is None:
            start = 0 if facts.from_weights else int(_ONE_SHOT * total)
        return Ramp(start, start, 1)
    if end is None:
        end = math.ceil(_RAMP_END * total - 1e-9)
        if start is not None and start >= end:
            end = math.ceil((start + total) / 2)
    if start is None:
        start = 0 if facts.from_weights else round(end * _RAMP_START / _RAMP_END)
    return Ramp(start, end, options.updates)


class Prune(Strategy):
    """`state.memory` holds the sparsity the run began with and how much of the ramp has been applied."""

    def __init__(self, options: PruneOptions) -> None:
        self.options = options

    def plan(self, facts: RunFacts) -> list[Stage]:
        self.ramp = fit_ramp(self.options, facts)
        self.layers = PrunableLayers(facts, self.options.exclude)
        if self.options.n_of_m:
            self._drop_layers_off_pattern(self.options.n_of_m[1])
        names = list(self.layers.shapes)
        self._groups = [names] if self.options.scope == "global" else [[name] for name in names]
        self._refuse_certain_emptying()
        return [Stage("prune", facts.total_steps, facts.batch_size)]

    def begin(self, state: ModelState) -> ModelState:
        if not self.options.final_sparsity:  # the way to ask for pruned weights to train densely
            state.masks = {}
        masks = self.layers.masks_of(state)
        start = 1 - sum(survivors(masks[name]) for name in self.layers.shapes) / self.layers.size(self.layers.shapes)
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
        ramp = self.ramp
        when = f"at step {ramp.end}" if ramp.start == ramp.end else f"from step {ramp.start} to step {ramp.end}"
        log.info(f"Pruning {len(self.layers.shapes)} layers to {100 * target:g}% sparsity {when}.")
        return self.layers.apply(state, masks)

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        return _FollowRamp(self, state, live)

    def is_target(self, index: int, step: int) -> bool:
        return self.as_planned(step) >= self.ramp.end

    def choose(
        self, weights: Mapping[str, Tensor], masks: Tensors, start_sparsity: float, progress: float
    ) -> tuple[Tensors, list[str]]:
        """The masks at a point of the ramp, and the layers that were saved from being emptied."""
        target = self.options.final_sparsity
        sparsity = target - (target - start_sparsity) * (1 - progress)
        pattern = self.options.n_of_m
        chosen, emptied = dict(masks), []
        for names in self._groups:
            group, zeros = {name: masks[name] for name in names}, round(sparsity * self.layers.size(names))
            if pattern:
                final = {name: n_of_m_mask(weights[name], mask, *pattern) for name, mask in group.items()}
                chosen |= final if progress == 1 else prune_smallest(weights, group, zeros, protected=final)
            else:
                group, spared = prune_sparing_layers(weights, group, zeros)
                chosen |= group
                emptied += spared
        return chosen, emptied

    def _drop_layers_off_pattern(self, group: int) -> None:
        misfits = [name for name, shape in self.layers.shapes.items() if shape[1] % group]
        if len(misfits) == len(self.layers.shapes):
            raise UserError(f"sparse.pattern={self.options.pattern} fits no layer: inputs must divide by {group}.")
        if misfits:
            log.info(f"These layers stay dense, because their inputs do not divide by {group}: {', '.join(misfits)}.")
        for name in misfits:
            del self.layers.shapes[name]

    def _refuse_certain_emptying(self) -> None:
        sparsity, size = self.options.final_sparsity, self.layers.size
        for names in self._groups:
            if size(names) - round(sparsity * size(names)) < len(names):
                fewest, smallest = min((size([name]), name) for name in names)
                raise UserError(
                    f"sparse.sparsity={sparsity} would leave no weight in {smallest}, which has {fewest}. "
                    "Lower it, or name the layer in sparse.exclude."
                )


class _FollowRamp(HoldMasks):
    def __init__(self, strategy: Prune, state: ModelState, live: LiveWeights) -> None:
        super().__init__(strategy.layers.masks_of(state), live)
        self._strategy = strategy
        self._start_sparsity, self._progress = state.memory["start_sparsity"], state.memory["progress"]
        self._warned_of: set[str] = set()

    def after_step(self, step: int) -> None:
        progress = self._strategy.ramp.progress(self._strategy.as_planned(step))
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
        self._strategy.layers.zero(self.live.ema or {}, masks)
        # Left alone, the momentum of a pruned weight decays to a denormal and sticks there, which slows a CPU.
        for name, mask in masks.items():
            for moment in self.live.moments(name):
                moment.masked_fill_((~mask).to(moment.device), 0)
        if newly := [name for name in emptied if name not in self._warned_of]:
            self._warned_of.update(newly)
            log.warning(f"Pruning would empty {', '.join(newly)}; only the largest weight is kept. {_CURE}")
