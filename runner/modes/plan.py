"""`mode=plan`."""

import logging
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import cast

from runner.data.catalog import describe
from runner.data.source import Data
from runner.errors import UserError
from runner.run.build import Experiment
from runner.run.request import Request
from runner.sparse.stages import Strategy
from runner.training.forecast import forecast, forecast_table
from runner.training.waiting import cure_for_waiting

log = logging.getLogger(__name__)


def plan(experiment: Experiment, request: Request) -> None:
    config = request.config
    described = describe(config.dataset)
    data = _data_at_hand(experiment) if described else experiment.open_data()
    with closing(data) if data else nullcontext():
        bench = experiment.workbench(described or cast(Data, data).info)
        facts = bench.facts(config.epochs, config.steps)
        spans, dense_spans = (bench.spans(stages, facts) for stages in (bench.plan(facts), Strategy().plan(facts)))
        experiment.schedule().warn_of_waste(spans)
        *planned, dense = forecast(bench, spans + dense_spans, data)
    log.info("%s", forecast_table(planned, dense))
    if data and any((item.load_seconds or 0) > item.step_seconds for item in planned):
        log.info("%s", cure_for_waiting(data, config, experiment.ranks.cores))
    figures = {"plan": [item.figures() for item in planned], "dense_plan": dense.figures()}
    experiment.summary.update(figures, status="completed", params=planned[-1].cost.params)


def _data_at_hand(experiment: Experiment) -> Data | None:
    """A dataset that the config describes can be planned for without its files, and is never downloaded for that."""
    config = experiment.config
    try:
        return Experiment(
            replace(config, dataset=replace(config.dataset, download=False)), experiment.ranks
        ).open_data()
    except UserError as error:
        log.info("The loader is not timed, since the data is not at hand. %s", error)
        return None
