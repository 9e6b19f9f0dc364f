"""Growth under Lightning's Trainer."""

import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn

from runner.errors import UserError, suggest
from runner.sparse.wrappers.growing import GrowingForward
from runner.sparse.wrappers.parallel import sharding_error, unwrapped
from runner.sparse.wrappers.settings import TrainerSettings


class GrowthCallback(Callback):
    """Grows a LightningModule's network in `kind`, "width" or "depth". The other arguments are `sparse_model_width`'s.

    Steps are optimizer steps. `steps_per_epoch` is the Trainer's unless it is given. `module` names the attribute
    that holds the network: by default the one child with parameters, or else the LightningModule itself.
    """

    def __init__(
        self,
        epochs_each_stage: Sequence[int],
        kind: str = "width",
        steps_per_epoch: int | None = None,
        module: str | None = None,
        **options: Any,
    ) -> None:
        self._given = TrainerSettings(kind, epochs_each_stage, steps_per_epoch, options)
        self._path = module
        self._network: nn.Module | None = None
        self._growth: GrowingForward | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Before the Trainer loads a checkpoint's weights."""
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise sharding_error(type(trainer.strategy).__name__)
        if any(True for _ in pl_module.parameters()):  # otherwise `configure_model` is yet to build the network
            self._attach(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) != 1:
            raise UserError(f"Growth follows one optimizer, and there are {len(trainer.optimizers)}. Use one.")
        batches = trainer.num_training_batches
        steps = math.ceil(batches / trainer.accumulate_grad_batches) if math.isfinite(batches) else None
        steps_per_epoch = self._given.steps_per_epoch(steps, trainer.estimated_stepping_batches)
        self._attach(pl_module).follow(trainer.optimizers[0], steps_per_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert self._growth is not None
        self._growth.set_steps(trainer.global_step)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if self._growth is not None and not self._growth.has_begun:
            raise UserError(
                f"training_step did not call {type(self._network).__name__} in training mode, so it cannot grow. "
                "Name the network that it calls with GrowthCallback(module=...)."
            )

    def _attach(self, pl_module: LightningModule) -> GrowingForward:
        network = unwrapped(self._network_of(pl_module))
        if self._growth is None or network is not self._network:
            self._network, self._growth = network, GrowingForward(network, self._given.settings)
        return self._growth

    def _network_of(self, pl_module: LightningModule) -> nn.Module:
        if self._path is not None:
            modules = dict(pl_module.named_modules())
            if self._path not in modules:
                nearest = suggest(self._path, dict(pl_module.named_children()))
                raise UserError(f"module={self._path!r} is no part of {type(pl_module).__name__}. {nearest}")
            return modules[self._path]
        holders = [child for child in pl_module.children() if any(True for _ in child.parameters())]
        is_network = len(holders) == 1 and not isinstance(holders[0], nn.ModuleList | nn.ModuleDict)
        return holders[0] if is_network else pl_module
