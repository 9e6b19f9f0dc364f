"""The only place where config becomes objects."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from runner.config.groups import GROUPS
from runner.config.load import group_settings
from runner.config.schema import Config
from runner.data.batches import Batches
from runner.data.catalog import open_data, stored_description
from runner.data.history import Trained
from runner.data.samples import Samples
from runner.data.source import Data, DataInfo, Feed
from runner.data.splitting import Purpose
from runner.errors import UserError, suggest
from runner.hardware.base import Device
from runner.hardware.precision import Precision
from runner.hardware.probing import allow_cpu_inputs
from runner.hardware.ranks import Ranks
from runner.models.arguments import data_arguments
from runner.models.blank import BlankWeights
from runner.models.published import for_grey_images, published_weights
from runner.optim.optimizers import OptimizerFactory
from runner.optim.schedule import Schedule, torch_scheduler_curve
from runner.reporting.figures import Figures, objectives
from runner.reporting.logger import Logger
from runner.sparse.stages import Strategy
from runner.sparse.structure.architecture import PRUNED, apply_architecture, combined
from runner.tasks.base import Task
from runner.tasks.class_weights import class_weights
from runner.tasks.classification import Classification
from runner.tasks.distillation import Distillation
from runner.tasks.teacher import Teacher, data_of_teacher
from runner.training.checkpoint import RunIdentity
from runner.training.components import Components
from runner.training.cost import measure_cost
from runner.training.engine import Engine
from runner.training.freezing import check_patterns
from runner.utils import user_classes
from runner.utils.machine import container_cores, physical_memory
from runner.utils.model_calls import PASSES_PER_STEP
from runner.utils.patterns import require_matches
from runner.weights.fit import head_of, load_weights
from runner.weights.read import WeightsFile, read_weights

log = logging.getLogger(__name__)

_MOST_AUTOMATIC_WORKERS = 64  # with more, handing out the parts of a batch costs more than they save
_MOST_WORKERS = 4096
_FITTING_SAMPLES = 2000  # for a model that sets itself up from training data


class Experiment:
    """Builds the parts of one run on one rank, and notes in `summary` what it chose."""

    def __init__(self, config: Config, ranks: Ranks, summary: Figures | None = None) -> None:
        self.config, self.ranks, self.summary = config, ranks, {} if summary is None else summary
        # Bound at once, so that a wrong `_target_` is refused before any data is read.
        self._user = {
            group: user_classes.bind(group, user_class, config.config_dir)
            for group, user_class in config.user_classes.items()
        }

    def build(self, group: str, expected: Any, **offered: Any) -> Any:
        """The group's part, from the user's class or the table's builder, with those of `offered` that it names."""
        options, builder = getattr(self.config, group), self._user.get(group)
        if builder is None:
            builder = partial(GROUPS[group].builder(options.kind))
            offered = {**vars(options), "options": options, **offered}
        arguments = user_classes.accepted(builder, offered)
        user_classes.require_arguments(group, builder, arguments)
        built = builder(**arguments)
        if not isinstance(built, expected):
            wanted = "torch.nn.Module" if expected is nn.Module else f"{expected.__module__}.{expected.__name__}"
            raise UserError(f"{group}._target_ must give a {wanted}, not {type(built).__name__}.")
        return built

    @cached_property
    def device(self) -> Device:
        return self.build("device", Device, **vars(self.ranks))

    @cached_property
    def task(self) -> Task:
        config = self.config
        task: Task = self.build("task", Task, label_smoothing=config.label_smoothing)
        own = self._user.get("task")
        if config.label_smoothing and own and not user_classes.accepted(own, {"label_smoothing": None}):
            raise UserError(f"{type(task).__name__} takes no label_smoothing. Leave it out, or add that argument.")
        if config.objective not in (None, *objectives(task.metrics)):
            nearest = suggest(config.objective, objectives(task.metrics)) or f"Try {task.metrics[0].key}."
            raise UserError(f"objective={config.objective} is not a figure of this run's summary. {nearest}")
        self.summary["metrics"] = [vars(metric) for metric in task.metrics]
        return task

    def tracker(self) -> Logger:
        return self.build("logger", Logger)

    def open_data(
        self,
        classes: tuple[str, ...] | None = None,
        *,
        train: bool = True,
        model: Trained | None = None,
        teachers: Sequence[Trained] = (),
    ) -> Data:
        """`model` is the one to score or resume. A new run's is in `weights`, if it has one.

        What `teachers` trained on counts as trained on by the run, which takes their split if it has none to keep.
        """
        config, factory, resumed = self.config, self._user.get("dataset"), train and model is not None
        model = model or self.starting_weights
        models = [*([] if model is None else [model]), *teachers]
        data: Data
        if factory is not None and not self.task.reads_images:
            purpose: Purpose = "resume" if resumed else "train" if train else "score"
            data = Samples(factory, config.dataset, config.seed, purpose, models)
        else:
            data = open_data(
                config.dataset,
                seed=config.seed,
                workers=self.workers,
                classes=classes,
                train=train,
                read=GROUPS["dataset"].builder(config.dataset.kind),
                factory=factory,
                models=models,
                resumed=resumed,
                imagenet_head=_has_imagenet_head(model),
            )
        self._require_room_for_batch(data.info)
        self.summary.update({f"{split}_trained_on": count for split, count in data.info.trained_on.items()})
        return data

    def build_model(self, info: DataInfo, seed: int | None = None, *, blank: bool = False) -> nn.Module:
        """The plain model, initialised from `seed` alone. A `blank` one is only to measure or to load weights into."""
        offered = data_arguments(info.input_shape, len(info.classes))
        is_own = "model" in self._user  # it may draw values that no state_dict holds
        with torch.random.fork_rng(devices=[]), BlankWeights() if blank and not is_own else nullcontext():
            torch.default_generator.manual_seed(self.config.seed if seed is None else seed)
            model: nn.Module = self.build("model", nn.Module, **offered)
            if any(map(nn.parameter.is_lazy, model.parameters())):
                measure_cost(model, self.task, info)  # its forward pass gives them their shapes
                model.train()
        if is_own and self.device.torch_device.type != "cpu":
            allow_cpu_inputs(model)
        return model.to("cpu", torch.float32)

    def precision(self, model: nn.Module) -> Precision:
        offered = {"device": self.device, "model": model, "optimizer_kind": self.config.optimizer.kind}
        precision: Precision = self.build("amp", Precision, **({} if "amp" in self._user else offered))
        self.summary.update(amp=precision.level, amp_dtype=precision.dtype_name)
        log.info(
            "Device: %s%s", self.device.description, f", {self.ranks.world_size} ranks" * (self.ranks.world_size > 1)
        )
        log.info("Precision: %s, %s (%s)", precision.level, precision.dtype_name, precision.reason.rstrip("."))
        return precision

    def workbench(self, info: DataInfo, data: Data | None = None, resumed: RunIdentity | None = None) -> Components:
        config, model = self.config, self.build_model(info, blank=True)
        precision = self.precision(model)
        counts = f"{info.train_samples:,} {info.noun}s to train, {info.val_samples:,} to validate"
        counts += f", {info.test_samples:,} to test" * bool(info.test_samples)
        form = f"; {'x'.join(map(str, info.input_shape))}, {len(info.classes)} classes" * bool(info.input_shape)
        log.info("Data: %s, %s%s", self.summary["hparams"]["dataset"], counts, form)
        patterns = (group.match for group in config.optimizer.param_groups)
        require_matches("optimizer.param_groups", patterns, list(dict(model.named_parameters())), "parameter")
        check_patterns(model, config.frozen)
        if (asked := getattr(config.task, "class_weights", None)) and isinstance(data, Batches):
            weights = class_weights(asked, info.classes, data.class_counts())
            cast(Classification, self.task).class_weights = torch.tensor(weights).to(self.device.torch_device)
        strategy, optimizer = self.build("sparse", Strategy), self._optimizer_factory(model)
        base = resumed.base_architecture if resumed else {} if strategy.regrows else self._pruned_shape(model)
        if self.teacher and isinstance(self.task, Distillation):
            self.task.learn_from(*self._live_teacher(self.teacher, info, precision))

        def build_model(seed: int | None = None, *, blank: bool = False) -> nn.Module:
            built: Any = self.build_model(info, seed, blank=blank)
            if data is not None and not blank and hasattr(built, "fit_to_data"):
                with closing(data.train_batches(Feed(_FITTING_SAMPLES, torch.device("cpu")), 0, 0, 1)) as batches:
                    built.fit_to_data(next(batches).inputs)
            apply_architecture(built, base)
            return built

        parts = self.device, self.ranks, precision, strategy, build_model, optimizer
        return Components(config, self.task, info, *parts, base)

    @cached_property
    def starting_weights(self) -> WeightsFile | None:
        config = self.config
        if config.weights is None and config.is_pretrained:
            shape = config.dataset.channels or 3, *(config.dataset.size or ())
            return WeightsFile(published_weights(config.model.kind, config.model.name, shape))
        source = None if config.weights is None else read_weights(Path(config.weights))
        if source and source.config is None and config.is_pretrained and config.dataset.channels == 1:
            return replace(source, tensors=for_grey_images(source.tensors))
        return source

    @cached_property
    def teacher(self) -> WeightsFile | None:
        path = getattr(self.config.task, "teacher", None)
        if path is not None and not Path(path).exists():
            raise UserError(f"task.teacher={path} does not exist. Give the teacher's run folder or weights file.")
        return None if path is None else read_weights(Path(path))

    def _live_teacher(self, source: WeightsFile, info: DataInfo, precision: Precision) -> tuple[Teacher, float]:
        """With its FLOPs for a sample. Another tool's file is taken for weights of the run's own model."""
        theirs, builder = data_of_teacher(source, info), self
        section = (source.config or {}).get("model")
        if section and "_target_" not in section:
            others = {group: own for group, own in self.config.user_classes.items() if group != "model"}
            builder = Experiment(
                replace(self.config, model=group_settings("model", section), user_classes=others), self.ranks
            )
        elif section and "model" not in self._user:
            # Following the name would let a weights file choose code to run.
            raise UserError(f"The teacher is a {section['_target_']}, so this run's model= must be that class too.")
        model = builder.build_model(theirs, blank=True)
        try:
            apply_architecture(model, source.architecture)
            load_weights(model, source.tensors, replace_head=False)
        except UserError as error:
            raise UserError(f"task.teacher: {error}") from error
        cost = measure_cost(model, Classification(), theirs)
        log.info("Teacher: %s, %s parameters", self.config.task.teacher, f"{cost.params:,}")
        engine = Engine(model.eval(), device=self.device, precision=precision, ranks=self.ranks)
        stored = stored_description(info, self.config.dataset)
        return Teacher(engine, self.device.torch_device, source, info, stored), cost.train_flops / PASSES_PER_STEP

    def _pruned_shape(self, plain: nn.Module) -> dict[str, Any]:
        """That of `weights=`, if channels were removed from them, with a head for this run's classes."""
        architecture = self.starting_weights.architecture if self.starting_weights else {}
        if not architecture.get(PRUNED):
            return {}
        shapes = architecture.get("shapes", {})
        head = {name: [len(plain.get_parameter(name)), *shapes[name][1:]] for name in head_of(plain) if name in shapes}
        return combined(architecture, {"shapes": head})

    def schedule(self) -> Schedule:
        options, bound = self.config.scheduler, self._user.get("scheduler")
        if bound and isinstance(bound.func, type) and issubclass(bound.func, torch.optim.lr_scheduler.LRScheduler):
            if issubclass(bound.func, torch.optim.lr_scheduler.ReduceLROnPlateau):
                raise UserError("A scheduler must depend on progress alone, which ReduceLROnPlateau does not.")
            user_classes.require_arguments("scheduler", bound, positional=1)
            lr = self.config.optimizer.lr
            if "optimizer" in self._user:
                lr = self._optimizer_factory()([{"params": [torch.zeros(1, 1)]}]).param_groups[0]["lr"]
            return Schedule(options, torch_scheduler_curve(bound, lr or 1.0))
        return Schedule(options, self.build("scheduler", Callable))

    def _optimizer_factory(self, model: nn.Module | None = None) -> OptimizerFactory:
        if bound := self._user.get("optimizer"):
            user_classes.require_arguments("optimizer", bound, positional=1)
            if bound.func is torch.optim.LBFGS:
                raise UserError("LBFGS evaluates the loss several times a step, which the loop does not. Use another.")
            # torch refuses a mix of groups with names and without, which a class that adds its own would make.
            return lambda groups: bound([{key: it[key] for key in it if key != "param_names"} for it in groups])
        return self.build("optimizer", Callable, device=self.device, model=model)

    def _require_room_for_batch(self, info: DataInfo) -> None:
        """The system might grant the memory, and then kill the process as it filled it."""
        config = self.config
        samples = min(config.batch_size, max(info.train_samples, info.val_samples))
        samples = math.ceil(samples / config.accumulate / self.ranks.world_size)
        values = max(math.prod(info.shape_at(height)) for height in (None, config.dataset.train_size))
        if (needed := 4 * samples * values) > physical_memory():
            raise UserError(
                f"A batch of {samples:,} images of this size takes {needed / 2**30:,.1f} GiB, more than this machine "
                "has. Lower dataset.image_size or batch_size."
            )

    @cached_property
    def workers(self) -> int:
        cores, asked = self.ranks.cores, self.config.workers
        if asked is None:
            granted = max(1, container_cores() // self.ranks.local_world_size)
            return min(self.config.device.threads or cores, cores, granted, _MOST_AUTOMATIC_WORKERS)
        if asked > _MOST_WORKERS:
            raise UserError(f"workers={asked} is not valid: it must be at most {_MOST_WORKERS}, or null.")
        if asked > cores:
            log.info("workers=%d is more than this machine can use; running %d", asked, cores)
        return min(asked, cores)


def _has_imagenet_head(model: Trained | None) -> bool | None:
    """Whether a layer has 1,000 outputs that no other takes in. None unless these are weights without class names."""
    if not isinstance(model, WeightsFile) or model.classes:
        return None
    shapes = [tensor.shape for tensor in model.tensors.values() if tensor.ndim > 1]
    return sum(shape[0] == 1000 for shape in shapes) > sum(shape[1] == 1000 for shape in shapes)
