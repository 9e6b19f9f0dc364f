"""The checks and figures that training and planning both need before the first step."""

import logging

from runner.data.source import DataInfo
from runner.errors import UserError
from runner.experiment import Experiment
from runner.hardware.precision import Precision
from runner.reporting.records import Summary
from runner.sparse.stages import Stage
from runner.training.cost import Cost, check_trains_on_one_sample, measure_cost
from runner.training.live import Workbench

log = logging.getLogger(__name__)


def announce_precision(experiment: Experiment, precision: Precision, summary: Summary) -> None:
    summary.amp, summary.amp_dtype = precision.level, precision.dtype_name
    ranks = f", {experiment.ranks.world_size} ranks" if experiment.ranks.world_size > 1 else ""
    log.info("Device: %s%s", experiment.device.description, ranks)
    log.info("Precision: %s, %s (%s)", precision.level, precision.dtype_name, precision.reason.rstrip("."))


def prepare_workbench(experiment: Experiment, info: DataInfo, summary: Summary) -> Workbench:
    precision = experiment.precision(experiment.build_blank_model(info))
    announce_precision(experiment, precision, summary)
    held_out = f", {info.test_samples:,} to test" if info.test_samples else ""
    log.info(
        "Data: %s, %s images to train, %s to validate%s; %s, %d classes",
        *(summary.hparams["dataset"], f"{info.train_samples:,}", f"{info.val_samples:,}", held_out),
        *("x".join(map(str, info.input_shape)), len(info.classes)),
    )
    return experiment.workbench(info, precision)


def stage_costs(bench: Workbench, stages: list[Stage]) -> list[Cost]:
    """Also proves, before any training, that every stage can run."""
    known: dict[str, Cost] = {}
    costs = []
    for stage in stages:
        _check_batch(bench, stage)
        shape = repr((stage.architecture, stage.image_size))
        if shape not in known:
            known[shape] = measure_cost(bench.stage_model(stage), bench.input_shape(stage), len(bench.info.classes))
        costs.append(known[shape])
    return costs


def _check_batch(bench: Workbench, stage: Stage) -> None:
    parts = bench.ranks.world_size * bench.accumulate
    if stage.batch_size < parts or bench.info.train_samples < bench.ranks.world_size:
        raise UserError(
            f"A batch of {min(stage.batch_size, bench.info.train_samples)} cannot be split over "
            f"{bench.ranks.world_size} ranks and accumulate={bench.accumulate}. Raise the batch size, or use fewer."
        )
    if stage.batch_size < 2 * parts or bench.info.train_samples < 2 * bench.ranks.world_size:
        check_trains_on_one_sample(bench.stage_model(stage), bench.input_shape(stage))
