"""Keeps pruned weights at exactly zero while the rest train."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from runner.sparse.stages import LiveWeights, ModelState, StepHook, Tensors

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class HoldMasks(StepHook):
    """Zeroes the weights after each step, which no optimizer state can undo.

    The gradients are zeroed too, so that clipping sees only the survivors.
    """

    def __init__(self, masks: Tensors, live: LiveWeights) -> None:
        self.live = live
        self.hold(masks)

    def hold(self, masks: Tensors) -> None:
        self.masks = masks
        parameters = self.live.parameters
        self._held = [
            (parameters[name], _stencil(parameters[name], mask, self.live.multiplies_integers))
            for name, mask in masks.items()
            if not mask.all()
        ]

    def before_step(self, step: int) -> None:
        _erase([(parameter.grad, stencil) for parameter, stencil in self._held if parameter.grad is not None])

    def after_step(self, step: int) -> None:
        _erase(self._held)

    def save(self, state: ModelState) -> None:
        state.masks = dict(self.masks)


def _stencil(parameter: nn.Parameter, mask: Tensor, as_integers: bool) -> Tensor:
    """The mask in the form that `_erase` applies fastest on the parameter's device."""
    if as_integers:
        return torch.empty_like(parameter, dtype=_INTEGERS[parameter.element_size()]).copy_(mask)
    return (~mask).to(parameter.device)


def _erase(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if not pairs:
        return
    if pairs[0][1].dtype == torch.bool:
        for tensor, pruned in pairs:
            tensor.masked_fill_(pruned, 0)
        return
    # Multiplying the bits as integers gives +0 even from inf and NaN, and is vectorised, unlike masked_fill_.
    # The views are taken anew each time, because an optimizer may move a parameter's storage.
    torch._foreach_mul_([tensor.view(stencil.dtype) for tensor, stencil in pairs], [stencil for _, stencil in pairs])
