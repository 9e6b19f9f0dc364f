"""`mode=export`: writes the files, then measures them."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from runner.errors import UserError
from runner.modes.export_data import ExportData
from runner.modes.export_table import report_files
from runner.modes.input_spec import Described, described
from runner.modes.score import scored_size, trained_model
from runner.run.build import Experiment
from runner.run.request import Request
from runner.training.cost import measure_cost
from runner.weights.export import export_model
from runner.weights.model_spec import new_blueprint
from runner.weights.signature import Signature

log = logging.getLogger(__name__)


def export(experiment: Experiment, request: Request) -> None:
    weights = described(experiment, request)
    source, info = weights.source, weights.info
    model, task, options = trained_model(experiment, request, source, info), experiment.task, request.config.export
    if experiment.ranks.is_main:
        source = replace(source, blueprint=new_blueprint(request.values["model"], info.input_shape, len(info.classes)))
        size = scored_size(request, source)
        graph = Signature(task.example(info, 3, size).inputs, "images" if info.input_shape else "inputs", task.outputs)
        with ExitStack() as stack:
            data, calibration, validation = ExportData(experiment, request, source, info, stack), None, None
            if options.quantises:
                calibration = data.calibration()
            paths = export_model(model, source, graph, request.folder, options, calibration, _about(weights))
            if options.val_samples != 0:
                try:
                    validation = data.validation(measure_cost(model, task, info, size))
                except UserError as error:
                    log.info("Not scoring the files. %s", error)
            experiment.summary |= report_files(paths, model, graph, task, validation, info.noun, options.reduce_range)
    experiment.summary["status"] = "completed"


def _about(weights: Described) -> dict[str, Any]:
    if weights.preprocessing is not None:
        return {"classes": weights.info.classes} | weights.preprocessing.record()
    if weights.info.input_shape:
        log.warning(
            "These weights do not record how their images were prepared, so the export cannot say. To add that, name "
            "their dataset class with --config-dir FOLDER dataset=NAME."
        )
    return {"inputs": weights.info.sample["inputs"]} if weights.info.sample else {}
