"""`mode=eval`, and the loading of a weights file that it shares with `mode=export`."""

import logging
import math
from contextlib import closing
from typing import cast

from torch import nn

from runner.data.source import DataInfo, HeldOut
from runner.reporting.classes import report_classes
from runner.reporting.confusion import CONFUSION_FILE, draw_confusion
from runner.reporting.figures import LOSS
from runner.reporting.tables import sparsity_table
from runner.run.build import Experiment
from runner.run.request import Request
from runner.sparse.pruning.masks import count_zeros, overall_sparsity, prunable_names
from runner.sparse.stages import Tensors
from runner.sparse.structure.architecture import apply_architecture
from runner.training.cost import measure_cost
from runner.training.engine import Engine
from runner.training.evaluation import Scores, prefixed, score_split
from runner.training.live import feed_for
from runner.weights.fit import load_weights
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

# Any trained model has a few exact zeros; this many mean that it was pruned.
_PRUNED_ABOVE = 0.01


def score(experiment: Experiment, request: Request) -> None:
    config, ranks, task, summary = request.config, experiment.ranks, experiment.task, experiment.summary
    source, device, headline = cast(WeightsFile, experiment.starting_weights), experiment.device, task.metrics[0]
    with closing(experiment.open_data(source.classes, train=False, model=source)) as data:
        model = trained_model(experiment, request, source, data.info)
        precision = experiment.precision(model)
        engine = Engine(model, device=device, precision=precision, ranks=ranks, select_outputs=task.outputs)
        batch_size, size = math.ceil(config.batch_size / config.accumulate), scored_size(request, source)
        feed = feed_for(engine, batch_size, size)

        def scores(split: HeldOut, weights: Tensors | None = None) -> Scores:
            return score_split(engine, task, data.eval_batches(feed, split, config.limit_val_batches), weights)

        with closing(engine):
            figures, confusion = scores("val")
            summary |= prefixed("val", figures)
            if source.ema is not None and source.ema.keys() == engine.state_tensors.keys():
                averaged = {key: value.to(device.torch_device) for key, value in source.ema.items()}
                summary[f"ema_{headline.key}"] = scores("val", averaged).figures[headline.name]
            if data.info.test_samples:
                summary |= prefixed("test", scores("test").figures)
    summary["status"] = "completed"
    shown = {metric.key: (metric.title, metric) for metric in (headline, LOSS, *task.metrics)}
    shown[f"ema_{headline.key}"] = f"EMA {headline.title}", headline
    shown[f"test_{headline.name}"] = f"test {headline.title}", headline
    first, *rest = (
        f"{title} {of.show(summary[key])}" for key, (title, of) in shown.items() if summary.get(key) is not None
    )
    log.info("%s", ", ".join([f"{first[0].upper()}{first[1:]} on {summary['val_samples']:,} {data.info.noun}s", *rest]))
    if confusion is not None and data.info.classes and ranks.is_main:
        report_classes(request.folder, data.info.classes, confusion.numpy())
        try:
            draw_confusion(request.folder / CONFUSION_FILE, data.info.classes, confusion.numpy())
        except Exception as error:  # the scores stand without it
            log.warning("Could not draw %s: %s", CONFUSION_FILE, error)


def names_size(request: Request) -> bool:
    return any("dataset.image_size=" in override for override in request.overrides)


def scored_size(request: Request, source: WeightsFile) -> int | None:
    """A stage is scored at the size it trained at, unless the command names another."""
    return None if names_size(request) else source.image_size


def trained_model(experiment: Experiment, request: Request, source: WeightsFile, info: DataInfo) -> nn.Module:
    model, summary = experiment.build_model(info, blank=True), experiment.summary
    apply_architecture(model, source.architecture)
    load_weights(model, source.tensors, replace_head=False)
    summary["params"] = measure_cost(model, experiment.task, info, scored_size(request, source)).params
    by_layer = count_zeros(model.state_dict(), list(source.masks) or prunable_names(model))
    summary["sparsity"] = 0.0
    if source.masks or overall_sparsity(by_layer) > _PRUNED_ABOVE:
        summary.update(sparsity=overall_sparsity(by_layer), sparsity_by_layer=by_layer)
        log.info("%s", sparsity_table(by_layer))
    log.info("Model: %s, %s parameters", summary["hparams"]["model"], f"{summary['params']:,}")
    return model
