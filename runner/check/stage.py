"""A stage outside any run, for the checks that take single steps."""

import torch

from runner.data.catalog import describe
from runner.data.source import Batch
from runner.run.assembly import build_components
from runner.run.rank import Run
from runner.sparse.stages import ModelState, Stage
from runner.training.components import Components
from runner.training.live import LiveStage
from runner.training.state import RunState


def components(run: Run) -> Components:
    info = describe(run.config.dataset)
    assert info is not None
    return build_components(run, info)


def live_stage(parts: Components, stage: Stage) -> LiveStage:
    weights = parts.model_of(stage.architecture, blank=False).state_dict()
    live = LiveStage(parts, stage, RunState(ModelState(weights, architecture=stage.architecture)))
    live.engine.train()
    return live


def random_batch(parts: Components, size: int, channels_last: bool) -> Batch:
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(size, *parts.info.input_shape, generator=generator)
    labels = torch.randint(len(parts.info.classes), (size,), generator=generator)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return Batch(images.contiguous(memory_format=layout), labels, size).to(parts.device.torch_device)
