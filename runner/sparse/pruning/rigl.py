"""RigL (Evci et al., 2020), with SET and a static mask as its controls."""

import logging
from dataclasses import asdict

import numpy as np

from runner.errors import UserError
from runner.sparse.pruning.allocation import Allocation
from runner.sparse.pruning.masks import PrunableLayers
from runner.sparse.pruning.options import RigLOptions
from runner.sparse.pruning.rewiring import Counters, Rewire, SparseFlops, fit_schedule
from runner.sparse.pruning.selection import at_random, largest, survivors
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Stage, StepHook, Strategy, Tensors
from runner.sparse.structure.flops import flops_by_weight
from runner.sparse.structure.trace import Inputs, record
from runner.utils.model_calls import as_arguments

log = logging.getLogger(__name__)

_STAGE_NAMES = {"gradient": "rigl", "random": "set", "none": "static"}


class RigL(Strategy):
    """`state.memory` holds the schedule, which a resumed run keeps whatever its budget, and the hook's counters."""

    def __init__(self, options: RigLOptions) -> None:
        self.options = options

    def plan(self, facts: RunFacts) -> list[Stage]:
        options, self._facts = self.options, facts
        if options.distribution == "magnitude" and not facts.from_weights:
            raise UserError("sparse.distribution=magnitude ranks trained weights. Add weights=FOLDER, or use erk.")
        self._schedule = fit_schedule(options, facts.total_steps)
        self._layers = PrunableLayers(facts, options.exclude)
        self._allocation = Allocation(options, self._layers.shapes)
        if not facts.from_weights:
            self._allocation.by_shape(is_erk=options.distribution != "uniform")  # so that mode=plan refuses too
        return [Stage(_STAGE_NAMES[options.regrow], facts.total_steps, facts.batch_size)]

    def begin(self, state: ModelState) -> ModelState:
        given = self._layers.masks_of(state)
        is_masked = not all(given[name].all() for name in self._layers.shapes)
        distribution = self.options.distribution
        if distribution == "auto":
            distribution = "magnitude" if is_masked else "erk"
        if distribution == "magnitude":
            counts = self._allocation.by_magnitude(state.weights, given)
        else:
            counts = self._allocation.by_shape(is_erk=distribution == "erk")
        masks = self._first_masks(state.weights, given, counts)
        self._layers.apply(state, given | masks)
        state.memory.update(timetable=asdict(self._schedule), tally=asdict(Counters()))

        kept, size = sum(counts.values()), sum(mask.numel() for mask in masks.values())
        spread = "sparse.layers" if self._allocation.names_all else distribution
        log.info(f"Training {kept:,} of {size:,} weights ({1 - kept / size:.1%} sparse), shared out by {spread}.")
        if self._facts.from_weights:
            dropped = sum(survivors(given[name] & ~mask) for name, mask in masks.items())
            added = sum(survivors(mask & ~given[name]) for name, mask in masks.items())
            log.info(f"To fit that, the starting weights lose their {dropped:,} smallest and gain {added:,} at zero.")
        self._announce_schedule()
        return state

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        # Not in `plan`: only by now has the runner checked that the model takes these inputs.
        facts = self._facts
        trace = record(facts.build_model(facts.seed), Inputs(*as_arguments(facts.example_inputs())), training=False)
        flops = SparseFlops({name: of_two / 2 for name, of_two in flops_by_weight(trace).items()})
        log.info(
            f"Sparse kernels would need {flops.training_share(state.masks, {}, 0):.1%} of the dense FLOPs a step. "
            "This run uses dense kernels, which save no time."
        )
        return Rewire(state, live, self._layers, flops, facts.seed, self.options.regrow, self.as_planned)

    def _first_masks(self, weights: Tensors, given: Tensors, counts: dict[str, int]) -> Tensors:
        random, masks = np.random.default_rng([self._facts.seed, 0]), {}
        for name in self._layers.shapes:
            # A new model has no weights worth keeping, so all of its places are drawn.
            kept = largest(weights[name], given[name], counts[name] if self._facts.from_weights else 0)
            masks[name] = kept | at_random(~kept, counts[name] - survivors(kept), random)
        return masks

    def _announce_schedule(self) -> None:
        schedule, regrow = self._schedule, self.options.regrow
        if regrow == "none":
            log.info("The masks stay as they are.")
        elif not schedule.updates:
            log.warning("This run is too short to rewire. Train longer, or raise sparse.until.")
        else:
            how = "by gradient" if regrow == "gradient" else "at random"
            log.info(f"Rewiring {how} at intervals of {schedule.every} steps, until step {schedule.end:,}.")
