"""`mode=eval`, and the loading of a weights file that it shares with predict and export."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import cast

from torch import nn

from runner.data.source import DataInfo, Feed, HeldOut
from runner.errors import UserError
from runner.modes.findings import report_findings
from runner.reporting.figures import LOSS, Figures, Metric
from runner.reporting.outcome import score_with_interval
from runner.reporting.tables import sparsity_table
from runner.run.models import load_into, starting_weights
from runner.run.rank import Run
from runner.sparse.pruning.masks import count_zeros, overall_sparsity, prunable_names
from runner.sparse.stages import Tensors
from runner.training.cost import check_batch_of_one, measure_cost, meets_batch_of_one
from runner.training.engine import Engine
from runner.training.evaluation import Scores, prefixed, score_split
from runner.training.live import feed_for
from runner.utils.model_calls import call, logits_of
from runner.weights.onnx_file import OnnxModel
from runner.weights.read import WeightsFile
from runner.weights.signature import ONE_TENSOR

log = logging.getLogger(__name__)

# Any trained model has a few exact zeros; this many mean that it was pruned.
_PRUNED_ABOVE = 0.01


def evaluate(run: Run) -> None:
    config, task, summary, headline = run.config, run.task, run.summary, run.task.metrics[0]
    source = cast(WeightsFile, starting_weights(config))
    with closing(run.open_data("score", source)) as data:
        engine, feed = inference_engine(run, trained_model(run, source, data.info), scored_size(run, source))

        def scores(split: HeldOut, weights: Tensors | None = None) -> Scores:
            return score_split(engine, task, data.eval_batches(feed, split, config.limit_val_batches), weights)

        with closing(engine):
            splits: list[HeldOut] = ["val", "test"] if data.info.test_samples else ["val"]
            by_split: dict[str, Scores] = {split: scores(split) for split in splits}
            for split, each in by_split.items():
                summary |= prefixed(split, each.figures)
            if source.ema is not None and source.ema.keys() == engine.state_tensors.keys():
                averaged = {key: value.to(run.device.torch_device) for key, value in source.ema.items()}
                summary[f"ema_{headline.key}"] = scores("val", averaged).figures[headline.name]
        summary["status"] = "completed"
        log.info("%s", _scores_line(summary, task.metrics, data.info.noun))
        if run.ranks.is_main:
            report_findings(run.request, data, by_split)


def _scores_line(summary: Figures, metrics: Sequence[Metric], noun: str) -> str:
    headline, samples = metrics[0], summary["val_samples"]
    shown = {metric.key: (metric.title, metric) for metric in (LOSS, *metrics) if metric != headline}
    shown[f"ema_{headline.key}"] = f"EMA {headline.title}", headline
    shown[f"test_{headline.name}"] = f"test {headline.title}", headline
    first = f"{headline.title} {score_with_interval(headline, summary[headline.key], samples)}"
    rest = [f"{title} {of.show(summary[key])}" for key, (title, of) in shown.items() if summary.get(key) is not None]
    return ", ".join([f"{first[0].upper()}{first[1:]} on {samples:,} {noun}s", *rest])


def scored_size(run: Run, source: WeightsFile) -> int | None:
    """A stage is scored at the size it trained at, unless the command names another."""
    return None if "dataset.image_size" in run.request.named else source.image_size


def inference_engine(run: Run, model: nn.Module, image_size: int | None) -> tuple[Engine, Feed]:
    precision = run.choose_precision(model)
    select = logits_of if isinstance(model, OnnxModel) else run.task.outputs  # a graph holds the task's choice
    engine = Engine(model, device=run.device, precision=precision, ranks=run.ranks, select_outputs=select)
    return engine, feed_for(engine, _scored_batch(run), image_size)


def _scored_batch(run: Run) -> int:
    return math.ceil(run.config.batch_size / run.config.accumulate)


def trained_model(run: Run, source: WeightsFile, info: DataInfo) -> nn.Module:
    """The run's model with those weights. Its size and sparsity go into the summary."""
    config, summary, size = run.config, run.summary, scored_size(run, source)
    if source.graph:
        return _onnx_model(run, source.graph, info, size)
    model = load_into(run.build_model(info, blank=True), source)
    summary["params"] = measure_cost(model, run.task, info, size).params
    has_lone = config.mode != "eval" or meets_batch_of_one(info, _scored_batch(run), run.ranks.world_size)
    if has_lone and "model" in config.user_classes:
        check_batch_of_one(model, run.task, info, size)
    by_layer = count_zeros(model.state_dict(), list(source.masks) or prunable_names(model))
    summary["sparsity"] = 0.0
    if source.masks or overall_sparsity(by_layer) > _PRUNED_ABOVE:
        summary.update(sparsity=overall_sparsity(by_layer), sparsity_by_layer=by_layer)
        log.info("%s", sparsity_table(by_layer))
    log.info("Model: %s, %s parameters", summary["hparams"]["model"], f"{summary['params']:,}")
    return model


def _onnx_model(run: Run, path: Path, info: DataInfo, image_size: int | None) -> OnnxModel:
    log.info("Model: %s, in onnxruntime", path)
    run.summary["hparams"]["model"] = path.name
    model, example = OnnxModel(path), run.task.example(info, 2, image_size)
    try:
        run.task.check(call(model, example.inputs), example, info)
    except (AttributeError, LookupError, TypeError) as error:
        raise UserError(ONE_TENSOR) from error
    return model
