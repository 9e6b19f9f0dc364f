"""Which weights can be pruned, how many of them are zero, and the hook that keeps them so."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.sparse.stages import LiveWeights, ModelState, RunFacts, StepHook, Tensors
from runner.sparse.structure.architecture import tied_names
from runner.utils.patterns import matches, require_matches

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
    return {name: {"weights": tensors[name].numel(), "zeros": int((tensors[name] == 0).sum())} for name in names}


def count_masked_zeros(tensors: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> dict[str, dict[str, int]]:
    """As `count_zeros`, but a weight that its mask keeps is in use even at zero, where a regrown one starts."""
    in_use = {name: (tensors[name] != 0).cpu() | mask for name, mask in masks.items()}
    return count_zeros(in_use, masks)


def overall_sparsity(by_layer: Mapping[str, Mapping[str, int]]) -> float:
    weights = sum(layer["weights"] for layer in by_layer.values())
    return sum(layer["zeros"] for layer in by_layer.values()) / weights if weights else 0.0


class PrunableLayers:
    """A model's prunable weights, less the frozen ones and the user's exclusions."""

    def __init__(self, facts: RunFacts, exclude: Sequence[str]) -> None:
        model = facts.build_model(facts.seed)
        names = prunable_names(model)
        if not names:
            raise UserError("The model has no convolution or linear weights to prune; use sparse=none.")
        require_matches("sparse.exclude", exclude, names, "prunable layer")
        self.output = names[-1]
        self._keys = tied_names(model)  # loading takes a tied weight's last key, so all need the mask
        self.frozen = {key for name in facts.frozen(model) for key in self._keys.get(name, ())}
        included = [name for name in names if not any(matches(name, pattern) for pattern in exclude)]
        self.shapes = {name: model.get_parameter(name).shape for name in included if name not in self.frozen}
        if not included:
            raise UserError("sparse.exclude leaves no layer to prune; exclude fewer, or use sparse=none.")
        if not self.shapes:
            raise UserError("Every layer that could be pruned is frozen; freeze fewer, or use sparse=none.")

    def size(self, names: Iterable[str]) -> int:
        return sum(self.shapes[name].numel() for name in names)

    def masks_of(self, state: ModelState) -> Tensors:
        """The state's masks, and full ones for the layers that it has none for: at the start, or after a thaw."""
        masks = {name: torch.ones(shape, dtype=torch.bool) for name, shape in self.shapes.items()}
        for name, mask in state.masks.items():
            if self._keys.get(name, [])[:1] == [name] and mask.shape == state.weights[name].shape and not mask.all():
                masks[name] = mask
        return masks

    def apply(self, state: ModelState, masks: Tensors) -> ModelState:
        state.masks = masks
        self.zero(state.weights, masks)
        self.zero(state.ema or {}, masks)
        return state

    def zero(self, tensors: Tensors, masks: Tensors) -> None:
        """Zeroes the pruned entries of a state_dict in place."""
        for name, mask in masks.items():
            for key in tensors.keys() & self._keys[name]:
                tensors[key].detach().masked_fill_((~mask).to(tensors[key].device), 0)


_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class HoldMasks(StepHook):
    """Zeroes the weights after each step, which no optimizer state can undo.

    The gradients are zeroed too, so that clipping sees only the survivors.
    """

    def __init__(self, masks: Tensors, live: LiveWeights) -> None:
        self.live = live
        self.hold(masks)

    def hold(self, masks: Tensors) -> None:
        self.masks = masks
        held = ((self.live.parameters[name], mask) for name, mask in masks.items() if not mask.all())
        self._held = [(weight, _device_mask(weight, mask, self.live.multiplies_integers)) for weight, mask in held]

    def before_step(self, step: int) -> None:
        _apply_masks([(parameter.grad, mask) for parameter, mask in self._held if parameter.grad is not None])

    def after_step(self, step: int) -> None:
        _apply_masks(self._held)

    def save(self, state: ModelState) -> None:
        state.masks = dict(self.masks)


def _device_mask(parameter: nn.Parameter, mask: Tensor, as_integers: bool) -> Tensor:
    """The mask in the form that `_apply_masks` applies fastest on the parameter's device."""
    if as_integers:
        return torch.empty_like(parameter, dtype=_INTEGERS[parameter.element_size()]).copy_(mask)
    return (~mask).to(parameter.device)


def _apply_masks(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if not pairs or pairs[0][1].dtype == torch.bool:
        for tensor, pruned in pairs:
            tensor.masked_fill_(pruned, 0)
        return
    # Multiplying the bits as integers gives +0 even from inf and NaN, and is vectorised, unlike masked_fill_.
    # The views are taken anew each time, because an optimizer may move a parameter's storage.
    torch._foreach_mul_([tensor.view(mask.dtype) for tensor, mask in pairs], [mask for _, mask in pairs])
