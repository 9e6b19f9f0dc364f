"""The form that every exported graph has: tensors in, logits out, at any batch size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.utils.model_calls import ModelInputs, each_tensor, logits_of

_TOLERANCE = 1e-3  # of the largest logit
ONE_TENSOR = "A graph gives one tensor. Let the task's `outputs` pick out the one that it scores."

Runtime = Callable[[ModelInputs], Tensor]  # from a batch to its logits


@dataclass(frozen=True)
class Signature:
    """What goes into a graph and what comes out."""

    example: ModelInputs  # a batch of three
    name: str = "images"  # of an input that is one tensor; a dictionary's keep their keys
    select: Callable[[Any], Any] = logits_of

    def probe(self, samples: int) -> ModelInputs:
        """Up to three samples, with noise for the example's floats, on which a wrong graph would show."""
        generator = torch.Generator().manual_seed(0)

        def filled(tensor: Tensor) -> Tensor:
            whole = torch.randn(tensor.shape, generator=generator) if tensor.is_floating_point() else tensor
            return whole[:samples].clone()

        return each_tensor(filled, self.example)

    def named(self, inputs: ModelInputs) -> dict[str, Tensor]:
        return inputs if isinstance(inputs, dict) else {self.name: inputs}

    def logits(self, returned: Any) -> Tensor:
        return logits_of(self.select(returned))


def compare(actual: Tensor, expected: Tensor) -> tuple[float, bool]:
    """The largest difference, and whether rounding can account for it."""
    difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else float("inf")
    return difference, difference <= _TOLERANCE * max(1.0, float(expected.abs().max()))
