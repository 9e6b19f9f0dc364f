"""Lottery tickets: train, prune, rewind, repeat."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from runner.errors import UserError
from runner.reporting.figures import Figures, metrics_of
from runner.sparse.pruning.masks import HoldMasks, PrunableLayers
from runner.sparse.pruning.options import LotteryOptions
from runner.sparse.pruning.selection import prune_sparing_layers, shuffled, survivors
from runner.sparse.stages import LiveWeights, ModelState, Picture, RunFacts, Stage, StepHook, Strategy, Tensors

log = logging.getLogger(__name__)

_CONTROLS = {
    "reinit": ("re-initialised", "s"),
    "random": ("random mask", "^"),
}  # labels and markers
_MOST_TICKS = 16


class Lottery(Strategy):
    """Stage K is round K, and the controls follow.

    `state.memory` holds the `rewind` snapshot and, in `masks_by_round`, the masks that the controls will need.
    """

    def __init__(self, options: LotteryOptions) -> None:
        self.options = options
        rounds = {"reinit": options.reinit_rounds, "random": options.random_rounds}
        asked = [(kind, round_) for kind in rounds for round_ in sorted(set(rounds[kind]))]
        self._controls = [(kind, round_) for kind, round_ in asked if round_ <= options.rounds]
        self._unreached = [f"{kind} {round_}" for kind, round_ in asked if round_ > options.rounds]

    def plan(self, facts: RunFacts) -> list[Stage]:
        options, steps = self.options, facts.total_steps
        if options.rewind_step >= steps:
            raise UserError(
                f"sparse.rewind_step={options.rewind_step} must come before the end of a round, which has "
                f"{steps} steps. Lower it, or train longer."
            )
        self._facts, self.least_steps = facts, options.rewind_step + 1
        self._layers = PrunableLayers(facts, options.exclude)
        self._groups = self._group_layers()
        self._refuse_certain_emptying({name: shape.numel() for name, shape in self._layers.shapes.items()})
        stage = partial(Stage, steps=steps, batch_size=facts.batch_size, restarts_schedule=True, inherits=False)
        rounds = [stage(f"round {round_}") for round_ in range(options.rounds + 1)]
        return rounds + [stage(f"{kind} {round_}", is_control=True) for kind, round_ in self._controls]

    def begin(self, state: ModelState) -> ModelState:
        if self._unreached:
            log.warning(f"Skipping the controls {', '.join(self._unreached)}: sparse.rounds is {self.options.rounds}.")
        state = self._layers.apply(state, self._layers.masks_of(state))
        self._refuse_certain_emptying({name: survivors(mask) for name, mask in state.masks.items()})
        state.memory["masks_by_round"] = {0: dict(state.masks)} if self.options.random_rounds else {}
        if self.options.rewind == "weights" or self.options.random_rounds:
            state.memory["rewind"] = _copy(state.weights)
        return state

    def enter(self, state: ModelState, index: int) -> ModelState:
        memory = {**state.memory, "masks_by_round": dict(state.memory["masks_by_round"])}
        if index <= self.options.rounds:
            masks = self._prune(state.weights, self._layers.masks_of(state))
            source = memory["rewind"] if self.options.rewind == "weights" else state.weights
            if any(round_ == index for _, round_ in self._controls):
                memory["masks_by_round"][index] = dict(masks)
        else:
            kind, round_ = self._controls[index - self.options.rounds - 1]
            masks = dict(memory["masks_by_round"][round_])
            seed = int(np.random.SeedSequence([self._facts.seed, round_, kind == "random"]).generate_state(1)[0])
            if kind == "reinit":
                source = self._facts.build_model(seed).state_dict()
            else:
                source, generator = memory["rewind"], torch.Generator().manual_seed(seed)
                start = {name: torch.ones_like(mask) for name, mask in masks.items()} | memory["masks_by_round"][0]
                masks = {name: shuffled(mask, start[name], generator) for name, mask in masks.items()}
        source = source | {name: state.weights[name] for name in self._layers.frozen}
        rewound = ModelState(_copy(source), ema=state.ema and _copy(source), memory=memory)
        return self._layers.apply(rewound, masks)

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        if index == 0 and self.options.rewind_step:
            return _TakeSnapshot(state.masks, live, self.options.rewind_step)
        return HoldMasks(state.masks, live)

    def pictures(self) -> dict[str, Picture]:
        return {"lottery.png": draw_lottery}

    def _group_layers(self) -> list[tuple[list[str], float]]:
        """The sets of layers that share a threshold, each with its rate."""
        options, names, output = self.options, list(self._layers.shapes), self._layers.output
        groups = []
        if options.output_rate is not None:
            if output not in names:
                raise UserError(
                    f"sparse.output_rate is for {output}, which sparse.exclude or freeze keeps dense; drop one."
                )
            names.remove(output)
            groups.append(([output], options.output_rate))
        if options.scope == "layer":
            groups += [([name], options.rate) for name in names]
        elif names:
            groups.append((names, options.rate))
        return groups

    def _prune(self, weights: Tensors, masks: Tensors) -> Tensors:
        pruned = dict(masks)
        for names, rate in self._groups:
            group = {name: masks[name] for name in names}
            left = sum(map(survivors, group.values()))
            group, emptied = prune_sparing_layers(weights, group, self._layers.size(names) - left + round(rate * left))
            pruned |= group
            if emptied:
                log.warning(
                    f"Pruning would empty {', '.join(emptied)}; only the largest weight is kept. "
                    "Set sparse.scope=layer, or name the layer in sparse.exclude."
                )
        return pruned

    def _refuse_certain_emptying(self, sizes: Mapping[str, int]) -> None:
        for names, rate in self._groups:
            left = sum(sizes[name] for name in names)
            for round_ in range(1, self.options.rounds + 1):
                left -= round(rate * left)
                if left < len(names):
                    raise UserError(
                        f"Round {round_} would leave no weight in {min(names, key=sizes.__getitem__)}. "
                        "Lower sparse.rounds or sparse.rate, or name the layer in sparse.exclude."
                    )


class _TakeSnapshot(HoldMasks):
    def __init__(self, masks: Tensors, live: LiveWeights, step: int) -> None:
        super().__init__(masks, live)
        self._step = step
        self._snapshot: Tensors | None = None

    def after_step(self, step: int) -> None:
        super().after_step(step)
        if step == self._step:
            self._snapshot = self.live.snapshot()

    def save(self, state: ModelState) -> None:
        super().save(state)
        if self._snapshot is not None:
            state.memory["rewind"] = self._snapshot


def _copy(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def draw_lottery(figure: Any, summary: Figures) -> None:
    stages, headline = summary["stages"], metrics_of(summary)[0]
    on_test = all(stage[f"test_{headline.name}"] is not None for stage in stages)

    def points(series: Sequence[Figures]) -> tuple[list[float], list[float]]:
        ordered = sorted(series, key=lambda stage: stage["sparsity"])
        scores = [stage[f"test_{headline.name}" if on_test else headline.key] for stage in ordered]
        return [100 * (1 - stage["sparsity"]) for stage in ordered], scores

    axes = figure.subplots(gridspec_kw={"left": 0.09, "right": 0.98, "bottom": 0.11, "top": 0.92})
    remaining, scores = points([stage for stage in stages if not stage["is_control"]])
    axes.plot(remaining, scores, marker="o", label="winning ticket")
    for kind, (label, marker) in _CONTROLS.items():
        if controls := [stage for stage in stages if stage["is_control"] and stage["name"].startswith(kind)]:
            axes.plot(*points(controls), marker=marker, linestyle="--", label=label)
    axes.axhline(scores[0], color="0.4", linestyle=":", label="dense")
    axes.set_xscale("log")
    axes.invert_xaxis()
    ticks = remaining[:: -(-len(remaining) // _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{tick:.{3 if tick >= 10 else 2}g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(title="At the end of each round", xlabel="weights remaining (%)")
    axes.set_ylabel(f"{'test' if on_test else 'validation'} {headline.axis_title}")
    axes.legend()
