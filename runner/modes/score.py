"""`mode=eval` and `mode=export`, which both work on a weights file."""

import logging
import math
from contextlib import closing
from functools import partial
from pathlib import Path

from torch import nn

from runner.data.source import DataInfo, Feed
from runner.experiment import Experiment
from runner.modes.preparation import announce_precision
from runner.modes.request import Request
from runner.reporting.records import Summary
from runner.reporting.tables import sparsity_table
from runner.sparse.pruning.census import count_zeros, prunable_names
from runner.sparse.structure.architecture import apply_architecture
from runner.training.cost import measure_cost
from runner.training.evaluation import evaluate
from runner.training.live import overall_sparsity, square
from runner.weights.export import export_model
from runner.weights.fit import load_weights
from runner.weights.read import WeightsFile, read_weights

log = logging.getLogger(__name__)

# Any trained model has a few exact zeros; this many mean that it was pruned.
_PRUNED_ABOVE = 0.01


def score(experiment: Experiment, request: Request, summary: Summary) -> None:
    config, ranks = request.config, experiment.ranks
    source = _read(request)
    with closing(experiment.open_data(source.classes, train=False)) as data:
        model = _load(experiment, request, source, data.info, summary)
        precision = experiment.precision(model)
        announce_precision(experiment, precision, summary)
        with closing(experiment.evaluation_engine(model, precision)) as engine:
            batch_size, size = math.ceil(config.batch_size / config.accumulate), _image_size(request, source)
            device = experiment.device.torch_device
            feed = Feed(batch_size, device, size, engine.channels_last, ranks.rank, ranks.world_size)
            run = partial(evaluate, engine, data, feed, ranks, limit=config.limit_val_batches)
            result = run()
            if source.ema is not None and source.ema.keys() == engine.state_tensors.keys():
                summary.ema_val_acc1 = run(weights={key: value.to(device) for key, value in source.ema.items()}).acc1
            if data.info.test_samples:
                summary.test_acc1 = run(split="test").acc1
    summary.val_acc1, summary.val_acc5 = result.acc1, result.acc5
    summary.val_loss, summary.val_samples = result.loss, result.samples
    summary.status = "completed"
    extras = {"top-5": result.acc5, "EMA top-1": summary.ema_val_acc1, "test top-1": summary.test_acc1}
    others = "".join(f", {name} {value:.2f}%" for name, value in extras.items() if value is not None)
    log.info("Top-1 %.2f%% on %s images, loss %.4f%s", result.acc1, f"{result.samples:,}", result.loss, others)


def export(experiment: Experiment, request: Request, summary: Summary) -> None:
    source = _read(request)
    info = experiment.described_data()
    if info is None:
        with closing(experiment.open_data(source.classes, train=False)) as data:
            info = data.info
    model = _load(experiment, request, source, info, summary)
    if experiment.ranks.is_main:
        shape = square(info.input_shape, _image_size(request, source))
        export_model(model, source, shape, request.folder, request.config.export)
    summary.status = "completed"


def _read(request: Request) -> WeightsFile:
    assert request.config.weights is not None
    return read_weights(Path(request.config.weights))


def _image_size(request: Request, source: WeightsFile) -> int | None:
    """A stage is scored at the size it trained at, unless the command names another."""
    return None if any("dataset.image_size=" in override for override in request.overrides) else source.image_size


def _load(experiment: Experiment, request: Request, source: WeightsFile, info: DataInfo, summary: Summary) -> nn.Module:
    model = experiment.build_model(info)
    apply_architecture(model, source.architecture)
    load_weights(model, source.tensors, replace_head=False)
    shape = square(info.input_shape, _image_size(request, source))
    summary.params = measure_cost(model, shape, len(info.classes)).params
    by_layer = count_zeros(model.state_dict(), list(source.masks) or prunable_names(model))
    is_pruned = bool(source.masks) or overall_sparsity(by_layer) > _PRUNED_ABOVE
    summary.sparsity = overall_sparsity(by_layer) if is_pruned else 0.0
    if is_pruned:
        summary.sparsity_by_layer = by_layer
        log.info("%s", sparsity_table(by_layer))
    log.info("Model: %s, %s parameters", summary.hparams["model"], f"{summary.params:,}")
    return model
