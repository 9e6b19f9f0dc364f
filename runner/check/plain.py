"""The training step of a well-tuned plain PyTorch script, for the runner's to be timed against."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torchvision
from torch import Tensor

from runner.data.source import Batch
from runner.hardware.devices import Device, NpuDevice


def plain_step(device: Device, dtype: torch.dtype, channels_last: bool, batch: Batch) -> Callable[[], Tensor]:
    """`device` is open, so the script has the runner's cudnn.benchmark, TF32 and threads."""
    place = device.torch_device
    model = torchvision.models.resnet50().to(place)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.0, 0.9, weight_decay=5e-4, fused=device.has_fused_optimizers or None
    )
    for parameter in model.parameters():  # the fused kernel leaves them uninitialised if its first step is skipped
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    scaler: Any = None
    if dtype == torch.float16:
        scaler = device.api.amp.GradScaler() if isinstance(device, NpuDevice) else torch.amp.GradScaler(place.type)

    def step() -> Tensor:
        optimizer.zero_grad()
        with nullcontext() if dtype == torch.float32 else torch.autocast(place.type, dtype):
            loss = torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets)
        if scaler is None:
            loss.backward()
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return loss.detach()

    return step
