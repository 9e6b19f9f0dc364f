"""`mode=export`: writes the files, then measures them."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from runner.data.catalog import describe
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.experiment import Experiment
from runner.modes.export_data import ExportData
from runner.modes.export_table import report_files
from runner.modes.request import Request
from runner.modes.score import names_size, scored_size, trained_model
from runner.training.cost import measure_cost
from runner.weights.blueprint import new_blueprint
from runner.weights.export import export_model
from runner.weights.read import WeightsFile, read_weights
from runner.weights.signature import Signature

log = logging.getLogger(__name__)


def export(experiment: Experiment, request: Request) -> None:
    source, info = _described(experiment, request, read_weights(Path(str(request.config.weights))))
    model, task, options = trained_model(experiment, request, source, info), experiment.task, request.config.export
    if experiment.ranks.is_main:
        source = replace(source, blueprint=new_blueprint(request.values["model"], info.input_shape, len(info.classes)))
        size = scored_size(request, source)
        graph = Signature(task.example(info, 3, size).inputs, "images" if info.input_shape else "inputs", task.outputs)
        with ExitStack() as stack:
            data, calibration, validation = ExportData(experiment, request, source, info, stack), None, None
            if options.quantises:
                calibration = data.calibration()
            paths = export_model(model, source, graph, request.folder, options, calibration)
            if options.val_samples != 0:
                try:
                    validation = data.validation(measure_cost(model, task, info, size))
                except UserError as error:
                    log.info("Not scoring the files. %s", error)
            experiment.summary |= report_files(paths, model, graph, task, validation, info.noun)
    experiment.summary["status"] = "completed"


def _described(experiment: Experiment, request: Request, source: WeightsFile) -> tuple[WeightsFile, DataInfo]:
    """The model's inputs and classes, from the disk only if neither the file nor the config tells them."""
    dataset = request.config.dataset
    if source.data is not None and "input_shape" in source.data:
        info = DataInfo(tuple(source.data["input_shape"]), source.classes or (), 0, 0, sample=source.data.get("sample"))
        if names_size(request) and info.input_shape and (size := dataset.size):
            info = replace(info, input_shape=(info.input_shape[0], *size))
            framing = {"input_shape": list(info.input_shape), "resize": dataset.resize_for(size[0])}
            source = replace(source, data=source.data | framing)
        return source, info
    if described := describe(dataset):
        return source, described
    with closing(experiment.open_data(source.classes, train=False, model=source)) as data:
        return source, data.info
