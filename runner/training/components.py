"""The parts that every stage of a run is built from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
from runner.training.cost import Cost, check_batch_of_one, check_trains_on_one_sample, measure_cost, meets_batch_of_one
from runner.training.timeline import Span, lay_out, steps_per_epoch
from runner.utils.model_calls import call
from runner.utils.torch_private import tree_leaves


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

    @property
    def may_choose(self) -> bool:
        """Whether scores choose the best model. A test split does only if the user has insisted."""
        return not self.info.val_is_test or self.config.asks_to_choose

    def spare(self, strategy: Strategy, **settings: Any) -> "Components":
        """For steps that are no part of the run."""
        return replace(self, strategy=strategy, config=replace(self.config, **settings), _costs=dict(self._costs))

    def facts(self, budget: Mapping[str, Any] | None = None, world_size: int | None = None) -> RunFacts:
        """For a strategy. A resumed run also asks for those at its earlier `epochs` and `steps`, and ranks."""
        config, info = self.config, self.info
        epochs, steps = (budget["epochs"], budget["steps"]) if budget else (config.epochs, config.steps)
        name = getattr(config.model, "name", config.model.kind)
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
            model_name="" if "model" in config.user_classes else f"model={name}",
            example=lambda side: self.task.example(info, 2, side or config.dataset.train_size).inputs,
            base_architecture=self.base_architecture,
            freeze=config.frozen,
            select_outputs=self.task.outputs,
            served_size=info.input_shape[1] if info.input_shape else None,
            device=self.device.torch_device,
            ranks=self.ranks,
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
            self._costs[key] = measure_cost(self.model_of(architecture), self.task, self.info, size, self.config.frozen)
        return self._costs[key]

    def spans(self, stages: list[Stage]) -> list[Span]:
        return lay_out(stages, self.facts().steps_per_epoch, lambda stage: self.check(stage).train_flops)

    def check(self, stage: Stage) -> Cost:
        """Proves, before any training, that the stage can run as planned."""
        samples, ranks, accumulate = self.info.train_samples, self.ranks.world_size, self.config.accumulate
        if stage.batch_size < ranks * accumulate or samples < ranks:
            raise UserError(
                f"A batch of {min(stage.batch_size, samples)} cannot be split over {ranks} ranks and "
                f"accumulate={accumulate}. Raise the batch size, or use fewer."
            )
        scored = math.ceil(stage.batch_size / accumulate)
        if "model" in self.config.user_classes and meets_batch_of_one(self.info, scored, ranks):
            check_batch_of_one(self.model_of(stage.architecture), self.task, self.info, self.image_size(stage))
        if stage.batch_size < 2 * ranks * accumulate or samples < 2 * ranks:
            one = self.task.example(self.info, 1, self.image_size(stage))
            check_trains_on_one_sample(self.model_of(stage.architecture), one.inputs)
        return self.cost(stage.architecture, stage)

    def may_leave_unused(self, architecture: dict[str, Any] | None, stage: Stage) -> bool:
        """Whether DDP must search every step's graph for parameters that got no gradient.

        The library models take one path for every batch, so one pass tells. A user's own code may not.
        """
        if self.config.user_classes.keys() & {"model", "task"}:
            return True
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            model = self.model_of(architecture).train()
            outputs = self.task.outputs(call(model, self.task.example(self.info, 2, self.image_size(stage)).inputs))
        nodes: list[Any] = [leaf.grad_fn for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
        reached = set(nodes)
        while nodes:
            earlier = {node for node, _ in getattr(nodes.pop(), "next_functions", ())} - reached
            reached |= earlier
            nodes += earlier
        used = {id(node.variable) for node in reached if hasattr(node, "variable")}
        return any(parameter.requires_grad and id(parameter) not in used for parameter in model.parameters())
