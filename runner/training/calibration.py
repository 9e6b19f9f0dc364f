"""Training steps on a spare copy of the model, for a strategy that needs gradients before it changes the real one."""

import itertools
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from runner.data.source import Data
from runner.sparse.stages import LiveWeights, ModelState, Stage, StepHook, Strategy
from runner.training.components import Components
from runner.training.live import LiveStage
from runner.training.state import RunState

_MOST_OVERFLOWS = 40  # a dynamic loss scale halves at each, from 65,536


class _Watching(Strategy):
    def __init__(self, watcher: Callable[[LiveWeights], StepHook]) -> None:
        self._watcher = watcher

    def attach(self, state: ModelState, index: int, live: LiveWeights) -> StepHook:
        return self._watcher(live)


def rehearse(
    bench: Components, data: Data, state: ModelState, watcher: Callable[[LiveWeights], StepHook], steps: int
) -> None:
    """At a learning rate of zero, on the first batches of the run, and at most an epoch's. `state` stays as it is."""
    config = bench.config
    bench = replace(bench, strategy=_Watching(watcher), config=replace(config, compile=False, freeze=()))
    steps = min(steps, bench.facts(1, None).steps_per_epoch(config.batch_size))
    spare = ModelState(state.weights, architecture=state.architecture)
    live = LiveStage(bench, Stage("rehearsal", steps, config.batch_size), RunState(spare))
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
