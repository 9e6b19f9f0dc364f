"""Passes over the data on a spare copy of the model, which leave the run's own state as it is."""

import itertools
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from runner.data.source import Data, HeldOut
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, Stage, StepHook, Strategy
from runner.training.components import Components
from runner.training.evaluation import Scores, score_split
from runner.training.live import LiveStage
from runner.training.state import RunState

_MOST_OVERFLOWS = 40  # a dynamic loss scale halves at each, from 65,536


def plan_stages(parts: Components, facts: RunFacts, data: Data) -> list[Stage]:
    """For a run that trains, whose strategy may ask for gradients before it changes the model."""
    return parts.plan(replace(facts, rehearse=partial(_calibrate, parts, data)))


def score_weights(parts: Components, data: Data, stage: Stage, model: ModelState, *splits: HeldOut) -> list[Scores]:
    """Just as that stage is scored, so that the two compare."""
    parts = parts.spare(Strategy(), compile=False)
    live = LiveStage(parts, stage, RunState(ModelState(model.weights, architecture=model.architecture)))
    with closing(live.engine):
        batches = (data.eval_batches(live.eval_feed, split, parts.config.limit_val_batches) for split in splits)
        return [score_split(live.engine, parts.task, each) for each in batches]


class _Watching(Strategy):
    def __init__(self, make_hook: Callable[[LiveWeights], StepHook]) -> None:
        self._make_hook = make_hook

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        return self._make_hook(live)


def _calibrate(
    parts: Components, data: Data, state: ModelState, make_hook: Callable[[LiveWeights], StepHook], steps: int
) -> None:
    """Training steps for a hook to watch: at a rate of zero, on the run's first batches, and at most an epoch's."""
    config, batch_size = parts.config, parts.config.batch_size
    # Trained weights are refitted as they will be used: with their norms' stored statistics, and not a batch's.
    is_still = config.freeze_norm_stats or (config.origin is not None and getattr(config.sparse, "refit", False))
    parts = parts.spare(_Watching(make_hook), compile=False, capture=False, freeze=(), freeze_norm_stats=is_still)
    steps = min(steps, parts.facts().steps_per_epoch(batch_size))
    spare = ModelState(state.weights, architecture=state.architecture)
    live = LiveStage(parts, Stage("calibration", steps, batch_size), RunState(spare))
    with closing(live.engine):
        live.engine.train()
        done = 0
        for epoch in itertools.count():
            skipped = live.engine.skipped_steps
            if (left := steps - done + skipped) <= 0 or skipped >= _MOST_OVERFLOWS:
                return
            with closing(data.train_batches(live.feed, epoch, 0, left)) as batches:
                for batch in batches:
                    done += 1
                    live.train_step(batch, 0.0, done)
