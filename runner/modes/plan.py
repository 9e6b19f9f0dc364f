"""`mode=plan`."""

import logging
from contextlib import closing

from runner.experiment import Experiment
from runner.modes.preparation import prepare_workbench, stage_costs
from runner.modes.request import Request
from runner.reporting.records import Summary
from runner.sparse.stages import Strategy
from runner.training.forecast import forecast, forecast_table
from runner.training.timeline import lay_out

log = logging.getLogger(__name__)


def plan(experiment: Experiment, request: Request, summary: Summary) -> None:
    info = experiment.described_data()
    if info is None:
        with closing(experiment.open_data()) as data:
            info = data.info
    bench = prepare_workbench(experiment, info, summary)
    setting = experiment.setting(info, epochs=request.config.epochs, steps=request.config.steps)
    stages, dense = bench.strategy.plan(setting), Strategy().plan(setting)
    spans = lay_out(stages, setting.steps_per_epoch) + lay_out(dense, setting.steps_per_epoch)
    *planned, baseline = forecast(bench, spans, stage_costs(bench, stages + dense))
    log.info("%s", forecast_table(planned, baseline))
    summary.status, summary.params = "completed", planned[-1].cost.params
    summary.plan = [item.figures() for item in planned]
    summary.dense_plan = baseline.figures()
