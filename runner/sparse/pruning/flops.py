"""The arithmetic that kernels would do if they skipped every masked weight."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from runner.sparse.pruning.selection import survivors
from runner.sparse.stages import Tensors
from runner.utils.model_calls import PASSES_PER_STEP, ModelInputs, call, counting_flops
from runner.utils.torch_private import TorchDispatchMode

_EXAMPLE_SAMPLES = 2


@dataclass(frozen=True)
class Flops:
    """Of one sample's forward pass; a multiply-add counts as two."""

    dense: float
    by_weight: dict[str, float]  # the part of it that each weight tensor takes

    def saved(self, masks: Tensors) -> float:
        return sum(self.by_weight[name] * (1 - survivors(mask) / mask.numel()) for name, mask in masks.items())

    def forward(self, masks: Tensors) -> float:
        return self.dense - self.saved(masks)

    def training_share(self, masks: Tensors, rewired: Tensors, dense_gradient_share: float) -> float:
        """Of dense training's FLOPs, when that share of the steps needs the whole gradient of the `rewired` layers."""
        needed = PASSES_PER_STEP * self.forward(masks) + dense_gradient_share * self.saved(rewired)
        return needed / (PASSES_PER_STEP * self.dense) if self.dense else 1.0


def measure_flops(model: nn.Module, inputs: ModelInputs, names: Iterable[str]) -> Flops:
    """Counts as `train_flops` does. `inputs` are two samples."""
    weights = {name: model.get_parameter(name) for name in names}
    with counting_flops() as counter, _Ledger(counter, weights) as ledger:
        call(model.eval(), inputs)
    by_weight = {name: flops / _EXAMPLE_SAMPLES for name, flops in ledger.flops.items()}
    return Flops(counter.get_total_flops() / _EXAMPLE_SAMPLES, by_weight)


class _Ledger(TorchDispatchMode):
    """Books each operator's FLOPs to the weight that it reads. Module hooks would miss attention's projections."""

    def __init__(self, counter: FlopCounterMode, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self._counter = counter
        self._names = {weight.untyped_storage().data_ptr(): name for name, weight in weights.items()}
        self.flops = dict.fromkeys(weights, 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._counter.get_total_flops()
        result = func(*args, **(kwargs or {}))
        if spent := self._counter.get_total_flops() - before:
            # By storage, because a product reads a transposed view.
            tensors = (each for each in args if isinstance(each, Tensor) and each.layout == torch.strided)
            names = (self._names.get(tensor.untyped_storage().data_ptr()) for tensor in tensors)
            if name := next(filter(None, names), None):
                self.flops[name] += spent
        return result
