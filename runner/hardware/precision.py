"""What an amp level means on a given device, the rule behind `amp=auto`, and the fp32 master weights."""

import logging
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.hardware.base import Device
from runner.hardware.options import AmpOptions, half_dtypes_for, needs_masters
from runner.utils.torch_private import BatchNorm, Convolution

log = logging.getLogger(__name__)

# Without convolutions, a model smaller than this spends more on casting than half precision saves.
_LEAST_PARAMETERS_FOR_HALF = 200_000


@dataclass(frozen=True)
class Precision:
    level: Literal["O0", "O1", "O2", "O3"] = "O0"
    dtype: torch.dtype = torch.float32  # of most of the arithmetic
    keep_batchnorm_fp32: bool = False
    master_weights: bool = False
    loss_scale: Literal["dynamic"] | float = 1.0
    reason: str = "as configured"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def autocasts(self) -> bool:
        return self.level == "O1"

    @property
    def casts_model(self) -> bool:
        return self.level in ("O2", "O3")


def choose_precision(options: AmpOptions, device: Device, model: nn.Module, optimizer_kind: str) -> Precision:
    level, reason = _choose_level(options, device, model)
    dtype = torch.float32 if level == "O0" else _choose_dtype(options, device, optimizer_kind)
    loss_scale = options.loss_scale
    if loss_scale == "auto":
        # bfloat16 has fp32's range and needs no scale. A level asked for by name keeps its Apex meaning anyway.
        scaled = level in ("O1", "O2") and not (options.kind == "auto" and dtype == torch.bfloat16)
        loss_scale = "dynamic" if scaled else 1.0
    keeps_batchnorm = level == "O2" if options.keep_batchnorm_fp32 == "auto" else options.keep_batchnorm_fp32
    if (
        keeps_batchnorm
        and not device.mixes_batchnorm_types
        and any(isinstance(it, BatchNorm) for it in model.modules())
    ):
        raise UserError(
            f"On {device.kind}, torch {torch.__version__} cannot run an fp32 BatchNorm in a half-precision model. "
            "Upgrade to torch 2.12, or set amp.keep_batchnorm_fp32=false."
        )
    return Precision(
        level=level,
        dtype=dtype,
        keep_batchnorm_fp32=keeps_batchnorm,
        master_weights=level == "O2" if options.master_weights == "auto" else options.master_weights,
        loss_scale=loss_scale,
        reason=reason,
    )


def _choose_level(options: AmpOptions, device: Device, model: nn.Module) -> tuple[Literal["O0", "O1", "O2", "O3"], str]:
    if options.kind != "auto" and options.kind != "custom":
        return options.kind, "as asked"
    if options.dtype != "auto":
        return "O1", f"amp.dtype asks for {options.dtype}"
    if not (device.accelerates(torch.bfloat16) or device.accelerates(torch.float16)):
        return "O0", f"half precision is no faster on this {device.kind.upper()}"
    has_convolutions = any(isinstance(module, Convolution) for module in model.modules())
    if not has_convolutions and sum(weight.numel() for weight in model.parameters()) < _LEAST_PARAMETERS_FOR_HALF:
        return "O0", "the model is too small to gain from half precision"
    return "O1", f"this {device.kind.upper()} has half-precision instructions"


def _choose_dtype(options: AmpOptions, device: Device, optimizer_kind: str) -> torch.dtype:
    if options.dtype != "auto" and not device.runs(getattr(torch, options.dtype)):
        raise UserError(f"{device.description} cannot compute in {options.dtype}. Use amp.dtype=auto.")
    names = (name for name in half_dtypes_for(options, optimizer_kind) if options.dtype in ("auto", name))
    usable = [dtype for dtype in (getattr(torch, name) for name in names) if device.runs(dtype)]
    if not usable:
        raise needs_masters(options, optimizer_kind)
    dtype = max(usable, key=device.accelerates)  # the first of equals, which is bfloat16
    if not device.accelerates(dtype) and device.kind != "mps":
        log.warning(
            "This %s has no fast %s instructions, so the type is emulated and can be many times slower than amp=O0.",
            device.kind.upper(),
            str(dtype).removeprefix("torch."),
        )
    return dtype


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

    def master_of(self, tensor: Tensor) -> Tensor:
        """The master of one of the model's tensors, or the tensor itself if it has none."""
        return self._masters.get(tensor, tensor)

    def move_gradients(self) -> None:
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

    def copy_to_model(self) -> None:
        if self._masters:
            with torch.no_grad():
                torch._foreach_copy_(list(self._masters), list(self._masters.values()))
