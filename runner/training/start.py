"""The stages and the state that a new run begins with: from a seed, from weights, or from another tool's run."""

import logging
import time
from dataclasses import replace

from torch import nn

from runner.data.source import Data
from runner.errors import UserError
from runner.reporting.figures import Figures
from runner.sparse.stages import ModelState, Stage, Strategy, enter_stage
from runner.training.calibration import plan_stages, score_weights
from runner.training.components import Components
from runner.training.evaluation import prefixed
from runner.training.freezing import refuse_frozen_growth, refuse_frozen_head
from runner.training.results import size_of
from runner.training.state import Progress, RunState
from runner.weights.fit import load_weights, with_head_for
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)


def start_run(parts: Components, data: Data, source: WeightsFile | None) -> tuple[list[Stage], RunState]:
    config, stages = parts.config, plan_stages(parts, parts.facts(), data)
    start, is_whole = _starting_state(parts, source)
    refuse_frozen_growth(parts, stages, start.weights if source else None)
    changes_shape = bool(start.architecture or (source and stages[0].is_sketch))
    has_head = is_whole and source is not None and (config.weights is not None or source.classes is not None)
    is_scored = changes_shape or (has_head and not config.start_epoch)
    before = _score(parts, data, stages[0], start) if is_scored else {}
    began = time.perf_counter()
    state = RunState(enter_stage(parts.strategy, stages, 0, start), Progress(start=before))
    progress, headline = state.progress, parts.task.metrics[0]
    if changes_shape:
        progress.tally.figures = {f"{headline.key}_before_change": before[headline.key]}
        progress.tally.seconds = time.perf_counter() - began
    elif before and _may_be_best(parts):
        averaged = None if config.ema.decay is None else before[headline.key]  # the average starts as a copy
        progress.choose(before | {"epoch": 0, "stage": 0, f"ema_{headline.key}": averaged}, headline)
    if config.start_epoch:
        _skip_epochs(parts, state, stages)
        is_sgd = config.optimizer.kind.endswith("sgd") and "optimizer" not in config.user_classes
        if source and is_sgd and config.sparse.kind == "none":
            _adopt_momentum(state, source, parts.build_model(blank=True))
    return stages, state


def _score(parts: Components, data: Data, first: Stage, start: ModelState) -> Figures:
    [scores], headline = score_weights(parts, data, first, start, "val"), parts.task.metrics[0]
    size = size_of(parts, first, start)
    score = headline.show(scores.figures[headline.name])
    log.info("The starting weights: %s parameters, %s %s", f"{size['params']:,}", headline.title, score)
    return prefixed("val", scores.figures) | size


def _may_be_best(parts: Components) -> bool:
    """Whether the starting weights are such a model as the run is to end with, and were scored fairly."""
    return type(parts.strategy) is Strategy and parts.may_choose and "val" not in parts.info.trained_on


def _starting_state(parts: Components, source: WeightsFile | None) -> tuple[ModelState, bool]:
    """With whether all of it is trained, its head included."""
    model, path = parts.build_model(), parts.config.origin
    if source is None:
        return ModelState(model.state_dict()), False
    source, untrained = with_head_for(parts.info.classes, model, source)
    refuse_frozen_head(untrained, parts.config.frozen)
    if smaller := parts.strategy.adopt(model, source.tensors):
        log.info("Growing from the weights in %s", path)
        return replace(smaller, masks=source.masks), not untrained
    if source.architecture and not parts.base_architecture:
        raise UserError(
            f"{path} is from a stage before the model reached its full size. Go on with resume=, grow it with "
            "sparse=compound, or start from a checkpoint of the last stage."
        )
    replaced = load_weights(model, source.tensors, replace_head=True)
    refuse_frozen_head(replaced, parts.config.frozen)
    log.info("Starting from the weights in %s", path)
    kept = dict(model.named_parameters()).keys() - replaced
    masks = {name: mask for name, mask in source.masks.items() if name in kept}
    return ModelState(model.state_dict(), masks=masks), not (untrained or replaced)


def _skip_epochs(parts: Components, state: RunState, stages: list[Stage]) -> None:
    if len(stages) > 1:
        raise UserError("start_epoch does not apply to a run in stages. Leave it out, or use sparse=none or prune.")
    epochs = parts.config.start_epoch
    steps = epochs * parts.facts().steps_per_epoch(stages[0].batch_size)
    if steps >= stages[0].steps:
        raise UserError(f"Starting after epoch {epochs} leaves nothing to train. Give more epochs in all.")
    state.progress.epoch, state.progress.step, state.progress.stage_step = epochs, steps, steps
    log.info("Starting after epoch %d", epochs)


def _adopt_momentum(state: RunState, source: WeightsFile, model: nn.Module) -> None:
    """With the best score, from a checkpoint of PyTorch's ImageNet example."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    if [buffer.shape for buffer in source.momentum] != list(shapes.values()):
        log.info("The weights come with no SGD momentum for this model, so it and the best score start again.")
        return
    buffers = zip(shapes, source.momentum, strict=True)
    state.model.optimizer = {name: {"momentum_buffer": buffer} for name, buffer in buffers}
    state.progress.best = source.best_acc1
