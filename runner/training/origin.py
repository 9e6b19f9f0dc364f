"""Scores the model that a run grows or cuts before its first step, for the first row of metrics.csv."""

import logging
from contextlib import closing
from dataclasses import replace

from runner.data.source import Data
from runner.reporting.figures import Figures
from runner.sparse.stages import ModelState, Stage, Strategy
from runner.training.components import Components
from runner.training.evaluation import evaluate
from runner.training.live import LiveStage
from runner.training.state import RunState

log = logging.getLogger(__name__)


def score_origin(bench: Components, data: Data, first: Stage, origin: ModelState) -> Figures:
    """Just as the first stage will be scored, so that the two compare."""
    plain, headline = (
        replace(bench, strategy=Strategy(), config=replace(bench.config, compile=False)),
        bench.task.metrics[0],
    )
    live = LiveStage(plain, first, RunState(replace(origin)))
    with closing(live.engine):
        batches = data.eval_batches(live.eval_feed, "val", bench.config.limit_val_batches)
        score = evaluate(live.engine, bench.task, batches)[headline.name]
    log.info(
        "The starting weights: %s parameters, %s %s", f"{live.cost.params:,}", headline.title, headline.show(score)
    )
    return {f"{headline.key}_before_change": score}
