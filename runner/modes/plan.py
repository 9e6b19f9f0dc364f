"""`mode=plan`."""

import logging
from contextlib import closing

from runner.data.catalog import describe
from runner.experiment import Experiment
from runner.modes.request import Request
from runner.sparse.stages import Strategy
from runner.training.forecast import forecast, forecast_table

log = logging.getLogger(__name__)


def plan(experiment: Experiment, request: Request) -> None:
    config = request.config
    if (info := describe(config.dataset)) is None:
        with closing(experiment.open_data()) as data:
            info = data.info
    bench = experiment.workbench(info)
    facts = bench.facts(config.epochs, config.steps)
    spans, dense_spans = (bench.spans(stages, facts) for stages in (bench.plan(facts), Strategy().plan(facts)))
    experiment.schedule().warn_of_waste(spans)
    *planned, dense = forecast(bench, spans + dense_spans)
    log.info("%s", forecast_table(planned, dense))
    figures = {"plan": [item.figures() for item in planned], "dense_plan": dense.figures()}
    experiment.summary.update(figures, status="completed", params=planned[-1].cost.params)
