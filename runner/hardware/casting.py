"""Half-precision models and the fp32 master weights behind them."""

import torch
from torch import Tensor, nn

from runner.hardware.precision import Precision
from runner.utils.torch_private import BatchNorm


class MasterWeights:
    """Casts `model` in place as the level asks. Where it asks for no masters, every method is a no-op."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self._masters: dict[Tensor, nn.Parameter] = {}
        if not precision.casts_model:
            return
        for module in model.modules():
            if precision.keep_batchnorm_fp32 and isinstance(module, BatchNorm):
                continue
            for parameter in module.parameters(recurse=False):
                if parameter.dtype == torch.float32:
                    if precision.master_weights:
                        self._masters[parameter] = nn.Parameter(parameter.data, parameter.requires_grad)
                    parameter.data = parameter.data.to(precision.dtype)
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.dtype == torch.float32:
                    setattr(module, name, buffer.to(precision.dtype))

    def behind(self, tensor: Tensor) -> Tensor:
        """The master of one of the model's tensors, or the tensor itself if it has none."""
        return self._masters.get(tensor, tensor)

    def take_gradients(self) -> None:
        """Moves the model's gradients to the masters. It copies into a gradient that exists, which may be flattened."""
        targets, sources = [], []
        for half, master in self._masters.items():
            if half.grad is not None:
                if master.grad is None:
                    master.grad = torch.empty_like(master)
                targets.append(master.grad)
                sources.append(half.grad)
                half.grad = None
        if targets:
            torch._foreach_copy_(targets, sources)

    def publish(self) -> None:
        if self._masters:
            with torch.no_grad():
                torch._foreach_copy_(list(self._masters), list(self._masters.values()))
