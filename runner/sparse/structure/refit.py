"""Lets a layer make up for the inputs that it loses, by predicting them from those that it keeps."""

import math
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.sparse.stages import LiveWeights, StepHook, Tensors

_ROWS = 2048  # of each batch, where a row is one pixel's or token's channels
_MOST_INPUTS = 4096  # the table of a wider layer would take too much memory
_RIDGE = 0.01  # times the inputs' mean square


class InputProducts(StepHook):
    """Adds up the Gram matrix of each layer's input channels, under the name of its weight."""

    def __init__(self, live: LiveWeights, grams: Tensors) -> None:
        self._grams, self._rows = grams, dict[str, Tensor]()
        owners = Counter(id(weight) for _, weight in live.model.named_parameters(remove_duplicate=False))
        for name, layer in live.model.named_modules():
            is_dense = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and getattr(layer, "groups", 1) == 1
            if is_dense and owners[id(layer.weight)] == 1 and layer.weight.shape[1] <= _MOST_INPUTS:  # type: ignore[index]
                layer.register_forward_pre_hook(partial(self._sample, f"{name}.weight"))

    def _sample(self, name: str, layer: Any, inputs: Any) -> None:
        for given in inputs[:1]:
            rows = given.detach().movedim(-1 if isinstance(layer, nn.Linear) else 1, -1)
            rows = rows.reshape(-1, rows.shape[-1])
            if rows.shape[1] != layer.weight.shape[1]:  # a subclass may take its channels elsewhere
                return
            # An odd step does not keep to one column of an image.
            self._rows[name] = rows[:: math.ceil(len(rows) / _ROWS) | 1].to(torch.float32, copy=True)

    def with_gradients(self, step: int, skipped: Tensor) -> None:
        for name, rows in self._rows.items() if not skipped else ():
            self._grams[name] = rows.T @ rows + self._grams.get(name, 0)


def refitted(weight: Tensor, gram: Tensor, kept: Tensor) -> Tensor:
    """`weight` has all its inputs, along axis 1. The result has the `kept` ones, and the nearest outputs they allow.

    This is the least-squares step of He et al. (2017), with one regression for all positions of a kernel.
    """
    gone = torch.ones(len(gram), dtype=torch.bool).index_fill(0, kept, False)
    among_kept = gram[kept][:, kept].double()
    if not 0 < (scale := float(among_kept.diagonal().mean())) < math.inf or not gram.isfinite().all():
        return weight[:, kept]
    ridged = among_kept + _RIDGE * scale * torch.eye(len(kept))
    prediction = torch.linalg.solve(ridged, gram[kept][:, gone].double()).to(weight.dtype)
    return weight[:, kept] + torch.einsum("kg,og...->ok...", prediction, weight[:, gone])
