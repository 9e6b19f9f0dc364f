"""An exponential moving average of the weights."""

import torch
from torch import Tensor

from runner.optim.options import EmaOptions


class MovingAverage:
    def __init__(self, options: EmaOptions, saved: dict[str, Tensor], live: dict[str, Tensor]) -> None:
        assert options.decay is not None
        self._options = options
        self._share = 1 - options.decay
        self._live = live
        self.tensors = {name: saved[name].to(tensor.device, copy=True) for name, tensor in live.items()}

    def update(self, step: int, schedule_position: float) -> None:
        if step % self._options.every:
            return
        warming_up = schedule_position < self._options.warmup_epochs
        averaged = [name for name, tensor in self.tensors.items() if tensor.is_floating_point() and not warming_up]
        if averaged:
            averages = [self.tensors[name] for name in averaged]
            weights = [self._live[name].to(self.tensors[name].dtype) for name in averaged]
            torch._foreach_lerp_(averages, weights, self._share)
        if copied := self.tensors.keys() - averaged:
            torch._foreach_copy_([self.tensors[name] for name in copied], [self._live[name] for name in copied])

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.tensors.items()}
