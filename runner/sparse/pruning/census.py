"""Which weights can be pruned, and how many of them are zero."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def prunable_names(model: nn.Module) -> list[str]:
    """The state_dict keys of every convolution, linear and attention weight. A tied weight appears once."""
    prunable: set[int] = set()
    for module in model.modules():
        if isinstance(module, _LAYERS):
            prunable.add(id(module.weight))
        elif isinstance(module, nn.MultiheadAttention):
            prunable.update(id(weight) for name, weight in module.named_parameters() if name.endswith("proj_weight"))
    return [name for name, parameter in model.named_parameters() if id(parameter) in prunable]


def count_zeros(tensors: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, dict[str, int]]:
    counts = {}
    for name in names:
        weights = tensors[name].numel()
        counts[name] = {"weights": weights, "zeros": weights - int(torch.count_nonzero(tensors[name]))}
    return counts


def count_masked_zeros(tensors: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> dict[str, dict[str, int]]:
    """As `count_zeros`, but a weight that its mask keeps is in use even at zero, where a regrown one starts."""
    in_use = {name: (tensors[name] != 0).cpu() | mask for name, mask in masks.items()}
    return count_zeros(in_use, masks)


def overall_sparsity(by_layer: Mapping[str, Mapping[str, int]]) -> float:
    weights = sum(layer["weights"] for layer in by_layer.values())
    return sum(layer["zeros"] for layer in by_layer.values()) / weights if weights else 0.0
