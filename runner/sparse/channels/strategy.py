"""`sparse=channels`: removes whole channels, so that the model is smaller and faster with ordinary kernels."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runner.errors import UserError
from runner.sparse.channels.allocation import ByAxis, Sizes, Taylor, allocate, allowed_sizes, magnitudes
from runner.sparse.channels.options import ChannelsOptions
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Stage, StepHook, Strategy
from runner.sparse.structure.channels import Channels
from runner.sparse.structure.widths import warn_kept_whole

log = logging.getLogger(__name__)

# For width_multiple=auto, each a multiple and the least width, tried in turn. Vector kernels pad channels to 8 or 16.
_ROUNDINGS = ((16, 8), (8, 8), (4, 4), (2, 2), (1, 1))
_CLOSE = 0.92  # of the budget
# The shares of a run at which its first cut and its last are made.
_FROM_SCRATCH, _FROM_WEIGHTS = (0.25, 0.5), (0.0, 0.4)
_KEPT = "flops_kept"
_SETS_SHOWN = 16


class ChannelPruning(Strategy):
    keeps_masks = True

    def __init__(self, options: ChannelsOptions) -> None:
        self._options = options

    def plan(self, facts: RunFacts) -> list[Stage]:
        options, self._facts, starts = self._options, facts, _cut_steps(self._options, facts)
        # `freeze` is left to `begin`, since a resume may change it after the cuts.
        channels = Channels(replace(facts, freeze=()), ModelState({}), options.exclude)
        self._whole = channels.flops({})
        self._parameters = [name for name, _ in facts.build_model(facts.seed).named_parameters()]
        # Each cut takes the same share of what is left.
        self._shares = [options.flops ** (cut / options.cuts) for cut in range(1, options.cuts + 1)]
        # The real sizes follow from the weights. Even scores show that the target can be met, and at about what cost.
        estimates = [channels.architecture(self._even_sizes(channels, share)) for share in self._shares]
        warn_kept_whole(channels.kept_whole())
        lengths = [end - start for start, end in itertools.pairwise([*starts, facts.total_steps])]
        stages = [
            Stage(f"{100 * share:.3g}% of the FLOPs", steps, facts.batch_size, architecture=shape, is_sketch=True)
            for share, steps, shape in zip(self._shares, lengths, estimates, strict=True)
        ]
        if starts[0]:
            stages.insert(0, Stage("uncut", starts[0], facts.batch_size))
            self._shares.insert(0, 1.0)
        return stages

    def begin(self, state: ModelState) -> ModelState:
        state = super().begin(state)
        if self._facts.freeze:
            self._even_sizes(Channels(self._facts, state, self._options.exclude), self._shares[-1])
            log.info("Frozen layers keep their channels, and so do the layers coupled with them.")
        return state if self._shares[0] == 1 else self.enter(state, 0)

    def enter(self, state: ModelState, index: int) -> ModelState:
        channels = Channels(self._facts, state, self._options.exclude)
        scores = self._scores(channels, state)
        if self._options.score == "taylor" and not (index or self._facts.from_weights):
            _require_gradients(scores)
        sizes = self._sizes(channels, scores, self._shares[index])
        cut = {name: size for name, size in sizes.items() if size < len(scores[name])}
        state.memory[_KEPT] = kept = channels.flops(sizes) / self._whole
        shown = [f"{_layer(name)} {channels.width(name, {})} to {channels.width(name, cut)}" for name in cut]
        shown[_SETS_SHOWN:] = [f"and {len(shown) - _SETS_SHOWN} more"] * (len(shown) > _SETS_SHOWN)
        log.info("Cut to %.1f%% of the FLOPs. Channels: %s", 100 * kept, ", ".join(shown) or "as they were")
        return channels.keep({name: scores[name].argsort(stable=True)[-size:].tolist() for name, size in cut.items()})

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        return _Report(state.memory.get(_KEPT, 1.0))

    def _scores(self, channels: Channels, state: ModelState) -> dict[str, Tensor]:
        if self._options.score == "magnitude":
            return _by_cost(channels, channels.totals(magnitudes(state.weights, self._parameters)))
        sums: ByAxis = {}
        self._facts.rehearse(state, lambda live: Taylor(live, sums), self._options.score_batches)
        totals = channels.totals({name: [each.cpu() for each in axes] for name, axes in sums.items()})
        if not sums or not all(total.isfinite().all() for total in totals.values()):
            raise UserError(
                "The gradients that rank the channels are not finite. Use amp=O0, or sparse.score=magnitude."
            )
        return totals

    def _even_sizes(self, channels: Channels, share: float) -> Sizes:
        ones = {name: torch.ones(size, dtype=torch.float64) for name, size in channels.sizes.items()}
        return self._sizes(channels, _by_cost(channels, ones), share)

    def _sizes(self, channels: Channels, scores: Mapping[str, Tensor], share: float) -> Sizes:
        while not channels.runs_at(sizes := self._rounded_sizes(channels, scores, share * self._whole)):
            pass
        if (flops := channels.flops(sizes)) > share * self._whole or not flops:
            raise UserError(self._out_of_reach(channels, flops))
        return sizes

    def _rounded_sizes(self, channels: Channels, scores: Mapping[str, Tensor], budget: float) -> Sizes:
        """At the coarsest rounding that comes close to the budget, or else at the one that comes closest."""
        given, tried = self._options.width_multiple, []
        for multiple, least in _ROUNDINGS if given == "auto" else [(given, given)]:
            allowed = {
                name: allowed_sizes(size, channels.step(name, multiple), channels.step(name, least))
                for name, size in channels.sizes.items()
            }
            tried.append(allocate(scores, allowed, channels.flops, budget))
            if _CLOSE * budget <= channels.flops(tried[-1]) <= budget:
                return tried[-1]
        within = [sizes for sizes in tried if channels.flops(sizes) <= budget]
        return max(within, key=channels.flops, default=tried[-1])

    def _out_of_reach(self, channels: Channels, least: int) -> str:
        options, name = self._options, self._facts.model_name or "the model"
        limits = {
            "lower sparse.width_multiple": options.width_multiple not in ("auto", 1),
            "exclude fewer layers": options.exclude,
            "freeze fewer layers": self._facts.freeze,
        }
        cures = ", or ".join(cure for cure, applies in limits.items() if applies)
        if not channels.sizes or not least:
            why = next((f" {layers[0]} stays whole: {why}." for why, layers in channels.kept_whole().items()), "")
            return f"No channels of {name} can be removed.{why} {cures.capitalize() or 'Use sparse=prune'}."
        if least == self._whole and options.width_multiple not in ("auto", 1):
            return f"No layer of {name} can be cut to a sparse.width_multiple of {options.width_multiple}. Lower it."
        floor, cure = math.ceil(1e4 * least / self._whole) / 1e4, f"Raise it, or {cures}" if cures else "Raise it"
        return f"sparse.flops={options.flops:g} is out of reach: the least for {name} is {floor:g}. {cure}."


@dataclass
class _Report(StepHook):
    kept: float

    def figures(self) -> dict[str, float]:
        return {_KEPT: self.kept}


def _by_cost(channels: Channels, scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For scores that compare only within a set, as magnitudes do: a layer's scale is arbitrary before a norm.

    Each set is made worth the FLOPs that depend on it. Otherwise a narrow, costly one would lose nearly everything.
    """
    return {name: (each / each.sum()).nan_to_num(0) * channels.flops({}, name) for name, each in scores.items()}


