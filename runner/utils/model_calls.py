"""Calling a model: how it takes its inputs, which output counts, and how its FLOPs are counted."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from runner.errors import UserError

ModelInputs = Tensor | dict[str, Tensor]


def as_arguments(inputs: ModelInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})


def call(model: Callable[..., Any], inputs: ModelInputs) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def each_tensor(function: Callable[[Tensor], Any], inputs: ModelInputs) -> Any:
    return {name: function(tensor) for name, tensor in inputs.items()} if isinstance(inputs, dict) else function(inputs)


def logits_of(output: Any) -> Tensor:
    """The one named `logits` or `out`, or else the first."""
    while not isinstance(output, Tensor):
        if dataclasses.is_dataclass(output):
            output = vars(output)
        if isinstance(output, Mapping) and output:
            output = output[next((key for key in ("logits", "out") if key in output), next(iter(output)))]
        elif isinstance(output, tuple | list) and output:
            output = getattr(output, "logits", output[0])
        else:
            raise UserError(f"The model returns {type(output).__name__}. Return the logits, alone or as `logits`.")
    return output


PASSES_PER_STEP = 3  # the forward pass, and a backward pass of twice its cost


@contextmanager
def counting_flops() -> Iterator[FlopCounterMode]:
    """A multiply-add counts as two. The random generator is left as it was."""
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _conv_backward})
    # The counter sees attention only in its plain form, and only with gradients on.
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        yield counter


def _conv_backward(outputs: torch.Size, inputs: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Each of its two gradients costs a forward pass. torch's own count overlooks groups."""
    is_transposed, is_wanted = rest[4], rest[7]
    batch, _channels, *places = inputs if is_transposed else outputs
    return 2 * batch * math.prod([*places, *weight]) * sum(is_wanted[:2])
