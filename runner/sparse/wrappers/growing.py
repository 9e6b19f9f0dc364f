"""Follows a user's loop through its schedule, and resizes the model as each stage begins."""

import bisect
import copy
import inspect
import itertools
import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from runner.errors import UserError
from runner.sparse.growth.cohorts import Cohorts
from runner.sparse.growth.in_place import AddGradient, Resizer, add_gradient
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.plan import GrowthPlan, stage_sizes
from runner.sparse.growth.pretrained import hint_of_training, sign_of_training
from runner.sparse.stages import Tensors
from runner.sparse.structure.architecture import saved_tensors
from runner.sparse.structure.trace import Inputs, scratch_copy
from runner.sparse.wrappers import copies, optimizers, parallel
from runner.sparse.wrappers.settings import Settings
from runner.sparse.wrappers.state_dicts import add_state, follow_state

log = logging.getLogger(__name__)

_RULES = ("grow_heads", "keep_stem")  # a saved state keeps those that its stages were planned by
_awaiting_a_step: "weakref.WeakSet[GrowingForward]" = weakref.WeakSet()


class GrowingForward:
    """Stands in for the model's `forward`, and resizes the model ahead of it when a stage begins."""

    # These also serve a model that was pickled whole without them.
    saves_by_key = False
    was_loaded = False  # with weights that did not say which stage they were from
    _settings = Settings(GrowthOptions(width_multiple=1, grow_heads=False, keep_stem=False))
    _rewarm_steps = 0.0
    _cohorts: Cohorts | None = None
    _groups: list[list[str | None]] | None = None  # as restored, for an optimizer that is yet to be built
    _is_under_ddp = False
    _is_ddp_stale = False

    def __init__(self, model: nn.Module, settings: Settings, optimizer: Optimizer | None = None) -> None:
        """Until `follow` is called, the model only takes the shape of the weights that it loads."""
        if "_growth" in vars(model):
            raise UserError("This model grows already. For width and depth together, give one wrapper both lists.")
        parallel.refuse_unfollowable(model)
        if optimizer is not None:
            optimizers.check_optimizer(model, optimizer)
        self._model, self._settings, self._kind = model, settings, settings.options.kind
        self._optimizer: Optimizer | None = None
        self._stage_starts: list[int] = []
        self._sizes = stage_sizes(settings.options, settings.options.stage_count or 0)
        self._own_forward = vars(model).get("forward")
        self._resizer = Resizer(model)
        self._steps, self._stage = 0, -1  # stage -1: still as the user built it
        self._architecture: dict[str, Any] = {}
        self._whole: nn.Module | None = None  # a copy of that model, on the CPU
        self._plan: GrowthPlan | None = None
        self.saves_by_key = optimizer is None or hasattr(model, "save_pretrained")
        self._take_place()
        model.register_state_dict_post_hook(add_state)
        model.register_load_state_dict_pre_hook(follow_state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._model.training and self._optimizer is not None:
            self._count_step(args, kwargs)
        if self._own_forward is not None:
            return self._own_forward(*args, **kwargs)
        return type(self._model).forward(self._model, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._own_forward or type(self._model).forward.__get__(self._model))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None, "_cohorts": None}  # they are made again when needed

    @property
    def has_begun(self) -> bool:
        return self._stage >= 0

    def follow(self, optimizer: Optimizer, steps_per_epoch: int) -> None:
        options = self._settings.options
        optimizers.check_optimizer(self._model, optimizer)
        self._resizer.follow(optimizer, self._groups)
        self._optimizer, self._groups = optimizer, None
        self._stage_starts = self._settings.stage_starts(steps_per_epoch)
        self._rewarm_steps = options.rewarm_epochs * steps_per_epoch if options.rewarm else 0.0
        self._take_place()

    def set_steps(self, steps: int) -> None:
        """For a loop that keeps the count itself."""
        self._steps = steps

    def absent_weights(self) -> dict[str, nn.Parameter]:
        return self._resizer.absent_weights()

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"kind": self._kind, "stages": len(self._sizes)}
        state |= {"stage": self._stage, "steps": self._steps}
        state |= {rule: getattr(self._settings.options, rule) for rule in _RULES}
        if self.saves_by_key and "absent" in self._architecture:
            state["groups"] = self._groups or self._resizer.groups()
        return copy.deepcopy(state | {"architecture": self._architecture})

    def restore(self, state: Mapping[str, Any]) -> None:
        if (state["kind"], state["stages"]) != (self._kind, len(self._sizes)):
            raise UserError(
                f"This state was saved under sparse_model_{state['kind']} with {state['stages']} stages. Wrap the "
                "model the same way to go on, or load it before wrapping to start again from its weights."
            )
        options = replace(self._settings.options, **{rule: state.get(rule, False) for rule in _RULES})
        if options != self._settings.options:
            self._settings, self._plan = replace(self._settings, options=options), None
        if state["architecture"] != self._architecture:
            shaped = scratch_copy(self._whole_model(), state["architecture"])
            with torch.inference_mode(False), torch.no_grad(), optimizers.released(self._model, self._optimizer):
                self._resizer.resize(state["architecture"], dict(saved_tensors(shaped)))
            self._is_ddp_stale = True
            self._is_under_ddp |= parallel.is_distributed()  # only a forward pass would tell for sure
        self._steps, self._stage, self._architecture = state["steps"], state["stage"], state["architecture"]
        self._groups, self._cohorts = state.get("groups"), None
        self._take_place()

    def _take_place(self) -> None:
        """A fully grown model gets its own `forward` back, so that it can be scripted and exported."""
        model, present = self._model, vars(self._model).get("forward")
        vars(model)["_growth"] = self
        if not self._is_grown and self._optimizer is not None:
            optimizers.reserve(model, self._optimizer)
        else:
            optimizers.release(model)
        if not self._is_grown or self._is_rewarming or (self._is_under_ddp and self._is_ddp_stale):
            if present is self._own_forward:  # anything else has been put around this object since
                model.forward = self
            return
        if present is self:
            del model.forward
            if self._own_forward is not None:
                model.forward = self._own_forward
        self._whole = self._plan = None

    @property
    def _is_grown(self) -> bool:
        return self._stage + 1 == len(self._sizes)

    @property
    def _steps_in_stage(self) -> int:
        return self._steps - self._stage_starts[self._stage]

    @property
    def _is_rewarming(self) -> bool:
        return self._stage > 0 and self._rewarm_steps > 0 and self._steps_in_stage + 1 < self._rewarm_steps

    @torch.compiler.disable
    def _count_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch._C._current_graph_task_id() != -1:
            return  # activation checkpointing is repeating a forward pass
        ddp, inputs = parallel.running_ddp(), Inputs(args, kwargs)
        before = self._stage, self._is_ddp_stale, self._cohorts
        with torch.inference_mode(False), torch.no_grad(), optimizers.without_apex_casts():
            if self._stage < 0:
                self._begin(inputs)
            due = bisect.bisect_right(self._stage_starts, self._steps) - 1
            while self._stage < due and optimizers.can_resize(self._optimizer):
                self._enter_next_stage(inputs, ddp)
            self._prepare_rewarming(inputs)
        if ddp is not None:
            self._is_under_ddp = True
            if self._is_ddp_stale:
                parallel.check_ddp(ddp)
                parallel.rebuild(ddp)
                self._is_ddp_stale = False
        if before != (self._stage, self._is_ddp_stale, self._cohorts):
            self._take_place()
        if self._settings.count == "forward":
            self._steps += 1
        if self._settings.count == "optimizer" or self._cohorts is not None:
            _watch_all_optimizers()
            _awaiting_a_step.add(self)

    def after_step_of(self, optimizer: Optimizer) -> None:
        # Optimizers that wrap another share its groups.
        if self._optimizer is None or optimizer.param_groups[0] is not self._optimizer.param_groups[0]:
            return
        _awaiting_a_step.discard(self)
        # GradScaler calls a fused optimizer even after an overflow, and leaves the skipping to it.
        if self._settings.count == "optimizer" and not getattr(optimizer, "found_inf", False):
            self._steps += 1
        if self._cohorts is not None:
            with torch.no_grad():
                self._cohorts.after_step(self._steps_in_stage)

    def _begin(self, inputs: Inputs) -> None:
        """Whole weights that have trained are a finished growth being resumed, or must not be cut down unasked."""
        assert self._optimizer is not None
        has_stepped = any(state and state.get("step", 1) for state in self._optimizer.state.values())
        if self.was_loaded and (self._steps or has_stepped):
            if self._steps < self._stage_starts[-1]:
                log.warning("The loaded weights are whole and have been trained, so training goes on at full size.")
                self._steps = self._stage_starts[-1] + int(self._rewarm_steps)
            self._stage = len(self._sizes) - 1
        elif not self._settings.options.shrink_trained:
            cut = self._planned(inputs).cut_tensors(self._sizes[0])
            if sign := sign_of_training(self._model, cut):
                raise UserError(
                    f"This model has been trained ({sign}), and the first stage would discard most of that. Wrap a "
                    "newly initialised one; to resume, call restore_growth first. shrink_trained=True goes ahead."
                )
            if has_stepped or self.was_loaded:
                log.warning("Shrinking a model that has trained already. To resume instead, call restore_growth first.")
            elif hint := hint_of_training(self._model, cut):
                log.warning("Shrinking a model that may have been trained: %s. Most of its weights are lost.", hint)

    def _enter_next_stage(self, inputs: Inputs, ddp: DistributedDataParallel | None) -> None:
        model, optimizer, stage = self._model, self._optimizer, self._stage + 1
        assert optimizer is not None
        parallel.refuse_unfollowable(model)
        parallel.check_ddp(ddp)
        if stage == 0:
            optimizers.check_optimizer(model, optimizer)
        plan, size, old = self._planned(inputs), self._sizes[stage], _on_cpu(model, optimizer)
        architecture, widening = plan.architecture(size), None
        if stage == 0:
            weights = plan.shrink(old, size)
        else:
            before = self._sizes[stage - 1]
            weights = plan.grow(old, before, size, _on_cpu(self._whole_model()))
            widening = plan.widening(before, size)
            if architecture != self._architecture:
                plan.report_change(old, before, weights, size)
        add_late: AddGradient = add_gradient
        if ddp is not None:
            add_late = partial(parallel.add_after_reduction, ddp.process_group)
            names = [name for name, _ in self._whole_model().named_parameters(remove_duplicate=False)]
            weights |= {name: weights[name].clone() for name in names if name in weights}
            parallel.take_first_ranks(ddp, (weights[name] for name in names if name in weights))
        with optimizers.carried(model, optimizer, weights, widening):
            self._resizer.resize(architecture, weights, widening, add_late)
        self._stage, self._architecture, self._cohorts, self._is_ddp_stale = stage, architecture, None, True
        count = sum(parameter.numel() for parameter in model.parameters())
        log.info("Stage %d from step %d: %s parameters", stage, self._steps, f"{count:,}")

    def _prepare_rewarming(self, inputs: Inputs) -> None:
        """Here and not just before the step, which may be the very call that runs this forward pass as its closure."""
        if not self._is_rewarming:
            self._cohorts = None
            return
        if self._cohorts is None:
            trained = optimizers.trained_tensors(self._model, self._optimizer)
            before, after = self._sizes[self._stage - 1 : self._stage + 1]
            self._cohorts = Cohorts(self._planned(inputs), [before], after, trained, self._rewarm_steps)
        self._cohorts.before_step(self._steps_in_stage + 1)

    def _planned(self, inputs: Inputs) -> GrowthPlan:
        """On the CPU. A plan that needs the device is made anew each time, so that its copy does not stay there."""
        if self._plan is not None:
            return self._plan
        whole, device = self._whole_model(), next(self._model.parameters()).device
        try:
            self._plan = self._plan_for(*copies.for_the_cpu(whole, inputs))
            return self._plan
        except UserError as error:
            # A restored state may have been planned on the device, and fit only that plan.
            if not (error.__cause__ or self.has_begun):
                raise
            if device.type != "cpu":
                log.warning("Planning the growth on %s, as a copy on the CPU would not do. %s", device, error)
        plan = self._plan_for(*copies.for_the_device(whole, inputs, device))  # on the CPU: in the model's own precision
        self._plan = plan if device.type == "cpu" else None
        return plan

    def _plan_for(self, model: nn.Module, inputs: Inputs) -> GrowthPlan:
        plan = GrowthPlan(model, inputs, self._sizes, self._settings.options)
        plan.refuse_if_nothing_shrinks(self._sizes[0], type(model).__name__)
        stages = [plan.architecture(size) for size in self._sizes]
        if self.has_begun and _layout(stages[self._stage]) != _layout(self._architecture):
            raise UserError(
                f"The restored model has other sizes than stage {self._stage} of this schedule. Wrap it with the "
                "widths, depths and width_multiple that it was saved under."
            )
        for stage, (one, other) in enumerate(itertools.pairwise(stages)):
            if one == other and not self.has_begun:
                log.warning(
                    "Stages %d and %d come out the same size: the model has too few blocks or channels to part them.",
                    *(stage, stage + 1),
                )
        return plan

    def _whole_model(self) -> nn.Module:
        if self._whole is None or (self._stage < 0 and self._plan is None):
            self._whole = copies.plain_copy(self._model, self._own_forward)
        return self._whole


@cache
def _watch_all_optimizers() -> None:
    """A hook on the optimizer itself would not survive pickling."""
    register_optimizer_step_post_hook(_after_step)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for growth in list(_awaiting_a_step):
        growth.after_step_of(optimizer)


def _layout(architecture: dict[str, Any]) -> list[Any]:
    return [architecture.get("shapes"), architecture.get("absent")]


def _on_cpu(model: nn.Module, optimizer: Optimizer | None = None) -> Tensors:
    masters = optimizers.master_weights(optimizer)
    return {name: masters.get(tensor, tensor).detach().cpu() for name, tensor in saved_tensors(model)}
