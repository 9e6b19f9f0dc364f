"""Puts the built groups together into the `Components` that training needs."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.saved import label
from runner.data.batches import Batches
from runner.data.catalog import stored_description
from runner.data.source import Data, DataInfo, Feed
from runner.errors import UserError
from runner.hardware.precision import Precision
from runner.run.build import build_optimizer, build_strategy
from runner.run.models import blank_model, load_into
from runner.run.rank import Run
from runner.sparse.structure.architecture import PRUNED, apply_architecture, combined
from runner.tasks.base import TrainingContext
from runner.tasks.classification import Classification
from runner.training.components import Components
from runner.training.cost import measure_cost
from runner.training.engine import Engine
from runner.training.freezing import check_patterns
from runner.utils.patterns import require_matches
from runner.weights.fit import head_of
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

_FITTING_SAMPLES = 2000  # for a model that sets itself up from training data


def build_components(
    run: Run,
    info: DataInfo,
    data: Data | None = None,
    source: WeightsFile | None = None,
    base_architecture: dict[str, Any] | None = None,
) -> Components:
    """A new run gives the `source` of its starting weights, and a resumed one its `base_architecture`."""
    config, model = run.config, run.build_model(info, blank=True)
    precision = run.choose_precision(model)
    log.info("Data: %s, %s", label(run.request.values["dataset"]), _describe(info))
    patterns = (group.match for group in config.optimizer.param_groups)
    require_matches("optimizer.param_groups", patterns, list(dict(model.named_parameters())), "parameter")
    check_patterns(model, config.frozen)
    strategy, optimizer = build_strategy(config), build_optimizer(config, run.device, model, precision)
    if base_architecture is None:
        base_architecture = {} if strategy.regrows else _pruned_shape(source, model)
    run.task.prepare_training(
        TrainingContext(
            info=info,
            preprocessing=stored_description(info, config.dataset),
            device=run.device.torch_device,
            class_counts=data.class_counts if isinstance(data, Batches) else None,
            load_teacher=partial(_load_teacher, run, precision),
        )
    )

    def build_model(seed: int | None = None, *, blank: bool = False) -> nn.Module:
        built: Any = run.build_model(info, seed, blank=blank)
        if data is not None and not blank and hasattr(built, "fit_to_data"):
            with closing(data.train_batches(Feed(_FITTING_SAMPLES, torch.device("cpu")), 0, 0, 1)) as batches:
                built.fit_to_data(next(batches).inputs)
        apply_architecture(built, base_architecture)
        return built

    return Components(
        config, run.task, info, run.device, run.ranks, precision, strategy, build_model, optimizer, base_architecture
    )


def _describe(info: DataInfo) -> str:
    text = f"{info.train_samples:,} {info.noun}s to train, {info.val_samples:,} to validate"
    if info.test_samples:
        text += f", {info.test_samples:,} to test"
    if info.input_shape:
        text += f"; {'x'.join(map(str, info.input_shape))}, {len(info.classes)} classes"
    return text


def _pruned_shape(source: WeightsFile | None, plain: nn.Module) -> dict[str, Any]:
    """That of the starting weights, if channels were removed from them, with a head for this run's classes."""
    if source is None or not source.architecture.get(PRUNED):
        return {}
    shapes = source.architecture.get("shapes", {})
    head = {name: [len(plain.get_parameter(name)), *shapes[name][1:]] for name in head_of(plain) if name in shapes}
    return combined(source.architecture, {"shapes": head})


def _load_teacher(
    run: Run, precision: Precision, source: WeightsFile, info: DataInfo
) -> tuple[Callable[[Tensor], Tensor], float]:
    """A file that names no built-in model is taken for weights of the run's own."""
    section = (source.config or {}).get("model")
    if section and "_target_" not in section:
        model = blank_model(section, info.input_shape, len(info.classes))
    elif section and "model" not in run.config.user_classes:
        # Following the name would let a weights file choose code to run.
        raise UserError(f"The teacher is a {section['_target_']}, so this run's model= must be that class too.")
    else:
        model = run.build_model(info, blank=True)
    try:
        load_into(model, source)
    except UserError as error:
        raise UserError(f"task.teacher: {error}") from error
    cost = measure_cost(model, Classification(), info)
    log.info("Teacher: %s, %s parameters", run.config.task.teacher, f"{cost.params:,}")
    engine = Engine(model, device=run.device, precision=precision, ranks=run.ranks)
    return engine.forward, cost.forward_flops
