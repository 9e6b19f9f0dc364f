"""The layers that a run prunes."""

from collections.abc import Sequence

import torch
from torch import nn

from runner.errors import UserError
from runner.sparse.pruning.census import prunable_names
from runner.sparse.stages import ModelState, Tensors
from runner.utils.patterns import matches, require_matches


class Layers:
    """A model's prunable weights, less the user's exclusions."""

    def __init__(self, model: nn.Module, exclude: Sequence[str]) -> None:
        names = prunable_names(model)
        if not names:
            raise UserError("The model has no convolution or linear weights to prune; use sparse=none.")
        require_matches("sparse.exclude", exclude, names, "prunable layer")
        self.output = names[-1]
        self.shapes = {
            name: model.get_parameter(name).shape
            for name in names
            if not any(matches(name, pattern) for pattern in exclude)
        }
        if not self.shapes:
            raise UserError("sparse.exclude leaves no layer to prune; exclude fewer, or use sparse=none.")
        # A tied weight has several state_dict keys, and loading takes the last: all need the mask.
        keys_by_tensor: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            keys_by_tensor.setdefault(id(parameter), []).append(name)
        self._keys = {keys[0]: keys for keys in keys_by_tensor.values()}

    def starting_masks(self, state: ModelState) -> Tensors:
        """All-True masks, except where the starting weights came with their own."""
        masks = {name: torch.ones(shape, dtype=torch.bool) for name, shape in self.shapes.items()}
        for name, mask in state.masks.items():
            fits = name in self._keys and mask.shape == state.weights[name].shape
            if fits and not mask.all():
                masks[name] = mask
        return masks

    def zero(self, tensors: Tensors | None, masks: Tensors) -> None:
        """Zeroes the pruned entries of a state_dict in place."""
        if tensors is None:
            return
        for name, mask in masks.items():
            for key in self._keys[name]:
                if key in tensors:
                    tensors[key].detach().masked_fill_((~mask).to(tensors[key].device), 0)
