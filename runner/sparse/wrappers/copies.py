"""The copies of a user's model that growth plans on. On the CPU, the device's own operators do not matter."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.sparse.structure.trace import Inputs, copy_of, record, scratch_copy
from runner.utils.torch_private import BatchNorm, tree_leaves

CPU = torch.device("cpu")


def plain_copy(model: nn.Module, own_forward: Callable[..., Any] | None) -> nn.Module:
    """With its weights on the CPU, and without the growth or the casts that stand in for its `forward`."""
    forwards = [vars(model).get(key) for key in ("forward", "_original_forward", "_growth")]
    whole = _copy(model, _registered(model), lambda tensor: tensor.to(CPU, copy=True), {id(it): it for it in forwards})
    vars(whole).pop("forward", None)
    vars(whole).pop("_original_forward", None)
    vars(whole)["_growth"] = None
    if own_forward is not None and _belongs_to(model, own_forward):
        whole.forward = copy.deepcopy(own_forward, {id(model): whole})
    return whole


def for_the_cpu(whole: nn.Module, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    """Both in float32 or wider, with whatever else the model holds on a device."""

    def moved(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to(CPU, torch.float32 if is_half else tensor.dtype)

    held = [leaf for module in whole.modules() for leaf in tree_leaves(vars(module))]
    model = _copy(whole, held, moved, {id(leaf): CPU for leaf in held if isinstance(leaf, torch.device)})
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.__class__ = _UnsyncedBatchNorm  # type: ignore[assignment]
    return model, _two_samples(model, inputs.map(moved))


def for_the_device(whole: nn.Module, inputs: Inputs, device: torch.device) -> tuple[nn.Module, Inputs]:
    model = _copy(whole, _registered(whole), lambda tensor: tensor.to(device), {})
    if torch.is_autocast_enabled("cpu"):  # which a trace turns off
        model.forward = functools.partial(_under_autocast, torch.get_autocast_dtype("cpu"), model.forward)
    return model, _two_samples(model, inputs)


def _under_autocast(dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", dtype):
        return forward(*args, **kwargs)


class _UnsyncedBatchNorm(BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        """As SyncBatchNorm does, it takes any number of dimensions."""


def _two_samples(model: nn.Module, inputs: Inputs) -> Inputs:
    """A trace keeps every activation, so a whole batch is used only where the model takes no less."""
    leaves = tree_leaves((inputs.args, inputs.kwargs))
    leading = next((leaf.shape[:1] for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), None)

    def cut(tensor: Tensor) -> Tensor:
        return (tensor[:2] if tensor.shape[:1] == leading else tensor).detach().clone()

    few = inputs.map(cut)
    return inputs if record(scratch_copy(model), few, training=True, operators=False).error else few


def _belongs_to(model: nn.Module, forward: Any) -> bool:
    """Whether a copy of it would run on the model's copy. A closure, as Apex's casts are, would run the original."""
    if inspect.ismethod(forward):
        return inspect.unwrap(forward.__func__) is not inspect.unwrap(type(model).forward)
    return isinstance(forward, functools.partial) or (callable(forward) and not hasattr(forward, "__name__"))


def _copy(model: nn.Module, held: list[Any], move: Callable[[Tensor], Tensor], replaced: dict[int, Any]) -> nn.Module:
    """With the tensors among `held` moved, and the objects in `replaced` swapped, by their ids."""
    for tensor in (each for each in held if isinstance(each, Tensor)):
        moved = move(tensor.detach())
        replaced[id(tensor)] = nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
    process_groups = [module.process_group for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]
    return copy_of(model, process_groups, replaced)


def _registered(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
