"""The only place where config becomes objects."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from runner import user_classes
from runner.config.schema import Config
from runner.data.catalog import describe, open_data
from runner.data.source import Data, DataInfo
from runner.errors import UserError
from runner.hardware.devices import Device, open_device
from runner.hardware.engine import Engine
from runner.hardware.optimizers import optimizer_factory
from runner.hardware.precision import Precision, choose_precision
from runner.hardware.probing import allow_cpu_inputs
from runner.hardware.ranks import Ranks
from runner.models.blank import BlankWeights
from runner.models.catalog import MODELS
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.strategy import Growth
from runner.sparse.pruning.lottery import Lottery
from runner.sparse.pruning.options import LotteryOptions, PruneOptions
from runner.sparse.pruning.prune import Prune
from runner.sparse.stages import Setting, Strategy
from runner.training.cost import measure_cost
from runner.training.live import Workbench, square
from runner.training.schedule import Schedule, built_in_curve, torch_scheduler_curve
from runner.training.timeline import steps_per_epoch

log = logging.getLogger(__name__)

_STRATEGIES: dict[type, Callable[[Any], Strategy]] = {
    GrowthOptions: Growth,
    PruneOptions: Prune,
    LotteryOptions: Lottery,
}
_MOST_AUTOMATIC_WORKERS = 8


class Experiment:
    """Builds the parts of one run on one rank."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config = config
        self.ranks = ranks
        # Bound at once, so that a wrong `_target_` is refused before any data is read.
        self._user = {
            group: user_classes.bind(group, user_class, config.config_dir)
            for group, user_class in config.user_classes.items()
        }

    @cached_property
    def device(self) -> Device:
        if "device" in self._user:
            return self._user_object("device", Device)
        ranks = self.ranks
        return open_device(self.config.device, local_rank=ranks.local_rank, local_world_size=ranks.local_world_size)

    def open_data(self, classes: tuple[str, ...] | None = None, *, train: bool = True) -> Data:
        config = self.config
        factory = self._user.get("dataset")
        return open_data(
            config.dataset, seed=config.seed, workers=self._workers(), classes=classes, train=train, factory=factory
        )

    def described_data(self) -> DataInfo | None:
        return describe(self.config.dataset)

    def build_model(self, info: DataInfo, seed: int | None = None) -> nn.Module:
        """The plain model, initialised from `seed` alone."""
        options = dataclasses.asdict(self.config.model)
        factory = self._user.get("model") or partial(MODELS[options.pop("kind")], **options)
        channels, height, _ = info.input_shape
        offered = {"in_channels": channels, "num_classes": len(info.classes), "image_size": height}
        arguments = user_classes.accepted(factory, offered | {"input_shape": info.input_shape})
        user_classes.require_arguments("model", factory, arguments)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed if seed is None else seed)
            model = factory(**arguments)
            if not isinstance(model, nn.Module):
                raise UserError(f"model._target_ must give a torch.nn.Module, not {type(model).__name__}.")
            if any(map(nn.parameter.is_lazy, model.parameters())):
                measure_cost(model, info.input_shape, len(info.classes))  # its forward pass gives them their shapes
                model.train()
        if "model" in self._user and self.device.kind in ("cuda", "npu"):
            allow_cpu_inputs(model)
        return model.to("cpu", torch.float32)

    def build_blank_model(self, info: DataInfo) -> nn.Module:
        """The plain model, to measure or to load weights into."""
        if "model" in self._user:  # it may draw values that no state_dict holds
            return self.build_model(info)
        with BlankWeights():
            return self.build_model(info)

    def precision(self, model: nn.Module) -> Precision:
        if "amp" in self._user:
            return self._user_object("amp", Precision)
        return choose_precision(self.config.amp, self.device, model, self.config.optimizer.kind)

    def evaluation_engine(self, model: nn.Module, precision: Precision) -> Engine:
        return Engine(model, device=self.device, precision=precision, ranks=self.ranks)

    def workbench(self, info: DataInfo, precision: Precision) -> Workbench:
        config = self.config
        build_engine = partial(
            Engine,
            device=self.device,
            precision=precision,
            ranks=self.ranks,
            make_optimizer=self._optimizer_factory,
            decay_norms=config.optimizer.decay_norms,
            decay_biases=config.optimizer.decay_biases,
            clip_norm=config.clip_grad_norm,
            sync_batchnorm=config.sync_batchnorm,
            compile=config.compile,
        )
        return Workbench(
            info=info,
            device=self.device,
            ranks=self.ranks,
            strategy=self._strategy(),
            build_model=partial(self.build_model, info),
            build_blank_model=partial(self.build_blank_model, info),
            build_engine=build_engine,
            train_size=config.dataset.train_size,
            accumulate=config.accumulate,
            label_smoothing=config.label_smoothing,
            ema=config.ema,
        )

    def setting(self, info: DataInfo, *, epochs: int, steps: int | None) -> Setting:
        config = self.config
        per_epoch = partial(
            steps_per_epoch,
            samples=info.train_samples,
            world_size=self.ranks.world_size,
            limit=config.limit_train_batches,
        )
        return Setting(
            build_model=partial(self.build_model, info),
            input_shape=square(info.input_shape, config.dataset.train_size),
            seed=config.seed,
            batch_size=config.batch_size,
            steps_per_epoch=per_epoch,
            epochs=epochs if steps is None else math.ceil(steps / per_epoch(config.batch_size)),
            steps=steps,
            from_weights=config.weights is not None,
            model_name=f"model={getattr(config.model, 'name', config.model.kind)}" * ("model" not in self._user),
        )

    def schedule(self) -> Schedule:
        options, bound = self.config.scheduler, self._user.get("scheduler")
        if bound is None:
            return Schedule(options, built_in_curve(options))
        if isinstance(bound.func, type) and issubclass(bound.func, torch.optim.lr_scheduler.LRScheduler):
            if issubclass(bound.func, torch.optim.lr_scheduler.ReduceLROnPlateau):
                raise UserError("A scheduler must depend on progress alone, which ReduceLROnPlateau does not.")
            user_classes.require_arguments("scheduler", bound, positional=1)
            lr = (
                self._optimizer_factory([{"params": [torch.zeros(1, 1)]}]).param_groups[0]["lr"]
                if "optimizer" in self._user
                else self.config.optimizer.lr
            )
            return Schedule(options, torch_scheduler_curve(bound, lr or 1.0))
        return Schedule(options, self._user_object("scheduler", Callable))

    @cached_property
    def _optimizer_factory(self) -> Callable[[list[dict[str, Any]]], torch.optim.Optimizer]:
        if bound := self._user.get("optimizer"):
            user_classes.require_arguments("optimizer", bound, positional=1)
            if bound.func is torch.optim.LBFGS:
                raise UserError("LBFGS evaluates the loss several times a step, which the loop does not. Use another.")
            return bound
        return optimizer_factory(self.config.optimizer, self.device)

    def _strategy(self) -> Strategy:
        if "sparse" in self._user:
            return self._user_object("sparse", Strategy)
        make = _STRATEGIES.get(type(self.config.sparse))
        return make(self.config.sparse) if make else Strategy()

    def _user_object(self, group: str, expected: Any) -> Any:
        user_classes.require_arguments(group, self._user[group])
        built = self._user[group]()
        if not isinstance(built, expected):
            raise UserError(f"{group}._target_ must give a {expected.__module__}.{expected.__name__}, not {built!r}.")
        return built

    def _workers(self) -> int:
        visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores, asked = max(1, visible // self.ranks.local_world_size), self.config.workers
        if asked is None:
            return min(self.config.device.threads or cores, cores, _MOST_AUTOMATIC_WORKERS)
        if asked > cores:
            log.info("workers=%d is more than this machine can use; running %d", asked, cores)
        return min(asked, cores)
