"""`sparse=channels`: removes whole channels, so that the model is smaller and faster with ordinary kernels."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.errors import UserError, install_command
from runner.sparse.channels.allocation import ByAxis, Sizes, Taylor, allocate, allowed_in, magnitudes, roundings
from runner.sparse.channels.latency import Timer
from runner.sparse.channels.options import ChannelsOptions
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Stage, StepHook, Strategy, Tensors
from runner.sparse.structure.channels import Channels
from runner.sparse.structure.widths import warn_kept_whole
from runner.weights import onnx_file

log = logging.getLogger(__name__)

_CLOSE = 0.92  # of the budget
# The shares of a run at which its first cut and its last are made.
_FROM_SCRATCH, _FROM_WEIGHTS = (0.25, 0.5), (0.0, 0.4)
_SURE = 0.97  # of a measured speed-up, so that the next measurement allows it too
_SETS_SHOWN = 16


class ChannelPruning(Strategy):
    keeps_masks = True

    def __init__(self, options: ChannelsOptions) -> None:
        self._options = options

    def plan(self, facts: RunFacts) -> list[Stage]:
        options, self._facts, starts = self._options, facts, _cut_steps(self._options, facts)
        self._name = facts.model_name or "the model"
        if options.speedup and options.runtime == "onnxruntime" and not onnx_file.is_installed():
            raise UserError(
                f"sparse.speedup times the model in onnxruntime, of the onnx extra. {install_command('onnx')}. "
                "Or add sparse.runtime=torch, if torch will serve the model."
            )
        # `freeze` is left to `begin`, since a resume may change it after the cuts.
        channels = Channels(replace(facts, freeze=()), ModelState({}), options.exclude)
        self._whole = channels.flops({})
        self._parameters = [name for name, _ in facts.build_model(facts.seed).named_parameters()]
        # Each cut takes the same share of what is left.
        self._shares = [options.share ** (cut / options.cuts) for cut in range(1, options.cuts + 1)]
        # The real sizes follow from the weights. Even scores show that the target can be met, and at about what cost.
        estimates = [channels.architecture(self._even_sizes(channels, share)) for share in self._shares]
        warn_kept_whole(channels.kept_whole())
        lengths = [end - start for start, end in itertools.pairwise([*starts, facts.total_steps])]
        names = [f"{1 / it:.3g}x faster" if options.speedup else f"{100 * it:.3g}% of the FLOPs" for it in self._shares]
        stages = [
            Stage(name, steps, facts.batch_size, architecture=shape, is_sketch=True)
            for name, steps, shape in zip(names, lengths, estimates, strict=True)
        ]
        if starts[0]:
            stages.insert(0, Stage("uncut", starts[0], facts.batch_size))
            self._shares.insert(0, 1.0)
        return stages

    def begin(self, state: ModelState) -> ModelState:
        state, options, facts = super().begin(state), self._options, self._facts
        if self._shares[0] == 1 and not (options.speedup or facts.freeze):
            return state  # nothing to check or cut yet, and analysing a model is slow
        channels, timer = self._channels(state), self._timer()
        if timer and (most := 1 / timer.least_share(channels)) < 1 / options.share:
            sure = math.floor(100 * _SURE * most) / 100
            if sure <= 1:
                cures = ", or ".join(self._limits()).capitalize() or "Use sparse.flops for a smaller model"
                raise UserError(f"No cut makes {self._name} faster in {options.runtime}. {cures}.")
            raise self._out_of_reach(f"speedup={options.speedup:g}", "most", sure)
        if facts.freeze:
            self._even_sizes(channels, options.share)
            log.info("Frozen layers keep their channels, and so do the layers coupled with them.")
        return state if self._shares[0] == 1 else self._cut(state, 0, channels, timer)

    def enter(self, state: ModelState, index: int) -> ModelState:
        return self._cut(state, index, self._channels(state), self._timer())

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        uncut = {"flops_kept": 1.0} | ({"speedup": 1.0} if self._options.speedup else {})
        return _Report({name: state.memory.get(name, value) for name, value in uncut.items()})

    def _channels(self, state: ModelState) -> Channels:
        return Channels(self._facts, state, self._options.exclude, blocks=bool(self._options.speedup))

    def _timer(self) -> Timer | None:
        """Only the first rank has one, since no two would measure alike."""
        return Timer(self._facts, self._options) if self._options.speedup and self._facts.ranks.is_main else None

    def _cut(self, state: ModelState, index: int, channels: Channels, timer: Timer | None) -> ModelState:
        sums, grams, share, faster = ByAxis(), Tensors(), self._shares[index], ""
        if self._options.score == "taylor" or self._options.refit:
            self._facts.rehearse(state, lambda live: Taylor(live, sums, grams), self._options.score_batches)
        scores = self._scores(channels, state, sums)
        if self._options.score == "taylor" and not (index or self._facts.from_weights):
            _require_gradients(scores)
        if self._options.speedup:
            chosen: Any = timer and timer.fit(channels, scores, share)
            sizes, state.memory["speedup"] = self._facts.ranks.broadcast(chosen)
            channels.runs_at(sizes)  # the other ranks learn which of the model's attributes must follow
            faster = f", which runs {state.memory['speedup']:.2f} times as fast in {self._options.runtime}"
        else:
            sizes = self._sizes(channels, scores, share)
        blocks, whole = channels.blocks, channels.sizes
        absent = [name for name in blocks if sizes.get(name) == 0]
        gone = {name for block in absent for name in blocks[block]}
        cut = {name: size for name, size in sizes.items() if name not in gone and size < whole.get(name, 0)}
        state.memory["flops_kept"] = kept = channels.flops(sizes) / self._whole
        log.info("Cut to %.1f%% of the FLOPs%s. %s", 100 * kept, faster, _changes(channels, cut, absent))
        best = {name: scores[name].argsort(stable=True)[-size:].tolist() for name, size in cut.items()}
        grams = {name: gram.cpu() for name, gram in grams.items() if self._options.refit}
        # Each rank saw other images, and all must end with the same weights.
        return channels.keep(best, absent, self._facts.ranks.broadcast(grams))

    def _scores(self, channels: Channels, state: ModelState, sums: ByAxis) -> dict[str, Tensor]:
        if self._options.score == "magnitude":
            return _by_cost(channels, channels.totals(magnitudes(state.weights, self._parameters)))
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
        flops, options = channels.flops(sizes), self._options
        if not channels.sizes or not flops:
            why = next((f" {layers[0]} stays whole: {why}." for why, layers in channels.kept_whole().items()), "")
            cure = ", or ".join(self._limits()).capitalize() or "Use sparse=prune"
            raise UserError(f"No channels of {self._name} can be removed.{why} {cure}.")
        if flops <= share * self._whole or options.speedup:  # only timing can tell what speed is out of reach
            return sizes
        if flops == self._whole and options.width_multiple not in ("auto", 1):
            multiple = options.width_multiple
            raise UserError(f"No layer of {self._name} can be cut to a sparse.width_multiple of {multiple}. Lower it.")
        raise self._out_of_reach(f"flops={options.share:g}", "least", math.ceil(1e4 * flops / self._whole) / 1e4)

    def _rounded_sizes(self, channels: Channels, scores: Mapping[str, Tensor], budget: float) -> Sizes:
        """At the coarsest rounding that comes close to the budget, or else at the one that comes closest."""
        tried = []
        for rounding in roundings(self._options):
            tried.append(allocate(scores, allowed_in(channels, *rounding), channels.flops, budget, {}))
            if _CLOSE * budget <= channels.flops(tried[-1]) <= budget:
                return tried[-1]
        within = [sizes for sizes in tried if channels.flops(sizes) <= budget]
        return max(within, key=channels.flops, default=tried[-1])

    def _out_of_reach(self, setting: str, bound: str, value: float) -> UserError:
        cures = ", or ".join(["Raise it" if bound == "least" else "Lower it", *self._limits()])
        return UserError(f"sparse.{setting} is out of reach: the {bound} for {self._name} is {value:g}. {cures}.")

    def _limits(self) -> list[str]:
        """What the user could change so that more may be cut."""
        limits = {
            "set sparse.width_multiple=4": self._options.width_multiple == "auto" and self._options.speedup,
            "lower sparse.width_multiple": self._options.width_multiple not in ("auto", 1),
            "exclude fewer layers": self._options.exclude,
            "freeze fewer layers": self._facts.freeze,
        }
        return [cure for cure, applies in limits.items() if applies]


@dataclass
class _Report(StepHook):
    measured: dict[str, float]

    def figures(self) -> dict[str, float]:
        return self.measured


def _changes(channels: Channels, cut: Sizes, absent: list[str]) -> str:
    shown = [f"{_layer(name)} {channels.width(name, {})} to {channels.width(name, cut)}" for name in cut]
    shown[_SETS_SHOWN:] = [f"and {len(shown) - _SETS_SHOWN} more"] * (len(shown) > _SETS_SHOWN)
    return f"Removed: {', '.join(absent)}. " * bool(absent) + f"Channels: {', '.join(shown) or 'as they were'}"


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
