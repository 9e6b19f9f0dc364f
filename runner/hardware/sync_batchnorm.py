"""BatchNorm whose statistics cover the samples of every rank."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.errors import UserError
from runner.hardware.precision import Precision
from runner.utils.torch_private import BatchNorm


def synchronize_batchnorm(model: nn.Module, device: torch.device, precision: Precision) -> nn.Module:
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and type(module).forward not in (
            BatchNorm.forward,
            nn.SyncBatchNorm.forward,
        ):
            raise UserError(
                f"sync_batchnorm would drop what {name} ({type(module).__name__}) adds to BatchNorm. "
                "Use plain BatchNorm layers, or sync_batchnorm=false."
            )
    if device.type != "cpu":
        is_half = precision.casts_model and not precision.keep_batchnorm_fp32 and precision.dtype == torch.float16
        if is_half and any(isinstance(module, BatchNorm) for module in model.modules()):
            raise UserError(
                "sync_batchnorm counts a batch's values in BatchNorm's own type, and float16 ends at 65,504. "
                "Set amp.keep_batchnorm_fp32=true."
            )
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.__class__ = CpuSyncBatchNorm
    return model


class CpuSyncBatchNorm(BatchNorm):
    """torch's SyncBatchNorm refuses CPU tensors."""

    def _check_input_dim(self, features: Tensor) -> None:
        """Any shape (N, C, ...) will do."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        exact = features.float()
        others = [0, *range(2, exact.dim())]
        per_channel = (1, -1) + (1,) * (exact.dim() - 2)
        local_count = exact.new_full((1,), exact.numel() // self.num_features)
        totals = _SumOverRanks.apply(torch.cat([exact.sum(others), local_count]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        centred = exact - mean.view(per_channel)
        variance = _SumOverRanks.apply(centred.square().sum(others)) / count
        self._track(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        normal = centred * (variance + self.eps).rsqrt().view(per_channel)
        if self.weight is not None:
            normal = normal * self.weight.view(per_channel)
        if self.bias is not None:
            normal = normal + self.bias.view(per_channel)
        return normal.to(features.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked.add_(1)
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)
