"""Runs a convolution on a tiny feature map as one matrix product.

On a 1x1 map, eight of a 3x3 kernel's nine taps only ever meet padding, and on a 2x2 map five of nine. The CPU's
convolution kernels still work through them, and reorder the whole weight for each pass. Deep layers see such maps
whenever images are small, as in CIFAR or in a growth stage. The result is the same, up to rounding.
"""

from functools import cache
from types import MethodType

import torch
from torch import Tensor, nn

Sizes = tuple[int, ...]

_VECTOR = 16  # floats, with AVX-512


def use_matrix_products(model: nn.Module) -> None:
    """Leaves classes, parameters and their names as they are."""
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
        stride = layer.stride
        if (layer.kernel_size, layer.padding) == ((1, 1), (0, 0)) and stride != (1, 1) and images.shape[-3] < _VECTOR:
            # In channels_last, oneDNN's strided 1x1 kernel writes out of bounds when the inputs do not fill a vector.
            return nn.functional.conv2d(images[..., :: stride[0], :: stride[1]], weight, bias)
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