def _require_gradients(scores: Mapping[str, Tensor]) -> None:
    """Many models start with their residual branches at zero, and all layers in those would look useless."""
    if unreached := [name for name, each in scores.items() if not each.any()]:
        raise UserError(
            f"No gradient reaches {_layer(unreached[0])} in the untrained model, so its channels cannot be ranked. "
            "Raise sparse.start_epoch, or set sparse.score=magnitude."
        )


def _layer(name: str) -> str:
    return name.removesuffix(".weight")


def _cut_steps(options: ChannelsOptions, facts: RunFacts) -> list[int]:
    """The steps done before each cut."""
    total, per_epoch = facts.total_steps, facts.steps_per_epoch(facts.batch_size)
    first, last = (share * total for share in (_FROM_WEIGHTS if facts.from_weights else _FROM_SCRATCH))
    if options.start_epoch is not None:
        first = options.start_epoch * per_epoch
        last = last if last > first else (first + total) / 2
    if options.end_epoch is not None:
        last = options.end_epoch * per_epoch
        first = first if first < last else last / 2
    places = [first + (last - first) * cut / max(1, options.cuts - 1) for cut in range(options.cuts)]
    # A stage starts a new epoch, so cuts fall between epochs where that leaves room and no epoch was named.
    units = [per_epoch, 1] if options.start_epoch is None and options.end_epoch is None else [1]
    for unit in units:
        steps = [unit * max(round(place / unit), place > 0) for place in places]
        if all(one < other for one, other in itertools.pairwise([*steps, total])):
            return steps
    raise UserError(
        f"The run's {total:,} steps, {per_epoch:,} to an epoch, leave none to train on after each cut. "
        "Train for longer, or lower sparse.cuts, sparse.start_epoch or sparse.end_epoch."
    )
