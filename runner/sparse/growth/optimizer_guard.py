"""Refuses the optimizers that would go on updating tensors that growth has replaced."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from runner.errors import UserError
from runner.sparse.growth.flat_optimizers import is_flat, master_weights

_owners = WeakIdKeyDictionary()  # parameter -> the optimizer that growth keeps up to date


def check_optimizer(model: nn.Module, optimizer: Optimizer) -> None:
    kind = type(optimizer).__name__
    is_unknown_fused = getattr(optimizer, "is_fused_optimizer", False) and not is_flat(optimizer)
    if is_unknown_fused or isinstance(optimizer, torch.optim.LBFGS) or kind == "ZeroRedundancyOptimizer":
        raise UserError(
            f"{kind} flattens or divides its parameters once, so it cannot follow growth. Use torch's SGD or Adam, or "
            "a fused optimizer of torch_npu or Apex."
        )
    if getattr(optimizer, "combine_ddp", False):
        raise UserError("Apex's combine_ddp cannot follow growth. Use torch's DistributedDataParallel.")
    trained = {*master_weights(optimizer), *(each for group in optimizer.param_groups for each in group["params"])}
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise UserError(f"{name} is a {type(parameter).__name__}, which cannot be resized. Use a plain model.")
        if parameter.requires_grad and parameter not in trained:
            raise UserError(
                f"The optimizer does not hold {name}, so whatever trains it could not follow growth. Put it in this "
                "optimizer, or freeze it with requires_grad_(False). For master weights, use torch.autocast "
                "or Apex's O2 instead, or python -m runner amp=O2."
            )


def reserve(model: nn.Module, optimizer: Optimizer) -> None:
    """Makes it an error for any other optimizer to step the model's present parameters."""
    _watch_all_optimizers()
    _owners.update({parameter: weakref.ref(optimizer) for parameter in model.parameters()})


def release(model: nn.Module) -> None:
    for parameter in model.parameters():
        _owners.pop(parameter, None)


@cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_strangers)


@torch.compiler.disable
def _refuse_strangers(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups if _owners else ():
        owner = next((_owners[parameter]() for parameter in group["params"] if parameter in _owners), None)
        # Optimizers that wrap another, such as Lookahead, share its groups.
        if owner is not None and not any(group is own for own in owner.param_groups):
            raise UserError(
                f"This {type(optimizer).__name__} is not the optimizer that the growing model was wrapped with, so it "
                "cannot follow growth. Build the optimizer first, and pass that one to the wrapper."
            )
