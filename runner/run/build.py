"""A build function for each config group. Each takes the checked config, and gives the object that it describes."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.config.groups import GROUPS
from runner.config.schema import Config
from runner.data.catalog import open_data
from runner.data.history import Trained
from runner.data.samples import Samples
from runner.data.source import Data, DataInfo
from runner.data.splitting import Purpose
from runner.errors import UserError, suggest
from runner.hardware.base import Device
from runner.hardware.cpu_inputs import allow_cpu_inputs
from runner.hardware.precision import Precision
from runner.hardware.ranks import Ranks
from runner.models.blank import BlankWeights
from runner.optim.optimizers import OptimizerFactory
from runner.optim.schedule import Schedule, torch_scheduler_curve
from runner.reporting.figures import objectives
from runner.reporting.logger import Logger
from runner.sparse.stages import Strategy
from runner.tasks.base import Task
from runner.training.cost import measure_cost
from runner.utils import user_classes
from runner.utils.machine import container_cores, physical_memory
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

_MOST_AUTOMATIC_WORKERS = 64  # with more, handing out the parts of a batch costs more than they save


def user_class(config: Config, group: str) -> partial[Any] | None:
    """The group's `_target_` with its arguments, or None for a built-in option."""
    if group not in config.user_classes:
        return None
    return user_classes.bind(group, config.user_classes[group], config.config_dir)


def build_built_in(group: str, options: Any, **offered: Any) -> Any:
    """Calls the option's builder with the arguments that it names: `options`, any setting, or any of `offered`."""
    builder = GROUPS[group].builder(options.kind)
    return builder(**user_classes.accepted(builder, {**vars(options), "options": options, **offered}))


def _build(config: Config, group: str, expected: Any, **offered: Any) -> Any:
    if (own := user_class(config, group)) is None:
        return build_built_in(group, getattr(config, group), **offered)
    arguments = user_classes.accepted(own, offered)
    user_classes.require_arguments(group, own, arguments)
    if not isinstance(built := own(**arguments), expected):
        wanted = "torch.nn.Module" if expected is nn.Module else f"{expected.__module__}.{expected.__name__}"
        raise UserError(f"{group}._target_ must give a {wanted}, not {type(built).__name__}.")
    return built


def build_device(config: Config, ranks: Ranks) -> Device:
    return _build(config, "device", Device, **vars(ranks))


def build_strategy(config: Config) -> Strategy:
    return _build(config, "sparse", Strategy)


def build_logger(config: Config) -> Logger:
    return _build(config, "logger", Logger)


def build_task(config: Config) -> Task:
    task: Task = _build(config, "task", Task, label_smoothing=config.label_smoothing)
    own = user_class(config, "task")
    if config.label_smoothing and own and not user_classes.accepted(own, {"label_smoothing": None}):
        raise UserError(f"{type(task).__name__} takes no label_smoothing. Leave it out, or add that argument.")
    if config.objective not in (None, *objectives(task.metrics)):
        nearest = suggest(config.objective, objectives(task.metrics)) or f"Try {task.metrics[0].key}."
        raise UserError(f"objective={config.objective} is not a figure of this run's summary. {nearest}")
    return task


def build_precision(config: Config, device: Device, model: nn.Module) -> Precision:
    if "amp" in config.user_classes:
        return _build(config, "amp", Precision)
    return build_built_in("amp", config.amp, device=device, model=model, optimizer_kind=config.optimizer.kind)


def model_arguments(input_shape: Sequence[int], num_classes: int) -> dict[str, Any]:
    """What a model's constructor is told about the data, which may have neither images nor classes."""
    offered: dict[str, Any] = {"num_classes": num_classes} if num_classes else {}
    if input_shape:
        offered |= {"in_channels": input_shape[0], "image_size": input_shape[1], "input_shape": tuple(input_shape)}
    return offered


