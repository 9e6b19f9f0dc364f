"""`mode=export`: writes the files, then measures them."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from runner.errors import UserError
from runner.modes.evaluate import scored_size, trained_model
from runner.modes.export_data import ExportData
from runner.modes.export_table import report_files
from runner.modes.input_spec import InputSpec, input_spec
from runner.run.rank import Run
from runner.sparse.structure.architecture import PRUNED
from runner.training.cost import measure_cost
from runner.weights.export import export_model
from runner.weights.metadata import new_model_spec
from runner.weights.signature import Signature

log = logging.getLogger(__name__)


def export(run: Run) -> None:
    spec, task, options = input_spec(run), run.task, run.config.export
    source, info = spec.source, spec.info
    model = trained_model(run, source, info)
    if run.ranks.is_main:
        model_spec = new_model_spec(run.request.values["model"], info.input_shape, len(info.classes))
        source, size = replace(source, model_spec=model_spec), scored_size(run, source)
        graph = Signature(task.example(info, 3, size).inputs, "images" if info.input_shape else "inputs", task.outputs)
        with ExitStack() as stack:
            data, validation = ExportData(run, source, info, stack), None
            calibration = data.calibration() if options.quantises else None
            paths = export_model(model, source, graph, run.request.folder, options, calibration, _about(spec))
            if options.val_samples != 0:
                try:
                    validation = data.validation(measure_cost(model, task, info, size))
                except UserError as error:
                    log.info("Not scoring the files. %s", error)
            uncut = run.build_model(info) if (source.architecture or {}).get(PRUNED) else None
            run.summary.update(report_files(paths, model, graph, task, validation, info.noun, options, uncut))
    run.summary["status"] = "completed"


def _about(spec: InputSpec) -> dict[str, Any]:
    if spec.preprocessing is not None:
        return {"classes": spec.info.classes} | spec.preprocessing.record()
    if spec.info.input_shape:
        log.warning(
            "These weights do not record how their images were prepared, so the export cannot say. To add that, name "
            "their dataset class with --config-dir FOLDER dataset=NAME."
        )
    return {"inputs": spec.info.sample["inputs"]} if spec.info.sample else {}
