"""BatchNorm whose statistics cover the samples of every rank."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.errors import UserError
from runner.hardware.precision import Precision
from runner.utils.torch_private import BatchNorm

# timm's EfficientNet, MobileNetV3 and RegNet keep a dropout and the activation inside their norm layers.
_TIMM_FORWARDS = {f"timm.layers.norm_act.{name}.forward" for name in ("BatchNormAct2d", "SyncBatchNormAct")}


def synchronize_batchnorm(model: nn.Module, device: torch.device, precision: Precision) -> nn.Module:
    norms = {name: it for name, it in model.named_modules(remove_duplicate=False) if isinstance(it, BatchNorm)}
    activated = [name for name, norm in norms.items() if _has_activation(name, norm)]
    if device.type == "cpu":
        for norm in norms.values():
            norm.__class__ = CpuSyncBatchNorm
    else:
        if norms and precision.casts_model and not precision.keep_batchnorm_fp32 and precision.dtype == torch.float16:
            raise UserError(
                "sync_batchnorm counts a batch's values in BatchNorm's own type, and float16 ends at 65,504. "
                "Set amp.keep_batchnorm_fp32=true."
            )
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)  # the new layers keep the old ones' children
    for layer in {model.get_submodule(name) for name in activated}:
        layer.register_forward_hook(_activate, prepend=True)
    return model


def _has_activation(name: str, norm: nn.Module) -> bool:
    """Refuses a layer that adds anything else to BatchNorm."""
    forward = type(norm).forward
    if forward in (BatchNorm.forward, nn.SyncBatchNorm.forward):
        return False
    if f"{forward.__module__}.{forward.__qualname__}" in _TIMM_FORWARDS:
        return True
    raise UserError(
        f"sync_batchnorm would drop what {name} ({type(norm).__name__}) adds to BatchNorm. "
        "Use plain BatchNorm layers, or sync_batchnorm=false."
    )


def _activate(norm: Any, _inputs: Any, output: Tensor) -> Tensor:
    return norm.act(norm.drop(output))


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
