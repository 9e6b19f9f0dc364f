"""Two detours around the CPU's convolution kernels: one avoids a crash, and the other saves time.

Both give the convolution's result, up to rounding, and leave classes, parameters and their names as they are.
"""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Sizes = tuple[int, ...]

_VECTOR = 16  # floats, with AVX-512


def guard_strided_1x1(model: nn.Module) -> None:
    """Has each narrow strided 1x1 convolution skip the pixels itself, and then convolve with a stride of 1.

    oneDNN's kernel for these writes out of bounds when the channels come last in memory and do not fill a vector.
    Any model may meet that layout: torch.compile chooses it, and so does a `permute` before the layer.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            is_narrow = layer.in_channels // layer.groups < _VECTOR
            if is_narrow and max(layer.kernel_size) == 1 and max(layer.stride) > 1:
                layer.forward = MethodType(_guarded_forward, layer)  # type: ignore[method-assign]


def _guarded_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _SubsampleFirst():
        return type(layer).forward(layer, *args, **kwargs)


class _SubsampleFirst(TorchFunctionMode):
    """Catches the call itself, since a subclass may pad its input or standardize its weight on the way there."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv1d, torch.conv2d, torch.conv3d):
            return _subsample_and_convolve(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _subsample_and_convolve(
    convolve: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sizes = 1,
    padding: str | int | Sizes = 0,
    dilation: int | Sizes = 1,
    groups: int = 1,
) -> Tensor:
    kernel = weight.shape[2:]
    is_padded = any(padding) if isinstance(padding, (tuple, list)) else padding not in (0, "valid")
    if is_padded or max(kernel) > 1:
        return convolve(input, weight, bias, stride, padding, dilation, groups)
    steps = [stride] * len(kernel) if isinstance(stride, int) else stride
    read: tuple[Any, ...] = (..., *[slice(None, None, step) for step in steps])
    return convolve(input[read], weight, bias, groups=groups)


def use_matrix_products(model: nn.Module) -> None:
    """Runs each convolution on a tiny feature map as one matrix product.

    On a 1x1 map, eight of a 3x3 kernel's nine taps only ever meet padding, and on a 2x2 map five of nine. The CPU's
    kernels still work through them, and reorder the whole weight for each pass. Deep layers see such maps whenever
    images are small, as in CIFAR or in a growth stage.
    """
    for module in model.modules():
        if (
            isinstance(module, nn.Conv2d)
            and type(module)._conv_forward is nn.Conv2d._conv_forward
            and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
            and not isinstance(module.padding, str)
        ):
            module._conv_forward = MethodType(_convolve, module)  # type: ignore[method-assign]


def _convolve(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layout = _layout(images.shape[2:], layer.kernel_size, layer.stride, layer.padding)
    if layout is None:
        return nn.functional.conv2d(images, weight, bias, layer.stride, layer.padding)
    (rows, columns), (height, width), taps = layout
    batch, channels = len(images), len(weight)
    features = images[:, :, :rows, :columns].permute(0, 2, 3, 1).flatten(1)
    by_tap = weight.permute(0, 2, 3, 1).flatten(1, 2)
    matrix = by_tap.index_select(1, taps).view(channels * height * width, -1)
    output = nn.functional.linear(features, matrix).view(batch, channels, height * width)
    output = output.transpose(1, 2).contiguous()
    if bias is not None:
        output = output + bias.to(output.dtype)
    return output.view(batch, height, width, channels).permute(0, 3, 1, 2)


@cache
def _layout(size: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes) -> tuple[Sizes, Sizes, Tensor] | None:
    """The input pixels that are read, the output's size, and the tap that joins each output pixel to each of them.

    None unless every output pixel reads them all.
    """
    if len(size) != 2:
        return None
    seen, outputs, offsets = [], [], []
    for length, taps, step, pad in zip(size, kernel, stride, padding, strict=True):
        starts = range(-pad, length + pad - taps + 1, step)
        if not starts or starts[-1] > 0 or starts[0] + taps < (reach := min(length, starts[-1] + taps)) or reach < 1:
            return None
        seen.append(reach)
        outputs.append(len(starts))
        offsets.append(torch.tensor([[pixel - start for pixel in range(reach)] for start in starts]))
    joined = offsets[0][:, None, :, None] * kernel[1] + offsets[1][None, :, None, :]
    return tuple(seen), tuple(outputs), joined.flatten()
