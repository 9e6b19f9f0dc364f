"""The copies of a user's model that growth plans on. On the CPU, the device's own operators do not matter."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from runner.sparse.structure.trace import Inputs, copy_of, record, spare_copy
from runner.utils.torch_private import BatchNorm, tree_leaves, tree_map_only

CPU = torch.device("cpu")


def plain_copy(model: nn.Module, own_forward: Callable[..., Any] | None) -> nn.Module:
    """With its weights on the CPU, and without the growth or the casts that stand in for its `forward`."""
    stand_ins = [vars(model).get(key) for key in ("forward", "_original_forward", "_growth")]
    on_cpu = {id(tensor): _like(tensor, tensor.detach().to(CPU, copy=True)) for tensor in _registered(model)}
    whole = copy_of(model, [*stand_ins, *_process_groups(model)], on_cpu)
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
        return tensor.detach().to(CPU, torch.float32 if is_half else tensor.dtype)

    held = [leaf for module in whole.modules() for leaf in tree_leaves(vars(module))]
    replaced: dict[int, Any] = {id(leaf): _like(leaf, moved(leaf)) for leaf in held if isinstance(leaf, Tensor)}
    replaced |= {id(leaf): CPU for leaf in held if isinstance(leaf, torch.device)}
    model = copy_of(whole, list(_process_groups(whole)), replaced)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.__class__ = _UnsyncedBatchNorm  # type: ignore[assignment]
    return model, _two_samples(model, Inputs(*tree_map_only(Tensor, moved, (inputs.args, inputs.kwargs))))


def for_the_device(whole: nn.Module, inputs: Inputs, device: torch.device) -> tuple[nn.Module, Inputs]:
    replaced = {id(tensor): _like(tensor, tensor.detach().to(device)) for tensor in _registered(whole)}
    model = copy_of(whole, list(_process_groups(whole)), replaced)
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
    both = (inputs.args, inputs.kwargs)
    leading = next((leaf.shape[:1] for leaf in tree_leaves(both) if isinstance(leaf, Tensor) and leaf.ndim), None)

    def cut(tensor: Tensor) -> Tensor:
        return (tensor[:2] if tensor.shape[:1] == leading else tensor).detach().clone()

    few = Inputs(*tree_map_only(Tensor, cut, both))
    return inputs if record(spare_copy(model), few, training=True, operators=False).error else few


def _belongs_to(model: nn.Module, forward: Any) -> bool:
    """Whether a copy of it would run on the model's copy. A closure, as Apex's casts are, would run the original."""
    if inspect.ismethod(forward):
        return inspect.unwrap(forward.__func__) is not inspect.unwrap(type(model).forward)
    return isinstance(forward, functools.partial) or (callable(forward) and not hasattr(forward, "__name__"))


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _registered(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _process_groups(model: nn.Module) -> Iterator[Any]:
    return (module.process_group for module in model.modules() if isinstance(module, nn.SyncBatchNorm))
