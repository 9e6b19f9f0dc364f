"""The parts that every stage of a run is built from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from runner.config.schema import Config
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.hardware.devices import Device
from runner.hardware.precision import Precision
from runner.hardware.ranks import Ranks
from runner.optim.optimizers import OptimizerFactory
from runner.sparse.stages import RunFacts, Stage, Strategy
from runner.sparse.structure.architecture import apply_architecture, combined
from runner.tasks.base import Task
from runner.training.cost import Cost, check_trains_on_one_sample, measure_cost
from runner.training.timeline import Span, lay_out, steps_per_epoch


@dataclass(frozen=True)
class Components:
    config: Config
    task: Task
    info: DataInfo
    device: Device
    ranks: Ranks
    precision: Precision
    strategy: Strategy
    build_model: Callable[..., nn.Module]  # (seed=, blank=) -> the plain model
    make_optimizer: OptimizerFactory
    base_architecture: dict[str, Any] = field(default_factory=dict)  # of pruned weights; `build_model` gives it
    _costs: dict[str, Cost] = field(default_factory=dict)

    def facts(self, epochs: int, steps: int | None, world_size: int | None = None) -> RunFacts:
        """For a strategy, at that budget, and by default on this run's ranks."""
        config, info = self.config, self.info
        per_epoch = partial(
            steps_per_epoch,
            samples=info.train_samples,
            world_size=world_size or self.ranks.world_size,
            limit=config.limit_train_batches,
        )
        return RunFacts(
            build_model=self.build_model,
            input_shape=info.shape_at(config.dataset.train_size),
            seed=config.seed,
            batch_size=config.batch_size,
            steps_per_epoch=per_epoch,
            epochs=epochs if steps is None else math.ceil(steps / per_epoch(config.batch_size)),
            steps=steps,
            from_weights=config.origin is not None,
            model_name=f"model={getattr(config.model, 'name', config.model.kind)}"
            * ("model" not in config.user_classes),
            example=lambda side: self.task.example(info, 2, side or config.dataset.train_size).inputs,
            base_architecture=self.base_architecture,
        )

    def plan(self, facts: RunFacts) -> list[Stage]:
        """The strategy's stages, each with its whole difference from the plain model."""
        stages = self.strategy.plan(facts)
        return [replace(stage, architecture=combined(self.base_architecture, stage.architecture)) for stage in stages]

    def model_of(self, architecture: dict[str, Any] | None, *, blank: bool = True) -> nn.Module:
        model = self.build_model(blank=blank)
        apply_architecture(model, architecture or {})
        return model

    def image_size(self, stage: Stage) -> int | None:
        """The height of the stage's training images, or None for other data."""
        shape = self.info.shape_at(stage.image_size or self.config.dataset.train_size)
        return shape[1] if shape else None

    def cost(self, architecture: dict[str, Any] | None, stage: Stage) -> Cost:
        size = self.image_size(stage)
        if (key := repr((architecture or {}, size))) not in self._costs:
            self._costs[key] = measure_cost(self.model_of(architecture), self.task, self.info, size)
        return self._costs[key]

    def spans(self, stages: list[Stage], facts: RunFacts) -> list[Span]:
        return lay_out(stages, facts.steps_per_epoch, lambda stage: self.check(stage).train_flops)

    def check(self, stage: Stage) -> Cost:
        """Proves, before any training, that the stage can run as planned."""
        samples, ranks, accumulate = self.info.train_samples, self.ranks.world_size, self.config.accumulate
        if stage.batch_size < ranks * accumulate or samples < ranks:
            raise UserError(
                f"A batch of {min(stage.batch_size, samples)} cannot be split over {ranks} ranks and "
                f"accumulate={accumulate}. Raise the batch size, or use fewer."
            )
        if stage.batch_size < 2 * ranks * accumulate or samples < 2 * ranks:
            one = self.task.example(self.info, 1, self.image_size(stage))
            check_trains_on_one_sample(self.model_of(stage.architecture), one.inputs)
        return self.cost(stage.architecture, stage)
