"""Gives a plain model the shape of a growth stage, or the one that pruning left.

An architecture is plain values, stored in checkpoints, so its form may only ever be added to:

    shapes      tensor name -> its smaller shape
    attributes  "module.attribute" -> an integer, or a list of them
    absent      block name -> what its placeholder returns, "input" or "zeros"
    pruned      true where channels were removed for good, so that this is no stage on the way to the plain model
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError

STATE_KEY = "_growth"  # of a state dict, where a wrapper may keep the architecture and its place in the schedule
PRUNED = "pruned"
# timm builds a new head from these. They hold the width before its optional hidden layer, and the width after it.
_TIMM_FEATURES = ("num_features", "embed_dim", "head.in_features")
_TIMM_HIDDEN = ("head_hidden_size", "head.num_features", "head.hidden_size")


class AbsentBlock(nn.Module):
    """Holds the place of a block that has yet to be grown, so that its siblings keep their names."""

    def __init__(self, returns: str) -> None:
        super().__init__()
        self.returns = returns  # "zeros" where the parent, not the block, adds the skip connection

    def forward(self, features: Tensor, *_: Any, **__: Any) -> Tensor:
        return features if self.returns == "input" else torch.zeros_like(features)


def apply_architecture(model: nn.Module, architecture: dict[str, Any]) -> None:
    """Shrinks a plain model in place. The values left in it mean nothing: load a state_dict next."""
    try:
        if unknown := set(architecture) - {"shapes", "attributes", "absent", PRUNED}:
            raise ValueError(f"{', '.join(sorted(unknown))} is unknown to this release")
        readers = _timm_feature_readers(model) if architecture.get(PRUNED) else {}
        _shrink_tensors(model, architecture.get("shapes", {}))
        for name, layer in readers.items():
            set_size_attribute(model, name, layer.weight.shape[1])
        for name, value in architecture.get("attributes", {}).items():
            set_size_attribute(model, name, value)
        for name, returns in architecture.get("absent", {}).items():
            if returns not in ("input", "zeros"):
                raise ValueError(f"{name} has a placeholder unknown to this release")
            parent, key = owner_of(model, name)
            setattr(parent, key, AbsentBlock(returns).train(model.get_submodule(name).training))
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"The saved architecture does not fit this {type(model).__name__}: {error}. "
            "Use the model that it was trained with."
        ) from error


def combined(first: dict[str, Any], then: dict[str, Any]) -> dict[str, Any]:
    """The architecture that applying one after the other gives."""
    return first | {part: first.get(part, {}) | it if isinstance(it, dict) else it for part, it in then.items()}


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a dotted name, and the name's last part."""
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and persistent buffers themselves; a tied one comes under each of its names."""
    for path, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield f"{path}.{key}" if path else key, tensor


def tied_names(model: nn.Module) -> dict[str, list[str]]:
    """For the name of each saved tensor, all the names that it has, in the model's order."""
    by_tensor: dict[int, list[str]] = {}
    for name, tensor in saved_tensors(model):
        by_tensor.setdefault(id(tensor), []).append(name)
    return {name: names for names in by_tensor.values() for name in names}


def is_within(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def is_size(value: object) -> bool:
    """Whether a value is an integer or a flat sequence of them."""
    entries = value if type(value) in (list, tuple, torch.Size) else [value]
    return all(type(entry) is int for entry in entries)  # type: ignore[attr-defined]


def set_size_attribute(model: nn.Module, name: str, value: Any) -> None:
    module, key = owner_of(model, name)
    current = vars(module).get(key)
    if not (is_size(current) and is_size(value) and isinstance(current, int) == isinstance(value, int)):
        raise ValueError(f"{name} is not an integer attribute")
    setattr(module, key, type(current)(value))  # type: ignore[call-arg]


def _timm_feature_readers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    """For each of those attributes, the layer near the end whose inputs it counts. No trial run shows them stale."""
    if not hasattr(model, "reset_classifier"):
        return {}
    last = [(path, layer) for path, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][:-5:-1]
    hidden = [(path, layer) for path, layer in last if "pre_logits" in path]
    readers = {}
    for name in (*_TIMM_FEATURES, *_TIMM_HIDDEN):
        path, _, key = name.rpartition(".")
        size = getattr(getattr(model, path, None) if path else model, key, None)
        layers = hidden[::-1] + last if name in _TIMM_FEATURES else last
        if reader := next((layer for _, layer in layers if layer.weight.shape[1] == size), None):
            readers[name] = reader
    return readers


def _shrink_tensors(model: nn.Module, shapes: dict[str, list[int]]) -> None:
    tensors = dict(saved_tensors(model)) if shapes else {}
    smaller: dict[int, Tensor] = {}  # by identity, so that tied tensors stay tied
    for name, shape in shapes.items():
        if name not in tensors:
            raise ValueError(f"it has no tensor {name}")
        whole = tensors[name]
        if len(shape) != whole.ndim or not all(0 < new <= old for new, old in zip(shape, whole.shape, strict=True)):
            raise ValueError(f"{name} of shape {list(whole.shape)} cannot shrink to {shape}")
        if id(whole) not in smaller:
            part = whole.detach()[tuple(slice(size) for size in shape)].clone(memory_format=torch.contiguous_format)
            smaller[id(whole)] = nn.Parameter(part, whole.requires_grad) if isinstance(whole, nn.Parameter) else part
        setattr(*owner_of(model, name), smaller[id(whole)])
