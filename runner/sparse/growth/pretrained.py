"""Tells a model that has been trained from a newly initialised one. Only the second may be shrunk to start a growth."""

import itertools
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from runner.utils.torch_private import BatchNorm, RunningNorm, TorchDispatchMode

_TRIAL_BATCHES = 100  # a few passes in training mode, as to check shapes, are not training
_LOADED_SHARE = 0.25  # of the weights. A formula may give some, such as a table of positions
_SAMPLE = 256


def sign_of_training(model: nn.Module, cut: Collection[str]) -> str | None:
    """What shows, in the model itself, that the tensors named in `cut` have been trained."""
    # transformers also marks a head that it has resized, so one marked weight proves nothing.
    marks = [vars(weight).get("_is_hf_initialized", False) for name, weight in model.named_parameters() if name in cut]
    if 2 * sum(marks) > len(marks):
        return "from_pretrained loaded it"
    for name, module in model.named_modules():
        # InstanceNorm counts no batches, so its statistics may be from one trial pass.
        if isinstance(module, BatchNorm) and f"{name}.running_var" in cut:
            assert module.running_var is not None
            batches = int(module.num_batches_tracked or 0)
            # Old files, torchvision's among them, have the statistics without the count.
            if batches >= _TRIAL_BATCHES or (not batches and module.running_var.min() != module.running_var.max()):
                return f"{name} holds the statistics of its data"
    return None


def hint_of_training(model: nn.Module, cut: Collection[str]) -> str | None:
    """Weaker than a sign: an unusual initialisation would look the same."""
    for name, module in model.named_modules():
        is_norm = isinstance(module, RunningNorm | nn.LayerNorm | nn.RMSNorm | nn.GroupNorm)
        if is_norm and f"{name}.weight" in cut and module.get_parameter("weight").unique().numel() > 1:
            return f"the scales of {name} differ from each other"
    return None


def sign_of_loading(model: nn.Module, build_again: Callable[[], nn.Module], cut: Collection[str]) -> str | None:
    """Weights that look random, and yet come out the same whatever torch draws, were loaded from somewhere.

    `build_again` uses another seed.
    """
    weights = {name: weight for name, weight in model.named_parameters() if name in cut and weight.ndim > 1}
    total = sum(weight.numel() for weight in weights.values())
    loaded = [name for name, weight in weights.items() if _is_varied(weight)]
    for draws in (nullcontext, _OtherDraws):  # the second is for a model that sets its own seed
        with torch.random.fork_rng(devices=[]), draws():
            again = build_again().state_dict()
        loaded = [name for name in loaded if name in again and torch.equal(weights[name], again[name])]
        if sum(weights[name].numel() for name in loaded) <= _LOADED_SHARE * total:
            return None
    return f"it loads {loaded[0]} as it is built, or draws it outside torch with a fixed seed"


def _is_varied(weight: Tensor) -> bool:
    sample = weight.detach().flatten()[:_SAMPLE]
    return 2 * sample.unique().numel() > max(len(sample), 8)


class _OtherDraws(TorchDispatchMode):
    """Every random operator gets a seed of ours, whatever generator it was given."""

    def __init__(self) -> None:
        super().__init__()
        self._seeds = itertools.count(0x9E3779B9)  # far from any seed that a person would choose

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            torch.default_generator.manual_seed(next(self._seeds))
        return func(*args, **{key: None if key == "generator" else value for key, value in (kwargs or {}).items()})
