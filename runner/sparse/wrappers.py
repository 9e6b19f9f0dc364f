"""Growth in a user's own loop, with the interface of msModelSlim's `sparse_model_width` and `sparse_model_depth`."""

import bisect
import copy
import itertools
import logging
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from runner.errors import UserError
from runner.sparse.growth.in_place import Resizer
from runner.sparse.growth.optimizer_guard import check_optimizer, release, reserve
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.plan import GrowthPlan, Size
from runner.sparse.stages import Tensors
from runner.sparse.structure.architecture import apply_architecture, saved_tensors
from runner.sparse.structure.trace import Inputs, copy_of, record, spare_copy
from runner.torch_private import tree_leaves, tree_map_only

log = logging.getLogger(__name__)
Model = TypeVar("Model", bound=nn.Module)

_NO_DDP = (
    "DistributedDataParallel keeps the parameters it was built with, so it cannot follow growth. "
    "Train on one device, or through the runner, which rebuilds it at each stage: python -m runner devices=N."
)


def sparse_model_width(
    model: Model, optimizer: Optimizer, steps_per_epoch: int, epochs_each_stage: Sequence[int]
) -> Model:
    """Makes `model` start narrow and double in width after each stage, and returns it.

    `epochs_each_stage=[10, 20, -1]` trains a quarter of the channels for 10 epochs, half for 20, and all from then
    on. Each forward pass in training mode is a step, and the first one shrinks the model.
    """
    return _wrap(model, optimizer, steps_per_epoch, epochs_each_stage, "width")


def sparse_model_depth(
    model: Model, optimizer: Optimizer, steps_per_epoch: int, epochs_each_stage: Sequence[int]
) -> Model:
    """As `sparse_model_width`, with a share of each run of repeated blocks in place of a share of the channels."""
    return _wrap(model, optimizer, steps_per_epoch, epochs_each_stage, "depth")


def growth_state(model: nn.Module) -> dict[str, Any]:
    """Where a wrapped model is in its schedule, as plain values. Its `state_dict()` carries this too, as metadata."""
    return _growth_of(model).state()