def build_model(
    config: Config, task: Task, device: Device, info: DataInfo, seed: int | None = None, *, blank: bool = False
) -> nn.Module:
    """The plain model, initialised from `seed` alone. A `blank` one is only to measure or to load weights into."""
    is_own = "model" in config.user_classes  # it may draw values that no state_dict holds, so it is never blank
    with torch.random.fork_rng(devices=[]), BlankWeights() if blank and not is_own else nullcontext():
        torch.default_generator.manual_seed(config.seed if seed is None else seed)
        model: nn.Module = _build(config, "model", nn.Module, **model_arguments(info.input_shape, len(info.classes)))
        if any(map(nn.parameter.is_lazy, model.parameters())):
            measure_cost(model, task, info)  # its forward pass gives them their shapes
            model.train()
    if is_own and device.torch_device.type != "cpu":
        allow_cpu_inputs(model)
    return model.to("cpu", torch.float32)


def build_optimizer(config: Config, device: Device, model: nn.Module, precision: Precision) -> OptimizerFactory:
    """A factory, since each stage needs an optimizer of its own."""
    if (own := user_class(config, "optimizer")) is None:
        return build_built_in("optimizer", config.optimizer, device=device, model=model, precision=precision)
    return _own_optimizer(own)


def _own_optimizer(own: partial[Any]) -> OptimizerFactory:
    user_classes.require_arguments("optimizer", own, positional=1)
    if own.func is torch.optim.LBFGS:
        raise UserError("LBFGS evaluates the loss several times a step, which the loop does not. Use another.")
    # torch refuses a mix of groups with names and without, which a class that adds its own would make.
    return lambda groups: own([{key: group[key] for key in group if key != "param_names"} for group in groups])


def build_schedule(config: Config) -> Schedule:
    own, schedulers = user_class(config, "scheduler"), torch.optim.lr_scheduler
    if not (own and isinstance(own.func, type) and issubclass(own.func, schedulers.LRScheduler)):
        return Schedule(config.scheduler, _build(config, "scheduler", Callable))
    if issubclass(own.func, schedulers.ReduceLROnPlateau):
        raise UserError("A scheduler must depend on progress alone, which ReduceLROnPlateau does not.")
    user_classes.require_arguments("scheduler", own, positional=1)
    lr = config.optimizer.lr
    if optimizer := user_class(config, "optimizer"):
        lr = _own_optimizer(optimizer)([{"params": [torch.zeros(1, 1)]}]).param_groups[0]["lr"]
    return Schedule(config.scheduler, torch_scheduler_curve(own, lr or 1.0))


def build_data(
    config: Config, task: Task, ranks: Ranks, purpose: Purpose, model: Trained | None, teacher: Trained | None = None
) -> Data:
    """`model` is the one that the run starts from, resumes or scores. Its split is kept, or else the teacher's."""
    own, models = user_class(config, "dataset"), [each for each in (model, teacher) if each is not None]
    data: Data
    if own is not None and not task.reads_images:
        data = Samples(own, config.dataset, config.seed, purpose, models)
    else:
        data = open_data(
            config.dataset,
            seed=config.seed,
            workers=count_workers(config, ranks),
            classes=model.classes if model and purpose != "train" else None,
            train=purpose != "score",
            read=GROUPS["dataset"].builder(config.dataset.kind),
            factory=own,
            models=models,
            resumed=purpose == "resume",
            imagenet_head=model.has_imagenet_head if isinstance(model, WeightsFile) else None,
        )
    _require_room_for_batch(config, ranks, data.info)
    return data


def count_workers(config: Config, ranks: Ranks) -> int:
    if config.workers is None:
        granted = max(1, container_cores() // ranks.local_world_size)
        return min(config.device.threads or ranks.cores, ranks.cores, granted, _MOST_AUTOMATIC_WORKERS)
    if config.workers > ranks.cores:
        log.info("workers=%d is more than this machine can use; running %d", config.workers, ranks.cores)
    return min(config.workers, ranks.cores)


def _require_room_for_batch(config: Config, ranks: Ranks, info: DataInfo) -> None:
    """The system might grant the memory, and then kill the process as it filled it."""
    samples = min(config.batch_size, max(info.train_samples, info.val_samples))
    samples = math.ceil(samples / config.accumulate / ranks.world_size)
    values = max(math.prod(info.shape_at(height)) for height in (None, config.dataset.train_size))
    if (needed := 4 * samples * values) > physical_memory():
        raise UserError(
            f"A batch of {samples:,} images of this size takes {needed / 2**30:,.1f} GiB, more than this machine "
            "has. Lower dataset.image_size or batch_size."
        )
