"""`mode=plan`: what each stage would cost on this device, beside a dense run."""

import logging
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import cast

from runner.data.catalog import describe
from runner.data.source import Data
from runner.errors import UserError
from runner.run.assembly import build_components
from runner.run.build import build_data, build_schedule
from runner.run.models import starting_weights
from runner.run.presets import apply_preset
from runner.run.rank import Run
from runner.sparse.stages import Strategy
from runner.training.forecast import forecast, forecast_table
from runner.training.monitors import cure_for_waiting
from runner.training.timeline import warn_of_waste
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)


def plan(run: Run) -> None:
    source, described = starting_weights(run.config), describe(run.config.dataset)
    data = _data_at_hand(run, source) if described else run.open_data("train", source)
    with closing(data) if data else nullcontext():
        info = described or cast(Data, data).info
        run = apply_preset(run, info, data, source)
        parts = build_components(run, info, source=source)
        spans, dense_spans = parts.spans(parts.plan(parts.facts())), parts.spans(Strategy().plan(parts.facts()))
        warn_of_waste(build_schedule(run.config), spans)
        *planned, dense = forecast(parts, spans + dense_spans, data)
    log.info("%s", forecast_table(planned, dense))
    if seconds := run.config.seconds:
        times = seconds / sum(item.seconds for item in planned)
        log.info("time=%s would stretch each stage to about %.2g times its epochs here.", run.config.time, times)
    if data and any((item.load_seconds or 0) > item.step_seconds for item in planned):
        log.info("%s", cure_for_waiting(data, run.config, run.ranks.cores))
    figures = {"plan": [item.figures() for item in planned], "dense_plan": dense.figures()}
    run.summary.update(figures, status="completed", params=planned[-1].cost.params)


def _data_at_hand(run: Run, source: WeightsFile | None) -> Data | None:
    """A dataset that the config describes can be planned for without its files, and is never downloaded for that."""
    config = replace(run.config, dataset=replace(run.config.dataset, download=False))
    try:
        return build_data(config, run.task, run.ranks, "train", source)
    except UserError as error:
        log.info("The loader is not timed, since the data is not at hand. %s", error)
        return None
