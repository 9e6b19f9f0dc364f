"""`start_epoch`: carries on a run that another tool began."""

import logging

from torch import nn

from runner.errors import UserError
from runner.sparse.stages import RunFacts, Stage
from runner.training.state import RunState
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)


def skip_epochs(state: RunState, epochs: int, stages: list[Stage], facts: RunFacts) -> None:
    if len(stages) > 1:
        raise UserError("start_epoch does not apply to a run in stages. Leave it out, or use sparse=none or prune.")
    steps = epochs * facts.steps_per_epoch(stages[0].batch_size)
    if steps >= stages[0].steps:
        raise UserError(f"Starting after epoch {epochs} leaves nothing to train. Give more epochs in all.")
    state.progress.epoch, state.progress.step, state.progress.stage_step = epochs, steps, steps
    log.info("Starting after epoch %d", epochs)


def take_over(state: RunState, source: WeightsFile, model: nn.Module) -> None:
    """Adopts the momentum and the best score of a checkpoint of PyTorch's ImageNet example."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    if [buffer.shape for buffer in source.momentum] != list(shapes.values()):
        log.info("The weights come with no SGD momentum for this model, so it and the best score start again.")
        return
    buffers = zip(shapes, source.momentum, strict=True)
    state.model.optimizer = {name: {"momentum_buffer": buffer} for name, buffer in buffers}
    state.progress.best = source.best_acc1
