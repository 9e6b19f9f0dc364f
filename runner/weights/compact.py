"""A lossless packing of pruned weights: a bit for each weight, and the values of the survivors."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor


def pack(tensors: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replaces each masked tensor NAME by NAME:mask and NAME:values, both in row-major order."""
    packed = {name: tensor for name, tensor in tensors.items() if name not in masks}
    for name, mask in masks.items():
        packed[f"{name}:mask"] = torch.from_numpy(np.packbits(mask.flatten().numpy()))
        packed[f"{name}:values"] = tensors[name][mask]
    return packed


def unpack(
    packed: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors and their masks. Raises KeyError or ValueError where the parts do not fit together."""
    tensors, masks = dict(packed), {}
    for name, shape in shapes.items():
        bits, values = tensors.pop(f"{name}:mask"), tensors.pop(f"{name}:values")
        size = math.prod(shape)
        # Checked before allocating, so a false shape cannot claim more memory than the file accounts for.
        if bits.dtype != torch.uint8 or size < 0 or bits.numel() != (size + 7) // 8:
            raise ValueError(f"the mask of {name} does not fit its shape")
        mask = torch.from_numpy(np.unpackbits(bits.numpy(), count=size)).bool().view(tuple(shape))
        if values.shape != (int(mask.sum()),):
            raise ValueError(f"the values of {name} do not fit its mask")
        tensors[name], masks[name] = values.new_zeros(mask.shape).masked_scatter_(mask, values), mask
    return tensors, masks
