"""Lets a model that hard-codes an accelerator run on the CPU, where its cost and structure are measured."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.utils.torch_private import tree_map

_ACCELERATOR = re.compile(r"(cuda|npu)(:\d+)?")


def allow_cpu_inputs(model: nn.Module) -> None:
    """Given an input on the CPU, `model` then keeps every tensor there, whatever device its code names."""
    model.register_forward_pre_hook(_enter)
    model.register_forward_hook(_leave, always_call=True)


class _StayOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("cuda", "npu"):
            return args[0].cpu()
        args, kwargs = tree_map(_on_cpu, (args, kwargs or {}))
        return func(*args, **kwargs)


_MODE = _StayOnCpu()


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cpu() if _ACCELERATOR.fullmatch(value.device.type) else value
    return "cpu" if isinstance(value, str | torch.device) and _ACCELERATOR.fullmatch(str(value)) else value


def _is_probe(inputs: tuple[Any, ...]) -> bool:
    return not torch.compiler.is_compiling() and any(isinstance(each, Tensor) and each.is_cpu for each in inputs)


def _enter(_model: nn.Module, inputs: tuple[Any, ...]) -> None:
    if _is_probe(inputs):
        _MODE.__enter__()


def _leave(_model: nn.Module, inputs: tuple[Any, ...], _output: Any) -> None:
    if _is_probe(inputs):
        _MODE.__exit__(None, None, None)
