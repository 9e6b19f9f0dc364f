"""A stage outside any run, for the checks that take single steps."""

import torch

from runner.data.catalog import describe
from runner.data.source import Batch
from runner.run.build import Experiment
from runner.sparse.stages import ModelState, Stage
from runner.training.components import Components
from runner.training.live import LiveStage
from runner.training.state import RunState


def workbench(experiment: Experiment) -> Components:
    info = describe(experiment.config.dataset)
    assert info is not None
    experiment.summary["hparams"] = {"dataset": experiment.config.dataset.kind}
    return experiment.workbench(info)


def live_stage(bench: Components, stage: Stage) -> LiveStage:
    weights = bench.model_of(stage.architecture, blank=False).state_dict()
    live = LiveStage(bench, stage, RunState(ModelState(weights, architecture=stage.architecture)))
    live.engine.train()
    return live


def random_batch(bench: Components, size: int, channels_last: bool) -> Batch:
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(size, *bench.info.input_shape, generator=generator)
    labels = torch.randint(len(bench.info.classes), (size,), generator=generator)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return Batch(images.contiguous(memory_format=layout), labels, size).to(bench.device.torch_device)