def restore_growth(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Gives a wrapped model the shape it had at `growth_state`. Load its weights and optimizer state next."""
    _growth_of(model).restore(state)


class _GrowingForward:
    """Stands in for the model's `forward`, and resizes the model ahead of it when a stage begins."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, kind: str, stage_starts: list[int]) -> None:
        self._model, self._optimizer, self._kind, self._stage_starts = model, optimizer, kind, stage_starts
        self._sizes = [Size(**{kind: 0.5**halvings}) for halvings in reversed(range(len(stage_starts)))]
        self._own_forward = vars(model).get("forward")
        self._resizer = Resizer(model, optimizer)
        self._steps, self._stage = 0, -1  # stage -1: still as the user built it
        self._architecture: dict[str, Any] = {}
        self._whole: nn.Module | None = None  # a copy of that model, on the CPU
        self._plan: GrowthPlan | None = None
        self._take_place()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._model.training:
            self._count_step(args, kwargs)
        if self._own_forward is not None:
            return self._own_forward(*args, **kwargs)
        return type(self._model).forward(self._model, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None}  # it is made again when needed

    def state(self) -> dict[str, Any]:
        stages = {"kind": self._kind, "stages": len(self._sizes), "stage": self._stage}
        return {**stages, "steps": self._steps, "architecture": copy.deepcopy(self._architecture)}

    def restore(self, state: Mapping[str, Any]) -> None:
        if (state["kind"], state["stages"]) != (self._kind, len(self._sizes)):
            raise UserError(
                f"This state was saved under sparse_model_{state['kind']} with {state['stages']} stages. Wrap the "
                "model the same way to go on, or load it before wrapping to start again from its weights."
            )
        if state["architecture"] != self._architecture:
            shaped = spare_copy(self._whole_model())
            apply_architecture(shaped, state["architecture"])
            with torch.no_grad():
                self._resizer.resize(state["architecture"], shaped.state_dict())
        self._steps, self._stage, self._architecture = state["steps"], state["stage"], state["architecture"]
        self._take_place()

    def _take_place(self) -> None:
        """A fully grown model gets its own `forward` back, so that it can be scripted and exported."""
        vars(self._model)["_growth"] = self
        if self._stage + 1 < len(self._sizes):
            self._model.forward = self
            reserve(self._model, self._optimizer)
            return
        vars(self._model).pop("forward", None)
        if self._own_forward is not None:
            self._model.forward = self._own_forward
        self._whole = self._plan = None
        release(self._model)

    @torch.compiler.disable
    def _count_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch._C._current_graph_task_id() != -1:
            return  # activation checkpointing is repeating a forward pass
        if DistributedDataParallel._get_active_ddp_module() is not None:
            raise UserError(_NO_DDP)
        while self._stage < bisect.bisect_right(self._stage_starts, self._steps) - 1:
            with torch.inference_mode(False), torch.no_grad():
                self._enter_next_stage(Inputs(args, kwargs))
        self._steps += 1

    def _enter_next_stage(self, inputs: Inputs) -> None:
        stage = self._stage + 1
        plan = self._plan = self._plan or self._make_plan(inputs)
        size = self._sizes[stage]
        architecture = plan.architecture(size)
        if stage == 0:
            check_optimizer(self._model, self._optimizer)
            if any(state and state.get("step", 1) for state in self._optimizer.state.values()):
                log.warning("Shrinking a model that has trained already. To resume instead, call restore_growth first.")
            self._resizer.resize(architecture, plan.shrink(_on_cpu(self._model), size))
        else:
            before = self._sizes[stage - 1]
            weights = plan.grow(_on_cpu(self._model), before, size, _on_cpu(self._whole_model()))
            self._resizer.resize(architecture, weights, plan.widening(before, size))
        self._stage, self._architecture = stage, architecture
        self._take_place()
        count = sum(parameter.numel() for parameter in self._model.parameters())
        log.info("Stage %d from step %d: %s parameters", stage, self._steps, f"{count:,}")

    def _make_plan(self, inputs: Inputs) -> GrowthPlan:
        whole = self._whole_model().to(next(self._model.parameters()).device)
        try:
            plan = GrowthPlan(whole, _two_samples(whole, inputs), self._sizes, init=GrowthOptions.init)
        finally:
            whole.cpu()
        plan.refuse_if_nothing_shrinks(self._sizes[0])
        return plan

    def _whole_model(self) -> nn.Module:
        if self._whole is None or self._stage < 0:
            self._whole = copy_of(self._model, shared=[self]).cpu()
            vars(self._whole).pop("forward", None)
            vars(self._whole)["_growth"] = None
            if self._own_forward is not None:
                self._whole.forward = copy.deepcopy(self._own_forward, {id(self._model): self._whole})
        return self._whole


def _wrap(model: Model, optimizer: Optimizer, steps_per_epoch: Any, epochs_each_stage: Any, kind: str) -> Model:
    for name, value, types, wanted in (
        ("model", model, nn.Module, "a torch.nn.Module"),
        ("optimizer", optimizer, Optimizer, "a torch.optim.Optimizer"),
        ("steps_per_epoch", steps_per_epoch, Integral, "an int"),
        ("epochs_each_stage", epochs_each_stage, list | tuple, "a list or tuple"),
    ):
        if not isinstance(value, types) or isinstance(value, bool):
            raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}.")
    if any(not isinstance(epochs, Integral) or isinstance(epochs, bool) for epochs in epochs_each_stage):
        raise TypeError(f"epochs_each_stage must hold ints, not {epochs_each_stage}.")
    if steps_per_epoch < 1:
        raise UserError(f"steps_per_epoch must be 1 or more, not {steps_per_epoch}.")
    if len(epochs_each_stage) < 2 or min(epochs_each_stage[:-1]) < 1 or epochs_each_stage[-1] < -1:
        raise UserError(
            f"epochs_each_stage={list(epochs_each_stage)} needs two or more entries of 1 or more; the last may be -1."
        )
    if isinstance(model, DistributedDataParallel):
        raise UserError(_NO_DDP)
    if isinstance(model, nn.DataParallel):
        raise UserError("DataParallel copies the model in each pass, so it cannot follow growth. Use one device.")
    inner = _uncompiled(model)
    if "_growth" in vars(inner):
        raise UserError("This model grows already. For width and depth together, use python -m runner sparse=compound.")
    check_optimizer(inner, optimizer)
    starts = [int(steps_per_epoch * epochs) for epochs in itertools.accumulate(epochs_each_stage[:-1], initial=0)]
    _GrowingForward(inner, optimizer, kind, starts)
    inner.register_state_dict_post_hook(_add_state)
    inner.register_load_state_dict_pre_hook(_follow_state)
    return model


def _add_state(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    if growth := vars(module).get("_growth"):
        metadata["growth"] = growth.state()


def _follow_state(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if "growth" in metadata and (growth := vars(module).get("_growth")):
        growth.restore(metadata["growth"])


def _growth_of(model: nn.Module) -> _GrowingForward:
    growth = vars(_uncompiled(model)).get("_growth")
    if growth is None:
        raise UserError("This model does not grow. Pass it to sparse_model_width or sparse_model_depth first.")
    return growth


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _on_cpu(model: nn.Module) -> Tensors:
    return {name: tensor.detach().cpu() for name, tensor in saved_tensors(model)}


def _two_samples(model: nn.Module, inputs: Inputs) -> Inputs:
    """A trace keeps every activation, so a whole batch is used only where the model takes no less."""
    both = (inputs.args, inputs.kwargs)
    leading = next((leaf.shape[:1] for leaf in tree_leaves(both) if isinstance(leaf, Tensor) and leaf.ndim), None)
    few = Inputs(*tree_map_only(Tensor, lambda tensor: tensor[:2] if tensor.shape[:1] == leading else tensor, both))
    return inputs if record(spare_copy(model), few, training=True, operators=False).error else few
