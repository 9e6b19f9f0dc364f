"""Refuses the optimizers that cannot follow growth, and takes torch_npu's fused ones and Apex's through a resize.

Those keep parameters, gradients and state in flat buffers, and Apex's O2 trains fp32 masters in the model's place.
Each is returned to how it was before its first step, with its state kept, and then gathers the new tensors itself.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from runner.errors import UserError
from runner.sparse.growth.widening import Widening
from runner.sparse.stages import Tensors
from runner.sparse.structure.resizing import DIRECTIONS

_TORCH_NPU_FLAGS = ("is_params_grads_combined", "is_states_combined", "is_grads_masks_combined")
_owners = WeakIdKeyDictionary()  # parameter -> the optimizer that growth keeps up to date


def is_flat(optimizer: Optimizer | None) -> bool:
    return _stash(optimizer) is not None or hasattr(optimizer, _TORCH_NPU_FLAGS[0])


def can_resize(optimizer: Optimizer | None) -> bool:
    """Not while Apex's `delay_unscale` has left gradients scaled."""
    return not getattr(_stash(optimizer), "params_have_scaled_gradients", False)


def master_weights(optimizer: Optimizer | None) -> dict[Tensor, Tensor]:
    """By the model's half-precision parameter."""
    stash = _stash(optimizer)
    if stash is None or not stash.lazy_init_called or not hasattr(stash, "fp32_from_fp16_groups"):
        return {}
    groups = zip(stash.fp16_groups, stash.fp32_from_fp16_groups, strict=True)
    return {half: master for halves, masters in groups for half, master in zip(halves, masters, strict=True)}


def trained_tensors(model: nn.Module, optimizer: Any) -> Tensors:
    """What the optimizer updates, by the model's names."""
    if _stash(optimizer) is not None:
        optimizer._amp_lazy_init()
    masters = master_weights(optimizer)
    return {name: masters.get(parameter, parameter) for name, parameter in model.named_parameters()}


@contextmanager
def released(model: nn.Module, optimizer: Any) -> Iterator[None]:
    """Within it, the optimizer holds the model's own parameters. Their gradients are dropped."""
    if not is_flat(optimizer):
        yield
        return
    halves = {master: half for half, master in master_weights(optimizer).items()}
    for group in optimizer.param_groups:
        group["params"][:] = [halves.get(parameter, parameter) for parameter in group["params"]]
    # A flat buffer owns the memory of its parts, and is about to go.
    for parameter in {*model.parameters(), *(each for group in optimizer.param_groups for each in group["params"])}:
        parameter.data, parameter.grad = parameter.data.clone(), None  # Apex makes `zero_grad` keep gradients
    for parameter in list(optimizer.state):
        values = optimizer.state.pop(parameter).items()
        copied = {key: value.clone() if isinstance(value, Tensor) else value for key, value in values}
        optimizer.state[halves.get(parameter, parameter)] = copied
    if (stash := _stash(optimizer)) is not None:
        stash.lazy_init_called = False
        if hasattr(optimizer, "_reset_all_combine_flags"):  # only Ascend's Apex flattens
            optimizer._reset_all_combine_flags()
    for flag in _TORCH_NPU_FLAGS:
        if hasattr(optimizer, flag):
            setattr(optimizer, flag, False)
    yield
    if any(getattr(optimizer, flag, False) for flag in ("is_fused_optimizer", "is_npu_fused_optimizer")):
        for group in optimizer.param_groups:
            _complete_state(group["params"], optimizer.state)


@contextmanager
def carried(model: nn.Module, optimizer: Any, weights: Tensors, widening: Widening | None) -> Iterator[None]:
    """Around a resize to `weights`, which the masters take unrounded. Gradients in flight go on."""
    if not is_flat(optimizer):
        yield
        return
    before = trained_tensors(model, optimizer)
    gradients = {name: each.grad.to("cpu", copy=True) for name, each in before.items() if each.grad is not None}
    with released(model, optimizer):
        yield
    trained = trained_tensors(model, optimizer)
    for name, tensor in trained.items():
        tensor.data.copy_(weights[name])
    if not any(gradient.any() for gradient in gradients.values()):
        return
    # Only what has a gradient gets gathered, so the new blocks need one too.
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (name in gradients or name not in before):
            parameter.grad, trained[name].grad = torch.zeros_like(parameter), torch.zeros_like(trained[name])
    if hasattr(optimizer, "_amp_combined_init"):
        optimizer._amp_combined_init()  # left to the next backward pass, it would zero them
    for name, gradient in gradients.items():
        gradient = widening.padded(name, gradient, 0.0) if widening else gradient
        if name in trained and (target := trained[name].grad) is not None and target.shape == gradient.shape:
            target.copy_(gradient)


@contextmanager
def without_apex_casts() -> Iterator[None]:
    """Apex's O1 patches torch's functions with a cache of casts, which fails on a CPU parameter's second use."""
    amp: Any = sys.modules.get("apex.amp")
    handle = amp and getattr(amp._amp_state, "handle", None)
    with ExitStack() as stack:
        if handle and handle.is_active():
            (disabled := amp.disable_casts()).__enter__()
            stack.callback(disabled.__exit__, None, None, None)  # shown an error, it would leave the casts off
        yield


def _complete_state(parameters: list[Tensor], state: dict[Tensor, dict[str, Any]]) -> None:
    """One step count, and one flag for having momentum, serve a whole group. So all of it must have state."""
    known = [state[parameter] for parameter in parameters if state.get(parameter)]
    for parameter in parameters:
        if known and parameter.requires_grad and not state.get(parameter):
            state[parameter] = {key: _starting_value(key, known, parameter) for key in known[0]}


def _starting_value(key: str, known: list[dict[str, Any]], parameter: Tensor) -> Any:
    first = known[0][key]
    if not isinstance(first, Tensor) or not first.ndim:
        return first.clone() if isinstance(first, Tensor) else first
    # So late in the count, Adam would no longer correct for squared gradients that start at zero.
    typical = 0.0 if key in DIRECTIONS else sum(float(values[key].mean()) for values in known) / len(known)
    return torch.full(parameter.shape, typical, dtype=first.dtype, device=first.device)


def _stash(optimizer: Optimizer | None) -> Any:
    return getattr(optimizer, "_amp_stash", None)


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
